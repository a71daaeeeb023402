//! Everything that can be done to a bucket, apart from waiting.
//!
//! Each operation says what it does to bare limits, as they are in a slot, and what it does to an
//! account on the heap, which may also have waiters and a block.

use alloc::boxed::Box;

use super::account::{Mode, OpenAccount};
use super::driver::Operation;
use crate::clock::Timeline;
use crate::model::bucket::Bucket;
use crate::model::decision::{Decision, Denied, Reason, in_registers};
use crate::model::error::Error;
use crate::model::hint::less_likely;
use crate::model::limits::{Limits, NewBalance, Refund};
use crate::model::packed::Work;
use crate::model::quota::Quota;
use crate::model::request::{Request, Reserve, spare};
use crate::model::standing::{Receipt, Standing};

/// Takes a plain call's cost if it fits.
#[derive(Clone, Copy)]
pub(crate) struct Take(pub(crate) u64, pub(crate) Mode);

impl Work for Take {
    type Output = Decision;

    #[inline(always)]
    fn run(&mut self, limits: &mut impl Limits) -> Option<Decision> {
        match limits.take(self.0) {
            Err(denied) if self.1.starts_block(limits.rule(), &denied) => None,
            decision => Some(decision),
        }
    }
}

impl Operation for Take {
    const ONLY_TAKES: bool = true;
    const DECIDES: bool = true;

    #[inline]
    fn on_heap(&mut self, account: &mut OpenAccount<'_>) -> Decision {
        account.take(Request::plain(self.0), self.1)
    }

    #[inline]
    fn writes(&self) -> bool {
        self.0 > 0
    }

    #[inline(always)]
    fn time(&mut self, time: &Timeline) -> u64 {
        time.now()
    }

    #[inline]
    fn denial(decision: &Decision) -> Option<&Denied> {
        decision.as_ref().err()
    }

    #[inline(always)]
    fn doubts(&self, time: &Timeline, _: Option<u64>, denied: &Denied) -> bool {
        time.doubts(denied.is_brief)
    }

    fn for_invalid_quota() -> Decision {
        let reason = Reason::InvalidQuota;
        Err(Denied {
            reason,
            ..Denied::new(None, 0)
        })
    }

    #[inline]
    fn reload(decision: Decision) -> Decision {
        in_registers(decision)
    }
}

/// A [`Take`] for any call, in the background or not.
#[derive(Clone, Copy)]
pub(crate) struct Attempt {
    pub(crate) request: Request,
    pub(crate) mode: Mode,
}

impl Attempt {
    /// Whether it would pass. `None` if the denial starts a block, which needs the heap.
    #[inline(always)]
    pub(crate) fn check(self, limits: &mut impl Limits) -> Option<Result<(), Denied>> {
        let Self { request, mode } = self;
        if let Err(denied) = request.check_reserve(limits) {
            return Some(Err(denied));
        }
        match limits.check(0, request.needs()) {
            Err(denied)
                if request.reserve.is_none() && mode.starts_block(limits.rule(), &denied) =>
            {
                None
            }
            verdict => Some(verdict),
        }
    }
}

impl Work for Attempt {
    type Output = Decision;

    #[inline(always)]
    fn run(&mut self, limits: &mut impl Limits) -> Option<Decision> {
        let Request { cost, reserve } = self.request;
        if reserve.is_none() {
            return Take(cost, self.mode).run(limits);
        }
        less_likely();
        Some(match self.check(limits)? {
            Ok(()) => Ok(limits.debit(cost)),
            Err(denied) => Err(denied),
        })
    }
}

impl Operation for Attempt {
    const ONLY_TAKES: bool = true;
    const DECIDES: bool = true;

    fn on_heap(&mut self, account: &mut OpenAccount<'_>) -> Decision {
        account.take(self.request, self.mode)
    }

    #[inline]
    fn writes(&self) -> bool {
        self.request.cost > 0
    }

    #[inline]
    fn denial(decision: &Decision) -> Option<&Denied> {
        Take::denial(decision)
    }

    fn for_invalid_quota() -> Decision {
        Take::for_invalid_quota()
    }

