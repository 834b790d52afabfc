//! Checks every object in a store, whatever model or numerics it is from.

use std::io;
use std::time::Duration;

use baton_hicache::PageKey;
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::client::with_timeout;
use crate::format::{self, ObjectError};
use crate::part::Part;
use crate::store::{self, Store};
use crate::{Location, StorageError};

/// The timeout of each call. It is long, because no request is waiting and a folder's listing is one call.
const CALL_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_OBJECT_BYTES: usize = 1 << 30;

/// What a scrub found, in objects.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Scrubbed {
    /// Objects that passed every check.
    pub sound: u64,
    /// Objects that failed a check, and were removed.
    pub damaged: u64,
    /// Objects that were left alone, because they have a later format version or 1 GiB or more.
    pub passed_over: u64,
}

/// Checks every object and removes the damaged. Workers may be using the store. It evicts nothing, and marks nothing in
/// a folder as used. It must run in a tokio runtime, whose blocking threads do the checking.
pub async fn scrub(location: &Location) -> Result<Scrubbed, StorageError> {
    let store = store::connect(location, MAX_OBJECT_BYTES)?;
    walk(&*store).await.map_err(StorageError::Scrub)
}

async fn walk(store: &dyn Store) -> io::Result<Scrubbed> {
    let (mut batches, mut found) = (store.walk(), Scrubbed::default());
    while let Some(batch) = with_timeout(CALL_TIMEOUT, batches.try_next()).await? {
        let mut checks =
            stream::iter(batch).map(|(key, part)| check(store, key, part)).buffer_unordered(store.concurrency());
        while let Some(outcome) = checks.try_next().await? {
            match outcome {
                ScrubOutcome::Sound => found.sound += 1,
                ScrubOutcome::Damaged => found.damaged += 1,
                ScrubOutcome::PassedOver => found.passed_over += 1,
                ScrubOutcome::Evicted => {}
            }
        }
    }
    Ok(found)
}

enum ScrubOutcome {
    Sound,
    Damaged,
    PassedOver,
    Evicted,
}

async fn check(store: &dyn Store, key: PageKey, part: Part) -> io::Result<ScrubOutcome> {
    let Some(object) = with_timeout(CALL_TIMEOUT, store.get(&key, &part)).await? else {
        return Ok(ScrubOutcome::Evicted);
    };
    if object.len() >= MAX_OBJECT_BYTES {
        return Ok(ScrubOutcome::PassedOver);
    }
    let named = part.clone();
    match tokio::task::spawn_blocking(move || format::verify(&object, &key, &named)).await? {
        Ok(()) => Ok(ScrubOutcome::Sound),
        Err(ObjectError::Newer(_)) => Ok(ScrubOutcome::PassedOver),
        Err(_) => with_timeout(CALL_TIMEOUT, store.remove(&key, &part)).await.map(|()| ScrubOutcome::Damaged),
    }
}
