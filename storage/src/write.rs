//! Saves: the pages that the store lacks are copied out of the arena, and stored from the copies.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use baton_hicache::{Owner, PageId, PageKey, trailer};
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, watch};
use tokio::time::{Instant, sleep_until, timeout_at};

use crate::client::batches;
use crate::context::StorageContext;
use crate::format;
use crate::part::{Part, cover};
use crate::pending::PendingWrite;
use crate::store::Recency;

/// The most memory that copies take while they wait to be stored.
const BUFFER_BYTES: usize = 128 << 20;
/// However large a page is, the snapshots that a prompt and its answer leave can all wait.
const MIN_BUFFERS: usize = 4;
/// How long a save may hold its lease while it waits for buffers.
const LEASE_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a save yields to running reads. It is bounded, so that a stalled read cannot starve writes.
const MAX_YIELD_TO_READS: Duration = Duration::from_millis(100);
/// How long a save waits to learn which pages the store has. After that it copies every page, in case.
const LISTING_TIMEOUT: Duration = Duration::from_millis(50);
/// A save of at most this many bytes copies without asking the store first, which would take longer.
const MAX_UNLISTED_BYTES: usize = 2 << 20;
/// Pages are written in batches of this many, so a failure is noticed within one batch.
const BATCH: usize = 32;

/// The callback of a save. It is told whether a page could not be saved because it failed its check.
pub type Saved = Box<dyn FnOnce(bool) + Send>;

/// The caller's lease on the pages. It calls back when dropped, so a save that is cut short ends its lease too.
struct Lease {
    done: Option<Saved>,
    /// Its sender is dropped when the pages are needed back.
    fence: watch::Receiver<()>,
    has_bad_page: bool,
}

impl Lease {
    /// Waits for `work` until `deadline` or the fence. Work that is ready at once is done even after those.
    async fn wait_for<T>(&mut self, work: impl Future<Output = T>, deadline: Instant) -> Option<T> {
        tokio::select! {
            biased;
            result = work => Some(result),
            _ = self.fence.changed() => None,
            () = sleep_until(deadline) => None,
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(done) = self.done.take() {
            done(self.has_bad_page);
        }
    }
}

/// A page on its way to the store.
struct CopiedPage {
    pending_write: PendingWrite,
    object: Bytes,
    _buffer: OwnedSemaphorePermit,
}

pub(crate) struct Writer {
    context: Arc<StorageContext>,
    buffers: Arc<Semaphore>,
    buffer_count: usize,
    /// Set when a save times out on a buffer, and cleared when all buffers are free again. While it is set, no save
    /// waits for the store.
    is_behind: AtomicBool,
    /// Bounds the calls that all saves together have open, and so their connections.
    calls: Semaphore,
}

impl Writer {
    pub fn new(context: Arc<StorageContext>) -> Self {
        let buffer_count = (BUFFER_BYTES / context.own.page_bytes().max(1)).max(MIN_BUFFERS);
        let (buffers, calls) =
            (Arc::new(Semaphore::new(buffer_count)), Semaphore::new(2 * context.client.concurrency()));
        Self { context, buffers, buffer_count, is_behind: false.into(), calls }
    }

    /// Accepts the pages now, and returns the future that stores them.
    pub fn save(
        self: Arc<Self>,
        chain: Vec<PageKey>,
        from: usize,
        pages: Vec<PageId>,
        owner: Owner,
        fence: watch::Receiver<()>,
        done: Saved,
    ) -> impl Future<Output = ()> {
        let (mut lease, began, used) =
            (Lease { done: Some(done), fence, has_bad_page: false }, Instant::now(), Recency::now());
        self.is_behind.fetch_and(self.buffers.available_permits() < self.buffer_count, Ordering::Relaxed);
        let is_behind = self.is_behind.load(Ordering::Relaxed);
        let after = move |timeout| if is_behind { began } else { began + timeout };
        let pending_writes = self.context.pending.accept(&chain, from, used);
        let mut pages: Vec<_> = pending_writes
            .into_iter()
            .zip(pages)
            .filter_map(|(pending_write, page)| Some((pending_write?, page)))
            .collect();
        async move {
            let keys = pages.iter().map(|(pending_write, _)| pending_write.key).collect();
            let mut already_stored = self.clone().count_stored(chain, used, keys).boxed();
            if pages.len() * self.context.own.page_bytes() > MAX_UNLISTED_BYTES {
                match lease.wait_for(&mut already_stored, after(LISTING_TIMEOUT)).await {
                    Some(None) => return,
                    Some(Some(stored)) => {
                        pages.drain(..stored).for_each(|(pending_write, _)| pending_write.mark_stored());
                        already_stored = std::future::ready(Some(0)).boxed();
                    }
                    None => {}
                }
            }
            let (copies, copied) = mpsc::unbounded_channel();
            tokio::spawn(self.clone().store(already_stored, copied, owner, began + MAX_YIELD_TO_READS));
            self.copy_out(pages, copies, lease, after(LEASE_TIMEOUT)).await;
        }
    }

