//! A slot: the words in which one key's state lives. The first of them says what it holds.
//!
//! | Top bit | The first word is | Changed by |
//! |---|---|---|
//! | 0 | packed state | compare-and-swap, or by holding it if there are more words |
//! | 1 | a pointer to state on the heap | holding it |
//! | 1 | held: one thread has taken the state out for a moment | that thread |
//! | 1 | gone: the key was dropped | nobody |
//! | 1 | moved: the state is in another slot, which the word names | nobody |
//!
//! Every write of the first word releases and every read acquires. That hands over the other words
//! and the heap's state, and it makes the clock reading behind a word visible to whoever loads the
//! word and then reads the clock.

use alloc::boxed::Box;
use core::marker::PhantomData;
use core::mem::{self, ManuallyDrop};
use core::ptr;

use super::checked::Checked;
use super::cpu::prefetch;
use crate::model::rule::MAX_WIDTH;
use crate::sync::{AcqRel, Acquire, AtomicU64, Backoff, Mutex, Release, store_release};

/// Set above an address that is shifted right by one. An alignment of 8 keeps the low two bits of
/// such a word clear, and the marks set them.
const POINTER: u64 = 1 << 63;
const HELD: u64 = POINTER | 1;
const GONE: u64 = POINTER | 2;
const MOVED: u64 = POINTER | 3;

/// A first word as it was loaded. It owns nothing. A packed state is lower than any other word.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Seen(u64);

impl Seen {
    pub(crate) const HELD: Self = Self(HELD);

    #[inline]
    pub(crate) fn packed(self) -> Option<u64> {
        (self.0 < POINTER).then_some(self.0)
    }

    #[inline]
    pub(crate) fn is_held(self) -> bool {
        self.0 == HELD
    }

    /// Whether the state is gone or has moved.
    #[inline]
    pub(crate) fn has_left(self) -> bool {
        self.0 & GONE == GONE
    }

    /// What was given to [`Word::moved`].
    #[inline]
    pub(crate) fn moved_to(self) -> Option<u64> {
        (self.0 & MOVED == MOVED).then_some((self.0 - POINTER) >> 2)
    }

    #[inline]
    fn address(self) -> Option<usize> {
        (self.0 & MOVED == POINTER).then_some((self.0 << 1) as usize)
    }
}

#[repr(align(8))]
struct Boxed<T>(T, Checked);

/// A first word that owns what it points at.
pub(crate) struct Word<T>(Seen, PhantomData<Box<T>>);

impl<T> Word<T> {
    pub(crate) const GONE: Self = Self(Seen(GONE), PhantomData);

    /// The top bit of `state` is lost.
    #[inline]
    pub(crate) fn packed(state: u64) -> Self {
        Self(Seen(state & !POINTER), PhantomData)
    }

    pub(crate) fn boxed(state: T) -> Self {
        let address = Box::into_raw(Box::new(Boxed(state, Checked::new(true)))).expose_provenance();
        Self(Seen(POINTER | address as u64 >> 1), PhantomData)
    }

    #[inline]
    pub(crate) fn moved(to: u64) -> Self {
        Self(Seen(MOVED | to << 2), PhantomData)
    }

    #[inline]
    pub(crate) fn seen(&self) -> Seen {
        self.0
    }

    #[inline]
    fn pointer(&self) -> Option<*mut Boxed<T>> {
        self.0.address().map(ptr::with_exposed_provenance_mut)
    }

    #[inline]
    pub(crate) fn heap(&mut self) -> Option<&mut T> {
        // SAFETY: a pointer word comes from `Box::into_raw` in `boxed`, and `self` owns it.
        let Boxed(state, checked) = unsafe { &mut *self.pointer()? };
        checked.write(true);
        Some(state)
    }

    #[inline]
    fn into_raw(self) -> u64 {
        ManuallyDrop::new(self).0.0
    }
}

impl<T> Drop for Word<T> {
    #[inline(always)]
    fn drop(&mut self) {
        /// # Safety
        /// `pointer` came from `Box::into_raw`, and is not used again.
        #[inline(never)]
        unsafe fn free<T>(pointer: *mut Boxed<T>) {
            // SAFETY: the caller's promise.
            unsafe { Box::from_raw(pointer) }.1.write(false);
        }
        if let Some(pointer) = self.pointer() {
            // SAFETY: as in `heap`; and this is the last use.
            unsafe { free(pointer) };
        }
    }
}

