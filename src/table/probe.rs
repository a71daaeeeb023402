//! A key on its way to a locked shard, which may take several attempts.

use super::contents::Contents;
use super::key::{self, Key, KeyWords, Lookup};
use super::lookup::Table;
use crate::raw::array::NewKey;

/// A key, with its stored form and its hash worked out.
pub(crate) struct Probe<'a, K, Q: ?Sized> {
    pub(super) key: &'a Q,
    pub(super) words: KeyWords,
    pub(super) hash: u64,
    /// The key to store, once it has been made. It is kept here, so that if it is not stored after
    /// all, it is dropped outside the lock.
    owned: Option<K>,
}

impl<K: Key, Q: Lookup<K> + ?Sized> Probe<'_, K, Q> {
    /// Runs the user's code that storing the key needs, so that a panic in it changes nothing.
    #[inline]
    pub(crate) fn prepare(&mut self) {
        if self.words.is_empty() && self.owned.is_none() {
            self.owned = Some(self.key.to_key());
        }
    }

    #[inline]
    pub(super) fn take_key(&mut self) -> NewKey<'_, K> {
        self.prepare();
        self.owned
            .take()
            .map_or(NewKey::Words(&self.words), NewKey::Owned)
    }
}

impl<K: Key, C: Contents> Table<K, C> {
    #[inline]
    pub(crate) fn probe<'a, Q: Lookup<K> + ?Sized>(&self, key: &'a Q) -> Probe<'a, K, Q> {
        let mut words = KeyWords::new();
        let hash = key::with_words(
            key,
            #[inline(always)]
            |stored| {
                stored.iter().for_each(|&word| words.push(word));
                key::hash(&self.hasher, stored, Some(key))
            },
        );
        let owned = None;
        Probe {
            key,
            words,
            hash,
            owned,
        }
    }
}
