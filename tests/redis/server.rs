//! Servers and clusters of our own, on loopback.

// The benchmark uses its own part of this.
#![allow(dead_code)]

use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};
use std::{env, fs, process, thread};

use redis::{FromRedisValue, RedisResult};

pub struct Server {
    pub port: u16,
    options: String,
    pub folder: PathBuf,
    child: Option<Child>,
}

/// Below the ports that the system hands out, so that it stays free during a restart.
pub fn free_port() -> u16 {
    static TRIED: AtomicU32 = AtomicU32::new(0);
    let next = || process::id() % 40 * 500 + TRIED.fetch_add(1, Ordering::Relaxed);
    let mut ports = (0..1_000).map(|_| (10_000 + next() % 20_000) as u16);
    let is_free = |&port: &u16| TcpListener::bind(("127.0.0.1", port)).is_ok();
    ports.find(is_free).expect("no free port")
}

pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(
            start.elapsed().as_secs() < 60,
            "it never came true that {what}"
        );
        thread::sleep(Duration::from_millis(5));
    }
}

impl Server {
    pub fn start() -> Self {
        Self::with("")
    }

    pub fn with(options: &str) -> Self {
        Self::configured("", options)
    }

    /// With a configuration file too, which a Sentinel must have.
    pub fn configured(file: &str, options: &str) -> Self {
        let port = free_port();
        let folder = env::temp_dir().join(format!("penstock-{}-{port}", process::id()));
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("redis.conf"), file).unwrap();
        let (options, child) = (options.to_owned(), None);
        let mut server = Self {
            port,
            options,
            folder,
            child,
        };
        server.restart();
        server
    }

    /// Kills it if it runs, and starts it empty.
    pub fn restart(&mut self) {
        self.kill();
        let program = env::var("PENSTOCK_REDIS_SERVER").unwrap_or("redis-server".into());
        let log = self.folder.join("log");
        let child = Command::new(&program)
            .args(["redis.conf", "--bind", "127.0.0.1", "--save", "", "--port"])
            .arg(self.port.to_string())
            .args(self.options.split_whitespace())
            .current_dir(&self.folder)
            .stdin(Stdio::null())
            .stdout(fs::File::create(&log).unwrap())
            .spawn();
        let child =
            child.unwrap_or_else(|e| panic!("cannot run {program}; tests/run installs it: {e}"));
        let child = self.child.insert(child);
        wait_until("the server is ready", || {
            let log = fs::read_to_string(&log).unwrap();
            assert!(
                child.try_wait().unwrap().is_none(),
                "the server ended:\n{log}"
            );
            log.contains("Ready to accept connections") || log.contains("+monitor")
        });
    }

    pub fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = child.kill();
            let _ = child.wait();
        }
    }

    /// `STOP` or `CONT`.
    pub fn signal(&self, name: &str) {
        let line = format!("kill -{name} {}", self.child.as_ref().unwrap().id());
        assert!(
            Command::new("sh")
                .args(["-c", &line])
                .status()
                .unwrap()
                .success()
        );
    }

    pub fn url(&self) -> String {
        format!("redis://127.0.0.1:{}", self.port)
    }

    pub fn connect(&self) -> redis::Connection {
        redis::Client::open(self.url())
            .unwrap()
            .get_connection()
            .unwrap()
    }

    pub fn try_query<T: FromRedisValue>(&self, line: &str) -> RedisResult<T> {
        let words: Vec<_> = line.split(' ').collect();
        redis::Cmd::new().arg(words).query(&mut self.connect())
    }

    #[track_caller]
    pub fn query<T: FromRedisValue>(&self, line: &str) -> T {
        self.try_query(line).unwrap()
    }

    #[track_caller]
    pub fn run(&self, line: &str) {
        self.query::<redis::Value>(line);
    }

    /// The number after `label` in `INFO`, or 0.
    pub fn info(&self, label: &str) -> f64 {
        let info: String = self.query("INFO everything");
        let rest = info.lines().find_map(|line| line.strip_prefix(label));
        rest.map_or(0.0, |rest| rest.split(',').next().unwrap().parse().unwrap())
    }

    /// How often a script was asked for.
    pub fn scripts(&self) -> u64 {
        self.info("cmdstat_evalsha:calls=") as u64
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.kill();
        let _ = fs::remove_dir_all(&self.folder);
    }
}

/// `primaries` servers that share the slots evenly, then `replicas`, which follow them in order.
pub fn cluster(primaries: usize, replicas: usize) -> Vec<Server> {
    cluster_with(primaries, replicas, String::new)
}

/// Likewise, with more `options` for each node.
pub fn cluster_with(
    primaries: usize,
    replicas: usize,
    options: impl Fn() -> String,
) -> Vec<Server> {
    let buses: Vec<_> = (0..primaries + replicas).map(|_| free_port()).collect();
    let start = |bus| {
        Server::with(&format!(
            "--cluster-enabled yes --cluster-port {bus} --cluster-node-timeout 2000 \
             --repl-diskless-sync-delay 0 --cluster-replica-validity-factor 0 {}",
            options()
        ))
    };
    let nodes: Vec<_> = buses.iter().map(start).collect();
    for (index, node) in nodes.iter().enumerate() {
        node.run(&format!("CLUSTER SET-CONFIG-EPOCH {}", index + 1));
        if index < primaries {
            let [from, to] = [index, index + 1].map(|share| share * 16_384 / primaries);
            node.run(&format!("CLUSTER ADDSLOTSRANGE {from} {}", to - 1));
        }
        for (other, bus) in nodes[..index].iter().zip(&buses) {
            node.run(&format!("CLUSTER MEET 127.0.0.1 {} {bus}", other.port));
        }
    }
    for (replica, primary) in nodes[primaries..].iter().zip(&nodes) {
        let follow = format!(
            "CLUSTER REPLICATE {}",
            primary.query::<String>("CLUSTER MYID")
        );
        wait_until("a replica knows its primary", || {
            replica.try_query::<()>(&follow).is_ok()
        });
    }
    for (index, node) in nodes.iter().enumerate() {
        let says = |line, text| node.query::<String>(line).matches(text).count();
        wait_until("the cluster is whole", || {
            says("CLUSTER INFO", "cluster_state:ok") == 1
                && says("CLUSTER NODES", "slave") == replicas
                && (index < primaries || says("INFO replication", "master_link_status:up") == 1)
        });
    }
    nodes
}
