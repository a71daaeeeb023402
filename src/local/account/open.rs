//! An account, and what can be done to it apart from waiting.

use alloc::boxed::Box;

use super::queue::Queue;
use super::wakeups::Wakeups;
use crate::clock::Timeline;
use crate::model::bucket::Bucket;
use crate::model::change::Change;
use crate::model::decision::{Decision, Denied, Granted, Reason};
use crate::model::error::Error;
use crate::model::kept::{Kept, KeptCounts};
use crate::model::limits::{Limits, NewBalance, Refund};
use crate::model::request::{Request, Reserve, spare};
use crate::model::rule::{MAX_WIDTH, Rule};
use crate::model::standing::Standing;
use crate::model::time::Now;
use crate::raw::slot::{Rest, SlotMut, Word};
use crate::sync::AtomicU64;

/// What a slot points at when its words cannot hold the state: a queue, a block, a long log, or
/// extreme values.
#[derive(Debug)]
pub(crate) struct Account {
    pub(crate) bucket: Bucket,
    queue: Option<Box<Queue>>,
    /// The latest time at which it was opened. Time never runs back for it.
    seen: u64,
}

/// How a call asks for tokens.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Mode {
    /// It takes what no waiter is in line for. A plain call's denial starts the quota's block.
    Try,
    /// The same, but a denial starts no block, since the caller has not given up yet.
    Quiet,
    /// `Quiet` if the quota has a queue for the caller to wait in, and otherwise `Try`.
    #[cfg(feature = "http")]
    TryOrQueue,
    /// As `Quiet`, but it leaves even spare tokens while there are waiters, so that waits end in
    /// the order in which they began.
    InTurn,
}

impl Mode {
    /// Whether this denial starts a block under `rule`, if none is in force.
    #[inline(always)]
    pub(crate) fn starts_block(self, rule: &Rule, denied: &Denied) -> bool {
        let gives_up = match self {
            Self::Try => rule.can_block,
            #[cfg(feature = "http")]
            Self::TryOrQueue => rule.can_block && rule.queue_size().is_none(),
            Self::Quiet | Self::InTurn => false,
        };
        gives_up && denied.reason == Reason::Exhausted
    }
}

/// An account at one moment.
pub(crate) struct OpenAccount<'a> {
    pub(crate) rule: &'a Rule,
    pub(crate) bucket: &'a mut Bucket,
    pub(super) queue: &'a mut Option<Box<Queue>>,
    pub(crate) now: Now,
    /// The nanoseconds by which the last grant was dated before `now`.
    pub(crate) backdated: u64,
    /// Set by whatever has to be stored.
    pub(crate) changed: bool,
    pub(super) wakeups: &'a mut Wakeups,
}

impl Account {
    pub(crate) fn new(bucket: Bucket, seen: u64) -> Self {
        let queue = None;
        Self {
            bucket,
            queue,
            seen,
        }
    }

    /// Runs `then` on the account in a slot's words, or on a copy if they are packed.
    #[inline]
    pub(crate) fn with<R>(
        slot: SlotMut<'_, Self>,
        rule: &Rule,
        then: impl FnOnce(&mut Self) -> R,
    ) -> R {
        match slot.word.heap() {
            Some(account) => then(account),
            None => then(&mut Self::unpack(&slot, rule)),
        }
    }

    /// The account in a slot's words, which are packed.
    #[inline]
    pub(crate) fn unpack(slot: &SlotMut<'_, Self>, rule: &Rule) -> Self {
        let mut words = [slot.word.seen().packed().unwrap_or(0); MAX_WIDTH];
        slot.rest.read(&mut words[1..]);
        Self::new(Bucket::unpack(rule, &mut words), 0)
    }

    /// Writes a slot's further words and gives its first, if they can hold all of the account.
    #[inline]
    pub(crate) fn pack(&self, rule: &Rule, now: Now, rest: &[AtomicU64]) -> Option<Word<Self>> {
        store(rule, rest, |words| {
            self.queue.is_none() && self.bucket.pack(rule, now, words)
        })
    }

