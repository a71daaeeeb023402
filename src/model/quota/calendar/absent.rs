//! What stands in for the calendar when its feature is off: errors that name the feature.

use alloc::format;
use alloc::string::String;

use super::schedule::{Schedule, Zone};
use crate::model::error::{Error, ErrorKind};

const NEEDS_FEATURE: &str = "the calendar needs penstock's feature `calendar`";

/// Why months cannot be used, if they cannot.
pub(crate) const MISSING: Option<&str> = Some(NEEDS_FEATURE);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Calendar {}

impl Calendar {
    #[inline]
    pub(crate) fn of(_: Schedule) -> Result<Self, Error> {
        Err(Error::new(ErrorKind::Conflict, NEEDS_FEATURE))
    }

    #[inline]
    pub(crate) fn locate(self, _: u64) -> (u64, u64) {
        match self {}
    }

    #[inline]
    pub(crate) fn start(self, _: u64) -> u64 {
        match self {}
    }
}

impl Zone {
    pub(crate) fn named(name: &str) -> Result<Self, Error> {
        if Self::means_utc(name) {
            return Ok(Self::UTC);
        }
        let message = format!("as a time zone, {name:?} needs penstock's feature `calendar`");
        Err(Error::new(ErrorKind::Conflict, message))
    }

    pub(crate) fn name(self) -> String {
        "UTC".into()
    }
}
