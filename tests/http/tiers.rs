//! The `tiers` example, run as its docs say.

use std::path::PathBuf;

use serde_json::json;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::process::{Process, example};
use crate::server::*;

const KEY: &str = "x-api-key";
const PLANS: &str = r#"anonymous = "2/day"
search_trial = "1/day"
[plans]
free = "12/day"
pro = "100/s and 1000/day"
[users]
ada = { plan = "pro", key = "pro-demo", password = "analytical", admin = true }
bob = { plan = "free", key = "free-demo", password = "builder" }
"#;

fn start() -> (Process, Server, PathBuf, TempDir) {
    let folder = TempDir::new().unwrap();
    let file = folder.path().join("plans.toml");
    std::fs::write(&file, PLANS).unwrap();
    let (process, address) = Process::start(example("tiers").arg("--plans").arg(&file));
    (process, Server(address), file, folder)
}

async fn usage(server: Server, key: &str) -> serde_json::Value {
    server.send("/usage", &[(KEY, key)]).await.json()
}

#[tokio::test]
async fn it_runs_on_the_plans_that_come_with_it() {
    let (_process, address) = Process::start(&mut example("tiers"));
    let reply = Server(address).send("/search", &[(KEY, "pro-demo")]).await;
    assert_eq!(reply.items("ratelimit")[0], "100/s: r=95 t=1");
    assert_eq!(
        Server(address).get("/health").await.header("ratelimit"),
        None
    );
}

#[tokio::test]
async fn usage_a_limit_on_trial_and_who_is_limited() {
    let (mut process, server, _file, _folder) = start();
    for status in [200, 200, 429] {
        assert_eq!(
            server.send("/search", &[(KEY, "free-demo")]).await.status(),
            status
        );
    }
    assert_eq!(
        process.read_line(),
        r#"the search trial would have refused "bob""#
    );
    let usage = usage(server, "free-demo").await;
    assert_eq!(
        (&usage["plan"], &usage["limits"][0]["remaining"]),
        (&json!("free"), &json!(2))
    );

    assert_eq!(
        server
            .send("/limited", &[(KEY, "free-demo")])
            .await
            .status(),
        403
    );
    let keys = ["made", "up", "keys", "free-demo"];
    assert_eq!(server.statuses_by(KEY, keys).await, [200, 200, 429, 200]);
    let limited = server.send("/limited", &[(KEY, "pro-demo")]).await.json();
    assert_eq!(limited, json!({ "api": ["127.0.0.1", "bob"], "login": [] }));
}

#[tokio::test]
async fn five_failed_logins_lock_an_address_out() {
    let (_process, server, _file, _folder) = start();
    let login = async |password| {
        let (mut stream, mut reply) = (TcpStream::connect(server.0).await.unwrap(), String::new());
        let head = "POST /login HTTP/1.1\r\nhost: a\r\nconnection: close\r\nx-user: bob";
        let request = format!("{head}\r\nx-password: {password}\r\n\r\n");
        stream.write_all(request.as_bytes()).await.unwrap();
        soon(stream.read_to_string(&mut reply)).await.unwrap();
        reply
    };
    for _ in 0..5 {
        assert!(login("builder").await.ends_with("free-demo\n"));
        assert!(login("guess").await.starts_with("HTTP/1.1 401"));
    }
    assert!(login("builder").await.contains("retry-after: 3600"));
    let limited = server.send("/limited", &[(KEY, "pro-demo")]).await.json();
    assert_eq!(limited["login"], json!(["127.0.0.1"]));
}

#[tokio::test]
async fn a_changed_file_applies_and_a_bad_one_names_its_line() {
    let (mut process, server, file, _folder) = start();
    server.send("/search", &[(KEY, "free-demo")]).await;
    let mut save = |bytes: &[u8]| {
        let draft = file.with_extension("new");
        std::fs::write(&draft, bytes)
            .and_then(|()| std::fs::rename(draft, &file))
            .unwrap();
        process.read_line()
    };
    for (good, bad, error) in [
        ("12/day", "12/dya", "line 4: "),
        ("12/day", "12/0s", "line 4: "),
        ("[users]", "[users", "line 6: "),
        ("admin", "amdin", "line 7: unknown field `amdin`"),
        (
            r#""free","#,
            r#""gratis","#,
            "line 8: there is no plan \"gratis\"",
        ),
        ("free-demo", "pro-demo", "line 8: \"bob\" needs a key"),
    ] {
        let said = save(PLANS.replace(good, bad).as_bytes());
        assert!(
            said.starts_with("the old plans stay") && said.contains(error),
            "{said}"
        );
        assert!(!said.contains("-demo"), "{said}");
    }
    assert!(save(b"\xff\xfea\0").contains("UTF-8"));
    assert_eq!(
        usage(server, "free-demo").await["limits"][0]["remaining"],
        7
    );

    // As Windows saves it. What the user has spent carries over to the new plan.
    let upgraded = PLANS
        .replace(r#""free","#, r#""pro","#)
        .replace('\n', "\r\n");
    assert_eq!(
        save(format!("\u{feff}{upgraded}").as_bytes()),
        "the plans were reloaded"
    );
    assert_eq!(
        usage(server, "free-demo").await["limits"][1]["remaining"],
        995
    );
}
