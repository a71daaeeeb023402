//! Compiles the samples in the pages that need this package's dependencies.

#[cfg(doctest)]
mod pages {
    #[doc = include_str!("../../docs/http.md")]
    struct Http;
}
