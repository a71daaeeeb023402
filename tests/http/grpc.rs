//! A tonic server and a tonic client.

use penstock::http::{Charge, RateLimitLayer};
use tonic::transport::server::TcpIncoming;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status};
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use crate::frameworks::Framework;
use crate::server::*;

through_each_framework!(the_content_type_tells_grpc_from_the_rest,);

async fn start(layer: RateLimitLayer) -> (HealthClient<Channel>, Server) {
    let (listener, server) = listen().await;
    let (_, health) = tonic_health::server::health_reporter();
    let mut builder = tonic::transport::Server::builder().layer(layer);
    let router = builder.add_service(health);
    tokio::spawn(router.serve_with_incoming(TcpIncoming::from(listener)));
    let endpoint = Endpoint::try_from(format!("http://{}", server.0)).unwrap();
    (HealthClient::new(endpoint.connect().await.unwrap()), server)
}

async fn refusal(layer: RateLimitLayer) -> Status {
    let (mut client, _) = start(layer).await;
    let result = client.check(HealthCheckRequest::default()).await;
    result.unwrap_err()
}

#[tokio::test]
async fn a_denial_is_status_8_with_pushback() {
    let (layer, clock) = timed("3/s burst 1");
    let (mut client, server) = start(layer.clone()).await;
    let reply = client.check(HealthCheckRequest::default()).await.unwrap();
    let standing = reply.metadata().get("ratelimit").unwrap();
    assert_eq!(standing, r#""3/s burst 1";r=0;t=1;a=0;w=1"#);
    let peer = layer.address_key(server.0.ip());
    assert_eq!(layer.limiter().available(&peer), 0);

    let stream = client.watch(HealthCheckRequest::default()).await;
    let status = stream.unwrap_err();
    assert_eq!(status.code(), Code::ResourceExhausted);
    assert_eq!(status.message(), "The rate limit was reached.");
    let pushback = status.metadata().get("grpc-retry-pushback-ms").unwrap();
    assert_eq!(pushback, "334");

    clock.advance(std::time::Duration::from_millis(334));
    client.check(HealthCheckRequest::default()).await.unwrap();
}

#[tokio::test]
async fn a_cost_that_never_fits_says_not_to_retry() {
    let status = refusal(layer("1/s").per_request(|_| Charge::cost(2))).await;
    assert_eq!(status.code(), Code::ResourceExhausted);
    let pushback = status.metadata().get("grpc-retry-pushback-ms").unwrap();
    assert_eq!(pushback, "-1");
}

#[tokio::test]
async fn a_long_key_is_an_invalid_argument() {
    let status = refusal(layer("1/s").per_request(|_| Charge::cost(1).key("k".repeat(257)))).await;
    assert_eq!(status.code(), Code::InvalidArgument);
    assert!(status.message().contains("256 bytes"));
}

async fn the_content_type_tells_grpc_from_the_rest(web: Framework) {
    let server = web
        .start(layer("1/s").per_request(|_| Charge::cost(2)))
        .await;
    for (content_type, status, grpc_status) in [
        ("application/grpc+proto", 200, Some("8")),
        ("Application/gRPC; charset=utf-8", 200, Some("8")),
        ("application/grpc-web-text", 200, Some("8")),
        ("application/grpcish", 429, None),
        ("application/json", 429, None),
    ] {
        let reply = server.send("/", &[("content-type", content_type)]).await;
        assert_eq!(reply.status(), status, "{content_type}");
        assert_eq!(reply.header("grpc-status"), grpc_status);
        assert_eq!(reply.0.body().is_empty(), grpc_status.is_some());
    }
}
