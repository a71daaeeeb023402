//! One batch's trip to Redis and back, within the limiter's deadline.

use std::time::Duration;

use redis::{RedisError, RedisResult, ServerErrorKind, Value};
use tokio::time::timeout;

use super::names::Names;
use super::net::{Command, Dialled, Link, is_cross_slot, may_share};
use super::request::{Answer, Request, Verdict};
use super::script::{Batch, By};
use crate::model::error::{Error, ErrorKind};
use crate::sync::Arc;

/// What a limiter's trips have in common.
pub(super) struct Exchange {
    pub(super) names: Names,
    pub(super) timeout: Duration,
}

impl Exchange {
    /// An answer for each request. `None` if nothing ran, because these keys may not share a script.
    pub(super) async fn run(
        &self,
        link: &Arc<Link>,
        batch: Batch<'_>,
    ) -> Result<Option<Vec<Answer>>, Error> {
        let running = self.run_on_calendar(link, batch);
        self.in_time(link, &batch.requests[0].name, running).await
    }

    /// Waits for `sending`, a command for the key called `name`, until the deadline.
    pub(super) async fn in_time<T>(
        &self,
        link: &Link,
        name: &[u8],
        sending: impl Future<Output = RedisResult<T>>,
    ) -> Result<T, Error> {
        let Ok(result) = timeout(self.timeout, sending).await else {
            link.doubt(name);
            return Err(self.late());
        };
        result.map_err(|error| failed(&error))
    }

    pub(super) fn late(&self) -> Error {
        let message = format!("Redis did not answer within {:?}", self.timeout);
        Error::new(ErrorKind::Timeout, message)
    }

    /// Sends again, with more of their calendar, the requests that did not run for lack of it.
    async fn run_on_calendar(
        &self,
        link: &Arc<Link>,
        batch: Batch<'_>,
    ) -> RedisResult<Option<Vec<Answer>>> {
        let Some(mut answers) = self.run_once(link, batch).await? else {
            return Ok(None);
        };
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
            let later = Box::pin(self.run_on_calendar(link, batch)).await?;
            for (index, answer) in indices.into_iter().zip(later.ok_or_else(malformed)?) {
                answers[index] = answer;
            }
        }
        Ok(Some(answers))
    }

    async fn run_once(
        &self,
        link: &Arc<Link>,
        batch: Batch<'_>,
    ) -> RedisResult<Option<Vec<Answer>>> {
        let first = &batch.requests[0].name;
        let has_several_keys = batch.requests.iter().any(|request| request.name != *first);
        let mut was_closed = false;
        loop {
            let dialled = link.current().await?;
            let sent = match has_several_keys {
                false => send(link, &dialled, batch).await,
                true => match may_share(link, &dialled, &self.names).await {
                    Ok(true) => send(link, &dialled, batch).await,
                    Ok(false) => return Ok(None),
                    Err(error) => Err(error),
                },
            };
            match sent {
                Ok(Ok(reply)) => return batch.answers(&reply).map(Some).ok_or_else(malformed),
                Ok(Err(error)) if has_several_keys && is_cross_slot(&error) => {
                    dialled.set_split();
                    return Ok(None);
                }
                Err(error) if error.is_connection_dropped() && !was_closed => was_closed = true,
                Ok(Err(error)) | Err(error) => return Err(error),
            }
        }
    }
}

/// The outer error says that the script was not sent.
async fn send(
    link: &Link,
    dialled: &Arc<Dialled>,
    batch: Batch<'_>,
) -> RedisResult<RedisResult<Value>> {
    let name = &batch.requests[0].name;
    match link
        .send_on(dialled, Command::new(&batch.command(By::Hash), name))
        .await?
    {
        // Nothing ran. The text goes to the one node that lacks it.
        Err(error) if is(&error, ServerErrorKind::NoScript) => {
            link.send_on(dialled, Command::new(&batch.command(By::Text), name))
                .await
        }
        result => Ok(result),
    }
}

fn is(error: &RedisError, kind: ServerErrorKind) -> bool {
    error.kind() == kind.into()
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
