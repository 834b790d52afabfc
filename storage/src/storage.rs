//! The crate's entry point. It opens a store for one rank, and starts and fences jobs.

use std::collections::HashMap;
use std::num::NonZero;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use baton_hicache::{KvMemory, Layout, Owner, PageId, PageKey};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::watch;

use crate::client::StoreClient;
use crate::context::{Blocklist, StorageContext};
use crate::counters::Counters;
use crate::forget::forget;
use crate::part::Part;
use crate::pending::PendingPages;
use crate::read::{Counted, ReadProgress, Reader};
use crate::write::{Saved, Writer};
use crate::{Location, StorageError, store};

/// Threads that check and copy pages. More would only compete for memory bandwidth.
const MAX_THREADS: usize = 4;
/// Threads that wait for a file system or a name server.
const MAX_BLOCKING_THREADS: usize = 32;

/// What a rank's storage is opened with.
#[derive(Clone)]
pub struct StorageConfig {
    /// Where the store is.
    pub location: Location,
    /// A folder's cap, by default [`crate::DEFAULT_CAPACITY_BYTES`]. Other stores enforce their own.
    pub capacity_bytes: Option<u64>,
    /// The rank's arena for one cache group. Its layout is the rank's part of a page.
    pub memory: Arc<dyn KvMemory>,
    /// That group's layout in the whole model.
    pub model: Layout,
}

/// One rank's access to the store, for one cache group. Groups may share a store if their pages have different keys.
/// Only `open` and `flush` block.
///
/// Every callback is called exactly once, from any thread, even if this is dropped first.
pub struct Storage {
    context: Arc<StorageContext>,
    reader: Arc<Reader>,
    writer: Arc<Writer>,
    /// Dropping a job's sender fences it.
    jobs: Arc<Mutex<HashMap<u64, watch::Sender<()>>>>,
    /// `None` only during `drop`.
    runtime: Option<Runtime>,
}

impl Storage {
    /// Fails only on a setting that can never work. A store that is absent or down is logged and tried again.
    pub fn open(config: StorageConfig) -> Result<Self, StorageError> {
        let StorageConfig { location, capacity_bytes, memory, model } = config;
        let own = memory.layout().clone();
        let part = Part::of(&own, &model).ok_or(StorageError::Split)?;
        let counters = Counters::register();
        let store = store::open(&location, capacity_bytes, model.page_bytes(), counters.evicted.clone())?;
        let runtime = Builder::new_multi_thread()
            .thread_name("storage")
            .worker_threads(std::thread::available_parallelism().map_or(1, NonZero::get).clamp(2, MAX_THREADS))
            .max_blocking_threads(MAX_BLOCKING_THREADS)
            .enable_all()
            .build()
            .map_err(StorageError::Threads)?;
        let client = StoreClient::new(store, location, model.page_bytes(), counters.errors.clone());
        let pending = PendingPages::new(counters.dropped.clone());
        let (blocklist, reads) = (Blocklist::default(), watch::Sender::new(0));
        let context =
            Arc::new(StorageContext { memory, model, own, part, client, pending, blocklist, counters, reads });
        let watched = context.clone();
        runtime.spawn(async move { watched.client.monitor().await });
        let (reader, writer) = (Arc::new(Reader::new(context.clone())), Arc::new(Writer::new(context.clone())));
        Ok(Self { context, reader, writer, jobs: Arc::default(), runtime: Some(runtime) })
    }

    /// Counts how many of these consecutive pages, from the first, the store has. It goes by names and changes nothing,
    /// so a load may still find fewer.
    pub fn lookup(&self, job: u64, keys: Vec<PageKey>, done: Counted) {
        self.start(job, self.reader.clone().lookup(keys, ReadProgress::new(done)));
    }

    /// As [`lookup`](Self::lookup), but it counts through the last of the pages that the store has, past any gaps.
    pub fn lookup_last(&self, job: u64, keys: Vec<PageKey>, done: Counted) {
        self.start(job, self.reader.clone().lookup_last(keys, ReadProgress::new(done)));
    }

    /// Fills `pages` with the pages `keys`, and counts how many, from the first, are whole. The caller leaves them alone
    /// until `done`, after which nothing is written to them.
    pub fn load(&self, job: u64, keys: Vec<PageKey>, pages: Vec<PageId>, done: Counted) {
        assert_eq!(keys.len(), pages.len(), "a load needs a page for each key");
        let read = self.context.counters.read.clone();
        let progress = ReadProgress::new(Box::new(move |count| {
            read.increment(count as u64);
            done(count);
        }));
        self.start(job, self.reader.clone().load(keys, pages, progress));
    }

    /// Cancels a job. A lookup or load finishes at once with what it has, and a save copies only what it has buffers
    /// for now. An unknown job is ignored.
    pub fn fence(&self, job: u64) {
        self.jobs.lock().unwrap().remove(&job);
    }

    /// Stores those of `keys[from..]` that the store lacks, from `pages`, and marks all of `keys` as used. `keys` is a
    /// chain from a sequence's first page.
    ///
    /// The caller holds a lease on `pages` until `done`, which comes once they are copied, or within about a second.
    /// Lookups and loads find them from the moment that this returns, unless they have to be dropped.
    pub fn save(&self, job: u64, keys: Vec<PageKey>, from: usize, pages: Vec<PageId>, owner: Owner, done: Saved) {
        assert_eq!(keys.len(), from + pages.len(), "a save needs a page for each key from `from` on");
        self.spawn_job(job, |fence| self.writer.clone().save(keys, from, pages, owner, fence, done));
    }

    /// Removes these pages, whoever wrote them. From the moment that this returns, no load of this rank finds the old ones.
    pub fn forget(&self, keys: Vec<PageKey>) {
        self.spawn(forget(self.context.clone(), keys));
    }

    /// Blocks until every accepted page is stored or dropped, or for at most `timeout`. Returns whether none is left.
    pub fn flush(&self, timeout: Duration) -> bool {
        self.context.pending.wait_until_empty(timeout)
    }

    fn start(&self, job: u64, work: impl Future<Output = ()> + Send + 'static) {
        let context = self.context.clone();
        context.reads.send_modify(|reads| *reads += 1);
        self.spawn_job(job, |mut fence| async move {
            tokio::select! {
                biased;
                _ = fence.changed() => {}
                () = work => {}
            }
            context.reads.send_modify(|reads| *reads -= 1);
        });
    }

    /// Spawns `work`, which is given the job's fence and drops it when it ends.
    fn spawn_job<F: Future<Output = ()> + Send + 'static>(
        &self,
        job: u64,
        work: impl FnOnce(watch::Receiver<()>) -> F,
    ) {
        let fence = self.jobs.lock().unwrap().entry(job).or_default().subscribe();
        let (work, jobs) = (work(fence), self.jobs.clone());
        self.spawn(async move {
            work.await;
            // A lookup's callback may already have started a load under the same number.
            let mut jobs = jobs.lock().unwrap();
            if jobs.get(&job).is_some_and(watch::Sender::is_closed) {
                jobs.remove(&job);
            }
        });
    }

    fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.runtime.as_ref().expect("it is not being dropped").spawn(work);
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        // The shutdown must not wait: a thread may be stuck in a file system that does not answer.
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}
