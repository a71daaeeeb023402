//! Header values and JSON, put together several times faster than by `format!`.

use std::cell::RefCell;

use bytes::Bytes;
use http::HeaderValue;

pub(super) const PRINTABLE: &str = "names are escaped, and the rest is the gate's own ASCII";

/// The numbers 000 to 999, from which small header values are cut without allocating.
static DIGITS: [u8; 3_000] = {
    let (mut digits, mut at) = ([b'0'; 3_000], 0);
    while at < digits.len() {
        digits[at] += (at / 3 / [100, 10, 1][at % 3] % 10) as u8;
        at += 1;
    }
    digits
};

#[inline]
pub(super) fn number(value: u64) -> Bytes {
    if value >= 1_000 {
        return Bytes::copy_from_slice(itoa::Buffer::new().format(value).as_bytes());
    }
    let end = 3 * value as usize + 3;
    let length = 1 + usize::from(value >= 10) + usize::from(value >= 100);
    Bytes::from_static(&DIGITS[end - length..end])
}

/// The same for a number that seldom changes, such as a limit's burst.
#[inline]
pub(super) fn steady_number(value: u64) -> Bytes {
    thread_local! {
        static LAST: RefCell<(u64, Bytes)> = const { RefCell::new((0, Bytes::from_static(b"0"))) };
    }
    if value < 1_000 {
        return number(value);
    }
    LAST.with_borrow_mut(|last| {
        if last.0 != value {
            *last = (value, number(value));
        }
        last.1.clone()
    })
}

#[inline]
pub(super) fn printable(text: Bytes) -> HeaderValue {
    HeaderValue::from_maybe_shared(text).expect(PRINTABLE)
}

pub(super) struct Text(pub(super) Vec<u8>);

impl Text {
    #[inline]
    pub(super) fn push(&mut self, text: &str) -> &mut Self {
        self.0.extend_from_slice(text.as_bytes());
        self
    }

    #[inline]
    pub(super) fn push_number(&mut self, value: u64) -> &mut Self {
        // Most are one digit, and a copy of unknown length is a call.
        if value < 10 {
            self.0.push(b'0' + value as u8);
            return self;
        }
        self.push(itoa::Buffer::new().format(value))
    }
}

#[test]
fn numbers_read_as_they_print() {
    for value in (0..1_100).chain([u64::MAX]) {
        assert_eq!(number(value), value.to_string());
        assert_eq!(steady_number(value), value.to_string());
        assert_eq!(
            Text(Vec::new()).push_number(value).0,
            value.to_string().as_bytes()
        );
    }
}
