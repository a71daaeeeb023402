//! A word that owns what it points at.

use std::mem::ManuallyDrop;
use std::ptr;

use super::moment;
use crate::account::{Books, Wakeups};
use crate::algorithm::{Change, Now, Rule, WORD_BITS};
use crate::clock::Timeline;
use crate::hint::prefetch;
use crate::model::error::Error;
use crate::sync::Arc;

/// Set above an address that is shifted right by one. A spill's alignment of at least 8 keeps the
/// low bits of such a word clear, so it is never one of the marks.
const POINTER: u64 = 1 << WORD_BITS;
pub(super) const HELD: u64 = u64::MAX - 1;
pub(super) const MOVED: u64 = u64::MAX;

#[inline(always)]
pub(super) fn is_packed(word: u64) -> bool {
    word < POINTER
}

/// Starts to fetch the spill behind a pointer word, which need not be owned.
#[inline(always)]
pub(super) fn prefetch_spill(word: u64) {
    let start = ptr::without_provenance::<u8>((word << 1) as usize);
    for offset in [0, 64, 128, size_of::<Spill>() - 1] {
        prefetch(start.wrapping_add(offset));
    }
}

/// State that no word holds: a log, most joined limits, a queue, a key's own quota, or extreme values.
#[derive(Debug)]
pub(crate) struct Spill {
    pub(crate) rule: Arc<Rule>,
    pub(crate) books: Books,
    pub(crate) tenure: Tenure,
    /// The latest time at which it was opened.
    seen: u64,
}

/// On what terms a key has its slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tenure {
    /// It counts towards `max_keys`, and goes when it is idle.
    Counted,
    /// It has a quota of its own. It stays, and does not count.
    Override,
    /// Its own quota was removed while the table was full. It goes when it is idle.
    Uncounted,
}

impl Spill {
    /// The moment `mono`, or the latest one seen, so that time never runs back for a spill.
    #[inline(always)]
    pub(super) fn advance(&mut self, time: &Timeline, mono: u64) -> Now {
        self.seen = self.seen.max(mono);
        moment(time, self.seen, self.rule.aligned)
    }
}

/// A packed state, a pointer to a [`Spill`] that this owns, or `MOVED`. A packed state goes on
/// into `EXTRA` more words.
#[derive(Debug)]
pub(crate) struct Word<const EXTRA: usize = 0>(u64, pub(super) [u64; EXTRA]);

impl<const EXTRA: usize> Word<EXTRA> {
    pub(super) const MOVED: Self = Self(MOVED, [0; EXTRA]);

    /// Packs the books if they fit.
    #[inline]
    pub(crate) fn new(rule: &Arc<Rule>, books: Books, now: Now) -> Self {
        match pack(rule, &books, now) {
            Some(word) => word,
            None => Self::spilled(rule, books, now.mono),
        }
    }

    #[inline(always)]
    pub(crate) fn packed(word: u64) -> Self {
        assert!(is_packed(word));
        Self(word, [0; EXTRA])
    }

    fn spilled(rule: &Arc<Rule>, books: Books, seen: u64) -> Self {
        const { assert!(align_of::<Spill>() >= 8) };
        let spill = Box::new(Spill {
            rule: rule.clone(),
            books,
            tenure: Tenure::Counted,
            seen,
        });
        Self(
            POINTER | Box::into_raw(spill).expose_provenance() as u64 >> 1,
            [0; EXTRA],
        )
    }

    /// # Safety
    /// `raw` came from [`Word::into_raw`] or is packed or a mark, and nothing else owns it.
    #[inline(always)]
    pub(super) unsafe fn from_raw(raw: u64, extra: [u64; EXTRA]) -> Self {
        Self(raw, extra)
    }

    #[inline(always)]
    pub(super) fn raw(&self) -> u64 {
        self.0
    }

    #[inline(always)]
    pub(super) fn into_raw(self) -> u64 {
        ManuallyDrop::new(self).0
    }

    #[inline(always)]
    fn pointer(&self) -> Option<*mut Spill> {
        let is_pointer = (POINTER..HELD).contains(&self.0);
        is_pointer.then(|| ptr::with_exposed_provenance_mut((self.0 << 1) as usize))
    }

    #[inline(always)]
    pub(crate) fn spill(&mut self) -> Option<&mut Spill> {
        // SAFETY: a pointer word comes from `Box::into_raw` in `spilled`, and `self` owns it.
        self.pointer().map(|pointer| unsafe { &mut *pointer })
    }

    #[inline]
    pub(crate) fn tenure(&mut self) -> Tenure {
        self.spill().map_or(Tenure::Counted, |spill| spill.tenure)
    }

    /// The books in a packed word.
    #[inline(always)]
    pub(super) fn unpack(&self, rule: &Rule) -> Books {
        Books::new(rule.unpack(self.0, &self.1))
    }

    /// Goes back to the packed form if the state fits it again.
    #[inline(always)]
    pub(super) fn repack(&mut self, now: Now) {
        let spill = self.spill().filter(|spill| spill.tenure == Tenure::Counted);
        if let Some(word) = spill.and_then(|spill| pack(&spill.rule, &spill.books, now)) {
            *self = word;
        }
    }

    pub(super) fn is_idle(&mut self, rule: &Rule, since: Now) -> bool {
        match self.spill() {
            Some(spill) if spill.tenure == Tenure::Override => false,
            Some(spill) => {
                // Looking expires a log's entries, so no later call may be dated before this.
                spill.seen = spill.seen.max(since.mono);
                spill.books.is_idle(&spill.rule, since)
            }
            None => self.unpack(rule).is_idle(rule, since),
        }
    }

    /// Puts the state under the rule `new`, on the terms `tenure`, or changes nothing.
    /// `packed_by` is the rule behind the word if it is packed.
    pub(crate) fn change_rule(
        &mut self,
        packed_by: &Arc<Rule>,
        (new, tenure): (&Arc<Rule>, Tenure),
        time: &Timeline,
        wakeups: &mut Wakeups,
        debt: DebtPolicy,
    ) -> Result<(), Error> {
        if is_packed(self.0) {
            *self = Self::spilled(packed_by, self.unpack(packed_by), 0);
        }
        let Some(spill) = self.spill() else {
            return Ok(());
        };
        let mono = spill.advance(time, time.now_exact()).mono;
        let now = moment(time, mono, spill.rule.aligned || new.aligned);
        let result = Change::new(&spill.rule, new).and_then(|change| {
            if debt == DebtPolicy::Check {
                change.check(&mut spill.books.states, now)?;
            }
            spill.books.carry(&change, now, wakeups);
            Ok(())
        });
        if result.is_ok() {
            (spill.rule, spill.tenure) = (new.clone(), tenure);
        }
        self.repack(now);
        result
    }
}

/// Whether a change of rule still has to see that the debt fits.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum DebtPolicy {
    Check,
    Checked,
}

#[inline(always)]
fn pack<const EXTRA: usize>(rule: &Rule, books: &Books, now: Now) -> Option<Word<EXTRA>> {
    if books.has_queue() {
        return None;
    }
    let (word, extra) = rule.pack(&books.states, now)?;
    Some(Word(word, extra))
}

impl<const EXTRA: usize> Drop for Word<EXTRA> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(pointer) = self.pointer() {
            // SAFETY: as in `spill`; and this is the last use.
            unsafe { free(pointer) };
        }
    }
}

/// # Safety
/// `pointer` came from `Box::into_raw`, and is not used again.
#[inline(never)]
unsafe fn free(pointer: *mut Spill) {
    // SAFETY: the caller's promise.
    drop(unsafe { Box::from_raw(pointer) });
}
