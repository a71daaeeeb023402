//! Counts the instructions of a call under valgrind, as a ratio to governor's with ahash, and fails
//! if a ratio is a tenth above the one in `recorded.txt`.
//!
//! ```sh
//! cargo bench -p penstock-bench-instructions               # check every row
//! cargo bench -p penstock-bench-instructions -- new- log   # or those whose names have these parts
//! cargo bench -p penstock-bench-instructions -- --record   # write `recorded.txt` anew
//! ```
//!
//! Each row leaves its profile in `target/tmp/instructions`, for `callgrind_annotate --threshold=100`.

mod callgrind;
mod rows;

use std::error::Error;
use std::process::ExitCode;
use std::{env, fs};

use rows::{CALLS, ROWS, Row};

const RECORD: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/recorded.txt");
const TOLERANCE: f64 = 1.1;

fn main() -> ExitCode {
    run().unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}

fn run() -> Result<ExitCode, Box<dyn Error>> {
    let (flags, parts): (Vec<_>, Vec<_>) = env::args().skip(1).partition(|a| a.starts_with('-'));
    let known_flags = ["--bench", "--record", callgrind::INSIDE];
    if let Some(flag) = flags.iter().find(|flag| !known_flags.contains(&&***flag)) {
        return Err(format!("there is no option {flag}; the only one is --record").into());
    }
    let has_flag = |name| flags.iter().any(|flag| flag == name);
    let is_asked = |row: &&Row| parts.is_empty() || parts.iter().any(|p| row.name.contains(p));
    let (rows, unsteady): (Vec<_>, Vec<_>) =
        ROWS.iter().filter(is_asked).partition(|r| r.is_steady());

    if has_flag(callgrind::INSIDE) {
        rows.iter().for_each(|row| (row.run)());
        return Ok(ExitCode::SUCCESS);
    }
    for row in unsteady {
        println!("{} is left out: the kernel's clock is not tsc", row.name);
    }
    if rows.is_empty() {
        return Err(format!("no row to run has {parts:?} in its name").into());
    }
    if has_flag("--record") && rows.len() < ROWS.len() {
        return Err("--record needs every row".into());
    }

    let names: Vec<_> = rows.iter().map(|row| row.name).collect();
    let counts = callgrind::count(&names, &parts)?;
    let recorded = fs::read_to_string(RECORD)?;
    let mut table = format!("{:<24} penstock  governor   ratio\n", "row");
    println!("{}  recorded", table.trim_end());
    let mut failed = 0;
    for (name, count) in names.iter().zip(counts) {
        let [ours, theirs] = [count.penstock, count.governor].map(|all| all as f64 / CALLS as f64);
        let ratio = ours / theirs;
        let line = format!("{name:<24} {ours:8.1}  {theirs:8.1}  {ratio:6.3}");
        let before = recorded_ratio(&recorded, name);
        let (passes, remark) = match before {
            None => (false, "  not recorded"),
            Some(before) if ratio > before * TOLERANCE => (false, "  WORSE"),
            Some(before) if ratio * TOLERANCE < before => (true, "  better: record it"),
            Some(_) => (true, ""),
        };
        println!("{line}  {:8.3}{remark}", before.unwrap_or(f64::NAN));
        failed += usize::from(!passes);
        table += &(line + "\n");
    }

    if has_flag("--record") {
        fs::write(RECORD, table)?;
        println!("recorded in {RECORD}");
    } else if failed > 0 {
        let rows = rows.len();
        return Err(format!("{failed} of {rows} rows fail; if that is meant, run --record").into());
    }
    Ok(ExitCode::SUCCESS)
}

fn recorded_ratio(table: &str, name: &str) -> Option<f64> {
    let mut lines = table.lines().map(str::split_whitespace);
    let fields = lines.find(|fields| fields.clone().next() == Some(name))?;
    fields.last()?.parse().ok()
}
