//! Tells from a file's first lines what kind it is, and reads it as that.

use std::io::{BufReader, Read};

use crate::columns::Asked;
use crate::input::LineFeeds;
use crate::table::Layout;
use crate::values::{Sink, quoted};
use crate::{access_log, json_lines};

const HEAD_BYTES: usize = 64 * 1024;

/// Passes each call to `sink` in the file's order, and says how the file was read.
pub fn read(input: impl Read, asked: &Asked, sink: Sink<'_>) -> Result<String, String> {
    let (mut input, mut head) = (LineFeeds::new(input).chain(&b"\n"[..]), Vec::new());
    let mut start = input.by_ref().take(HEAD_BYTES as u64);
    start
        .read_to_end(&mut head)
        .map_err(|error| error.to_string())?;
    let head = head.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&head);
    let lines = || head.split(|&byte| byte == b'\n');
    let Some((number, first)) = (1..)
        .zip(lines())
        .find(|(_, line)| !line.trim_ascii().is_empty())
    else {
        return Err("it is empty".into());
    };

    let whole = |input| BufReader::with_capacity(HEAD_BYTES, head.chain(input));
    if !access_log::is_entry(first)
        && !json_lines::is_entry(first)
        && let Some(layout) = Layout::find(head, asked)?
    {
        layout.read(head[layout.bytes_above..].chain(input), sink)?;
        Ok(layout.describe())
    } else if lines().any(json_lines::is_entry) {
        json_lines::read(head, whole(input), asked, sink)
    } else if lines().any(access_log::is_entry) {
        access_log::read(whole(input), asked, sink)
    } else if head.contains(&0) {
        Err(
            "it is not UTF-8 text; save it as that, or if it is compressed, pipe it in: \
             zcat FILE | replay QUOTA -"
                .into(),
        )
    } else if matches!(first.trim_ascii(), b"[" | [b'[', b'{', ..]) {
        Err("it is a JSON list, and not an object a line; convert it: jq -c '.[]' FILE".into())
    } else {
        Err(format!(
            "line {number}: found {}; expected an access log, JSON Lines, or CSV with columns for \
             the time and the key, which --time-column and --key-column can name",
            quoted(first)
        ))
    }
}
