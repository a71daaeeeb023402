//! Numbers as people write them in a quota, read as exact fractions.

const TOO_LARGE: &str = "this number is too large";

/// A fraction in lowest terms.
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

    /// Reads digits with an optional fraction, grouped by `_` or in threes by `,`, `'` or a space.
    pub(super) fn parse(text: &str) -> Result<Self, &'static str> {
        let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
        let could_lead = |group: &str| (1..=3).contains(&group.len()) && !group.starts_with('0');
        if could_lead(whole) && fraction.len() == 3 {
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
        let places = fraction.chars().filter(char::is_ascii_digit).count() as u32;
        let numerator = text
            .chars()
            .filter_map(|c| c.to_digit(10))
            .try_fold(0u128, |sum, digit| {
                sum.checked_mul(10)?.checked_add(digit.into())
            });
        let denominator = 10u128.checked_pow(places);
        Ok(Self::reduced(
            numerator.ok_or(TOO_LARGE)?,
            denominator.ok_or("this number has too many decimals")?,
        ))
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

    pub(super) fn whole(self) -> Option<u128> {
        (self.denominator == 1).then_some(self.numerator)
    }
}

pub(super) fn is_thousands_mark(c: char) -> bool {
    matches!(c, ',' | '\'' | ' ' | '\u{a0}' | '\u{202f}')
}
