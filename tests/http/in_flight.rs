//! Limits on the requests that a client has in progress.

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use axum::body::Body;
use axum::http::{Request, Response, StatusCode};
use axum::{Extension, Router};
use futures_util::FutureExt;
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use penstock::http::{Charge, ClientKey, Gate, InFlight};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tower::{Layer, ServiceExt, service_fn};

use crate::frameworks::Framework;
use crate::server::*;
use crate::watch::{Events, until};

through_each_framework!(
    a_permit_lasts_until_the_client_leaves,
    a_panic_loses_no_permit,
    each_plan_and_scope_has_its_own_number,
    a_shadowed_limit_reports_and_refuses_nothing,
);

fn gate(quota: &str, most: u32) -> Gate {
    layer(quota).max_in_flight(most).unwrap()
}

async fn send(server: Server, path: &str) -> TcpStream {
    let mut stream = TcpStream::connect(server.0).await.unwrap();
    let request = format!("GET {path} HTTP/1.1\r\nhost: a\r\n\r\n");
    stream.write_all(request.as_bytes()).await.unwrap();
    stream
}

/// A request whose response has begun, and goes on until this is dropped.
async fn download(server: Server) -> TcpStream {
    let (mut stream, mut start) = (send(server, "/endless").await, [0; 12]);
    soon(stream.read_exact(&mut start)).await.unwrap();
    assert_eq!(&start, b"HTTP/1.1 200");
    stream
}

async fn a_permit_lasts_until_the_client_leaves(web: Framework) {
    let gate =
        behind_loopback(gate("1000/day", 2)).per_request(|request| match request.uri().path() {
            "/health" => Charge::exempt(),
            "/endless" => Charge::cost(1).scope("downloads"),
            _ => Charge::cost(1),
        });
    let (gate, events) = Events::of(gate);
    let server = web.start(gate.clone()).await;
    let (first, _second) = (download(server).await, download(server).await);
    let reply = server.get("/").await;
    assert_eq!(
        (reply.status(), reply.header("retry-after")),
        (429, Some("1"))
    );
    assert_eq!(events.take()[2], "denied in-flight 429 0s");
    assert_eq!(
        gate.limiter().available(&gate.address_key(server.0.ip())),
        1_000
    );

    assert_eq!(server.get("/health").await.status(), 200);
    assert_eq!(server.statuses_by(XFF, ["192.0.2.1"]).await, [200]);
    drop(first);
    until(async || server.get("/").await.status() == 200).await;
}

async fn a_panic_loses_no_permit(web: Framework) {
    let server = web.start(gate("1000/day", 1)).await;
    for _ in 0..3 {
        until(async || {
            let mut stream = send(server, "/panic").await;
            !matches!(soon(stream.read(&mut [0])).await, Ok(1))
        })
        .await;
    }
    until(async || server.get("/").await.status() == 200).await;
}

async fn a_shadowed_limit_reports_and_refuses_nothing(web: Framework) {
    let (gate, events) = Events::of(gate("5/day", 1).global().shadow());
    let server = web.start(gate.clone()).await;
    let _download = download(server).await;
    assert_eq!(server.get("/").await.status(), 200);
    assert_eq!(
        events.take(),
        ["admitted 5/day shadow", "shadowed in-flight 429 0s shadow"]
    );
    assert_eq!(gate.limiter().available(&ClientKey::GLOBAL), 4);
}

fn call(
    gate: &Gate,
) -> impl Future<Output = Response<impl http_body::Body<Error: std::fmt::Debug> + Unpin + use<>>> + use<>
{
    let inner = service_fn(|_| async { Ok::<_, Infallible>(Response::new(Body::from("hello"))) });
    gate.layer(inner)
        .oneshot(Request::new(()))
        .map(Result::unwrap)
}

#[tokio::test]
async fn a_permit_ends_with_the_body_even_if_that_is_kept() {
    let gate = gate("1000/day", 1).global();
    let mut body = call(&gate).await.into_body();
    assert_eq!(call(&gate).await.status(), 429);
    while body.frame().await.is_some() {}
    assert_eq!(call(&gate).await.status(), 200);
}