    /// The first word of a slot that holds `bucket`. It writes the slot's further words.
    pub(crate) fn word_for(
        bucket: Bucket,
        rule: &Rule,
        now: Now,
        rest: &[AtomicU64],
    ) -> Word<Self> {
        let packed = store(rule, rest, |words| bucket.pack(rule, now, words));
        packed.unwrap_or_else(|| Word::boxed(Self::new(bucket, now.mono)))
    }

    /// The first word of a slot that holds a full bucket, and whose further words are all 0.
    #[inline]
    pub(crate) fn full_word(rule: &Rule, now: Now, rest: &[AtomicU64]) -> Word<Self> {
        match rule.width().is_some_and(|width| width <= 1 + rest.len()) {
            true => Word::packed(0),
            false => Word::boxed(Self::new(Bucket::full(rule, now), now.mono)),
        }
    }

    /// The moment `mono`, or the latest one seen.
    #[inline]
    pub(crate) fn advance(&mut self, time: &Timeline, mono: u64, with_wall: bool) -> Now {
        self.seen = self.seen.max(mono);
        time.moment(self.seen, with_wall)
    }

    #[inline]
    pub(crate) fn open<'a>(
        &'a mut self,
        rule: &'a Rule,
        now: Now,
        wakeups: &'a mut Wakeups,
    ) -> OpenAccount<'a> {
        OpenAccount {
            rule,
            bucket: &mut self.bucket,
            queue: &mut self.queue,
            now,
            backdated: 0,
            changed: false,
            wakeups,
        }
    }

    /// The first word for a slot's state under the new rule of `change`, and the counts to keep in
    /// place of `kept`. It writes `new_rest` too. Every waiter is woken, since its cost may no
    /// longer fit.
    pub(crate) fn convert(
        slot: SlotMut<'_, Self>,
        kept: &[Kept],
        change: &mut Change<'_>,
        new_rest: &[AtomicU64],
        time: &Timeline,
        wakeups: &mut Wakeups,
    ) -> (Word<Self>, KeptCounts) {
        Self::with(slot, change.old_rule(), |account| {
            let now = account.advance(time, time.now_exact(), true);
            let kept = change.apply(&mut account.bucket, kept, now);
            if let Some(queue) = &mut account.queue {
                queue.restart(now.mono);
                queue.wake_all(wakeups);
            }
            let word = account
                .pack(change.new_rule(), now, new_rest)
                .unwrap_or_else(|| {
                    let empty = Self::new(Bucket::new(Default::default()), 0);
                    Word::boxed(core::mem::replace(account, empty))
                });
            (word, kept)
        })
    }
}

/// Writes a slot's further words and gives its first, if it has room for what `write` makes.
#[inline]
fn store(
    rule: &Rule,
    rest: &[AtomicU64],
    write: impl FnOnce(&mut [u64]) -> bool,
) -> Option<Word<Account>> {
    let width = rule.width().filter(|&width| width <= 1 + rest.len())?;
    let mut words = [0; MAX_WIDTH];
    write(&mut words[..width]).then(|| {
        rest.write(&words[1..width]);
        Word::packed(words[0])
    })
}

