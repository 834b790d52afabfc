//! A store as jobs use it: every call has a deadline, a failure is counted and reads as a miss, and a store that is
//! down is not waited for.

use std::fmt::Display;
use std::io;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use baton_hicache::PageKey;
use bytes::Bytes;
use metrics::Counter;
use tokio::sync::Notify;

use crate::Location;
use crate::part::Part;
use crate::store::{Recency, Store};

/// For a call that moves names.
const ASK_TIMEOUT: Duration = Duration::from_secs(2);
/// For a call that moves a page.
const MOVE_TIMEOUT: Duration = Duration::from_secs(5);
/// Pages that the store is asked about at once.
const LIST_BATCH: usize = 32;
const PROBE_INTERVAL: Duration = Duration::from_millis(250);
const LOG_INTERVAL: Duration = Duration::from_secs(30);

pub(crate) struct Link {
    store: Box<dyn Store>,
    location: Location,
    errors: Counter,
    down: AtomicBool,
    suspected: Notify,
    logged_at: Mutex<Option<Instant>>,
}

impl Link {
    pub fn new(store: Box<dyn Store>, location: Location, errors: Counter) -> Self {
        Self { store, location, errors, down: false.into(), suspected: Notify::new(), logged_at: None.into() }
    }

    /// Probes the store at the start, and after any failure until it answers. Only a failed probe marks it down, so
    /// one stalled read or a refused write costs other jobs nothing.
    pub async fn watch(&self) {
        loop {
            while let Err(error) = within(ASK_TIMEOUT, self.store.probe()).await {
                self.down.store(true, Ordering::Relaxed);
                self.errors.increment(1);
                self.complain("the storage tier is unavailable, and will be tried again", error);
                tokio::time::sleep(PROBE_INTERVAL).await;
            }
            if self.down.swap(false, Ordering::Relaxed) {
                tracing::info!(store = ?self.location, "the storage tier is available");
            }
            self.suspected.notified().await;
        }
    }

    pub fn is_down(&self) -> bool {
        self.down.load(Ordering::Relaxed)
    }

    pub fn depth(&self) -> usize {
        self.store.depth()
    }

    pub async fn list(&self, keys: &[PageKey]) -> Option<Vec<Vec<Part>>> {
        self.call("cannot look pages up in storage", ASK_TIMEOUT, self.store.list(keys)).await
    }

    /// `None` if the store failed, and `Some(None)` if it has no such object.
    pub async fn get(&self, key: &PageKey, part: &Part) -> Option<Option<Bytes>> {
        self.call("cannot read from storage", MOVE_TIMEOUT, self.store.get(key, part)).await
    }

    /// Says whether the object was stored.
    pub async fn put(&self, key: &PageKey, part: &Part, object: Bytes, recency: Recency) -> bool {
        let put = self.store.put(key, part, object, recency);
        self.call("cannot write to storage", MOVE_TIMEOUT, put).await.unwrap_or(false)
    }

    /// Says whether the object is gone.
    pub async fn remove(&self, key: &PageKey, part: &Part) -> bool {
        self.call("cannot remove a damaged page from storage", ASK_TIMEOUT, self.store.remove(key, part))
            .await
            .is_some()
    }

    pub async fn touch(&self, chain: &[PageKey], used: Recency) {
        self.call("cannot mark pages in storage as used", ASK_TIMEOUT, self.store.touch(chain, used)).await;
    }

    /// Logs a trouble, unless one was logged lately.
    pub fn complain(&self, what: &str, cause: impl Display) {
        let mut logged_at = self.logged_at.lock().unwrap();
        if logged_at.is_none_or(|at| at.elapsed() >= LOG_INTERVAL) {
            *logged_at = Some(Instant::now());
            tracing::warn!(store = ?self.location, cause = ?cause.to_string(), "{what}");
        }
    }

    async fn call<T>(&self, what: &str, timeout: Duration, call: impl Future<Output = io::Result<T>>) -> Option<T> {
        if self.is_down() {
            return None;
        }
        let failed = |error| {
            self.errors.increment(1);
            self.complain(what, error);
            self.suspected.notify_one();
        };
        within(timeout, call).await.map_err(failed).ok()
    }
}

/// How to ask for the end of a chain that the store has. It mostly lacks the first page, so that one goes alone.
pub(crate) fn batches(keys: &[PageKey]) -> Vec<&[PageKey]> {
    keys.chunks(1).take(1).chain(keys.get(1..).unwrap_or_default().chunks(LIST_BATCH)).collect()
}

pub(crate) async fn within<T>(timeout: Duration, call: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    let late = |_| io::Error::new(io::ErrorKind::TimedOut, format!("no answer in {timeout:?}"));
    tokio::time::timeout(timeout, call).await.map_err(late)?
}
