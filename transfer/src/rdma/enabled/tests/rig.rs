//! Ranks to read between, on the devices that `ci/with-softroce` provides.

use std::io::{self, Write};
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use baton_hicache::trailer::{self, Label};
use baton_hicache::{Exposure, GpuPlace, HostArena, KvMemory, Layout, PageId, PerGroup, Sink, Source, Span, Tag};

use crate::protocol::{Endpoint, ExportId, Holder, RoomId, TransportKind};
use crate::rdma::{Devices, RdmaOptions, RdmaTransport};
use crate::{ClusterSecret, PageRead, Read, ReadError, Transport, TransportConfig};

/// At 80 KiB a page, this makes more batches than a link has lanes.
pub const PAGES: u32 = 40;
pub const EXPORT: ExportId = ExportId { boot: 1, room: RoomId(1) };
/// Long enough that it only turns a hang into a failure.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(60);

/// Whether there is no RDMA device. If so, it prints that the test is skipped.
pub fn is_skipped() -> bool {
    let Err(why) = RdmaTransport::probe(&RdmaOptions::default()) else { return false };
    skip(&why.to_string());
    true
}

pub fn skip(why: &str) {
    assert!(std::env::var_os("BATON_TEST_RDMA").is_none(), "RDMA devices were promised, but {why}");
    // Written directly, because the test harness hides what a passing test prints.
    writeln!(io::stderr(), "SKIPPED {}: {why}", std::thread::current().name().unwrap_or_default()).unwrap();
}

pub fn layout() -> Layout {
    Layout { page_tokens: 16, head_dim: 64, layers: (0..10).collect(), heads: 0..2 }
}

/// What an arena claims to be.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Host,
    Staged,
    /// A device's memory that the NIC can map by its address, though not by the dma-buf that comes with it.
    Mapped,
    /// A device's memory that the NIC cannot map.
    Unmapped,
}

pub struct Memory {
    arena: HostArena,
    kind: Kind,
    /// The ordinal of the GPU that it claims to be on.
    pub gpu: Option<usize>,
    /// Called on each `read`, with the number of earlier calls.
    pub on_read: Box<dyn Fn(usize) + Send + Sync>,
    pub reads: AtomicUsize,
    pub writes: AtomicUsize,
    pub flushes: AtomicUsize,
}

impl Memory {
    pub fn empty(kind: Kind) -> Self {
        let (arena, [reads, writes, flushes]) = (HostArena::new(layout(), PAGES as usize).unwrap(), Default::default());
        Self { arena, kind, gpu: None, on_read: Box::new(|_| {}), reads, writes, flushes }
    }

    pub fn filled(kind: Kind) -> Self {
        let (memory, layout) = (Self::empty(kind), layout());
        for page in 0..PAGES {
            memory.change(page, |bytes| {
                for (index, tile) in bytes.chunks_mut(layout.tile_bytes()).enumerate() {
                    let (layer, head) = layout.tile_at(index * layout.tile_bytes());
                    tile.fill((page as usize * 20 + index) as u8);
                    trailer::write(tile, layout.body_bytes(), Label { tag: tag(page), layer, head });
                }
            });
        }
        memory
    }

    pub fn change(&self, page: u32, change: impl FnOnce(&mut [u8])) {
        let start = self.arena.base().wrapping_add(layout().page_offset(PageId(page)));
        // SAFETY: tests look at a page only between reads.
        change(unsafe { std::slice::from_raw_parts_mut(start, layout().page_bytes()) });
    }

    pub fn page(&self, page: u32) -> Vec<u8> {
        let mut copy = Vec::new();
        self.change(page, |bytes| copy = bytes.to_vec());
        copy
    }
}

impl KvMemory for Memory {
    fn layout(&self) -> &Layout {
        self.arena.layout()
    }

    fn pages(&self) -> usize {
        self.arena.pages()
    }

    unsafe fn read(&self, spans: &[Span], sink: &mut Sink<'_>) -> io::Result<()> {
        (self.on_read)(self.reads.fetch_add(1, Ordering::Relaxed));
        // SAFETY: the caller's promise.
        unsafe { self.arena.read(spans, sink) }
    }

