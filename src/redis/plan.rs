//! A quota in the script's terms, and the ranges in which the script is exact.

use std::time::SystemTime;

use sha2::{Digest, Sha256};
use tokio::time::Instant;

use super::long_values::LongValues;
use super::names::hex;
use crate::model::error::Error;
use crate::model::quota::{Calendar, Kind, Limit, Quota};
use crate::sync::{Arc, AtomicU64, Relaxed};

/// The largest count, burst or debt. A few of them added up stay exact in a double.
pub(super) const MAX_TOKENS: u64 = 1_000_000_000_000_000;
/// A log is one Redis string, of 16 bytes an entry.
const MAX_LOG: u64 = 100_000;
/// How many starts of a calendar's windows a call takes along: usually, and after each time that
/// the script asks for more. The last covers ten years of days.
const CALENDAR_SIZES: [u64; 3] = [5, 128, 4_096];

pub(super) struct Plan {
    pub(super) quota: Quota,
    /// The first line of every value that this quota alone has written.
    head: String,
    /// When it came into force here. A key that another quota wrote changes over as of then.
    /// `None` for a quota that comes with each call.
    since: Option<Instant>,
    /// The limits that have a state in Redis, which one that allows nothing does not.
    metered: Vec<Metered>,
    /// How far the server's clock was last seen to be ahead of ours, in microseconds, wrapping.
    server_lead: AtomicU64,
    pub(super) long_values: Arc<LongValues>,
}

struct Metered {
    limit: Limit,
    calendar: Option<Calendar>,
}

/// Which of a calendar's windows a call takes along. By default, a few around the present.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Reach {
    from: Option<u64>,
    size: usize,
}

impl Plan {
    /// The quota that a limiter is built with.
    pub(super) fn new(quota: Quota) -> Result<Self, Error> {
        Self::build(quota, Some(Instant::now()), Arc::default())
    }

    /// Another quota for the limiter that has this one: from `since` on, or else one that comes with
    /// each call. Values carry the text of the latter, so that any server can read them.
    pub(super) fn sibling(&self, quota: Quota, since: Option<Instant>) -> Result<Self, Error> {
        Self::build(quota, since, self.long_values.clone())
    }

    fn build(
        quota: Quota,
        since: Option<Instant>,
        long_values: Arc<LongValues>,
    ) -> Result<Self, Error> {
        quota.validate()?;
        let limits = quota.limits().iter().filter(|limit| limit.count() > 0);
        limits.clone().try_for_each(check)?;
        let metered: Vec<_> = limits
            .map(|&limit| Metered {
                limit,
                calendar: limit.calendar(),
            })
            .collect();
        let has_calendar = metered.iter().any(|it| it.calendar.is_some());
        let mut head = String::from(if has_calendar { "pk2" } else { "pk1" });
        head.extend(
            metered
                .iter()
                .map(|it| format!(" {}", stored_text(&it.limit))),
        );
        if since.is_none() {
            head += &format!(" q{}", hex(quota.to_string().as_bytes()));
        }
        head.push('\n');
        Ok(Self {
            quota,
            head,
            since,
            metered,
            server_lead: AtomicU64::new(0),
            long_values,
        })
    }

    pub(super) fn comes_with_calls(&self) -> bool {
        self.since.is_none()
    }

    /// Whether a denial can start a block.
    pub(super) fn blocks(&self) -> bool {
        self.metered.iter().any(|it| it.limit.block().is_some())
    }

    pub(super) fn has_log(&self) -> bool {
        self.metered.iter().any(|it| it.limit.kind() == Kind::Log)
    }

    /// The first limit that `cost` can never fit.
    pub(super) fn too_small_for(&self, cost: u64) -> Option<usize> {
        let too_small =
            |limit: &Limit| cost > limit.burst() && cost > limit.max_cost().min(MAX_TOKENS);
        self.quota.limits().iter().position(too_small)
    }

    /// The index in the quota of the limit that the script knows by `index`.
    pub(super) fn limit_index(&self, index: u64) -> usize {
        let limits = self.quota.limits().iter().enumerate();
        let mut metered = limits.filter(|(_, limit)| limit.count() > 0);
        metered.nth(index as usize).map_or(0, |(index, _)| index)
    }

    /// The index by which the script knows the limit whose balance is to be `tokens`. `None` for one
    /// that allows nothing, which has no state.
    pub(super) fn index_to_set(
        &self,
        limit_index: usize,
        tokens: u64,
    ) -> Result<Option<u64>, Error> {
        let limits = self.quota.limits();
        let Some(limit) = limits.get(limit_index) else {
            let valid = format!(
                "under {}, the number of limits in `{}`",
                limits.len(),
                self.quota
            );
            return Err(Error::out_of_range("the limit's index", limit_index, valid));
        };
        if tokens > limit.burst() {
            let valid = format!("0 to {}, the burst of `{limit}`", limit.burst());
            return Err(Error::out_of_range("the number of tokens", tokens, valid));
        }
        let before = limits[..limit_index].iter().filter(|it| it.count() > 0);
        Ok((limit.count() > 0).then(|| before.count() as u64))
    }