    /// Marks `chain` as used, and counts how many of `keys`, from the first, the store has. Those after a hole are
    /// written again, which also replaces any that are damaged where no load can reach them.
    async fn count_stored(self: Arc<Self>, chain: Vec<PageKey>, used: Recency, keys: Vec<PageKey>) -> Option<usize> {
        let StorageContext { model, part, client, .. } = &*self.context;
        // Done before any write, so that room for the chain's tail is never made by evicting its head.
        self.with_permit(client.touch(&chain, used)).await;
        let has_ours = |parts: &Vec<Part>| parts.contains(part) || cover(parts, model, model).is_some();
        let mut stored = 0;
        for batch in batches(&keys) {
            let listed = self.with_permit(client.list(batch)).await?;
            if let Some(hole) = listed.iter().position(|parts| !has_ours(parts)) {
                return Some(stored + hole);
            }
            stored += batch.len();
        }
        Some(stored)
    }

    /// Copies pages out of the arena. It stops at the first that it cannot copy, since the pages after a hole are of no
    /// use.
    async fn copy_out(
        &self,
        pages: Vec<(PendingWrite, PageId)>,
        copies: mpsc::UnboundedSender<CopiedPage>,
        mut lease: Lease,
        deadline: Instant,
    ) {
        let StorageContext { client, counters, .. } = &*self.context;
        for (pending_write, page) in pages {
            if client.is_down() {
                return;
            }
            let Some(Ok(buffer)) = lease.wait_for(self.buffers.clone().acquire_owned(), deadline).await else {
                self.is_behind.fetch_or(deadline <= Instant::now(), Ordering::Relaxed);
                return client
                    .warn_throttled("pages were not saved", "the store takes them more slowly than they are made");
            };
            let object = match self.object(&pending_write.key, page) {
                Ok(object) => object,
                Err(error) => {
                    counters.errors.increment(1);
                    lease.has_bad_page = true;
                    return client.warn_throttled("cannot copy a page from the KV pool", error);
                }
            };
            pending_write.publish(object.clone());
            if copies.send(CopiedPage { pending_write, object, _buffer: buffer }).is_err() {
                return;
            }
            tokio::task::yield_now().await;
        }
    }

    fn object(&self, key: &PageKey, page: PageId) -> io::Result<Bytes> {
        let StorageContext { memory, model, own, .. } = &*self.context;
        let mut object = format::header(key, own, model);
        let tiles_at = object.len();
        object.reserve_exact(own.page_bytes() + format::DIGEST_BYTES);
        let mut append = |slices: &[&[u8]]| {
            slices.iter().for_each(|slice| object.extend_from_slice(slice));
            Ok(())
        };
        // SAFETY: the page is sealed, and the save's lease outlives this call.
        unsafe { memory.read(&[own.page_span(page)], &mut append) }?;
        // Checked before sealing, because a digest over a damaged page would make it look intact.
        trailer::check(own, key.tag(), 0, &object[tiles_at..]).map_err(io::Error::other)?;
        Ok(format::seal(object))
    }

    /// Stores the pages from `copied`, except the leading ones that `already_stored` counts.
    async fn store(
        self: Arc<Self>,
        already_stored: impl Future<Output = Option<usize>>,
        mut copied: mpsc::UnboundedReceiver<CopiedPage>,
        owner: Owner,
        not_after: Instant,
    ) {
        let StorageContext { client, reads, .. } = &*self.context;
        let Some(stored) = already_stored.await else { return };
        for _ in 0..stored {
            let Some(page) = copied.recv().await else { return };
            page.pending_write.mark_stored();
        }
        let _ = timeout_at(not_after, reads.subscribe().wait_for(|&reads| reads == 0)).await;
        let mut batch = Vec::new();
        while copied.recv_many(&mut batch, BATCH).await > 0 {
            let puts: Vec<_> = batch.drain(..).map(|page| self.put(page, owner)).collect();
            let stored: Vec<bool> = stream::iter(puts).buffer_unordered(client.concurrency()).collect().await;
            if stored.contains(&false) {
                return;
            }
        }
    }

    async fn put(&self, page: CopiedPage, owner: Owner) -> bool {
        let StorageContext { part, client, counters, .. } = &*self.context;
        let stored = self
            .with_permit(client.put(&page.pending_write.key, part, page.object, page.pending_write.recency(), owner))
            .await;
        if stored {
            counters.written.increment(1);
            page.pending_write.mark_stored();
        }
        stored
    }

    async fn with_permit<T>(&self, call: impl Future<Output = T>) -> T {
        let _permit = self.calls.acquire().await;
        call.await
    }
}
