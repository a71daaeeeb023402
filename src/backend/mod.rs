//! What the HTTP gate needs of a limiter.
