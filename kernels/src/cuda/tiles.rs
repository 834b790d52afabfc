//! Writes and checks the trailers of an arena's tiles on the device, and pulls tiles from a peer's arena. Only verdicts
//! come back to the host.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use baton_batch::{Batch, TrailerWrite};
use baton_hicache::trailer::{Damage, Verdict};
use baton_hicache::{Layout, Pull, Span, Tag};

use super::compiler::Source;
use super::crc;
use super::driver::{Address, Context, DeviceMemory, Event, Kernel, Mapping, PinnedMemory, Result, Stream};
use super::gpu::Gpu;
use super::group::TokenBytes;
use super::plan::{NONE, Plan, Section};
use super::stream_pool::StreamPool;

const THREADS: usize = 512;
/// The most checks in one launch.
const MOST_CHECKS: usize = 4096;
/// The size of `Check` in tiles.cu.
const CHECK_BYTES: usize = 48;
const VERDICT_BYTES: usize = 4;
/// Waking from sleep can take longer than pulling a block of layers does. A longer wait is for another process's turn on
/// the GPU, which is not worth a core.
const PULL_SPIN: Duration = Duration::from_micros(500);

pub(super) fn source(layout: &Layout, token: TokenBytes) -> Source {
    let defines = vec![
        ("ROW_BYTES", token.row),
        ("SCALE_BYTES", token.scales),
        ("KV_HEADS", layout.heads.len()),
        ("PAGE_TOKENS", layout.page_tokens),
        ("TILE_BYTES", layout.tile_bytes()),
    ];
    Source { name: "tiles", text: include_str!("../../cuda/tiles.cu"), defines }
}

/// The kernels for one size of tile and number of heads.
pub(super) struct TileKernels {
    pub mover: Kernel,
    write_trailers: Kernel,
    check: Kernel,
    pull: Kernel,
    /// How many blocks of any of them fill the GPU.
    most_blocks: usize,
    crc_tables: DeviceMemory,
}

impl TileKernels {
    pub fn load(gpu: &Gpu, stream: &Stream, layout: &Layout, token: TokenBytes) -> Result<Arc<Self>> {
        let module = gpu.load(&source(layout, token))?;
        let kernel = |name| module.kernel(name, THREADS, 0);
        Ok(Arc::new(Self {
            mover: kernel(c"move_pieces")?,
            write_trailers: kernel(c"write_trailers")?,
            check: kernel(c"check")?,
            pull: kernel(c"pull")?,
            most_blocks: kernel(c"pull")?.resident_blocks()?,
            crc_tables: stream.constant(crc::tables(layout.tile_bytes()), "checksums")?,
        }))
    }

    /// A block fills its tables once, and then its warps take one tile after another.
    fn grid(&self, tiles: usize) -> (usize, usize) {
        (tiles.div_ceil(THREADS / 32).min(self.most_blocks), 1)
    }
}

pub(super) fn plan_trailer_writes(plan: &mut Plan, batch: &Batch) {
    let record = |write: &TrailerWrite| {
        let mut record = [0, 0, 0, 0, 0, 0, 0, 0, write.rows, 0, 0, 0];
        for (word, bytes) in record.iter_mut().zip(write.tag.0.as_chunks().0) {
            *word = u32::from_le_bytes(*bytes);
        }
        for (word, page) in record[4..].iter_mut().zip(&write.pages) {
            *word = page.0;
        }
        record
    };
    plan.set(Section::TrailerWrites, &batch.trailer_writes.iter().map(record).collect::<Vec<_>>());
}

/// One arena's tiles.
pub(super) struct Tiles {
    kernels: Arc<TileKernels>,
    layout: Layout,
    arena: Address,
    pages: usize,
    /// The model's numbers for the layers.
    layers: DeviceMemory,
    streams: StreamPool<CheckBuffers>,
}

/// A launch's checks and then its verdicts, on the host and on the device.
struct CheckBuffers {
    host: PinnedMemory,
    device: DeviceMemory,
    done: Event,
}

impl CheckBuffers {
    fn new(context: &Arc<Context>) -> Result<Self> {
        let bytes = MOST_CHECKS * (CHECK_BYTES + VERDICT_BYTES);
        let (host, device) = (PinnedMemory::new(context, bytes)?, DeviceMemory::new(context, bytes, "checks")?);
        Ok(Self { host, device, done: Event::new(context)? })
    }
}

impl Tiles {
    pub fn new(
        kernels: &Arc<TileKernels>,
        stream: &Stream,
        layout: &Layout,
        arena: Address,
        pages: usize,
    ) -> Result<Self> {
        Ok(Self {
            kernels: kernels.clone(),
            layout: layout.clone(),
            arena,
            pages,
            layers: stream.constant(layout.layers.iter().copied(), "checksums")?,
            streams: StreamPool::new(&stream.context, CheckBuffers::new)?,
        })
    }

