//! Runs this program again under callgrind, which writes one profile for each call of [`counted`].

use std::error::Error;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

/// The option that tells the program that it is the one being counted.
pub const INSIDE: &str = "--inside-valgrind";

/// A row's instructions, over all its calls.
pub struct Count {
    pub penstock: u64,
    pub governor: u64,
}

/// A row calls this twice: with penstock's work, and then with governor's.
#[inline(never)]
pub fn counted(work: &mut dyn FnMut() -> usize) -> usize {
    // Not a tail call, which callgrind could take for the end of this function.
    std::hint::black_box(work())
}

/// The counts of the `rows`, which are those that the `arguments` select.
pub fn count(rows: &[&str], arguments: &[String]) -> Result<Vec<Count>, Box<dyn Error>> {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("instructions");
    fs::create_dir_all(&folder)?;
    let function = concat!(module_path!(), "::counted");
    let status = Command::new("valgrind")
        .args(["--quiet", "--tool=callgrind", "--callgrind-out-file=dump"])
        .arg(format!("--zero-before={function}"))
        .arg(format!("--dump-after={function}"))
        .arg(env::current_exe()?)
        .arg(INSIDE)
        .args(arguments)
        .current_dir(&folder)
        .status()
        .map_err(|error| format!("cannot run valgrind: {error}"))?;
    if !status.success() {
        return Err(format!("the run under valgrind ended with {status}").into());
    }

    let mut dumps = 0;
    let mut next = |name: String| -> Result<u64, Box<dyn Error>> {
        dumps += 1;
        let profile = folder.join(name);
        fs::rename(folder.join(format!("dump.{dumps}")), &profile)?;
        let text = fs::read_to_string(profile)?;
        let total = text.lines().find_map(|line| line.strip_prefix("totals: "));
        Ok(total.ok_or("a profile has no total")?.parse()?)
    };
    let count = |row| {
        Ok(Count {
            penstock: next(format!("{row}.penstock"))?,
            governor: next(format!("{row}.governor"))?,
        })
    };
    rows.iter().map(count).collect()
}
