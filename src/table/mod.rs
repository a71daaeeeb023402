//! A hash table of keys that cleans itself and keeps to a cap. It does not know what a slot holds.
//!
//! The table starts with no shard. Shards split as they grow and join as they shrink, so none has
//! more than a few thousand keys, and no step of upkeep takes longer than one shard does.
//!
//! | File | Job |
//! |---|---|
//! | `key` | the forms in which keys are stored |
//! | `contents` | what the table needs to be told about its slots |
//! | `lookup` | the table itself, and finding a known key, which takes no lock |
//! | `probe` | a key with its hash, for the calls that lock |
//! | `locked` | a locked shard: adding a key, and changing its rule |
//! | `reuse` | a new key in the place of an idle one, with no lock but its chunk's |
//! | `side` | what a shard knows of its entries that no decision reads |
//! | `counts` | the keys held, against the cap |
//! | `rebuild` | replacing a shard, to grow, shrink, split or join it or to change its rule |
//! | `sweep` | dropping keys that are idle |
//! | `grace` | which idle keys a shard drops when it has to grow |
//! | `cap` | dropping the least-spent keys when the table is full |

mod cap;
mod contents;
mod counts;
mod grace;
mod key;
mod locked;
mod lookup;
mod probe;
mod rebuild;
mod reuse;
mod side;
mod sweep;

pub(crate) use contents::{
    Contents, Converted, Entry, KeyState, Loss, Reused, Shard, Sighting, Spending, Vacancy,
};
pub(crate) use counts::Reservation;
#[cfg(feature = "snapshot")]
pub(crate) use key::is_well_known;
pub use key::{Key, Lookup};
pub(crate) use locked::{Arrival, Locked};
pub use lookup::Stats;
pub(crate) use lookup::{Found, Search, StoredKey, Table};
pub(crate) use probe::Probe;