    /// Carries out the plan's `write_count` trailer writes in the model's `layers`. The arena is that of cache group
    /// `group`.
    /// At least `least_rows` rows of each tile are kept.
    pub fn write_trailers(
        &self,
        stream: &Stream,
        plan: Address,
        write_count: usize,
        group: u32,
        least_rows: u32,
        layers: &Range<u32>,
    ) -> Result<()> {
        let Self { kernels, layout, arena, .. } = self;
        let below = |end| layout.layers.partition_point(|&layer| layer < end) as u32;
        let (first, count) = (below(layers.start), below(layers.end) - below(layers.start));
        let tiles = write_count * count as usize * layout.heads.len();
        if tiles == 0 {
            return Ok(());
        }
        let (section, tables, numbers) =
            (Section::TrailerWrites.index(), kernels.crc_tables.address(), self.layers.address());
        let (head, page_bytes) = (layout.heads.start, layout.page_bytes() as u32);
        kernels.write_trailers.launch(
            stream,
            kernels.grid(tiles),
            [&plan, &section, &group, &least_rows, &tables, &numbers, &first, &count, &head, arena, &page_bytes],
        )
    }

    pub fn check(&self, spans: &[(Span, Tag)]) -> io::Result<Vec<Verdict>> {
        let checks: Vec<_> = spans.iter().map(|&(span, tag)| self.describe(span, tag, Address::NULL)).collect();
        self.run(&self.kernels.check, &checks, Duration::ZERO)
    }

    pub fn pull(&self, peer: &Mapping, pulls: &[Pull]) -> io::Result<Vec<Verdict>> {
        // A fault in a kernel would end this process's use of the GPU.
        let describe = |&Pull { from, to, tag }: &Pull| {
            let is_inside = from.checked_add(to.len).is_some_and(|end| end <= peer.bytes());
            if is_inside && from.is_multiple_of(self.layout.tile_bytes()) {
                return Ok(self.describe(to, tag, peer.address().plus(from)));
            }
            let cause = format!("the peer's KV pool has no {} bytes of tiles at {from}", to.len);
            Err(io::Error::new(io::ErrorKind::InvalidData, cause))
        };
        self.run(&self.kernels.pull, &pulls.iter().map(describe).collect::<io::Result<Vec<_>>>()?, PULL_SPIN)
    }

    fn describe(&self, span: Span, tag: Tag, source: Address) -> Check {
        let places = self.layout.tiles_of(span, self.pages);
        Check {
            tag,
            tiles: self.arena.plus(span.offset),
            source,
            first: places.start as u32,
            count: places.len() as u32,
        }
    }

    fn run(&self, kernel: &Kernel, checks: &[Check], spin: Duration) -> io::Result<Vec<Verdict>> {
        let Some(most_tiles) = checks.iter().map(|check| check.count).max().filter(|&most| most > 0) else {
            return Ok(vec![Ok(()); checks.len()]);
        };
        self.streams.lend(|stream, CheckBuffers { host, device, done }| {
            let mut verdicts = Vec::with_capacity(checks.len());
            // The kernel numbers its tiles in 32 bits.
            for checks in checks.chunks(MOST_CHECKS.min((1 << 31) / most_tiles as usize)) {
                let (count, at) = (checks.len(), checks.len() * CHECK_BYTES);
                let lists = &mut host[..at + count * VERDICT_BYTES];
                lists.as_chunks_mut().0.iter_mut().zip(checks).for_each(|(record, check)| *record = check.to_bytes());
                lists[at..].as_chunks_mut().0.fill(NONE.to_le_bytes());
                // SAFETY: the list is next touched after the wait below, or after the one that ends the loan.
                unsafe { stream.start_upload(device.address(), lists) }?;
                let (list, found, head) = (device.address(), device.address().plus(at), self.layout.heads.start);
                let (tables, layers) = (self.kernels.crc_tables.address(), self.layers.address());
                let grid = self.kernels.grid(count * most_tiles as usize);
                kernel.launch(stream, grid, [&list, &(count as u32), &most_tiles, &tables, &layers, &head, &found])?;
                // SAFETY: as above.
                unsafe { stream.start_download(&mut lists[at..], found) }?;
                stream.record(done)?;
                done.spin_then_wait(spin)?;
                verdicts.extend(lists[at..].as_chunks().0.iter().map(|&word| self.verdict(u32::from_le_bytes(word))));
            }
            Ok(verdicts)
        })
    }

    fn verdict(&self, word: u32) -> Verdict {
        if word == NONE {
            return Ok(());
        }
        let (layer, head) = self.layout.tile_at(word as usize / 2 * self.layout.tile_bytes());
        Err(if word & 1 == 0 { Damage::Checksum { layer, head } } else { Damage::Identity { layer, head } })
    }
}

/// `Check` in tiles.cu.
struct Check {
    tag: Tag,
    tiles: Address,
    source: Address,
    first: u32,
    count: u32,
}

impl Check {
    fn to_bytes(&self) -> [u8; CHECK_BYTES] {
        let mut bytes = [0; CHECK_BYTES];
        bytes[..16].copy_from_slice(&self.tag.0);
        bytes[16..24].copy_from_slice(&self.tiles.0.to_le_bytes());
        bytes[24..32].copy_from_slice(&self.source.0.to_le_bytes());
        bytes[32..36].copy_from_slice(&self.first.to_le_bytes());
        bytes[36..40].copy_from_slice(&self.count.to_le_bytes());
        bytes
    }
}