/// The first word of a slot, in its place. Like a mutex, it hands a `T` from thread to thread.
#[repr(transparent)]
pub(crate) struct Cell<T>(AtomicU64, PhantomData<Mutex<T>>);

impl<T> Cell<T> {
    #[inline]
    pub(crate) fn new(word: Word<T>) -> Self {
        Self(AtomicU64::new(word.into_raw()), PhantomData)
    }

    #[inline]
    pub(crate) fn load(&self) -> Seen {
        Seen(self.0.load(Acquire))
    }

    /// The word, once no thread holds it.
    #[inline(always)]
    pub(crate) fn settled(&self) -> Seen {
        let mut backoff = Backoff::default();
        loop {
            match self.load() {
                Seen(HELD) => backoff.pause(),
                seen => return seen,
            }
        }
    }

    /// Stores `new` if the word is still the packed state `old`.
    #[inline(always)]
    pub(crate) fn replace(&self, old: u64, new: Word<T>) -> bool {
        let is_stored = (self.0.compare_exchange(old, new.0.0, AcqRel, Acquire)).is_ok();
        if is_stored {
            new.into_raw();
        }
        is_stored
    }

    /// Fills a cell that no other thread can reach yet, and that has nothing on the heap.
    #[inline]
    pub(crate) fn put(&self, word: Word<T>) {
        store_release(&self.0, word.into_raw());
    }

    /// Takes the state out if the word is still `seen`, which is not a mark. Others then wait.
    #[inline(always)]
    pub(crate) fn hold(&self, seen: Seen) -> Option<Held<'_, T>> {
        if let Some(address) = seen.address() {
            let start = ptr::without_provenance::<u8>(address);
            prefetch(start);
            prefetch(start.wrapping_add(size_of::<T>().saturating_sub(1)));
        }
        (self.0.compare_exchange(seen.0, HELD, AcqRel, Acquire)).ok()?;
        // The cell owned the word, and the swap has passed it to this thread alone. If it was a
        // pointer that was freed and came back, it is still the cell's own.
        let word = Word(seen, PhantomData);
        Some(Held { cell: self, word })
    }
}

impl<T> Drop for Cell<T> {
    #[inline]
    fn drop(&mut self) {
        drop(Word::<T>(self.load(), PhantomData));
    }
}

/// A cell's word, owned for a moment. Whatever `word` then is goes back on drop, after a panic too.
pub(crate) struct Held<'a, T> {
    cell: &'a Cell<T>,
    pub(crate) word: Word<T>,
}

impl<T> Drop for Held<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.cell.put(mem::replace(&mut self.word, Word::GONE));
    }
}

/// A cell and the words after it. Those are written only by the thread that holds the cell.
pub(crate) struct Slot<'a, T> {
    pub(crate) cell: &'a Cell<T>,
    pub(crate) rest: &'a [AtomicU64],
}

impl<T> Clone for Slot<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Slot<'_, T> {}

