//! The gate for a server that has no adapter.

use std::future::poll_fn;
use std::net::IpAddr;

use bytes::Bytes;
use http::Response;
use http::request::Parts;

use super::admission::Admission;
use super::decide::{Step, decide};
use super::gate::Gate;
use super::head::WithPeer;

/// What to do with a request. The answer of [`Gate::check`].
#[derive(Debug)]
#[must_use]
pub enum Verdict {
    /// Serve it.
    Admit(Admission),
    /// Send this in reply.
    Refuse(Response<Bytes>),
}

impl<L> Gate<L> {
    /// Decides a request from its head and the address of the socket's peer, for a server that
    /// uses neither tower nor actix-web. If the quota has a queue, this waits for the request's turn.
    ///
    /// ```
    /// use std::net::IpAddr;
    ///
    /// use bytes::Bytes;
    /// use http::{Response, request::Parts};
    /// use penstock::http::{Gate, Verdict};
    ///
    /// async fn handle(gate: &Gate, request: &Parts, peer: IpAddr) -> Response<Bytes> {
    ///     let mut admission = match gate.check(request, Some(peer)).await {
    ///         Verdict::Admit(admission) => admission,
    ///         Verdict::Refuse(reply) => return reply,
    ///     };
    ///     let (mut head, body) = Response::new(Bytes::from("hello")).into_parts();
    ///     let headers = admission.finish(&head);
    ///     head.headers.extend(headers);
    ///     Response::from_parts(head, body)
    /// }
    /// ```
    ///
    /// # Cancel safety
    /// Dropping the future while it waits gives up the place in the queue, and takes no tokens.
    pub async fn check(&self, request: &Parts, peer: Option<IpAddr>) -> Verdict {
        // A caller that retries in a loop must not keep the runtime to itself.
        tokio::task::coop::consume_budget().await;
        let head = WithPeer {
            parts: request,
            peer: peer.map(Into::into),
        };
        let (settings, mut admission) = (&self.settings, Admission::default());
        let mut step = decide(settings, &head, &mut admission);
        loop {
            step = match step {
                Step::Pass => return Verdict::Admit(admission),
                Step::Refuse(reply) => return Verdict::Refuse(*reply),
                Step::Wait(mut waiting) => {
                    poll_fn(|context| waiting.poll(settings, context, &head, &mut admission)).await
                }
            };
        }
    }
}

#[cfg(test)]
#[tokio::test]
async fn a_request_without_a_peer_is_told_of_each_feature_that_is_off() {
    let (request, ()) = http::Request::new(()).into_parts();
    let gate = Gate::new(crate::Quota::per_second(1)).unwrap();
    let Verdict::Refuse(reply) = gate.check(&request, None).await else {
        panic!("it has no key");
    };
    let text = str::from_utf8(reply.body()).unwrap();
    assert_eq!(text.contains("feature `axum`"), !cfg!(feature = "axum"));
    assert_eq!(text.contains("feature `tonic`"), !cfg!(feature = "tonic"));
}
