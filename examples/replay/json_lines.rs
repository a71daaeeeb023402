//! JSON Lines, as nginx, Caddy and Traefik write them: an object a line, whose fields are the columns.

use std::collections::BTreeMap;
use std::io::BufRead;

use serde_json::Value;

use crate::columns::{Asked, position};
use crate::input::for_each_line;
use crate::values::{Sink, quoted};

/// These come before the usual names. Traefik's and nginx's other times are whole seconds, and
/// Caddy's `user_id` is empty for most requests.
const SERVER_TIMES: &[&str] = &["StartUTC", "msec"];
const SERVER_KEYS: &[&str] = &["request.client_ip", "request.remote_ip", "ClientHost"];

/// The names that lead to a field, from the outermost object in.
type Path = Vec<String>;

pub fn is_entry(line: &[u8]) -> bool {
    object(line).is_ok()
}

fn object(line: &[u8]) -> Result<Value, String> {
    let why = match serde_json::from_slice(line) {
        Ok(object @ Value::Object(_)) => return Ok(object),
        Ok(_) => "a JSON object".to_owned(),
        Err(error) => format!("a JSON object, and it fails at column {}", error.column()),
    };
    Err(format!("found {}; expected {why}", quoted(line)))
}

/// Passes each call to `sink`, and says how the file was read. `head` is the start of `input`.
pub fn read(
    head: &[u8],
    input: impl BufRead,
    asked: &Asked,
    sink: Sink<'_>,
) -> Result<String, String> {
    let mut fields = BTreeMap::new();
    for line in head.split(|&byte| byte == b'\n') {
        if let Ok(object) = object(line) {
            gather(&object, &mut Path::new(), &mut fields);
        }
    }
    let (names, paths): (Vec<_>, Vec<_>) = fields.into_iter().unzip();
    let or_servers = |asked: &Option<String>, servers| {
        let servers = || Some(names[position(&names, servers)?].clone());
        asked.clone().or_else(servers)
    };
    let asked = Asked {
        time_column: or_servers(&asked.time_column, SERVER_TIMES),
        key_column: or_servers(&asked.key_column, SERVER_KEYS),
        ..asked.clone()
    };
    let columns = asked.pick(&names)?;
    // It tells calls from messages, under `--one-bucket` too.
    let key = asked.key(&names);

    let mut messages = 0;
    for_each_line(input, |text, line| {
        let at_line = |why| format!("line {line}: {why}");
        let object = object(text).map_err(at_line)?;
        let field = |at: usize| paths[at].iter().fold(&object, |value, name| &value[name]);
        if is_message(&object, key.is_some_and(|at| field(at).is_null())) {
            messages += 1;
            return Ok(());
        }
        let read = [Some(columns.time), columns.key, columns.cost];
        let texts = read.map(|at| text_of(field(at?)));
        let text = |at| texts[read.iter().position(|&read| read == Some(at))?].as_deref();
        let call = columns.call(|at| text(at).map(str::as_bytes), line);
        sink(call.map_err(at_line)?)
    })?;

    let columns = columns.describe(|at| format!("field {:?}", names[at]));
    Ok(match messages {
        0 => format!("JSON Lines: {columns}"),
        _ => format!("JSON Lines: {columns}; {messages} other log messages were passed over"),
    })
}

/// Notes each field that has some text, by its path with dots between the names.
fn gather(value: &Value, path: &mut Path, fields: &mut BTreeMap<String, Path>) {
    for (name, value) in value.as_object().into_iter().flatten() {
        path.push(name.clone());
        if text_of(value).is_some_and(|text| !matches!(text.trim(), "" | "-")) {
            fields.insert(path.join("."), path.clone());
        }
        gather(value, path, fields);
        path.pop();
    }
}

fn text_of(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        // Caddy writes each header as a list.
        Value::Array(list) => text_of(list.first()?),
        _ => None,
    }
}

/// Whether a line is one of the server's own messages, which can share a stream with its requests.
fn is_message(object: &Value, lacks_key: bool) -> bool {
    // Caddy's errors name the request, which its access log has too.
    let logger = object["logger"].as_str().unwrap_or("");
    let is_caddys = logger.starts_with("http.") && !logger.starts_with("http.log.access");
    is_caddys || (lacks_key && !object["level"].is_null())
}
