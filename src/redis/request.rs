//! What the script is asked, and what it answers.

use std::time::Duration;

use super::plan::{Plan, Reach, push_numbers, stored_text};
use crate::model::decision::Span;
use crate::model::standing::{Receipt, Standing};
use crate::sync::Arc;

/// No wait is booked further ahead and no block lasts longer, which keeps every time exact.
pub(super) const TEN_YEARS: Duration = Duration::from_secs(3_653 * 86_400);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Op {
    /// The cost is one that can fit. A cost of 0 only looks.
    Take(u64),
    /// Takes a cost only if that leaves the reserve. A denial starts no block.
    TakeLeaving {
        cost: u64,
        reserve: u64,
    },
    /// Takes a cost now, or at the first time when it fits if that is within the duration.
    /// While leases may give tokens back before then, it answers [`Verdict::NotGranted`] instead.
    Book(u64, Duration),
    /// Books for a waiter who has waited for leases once.
    BookDespiteLeases(u64, Duration),
    /// Books again for a waiter whom a block held back, even if the queue is full by now.
    Rebook(u64, Duration),
    TakeUpTo {
        tokens: u64,
        reserve: u64,
    },
    /// Takes up to the tokens for a lease, but no more than the balance divided by the second.
    Draw(u64, u64),
    Charge(u64),
    Refund(u64),
    /// Gives back up to the tokens of the grant that [`receipt`] describes.
    RefundGrant(u64, Arc<[u8]>),
    /// Charges each limit what it lacks in a [`receipt`] from another key.
    #[cfg_attr(not(feature = "http"), allow(dead_code))]
    Absorb(Arc<[u8]>),
    /// Gives back the cost that was booked for a time on the server's clock.
    Cancel(u64, u64),
    Reset,
    Block(Duration),
    Unblock,
    /// Sets the whole tokens of the limit that the script knows by `index`.
    SetBalance {
        index: u64,
        tokens: u64,
    },
}

/// An [`Op`] as `lua/decide.lua` knows it.
pub(super) struct WireOp {
    pub(super) code: u8,
    pub(super) tokens: u64,
    pub(super) argument: u64,
}

impl Op {
    pub(super) fn on_wire(&self) -> WireOp {
        let micros = |time: Duration| time.min(TEN_YEARS).as_micros() as u64;
        let (code, tokens, argument) = match *self {
            Self::Take(cost) => (0, cost, 0),
            Self::Book(cost, wait) => (1, cost, micros(wait)),
            Self::BookDespiteLeases(cost, wait) => (2, cost, micros(wait)),
            Self::Rebook(cost, wait) => (3, cost, micros(wait)),
            Self::TakeLeaving { cost, reserve } => (4, cost, reserve),
            Self::TakeUpTo { tokens, reserve } => (5, tokens, reserve),
            Self::Draw(tokens, share) => (6, tokens, share),
            Self::Charge(tokens) => (7, tokens, 0),
            Self::Refund(tokens) => (8, tokens, 0),
            Self::RefundGrant(tokens, _) => (9, tokens, 0),
            Self::Absorb(_) => (10, 0, 0),
            Self::Cancel(cost, due) => (11, cost, due),
            Self::Reset => (12, 0, 0),
            Self::Block(time) => (13, 0, micros(time + Duration::from_nanos(999))),
            Self::Unblock => (14, 0, 0),
            Self::SetBalance { index, tokens } => (15, tokens, index),
        };
        WireOp {
            code,
            tokens,
            argument,
        }
    }

    /// The cost, if this may book a place in line.
    pub(super) fn booked_cost(&self) -> Option<u64> {
        match *self {
            Self::Book(cost, _) | Self::BookDespiteLeases(cost, _) | Self::Rebook(cost, _) => {
                Some(cost)
            }
            _ => None,
        }
    }
}

/// Describes a grant of `cost` that left a bucket at `standing`.
/// `lua/decide.lua` reads it in `by_receipt`.
pub(super) fn receipt(cost: u64, standing: &Standing) -> Arc<[u8]> {
    let mut bytes = Vec::new();
    push_numbers(&mut bytes, [standing.at / 1_000, cost]);
    for limit in standing {
        bytes.extend(stored_text(&limit.limit).bytes().chain([0]));
        push_numbers(
            &mut bytes,
            [limit.used.max(cost), limit.full.nanos().div_ceil(1_000)],
        );
    }
    bytes.into()
}

