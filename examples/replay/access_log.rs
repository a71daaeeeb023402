//! Access logs of nginx and Apache, in the common or combined format. The key is the client.

use std::io::BufRead;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroUsize;
use std::str::FromStr;

use crate::columns::{Asked, EVERYONE};
use crate::input::for_each_line;
use crate::values::{self, Call, Sink, quoted};

const EXPECTED: &str =
    r#"expected a line such as 192.0.2.1 - - [14/Mar/2027:09:26:53 +0000] "GET /""#;

pub fn is_entry(line: &[u8]) -> bool {
    split(line).is_some_and(|entry| time(entry.stamp).is_ok())
}

/// Passes each call to `sink`, and says how the file was read.
pub fn read(input: impl BufRead, asked: &Asked, sink: Sink<'_>) -> Result<String, String> {
    let no_columns = "it is an access log, which has no columns to name; \
                      --key-column can give the number of the client's field";
    let field = asked.key_column.as_deref().map(str::parse::<NonZeroUsize>);
    let field = field.transpose().map_err(|_| no_columns)?;
    if asked.time_column.is_some() || asked.cost_column.is_some() {
        return Err(no_columns.into());
    }

    // Most lines have the time of the one before.
    let (mut last_stamp, mut last_time) = (Vec::new(), 0);
    for_each_line(input, |text, line| {
        let at_line = |why: String| format!("line {line}: {why}");
        let Entry { start, stamp } =
            split(text).ok_or_else(|| at_line(format!("found {}; {EXPECTED}", quoted(text))))?;
        if stamp != last_stamp {
            last_time = time(stamp)
                .map_err(|why| at_line(format!("the time is {}; {why}", quoted(stamp))))?;
            stamp.clone_into(&mut last_stamp);
        }
        let key = match field {
            _ if asked.one_bucket => Ok(EVERYONE),
            None => client(start),
            Some(number) => (fields(start).nth(number.get() - 1).map(without_port))
                .ok_or_else(|| format!("there is no field {number} before the time")),
        };
        sink(Call {
            time: last_time,
            key: key.map_err(at_line)?,
            cost: 1,
            line,
        })
    })?;

    let key = match field {
        _ if asked.one_bucket => "the same for all".into(),
        None => "the client".into(),
        Some(number) => format!("field {number}"),
    };
    Ok(format!("access log: the key is {key}, and the cost is 1"))
}

struct Entry<'a> {
    /// What comes before the time.
    start: &'a [u8],
    /// The text between the time's brackets.
    stamp: &'a [u8],
}

fn split(line: &[u8]) -> Option<Entry<'_>> {
    // A user's name comes before the time and may have brackets, but its quotes are escaped.
    let end = line.windows(3).position(|three| three == b"] \"")?;
    let open = line[..end].iter().rposition(|&byte| byte == b'[')?;
    let (start, stamp) = (&line[..open], &line[open + 1..end]);
    (!stamp.is_empty() && fields(start).nth(1).is_some()).then_some(Entry { start, stamp })
}

fn fields(start: &[u8]) -> impl Iterator<Item = &[u8]> + Clone {
    let fields = start.split(|byte| b" \t,\"".contains(byte));
    fields.filter(|field| !field.is_empty())
}

/// The client in the start of a line. A host's name, or a log collector's prefix, may come before it.
fn client(start: &[u8]) -> Result<&[u8], String> {
    let is_address = |field: &[u8]| parses::<IpAddr>(without_port(field));
    // After the dash comes the user's name, which a client can make look like an address.
    let addresses = fields(start).skip_while(|field| !is_address(field));
    let addresses = addresses.take_while(|field| *field != b"-");
    let addresses = addresses.filter(|field| is_address(field));
    // Beside a bare address, one with a port is the server's own, as in Apache's `vhost_combined`.
    let has_bare = addresses.clone().any(parses::<IpAddr>);
    let addresses = addresses.filter(|field| !has_bare || parses::<IpAddr>(field));
    let mut addresses = addresses.map(without_port);

    let Some(address) = addresses.next() else {
        // The server has looked the client's name up.
        let dash = fields(start).skip(1).position(|field| field == b"-");
        return Ok(fields(start).nth(dash.unwrap_or(0)).unwrap_or(start));
    };
    match addresses.find(|other| *other != address) {
        None => Ok(address),
        Some(other) => Err(format!(
            "there are several addresses before the time, {} and {}; give the number of the \
             client's field, such as --key-column 1",
            quoted(address),
            quoted(other)
        )),
    }
}

fn without_port(field: &[u8]) -> &[u8] {
    match field.iter().rposition(|&byte| byte == b':') {
        Some(colon) if parses::<SocketAddr>(field) => match &field[..colon] {
            [b'[', address @ .., b']'] | address => address,
        },
        _ => field,
    }
}

fn parses<T: FromStr>(field: &[u8]) -> bool {
    str::from_utf8(field).is_ok_and(|field| field.parse::<T>().is_ok())
}

fn time(stamp: &[u8]) -> Result<u64, &'static str> {
    let time = values::log_date(stamp).or_else(|| str::from_utf8(stamp).ok()?.parse().ok());
    values::unix_nanos(time.ok_or("expected one such as 14/Mar/2027:09:26:53 +0000")?)
}
