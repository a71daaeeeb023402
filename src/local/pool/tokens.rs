//! Drawn tokens, which any thread can take until they expire.
//!
//! Each token leaves once, by a compare-and-swap in [`TokenPool::take`] or by the swap in
//! [`TokenPool::drain`]. [`TokenPool::replace`] removes the old tokens before it moves the expiry, and adds
//! the new ones after, so a token is only ever taken under its own expiry.

use crate::sync::{Acquire, AtomicU64, Relaxed, Release};

/// Tokens that have been paid for and not yet granted. Times are on any one clock.
#[derive(Debug)]
pub struct TokenPool {
    tokens: AtomicU64,
    expires: AtomicU64,
}

impl Default for TokenPool {
    fn default() -> Self {
        Self {
            tokens: AtomicU64::new(0),
            expires: AtomicU64::new(0),
        }
    }
}

impl TokenPool {
    /// Takes `cost` tokens and says how many are left, unless there are too few or they have
    /// expired. A holder whose tokens never expire can pass a `now` of 0, and read no clock.
    #[inline]
    pub fn take(&self, cost: u64, now: u64) -> Option<u64> {
        // Both acquiring loads pair with the addition in `replace`: whoever sees the new tokens
        // sees their expiry.
        let mut held = self.tokens.load(Acquire);
        loop {
            let left = held.checked_sub(cost)?;
            // Pairs with the swap in `replace`: whoever sees the new expiry cannot take old tokens.
            if now >= self.expires.load(Acquire) {
                return None;
            }
            match (self.tokens).compare_exchange_weak(held, left, Acquire, Acquire) {
                Ok(_) => return Some(left),
                Err(seen) => held = seen,
            }
        }
    }

    /// The tokens here, expired or not.
    pub fn held(&self) -> u64 {
        self.tokens.load(Relaxed)
    }

    /// Removes all the tokens, expired or not, for the caller to use or to give back.
    pub fn drain(&self) -> u64 {
        self.tokens.swap(0, Relaxed)
    }

    /// Puts in `tokens` that may be taken before the time `expires`, and returns those that were
    /// here. Calls that give different expiries must not overlap each other; no token is lost if
    /// they do.
    #[must_use]
    pub fn replace(&self, tokens: u64, expires: u64) -> u64 {
        let old = self.drain();
        self.expires.swap(expires, Release);
        self.tokens.fetch_add(tokens, Release);
        old
    }
}
