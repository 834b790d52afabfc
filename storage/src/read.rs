//! Lookups and loads.

use std::collections::BTreeSet;
use std::io;
use std::sync::{Arc, Mutex};

use baton_hicache::{Layout, PageId, PageKey, Span};
use bytes::Bytes;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use crate::client::batches;
use crate::context::StorageContext;
use crate::format::{self, ObjectError};
use crate::part::{Part, cover};
use crate::store::Recency;

/// The most memory that objects take while they are fetched.
const BUFFER_BYTES: usize = 128 << 20;
/// A job takes at most one buffer in this many, so that stalled jobs leave some for the others.
const JOB_SHARE: usize = 4;

/// The callback of a lookup or a load. It gets a number of pages, counted from the first.
pub type Counted = Box<dyn FnOnce(usize) + Send>;

/// The pages of a job that are done. Every task of the job holds a reference, and dropping the last one calls back. By
/// then nothing can write to the arena, whether the job ended, was fenced or was dropped.
pub(crate) struct ReadProgress {
    pages: Mutex<BTreeSet<usize>>,
    done: Mutex<Option<Counted>>,
}

impl ReadProgress {
    pub fn new(done: Counted) -> Arc<Self> {
        Arc::new(Self { pages: Mutex::default(), done: Some(done).into() })
    }

    fn note(&self, page: usize) {
        self.pages.lock().unwrap().insert(page);
    }
}

impl Drop for ReadProgress {
    fn drop(&mut self) {
        let count = self.pages.get_mut().unwrap().iter().enumerate().take_while(|&(at, &page)| at == page).count();
        if let Some(done) = self.done.get_mut().unwrap().take() {
            done(count);
        }
    }
}

/// Why a page was not loaded.
#[derive(PartialEq)]
enum Miss {
    Absent,
    Damaged,
}

pub(crate) struct Reader {
    context: Arc<StorageContext>,
    buffers: Semaphore,
    /// How many pages one job fetches at once.
    window: usize,
}

impl Reader {
    pub fn new(context: Arc<StorageContext>) -> Self {
        let buffers = (BUFFER_BYTES / context.model.page_bytes().max(1)).max(2 * JOB_SHARE);
        Self {
            window: context.client.concurrency().min(buffers / JOB_SHARE),
            buffers: Semaphore::new(buffers),
            context,
        }
    }

    pub async fn lookup(self: Arc<Self>, keys: Vec<PageKey>, progress: Arc<ReadProgress>) {
        let mut found = 0;
        for batch in batches(&keys) {
            for is_stored in self.are_stored(batch).await {
                if !is_stored {
                    return;
                }
                progress.note(found);
                found += 1;
            }
        }
    }

    pub async fn lookup_last(self: Arc<Self>, mut keys: Vec<PageKey>, progress: Arc<ReadProgress>) {
        keys.reverse();
        let mut left = keys.len();
        for batch in batches(&keys) {
            if let Some(missing) = self.are_stored(batch).await.into_iter().position(|is_stored| is_stored) {
                return (0..left - missing).for_each(|page| progress.note(page));
            }
            left -= batch.len();
        }
    }

    /// Whether each of `keys` is stored whole, or is on its way to the store.
    async fn are_stored(&self, keys: &[PageKey]) -> Vec<bool> {
        let StorageContext { model, client, pending, .. } = &*self.context;
        // A page leaves `pending` after it reaches the store, so checking in this order cannot miss it.
        let is_pending: Vec<bool> = keys.iter().map(|key| pending.contains(key)).collect();
        let asked: Vec<PageKey> = keys.iter().zip(&is_pending).filter(|(_, it)| !**it).map(|(key, _)| *key).collect();
        let listed = if asked.is_empty() { Vec::new() } else { client.list(&asked).await.unwrap_or_default() };
        let mut listed = listed.iter().map(|parts| cover(parts, model, model).is_some());
        is_pending.into_iter().map(|is_pending| is_pending || listed.next() == Some(true)).collect()
    }

