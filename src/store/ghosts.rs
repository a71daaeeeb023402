//! Tells a flood of keys that never come back from a large set of regular clients.
//!
//! A client under its limit is full at each call. Dropping it at once would make it a new key every
//! time; keeping every key of a flood for a while would make the table large and slow. So a shard
//! that has to grow drops what is full and remembers a few of those keys. If one of them comes back,
//! it grants a grace period from then on. Either way only full buckets go, so no decision changes.

const SAMPLES: usize = 32;
/// How long a key that came back keeps its shard patient, in nanoseconds.
const PATIENCE: u64 = 60_000_000_000;

#[derive(Default)]
pub(super) struct Ghosts {
    hashes: Option<Box<[u64; SAMPLES]>>,
    patient_until: u64,
}

fn index(hash: u64) -> usize {
    hash as usize % SAMPLES
}

impl Ghosts {
    pub(super) fn is_patient(&self, now: u64) -> bool {
        now < self.patient_until
    }

    pub(super) fn remember(&mut self, dropped: impl Iterator<Item = u64>) {
        for hash in dropped.take(SAMPLES) {
            self.hashes.get_or_insert_default()[index(hash)] = hash;
        }
    }

    #[inline]
    pub(super) fn note_arrival(&mut self, hash: u64, now: u64) {
        if self
            .hashes
            .as_ref()
            .is_some_and(|hashes| hashes[index(hash)] == hash)
        {
            self.patient_until = now.saturating_add(PATIENCE);
        }
    }
}
