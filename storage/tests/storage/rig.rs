//! A rank with an arena and a `Storage`. Every byte of its pages follows from their keys.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use baton_hicache::trailer::{self, Label};
use baton_hicache::{HostArena, KeyChain, KeyRoot, KvMemory, Layout, Owner, PageId, PageKey};
use baton_request::Namespace;
use baton_storage::{Location, Storage, StorageConfig, StorageError};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};

use crate::stores::Store;

/// Far longer than anything takes; it only turns a hang into a failure.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(60);
const ARENA_PAGES: usize = 256;

/// The group of four of a model's six layers, with three KV heads. It is the fixture's too.
pub fn model() -> Layout {
    Layout { page_tokens: 2, head_dim: 8, layers: vec![0, 2, 4, 5], heads: 0..3 }
}

/// A model of two tiles, each of `kibibytes` and a trailer.
pub fn wide_model(kibibytes: usize) -> Layout {
    Layout { page_tokens: 16, head_dim: 16 * kibibytes, layers: vec![0], heads: 0..2 }
}

/// What each rank holds of a group under a TP and a PP size, in a model of six layers.
pub fn split(model: &Layout, tp: u32, pp: u32) -> Vec<Layout> {
    let cut = |stage: u32, shard: u32| {
        let (own, heads) = (stage * 6 / pp..(stage + 1) * 6 / pp, model.heads.end);
        let layers = model.layers.iter().copied().filter(|layer| own.contains(layer)).collect();
        Layout { layers, heads: shard * heads / tp..(shard + 1) * heads / tp, ..*model }
    };
    (0..tp * pp).map(|rank| cut(rank / tp, rank % tp)).collect()
}

/// The keys of a sequence's first pages, under numerics that no back end has.
pub fn chain(salt: &str, pages: usize) -> Vec<PageKey> {
    let root = KeyRoot::new([("weights", "none"), ("numerics", "made up")]);
    let mut chain = KeyChain::new(&root, &Namespace { cache_salt: salt.into(), ..Namespace::default() }, 2);
    chain.extend(&(0..2 * pages as u32).collect::<Vec<_>>());
    chain.keys().to_vec()
}

pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < TEST_TIMEOUT, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

fn page(layout: &Layout, key: &PageKey) -> Vec<u8> {
    let mut page = vec![0; layout.page_bytes()];
    for (index, tile) in page.chunks_mut(layout.tile_bytes()).enumerate() {
        let (layer, head) = layout.tile_at(index * layout.tile_bytes());
        let label = Label { tag: key.tag(), layer, head };
        blake3::Hasher::new().update(&label.to_bytes()).finalize_xof().fill(tile);
        trailer::write(tile, layout.body_bytes(), label);
    }
    page
}

pub struct Rank {
    pub storage: Storage,
    pub arena: Arena,
    /// Whose pages it saves.
    pub owner: Owner,
    metrics: PrometheusHandle,
    jobs: AtomicU64,
}

/// A lookup or a load in progress.
pub struct Job {
    pub number: u64,
    pub count: Receiver<usize>,
}

impl Job {
    pub fn wait(self) -> usize {
        self.count.recv_timeout(TEST_TIMEOUT).unwrap()
    }
}

impl Rank {
    /// A rank that holds all of [`model`].
    pub fn whole(store: &Store) -> Self {
        Self::new(store, &model(), &model(), None)
    }

    pub fn new(store: &Store, own: &Layout, model: &Layout, capacity_bytes: Option<u64>) -> Self {
        Self::open(store.location(), own, model, capacity_bytes).unwrap()
    }

    pub fn open(
        location: Location,
        own: &Layout,
        model: &Layout,
        capacity_bytes: Option<u64>,
    ) -> Result<Self, StorageError> {
        let arena = Arena(Arc::new(HostArena::new(own.clone(), ARENA_PAGES).unwrap()));
        let config = StorageConfig { location, capacity_bytes, memory: arena.0.clone(), model: model.clone() };
        let recorder = PrometheusBuilder::new().build_recorder();
        let storage = metrics::with_local_recorder(&recorder, || Storage::open(config))?;
        Ok(Self { storage, arena, owner: Owner::default(), metrics: recorder.handle(), jobs: AtomicU64::new(0) })
    }