    #[inline(always)]
    #[expect(
        clippy::map_identity,
        reason = "copying the option whole would keep the request out of registers"
    )]
    fn copied(self) -> Self {
        let Request { cost, reserve } = self.request;
        let request = Request {
            cost,
            reserve: reserve.map(core::convert::identity),
        };
        Self { request, ..self }
    }
}

/// An [`Attempt`] that also reports how the bucket stands after it: always for a denial, and for a
/// grant if `on_grant` is set.
pub(crate) struct Reported<'a> {
    pub(crate) attempt: Attempt,
    pub(crate) standing: &'a mut Standing,
    pub(crate) on_grant: bool,
}

impl Work for Reported<'_> {
    type Output = Decision;

    #[inline(always)]
    fn run(&mut self, limits: &mut impl Limits) -> Option<Decision> {
        let decision = self.attempt.run(limits)?;
        if self.on_grant || decision.is_err() {
            limits.report(0, self.standing);
        }
        Some(decision)
    }
}

impl Operation for Reported<'_> {
    const ONLY_TAKES: bool = true;
    const DECIDES: bool = true;

    fn on_heap(&mut self, account: &mut OpenAccount<'_>) -> Decision {
        let decision = self.attempt.on_heap(account);
        account.report(self.standing);
        decision
    }

    #[inline]
    fn reports(&self) -> bool {
        true
    }

    #[inline]
    fn writes(&self) -> bool {
        self.attempt.writes()
    }

    #[inline]
    fn denial(decision: &Decision) -> Option<&Denied> {
        Take::denial(decision)
    }

    fn for_invalid_quota() -> Decision {
        Take::for_invalid_quota()
    }

    #[inline]
    fn reload(decision: Decision) -> Decision {
        Take::reload(decision)
    }
}

/// Defines an operation that decides nothing, by what it does in a slot and on the heap.
macro_rules! operation {
    (
        $(#[$doc:meta])*
        $name:ident $(<$life:lifetime>)? ($($field:ident: $type:ty)?) -> $output:ty, writes: $writes:literal,
        $(only_takes: $only_takes:literal,)?
        |$limits:ident| $in_slot:expr,
        |$account:ident| $on_heap:expr $(,)?
    ) => {
        $(#[$doc])*
        pub(crate) struct $name $(<$life>)? ($(pub(crate) $type)?);

        impl $(<$life>)? Work for $name $(<$life>)? {
            type Output = $output;

            #[inline(always)]
            fn run(&mut self, $limits: &mut impl Limits) -> Option<$output> {
                let Self($($field)?) = self;
                Some($in_slot)
            }
        }

        impl $(<$life>)? Operation for $name $(<$life>)? {
            $(const ONLY_TAKES: bool = $only_takes;)?

            fn on_heap(&mut self, $account: &mut OpenAccount<'_>) -> $output {
                let Self($($field)?) = self;
                $on_heap
            }

            #[inline]
            fn writes(&self) -> bool {
                $writes
            }
        }
    };
}

operation! {
    /// The whole tokens that could be taken now by a call with this reserve.
    Available(reserve: Reserve) -> u64, writes: false,
    |limits| spare(limits.available(), *reserve),
    |account| account.available(*reserve),
}

operation! {
    /// Overwrites a standing with the bucket's.
    Report<'a>(standing: &'a mut Standing) -> (), writes: false,
    |limits| limits.report(0, standing),
    |account| {
        account.pay_for_adapters(None);
        account.report(standing)
    },
}

operation! {
    /// The quota in force.
    QuotaInForce() -> Quota, writes: false,
    |limits| limits.rule().quota(),
    |account| account.rule.quota(),
}

operation! {
    /// Takes what there is, up to a request's cost, and says how many.
    TakeUpTo(request: Request) -> u64, writes: true,
    only_takes: true,
    |limits| {
        let taken = spare(limits.available(), request.reserve).min(request.cost);
        limits.debit(taken);
        taken
    },
    |account| account.take_up_to(*request),
}

operation! {
    /// Takes tokens, into debt if need be. The error is boxed, so that the result fits a register.
    Charge(tokens: u64) -> Result<(), Box<Error>>, writes: true,
    only_takes: true,
    |limits| {
        let verdict = limits.check_debt(*tokens);
        if verdict.is_ok() {
            limits.debit(*tokens);
        }
        verdict
    },
    |account| account.charge(*tokens),
}

operation! {
    /// Gives tokens back, whenever they were taken.
    Credit(tokens: u64) -> (), writes: true,
    |limits| limits.credit(*tokens),
    |account| account.credit(*tokens),
}

operation! {
    /// Gives back what a grant still costs.
    GiveBack<'a>(refund: Refund<'a>) -> (), writes: true,
    |limits| limits.give_back(refund),
    |account| account.give_back(refund),
}

