//! The `Store` trait, which the folder, Redis and S3 back ends implement.

mod disk;
mod eviction;
mod folder;
mod page_dir;
mod quota;
mod redis;
mod s3;

use std::io;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use baton_hicache::{Owner, PageKey};
use bytes::Bytes;
use futures_util::stream::BoxStream;
use metrics::Counter;

use crate::location::StoreAddress;
use crate::part::Part;
use crate::{Location, StorageError};

/// A folder's cap when none is given.
pub const DEFAULT_CAPACITY_BYTES: u64 = 10 << 30;

/// When a page was last used. Each page of a chain is a nanosecond older than its parent, so the least recently used
/// page is never the parent of another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Recency(SystemTime);

impl Recency {
    pub fn now() -> Self {
        Self(SystemTime::now())
    }

    /// The recency of the page `depth` pages down a chain whose head has this recency.
    pub fn at_depth(self, depth: usize) -> Self {
        Self(self.0 - Duration::from_nanos(depth as u64))
    }
}

/// Keeps objects under a page's key and a part's name. A call may be dropped at any point.
#[async_trait]
pub(crate) trait Store: Send + Sync {
    /// How many calls it is worth making at once.
    fn concurrency(&self) -> usize;

    /// Succeeds if the store can be read from.
    async fn probe(&self) -> io::Result<()>;

    /// Lists the stored parts of each page. If the whole page is stored, the other parts may be left out.
    async fn list(&self, keys: &[PageKey]) -> io::Result<Vec<Vec<Part>>>;

    async fn get(&self, key: &PageKey, part: &Part) -> io::Result<Option<Bytes>>;

    /// Stores all of `object` or none. Returns `false` if the store is full of more recent pages.
    async fn put(&self, key: &PageKey, part: &Part, object: Bytes, recency: Recency, owner: Owner) -> io::Result<bool>;

    async fn remove(&self, key: &PageKey, part: &Part) -> io::Result<()>;

    /// Marks those pages of `chain` that it has as used.
    async fn touch(&self, chain: &[PageKey], used: Recency) -> io::Result<()>;

    /// Lists every object, in batches.
    fn walk(&self) -> BoxStream<'_, io::Result<Vec<(PageKey, Part)>>>;
}

/// Makes a client for a model whose pages have `page_bytes` of tiles. Nothing is sent yet.
pub(crate) fn open(
    location: &Location,
    capacity_bytes: Option<u64>,
    page_bytes: usize,
    evicted: Counter,
) -> Result<Box<dyn Store>, StorageError> {
    // At most this much of an object is read, so a huge one fails its digest like any other damaged one.
    let max_object_bytes = 2 * page_bytes + (1 << 20);
    if let StoreAddress::Folder(root) = &location.0 {
        let capacity_bytes = capacity_bytes.unwrap_or(DEFAULT_CAPACITY_BYTES);
        return Ok(Box::new(folder::Folder::open(root, capacity_bytes, page_bytes, max_object_bytes, evicted)?));
    }
    if capacity_bytes.is_some() {
        tracing::warn!(store = ?location, "the storage size applies only to a folder; set this store's limit on its server");
    }
    connect(location, max_object_bytes)
}

/// Makes a client that puts no cap on a folder.
pub(crate) fn connect(location: &Location, max_object_bytes: usize) -> Result<Box<dyn Store>, StorageError> {
    // This fails if a provider is already installed, which is fine.
    #[allow(deprecated, reason = "the other provider needs cmake")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    Ok(match &location.0 {
        StoreAddress::Folder(root) => Box::new(folder::Folder::uncapped(root, max_object_bytes)),
        StoreAddress::Redis(url) => Box::new(redis::Redis(redis::Single::new(url)?)),
        StoreAddress::RedisCluster(nodes) => Box::new(redis::Redis(redis::Cluster::new(nodes)?)),
        StoreAddress::S3 { bucket, prefix, variables } => {
            Box::new(s3::S3::new(bucket, prefix, variables, max_object_bytes)?)
        }
    })
}

/// A page's name in every store: its key, in 64 lower-case hexadecimal digits.
fn page_name(key: &PageKey) -> String {
    blake3::Hash::from_bytes(*key.as_bytes()).to_string()
}

fn parse_page_name(name: &str) -> Option<PageKey> {
    let key = PageKey::from_bytes(blake3::Hash::from_hex(name).ok()?.into());
    (page_name(&key) == name).then_some(key)
}
