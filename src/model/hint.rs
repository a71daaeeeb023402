//! A hint to the compiler.

/// Marks the branch that calls it as the less likely one.
#[cold]
#[inline]
pub(crate) fn less_likely() {}
