//! The count of a limit that was replaced, kept in case a like limit comes.
//!
//! It stands still: time refills it, but only a [change](super::change) reads or writes it.

use alloc::boxed::Box;

use smallvec::SmallVec;

use super::meter::{Meter, State};
use super::rule::{MAX_WIDTH, Rule};
use super::time::Now;
use crate::sync::Arc;

/// The most counts that one bucket keeps: as many as a quota has limits.
pub(crate) const MAX_KEPT: usize = 8;

/// The counts that one bucket keeps, newest first.
pub(crate) type KeptCounts = SmallVec<[Kept; MAX_KEPT]>;

/// Two words, since a change of a table's quota makes one for each key.
#[derive(Clone, Debug)]
pub(crate) struct Kept {
    /// The count, unless it is too large for a word.
    word: u64,
    origin: Arc<Origin>,
}

/// All about a kept count but its word, which many keys can share.
#[derive(Debug)]
struct Origin {
    rule: Arc<Rule>,
    /// The limit's place in the rule.
    index: u8,
    is_shared: bool,
    until: u64,
    large: Option<Large>,
}

#[derive(Debug)]
enum Large {
    Words(Box<[u64]>),
    Unpacked(Box<State>),
}

/// Makes kept counts of one rule's limits.
pub(crate) struct Keeper {
    pub(crate) rule: Arc<Rule>,
    /// The origins that it has made, if it serves many keys.
    shared: Option<SmallVec<[Arc<Origin>; 2]>>,
}

impl Keeper {
    /// Debts and sliding counters give a limit several expiries. Past this many, none is shared.
    const MAX_SHARED: usize = 32;

    pub(crate) fn new(rule: Arc<Rule>, is_for_many: bool) -> Self {
        let shared = is_for_many.then(SmallVec::new);
        Self { rule, shared }
    }

    /// The `state` of the limit at `index`, to be kept until the time `until`.
    pub(crate) fn keep(&mut self, index: usize, state: State, now: Now, until: u64) -> Kept {
        let (meter, mut words) = (&self.rule.meters()[index], [0; MAX_WIDTH]);
        let width = (meter.width()).filter(|&width| meter.pack(&state, now, &mut words[..width]));
        let large = match width {
            Some(1) => None,
            Some(width) => Some(Large::Words(words[..width].into())),
            None => Some(Large::Unpacked(Box::new(state))),
        };
        let (word, index) = (words[0], index as u8);
        let shared = self.shared.as_mut().filter(|_| large.is_none());
        let mut made = shared.iter().flat_map(|origins| origins.iter());
        if let Some(origin) = made.find(|it| (it.index, it.until) == (index, until)) {
            let origin = origin.clone();
            return Kept { word, origin };
        }
        let shared = shared.filter(|origins| origins.len() < Self::MAX_SHARED);
        let origin = Arc::new(Origin {
            rule: self.rule.clone(),
            index,
            is_shared: shared.is_some(),
            until,
            large,
        });
        if let Some(origins) = shared {
            origins.push(origin.clone());
        }
        Kept { word, origin }
    }
}

/// Adds `new` to `counts`. Of two for one limit, and of too many, the one with less spent goes.
#[cfg(feature = "snapshot")]
pub(crate) fn add(counts: &mut KeptCounts, new: Kept, now: Now) {
    let is_same = |kept: &Kept| kept.meter().limit.same_state(&new.meter().limit);
    let spent = |kept: &Kept| kept.meter().spent(&mut kept.state(), now);
    counts.retain(|kept| now.mono < kept.until());
    let least = || (0..counts.len()).min_by_key(|&at| spent(&counts[at]));
    let rival =
        (counts.iter().position(is_same)).or_else(|| (counts.len() == MAX_KEPT).then(least)?);
    match rival {
        _ if new.until() <= now.mono => {}
        Some(at) if spent(&new) > spent(&counts[at]) => counts[at] = new,
        Some(_) => {}
        None => counts.push(new),
    }
}

impl Kept {
    pub(crate) fn meter(&self) -> &Meter {
        &self.origin.rule.meters()[usize::from(self.origin.index)]
    }

    /// When it is forgotten.
    pub(crate) fn until(&self) -> u64 {
        self.origin.until
    }

    /// A copy of the count.
    pub(crate) fn state(&self) -> State {
        match &self.origin.large {
            None => self.meter().unpack(&mut [self.word]),
            Some(Large::Words(words)) => {
                (self.meter()).unpack(&mut SmallVec::<[u64; MAX_WIDTH]>::from_slice(words))
            }
            Some(Large::Unpacked(state)) => (**state).clone(),
        }
    }

    /// The same limit and expiry, with another count.
    pub(super) fn with_state(&self, state: State, now: Now) -> Self {
        let Origin {
            rule, index, until, ..
        } = &*self.origin;
        Keeper::new(rule.clone(), false).keep(usize::from(*index), state, now, *until)
    }

    /// What it alone owns on the heap, apart from a long log's entries.
    pub(crate) fn heap_bytes(&self) -> usize {
        let large = self.origin.large.as_ref().map_or(0, |large| match large {
            Large::Words(words) => size_of_val(&**words),
            Large::Unpacked(_) => size_of::<State>(),
        });
        match self.origin.is_shared {
            true => 0,
            false => size_of::<([usize; 2], Origin)>() + large,
        }
    }
}
