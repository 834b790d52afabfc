//! Plans a step's paged attention on the host, with split-KV (flash-decoding) where it pays, and launches it.
//! softmax.cuh says why no choice here can change a bit.

mod comparison;
mod kernels;
mod tiles;

use std::cmp::Reverse;
use std::f32::consts::LOG2_E;

use baton_batch::{Batch, Chunk};

pub(super) use self::kernels::sources;
use self::kernels::{AttentionKernels, FEWEST_TILE_QUERIES, MERGE_THREADS, TiledKernel};
use self::tiles::{ChunkTiler, SPLIT_KEYS, SplitToken, Tile};
use super::driver::{Address, DeviceMemory, Parameter, Result, Stream};
use super::gpu::Gpu;
use super::group::KvGroup;
use super::pages::KvLayer;
use super::plan::{Plan, Section};
use crate::Capacity;

/// The window of a layer that has none: more than any distance back, and less than any distance forward, which wraps.
const NO_WINDOW: usize = i32::MAX as usize;
/// The workspace has room for the splits of this many times the pool's tokens, as sequences may share their pages.
const SHARING: usize = 4;
const MOST_WORKSPACE_BYTES: usize = 256 << 20;
/// A narrow chunk is not split if a block's share of the step has at least this many times the chunk's keys.
const JOBS_FOR_BALANCE: usize = 4;

/// `Arguments` in softmax.cuh.
#[repr(C)]
struct Arguments {
    plan: Address,
    qkv: Address,
    layer: Address,
    attended: Address,
    partial_values: Address,
    partial_states: Address,
    carry: Address,
    job_counter: Address,
    section: u32,
    page_bytes: u32,
    window: u32,
    scale: f32,
}

impl Parameter for Arguments {}

/// What attention reads and writes in one step, apart from the cache.
#[derive(Clone, Copy)]
pub(super) struct Operands {
    pub plan: Address,
    pub qkv: Address,
    pub attended: Address,
    /// The step's rows, padding included.
    pub rows: usize,
    /// Multiplies the scores.
    pub scale: f32,
}

pub(super) struct Attention {
    kernels: AttentionKernels,
    head_dim: usize,
    /// This rank's KV heads, and the query heads that it has for each.
    kv_heads: usize,
    group_size: usize,
    max_rows: usize,
    /// A slot holds one token's result over one split.
    slots: usize,
    partial_values: DeviceMemory,
    partial_states: DeviceMemory,
    carry: DeviceMemory,
    job_counter: DeviceMemory,
}

impl Attention {
    pub fn new(gpu: &Gpu, stream: &Stream, capacity: Capacity, groups: &[KvGroup]) -> Result<Self> {
        let kernels = AttentionKernels::portable(gpu, &groups[0])?;
        let carried_queries = [&kernels.narrow, &kernels.wide].map(|it| it.blocks * it.queries).into_iter().max();
        let (heads, kv_heads, head_dim) =
            (groups[0].query_heads, groups[0].layout.heads.len(), groups[0].layout.head_dim);
        let slot_bytes = 4 * heads * head_dim;
        let used = groups.iter().filter(|group| !group.layout.layers.is_empty());
        let pool_tokens = used.map(|group| group.pages * group.layout.page_tokens).max().unwrap_or(0);
        let slots =
            (SHARING * pool_tokens / SPLIT_KEYS + 2 * capacity.max_chunks).min(MOST_WORKSPACE_BYTES / slot_bytes);
        let allocate = |bytes| DeviceMemory::new(&gpu.context, bytes, "attention's workspace");
        let mut attention = Self {
            kernels,
            head_dim,
            kv_heads,
            group_size: heads / kv_heads,
            max_rows: capacity.max_rows,
            slots,
            partial_values: allocate(slots * slot_bytes)?,
            partial_states: allocate(slots * heads * 8)?,
            carry: allocate(carried_queries.unwrap_or(0) * 4 * (head_dim + 8))?,
            job_counter: stream.zeroed(4, "attention's workspace")?,
        };
        let upgraded = attention.kernels.for_hopper(gpu, &groups[0]).and_then(|hopper| {
            hopper.map_or(Ok(()), |hopper| comparison::adopt(&mut attention, hopper, stream, &groups[0]))
        });
        if let Err(error) = upgraded {
            tracing::warn!("attention falls back from wgmma: {error}");
        }
        Ok(attention)
    }

