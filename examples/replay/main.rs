//! Shows what quotas would have done to recorded traffic. See `docs/replay.md`.

mod access_log;
mod columns;
mod input;
mod json_lines;
mod order;
mod report;
mod table;
#[cfg(test)]
mod tests;
mod trace;
mod values;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::Path;
use std::process::ExitCode;

use clap::Parser;
use penstock::Quota;

use columns::Asked;
use input::Progress;
use report::Report;

/// Shows what quotas would have done to recorded traffic.
#[derive(Parser)]
#[command(name = "replay", override_usage = "replay [OPTIONS] <QUOTA>... <FILE>")]
struct Arguments {
    /// A quota, such as '10/s burst 100', or several to compare. Then an access log, JSON Lines or CSV; - for standard input
    // One list, since clap allows no option between a list and an argument that follows it.
    #[arg(required = true, value_name = "QUOTA... FILE")]
    operands: Vec<OsString>,
    /// One more quota to compare
    #[arg(long, value_name = "QUOTA")]
    against: Vec<Quota>,
    #[command(flatten)]
    columns: Asked,
    /// Also times the decisions
    #[arg(long)]
    time: bool,
}

impl Arguments {
    /// The quotas in the order in which they are reported, and the file.
    fn quotas_and_file(&self) -> Result<(Vec<Quota>, &Path), String> {
        let (file, quotas) = match self.operands.split_last() {
            Some((file, quotas)) if !quotas.is_empty() => (file, quotas),
            _ => {
                return Err("expected a quota and then a file, such as: 100/min access.log".into());
            }
        };
        let parse = |text: &OsString| {
            let quota = text.to_string_lossy().parse::<Quota>();
            quota.map_err(|why| format!("{text:?} is not a quota, and the file comes last: {why}"))
        };
        let quotas = quotas
            .iter()
            .map(parse)
            .chain(self.against.iter().cloned().map(Ok));
        Ok((quotas.collect::<Result<_, _>>()?, Path::new(file)))
    }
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
    let (quotas, file) = arguments.quotas_and_file()?;
    let mut report = Report::new(quotas).map_err(|error| error.to_string())?;
    let replayed = open(file)
        .map_err(|error| error.to_string())
        .and_then(|input| report.replay(input, &arguments.columns, order::WINDOW));
    replayed.map_err(|why| format!("{}: {why}", file.display()))?;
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
