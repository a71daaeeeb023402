//! Numbers as people write them in a quota, read as exact fractions.

use alloc::vec::Vec;

pub(super) const TOO_LARGE: &str = "this number is too large";

/// A fraction.
#[derive(Clone, Copy)]
pub(super) struct Number {
    pub(super) numerator: u128,
    pub(super) denominator: u128,
}

impl Number {
    pub(super) const ONE: Self = Self {
        numerator: 1,
        denominator: 1,
    };

    /// Reads digits with an optional fraction and exponent, grouped by `_` or in threes by `,`, `'`
    /// or a space.
    pub(super) fn parse(text: &str) -> Result<Self, &'static str> {
        let (text, exponent) = match text.split_once(['e', 'E']) {
            Some((text, exponent)) => (text, Some(exponent.parse().map_err(|_| TOO_LARGE)?)),
            None => (text, None::<i16>),
        };
        let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
        let could_lead = |group: &str| (1..=3).contains(&group.len()) && !group.starts_with('0');
        if could_lead(whole) && fraction.len() == 3 && exponent.is_none() {
            return Err("the point could mark a fraction or thousands; \
                        write thousands as 1500 or 1_500, and a fraction as 1.5 or 1.2340");
        }
        let groups: Vec<_> = whole.split(is_thousands_mark).collect();
        if groups.len() > 1 && !(could_lead(groups[0]) && groups[1..].iter().all(|g| g.len() == 3))
        {
            return Err("digits can be grouped only in threes; write a fraction with a point");
        }
        if !fraction.chars().all(|c| c.is_ascii_digit() || c == '_') {
            return Err("only digits can follow the point; write thousands as 1000 or 1_000");
        }
        let places = fraction.chars().filter(char::is_ascii_digit).count() as i32;
        let power = i32::from(exponent.unwrap_or(0)) - places;
        let numerator = text
            .chars()
            .filter_map(|c| c.to_digit(10))
            .try_fold(0u128, |sum, digit| {
                sum.checked_mul(10)?.checked_add(digit.into())
            });
        let numerator = numerator.ok_or(TOO_LARGE)?;
        let scale = 10u128.checked_pow(power.unsigned_abs());
        if power >= 0 {
            return Self::reduced(numerator, 1).times(scale.ok_or(TOO_LARGE)?);
        }
        let denominator = scale.ok_or("this number has too many decimals")?;
        Ok(Self::reduced(numerator, denominator))
    }

    fn reduced(numerator: u128, denominator: u128) -> Self {
        let (mut a, mut b) = (numerator, denominator);
        while b != 0 {
            (a, b) = (b, a % b);
        }
        Self {
            numerator: numerator / a,
            denominator: denominator / a,
        }
    }

    pub(super) fn times(self, factor: u128) -> Result<Self, &'static str> {
        let numerator = self.numerator.checked_mul(factor).ok_or(TOO_LARGE)?;
        Ok(Self::reduced(numerator, self.denominator))
    }

    pub(super) fn inverse(self) -> Self {
        Self {
            numerator: self.denominator,
            denominator: self.numerator,
        }
    }

    /// The nearest whole number.
    pub(super) fn rounded(self) -> u128 {
        let (whole, rest) = (
            self.numerator / self.denominator,
            self.numerator % self.denominator,
        );
        whole + u128::from(rest >= self.denominator - rest)
    }

    /// The simplest fraction that is within 1 of this one and within a part in 10^12, and whose
    /// numerator is a multiple of `grain` and at most `max`. It is not always in lowest terms.
    pub(super) fn simplified(self, grain: u128, max: u128) -> Option<Self> {
        // The convergents p/q of the continued fraction. Euclid's remainder is the error of each,
        // times both denominators.
        let (mut a, mut b) = (self.numerator, self.denominator.checked_mul(grain)?);
        let (mut before, mut last) = ((0u128, 1u128), (1u128, 0u128));
        loop {
            let term = a / b;
            (a, b) = (b, a % b);
            let p = term.checked_mul(last.0)?.checked_add(before.0)?;
            let q = term.checked_mul(last.1)?.checked_add(before.1)?;
            let numerator = p.checked_mul(grain).filter(|&numerator| numerator <= max)?;
            let tolerance = self.denominator.min(self.numerator / 1_000_000_000_000);
            if b <= tolerance.saturating_mul(q) {
                return Some(Self {
                    numerator,
                    denominator: q,
                });
            }
            (before, last) = (last, (p, q));
        }
    }

    /// The burst of a token bucket with this count, which is a fraction: its whole part, or 1.
    pub(super) fn default_burst(self) -> u64 {
        (self.numerator / self.denominator).max(1) as u64
    }

    pub(super) fn whole(self) -> Option<u128> {
        (self.denominator == 1).then_some(self.numerator)
    }
}

pub(super) fn is_thousands_mark(c: char) -> bool {
    matches!(c, ',' | '\'' | ' ' | '\u{a0}' | '\u{202f}')
}
