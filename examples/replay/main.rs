//! Shows what quotas would have done to recorded traffic. See `docs/replay.md`.

mod access_log;
mod input;
mod order;
mod report;
mod table;
#[cfg(test)]
mod tests;
mod trace;
mod values;

use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::Parser;
use penstock::Quota;

use input::Progress;
use report::Report;
use table::ColumnNames;

/// Shows what quotas would have done to recorded traffic.
#[derive(Parser)]
#[command(name = "replay")]
struct Arguments {
    /// A quota, such as '10/s burst 100', or several to compare
    #[arg(required = true, value_name = "QUOTA")]
    quotas: Vec<Quota>,
    /// An nginx or Apache access log, or CSV with a time, a key and perhaps a cost; - for standard input
    file: PathBuf,
    /// One more quota to compare
    #[arg(long, value_name = "QUOTA")]
    against: Vec<Quota>,
    #[command(flatten)]
    columns: ColumnNames,
    /// Also times the decisions
    #[arg(long)]
    time: bool,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let printed = run(&arguments).and_then(|report| {
        report.notes().iter().for_each(|note| eprintln!("{note}"));
        match io::stdout().write_all(report.text(arguments.time).as_bytes()) {
            Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.to_string()),
            _ => Ok(()),
        }
    });
    match printed {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(arguments: &Arguments) -> Result<Report, String> {
    let quotas = [&arguments.quotas[..], &arguments.against].concat();
    let mut report = Report::new(quotas).map_err(|error| error.to_string())?;
    let replayed = open(&arguments.file)
        .map_err(|error| error.to_string())
        .and_then(|input| report.replay(input, &arguments.columns, order::WINDOW));
    replayed.map_err(|why| format!("{}: {why}", arguments.file.display()))?;
    Ok(report)
}

fn open(path: &Path) -> io::Result<Progress<Box<dyn Read>, io::Stderr>> {
    let (input, size): (Box<dyn Read>, _) = if path == Path::new("-") {
        (Box::new(io::stdin()), 0)
    } else {
        let file = File::open(path)?;
        let size = file.metadata()?.len();
        (Box::new(file), size)
    };
    Ok(Progress::on_stderr(input, size))
}
