//! A quota in the script's terms, and the ranges in which the script is exact.

use std::fmt::Write;

use tokio::time::Instant;

use crate::model::error::Error;
use crate::model::quota::{Kind, Limit, Quota};

/// The largest count, burst or debt. A few of them added up stay exact in a double.
pub(super) const MAX_TOKENS: u64 = 1_000_000_000_000_000;
/// A log is one Redis string, which each call copies: 16 bytes an entry.
const MAX_LOG: u64 = 100_000;

#[derive(Debug)]
pub(super) struct Plan {
    pub(super) quota: Quota,
    /// The first line of every value that this quota alone has written.
    pub(super) head: String,
    /// When it came into force here. A key that another quota wrote changes over as of then.
    pub(super) since: Instant,
}

impl Plan {
    pub(super) fn new(quota: Quota) -> Result<Self, Error> {
        quota.validate()?;
        let mut head = String::from("pk1");
        for limit in quota.limits() {
            check(limit)?;
            let kind = match limit.kind() {
                Kind::Bucket | Kind::Leaky => 'b',
                Kind::Stepped => 's',
                Kind::Fixed => 'f',
                Kind::Sliding => 'c',
                Kind::Log => 'l',
            };
            let (count, period) = (limit.count(), limit.period().as_micros());
            let _ = write!(head, " {kind}{count},{period},{}", limit.burst());
        }
        head.push('\n');
        let since = Instant::now();
        Ok(Self { quota, head, since })
    }

    /// The plan that follows this one, from now on.
    pub(super) fn successor(&self, quota: Quota) -> Result<Self, Error> {
        Self::new(quota)
    }

    /// The first limit that `cost` can never fit.
    pub(super) fn too_small_for(&self, cost: u64) -> Option<usize> {
        self.quota.limits().iter().position(|l| cost > l.burst())
    }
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
            let valid = format!("1 to {most}");
            return Err(Error::out_of_range(what(part), value, valid));
        }
    }
    Ok(())
}