    unsafe fn write(&self, spans: &[Span], source: &mut Source<'_>) -> io::Result<()> {
        self.writes.fetch_add(1, Ordering::Relaxed);
        // SAFETY: the caller's promise.
        unsafe { self.arena.write(spans, source) }
    }

    fn is_host(&self) -> bool {
        matches!(self.kind, Kind::Host)
    }

    fn gpu(&self) -> Option<GpuPlace> {
        self.gpu.map(|ordinal| GpuPlace { ordinal, pci_address: "ffff:ff:1f.0".into() })
    }

    fn exposure(&self) -> Exposure {
        let dma_buf = Some(tempfile::tempfile().unwrap().into());
        match self.kind {
            Kind::Host => self.arena.exposure(),
            Kind::Staged => Exposure::Staged,
            Kind::Mapped => Exposure::Device { address: self.arena.base() as u64, dma_buf },
            Kind::Unmapped => Exposure::Device { address: 4096, dma_buf },
        }
    }

    fn flush_nic_writes(&self) -> io::Result<()> {
        self.flushes.fetch_add(1, Ordering::Relaxed);
        Ok(())
    }
}

fn tag(page: u32) -> Tag {
    Tag([page as u8 + 1; 16])
}

/// Where a page of the holder goes, so that no two neighbours stay neighbours.
pub fn place(page: u32) -> u32 {
    page * 7 % PAGES
}

pub fn config(memory: &Arc<Memory>, timeout: Duration) -> TransportConfig {
    let memory = PerGroup::from_iter([Arc::clone(memory) as Arc<dyn KvMemory>]);
    TransportConfig { bind: ([127, 0, 0, 1], 0).into(), secret: ClusterSecret::new("a secret"), memory, timeout }
}

pub fn on(devices: &[&str]) -> RdmaOptions {
    let common = devices.iter().map(|&name| name.into()).collect();
    RdmaOptions { devices: Devices { common, ..Default::default() }, ..Default::default() }
}

pub fn all_pages() -> PerGroup<Vec<PageId>> {
    PerGroup::from_iter([(0..PAGES).map(PageId).collect()])
}

/// A transport that has granted all of its pages.
pub struct Rank {
    pub memory: Arc<Memory>,
    pub transport: RdmaTransport,
}

impl Rank {
    pub fn new(memory: Memory) -> Self {
        Self::with(memory, on(&[]), TEST_TIMEOUT)
    }

    pub fn with(memory: Memory, options: RdmaOptions, timeout: Duration) -> Self {
        let memory = Arc::new(memory);
        let transport = RdmaTransport::start(config(&memory, timeout), options).unwrap();
        transport.grant(EXPORT, all_pages());
        Self { memory, transport }
    }

    pub fn address(&self) -> SocketAddr {
        self.transport.endpoints()[0].address
    }

    /// Starts to read every page of the holder at `address`.
    pub fn start_read(&self, address: SocketAddr) -> mpsc::Receiver<Result<usize, ReadError>> {
        let endpoints = vec![Endpoint { kind: TransportKind::Rdma, address }];
        let holders = [Holder { endpoints, layouts: PerGroup::from_iter([layout()]) }].into();
        let page = |page| PageRead { src: PageId(page), dst: PageId(place(page)), tag: tag(page) };
        let pages = PerGroup::from_iter([(0..PAGES).map(page).collect()]);
        let (done, result) = mpsc::channel();
        let read = Read { room: RoomId(1), export: EXPORT, holders, layers: 0..10, pages };
        self.transport.read(read, Box::new(move |result| drop(done.send(result))));
        result
    }

    pub fn read(&self, address: SocketAddr) -> Result<usize, ReadError> {
        self.start_read(address).recv_timeout(TEST_TIMEOUT).unwrap()
    }

    /// Reads into a cleared arena, and compares every byte.
    pub fn assert_reads(&self, holder: &Rank) {
        (0..PAGES).for_each(|page| self.memory.change(page, |bytes| bytes.fill(0)));
        assert_eq!(self.read(holder.address()).unwrap(), PAGES as usize * layout().page_bytes());
        assert!((0..PAGES).all(|page| self.memory.page(place(page)) == holder.memory.page(page)));
    }
}
