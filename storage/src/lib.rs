//! The third cache tier: keeps KV pages in a folder, in Redis or in S3.

use std::sync::Arc;
use std::time::Duration;

use baton_hicache::{Block, KvMemory, Layout, PageKey, PerGroup};

/// Where pages are kept.
#[derive(Clone, Debug)]
pub struct Location(String);

impl std::str::FromStr for Location {
    type Err = StorageError;

    fn from_str(text: &str) -> Result<Self, StorageError> {
        Ok(Self(text.into()))
    }
}

impl std::fmt::Display for Location {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

/// A setting that can never work.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct StorageError(String);

/// What a rank's storage is opened with.
#[derive(Clone)]
pub struct StorageConfig {
    /// The store.
    pub location: Location,
    /// A folder's cap. `None` is the default cap.
    pub capacity_bytes: Option<u64>,
    /// The rank's arenas.
    pub memory: PerGroup<Arc<dyn KvMemory>>,
    /// The whole model's layouts.
    pub model: PerGroup<Layout>,
}

/// Given a number of pages, counted from the first.
pub type Counted = Box<dyn FnOnce(usize) + Send>;

/// One rank's way to the store. So far it keeps nothing.
pub struct Storage;

impl Storage {
    /// Opens the store.
    pub fn open(_config: StorageConfig) -> Result<Self, StorageError> {
        Ok(Self)
    }

    /// Counts the pages that the store has.
    pub fn lookup(&self, _job: u64, _keys: Vec<PageKey>, done: Counted) {
        done(0);
    }

    /// Fills `pages`.
    pub fn load(&self, _job: u64, _keys: Vec<PageKey>, _pages: Vec<Block>, done: Counted) {
        done(0);
    }

    /// Has the job finish at once.
    pub fn fence(&self, _job: u64) {}

    /// Stores the pages of `keys[from..]`.
    pub fn save(&self, _keys: Vec<PageKey>, _from: usize, _pages: Vec<Block>, done: Box<dyn FnOnce() + Send>) {
        done();
    }

    /// Blocks until every accepted page is stored or dropped, or for `patience`. Says whether nothing is pending.
    pub fn flush(&self, _patience: Duration) -> bool {
        true
    }
}