    pub fn describe(&self) -> &'static str {
        if self.kernels.uses_tma { "wgmma" } else { "mma.sync" }
    }

    /// The most that one group's tiles and split tokens add to a plan. A token has tiles once, or once for each slot.
    pub fn most_record_bytes(&self) -> usize {
        let tiles = (self.max_rows + self.slots) * self.group_size.div_ceil(FEWEST_TILE_QUERIES);
        tiles * size_of::<Tile>() + self.max_rows * size_of::<SplitToken>()
    }

    /// Lists the tiles of cache group `index`. The dummy chunk has none, so nothing ever reads the scratch page.
    ///
    /// A chunk's splits run side by side when that helps to fill the GPU and the workspace has room, the longest chunks
    /// first. Otherwise each tile goes through all its splits itself.
    ///
    /// Returns the bytes of the records, which are the only part of a plan whose size differs among the ranks of a
    /// stage.
    pub fn plan(&self, plan: &mut Plan, batch: &Batch, index: usize, group: &KvGroup) -> usize {
        let (group_size, AttentionKernels { narrow: narrow_kernel, wide: wide_kernel, .. }) =
            (self.group_size, &self.kernels);
        let is_narrow = |chunk: &Chunk| chunk.rows() == 1 || chunk.rows() * group_size <= wide_kernel.queries / 2;
        let keys = |chunk: &Chunk| window(group).min(chunk.start as usize + chunk.rows());
        let narrow_keys: usize = batch.chunks.iter().filter(|chunk| is_narrow(chunk)).map(keys).sum();
        let wide_chunks = batch.chunks.iter().filter(|chunk| !is_narrow(chunk));
        let wide_tiles: usize =
            wide_chunks.map(|chunk| (chunk.rows() * group_size).div_ceil(wide_kernel.queries)).sum();
        let gains_by_splits = |chunk: &Chunk| {
            if is_narrow(chunk) {
                JOBS_FOR_BALANCE * keys(chunk) * narrow_kernel.blocks > narrow_keys * self.kv_heads
            } else {
                wide_tiles * self.kv_heads < wide_kernel.blocks
            }
        };

        let mut chunks: Vec<_> = batch.chunks.iter().zip(plan.qo_indptr.clone()).collect();
        chunks.sort_by_key(|(chunk, _)| Reverse(chunk.start));
        let (mut narrow, mut wide, mut split_tokens, mut used_slots) = (Vec::new(), Vec::new(), Vec::new(), 0);
        for (chunk, first_row) in chunks {
            let mut tiler = ChunkTiler { chunk, window: window(group), first_row, group_size, first_slot: None };
            let splits = tiler.splits(0..chunk.rows()).len();
            let slots = chunk.rows() * splits;
            if splits > 1 && gains_by_splits(chunk) && used_slots + slots <= self.slots {
                tiler.first_slot = Some(used_slots);
                used_slots += slots;
                tiler.add_split_tokens(&mut split_tokens);
            }
            let table = &chunk.pages[index][..tiler.keys(0..chunk.rows()).end.div_ceil(group.layout.page_tokens)];
            let pages = 1 + plan.append([splits as u32].into_iter().chain(table.iter().map(|page| page.0)));
            if is_narrow(chunk) {
                tiler.add_tiles(&mut narrow, narrow_kernel.queries, pages);
            } else {
                tiler.add_tiles(&mut wide, wide_kernel.queries, pages);
            }
        }
        let bytes = (narrow.len() + wide.len()) * size_of::<Tile>() + split_tokens.len() * size_of::<SplitToken>();
        for (section, mut tiles) in [(Section::NarrowTiles(index), narrow), (Section::WideTiles(index), wide)] {
            tiles.sort_by_key(|&[.., first_key, end_key, _, _]| Reverse(end_key - first_key));
            plan.set(section, &tiles);
        }
        plan.set(Section::SplitTokens(index), &split_tokens);
        bytes
    }

    /// Attends in `layer`, with the kernels whose sections `may_have` work.
    pub fn launch(
        &self,
        stream: &Stream,
        Operands { plan, qkv, attended, rows, scale }: Operands,
        layer: &KvLayer<'_>,
        may_have: impl Fn(Section) -> bool,
    ) -> Result<()> {
        let arguments = |section: Section| Arguments {
            plan,
            qkv,
            layer: layer.address(),
            attended,
            partial_values: self.partial_values.address(),
            partial_states: self.partial_states.address(),
            carry: self.carry.address(),
            job_counter: self.job_counter.address(),
            section: section.index(),
            page_bytes: layer.group.layout.page_bytes() as u32,
            window: window(layer.group) as u32,
            scale: scale * LOG2_E,
        };
        let AttentionKernels { narrow, wide, merge, merge_blocks, uses_tma } = &self.kernels;
        let launches = [(wide, Section::WideTiles(layer.index)), (narrow, Section::NarrowTiles(layer.index))];
        for (TiledKernel { kernel, blocks, .. }, section) in
            launches.into_iter().filter(|&(_, section)| may_have(section))
        {
            if *uses_tma {
                let first_tile = (layer.offset / layer.group.layout.tile_bytes()) as u32;
                kernel.launch(stream, (*blocks, 1), [&kernels::maps(layer)?, &arguments(section), &first_tile])?;
            } else {
                kernel.launch(stream, (*blocks, 1), [&arguments(section)])?;
            }
        }
        let section = Section::SplitTokens(layer.index);
        if !may_have(section) {
            return Ok(());
        }
        let blocks = (rows * self.kv_heads * self.group_size * self.head_dim / 4).div_ceil(MERGE_THREADS);
        merge.launch(stream, (blocks.min(*merge_blocks), 1), [&arguments(section)])
    }
}

fn window(group: &KvGroup) -> usize {
    group.visible_tokens.min(NO_WINDOW)
}
