//! The client through which jobs use a store. Every call has a timeout, a failure is counted and reads as a miss, and a
//! store that is down is not waited for.

use std::fmt::Display;
use std::io;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use baton_hicache::{Owner, PageKey};
use bytes::Bytes;
use metrics::Counter;
use tokio::sync::Notify;

use crate::Location;
use crate::part::Part;
use crate::store::{Recency, Store};

/// The timeout of a call that moves no page.
const METADATA_TIMEOUT: Duration = Duration::from_secs(2);
/// The timeout of a call that moves a page. It is a second longer for each [`SLOWEST_BYTES_PER_SECOND`] of the page.
const OBJECT_TIMEOUT: Duration = Duration::from_secs(5);
const SLOWEST_BYTES_PER_SECOND: usize = 8 << 20;
/// The most pages that are listed in one call.
const LIST_BATCH: usize = 32;
const PROBE_INTERVAL: Duration = Duration::from_millis(250);
const LOG_INTERVAL: Duration = Duration::from_secs(30);

pub(crate) struct StoreClient {
    store: Box<dyn Store>,
    location: Location,
    object_timeout: Duration,
    errors: Counter,
    down: AtomicBool,
    probe_needed: Notify,
    logged_at: Mutex<Option<Instant>>,
}

impl StoreClient {
    pub fn new(store: Box<dyn Store>, location: Location, page_bytes: usize, errors: Counter) -> Self {
        let object_timeout = OBJECT_TIMEOUT + Duration::from_secs((page_bytes / SLOWEST_BYTES_PER_SECOND) as u64);
        Self {
            store,
            location,
            object_timeout,
            errors,
            down: false.into(),
            probe_needed: Notify::new(),
            logged_at: None.into(),
        }
    }

    /// The health check. It probes the store at the start, and after any failure until it answers. Only a failed probe
    /// marks the store down, so one stalled read or refused write costs other jobs nothing.
    pub async fn monitor(&self) {
        loop {
            while let Err(error) = with_timeout(METADATA_TIMEOUT, self.store.probe()).await {
                // Counted first, so that whoever gets a miss because of it also sees the error.
                self.errors.increment(1);
                self.down.store(true, Ordering::Release);
                self.warn_throttled("the storage tier is unavailable, and will be tried again", error);
                tokio::time::sleep(PROBE_INTERVAL).await;
            }
            if self.down.swap(false, Ordering::Relaxed) {
                tracing::info!(store = ?self.location, "the storage tier is available");
            }
            self.probe_needed.notified().await;
        }
    }

    pub fn is_down(&self) -> bool {
        self.down.load(Ordering::Acquire)
    }

    pub fn concurrency(&self) -> usize {
        self.store.concurrency()
    }

    pub async fn list(&self, keys: &[PageKey]) -> Option<Vec<Vec<Part>>> {
        self.call("cannot look pages up in storage", METADATA_TIMEOUT, self.store.list(keys)).await
    }

    /// `None` if the store failed, and `Some(None)` if it has no such object.
    pub async fn get(&self, key: &PageKey, part: &Part) -> Option<Option<Bytes>> {
        self.call("cannot read from storage", self.object_timeout, self.store.get(key, part)).await
    }

    /// Returns whether the object was stored.
    pub async fn put(&self, key: &PageKey, part: &Part, object: Bytes, recency: Recency, owner: Owner) -> bool {
        let put = self.store.put(key, part, object, recency, owner);
        self.call("cannot write to storage", self.object_timeout, put).await.unwrap_or(false)
    }

    /// Returns whether the object is gone.
    pub async fn remove(&self, key: &PageKey, part: &Part) -> bool {
        self.call("cannot remove a damaged page from storage", METADATA_TIMEOUT, self.store.remove(key, part))
            .await
            .is_some()
    }

    pub async fn touch(&self, chain: &[PageKey], used: Recency) {
        self.call("cannot mark pages in storage as used", METADATA_TIMEOUT, self.store.touch(chain, used)).await;
    }

    /// Logs a warning, at most once in [`LOG_INTERVAL`].
    pub fn warn_throttled(&self, what: &str, cause: impl Display) {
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
            self.warn_throttled(what, error);
            self.probe_needed.notify_one();
        };
        with_timeout(timeout, call).await.map_err(failed).ok()
    }
}

/// Splits a chain's keys into batches for listing. The store mostly lacks even the first page, so that one goes alone.
pub(crate) fn batches(keys: &[PageKey]) -> Vec<&[PageKey]> {
    keys.chunks(1).take(1).chain(keys.get(1..).unwrap_or_default().chunks(LIST_BATCH)).collect()
}

pub(crate) async fn with_timeout<T>(timeout: Duration, call: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    let late = |_| io::Error::new(io::ErrorKind::TimedOut, format!("no answer in {timeout:?}"));
    tokio::time::timeout(timeout, call).await.map_err(late)?
}
