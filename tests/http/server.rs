//! A server behind a layer, and a client for it.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::{ConnectInfo, Path};
use axum::http::{Request, Response, StatusCode};
use axum::routing::any;
use futures_util::FutureExt;
use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use penstock::http::{ClientKey, RateLimitLayer, TrustedProxies};
use penstock::{KeyedLimiter, MockClock};
use tokio::net::{TcpListener, TcpStream};
use tower::{Layer, ServiceExt, service_fn};

pub const XFF: &str = "x-forwarded-for";

pub fn limiter(quota: &str, clock: &MockClock) -> KeyedLimiter<ClientKey> {
    let builder = KeyedLimiter::builder(quota.parse().unwrap());
    builder.clock(clock.clone()).build().unwrap()
}

pub fn timed(quota: &str) -> (RateLimitLayer, MockClock) {
    let clock = MockClock::new();
    (RateLimitLayer::with_limiter(limiter(quota, &clock)), clock)
}

/// A layer for which time stands still.
pub fn layer(quota: &str) -> RateLimitLayer {
    timed(quota).0
}

pub fn behind_loopback(layer: RateLimitLayer) -> RateLimitLayer {
    layer.trusted_proxies(TrustedProxies::ranges(["127.0.0.1"]).unwrap())
}

/// `/status/N` answers with that status, and every other path with "hello".
pub fn routes() -> Router {
    let status = |Path(code)| async move { StatusCode::from_u16(code).unwrap() };
    Router::new()
        .route("/status/{code}", any(status))
        .route("/{*path}", any(|| async { "hello" }))
        .route("/", any(|| async { "hello" }))
}

pub async fn listen() -> (TcpListener, Server) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let server = Server(listener.local_addr().unwrap());
    (listener, server)
}

#[derive(Clone, Copy)]
pub struct Server(pub SocketAddr);

impl Server {
    pub async fn start<L: Clone + Send + Sync + 'static>(layer: RateLimitLayer<L>) -> Self {
        Self::of(routes().layer(layer)).await
    }

    pub async fn of(app: Router) -> Self {
        let (listener, server) = listen().await;
        let app = app.into_make_service_with_connect_info::<SocketAddr>();
        tokio::spawn(axum::serve(listener, app).into_future());
        server
    }

    /// One request, on a connection of its own.
    pub async fn send(self, path: &str, headers: &[(&str, &str)]) -> Reply {
        let stream = TokioIo::new(TcpStream::connect(self.0).await.unwrap());
        let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await.unwrap();
        tokio::spawn(connection);
        let mut request = Request::get(path).header("host", "localhost");
        for &(name, value) in headers {
            request = request.header(name, value.as_bytes());
        }
        let response = sender.send_request(request.body(Body::empty()).unwrap());
        let (parts, body) = soon(response).await.unwrap().into_parts();
        let body = body.collect().await.unwrap().to_bytes();
        Reply(Response::from_parts(parts, body))
    }

    pub async fn get(self, path: &str) -> Reply {
        self.send(path, &[]).await
    }

    /// The statuses of requests to these paths, in turn.
    pub async fn statuses<const N: usize>(self, paths: [&str; N]) -> [u16; N] {
        let mut statuses = [0; N];
        for (status, path) in statuses.iter_mut().zip(paths) {
            *status = self.get(path).await.status();
        }
        statuses
    }

    /// The statuses of requests with these values of one header, in turn.
    pub async fn statuses_by<const N: usize>(self, header: &str, values: [&str; N]) -> [u16; N] {
        let mut statuses = [0; N];
        for (status, value) in statuses.iter_mut().zip(values) {
            *status = self.send("/", &[(header, value)]).await.status();
        }
        statuses
    }
}

pub struct Reply(pub Response<Bytes>);

impl Reply {
    pub fn status(&self) -> u16 {
        self.0.status().as_u16()
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        Some(self.0.headers().get(name)?.to_str().unwrap())
    }

    pub fn json(&self) -> serde_json::Value {
        serde_json::from_slice(self.0.body()).unwrap()
    }

    pub fn detail(&self) -> String {
        self.json()["detail"].as_str().unwrap().to_owned()
    }

    /// A structured-field list, over all its lines, with each item as `name: key=value ...`.
    /// `RateLimit` must repeat `r` and `t` as `a` and `w`, which are then left out.
    pub fn items(&self, name: &str) -> Vec<String> {
        let lines = self.0.headers().get_all(name).iter();
        let lines: Vec<_> = lines.map(|line| line.to_str().unwrap()).collect();
        let list: sfv::List = sfv::Parser::new(&lines.join(", ")).parse().unwrap();
        let describe = |entry| {
            let sfv::ListEntry::Item(mut item) = entry else {
                panic!("an inner list in {lines:?}");
            };
            for (older, newer) in [("r", "a"), ("t", "w")]
                .iter()
                .filter(|_| name == "ratelimit")
            {
                let repeated = item.params.shift_remove(*newer);
                assert_eq!(repeated.as_ref(), item.params.get(*older), "{lines:?}");
            }
            let mut text = format!("{}:", item.bare_item.as_string().unwrap().as_str());
            for (key, value) in item.params {
                text += &format!(" {}={}", key.as_str(), value.as_integer().unwrap());
            }
            text
        };
        list.into_iter().map(describe).collect()
    }
}

/// The status of a request from a peer that loopback cannot play.
pub fn status_from(layer: &RateLimitLayer, peer: Option<&str>, headers: &[(&str, &[u8])]) -> u16 {
    let mut request = Request::builder();
    if let Some(peer) = peer {
        request = request.extension(ConnectInfo::<SocketAddr>(peer.parse().unwrap()));
    }
    for &(name, value) in headers {
        request = request.header(name, value);
    }
    let inner = service_fn(|_| async { Ok::<_, Infallible>(Response::new(())) });
    let response = layer.layer(inner).oneshot(request.body(()).unwrap());
    response.now_or_never().unwrap().unwrap().status().as_u16()
}

/// Fails instead of hanging.
pub async fn soon<T>(future: impl Future<Output = T>) -> T {
    let result = tokio::time::timeout(Duration::from_secs(30), future).await;
    result.expect("it should have happened by now")
}
