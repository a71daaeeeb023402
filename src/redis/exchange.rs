//! A script's trip to Redis and back, and what its failures mean.

use std::time::Duration;

use redis::{Cmd, RedisError, RedisResult, ServerErrorKind, Value};
use tokio::time::{Instant, timeout_at};

use super::names::Names;
use super::net::{Command, Dialled, Link, is_cross_slot, is_demotion, may_share};
use super::request::{Answer, Request, Verdict};
use super::script::{Batch, By};
use crate::model::error::{Error, ErrorKind};
use crate::sync::Arc;

/// The errors with which a server refuses a script before its first write, for a time.
const PASSING_REFUSALS: [&str; 10] = [
    "ASK",
    "BUSY",
    "CLUSTERDOWN",
    "LOADING",
    "MASTERDOWN",
    "MISCONF",
    "MOVED",
    "NOREPLICAS",
    "OOM",
    "TRYAGAIN",
];

/// What a limiter's trips have in common.
pub(super) struct Exchange {
    pub(super) names: Names,
    pub(super) timeout: Duration,
}

/// Why a trip brought no answers.
#[derive(Clone)]
pub(super) struct TripError {
    pub(super) error: Error,
    /// Whether the script has certainly changed nothing, for a cause that may pass.
    pub(super) can_retry: bool,
}

impl TripError {
    fn unsent(error: Error) -> Self {
        Self {
            error,
            can_retry: true,
        }
    }
}

impl From<Error> for TripError {
    fn from(error: Error) -> Self {
        Self {
            error,
            can_retry: false,
        }
    }
}

impl From<RedisError> for TripError {
    fn from(error: RedisError) -> Self {
        let can_retry = error
            .code()
            .is_some_and(|code| PASSING_REFUSALS.contains(&code))
            || is_demotion(&error)
            || error.kind() == redis::ErrorKind::ClusterConnectionNotFound;
        Self {
            error: failed(&error),
            can_retry,
        }
    }
}

impl From<TripError> for Error {
    fn from(failed: TripError) -> Self {
        failed.error
    }
}

/// One run of a script.
pub(super) struct Run<'a, C> {
    /// The name of its first key.
    pub(super) name: &'a [u8],
    pub(super) has_several_keys: bool,
    pub(super) command: C,
    /// It is not sent after this time. Its reply is awaited for any time.
    pub(super) send_by: Instant,
}

impl Exchange {
    /// The deadline of a call that starts now.
    pub(super) fn deadline(&self) -> Instant {
        Instant::now() + self.timeout
    }

    /// Waits for `sending`, a command for the key called `name`, until `deadline`.
    pub(super) async fn until<T>(
        &self,
        deadline: Instant,
        link: &Link,
        name: &[u8],
        sending: impl Future<Output = T>,
    ) -> Result<T, Error> {
        timeout_at(deadline, sending).await.map_err(|_| {
            link.report_timeout(name);
            self.late()
        })
    }

    /// Like [`until`](Self::until), for a command that starts now.
    pub(super) async fn in_time<T>(
        &self,
        link: &Link,
        name: &[u8],
        sending: impl Future<Output = RedisResult<T>>,
    ) -> Result<T, Error> {
        let result = self.until(self.deadline(), link, name, sending).await?;
        result.map_err(|error| failed(&error))
    }

    pub(super) fn late(&self) -> Error {
        let message = format!("Redis did not answer within {:?}", self.timeout);
        Error::new(ErrorKind::Timeout, message)
    }

