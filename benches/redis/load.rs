//! Concurrent callers on one contender, and what they cost the server.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use penstock::{Quota, RedisLimiter, Refusal};
use redis::aio::MultiplexedConnection;
use redis::{IntoConnectionInfo, Script};
use tokio::runtime::Runtime;
use tokio::task::JoinSet;

use crate::harness::{Round, quantile, race};
use crate::server::Server;

const CALLERS: usize = 256;
const ROUNDS: usize = 7;
const ROUND: Duration = Duration::from_millis(300);

const USUAL_SCRIPT: &str = "
local rate, burst, cost = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local state = redis.call('HMGET', KEYS[1], 'tokens', 'time')
local tokens = math.min(burst, (tonumber(state[1]) or burst) + (now - (tonumber(state[2]) or now)) * rate)
local allowed = 0
if tokens >= cost then tokens, allowed = tokens - cost, 1 end
redis.call('HMSET', KEYS[1], 'tokens', tokens, 'time', now)
redis.call('EXPIRE', KEYS[1], math.ceil(burst / rate))
return { allowed, tokens }
";

#[derive(Clone)]
pub enum Contender {
    Usual {
        connection: MultiplexedConnection,
        hash: String,
        rate: String,
        burst: u64,
    },
    Penstock(RedisLimiter),
}

impl Contender {
    pub fn usual(runtime: &Runtime, server: &Server, quota: &str) -> Self {
        let limit = quota.parse::<Quota>().unwrap().limits()[0];
        let info = server.url().into_connection_info().unwrap();
        let tcp = info.tcp_settings().clone().set_nodelay(true);
        let client = redis::Client::open(info.set_tcp_settings(tcp)).unwrap();
        Self::Usual {
            connection: runtime
                .block_on(client.get_multiplexed_async_connection())
                .unwrap(),
            hash: Script::new(USUAL_SCRIPT)
                .load(&mut server.connect())
                .unwrap(),
            rate: (limit.count() as f64 / limit.period().as_secs_f64()).to_string(),
            burst: limit.burst(),
        }
    }

    pub fn penstock(server: &Server, quota: &str) -> Self {
        Self::Penstock(RedisLimiter::new(&server.url(), "limit", quota.parse().unwrap()).unwrap())
    }

    pub async fn admits(&mut self, key: &str) -> bool {
        match self {
            Self::Usual {
                connection,
                hash,
                rate,
                burst,
            } => {
                let mut command = redis::cmd("EVALSHA");
                command
                    .arg(&*hash)
                    .arg(1)
                    .arg(key)
                    .arg(&*rate)
                    .arg(*burst)
                    .arg(1);
                command
                    .query_async::<(bool, u64)>(connection)
                    .await
                    .unwrap()
                    .0
            }
            Self::Penstock(limiter) => match limiter.try_acquire(key, 1).await {
                Err(Refusal::Failed(error)) => panic!("{error}"),
                decision => decision.is_ok(),
            },
        }
    }
}

pub struct Figures {
    pub per_second: f64,
    pub server_micros: f64,
    pub admitted: f64,
    pub scripts_per_call: f64,
}

pub fn cpu_seconds(server: &Server) -> f64 {
    server.info("used_cpu_user:") + server.info("used_cpu_sys:")
}

fn round(
    runtime: &Runtime,
    server: &Server,
    contender: &Contender,
    keys: &'static [String],
) -> Figures {
    let (cpu, scripts, start) = (cpu_seconds(server), server.scripts(), Instant::now());
    let counts = runtime.block_on(async {
        let callers = (0..CALLERS).map(|_| {
            let (mut contender, mut rng) = (contender.clone(), fastrand::Rng::new());
            async move {
                let (mut calls, mut admitted) = (0.0, 0.0);
                while start.elapsed() < ROUND {
                    calls += 1.0;
                    admitted += f64::from(contender.admits(&keys[rng.usize(..keys.len())]).await);
                }
                (calls, admitted)
            }
        });
        callers.collect::<JoinSet<_>>().join_all().await
    });
    let (seconds, calls) = (
        start.elapsed().as_secs_f64(),
        counts.iter().map(|c| c.0).sum::<f64>(),
    );
    Figures {
        per_second: calls / seconds,
        server_micros: (cpu_seconds(server) - cpu) * 1e6 / calls,
        admitted: counts.iter().map(|c| c.1).sum::<f64>() / calls,
        scripts_per_call: (server.scripts() - scripts) as f64 / calls,
    }
}

/// Each contender's median figures, under `CALLERS` concurrent callers.
pub fn measure(
    runtime: &Runtime,
    server: &Server,
    contenders: &[Contender],
    keys: usize,
) -> Vec<Figures> {
    server.run("FLUSHALL");
    let keys = &*Vec::from_iter((0..keys).map(|key| format!("client:{key}"))).leak();
    let seen: Vec<_> = contenders
        .iter()
        .map(|_| RefCell::new(Vec::new()))
        .collect();
    let rounds = contenders
        .iter()
        .zip(&seen)
        .map(|(contender, seen)| -> Round<'_> {
            Box::new(move || {
                let figures = round(runtime, server, contender, keys);
                let per_second = figures.per_second;
                seen.borrow_mut().push(figures);
                per_second
            })
        });
    let rates = race(ROUNDS, &mut rounds.collect::<Vec<_>>());
    let medians = rates.into_iter().zip(&seen).map(|(per_second, seen)| {
        let median =
            |of: fn(&Figures) -> f64| quantile(seen.borrow()[1..].iter().map(of).collect(), 0.5);
        Figures {
            per_second,
            server_micros: median(|f| f.server_micros),
            admitted: median(|f| f.admitted),
            scripts_per_call: median(|f| f.scripts_per_call),
        }
    });
    medians.collect()
}
