//! Going through all the keys.

use std::convert::Infallible;

use super::contents::Buckets;
use super::route::Keys;
use crate::local::account::Wakeups;
use crate::local::driver::{self, Miss};
use crate::local::operations::Report;
use crate::model::standing::Standing;
use crate::table::{Key, Locked};

impl<K: Key> Keys<K> {
    /// Calls `visit` with each key and its standing, with no lock held.
    pub(super) fn for_each(&self, visit: &mut dyn FnMut(&K, &Standing)) {
        // The copies are kept out here, so that after a panic they are dropped outside the lock.
        let copies = &mut Vec::new();
        let copy = |mut shard: Locked<'_, K, Buckets>,
                    from,
                    copies: &mut Vec<_>,
                    wakeups: &mut Wakeups| {
            for entry in shard.entries(from) {
                let (mut standing, slot, rule) = (Standing::default(), entry.slot(), entry.rule());
                let report = &mut Report(&mut standing);
                driver::run(slot, rule, self.time(), report, Miss::NotTried, wakeups);
                copies.push((shard.key(entry), standing));
            }
        };
        let Ok(()) = self.table.each_shard(copies, copy, |copies| {
            (copies.drain(..)).for_each(|(key, standing)| visit(&key, &standing));
            Ok::<(), Infallible>(())
        });
    }
}