    /// Computes `keys` and saves them, and returns when they are stored or dropped.
    pub fn save(&self, keys: &[PageKey]) {
        self.arena.compute(keys);
        self.offer(keys);
        self.flush();
    }

    /// Saves the arena's first pages as `keys`, and returns when the lease has ended.
    pub fn offer(&self, keys: &[PageKey]) {
        self.start_save(keys).wait();
    }

    /// The job's count is 1 if a page was damaged.
    pub fn start_save(&self, keys: &[PageKey]) -> Job {
        self.job(|number, done| {
            self.storage.save(number, keys.into(), 0, ids(0, keys), self.owner, Box::new(|bad| done(bad.into())))
        })
    }

    pub fn flush(&self) {
        assert!(self.storage.flush(TEST_TIMEOUT));
    }

    pub fn lookup(&self, keys: &[PageKey]) -> usize {
        self.job(|number, done| self.storage.lookup(number, keys.into(), done)).wait()
    }

    pub fn lookup_last(&self, keys: &[PageKey]) -> usize {
        self.job(|number, done| self.storage.lookup_last(number, keys.into(), done)).wait()
    }

    /// Loads `keys` to blank pages. Those that it counts must have the right bytes.
    pub fn load(&self, keys: &[PageKey]) -> usize {
        self.arena.blank(keys.len());
        let count = self.start_load(0, keys).wait();
        assert!(self.arena.holds(0, &keys[..count]));
        count
    }

    /// Starts to load `keys` to the pages from `first` on.
    pub fn start_load(&self, first: usize, keys: &[PageKey]) -> Job {
        self.job(|number, done| self.storage.load(number, keys.into(), ids(first, keys), done))
    }

    /// The counter `baton_storage_NAME_total`.
    pub fn counter(&self, name: &str) -> u64 {
        let (text, name) = (self.metrics.render(), format!("baton_storage_{name}_total "));
        text.lines().find_map(|line| line.strip_prefix(&name)).unwrap().parse().unwrap()
    }

    fn job(&self, start: impl FnOnce(u64, baton_storage::Counted)) -> Job {
        let (number, (done, count)) = (self.jobs.fetch_add(1, Ordering::Relaxed), mpsc::channel());
        start(number, Box::new(move |pages| _ = done.send(pages)));
        Job { number, count }
    }
}

pub struct Arena(Arc<HostArena>);

impl Arena {
    /// Fills the first pages.
    pub fn compute(&self, keys: &[PageKey]) {
        for (index, key) in keys.iter().enumerate() {
            self.edit(index, |layout, bytes| bytes.copy_from_slice(&page(layout, key)));
        }
    }

    pub fn blank(&self, pages: usize) {
        (0..pages).for_each(|index| self.edit(index, |_, bytes| bytes.fill(0)));
    }

    pub fn is_blank(&self, pages: usize) -> bool {
        let mut blank = true;
        (0..pages).for_each(|index| self.edit(index, |_, bytes| blank &= bytes.iter().all(|&byte| byte == 0)));
        blank
    }

    /// Whether the pages from `first` on are `keys`.
    pub fn holds(&self, first: usize, keys: &[PageKey]) -> bool {
        let mut right = true;
        for (index, key) in keys.iter().enumerate() {
            self.edit(first + index, |layout, bytes| right &= *bytes == page(layout, key));
        }
        right
    }

    pub fn edit(&self, index: usize, mut change: impl FnMut(&Layout, &mut [u8])) {
        let mut source = |bytes: &mut [&mut [u8]]| {
            change(self.0.layout(), bytes[0]);
            Ok(())
        };
        // SAFETY: a test touches a page only while no job has it.
        unsafe { self.0.write(&[self.0.layout().page_span(id(index))], &mut source) }.unwrap();
    }
}

fn id(index: usize) -> PageId {
    PageId(1 + index as u32)
}

fn ids(first: usize, keys: &[PageKey]) -> Vec<PageId> {
    (first..first + keys.len()).map(id).collect()
}