/// Makes a grant cost `real_cost`, by a charge or a refund.
pub(crate) struct Settle<'a> {
    pub(crate) receipt: &'a Receipt,
    pub(crate) real_cost: u64,
}

impl Settle<'_> {
    /// The tokens to charge, or else the refund.
    fn difference(&self) -> Result<Charge, GiveBack<'_>> {
        let Self { receipt, real_cost } = *self;
        let refund = || GiveBack(Refund::of(receipt, receipt.cost - real_cost));
        (real_cost.checked_sub(receipt.cost).map(Charge)).ok_or_else(refund)
    }
}

impl Work for Settle<'_> {
    type Output = Result<(), Box<Error>>;

    fn run(&mut self, limits: &mut impl Limits) -> Option<Self::Output> {
        match self.difference() {
            Ok(mut charge) => charge.run(limits),
            Err(mut refund) => refund.run(limits).map(Ok),
        }
    }
}

impl Operation for Settle<'_> {
    const SETTLES: bool = true;

    fn on_heap(&mut self, account: &mut OpenAccount<'_>) -> Self::Output {
        match self.difference() {
            Ok(mut charge) => return charge.on_heap(account),
            Err(mut refund) => refund.on_heap(account),
        }
        Ok(())
    }
}

operation! {
    /// Sets one limit's balance.
    SetRemaining(new: NewBalance) -> Result<(), Error>, writes: true,
    |limits| limits.set_remaining(*new),
    |account| account.set_remaining(*new),
}

operation! {
    /// Lifts any block. A bucket that has one is on the heap.
    Unblock() -> (), writes: true,
    |_limits| (),
    |account| account.unblock(),
}

/// Fills the bucket, and lifts any block.
pub(crate) struct Reset();

impl Work for Reset {
    type Output = ();

    fn run(&mut self, limits: &mut impl Limits) -> Option<()> {
        limits.fill();
        Some(())
    }
}

impl Operation for Reset {
    const RESETS: bool = true;

    fn on_heap(&mut self, account: &mut OpenAccount<'_>) {
        account.reset();
    }
}

operation! {
    /// Whether forgetting the bucket would change nothing.
    IsIdle() -> bool, writes: false,
    |limits| limits.spent() == 0,
    |account| !account.has_waiters() && account.bucket.is_idle(account.rule, account.now),
}

operation! {
    /// A copy of the bucket, without its waiters.
    CopyBucket() -> Bucket, writes: false,
    |limits| Bucket::copy_of(limits),
    |account| account.bucket.clone(),
}

/// Runs a closure on the account, which is made for the purpose if the state is packed.
/// `DECIDES` is as in [`Operation`].
pub(crate) struct OnHeap<F, const DECIDES: bool>(pub(crate) F);

impl<R, F: FnMut(&mut OpenAccount<'_>) -> R, const DECIDES: bool> Work for OnHeap<F, DECIDES> {
    type Output = R;

    #[inline(always)]
    fn run(&mut self, _: &mut impl Limits) -> Option<R> {
        None
    }
}

impl<R, F: FnMut(&mut OpenAccount<'_>) -> R, const DECIDES: bool> Operation for OnHeap<F, DECIDES> {
    const DECIDES: bool = DECIDES;

    fn on_heap(&mut self, account: &mut OpenAccount<'_>) -> R {
        self.0(account)
    }
}
