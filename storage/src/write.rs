//! Saves: the pages that the store lacks are copied out of the arena, and stored from the copies.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use baton_hicache::{PageId, PageKey, trailer};
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, watch};
use tokio::time::{Instant, sleep_until, timeout_at};

use crate::format;
use crate::link::batches;
use crate::part::{Part, cover};
use crate::pending::Ticket;
use crate::storage::{Rank, Saved};
use crate::store::Recency;

/// The most that copies take while they wait to be stored.
const BUFFER_BYTES: usize = 128 << 20;
/// However large a page is, one can be copied while another is stored.
const MIN_BUFFERS: usize = 2;
/// How long a save may hold its lease for want of a buffer.
const LEASE_PATIENCE: Duration = Duration::from_secs(1);
/// How long a save stands back for reads. It is bounded, so that a stalled read cannot starve writes.
const COURTESY: Duration = Duration::from_millis(100);
/// How long a save waits to hear what the store has, before it copies every page in case.
const SURVEY_PATIENCE: Duration = Duration::from_millis(50);
/// Copying so little takes less time than asking.
const UNSURVEYED_BYTES: usize = 2 << 20;
/// A failure is noticed after at most this many writes.
const BATCH: usize = 32;

/// Calls back when dropped, so a save that is cut short ends its lease too.
struct Lease {
    done: Option<Saved>,
    /// Its sender is dropped when the pages are needed back.
    fence: watch::Receiver<()>,
    has_bad_page: bool,
}

impl Lease {
    /// What `work` gives by `deadline`, and before the save is fenced. Work that need not wait is done even afterwards.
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
struct Copied {
    ticket: Ticket,
    object: Bytes,
    _buffer: OwnedSemaphorePermit,
}

pub(crate) struct Writer {
    rank: Arc<Rank>,
    buffers: Arc<Semaphore>,
    buffer_count: usize,
    /// From when a save has waited in vain for a buffer, until all are free again. No save waits for the store meanwhile.
    is_behind: AtomicBool,
    /// Bounds the calls that all saves together have open, and so their connections.
    calls: Semaphore,
}

impl Writer {
    pub fn new(rank: Arc<Rank>) -> Self {
        let buffer_count = (BUFFER_BYTES / rank.own.page_bytes().max(1)).max(MIN_BUFFERS);
        let (buffers, calls) = (Arc::new(Semaphore::new(buffer_count)), Semaphore::new(2 * rank.link.depth()));
        Self { rank, buffers, buffer_count, is_behind: false.into(), calls }
    }

    /// Accepts the pages now, and gives the work of storing them.
    pub fn save(
        self: Arc<Self>,
        chain: Vec<PageKey>,
        from: usize,
        pages: Vec<PageId>,
        fence: watch::Receiver<()>,
        done: Saved,
    ) -> impl Future<Output = ()> {
        let (mut lease, began, used) =
            (Lease { done: Some(done), fence, has_bad_page: false }, Instant::now(), Recency::now());
        self.is_behind.fetch_and(self.buffers.available_permits() < self.buffer_count, Ordering::Relaxed);
        let is_behind = self.is_behind.load(Ordering::Relaxed);
        let after = move |patience| if is_behind { began } else { began + patience };
        let tickets = self.rank.pending.accept(&chain, from, used);
        let mut pages: Vec<_> =
            tickets.into_iter().zip(pages).filter_map(|(ticket, page)| Some((ticket?, page))).collect();
        async move {
            let keys = pages.iter().map(|(ticket, _)| ticket.key).collect();
            let mut survey = self.clone().survey(chain, used, keys).boxed();
            if pages.len() * self.rank.own.page_bytes() > UNSURVEYED_BYTES {
                match lease.wait_for(&mut survey, after(SURVEY_PATIENCE)).await {
                    Some(None) => return,
                    Some(Some(stored)) => {
                        pages.drain(..stored).for_each(|(ticket, _)| ticket.settle());
                        survey = std::future::ready(Some(0)).boxed();
                    }
                    None => {}
                }
            }
            let (copies, copied) = mpsc::unbounded_channel();
            tokio::spawn(self.clone().store(survey, copied, began + COURTESY));
            self.copy_out(pages, copies, lease, after(LEASE_PATIENCE)).await;
        }
    }

