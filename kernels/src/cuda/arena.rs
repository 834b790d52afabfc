//! A KV arena on the device, as transports and tiers see it.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use baton_hicache::trailer::Verdict;
use baton_hicache::{
    Exposure, GpuPlace, HostArena, KvMemory, Layout, PageId, PeerArena, Pull, SharedArena, Sink, Source, Span, Tag,
    Tier,
};

use super::driver::{Address, Context, Mapping, PoolMemory, RegisteredArena, Result, Stream};
use super::staging::Staging;
use super::tiles::{TileKernels, Tiles};

pub(super) struct DeviceArena {
    context: Arc<Context>,
    layout: Layout,
    pages: usize,
    pub tiles: Tiles,
    staging: Staging,
    memory: PoolMemory,
    /// Whether its address was given out for a NIC.
    is_exposed: AtomicBool,
    pinned_hosts: Mutex<Vec<RegisteredArena>>,
}

impl DeviceArena {
    pub fn new(kernels: &Arc<TileKernels>, stream: &Stream, layout: &Layout, pages: usize) -> Result<Self> {
        let (context, bytes) = (&stream.context, pages.saturating_mul(layout.page_bytes()));
        let memory = PoolMemory::new(context, bytes)?;
        Ok(Self {
            context: context.clone(),
            layout: layout.clone(),
            pages,
            tiles: Tiles::new(kernels, stream, layout, memory.address(), pages)?,
            staging: Staging::new(context, kernels.mover.clone(), memory.address(), pages, layout.page_bytes())?,
            memory,
            is_exposed: AtomicBool::new(false),
            pinned_hosts: Mutex::default(),
        })
    }

    pub fn address(&self) -> Address {
        self.memory.address()
    }

    /// Fails while the arena is released.
    pub fn require_memory(&self) -> Result<()> {
        self.memory.require_backing()
    }

    /// Whether the rank holds no layer of its group.
    fn is_empty(&self) -> bool {
        self.layout.page_bytes() == 0
    }
}

impl KvMemory for DeviceArena {
    fn layout(&self) -> &Layout {
        &self.layout
    }

    fn pages(&self) -> usize {
        self.pages
    }

    unsafe fn read(&self, spans: &[Span], sink: &mut Sink<'_>) -> io::Result<()> {
        self.require_memory()?;
        self.staging.read(spans, sink)
    }

    unsafe fn write(&self, spans: &[Span], source: &mut Source<'_>) -> io::Result<()> {
        self.require_memory()?;
        self.staging.write(spans, source)
    }

    unsafe fn check(&self, spans: &[(Span, Tag)]) -> io::Result<Vec<Verdict>> {
        self.require_memory()?;
        self.tiles.check(spans)
    }

    unsafe fn release(&self) -> io::Result<()> {
        if self.is_exposed.load(Ordering::Relaxed) {
            let why = "this KV pool is registered for GPUDirect RDMA, and a NIC would keep using its old memory";
            return Err(io::Error::new(io::ErrorKind::Unsupported, why));
        }
        self.memory.release()
    }

    fn resume(&self) -> io::Result<()> {
        Ok(self.memory.resume()?)
    }

    fn pin(&self, host: &Arc<HostArena>) -> io::Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        self.context.bind()?;
        let registered = RegisteredArena::new(&self.context, host)?;
        self.pinned_hosts.lock().unwrap().push(registered);
        Ok(())
    }

    unsafe fn copy_pages(&self, host: &HostArena, pairs: &[(PageId, PageId)], to: Tier) -> io::Result<()> {
        assert!(*host.layout() == self.layout, "the arenas differ in layout");
        self.require_memory()?;
        // SAFETY: the caller's promise.
        if self.is_empty() { Ok(()) } else { unsafe { self.staging.copy_pages(host, pairs, to) } }
    }

    fn gpu(&self) -> Option<GpuPlace> {
        Some(self.context.place())
    }

    fn share(&self) -> io::Result<SharedArena> {
        Ok(SharedArena { file: self.memory.export()?, bytes: self.memory.bytes() })
    }

    fn map_peer(self: Arc<Self>, peer: SharedArena) -> io::Result<Box<dyn PeerArena>> {
        Ok(Box::new(MappedPeer { mapping: Mapping::import(&self.context, peer.file.as_fd(), peer.bytes)?, own: self }))
    }

    fn exposure(&self) -> Exposure {
        if !self.is_empty() && self.context.admits_nics() {
            self.is_exposed.store(true, Ordering::Relaxed);
            Exposure::Device { address: self.address().0, dma_buf: self.memory.dma_buf(&self.context) }
        } else {
            Exposure::Staged
        }
    }

    fn flush_nic_writes(&self) -> io::Result<()> {
        Ok(self.context.flush_nic_writes()?)
    }
}

struct MappedPeer {
    mapping: Mapping,
    own: Arc<DeviceArena>,
}

impl PeerArena for MappedPeer {
    unsafe fn pull(&self, pulls: &[Pull]) -> io::Result<Vec<Verdict>> {
        self.own.require_memory()?;
        self.own.tiles.pull(&self.mapping, pulls)
    }
}
