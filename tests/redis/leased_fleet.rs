//! Processes with leased limiters, in real time, a millisecond from a server and from a cluster.

use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use tokio::time::sleep;

use crate::proxy::delayed;
use crate::server::{Server, cluster};
use crate::{again, builder, eventually, seconds};

const SETTINGS: &str = "PENSTOCK_FLEET_MEMBER";
const RATE: u64 = 4_000;
const FLOWING: &str = "4000/s";
/// Gains no token while a test runs.
const STILL: &str = "64000/3650day";

/// Calls at the pace that each line of its input gives, and answers each with its grants so far.
async fn serve(url: &str, quota: &str) {
    let limiter = builder(quota)
        .timeout(seconds(2))
        .leased()
        .url(url)
        .unwrap();
    eventually("it connects", async || {
        limiter.available("key").await.is_ok()
    })
    .await;
    let (sender, mut orders) = tokio::sync::mpsc::unbounded_channel();
    std::thread::spawn(move || {
        std::io::stdin()
            .lines()
            .try_for_each(|line| sender.send(line.unwrap()))
    });
    let (granted, mut calls) = (Arc::new(AtomicU64::new(0)), tokio::task::JoinSet::new());
    let (mut pace, mut since, mut made) = (0, Instant::now(), 0);
    loop {
        tokio::select! {
            order = orders.recv() => {
                let Some(order) = order else { return };
                (pace, since, made) = (order.parse().unwrap(), Instant::now(), 0);
                while pace == 0 && calls.join_next().await.is_some() {}
                println!("\ngranted {}", granted.load(Relaxed));
            }
            () = sleep(Duration::from_millis(2)) => {}
        }
        while made < since.elapsed().as_millis() as u64 * pace / 1_000 {
            let (limiter, granted) = (limiter.clone(), granted.clone());
            calls.spawn(async move {
                granted.fetch_add(limiter.try_acquire("key", 1).await.is_ok().into(), Relaxed)
            });
            made += 1;
        }
        while calls.try_join_next().is_some() {}
    }
}

struct Member(Child, Lines<BufReader<ChildStdout>>);

impl Member {
    fn start(url: &str, quota: &str) -> Self {
        let mut command = again("leased_fleet::skewed_load_keeps_the_bound");
        command.env(SETTINGS, format!("{url} {quota}"));
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let output = BufReader::new(child.stdout.take().unwrap()).lines();
        let mut member = Self(child, output);
        member.pace(0);
        member
    }

    /// Sets its calls a second, and gives its grants so far. At 0, those are all that it will have.
    fn pace(&mut self, pace: u64) -> u64 {
        writeln!(self.0.stdin.as_mut().unwrap(), "{pace}").unwrap();
        let report =
            |line: std::io::Result<String>| line.ok()?.strip_prefix("granted ")?.parse().ok();
        self.1.find_map(report).expect("a member has ended")
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A server, and then a cluster whose primaries have replicas; each with the URL of its proxy.
fn deployments() -> impl Iterator<Item = (Vec<Server>, String)> {
    [false, true].into_iter().map(|is_cluster| {
        let servers = if is_cluster {
            cluster(3, 3)
        } else {
            vec![Server::start()]
        };
        let urls = servers
            .iter()
            .map(|server| delayed(server, Duration::from_millis(1)));
        let url = urls.collect::<Vec<_>>().remove(0);
        (servers, url)
    })
}

fn holder(servers: &[Server]) -> usize {
    servers
        .iter()
        .position(|server| server.query::<u64>("DBSIZE") == 1)
        .unwrap()
}

/// Runs `event` on a fleet that asks for twice its quota, and then checks the bound. `forgotten`
/// is what Redis itself may lose.
async fn under_overload(url: &str, forgotten: u64, event: impl AsyncFnOnce()) {
    let paces = [2 * RATE, RATE / 20, RATE / 20];
    let mut members = paces.map(|_| Member::start(url, FLOWING));
    let start = Instant::now();
    let mut set_paces = |paces: [u64; 3]| [0, 1, 2].map(|index| members[index].pace(paces[index]));
    set_paces(paces);
    sleep(Duration::from_millis(1_200)).await;
    event().await;
    let before = set_paces(paces);
    eventually("every member is served again", async || {
        sleep(Duration::from_millis(300)).await;
        set_paces(paces)
            .iter()
            .zip(before)
            .all(|(now, before)| *now > before + 100)
    })
    .await;
    let granted: u64 = set_paces([0; 3]).iter().sum();
    let bound = RATE + RATE * start.elapsed().as_millis() as u64 / 1_000 + forgotten;
    assert!((RATE..=bound).contains(&granted), "{granted} of {bound}");
}

#[tokio::test]
async fn skewed_load_keeps_the_bound() {
    if let Ok(settings) = std::env::var(SETTINGS) {
        let (url, quota) = settings.split_once(' ').unwrap();
        return serve(url, quota).await;
    }
    for (_servers, url) in deployments() {
        under_overload(&url, 0, async || ()).await;
    }
}

#[tokio::test]
async fn a_paused_redis_keeps_the_bound() {
    for (servers, url) in deployments() {
        under_overload(&url, 0, async || {
            let holder = &servers[holder(&servers)];
            holder.signal("STOP");
            sleep(Duration::from_millis(1_100)).await;
            holder.signal("CONT");
        })
        .await;
    }
}

#[tokio::test]
async fn a_failover_keeps_the_bound() {
    let (mut servers, url) = deployments().last().unwrap();
    let is_primary = |server: &Server| {
        server
            .query::<String>("INFO replication")
            .contains("role:master")
    };
    // An orderly one loses nothing.
    let mut first = 0;
    under_overload(&url, 0, async || {
        first = holder(&servers);
        eventually("the replica takes over", async || {
            let _ = servers[first + 3].try_query::<()>("CLUSTER FAILOVER");
            sleep(Duration::from_millis(200)).await;
            is_primary(&servers[first + 3])
        })
        .await;
    })
    .await;
    eventually("the old primary follows", async || {
        servers[first]
            .query::<String>("INFO replication")
            .contains("master_link_status:up")
    })
    .await;
    // A crash loses the draws that were not replicated yet: at most two on each member.
    under_overload(&url, 3 * RATE / 8, async || {
        servers[first + 3].kill();
        eventually("it takes over again", async || is_primary(&servers[first])).await;
    })
    .await;
}

#[tokio::test]
async fn a_quiet_server_strands_nothing_and_a_killed_one_only_what_it_held() {
    for (_servers, url) in deployments() {
        let observer = builder(STILL).url(&url).unwrap();
        let left = async || observer.available("key").await.unwrap();
        let [mut quiet, mut killed] = [(); 2].map(|()| Member::start(&url, STILL));
        let busy_for_a_while = async |member: &mut Member| {
            member.pace(RATE);
            sleep(Duration::from_millis(400)).await;
            member.pace(0)
        };
        let unspent = 64_000 - busy_for_a_while(&mut quiet).await;
        eventually("the unused tokens are back", async || {
            left().await == unspent
        })
        .await;

        let unspent = unspent - busy_for_a_while(&mut killed).await;
        drop(killed);
        let lost = unspent
            .checked_sub(left().await)
            .expect("more was granted than was paid for");
        assert!(lost <= 64_000 / 8, "{lost}");
    }
}
