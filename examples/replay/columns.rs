//! Which of a file's columns, or JSON fields, hold the time, the key and the cost.

use crate::values::{self, Call, SECOND, quoted, whole_number};

/// The names that a column is known by, the likeliest first, in lower case and without signs.
#[rustfmt::skip]
const TIMES: &[&str] = &[
    "micros", "millis", "nanos", "seconds", "timestamp", "time", "datetime", "ts", "unixtime", "unix",
    "epoch", "timestampms", "timems", "createdat", "timeiso8601", "timelocal", "date",
];
#[rustfmt::skip]
const KEYS: &[&str] = &[
    "key", "apikey", "client", "clientid", "user", "userid", "ip", "clientip", "remoteaddr",
    "remoteip", "address",
];
const COSTS: &[&str] = &["cost", "tokens", "weight"];

/// What the command line says of the columns.
#[derive(clap::Args, Clone, Default)]
pub struct Asked {
    /// The CSV column or JSON field with the time, if its name is not a usual one
    #[arg(long, value_name = "NAME")]
    pub time_column: Option<String>,
    /// The one with the key; in an access log, the number of the client's field
    #[arg(long, value_name = "NAME")]
    pub key_column: Option<String>,
    /// The one with the cost
    #[arg(long, value_name = "NAME")]
    pub cost_column: Option<String>,
    /// Counts every call against one bucket, so that the file needs no key
    #[arg(long, conflicts_with = "key_column")]
    pub one_bucket: bool,
}

/// The key of every call under `--one-bucket`.
pub const EVERYONE: &[u8] = b"(all calls)";

/// The places of the columns that are read.
pub struct Columns {
    pub time: usize,
    /// The nanoseconds in the unit of a time that is a number, if that is known.
    pub unit: Option<u64>,
    /// None under `--one-bucket`.
    pub key: Option<usize>,
    pub cost: Option<usize>,
}

/// The place of the first of `wanted` that is among `names`, whatever its case and signs.
pub fn position(names: &[String], wanted: &[&str]) -> Option<usize> {
    let names: Vec<_> = names.iter().map(|name| plain(name)).collect();
    let mut wanted = wanted.iter().map(|name| plain(name));
    wanted.find_map(|wanted| names.iter().position(|name| *name == wanted))
}

fn plain(name: &str) -> String {
    name.to_lowercase()
        .replace(|c: char| !c.is_alphanumeric(), "")
}

impl Asked {
    pub fn time(&self, names: &[String]) -> Option<usize> {
        find(names, &self.time_column, TIMES)
    }

    pub fn key(&self, names: &[String]) -> Option<usize> {
        find(names, &self.key_column, KEYS)
    }

    /// Picks the columns from a header's names, or says which it lacks.
    pub fn pick(&self, names: &[String]) -> Result<Columns, String> {
        let lacks = |asked: &Option<String>, otherwise: &str| match asked {
            Some(name) => format!("there is no column {name:?}"),
            None => otherwise.to_owned(),
        };
        let no_time = "no column has a usual name for the time; name it with --time-column";
        let no_key = "no column has a usual name for the key; name it with --key-column, \
                      or count all calls together with --one-bucket";
        let time = self.time(names);
        let time = time.ok_or_else(|| lacks(&self.time_column, no_time))?;
        let key = self.key(names).filter(|_| !self.one_bucket);
        if key.is_none() && !self.one_bucket {
            return Err(lacks(&self.key_column, no_key));
        }
        let cost = find(names, &self.cost_column, COSTS);
        if cost.is_none() && self.cost_column.is_some() {
            return Err(lacks(&self.cost_column, ""));
        }
        let unit = match &*plain(&names[time]) {
            "seconds" => Some(SECOND),
            "millis" | "timestampms" | "timems" => Some(1_000_000),
            "micros" => Some(1_000),
            "nanos" => Some(1),
            _ => None,
        };
        Ok(Columns {
            time,
            unit,
            key,
            cost,
        })
    }
}

fn find(names: &[String], asked: &Option<String>, usual: &[&str]) -> Option<usize> {
    match asked {
        Some(name) => position(names, &[name]),
        None => position(names, usual),
    }
}

impl Columns {
    pub fn describe(&self, name: impl Fn(usize) -> String) -> String {
        let time = name(self.time);
        let unit = match self.unit {
            Some(1_000) => " in microseconds",
            _ => "",
        };
        let key = self.key.map_or("the same for all".into(), &name);
        let cost = self.cost.map_or("1".into(), &name);
        format!("the time is {time}{unit}, the key is {key}, and the cost is {cost}")
    }

    /// The call in a row, whose `field` gives the text in a column.
    pub fn call<'a>(
        &self,
        field: impl Fn(usize) -> Option<&'a [u8]>,
        line: u64,
    ) -> Result<Call<'a>, String> {
        let field = |at: usize, what: &str| {
            let field = field(at).map(values::trimmed);
            let field = field.filter(|field| !field.is_empty());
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
            key: self.key.map_or(Ok(EVERYONE), |at| field(at, "key"))?,
            cost: self.cost.map_or(Ok(1), |at| number(at, "cost", &cost))?,
            line,
        })
    }
}
