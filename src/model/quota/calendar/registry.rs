//! The time zones and calendars that this process has used. Each is made once and kept, so that a
//! limit can name its zone in two bytes and a decision can read its calendar with no lock.
//!
//! This is the one place in the model that needs `std`, as the time zone database does.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::fmt;

use jiff::tz::{Offset, TimeZone};

use super::months::Months;
use super::runs::Runs;
use super::schedule::{Schedule, Zone};
use crate::model::error::{Error, ErrorKind};
use crate::sync::{RwLock, lazy_static};

/// Why months cannot be used, if they cannot.
pub(crate) const MISSING: Option<&str> = None;

/// Enough for every billing day in every time zone.
const MAX_BYTES: usize = 128 << 20;

lazy_static! {
    /// Zone `n` is entry `n - 1`. The database and the offsets together have a few thousand names.
    static ZONES: RwLock<Vec<(String, TimeZone)>> = RwLock::new(Vec::new());
}
lazy_static! {
    /// Every calendar that has been made, by its schedule.
    static CALENDARS: RwLock<Registry> = RwLock::new(Registry::new(MAX_BYTES));
}

/// Numbered windows that cover all of Unix time, in nanoseconds, with no gap and none empty.
#[derive(Clone, Copy)]
pub(crate) struct Calendar(&'static Table);

enum Table {
    Months(Months),
    Runs(Runs),
}

impl Calendar {
    pub(crate) fn of(schedule: Schedule) -> Result<Self, Error> {
        let known = CALENDARS.read();
        if let Some(&calendar) = known.calendars.get(&schedule) {
            return Ok(calendar);
        }
        drop(known);
        CALENDARS.write().add(schedule)
    }

    /// The number of the window that `unix` is in, and the nanoseconds left of it: at least 1.
    #[inline(always)]
    pub(crate) fn locate(self, unix: u64) -> (u64, u64) {
        match self.0 {
            Table::Months(months) => months.locate(unix),
            Table::Runs(runs) => runs.locate(unix),
        }
    }

    /// When a window starts: 0 if that is before 1970, and `u64::MAX` if it is too late to hold.
    pub(crate) fn start(self, number: u64) -> u64 {
        match self.0 {
            Table::Months(months) => months.start(number),
            Table::Runs(runs) => runs.start(number),
        }
    }
}

impl PartialEq for Calendar {
    fn eq(&self, other: &Self) -> bool {
        core::ptr::eq(self.0, other.0)
    }
}

impl Eq for Calendar {}

impl fmt::Debug for Calendar {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Calendar").finish_non_exhaustive()
    }
}

pub(super) struct Registry {
    calendars: BTreeMap<Schedule, Calendar>,
    bytes_left: usize,
}

impl Registry {
    pub(super) const fn new(bytes: usize) -> Self {
        Self {
            calendars: BTreeMap::new(),
            bytes_left: bytes,
        }
    }

    pub(super) fn add(&mut self, schedule: Schedule) -> Result<Calendar, Error> {
        if let Some(&calendar) = self.calendars.get(&schedule) {
            return Ok(calendar);
        }
        if self.bytes_left == 0 {
            let message = format!(
                "the calendar is one too many: the {} in this process fill their {} MiB",
                self.calendars.len(),
                MAX_BYTES >> 20,
            );
            return Err(Error::new(ErrorKind::OutOfRange, message));
        }
        let zone = schedule.zone.rules();
        let table = match schedule.months {
            0 => Table::Runs(Runs::new(schedule.period, &zone)),
            months => Table::Months(Months::new(months, schedule.day, zone)),
        };
        let bytes = match &table {
            Table::Months(months) => months.bytes(),
            Table::Runs(runs) => runs.bytes(),
        };
        self.bytes_left = self.bytes_left.saturating_sub(size_of::<Table>() + bytes);
        let calendar = Calendar(Box::leak(Box::new(table)));
        self.calendars.insert(schedule, calendar);
        Ok(calendar)
    }
}

impl Zone {
    /// The zone with this IANA name, in any case, or at an offset such as `UTC+05:30`.
    pub(crate) fn named(name: &str) -> Result<Self, Error> {
        let (name, rules) = match offset_minutes(name) {
            Some(0) => return Ok(Self::UTC),
            Some(minutes) => at_offset(minutes),
            None if Self::means_utc(name) => return Ok(Self::UTC),
            None => from_database(name)?,
        };
        let mut zones = ZONES.write();
        let known = zones.iter().position(|zone| zone.0 == name);
        let index = known.unwrap_or(zones.len());
        let too_many =
            |_| Error::out_of_range("the number of time zones", index + 1, "up to 65535");
        let zone = Self((index + 1).try_into().map_err(too_many)?);
        if known.is_none() {
            zones.push((name, rules));
        }
        Ok(zone)
    }

    pub(crate) fn name(self) -> String {
        self.entry().0
    }

    fn rules(self) -> TimeZone {
        self.entry().1
    }

    fn entry(self) -> (String, TimeZone) {
        match usize::from(self.0).checked_sub(1) {
            Some(index) => ZONES.read()[index].clone(),
            None => ("UTC".into(), TimeZone::UTC),
        }
    }
}

fn from_database(name: &str) -> Result<(String, TimeZone), Error> {
    let rules = TimeZone::get(name).ok().filter(|rules| !rules.is_unknown());
    if let Some(rules) = rules {
        return Ok((rules.iana_name().unwrap_or(name).into(), rules));
    }
    if jiff::tz::db().is_definitively_empty() {
        let message =
            format!("there is no time zone database to find {name:?} in; install `tzdata`");
        return Err(Error::new(ErrorKind::System, message));
    }
    let message = format!("{name:?} is not a time zone, as `Europe/Paris` and `UTC+05:30` are");
    Err(Error::new(ErrorKind::Syntax, message))
}

/// The minutes east of Greenwich in `UTC+2`, `+05:30` or `-0800`.
fn offset_minutes(name: &str) -> Option<i32> {
    let (prefix, time) = name.split_once(['+', '-'])?;
    if !prefix.is_empty() && !prefix.eq_ignore_ascii_case("UTC") {
        return None;
    }
    let (hours, minutes) = match time.split_once(':') {
        Some(parts) => parts,
        None if time.len() == 4 => time.split_at_checked(2)?,
        None => (time, "00"),
    };
    let below = |digits: &str, end| {
        let value = digits
            .parse::<u8>()
            .ok()
            .filter(|_| !digits.starts_with('+'));
        value.filter(|&value| value < end).map(i32::from)
    };
    let east = below(hours, 24)? * 60 + below(minutes, 60).filter(|_| minutes.len() == 2)?;
    Some(if name.contains('-') { -east } else { east })
}

fn at_offset(minutes: i32) -> (String, TimeZone) {
    let sign = if minutes < 0 { '-' } else { '+' };
    let name = format!(
        "UTC{sign}{:02}:{:02}",
        minutes.abs() / 60,
        minutes.abs() % 60
    );
    let offset = Offset::from_seconds(minutes * 60).expect("an offset is under 24 hours");
    (name, TimeZone::fixed(offset))
}
