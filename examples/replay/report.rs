//! Runs the calls through a limiter for each quota, on a mock clock, and adds up the verdicts.

use std::cmp::Reverse;
use std::fmt::Write;
use std::io::Read;
use std::time::{Duration, Instant};

use ahash::AHashMap;
use penstock::{KeyedLimiter, MockClock, Quota};

use crate::columns::Asked;
use crate::order::{Entry, Late, Sorter};
use crate::trace;

pub struct Report {
    /// Each key's number.
    keys: AHashMap<Box<[u8]>, usize>,
    trials: Vec<Trial>,
    format: String,
    late: Late,
}

struct Trial {
    quota: Quota,
    clock: MockClock,
    limiter: KeyedLimiter<usize>,
    /// Whether each call of the latest batch was admitted.
    verdicts: Vec<bool>,
    /// Calls and tokens, denied and then admitted.
    totals: [(u64, u128); 2],
    /// The calls that the first quota decided otherwise, denied here and then admitted here.
    differences: [u64; 2],
    /// The calls denied, by the key's number.
    denials: Vec<u64>,
    deciding: Duration,
}

impl Trial {
    fn new(quota: Quota) -> Result<Self, penstock::Error> {
        let clock = MockClock::new();
        let builder = KeyedLimiter::builder(quota.clone()).max_keys(usize::MAX);
        Ok(Self {
            limiter: builder.clock(clock.clone()).build()?,
            quota,
            clock,
            verdicts: Vec::new(),
            totals: Default::default(),
            differences: [0; 2],
            denials: Vec::new(),
            deciding: Duration::ZERO,
        })
    }

    fn decide(&mut self, batch: &[Entry], keys: usize) {
        let start = Instant::now();
        self.verdicts.clear();
        self.verdicts.extend(batch.iter().map(|call| {
            self.clock.set(Duration::from_nanos(call.time));
            self.limiter.try_acquire(&call.key, call.cost).is_ok()
        }));
        self.deciding += start.elapsed();
        self.denials.resize(keys, 0);
        for (call, &admitted) in batch.iter().zip(&self.verdicts) {
            let total = &mut self.totals[usize::from(admitted)];
            *total = (total.0 + 1, total.1 + u128::from(call.cost));
            self.denials[call.key] += u64::from(!admitted);
        }
    }
}

fn decide(trials: &mut [Trial], batch: &[Entry], keys: usize) {
    trials
        .iter_mut()
        .for_each(|trial| trial.decide(batch, keys));
    if let [first, others @ ..] = trials {
        for other in others {
            for (&ours, &theirs) in other.verdicts.iter().zip(&first.verdicts) {
                other.differences[usize::from(ours)] += u64::from(ours != theirs);
            }
        }
    }
}

impl Report {
    pub fn new(quotas: Vec<Quota>) -> Result<Self, penstock::Error> {
        Ok(Self {
            keys: AHashMap::new(),
            trials: quotas
                .into_iter()
                .map(Trial::new)
                .collect::<Result<_, _>>()?,
            format: String::new(),
            late: Late::default(),
        })
    }

    pub fn replay(
        &mut self,
        input: impl Read,
        columns: &Asked,
        window: usize,
    ) -> Result<(), String> {
        let (keys, trials, mut sorter) = (&mut self.keys, &mut self.trials, Sorter::new(window));
        self.format = trace::read(input, columns, &mut |call| {
            let next = keys.len();
            let known = keys.get(call.key).copied();
            let key = known.unwrap_or_else(|| *keys.entry(call.key.into()).or_insert(next));
            let entry = Entry {
                time: call.time,
                key,
                cost: call.cost,
            };
            sorter.push(entry, call.line, |batch| decide(trials, batch, keys.len()))
        })?;
        self.late = sorter.finish(|batch| decide(trials, batch, keys.len()));
        Ok(())
    }

    /// How the file was read, for standard error.
    pub fn notes(&self) -> Vec<String> {
        let Late {
            calls,
            first_line,
            most,
        } = self.late;
        let late = format!(
            "{calls} calls were too far out of order to sort, from line {first_line} on; \
             they were replayed up to {most:?} late"
        );
        let notes = [
            Some(format!("read as {}", self.format)),
            (calls > 0).then_some(late),
        ];
        notes.into_iter().flatten().collect()
    }

    pub fn text(&self, with_time: bool) -> String {
        let (mut text, first) = (String::new(), &self.trials[0]);
        let calls = first.totals[0].0 + first.totals[1].0;
        _ = writeln!(
            text,
            "traffic:  {calls} calls from {} keys",
            self.keys.len()
        );
        for (index, trial) in self.trials.iter().enumerate() {
            let [denied, admitted] = trial.totals;
            _ = writeln!(text, "\nquota:    {}", trial.quota);
            _ = writeln!(
                text,
                "admitted: {} calls, {} tokens",
                admitted.0, admitted.1
            );
            _ = writeln!(text, "denied:   {} calls, {} tokens", denied.0, denied.1);
            if index > 0 {
                let ([fewer, more], other) = (trial.differences, &first.quota);
                _ = writeln!(
                    text,
                    "against `{other}`: admits {more} calls that it denies, denies {fewer} that it admits"
                );
            }
            let denials = self
                .keys
                .iter()
                .map(|(key, &number)| (Reverse(trial.denials[number]), key));
            let mut denials: Vec<_> = denials.filter(|(count, _)| count.0 > 0).collect();
            denials.sort_unstable();
            _ = writeln!(text, "keys ever denied: {}", denials.len());
            for (Reverse(count), key) in denials.iter().take(10) {
                _ = writeln!(
                    text,
                    "{count:>9}  {}",
                    String::from_utf8_lossy(key).escape_debug()
                );
            }
            if with_time {
                let each = trial.deciding.div_f64(calls.max(1) as f64);
                _ = writeln!(text, "{each:?} a call, with the mock clock's own cost");
            }
        }
        text
    }
}
