//! The stored format, bad input, and files on disk.

use std::error::Error as _;
use std::fs::{self, File};
use std::time::Duration;

use fastrand::Rng;
use penstock::{ErrorKind, KeyedLimiter, Limiter, Reason};

use crate::{UNIX_TIME, boot, keyed, one_of_each, quota, saved};

/// What `one_of_each` gave when the format was first released. It must open for good.
const VERSION_1: &[u8] = include_bytes!("version-1.snapshot");
const QUOTA: &str = "10/min and 100/day fixed aligned";

#[test]
fn version_1_opens_whole() {
    let clock = boot(UNIX_TIME + Duration::from_secs(9 + 3));
    let limiter = keyed::<String>(QUOTA, &clock);
    limiter.restore(VERSION_1).unwrap();
    let left =
        |key: &str| Vec::from_iter(limiter.standing(key).iter().map(|limit| limit.remaining()));
    let wait = |key: &str| {
        limiter
            .try_acquire(key, 1)
            .unwrap_err()
            .retry_after()
            .unwrap()
            .as_secs_f64()
    };
    assert_eq!(
        (left("plain"), left("in debt"), left("plan")),
        (vec![6, 96], vec![0, 75], vec![20])
    );
    for (key, seconds) in [("in debt", 91.5), ("blocked", 3_595.5), ("own", 3_595.5)] {
        assert!((wait(key) - seconds).abs() < 1e-6, "{key}: {}", wait(key));
    }
    assert_eq!(limiter.key_quota("own"), quota("3/h log"));
    let back = limiter.try_acquire_with("cut", 0, &quota("1000/day fixed"));
    assert_eq!((back.unwrap().remaining(), limiter.len()), (100, 5));
}

/// Release 0.2 wrote it at its cap, six minutes after `UNIX_TIME`, with keys in the middle of runs
/// of changes. It has set-aside limits, ceilings, `Carried` and its sources, floors with a block, and
/// a remainder. The balances of the keys that it holds are those that 0.2 gave.
#[test]
fn version_1_opens_in_the_middle_of_changes_and_of_a_flood() {
    let clock = boot(UNIX_TIME + Duration::from_secs(360));
    let limiter = keyed::<String>("5/15min block 1h", &clock);
    let snapshot = include_bytes!("version-1-changes.snapshot");
    limiter.restore(&snapshot[..]).unwrap();
    let reason = |key: &str, cost| limiter.try_acquire(key, cost).unwrap_err().reason();
    // A key that was dropped is still short, and the floor blocks no stranger.
    assert_eq!(limiter.available("45"), 3);
    assert_eq!(reason("nobody", 4), Reason::Exhausted);
    assert_eq!(limiter.try_acquire("nobody", 1).unwrap().remaining(), 2);

    let keys = ["cut", "to a log", "to a bucket", "to a window", "many"];
    for (seconds, balances, raised) in [(0, [0, 1, 3, 40, 30], 104), (900, [0, 1, 5, 40, 30], 114)]
    {
        clock.advance(Duration::from_secs(seconds));
        assert_eq!(keys.map(|key| limiter.available(key)), balances);
        let back = limiter.standing_with("cut", &quota("1000/day")).unwrap();
        assert_eq!(back.remaining(), raised);
    }
    for (seconds, balances) in [(0, [0, 0]), (2_340, [2, 11])] {
        clock.advance(Duration::from_secs(seconds));
        assert_eq!(
            ["log", "in debt"].map(|key| limiter.available(key)),
            balances
        );
    }
    assert_eq!(limiter.available("other"), 5);
    assert_eq!(reason("banned", 1), Reason::Blocked);
}

#[track_caller]
fn refusal(bytes: &[u8]) -> String {
    let limiter = keyed::<String>(QUOTA, &boot(UNIX_TIME));
    let error = limiter.restore(bytes).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Snapshot, "{error}");
    assert_eq!((limiter.len(), limiter.stats().overrides), (0, 0));
    error.to_string()
}

#[test]
fn a_cut_anywhere_is_named_and_changes_nothing() {
    for length in 0..VERSION_1.len() {
        assert!(
            refusal(&VERSION_1[..length]).contains("cut short"),
            "{length}"
        );
    }
}

#[test]
fn any_flipped_bit_is_refused() {
    for bit in 0..8 * VERSION_1.len() {
        let mut bytes = VERSION_1.to_vec();
        bytes[bit / 8] ^= 1 << (bit % 8);
        let causes = match bit / 8 {
            0..8 => ["not a penstock snapshot"; 2],
            8..12 => ["newer", "version is 0"],
            _ => ["corrupt", "cut short"],
        };
        let message = refusal(&bytes);
        assert!(
            causes.iter().any(|cause| message.contains(cause)),
            "bit {bit}: {message}"
        );
    }
}

