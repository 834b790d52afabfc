//! Lookups and loads.

use std::collections::BTreeSet;
use std::io;
use std::sync::{Arc, Mutex};

use baton_hicache::{Layout, PageId, PageKey, Span};
use bytes::Bytes;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use crate::Counted;
use crate::format::{self, Flaw};
use crate::link::batches;
use crate::part::{Part, cover};
use crate::storage::Rank;
use crate::store::Recency;

/// The most that objects take while they are fetched.
const BUFFER_BYTES: usize = 128 << 20;
/// A job takes at most one buffer in this many, so that stalled jobs leave some for the others.
const JOB_SHARE: usize = 4;

/// The pages of a job that are done. Every task of the job holds it, and the last to let go calls back: by then
/// nothing can write to the arena, whether the job ended, was fenced or was dropped.
pub(crate) struct Progress {
    pages: Mutex<BTreeSet<usize>>,
    done: Mutex<Option<Counted>>,
}

impl Progress {
    pub fn new(done: Counted) -> Arc<Self> {
        Arc::new(Self { pages: Mutex::default(), done: Some(done).into() })
    }

    fn note(&self, page: usize) {
        self.pages.lock().unwrap().insert(page);
    }
}

impl Drop for Progress {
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
    rank: Arc<Rank>,
    buffers: Semaphore,
    /// Pages that one job fetches at once.
    window: usize,
}

impl Reader {
    pub fn new(rank: Arc<Rank>) -> Self {
        let buffers = (BUFFER_BYTES / rank.model.page_bytes().max(1)).max(2 * JOB_SHARE);
        Self { window: rank.link.depth().min(buffers / JOB_SHARE), buffers: Semaphore::new(buffers), rank }
    }

    pub async fn lookup(self: Arc<Self>, keys: Vec<PageKey>, progress: Arc<Progress>) {
        let Rank { model, link, pending, .. } = &*self.rank;
        let mut found = 0;
        for batch in batches(&keys) {
            // A page leaves `pending` after it reaches the store, so in this order it cannot slip between the two.
            let asked: Vec<PageKey> = batch.iter().copied().filter(|key| !pending.contains(key)).collect();
            let listed = if asked.is_empty() { Vec::new() } else { link.list(&asked).await.unwrap_or_default() };
            let stored = listed.iter().take_while(|parts| cover(parts, model, model).is_some()).count();
            for key in batch {
                if asked.get(stored) == Some(key) {
                    return;
                }
                progress.note(found);
                found += 1;
            }
        }
    }

    pub async fn load(self: Arc<Self>, keys: Vec<PageKey>, pages: Vec<PageId>, progress: Arc<Progress>) {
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
            // It goes on past a damaged page, so that one load rids the chain of all of them.
            let Some(outcome) = fetches.join_next().await else { break };
            absent |= outcome.unwrap_or(Err(Miss::Absent)) == Err(Miss::Absent);
        }
        let rank = self.rank.clone();
        tokio::spawn(async move { rank.link.touch(&keys, Recency::now()).await });
    }

    async fn restore(&self, key: &PageKey, page: PageId) -> Result<(), Miss> {
        let Rank { model, own, part, link, pending, banned, .. } = &*self.rank;
        if banned.contains(key) {
            return Err(Miss::Absent);
        }
        if let Some(object) = pending.object(key).await {
            return self.place(key, part, object, page).await;
        }
        let _buffer = self.buffers.acquire().await;
        // Most pages were written by a rank like this one.
        if let Some(object) = link.get(key, part).await.ok_or(Miss::Absent)? {
            return self.place(key, part, object, page).await;
        }
        let stored = link.list(&[*key]).await.and_then(|mut listed| listed.pop()).ok_or(Miss::Absent)?;
        for part in cover(&stored, own, model).ok_or(Miss::Absent)? {
            let object = link.get(key, part).await.flatten().ok_or(Miss::Absent)?;
            self.place(key, part, object, page).await?;
        }
        Ok(())
    }

    /// Checks an object and copies this rank's tiles of it to `page`.
    async fn place(&self, key: &PageKey, part: &Part, object: Bytes, page: PageId) -> Result<(), Miss> {
        let Rank { model, link, counters, .. } = &*self.rank;
        let theirs = part.layout(model).ok_or(Miss::Absent)?;
        match format::open(&object, key, &theirs, model) {
            Ok(tiles) => self.copy_in(tiles, &theirs, page).map_err(|error| {
                counters.errors.increment(1);
                link.complain("cannot copy a stored page to the KV pool", error);
                Miss::Absent
            }),
            Err(flaw @ Flaw::Newer(_)) => {
                link.complain("a stored page was passed over", flaw);
                Err(Miss::Absent)
            }
            Err(flaw) => {
                counters.damaged.increment(1);
                link.complain("a stored page is damaged, and will be computed again", flaw);
                link.remove(key, part).await;
                Err(Miss::Damaged)
            }
        }
    }

    fn copy_in(&self, tiles: &[u8], theirs: &Layout, page: PageId) -> io::Result<()> {
        let Rank { memory, own, .. } = &*self.rank;
        let (runs, start) = (own.runs_from(theirs, 0..u32::MAX), own.page_offset(page));
        let spans: Vec<Span> = runs.iter().map(|run| Span { offset: start + run.dst, len: run.len }).collect();
        let mut runs = runs.iter();
        let mut fill = |slices: &mut [&mut [u8]]| {
            for (slice, run) in slices.iter_mut().zip(&mut runs) {
                slice.copy_from_slice(&tiles[run.src..][..run.len]);
            }
            Ok(())
        };
        // SAFETY: runs do not overlap, and the job has the page to itself until its `Progress` is dropped, which the
        // calling task holds.
        unsafe { memory.write(&spans, &mut fill) }
    }
}
