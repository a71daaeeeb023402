//! Compiles the samples in the pages that need this package's dependencies.

#[cfg(doctest)]
#[doc = include_str!("../../docs/redis.md")]
struct Use;
