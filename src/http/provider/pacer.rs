//! The provider, as its callers see it.

use std::fmt;
use std::time::{Duration, SystemTime};

use http::{HeaderMap, StatusCode};
use tokio::time::{Instant, sleep};

use super::advice::{Advice, Unit};
use super::lines::Lines;
use crate::backend::{Answer, Ask, ClientKey, Debit, IntoStore, Status, Store};
use crate::http::grant::Grant;
use crate::sync::{Arc, Mutex};
use crate::{Error, ErrorKind, KeyedLimiter, Quota, Standing};

const DEFAULT_MAX_PAUSE: Duration = Duration::from_secs(3_600);
const LONGEST_MAX_PAUSE: Duration = Duration::from_secs(366 * 86_400);

/// Paces your calls to other people's servers, so that they are not refused. Clones share one state.
///
/// Call [`acquire`](Self::acquire) before each request and [`observe`](Self::observe) with each
/// reply. A call waits for your own quota, and for the count in the host's rate-limit headers. It
/// works with any client that has the `http` crate's types, such as reqwest and hyper.
///
/// ```
/// use penstock::http::Provider;
///
/// # async fn send_request() -> http::Response<()> { http::Response::new(()) }
/// # #[tokio::main(flavor = "current_thread")] async fn main() -> Result<(), penstock::Error> {
/// let provider = Provider::new("50/s".parse()?)?;
///
/// provider.acquire("api.example", 1).await?;
/// let reply = send_request().await;
/// provider.observe("api.example", reply.status(), reply.headers());
/// # Ok(()) }
/// ```
///
/// A host is any text, compared exactly. Where a provider has a limit for each model or API key,
/// put that in the text too. Hosts that have been idle for a while are forgotten.
#[derive(Clone)]
#[must_use]
pub struct Provider<L = Arc<KeyedLimiter<ClientKey>>> {
    limiter: L,
    store: Store,
    lines: Arc<Mutex<Lines>>,
    max_pause: Duration,
    /// The unit of a count that names none.
    unit: Unit,
    /// What its calls have to leave, if they are background calls.
    reserve: Option<u64>,
}

impl Provider {
    /// A provider that gives each host `quota`, or an error if the quota is out of range.
    pub fn new(quota: Quota) -> Result<Self, Error> {
        KeyedLimiter::new(quota).map(Self::with_limiter)
    }

    /// A provider on a `KeyedLimiter` that you built, on a `RedisLimiter`, or on a [`Store`].
    ///
    /// On Redis the fleet shares the quota, and one server's pause holds all of them. When it ends,
    /// each token bucket with a period of up to a minute starts empty. A server follows the counts
    /// in its own replies, and does not see the calls that others have in flight. It asks Redis for
    /// one call to a host at a time. While Redis is down, [`WhenDown`](crate::http::WhenDown) applies.
    pub fn with_limiter<S: IntoStore>(limiter: S) -> Provider<S::Handle> {
        let limiter = limiter.into_handle();
        Provider {
            store: limiter.clone().into(),
            limiter,
            lines: Arc::default(),
            max_pause: DEFAULT_MAX_PAUSE,
            unit: Unit::Cost,
            reserve: None,
        }
    }
}

impl<L> Provider<L> {
    /// The limiter with your own quota. A host's key in it is `ClientKey::from(host)`.
    /// Calls that are made on it directly take no notice of a host's pauses and counts.
    pub fn limiter(&self) -> &L {
        &self.limiter
    }

    /// Sets the longest that one reply can hold calls back: from a second to a year, and an hour by
    /// default. A longer `Retry-After` or reset is cut to this.
    pub fn max_pause(mut self, longest: Duration) -> Result<Self, Error> {
        if !(Duration::from_secs(1)..=LONGEST_MAX_PAUSE).contains(&longest) {
            let longest = format!("{longest:?}");
            return Err(Error::out_of_range("max_pause", longest, "1s to 366 days"));
        }
        self.max_pause = longest;
        Ok(self)
    }

    /// Takes `RateLimit` and `X-RateLimit-Remaining` to count calls, whatever each costs. Use it if
    /// your costs are an LLM's tokens, and the provider sends those headers for its limit on
    /// requests. By default they count in the unit of your costs.
    pub fn headers_count_calls(mut self) -> Self {
        self.unit = Unit::Calls;
        self
    }

    /// The same provider, for calls that matter less. Each leaves `reserve` tokens of your own quota,
    /// and goes only while no plain call to its host is waiting. They keep their order among
    /// themselves, whatever their reserves.
    pub fn background(&self, reserve: u64) -> Self
    where
        L: Clone,
    {
        let reserve = Some(reserve);
        Self {
            reserve,
            ..self.clone()
        }
    }

