//! The limiter with a bucket for each key.

use std::fmt;
use std::marker::PhantomData;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::time::Duration;

use super::contents::Buckets;
use super::plans::Plans;
use super::route::Keys;
use super::view::KeyedView;
use crate::clock::{Clock, Timeline};
use crate::local::claim::Claim;
use crate::local::operations::QuotaInForce;
use crate::local::verbs::unplanned;
use crate::model::decision::{Denied, Granted};
use crate::model::error::Error;
use crate::model::quota::Quota;
use crate::model::rule::{Rule, Scope};
use crate::model::standing::{Receipt, Standing};
use crate::table::{Key, Lookup, Stats, Table};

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
/// [`max_keys`](KeyedLimiterBuilder::max_keys), the keys that have spent least are dropped too, and
/// new keys then start with no more than those had left. So no key gets more than its quota, and a
/// new one loses about one call's cost for each time that a flood fills the table again.
/// [`stats`](Self::stats) shows when that happens.
pub struct KeyedLimiter<K> {
    pub(crate) keys: Keys<K>,
}

// No panic leaves a bucket or the table half changed.
impl<K: Key> UnwindSafe for KeyedLimiter<K> {}
impl<K: Key> RefUnwindSafe for KeyedLimiter<K> {}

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
        let rule = Rule::new(
            &self.quota,
            Scope::Limiter,
            time.moment(0, self.quota.is_aligned()),
            0,
        )?;
        let keys = Keys {
            table: Table::new(
                Buckets {
                    time,
                    plans: Plans::default(),
                },
                rule,
                self.max_keys,
            ),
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

    #[inline]
    pub(crate) fn view(&self) -> KeyedView<'_, K> {
        KeyedView::new(self, None, None)
    }

    /// The same limiter, with every verb under `plan` in place of its quota: for plans that live in
    /// your own database.
    ///
    /// A verb that takes or changes anything moves the key to the plan, and its balance carries over
    /// as in [`Limiter::set_quota`](crate::Limiter::set_quota). A plain call for tokens moves it back
    /// to the limiter's quota. Other plain verbs use the key's last quota, but only for as long as
    /// the key is held, so name the plan in every call. A quota given by
    /// [`set_key_quota`](Self::set_key_quota) wins over any plan.
    ///
    /// ```
    /// # use penstock::{KeyedLimiter, Quota};
    /// let clients = KeyedLimiter::<String>::new("10/day".parse()?)?;
    /// let pro: Quota = "100/h and 1000/day".parse()?;
    /// assert_eq!(clients.with_quota(&pro).try_acquire("alice", 30)?.remaining(), 70);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[inline]
    pub fn with_quota<'a>(&'a self, plan: &'a Quota) -> KeyedView<'a, K> {
        self.view().with_quota(plan)
    }

    /// The same limiter, for calls that pass only if they leave their key `reserve` tokens.
    /// See [`Limiter::background`](crate::Limiter::background).
    #[inline]
    pub fn background(&self, reserve: u64) -> KeyedView<'_, K> {
        self.view().background(reserve)
    }

    /// Takes `cost` tokens from a key's bucket if they are there now.
    /// See [`Limiter::try_acquire`](crate::Limiter::try_acquire).
    #[inline(always)]
    pub fn try_acquire<Q: Lookup<K> + ?Sized>(
        &self,
        key: &Q,
        cost: u64,
    ) -> Result<Granted, Denied> {
        self.view().try_acquire(key, cost)
    }

    /// Short for [`with_quota`](Self::with_quota) and then `try_acquire`.
    #[inline(always)]
    pub fn try_acquire_with<Q: Lookup<K> + ?Sized>(
        &self,
        key: &Q,
        cost: u64,
        quota: &Quota,
    ) -> Result<Granted, Denied> {
        self.with_quota(quota).try_acquire(key, cost)
    }

    /// Like [`try_acquire`](Self::try_acquire), with a receipt to [`settle`](Self::settle).
    pub fn try_acquire_refundable<Q: Lookup<K> + ?Sized>(
        &self,
        key: &Q,
        cost: u64,
    ) -> Result<Receipt, Denied> {
        self.view().try_acquire_refundable(key, cost)
    }

    /// Decides many `(key, cost)` pairs, with the results of the same calls made in order.
    ///
    /// On a large table it is several times faster: the cache misses of up to 64 keys overlap, and
    /// they share one clock read. Only a `log` reads the clock for each key.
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
        self.keys.decide_batch(requests.into_iter())
    }

    /// Waits for `cost` tokens, first come, first served for each key.
    /// See [`Limiter::acquire`](crate::Limiter::acquire), also for cancel safety.
    #[cfg(any(feature = "tokio", feature = "async"))]
    #[inline(always)]
    pub fn acquire<'a, Q: Lookup<K> + Sync + ?Sized>(
        &'a self,
        key: &'a Q,
        cost: u64,
    ) -> impl Future<Output = Result<Granted, Denied>> + Send + 'a {
        self.view().acquire(key, cost)
    }

    /// Waits no longer than `max_wait`. See [`Limiter::acquire_within`](crate::Limiter::acquire_within).
    #[cfg(any(feature = "tokio", feature = "async"))]
    #[inline(always)]
    pub fn acquire_within<'a, Q: Lookup<K> + Sync + ?Sized>(
        &'a self,
        key: &'a Q,
        cost: u64,
        max_wait: Duration,
    ) -> impl Future<Output = Result<Granted, Denied>> + Send + 'a {
        self.view().acquire_within(key, cost, max_wait)
    }

    /// Blocks the thread until it has `cost` tokens.
    /// See [`Limiter::acquire_blocking`](crate::Limiter::acquire_blocking).
    #[inline]
    pub fn acquire_blocking<Q: Lookup<K> + ?Sized>(
        &self,
        key: &Q,
        cost: u64,
    ) -> Result<Granted, Denied> {
        self.view().acquire_blocking(key, cost)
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
        self.view().acquire_blocking_within(key, cost, max_wait)
    }

    /// The whole tokens that a key could take now. Looking does not add the key.
    #[inline(always)]
    pub fn available<Q: Lookup<K> + ?Sized>(&self, key: &Q) -> u64 {
        self.view().available(key)
    }

    /// How each of a key's limits stands. Looking takes nothing, and does not add the key.
    /// See [`Limiter::standing`](crate::Limiter::standing).
    pub fn standing<Q: Lookup<K> + ?Sized>(&self, key: &Q) -> Standing {
        unplanned(self.view().standing(key))
    }

    /// Short for [`with_quota`](Self::with_quota) and then `standing`.
    pub fn standing_with<Q: Lookup<K> + ?Sized>(
        &self,
        key: &Q,
        quota: &Quota,
    ) -> Result<Standing, Error> {
        self.with_quota(quota).standing(key)
    }

    /// Calls `visit` with each key that is held and its standing, in no order, while decisions go on.
    ///
    /// A key that is held throughout is visited once. `visit` runs with no lock held, so it may
    /// call the limiter.
    ///
    /// ```
    /// # use penstock::KeyedLimiter;
    /// let clients = KeyedLimiter::<String>::new("2/h".parse()?)?;
    /// clients.try_acquire("alice", 2)?;
    /// clients.try_acquire("bob", 1)?;
    ///
    /// let mut limited = Vec::new();
    /// clients.for_each(|key, standing| limited.extend(standing.is_limited().then(|| key.clone())));
    /// assert_eq!(limited, ["alice"]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn for_each(&self, mut visit: impl FnMut(&K, &Standing)) {
        self.keys.for_each(&mut visit);
    }

    /// Takes as many tokens as a key has, up to `tokens`, and says how many.
    pub fn take_up_to<Q: Lookup<K> + ?Sized>(&self, key: &Q, tokens: u64) -> u64 {
        self.view().take_up_to(key, tokens)
    }

    /// Gives tokens back to a key. See [`Limiter::refund`](crate::Limiter::refund).
    #[inline]
    pub fn refund<Q: Lookup<K> + ?Sized>(&self, key: &Q, tokens: u64) {
        unplanned(self.view().refund(key, tokens));
    }

    /// Gives back what a grant to this key still costs, up to `tokens`.
    /// See [`Limiter::refund_grant`](crate::Limiter::refund_grant).
    pub fn refund_grant<Q: Lookup<K> + ?Sized>(&self, key: &Q, receipt: Receipt, tokens: u64) {
        unplanned(self.view().refund_grant(key, receipt, tokens));
    }

    /// Takes tokens after the fact, into debt if need be. See [`Limiter::charge`](crate::Limiter::charge).
    #[inline(always)]
    pub fn charge<Q: Lookup<K> + ?Sized>(&self, key: &Q, tokens: u64) -> Result<(), Error> {
        self.view().charge(key, tokens)
    }

    /// Makes the grant that `receipt` is for cost `real_cost`. See [`Limiter::settle`](crate::Limiter::settle).
    ///
    /// It may come at any time. A key that is no longer held is charged under the grant's plan, and
    /// one that has moved to another quota is settled there, and stays there.
    pub fn settle<Q: Lookup<K> + ?Sized>(
        &self,
        key: &Q,
        receipt: Receipt,
        real_cost: u64,
    ) -> Result<(), Error> {
        self.view().settle(key, receipt, real_cost)
    }

    /// Sets the whole tokens of one of a key's limits.
    /// See [`Limiter::set_remaining`](crate::Limiter::set_remaining).
    pub fn set_remaining<Q: Lookup<K> + ?Sized>(
        &self,
        key: &Q,
        limit_index: usize,
        tokens: u64,
    ) -> Result<(), Error> {
        self.view().set_remaining(key, limit_index, tokens)
    }

    /// Denies a key's calls and holds its waiters for `duration`.
    /// See [`Limiter::block`](crate::Limiter::block).
    pub fn block<Q: Lookup<K> + ?Sized>(&self, key: &Q, duration: Duration) -> Result<(), Error> {
        self.view().block(key, duration)
    }

    /// Lifts a key's block, and leaves what it has spent.
    pub fn unblock<Q: Lookup<K> + ?Sized>(&self, key: &Q) {
        unplanned(self.view().unblock(key));
    }

    /// Fills a key's bucket, forgives its debt and lifts its block. It keeps a quota of its own.
    pub fn reset<Q: Lookup<K> + ?Sized>(&self, key: &Q) {
        unplanned(self.view().reset(key));
    }

    /// A cost to take together with others, through [`try_acquire_all`](crate::try_acquire_all).
    #[inline]
    pub fn claim<'a, Q: Lookup<K> + Sync + ?Sized>(
        &'a self,
        key: &'a Q,
        cost: u64,
    ) -> impl Claim + 'a {
        self.view().claim(key, cost)
    }

    /// The quota of the keys that have none of their own.
    pub fn quota(&self) -> Quota {
        self.keys.table.rule().quota()
    }

    /// Changes the quota of every key that has none of its own, as
    /// [`Limiter::set_quota`](crate::Limiter::set_quota) does for one bucket.
    ///
    /// The shards change one after another while they serve, so the call takes time in proportion
    /// to the keys held. If a key's `Hash` or `Clone` panics, call it again to finish the change.
    pub fn set_quota(&self, quota: Quota) -> Result<(), Error> {
        self.keys.set_quota(&quota, None)
    }

    /// The quota in force for a key: its own, or the limiter's.
    pub fn key_quota<Q: Lookup<K> + ?Sized>(&self, key: &Q) -> Quota {
        self.keys.run(key, None, QuotaInForce())
    }

    /// Gives one key a quota of its own, of any shape, until it is removed. Such a key is never
    /// dropped, and does not count towards `max_keys`.
    /// The balance carries over as in [`Limiter::set_quota`](crate::Limiter::set_quota).
    pub fn set_key_quota<Q: Lookup<K> + ?Sized>(&self, key: &Q, quota: Quota) -> Result<(), Error> {
        self.keys.set_key_quota(key, Some(&quota)).map(drop)
    }

    /// Returns a key to the limiter's quota, with its balance carried over. Says whether it had one
    /// of its own.
    pub fn remove_key_quota<Q: Lookup<K> + ?Sized>(&self, key: &Q) -> Result<bool, Error> {
        self.keys.set_key_quota(key, None)
    }

    /// The keys held, not counting those with a quota of their own. It is never more than
    /// `max_keys`, unless the keys past the first quarter of that all have waiters.
    pub fn len(&self) -> usize {
        self.keys.table.len()
    }

    /// Whether [`len`](Self::len) is 0.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Counts for monitoring.
    pub fn stats(&self) -> Stats {
        self.keys.table.stats()
    }

    /// Drops every key whose bucket is full, now. Ordinary calls do the same in passing.
    ///
    /// After a change of quota a key stays until the counts that it keeps have expired.
    pub fn sweep(&self) {
        self.keys.table.sweep();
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
