//! An API with paid plans, a usage endpoint, a list of who is limited, a login lock-out, and a limit
//! on trial.
//!
//! ```sh
//! cargo run -p penstock-servers --example tiers
//! curl -i -H 'x-api-key: free-demo' http://127.0.0.1:3000/search
//! curl -H 'x-api-key: free-demo' http://127.0.0.1:3000/usage
//! curl -H 'x-api-key: pro-demo' http://127.0.0.1:3000/limited
//! curl -i -X POST -H 'x-user: bob' -H 'x-password: guess' http://127.0.0.1:3000/login
//! ```
//!
//! Edit `plans.toml` while it runs to change a plan, or to move a user to another.

mod plans;

use std::error::Error;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use clap::Parser;
use penstock::http::{Charge, ClientKey, Event, Gate, Grants, Outcome, RequestHead};
use penstock::{KeyedLimiter, LimitStanding};
use plans::{LivePlans, Plans};
use serde_json::{Value, json};
use tokio::net::TcpListener;

const API_KEY: &str = "x-api-key";

/// Serves / (1 token), /search (5), /usage, /limited (for admins), /login and /health.
#[derive(Parser)]
#[command(name = "tiers")]
struct Options {
    /// Where to listen; port 0 picks a free one
    #[arg(long, value_name = "ADDRESS:PORT", default_value = "127.0.0.1:3000")]
    listen: SocketAddr,

    /// The plans and their users, in TOML; changes apply while serving
    #[arg(long, value_name = "FILE", default_value = concat!(env!("CARGO_MANIFEST_DIR"), "/tiers/plans.toml"))]
    plans: PathBuf,
}

#[derive(Clone)]
struct App {
    plans: LivePlans,
    clients: Arc<KeyedLimiter<ClientKey>>,
    logins: Arc<KeyedLimiter<ClientKey>>,
}

#[tokio::main]
async fn main() -> ExitCode {
    match serve(Options::parse()).await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}

async fn serve(options: Options) -> Result<(), Box<dyn Error>> {
    let plans = LivePlans::follow(options.plans)?;
    let live = plans.clone();
    let api = Gate::new((*plans.get().anonymous).clone())?
        .per_request(move |request| charge(&live.get(), request))
        .on_decision(log_trial)
        .attach_grants();

    // At most five failures in any 15 minutes. One more attempt locks the address out for an hour.
    let lock_out = Gate::new("5/15min log block 1h".parse()?)?
        .name("login")?
        .refund_if(|response| response.status.is_success());

    let app = App {
        plans,
        clients: api.limiter().clone(),
        logins: lock_out.limiter().clone(),
    };
    let router = Router::new()
        .route("/", get(|| async { "hello\n" }))
        .route("/search", get(|| async { "results\n" }))
        .route("/health", get(|| async { "up\n" }))
        .route("/usage", get(usage))
        .route("/limited", get(limited))
        .layer(api)
        .route("/login", post(login).layer(lock_out))
        .with_state(app);

    let listener = TcpListener::bind(options.listen).await?;
    println!("listening on http://{}", listener.local_addr()?);
    let service = router.into_make_service_with_connect_info::<SocketAddr>();
    Ok(axum::serve(listener, service).await?)
}

fn charge(plans: &Plans, request: &RequestHead<'_>) -> Charge {
    let user = request.header(API_KEY).and_then(|key| plans.users.get(key));
    // Only known keys get a bucket, under their user's name. Anyone else is counted by address.
    let cost = |tokens| match user {
        Some(user) => Charge::cost(tokens)
            .key(&*user.name)
            .quota(user.quota.clone()),
        None => Charge::cost(tokens).quota(plans.anonymous.clone()),
    };
    match (request.uri().path(), &plans.search_trial) {
        ("/health", _) => Charge::exempt(),
        // A cost of 0 always passes, and its grant tells how the bucket stands. Strangers pay, or
        // they could try out keys here for free.
        ("/usage", _) => cost(user.is_none().into()),
        ("/search", Some(trial)) => {
            let on_trial = cost(1).scope("search").quota(trial.clone());
            cost(5).and(on_trial.name("search trial").shadow())
        }
        ("/search", None) => cost(5),
        _ => cost(1),
    }
}

fn log_trial(event: &Event<'_>) {
    if let (Outcome::Shadowed, Some(key)) = (event.outcome(), event.key()) {
        println!(
            "the {} would have refused {:?}",
            event.policy(),
            client(&key)
        );
    }
}

/// The names in this service's keys are users' names, which are no secret.
fn client(key: &ClientKey) -> String {
    match (key.name(), key.address()) {
        (Some(name), _) => String::from_utf8_lossy(name).into(),
        (None, Some(address)) => address.to_string(),
        (None, None) => key.to_string(),
    }
}

async fn usage(
    State(app): State<App>,
    Extension(grants): Extension<Grants>,
    headers: HeaderMap,
) -> Json<Value> {
    let plans = app.plans.get();
    let user = text(&headers, API_KEY).and_then(|key| plans.users.get(key));
    let describe = |limit: &LimitStanding| {
        json!({
            "limit": limit.limit().to_string(),
            "remaining": limit.remaining(),
            "reset_after_seconds": limit.reset_after().as_secs_f64().ceil(),
        })
    };
    let standing = grants.first().and_then(|grant| grant.standing());
    let limits: Vec<_> = standing.iter().flatten().map(describe).collect();
    Json(json!({ "plan": user.map(|user| &user.plan), "limits": limits }))
}

/// Who would be refused right now.
async fn limited(State(app): State<App>, headers: HeaderMap) -> Result<Json<Value>, StatusCode> {
    let plans = app.plans.get();
    let user = text(&headers, API_KEY).and_then(|key| plans.users.get(key));
    user.filter(|user| user.is_admin)
        .ok_or(StatusCode::FORBIDDEN)?;
    let list = |limiter: &KeyedLimiter<ClientKey>| {
        let mut clients = Vec::new();
        limiter.for_each(|key, standing| {
            if standing.is_limited() && key.scope().is_none() {
                clients.push(client(key));
            }
        });
        clients.sort();
        clients
    };
    Ok(Json(
        json!({ "api": list(&app.clients), "login": list(&app.logins) }),
    ))
}

/// Gives a user's API key for their password.
async fn login(State(app): State<App>, headers: HeaderMap) -> Result<String, StatusCode> {
    let given = (text(&headers, "x-user"), text(&headers, "x-password"));
    let plans = app.plans.get();
    let mut users = plans.users.iter();
    let found = users.find(|(_, user)| given == (Some(&user.name), Some(&user.password)));
    let (key, _) = found.ok_or(StatusCode::UNAUTHORIZED)?;
    Ok(format!("{key}\n"))
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    str::from_utf8(headers.get(name)?.as_bytes()).ok()
}
