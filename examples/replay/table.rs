//! CSV files: which column is which, and a call from each row.

use std::io::{self, Read, Take};

use csv::{ByteRecord, ReaderBuilder};

use crate::input::MAX_LINE;
use crate::values::{self, Call, SECOND, Sink, quoted, whole_number};

/// The names that a column is known by, the likeliest first, in lower case and without signs.
#[rustfmt::skip]
const TIMES: &[&str] = &[
    "micros", "millis", "nanos", "seconds", "timestamp", "time", "datetime", "ts", "unixtime", "unix",
    "epoch", "timestampms", "timems", "createdat", "date",
];
#[rustfmt::skip]
const KEYS: &[&str] = &[
    "key", "apikey", "client", "clientid", "user", "userid", "ip", "clientip", "remoteaddr", "address",
];
const COSTS: &[&str] = &["cost", "tokens", "weight"];

#[derive(clap::Args, Default, PartialEq)]
pub struct ColumnNames {
    /// The CSV column with the time, if its name is not a usual one
    #[arg(long, value_name = "NAME")]
    pub time_column: Option<String>,
    /// The CSV column with the key
    #[arg(long, value_name = "NAME")]
    pub key_column: Option<String>,
    /// The CSV column with the cost
    #[arg(long, value_name = "NAME")]
    pub cost_column: Option<String>,
}

pub struct Layout {
    delimiter: u8,
    /// The lines above the first row, and their length in bytes.
    lines_above: u64,
    pub bytes_above: usize,
    /// The header, or nothing if there is none.
    names: Vec<String>,
    time: usize,
    /// The nanoseconds in the unit of a time that is a number, if that is known.
    unit: Option<u64>,
    key: usize,
    cost: Option<usize>,
    width: usize,
}

impl Layout {
    /// Finds the header in the start of a file. Lines above it, such as a title, are passed over.
    /// A file with no header has the time, the key and the cost in that order.
    pub fn find(head: &[u8], asked: &ColumnNames) -> Result<Option<Self>, String> {
        let mut bytes_above = 0;
        for (lines_above, line) in (1..).zip(head.split_inclusive(|&byte| byte == b'\n')) {
            bytes_above += line.len();
            if let Some(layout) = split(line).and_then(|(by, names)| Self::named(by, names, asked))
            {
                if let Some(name) = asked.cost_column.as_ref().filter(|_| layout.cost.is_none()) {
                    return Err(format!("line {lines_above}: there is no column {name:?}"));
                }
                return Ok(Some(Self {
                    lines_above,
                    bytes_above,
                    ..layout
                }));
            }
        }
        let first = head.split(|&byte| byte == b'\n').find_map(split);
        let first = first.filter(|_| *asked == ColumnNames::default());
        Ok(first.and_then(|(delimiter, row)| Self::in_order(delimiter, &row)))
    }

    fn named(delimiter: u8, names: Vec<String>, asked: &ColumnNames) -> Option<Self> {
        let plain = |name: &str| {
            name.to_lowercase()
                .replace(|c: char| !c.is_alphanumeric(), "")
        };
        let plain_names: Vec<_> = names.iter().map(|name| plain(name)).collect();
        let position = |name: &str| plain_names.iter().position(|other| *other == plain(name));
        let find = |asked: &Option<String>, usual: &[&str]| match asked {
            Some(name) => position(name),
            None => usual.iter().find_map(|name| position(name)),
        };
        let (time, key) = (
            find(&asked.time_column, TIMES)?,
            find(&asked.key_column, KEYS)?,
        );
        // After `micros` and `key`, a third column under any name is the cost.
        let is_third = plain_names.starts_with(&["micros".into(), "key".into()])
            && asked.cost_column.is_none()
            && names.get(2).is_some_and(|name| !name.is_empty());
        Some(Self {
            delimiter,
            lines_above: 0,
            bytes_above: 0,
            time,
            unit: match &*plain_names[time] {
                "seconds" => Some(SECOND),
                "millis" | "timestampms" | "timems" => Some(1_000_000),
                "micros" => Some(1_000),
                "nanos" => Some(1),
                _ => None,
            },
            key,
            cost: find(&asked.cost_column, COSTS).or(is_third.then_some(2)),
            width: names.len(),
            names,
        })
    }

    fn in_order(delimiter: u8, first: &[String]) -> Option<Self> {
        values::time(&first[0], None).ok()?;
        // A number too small for a Unix time counts microseconds from the start of the recording.
        let is_relative = whole_number(&first[0]).is_some_and(|number| number < 1_000_000_000);
        Some(Self {
            delimiter,
            lines_above: 0,
            bytes_above: 0,
            names: Vec::new(),
            time: 0,
            unit: is_relative.then_some(1_000),
            key: 1,
            cost: first.get(2).filter(|field| !field.is_empty()).map(|_| 2),
            width: first.len().min(3),
        })
    }

