//! Compiles the samples in the page that needs this package's dependencies.

#[cfg(doctest)]
#[doc = include_str!("../../docs/redis.md")]
struct Page;
