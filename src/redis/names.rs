//! The names that a limiter's keys have in Redis.

use crate::model::error::{Error, ErrorKind};
use crate::sync::Arc;

pub(super) const MAX_KEY_BYTES: usize = 4_096;
/// A brace, four hex digits and a brace.
const TAG_BYTES: usize = 6;

#[derive(Clone, Debug)]
pub(super) struct Names {
    /// The prefix and `{}`. An empty hash tag makes a cluster hash the whole name, whatever braces
    /// follow; and since no prefix holds a brace, it also keeps all prefixes apart.
    start: Arc<str>,
    /// Whether each name ends in a tag, for services that hash what the last braces hold.
    tagged: bool,
}

impl Names {
    pub(super) fn new(prefix: &str, tagged: bool) -> Result<Self, Error> {
        if prefix.is_empty() || prefix.contains(['{', '}']) {
            let message = format!(
                "the prefix is {prefix:?}, but it must not be empty or hold a brace, \
                 which would steer keys to one cluster slot"
            );
            return Err(Error::new(ErrorKind::Syntax, message));
        }
        let start = format!("{prefix}{{}}").into();
        Ok(Self { start, tagged })
    }

    pub(super) fn prefix(&self) -> &str {
        &self.start[..self.start.len() - 2]
    }

    pub(super) fn check(key: &[u8]) -> Result<(), Error> {
        if key.len() <= MAX_KEY_BYTES {
            return Ok(());
        }
        let valid = format!("0 to {MAX_KEY_BYTES}");
        Err(Error::out_of_range(
            "the key's length in bytes",
            key.len(),
            valid,
        ))
    }

    pub(super) fn name(&self, key: &[u8]) -> Box<[u8]> {
        if !self.tagged {
            return [self.start.as_bytes(), key].concat().into();
        }
        // FNV-1a. It is part of stored names, so it can never change.
        let step = |hash: u32, &byte: &u8| (hash ^ u32::from(byte)).wrapping_mul(16_777_619);
        let hash = key.iter().fold(2_166_136_261, step);
        let tag = format!("{{{:04x}}}", (hash ^ (hash >> 16)) as u16);
        [self.start.as_bytes(), key, tag.as_bytes()].concat().into()
    }

    /// The key that has this name, if any has.
    pub(super) fn key<'a>(&self, name: &'a [u8]) -> Option<&'a [u8]> {
        let rest = name.strip_prefix(self.start.as_bytes())?;
        let key = &rest[..rest
            .len()
            .checked_sub(if self.tagged { TAG_BYTES } else { 0 })?];
        (key.len() <= MAX_KEY_BYTES && *self.name(key) == *name).then_some(key)
    }

    /// The pattern for `SCAN` that matches the keys which begin with `beginning`.
    pub(super) fn pattern(&self, beginning: &str) -> String {
        let mut pattern = String::new();
        for letter in self.start.chars().chain(beginning.chars()) {
            pattern.extend(matches!(letter, '*' | '?' | '[' | ']' | '\\').then_some('\\'));
            pattern.push(letter);
        }
        pattern + "*"
    }
}

/// Two lower-case digits for each byte.
pub(super) fn hex(bytes: &[u8]) -> String {
    let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    digits
        .map(|digit| char::from(b"0123456789abcdef"[usize::from(digit)]))
        .collect()
}

pub(super) fn from_hex(digits: &[u8]) -> Option<Vec<u8>> {
    let byte = |pair| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok();
    digits.chunks(2).map(byte).collect()
}
