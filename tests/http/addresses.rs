//! Finding the client's address.

use std::convert::Infallible;
use std::net::SocketAddr;

use axum::body::Bytes;
use axum::extract::connect_info::MockConnectInfo;
use axum::http::{Request, Response};
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use penstock::ErrorKind;
use penstock::http::{Charge, TrustedProxies};
use tower::ServiceBuilder;

use crate::frameworks::Framework;
use crate::server::*;

through_each_framework!(
    every_form_of_x_forwarded_for,
    nothing_left_of_an_unusable_entry_is_read,
    every_form_of_forwarded,
    hops_count_from_the_right,
    only_the_named_header_is_read,
    a_client_cannot_forge_its_way_past_a_trusted_proxy,
    an_untrusted_peer_is_not_believed,
    ipv6_is_grouped_by_prefix,
    every_form_of_cloudfronts_viewer_address,
);

const PEER: &str = "127.0.0.1";

fn internal() -> TrustedProxies {
    TrustedProxies::ranges(["127.0.0.0/8", "10.0.0.0/8, fd00::/8"]).unwrap()
}

/// Sends each row's lines of `header`, and checks the address that is charged.
async fn check(web: Framework, proxies: TrustedProxies, header: &str, rows: &[(&str, &str)]) {
    let layer = layer("1/min").trusted_proxies(proxies.header(header).unwrap());
    let layer = layer.ipv6_prefix(128).unwrap();
    let layer = layer.per_request(|_| Charge::cost(2));
    let layer = layer.denial_body("text/plain".parse().unwrap(), |d| d.key().to_string());
    let server = web.start(layer).await;
    for (lines, client) in rows {
        let headers: Vec<_> = lines.lines().map(|line| (header, line)).collect();
        let reply = server.send("/", &headers).await;
        assert_eq!(reply.0.body(), client, "{header}: {lines}");
    }
}

async fn every_form_of_x_forwarded_for(web: Framework) {
    let rows = [
        ("203.0.113.7", "203.0.113.7"),
        ("192.0.2.1,203.0.113.7", "203.0.113.7"),
        ("192.0.2.1 ,\t 203.0.113.7 , 10.0.0.1", "203.0.113.7"),
        ("203.0.113.7:51234", "203.0.113.7"),
        ("2001:DB8::1", "2001:db8::1"),
        ("2001:db8::1:80", "2001:db8::1:80"),
        ("[2001:db8::1]", "2001:db8::1"),
        ("[2001:db8::1]:443", "2001:db8::1"),
        ("fe80::1%eth0", "fe80::1"),
        ("[fe80::1%25eth0]:443", "fe80::1"),
        ("::ffff:203.0.113.7", "203.0.113.7"),
        ("::ffff:203.0.113.7:80", "203.0.113.7"),
        ("[::FFFF:cb00:7107]:80", "203.0.113.7"),
        ("203.0.113.7, ::ffff:10.0.0.1, fd00::1", "203.0.113.7"),
        ("192.0.2.1\n203.0.113.7", "203.0.113.7"),
        ("192.0.2.1, 203.0.113.7\n10.0.0.1", "203.0.113.7"),
        ("\"é, 203.0.113.7", "203.0.113.7"),
        ("é\n203.0.113.7", "203.0.113.7"),
        ("10.0.0.2, 10.0.0.1", "10.0.0.2"),
        ("203.0.113.7,", "203.0.113.7"),
        ("203.0.113.7, ,, 10.0.0.1\n,", "203.0.113.7"),
        ("2001:db8:a:1:2:3:4:5:50123", "2001:db8:a:1:2:3:4:5"),
        ("", PEER),
    ];
    check(web, internal(), "X-Forwarded-For", &rows).await;
}

