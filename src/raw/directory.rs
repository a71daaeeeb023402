//! Which shard serves a hash, and how shards are replaced while other threads read them.
//!
//! A shard serves the hashes that share its first `depth` bits. An index has a pointer for each
//! prefix of the greatest depth, so a lookup is two loads. One shard can be replaced by one or by
//! its two halves, and two halves by their whole:
//!
//! 1. The old shards are linked to the new ones.
//! 2. The caller moves their contents. A reader who finds that its entry has moved follows the link.
//! 3. The index is updated, and the old shards are retired.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::marker::PhantomData;
use core::ops::Deref;
use core::ptr::{self, null_mut};

use arrayvec::ArrayVec;

use super::checked::Checked;
use super::epoch::Guard;
use super::garbage::Garbage;
use crate::sync::{Acquire, Arc, AtomicPtr, LOOM, Mutex, Release};

/// `ROOTS` separate spaces of hashes, each empty or covered by shards that hold a `T`.
pub(crate) struct Directory<T, const ROOTS: usize> {
    /// Each is null or an [`Index`].
    roots: [AtomicPtr<Line<T>>; ROOTS],
    /// Held to change any index.
    changing: Mutex<()>,
    pub(crate) garbage: Garbage,
    /// Any thread may read and drop a shard.
    owns: PhantomData<Arc<T>>,
}

#[repr(C)] // What a lookup reads comes first.
pub(crate) struct Shard<T> {
    value: T,
    pub(crate) range: Range,
    /// The shards that replace it.
    next: [AtomicPtr<Shard<T>>; 2],
    checked: Checked,
}

/// The hashes whose first `depth` bits are those of `start`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Range {
    pub(crate) start: u64,
    pub(crate) depth: u32,
}

impl Range {
    pub(crate) const ALL: Self = Self { start: 0, depth: 0 };

    /// The first hash after it. `None` if it reaches the last.
    pub(crate) fn end(self) -> Option<u64> {
        (self.start | u64::MAX >> self.depth).checked_add(1)
    }

    /// Which half `hash` is in.
    #[inline]
    pub(crate) fn half_of(self, hash: u64) -> usize {
        (hash << self.depth >> 63) as usize
    }

    fn half(self, half: usize) -> Self {
        Self {
            start: self.start | (half as u64) << (63 - self.depth),
            depth: self.depth + 1,
        }
    }

    /// The other half of the range that this is a half of.
    pub(crate) fn sibling(self) -> Option<Self> {
        let start = self.start ^ 1u64.checked_shl(64 - self.depth)?;
        Some(Self { start, ..self })
    }
}

impl<T> Deref for Shard<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        self.checked.read();
        &self.value
    }
}

impl<T> Shard<T> {
    fn allocate(value: T, range: Range) -> *mut Self {
        Box::into_raw(Box::new(Self {
            value,
            range,
            next: [(); 2].map(|()| AtomicPtr::new(null_mut())),
            checked: Checked::new(true),
        }))
    }

    /// The first or second shard that replaces this one, once a replacement has begun.
    #[inline]
    pub(crate) fn next(&self, which: usize) -> Option<&Self> {
        self.checked.read();
        // SAFETY: `self` was loaded under a guard before it was retired, or is linked from a shard
        // that was. Its successors are retired later still, so that guard keeps them too.
        // `Acquire` pairs with the store in `Directory::replace`.
        unsafe { self.next.get(which)?.load(Acquire).as_ref() }
    }
}

/// The entries that fill a line, with no padding after them: 8, or 16 on a 32-bit target.
const LINE: usize = 64 / size_of::<usize>();

/// Some entries of an index. The alignment leaves six bits free in a pointer to one.
#[repr(C, align(64))]
struct Line<T>([AtomicPtr<Shard<T>>; LINE]);

/// A pointer to the lines of `2^depth` entries, with `64 - depth` in its low bits. The depth is at
/// least 1.
struct Index<T>(*mut Line<T>);

