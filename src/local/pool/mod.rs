//! Tokens that are drawn from a shared bucket ahead of the calls that will use them.
//!
//! A stripe of a `Limiter` and a lease on Redis both work this way. They share the rule for how
//! many tokens to draw at once (`size`), and the place where drawn tokens wait (`tokens`).

// Not every set of features has a user for each part.
#![allow(dead_code, unused_imports)]

mod size;
mod tokens;

pub(crate) use size::{BALANCE_SHARE, affordable, largest_draw, wanted};
pub use tokens::TokenPool;
