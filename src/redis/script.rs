//! The Lua script, and the wire format of its arguments and reply. `lua/batch.lua` is the other end.

use std::time::Duration;

use redis::{Cmd, Script, Value};
use tokio::time::Instant;

use super::plan::{MAX_TOKENS, push_numbers};
use super::request::{Answer, Op, Request, Verdict, WireOp};
use crate::model::decision::Span;
use crate::model::quota::Kind;
use crate::model::standing::{LimitStanding, Standing};
use crate::sync::OnceLock;

const SOURCE: &str = concat!(
    include_str!("lua/numbers.lua"),
    include_str!("lua/batch.lua"),
    include_str!("lua/shortcut.lua"),
    include_str!("lua/reader.lua"),
    include_str!("lua/list.lua"),
    include_str!("lua/grid.lua"),
    include_str!("lua/bucket.lua"),
    include_str!("lua/sliding.lua"),
    include_str!("lua/log.lua"),
    include_str!("lua/meter.lua"),
    include_str!("lua/change.lua"),
    include_str!("lua/marks.lua"),
    include_str!("lua/line.lua"),
    include_str!("lua/open.lua"),
    include_str!("lua/close.lua"),
    include_str!("lua/decide.lua"),
    include_str!("lua/main.lua"),
);

/// The most requests in one run of the script. The format counts them in a byte.
pub(super) const MAX_BATCH: usize = 64;

/// Whether to name the script by its hash or to send its text, which also caches it.
#[derive(Clone, Copy)]
pub(super) enum By {
    Hash,
    Text,
}

/// Up to [`MAX_BATCH`] requests, in which those for one key are adjacent.
#[derive(Clone, Copy)]
pub(super) struct Batch<'a> {
    pub(super) requests: &'a [Request],
    /// Whether nothing is to be stored unless every request is granted.
    pub(super) all_or_nothing: bool,
}

/// An argument after the runs, to which they refer by number.
enum Argument<'a> {
    QuotaOf(&'a Request),
    Receipt(&'a [u8]),
}

impl Batch<'_> {
    pub(super) fn command(self, by: By) -> Cmd {
        static SCRIPT: OnceLock<Script> = OnceLock::new();
        let (name, script) = match by {
            By::Hash => (
                "EVALSHA",
                SCRIPT.get_or_init(|| Script::new(SOURCE)).get_hash(),
            ),
            By::Text => ("EVAL", SOURCE),
        };
        let requests = self.requests;
        let keys = || requests.chunk_by(|a, b| a.name == b.name);
        let mut command = Cmd::with_capacity(requests.len() + 5, 192 + 80 * requests.len());
        command.arg(name).arg(script).arg(keys().count());

        let mut runs = Vec::with_capacity(1 + 23 * requests.len());
        runs.push(self.kind());
        let mut others = Vec::new();
        for (key, same_key) in (1..).zip(keys()) {
            command.arg(&*same_key[0].name);
            for group in same_key.chunk_by(Request::groups_with) {
                let first = &group[0];
                let known = others
                    .iter()
                    .position(|it| matches!(it, Argument::QuotaOf(it) if it.has_quota_of(first)));
                let quota = known.unwrap_or_else(|| {
                    others.push(Argument::QuotaOf(first));
                    others.len() - 1
                });
                // If any of them moves the key to their quota, it is there for all.
                let other_quota = group.iter().map(|it| it.other_quota as u8).min();
                let mode = u8::from(first.peeks) + other_quota.unwrap_or(0);
                let mut left = group.len();
                for run in group.chunk_by(Request::merges_with) {
                    let WireOp {
                        code,
                        tokens,
                        mut argument,
                    } = run[0].op.on_wire();
                    if let Op::RefundGrant(_, receipt) | Op::Absorb(receipt) = &run[0].op {
                        argument = others.len() as u64 + 2;
                        others.push(Argument::Receipt(receipt));
                    }
                    left -= run.len();
                    runs.extend([key, quota as u8 + 2, code, run.len() as u8]);
                    runs.extend([(left == 0).into(), run[0].levels.into(), mode]);
                    // More than a burst and a debt together, so it acts as any larger number would.
                    push_numbers(&mut runs, [tokens.min(3 * MAX_TOKENS), argument]);
                }
            }
        }
        command.arg(runs);

        let now = Instant::now();
        for argument in others {
            match argument {
                Argument::Receipt(receipt) => command.arg(receipt),
                Argument::QuotaOf(request) => {
                    command.arg(request.plan.argument(request.reach, now))
                }
            };
        }
        command
    }

    /// `a` for all or nothing; `p` for plain takes, whose values are short; `m` for any other mix.
    fn kind(self) -> u8 {
        let is_plain = |request: &Request| {
            // A lease's draws and returns travel with other keys' takes, and must not slow those.
            let is_brief = matches!(
                request.op,
                Op::Take(1..) | Op::TakeLeaving { .. } | Op::Draw(..) | Op::RefundGrant(..)
            );
            is_brief && !request.plan.has_log() && !request.plan.long_values.are_expected()
        };
        match self.all_or_nothing {
            true => b'a',
            false if self.requests.iter().all(is_plain) => b'p',
            false => b'm',
        }
    }

    /// One answer for each request, unless the reply is malformed.
    pub(super) fn answers(self, reply: &Value) -> Option<Vec<Answer>> {
        let Value::BulkString(reply) = reply else {
            return None;
        };
        let (mut reply, mut answers) = (&reply[..], Vec::with_capacity(self.requests.len()));
        for run in self.requests.chunk_by(Request::merges_with) {
            let [code, balance, to_fill, wait, detail, blocked] = read(&mut reply)?;
            let refusal = match code {
                0.. => Verdict::NotGranted,
                -1 => Verdict::QueueFull,
                -2 => Verdict::TooLong,
                -3 => Verdict::DebtLimit,
                -5 => Verdict::OffCalendar,
                -6 => Verdict::OtherPlan(reply.split_off(..detail as usize)?.into()),
                _ => Verdict::Foreign,
            };
            let levels = match run[0].levels && code >= -3 {
                true => Some(read_levels(&run[0], blocked, &mut reply)?),
                false => None,
            };
            // The script reports on the run as a whole. Each call gets what was there at its turn.
            let (granted, cost) = (code.max(0) as u64, run[0].op.on_wire().tokens);
            let balance = run[0].plan.balance(balance as u64);
            answers.extend((0..run.len() as u64).map(|turn| {
                let is_granted = turn < granted;
                let taken_later = cost.saturating_mul(granted.saturating_sub(turn + 1));
                // A block that this run started came after its grants.
                let blocked = blocked > 0 && !(is_granted && cost > 0);
                Answer {
                    verdict: if is_granted {
                        Verdict::Granted
                    } else {
                        refusal.clone()
                    },
                    balance: less(balance, cost.saturating_mul(granted.min(turn))),
                    to_fill: Duration::from_micros(to_fill as u64),
                    wait: Duration::from_micros(wait as u64),
                    detail: detail as u64,
                    blocked,
                    levels: levels
                        .as_ref()
                        .map(|it| before_taking(it, taken_later, blocked)),
                }
            }));
        }
        let [now] = read(&mut reply)?;
        for (request, answer) in self.requests.iter().zip(&mut answers) {
            let is_booking = request.op.booked_cost().is_some() && answer.is_booking();
            if answer.verdict == Verdict::Granted
                && !is_booking
                && !matches!(request.op, Op::Draw(..))
            {
                answer.detail = now as u64;
            }
        }
        let long_values = &self.requests.first()?.plan.long_values;
        long_values.note(reply.split_off_first().is_some());
        reply.is_empty().then_some(answers)
    }
}

