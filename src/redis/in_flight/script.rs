//! The arguments and the reply of `permits.lua`.

use std::time::Duration;

use redis::{Cmd, Script, Value, cmd};

use crate::redis::script::By;
use crate::sync::OnceLock;

const SOURCE: &str = include_str!("permits.lua");

/// What one run of the script does to a key's permits, each of which is known by its number.
#[derive(Default)]
pub(super) struct Changes {
    pub(super) returned: Vec<u64>,
    pub(super) renewed: Vec<u64>,
    pub(super) wanted: Option<u64>,
    /// The `wanted` permit is taken only if fewer than this many are out.
    pub(super) max: u32,
}

impl Changes {
    pub(super) fn command(&self, by: By, name: &[u8], holder: u64, expiry: Duration) -> Cmd {
        static SCRIPT: OnceLock<Script> = OnceLock::new();
        let mut command = cmd(if matches!(by, By::Hash) {
            "EVALSHA"
        } else {
            "EVAL"
        });
        command.arg(match by {
            By::Hash => SCRIPT.get_or_init(|| Script::new(SOURCE)).get_hash(),
            By::Text => SOURCE,
        });
        command
            .arg(1)
            .arg(name)
            .arg(expiry.as_millis() as u64)
            .arg(self.max);
        let wanted = self.wanted.as_slice();
        for (sign, numbers) in [
            (b"-", &*self.returned),
            (b"=", &self.renewed),
            (b"+", wanted),
        ] {
            for number in numbers {
                command.arg([&sign[..], &holder.to_le_bytes(), &number.to_le_bytes()].concat());
            }
        }
        command
    }
}

/// The permits that were out, or `None` if the key holds something else.
pub(super) fn count_in(reply: &Value) -> Option<u32> {
    redis::from_redis_value_ref(reply).ok()
}
