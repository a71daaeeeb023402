//! Redis as it is deployed: behind a proxy, with an access list, under TLS, and with Sentinel.

use std::collections::HashSet;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::join_all;
use penstock::{ErrorKind, RedisLimiter};
use redis::aio::ConnectionLike;
use redis::sentinel::{SentinelClient, SentinelServerType};
use redis::{AsyncConnectionConfig, Cmd, IntoConnectionInfo, Pipeline, RedisFuture, Value};

use crate::proxy::Twemproxy;
use crate::server::{Server, cluster_with, free_port};
use crate::suite::quota;
use crate::{again, builder, decision, eventually, passes, seconds};

/// The URL of the first server, as a user with just the access list that the manual gives.
pub fn as_documented_user(servers: &[Server]) -> String {
    let page = include_str!("../../docs/redis.md");
    let rule = page
        .split("ACL SETUSER ")
        .nth(1)
        .unwrap()
        .split("```")
        .next()
        .unwrap();
    let rule = rule.split_whitespace().collect::<Vec<_>>().join(" ");
    let rule = rule.replace("~limit:*", "~test*");
    for server in servers {
        server.run(&format!("ACL SETUSER {rule}"));
    }
    format!("redis://limiter:PASSWORD@127.0.0.1:{}", servers[0].port)
}

/// Calls on 40 keys at once, 30 times over, and gives each key's grants.
async fn grants_by_key(limiter: &RedisLimiter, name: &str) -> Vec<usize> {
    let (mut keys, mut grants) = (Vec::from_iter(0..40), vec![0; 40]);
    let mut rng = fastrand::Rng::with_seed(3);
    for _ in 0..30 {
        rng.shuffle(&mut keys);
        let some = &keys[..rng.usize(30..=40)];
        let calls = join_all(
            some.iter()
                .map(|key| limiter.try_acquire(format!("{name}{key}"), 1)),
        );
        for (key, call) in some.iter().zip(calls.await) {
            grants[*key] += usize::from(decision(call).is_ok());
        }
    }
    grants
}

async fn keys_of(limiter: &RedisLimiter) -> Vec<Vec<u8>> {
    let mut keys = Vec::new();
    limiter
        .for_each(|key, _| keys.push(key.to_vec()))
        .await
        .unwrap();
    keys
}

#[tokio::test]
async fn a_proxy_splits_no_bucket() {
    let shards = [Server::start(), Server::start()];
    let proxy = Twemproxy::over(&shards);
    let info = proxy.url.as_str().into_connection_info().unwrap();
    let settings = info.redis_settings().clone().set_skip_set_lib_name();
    let client = redis::Client::open(info.set_redis_settings(settings)).unwrap();
    let patient = AsyncConnectionConfig::new()
        .set_response_timeout(None)
        .set_connection_timeout(None);
    let connection = client
        .get_multiplexed_async_connection_with_config(&patient)
        .await;
    let builder = builder("10/h").remember_denials(Duration::ZERO);
    let limiters = [
        builder.clone().url(&proxy.url),
        builder.connection(connection.unwrap()),
    ];

    for (limiter, (name, keys)) in limiters
        .map(Result::unwrap)
        .iter()
        .zip([("a", 40), ("b", 80)])
    {
        assert_eq!(grants_by_key(limiter, name).await, [10; 40]);
        assert_eq!(keys_of(limiter).await.len(), keys);
        let stored = shards
            .each_ref()
            .map(|shard| shard.query::<usize>("DBSIZE"));
        assert!(
            stored[0] + stored[1] == keys && !stored.contains(&0),
            "{stored:?}"
        );
    }
}

#[tokio::test]
async fn the_documented_access_list_is_whole() {
    let server = Server::start();
    let url = as_documented_user(std::slice::from_ref(&server)) + "/1";
    let limiter = builder("10/h").url(&url).unwrap();
    assert_eq!(grants_by_key(&limiter, "name:").await, [10; 40]);
    limiter.block("b", seconds(60)).await.unwrap();
    limiter.reset("b").await.unwrap();
    assert_eq!(limiter.available("b").await, Ok(10));
    assert_eq!(limiter.migrate_clear_names().await, Ok(40));
    limiter
        .set_key_quota("log", quota("1000/h log"))
        .await
        .unwrap();
    assert_eq!(passes(&limiter, "log", 1_001).await, 1_000);
    assert_eq!(keys_of(&limiter).await.len(), 41);
    assert_eq!(server.query::<Vec<Value>>("ACL LOG"), []);
}

