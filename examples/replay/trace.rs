//! Reads recorded traffic from a CSV file.

use std::path::Path;
use std::time::Duration;

/// The mock clock ends at 584 years.
const MAX_MICROS: u64 = u64::MAX / 1_000;

pub struct Call {
    pub time: Duration,
    pub key: String,
    pub cost: u64,
}

/// Where the time, the key and the cost are in a row.
struct Columns {
    micros: usize,
    key: usize,
    cost: Option<usize>,
    width: usize,
}

pub fn read(path: &Path) -> Result<Vec<Call>, String> {
    let text = std::fs::read_to_string(path).map_err(|error| error.to_string())?;
    let text = text
        .trim_start_matches('\u{feff}')
        .replace("\r\n", "\n")
        .replace('\r', "\n");
    // Rows above the header, such as a title, are passed over. A file may also have no header.
    let header = text.lines().enumerate().find_map(|(index, line)| {
        let (delimiter, names) = split(line)?;
        Some((index + 1, delimiter, Columns::named(&names)?))
    });
    let (skipped, delimiter, columns) = header
        .or_else(|| {
            let (delimiter, row) = text.lines().find_map(split)?;
            whole_number(&row[0]).map(|_| (0, delimiter, Columns::in_order(row.len())))
        })
        .ok_or("line 1: expected the columns micros, key and cost")?;

    let body: String = text.split_inclusive('\n').skip(skipped).collect();
    let (mut calls, mut line, mut counted) = (Vec::<Call>::new(), skipped + 1, 0);
    for row in reader(&body, delimiter).into_records() {
        let row = row.map_err(|error| error.to_string())?;
        // A record's position is before the blank lines above it.
        let at = row
            .position()
            .map_or(0, |position| position.byte() as usize);
        let at = body.len() - body[at..].trim_start_matches('\n').len();
        line += body[counted..at].matches('\n').count();
        counted = at;
        if row.iter().all(str::is_empty) {
            continue;
        }
        let earliest = calls.last().map_or(Duration::ZERO, |call| call.time);
        calls.push(
            columns
                .call(&row, earliest)
                .map_err(|why| format!("line {line}: {why}"))?,
        );
    }
    Ok(calls)
}

fn reader(text: &str, delimiter: u8) -> csv::Reader<&[u8]> {
    let mut builder = csv::ReaderBuilder::new();
    builder
        .has_headers(false)
        .flexible(true)
        .trim(csv::Trim::All);
    builder.delimiter(delimiter).from_reader(text.as_bytes())
}

/// A line's fields by the delimiter that gives it the most, if that is more than one.
fn split(line: &str) -> Option<(u8, csv::StringRecord)> {
    let by = |delimiter| Some((delimiter, reader(line, delimiter).records().next()?.ok()?));
    let splits = [b'|', b'\t', b';', b','].into_iter().filter_map(by);
    splits
        .max_by_key(|(_, row)| row.len())
        .filter(|(_, row)| row.len() > 1)
}

impl Columns {
    fn named(names: &csv::StringRecord) -> Option<Self> {
        let find = |name: &str| names.iter().position(|n| n.eq_ignore_ascii_case(name));
        Some(Self {
            micros: find("micros")?,
            key: find("key")?,
            // A third column under another name is still the cost: it must not be passed over.
            cost: find("cost").or((names.len() > 2 && !names[2].is_empty()).then_some(2)),
            width: names.len(),
        })
    }

    fn in_order(width: usize) -> Self {
        Self {
            micros: 0,
            key: 1,
            cost: (width > 2).then_some(2),
            width: width.min(3),
        }
    }

    fn call(&self, row: &csv::StringRecord, earliest: Duration) -> Result<Call, String> {
        if row.iter().skip(self.width).any(|field| !field.is_empty()) {
            return Err(format!(
                "expected {} fields, found {}",
                self.width,
                row.len()
            ));
        }
        let field = |index, name| {
            let field = row.get(index).filter(|field| !field.is_empty());
            field.ok_or_else(|| format!("the {name} column is empty"))
        };
        let number = |index, name, most| {
            let field = field(index, name)?;
            let value = whole_number(field).filter(|&value| value <= most);
            value
                .ok_or_else(|| format!("{name} is {field:?}; expected a whole number, 0 to {most}"))
        };
        let time = Duration::from_micros(number(self.micros, "micros", MAX_MICROS)?);
        if time < earliest {
            return Err(format!(
                "micros goes back from {} to {}; sort the rows by time",
                earliest.as_micros(),
                time.as_micros()
            ));
        }
        Ok(Call {
            time,
            key: field(self.key, "key")?.to_owned(),
            cost: self
                .cost
                .map_or(Ok(1), |index| number(index, "cost", u64::MAX))?,
        })
    }
}

/// Also reads `12.0` and `1,200`, as spreadsheets write them. `1.000` is ambiguous, and refused.
fn whole_number(text: &str) -> Option<u64> {
    let text = text
        .strip_suffix(".00")
        .or(text.strip_suffix(".0"))
        .unwrap_or(text);
    let groups: Vec<_> = text
        .split([',', '_', '\'', ' ', '\u{a0}', '\u{202f}'])
        .collect();
    let in_threes = groups[1..].iter().all(|group| group.len() == 3);
    in_threes.then(|| groups.concat().parse().ok())?
}
