//! Giving back a grant that reached no caller.

use std::time::Duration;

use super::request::{Answer, Op, Request, Verdict, refund_of};
use super::script::less;
use crate::model::standing::{LimitStanding, Receipt, Standing};

/// The request that gives back what `answer` took, if it took anything.
pub(super) fn undo(request: &Request, mut answer: Answer) -> Option<Request> {
    let op = match request.op.booked_cost() {
        Some(cost) if answer.is_booking() => Op::Cancel(cost, answer.detail),
        booked => {
            let taken = match request.op {
                _ if answer.verdict != Verdict::Granted => 0,
                Op::Take(cost) | Op::TakeLeaving { cost, .. } => cost,
                Op::TakeUpTo { tokens, reserve } => less(answer.balance, reserve).min(tokens),
                Op::Draw(..) => answer.detail,
                _ => booked.unwrap_or(0),
            };
            if taken == 0 {
                return None;
            }
            let standing = match request.levels {
                true => answer.take_standing(),
                false => least_spent(request, &answer, taken),
            };
            refund_of(&Receipt::new(taken, standing), taken)
        }
    };
    Some(Request::new(request.name.clone(), request.plan.clone(), op))
}

/// The fullest that each limit can have been after a grant, by an answer that has no levels. So
/// the refund never gives more than is due.
fn least_spent(request: &Request, answer: &Answer, taken: u64) -> Standing {
    let limits = request.plan.quota.limits();
    let mut standing = Standing::new(limits.iter().map(|&limit| {
        let before = if limits.len() == 1 {
            answer.balance
        } else {
            limit.burst()
        };
        LimitStanding::new(
            limit,
            before.saturating_sub(taken),
            Duration::ZERO,
            answer.to_fill,
        )
    }));
    standing.at = answer.detail * 1_000;
    standing
}