    pub async fn load(self: Arc<Self>, keys: Vec<PageKey>, pages: Vec<PageId>, progress: Arc<ReadProgress>) {
        let mut waiting = keys.iter().copied().zip(pages).enumerate();
        let mut fetches = JoinSet::new();
        let mut absent = false;
        loop {
            while !absent
                && fetches.len() < self.window
                && let Some((index, (key, page))) = waiting.next()
            {
                let (reader, progress) = (self.clone(), progress.clone());
                fetches.spawn(async move { reader.restore(&key, page).await.map(|()| progress.note(index)) });
            }
            // A load goes on past a damaged page, so that it removes every damaged page of the chain.
            let Some(outcome) = fetches.join_next().await else { break };
            absent |= outcome.unwrap_or(Err(Miss::Absent)) == Err(Miss::Absent);
        }
        let context = self.context.clone();
        tokio::spawn(async move { context.client.touch(&keys, Recency::now()).await });
    }

    async fn restore(&self, key: &PageKey, page: PageId) -> Result<(), Miss> {
        let StorageContext { model, own, part, client, pending, blocklist, .. } = &*self.context;
        if blocklist.contains(key) {
            return Err(Miss::Absent);
        }
        if let Some(object) = pending.object(key).await {
            return self.check_and_copy(key, part, object, page).await;
        }
        let _buffer = self.buffers.acquire().await;
        // Most pages were written by a rank with the same split, so try our own part first.
        if let Some(object) = client.get(key, part).await.ok_or(Miss::Absent)? {
            return self.check_and_copy(key, part, object, page).await;
        }
        let stored = client.list(&[*key]).await.and_then(|mut listed| listed.pop()).ok_or(Miss::Absent)?;
        for part in cover(&stored, own, model).ok_or(Miss::Absent)? {
            let object = client.get(key, part).await.flatten().ok_or(Miss::Absent)?;
            self.check_and_copy(key, part, object, page).await?;
        }
        Ok(())
    }

    /// Checks an object and copies this rank's tiles of it to `page`.
    async fn check_and_copy(&self, key: &PageKey, part: &Part, object: Bytes, page: PageId) -> Result<(), Miss> {
        let StorageContext { model, client, counters, .. } = &*self.context;
        let theirs = part.layout(model).ok_or(Miss::Absent)?;
        match format::open(&object, key, &theirs, model) {
            Ok(tiles) => self.copy_in(tiles, &theirs, page).map_err(|error| {
                counters.errors.increment(1);
                client.warn_throttled("cannot copy a stored page to the KV pool", error);
                Miss::Absent
            }),
            Err(error @ ObjectError::Newer(_)) => {
                client.warn_throttled("a stored page was passed over", error);
                Err(Miss::Absent)
            }
            Err(error) => {
                counters.damaged.increment(1);
                client.warn_throttled("a stored page is damaged, and will be computed again", error);
                client.remove(key, part).await;
                Err(Miss::Damaged)
            }
        }
    }

    fn copy_in(&self, tiles: &[u8], theirs: &Layout, page: PageId) -> io::Result<()> {
        let StorageContext { memory, own, .. } = &*self.context;
        let (runs, start) = (own.runs_from(theirs, 0..u32::MAX), own.page_offset(page));
        let spans: Vec<Span> = runs.iter().map(|run| Span { offset: start + run.dst, len: run.len }).collect();
        let mut runs = runs.iter();
        let mut fill = |slices: &mut [&mut [u8]]| {
            for (slice, run) in slices.iter_mut().zip(&mut runs) {
                slice.copy_from_slice(&tiles[run.src..][..run.len]);
            }
            Ok(())
        };
        // SAFETY: runs do not overlap, and the job has the page to itself until its `ReadProgress` is dropped, which the
        // calling task holds.
        unsafe { memory.write(&spans, &mut fill) }
    }
}
