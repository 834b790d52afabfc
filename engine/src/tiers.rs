//! A rank's tiers below L1: the host pool, with the threads that copy and check pages, and the store.

use std::io;
use std::sync::{Arc, mpsc};

use baton_hicache::{Block, CacheGroups, HostArena, KvMemory, Layout, PageId, PerGroup, Tag, Tier};
use baton_kernels::BackendError;
use baton_scheduler::PageCopy;
use baton_storage::Location;

use crate::stores::Stores;
use crate::{EngineError, threads};

/// Pages are copied and checked in batches of about this size: enough to keep a GPU's copy engine busy, and little
/// enough to be checked while it is in the CPU's cache. A CPU's own pages go one at a time, and stay in a nearer cache.
const BATCH_BYTES: usize = 4 << 20;

/// How much of L1 and of L2 is backed at the start. Backing a page can take several times as long as restoring it, and a new
/// worker is the likeliest to restore.
const POPULATED_TOKENS: usize = 4096;

/// The size of L2.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum HostSize {
    /// This many times L1's.
    Ratio(f64),
    /// At most this.
    Bytes(u64),
}

/// The tiers below L1.
#[derive(Clone, Debug)]
pub struct TierConfig {
    /// L2.
    pub host: HostSize,
    /// L3.
    pub storage: Option<Location>,
    /// The cap on an L3 folder.
    pub storage_bytes: Option<u64>,
}

impl TierConfig {
    /// Each cache group's pages in L2, beside its `pages` in L1. A size in bytes is for all ranks together, so `model` has
    /// the whole model's layouts.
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
    chores: mpsc::Sender<Job>,
}

impl Tiers {
    /// `memory` is this rank's L1, and `model` has the whole model's layouts.
    pub fn start(
        config: &TierConfig,
        memory: &[Arc<dyn KvMemory>],
        groups: &CacheGroups,
        model: &[Layout],
        host_pages: &[usize],
    ) -> Result<Self, EngineError> {
        let pair = |(device, &pages): (&Arc<dyn KvMemory>, &usize)| {
            let layout = device.layout();
            let allocate = || {
                let host = Arc::new(HostArena::new(layout.clone(), pages + 1)?);
                let populated = 1 + POPULATED_TOKENS.div_ceil(layout.page_tokens);
                device.populate(populated);
                host.populate(populated);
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
        let arenas = Arc::new(Arenas(memory.iter().zip(host_pages).map(pair).collect::<Result<_, _>>()?));
        let open = |location| Stores::open((location, config.storage_bytes), memory, groups, model);
        let stores = config.storage.as_ref().map(open).transpose()?;
        Ok(Self {
            #[cfg(debug_assertions)]
            host: arenas.0.iter().map(|(_, host)| Arc::clone(host) as Arc<dyn KvMemory>).collect(),
            stores,
            restores: start_thread("kv-copy", &arenas),
            checks: start_thread("kv-check", &arenas),
            chores: start_thread("kv-copy", &arenas),
        })
    }

    /// Copies `pages` to the tier `to`, and gives `done` the number, from the first, that passed their checks.
    pub fn copy(&self, to: Tier, pages: Vec<PageCopy>, done: Box<dyn FnOnce(usize) + Send>) {
        let queue = if to == Tier::Device { &self.restores } else { &self.chores };
        queue.send(Box::new(move |arenas| done(arenas.copy(&pages, to)))).expect("a copy thread outlives its queue");
    }

    /// Copies a page within L1, and gives `done` 1 if it passed its check.
    pub fn duplicate(&self, from: Block, to: Block, tag: Tag, done: Box<dyn FnOnce(usize) + Send>) {
        let job = move |arenas: &Arenas| done(arenas.duplicate(&from, &to, tag).into());
        self.restores.send(Box::new(job)).expect("a copy thread outlives its queue");
    }

    /// Checks stamped pages of `tier`, and gives `done` the place of each bad one, with the reason.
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
        let queue = if tier == Tier::Device { &self.checks } else { &self.chores };
        queue.send(Box::new(job)).expect("a copy thread outlives its queue");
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

/// L1 and L2, for each cache group.
struct Arenas(PerGroup<(Arc<dyn KvMemory>, Arc<HostArena>)>);

impl Arenas {
    /// The groups of which this rank holds a layer, with their numbers.
    fn groups(&self) -> impl Iterator<Item = (usize, &(Arc<dyn KvMemory>, Arc<HostArena>))> {
        self.0.iter().enumerate().filter(|(_, (device, _))| device.layout().page_bytes() > 0)
    }

    /// The check is on L2's side either way, where the CPU can read the bytes.
    fn copy(&self, pages: &[PageCopy], to: Tier) -> usize {
        let page_bytes: usize = self.0.iter().map(|(_, host)| host.layout().page_bytes()).sum();
        let is_host = self.groups().all(|(_, (device, _))| device.is_host());
        let mut good = 0;
        for batch in pages.chunks(if is_host { 1 } else { (BATCH_BYTES / page_bytes).max(1) }) {
            for (group, (device, host)) in self.groups() {
                let pairs = batch.iter().map(|page| (page.device[group], page.host[group]));
                let pairs: Vec<(PageId, PageId)> = pairs.filter(|(page, _)| page.is_real()).collect();
                // SAFETY: the command's leases hold both sides. The source is sealed, and the destination is filling and
                // is used by nothing else.
                unsafe { device.copy_pages(host, &pairs, to) }.unwrap_or_else(|error| panic!("a copy failed: {error}"));
            }
            for fault in self.check(Tier::Host, batch.iter().map(|page| (&page.host, page.tag))) {
                if let Some(damage) = fault {
                    tracing::error!("a page failed its check between L1 and L2: {damage}");
                    return good;
                }
                good += 1;
            }
        }
        good
    }

    /// It goes through host memory, since a device lends only a staging buffer.
    fn duplicate(&self, from: &Block, to: &Block, tag: Tag) -> bool {
        for (group, (device, _)) in self.groups() {
            let [from, to] = [from, to].map(|block| [device.layout().page_span(block[group])]);
            let mut bytes = Vec::new();
            let mut keep = |page: &[&[u8]]| {
                bytes.extend_from_slice(page[0]);
                Ok(())
            };
            // SAFETY: the command's leases hold both pages. The source is sealed, and nothing else uses the destination.
            let copied = unsafe {
                device.read(&from, &mut keep).and_then(|()| {
                    device.write(&to, &mut |page| {
                        page[0].copy_from_slice(&bytes);
                        Ok(())
                    })
                })
            };
            copied.unwrap_or_else(|error| panic!("a copy failed: {error}"));
        }
        let fault = self.check(Tier::Device, [(to, tag)]).remove(0);
        fault.inspect(|damage| tracing::error!("a page failed its check within L1: {damage}")).is_none()
    }

    /// What is wrong with each of `pages`, if anything is. Each arena checks its part of all of them in one call.
    fn check<'a>(&self, tier: Tier, pages: impl IntoIterator<Item = (&'a Block, Tag)>) -> Vec<Option<String>> {
        let pages: Vec<_> = pages.into_iter().collect();
        let mut faults = vec![None; pages.len()];
        for (group, (device, host)) in self.groups() {
            let arena: &dyn KvMemory = if tier == Tier::Device { &**device } else { &**host };
            let held = pages.iter().map(|&(block, tag)| (block[group], tag)).enumerate();
            let held = held.filter(|(_, (page, _))| page.is_real());
            let spans: Vec<_> = held.clone().map(|(_, (page, tag))| (arena.layout().page_span(page), tag)).collect();
            // SAFETY: a lease holds each page, which is stamped or has just been copied to.
            let verdicts = unsafe { arena.check(&spans) }.unwrap_or_else(|error| panic!("a check failed: {error}"));
            for ((at, (page, _)), verdict) in held.zip(verdicts) {
                if let Err(damage) = verdict {
                    faults[at].get_or_insert(format!("in page {} of layer group {group}, {damage}", page.0));
                }
            }
        }
        faults
    }
}

#[cfg(test)]
mod tests {
    use baton_hicache::trailer::{self, Label};

