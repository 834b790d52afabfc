//! A rank's tiers below L1: the host pool, with the threads that copy to and from it, and the store.

use std::sync::{Arc, mpsc};

use baton_hicache::{HostArena, KvMemory, PerGroup, Tier, trailer};
use baton_kernels::BackendError;
use baton_scheduler::PageCopy;
use baton_storage::{Location, Storage, StorageConfig};

use crate::EngineError;

/// Pages are copied and checked in batches of about this size: enough to keep a GPU's copy engine busy, and little
/// enough to be checked while it is in the CPU's cache.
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

type Job = (Vec<PageCopy>, Box<dyn FnOnce(usize) + Send>);

pub(crate) struct Tiers {
    pub host_pages: usize,
    pub storage: Option<Arc<Storage>>,
    /// A thread for each direction, so that no request waits behind a backup. The leases on their pages bound them.
    to_device: mpsc::Sender<Job>,
    to_host: mpsc::Sender<Job>,
}

impl Tiers {
    pub fn start(config: &TierConfig, memory: &PerGroup<Arc<dyn KvMemory>>) -> Result<Self, EngineError> {
        let populated = 1 + POPULATED_TOKENS.div_ceil(memory[0].layout().page_tokens);
        memory.iter().for_each(|arena| arena.populate(populated));
        let page_bytes: usize = memory.iter().map(|arena| arena.layout().page_bytes()).sum();
        let host_pages = match config.host {
            HostSize::Ratio(ratio) => ((memory[0].pages() - 1) as f64 * ratio) as usize,
            HostSize::Bytes(bytes) => bytes as usize / page_bytes,
        };
        let pair = |device: &Arc<dyn KvMemory>| {
            let host = Arc::new(HostArena::new(device.layout().clone(), host_pages + 1)?);
            host.populate(populated);
            device.pin(&host).map(|()| (Arc::clone(device), host))
        };
        let arenas = memory.iter().filter(|_| host_pages > 0).map(pair).collect::<std::io::Result<_>>();
        let arenas = Arc::new(Arenas(arenas.map_err(|error| {
            let size = host_pages.saturating_mul(page_bytes) >> 20;
            BackendError::OutOfMemory(format!(
                "L2 cannot have {size} MiB ({error}); lower --hicache-ratio or --hicache-size"
            ))
        })?));
        let open = |location: &Location| {
            let (memory, model) = (Arc::clone(&memory[0]), memory[0].layout().clone());
            let (location, capacity_bytes) = (location.clone(), config.storage_bytes);
            Storage::open(StorageConfig { location, capacity_bytes, memory, model }).map(Arc::new)
        };
        let storage = config.storage.as_ref().map(open).transpose()?;
        Ok(Self { host_pages, storage, to_device: copier(&arenas, Tier::Device), to_host: copier(&arenas, Tier::Host) })
    }

    /// Copies `pages` to the tier `to`, and gives `done` the number, from the first, that passed their checks.
    pub fn copy(&self, to: Tier, pages: Vec<PageCopy>, done: Box<dyn FnOnce(usize) + Send>) {
        let queue = if to == Tier::Device { &self.to_device } else { &self.to_host };
        queue.send((pages, done)).expect("a copy thread outlives its queue");
    }

    pub fn storage(&self) -> &Storage {
        self.storage.as_ref().expect("only a worker with a store gets commands for one")
    }
}

fn copier(arenas: &Arc<Arenas>, to: Tier) -> mpsc::Sender<Job> {
    let (arenas, (queue, jobs)) = (Arc::clone(arenas), mpsc::channel::<Job>());
    let run = move || jobs.into_iter().for_each(|(pages, done)| done(arenas.copy(&pages, to)));
    std::thread::Builder::new().name("kv-copy".into()).spawn(run).expect("a thread can be started");
    queue
}

/// L1 and L2, for each layer group.
struct Arenas(PerGroup<(Arc<dyn KvMemory>, Arc<HostArena>)>);

impl Arenas {
    /// The check is on L2's side either way, where the CPU can read the bytes.
    fn copy(&self, pages: &[PageCopy], to: Tier) -> usize {
        let page_bytes: usize = self.0.iter().map(|(_, host)| host.layout().page_bytes()).sum();
        let mut good = 0;
        for batch in pages.chunks((BATCH_BYTES / page_bytes).max(1)) {
            for (group, (device, host)) in self.0.iter().enumerate() {
                let pairs: Vec<_> = batch.iter().map(|page| (page.device[group], page.host[group])).collect();
                // SAFETY: the command's leases hold both sides. The source is sealed, and the destination is filling and
                // is used by nothing else.
                unsafe { device.copy_pages(host, &pairs, to) }.unwrap_or_else(|error| panic!("a copy failed: {error}"));
            }
            for page in batch {
                if let Err(damage) = self.check(page) {
                    tracing::error!("a cached page was damaged in memory, and is not used: {damage}");
                    return good;
                }
                good += 1;
            }
        }
        good
    }

    fn check(&self, page: &PageCopy) -> std::io::Result<()> {
        self.0.iter().zip(&page.host).try_for_each(|((_, host), &id)| {
            let mut check =
                |bytes: &[&[u8]]| trailer::check(host.layout(), page.tag, 0, bytes[0]).map_err(std::io::Error::other);
            // SAFETY: as for the copy, which has ended.
            unsafe { host.read(&[host.layout().page_span(id)], &mut check) }
        })
    }
}

#[cfg(test)]
mod tests {
    use baton_hicache::trailer::Label;
    use baton_hicache::{Layout, PageId, Tag};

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
            edit(&device, id, |tile| trailer::stamp(tile, layout.body_bytes(), Label { tag, layer: 0, head: 0 }));
            PageCopy { device: PerGroup::from_iter([PageId(id)]), host: PerGroup::from_iter([PageId(4 - id)]), tag }
        };
        let pages = [1, 2, 3].map(copy);
        let arenas = Arenas(PerGroup::from_iter([(device.clone() as Arc<dyn KvMemory>, host.clone())]));
        assert_eq!([Tier::Host, Tier::Device].map(|to| arenas.copy(&pages, to)), [3, 3]);
        edit(&device, 3, |tile| tile[5] ^= 1);
        assert_eq!(arenas.copy(&pages, Tier::Host), 2);
        edit(&host, 2, |tile| tile[5] ^= 1);
        assert_eq!(arenas.copy(&pages, Tier::Device), 1);
    }
}
