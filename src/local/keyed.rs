//! The limiter with a bucket for each key.

use std::fmt;
use std::marker::PhantomData;
use std::time::Duration;

use crate::account::{Account, Manner};
use crate::clock::{Clock, Timeline};
use crate::hint::less_likely;
use crate::local::claim::{Claim, Cost};
use crate::local::wait;
use crate::model::decision::{Decision, Denied, Granted};
use crate::model::error::Error;
use crate::model::quota::Quota;
use crate::store::{Borrowed, Intent, Key, Lookup, Place, Stats, Store, Text, TextProbe};

const DEFAULT_MAX_KEYS: usize = 4_000_000;

/// A rate limiter with a bucket for each key, shared by reference or in an `Arc`.
///
/// Its methods are those of [`Limiter`](crate::Limiter), with a borrowed key in front. Every key
/// starts full.
///
/// ```
/// use penstock::KeyedLimiter;
///
/// let clients = KeyedLimiter::<String>::new("1/min burst 2".parse()?)?;
/// assert!(clients.try_acquire("alice", 2).is_ok());
/// assert!(clients.try_acquire("alice", 1).is_err());
/// assert!(clients.try_acquire("bob", 1).is_ok());
/// # Ok::<(), penstock::Error>(())
/// ```
///
/// # Memory
/// Ordinary calls drop the keys whose buckets are full again, which changes no decision. At
/// [`max_keys`](KeyedLimiterBuilder::max_keys), no key that is held is forgotten or affected.
/// Newcomers then share 8,192 overflow buckets by hash: they may be denied early or wait behind one
/// another, `refund` and `reset` do nothing for them, and none gets more than its quota.
/// [`stats`](Self::stats) shows when that happens.
pub struct KeyedLimiter<K> {
    keys: Keys<K>,
}

#[repr(u8)] // A plain tag is the quickest to test.
enum Keys<K> {
    AsGiven(Store<K, 0>),
    AsText(Store<Text, 0>),
    /// The same, with room in each slot for two joined limits.
    PairAsGiven(Store<K, 1>),
    PairAsText(Store<Text, 1>),
}

/// Runs `$body` with the limiter's store and, if named, the function that makes its probes.
/// Whether the keys are text is known at compile time.
macro_rules! with_store {
    ($limiter:expr, |$store:ident $(, $probe:ident)?| $body:expr) => {
        match &$limiter.keys {
            Keys::AsText($store) if Text::stands_for::<K>() => {
                $(let $probe = TextProbe::<K, Q>::new;)?
                $body
            }
            Keys::AsGiven($store) if !Text::stands_for::<K>() => {
                $(let $probe = Borrowed::<Q>;)?
                $body
            }
            Keys::PairAsText($store) if Text::stands_for::<K>() => {
                less_likely(());
                $(let $probe = TextProbe::<K, Q>::new;)?
                $body
            }
            Keys::PairAsGiven($store) if !Text::stands_for::<K>() => {
                less_likely(());
                $(let $probe = Borrowed::<Q>;)?
                $body
            }
            _ => unreachable!("the store was chosen by the same test"),
        }
    };
}

/// Settings for a [`KeyedLimiter`].
#[derive(Clone, Debug)]
#[must_use]
pub struct KeyedLimiterBuilder<K> {
    quota: Quota,
    clock: Option<Clock>,
    max_keys: usize,
    key: PhantomData<fn() -> K>,
}

impl<K: Key> KeyedLimiterBuilder<K> {
    /// Sets the clock, in place of [`Clock::default`].
    pub fn clock(mut self, clock: impl Into<Clock>) -> Self {
        self.clock = Some(clock.into());
        self
    }

    /// Sets the hard cap on the keys held: at least 1, and 4,000,000 by default. Nothing is
    /// allocated ahead. Keys with a quota of their own are held besides.
    pub fn max_keys(mut self, max_keys: usize) -> Self {
        self.max_keys = max_keys;
        self
    }

    /// Checks the settings and builds the limiter. Its time starts now.
    pub fn build(self) -> Result<KeyedLimiter<K>, Error> {
        if self.max_keys == 0 {
            return Err(Error::out_of_range(
                "max_keys",
                0,
                format!("1 to {}", usize::MAX),
            ));
        }
        let time = Timeline::start(self.clock.unwrap_or_default())?;
        let (quota, max_keys) = (self.quota, self.max_keys);
        let keys = match (Text::stands_for::<K>(), quota.words() == 2) {
            (false, false) => Keys::AsGiven(Store::new(quota, time, max_keys)?),
            (true, false) => Keys::AsText(Store::new(quota, time, max_keys)?),
            (false, true) => Keys::PairAsGiven(Store::new(quota, time, max_keys)?),
            (true, true) => Keys::PairAsText(Store::new(quota, time, max_keys)?),
        };
        Ok(KeyedLimiter { keys })
    }
}