    /// An answer for each request. `None` if nothing ran, because these keys may not share a script.
    ///
    /// The requests that did not run for lack of their calendar are sent again with more of it.
    pub(super) async fn run(
        &self,
        link: &Arc<Link>,
        batch: Batch<'_>,
        send_by: Instant,
    ) -> Result<Option<Vec<Answer>>, TripError> {
        let name = &*batch.requests[0].name;
        let run = Run {
            name,
            has_several_keys: batch.requests.iter().any(|request| *request.name != *name),
            command: |by| batch.command(by),
            send_by,
        };
        let Some(reply) = self.run_script(link, run).await? else {
            return Ok(None);
        };
        let mut answers = batch.answers(&reply).ok_or_else(malformed)?;
        let (mut indices, mut again) = (Vec::new(), Vec::new());
        let is_off = |answer: &Answer| answer.verdict == Verdict::OffCalendar;
        let repeats_all = batch.all_or_nothing && answers.iter().any(is_off);
        for (index, (request, answer)) in batch.requests.iter().zip(&answers).enumerate() {
            let reach = match is_off(answer) {
                true => {
                    let server_now = answer.wait.as_micros() as u64;
                    let wider = request.plan.widen(request.reach, answer.detail, server_now);
                    wider.ok_or_else(malformed)?
                }
                false if repeats_all => request.reach,
                false => continue,
            };
            indices.push(index);
            again.push(Request {
                reach,
                ..request.clone()
            });
        }
        if !again.is_empty() {
            let batch = Batch {
                requests: &again,
                ..batch
            };
            let later = Box::pin(self.run(link, batch, self.deadline())).await;
            // The others have run, so the batch as a whole must not be tried again.
            let later = later.map_err(|failed| failed.error)?;
            for (index, answer) in indices.into_iter().zip(later.ok_or_else(malformed)?) {
                answers[index] = answer;
            }
        }
        Ok(Some(answers))
    }

    /// The script's reply. `None` if nothing ran, because its keys may not share a script.
    pub(super) async fn run_script(
        &self,
        link: &Arc<Link>,
        run: Run<'_, impl Fn(By) -> Cmd>,
    ) -> Result<Option<Value>, TripError> {
        let mut was_closed = false;
        loop {
            let unsent = match self.try_script(link, &run).await {
                Ok(result) => return result,
                Err(unsent) => unsent,
            };
            if !unsent.is_connection_dropped() || std::mem::replace(&mut was_closed, true) {
                return Err(TripError::unsent(failed(&unsent)));
            }
        }
    }

    /// The outer error says that the script was not sent.
    async fn try_script(
        &self,
        link: &Arc<Link>,
        run: &Run<'_, impl Fn(By) -> Cmd>,
    ) -> RedisResult<Result<Option<Value>, TripError>> {
        let dialled = link.current().await?;
        if run.has_several_keys && !may_share(link, &dialled, &self.names).await? {
            return Ok(Ok(None));
        }
        if Instant::now() > run.send_by {
            return Ok(Err(TripError::unsent(self.late())));
        }
        Ok(match send(link, &dialled, run).await? {
            Err(error) if run.has_several_keys && is_cross_slot(&error) => {
                dialled.set_split();
                Ok(None)
            }
            result => result.map(Some).map_err(TripError::from),
        })
    }
}

/// The outer error says that the script was not sent.
async fn send(
    link: &Link,
    dialled: &Arc<Dialled>,
    run: &Run<'_, impl Fn(By) -> Cmd>,
) -> RedisResult<RedisResult<Value>> {
    let by_hash = (run.command)(By::Hash);
    match link
        .send_on(dialled, Command::new(&by_hash, run.name))
        .await?
    {
        // Nothing ran. The text goes to the one node that lacks it.
        Err(error) if error.kind() == ServerErrorKind::NoScript.into() => {
            link.send_on(dialled, Command::new(&(run.command)(By::Text), run.name))
                .await
        }
        result => Ok(result),
    }
}

fn malformed() -> RedisError {
    let what = "the reply is not the script's";
    (redis::ErrorKind::UnexpectedReturnType, what).into()
}

fn failed(error: &RedisError) -> Error {
    let kind = match error.is_timeout() {
        true => ErrorKind::Timeout,
        false => ErrorKind::Unavailable,
    };
    // Redis quotes the command in some errors. Every key, which may be a secret, follows a `{}`.
    let text = error.to_string();
    let message = match text.split_once("{}") {
        Some((start, _)) => format!("the call to Redis failed: {start}..."),
        None => format!("the call to Redis failed: {text}"),
    };
    Error::new(kind, message)
}
