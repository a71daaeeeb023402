//! A thread for the calls that must not depend on the caller's runtime.
//!
//! A runtime that ends drops its connections, and nobody can tell then whether a call that was under
//! way has run. A runtime that is busy or idle renews no permit. So settlements and renewals go from
//! one thread, with connections of its own, which lasts as long as the process.

use std::future::pending;
use std::{io, thread};

use tokio::runtime::{Builder, Handle};

use crate::model::error::{Error, ErrorKind};
use crate::sync::{Mutex, OnceLock};

/// The thread's runtime. The first call starts it.
pub(super) fn runtime() -> Result<Handle, Error> {
    static RUNNING: OnceLock<Mutex<Option<Handle>>> = OnceLock::new();
    let mut running = RUNNING.get_or_init(Mutex::default).lock();
    if let Some(handle) = &*running {
        return Ok(handle.clone());
    }
    let handle = start().map_err(|error| {
        let message = format!("cannot start the thread that settles on Redis: {error}");
        Error::new(ErrorKind::System, message)
    })?;
    Ok(running.insert(handle).clone())
}

fn start() -> io::Result<Handle> {
    let runtime = Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    let thread = thread::Builder::new().name("penstock-redis".into());
    thread.spawn(move || runtime.block_on(pending::<()>()))?;
    Ok(handle)
}
