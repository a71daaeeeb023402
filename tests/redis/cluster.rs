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

/// Starts to move every slot of `from`, and moves the keys that `moves` chooses.
fn migrate(from: &Server, to: &Server, moves: impl Fn(usize) -> bool) {
    let [from_id, to_id] = [from, to].map(|node| node.query::<String>("CLUSTER MYID"));
    let owned: String = from.query("CLUSTER NODES");
    let own_line = owned.lines().find(|line| line.contains("myself")).unwrap();
    let (first, last) = own_line.split(' ').nth(8).unwrap().split_once('-').unwrap();
    for (node, state, other) in [(to, "IMPORTING", from_id), (from, "MIGRATING", to_id)] {
        let mut commands = redis::pipe();
        for slot in first.parse::<u16>().unwrap()..=last.parse().unwrap() {
            commands
                .cmd("CLUSTER")
                .arg("SETSLOT")
                .arg(slot)
                .arg(state)
                .arg(&other);
        }
        commands.exec(&mut node.connect()).unwrap();
    }
    let keys: Vec<String> = from.query("KEYS *");
    let moved: Vec<_> = keys
        .iter()
        .enumerate()
        .filter(|it| moves(it.0))
        .map(|it| it.1)
        .collect();
    for key in moved {
        from.run(&format!("MIGRATE 127.0.0.1 {} {key} 0 60000", to.port));
    }
}

#[tokio::test]
async fn a_listing_has_every_key_while_slots_migrate() {
    // The slots are under way before the listing starts, or move as it has scanned its first node.
    for is_during in [false, true] {
        let nodes = cluster(2, 0);
        let limiter = builder("5/day").url(&nodes[0].url()).unwrap();
        let calls = join_all((0..300).map(|key| limiter.try_acquire(key.to_string(), 1))).await;
        assert!(calls.iter().all(Result::is_ok));
        if !is_during {
            migrate(&nodes[0], &nodes[1], |index| index % 2 == 0);
        }
        let mut listed = Vec::new();
        let listing = limiter.for_each(|key, _| {
            if is_during && listed.is_empty() {
                let exists = format!("EXISTS test{{}}{}", str::from_utf8(key).unwrap());
                let scanned = usize::from(nodes[0].try_query::<bool>(&exists).is_err());
                migrate(&nodes[1 - scanned], &nodes[scanned], |_| true);
            }
            listed.push(key.to_vec());
        });
        listing.await.unwrap();
        assert_eq!(listed.len(), 300, "{is_during}");
    }
}