    pub fn describe(&self) -> String {
        let name = |at: usize| match self.names.get(at) {
            Some(name) => format!("column {name:?}"),
            None => format!("column {}", at + 1),
        };
        let unit = if self.unit == Some(1_000) {
            " in microseconds"
        } else {
            ""
        };
        let (time, key, cost) = (
            name(self.time),
            name(self.key),
            self.cost.map_or("1".into(), name),
        );
        format!("CSV: the time is {time}{unit}, the key is {key}, and the cost is {cost}")
    }

    /// Reads the rows below the header. `input` ends with a line feed.
    pub fn read(&self, input: impl Read, sink: Sink<'_>) -> Result<(), String> {
        let mut rows = builder(self.delimiter).from_reader(Bounded {
            input: input.take(0),
            ran_out: false,
        });
        let mut row = ByteRecord::new();
        loop {
            // Without a limit, an open quote would make one row of the rest of the file.
            rows.get_mut().input.set_limit(MAX_LINE as u64);
            let found = rows
                .read_byte_record(&mut row)
                .map_err(|error| error.to_string())?;
            let breaks = row.as_slice().iter().filter(|&&byte| byte == b'\n').count() as u64;
            let next_line = self.lines_above + rows.position().line();
            if found && rows.get_ref().ran_out {
                return Err(format!(
                    "line {}: a quote is left open, or the row is longer than 1 MiB",
                    next_line - breaks
                ));
            }
            if !found {
                return match rows.get_ref().input.limit() {
                    0 => Err(format!(
                        "line {next_line}: over 1 MiB of blank lines comes before it"
                    )),
                    _ => Ok(()),
                };
            }
            let line = next_line - breaks - 1;
            if !row.as_slice().trim_ascii().is_empty() && !self.is_header(&row) {
                sink(
                    self.call(&row, line)
                        .map_err(|why| format!("line {line}: {why}"))?,
                )?;
            }
        }
    }

    /// Files that were joined end to end repeat their header.
    fn is_header(&self, row: &ByteRecord) -> bool {
        row.iter()
            .map(<[u8]>::trim_ascii)
            .eq(self.names.iter().map(String::as_bytes))
    }

    fn call<'a>(&self, row: &'a ByteRecord, line: u64) -> Result<Call<'a>, String> {
        if row
            .iter()
            .skip(self.width)
            .any(|field| !field.trim_ascii().is_empty())
        {
            return Err(format!(
                "expected {} fields, found {}",
                self.width,
                row.len()
            ));
        }
        let field = |at: usize, what: &str| {
            let field = row.get(at).map(trimmed).filter(|field| !field.is_empty());
            field.ok_or_else(|| format!("the {what} is missing"))
        };
        let number = |at, what, parse: &dyn Fn(&str) -> Result<u64, &'static str>| {
            let field = field(at, what)?;
            let value = parse(str::from_utf8(field).unwrap_or(""));
            value.map_err(|why| format!("the {what} is {}; {why}", quoted(field)))
        };
        let cost = |text: &str| whole_number(text).ok_or("expected a whole number below 2^64");
        Ok(Call {
            time: number(self.time, "time", &|text| values::time(text, self.unit))?,
            key: field(self.key, "key")?,
            cost: self.cost.map_or(Ok(1), |at| number(at, "cost", &cost))?,
            line,
        })
    }
}

/// Notes whether a row ended for want of input, and not at a line feed.
struct Bounded<R> {
    input: Take<R>,
    ran_out: bool,
}

impl<R: Read> Read for Bounded<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.input.read(buffer)?;
        self.ran_out = read == 0;
        Ok(read)
    }
}

fn trimmed(field: &[u8]) -> &[u8] {
    match field.is_ascii() {
        true => field.trim_ascii(),
        false => str::from_utf8(field).map_or(field.trim_ascii(), |text| text.trim().as_bytes()),
    }
}

fn builder(delimiter: u8) -> ReaderBuilder {
    let mut builder = ReaderBuilder::new();
    builder
        .has_headers(false)
        .flexible(true)
        .delimiter(delimiter);
    builder.terminator(csv::Terminator::Any(b'\n'));
    builder
}

/// A line's fields by the delimiter that gives it the most, if that is more than one.
fn split(line: &[u8]) -> Option<(u8, Vec<String>)> {
    let by = |delimiter| {
        let row = builder(delimiter)
            .from_reader(line)
            .into_byte_records()
            .next()?
            .ok()?;
        let text = |field| String::from_utf8_lossy(trimmed(field)).into_owned();
        Some((delimiter, row.iter().map(text).collect::<Vec<_>>()))
    };
    // Commas come first, to lose a tie: beside another delimiter they are likely inside a number.
    let splits = [b',', b'|', b';', b'\t']
        .into_iter()
        .filter(|delimiter| line.contains(delimiter));
    splits
        .filter_map(by)
        .max_by_key(|(_, row)| row.len())
        .filter(|(_, row)| row.len() > 1)
}
