//! Hosted services and proxies, as a relay that rewrites a real server's replies.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;

use futures_util::future::join_all;

use crate::server::{Server, cluster, free_port};
use crate::{builder, decision, eventually};

/// The port of a relay to `server` that puts `to` for `from` in each line of a reply. It must keep
/// the length of a bulk string.
fn rewriting(server: &Server, from: &'static str, to: &'static str) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (port, target) = (listener.local_addr().unwrap().port(), server.port);
    thread::spawn(move || {
        for mut near in listener.incoming().map_while(Result::ok) {
            let mut far = TcpStream::connect(("127.0.0.1", target)).unwrap();
            let (mut calls, mut to_server) = (near.try_clone().unwrap(), far.try_clone().unwrap());
            thread::spawn(move || std::io::copy(&mut calls, &mut to_server));
            thread::spawn(move || {
                let mut buffer = vec![0; 1 << 20];
                while let Ok(length @ 1..) = far.read(&mut buffer) {
                    let rewrite = |line: &[u8]| match line.strip_prefix(from.as_bytes()) {
                        Some(rest) => [to.as_bytes(), rest].concat(),
                        None => line.to_vec(),
                    };
                    let lines = buffer[..length].split_inclusive(|&byte| byte == b'\n');
                    let _ = near.write_all(&Vec::from_iter(lines.flat_map(rewrite)));
                }
                near.shutdown(std::net::Shutdown::Both)
            });
        }
    });
    port
}

async fn each_of_a_hundred_keys_passes_once(limiter: &penstock::RedisLimiter) {
    for passes in [true, false] {
        let calls = join_all((0..100).map(|key| limiter.try_acquire(key.to_string(), 1))).await;
        assert!(
            calls
                .into_iter()
                .all(|call| decision(call).is_ok() == passes)
        );
    }
}

#[tokio::test]
async fn a_cross_slot_error_is_known_behind_a_general_one() {
    let node = cluster(1, 0).remove(0);
    // Without `CLUSTER SLOTS`, it looks like one server until keys meet in a script.
    node.run("ACL SETUSER default -cluster");
    let port = rewriting(&node, "-CROSSSLOT", "-ERR CROSSSLOT");
    let limiter = builder("1/day").url(&format!("redis://127.0.0.1:{port}"));
    each_of_a_hundred_keys_passes_once(&limiter.unwrap()).await;
}

#[tokio::test]
async fn a_proxy_that_lists_nodes_out_of_reach_is_used_itself() {
    let node = cluster(1, 0).remove(0);
    // The port stays taken, and nothing ever answers on it.
    let silent = TcpListener::bind(("127.0.0.1", free_port())).unwrap();
    let listed = silent.local_addr().unwrap().port();
    node.run(&format!("CONFIG SET cluster-announce-port {listed}"));
    let limiter = builder("1/day").url(&node.url()).unwrap();
    each_of_a_hundred_keys_passes_once(&limiter).await;

    // A failure of the proxy has the listed nodes tried, but they do not take over.
    node.run("CLIENT KILL TYPE normal");
    eventually("it reconnects", async || {
        limiter.available("a").await.is_ok()
    })
    .await;
    let mut keys = 0;
    limiter.for_each(|_, _| keys += 1).await.unwrap();
    assert_eq!(keys, 100);
}
