//! Access logs of nginx and Apache, in the common or combined format. The key is the client.

use std::io::{BufRead, Read};
use std::net::IpAddr;

use jiff::Timestamp;

use crate::input::MAX_LINE;
use crate::values::{self, Call, Sink, quoted};

const EXPECTED: &str =
    r#"expected a line such as 192.0.2.1 - - [14/Mar/2027:09:26:53 +0000] "GET /""#;

pub fn is_entry(line: &[u8]) -> bool {
    split(line).is_some_and(|(_, stamp)| time(stamp).is_ok())
}

pub fn read(mut input: impl BufRead, sink: Sink<'_>) -> Result<(), String> {
    // Most lines have the time of the one before.
    let (mut text, mut last_stamp, mut last_time) = (Vec::new(), Vec::new(), 0);
    for line in 1.. {
        let at_line = |why: &str| format!("line {line}: {why}");
        text.clear();
        let mut bounded = input.by_ref().take(MAX_LINE as u64 + 1);
        match bounded
            .read_until(b'\n', &mut text)
            .map_err(|error| at_line(&error.to_string()))?
        {
            0 => break,
            1..=MAX_LINE => (),
            _ => return Err(at_line("it is longer than 1 MiB")),
        }
        let text = text.trim_ascii();
        if text.is_empty() {
            continue;
        }
        let (key, stamp) =
            split(text).ok_or_else(|| at_line(&format!("found {}; {EXPECTED}", quoted(text))))?;
        if stamp != last_stamp {
            last_time = time(stamp)
                .map_err(|why| at_line(&format!("the time is {}; {why}", quoted(stamp))))?;
            stamp.clone_into(&mut last_stamp);
        }
        sink(Call {
            time: last_time,
            key,
            cost: 1,
            line,
        })?;
    }
    Ok(())
}

/// The client, and the text between the brackets.
fn split(line: &[u8]) -> Option<(&[u8], &[u8])> {
    // A user's name comes before the time and may have brackets, but its quotes are escaped.
    let end = line.windows(3).position(|three| three == b"] \"")?;
    let start = line[..end]
        .iter()
        .rposition(|&byte| byte == b'[')
        .filter(|start| start + 1 < end)?;
    let mut words = line[..start]
        .split(|&byte| byte == b' ')
        .filter(|word| !word.is_empty());
    let (first, second) = (words.next()?, words.next()?);
    // Apache's `vhost_combined` puts the server's name first.
    let is_address = |word| str::from_utf8(word).is_ok_and(|word| word.parse::<IpAddr>().is_ok());
    let client = if second != b"-" && is_address(second) && !is_address(first) {
        second
    } else {
        first
    };
    Some((client, &line[start + 1..end]))
}

fn time(stamp: &[u8]) -> Result<u64, &'static str> {
    let common = Timestamp::strptime("%d/%b/%Y:%H:%M:%S%.f %z", stamp).ok();
    let time = common.or_else(|| str::from_utf8(stamp).ok()?.parse().ok());
    values::unix_nanos(time.ok_or("expected one such as 14/Mar/2027:09:26:53 +0000")?)
}