/// Gives back up to `tokens` of a grant.
pub(super) fn refund_of(grant: &Receipt, tokens: u64) -> Op {
    Op::RefundGrant(
        tokens.min(grant.cost()),
        receipt(grant.cost(), grant.standing()),
    )
}

/// A standing as it will be after `elapsed`, but for the tokens that come meanwhile.
pub(super) fn aged(standing: &Standing, elapsed: u64) -> Standing {
    let mut later = standing.clone();
    later.at += elapsed;
    later.blocked = later.blocked.saturating_sub(elapsed);
    for limit in &mut later.limits {
        let less = |span: Span| Span::from_nanos(span.nanos().saturating_sub(elapsed));
        (limit.next, limit.full) = (less(limit.next), less(limit.full));
    }
    later
}

/// What a request does with a key that is stored under another quota.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum OtherQuota {
    /// It moves the key to its own.
    Replace = 0,
    /// It does nothing but answer [`Verdict::OtherPlan`], if a call brought that quota.
    Report = 2,
    /// It acts under the stored one, unless the key is full. It must not ask for levels.
    Keep = 4,
}

#[derive(Clone)]
pub(super) struct Request {
    /// The key's name in Redis.
    pub(super) name: Box<[u8]>,
    pub(super) plan: Arc<Plan>,
    pub(super) op: Op,
    /// Whether to report how each limit stands.
    pub(super) levels: bool,
    /// Whether to store nothing, not even a change of quota.
    pub(super) peeks: bool,
    pub(super) other_quota: OtherQuota,
    pub(super) reach: Reach,
}

impl Request {
    pub(super) fn new(name: Box<[u8]>, plan: Arc<Plan>, op: Op) -> Self {
        // What is given back may come late, and must not take its key back to an earlier plan.
        let other_quota = match op {
            Op::RefundGrant(..) | Op::Cancel(..) => OtherQuota::Keep,
            _ => OtherQuota::Replace,
        };
        Self {
            name,
            plan,
            op,
            levels: false,
            peeks: false,
            other_quota,
            reach: Reach::default(),
        }
    }

    pub(super) fn with_levels(self, levels: bool) -> Self {
        Self { levels, ..self }
    }

    pub(super) fn has_quota_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.plan, &other.plan) && self.reach == other.reach
    }

    /// Whether one loading and storing of the key serves both.
    pub(super) fn groups_with(&self, next: &Self) -> bool {
        let mode = |it: &Self| (it.peeks, it.other_quota == OtherQuota::Report);
        let same_mode = mode(self) == mode(next);
        same_mode && self.has_quota_of(next) && self.name == next.name
    }

    /// Whether the script can decide both as one.
    pub(super) fn merges_with(&self, next: &Self) -> bool {
        matches!(self.op, Op::Take(_) | Op::TakeLeaving { .. })
            && self.op == next.op
            && self.levels == next.levels
            && self.groups_with(next)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Granted,
    /// Also the verdict of an adjustment that was made.
    NotGranted,
    QueueFull,
    TooLong,
    DebtLimit,
    Foreign,
    /// The calendar was needed at the time in `detail`. The server's time is in `wait`.
    OffCalendar,
    /// The key's last call brought this quota, as text in hex.
    OtherPlan(Box<[u8]>),
}

#[derive(Debug)]
pub(super) struct Answer {
    pub(super) verdict: Verdict,
    /// The tokens that were there before this call. For a charge, the room for it.
    pub(super) balance: u64,
    /// Counted from the end of the wait, for a booking.
    pub(super) to_fill: Duration,
    /// For a draw, the time until a window ends, or zero if the quota has none.
    pub(super) wait: Duration,
    /// The limit that refused; the time of a grant or a booking on the server's clock; or the tokens drawn.
    pub(super) detail: u64,
    pub(super) blocked: bool,
    /// How each limit stands after the call, if the request asked.
    pub(super) levels: Option<Box<Standing>>,
}

impl Answer {
    /// Whether the answer to [`Op::Book`] grants the tokens for a later time.
    pub(super) fn is_booking(&self) -> bool {
        self.verdict == Verdict::Granted && !self.wait.is_zero()
    }

    /// Empty unless the request asked for levels.
    pub(super) fn take_standing(&mut self) -> Standing {
        self.levels.take().map(|levels| *levels).unwrap_or_default()
    }
}