    /// Waits until a call of this cost may go to `host`, first come, first served. If the cost is
    /// an estimate, [`settle`](Grant::settle) the grant when the reply has the real one.
    ///
    /// The call is in flight until its reply is observed, for 30 seconds at most. The last five
    /// calls that a count allows are spread over a third of a second, to see whether it refills.
    ///
    /// It fails if the cost can never fit your quota, or under `WhenDown::Deny` if Redis is down.
    ///
    /// # Cancel safety
    /// Dropping the future gives up its place, and takes no tokens unless a call to Redis was on
    /// its way. So a `timeout` can bound the wait.
    pub async fn acquire(&self, host: &str, cost: u64) -> Result<Grant, Error> {
        let line = self.lines.lock().of(host);
        let is_plain = self.reserve.is_none();
        let turn = if is_plain {
            &line.turn
        } else {
            &line.background_turn
        };
        let _turn = turn.lock().await;
        let debit = Debit {
            store: &self.store,
            ask: Ask {
                max_wait: Duration::MAX,
                always_waits: true,
                reserve: self.reserve.unwrap_or(0),
                ..Ask::new(&line.key, cost)
            },
            name: None,
            plan: None,
        };
        loop {
            match is_plain {
                true => line.ready(cost).await,
                false => line.idle(cost).await,
            }
            let answer = pay(&debit).await?;
            let pace = pace(answer.standing(), cost);
            let grant = Grant::new(&debit, Some(answer));
            let has_turn = is_plain || line.turn.try_lock().is_ok();
            if has_turn && line.host.lock().try_send(cost, pace, Instant::now()) {
                return Ok(grant);
            }
            // A reply or a plain call has come during the wait for the quota. Only a higher cost can
            // fail to settle.
            let _ = grant.settle(0);
        }
    }

    /// Takes in the reply to a call. A header that cannot be read is ignored, and none lets you
    /// pass your own quota.
    ///
    /// | Headers | Give |
    /// |---|---|
    /// | `Retry-After`, in seconds or as a date; `Retry-After-Ms` | a pause |
    /// | `RateLimit` of the IETF's drafts 7 to 12; `RateLimit-Remaining` and `-Reset` | a count |
    /// | `X-RateLimit-Remaining`, with `-Reset` (a delay or a time) or `-Reset-After`; `X-Rate-Limit-*` | a count |
    /// | OpenAI's `x-ratelimit-remaining-requests` and `-tokens`, with their resets | a count of calls, and one of costs |
    /// | Anthropic's `anthropic-ratelimit-requests-*` and `-tokens-*` | the same |
    ///
    /// Calls in flight are taken off a count. Among the replies to calls that overlapped, the lowest
    /// count is believed until its reset. Times are read against the reply's `Date`, if it has one.
    ///
    /// A 429, 503 or 403 pauses the host for its `Retry-After`, or else until the reset of a count
    /// that is at 0. A 429 with neither pauses it for half a second to a second, twice that the
    /// next time, and so on up to a minute, until a call is not refused. For a minute after a
    /// pause, calls go at your quota's pace with no burst.
    pub fn observe(&self, host: &str, status: StatusCode, headers: &HeaderMap) {
        let advice = Advice::read(headers, self.unit, SystemTime::now());
        let line = self.lines.lock().of(host);
        let pause = (line.host.lock()).observe(status, &advice, Instant::now(), self.max_pause);
        line.news.notify_one();
        if let Some(length) = pause {
            tracing::debug!(target: "penstock::http", %status, ?length, "a provider's calls pause");
            #[cfg(feature = "redis")]
            super::fleet::pause(&self.store, &line.key, length);
        }
    }

    /// Ends a call that got no reply, as after a time-out. Otherwise it counts as in flight for 30
    /// seconds.
    pub fn observe_failure(&self, host: &str) {
        let line = self.lines.lock().of(host);
        line.host.lock().failed();
        line.news.notify_one();
    }
}

/// Waits for the caller's own quota.
async fn pay(Debit { store, ask, .. }: &Debit<'_>) -> Result<Answer, Error> {
    loop {
        let mut answer = Answer::open();
        store.decide_now(ask, &mut answer);
        if answer.state == Status::Open {
            answer = store.decide(*ask, store.usual_when_down()).await;
        }
        match answer.state {
            Status::Granted | Status::Waived => return Ok(answer),
            Status::Denied(denied) => match denied.retry_after() {
                Some(wait) => sleep(wait.max(Duration::from_millis(1))).await,
                None => {
                    let bursts = answer.standing().iter().map(|it| it.limit().burst());
                    let mut valid =
                        format!("0 to the quota's burst, {}", bursts.min().unwrap_or(0));
                    if ask.reserve > 0 {
                        valid += &format!(", less the reserve, {}", ask.reserve);
                    }
                    return Err(Error::out_of_range("the cost", ask.cost, valid));
                }
            },
            Status::Open | Status::Unavailable | Status::Invalid => {
                let message = "the provider's limiter gave no decision; the log says why";
                return Err(Error::new(ErrorKind::Unavailable, message));
            }
        }
    }
}

/// The time in which the limit with the shortest period gains `cost`.
fn pace(standing: &Standing, cost: u64) -> Duration {
    let limits = standing.iter().map(|it| it.limit());
    let nanos = limits.min_by_key(|limit| limit.period()).and_then(|limit| {
        (limit.period().as_nanos() * u128::from(cost)).checked_div(limit.count().into())
    });
    Duration::from_nanos(nanos.unwrap_or(0).try_into().unwrap_or(u64::MAX))
}

impl<L> fmt::Debug for Provider<L> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Provider")
            .field("store", &self.store)
            .field("max_pause", &self.max_pause)
            .finish_non_exhaustive()
    }
}
