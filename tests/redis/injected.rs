//! A connection that runs the real script on a real server, at a time that the test chooses.
//!
//! It puts a stand-in for `redis.call` in front of the script, so the crate needs no hook. Its
//! calls block, which lets tokio's paused clock stand still while one is under way.

// The benchmark uses its own part of this.
#![allow(dead_code)]

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use penstock::{Clock, RedisLimiter, RedisLimiterBuilder};
use redis::aio::ConnectionLike;
use redis::{Arg, Cmd, Pipeline, RedisFuture, RedisResult, Script, Value, cmd};
use tokio::time::Instant;

use crate::server::Server;

/// Saturday, 2 January 2027, at midnight UTC, in nanoseconds.
pub const START: u64 = 20_820 * 86_400 * 1_000_000_000;

/// Takes the time from the last argument. Keys expire by that time, as early as Redis could.
/// It also counts the bytes of long strings.
const PRELUDE: &str = "
local ARGV, real = { unpack(ARGV) }, redis.call
local micros = tonumber(table.remove(ARGV))
for _, key in ipairs(KEYS) do
  local expiry = real('HGET', 'expiries', key)
  if expiry and expiry * 1000 <= micros then real('DEL', key) end
end
local function counted(value)
  for _, text in ipairs(type(value) == 'table' and value or { value }) do
    if type(text) == 'string' and #text > 200 then real('HINCRBY', 'expiries', 'bytes', #text) end
  end
  return value
end
local function stand_in(real) return function(name, ...)
  counted({ ... })
  if name == 'TIME' then return { (micros - micros % 1e6) / 1e6, micros % 1e6 } end
  if name == 'PEXPIREAT' then
    -- As if the script had run for a tenth of a second by now.
    local key, expiry = ...
    if expiry * 1000 <= micros + 1e5 then real('DEL', key) end
    return real('HSET', 'expiries', ...)
  end
  if name ~= 'SET' then return counted(real(name, ...)) end
  local key, value, unit, expiry = ...
  assert(unit == 'PXAT')
  real('HSET', 'expiries', key, expiry)
  return real('SET', key, value, select(5, ...))
end end
local redis = { call = stand_in(real), pcall = stand_in(redis.pcall) }
";

#[derive(Clone)]
pub struct Injected(Arc<Mutex<State>>);

struct State {
    connection: redis::Connection,
    /// For each script's hash, that of the script with the prelude.
    hashes: HashMap<Vec<u8>, String>,
    started: Instant,
    lead_micros: i64,
    delay: Duration,
    is_down: bool,
}

impl Injected {
    /// The server's clock reads [`START`] now, and moves with tokio's.
    pub fn new(server: &Server) -> Self {
        Self(Arc::new(Mutex::new(State {
            connection: server.connect(),
            hashes: HashMap::new(),
            started: Instant::now(),
            lead_micros: (START / 1_000) as i64,
            delay: Duration::ZERO,
            is_down: false,
        })))
    }

    /// As if in a process of its own.
    pub fn limiter(&self, quota: &str) -> RedisLimiter {
        self.build(RedisLimiter::builder("test", quota.parse().unwrap()))
    }

    pub fn leased(&self, quota: &str) -> RedisLimiter {
        let builder = RedisLimiter::builder("test", quota.parse().unwrap());
        self.build(builder.leased().lease_clock(Clock::tokio()))
    }

    fn build(&self, builder: RedisLimiterBuilder) -> RedisLimiter {
        builder
            .timeout(Duration::from_secs(60))
            .connection(self.clone())
            .unwrap()
    }

    /// Makes each answer take this long on tokio's clock.
    pub fn delay(&self, millis: u64) {
        self.0.lock().unwrap().delay = Duration::from_millis(millis);
    }

    /// Makes every command fail, or work again.
    pub fn set_down(&self, is_down: bool) {
        self.0.lock().unwrap().is_down = is_down;
    }

    /// The bytes of strings that scripts have read from the server and written to it, if long.
    pub fn bytes_moved(&self) -> u64 {
        let moved = self
            .0
            .lock()
            .unwrap()
            .send(cmd("HGET").arg("expiries").arg("bytes"));
        redis::from_redis_value::<Option<u64>>(moved.unwrap())
            .unwrap()
            .unwrap_or(0)
    }

    /// Moves the server's clock alone.
    pub fn step(&self, millis: i64) {
        self.0.lock().unwrap().lead_micros += 1_000 * millis;
    }
}

impl State {
    fn send(&mut self, command: &Cmd) -> RedisResult<Value> {
        if self.is_down {
            return Err((redis::ErrorKind::Client, "the test has cut Redis off").into());
        }
        let bytes = |arg| {
            if let Arg::Simple(bytes) = arg {
                bytes
            } else {
                panic!("a cursor")
            }
        };
        let args: Vec<&[u8]> = command.args_iter().map(bytes).collect();
        let hash = match args[0] {
            b"EVALSHA" => self.hashes.get(args[1]).cloned().unwrap_or("0".repeat(40)),
            b"EVAL" if args[1].windows(6).any(|word| word == b"'TIME'") => {
                let script = [PRELUDE.as_bytes(), args[1]].concat();
                let hash: String = cmd("SCRIPT")
                    .arg("LOAD")
                    .arg(script)
                    .query(&mut self.connection)?;
                let plain = Script::new(str::from_utf8(args[1]).unwrap());
                self.hashes.insert(plain.get_hash().into(), hash.clone());
                hash
            }
            _ => return command.query(&mut self.connection),
        };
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
        let mut state = self.0.lock().unwrap();
        let (result, delay) = (state.send(command), state.delay);
        Box::pin(async move {
            // Lets other calls gather, as they would during a round trip.
            match delay {
                Duration::ZERO => tokio::task::yield_now().await,
                _ => tokio::time::sleep(delay).await,
            }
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
    tokio::time::advance(Duration::from_millis(millis)).await;
}
