//! A place to connect to, which limiters can share.

use std::sync::Weak;

use ahash::AHashMap;
use redis::aio::ConnectionLike;
use redis::{IntoConnectionInfo, RedisFuture, RedisResult};

use super::link::{Dial, Dialled, Link};
use super::runtimes::PerRuntime;
use super::url;
use crate::model::error::{Error, ErrorKind};
use crate::sync::{Arc, Mutex, OnceLock};

pub(crate) struct Endpoint {
    dial: Dial,
    links: PerRuntime<Link>,
    /// Whether it is one connection that the user made, on a runtime of theirs.
    pub(crate) is_borrowed: bool,
}

impl Endpoint {
    /// The endpoint of every limiter in this process that was built on `url`.
    pub(crate) fn at(url: &str) -> Result<Arc<Self>, Error> {
        static BY_URL: OnceLock<Mutex<AHashMap<Box<str>, Weak<Endpoint>>>> = OnceLock::new();
        let url = url.trim();
        // The message leaves the URL out, since it may hold a password.
        let server = url.into_connection_info().map_err(|error| {
            let message = format!("{error}; expected redis://[USER:PASSWORD@]HOST[:PORT][/DB]");
            Error::new(ErrorKind::Syntax, message)
        })?;
        let mut by_url = BY_URL.get_or_init(Mutex::default).lock();
        if let Some(endpoint) = by_url.get(url).and_then(Weak::upgrade) {
            return Ok(endpoint);
        }
        let endpoint = Self::new(url::dial(server), false);
        by_url.retain(|_, endpoint| endpoint.strong_count() > 0);
        by_url.insert(url.into(), Arc::downgrade(&endpoint));
        Ok(endpoint)
    }

    pub(crate) fn through<C, F>(connect: impl Fn() -> F + Send + Sync + 'static) -> Arc<Self>
    where
        C: ConnectionLike + Clone + Send + Sync + 'static,
        F: Future<Output = RedisResult<C>> + Send + 'static,
    {
        let dial = move || -> RedisFuture<'static, _> {
            let connecting = connect();
            Box::pin(async { Ok(Dialled::new(connecting.await?)) })
        };
        Self::new(Arc::new(dial), false)
    }

    pub(crate) fn on(connection: impl ConnectionLike + Clone + Send + Sync + 'static) -> Arc<Self> {
        let dial = move || -> RedisFuture<'static, _> {
            Box::pin(std::future::ready(Ok(Dialled::new(connection.clone()))))
        };
        Self::new(Arc::new(dial), true)
    }

    fn new(dial: Dial, is_borrowed: bool) -> Arc<Self> {
        let links = PerRuntime::new();
        Arc::new(Self {
            dial,
            links,
            is_borrowed,
        })
    }

    /// The current runtime's connection.
    pub(crate) fn link(&self) -> Arc<Link> {
        self.links.get(|| Link::new(self.dial.clone()))
    }
}
