//! Shows what a quota would have done to recorded traffic.

mod trace;

use std::cmp::Reverse;
use std::collections::HashMap;
use std::error::Error;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use penstock::{KeyedLimiter, MockClock, Quota};

/// Shows what a quota would have done to recorded traffic.
#[derive(Parser)]
#[command(name = "replay")]
struct Arguments {
    /// A quota, such as '10/s burst 100'
    quota: Quota,
    /// A CSV file in order of time, with the columns micros, key and cost (1 if there is no such column)
    file: PathBuf,
    /// Also counts the calls that this second quota decides otherwise
    #[arg(long, value_name = "QUOTA")]
    against: Option<Quota>,
    /// Also times the decisions
    #[arg(long)]
    time: bool,
}

fn main() -> ExitCode {
    match run(Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

/// Whether each call is admitted.
fn replay(quota: Quota, calls: &[trace::Call]) -> Result<Vec<bool>, penstock::Error> {
    let clock = MockClock::new();
    let builder = KeyedLimiter::<String>::builder(quota).max_keys(usize::MAX);
    let limiter = builder.clock(clock.clone()).build()?;
    let decide = |call: &trace::Call| {
        clock.set(call.time);
        limiter.try_acquire(&call.key, call.cost).is_ok()
    };
    Ok(calls.iter().map(decide).collect())
}

fn run(arguments: Arguments) -> Result<(), Box<dyn Error>> {
    let Arguments { quota, file, .. } = &arguments;
    let calls = trace::read(file).map_err(|why| format!("{}: {why}", file.display()))?;
    let start = Instant::now();
    let verdicts = replay(quota.clone(), &calls)?;
    let each = start.elapsed().div_f64(calls.len().max(1) as f64);

    // Calls and tokens, denied and then admitted.
    let mut totals = [(0u64, 0u128); 2];
    let mut denials = HashMap::<&str, u64>::new();
    for (call, &admitted) in calls.iter().zip(&verdicts) {
        let total = &mut totals[usize::from(admitted)];
        *total = (total.0 + 1, total.1 + u128::from(call.cost));
        *denials.entry(&call.key).or_default() += u64::from(!admitted);
    }
    println!("quota:    {quota}");
    println!(
        "traffic:  {} calls from {} keys",
        calls.len(),
        denials.len()
    );
    println!("admitted: {} calls, {} tokens", totals[1].0, totals[1].1);
    println!("denied:   {} calls, {} tokens", totals[0].0, totals[0].1);
    let mut denied: Vec<_> = denials
        .into_iter()
        .filter(|(_, count)| *count > 0)
        .collect();
    denied.sort_by_key(|&(key, count)| (Reverse(count), key));
    println!("keys ever denied: {}", denied.len());
    for (key, count) in denied.iter().take(10) {
        println!("{count:>9}  {}", key.escape_debug());
    }
    if let Some(other) = arguments.against {
        let others = replay(other.clone(), &calls)?;
        let count = |pair| {
            verdicts
                .iter()
                .zip(&others)
                .filter(|&both| both == pair)
                .count()
        };
        let (more, fewer) = (count((&true, &false)), count((&false, &true)));
        println!(
            "against `{other}`: admits {more} calls that it denies, denies {fewer} that it admits"
        );
    }
    if arguments.time {
        println!("{each:?} a call, with the mock clock's own cost");
    }
    Ok(())
}
