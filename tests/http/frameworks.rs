//! The same routes behind a gate in each framework, so that one test runs through them all.
//!
//! | Path | Reply |
//! |---|---|
//! | `/status/N` | that status |
//! | `/settle/N` | the keys of the request's grants, after settling the first at N |
//! | `/endless` | a body that never ends |
//! | `/panic` | none |
//! | any other | `hello` |
//!
//! A layer in front attaches a [`User`] to each request that has the header `user`.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::Response;
use futures_util::stream::{self, BoxStream, StreamExt};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use penstock::http::{Gate, Grants, Store, Verdict};
use tower::util::MapRequestLayer;

use crate::server::{Server, listen};

/// Makes a test in each framework of each `async fn(Framework)` named.
macro_rules! through_each_framework {
    ($($test:ident),* $(,)?) => {
        through_each_framework!(@one through_axum, Axum, $($test)*);
        through_each_framework!(@one through_actix, Actix, $($test)*);
        through_each_framework!(@one through_check, Bare, $($test)*);
    };
    (@one $module:ident, $framework:ident, $($test:ident)*) => {
        mod $module {$(
            #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn $test() {
                super::$test(crate::frameworks::Framework::$framework).await;
            }
        )*}
    };
}

#[derive(Clone, Copy, Debug)]
pub enum Framework {
    Axum,
    Actix,
    /// hyper without tower, through `Gate::check`.
    Bare,
}

#[derive(Clone)]
pub struct User(pub String);

impl Framework {
    pub async fn start<L>(self, gate: Gate<L>) -> Server {
        match self {
            Self::Axum => axum(gate.erase()).await,
            Self::Actix => actix(gate.erase()),
            Self::Bare => bare(gate.erase()).await,
        }
    }
}

enum Content {
    Text(String),
    Endless(BoxStream<'static, Result<Bytes, Infallible>>),
}

fn route(path: &str, grants: Option<&Grants>) -> (u16, Content) {
    match path[1..].split_once('/').unwrap_or((&path[1..], "")) {
        ("status", code) => (code.parse().unwrap(), Content::Text(String::new())),
        ("settle", cost) => {
            let grants = grants.unwrap();
            let settled = grants.first().map(|it| it.settle(cost.parse().unwrap()));
            let keys: Vec<_> = grants.iter().map(|it| it.key().to_string()).collect();
            let status = settled.map_or(200, |result| result.map_or(422, |()| 200));
            (status, Content::Text(keys.join(", ")))
        }
        ("endless", _) => {
            let chunks = stream::repeat(()).then(async |()| {
                tokio::time::sleep(Duration::from_millis(2)).await;
                Ok(Bytes::from_static(b"more"))
            });
            (200, Content::Endless(chunks.boxed()))
        }
        // Unlike `panic!`, this prints nothing.
        ("panic", _) => std::panic::resume_unwind(Box::new("the handler fails")),
        _ => (200, Content::Text("hello".into())),
    }
}

fn respond((status, content): (u16, Content)) -> Response<Body> {
    let body = match content {
        Content::Text(text) => Body::from(text),
        Content::Endless(chunks) => Body::from_stream(chunks),
    };
    Response::builder().status(status).body(body).unwrap()
}

fn authenticate<B>(mut request: Request<B>) -> Request<B> {
    if let Some(name) = request.headers().get("user") {
        let user = User(name.to_str().unwrap().into());
        request.extensions_mut().insert(user);
    }
    request
}

async fn axum(gate: Gate<Store>) -> Server {
    let handler =
        async |request: Request| respond(route(request.uri().path(), request.extensions().get()));
    let app = Router::new().fallback(handler).layer(gate);
    Server::of(app.layer(MapRequestLayer::new(authenticate::<Body>))).await
}

fn actix(gate: Gate<Store>) -> Server {
    use actix_web::dev::Service;
    use actix_web::{App, HttpMessage, HttpRequest, HttpResponse, HttpServer, web};

    async fn handler(request: HttpRequest) -> HttpResponse {
        let (status, content) = route(request.path(), request.extensions().get());
        let mut response = HttpResponse::build(status.try_into().unwrap());
        match content {
            Content::Text(text) => response.body(text),
            Content::Endless(chunks) => response.streaming(chunks),
        }
    }
    let app = move || {
        let app = App::new().default_service(web::to(handler));
        app.wrap(gate.clone()).wrap_fn(|request, service| {
            if let Some(name) = request.headers().get("user") {
                let user = User(name.to_str().unwrap().into());
                request.extensions_mut().insert(user);
            }
            service.call(request)
        })
    };
    let server = HttpServer::new(app).workers(2).disable_signals();
    let server = server
        .h1_allow_half_closed(false)
        .bind("127.0.0.1:0")
        .unwrap();
    let address = server.addrs()[0];
    tokio::spawn(server.run());
    Server(address)
}

async fn bare(gate: Gate<Store>) -> Server {
    async fn serve(
        gate: Gate<Store>,
        request: Request<Incoming>,
        peer: SocketAddr,
    ) -> Result<Response<Body>, Infallible> {
        let (head, _body) = authenticate(request).into_parts();
        let mut admission = match gate.check(&head, Some(peer.ip())).await {
            Verdict::Admit(admission) => admission,
            Verdict::Refuse(reply) => return Ok(reply.map(Body::from)),
        };
        let response = respond(route(head.uri.path(), Some(&admission.grants())));
        let (mut head, body) = response.into_parts();
        let headers = admission.finish(&head);
        head.headers.extend(headers);
        let body = body.map_frame(move |frame| {
            let _in_flight = &admission;
            frame
        });
        Ok(Response::from_parts(head, Body::new(body)))
    }
    let (listener, server) = listen().await;
    tokio::spawn(async move {
        while let Ok((stream, peer)) = listener.accept().await {
            let gate = gate.clone();
            let service =
                hyper::service::service_fn(move |request| serve(gate.clone(), request, peer));
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
        }
    });
    server
}
