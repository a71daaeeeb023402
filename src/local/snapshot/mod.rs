//! Saving a limiter's state, and restoring it in another process.
//!
//! `frames` is the file's outer form and `records` what is in it. `usage` turns a bucket into a
//! record and back, and `read` checks a whole file. `save` and `restore` are the limiters' methods.

mod frames;
mod read;
mod records;
mod restore;
mod save;
mod usage;
