//! Taking from several limiters, all or nothing.

use core::fmt;

use smallvec::SmallVec;

use super::access::{Line, Planned};
use super::account::{Mode, OpenAccount};
use super::driver::Operation;
use super::operations::{Attempt, GiveBack, Take};
use crate::clock::{Reading, Timeline};
use crate::model::decision::{Decision, Denied, Granted};
use crate::model::limits::{Limits, Refund};
use crate::model::packed::Work;
use crate::model::request::Request;
use crate::model::standing::{Receipt, Standing};
use crate::model::time::Now;
use crate::sync::{Mutex, contain_panic};

/// A cost at one limiter, for [`try_acquire_all`] and for waiting on several limiters. It is made by
/// [`Limiter::claim`](crate::Limiter::claim) or by `KeyedLimiter::claim`.
#[allow(private_bounds)]
pub trait Claim: Claimed + fmt::Debug + Send + Sync {
    /// The same claim, which keeps a receipt when it is granted.
    ///
    /// ```
    /// use penstock::{Claim, Limiter, try_acquire_all};
    ///
    /// let (requests, tokens) = (Limiter::new("60/h".parse()?)?, Limiter::new("9000/day".parse()?)?);
    /// let estimate = tokens.claim(500).refundable();
    /// try_acquire_all(&[&requests.claim(1), &estimate])?;
    /// if let Some(receipt) = estimate.into_receipt() {
    ///     tokens.settle(receipt, 120)?;
    /// }
    /// assert_eq!(tokens.available(), 8_880);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    fn refundable(self) -> Refundable<Self>
    where
        Self: Sized,
    {
        Refundable(self, Mutex::new(None))
    }
}

/// The steps of taking a claim.
pub(crate) trait Claimed {
    fn request(&self) -> Request;

    fn line(&self) -> &(dyn Line + Sync);

    /// Takes the cost or sees whether it fits, as `step` says. Gives the grant's date too.
    fn decide(&self, step: Step<'_>) -> (Decision, Now);

    fn give_back(&self, date: Now);

    /// Keeps the standing after a grant that was waited for, if this claim wants it.
    #[inline]
    fn keep(&self, _standing: &mut dyn FnMut() -> Standing) {}
}

/// A claim's look or take, on a clock reading that all the claims share.
pub(crate) struct Step<'a> {
    attempt: Attempt,
    only_looks: bool,
    reading: &'a mut Reading,
    standing: Option<&'a mut Standing>,
}

impl Work for Step<'_> {
    type Output = (Decision, Now);

    #[inline(always)]
    fn run(&mut self, limits: &mut impl Limits) -> Option<Self::Output> {
        let decision = match self.only_looks {
            true => self.attempt.check(limits)?.map(|()| Granted::UNLIMITED),
            false => self.attempt.run(limits)?,
        };
        if let Some(standing) = &mut self.standing {
            limits.report(0, standing);
        }
        Some((decision, limits.now()))
    }
}

impl Operation for Step<'_> {
    const ONLY_TAKES: bool = true;
    const DECIDES: bool = true;

    fn on_heap(&mut self, account: &mut OpenAccount<'_>) -> Self::Output {
        let Attempt { request, mode } = self.attempt;
        let decision = match self.only_looks {
            true => account.check(request, mode).map(|()| Granted::UNLIMITED),
            false => account.take(request, mode),
        };
        if let Some(standing) = &mut self.standing {
            account.report(standing);
        }
        (decision, account.now.before(account.backdated))
    }

    #[inline]
    fn reports(&self) -> bool {
        self.standing.is_some()
    }

    #[inline]
    fn writes(&self) -> bool {
        !self.only_looks && self.attempt.writes()
    }

    #[inline]
    fn time(&mut self, time: &Timeline) -> u64 {
        time.now_sharing(self.reading)
    }

    #[inline]
    fn denial((decision, _): &Self::Output) -> Option<&Denied> {
        Take::denial(decision)
    }

    /// The reading may be older than the word.
    #[inline]
    fn doubts(&self, _: &Timeline, _: Option<u64>, _: &Denied) -> bool {
        true
    }

    fn for_invalid_quota() -> Self::Output {
        (Take::for_invalid_quota(), Now::default())
    }

    #[inline]
    fn reload((decision, Now { mono, wall }): Self::Output) -> Self::Output {
        (Take::reload(decision), Now { mono, wall })
    }

    #[inline(always)]
    fn copied(self) -> Self {
        let attempt = self.attempt.copied();
        Self { attempt, ..self }
    }
}

/// What a claim asks of one bucket.
pub(crate) struct Cost<B> {
    pub(crate) bucket: B,
    pub(crate) request: Request,
}

impl<B: Planned + Send + Sync> Claim for Cost<B> {}

impl<B: Planned + Sync> Claimed for Cost<B> {
    #[inline]
    fn request(&self) -> Request {
        self.request
    }

    fn line(&self) -> &(dyn Line + Sync) {
        &self.bucket
    }

    #[inline(always)]
    fn decide(&self, step: Step<'_>) -> (Decision, Now) {
        self.bucket.run(step)
    }

    fn give_back(&self, date: Now) {
        let refund = Refund {
            tokens: self.request.cost,
            cost: self.request.cost,
            date,
            standing: None,
        };
        self.bucket.run_under(None, GiveBack(refund));
    }
}

impl<B> fmt::Debug for Cost<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Claim")
            .field("cost", &self.request.cost)
            .finish_non_exhaustive()
    }
}

/// A claim that keeps a receipt when it is granted. See [`Claim::refundable`].
#[derive(Debug)]
pub struct Refundable<C>(C, Mutex<Option<Standing>>);