impl<K: Key> KeyedLimiter<K> {
    /// An empty limiter on the default clock, or an error if the quota is out of range.
    pub fn new(quota: Quota) -> Result<Self, Error> {
        Self::builder(quota).build()
    }

    /// Starts to build a limiter with other settings.
    pub fn builder(quota: Quota) -> KeyedLimiterBuilder<K> {
        KeyedLimiterBuilder {
            quota,
            clock: None,
            max_keys: DEFAULT_MAX_KEYS,
            key: PhantomData,
        }
    }

    #[inline(always)]
    pub(crate) fn place<'a, Q: Lookup<K> + ?Sized>(&'a self, key: &'a Q) -> KeyPlace<'a, K, Q> {
        KeyPlace { limiter: self, key }
    }

    /// Takes `cost` tokens from a key's bucket if they are there now.
    /// See [`Limiter::try_acquire`](crate::Limiter::try_acquire).
    #[inline(always)]
    pub fn try_acquire<Q: Lookup<K> + ?Sized>(
        &self,
        key: &Q,
        cost: u64,
    ) -> Result<Granted, Denied> {
        self.place(key).decide(cost, Manner::Try)
    }

    /// Decides many `(key, cost)` pairs, with the results of the same calls made in order.
    ///
    /// On a large table it is several times faster: the cache misses of up to 64 keys overlap, and
    /// they share one clock read.
    ///
    /// ```
    /// # use penstock::KeyedLimiter;
    /// let limiter = KeyedLimiter::<String>::new("2/min".parse()?)?;
    /// let results = limiter.try_acquire_batch([("a", 2), ("b", 1), ("a", 1)]);
    /// assert!(matches!(results[..], [Ok(_), Ok(_), Err(_)]));
    /// # Ok::<(), penstock::Error>(())
    /// ```
    #[must_use]
    pub fn try_acquire_batch<'a, Q: Lookup<K> + ?Sized + 'a>(
        &self,
        requests: impl IntoIterator<Item = (&'a Q, u64)>,
    ) -> Vec<Result<Granted, Denied>> {
        let requests = requests.into_iter();
        with_store!(self, |store, probe| {
            store.decide_batch(requests.map(|(key, cost)| (probe(key), cost)))
        })
    }

    /// Waits for `cost` tokens, first come, first served for each key.
    /// See [`Limiter::acquire`](crate::Limiter::acquire), also for cancel safety.
    #[cfg(feature = "tokio")]
    #[inline(always)]
    pub fn acquire<'a, Q: Lookup<K> + Sync + ?Sized>(
        &'a self,
        key: &'a Q,
        cost: u64,
    ) -> impl Future<Output = Result<Granted, Denied>> + Send + 'a {
        wait::acquire(self.place(key), cost, None)
    }

    /// Waits no longer than `max_wait`. See [`Limiter::acquire_within`](crate::Limiter::acquire_within).
    #[cfg(feature = "tokio")]
    #[inline(always)]
    pub fn acquire_within<'a, Q: Lookup<K> + Sync + ?Sized>(
        &'a self,
        key: &'a Q,
        cost: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Result<Granted, Denied>> + Send + 'a {
        wait::acquire(self.place(key), cost, Some(max_wait))
    }

    /// Blocks the thread until it has `cost` tokens.
    /// See [`Limiter::acquire_blocking`](crate::Limiter::acquire_blocking).
    #[inline]
    pub fn acquire_blocking<Q: Lookup<K> + ?Sized>(
        &self,
        key: &Q,
        cost: u64,
    ) -> Result<Granted, Denied> {
        wait::acquire_blocking(self.place(key), cost, None)
    }

    /// Blocks no longer than `max_wait`.
    /// See [`Limiter::acquire_blocking_within`](crate::Limiter::acquire_blocking_within).
    #[inline]
    pub fn acquire_blocking_within<Q: Lookup<K> + ?Sized>(
        &self,
        key: &Q,
        cost: u64,
        max_wait: Duration,
    ) -> Result<Granted, Denied> {
        wait::acquire_blocking(self.place(key), cost, Some(max_wait))
    }

    /// The whole tokens that a key could take now. Looking does not add the key.
    pub fn available<Q: Lookup<K> + ?Sized>(&self, key: &Q) -> u64 {
        self.place(key).available()
    }

    /// Takes as many tokens as a key has, up to `tokens`, and says how many.
    pub fn take_up_to<Q: Lookup<K> + ?Sized>(&self, key: &Q, tokens: u64) -> u64 {
        self.place(key).take_up_to(tokens)
    }

    /// Gives tokens back to a key. See [`Limiter::refund`](crate::Limiter::refund).
    pub fn refund<Q: Lookup<K> + ?Sized>(&self, key: &Q, tokens: u64) {
        self.place(key).refund(tokens);
    }

    /// Takes tokens after the fact, into debt if need be. See [`Limiter::charge`](crate::Limiter::charge).
    pub fn charge<Q: Lookup<K> + ?Sized>(&self, key: &Q, tokens: u64) -> Result<(), Error> {
        self.place(key).charge(tokens)
    }

    /// Fills a key's bucket and forgives its debt. It keeps a quota of its own.
    pub fn reset<Q: Lookup<K> + ?Sized>(&self, key: &Q) {
        self.place(key).reset();
    }

    /// A cost to take together with others, through [`try_acquire_all`](crate::try_acquire_all).
    pub fn claim<'a, Q: Lookup<K> + ?Sized>(&'a self, key: &'a Q, cost: u64) -> impl Claim + 'a {
        Cost(self.place(key), cost)
    }

    /// The quota of the keys that have none of their own.
    pub fn quota(&self) -> Quota {
        with_store!(self, |store| store.quota())
    }

    /// Changes the quota of every key that has none of its own, as
    /// [`Limiter::set_quota`](crate::Limiter::set_quota) does for one bucket.
    ///
    /// The shards change one after another while they serve, so the call takes time in proportion
    /// to the keys held. If a key's `Hash` or `Clone` panics, call it again to finish the change.
    pub fn set_quota(&self, quota: Quota) -> Result<(), Error> {
        with_store!(self, |store| store.set_quota(quota))
    }

    /// The quota in force for a key: its own, or the limiter's.
    pub fn key_quota<Q: Lookup<K> + ?Sized>(&self, key: &Q) -> Quota {
        self.place(key)
            .update(Intent::Look, |account| account.rule.quota.clone())
    }

    /// Gives one key a quota of its own, of the same kinds as the limiter's, until it is removed.
    /// The balance carries over as in [`Limiter::set_quota`](crate::Limiter::set_quota).
    pub fn set_key_quota<Q: Lookup<K> + ?Sized>(&self, key: &Q, quota: Quota) -> Result<(), Error> {
        with_store!(self, |store, probe| store
            .set_key_quota(&probe(key), Some(quota)))
        .map(drop)
    }

    /// Returns a key to the limiter's quota, with its balance carried over. Says whether it had one
    /// of its own. It fails, and changes nothing, if the limiter's quota could not hold its debt.
    pub fn remove_key_quota<Q: Lookup<K> + ?Sized>(&self, key: &Q) -> Result<bool, Error> {
        with_store!(self, |store, probe| store.set_key_quota(&probe(key), None))
    }

    /// The keys held, not counting those with a quota of their own. Never more than `max_keys`.
    pub fn len(&self) -> usize {
        with_store!(self, |store| store.len())
    }

    /// Whether [`len`](Self::len) is 0.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Counts for monitoring. It takes each shard's lock in turn.
    pub fn stats(&self) -> Stats {
        with_store!(self, |store| store.stats())
    }

    /// Drops every key whose bucket is full, now. Ordinary calls do the same within seconds.
    pub fn sweep(&self) {
        with_store!(self, |store| store.sweep());
    }
}

