//! Saving and restoring, in memory so that no disk is timed.

use std::convert::identity;
use std::time::Instant;

use penstock::{Key, KeyedLimiter};

use crate::chart::Chart;
use crate::harness::{quantile, row, selected, table};
use crate::work::{grouped, text};

pub fn save_and_restore(_: &mut Chart) {
    table(
        "Snapshots (median of 3)",
        &["Keys", "save, s", "restore, s", "bytes a key"],
    );
    if selected("snapshot-million") {
        timed("u64", 1_000_000, "100/day", identity);
        timed("32-byte String", 1_000_000, "100/day", |seed| {
            text(seed, 32)
        });
        timed("u64", 1_000_000, "100/day and 1000/30days fixed", identity);
        timed("u64", 1_000_000, "5/15min log", identity);
    }
    if selected("snapshot-huge") {
        timed("u64", 10_000_000, "100/day", identity);
    }
}

fn timed<K>(label: &str, count: usize, quota: &str, key: impl Fn(u64) -> K)
where
    K: Key + serde::Serialize + serde::de::DeserializeOwned,
{
    let build = || {
        let builder = KeyedLimiter::<K>::builder(quota.parse().unwrap());
        builder.max_keys(2 * count).build().unwrap()
    };
    let (source, mut random) = (build(), fastrand::Rng::with_seed(1));
    for _ in 0..count {
        source
            .try_acquire(&key(random.u64(..)), random.u64(1..=5))
            .unwrap();
    }
    let runs = [(); 3].map(|()| {
        let (mut bytes, target, start) = (Vec::new(), build(), Instant::now());
        source.save(&mut bytes).unwrap();
        let saved = start.elapsed();
        target.restore(&bytes[..]).unwrap();
        let restored = start.elapsed() - saved;
        assert_eq!(target.len(), count);
        [
            saved.as_secs_f64(),
            restored.as_secs_f64(),
            bytes.len() as f64 / count as f64,
        ]
    });
    let [save, restore, bytes] =
        [0, 1, 2].map(|at| quantile(runs.map(|run| run[at]).to_vec(), 0.5));
    row(&[
        format!("{} {label}, `{quota}`", grouped(count)),
        format!("{save:.2}"),
        format!("{restore:.2}"),
        format!("{bytes:.1}"),
    ]);
}