    /// Marks `chain` as used, and counts how many of `keys`, from the first, the store has. Those after a hole are
    /// written again, which also replaces any that are damaged where no load can reach them.
    async fn survey(self: Arc<Self>, chain: Vec<PageKey>, used: Recency, keys: Vec<PageKey>) -> Option<usize> {
        let Rank { model, part, link, .. } = &*self.rank;
        // Before any write, so that room for the chain's tail is never made by evicting its head.
        self.in_turn(link.touch(&chain, used)).await;
        let has_ours = |parts: &Vec<Part>| parts.contains(part) || cover(parts, model, model).is_some();
        let mut stored = 0;
        for batch in batches(&keys) {
            let listed = self.in_turn(link.list(batch)).await?;
            if let Some(hole) = listed.iter().position(|parts| !has_ours(parts)) {
                return Some(stored + hole);
            }
            stored += batch.len();
        }
        Some(stored)
    }

    /// Stops at the first page that it cannot copy, since the pages after a hole are of no use.
    async fn copy_out(
        &self,
        pages: Vec<(Ticket, PageId)>,
        copies: mpsc::UnboundedSender<Copied>,
        mut lease: Lease,
        deadline: Instant,
    ) {
        let Rank { link, counters, .. } = &*self.rank;
        for (ticket, page) in pages {
            if link.is_down() {
                return;
            }
            let Some(Ok(buffer)) = lease.wait_for(self.buffers.clone().acquire_owned(), deadline).await else {
                self.is_behind.fetch_or(deadline <= Instant::now(), Ordering::Relaxed);
                return link.complain("pages were not saved", "the store takes them more slowly than they are made");
            };
            let object = match self.object(&ticket.key, page) {
                Ok(object) => object,
                Err(error) => {
                    counters.errors.increment(1);
                    lease.has_bad_page = true;
                    return link.complain("cannot copy a page from the KV pool", error);
                }
            };
            ticket.publish(object.clone());
            if copies.send(Copied { ticket, object, _buffer: buffer }).is_err() {
                return;
            }
            tokio::task::yield_now().await;
        }
    }

    fn object(&self, key: &PageKey, page: PageId) -> io::Result<Bytes> {
        let Rank { memory, model, own, .. } = &*self.rank;
        let mut object = format::header(key, own, model);
        let tiles_at = object.len();
        object.reserve_exact(own.page_bytes() + format::DIGEST_BYTES);
        let mut append = |slices: &[&[u8]]| {
            slices.iter().for_each(|slice| object.extend_from_slice(slice));
            Ok(())
        };
        // SAFETY: the page is sealed, and the save's lease outlives this call.
        unsafe { memory.read(&[own.page_span(page)], &mut append) }?;
        // A digest over a bad page would vouch for it.
        trailer::check(own, key.tag(), 0, &object[tiles_at..]).map_err(io::Error::other)?;
        Ok(format::seal(object))
    }

    /// Stores what is `copied`, but for the pages that `survey` counts.
    async fn store(
        self: Arc<Self>,
        survey: impl Future<Output = Option<usize>>,
        mut copied: mpsc::UnboundedReceiver<Copied>,
        not_after: Instant,
    ) {
        let Rank { link, reads, .. } = &*self.rank;
        let Some(stored) = survey.await else { return };
        for _ in 0..stored {
            let Some(page) = copied.recv().await else { return };
            page.ticket.settle();
        }
        let _ = timeout_at(not_after, reads.subscribe().wait_for(|&reads| reads == 0)).await;
        let mut batch = Vec::new();
        while copied.recv_many(&mut batch, BATCH).await > 0 {
            let puts: Vec<_> = batch.drain(..).map(|page| self.put(page)).collect();
            let stored: Vec<bool> = stream::iter(puts).buffer_unordered(link.depth()).collect().await;
            if stored.contains(&false) {
                return;
            }
        }
    }

    async fn put(&self, page: Copied) -> bool {
        let Rank { part, link, counters, .. } = &*self.rank;
        let stored = self.in_turn(link.put(&page.ticket.key, part, page.object, page.ticket.recency())).await;
        if stored {
            counters.written.increment(1);
            page.ticket.settle();
        }
        stored
    }

    async fn in_turn<T>(&self, call: impl Future<Output = T>) -> T {
        let _turn = self.calls.acquire().await;
        call.await
    }
}
