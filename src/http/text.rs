//! Header values and JSON, put together several times faster than by `format!`.

use http::HeaderValue;

/// The numbers 000 to 999, from which small header values are cut without allocating.
const DIGITS: &str = match str::from_utf8(&DIGIT_BYTES) {
    Ok(digits) => digits,
    Err(_) => unreachable!(),
};

const DIGIT_BYTES: [u8; 3_000] = {
    let (mut digits, mut at) = ([b'0'; 3_000], 0);
    while at < digits.len() {
        digits[at] += (at / 3 / [100, 10, 1][at % 3] % 10) as u8;
        at += 1;
    }
    digits
};

#[inline]
pub(super) fn number(value: u64) -> HeaderValue {
    if value >= 1_000 {
        return printable(itoa::Buffer::new().format(value).as_bytes());
    }
    let end = 3 * value as usize + 3;
    let length = 1 + usize::from(value >= 10) + usize::from(value >= 100);
    HeaderValue::from_static(&DIGITS[end - length..end])
}

#[inline]
pub(super) fn printable(text: &[u8]) -> HeaderValue {
    HeaderValue::from_bytes(text).expect("names are escaped, and the rest is our own ASCII")
}

pub(super) struct Text(pub(super) Vec<u8>);

impl Text {
    #[inline(always)]
    pub(super) fn push(&mut self, text: &str) -> &mut Self {
        self.0.extend_from_slice(text.as_bytes());
        self
    }

    #[inline(always)]
    pub(super) fn push_number(&mut self, value: u64) -> &mut Self {
        self.push(itoa::Buffer::new().format(value))
    }
}

#[test]
fn numbers_read_as_they_print() {
    for value in (0..1_100).chain([u64::MAX]) {
        assert_eq!(number(value), value.to_string());
    }
}