async fn nothing_left_of_an_unusable_entry_is_read(web: Framework) {
    let rows = [
        ("192.0.2.1, unknown", PEER),
        ("192.0.2.1\nunknown", PEER),
        ("192.0.2.1, unknown, 10.0.0.1", "10.0.0.1"),
        ("192.0.2.1, 203.0.113.07", PEER),
        ("192.0.2.1, 203.0.113.256", PEER),
        ("192.0.2.1, 203.0.113", PEER),
        ("192.0.2.1, 203.0.113.7.1", PEER),
        ("192.0.2.1, 203.0.113.7:65536", PEER),
        ("192.0.2.1, [2001:db8::1", PEER),
        ("192.0.2.1, [2001:db8::1]x", PEER),
        ("192.0.2.1 203.0.113.7", PEER),
    ];
    check(web, internal(), XFF, &rows).await;
}

async fn every_form_of_forwarded(web: Framework) {
    let rows = [
        ("for=203.0.113.7", "203.0.113.7"),
        ("proto=https; FOR=203.0.113.7 ;by=10.0.0.1", "203.0.113.7"),
        (r#"For="203.0.113.7:80""#, "203.0.113.7"),
        (r#"for="203.0.113.7:_port""#, "203.0.113.7"),
        (r#"for="[2001:db8::1]:4711""#, "2001:db8::1"),
        ("for=[2001:db8::1]", "2001:db8::1"),
        ("for=192.0.2.1,for=203.0.113.7\nfor=10.0.0.1", "203.0.113.7"),
        (r#"for="192.0.2.1, for=203.0.113.7"#, "203.0.113.7"),
        (r#"for="é, for="203.0.113.7""#, "203.0.113.7"),
        (r#"for=203.0.113.7;host="a,for=192.0.2.1;b""#, "203.0.113.7"),
        (r#"for=203.0.113.7;a="\",for=192.0.2.1;\\""#, "203.0.113.7"),
        ("for=203.0.113.7,", "203.0.113.7"),
        ("for=203.0.113.7, ,for=10.0.0.1 ,\n,", "203.0.113.7"),
        ("for=192.0.2.1, for=_hidden", PEER),
        ("for=192.0.2.1, for=unknown", PEER),
        ("for=192.0.2.1, proto=https", PEER),
        ("for=192.0.2.1;for=203.0.113.7", PEER),
        (r#"for=192.0.2.1, for=203.0.113.7;host=""#, PEER),
    ];
    check(web, internal(), "Forwarded", &rows).await;
}

async fn hops_count_from_the_right(web: Framework) {
    let line = "192.0.2.1, 203.0.113.7, 198.51.100.1";
    check(web, TrustedProxies::hops(0), XFF, &[(line, PEER)]).await;
    check(web, TrustedProxies::hops(1), XFF, &[(line, "198.51.100.1")]).await;
    let rows = [
        (line, "203.0.113.7"),
        ("192.0.2.1", "192.0.2.1"),
        ("", PEER),
    ];
    check(web, TrustedProxies::hops(2), XFF, &rows).await;
}

async fn only_the_named_header_is_read(web: Framework) {
    let proxies = internal().header(" X-Real-IP ").unwrap();
    let server = web.start(layer("1/min").trusted_proxies(proxies)).await;
    let clients = ["192.0.2.1", "192.0.2.2"];
    assert_eq!(server.statuses_by("x-real-ip", clients).await, [200, 200]);
    assert_eq!(server.statuses_by(XFF, clients).await, [200, 429]);
}

async fn a_client_cannot_forge_its_way_past_a_trusted_proxy(web: Framework) {
    let server = web.start(behind_loopback(layer("1/min"))).await;
    let lines = [
        "192.0.2.1, 203.0.113.7",
        "192.0.2.2, 203.0.113.7",
        "203.0.113.8",
    ];
    assert_eq!(server.statuses_by(XFF, lines).await, [200, 429, 200]);
}

async fn an_untrusted_peer_is_not_believed(web: Framework) {
    let others = TrustedProxies::ranges(["10.0.0.0/8"]).unwrap();
    for layer in [layer("1/min"), layer("1/min").trusted_proxies(others)] {
        let server = web.start(layer).await;
        let clients = ["192.0.2.1", "192.0.2.2"];
        assert_eq!(server.statuses_by(XFF, clients).await, [200, 429]);
    }
}

async fn ipv6_is_grouped_by_prefix(web: Framework) {
    let clients = [
        "2001:db8::1",
        "2001:db8::2",
        "2001:db8:0:ff::1",
        "2001:db8:0:100::1",
    ];
    let server = web.start(behind_loopback(layer("1/min"))).await;
    assert_eq!(server.statuses_by(XFF, clients).await, [200, 429, 429, 200]);
    let server = web
        .start(behind_loopback(layer("1/min").ipv6_prefix(64).unwrap()))
        .await;
    assert_eq!(server.statuses_by(XFF, clients).await, [200, 429, 200, 200]);
}

#[test]
fn peers_lose_their_ports_zones_and_mapping() {
    let layer = layer("1/min");
    for (peer, status) in [
        ("[::ffff:192.0.2.1]:1", 200),
        ("[::ffff:192.0.2.2]:1", 200),
        ("192.0.2.1:2", 429),
        ("[fe80::1%1]:1", 200),
        ("[fe80::1%2]:2", 429),
        ("[2001:db8::1]:1", 200),
        ("[2001:db8::2]:1", 429),
    ] {
        assert_eq!(status_from(&layer, Some(peer), &[]), status, "{peer}");
    }
}

#[test]
fn mapped_peers_and_ranges_are_trusted_as_ipv4() {
    for range in ["10.0.0.0/8", "::ffff:10.0.0.0/104", " ::ffff:10.0.0.1 "] {
        let layer = layer("1/min").trusted_proxies(TrustedProxies::ranges([range]).unwrap());
        let status = |peer| status_from(&layer, Some(peer), &[(XFF, b"192.0.2.1")]);
        let statuses = ["[::ffff:10.0.0.1]:1", "10.0.0.1:1", "11.0.0.1:1"].map(status);
        assert_eq!(statuses, [200, 429, 200], "{range}");
        let client = layer.address_key("::ffff:192.0.2.1".parse().unwrap());
        assert_eq!(layer.limiter().available(&client), 0);
    }
}

#[test]
fn a_range_holds_only_its_own_family() {
    let (ipv4, ipv6) = ("10.0.0.1:1", "[::1]:1");
    for (range, inside, outside) in [("::/0", ipv6, ipv4), ("0.0.0.0/0", ipv4, ipv6)] {
        let layer = layer("1/min").trusted_proxies(TrustedProxies::ranges([range]).unwrap());
        let status = |peer| status_from(&layer, Some(peer), &[(XFF, b"192.0.2.1")]);
        assert_eq!([inside, inside, outside].map(status), [200, 429, 200]);
    }
}

#[tokio::test]
async fn a_server_without_peer_addresses_is_told_the_fix() {
    let (listener, server) = listen().await;
    let app = routes().layer(behind_loopback(layer("5/min")));
    tokio::spawn(axum::serve(listener, app).into_future());
    let reply = server.send("/", &[(XFF, "192.0.2.1")]).await;
    assert_eq!(reply.status(), 500);
    assert!(
        reply
            .detail()
            .contains("into_make_service_with_connect_info")
    );
}

#[test]
fn hops_need_no_peer_but_do_need_the_header() {
    let layer = layer("1/min").trusted_proxies(TrustedProxies::hops(1));
    let status = |line: &str| status_from(&layer, None, &[(XFF, line.as_bytes())]);
    let lines = ["192.0.2.1", "192.0.2.1", "unknown"];
    assert_eq!(lines.map(status), [200, 429, 500]);
}

#[tokio::test]
async fn a_mocked_peer_counts() {
    let (listener, server) = listen().await;
    let peer = MockConnectInfo(SocketAddr::from(([192, 0, 2, 1], 1)));
    let app = routes().layer(layer("1/min")).layer(peer);
    tokio::spawn(axum::serve(listener, app).into_future());
    assert_eq!(server.statuses(["/", "/"]).await, [200, 429]);
}

#[tokio::test]
async fn plain_hyper_attaches_the_peer_itself() {
    let ((listener, server), layer) = (listen().await, layer("1/min"));
    tokio::spawn(async move {
        while let Ok((stream, peer)) = listener.accept().await {
            let service = ServiceBuilder::new()
                .map_request(move |mut request: Request<Incoming>| {
                    request.extensions_mut().insert(peer);
                    request
                })
                .layer(layer.clone())
                .service_fn(|_| async { Ok::<_, Infallible>(Response::<Full<Bytes>>::default()) });
            let service = TowerToHyperService::new(service);
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
        }
    });
    assert_eq!(server.statuses(["/", "/"]).await, [200, 429]);
}

#[test]
fn bad_settings_are_named() {
    for range in ["10.0.0.0/33", "10.0.0", "proxy.example", "10.0.0.1:80"] {
        let error = TrustedProxies::ranges(["127.0.0.1", range]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Syntax);
        assert!(error.to_string().contains(range), "{error}");
    }
    let error = internal().header("real ip").unwrap_err();
    assert!(error.to_string().contains("real ip"), "{error}");
    for bits in [0, 129] {
        let error = layer("1/s").ipv6_prefix(bits).unwrap_err();
        assert!(error.to_string().contains("1 to 128"), "{error}");
    }
}

#[test]
fn an_address_that_embeds_an_ipv4_client_is_counted_as_that_client() {
    for [first, second] in [
        ["64:ff9b::192.0.2.1", "64:ff9b::203.0.113.9"],
        ["::ffff:0:192.0.2.1", "::ffff:0:203.0.113.9"],
        ["::192.0.2.1", "::203.0.113.9"],
        ["2002:c000:201:5::1", "2002:cb00:7109::1"],
        ["2001:0:a:b:0:1:3fff:fdfe", "2001:0:a:b:0:1:34ff:8ef6"],
    ] {
        let layer = layer("1/min");
        let (first, second) = (format!("[{first}]:1"), format!("[{second}]:1"));
        let peers = [&first, &second, "192.0.2.1:1", "203.0.113.9:1"];
        let statuses = peers.map(|peer| status_from(&layer, Some(peer), &[]));
        assert_eq!(statuses, [200, 200, 429, 429], "{first}");
    }
    // A site's own translator has no fixed place for the client.
    let layer = layer("1/min");
    let peers = ["[64:ff9b:1::192.0.2.1]:1", "[64:ff9b:1::192.0.2.2]:1"];
    assert_eq!(
        peers.map(|peer| status_from(&layer, Some(peer), &[])),
        [200, 200]
    );
}

#[test]
fn an_address_that_embeds_a_proxys_is_not_trusted() {
    for peer in [
        "[64:ff9b::10.0.0.1]:1",
        "[2002:a00:1::1]:1",
        "[::10.0.0.1]:1",
    ] {
        let layer = layer("1/min").trusted_proxies(internal());
        let status = |line: &str| status_from(&layer, Some(peer), &[(XFF, line.as_bytes())]);
        assert_eq!(["192.0.2.1", "192.0.2.2"].map(status), [200, 429], "{peer}");
    }
}

async fn every_form_of_cloudfronts_viewer_address(web: Framework) {
    let rows = [
        ("203.0.113.7:50123", "203.0.113.7"),
        ("2001:db8:a:1:2:3:4:5:50123", "2001:db8:a:1:2:3:4:5"),
        ("2001:db8::1:443", "2001:db8::1"),
        ("2001:db8:::443", "2001:db8::"),
        ("[2001:db8::1]:443", "2001:db8::1"),
        ("2001:db8:a:1:2:3:4:5:65536", PEER),
    ];
    check(web, internal(), "CloudFront-Viewer-Address", &rows).await;
}
