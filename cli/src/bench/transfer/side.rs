//! One process's pages and transports.

use std::net::Ipv4Addr;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use baton_hicache::trailer::{self, Label};
use baton_hicache::{HostArena, KvMemory, PageId, PerGroup, Tag};
use baton_kernels::cuda::BarePool;
use baton_transfer::protocol::{ExportId, Holder, RoomId};
use baton_transfer::rdma::{Devices, RdmaOptions};
use baton_transfer::{ClusterSecret, PageRead, Read, Transport, TransportChoice, TransportConfig};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;

use super::{Args, Device};

/// The pages in one read, which is the same as for a worker.
const PAGES_IN_A_READ: usize = 256;
const EXPORT: ExportId = ExportId { boot: 0, room: RoomId(0) };

/// Which side a process is. The number seeds the order of its pages.
#[derive(Clone, Copy)]
pub enum Role {
    Holder = 1,
    Reader = 2,
}

pub struct Side {
    transports: Vec<Box<dyn Transport>>,
    arena: Arc<dyn KvMemory>,
    pub gpu: Option<BarePool>,
    pages: Vec<PageId>,
    rounds: usize,
}

impl Side {
    pub fn start(args: &Args, secret: ClusterSecret, role: Role) -> anyhow::Result<Self> {
        let (count, layout) = (args.pages(), args.layout());
        let gpu = (args.device == Device::Cuda).then(|| BarePool::new(0, &layout, 2 * count)).transpose()?;
        let arena = match &gpu {
            Some(gpu) => gpu.memory(),
            None => Arc::new(HostArena::shareable(layout, 2 * count).context("cannot reserve the pages; lower --mib")?),
        };
        let config = TransportConfig {
            bind: (Ipv4Addr::LOCALHOST, 0).into(),
            secret,
            memory: PerGroup::from_iter([Arc::clone(&arena)]),
            timeout: Duration::from_secs(30),
        };
        let devices = Devices { common: args.disaggregation_ib_device.clone(), ..Devices::default() };
        let rdma = RdmaOptions { devices, ..RdmaOptions::default() };
        let start = |kind| TransportChoice { only: Some(kind), rdma: rdma.clone() }.start(&config);
        let transports = args.transports().into_iter().map(start).collect::<Result<_, _>>()?;
        Ok(Self { transports, arena, gpu, pages: scattered(count, role), rounds: 0 })
    }

    /// Fills its pages and grants them.
    pub fn offer(&self) -> std::io::Result<Holder> {
        self.pages.iter().try_for_each(|&page| self.fill(page))?;
        self.transports.iter().for_each(|it| it.grant(EXPORT, PerGroup::from_iter([self.pages.clone()])));
        let endpoints = self.transports.iter().flat_map(|transport| transport.endpoints()).collect();
        Ok(Holder { endpoints, layouts: PerGroup::from_iter([self.arena.layout().clone()]) })
    }

    fn fill(&self, page: PageId) -> std::io::Result<()> {
        let layout = self.arena.layout();
        let mut write_page = |parts: &mut [&mut [u8]]| {
            for (index, tile) in parts[0].chunks_exact_mut(layout.tile_bytes()).enumerate() {
                let (layer, head) = layout.tile_at(index * layout.tile_bytes());
                tile.fill((page.index() + index) as u8);
                trailer::write(tile, layout.body_bytes(), Label { tag: tag(page), layer, head });
            }
            Ok(())
        };
        // SAFETY: the page has not been granted yet.
        unsafe { self.arena.write(&[layout.page_span(page)], &mut write_page) }
    }

    /// Each round puts another page in each place, so what an earlier round left there would fail its check.
    fn reads(&self) -> Vec<PageRead> {
        let (sources, places) =
            (scattered(self.pages.len(), Role::Holder), self.pages.iter().cycle().skip(self.rounds));
        sources.into_iter().zip(places).map(|(src, &dst)| PageRead { src, dst, tag: tag(src) }).collect()
    }

    /// Pulls every page once, in a room of its own and `block` layers at a time, and gives the seconds.
    pub fn pull(&mut self, transport: usize, holders: &Arc<[Holder]>, block: u32) -> anyhow::Result<f64> {
        self.rounds += 1;
        let (transport, pages, layout) = (&self.transports[transport], self.reads(), self.arena.layout());
        let (room, all) = (RoomId(self.rounds as u64), layout.layers.len() as u32);
        let ((sender, results), began) = (mpsc::channel(), Instant::now());
        for first in (0..all).step_by(block as usize) {
            for pages in pages.chunks(PAGES_IN_A_READ) {
                let (layers, pages) = (first..all.min(first + block), PerGroup::from_iter([pages.to_vec()]));
                let (read, sender) =
                    (Read { room, export: EXPORT, holders: holders.clone(), layers, pages }, sender.clone());
                transport.read(read, Box::new(move |result| drop(sender.send(result))));
            }
        }
        drop(sender);
        let bytes = results.iter().sum::<Result<usize, _>>();
        let seconds = began.elapsed().as_secs_f64();
        transport.fence(room);
        let bytes = bytes?;
        ensure!(bytes == pages.len() * layout.page_bytes(), "only {bytes} bytes arrived");
        Ok(seconds)
    }

    /// Checks what the last round pulled where it now is, as the canary does, and gives the seconds.
    pub fn check(&self) -> anyhow::Result<f64> {
        let spans: Vec<_> =
            self.reads().iter().map(|read| (self.arena.layout().page_span(read.dst), read.tag)).collect();
        let began = Instant::now();
        // SAFETY: every read has ended.
        let results = unsafe { self.arena.check(&spans) }?;
        let seconds = began.elapsed().as_secs_f64();
        results.into_iter().collect::<Result<(), _>>().context("a page that was pulled is not in its place")?;
        Ok(seconds)
    }
}

/// Every other page, in random order, so that no two runs can be merged.
fn scattered(count: usize, role: Role) -> Vec<PageId> {
    let mut pages: Vec<_> = (0..count as u32).map(|index| PageId(2 * index + 1)).collect();
    pages.shuffle(&mut SmallRng::seed_from_u64(role as u64));
    pages
}

fn tag(page: PageId) -> Tag {
    Tag(u128::from(page.0).to_le_bytes())
}