impl<C: Claim> Refundable<C> {
    /// The receipt for the last grant of this claim, if there was one.
    pub fn into_receipt(self) -> Option<Receipt> {
        let standing = self.1.lock().take()?;
        Some(Receipt::new(self.request().cost, standing))
    }
}

impl<C: Claim> Claim for Refundable<C> {}

impl<C: Claim> Claimed for Refundable<C> {
    fn request(&self) -> Request {
        self.0.request()
    }

    fn line(&self) -> &(dyn Line + Sync) {
        self.0.line()
    }

    fn decide(&self, step: Step<'_>) -> (Decision, Now) {
        let (mut standing, only_looks) = (Standing::default(), step.only_looks);
        let decided = self.0.decide(Step {
            attempt: step.attempt,
            only_looks,
            reading: step.reading,
            standing: Some(&mut standing),
        });
        if decided.0.is_ok() && !only_looks {
            *self.1.lock() = Some(standing);
        }
        decided
    }

    fn give_back(&self, date: Now) {
        *self.1.lock() = None;
        self.0.give_back(date);
    }

    fn keep(&self, standing: &mut dyn FnMut() -> Standing) {
        *self.1.lock() = Some(standing());
    }
}

/// Takes every claim, or none: this user's limit and the global one, say.
///
/// A denial reports the longest wait, and [`Denied::claim_index`] says whose it is. A grant reports
/// the fewest tokens left.
///
/// All the claims are checked before any is taken. If another thread empties one in between, those
/// already taken are put back, less whatever their buckets have refilled in that moment: at most
/// this call's cost is lost. Nothing is ever over-granted. Put the most contended limiter last, since the last
/// claim is never put back. Several limits on one key are better joined by
/// [`Quota::and`](crate::Quota::and), which is exact.
///
/// ```
/// use penstock::{KeyedLimiter, Limiter, Quota, try_acquire_all};
///
/// let users = KeyedLimiter::<String>::new(Quota::per_hour(10))?;
/// let global = Limiter::new(Quota::per_hour(3))?;
///
/// let denied = try_acquire_all(&[&users.claim("alice", 5), &global.claim(5)]).unwrap_err();
/// assert_eq!(denied.claim_index(), 1);
/// assert_eq!(users.available("alice"), 10);
/// # Ok::<(), penstock::Error>(())
/// ```
#[inline(always)]
pub fn try_acquire_all(claims: &[&dyn Claim]) -> Result<Granted, Denied> {
    take_all(claims, Mode::Try)
}

#[inline(always)]
pub(super) fn take_all(claims: &[&dyn Claim], mode: Mode) -> Decision {
    let mut reading = Reading::default();
    // Taking the first claim checks it, so it needs a look only to find the longest wait.
    for (index, claim) in claims.iter().enumerate().skip(1) {
        if let (Err(denied), _) = decide(*claim, mode, true, &mut reading) {
            return Err(longest_wait(claims, mode, by_claim(index, denied)));
        }
    }
    let mut all = Granted::UNLIMITED;
    take_each(
        claims,
        #[inline(always)]
        |index, claim| {
            let (decision, date) = decide(claim, mode, false, &mut reading);
            all = all.and(decision.map_err(|denied| by_claim(index, denied))?);
            Ok(date)
        },
    )?;
    Ok(all)
}

/// Takes each claim by `take`, which gives the grant's date. If that fails for one, or a key panics,
/// those before it are given back.
#[inline(always)]
pub(super) fn take_each<E>(
    claims: &[&dyn Claim],
    mut take: impl FnMut(usize, &dyn Claim) -> Result<Now, E>,
) -> Result<(), E> {
    let mut dates = SmallVec::<[Now; 4]>::new();
    for (index, claim) in claims.iter().enumerate() {
        let rollback = Rollback {
            claims,
            dates: &dates,
        };
        let date = take(index, *claim)?;
        core::mem::forget(rollback);
        if index + 1 < claims.len() {
            dates.push(date);
        }
    }
    Ok(())
}

#[inline(always)]
fn decide(
    claim: &dyn Claim,
    mode: Mode,
    only_looks: bool,
    reading: &mut Reading,
) -> (Decision, Now) {
    claim.decide(Step {
        attempt: Attempt {
            request: claim.request(),
            mode,
        },
        only_looks,
        reading,
        standing: None,
    })
}

/// Looks at the claims that were not looked at before `denied`, for one with a longer wait.
#[inline(never)]
fn longest_wait(claims: &[&dyn Claim], mode: Mode, denied: Denied) -> Denied {
    let mut reading = Reading::default();
    let mut denial = |index: usize| {
        Some(by_claim(
            index,
            decide(claims[index], mode, true, &mut reading).0.err()?,
        ))
    };
    let first = denial(0).map_or(denied, |first| first.and(denied));
    (denied.claim_index() + 1..claims.len())
        .filter_map(denial)
        .fold(first, Denied::and)
}

/// The first claims, which were granted at these dates. Dropping it gives them back.
struct Rollback<'a> {
    claims: &'a [&'a dyn Claim],
    dates: &'a [Now],
}

impl Drop for Rollback<'_> {
    #[inline]
    fn drop(&mut self) {
        give_back(self.claims, self.dates);
    }
}

#[cold]
#[inline(never)]
fn give_back(claims: &[&dyn Claim], dates: &[Now]) {
    for (claim, &date) in claims.iter().zip(dates).rev() {
        contain_panic(|| claim.give_back(date));
    }
}

#[inline]
pub(super) fn by_claim(index: usize, denied: Denied) -> Denied {
    let claim = index as u32;
    Denied { claim, ..denied }
}
