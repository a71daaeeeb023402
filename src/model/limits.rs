//! Operations on all the limits of a bucket together. "All limits or none" is written here, once.

use alloc::boxed::Box;
use alloc::format;

use super::algorithm::{Balance, Grant};
use super::decision::{Decision, Denied, Granted};
use super::error::Error;
use super::hint::less_likely;
use super::meter::Meter;
use super::rule::{Rule, Scope};
use super::standing::{LimitStanding, Receipt, Standing};
use super::time::Now;

/// A bucket's limits at one moment, wherever their states are stored.
///
/// An implementation says how to reach each limit's [`Balance`]. The closures here are inlined into
/// it, so each algorithm gets code of its own and no call goes through the `dyn`.
pub(crate) trait Limits {
    /// Whether it is a copy that can be thrown away, so that a take needs to open each limit only once.
    const CAN_UNDO: bool = false;

    /// Forgets every change, if it [can](Limits::CAN_UNDO).
    #[inline(always)]
    fn undo(&mut self) {}

    fn rule(&self) -> &Rule;

    fn now(&self) -> Now;

    /// Shows `visit` each limit in the quota's order. Its changes count only if `store` is set.
    fn each(&mut self, store: bool, visit: impl FnMut(usize, &Meter, &mut dyn Balance));

    /// The fewest whole tokens of any limit, or 0 in debt.
    #[inline(always)]
    fn available(&mut self) -> u64 {
        let mut fewest = u64::MAX;
        self.each(
            false,
            #[inline(always)]
            |_, _, balance| fewest = fewest.min(balance.room()),
        );
        fewest
    }

    /// The most that any limit has spent. See [`Balance::spent`].
    #[inline(always)]
    fn spent(&mut self) -> u128 {
        let mut most = 0;
        self.each(
            false,
            #[inline(always)]
            |_, _, balance| most = most.max(balance.spent()),
        );
        most
    }

    /// Whether `cost` fits every limit once `ahead` tokens have gone to waiters. Takes nothing.
    #[inline(always)]
    fn check(&mut self, ahead: u64, cost: u64) -> Result<(), Denied> {
        let mut verdict = Verdict::new(ahead, cost);
        self.each(
            false,
            #[inline(always)]
            |index, meter, balance| _ = verdict.fits(index, meter, balance),
        );
        verdict.result()
    }

    /// Takes `cost` from every limit if it fits them all.
    #[inline(always)]
    fn take(&mut self, cost: u64) -> Decision {
        if !Self::CAN_UNDO {
            self.check(0, cost)?;
            return Ok(self.debit(cost));
        }
        let (mut verdict, mut all) = (Verdict::new(0, cost), Granted::UNLIMITED);
        self.each(
            cost > 0,
            #[inline(always)]
            |index, meter, balance| {
                if verdict.fits(index, meter, balance) {
                    debit(index, balance, cost, &mut all);
                }
            },
        );
        verdict.result().map(|()| all).inspect_err(|_| self.undo())
    }

    /// Takes `tokens` from every limit, into debt if need be, and says how they stand then.
    #[inline(always)]
    fn debit(&mut self, tokens: u64) -> Granted {
        let mut all = Granted::UNLIMITED;
        self.each(
            tokens > 0,
            #[inline(always)]
            |index, _, balance| debit(index, balance, tokens, &mut all),
        );
        all
    }

    /// Refuses a charge that would take some limit's debt past its bound.
    #[inline(always)]
    fn check_debt(&mut self, tokens: u64) -> Result<(), Box<Error>> {
        if tokens <= self.available() {
            return Ok(());
        }
        less_likely();
        let (mut least, mut tightest) = (tokens, None);
        self.each(
            false,
            #[inline(always)]
            |index, meter, balance| {
                let room = (meter.limit.max_debt()).saturating_add_signed(balance.tokens());
                if room < least {
                    (least, tightest) = (room, Some(index));
                }
            },
        );
        let Some(index) = tightest else {
            return Ok(());
        };
        let limit = self.rule().meters()[index].limit;
        Err(Error::debt_limit(limit, limit.max_debt(), tokens, least).into())
    }

