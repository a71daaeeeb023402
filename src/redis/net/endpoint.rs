//! A place to connect to, which limiters can share.

use std::sync::Weak;

use ahash::AHashMap;
use redis::aio::ConnectionLike;
use redis::{IntoConnectionInfo, RedisResult};

use super::link::{Dial, Dialled, Link};
use super::runtimes::PerRuntime;
use super::url;
use crate::model::error::{Error, ErrorKind};
use crate::sync::{Arc, Mutex, OnceLock};

pub(crate) struct Endpoint {
    dial: Dial,
    links: PerRuntime<Link>,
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
        let endpoint = Self::new(url::dial(server));
        by_url.retain(|_, endpoint| endpoint.strong_count() > 0);
        by_url.insert(url.into(), Arc::downgrade(&endpoint));
        Ok(endpoint)
    }

    pub(crate) fn through<C, F>(connect: impl Fn() -> F + Send + Sync + 'static) -> Arc<Self>
    where
        C: ConnectionLike + Clone + Send + Sync + 'static,
        F: Future<Output = RedisResult<C>> + Send + 'static,
    {
        Self::new(Arc::new(move || {
            let connecting = connect();
            Box::pin(async { Ok(Dialled::new(connecting.await?)) })
        }))
    }

    fn new(dial: Dial) -> Arc<Self> {
        let links = PerRuntime::new();
        Arc::new(Self { dial, links })
    }

    /// The current runtime's connection.
    pub(crate) fn link(&self) -> Arc<Link> {
        self.links.get(|| Link::new(self.dial.clone()))
    }
}
