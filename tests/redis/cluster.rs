//! Three primaries, each with a replica.

use futures_util::future::join_all;

use crate::deployments::as_documented_user;
use crate::failures::Load;
use crate::server::{Server, cluster};
use crate::{builder, decision, eventually};

fn keys_on(node: &Server) -> u64 {
    node.query("DBSIZE")
}

#[tokio::test]
async fn braces_neither_join_keys_nor_steer_them() {
    let nodes = cluster(3, 3);
    let client = redis::cluster::ClusterClient::new([nodes[0].url()]).unwrap();
    let connection = client.get_async_connection().await.unwrap();
    let builder = builder("1/min and 5/h");
    let limiters = [
        builder.clone().url(&nodes[4].url()),
        builder.connection(connection),
    ];

    let odd = ["a", "{a}b", "}x", "{", "{}", ""].map(String::from);
    let keys: Vec<_> = odd
        .into_iter()
        .chain((0..294).map(|n| format!("{{a}}{n}")))
        .collect();
    for (limiter, passes) in limiters.into_iter().map(Result::unwrap).zip([true, false]) {
        let calls = join_all(keys.iter().map(|key| limiter.try_acquire(key, 1))).await;
        assert!(
            calls
                .into_iter()
                .all(|call| decision(call).is_ok() == passes)
        );
        let mut listed = Vec::new();
        let listing =
            limiter.for_each(|key, _| listed.push(String::from_utf8(key.into()).unwrap()));
        listing.await.unwrap();
        assert!(listed.len() == keys.len() && keys.iter().all(|key| listed.contains(key)));
    }
    assert!(
        nodes[..3]
            .iter()
            .all(|node| (70..130).contains(&keys_on(node)))
    );
}

#[tokio::test]
async fn resharding_loses_no_count_under_the_documented_access_list() {
    let nodes = cluster(3, 3);
    let (mut load, limiter) = Load::start(&as_documented_user(&nodes));
    load.all_succeed().await;
    let (from, to) = (&nodes[0], &nodes[1]);
    let [from_id, to_id] = [from, to].map(|node| node.query::<String>("CLUSTER MYID"));
    let keys: Vec<String> = from.query("KEYS *");
    let slot = |key| from.query::<u16>(&format!("CLUSTER KEYSLOT {key}"));
    assert!(!keys.is_empty());
    for key in &keys {
        to.run(&format!(
            "CLUSTER SETSLOT {} IMPORTING {from_id}",
            slot(key)
        ));
        from.run(&format!("CLUSTER SETSLOT {} MIGRATING {to_id}", slot(key)));
        from.run(&format!("MIGRATE 127.0.0.1 {} {key} 0 60000", to.port));
    }
    // First through ASK, then through MOVED.
    load.all_succeed().await;
    for key in &keys {
        for node in [to, from] {
            node.run(&format!("CLUSTER SETSLOT {} NODE {to_id}", slot(key)));
        }
    }
    load.all_succeed().await;
    assert_eq!(keys_on(from), 0);
    load.audit(&limiter).await;
}

/// The primary that the URL names goes away, and its replica has to take over with its state.
async fn fail_over(fault: impl FnOnce(&mut Server)) {
    let mut nodes = cluster(3, 3);
    let (mut load, limiter) = Load::start(&nodes[0].url());
    load.all_succeed().await;
    let keys: Vec<String> = nodes[0].query("KEYS *");
    let replicated = async || keys_on(&nodes[3]) == keys.len() as u64;
    eventually("the replica has the keys", replicated).await;
    fault(&mut nodes[0]);
    let promoted = async || {
        nodes[3]
            .query::<String>("INFO replication")
            .contains("role:master")
    };
    eventually("the replica takes over", promoted).await;
    let inherited = async || {
        let mut value = nodes[3].try_query::<Vec<u8>>(&format!("GET {}", keys[0]));
        value.as_mut().is_ok_and(|value| value.starts_with(b"pk1"))
    };
    eventually("it serves the state", inherited).await;
    load.all_succeed().await;
    drop(limiter);
}

#[tokio::test]
async fn it_follows_a_failover_from_a_killed_primary() {
    fail_over(Server::kill).await;
}

#[tokio::test]
async fn it_follows_a_failover_from_a_silent_primary() {
    fail_over(|primary| primary.signal("STOP")).await;
}
