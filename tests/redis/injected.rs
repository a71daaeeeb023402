//! A connection that runs the real script on a real server, at a time that the test chooses.
//!
//! It puts a stand-in for `redis.call` in front of the script, so the crate needs no hook. Its
//! calls block, which lets tokio's paused clock stand still while one is under way.

use std::sync::{Arc, Mutex};

use redis::aio::ConnectionLike;
use redis::{Arg, Cmd, Pipeline, RedisFuture, RedisResult, Value, cmd};
use tokio::time::Instant;

use crate::builder;
use crate::server::Server;
use crate::suite::DAY;
use penstock::RedisLimiter;

/// Early in 2027.
pub const START: u64 = 20_820 * DAY;

/// Takes the time from the last argument. Keys expire by that time, as early as Redis could.
const PRELUDE: &str = "
local ARGV, real = { unpack(ARGV) }, redis.call
local micros = tonumber(table.remove(ARGV))
for _, key in ipairs(KEYS) do
  local expiry = real('HGET', 'expiries', key)
  if expiry and expiry * 1000 <= micros then real('DEL', key) end
end
local redis = { call = function(name, ...)
  if name == 'TIME' then return { (micros - micros % 1e6) / 1e6, micros % 1e6 } end
  if name ~= 'SET' then return real(name, ...) end
  local key, value, unit, expiry = ...
  assert(unit == 'PXAT')
  real('HSET', 'expiries', key, expiry)
  return real('SET', key, value, select(5, ...))
end }
";

#[derive(Clone)]
pub struct Injected(Arc<Mutex<State>>);

struct State {
    connection: redis::Connection,
    hash: Option<String>,
    started: Instant,
    lead_micros: i64,
}

impl Injected {
    /// The server's clock reads [`START`] now, and moves with tokio's.
    pub fn new(server: &Server) -> Self {
        Self(Arc::new(Mutex::new(State {
            connection: server.connect(),
            hash: None,
            started: Instant::now(),
            lead_micros: (START / 1_000) as i64,
        })))
    }

    /// As if in a process of its own.
    pub fn limiter(&self, quota: &str) -> RedisLimiter {
        builder(quota).connection(self.clone()).unwrap()
    }

    /// Moves the server's clock alone.
    pub fn step(&self, millis: i64) {
        self.0.lock().unwrap().lead_micros += 1_000 * millis;
    }
}

impl State {
    fn send(&mut self, command: &Cmd) -> RedisResult<Value> {
        let bytes = |arg| {
            if let Arg::Simple(bytes) = arg {
                bytes
            } else {
                panic!("a cursor")
            }
        };
        let args: Vec<&[u8]> = command.args_iter().map(bytes).collect();
        if args[0] == b"EVAL" {
            let script = [PRELUDE.as_bytes(), args[1]].concat();
            self.hash = cmd("SCRIPT")
                .arg("LOAD")
                .arg(script)
                .query(&mut self.connection)?;
        }
        let hash = self.hash.clone().unwrap_or("0".repeat(40));
        let now = self.lead_micros + self.started.elapsed().as_micros() as i64;
        cmd("EVALSHA")
            .arg(hash)
            .arg(&args[2..])
            .arg(now)
            .query(&mut self.connection)
    }
}

impl ConnectionLike for Injected {
    fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        let result = self.0.lock().unwrap().send(command);
        Box::pin(async {
            // Lets other calls gather, as they would during a round trip.
            tokio::task::yield_now().await;
            result
        })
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

/// A server, and a connection to it whose clock is the paused one.
pub fn paused() -> (Server, Injected) {
    let server = Server::start();
    let connection = Injected::new(&server);
    (server, connection)
}

pub async fn advance(millis: u64) {
    tokio::time::advance(std::time::Duration::from_millis(millis)).await;
}