impl<T> Index<T> {
    fn allocate(depth: u32, entry: impl Fn(usize) -> *mut Shard<T>) -> Self {
        // An index of less than a line repeats its entries to fill it.
        let entry = |at: usize| AtomicPtr::new(entry(at % (1 << depth)));
        let line = |line: usize| Line(core::array::from_fn(|at| entry(LINE * line + at)));
        let lines: Box<[_]> = (0..(1usize << depth).div_ceil(LINE)).map(line).collect();
        let lines = Box::into_raw(lines).cast::<Line<T>>();
        Self(lines.map_addr(|address| address | (64 - depth) as usize))
    }

    #[inline]
    fn depth(&self) -> u32 {
        64 - (self.0.addr() & 63) as u32
    }

    #[inline]
    fn lines(&self) -> *mut Line<T> {
        self.0.map_addr(|address| address & !63)
    }

    /// The number of the entry for `hash`.
    #[inline]
    fn position(&self, hash: u64) -> usize {
        hash.wrapping_shr(self.0.addr() as u32) as usize
    }

    /// # Safety
    /// The index has not been freed.
    #[inline]
    unsafe fn entries<'a>(&self) -> &'a [AtomicPtr<Shard<T>>] {
        // SAFETY: the caller's promise; and lines are nothing but entries, at least this many.
        unsafe { core::slice::from_raw_parts(self.lines().cast(), 1 << self.depth()) }
    }
}

/// Frees a shard or an index when dropped.
enum Owner<T> {
    Shard(*mut Shard<T>),
    Index(Index<T>),
}

// SAFETY: it owns a `Shard<T>`, which is `Send` if `T` is, or an index of mere pointers.
unsafe impl<T: Send> Send for Owner<T> {}

impl<T> Drop for Owner<T> {
    fn drop(&mut self) {
        match *self {
            // SAFETY: it is still allocated. It stays so, for loom to catch any later use.
            Self::Shard(shard) if LOOM => unsafe { &*shard }.checked.write(false),
            // SAFETY: as above.
            Self::Index(ref index) if LOOM => unsafe { index.entries() }.iter().for_each(|entry| {
                entry.swap(null_mut(), Release);
            }),
            // SAFETY: it came from `Shard::allocate`, and an owner is dropped only when no reader
            // can see it: by `Garbage`, or with the directory, which every reader borrows.
            Self::Shard(shard) => drop(unsafe { Box::from_raw(shard) }),
            Self::Index(ref index) => {
                let len = (1usize << index.depth()).div_ceil(LINE);
                // SAFETY: as for a shard; it came from `Index::allocate`, with this many lines.
                drop(unsafe { Box::from_raw(ptr::slice_from_raw_parts_mut(index.lines(), len)) });
            }
        }
    }
}

