//! The crate's example servers, as processes.

use std::io::Read;
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};

/// The command that runs an example in this build's profile.
pub fn example(name: &str) -> Command {
    let mut command = Command::new(env!("CARGO"));
    command.current_dir(env!("CARGO_MANIFEST_DIR"));
    command.args([
        "run",
        "--quiet",
        "-p",
        "penstock-servers",
        "--example",
        name,
    ]);
    command.args((!cfg!(debug_assertions)).then_some("--release"));
    command.arg("--");
    command
}

/// A server on a free loopback port. It is stopped on drop.
pub struct Process(pub Child);

impl Process {
    pub fn start(command: &mut Command) -> (Self, SocketAddr) {
        command.args(["--listen", "127.0.0.1:0"]);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = Self(command.spawn().unwrap());
        let line = process.read_line();
        let address = line.trim().strip_prefix("listening on http://");
        (process, address.expect(&line).parse().unwrap())
    }

    /// The next line of output.
    pub fn read_line(&mut self) -> String {
        // A buffer would swallow the lines that follow.
        let (mut line, mut byte) = (Vec::new(), [0]);
        let output = self.0.stdout.as_mut().unwrap();
        while output.read_exact(&mut byte).is_ok() && byte != *b"\n" {
            line.extend(byte);
        }
        String::from_utf8(line).unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