#[tokio::test]
async fn the_access_list_of_the_first_release_still_serves() {
    let server = Server::start();
    let commands = "+eval +evalsha +time +mget +set +exists +del";
    for (user, more) in [("old", ""), ("reader", " +getrange +strlen")] {
        server.run(&format!(
            "ACL SETUSER {user} on >secret ~test* {commands}{more}"
        ));
        let url = format!("redis://{user}:secret@127.0.0.1:{}", server.port);
        let limiter = builder("10/h").url(&url).unwrap();
        assert_eq!(grants_by_key(&limiter, user).await, [10; 40]);
        limiter
            .set_key_quota(user, quota("400/h log"))
            .await
            .unwrap();
        assert_eq!(passes(&limiter, user, 401).await, 400);
    }
}

#[tokio::test]
async fn no_error_quotes_a_key() {
    let server = Server::configured("rename-command EVALSHA \"\"", "");
    let refused = builder("1/h")
        .url(&server.url())
        .unwrap()
        .available("s3cr3t")
        .await;
    let server = Server::start();
    server.run("SET test{}s3cr3t text");
    let foreign = builder("1/h")
        .url(&server.url())
        .unwrap()
        .available("s3cr3t")
        .await;
    for (error, cause) in [(refused, "unknown command"), (foreign, "something other")] {
        let message = format!("{:?}", error.unwrap_err());
        assert!(
            message.contains(cause) && !message.contains("s3cr3t"),
            "{message}"
        );
    }
}

#[tokio::test]
async fn hash_tags_spread_keys_whatever_braces_they_hold() {
    let server = Server::start();
    let limiter = builder("1/h").hash_tags().url(&server.url()).unwrap();
    let keys: Vec<_> = (0..200)
        .map(|number| format!("{{a}}{number}{{b}}"))
        .collect();
    for expected in [true, false] {
        let calls = join_all(keys.iter().map(|key| limiter.try_acquire(key, 1))).await;
        assert!(
            calls
                .into_iter()
                .all(|call| decision(call).is_ok() == expected)
        );
    }
    // What a policy of `.*\{(?<tag>.*)\}.*` would hash.
    let names: Vec<String> = server.query("KEYS *");
    let tags: HashSet<_> = names.iter().map(|name| name.rsplit('{').next()).collect();
    assert!(tags.len() > 195, "{}", tags.len());
    let listed = keys_of(&limiter).await;
    assert!(listed.len() == 200 && keys.iter().all(|key| listed.contains(&key.clone().into())));

    limiter.try_acquire("a", 1).await.unwrap();
    assert!(server.query::<bool>("EXISTS test{}a{cd20}"));
}

#[tokio::test]
async fn limiters_on_one_url_share_a_connection() {
    let server = Server::start();
    let build = |number| {
        RedisLimiter::builder(&format!("limit{number}"), quota("1/h")).timeout(seconds(60))
    };
    let mut limiters: Vec<_> = (0..30)
        .map(|n| build(n).url(&server.url()).unwrap())
        .collect();
    limiters.push(build(30).connection_of(&limiters[0]).unwrap());
    let before = server.info("total_connections_received:");
    let calls = join_all(limiters.iter().map(|limiter| limiter.try_acquire("a", 1))).await;
    assert!(calls.iter().all(Result::is_ok));
    // The other is the one that asks.
    assert_eq!(server.info("total_connections_received:") - before, 2.0);

    drop(limiters);
    eventually("it is closed", async || {
        server.info("connected_clients:") == 1.0
    })
    .await;
}

/// Answers as Redis 6.2 does once it has been demoted.
#[derive(Clone)]
struct DemotedSix;

impl ConnectionLike for DemotedSix {
    fn req_packed_command<'a>(&'a mut self, _: &'a Cmd) -> RedisFuture<'a, Value> {
        let reply = b"-ERR Error running script (call to f_0): @user_script:72: @user_script: 72: \
                      -READONLY You can't write against a read only replica.\r\n";
        Box::pin(async { redis::parse_redis_value(reply) })
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        _: &'a Pipeline,
        _: usize,
        _: usize,
    ) -> RedisFuture<'a, Vec<Value>> {
        unreachable!("the limiter sends single commands")
    }

    fn get_db(&self) -> i64 {
        0
    }
}

#[tokio::test(start_paused = true)]
async fn a_demotion_in_the_words_of_redis_6_makes_it_connect_again() {
    let asked = Arc::new(AtomicU64::new(0));
    let count = asked.clone();
    let connect = move || {
        count.fetch_add(1, Relaxed);
        async { Ok(DemotedSix) }
    };
    let limiter = builder("1/h").connector(connect).unwrap();
    for connections in 1..4 {
        assert_eq!(
            limiter.available("a").await.unwrap_err().kind(),
            ErrorKind::Unavailable
        );
        assert_eq!(asked.load(Relaxed), connections);
        tokio::time::sleep(seconds(1)).await;
    }
}

