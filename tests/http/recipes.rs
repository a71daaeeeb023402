//! The recipes of the HTTP pages, with the requests that each is meant for.

use std::sync::mpsc;
use std::time::Duration;

use axum::http::{HeaderName, HeaderValue, Request};
use penstock::http::TrustedProxies;
use tower::ServiceExt;
use tower_http::cors::CorsLayer;

use crate::frameworks::Framework;
use crate::server::*;

through_each_framework!(a_login_allows_five_failures_in_any_15_minutes);

/// The key that is charged for a request from `peer`.
fn client(proxies: &TrustedProxies, peer: &str, headers: &[(&str, &[u8])]) -> String {
    let (sender, keys) = mpsc::channel();
    let gate = layer("1/s").trusted_proxies(proxies.clone());
    let gate = gate.on_decision(move |event| sender.send(event.key().unwrap()).unwrap());
    assert_eq!(status_from(&gate, Some(peer), headers), 200);
    keys.recv().unwrap().to_string()
}

const CLIENT: &str = "203.0.113.7";
/// What a client sends to pass for another, and the front end leaves in place.
const FORGED: (&str, &[u8]) = (XFF, b"192.0.2.1");

#[test]
fn behind_an_aws_load_balancer() {
    let aws = TrustedProxies::ranges(["10.0.0.0/16"]).unwrap();
    for (line, expected) in [
        ("192.0.2.1, 203.0.113.7", CLIENT),
        ("10.0.0.9, 203.0.113.7:8080", CLIENT),
        ("[2001:db8::1]:8080", "2001:db8::"),
    ] {
        assert_eq!(
            client(&aws, "10.0.3.4:1", &[(XFF, line.as_bytes())]),
            expected
        );
    }
    assert_eq!(client(&aws, "203.0.113.7:1", &[FORGED]), CLIENT);
}

#[test]
fn behind_googles_load_balancer() {
    let google = TrustedProxies::hops(2);
    for line in [
        "203.0.113.7,198.51.100.1",
        "192.0.2.1,203.0.113.7,198.51.100.1",
    ] {
        assert_eq!(
            client(&google, "198.51.100.77:1", &[(XFF, line.as_bytes())]),
            CLIENT
        );
    }
}

#[test]
fn behind_cloudflare() {
    let published = "198.51.100.0/24\r\n2001:db8:cf::/48\r\n";
    let cloudflare = TrustedProxies::ranges([published]).unwrap();
    let cloudflare = cloudflare.header("CF-Connecting-IP").unwrap();
    let headers = [FORGED, ("cf-connecting-ip", CLIENT.as_bytes())];
    for peer in ["198.51.100.1:1", "[2001:db8:cf::1]:1"] {
        assert_eq!(client(&cloudflare, peer, &headers), CLIENT);
    }
    assert_eq!(client(&cloudflare, "192.0.2.9:1", &headers), "192.0.2.9");
}

#[test]
fn behind_cloudfront() {
    let cloudfront = TrustedProxies::hops(1)
        .header("CloudFront-Viewer-Address")
        .unwrap();
    for (viewer, expected) in [
        ("203.0.113.7:50123", CLIENT),
        ("2001:db8:a:1:2:3:4:5:50123", "2001:db8:a::"),
    ] {
        let headers = [FORGED, ("cloudfront-viewer-address", viewer.as_bytes())];
        assert_eq!(client(&cloudfront, "198.51.100.1:1", &headers), expected);
    }
}

#[tokio::test]
async fn a_browser_can_read_a_denial_and_its_preflights_are_free() {
    const ORIGIN: &str = "https://app.example";
    let exposed = ["retry-after", "ratelimit", "ratelimit-policy"];
    let cors = CorsLayer::new()
        .allow_origin(HeaderValue::from_static(ORIGIN))
        .expose_headers(exposed.map(HeaderName::from_static));
    let app = routes().layer(layer("1/min").global()).layer(cors);
    for (method, status) in [
        ("OPTIONS", 200),
        ("GET", 200),
        ("OPTIONS", 200),
        ("GET", 429),
    ] {
        let request = Request::builder().method(method).header("origin", ORIGIN);
        let reply = app.clone().oneshot(request.body(String::new()).unwrap());
        let (reply, _) = reply.await.unwrap().into_parts();
        assert_eq!(reply.status, status);
        assert_eq!(reply.headers["access-control-allow-origin"], ORIGIN);
        if status == 429 {
            assert_eq!(
                reply.headers["access-control-expose-headers"],
                exposed.join(",")
            );
            assert!(exposed.iter().all(|&name| reply.headers.contains_key(name)));
        }
    }
}

async fn a_login_allows_five_failures_in_any_15_minutes(web: Framework) {
    for (quota, guesses) in [("5/15min log", 5), ("5/15min", 9)] {
        let (gate, clock) = timed(quota);
        let server = web.start(gate.refund_if(|it| it.status.is_success())).await;
        assert_eq!(server.statuses(["/"; 6]).await, [200; 6]);
        let mut failures = 0;
        for _minute in 0..15 {
            while server.get("/status/401").await.status() == 401 {
                failures += 1;
            }
            clock.advance(Duration::from_secs(60));
        }
        assert_eq!(failures, guesses, "{quota}");
    }
}
