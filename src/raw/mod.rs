//! All the crate's unsafe code, behind safe interfaces. It knows nothing of rates.
//!
//! | File | Job |
//! |---|---|
//! | `slot` | an atomic word that is a number, an owned pointer or a mark |
//! | `array` | one shard's keys and slots, and how a new key takes an idle one's place |
//! | `directory` | which shard serves a hash, and replacing shards while they are read |
//! | `epoch`, `garbage` | freeing what was replaced, once no reader can see it |
//! | `cpu` | the counter, barriers and prefetches |
//! | `cast` | recognising the types of key that are stored as words |
//! | `checked` | lets loom see the uses of plain memory |

#![allow(unsafe_code)]

#[cfg(feature = "std")]
pub(crate) mod array;
#[cfg(feature = "std")]
pub(crate) mod cast;
mod checked;
pub(crate) mod cpu;
pub(crate) mod directory;
#[cfg_attr(not(feature = "std"), path = "epoch_shared.rs")]
pub(crate) mod epoch;
pub(crate) mod garbage;
pub(crate) mod slot;