#[test]
fn other_files_are_named_for_what_they_are() {
    assert!(refusal(b"{}").contains("not a penstock snapshot"));
    let (numbers, lone) = (
        keyed::<u64>("1/h", &boot(UNIX_TIME)),
        Limiter::new(quota("1/h")).unwrap(),
    );
    numbers.try_acquire(&77, 1).unwrap();
    assert!(refusal(&saved(|to| numbers.save(to))).contains("another type"));
    assert!(
        numbers
            .restore(VERSION_1)
            .unwrap_err()
            .to_string()
            .contains("another type")
    );
    assert!(refusal(&saved(|to| lone.save(to))).contains("of a `Limiter`"));
    assert!(
        lone.restore(VERSION_1)
            .unwrap_err()
            .to_string()
            .contains("of a `KeyedLimiter`")
    );
    let false_length = [&VERSION_1[..12], &u64::MAX.to_le_bytes(), b"xyz"].concat();
    assert!(refusal(&false_length).contains("cut short"));
}

fn frames(mut bytes: &[u8]) -> Vec<Vec<u8>> {
    bytes = &bytes[12..];
    let next = || {
        let length = u64::from_le_bytes(bytes.split_off(..8)?.try_into().unwrap()) as usize;
        Some(bytes.split_off(..length + 4)?[..length].to_vec())
    };
    std::iter::from_fn(next).collect()
}

/// A snapshot of these frames, with the right lengths and checksums.
fn sealed(frames: &[Vec<u8>]) -> Vec<u8> {
    let (mut bytes, mut crc) = (VERSION_1[..12].to_vec(), u32::MAX);
    for frame in frames {
        for &byte in frame {
            crc = (0..8).fold(crc ^ u32::from(byte), |crc, _| {
                (crc >> 1) ^ ((crc & 1) * 0xEDB8_8320)
            });
        }
        bytes.extend(
            [
                &(frame.len() as u64).to_le_bytes()[..],
                frame,
                &(!crc).to_le_bytes(),
            ]
            .concat(),
        );
    }
    bytes
}

/// Mutates what is behind the checksums. `PENSTOCK_FUZZ_RUNS` makes it run for longer.
#[test]
fn no_content_makes_the_reader_or_a_later_call_panic() {
    let runs = std::env::var("PENSTOCK_FUZZ_RUNS").map_or(20_000, |runs| runs.parse().unwrap());
    let (original, mut accepted) = (frames(VERSION_1), 0);
    assert_eq!(sealed(&original), VERSION_1);
    for seed in 0..runs {
        let (rng, mut frames) = (&mut Rng::with_seed(seed), original.clone());
        for _ in 0..rng.u8(1..4) {
            let frame = &mut frames[rng.usize(..original.len())];
            let at = rng.usize(..frame.len());
            match rng.u8(..4) {
                0 => frame[at] = rng.u8(..),
                1 => frame[at] ^= 1 << rng.u8(..8),
                2 => frame[at] = rng.u8(..4),
                // Makes a number far larger.
                _ => drop(frame.splice(at..at, vec![0xFF; rng.usize(1..10)])),
            }
        }
        let clock = boot(UNIX_TIME + Duration::from_secs(10));
        let limiter = keyed::<String>(QUOTA, &clock);
        if limiter.restore(&sealed(&frames)[..]).is_err() {
            assert_eq!(limiter.len() + limiter.stats().overrides, 0, "seed {seed}");
            continue;
        }
        accepted += 1;
        limiter.for_each(|key, _| {
            let _ = limiter
                .try_acquire(key, 1)
                .map_err(|denied| denied.retry_after());
            let _ = limiter.charge(key, 1_000);
            clock.advance(Duration::from_secs(rng.u64(..5_000)));
            let _ = limiter.try_acquire_with(key, 1, &quota("9/s sliding and 4/h log"));
        });
        limiter.restore(&saved(|to| limiter.save(to))[..]).unwrap();
    }
    assert!(
        accepted > runs / 20,
        "the mutations have to reach past the decoder"
    );
}

#[test]
fn a_file_is_replaced_whole_and_is_for_its_owner_alone() {
    let folder = format!(
        "{}/snapshots-{}",
        env!("CARGO_TARGET_TMPDIR"),
        std::process::id()
    );
    fs::create_dir_all(&folder).unwrap();
    let (path, limiter) = (format!("{folder}/state"), one_of_each(&boot(UNIX_TIME)));
    limiter.save_to_file(&path).unwrap();
    #[cfg(unix)]
    assert_eq!(
        std::os::unix::fs::MetadataExt::mode(&fs::metadata(&path).unwrap()) & 0o777,
        0o600
    );

    // A reader sees what a kill at that moment would leave.
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| (0..30).for_each(|_| limiter.save_to_file(&path).unwrap()));
        while !writer.is_finished() {
            let after: KeyedLimiter<String> = keyed(QUOTA, &boot(UNIX_TIME));
            after.restore(File::open(&path).unwrap()).unwrap();
            assert_eq!(after.len(), 5);
        }
    });
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
    fs::remove_dir_all(&folder).unwrap();

    let error = limiter.save_to_file(&path).unwrap_err();
    assert!(error.kind() == ErrorKind::System && error.to_string().contains(&path));
    assert!(error.source().is_some());
}
