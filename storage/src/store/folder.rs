//! A folder as a store.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use baton_hicache::PageKey;
use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use metrics::Counter;
use tokio::sync::Mutex;

use super::ledger::{Ledger, min_capacity_bytes};
use super::shelf::{Shelf, if_found};
use super::{Recency, Store};
use crate::StorageError;
use crate::part::Part;

pub(super) struct Folder {
    shelf: Shelf,
    /// Writers queue here, so at most one thread waits for another worker's lock.
    ledger: Arc<Mutex<Ledger>>,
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
        let shelf = Shelf::under(root);
        let mut ledger = Ledger::new(shelf.clone(), capacity_bytes, evicted);
        if let Err(error) = ledger.trim() {
            use ErrorKind::{AlreadyExists, InvalidFilename, InvalidInput, NotADirectory};
            if matches!(error.kind(), AlreadyExists | InvalidFilename | InvalidInput | NotADirectory) {
                return Err(StorageError::Folder(root.into(), error));
            }
            tracing::warn!(store = ?root, %error, "the storage folder cannot be written to, and will be tried again");
        }
        Ok(Self { shelf, ledger: Arc::new(Mutex::new(ledger)), max_object_bytes })
    }

    pub fn uncapped(root: &Path, max_object_bytes: usize) -> Self {
        let ledger = Ledger::new(Shelf::under(root), u64::MAX, Counter::noop());
        Self { shelf: Shelf::under(root), ledger: Arc::new(Mutex::new(ledger)), max_object_bytes }
    }

    async fn on_shelf<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Shelf) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let shelf = self.shelf.clone();
        tokio::task::spawn_blocking(move || work(&shelf)).await?
    }
}

#[async_trait]
impl Store for Folder {
    fn depth(&self) -> usize {
        4
    }

    async fn probe(&self) -> io::Result<()> {
        // A folder that has gone is an empty one: the next write makes it again.
        self.on_shelf(|shelf| if_found(std::fs::read_dir(&shelf.path)).map(drop)).await
    }

    async fn list(&self, keys: &[PageKey]) -> io::Result<Vec<Vec<Part>>> {
        let keys = keys.to_vec();
        self.on_shelf(move |shelf| keys.iter().map(|key| shelf.list(key)).collect()).await
    }

    async fn get(&self, key: &PageKey, part: &Part) -> io::Result<Option<Bytes>> {
        let (key, part, max_bytes) = (*key, part.clone(), self.max_object_bytes);
        Ok(self.on_shelf(move |shelf| shelf.read(&key, &part, max_bytes)).await?.map(Bytes::from))
    }

    async fn put(&self, key: &PageKey, part: &Part, object: Bytes, recency: Recency) -> io::Result<bool> {
        let (key, part, mut ledger) = (*key, part.clone(), self.ledger.clone().lock_owned().await);
        tokio::task::spawn_blocking(move || ledger.put(&key, &part, &object, recency)).await?
    }

    /// A damaged object's size may not be the one that was counted, so the count is left for the next census to lower.
    async fn remove(&self, key: &PageKey, part: &Part) -> io::Result<()> {
        let path = self.shelf.object_path(key, part);
        self.on_shelf(|_| if_found(std::fs::remove_file(path)).map(drop)).await
    }

    async fn touch(&self, chain: &[PageKey], used: Recency) -> io::Result<()> {
        let chain = chain.to_vec();
        self.on_shelf(move |shelf| shelf.touch(&chain, used)).await
    }

    fn walk(&self) -> BoxStream<'_, io::Result<Vec<(PageKey, Part)>>> {
        Box::pin(stream::once(self.on_shelf(Shelf::objects)))
    }
}
