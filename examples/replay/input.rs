//! Reads the file: with its progress shown, with one ending for every line, and a line at a time.

use std::io::{self, BufRead, IsTerminal, Read, Write};
use std::time::{Duration, Instant};

/// The longest line, or row of CSV.
pub const MAX_LINE: usize = 1 << 20;

/// Passes on each line that is not blank, with its number.
pub fn for_each_line(
    mut input: impl BufRead,
    mut pass: impl FnMut(&[u8], u64) -> Result<(), String>,
) -> Result<(), String> {
    let mut text = Vec::new();
    for line in 1.. {
        text.clear();
        let mut bounded = input.by_ref().take(MAX_LINE as u64 + 1);
        match bounded.read_until(b'\n', &mut text) {
            Ok(0) => break,
            Ok(1..=MAX_LINE) if text.trim_ascii().is_empty() => (),
            Ok(1..=MAX_LINE) => pass(text.trim_ascii(), line)?,
            Ok(_) => return Err(format!("line {line}: it is longer than 1 MiB")),
            Err(error) => return Err(format!("line {line}: {error}")),
        }
    }
    Ok(())
}

/// Says how much has been read, once that has taken a while.
pub struct Progress<R, W: Write> {
    input: R,
    output: W,
    /// The bytes read, and those in the file: 0 if that is not known.
    done: u64,
    size: u64,
    every: Duration,
    last: Instant,
    /// A terminal gets one line that is rewritten, and rubbed out at the end.
    in_place: bool,
}

const RUB_OUT: &str = "\r                              \r";

impl<R> Progress<R, io::Stderr> {
    pub fn on_stderr(input: R, size: u64) -> Self {
        let in_place = io::stderr().is_terminal();
        let every = Duration::from_millis(if in_place { 250 } else { 1_000 });
        let mut progress = Self::new(input, size, io::stderr(), every);
        progress.in_place = in_place;
        progress
    }
}

impl<R, W: Write> Progress<R, W> {
    pub fn new(input: R, size: u64, output: W, every: Duration) -> Self {
        Self {
            input,
            output,
            done: 0,
            size,
            every,
            last: Instant::now(),
            in_place: false,
        }
    }
}

impl<R: Read, W: Write> Read for Progress<R, W> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.input.read(buffer)?;
        self.done += read as u64;
        if read > 0 && self.last.elapsed() >= self.every {
            self.last = Instant::now();
            let share = (100 * self.done).checked_div(self.size);
            let share = share.map_or(String::new(), |share| format!(" ({share}%)"));
            let (start, end) = if self.in_place {
                ("\r", "")
            } else {
                ("", "\n")
            };
            // The replay goes on even if nobody is watching.
            _ = write!(
                self.output,
                "{start}read {} MB{share}{end}",
                self.done / 1_000_000
            );
        }
        Ok(read)
    }
}

impl<R, W: Write> Drop for Progress<R, W> {
    fn drop(&mut self) {
        if self.in_place {
            _ = self.output.write_all(RUB_OUT.as_bytes());
        }
    }
}

/// Turns CR LF, and CR alone, into LF.
pub struct LineFeeds<R> {
    input: R,
    after_return: bool,
}

impl<R> LineFeeds<R> {
    pub fn new(input: R) -> Self {
        Self {
            input,
            after_return: false,
        }
    }
}

impl<R: Read> Read for LineFeeds<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let read = self.input.read(buffer)?;
            if !self.after_return && !buffer[..read].contains(&b'\r') {
                return Ok(read);
            }
            let mut kept = 0;
            for at in 0..read {
                let byte = buffer[at];
                buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
                kept += usize::from(!(self.after_return && byte == b'\n'));
                self.after_return = byte == b'\r';
            }
            if kept > 0 || read == 0 {
                return Ok(kept);
            }
        }
    }
}
