//! Keys with a quota of their own.

use penstock::ErrorKind;

use crate::{capped, keyed, kinds_and_a_pair, quota, secs};

#[test]
fn the_balance_carries_over_both_ways() {
    for kind in kinds_and_a_pair() {
        let (limiter, _) = keyed::<String>(&format!("10/h {kind}"));
        let own = quota(&format!("100/h {kind}"));
        limiter.try_acquire("a", 4).unwrap();
        limiter.set_key_quota("a", own.clone()).unwrap();
        assert_eq!(limiter.try_acquire("a", 3).unwrap().remaining(), 93);
        assert_eq!(
            (limiter.key_quota("a"), limiter.key_quota("b")),
            (own, limiter.quota())
        );
        assert_eq!((limiter.len(), limiter.stats().overrides), (0, 1));

        assert_eq!(limiter.remove_key_quota("a"), Ok(true));
        assert_eq!(limiter.remove_key_quota("a"), Ok(false));
        assert_eq!(limiter.remove_key_quota("b"), Ok(false));
        assert_eq!(limiter.available("a"), 3);
        assert_eq!((limiter.len(), limiter.stats().overrides), (1, 0));
    }
}

#[test]
fn an_override_outlives_eviction_a_reset_and_a_new_common_quota() {
    let (limiter, clock) = keyed::<u8>("10/s");
    limiter.set_key_quota(&0, quota("1000/s")).unwrap();
    limiter.charge(&0, 1_000_000).unwrap();
    limiter.set_quota(quota("1/day")).unwrap();
    limiter.reset(&0);
    clock.advance(secs(1_000));
    limiter.sweep();
    assert_eq!((limiter.available(&0), limiter.available(&1)), (1_000, 1));
}

#[test]
fn a_refused_override_changes_nothing() {
    let (limiter, _) = keyed::<u8>("1/day");
    for (text, kind) in [
        ("5/s log", ErrorKind::KindChange),
        ("0/s", ErrorKind::OutOfRange),
    ] {
        assert_eq!(
            limiter.set_key_quota(&0, quota(text)).unwrap_err().kind(),
            kind
        );
    }
    assert_eq!(limiter.stats().overrides, 0);

    limiter.set_key_quota(&0, quota("1000/s")).unwrap();
    limiter.charge(&0, 1_000_000).unwrap();
    assert_eq!(
        limiter.remove_key_quota(&0).unwrap_err().kind(),
        ErrorKind::DebtLimit
    );
    assert_eq!(limiter.key_quota(&0), quota("1000/s"));
    assert_eq!((limiter.len(), limiter.stats().overrides), (0, 1));
}

#[test]
fn overrides_come_and_go_at_the_cap() {
    let (limiter, clock) = capped::<u8>("10/h", 1);
    limiter.try_acquire(&0, 10).unwrap();
    limiter.try_acquire(&1, 4).unwrap();
    limiter.set_key_quota(&1, quota("20/h")).unwrap();
    assert_eq!(limiter.try_acquire(&1, 1).unwrap().remaining(), 15);
    assert_eq!(limiter.remove_key_quota(&1), Ok(true));
    assert_eq!((limiter.available(&1), limiter.len()), (5, 1));

    clock.advance(secs(3_600));
    limiter.sweep();
    assert_eq!((limiter.len(), limiter.stats().evicted), (0, 2));
}

#[test]
fn a_hundred_thousand_overrides_are_fine() {
    let (limiter, clock) = capped::<u64>("1/s", 10);
    for key in 0..100_000 {
        limiter
            .set_key_quota(&key, penstock::Quota::per_second(key + 2))
            .unwrap();
    }
    clock.advance(secs(60));
    limiter.sweep();
    assert_eq!(limiter.stats().overrides, 100_000);
    assert!((0..100_000).all(|key| limiter.try_acquire(&key, 2).unwrap().remaining() == key));
}
