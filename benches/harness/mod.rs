//! Times contenders side by side: in turns, so that a noisy machine treats them alike.

// Each benchmark uses its own part of this.
#![allow(dead_code)]

pub mod heap;

use std::sync::Barrier;
use std::time::Instant;

/// One timed round of a contender. It gives the figure, usually nanoseconds a decision.
pub type Round<'a> = Box<dyn FnMut() -> f64 + 'a>;

/// Each contender's median over `rounds`, after one round to warm up. The order rotates.
pub fn race(rounds: usize, contenders: &mut [Round<'_>]) -> Vec<f64> {
    let mut figures = vec![Vec::new(); contenders.len()];
    for round in 0..=rounds {
        for turn in 0..contenders.len() {
            let index = (round + turn) % contenders.len();
            let figure = contenders[index]();
            figures[index].extend((round > 0).then_some(figure));
        }
    }
    figures.into_iter().map(|f| quantile(f, 0.5)).collect()
}

pub fn quantile(mut figures: Vec<f64>, share: f64) -> f64 {
    figures.sort_by(f64::total_cmp);
    figures[((figures.len() - 1) as f64 * share).round() as usize]
}

pub fn geometric_mean(ratios: &[f64]) -> f64 {
    (ratios.iter().map(|r| r.ln()).sum::<f64>() / ratios.len() as f64).exp()
}

/// Runs `work(thread)` on `threads` threads at once. It gives the calls that it made, and this
/// gives nanoseconds a call over all of them.
pub fn time_threads(threads: usize, work: impl Fn(usize) -> usize + Sync) -> f64 {
    let barrier = Barrier::new(threads);
    let run = |thread| {
        barrier.wait();
        let start = Instant::now();
        let calls = work(thread);
        (start, Instant::now(), calls)
    };
    let runs = std::thread::scope(|scope| {
        let others: Vec<_> = (1..threads).map(|t| scope.spawn(move || run(t))).collect();
        let mut runs = vec![run(0)];
        runs.extend(others.into_iter().map(|thread| thread.join().unwrap()));
        runs
    });
    let start = runs.iter().map(|run| run.0).min().unwrap();
    let end = runs.iter().map(|run| run.1).max().unwrap();
    (end - start).as_nanos() as f64 / runs.iter().map(|run| run.2).sum::<usize>() as f64
}

/// Whether the command line asks for a section: by its name, by one of its parts such as
/// `grid-u64` for `grid`, by the section that it is a part of, or by naming none.
pub fn selected(section: &str) -> bool {
    let names: Vec<_> = std::env::args()
        .skip(1)
        .filter(|a| !a.starts_with('-'))
        .collect();
    let is_part = |part: &str, whole: &str| part.split_once('-').is_some_and(|(of, _)| of == whole);
    let asks = |name: &String| name == section || is_part(name, section) || is_part(section, name);
    names.is_empty() || names.iter().any(asks)
}

/// Prints the title and head of a Markdown table.
pub fn table(title: &str, columns: &[&str]) {
    println!("\n### {title}\n");
    row(columns);
    println!("|---{}|", "|--:".repeat(columns.len() - 1));
}

pub fn row(cells: &[impl AsRef<str>]) {
    let cells: Vec<_> = cells.iter().map(AsRef::as_ref).collect();
    println!("| {} |", cells.join(" | "));
}
