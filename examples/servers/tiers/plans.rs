//! The plans and their users, from a TOML file that is read again when it changes.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::sync::{Arc, RwLock};
use std::time::Duration;

use penstock::{Limiter, Quota};
use serde::Deserialize;
use toml::Spanned;

/// The file, as it is written.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    anonymous: Spanned<Quota>,
    search_trial: Option<Spanned<Quota>>,
    plans: BTreeMap<String, Spanned<Quota>>,
    users: BTreeMap<String, Entry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    plan: Spanned<String>,
    key: Spanned<String>,
    password: String,
    #[serde(default)]
    admin: bool,
}

pub struct Plans {
    pub anonymous: Arc<Quota>,
    pub search_trial: Option<Arc<Quota>>,
    /// By API key.
    pub users: HashMap<String, User>,
}

pub struct User {
    pub name: String,
    pub plan: String,
    pub quota: Arc<Quota>,
    pub password: String,
    pub is_admin: bool,
}

/// A mistake, and the offset in the file at which it starts.
type Mistake = (usize, String);

impl Plans {
    /// An error gives the line, but never quotes it, since it may hold a key.
    fn parse(path: &Path, bytes: &[u8]) -> Result<Self, String> {
        Self::check(bytes).map_err(|(offset, message)| {
            let line = bytes
                .iter()
                .take(offset)
                .filter(|&&byte| byte == b'\n')
                .count()
                + 1;
            format!("{}, line {line}: {message}", path.display())
        })
    }

    fn check(bytes: &[u8]) -> Result<Self, Mistake> {
        let text = str::from_utf8(bytes)
            .map_err(|error| (error.valid_up_to(), "save the file as UTF-8".into()))?;
        let file: File = toml::from_str(text).map_err(|error| {
            let offset = error.span().map_or(0, |span| span.start);
            (offset, error.message().replace('\n', "; "))
        })?;
        let mut quotas = HashMap::new();
        for (name, quota) in file.plans {
            quotas.insert(name, in_range(quota)?);
        }
        let mut users = HashMap::new();
        for (name, entry) in file.users {
            let (plan, key) = (entry.plan.get_ref(), entry.key.get_ref().trim());
            let Some(quota) = quotas.get(plan) else {
                return Err((
                    entry.plan.span().start,
                    format!("there is no plan {plan:?}"),
                ));
            };
            if key.is_empty() || !key.is_ascii() || users.contains_key(key) {
                let message = format!("{name:?} needs a key in ASCII that nobody else has");
                return Err((entry.key.span().start, message));
            }
            let user = User {
                name,
                plan: plan.clone(),
                quota: quota.clone(),
                password: entry.password,
                is_admin: entry.admin,
            };
            users.insert(key.to_owned(), user);
        }
        Ok(Self {
            anonymous: in_range(file.anonymous)?,
            search_trial: file.search_trial.map(in_range).transpose()?,
            users,
        })
    }
}

/// A quota's values are checked when a limiter is built on it.
fn in_range(quota: Spanned<Quota>) -> Result<Arc<Quota>, Mistake> {
    match Limiter::new(quota.get_ref().clone()) {
        Ok(_) => Ok(Arc::new(quota.into_inner())),
        Err(error) => Err((quota.span().start, error.to_string())),
    }
}

/// The last plans that were read without a mistake.
#[derive(Clone)]
pub struct LivePlans(Arc<RwLock<Arc<Plans>>>);

impl LivePlans {
    /// Reads the file, and starts a thread that follows its changes.
    pub fn follow(path: PathBuf) -> Result<Self, String> {
        let read = |path: &Path| {
            std::fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))
        };
        let mut last = read(&path);
        let plans = Plans::parse(&path, last.as_ref()?)?;
        let live = Self(Arc::new(RwLock::new(Arc::new(plans))));
        let (shared, mut applied) = (live.0.clone(), last.clone());
        std::thread::spawn(move || {
            loop {
                std::thread::sleep(Duration::from_millis(200));
                // An editor may be halfway through saving, so the file must read the same twice.
                let before = std::mem::replace(&mut last, read(&path));
                if last != before || last == applied {
                    continue;
                }
                applied = last.clone();
                match last.clone().and_then(|bytes| Plans::parse(&path, &bytes)) {
                    Ok(plans) => {
                        *shared.write().unwrap() = Arc::new(plans);
                        println!("the plans were reloaded");
                    }
                    Err(error) => println!("the old plans stay: {error}"),
                }
            }
        });
        Ok(live)
    }

    pub fn get(&self) -> Arc<Plans> {
        self.0.read().unwrap().clone()
    }
}
