//! The gateway example, run as its docs say.

use penstock::KeyedLimiter;
use penstock::http::ClientKey;

use crate::process::{Process, example};
use crate::server::*;
use crate::watch::until;

#[tokio::test]
async fn the_gateway_has_its_defaults() {
    let (_process, address) = Process::start(&mut example("gateway"));
    let reply = Server(address).get("/").await;
    assert_eq!(reply.0.body(), r#"{"ok":true}"#);
    assert_eq!(reply.header("content-type"), Some("application/json"));
    assert_eq!(reply.items("ratelimit"), ["10/s burst 100: r=99 t=1"]);
}

#[tokio::test]
async fn the_gateway_believes_only_trusted_proxies() {
    for (proxy, expected) in [
        ("127.0.0.0/8", [200, 200, 429]),
        ("192.168.0.0/16", [200, 429, 429]),
    ] {
        let mut command = example("gateway");
        command.args(["--quota", "1/day"]);
        command.args(["--trusted-proxy", proxy, "--trusted-proxy", "10.0.0.0/8"]);
        let (_process, address) = Process::start(&mut command);
        let lines = ["192.0.2.1", "192.0.2.2", "192.0.2.1, 10.0.0.1"];
        assert_eq!(Server(address).statuses_by(XFF, lines).await, expected);
    }
}

#[tokio::test]
async fn the_gateway_counts_its_decisions_whether_it_enforces_them_or_not() {
    for (flag, status, outcome) in [(None, 429, "denied"), (Some("--shadow"), 200, "shadowed")] {
        let mut command = example("gateway");
        command.args(["--quota", "2/day", "--metrics", "127.0.0.1:0"]);
        let (mut process, address) = Process::start(command.args(flag));
        let (server, line) = (Server(address), process.read_line());
        let metrics = line
            .trim_start_matches("metrics on http://")
            .trim_end_matches("/metrics");
        let metrics = Server(metrics.parse().unwrap());

        assert_eq!(
            server.get("/").await.header("ratelimit").is_some(),
            flag.is_none()
        );
        assert_eq!(server.statuses(["/metrics", "/"]).await, [404, status]);
        let text = String::from_utf8(metrics.get("/metrics").await.0.body().to_vec()).unwrap();
        for (outcome, count) in [("admitted", 2), (outcome, 1)] {
            let labels = format!(r#"policy="2/day",outcome="{outcome}""#);
            assert!(
                text.contains(&format!("penstock_decisions_total{{{labels}}} {count}\n")),
                "{text}"
            );
        }
    }
}

#[test]
fn the_gateway_explains_itself() {
    for (arguments, succeeds, text) in [
        (["--help", "--help"], true, "127.0.0.1:3000"),
        (["--quota", "5/0s"], false, "valid range"),
        (["--trusted-proxy", "10.0.0.0/40"], false, "CIDR"),
        (["--listen", "3000"], false, "cannot listen on 3000"),
    ] {
        let output = example("gateway").args(arguments).output().unwrap();
        let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert_eq!(output.status.success(), succeeds, "{said}");
        assert!(said.contains(text), "{said}");
    }
}

#[cfg(unix)]
#[tokio::test]
async fn the_gateway_keeps_its_buckets_through_a_stop_and_a_crash() {
    let folder = tempfile::TempDir::new().unwrap();
    let file = folder.path().join("state");
    let start = |seconds| {
        let mut command = example("gateway");
        command.args(["--quota", "3/day", "--save-every", seconds, "--state"]);
        let (process, address) = Process::start(command.arg(&file));
        (process, Server(address))
    };
    let (mut process, server) = start("3600");
    assert_eq!(server.statuses(["/"]).await, [200]);
    let mut kill = std::process::Command::new("sh");
    kill.arg("-c")
        .arg(format!("kill -TERM {}", process.0.id()))
        .status()
        .unwrap();
    assert!(process.0.wait().unwrap().success());

    let (process, server) = start("1");
    assert_eq!(server.statuses(["/"; 3]).await, [200, 200, 429]);
    let is_saved = async || {
        let saved = KeyedLimiter::<ClientKey>::new("3/day".parse().unwrap()).unwrap();
        saved.restore(std::fs::File::open(&file).unwrap()).unwrap();
        saved.available(&layer("1/s").address_key(server.0.ip())) == 0
    };
    until(is_saved).await;
    drop(process);
    let (_process, server) = start("3600");
    assert_eq!(server.statuses(["/"]).await, [429]);
}

#[test]
fn the_gateway_names_a_state_file_that_it_cannot_use_and_leaves_it_alone() {
    let folder = tempfile::TempDir::new().unwrap();
    let notes = folder.path().join("notes");
    std::fs::write(&notes, "not a snapshot").unwrap();
    for (file, text) in [
        (&notes, "cannot restore"),
        (&folder.path().join("no/state"), "cannot save"),
    ] {
        let mut command = example("gateway");
        let output = command
            .args(["--listen", "127.0.0.1:0", "--state"])
            .arg(file)
            .output()
            .unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && said.contains(text), "{said}");
    }
    assert_eq!(std::fs::read(notes).unwrap(), b"not a snapshot");
}
