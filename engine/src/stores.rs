//! A rank's L3. Each cache group has a store of its own in the one location, so its pages come and go by themselves.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use baton_hicache::{Block, CacheGroups, HitSearch, KvMemory, Layout, Owner, PageId, PageKey, PerGroup, Question};
use baton_storage::{Counted, Location, Saved, Storage, StorageConfig, StorageError};

pub(crate) struct Stores {
    groups: CacheGroups,
    /// None for a group of which this rank holds no layer.
    stores: PerGroup<Option<Storage>>,
    /// This rank's place in its pipeline stage, and for each group whether every rank there holds the same pages.
    position: usize,
    is_replicated: PerGroup<bool>,
    /// Lookups that have not been fenced. One takes several calls.
    lookups: Mutex<HashSet<u64>>,
}

/// Joins the parts of a job. When the last part drops it, it calls back with the least count that any reported.
struct MinCount(AtomicUsize, Mutex<Option<Counted>>);

impl MinCount {
    fn new(most: usize, done: Counted) -> Arc<Self> {
        Arc::new(Self(most.into(), Some(done).into()))
    }

    fn report(&self, count: usize) {
        self.0.fetch_min(count, Ordering::Relaxed);
    }
}

impl Drop for MinCount {
    fn drop(&mut self) {
        self.1.get_mut().unwrap().take().into_iter().for_each(|done| done(*self.0.get_mut()));
    }
}

impl Stores {
    /// `memory` is this rank's L1, and `model` has the whole model's layouts. `position` is the rank's in its stage.
    pub fn open(
        (location, capacity_bytes): (&Location, Option<u64>),
        memory: &[Arc<dyn KvMemory>],
        groups: &CacheGroups,
        model: &[Layout],
        position: usize,
    ) -> Result<Arc<Self>, StorageError> {
        let open = |(memory, model): (&Arc<dyn KvMemory>, &Layout)| {
            let (location, memory, model) = (location.clone(), Arc::clone(memory), model.clone());
            let has_layers = memory.layout().page_bytes() > 0;
            has_layers.then(|| Storage::open(StorageConfig { location, capacity_bytes, memory, model })).transpose()
        };
        let stores = memory.iter().zip(model).map(open).collect::<Result<_, _>>()?;
        let is_replicated = model.iter().map(|layout| layout.heads.len() == 1).collect();
        Ok(Arc::new(Self { groups: groups.clone(), stores, position, is_replicated, lookups: Mutex::default() }))
    }

    /// The stores that this rank has, with their groups.
    fn all(&self) -> impl Iterator<Item = (usize, &Storage)> {
        self.stores.iter().enumerate().filter_map(|(group, store)| Some((group, store.as_ref()?)))
    }

    fn storage_keys(&self, group: usize, keys: &[PageKey]) -> Vec<PageKey> {
        keys.iter().map(|key| self.groups.storage_key(group, key)).collect()
    }

    /// Counts the most of these consecutive pages after which a sequence can resume, from what every group has stored.
    pub fn lookup(self: &Arc<Self>, job: u64, keys: Vec<PageKey>, done: Counted) {
        self.lookups.lock().unwrap().insert(job);
        self.continue_lookup(job, HitSearch::new(&self.groups, keys.len()), keys, done);
    }

    fn continue_lookup(self: &Arc<Self>, job: u64, mut search: HitSearch, keys: Vec<PageKey>, done: Counted) {
        let Some(Question { group, pages, skips_gaps }) = search.question() else {
            self.lookups.lock().unwrap().remove(&job);
            return done(search.boundary());
        };
        let Some(store) = &self.stores[group] else {
            search.answer(pages.len());
            return self.continue_lookup(job, search, keys, done);
        };
        let is_fenced = || !self.lookups.lock().unwrap().contains(&job);
        if is_fenced() {
            return done(0);
        }
        let (stores, asked) = (Arc::clone(self), self.storage_keys(group, &keys[pages]));
        let go_on = move |found| {
            search.answer(found);
            stores.continue_lookup(job, search, keys, done);
        };
        let lookup = if skips_gaps { Storage::lookup_last } else { Storage::lookup };
        lookup(store, job, asked, Box::new(go_on));
        // The fence may have come between the two calls.
        if is_fenced() {
            store.fence(job);
        }
    }

    /// Fills the pages that `blocks` hold, and counts how many blocks, from the first, are whole.
    pub fn load(&self, job: u64, keys: &[PageKey], blocks: &[Block], done: Counted) {
        let whole = MinCount::new(keys.len(), done);
        for (group, store) in self.all() {
            for (run, pages) in held_runs(blocks, group) {
                let (whole, keys) = (Arc::clone(&whole), self.storage_keys(group, &keys[run.clone()]));
                let loaded = move |count| {
                    if count < run.len() {
                        whole.report(run.start + count);
                    }
                };
                store.load(job, keys, pages, Box::new(loaded));
            }
        }
    }

    /// Offers the store `blocks`, which are the last pages of the chain `keys`. `done` comes when they have been read.
    pub fn save(&self, job: u64, keys: &[PageKey], blocks: &[Block], owner: Owner, done: Saved) {
        // Each part reports 1 if its pages were good.
        let (all_good, skipped) = (MinCount::new(1, Box::new(|good| done(good == 0))), keys.len() - blocks.len());
        // Of pages that every rank of the stage holds, such as latents, only the first rank's are written.
        for (group, store) in self.all().filter(|&(group, _)| self.position == 0 || !self.is_replicated[group]) {
            // A slow store drops what it is offered last, and a later snapshot saves more than an earlier one.
            let mut runs: Vec<_> = held_runs(blocks, group).collect();
            if self.groups.is_snapshot(group) {
                runs.reverse();
            }
            for (run, pages) in runs {
                let (all_good, from) = (Arc::clone(&all_good), skipped + run.start);
                // The store marks the earlier keys as used. An independent group's pages do not depend on theirs.
                let first = if self.groups.is_independent(group) { from } else { 0 };
                let keys = self.storage_keys(group, &keys[first..skipped + run.end]);
                let saved = move |has_bad_page: bool| all_good.report(usize::from(!has_bad_page));
                store.save(job, keys, from - first, pages, owner, Box::new(saved));
            }
        }
    }

