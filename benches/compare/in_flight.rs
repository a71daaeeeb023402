//! A permit taken and dropped, beside the map of counters that a program would otherwise keep.

use std::convert::identity;
use std::hint::black_box;

use dashmap::DashMap;
use penstock::{InFlightLimiter, Key};

use crate::chart::Chart;
use crate::harness::{race, row, table};
use crate::work::{ROUNDS, Traffic, Verdict, address, grouped, nanos, ratio};

const MAX: u32 = 100;

/// If it `CLEANS`, a key goes when its count is back at 0, so that like penstock's table it does not
/// grow for ever.
struct Counters<K, const CLEANS: bool>(DashMap<K, u32, ahash::RandomState>);

impl<K: Key, const CLEANS: bool> Counters<K, CLEANS> {
    fn take(&self, key: &K) -> bool {
        let mut count = self.0.entry(key.clone()).or_insert(0);
        let has_room = *count < MAX;
        *count += u32::from(has_room);
        has_room
    }

    fn release(&self, key: &K) {
        self.0.remove_if_mut(key, |_, count| {
            *count -= 1;
            CLEANS && *count == 0
        });
    }

    fn take_and_release(&self, key: &K) -> bool {
        let taken = self.take(key);
        if taken {
            self.release(black_box(key));
        }
        taken
    }
}

pub fn permits(_: &mut Chart) {
    let columns = [
        "Work",
        "penstock",
        "`DashMap` with ahash",
        "if it never removes a key",
        "v. `DashMap`",
        "v. never removing",
    ];
    table("An in-flight permit, taken and dropped", &columns);
    for count in [1_000, 100_000] {
        rows("u64", &Traffic::uniform(count, identity));
        rows("IpAddr", &Traffic::uniform(count, address));
    }
}

fn rows<K: Key>(label: &str, traffic: &Traffic<K>) {
    for threads in [1, 2] {
        let shape = (threads, Verdict::Admit);
        let ours = InFlightLimiter::<K>::new(MAX).unwrap();
        let cleaned = Counters::<K, true>(DashMap::default());
        let kept = Counters::<K, false>(DashMap::default());
        let times = race(
            ROUNDS,
            &mut [
                traffic.contender(shape, |key| black_box(ours.try_acquire(key)).is_ok()),
                traffic.contender(shape, |key| cleaned.take_and_release(key)),
                traffic.contender(shape, |key| kept.take_and_release(key)),
            ],
        );
        let mut cells = vec![format!(
            "{} {label}, {threads} thr.",
            grouped(traffic.keys.len())
        )];
        cells.extend(times.iter().copied().map(nanos));
        cells.extend([times[1], times[2]].map(|time| ratio(time / times[0])));
        row(&cells);
    }
}