#[tokio::test]
async fn an_error_a_denial_and_a_cancelled_wait_lose_no_permit() {
    let (gate, clock) = timed("1/10s queue 1");
    let gate = gate.global().max_in_flight(1).unwrap();
    let failing = service_fn(|_| async { Err::<Response<()>, _>(io::ErrorKind::BrokenPipe) });
    gate.layer(failing)
        .oneshot(Request::new(()))
        .await
        .unwrap_err();

    let mut waiting = Box::pin(call(&gate));
    assert!(waiting.as_mut().now_or_never().is_none());
    drop(waiting);

    let denied = call(&gate.clone().max_wait(Duration::ZERO)).await;
    assert_eq!(denied.headers()["retry-after"], "10");
    clock.advance(Duration::from_secs(10));
    assert_eq!(call(&gate).await.status(), 200);
}

#[test]
fn a_limit_of_zero_is_an_error() {
    let error = layer("1/s").max_in_flight(0).unwrap_err();
    assert!(error.to_string().contains("valid range"), "{error}");
}

async fn each_plan_and_scope_has_its_own_number(web: Framework) {
    let gate = gate("1000/day", 1).per_request(|request| {
        let charge = Charge::cost(1).key(request.header("user").unwrap_or("pro"));
        match (request.header("user"), request.uri().path()) {
            (_, "/none") => charge.max_in_flight(0),
            (_, "/export") => charge.scope("export").max_in_flight(1),
            (Some("free"), _) => charge,
            (_, "/downgraded") => charge.max_in_flight(2),
            _ => charge.max_in_flight(3),
        }
    });
    let server = web.start(gate).await;
    let _two = (download(server).await, download(server).await);
    assert_eq!(server.get("/downgraded").await.status(), 429);
    // The scope has room, but the gate's own limit applies beside it.
    assert_eq!(server.get("/export").await.status(), 429);
    let _third = download(server).await;
    assert_eq!(server.get("/").await.status(), 429);
    assert_eq!(server.statuses_by("user", ["free"]).await, [200]);
    let reply = server.get("/none").await;
    assert!(reply.status() == 500 && reply.detail().contains("max_in_flight"));
}

#[tokio::test]
async fn a_shadowed_charges_permits_are_its_own() {
    let trial = Charge::cost(1).and(Charge::cost(1).max_in_flight(1).shadow());
    let gate = gate("9/day", 2).global();
    let (gate, events) = Events::of(gate.per_request(move |_| trial.clone()));
    let replies = [call(&gate).await, call(&gate).await, call(&gate).await];
    assert_eq!(replies.each_ref().map(|it| it.status()), [200, 200, 429]);
    assert_eq!(events.take()[3], "shadowed in-flight 429 0s shadow");
}

#[tokio::test]
async fn an_upgraded_connection_counts_while_its_handler_keeps_the_permit() {
    let handler = async |Extension(in_flight): Extension<InFlight>, request: Request<Body>| {
        tokio::spawn(async move {
            let mut socket = TokioIo::new(hyper::upgrade::on(request).await.unwrap());
            while socket.read(&mut [0]).await.is_ok_and(|length| length > 0) {}
            drop(in_flight);
        });
        let headers = [("connection", "upgrade"), ("upgrade", "websocket")];
        (StatusCode::SWITCHING_PROTOCOLS, headers)
    };
    // The handler's one value holds the permits of both gates.
    let app = Router::new().fallback(handler).layer(gate("1000/day", 9));
    let server = Server::of(app.layer(gate("1000/day", 2))).await;
    let open = async || {
        let (mut stream, mut start) = (TcpStream::connect(server.0).await.unwrap(), [0; 12]);
        let request =
            "GET / HTTP/1.1\r\nhost: a\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n";
        stream.write_all(request.as_bytes()).await.unwrap();
        soon(stream.read_exact(&mut start)).await.unwrap();
        (&start == b"HTTP/1.1 101").then_some(stream)
    };
    let mut sockets = Vec::new();
    for _ in 0..5 {
        sockets.extend(open().await);
    }
    assert_eq!(sockets.len(), 2);
    sockets.pop();
    until(async || open().await.is_some()).await;
}