#[tokio::test]
async fn a_connector_follows_sentinel() {
    let mut primary = Server::with("--repl-diskless-sync-delay 0");
    let replica = Server::with(&format!("--replicaof 127.0.0.1 {}", primary.port));
    eventually("the replica follows", async || {
        replica
            .query::<String>("INFO replication")
            .contains("master_link_status:up")
    })
    .await;
    let watch = format!(
        "sentinel monitor main 127.0.0.1 {} 1\nsentinel down-after-milliseconds main 1000\n\
         sentinel failover-timeout main 3000\n",
        primary.port
    );
    let sentinel = Server::configured(&watch, "--sentinel");
    let url = sentinel.url();
    let connect = move || {
        let kind = SentinelServerType::Master;
        let client = SentinelClient::build(vec![url.clone()], "main", None, kind);
        let config = AsyncConnectionConfig::new().set_response_timeout(None);
        async move { client?.get_async_connection_with_config(&config).await }
    };
    let limiter = builder("100/day").connector(connect).unwrap();
    eventually("it connects", async || limiter.available("a").await.is_ok()).await;
    // Longer than the response time-out that the `redis` crate has by default.
    primary.run("CLIENT PAUSE 600 WRITE");
    assert_eq!(passes(&limiter, "a", 30).await, 30);
    eventually(
        "all is replicated, and Sentinel knows the replica",
        async || {
            let stored = [&primary, &replica].map(|server| server.query::<Vec<u8>>("GET test{}a"));
            let known = format!("{:?}", sentinel.query::<Value>("SENTINEL REPLICAS main"));
            stored[0] == stored[1] && known.contains("\"ok\"")
        },
    )
    .await;

    primary.kill();
    eventually("the replica takes over", async || {
        limiter.charge("b", 1).await.is_ok()
    })
    .await;
    assert_eq!(passes(&limiter, "a", 100).await, 70);
}

/// The certificate is for a name alone, so a node that is dialled by its IP address fails the check.
/// The client trusts it through a variable of its process, so the test starts one.
#[tokio::test]
async fn a_tls_cluster_is_reached_by_the_name_in_the_url_or_those_it_announces() {
    const FOLDER: &str = "PENSTOCK_TLS_FOLDER";
    let Ok(folder) = std::env::var(FOLDER) else {
        let home = Server::start();
        let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 \
                       -subj /CN=localhost -addext subjectAltName=DNS:localhost \
                       -addext basicConstraints=critical,CA:FALSE -keyout key.pem -out cert.pem";
        let made = Command::new("openssl")
            .args(request.split(' '))
            .current_dir(&home.folder)
            .output();
        assert!(
            made.expect("cannot run openssl; tests/run installs it")
                .status
                .success()
        );
        let mut child = again(
            "deployments::a_tls_cluster_is_reached_by_the_name_in_the_url_or_those_it_announces",
        );
        let child = child
            .env(FOLDER, &home.folder)
            .env("SSL_CERT_FILE", home.folder.join("cert.pem"));
        let output = child.output().unwrap();
        let passed = String::from_utf8_lossy(&output.stdout).contains("1 passed");
        return assert!(passed, "{}", String::from_utf8_lossy(&output.stderr));
    };

    let mut nodes = cluster_with(3, 0, || {
        format!(
            "--tls-port {} --tls-cluster yes --tls-auth-clients no --tls-cert-file {folder}/cert.pem \
             --tls-ca-cert-file {folder}/cert.pem --tls-key-file {folder}/key.pem \
             --cluster-require-full-coverage no",
            free_port()
        )
    });
    let (_, port): (String, u16) = nodes[0].query("CONFIG GET tls-port");
    let url = format!("rediss://localhost:{port}");
    let listed_by_address = builder("10/h").url(&url).unwrap();
    assert_eq!(grants_by_key(&listed_by_address, "a").await, [10; 40]);
    drop(listed_by_address);

    for node in &nodes {
        node.run("CONFIG SET cluster-announce-hostname localhost");
    }
    let named = |node: &Server| {
        node.query::<String>("CLUSTER NODES")
            .matches(",localhost")
            .count()
            == 3
    };
    eventually("the names are known", async || nodes.iter().all(named)).await;
    let limiter = builder("10/h").url(&url).unwrap();
    assert_eq!(grants_by_key(&limiter, "b").await, [10; 40]);

    // Another runtime connects afresh, and has only the remembered names to go by.
    nodes[0].kill();
    let key = nodes[2].query::<String>("RANDOMKEY").replace("test{}", "");
    let elsewhere =
        std::thread::spawn(move || crate::runtimes::runtime().block_on(limiter.available(key)));
    assert_eq!(elsewhere.join().unwrap(), Ok(0));
}
