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
use super::store::{Outcome, Store, Wait};
#[cfg(feature = "redis")]
use super::{request::Fault, shared::WhenDown};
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
        let settings = &*self.settings;
        if settings.admits_plainly(&request) {
            return ResponseFuture::called(self.inner.call(request), Epilogue::default());
        }
        let mut epilogue = Epilogue::default();
        match settings.judge(RequestHead::new(&request, &settings.keying), &mut epilogue) {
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
    /// The shortcut for a layer with no closure to call and no header to write. If it does not
    /// admit, nothing was taken.
    #[inline(always)]
    fn admits_plainly<B>(&self, request: &Request<B>) -> bool {
        self.headers == Headers::None
            && self.per_request.is_none()
            && self.refund_if.is_none()
            && (RequestHead::new(request, &self.keying).key(None, &self.store))
                .is_ok_and(|key| self.store.admits(key, 1))
    }

    fn judge(&self, request: RequestHead<'_>, epilogue: &mut Epilogue) -> Verdict {
        let chosen = self.per_request.as_ref().map(|choose| choose(&request));
        let charge = chosen.as_ref().unwrap_or(const { &Charge::cost(1) });
        let Some(cost) = charge.cost else {
            return Verdict::Pass;
        };
        let store = charge.store.as_ref().unwrap_or(&self.store);
        let key = match request.key(charge.key.as_ref(), store) {
            Ok(key) => key,
            Err(fault) => return Verdict::Refuse(fault.reply(&request)),
        };
        let bill = Bill { store, key, cost };
        let mut outcome = Outcome::default();
        if !store.decide(key, cost, &mut outcome) {
            let bill = OwnedBill::from(bill);
            let wait = store.wait(bill.key.clone(), cost);
            return Verdict::Hold(Box::new(Hold { bill, wait }));
        }
        self.conclude(request, bill, &outcome, epilogue)
            .map_or(Verdict::Pass, Verdict::Refuse)
    }

    /// Gives the reply to a denial, or fills in the `epilogue` of a grant.
    #[inline(always)]
    fn conclude(
        &self,
        request: RequestHead<'_>,
        bill: Bill<'_>,
        Outcome { denied, report }: &Outcome,
        epilogue: &mut Epilogue,
    ) -> Option<Reply> {
        if let Some(denied) = *denied {
            let denial = Denial {
                request,
                key: bill.key,
                cost: bill.cost,
                denied,
                report,
            };
            return Some(denial.reply(self));
        }
        (epilogue.fields).fill(self.headers, self.name.as_deref(), report, None);
        if let Some(test) = &self.refund_if {
            epilogue.refund = Some(Box::new((test.clone(), bill.into())));
        }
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
        let head = || RequestHead::new(request, &settings.keying);
        #[cfg_attr(not(feature = "redis"), allow(clippy::infallible_destructuring_match))]
        let outcome = match ready!(self.wait.poll(context)) {
            Ok(outcome) => outcome,
            #[cfg(feature = "redis")]
            Err(WhenDown::Allow) => return Poll::Ready(None),
            #[cfg(feature = "redis")]
            Err(WhenDown::Deny) => return Poll::Ready(Some(Fault::StoreDown.reply(&head()))),
            #[cfg(feature = "redis")]
            Err(WhenDown::Local) => {
                // The bill moves to the fallback, so that a refund goes where the cost was taken.
                let OwnedBill { store, key, cost } = &mut self.bill;
                store.shared = None;
                let mut outcome = Outcome::default();
                if !store.decide(key.borrowed(), *cost, &mut outcome) {
                    self.wait = store.wait(key.clone(), *cost);
                    return self.poll(context, (settings, request), epilogue);
                }
                outcome
            }
        };
        let bill = Bill {
            store: &self.bill.store,
            key: self.bill.key.borrowed(),
            cost: self.bill.cost,
        };
        Poll::Ready(settings.conclude(head(), bill, &outcome, epilogue))
    }
}

/// What is left to do when an admitted request has its response.
#[derive(Default)]
pub(super) struct Epilogue {
    fields: Fields,
    refund: Option<Box<(Arc<RefundFn>, OwnedBill)>>,
}

impl Epilogue {
    #[inline(always)]
    pub(super) fn is_empty(&self) -> bool {
        matches!(self.fields, Fields::None) && self.refund.is_none()
    }

    pub(super) fn run(&mut self, response: &mut Parts) {
        if let Some((test, bill)) = self.refund.take().as_deref()
            && test(response)
        {
            bill.store.refund(&bill.key, bill.cost);
        }
        self.fields.write(&mut response.headers);
    }
}