    use super::*;

    fn edit(arena: &HostArena, page: u32, mut change: impl FnMut(&mut [u8])) {
        let mut source = |bytes: &mut [&mut [u8]]| {
            change(bytes[0]);
            Ok(())
        };
        // SAFETY: nothing else is running.
        unsafe { arena.write(&[arena.layout().page_span(PageId(page))], &mut source) }.unwrap();
    }

    #[test]
    fn a_copy_stops_at_a_page_that_was_damaged_in_either_tier() {
        let layout = Layout { page_tokens: 2, head_dim: 8, layers: vec![0], heads: 0..1 };
        let [device, host] = [(); 2].map(|()| Arc::new(HostArena::new(layout.clone(), 4).unwrap()));
        let copy = |id: u32| {
            let tag = Tag([id as u8; 16]);
            edit(&device, id, |tile| trailer::write(tile, layout.body_bytes(), Label { tag, layer: 0, head: 0 }));
            PageCopy { device: PerGroup::from_iter([PageId(id)]), host: PerGroup::from_iter([PageId(4 - id)]), tag }
        };
        let pages = [1, 2, 3].map(copy);
        let arenas = Arenas(PerGroup::from_iter([(device.clone() as Arc<dyn KvMemory>, host.clone())]));
        assert_eq!([Tier::Host, Tier::Device].map(|to| arenas.copy(&pages, to)), [3, 3]);
        edit(&device, 3, |tile| tile[5] ^= 1);
        assert_eq!(arenas.copy(&pages, Tier::Host), 2);
        edit(&host, 2, |tile| tile[5] ^= 1);
        assert_eq!(arenas.copy(&pages, Tier::Device), 1);

        let duplicate = |from: &PageCopy| arenas.duplicate(&from.device, &pages[1].device, from.tag);
        assert_eq!([&pages[0], &pages[2]].map(duplicate), [true, false]);
    }
}
