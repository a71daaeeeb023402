//! Splits quota text into numbers, words and signs, and words errors that point at one of them.

use alloc::format;
use alloc::string::ToString;

use super::number::{Number, is_thousands_mark};
use crate::model::error::{Error, ErrorKind};

#[derive(Clone, Copy)]
pub(super) struct Scanner<'a> {
    text: &'a str,
    /// The byte at which the unread text starts.
    pub(super) at: usize,
}

impl<'a> Scanner<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        Self { text, at: 0 }
    }

    /// The next number, word or sign; empty at the end.
    pub(super) fn peek(&self) -> &'a str {
        token(self.unread(self.at))
    }

    /// The next run of the characters that a time zone's name can have.
    pub(super) fn peek_name(&self) -> &'a str {
        let rest = self.unread(self.at);
        let end = rest.find(|c: char| !c.is_alphanumeric() && !"/_+-:".contains(c));
        &rest[..end.unwrap_or(rest.len())]
    }

    /// Passes over `part`, which the unread text starts with.
    pub(super) fn skip(&mut self, part: &str) {
        self.at = self.text.len() - self.unread(self.at).len() + part.len();
    }

    pub(super) fn advance(&mut self) {
        self.skip(self.peek());
    }

    /// Whether the next word or sign is one of these, in any case.
    pub(super) fn sees(&self, choices: &[&str]) -> bool {
        let token = self.peek();
        choices.iter().any(|c| c.eq_ignore_ascii_case(token))
    }

    pub(super) fn sees_number(&self) -> bool {
        starts_number(self.peek())
    }

    /// Whether a line ends before the next token.
    pub(super) fn sees_new_line(&self) -> bool {
        let next = self.text.len() - self.unread(self.at).len();
        self.text[self.at..next].contains(['\n', '\r'])
    }

    pub(super) fn eat(&mut self, choices: &[&str]) -> bool {
        let found = self.sees(choices);
        if found {
            self.advance();
        }
        found
    }

    pub(super) fn number(&mut self) -> Result<Option<Number>, Error> {
        if !self.sees_number() {
            return Ok(None);
        }
        let number = Number::parse(self.peek()).map_err(|why| self.error(why))?;
        self.advance();
        Ok(Some(number))
    }

    fn unread(&self, from: usize) -> &'a str {
        let is_blank = |c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '\u{200b}');
        self.text[from..].trim_start_matches(is_blank)
    }

    pub(super) fn error(&self, why: &str) -> Error {
        self.error_at(self.at, why)
    }

    pub(super) fn error_at(&self, from: usize, why: &str) -> Error {
        let (text, rest) = (self.text, self.unread(from));
        let column = text[..text.len() - rest.len()].chars().count() + 1;
        let place = match token(rest) {
            "" => "at its end".to_string(),
            token => format!("at {token:?} (column {column})"),
        };
        let message = format!("cannot read the quota {text:?} {place}: {why}");
        Error::new(ErrorKind::Syntax, message)
    }
}

fn starts_digit(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_digit())
}

fn starts_number(text: &str) -> bool {
    starts_digit(text.strip_prefix('.').unwrap_or(text))
}

fn token(text: &str) -> &str {
    let end = if starts_number(text) {
        let ends_number = |&(at, c): &(usize, char)| {
            let joins = c == '.' || c == '_' || is_thousands_mark(c);
            !(c.is_ascii_digit() || joins && starts_digit(&text[at + c.len_utf8()..]))
        };
        let end = text.char_indices().find(ends_number);
        end.map(|(at, _)| at + exponent_length(&text[at..]))
    } else if text.starts_with(char::is_alphabetic) {
        text.find(|c: char| !c.is_alphabetic())
    } else {
        text.chars().next().map(char::len_utf8)
    };
    &text[..end.unwrap_or(text.len())]
}

/// The length of the exponent, such as `e-05`, that `text` starts with, or 0.
fn exponent_length(text: &str) -> usize {
    let signed = text.strip_prefix(['e', 'E']).unwrap_or("");
    let digits = signed.strip_prefix(['+', '-']).unwrap_or(signed);
    if !starts_digit(digits) {
        return 0;
    }
    text.len()
        - digits
            .trim_start_matches(|c: char| c.is_ascii_digit())
            .len()
}