    /// Gives `tokens` to every limit, never above its burst.
    #[inline(always)]
    fn credit(&mut self, tokens: u64) {
        self.each(
            true,
            #[inline(always)]
            |_, _, balance| balance.credit(tokens),
        );
    }

    /// Gives each limit what a grant still costs it, up to the refund's tokens.
    fn give_back(&mut self, refund: &Refund<'_>) {
        let now = self.now();
        self.each(true, |_, meter, balance| refund.pay(meter, balance, now));
    }

    /// Sets one limit's whole tokens. A token bucket keeps its fraction of the next.
    fn set_remaining(&mut self, new: NewBalance) -> Result<(), Error> {
        new.check(self.rule())?;
        self.each(true, |index, _, balance| {
            if index != new.limit_index {
                return;
            }
            let missing = new.tokens as i64 - balance.tokens();
            if missing > 0 {
                balance.credit(missing as u64);
                // A sliding counter's last window gives back only the share of it that still counts.
                if balance.tokens() < new.tokens as i64 {
                    balance.fill();
                }
            }
            balance.debit(balance.room() - new.tokens);
        });
        Ok(())
    }

    #[inline(always)]
    fn fill(&mut self) {
        self.each(
            true,
            #[inline(always)]
            |_, _, balance| balance.fill(),
        );
    }

    /// Overwrites `standing` with how each limit stands, behind waiters for `ahead` tokens.
    #[inline(always)]
    fn report(&mut self, ahead: u64, standing: &mut Standing) {
        (standing.at, standing.wall) = (self.now().mono, self.now().wall);
        (standing.blocked, standing.backdated) = (0, 0);
        standing.has_own_quota = self.rule().scope == Scope::Key;
        standing.has_plan = self.rule().scope == Scope::Call;
        standing.limits.clear();
        self.each(
            false,
            #[inline(always)]
            |_, meter, balance| {
                let remaining = balance.room().saturating_sub(ahead);
                standing.limits.push(LimitStanding {
                    limit: meter.limit,
                    remaining,
                    used: (balance.burst() as i64).abs_diff(balance.tokens()),
                    next: balance.wait(ahead + (remaining + 1).min(balance.burst())),
                    full: balance.wait(balance.burst()),
                });
            },
        );
    }
}

/// The tokens that one limit is to hold.
#[derive(Clone, Copy)]
pub(crate) struct NewBalance {
    pub(crate) limit_index: usize,
    pub(crate) tokens: u64,
}

impl NewBalance {
    fn check(self, rule: &Rule) -> Result<(), Error> {
        let (what, value, valid) = match rule.limits().nth(self.limit_index) {
            Some(limit) if self.tokens <= limit.burst() => return Ok(()),
            Some(limit) => (
                format!("under `{limit}`, the number of tokens"),
                self.tokens,
                format!("0 to {}", limit.burst()),
            ),
            None => (
                format!("under `{}`, the limit's index", rule.quota()),
                self.limit_index as u64,
                (rule.limits().len().checked_sub(1))
                    .map_or("empty".into(), |last| format!("0 to {last}")),
            ),
        };
        Err(Error::out_of_range(what, value, valid))
    }
}

/// What the limits that have been looked at say to a cost.
struct Verdict {
    ahead: u64,
    cost: u64,
    fewest: u64,
    denied: Option<Denied>,
}

impl Verdict {
    #[inline(always)]
    fn new(ahead: u64, cost: u64) -> Self {
        let (fewest, denied) = (u64::MAX, None);
        Self {
            ahead,
            cost,
            fewest,
            denied,
        }
    }

