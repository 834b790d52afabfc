//! Plans and launches attention for the cache groups that have one shape of heads.

use std::cmp::Reverse;
use std::f32::consts::LOG2_E;

use baton_batch::{Batch, Chunk};
use baton_program::KvType;

use super::kernels::{AttentionKernels, FEWEST_TILE_QUERIES, MERGE_THREADS, TiledKernel, maps};
use super::tiles::{ChunkTiler, SplitToken, Tile};
use crate::cuda::driver::{Address, DeviceMemory, Parameter, Result, Stream};
use crate::cuda::group::KvGroup;
use crate::cuda::pages::KvLayer;
use crate::cuda::plan::{Plan, Section};

/// The window of a layer that has none: more than any distance back, and less than any distance forward, which wraps.
const NO_WINDOW: usize = i32::MAX as usize;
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
    sinks: Address,
    qkv_width: u32,
    section: u32,
    page_bytes: u32,
    window: u32,
    scale: f32,
}

impl Parameter for Arguments {}

/// What attention reads and writes in one step, apart from the cache.
#[derive(Clone, Copy)]
pub(in crate::cuda) struct Operands {
    pub plan: Address,
    pub qkv: Address,
    /// Values in a row of `qkv`, which starts with Q.
    pub qkv_width: usize,
    /// Null if the heads have no sinks.
    pub sinks: Address,
    pub attended: Address,
    /// The step's rows, padding included.
    pub rows: usize,
    /// Multiplies the scores.
    pub scale: f32,
}

/// Memory that a launch uses only while it runs. Layers run one after another, so all of them share it.
pub(super) struct Workspace {
    pub partial_values: DeviceMemory,
    pub partial_states: DeviceMemory,
    pub carry: DeviceMemory,
    pub job_counter: DeviceMemory,
}

pub(super) struct ShapeAttention {
    pub kernels: AttentionKernels,
    pub kv_type: KvType,
    pub head_dim: usize,
    /// This rank's KV heads, and the query heads that it has for each.
    pub kv_heads: usize,
    pub group_size: usize,
    /// How many slots of the workspace it uses. A slot holds one token's result over one split.
    pub slots: usize,
}

impl ShapeAttention {
    pub fn serves(&self, group: &KvGroup) -> bool {
        let heads = (group.query_heads, group.layout.heads.len(), group.head_dim);
        group.holds_kv()
            && group.kv_type == self.kv_type
            && heads == (self.kv_heads * self.group_size, self.kv_heads, self.head_dim)
    }

    /// The bytes that it needs of the workspace's partial values, partial states and carry.
    pub fn workspace_bytes(&self) -> [usize; 3] {
        let (heads, AttentionKernels { narrow, wide, .. }) = (self.kv_heads * self.group_size, &self.kernels);
        let carried_queries = (narrow.blocks * narrow.queries).max(wide.blocks * wide.queries);
        [self.slots * heads * 4 * self.head_dim, self.slots * heads * 8, carried_queries * 4 * (self.head_dim + 8)]
    }

    /// The most that one group's tiles and split tokens add to a plan. A token has tiles once, or once for each slot.
    pub fn most_record_bytes(&self, max_rows: usize) -> usize {
        let tiles = (max_rows + self.slots) * self.group_size.div_ceil(FEWEST_TILE_QUERIES);
        tiles * size_of::<Tile>() + max_rows * size_of::<SplitToken>()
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
        let is_narrow = |chunk: &Chunk| chunk.is_decode() || chunk.rows() * group_size <= wide_kernel.queries / 2;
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
        workspace: &Workspace,
        Operands { plan, qkv, qkv_width, sinks, attended, rows, scale }: Operands,
        layer: &KvLayer<'_>,
        may_have: impl Fn(Section) -> bool,
    ) -> Result<()> {
        let arguments = |section: Section| Arguments {
            plan,
            qkv,
            layer: layer.address(),
            attended,
            partial_values: workspace.partial_values.address(),
            partial_states: workspace.partial_states.address(),
            carry: workspace.carry.address(),
            job_counter: workspace.job_counter.address(),
            sinks,
            qkv_width: qkv_width as u32,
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
                kernel.launch(stream, (*blocks, 1), [&maps(layer)?, &arguments(section), &first_tile])?;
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
