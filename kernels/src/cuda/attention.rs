//! Divides a step's attention into tiles, and launches them. attention.cu says why no choice here can change a bit.

use std::cmp::Reverse;
use std::f32::consts::LOG2_E;
use std::ops::Range;

use baton_batch::{Batch, Chunk};
use baton_hicache::Layout;

use super::compiler::Source;
use super::driver::{Address, Kernel, Memory, Parameter, Result, Stream};
use super::gpu::Gpu;
use super::pages::{self, Layer};
use super::plan::{NONE, Plan, Section};
use crate::{Group, Shape};

/// Keys are split at multiples of this position. It is part of the numerics.
const SPLIT_KEYS: usize = 512;
const NARROW_QUERIES: usize = 16;
const WIDE_WARPS: usize = 4;
/// The window of a layer that has none: more than any distance back, and less than any distance forward, which wraps.
const NO_WINDOW: usize = i32::MAX as usize;
/// The workspace has room for the splits of this many times the pool's tokens, as sequences may share their pages.
const SHARING: usize = 4;
const MOST_WORKSPACE_BYTES: usize = 256 << 20;

/// Keys in a block, and the 16-query tiles of a wide warp: as many as fit in its registers.
fn register_budget(shape: &Shape) -> (usize, usize) {
    if shape.head_dim <= 128 { (64, 2) } else { (32, 1) }
}

pub(super) fn source(shape: &Shape, layout: &Layout) -> Source {
    let (block_keys, m_tiles) = register_budget(shape);
    let mut defines = pages::source(shape, layout).defines;
    defines.extend([("SPLIT_KEYS", SPLIT_KEYS), ("BLOCK_KEYS", block_keys), ("WIDE_M_TILES", m_tiles)]);
    Source { name: "attention", text: include_str!("../../cuda/attention.cu"), defines }
}

/// These three are as in attention.cu.
type Tile = [u32; 8];
type SplitToken = [u32; 4];

#[repr(C)]
struct Arguments {
    plan: Address,
    qkv: Address,
    layer: Address,
    attended: Address,
    partial_values: Address,
    partial_states: Address,
    carry: Address,
    ticket: Address,
    section: u32,
    page_bytes: u32,
    window: u32,
    scale: f32,
}

impl Parameter for Arguments {}

/// A kernel and the grid that fills the GPU with it.
struct Resident {
    kernel: Kernel,
    blocks: usize,
}

pub(super) struct Attention {
    narrow: Resident,
    wide: Resident,
    merge: Resident,
    wide_queries: usize,
    /// This rank's KV heads, and the query heads that it has for each.
    kv_heads: usize,
    group_size: usize,
    scale: f32,
    max_rows: usize,
    /// A slot holds one token's result over one split.
    slots: usize,
    partial_values: Memory,
    partial_states: Memory,
    carry: Memory,
    ticket: Memory,
}

impl Attention {
    pub fn new(gpu: &Gpu, stream: &Stream, shape: &Shape, groups: &[Group]) -> Result<Self> {
        let module = gpu.load(&source(shape, &groups[0].layout))?;
        let (block_keys, m_tiles) = register_budget(shape);
        let wide_queries = WIDE_WARPS * 16 * m_tiles;
        let resident = |name, threads, shared_rows| -> Result<Resident> {
            let kernel = module.kernel(name, threads, shared_rows * (2 * shape.head_dim + 16))?;
            Ok(Resident { blocks: kernel.resident_blocks()?, kernel })
        };
        let narrow = resident(c"attend_narrow", 32, 2 * block_keys + NARROW_QUERIES)?;
        let wide = resident(c"attend_wide", 32 * WIDE_WARPS, 2 * block_keys + wide_queries)?;
        let carried_queries = (narrow.blocks * NARROW_QUERIES).max(wide.blocks * wide_queries);

        let (heads, kv_heads) = (shape.shard().heads.len(), shape.shard().kv_heads.len());
        let slot_bytes = 4 * heads * shape.head_dim;
        let used = groups.iter().filter(|group| !group.layout.layers.is_empty());
        let pool_tokens = used.map(|group| group.pages * group.layout.page_tokens).max().unwrap_or(0);
        let slots = (SHARING * pool_tokens / SPLIT_KEYS + 2 * shape.max_chunks).min(MOST_WORKSPACE_BYTES / slot_bytes);
        let allocate = |bytes| Memory::new(&gpu.context, bytes, "attention's workspace");
        Ok(Self {
            narrow,
            wide,
            merge: resident(c"merge_splits", 128, 0)?,
            wide_queries,
            kv_heads,
            group_size: heads / kv_heads,
            scale: shape.attention_scale * LOG2_E,
            max_rows: shape.max_rows,
            slots,
            partial_values: allocate(slots * slot_bytes)?,
            partial_states: allocate(slots * heads * 8)?,
            carry: allocate(carried_queries * 4 * (shape.head_dim + 8))?,
            ticket: stream.zeroed(4, "attention's workspace")?,
        })
    }

    /// The most that one group's tiles and split tokens add to a plan. A token has tiles once, or once for each slot.
    pub fn most_record_bytes(&self) -> usize {
        let tiles = (self.max_rows + self.slots) * self.group_size.div_ceil(NARROW_QUERIES);
        tiles * size_of::<Tile>() + self.max_rows * size_of::<SplitToken>()
    }

