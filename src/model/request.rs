//! What a call asks for.

use super::decision::Denied;
use super::limits::Limits;
use super::rule::Rule;

/// The tokens that a background call must leave in every limit, or `None` for a plain call. Calls
/// are served in this order: plain ones first, and then the smaller reserve.
pub(crate) type Reserve = Option<u64>;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    pub(crate) cost: u64,
    pub(crate) reserve: Reserve,
}

impl Request {
    #[inline]
    pub(crate) fn plain(cost: u64) -> Self {
        let reserve = None;
        Self { cost, reserve }
    }

    /// The balance at which it passes. A cost of 0 always does.
    #[inline]
    pub(crate) fn needs(self) -> u64 {
        match self.reserve {
            Some(reserve) if self.cost > 0 => self.cost.saturating_add(reserve),
            _ => self.cost,
        }
    }

    /// Whether some balance would let it pass.
    pub(crate) fn can_fit(self, rule: &Rule) -> bool {
        self.cost <= rule.max_cost() && self.too_small(rule).is_none()
    }

    /// Denies it for good if a limit cannot hold the reserve as well as the cost. A leaky bucket
    /// would otherwise lend both.
    #[inline(always)]
    pub(crate) fn check_reserve(self, limits: &mut impl Limits) -> Result<(), Denied> {
        match self.too_small(limits.rule()) {
            Some(index) => Err(Denied {
                limit: index as u8,
                ..Denied::new(None, limits.available())
            }),
            None => Ok(()),
        }
    }

    #[inline]
    fn too_small(self, rule: &Rule) -> Option<usize> {
        let needs = Some(self.needs()).filter(|&needs| needs > self.cost)?;
        rule.limits().position(|limit| needs > limit.burst())
    }
}

/// What a call with this reserve may take of `available` tokens. `unlimited` has no end of them.
#[inline]
pub(crate) fn spare(available: u64, reserve: Reserve) -> u64 {
    match available {
        u64::MAX => available,
        _ => available.saturating_sub(reserve.unwrap_or(0)),
    }
}
