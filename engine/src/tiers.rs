//! A rank's tiers below L1: the host pool, with the threads that copy and check pages, and the store.

mod arenas;

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, mpsc};

use baton_hicache::{Block, CacheGroups, HostArena, KvMemory, Layout, PageId, PerGroup, Tag, Tier};
use baton_kernels::BackendError;
use baton_program::RoutesGroup;
use baton_scheduler::PageCopy;
use baton_storage::Location;

use self::arenas::Arenas;
use crate::stores::Stores;
use crate::{EngineError, threads};

/// How much of L1 and of L2 is faulted in at the start. Faulting a page in can take several times as long as restoring it, and a new
/// worker is the likeliest to restore.
const POPULATED_TOKENS: usize = 4096;

/// The size of L2.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HostSize {
    /// This many times L1's.
    Ratio(f64),
    /// At most this many bytes.
    Bytes(u64),
}

/// The tiers below L1.
#[derive(Clone, Debug)]
pub struct TierConfig {
    /// The size of L2.
    pub host: HostSize,
    /// Where L3 is, if there is one.
    pub storage: Option<Location>,
    /// The cap on an L3 folder.
    pub storage_bytes: Option<u64>,
}

impl TierConfig {
    /// Each cache group's pages in L2, beside its `pages` in L1. A size in bytes is for all ranks together, so `model` has
    /// the whole model's layouts. `position` is the rank's in its stage.
    pub(crate) fn host_pages(&self, pages: &[usize], model: &[Layout]) -> PerGroup<usize> {
        let l1_bytes: usize = pages.iter().zip(model).map(|(pages, layout)| pages * layout.page_bytes()).sum();
        let scale = |&pages: &usize| match self.host {
            HostSize::Ratio(ratio) => (pages as f64 * ratio) as usize,
            HostSize::Bytes(bytes) => (pages as u128 * u128::from(bytes) / l1_bytes as u128) as usize,
        };
        pages.iter().map(scale).collect()
    }
}

type Job = Box<dyn FnOnce(&Arenas) + Send>;

pub(crate) struct Tiers {
    pub stores: Option<Arc<Stores>>,
    /// L2, for faults to be injected into.
    #[cfg(debug_assertions)]
    pub host: PerGroup<Arc<dyn KvMemory>>,
    /// Restores and checks of L1 have a thread each, so that no request waits behind a backup. The leases on their pages
    /// bound all the queues.
    restores: mpsc::Sender<Job>,
    checks: mpsc::Sender<Job>,
    background: mpsc::Sender<Job>,
}

impl Tiers {
    /// `memory` is this rank's L1, and `model` has the whole model's layouts.
    pub fn start(
        config: &TierConfig,
        memory: &[Arc<dyn KvMemory>],
        groups: &CacheGroups,
        model: &[Layout],
        host_pages: &[usize],
        position: usize,
    ) -> Result<Self, EngineError> {
        let pair = |(group, (device, &pages)): (usize, (&Arc<dyn KvMemory>, &usize))| {
            let layout = device.layout();
            let allocate = || {
                let host = Arc::new(HostArena::new(layout.clone(), pages + 1)?);
                let to_run = groups.pages_to_run(group, 1);
                let populated = 1 + to_run.unwrap_or(POPULATED_TOKENS.div_ceil(layout.page_tokens));
                // Backing memory can take as long as the rest of a restart, so the worker does not wait for it.
                let arenas = [Arc::clone(device), host.clone()];
                threads::spawn("kv-populate", move || arenas.iter().for_each(|arena| arena.populate(populated)));
                if pages * layout.page_bytes() > 0 {
                    device.pin(&host)?;
                }
                Ok((Arc::clone(device), host))
            };
            allocate().map_err(|error: io::Error| {
                let size = pages.saturating_mul(layout.page_bytes()) >> 20;
                let advice = "lower --hicache-ratio or --hicache-size";
                BackendError::OutOfMemory(format!("L2 cannot have {size} MiB ({error}); {advice}"))
            })
        };
        let arenas = Arc::new(Arenas(memory.iter().zip(host_pages).enumerate().map(pair).collect::<Result<_, _>>()?));
        let open = |location| Stores::open((location, config.storage_bytes), memory, groups, model, position);
        let stores = config.storage.as_ref().map(open).transpose()?;
        Ok(Self {
            #[cfg(debug_assertions)]
            host: arenas.0.iter().map(|(_, host)| Arc::clone(host) as Arc<dyn KvMemory>).collect(),
            stores,
            restores: start_thread("kv-copy", &arenas),
            checks: start_thread("kv-check", &arenas),
            background: start_thread("kv-copy", &arenas),
        })
    }

    /// Copies `pages` to the tier `to`, and gives `done` the number, from the first, that passed their checks.
    pub fn copy(&self, to: Tier, pages: Vec<PageCopy>, done: Box<dyn FnOnce(usize) + Send>) {
        let queue = if to == Tier::Device { &self.restores } else { &self.background };
        queue.send(Box::new(move |arenas| done(arenas.copy(&pages, to)))).expect("a copy thread outlives its queue");
    }

    /// Copies a page within L1, and gives `done` 1 if it passed its check.
    pub fn duplicate(&self, from: Block, to: Block, tag: Tag, done: Box<dyn FnOnce(usize) + Send>) {
        let job = move |arenas: &Arenas| done(arenas.duplicate(&from, &to, tag).into());
        self.restores.send(Box::new(job)).expect("a copy thread outlives its queue");
    }

    /// Checks pages of `tier` against their trailers, and gives `done` the place of each bad one, with the reason.
    pub fn check(
        &self,
        tier: Tier,
        pages: Vec<(Block, Tag)>,
        done: impl FnOnce(Vec<(usize, String)>) + Send + 'static,
    ) {
        let job = move |arenas: &Arenas| {
            let faults = arenas.check(tier, pages.iter().map(|(block, tag)| (block, *tag)));
            done(faults.into_iter().enumerate().filter_map(|(at, fault)| Some((at, fault?))).collect());
        };
        let queue = if tier == Tier::Device { &self.checks } else { &self.background };
        queue.send(Box::new(job)).expect("a copy thread outlives its queue");
    }

    /// A call that starts to read the routed experts of the first `tokens` tokens in `pages`, for `done`.
    pub fn read_experts<Done: FnOnce(BTreeMap<u32, Vec<u16>>) + Send + 'static>(
        &self,
        routes: RoutesGroup,
        pages: Vec<PageId>,
        tokens: usize,
        done: Done,
    ) -> impl FnOnce() + Send + use<Done> {
        let (queue, job) = (self.restores.clone(), move |arenas: &Arenas| done(arenas.experts(routes, &pages, tokens)));
        move || queue.send(Box::new(job)).expect("a copy thread outlives its queue")
    }

    pub fn stores(&self) -> &Arc<Stores> {
        self.stores.as_ref().expect("only a worker with a store gets commands for one")
    }
}

fn start_thread(name: &str, arenas: &Arc<Arenas>) -> mpsc::Sender<Job> {
    let (arenas, (queue, jobs)) = (Arc::clone(arenas), mpsc::channel::<Job>());
    let run = move || jobs.into_iter().for_each(|job| job(&arenas));
    threads::spawn(name, run);
    queue
}
