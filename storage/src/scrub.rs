//! Checks every object in a store, whatever model or numerics it is from.

use std::io;
use std::time::Duration;

use baton_hicache::PageKey;
use futures_util::{StreamExt, TryStreamExt, stream};

use crate::format::{self, Flaw};
use crate::link::within;
use crate::part::Part;
use crate::store::{self, Store};
use crate::{Location, StorageError};

/// For each call. No request is waiting, and a folder's listing is one call.
const PATIENCE: Duration = Duration::from_secs(60);
const MAX_OBJECT_BYTES: usize = 1 << 30;

/// What a scrub found, in objects.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Scrubbed {
    /// They passed every check.
    pub sound: u64,
    /// They failed one, and were removed.
    pub damaged: u64,
    /// They are in a later version of the format, or of 1 GiB or more, and were left alone.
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
    while let Some(batch) = within(PATIENCE, batches.try_next()).await? {
        let mut checks = stream::iter(batch).map(|(key, part)| check(store, key, part)).buffer_unordered(store.depth());
        while let Some(verdict) = checks.try_next().await? {
            match verdict {
                Verdict::Sound => found.sound += 1,
                Verdict::Damaged => found.damaged += 1,
                Verdict::PassedOver => found.passed_over += 1,
                Verdict::Evicted => {}
            }
        }
    }
    Ok(found)
}

enum Verdict {
    Sound,
    Damaged,
    PassedOver,
    Evicted,
}

async fn check(store: &dyn Store, key: PageKey, part: Part) -> io::Result<Verdict> {
    let Some(object) = within(PATIENCE, store.get(&key, &part)).await? else { return Ok(Verdict::Evicted) };
    if object.len() >= MAX_OBJECT_BYTES {
        return Ok(Verdict::PassedOver);
    }
    let named = part.clone();
    match tokio::task::spawn_blocking(move || format::verify(&object, &key, &named)).await? {
        Ok(()) => Ok(Verdict::Sound),
        Err(Flaw::Newer(_)) => Ok(Verdict::PassedOver),
        Err(_) => within(PATIENCE, store.remove(&key, &part)).await.map(|()| Verdict::Damaged),
    }
}