    /// Removes these pages from the store, in every group.
    pub fn forget(&self, keys: &[PageKey]) {
        self.all().for_each(|(group, store)| store.forget(self.storage_keys(group, keys)));
    }

    /// Has a lookup, a load or a save finish at once with what it has.
    pub fn fence(&self, job: u64) {
        self.lookups.lock().unwrap().remove(&job);
        self.all().for_each(|(_, store)| store.fence(job));
    }

    /// Blocks until what has been accepted is stored, or for `timeout` in each group.
    pub fn flush(&self, timeout: Duration) {
        self.all().for_each(|(_, store)| _ = store.flush(timeout));
    }
}

/// Each run of consecutive blocks that hold a page of `group`, with those pages.
fn held_runs(blocks: &[Block], group: usize) -> impl Iterator<Item = (Range<usize>, Vec<PageId>)> {
    let mut end = 0;
    blocks.chunk_by(move |one, next| one[group].is_real() == next[group].is_real()).filter_map(move |run| {
        end += run.len();
        run[0][group].is_real().then(|| (end - run.len()..end, run.iter().map(|block| block[group]).collect()))
    })
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use baton_hicache::trailer::{self, Label};
    use baton_hicache::{HostArena, Retention};

    use super::*;

    const PAGES: usize = 6;
    const SIDECAR: usize = 1;

    fn wait<T: Send + 'static>(start: impl FnOnce(Box<dyn FnOnce(T) + Send>)) -> T {
        let (sender, result) = mpsc::channel();
        start(Box::new(move |value| sender.send(value).unwrap()));
        result.recv().unwrap()
    }

    /// The blocks of a sequence whose pages start at `first_id`, and that holds these pages of the last group.
    fn blocks(first_id: usize, recent: &[usize]) -> Vec<Block> {
        let block = |index| {
            let page = PageId((first_id + index) as u32);
            Block::from_iter([page, page, if recent.contains(&index) { page } else { PageId::SCRATCH }])
        };
        (0..PAGES).map(block).collect()
    }

    #[test]
    fn l3_gives_the_longest_prefix_for_which_each_of_three_groups_has_its_pages() {
        let folder = tempfile::tempdir().unwrap();
        // The last group needs the two pages before a boundary.
        let groups = CacheGroups::new(2, [Retention::Full, Retention::Full, Retention::Window(5)]);
        let layouts = [(0, 8), (0, 32), (1, 8)].map(|(layer, head_dim)| Layout {
            page_tokens: 2,
            head_dim,
            layers: vec![layer],
            heads: 0..1,
        });
        let memory =
            layouts.clone().map(|it| Arc::new(HostArena::new(it, 2 * PAGES + 1).unwrap()) as Arc<dyn KvMemory>);
        let keys: Vec<PageKey> = (0..PAGES).map(|index| PageKey::from_bytes([index as u8; 32])).collect();
        for (arena, (id, key)) in memory.iter().flat_map(|arena| (1..).zip(&keys).map(move |page| (arena, page))) {
            let layout = arena.layout();
            let mut fill = |tiles: &mut [&mut [u8]]| {
                trailer::write(
                    tiles[0],
                    layout.body_bytes(),
                    Label { tag: key.tag(), layer: layout.layers[0], head: 0 },
                );
                Ok(())
            };
            // SAFETY: nothing else is running.
            unsafe { arena.write(&[layout.page_span(PageId(id))], &mut fill) }.unwrap();
        }
        let location: Location = folder.path().to_str().unwrap().parse().unwrap();
        let stores = Stores::open((&location, None), &memory, &groups, &layouts, 0).unwrap();
        assert!(!wait(|done| stores.save(0, &keys, &blocks(1, &[0, 1, 4, 5]), Owner::default(), done)));
        assert!(stores.all().all(|(_, store)| store.flush(Duration::from_secs(60))));

        let lookup = |job, len: usize| wait(|done| stores.lookup(job, keys[..len].to_vec(), done));
        let load = |job, recent: &[usize]| wait(|done| stores.load(job, &keys, &blocks(1 + PAGES, recent), done));
        assert_eq!([lookup(1, 6), lookup(2, 5), lookup(3, 1)], [6, 2, 1]);
        assert_eq!([load(4, &[4, 5]), load(5, &[0, 1, 4, 5]), load(6, &[3, 4, 5])], [6, 6, 3]);
        for (group, arena) in memory.iter().enumerate() {
            let last = (arena.layout().page_span(PageId(2 * PAGES as u32)), keys[PAGES - 1].tag());
            // SAFETY: the loads have ended.
            assert_eq!(unsafe { arena.check(&[last]) }.unwrap(), [Ok(())], "group {group}");
        }

        // The sidecar alone loses its last page, and the last group cannot resume at 5, 4 or 3.
        stores.stores[SIDECAR].as_ref().unwrap().forget(stores.storage_keys(SIDECAR, &keys[5..]));
        assert_eq!(load(7, &[4, 5]), 5);
        while lookup(8, 6) == 6 {
            std::thread::yield_now();
        }
        assert_eq!(lookup(9, 6), 2);
    }
}
