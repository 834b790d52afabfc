//! A folder as a store.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use baton_hicache::{Owner, PageKey};
use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use metrics::Counter;
use tokio::sync::Mutex;

use super::page_dir::{PageDir, if_found};
use super::quota::{FolderQuota, min_capacity_bytes};
use super::{Recency, Store};
use crate::StorageError;
use crate::part::Part;

pub(super) struct Folder {
    page_dir: PageDir,
    /// Writers queue here, so at most one thread waits for another worker's lock.
    quota: Arc<Mutex<FolderQuota>>,
    max_object_bytes: usize,
}

impl Folder {
    pub fn open(
        root: &Path,
        capacity_bytes: u64,
        page_bytes: usize,
        max_object_bytes: usize,
        evicted: Counter,
    ) -> Result<Self, StorageError> {
        let needed_bytes = min_capacity_bytes(page_bytes);
        if capacity_bytes < needed_bytes {
            return Err(StorageError::Capacity { capacity_bytes, needed_bytes });
        }
        // SAFETY: ignoring a signal runs no handler. A write past the file-size limit then fails instead of killing.
        unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
        let page_dir = PageDir::under(root);
        let mut quota = FolderQuota::new(page_dir.clone(), capacity_bytes, evicted);
        if let Err(error) = quota.trim() {
            use ErrorKind::{AlreadyExists, InvalidFilename, InvalidInput, NotADirectory};
            if matches!(error.kind(), AlreadyExists | InvalidFilename | InvalidInput | NotADirectory) {
                return Err(StorageError::Folder(root.into(), error));
            }
            tracing::warn!(store = ?root, %error, "the storage folder cannot be written to, and will be tried again");
        }
        Ok(Self { page_dir, quota: Arc::new(Mutex::new(quota)), max_object_bytes })
    }

    pub fn uncapped(root: &Path, max_object_bytes: usize) -> Self {
        let quota = FolderQuota::new(PageDir::under(root), u64::MAX, Counter::noop());
        Self { page_dir: PageDir::under(root), quota: Arc::new(Mutex::new(quota)), max_object_bytes }
    }

    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&PageDir) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let page_dir = self.page_dir.clone();
        tokio::task::spawn_blocking(move || work(&page_dir)).await?
    }
}

#[async_trait]
impl Store for Folder {
    fn concurrency(&self) -> usize {
        4
    }

    async fn probe(&self) -> io::Result<()> {
        // A missing folder counts as empty: the next write creates it again.
        self.blocking(|page_dir| if_found(std::fs::read_dir(&page_dir.path)).map(drop)).await
    }

    async fn list(&self, keys: &[PageKey]) -> io::Result<Vec<Vec<Part>>> {
        let keys = keys.to_vec();
        self.blocking(move |page_dir| keys.iter().map(|key| page_dir.list(key)).collect()).await
    }

    async fn get(&self, key: &PageKey, part: &Part) -> io::Result<Option<Bytes>> {
        let (key, part, max_bytes) = (*key, part.clone(), self.max_object_bytes);
        Ok(self.blocking(move |page_dir| page_dir.read(&key, &part, max_bytes)).await?.map(Bytes::from))
    }

    async fn put(&self, key: &PageKey, part: &Part, object: Bytes, recency: Recency, owner: Owner) -> io::Result<bool> {
        let (key, part, mut quota) = (*key, part.clone(), self.quota.clone().lock_owned().await);
        tokio::task::spawn_blocking(move || quota.put(&key, &part, &object, recency, owner)).await?
    }

    /// Leaves the ledger's count for the next scan to lower, because a damaged object's size may not be the one that
    /// was counted.
    async fn remove(&self, key: &PageKey, part: &Part) -> io::Result<()> {
        let path = self.page_dir.object_path(key, part);
        self.blocking(|_| if_found(std::fs::remove_file(path)).map(drop)).await
    }

    async fn touch(&self, chain: &[PageKey], used: Recency) -> io::Result<()> {
        let chain = chain.to_vec();
        self.blocking(move |page_dir| page_dir.touch(&chain, used)).await
    }

    fn walk(&self) -> BoxStream<'_, io::Result<Vec<(PageKey, Part)>>> {
        Box::pin(stream::once(self.blocking(PageDir::objects)))
    }
}