    /// The tokens that can be taken, of a balance that the script gave.
    pub(super) fn balance(&self, balance: u64) -> u64 {
        match self.quota.limits().len() {
            limits if limits > self.metered.len() => 0,
            0 if balance > 0 => u64::MAX,
            _ => balance,
        }
    }

    /// The reach for another try, after the script needed the calendar at the time `needed`.
    pub(super) fn widen(&self, reach: Reach, needed: u64, server_now: u64) -> Option<Reach> {
        self.server_lead
            .store(server_now.wrapping_sub(unix_micros()), Relaxed);
        let from = Some(needed.min(server_now).min(reach.from.unwrap_or(u64::MAX)));
        let size = reach.size + 1;
        (size < CALENDAR_SIZES.len()).then_some(Reach { from, size })
    }

    /// The argument that `lua/main.lua` reads in `quota_at`.
    pub(super) fn argument(&self, reach: Reach, now: Instant) -> Vec<u8> {
        let age = self
            .since
            .map_or(0, |since| (now - since).as_micros() as u64);
        let queue = self.quota.queue_size().map_or(-1.0, |size| size as f64);
        // The shortcut takes these, and leaves alone a quota that has zeros here.
        let bucket = match &self.metered[..] {
            [Metered { limit: lone, .. }] if lone.family() == Kind::Bucket && !self.blocks() => {
                [lone.count(), lone.period_nanos() / 1_000, lone.burst()]
            }
            _ => [0; 3],
        };
        let mut bytes = Vec::with_capacity(40 + self.head.len());
        push_numbers(&mut bytes, [age]);
        bytes.extend(queue.to_le_bytes());
        push_numbers(&mut bytes, bucket);
        bytes.extend(self.head.as_bytes());
        if self.blocks() || self.head.starts_with("pk2") {
            for Metered { limit, calendar } in &self.metered {
                push_numbers(&mut bytes, [limit.block_nanos().div_ceil(1_000)]);
                match calendar {
                    Some(calendar) => self.push_windows(&mut bytes, *calendar, reach),
                    None => push_numbers(&mut bytes, [0; 3]),
                }
            }
        }
        bytes
    }

    fn push_windows(&self, bytes: &mut Vec<u8>, calendar: Calendar, reach: Reach) {
        let server_now = || unix_micros().wrapping_add(self.server_lead.load(Relaxed));
        let from = reach.from.unwrap_or_else(server_now).saturating_mul(1_000);
        let first = calendar.locate(from).0.saturating_sub(1);
        let starts = (first..first + CALENDAR_SIZES[reach.size]).map(|n| calendar.start(n) / 1_000);
        // Later times are no longer exact in the script.
        let starts: Vec<_> = starts.take_while(|&start| start < 1 << 52).collect();
        let is_final = reach.size + 1 == CALENDAR_SIZES.len();
        push_numbers(bytes, [first, starts.len() as u64, is_final.into()]);
        push_numbers(bytes, starts);
    }
}

pub(super) fn push_numbers(bytes: &mut Vec<u8>, numbers: impl IntoIterator<Item = u64>) {
    bytes.extend(
        numbers
            .into_iter()
            .flat_map(|number| (number as f64).to_le_bytes()),
    );
}

fn unix_micros() -> u64 {
    SystemTime::UNIX_EPOCH
        .elapsed()
        .unwrap_or_default()
        .as_micros() as u64
}

/// How a value's head names a limit.
pub(super) fn stored_text(limit: &Limit) -> String {
    let kind = match limit.kind() {
        Kind::Bucket | Kind::Leaky => 'b',
        Kind::Stepped => 's',
        Kind::Fixed => 'f',
        Kind::Sliding => 'c',
        Kind::Log => 'l',
    };
    let grid = match (limit.calendar(), limit.phase_nanos()) {
        (Some(_), _) => format!(",z{}", calendar_name(limit)),
        (None, 0) => String::new(),
        (None, phase) => format!(",{}", phase / 1_000),
    };
    let (count, period) = (limit.count(), limit.period().as_micros());
    format!("{kind}{count},{period},{}{grid}", limit.burst())
}

/// A digest of the words of a limit's text that say where its windows start.
fn calendar_name(limit: &Limit) -> String {
    let text = limit.to_string();
    let mut words = text.split(['/', ' ']).skip(1);
    let mut digest = Sha256::new();
    while let Some(word) = words.next() {
        match word {
            "burst" | "queue" | "block" => drop(words.next()),
            word => digest.update([word, " "].concat()),
        }
    }
    hex(&digest.finalize()[..4])
}

fn check(limit: &Limit) -> Result<(), Error> {
    let what = |part| format!("on Redis, in `{limit}`, the {part}");
    if !limit.period_nanos().is_multiple_of(1_000) {
        let period = format!("{:?}", limit.period());
        let valid = "whole microseconds";
        return Err(Error::out_of_range(what("period"), period, valid));
    }
    let most = match limit.kind() {
        Kind::Log => MAX_LOG,
        _ => MAX_TOKENS,
    };
    for (part, value) in [("count", limit.count()), ("burst", limit.burst())] {
        if value > most {
            let valid = format!("0 to {most}");
            return Err(Error::out_of_range(what(part), value, valid));
        }
    }
    Ok(())
}
