//! CSV files: where the header is, and a call from each row.

use std::io::{self, Read, Take};

use csv::{ByteRecord, ReaderBuilder};

use crate::columns::{Asked, Columns, position};
use crate::input::MAX_LINE;
use crate::values::{self, Call, Sink, trimmed, whole_number};

pub struct Layout {
    delimiter: u8,
    /// The lines above the first row, and their length in bytes.
    lines_above: u64,
    pub bytes_above: usize,
    /// The header, or nothing if there is none.
    names: Vec<String>,
    columns: Columns,
    width: usize,
}

/// One of a file's first lines.
struct Row {
    delimiter: u8,
    fields: Vec<String>,
    line: u64,
    /// Where it ends in the file.
    end: usize,
}

impl Layout {
    /// Finds the header in the start of a file. Lines above it, such as a title, are passed over.
    /// A file with no header has the time, the key and the cost in that order.
    pub fn find(head: &[u8], asked: &Asked) -> Result<Option<Self>, String> {
        let rows = rows(head, asked.one_bucket);
        let is_call = |row: &Row| values::time(&row.fields[0], None).is_ok();
        // A title may have a time's name too, but the header has more fields.
        let headers = rows.iter().filter(|row| asked.time(&row.fields).is_some());
        let has_key = |row: &&Row| asked.key(&row.fields).is_some();
        let widest = || headers.clone().rev().max_by_key(|row| row.fields.len());
        let header = headers.clone().find(has_key);
        let is_named = [&asked.time_column, &asked.key_column, &asked.cost_column];
        match (header, rows.first()) {
            (None, Some(first)) if is_call(first) && is_named == [&None; 3] => {
                Self::in_order(first, asked.one_bucket).map(Some)
            }
            _ => (header.or_else(widest).map(|row| Self::named(row, asked))).transpose(),
        }
    }

    fn named(header: &Row, asked: &Asked) -> Result<Self, String> {
        let names = header.fields.clone();
        let columns = asked.pick(&names);
        let mut columns = columns.map_err(|why| format!("line {}: {why}", header.line))?;
        // After `micros` and `key`, a third column under any name is the cost.
        if position(&names, &["micros"]) == Some(0)
            && position(&names, &["key"]) == Some(1)
            && names.get(2).is_some_and(|name| !name.is_empty())
        {
            columns.cost.get_or_insert(2);
        }
        Ok(Self {
            delimiter: header.delimiter,
            lines_above: header.line,
            bytes_above: header.end,
            width: names.len(),
            names,
            columns,
        })
    }

    fn in_order(first: &Row, one_bucket: bool) -> Result<Self, String> {
        let fields = &first.fields;
        let cost = fields.get(2).filter(|field| !field.is_empty()).map(|_| 2);
        let second = fields.get(1).and_then(|field| whole_number(field));
        if one_bucket && cost.is_none() && second.is_some() {
            return Err(format!(
                "line {}: the second column could be a key or a cost; add a header, such as time,cost",
                first.line
            ));
        }
        // A number too small for a Unix time counts microseconds from the start of the recording.
        let is_relative = whole_number(&fields[0]).is_some_and(|number| number < 1_000_000_000);
        Ok(Self {
            delimiter: first.delimiter,
            lines_above: 0,
            bytes_above: 0,
            names: Vec::new(),
            columns: Columns {
                time: 0,
                unit: is_relative.then_some(1_000),
                key: (!one_bucket).then_some(1),
                cost,
            },
            width: fields.len().min(3),
        })
    }

    pub fn describe(&self) -> String {
        let name = |at: usize| match self.names.get(at) {
            Some(name) => format!("column {name:?}"),
            None => format!("column {}", at + 1),
        };
        format!("CSV: {}", self.columns.describe(name))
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
        self.columns.call(|at| row.get(at), line)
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

fn builder(delimiter: u8) -> ReaderBuilder {
    let mut builder = ReaderBuilder::new();
    builder
        .has_headers(false)
        .flexible(true)
        .delimiter(delimiter);
    builder.terminator(csv::Terminator::Any(b'\n'));
    builder
}

/// Each line's fields, by the delimiter that gives it the most. A line with one field is left out,
/// unless a time alone `is_enough`.
fn rows(head: &[u8], is_enough: bool) -> Vec<Row> {
    let mut end = 0;
    let row = |(line, text): (u64, &[u8])| {
        end += text.len();
        let by = |delimiter| {
            let mut records = builder(delimiter).from_reader(text).into_byte_records();
            let text = |field| String::from_utf8_lossy(trimmed(field)).into_owned();
            Some(Row {
                delimiter,
                fields: records.next()?.ok()?.iter().map(text).collect(),
                line,
                end,
            })
        };
        // Commas come first, to lose a tie: beside another delimiter they are likely inside a number.
        let delimiters = [b',', b'|', b';', b'\t'].into_iter();
        let rows = delimiters.filter(|delimiter| text.contains(delimiter));
        let row = rows.filter_map(by).max_by_key(|row| row.fields.len());
        row.filter(|row| row.fields.len() > 1)
            .or_else(|| by(b',').filter(|row| is_enough && !row.fields[0].is_empty()))
    };
    let lines = head.split_inclusive(|&byte| byte == b'\n');
    (1..).zip(lines).filter_map(row).collect()
}