impl<T> Slot<'_, T> {
    /// Whether it still has the words that were read of it. The first is then loaded between two equal
    /// readings of the others, so all belong together.
    #[inline(always)]
    pub(crate) fn is(self, first: Seen, rest: &[u64]) -> bool {
        self.cell.load() == first && self.rest.equal(rest)
    }

    /// Shows `leaves` the slot's word, and if it returns true, replaces that word with `mark`.
    ///
    /// If `is_one_word` and the state is packed, no other thread waits: `leaves` sees a copy, and
    /// runs again if the word has changed meanwhile. Otherwise it runs once, with the cell held.
    #[inline(always)]
    pub(crate) fn vacate(
        self,
        is_one_word: bool,
        mark: impl Fn() -> Word<T>,
        mut leaves: impl FnMut(&mut Word<T>) -> bool,
    ) -> bool {
        loop {
            let seen = self.cell.settled();
            let copied = seen.packed().filter(|_| is_one_word);
            let mut copy = Word::packed(copied.unwrap_or(0));
            let mut held = match copied {
                Some(_) => None,
                None => match self.cell.hold(seen) {
                    Some(held) => Some(held),
                    None => continue,
                },
            };
            if !leaves(held.as_mut().map_or(&mut copy, |held| &mut held.word)) {
                return false;
            }
            if let Some(held) = &mut held {
                held.word = mark();
                return true;
            }
            if copied.is_some_and(|state| self.cell.replace(state, mark())) {
                return true;
            }
        }
    }

    /// [`Slot::move_to`] with no change, to a slot that is gone.
    #[inline(always)]
    pub(crate) fn move_as_is(self, to: Self, moved: u64, is_one_word: bool) {
        let fill = |word: &mut Word<T>| {
            // A state on the heap is held, so any earlier try has left only a packed word there.
            to.rest.copy_from(self.rest);
            to.cell.put(mem::replace(word, Word::GONE));
            true
        };
        self.vacate(is_one_word, || Word::moved(moved), fill);
    }

    /// Moves the state to a slot that no other thread can reach yet, and leaves the mark `moved`.
    /// `convert` gives the new first word for the old one, and writes the new slot's other words.
    #[inline(always)]
    pub(crate) fn move_to(
        self,
        to: Self,
        moved: u64,
        is_one_word: bool,
        mut convert: impl FnMut(Word<T>) -> Word<T>,
    ) {
        let fill = |word: &mut Word<T>| {
            // An earlier try may have left state on the heap there.
            let earlier = to.cell.load();
            if let Some(mut held) = earlier.address().and_then(|_| to.cell.hold(earlier)) {
                held.word = Word::GONE;
            }
            to.cell.put(convert(mem::replace(word, Word::GONE)));
            true
        };
        self.vacate(is_one_word, || Word::moved(moved), fill);
    }
}

/// The words of a slot that the caller has to itself.
pub(crate) struct SlotMut<'a, T> {
    pub(crate) word: &'a mut Word<T>,
    pub(crate) rest: &'a [AtomicU64],
}

impl<'a, T> SlotMut<'a, T> {
    #[inline]
    pub(crate) fn new(word: &'a mut Word<T>, rest: &'a [AtomicU64]) -> Self {
        Self { word, rest }
    }
}

/// A slot's words after the first, or a key's.
pub(crate) trait Rest {
    /// Shows `visit` each word, with its index.
    fn each(&self, visit: impl FnMut(usize, u64));
    /// Copies them into `words`, as far as both go.
    fn read(&self, words: &mut [u64]);

    /// Whether they are `words`, as far as both go.
    fn equal(&self, words: &[u64]) -> bool;

    fn write(&self, words: &[u64]);

    fn copy_from(&self, other: &Self);
}

// The loads pair with the stores: whoever reads a word that a holder wrote then finds the cell held,
// or as that holder left it, and reads a clock no older than the holder's.
impl Rest for [AtomicU64] {
    #[inline(always)]
    fn each(&self, mut visit: impl FnMut(usize, u64)) {
        all_below(
            self.len(),
            #[inline(always)]
            |at| {
                visit(at, self[at].load(Acquire));
                true
            },
        );
    }

    #[inline(always)]
    fn read(&self, words: &mut [u64]) {
        self[..self.len().min(words.len())].each(
            #[inline(always)]
            |at, word| words[at] = word,
        );
    }

    #[inline(always)]
    fn equal(&self, words: &[u64]) -> bool {
        all_below(
            self.len().min(words.len()),
            #[inline(always)]
            |at| self[at].load(Acquire) == words[at],
        )
    }

    #[inline(always)]
    fn write(&self, words: &[u64]) {
        all_below(
            self.len().min(words.len()),
            #[inline(always)]
            |at| {
                self[at].store(words[at], Release);
                true
            },
        );
    }

    #[inline(always)]
    fn copy_from(&self, other: &Self) {
        other[..self.len().min(other.len())].each(
            #[inline(always)]
            |at, word| self[at].store(word, Release),
        );
    }
}

/// Whether `test` holds for each index below `len`, which is under [`MAX_WIDTH`]. A loop would spend more on
/// setting itself up than on so few words.
#[inline(always)]
fn all_below(len: usize, mut test: impl FnMut(usize) -> bool) -> bool {
    debug_assert!(len < MAX_WIDTH);
    macro_rules! each {
        ($($at:literal)*) => {$(
            if $at >= len {
                return true;
            } else if !test($at) {
                return false;
            }
        )*};
    }
    const { assert!(MAX_WIDTH == 12) };
    each!(0 1 2 3 4 5 6 7 8 9 10);
    true
}