    /// Looks at one more limit, and says whether the cost fits all so far.
    #[inline(always)]
    fn fits(&mut self, index: usize, meter: &Meter, balance: &dyn Balance) -> bool {
        self.fewest = self.fewest.min(balance.room());
        if let Err(mut denied) = check(meter, balance, self.ahead, self.cost) {
            denied.limit = index as u8;
            self.denied = Some(match self.denied {
                Some(worst) => worst.and(denied),
                None => denied,
            });
        }
        self.denied.is_none()
    }

    #[inline(always)]
    fn result(self) -> Result<(), Denied> {
        let remaining = self.fewest.saturating_sub(self.ahead);
        match self.denied {
            Some(denied) => Err(Denied {
                remaining,
                ..denied
            }),
            None => Ok(()),
        }
    }
}

/// Takes `tokens` from the limit at `index`, and adds how it stands then to `all`.
#[inline(always)]
fn debit(index: usize, balance: &mut dyn Balance, tokens: u64, all: &mut Granted) {
    balance.debit(tokens);
    let granted = Granted {
        remaining: balance.room(),
        reset: balance.wait(balance.burst()),
    };
    *all = if index == 0 {
        granted
    } else {
        all.and(granted)
    };
}

/// Whether `cost` fits one limit.
#[inline(always)]
pub(super) fn check(
    meter: &Meter,
    balance: &dyn Balance,
    ahead: u64,
    cost: u64,
) -> Result<(), Denied> {
    if cost == 0 || balance.has(ahead.saturating_add(cost)) {
        return Ok(());
    }
    let room = balance.room().saturating_sub(ahead);
    if cost <= balance.burst() {
        return Err(Denied {
            is_brief: balance.is_due_soon(ahead, cost),
            ..Denied::new(Some(balance.wait_behind(ahead, cost)), room)
        });
    }
    // A leaky bucket lets a heavy call through when it is full, and is in debt for the rest.
    less_likely();
    let can_fit = meter.limit.can_lend(cost);
    if can_fit && room >= balance.burst() {
        return Ok(());
    }
    let wait = can_fit.then(
        #[inline(always)]
        || balance.wait_behind(ahead, balance.burst()),
    );
    Err(Denied::new(wait, room))
}

/// Tokens to give back for a grant, which is worth only what it still costs.
#[derive(Clone, Copy)]
pub(crate) struct Refund<'a> {
    pub(crate) tokens: u64,
    pub(crate) cost: u64,
    pub(crate) date: Now,
    /// How the bucket stood just after the grant. Without it, a token bucket is taken to have been
    /// full before the grant, which loses at most the refill since.
    pub(crate) standing: Option<&'a Standing>,
}

impl<'a> Refund<'a> {
    pub(crate) fn of(receipt: &'a Receipt, tokens: u64) -> Self {
        Self {
            tokens,
            cost: receipt.cost,
            date: receipt.standing.moment().before(receipt.standing.backdated),
            standing: Some(&receipt.standing),
        }
    }

    fn pay(&self, meter: &Meter, balance: &mut dyn Balance, now: Now) {
        let mut grant = Grant {
            date: meter.time(self.date),
            deficit: self.cost,
            full_at: u64::MAX,
        };
        if let Some(standing) = self.standing {
            let full_at = |limit: &LimitStanding, at: u64| at.saturating_add(limit.full.nanos());
            let is_same = |then: &&LimitStanding| then.limit.same_state(&meter.limit);
            if let Some(then) = standing.iter().find(is_same) {
                grant.deficit = balance
                    .burst()
                    .saturating_sub(then.remaining)
                    .max(self.cost);
                grant.full_at = full_at(then, meter.time(standing.moment()));
            } else if (standing.iter()).all(|then| full_at(then, standing.at) <= now.mono) {
                // The quota has changed, and under the old one the grant costs nothing by now.
                return;
            }
        }
        balance.give_back(grant, self.tokens.min(self.cost));
    }
}