impl<K: Key> fmt::Debug for KeyedLimiter<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut limiter = f.debug_struct("KeyedLimiter");
        limiter
            .field("quota", &self.quota())
            .field("len", &self.len());
        limiter.finish_non_exhaustive()
    }
}

/// One key's bucket.
pub(crate) struct KeyPlace<'a, K, Q: ?Sized> {
    limiter: &'a KeyedLimiter<K>,
    key: &'a Q,
}

impl<K: Key> KeyedLimiter<K> {
    /// Grants `cost` by the short path and reports how the limit stands, or does nothing.
    #[cfg(feature = "http")]
    #[inline(always)]
    pub(crate) fn grant_reporting<Q: Lookup<K> + ?Sized>(
        &self,
        key: &Q,
        cost: u64,
        report: &mut crate::account::Report,
    ) -> bool {
        with_store!(self, |store, probe| store.grant_reporting(
            probe(key),
            cost,
            report
        ))
    }

    pub(crate) fn time(&self) -> &Timeline {
        with_store!(self, |store| store.time())
    }
}

impl<K: Key, Q: Lookup<K> + ?Sized> Place for KeyPlace<'_, K, Q> {
    fn time(&self) -> &Timeline {
        self.limiter.time()
    }

    #[inline(always)]
    fn decide(&self, cost: u64, manner: Manner) -> Decision {
        with_store!(self.limiter, |store, probe| store.decide(
            probe(self.key),
            cost,
            manner
        ))
    }

    fn update<R>(&self, intent: Intent, op: impl FnMut(&mut Account<'_>) -> R) -> R {
        with_store!(self.limiter, |store, probe| store.update(
            &probe(self.key),
            intent,
            op
        ))
    }

    fn with_quota_fixed<R>(&self, body: impl FnOnce() -> R) -> R {
        with_store!(self.limiter, |store| store.with_quota_fixed(body))
    }
}
