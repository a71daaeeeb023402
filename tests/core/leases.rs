//! Tokens drawn in blocks.

use penstock::Reason;

use crate::{KINDS, lone, ms, secs, sum_over_threads};

#[test]
fn a_lease_draws_blocks_and_gives_back_the_rest() {
    for kind in KINDS {
        let (limiter, _) = lone(&format!("100/h {kind}"));
        let mut lease = limiter.lease(10);
        assert!(lease.try_acquire(0).is_ok());
        assert_eq!(limiter.available(), 100);
        for used in 1..=25u64 {
            lease.try_acquire(1).unwrap();
            assert_eq!(limiter.available(), 100 - used.next_multiple_of(10));
        }
        assert_eq!(lease.try_acquire(40).unwrap().remaining(), 0);
        lease.try_acquire(1).unwrap();
        drop(lease);
        assert_eq!(limiter.available(), 34, "{kind}");
    }
}

#[test]
fn a_lease_gets_every_token_whatever_its_block() {
    for block in [0, 1, 7, 100, 101, u64::MAX] {
        let (limiter, clock) = lone("100/100s");
        let mut lease = limiter.lease(block);
        assert_eq!(
            (0..200).filter(|_| lease.try_acquire(3).is_ok()).count(),
            33
        );
        clock.advance(lease.try_acquire(3).unwrap_err().retry_after().unwrap());
        assert!(
            clock.elapsed() <= secs(2) && lease.try_acquire(3).is_ok(),
            "{block}"
        );
    }
}

#[test]
fn held_tokens_do_not_let_a_cost_above_the_burst_through() {
    let (limiter, clock) = lone("10/s");
    let mut lease = limiter.lease(10);
    lease.try_acquire(1).unwrap();
    clock.advance(secs(1));
    for cost in [11, u64::MAX] {
        assert_eq!(
            lease.try_acquire(cost).unwrap_err().reason(),
            Reason::NeverFits
        );
    }
    assert_eq!((lease.held(), limiter.available()), (9, 10));
}

#[test]
fn a_burst_passes_the_bound_by_no_more_than_the_blocks_held() {
    let (limiter, clock) = lone("100/s");
    let mut leases = [limiter.lease(10), limiter.lease(10)];
    leases
        .iter_mut()
        .for_each(|lease| _ = lease.try_acquire(1).unwrap());
    clock.advance(ms(5_000));
    let burst = (0..500).filter(|call| leases[call % 2].try_acquire(1).is_ok());
    assert_eq!(burst.count(), 100 + 2 * 9);
}

#[test]
fn leases_on_many_threads_neither_mint_nor_lose() {
    for kind in KINDS {
        let (limiter, _) = lone(&format!("20000/h {kind}"));
        let used = sum_over_threads(4, |_| {
            let job = |calls| {
                let mut lease = limiter.lease(64);
                (0..calls).filter(|_| lease.try_acquire(1).is_ok()).count() as u64
            };
            (0..110).map(job).sum()
        });
        assert_eq!(used + limiter.available(), 20_000, "{kind}");
    }
}
