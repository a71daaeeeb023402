//! The part of a limit that says where its windows start on the calendar.

/// A time zone, as its number among those that this process has named.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Zone(pub(super) u16);

impl Zone {
    pub(crate) const UTC: Self = Self(0);

    #[inline]
    pub(crate) fn number(self) -> u16 {
        self.0
    }

    pub(super) fn means_utc(name: &str) -> bool {
        let names = ["UTC", "Etc/UTC", "GMT", "Z"];
        names.iter().any(|utc| utc.eq_ignore_ascii_case(name))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Schedule {
    /// A window's usual length, in nanoseconds.
    pub(crate) period: u64,
    /// A window's length in months, or 0 if `period` is its length on the zone's clocks.
    pub(crate) months: u8,
    /// The day on which a month starts, 1 to 31.
    pub(crate) day: u8,
    pub(crate) zone: Zone,
}
