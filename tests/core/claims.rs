//! All or nothing across limiters.

use penstock::{Reason, try_acquire_all};

use crate::{KINDS, keyed, lone, secs, sum_over_threads};

#[test]
fn a_grant_charges_every_limiter() {
    let ((users, _), (global, _)) = (keyed::<String>("10/s"), lone("100/100s log"));
    let granted = try_acquire_all(&[&users.claim("a", 3), &global.claim(50)]).unwrap();
    assert_eq!((granted.remaining(), granted.reset_after()), (7, secs(100)));
    assert_eq!((users.available("a"), global.available()), (7, 50));
    assert!(try_acquire_all(&[]).is_ok());
}

#[test]
fn a_denial_charges_nothing_and_names_the_longest_wait() {
    let limiters =
        ["5/s", "1/s fixed", "9/s and 1/min log", "1/10s fixed"].map(|text| lone(text).0);
    limiters
        .iter()
        .for_each(|limiter| _ = limiter.take_up_to(1));
    let [a, b, c, d] = limiters.each_ref().map(|limiter| limiter.claim(1));
    let denied = try_acquire_all(&[&a, &b, &c, &d]).unwrap_err();
    assert_eq!((denied.claim_index(), denied.limit_index()), (2, 1));
    assert_eq!(denied.retry_after(), Some(secs(60)));

    let denied = try_acquire_all(&[&c, &limiters[0].claim(6)]).unwrap_err();
    assert_eq!(
        (denied.claim_index(), denied.reason()),
        (1, Reason::NeverFits)
    );
    assert_eq!(limiters[0].available(), 4);
}

#[test]
fn what_was_taken_is_put_back_when_a_later_claim_fails() {
    for kind in KINDS.into_iter().chain(["and 20/min"]) {
        let ((users, _), (global, _)) = (keyed::<u8>(&format!("10/s {kind}")), lone("10/s"));
        users.try_acquire(&0, 1).unwrap();
        // Each of the last two fits alone, so the checks pass and the last take fails.
        let denied = try_acquire_all(&[
            &users.claim(&0, 2),
            &users.claim(&0, 3),
            &global.claim(6),
            &global.claim(6),
        ]);
        assert_eq!(denied.unwrap_err().claim_index(), 3);
        assert_eq!((users.available(&0), global.available()), (9, 10), "{kind}");
    }
}

#[test]
fn a_race_never_over_grants_and_loses_at_most_each_racers_cost() {
    for _ in 0..20 {
        let ((first, _), (last, _)) = (lone("3000/h"), lone("2000/h"));
        let both = |_: &_| try_acquire_all(&[&first.claim(1), &last.claim(1)]).is_ok();
        assert_eq!(
            sum_over_threads(4, |_| (0..700).filter(both).count() as u64),
            2_000
        );
        assert!((997..=1_000).contains(&first.available()));
    }
}
