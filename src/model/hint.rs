//! A hint to the compiler.

/// Marks the branch that calls it as the less likely one.
#[cold]
#[inline]
pub(crate) fn less_likely() {}

/// Gives `value` on a branch that is rare, and keeps the work of making it there.
#[inline(always)]
pub(crate) fn apart<T>(value: T) -> T {
    less_likely();
    core::hint::black_box(());
    value
}
