//! Puts calls in order of time. A server logs a request when it ends, so its log is only nearly so.

use std::time::Duration;

/// How many lines late a call can be and still be put in its place.
pub const WINDOW: usize = 250_000;

#[derive(Clone, Copy)]
pub struct Entry {
    pub time: u64,
    pub key: usize,
    pub cost: u64,
}

/// The calls that came too late to be put in their place.
#[derive(Default)]
pub struct Late {
    pub calls: u64,
    pub first_line: u64,
    pub most: Duration,
}

pub struct Sorter {
    window: usize,
    held: Vec<Entry>,
    /// The time of the last call that was passed on.
    passed: u64,
    seen: u64,
    late: Late,
}

impl Sorter {
    pub fn new(window: usize) -> Self {
        Self {
            window,
            held: Vec::new(),
            passed: 0,
            seen: 0,
            late: Late::default(),
        }
    }

    /// Holds a call, and now and then passes the earliest ones on. Ties keep the file's order.
    pub fn push(
        &mut self,
        mut entry: Entry,
        line: u64,
        pass: impl FnOnce(&[Entry]),
    ) -> Result<(), String> {
        self.seen += 1;
        if entry.time < self.passed {
            self.count_late(Duration::from_nanos(self.passed - entry.time), line)?;
            entry.time = self.passed;
        }
        self.held.push(entry);
        if self.held.len() == 2 * self.window {
            self.held.sort_by_key(|entry| entry.time);
            self.passed = self.held[self.window - 1].time;
            pass(&self.held[..self.window]);
            self.held.drain(..self.window);
        }
        Ok(())
    }

    fn count_late(&mut self, by: Duration, line: u64) -> Result<(), String> {
        let late = &mut self.late;
        if late.calls == 0 {
            late.first_line = line;
        }
        (late.calls, late.most) = (late.calls + 1, late.most.max(by));
        if late.calls > self.seen / 100 {
            return Err(format!(
                "line {}: the time goes back further than {} lines, as it does for over 1% of the \
                 calls up to line {line}; sort the file by time",
                late.first_line, self.window,
            ));
        }
        Ok(())
    }

    pub fn finish(mut self, pass: impl FnOnce(&[Entry])) -> Late {
        self.held.sort_by_key(|entry| entry.time);
        pass(&self.held);
        self.late
    }
}
