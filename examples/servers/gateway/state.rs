//! Keeping the buckets in a file, so that a restart refills nobody.

use std::fs::File;
use std::io::{BufReader, ErrorKind};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use penstock::KeyedLimiter;
use penstock::http::ClientKey;

#[derive(Clone)]
pub struct State {
    limiter: Arc<KeyedLimiter<ClientKey>>,
    path: PathBuf,
}

impl State {
    /// Restores the file, if there is one. One that cannot be read is an error, and is left alone.
    pub fn open(limiter: Arc<KeyedLimiter<ClientKey>>, path: PathBuf) -> Result<Self, String> {
        let cannot = |cause: String| format!("cannot restore {}: {cause}", path.display());
        match File::open(&path) {
            Ok(file) => limiter
                .restore(BufReader::new(file))
                .map_err(|error| cannot(error.to_string()))?,
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) => return Err(cannot(error.to_string())),
        }
        // A place that cannot be written is better found out now than at the end.
        let state = Self { limiter, path };
        state.save()?;
        Ok(state)
    }

    pub fn save(&self) -> Result<(), String> {
        let saved = self.limiter.save_to_file(&self.path);
        saved.map_err(|error| format!("cannot save {}: {error}", self.path.display()))
    }

    /// Saves after each `pause`, so that a crash loses little.
    pub async fn keep_saving(self, pause: Duration) {
        loop {
            tokio::time::sleep(pause).await;
            let state = self.clone();
            if let Ok(Err(error)) = tokio::task::spawn_blocking(move || state.save()).await {
                tracing::error!("{error}");
            }
        }
    }
}
