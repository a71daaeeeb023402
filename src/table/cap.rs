//! Room for new keys when the table is at its cap.
//!
//! Forgetting a key that is not idle would hand it a fresh start. So a shard drops only its
//! least-spent keys, and lowers its floor to the poorest of them. Every new key of that shard starts
//! from the floor, and so no key ever has more than it would have had.
//!
//! The shards take turns, so their floors sink alike: by one call's cost each time that the keys
//! which can be dropped have all been replaced. Keys that came while the table was under a quarter
//! full are not among those.
//!
//! A floor cannot stand for a block or a debt. Keys with such a penalty stay, until they are more
//! than half of the table. Those whose penalty would end soonest are then dropped.

use arrayvec::ArrayVec;

use super::contents::{Contents, Loss, Spending};
use super::key::{KEY_SIZES, Key};
use super::locked::Locked;
use super::lookup::Table;
use crate::raw::epoch;
use crate::sync::{Relaxed, contain_panic};

/// How many of a shard's keys are looked at to tell what counts as little spent.
const SAMPLE: usize = 64;
/// At least about one key in this many is dropped, so that looking at them all is worth it.
const ONE_IN: usize = 16;

/// What one shard has that could be dropped.
#[derive(Default)]
struct Survey {
    /// What its least-spent keys have spent. `None` if there are none, or so few among keys that
    /// stay that each new key would have to search for them.
    little: Option<Spending>,
    /// When each of its penalties ends, soonest first. It is empty if it has few.
    penalties: Vec<u64>,
    /// There are about two to this power of shards like it.
    depth: u32,
}

/// Which of a shard's keys to drop.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Victims {
    /// Those whose penalty ends before this time, and this many of those whose ends at it.
    Penalised {
        until: u64,
        ties: usize,
    },
    LeastSpent(Spending),
}

impl Survey {
    /// Whom to drop, if the whole table has about `penalised` keys with a penalty and may have `allowed`.
    fn victims(&self, penalised: usize, allowed: usize) -> Option<Victims> {
        let own = self.penalties.len();
        if penalised <= allowed || own == 0 {
            return self.little.map(Victims::LeastSpent);
        }
        let stay = (own as u128 * allowed as u128 / penalised as u128) as usize;
        let going = &self.penalties[..(own - stay).max(own / ONE_IN)];
        let until = *going.last()?;
        let ties = going.iter().filter(|&&end| end == until).count();
        Some(Victims::Penalised { until, ties })
    }
}

impl<K: Key, C: Contents> Table<K, C> {
    /// Drops some keys, if the table is still at its cap. Call it with no lock held.
    #[cold]
    pub(crate) fn make_room(&self) {
        // A panic in another key's code must not fail this call. It can come only from the rebuild,
        // by when the room has been made.
        contain_panic(|| self.displace_some());
        self.collect();
    }

    fn displace_some(&self) {
        let (mut deferred, guard) = (C::Deferred::default(), epoch::pin());
        let mut cursors = self.cap_cursors.lock();
        // How often each cursor has come to its end. After twice, it has been all the way round.
        let mut ends = [0; KEY_SIZES.len()];
        while self.counts.is_at_cap() {
            let mut advance = |size: usize, cursors: &mut [u64], locked: &Locked<'_, K, C>| {
                let next = locked.shard.range.end();
                cursors[size] = next.unwrap_or(0);
                ends[size] += usize::from(next.is_none());
                ends[size] < 2
            };
            // The next shard for each key size that has anything to drop.
            let mut surveys: [Survey; KEY_SIZES.len()] = Default::default();
            let allowed = self.len() / 2;
            let estimate = |survey: &Survey| survey.penalties.len() << survey.depth;
            for (size, words) in KEY_SIZES.into_iter().enumerate() {
                while let Some(mut locked) = self.lock_at(words, cursors[size], &guard) {
                    surveys[size] = locked.survey();
                    if surveys[size].little.is_some()
                        || surveys.iter().map(estimate).sum::<usize>() > allowed
                        || !advance(size, &mut *cursors, &locked)
                    {
                        break;
                    }
                }
            }
            let penalised = surveys.iter().map(estimate).sum();
            let each = surveys.iter().enumerate();
            let best = each.filter_map(|(size, it)| Some((it.victims(penalised, allowed)?, size)));
            let Some((victims, size)) = best.min() else {
                // Nearly every key has a waiter, unless a sweep has just made room. Looking again
                // at once would find the same.
                self.counts.lift_cap();
                continue;
            };
            if let Some(locked) = self.lock_at(KEY_SIZES[size], cursors[size], &guard) {
                advance(size, &mut *cursors, &locked);
                locked.displace(victims, &mut deferred);
                self.counts.lower_cap();
            }
        }
    }
}