    /// Lists the tiles of layer group `index`. The dummy chunk has none, so nothing ever reads the scratch page.
    ///
    /// A chunk's splits run side by side when that helps to fill the GPU and the workspace has room, the longest chunks
    /// first. Otherwise each tile goes through all its splits itself.
    ///
    /// Returns the bytes of the records, which alone of a plan differ among the ranks of a stage.
    pub fn plan(&self, plan: &mut Plan, batch: &Batch, index: usize, group: &Group) -> usize {
        let group_size = self.group_size;
        let is_narrow = |chunk: &Chunk| chunk.rows() == 1 || chunk.rows() * group_size <= 2 * NARROW_QUERIES;
        let wide_chunks = batch.chunks.iter().filter(|chunk| !is_narrow(chunk));
        let wide_tiles: usize = wide_chunks.map(|chunk| (chunk.rows() * group_size).div_ceil(self.wide_queries)).sum();
        let wide_tiles_fill_gpu = wide_tiles * self.kv_heads >= self.wide.blocks;

        let mut chunks: Vec<_> = batch.chunks.iter().zip(plan.qo_indptr.clone()).collect();
        chunks.sort_by_key(|(chunk, _)| Reverse(chunk.start));
        let (mut narrow, mut wide, mut split_tokens, mut used_slots) = (Vec::new(), Vec::new(), Vec::new(), 0);
        for (chunk, first_row) in chunks {
            let mut seen = Seen { chunk, window: window(group), first_row, group_size, first_slot: None };
            let splits = seen.splits(0..chunk.rows()).len();
            let slots = chunk.rows() * splits;
            if splits > 1 && (is_narrow(chunk) || !wide_tiles_fill_gpu) && used_slots + slots <= self.slots {
                seen.first_slot = Some(used_slots);
                used_slots += slots;
                seen.add_split_tokens(&mut split_tokens);
            }
            let table = &chunk.pages[index][..seen.keys(0..chunk.rows()).end.div_ceil(group.layout.page_tokens)];
            let pages = 1 + plan.append([splits as u32].into_iter().chain(table.iter().map(|page| page.0)));
            if is_narrow(chunk) {
                seen.add_tiles(&mut narrow, NARROW_QUERIES, pages);
            } else {
                seen.add_tiles(&mut wide, self.wide_queries, pages);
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
        plan: Address,
        (qkv, attended): (Address, Address),
        layer: &Layer<'_>,
        may_have: impl Fn(Section) -> bool,
    ) -> Result<()> {
        let launches = [
            (&self.wide, Section::WideTiles(layer.index)),
            (&self.narrow, Section::NarrowTiles(layer.index)),
            (&self.merge, Section::SplitTokens(layer.index)),
        ];
        for (Resident { kernel, blocks }, section) in launches.into_iter().filter(|&(_, section)| may_have(section)) {
            let arguments = Arguments {
                plan,
                qkv,
                layer: layer.address,
                attended,
                partial_values: self.partial_values.address(),
                partial_states: self.partial_states.address(),
                carry: self.carry.address(),
                ticket: self.ticket.address(),
                section: section.index(),
                page_bytes: layer.group.layout.page_bytes() as u32,
                window: window(layer.group) as u32,
                scale: self.scale,
            };
            kernel.launch(stream, (*blocks, 1), [&arguments])?;
        }
        Ok(())
    }
}

fn window(group: &Group) -> usize {
    group.window.unwrap_or(NO_WINDOW).min(NO_WINDOW)
}

/// What the tokens of one chunk see.
struct Seen<'a> {
    chunk: &'a Chunk,
    window: usize,
    first_row: u32,
    group_size: usize,
    /// If its splits run side by side: each token in turn has a slot for every split of the chunk.
    first_slot: Option<usize>,
}

impl Seen<'_> {
    fn keys(&self, tokens: Range<usize>) -> Range<usize> {
        let start = self.chunk.start as usize;
        (start + tokens.start + 1).saturating_sub(self.window)..start + tokens.end
    }

    fn splits(&self, tokens: Range<usize>) -> Range<usize> {
        let keys = self.keys(tokens);
        keys.start / SPLIT_KEYS..keys.end.div_ceil(SPLIT_KEYS)
    }

    fn slot(&self, token: usize, split: usize) -> u32 {
        let all = self.splits(0..self.chunk.rows());
        self.first_slot.map_or(NONE, |first| (first + token * all.len() + split - all.start) as u32)
    }

    fn add_split_tokens(&self, records: &mut Vec<SplitToken>) {
        records.extend((0..self.chunk.rows()).map(|token| {
            let splits = self.splits(token..token + 1);
            [self.first_row + token as u32, self.slot(token, splits.start), splits.len() as u32, 0]
        }));
    }

    fn add_tiles(&self, records: &mut Vec<Tile>, tile_queries: usize, pages: u32) {
        let queries = self.chunk.rows() * self.group_size;
        for first in (0..queries).step_by(tile_queries) {
            let end = queries.min(first + tile_queries);
            let tokens = first / self.group_size..end.div_ceil(self.group_size);
            let tile = |keys: Range<usize>, slot| {
                let [first, end, first_key, end_key] = [first, end, keys.start, keys.end].map(|x| x as u32);
                [self.first_row, self.chunk.start, first, end, first_key, end_key, pages, slot]
            };
            let keys = self.keys(tokens.clone());
            if self.first_slot.is_none() {
                records.push(tile(keys, NONE));
                continue;
            }
            records.extend(self.splits(tokens).map(|split| {
                tile(keys.start.max(split * SPLIT_KEYS)..keys.end.min((split + 1) * SPLIT_KEYS), self.slot(0, split))
            }));
        }
    }
}