impl OpenAccount<'_> {
    /// The tokens that are in line ahead of a new call with this reserve.
    #[inline]
    pub(crate) fn queued(&self, reserve: Reserve) -> u64 {
        self.queue.as_ref().map_or(0, |queue| queue.tokens(reserve))
    }

    pub(crate) fn has_waiters(&self) -> bool {
        self.queue.as_ref().is_some_and(|queue| !queue.is_vacant())
    }

    pub(crate) fn available(&mut self, reserve: Reserve) -> u64 {
        self.pay_for_adapters(None);
        spare(self.bucket.available(self.rule, self.now), reserve)
            .saturating_sub(self.queued(reserve))
    }

    /// Whether `request` fits now, once `ahead` tokens have gone to others.
    #[inline]
    pub(super) fn fits(&mut self, ahead: u64, request: Request) -> Result<(), Denied> {
        request.check_reserve(&mut self.bucket.limits(self.rule, self.now))?;
        self.bucket
            .check(self.rule, self.now, ahead, request.needs())
    }

    /// Whether `request` fits now without delaying a waiter ahead of it. Takes nothing for the caller.
    #[inline]
    pub(crate) fn check(&mut self, request: Request, mode: Mode) -> Result<(), Denied> {
        if self.queue.is_some() {
            self.pay_for_adapters(None);
        }
        match self.fits(self.queued(request.reserve), request) {
            Err(denied) if self.queue.is_some() || self.rule.can_block => {
                Err(self.deny(denied, request, mode))
            }
            verdict => verdict,
        }
    }

    #[inline(never)]
    fn deny(&mut self, mut denied: Denied, request: Request, mode: Mode) -> Denied {
        if request.reserve.is_none() && mode.starts_block(self.rule, &denied) {
            let ahead = self.queued(None);
            let nanos = (self.bucket).block_for_denial(self.rule, self.now, ahead, request.cost);
            self.block(nanos);
            denied = self.fits(ahead, request).err().unwrap_or(denied);
        }
        self.behind_queue(denied, request)
    }

    #[inline]
    pub(crate) fn take(&mut self, request: Request, mode: Mode) -> Decision {
        self.check(request, mode)?;
        match self.queue.is_some() {
            true => self.take_beside_queue(request, mode),
            false => Ok(self.debit(request.cost)),
        }
    }

    #[inline]
    pub(super) fn debit(&mut self, cost: u64) -> Granted {
        if let Some(queue) = self.queue {
            queue.forecast = None;
        }
        let mut granted = self.debit_at(self.now, cost);
        granted.remaining = granted.remaining.saturating_sub(self.queued(None));
        granted
    }

    #[inline]
    pub(super) fn debit_at(&mut self, date: Now, cost: u64) -> Granted {
        self.changed |= cost > 0;
        self.bucket.debit(self.rule, self.now, date, cost)
    }

    pub(crate) fn take_up_to(&mut self, request: Request) -> u64 {
        let taken = request.cost.min(self.available(request.reserve));
        self.debit(taken);
        taken
    }

    pub(crate) fn charge(&mut self, tokens: u64) -> Result<(), Box<Error>> {
        self.bucket.limits(self.rule, self.now).check_debt(tokens)?;
        self.debit(tokens);
        Ok(())
    }

    pub(crate) fn credit(&mut self, tokens: u64) {
        self.bucket.limits(self.rule, self.now).credit(tokens);
        self.adjusted();
    }

    pub(crate) fn give_back(&mut self, refund: &Refund<'_>) {
        self.bucket.limits(self.rule, self.now).give_back(refund);
        self.adjusted();
    }

    pub(crate) fn set_remaining(&mut self, new: NewBalance) -> Result<(), Error> {
        self.bucket.limits(self.rule, self.now).set_remaining(new)?;
        self.adjusted();
        Ok(())
    }

    pub(crate) fn unblock(&mut self) {
        if self.bucket.blocked_for(self.now) > 0 {
            self.bucket.blocked_until = 0;
            self.adjusted();
        }
    }

    pub(crate) fn reset(&mut self) {
        *self.bucket = Bucket::full(self.rule, self.now);
        self.adjusted();
    }

    /// Blocks it for `nanos` from now, unless it is blocked for longer.
    pub(crate) fn block(&mut self, nanos: u64) {
        if nanos > self.bucket.blocked_for(self.now) {
            self.bucket.blocked_until = self.now.mono.saturating_add(nanos);
            self.adjusted();
        }
    }

    /// After a change from outside the line: its head may be due at another time, but not before now.
    pub(crate) fn adjusted(&mut self) {
        self.changed = true;
        if let Some(queue) = self.queue {
            queue.restart(self.now.mono);
            queue.wake_head(self.wakeups);
        }
    }

    /// Overwrites `standing` with how the bucket stands.
    pub(crate) fn report(&mut self, standing: &mut Standing) {
        let ahead = self.queued(None);
        self.bucket.report(self.rule, self.now, ahead, standing);
        standing.backdated = self.backdated;
    }
}