/// What `taken` leaves of a balance. That of `unlimited` stays as it is.
pub(super) fn less(balance: u64, taken: u64) -> u64 {
    match balance {
        u64::MAX => balance,
        _ => balance.saturating_sub(taken),
    }
}

fn read<const N: usize>(reply: &mut &[u8]) -> Option<[i64; N]> {
    let numbers = reply.split_off(..8 * N)?.as_chunks().0;
    Some(std::array::from_fn(|index| {
        f64::from_le_bytes(numbers[index]) as i64
    }))
}

fn read_levels(request: &Request, blocked: i64, reply: &mut &[u8]) -> Option<Standing> {
    let nanos = |micros: i64| (micros as u64).saturating_mul(1_000);
    let mut standing = Standing {
        at: nanos(read::<1>(reply)?[0]),
        blocked: nanos(blocked),
        has_plan: request.plan.comes_with_calls(),
        ..Standing::default()
    };
    for &limit in request.plan.quota.limits() {
        let [balance, next, full, used] = if limit.count() > 0 {
            read(reply)?
        } else {
            [0; 4]
        };
        standing.limits.push(LimitStanding {
            limit,
            remaining: balance.max(0) as u64,
            used: used as u64,
            next: Span::from_nanos(nanos(next)),
            full: Span::from_nanos(nanos(full)),
        });
    }
    Some(standing)
}

/// The levels as they were before the last `taken` tokens went.
fn before_taking(levels: &Standing, taken: u64, blocked: bool) -> Box<Standing> {
    let mut earlier = Box::new(levels.clone());
    earlier.blocked *= u64::from(blocked);
    for level in earlier.limits.iter_mut().filter(|_| taken > 0) {
        level.remaining += taken;
        level.used = level.used.saturating_sub(taken);
        if level.limit.family() == Kind::Bucket {
            let refill = u128::from(taken) * level.limit.period().as_micros();
            let sooner = 1_000 * (refill / u128::from(level.limit.count()));
            level.full = Span::from_nanos(u128::from(level.full.nanos()).saturating_sub(sooner));
        }
    }
    earlier
}
