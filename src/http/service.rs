//! The service: it passes each request on, refuses it, or holds it.

use std::task::{Context, Poll, ready};

use http::response::Parts;
use http::{Request, Response};
use tower_service::Service;

use super::body::ResponseBody;
use super::fields::{Fields, Headers};
use super::future::ResponseFuture;
use super::key::{ClientKey, KeyRef};
use super::layer::{RefundFn, Settings};
use super::reply::{Denial, Reply};
use super::request::{Charge, RequestHead};
use super::store::{Store, Wait};
use crate::account::{Report, Standing};
use crate::decision::Decision;
use crate::store::Lookup;
use crate::sync::Arc;

/// A service behind a [`RateLimitLayer`](super::RateLimitLayer).
///
/// A refusal is a response, so the error type is the inner service's. That service must be `Clone`,
/// since a request that waits takes a clone along.
#[derive(Clone, Debug)]
pub struct RateLimit<S> {
    pub(super) inner: S,
    pub(super) settings: Arc<Settings>,
}

impl<S, In, Out> Service<Request<In>> for RateLimit<S>
where
    S: Service<Request<In>, Response = Response<Out>> + Clone,
{
    type Response = Response<ResponseBody<Out>>;
    type Error = S::Error;
    type Future = ResponseFuture<S, In>;

    #[inline]
    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    #[inline]
    fn call(&mut self, request: Request<In>) -> Self::Future {
        let mut epilogue = Epilogue::default();
        let head = RequestHead::new(&request, &self.settings.keying);
        match self.settings.judge(head, &mut epilogue) {
            Verdict::Pass => ResponseFuture::called(self.inner.call(request), epilogue),
            Verdict::Refuse(reply) => ResponseFuture::refused(reply),
            Verdict::Hold(hold) => {
                // Whatever `poll_ready` reserved, such as a slot of a concurrency limit, is let go,
                // so that one client's queue cannot starve the others.
                self.inner = self.inner.clone();
                let settings = self.settings.clone();
                ResponseFuture::held(hold, settings, self.inner.clone(), request)
            }
        }
    }
}

enum Verdict {
    Pass,
    Refuse(Reply),
    Hold(Box<Hold>),
}

/// A charge with nothing left to choose.
#[derive(Clone, Copy)]
struct Bill<'a> {
    store: &'a Store,
    key: KeyRef<'a>,
    cost: u64,
}

/// A [`Bill`] that outlives its request's head.
struct OwnedBill {
    store: Store,
    key: ClientKey,
    cost: u64,
}

impl From<Bill<'_>> for OwnedBill {
    fn from(Bill { store, key, cost }: Bill<'_>) -> Self {
        let (store, key) = (store.clone(), key.to_key());
        Self { store, key, cost }
    }
}

impl Settings {
    #[inline]
    fn judge(&self, request: RequestHead<'_>, epilogue: &mut Epilogue) -> Verdict {
        match &self.per_request {
            Some(choose) => self.judge_charge(request, &choose(&request), epilogue),
            None => self.judge_charge(request, const { &Charge::cost(1) }, epilogue),
        }
    }

    #[inline(always)]
    fn judge_charge(
        &self,
        request: RequestHead<'_>,
        charge: &Charge,
        epilogue: &mut Epilogue,
    ) -> Verdict {
        let Some(cost) = charge.cost else {
            return Verdict::Pass;
        };
        let key = match request.key(charge.key.as_ref()) {
            Ok(key) => key,
            Err(fault) => return Verdict::Refuse(fault.reply(&request)),
        };
        let store = charge.store.as_ref().unwrap_or(&self.store);
        if self.headers == Headers::None && self.refund_if.is_none() && store.admits(key, cost) {
            return Verdict::Pass;
        }
        self.judge_in_full(request, Bill { store, key, cost }, epilogue)
    }

    #[inline(never)]
    fn judge_in_full(
        &self,
        request: RequestHead<'_>,
        bill: Bill<'_>,
        epilogue: &mut Epilogue,
    ) -> Verdict {
        let mut report = Report::new();
        let Some(decision) = bill.store.decide(bill.key, bill.cost, &mut report) else {
            let bill = OwnedBill::from(bill);
            let wait = bill.store.wait(bill.key.clone(), bill.cost);
            return Verdict::Hold(Box::new(Hold { bill, wait }));
        };
        self.conclude(request, bill, (decision, &report), epilogue)
            .map_or(Verdict::Pass, Verdict::Refuse)
    }

    /// Gives the reply to a denial, or fills in the `epilogue` of a grant.
    #[inline(always)]
    fn conclude(
        &self,
        request: RequestHead<'_>,
        bill: Bill<'_>,
        (decision, report): (Decision, &[Standing]),
        epilogue: &mut Epilogue,
    ) -> Option<Reply> {
        if let Err(denied) = decision {
            let denial = Denial {
                request,
                key: bill.key,
                cost: bill.cost,
                denied,
                report,
            };
            return Some(denial.reply(self));
        }
        epilogue.fields = Fields::new(self.headers, self.name.as_deref(), report, None);
        epilogue.refund = (self.refund_if.clone()).map(|test| Box::new((test, bill.into())));
        None
    }
}

/// The wait of a request that could not be decided at once.
pub(super) struct Hold {
    bill: OwnedBill,
    wait: Wait,
}

impl Hold {
    /// Ends as [`Settings::conclude`] does.
    pub(super) fn poll<B>(
        &mut self,
        context: &mut Context<'_>,
        (settings, request): (&Settings, &Request<B>),
        epilogue: &mut Epilogue,
    ) -> Poll<Option<Reply>> {
        let (decision, report) = ready!(self.wait.poll(context));
        let bill = Bill {
            store: &self.bill.store,
            key: self.bill.key.borrowed(),
            cost: self.bill.cost,
        };
        let request = RequestHead::new(request, &settings.keying);
        Poll::Ready(settings.conclude(request, bill, (decision, &report), epilogue))
    }
}

/// What is left to do when an admitted request has its response.
#[derive(Default)]
pub(super) struct Epilogue {
    fields: Option<Fields>,
    refund: Option<Box<(Arc<RefundFn>, OwnedBill)>>,
}

impl Epilogue {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        self.fields.is_none() && self.refund.is_none()
    }

    pub(super) fn run(&mut self, response: &mut Parts) {
        if let Some((test, bill)) = self.refund.take().as_deref()
            && test(response)
        {
            bill.store.refund(&bill.key, bill.cost);
        }
        if let Some(fields) = self.fields.take() {
            fields.write(&mut response.headers);
        }
    }
}
