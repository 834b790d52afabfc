//! A rank's L3. Each layer group has a store of its own in the one location, because window pages come and go by themselves.

use std::collections::HashSet;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use baton_hicache::{Block, FULL, KvMemory, Layout, PageId, PageKey, WINDOW};
use baton_storage::{Counted, Location, Saved, Storage, StorageConfig, StorageError};

pub(crate) struct Stores {
    /// None for a group of which this rank holds no layer.
    full: Option<Storage>,
    window: Option<Storage>,
    window_span: usize,
    /// Lookups that have not been fenced. One takes several calls.
    lookups: Mutex<HashSet<u64>>,
}

/// Calls back with the least count that it was told of, when the last part of a job lets go of it.
struct Least(AtomicUsize, Mutex<Option<Counted>>);

impl Least {
    fn new(most: usize, done: Counted) -> Arc<Self> {
        Arc::new(Self(most.into(), Some(done).into()))
    }

    /// For a part that starts at page `start`.
    fn part(self: &Arc<Self>, start: usize) -> Counted {
        let least = Arc::clone(self);
        Box::new(move |count| _ = least.0.fetch_min(start + count, Ordering::Relaxed))
    }
}

impl Drop for Least {
    fn drop(&mut self) {
        self.1.get_mut().unwrap().take().into_iter().for_each(|done| done(*self.0.get_mut()));
    }
}

impl Stores {
    pub fn open(
        (location, capacity_bytes): (&Location, Option<u64>),
        memory: &[Arc<dyn KvMemory>],
        model: &[Layout],
        window_span: usize,
    ) -> Result<Arc<Self>, StorageError> {
        let open = |group: usize| {
            let memory = memory.get(group).filter(|arena| arena.layout().page_bytes() > 0)?;
            let (location, memory, model) = (location.clone(), Arc::clone(memory), model[group].clone());
            Some(Storage::open(StorageConfig { location, capacity_bytes, memory, model }))
        };
        let (full, window) = (open(FULL).transpose()?, open(WINDOW).transpose()?);
        Ok(Arc::new(Self { full, window, window_span, lookups: Mutex::default() }))
    }

    fn all(&self) -> impl Iterator<Item = &Storage> {
        self.full.iter().chain(&self.window)
    }

    /// Counts the most of these consecutive pages that the store has together with their last window.
    pub fn lookup(self: &Arc<Self>, job: u64, mut keys: Vec<PageKey>, done: Counted) {
        self.lookups.lock().unwrap().insert(job);
        let Some(full) = &self.full else { return self.find_window(job, keys, done) };
        let (stores, asked) = (Arc::clone(self), keys.clone());
        let go_on = move |found| {
            keys.truncate(found);
            stores.find_window(job, keys, done);
        };
        full.lookup(job, asked, Box::new(go_on));
    }

    /// Cuts `keys` back to each hole in their last window, until it has none.
    fn find_window(self: &Arc<Self>, job: u64, mut keys: Vec<PageKey>, done: Counted) {
        let is_fenced = || !self.lookups.lock().unwrap().contains(&job);
        let start = keys.len().saturating_sub(self.window_span);
        let Some(window) = self.window.as_ref().filter(|_| start < keys.len()) else {
            return self.end_lookup(job, keys.len(), done);
        };
        if is_fenced() {
            return done(0);
        }
        let (stores, asked) = (Arc::clone(self), keys[start..].iter().map(PageKey::of_window).collect());
        let go_on = move |found| match keys.len() - (start + found) {
            0 => stores.end_lookup(job, keys.len(), done),
            _ => {
                keys.truncate(start + found);
                stores.find_window(job, keys, done);
            }
        };
        window.lookup(job, asked, Box::new(go_on));
        // The fence may have come between the two calls.
        if is_fenced() {
            window.fence(job);
        }
    }

    fn end_lookup(&self, job: u64, found: usize, done: Counted) {
        self.lookups.lock().unwrap().remove(&job);
        done(found);
    }

    /// Fills `blocks`, of which the last few have window pages, and counts how many from the first are whole.
    pub fn load(&self, job: u64, keys: &[PageKey], blocks: &[Block], done: Counted) {
        let least = Least::new(keys.len(), done);
        if let Some(full) = &self.full {
            full.load(job, keys.to_vec(), pages(blocks, FULL), least.part(0));
        }
        if let Some(window) = &self.window
            && let Some(start) = blocks.iter().position(|block| block[WINDOW].is_real())
        {
            let keys = keys[start..].iter().map(PageKey::of_window).collect();
            window.load(job, keys, pages(&blocks[start..], WINDOW), least.part(start));
        }
    }

    /// Offers the store `blocks`, which are the last pages of the chain `keys`. `done` comes when they have been read.
    pub fn save(&self, job: u64, keys: &[PageKey], blocks: &[Block], done: Saved) {
        // Each part counts 1 if its pages were good.
        let (all, mut from) = (Least::new(1, Box::new(|good| done(good == 0))), keys.len() - blocks.len());
        let part = || -> Saved {
            let count = all.part(0);
            Box::new(|has_bad_page| count(usize::from(!has_bad_page)))
        };
        if let Some(full) = &self.full {
            full.save(job, keys.to_vec(), from, pages(blocks, FULL), part());
        }
        let Some(window) = &self.window else { return };
        for run in blocks.chunk_by(|one, next| one[WINDOW].is_real() == next[WINDOW].is_real()) {
            if run[0][WINDOW].is_real() {
                let keys = keys[from..][..run.len()].iter().map(PageKey::of_window).collect();
                window.save(job, keys, 0, pages(run, WINDOW), part());
            }
            from += run.len();
        }
    }

    /// Removes these pages from the store, in every group.
    pub fn forget(&self, keys: &[PageKey]) {
        self.full.iter().for_each(|full| full.forget(keys.to_vec()));
        self.window.iter().for_each(|window| window.forget(keys.iter().map(PageKey::of_window).collect()));
    }

    /// Has a lookup, a load or a save finish at once with what it has.
    pub fn fence(&self, job: u64) {
        self.lookups.lock().unwrap().remove(&job);
        self.all().for_each(|storage| storage.fence(job));
    }

    /// Blocks until what has been accepted is stored, or for `patience` in each group.
    pub fn flush(&self, patience: Duration) {
        self.all().for_each(|storage| _ = storage.flush(patience));
    }
}

fn pages(blocks: &[Block], group: usize) -> Vec<PageId> {
    blocks.iter().map(|block| block[group]).collect()
}
