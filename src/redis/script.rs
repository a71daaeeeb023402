//! The Lua script, and the wire format of its arguments and reply. `lua/batch.lua` is the other end.

use std::time::Duration;

use redis::{Cmd, Script, Value};
use tokio::time::Instant;

use super::plan::{MAX_TOKENS, Plan};
use crate::model::error::{Error, ErrorKind};
use crate::model::quota::{Kind, Limit};
use crate::sync::{Arc, OnceLock};

const SOURCE: &str = concat!(
    include_str!("lua/numbers.lua"),
    include_str!("lua/batch.lua"),
    include_str!("lua/shortcut.lua"),
    include_str!("lua/bucket.lua"),
    include_str!("lua/sliding.lua"),
    include_str!("lua/ledger.lua"),
    include_str!("lua/log.lua"),
    include_str!("lua/line.lua"),
    include_str!("lua/value.lua"),
    include_str!("lua/main.lua"),
);

/// The most requests in one run of the script. The format counts them in a byte.
pub(super) const MAX_BATCH: usize = 64;
/// No wait is booked further ahead, which keeps every time exact.
const MAX_WAIT: Duration = Duration::from_secs(3_653 * 86_400);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Op {
    /// The cost is at most the burst.
    Take(u64),
    /// Takes a cost now, or at the first time when it fits if that is within the duration.
    Book(u64, Duration),
    TakeUpTo(u64),
    Charge(u64),
    Refund(u64),
    /// Gives back the cost that was booked for a time on the server's clock.
    Cancel(u64, u64),
    Reset,
    /// Moves the key to the request's quota, unless that could not hold its debt.
    Adopt,
}

impl Op {
    /// The script's code for it, its tokens and its argument.
    fn parts(self) -> (u8, u64, u64) {
        match self {
            Self::Take(cost) => (0, cost, 0),
            Self::Book(cost, wait) => (1, cost, wait.min(MAX_WAIT).as_micros() as u64),
            Self::TakeUpTo(tokens) => (2, tokens, 0),
            Self::Charge(tokens) => (3, tokens, 0),
            Self::Refund(tokens) => (4, tokens, 0),
            Self::Cancel(cost, due) => (5, cost, due),
            Self::Reset => (6, 0, 0),
            Self::Adopt => (7, 0, 0),
        }
    }
}

#[derive(Clone)]
pub(super) struct Request {
    /// With its prefix.
    pub(super) key: Box<[u8]>,
    pub(super) plan: Arc<Plan>,
    pub(super) op: Op,
    /// Whether to report how each limit stands.
    pub(super) levels: bool,
}

impl Request {
    fn shares_state_with(&self, next: &Self) -> bool {
        Arc::ptr_eq(&self.plan, &next.plan) && self.key == next.key
    }

