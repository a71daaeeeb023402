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
    let refused = limiter.set_key_quota(&0, quota("5/s burst 0"));
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::OutOfRange);
    assert_eq!(
        (limiter.stats().overrides, limiter.key_quota(&0)),
        (0, quota("1/day"))
    );
}

#[test]
fn a_debt_too_deep_for_the_limiters_quota_is_carried_and_comes_back_whole() {
    let (limiter, clock) = keyed::<u8>("1/day");
    limiter.set_key_quota(&0, quota("1000/s")).unwrap();
    limiter.charge(&0, 1_000_000).unwrap();
    assert_eq!(limiter.remove_key_quota(&0), Ok(true));
    assert!(limiter.try_acquire(&0, 1).unwrap_err().retry_after() > Some(secs(50 * 365 * 86_400)));
    limiter.set_key_quota(&0, quota("1000/s")).unwrap();
    clock.advance(secs(999));
    assert_eq!(limiter.available(&0), 0);
    clock.advance(secs(1));
    assert_eq!(limiter.available(&0), 1_000);
}

#[test]
fn overrides_come_and_go_at_the_cap() {
    let (limiter, clock) = capped::<u8>("10/h", 1);
    limiter.try_acquire(&1, 4).unwrap();
    limiter.set_key_quota(&1, quota("20/h")).unwrap();
    limiter.try_acquire(&0, 10).unwrap();
    assert_eq!(limiter.try_acquire(&1, 1).unwrap().remaining(), 15);
    assert_eq!(limiter.remove_key_quota(&1), Ok(true));
    assert_eq!((limiter.available(&1), limiter.len()), (5, 1));
    assert_eq!((limiter.available(&0), limiter.stats().displaced), (0, 1));

    clock.advance(secs(3_600));
    limiter.sweep();
    assert_eq!((limiter.len(), limiter.stats().evicted), (0, 1));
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

/// The table in `docs/quotas.md`.
#[test]
fn the_manuals_changes_of_quota_leave_what_it_says() {
    let month = "1M/30days fixed";
    let rows: [(&str, u64, &[&str], &[u64]); 7] = [
        ("100/day", 80, &["1000/day"], &[80]),
        ("1000/day", 900, &["10/day"], &[10]),
        ("1000/day", 900, &["10/day", "1000/day"], &[900]),
        ("100/h", 40, &["1000/day fixed"], &[40]),
        (
            month,
            200_000,
            &["1M/30days fixed and 100k/day fixed"],
            &[200_000, 0],
        ),
        (month, 200_000, &["100k/day fixed"], &[0]),
        ("100/day", 130, &["50/day"], &[80]),
    ];
    for (first, spent, changes, used) in rows {
        let (limiter, _) = crate::lone(first);
        limiter.charge(spent).unwrap();
        changes
            .iter()
            .for_each(|text| limiter.set_quota(quota(text)).unwrap());
        assert!(
            limiter
                .standing()
                .iter()
                .map(|limit| limit.used())
                .eq(used.iter().copied()),
            "{changes:?}"
        );
    }
}
