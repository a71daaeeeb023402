//! The traits that programs rely on without naming them.

use std::fmt::Debug;
use std::panic::{RefUnwindSafe, UnwindSafe};

use penstock::*;

fn shareable<T: Debug + Send + Sync + Unpin + UnwindSafe + RefUnwindSafe>() {}

/// A key need not be `Debug`.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Opaque;

macro_rules! all {
    ($check:ident: $($type:ty),* $(,)?) => { $($check::<$type>();)* };
}

#[test]
fn public_types_can_be_printed_shared_and_kept_across_a_panic() {
    all!(shareable: Limiter, KeyedLimiter<Opaque>, InFlightLimiter<Opaque>, Lease<'_>);
    all!(shareable: LimiterBuilder, KeyedLimiterBuilder<String>, Clock, MockClock);
    all!(shareable: Permit<'_, Opaque>, OwnedPermit<Opaque>, Receipt);
    all!(shareable: Quota, Limit, Granted, Standing, LimitStanding, Stats, Reason, ErrorKind);
    all!(shareable: LimiterView<'_>, KeyedView<'_, Opaque>);
    all!(shareable: Denied, Error, AtCapacity);

    fn error<T: std::error::Error + 'static>() {}
    all!(error: Denied, Error, AtCapacity);
}

#[test]
fn no_key_shows_in_what_is_printed() {
    let table = KeyedLimiter::<String>::new(Quota::per_hour(5)).unwrap();
    let in_flight = InFlightLimiter::<String>::new(1).unwrap();
    let receipt = table.try_acquire_refundable("secret", 1);
    let (claim, permit) = (table.claim("secret", 1), in_flight.try_acquire("secret"));
    let printed = format!("{:?}", (&table, &in_flight, receipt, claim, permit));
    assert!(!printed.contains("secret"), "{printed}");
}
