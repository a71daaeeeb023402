//! What actix-web does in its own way: decoded paths, and errors that become responses.

use actix_web::dev::{Service, ServiceResponse};
use actix_web::error::InternalError;
use actix_web::http::StatusCode;
use actix_web::test::{TestRequest, call_and_read_body, call_service, init_service};
use actix_web::{App, HttpResponse, web};
use penstock::http::{Charge, ClientKey};

use crate::server::layer;

fn get(target: &str) -> TestRequest {
    TestRequest::get().uri(target)
}

#[tokio::test]
async fn an_encoded_path_is_limited_as_the_route_that_it_reaches() {
    for (route, spelled) in [("/login", "/l%6Fgin"), ("/café", "/%63af%c3%A9?a=1")] {
        let gate = layer("5/min").global();
        let gate = gate.per_request(move |request| match request.uri().path() == route {
            true => Charge::cost(1),
            false => Charge::exempt(),
        });
        let app = App::new().wrap(gate).route(route, web::to(async || "in"));
        let (app, mut served) = (init_service(app).await, 0);
        for _ in 0..50 {
            let response = call_service(&app, get(spelled).to_request()).await;
            served += u32::from(response.status() == 200);
        }
        assert_eq!(served, 5, "{spelled}");
    }
}

#[tokio::test]
async fn every_encoded_byte_leaves_the_rest_of_the_uri_as_it_was() {
    let gate = layer("1/min").global().per_request(|_| Charge::cost(2));
    let text = "text/plain".parse().unwrap();
    let gate = gate.denial_body(text, |denial| denial.request().uri().to_string());
    let app = init_service(App::new().wrap(gate)).await;
    let seen = async |target: &str| call_and_read_body(&app, get(target).to_request()).await;
    for byte in 0..=255 {
        let seen = seen(&format!("/%61/{byte:03}%{byte:02x}/z?q=%6F")).await;
        let is_whole = seen.starts_with(b"/a/") && seen.ends_with(b"/z?q=%6F");
        assert!(is_whole, "{byte}: {seen:?}");
    }
    assert_eq!(seen("/a%2Fb%20%3f%256F").await, "/a%2Fb%20%3F%256F");
    assert_eq!(seen("http://shop/%61?b").await, "http://shop/a?b");
}

#[tokio::test]
async fn an_inner_error_is_refunded_and_given_headers_as_its_response() {
    for (status, left) in [(503, 5), (401, 4)] {
        let gate = layer("5/min").global().max_in_flight(1).unwrap();
        let gate = gate.refund_if(|response| response.status.is_server_error());
        let failing = App::new().wrap_fn(move |_, _| async move {
            // This kind of error gives its response only once.
            let response = HttpResponse::new(StatusCode::from_u16(status).unwrap());
            Err::<ServiceResponse, _>(InternalError::from_response("no", response).into())
        });
        let app = init_service(failing.wrap(gate.clone())).await;
        let error = app.call(get("/").to_request()).await.unwrap_err();
        assert!(error.as_error::<InternalError<&str>>().is_some());
        let response = error.error_response();
        assert_eq!(response.status(), status);
        assert!(response.headers().contains_key("ratelimit"));
        assert_eq!(gate.limiter().available(&ClientKey::GLOBAL), left);
        // An error that is kept does not keep its request in flight.
        assert!(app.call(get("/").to_request()).await.is_err());
    }
}