impl<T: Send + Sync + 'static, const ROOTS: usize> Directory<T, ROOTS> {
    pub(crate) fn new() -> Self {
        Self {
            roots: [(); ROOTS].map(|()| AtomicPtr::new(null_mut())),
            changing: Mutex::new(()),
            garbage: Garbage::default(),
            owns: PhantomData,
        }
    }

    /// The shard for `hash` as it is now, unless the root is empty. It may be replaced at any time.
    #[inline(always)]
    pub(crate) fn get<'a>(&'a self, root: usize, hash: u64, _: &'a Guard) -> Option<&'a Shard<T>> {
        // Both loads pair with the stores in `start` and `replace`.
        let index = Index(self.roots[root].load(Acquire));
        // SAFETY: an index and its shards are not freed while a guard from before their retirement
        // lives. A position has `depth` bits, and every entry of an index is a shard.
        (!index.0.is_null()).then(|| unsafe {
            let shard = index
                .entries()
                .get_unchecked(index.position(hash))
                .load(Acquire);
            assert!(!LOOM || !shard.is_null(), "a read of a freed index");
            shard.as_ref().unwrap_unchecked()
        })
    }

    /// Gives an empty root its first shard.
    pub(crate) fn start(&self, root: usize, value: impl FnOnce() -> T) {
        let _changing = self.changing.lock();
        if self.roots[root].load(Acquire).is_null() {
            let shard = Shard::allocate(value(), Range::ALL);
            self.roots[root].store(Index::allocate(1, |_| shard).0, Release);
        }
    }

    /// Replaces one shard by one or by two, or two sibling shards by one. `migrate` runs once the
    /// old link to the new, and before any lookup can find those. The caller keeps others from
    /// replacing the same shards meanwhile. Each old shard is given with its size in bytes.
    pub(crate) fn replace(
        &self,
        root: usize,
        old: &[(&Shard<T>, usize)],
        new: ArrayVec<T, 2>,
        migrate: impl FnOnce(&[&Shard<T>]),
    ) {
        let ranges: &[Range] = match (old, new.len()) {
            ([(only, _)], 1) => &[only.range],
            ([(whole, _)], 2) => &[whole.range.half(0), whole.range.half(1)],
            ([(a, _), (b, _)], 1) if a.range.sibling() == Some(b.range) => &[Range {
                start: a.range.start.min(b.range.start),
                depth: a.range.depth - 1,
            }],
            _ => unreachable!("shards are replaced, split or joined"),
        };
        let allocate = |(value, &range)| Shard::allocate(value, range);
        let new: ArrayVec<_, 2> = new.into_iter().zip(ranges).map(allocate).collect();
        for (shard, _) in old {
            for (link, &new) in shard.next.iter().zip(&new) {
                // Pairs with the load in `Shard::next`.
                link.store(new, Release);
            }
        }
        // SAFETY: they were just allocated, and nothing can retire them before they are in the
        // index. After a panic they are never freed.
        migrate(
            &new.iter()
                .map(|&shard| unsafe { &*shard })
                .collect::<ArrayVec<_, 2>>(),
        );

        let _changing = self.changing.lock();
        let current = Index(self.roots[root].load(Acquire));
        assert!(!current.0.is_null());
        // SAFETY: an index is retired only under the lock, which is held.
        let entry = |index: &Index<T>, at: usize| unsafe { &index.entries()[at] };
        let owners: ArrayVec<_, 2> = (old.iter())
            .map(|&(shard, bytes)| {
                let pointer = entry(&current, current.position(shard.range.start)).load(Acquire);
                assert!(ptr::eq(pointer, shard), "a shard is replaced only once");
                (pointer, bytes)
            })
            .collect();
        let index = match ranges[0].depth > current.depth() {
            true => Index::allocate(ranges[0].depth, |at| entry(&current, at / 2).load(Acquire)),
            false => Index(current.0),
        };
        for (range, &shard) in ranges.iter().zip(&new) {
            let first = index.position(range.start);
            for at in first..first + (1 << (index.depth() - range.depth)) {
                entry(&index, at).store(shard, Release);
            }
        }
        let half = |at: usize, which: usize| entry(&index, 2 * at + which).load(Acquire);
        let is_doubled = || (0..1 << index.depth() >> 1).all(|at| half(at, 0) == half(at, 1));
        let index = match old.len() == 2 && index.depth() > 1 && is_doubled() {
            true => Index::allocate(index.depth() - 1, |at| half(at, 0)),
            false => index,
        };
        if index.0 != current.0 {
            self.roots[root].store(index.0, Release);
            let bytes = size_of::<usize>() << current.depth();
            self.garbage.retire(Owner::Index(current), bytes);
        }
        for (shard, bytes) in owners {
            self.garbage.retire(Owner::Shard(shard), bytes);
        }
    }
}

impl<T, const ROOTS: usize> Drop for Directory<T, ROOTS> {
    fn drop(&mut self) {
        let indexes = self.roots.iter().map(|root| Index(root.load(Acquire)));
        for index in indexes.filter(|index| !index.0.is_null()) {
            // SAFETY: `&mut self` shows that no reader or writer is left.
            let entries = unsafe { index.entries() }.iter();
            let mut shards: Vec<_> = entries.map(|entry| entry.load(Acquire)).collect();
            shards.dedup();
            drop(Owner::Index(index));
            shards.into_iter().map(Owner::Shard).for_each(drop);
        }
    }
}