    fn merges_with(&self, next: &Self) -> bool {
        matches!(self.op, Op::Take(_))
            && (self.op, self.levels) == (next.op, next.levels)
            && self.shares_state_with(next)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Granted,
    /// Also the verdict of an adjustment that was made.
    NotGranted,
    QueueFull,
    TooLong,
    DebtLimit,
}

/// How one limit stands after a decision.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(not(feature = "http"), allow(dead_code))]
pub(crate) struct Level {
    pub(crate) limit: Limit,
    pub(crate) remaining: u64,
    /// The time until `remaining` grows; zero if it cannot.
    pub(crate) next: Duration,
    pub(crate) full: Duration,
}

#[derive(Debug)]
pub(super) struct Answer {
    pub(super) verdict: Verdict,
    /// The tokens that were there before this call. For a charge, the room for it.
    pub(super) balance: u64,
    /// Counted from the end of the wait, for a booking.
    pub(super) to_fill: Duration,
    pub(super) wait: Duration,
    /// The limit that refused, or for a booking its time on the server's clock.
    pub(super) detail: u64,
    pub(super) levels: Vec<Level>,
}

impl Answer {
    /// Whether the answer to [`Op::Book`] grants the tokens for a later time.
    pub(super) fn is_booking(&self) -> bool {
        self.verdict == Verdict::Granted && !self.wait.is_zero()
    }
}

/// Whether to name the script by its hash or to send its text, which also caches it.
#[derive(Clone, Copy)]
pub(super) enum By {
    Hash,
    Text,
}

/// The command for up to [`MAX_BATCH`] requests, in which those for one key are adjacent.
pub(super) fn command(requests: &[Request], by: By) -> Cmd {
    static SCRIPT: OnceLock<Script> = OnceLock::new();
    let (name, script) = match by {
        By::Hash => (
            "EVALSHA",
            SCRIPT.get_or_init(|| Script::new(SOURCE)).get_hash(),
        ),
        By::Text => ("EVAL", SOURCE),
    };
    let keys = || requests.chunk_by(|a, b| a.key == b.key);
    let mut command = Cmd::with_capacity(requests.len() + 5, 192 + 64 * requests.len());
    command.arg(name).arg(script).arg(keys().count());

    let (mut runs, mut plans) = (
        Vec::with_capacity(22 * requests.len()),
        Vec::<&Arc<Plan>>::new(),
    );
    for (key, same_key) in (1..).zip(keys()) {
        command.arg(&*same_key[0].key);
        for group in same_key.chunk_by(Request::shares_state_with) {
            let known = plans.iter().position(|p| Arc::ptr_eq(p, &group[0].plan));
            let plan = known.unwrap_or_else(|| {
                plans.push(&group[0].plan);
                plans.len() - 1
            });
            let mut left = group.len();
            for run in group.chunk_by(Request::merges_with) {
                let (op, tokens, argument) = run[0].op.parts();
                left -= run.len();
                runs.extend([key, plan as u8 + 1, op, run.len() as u8]);
                runs.extend([left == 0, run[0].levels].map(u8::from));
                // More than a burst and a debt together, so it acts as any larger number would.
                runs.extend((tokens.min(3 * MAX_TOKENS) as f64).to_le_bytes());
                runs.extend((argument as f64).to_le_bytes());
            }
        }
    }
    command.arg(runs);

    let now = Instant::now();
    for plan in plans {
        let age = (now - plan.since).as_micros() as f64;
        let queue = plan.quota.queue_size().map_or(-1.0, |size| size as f64);
        let [count, period, burst] = match plan.quota.limits() {
            [lone] if lone.family() == Kind::Bucket => {
                [lone.count(), lone.period_nanos() / 1_000, lone.burst()].map(|n| n as f64)
            }
            _ => [0.0; 3],
        };
        let numbers = [age, queue, count, period, burst].map(f64::to_le_bytes);
        command.arg([numbers.as_flattened(), plan.head.as_bytes()].concat());
    }
    command
}

/// One answer for each of the requests that [`command`] was given, unless the reply is malformed.
pub(super) fn answers(requests: &[Request], reply: &Value) -> Option<Vec<Result<Answer, Error>>> {
    let Value::BulkString(reply) = reply else {
        return None;
    };
    let mut numbers = reply.as_chunks().0;
    let mut answers = Vec::with_capacity(requests.len());
    for run in requests.chunk_by(Request::merges_with) {
        let [code, balance, to_fill, wait, detail] = read(&mut numbers)?;
        let refusal = match code {
            0.. => Verdict::NotGranted,
            -1 => Verdict::QueueFull,
            -2 => Verdict::TooLong,
            -3 => Verdict::DebtLimit,
            _ => {
                answers.extend(run.iter().map(|request| Err(foreign(&request.key))));
                continue;
            }
        };
        let micros = |micros: i64| Duration::from_micros(micros as u64);
        let mut levels = Vec::new();
        for &limit in run[0].plan.quota.limits().iter().filter(|_| run[0].levels) {
            let [remaining, next, full] = read(&mut numbers)?;
            let (remaining, next, full) = (remaining as u64, micros(next), micros(full));
            levels.push(Level {
                limit,
                remaining,
                next,
                full,
            });
        }
        // The script reports on the run as a whole. Each call gets the tokens left at its turn.
        let (granted, cost) = (code.max(0) as u64, run[0].op.parts().1);
        for index in 0..run.len() as u64 {
            let taken_later = cost * granted.saturating_sub(index + 1);
            let at_its_turn = |level: &Level| Level {
                remaining: level.remaining + taken_later,
                ..*level
            };
            answers.push(Ok(Answer {
                verdict: if index < granted {
                    Verdict::Granted
                } else {
                    refusal
                },
                balance: balance as u64 - cost * granted.min(index),
                to_fill: micros(to_fill),
                wait: micros(wait),
                detail: detail as u64,
                levels: levels.iter().map(at_its_turn).collect(),
            }));
        }
    }
    numbers.is_empty().then_some(answers)
}

fn read<const N: usize>(numbers: &mut &[[u8; 8]]) -> Option<[i64; N]> {
    let (first, rest) = numbers.split_first_chunk()?;
    *numbers = rest;
    Some(first.map(|bytes| f64::from_le_bytes(bytes) as i64))
}

fn foreign(key: &[u8]) -> Error {
    let message = format!(
        "the Redis key \"{}\" holds something other than a limiter's state in format 1, \
         and was left alone; delete it or use another prefix",
        key.escape_ascii()
    );
    Error::new(ErrorKind::ForeignData, message)
}