impl<K: Key, C: Contents> Locked<'_, K, C> {
    fn survey(&mut self) -> Survey {
        let (now, mut sample) = (self.table.contents.now(), ArrayVec::<_, SAMPLE>::new());
        let (mut waiting, mut penalised) = (0, 0);
        for entry in self.writer.entries() {
            match self
                .is_droppable(entry.index())
                .then(|| self.loss(entry, now))
            {
                Some(Loss::Tokens(spending)) if sample.try_push(spending).is_err() => break,
                Some(Loss::Waiters) => waiting += 1,
                Some(Loss::Penalty(_)) => penalised += 1,
                Some(Loss::Tokens(_)) | None => {}
            }
        }
        sample.sort_unstable();
        let cutoff = sample.get(sample.len() / ONE_IN).map(|it| it.beyond_floor);
        let mut survey = Survey {
            little: (sample.iter().copied())
                .rfind(|it| Some(it.beyond_floor) == cutoff)
                .filter(|_| waiting <= SAMPLE.max(ONE_IN * sample.len())),
            penalties: Vec::new(),
            depth: self.shard.range.depth,
        };
        if penalised * ONE_IN >= sample.len() {
            for entry in self.writer.entries() {
                if let Loss::Penalty(until) = self.loss(entry, now) {
                    survey
                        .penalties
                        .extend((!C::is_pinned(entry.rule())).then_some(until));
                }
            }
            survey.penalties.sort_unstable();
        }
        survey
    }

    fn displace(mut self, mut victims: Victims, deferred: &mut C::Deferred) {
        let (table, now) = (self.table, self.table.contents.now());
        // Keys are judged by the floor as it was, or each that went would bring others down to it.
        let mut before = self.floor().clone();
        let is_for_penalties = matches!(victims, Victims::Penalised { .. });
        let has_spent = !matches!(victims, Victims::LeastSpent(it) if it.beyond_floor.is_none());
        let dropped = self.evict(
            now,
            |locked, index| is_for_penalties || locked.is_droppable(index),
            |mut state, floor| {
                let goes = match (
                    table.contents.loss(state.reborrow(), &mut before, now),
                    &mut victims,
                ) {
                    (Loss::Tokens(own), Victims::LeastSpent(most)) => {
                        own.beyond_floor <= most.beyond_floor
                    }
                    (Loss::Penalty(end), Victims::Penalised { until, ties }) => {
                        let is_tie = end == *until && *ties > 0;
                        *ties -= usize::from(is_tie);
                        end < *until || is_tie
                    }
                    _ => false,
                };
                if goes {
                    table.contents.lower_floor(floor, state, now);
                }
                goes
            },
        );
        self.settle_floor(now);
        let count = match has_spent {
            true => &table.counts.displaced,
            false => &table.counts.evicted,
        };
        count.fetch_add(dropped as u64, Relaxed);
        if self.writer.removed() > self.writer.len() {
            // As many will come before its next turn. This much room saves all but one rebuild.
            self.writer.state().expected = (dropped * 2 / 3) as u32;
            self.rebuild(None, None, deferred);
        }
    }
}
