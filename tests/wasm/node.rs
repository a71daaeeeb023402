//! The limiters on the default clock, which on WebAssembly is the host's.

use std::time::Duration;

use penstock::{InFlightLimiter, KeyedLimiter, Limiter, Quota, acquire_all};
use wasm_bindgen_test::wasm_bindgen_test;
use web_time::{Instant, SystemTime};

fn quota(text: &str) -> Quota {
    text.parse().unwrap()
}

#[wasm_bindgen_test]
fn both_limiters_refill_by_the_hosts_clock() {
    let start = Instant::now();
    let lone = Limiter::new(quota("1000/s burst 10")).unwrap();
    let keyed = KeyedLimiter::<String>::new(quota("1000/s burst 10")).unwrap();
    let mut granted = [0, 0];
    while granted.iter().any(|&tokens| tokens < 100) {
        granted[0] += u128::from(lone.try_acquire(1).is_ok());
        granted[1] += u128::from(keyed.try_acquire("alice", 1).is_ok());
        let millis = start.elapsed().as_millis();
        assert!(granted.iter().all(|&tokens| tokens <= 11 + millis));
        assert!(millis < 10_000, "only {granted:?} were granted");
    }
}

#[wasm_bindgen_test]
fn an_aligned_window_ends_on_the_hosts_date() {
    let limiter = Limiter::new(quota("1/3650days fixed aligned")).unwrap();
    let reset = limiter.try_acquire(1).unwrap().reset_after();
    let end = (SystemTime::UNIX_EPOCH.elapsed().unwrap() + reset).as_secs();
    assert!((end + 5) % (3_650 * 86_400) < 10, "{end}");
}

#[wasm_bindgen_test]
fn a_table_grows_and_keeps_its_keys_apart() {
    let limiter = KeyedLimiter::<String>::new(quota("3/day")).unwrap();
    let key = |number: usize| format!("{number:0width$}", width = number % 70);
    for number in 0..20_000 {
        limiter.charge(&key(number), number as u64 % 3).unwrap();
    }
    assert!((0..20_000).all(|number| limiter.available(&key(number)) == 3 - number as u64 % 3));
}

#[wasm_bindgen_test]
fn stripes_and_permits_need_no_threads() {
    let builder = Limiter::builder(quota("5000/year")).striped();
    let striped = builder.build().unwrap();
    let granted = (0..6_000).filter(|_| striped.try_acquire(1).is_ok());
    assert_eq!(granted.count(), 5_000);

    let uploads = InFlightLimiter::<u8>::new(1).unwrap();
    let permit = uploads.try_acquire(&0).unwrap();
    assert!(uploads.try_acquire(&0).is_err());
    drop(permit);
    assert!(uploads.try_acquire(&0).is_ok());
}

#[wasm_bindgen_test]
async fn waits_sleep_on_the_hosts_timer() {
    let start = Instant::now();
    let lone = Limiter::new(quota("1/20ms")).unwrap();
    let keyed = KeyedLimiter::<u8>::new(quota("1/20ms")).unwrap();
    for _ in 0..3 {
        lone.acquire(1).await.unwrap();
    }
    for _ in 0..2 {
        let claims = (lone.claim(1), keyed.claim(&0, 1));
        acquire_all(&[&claims.0, &claims.1]).await.unwrap();
    }
    assert!(start.elapsed() >= Duration::from_millis(79));
}
