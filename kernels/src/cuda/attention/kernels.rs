//! The two sets of attention kernels, which give the same bits: attention.cu for any GPU, and attention_hopper.cu.

use baton_program::KvType;

use super::tiles::SPLIT_KEYS;
use crate::cuda::compiler::{HOPPER, Source, files};
use crate::cuda::driver::{Dimension, Kernel, LINE_BYTES, LINE_VALUES, Parameter, Result, TensorMap};
use crate::cuda::gpu::Gpu;
use crate::cuda::group::{KvGroup, TokenBytes};
use crate::cuda::pages::KvLayer;

/// The smallest tile has the queries of one warp.
pub(super) const FEWEST_TILE_QUERIES: usize = 16;
pub(super) const MERGE_THREADS: usize = 128;
const WIDE_WARPS: usize = 4;
/// Keys that TMA loads at once. They must lie in one page.
const BOX_KEYS: usize = 16;
/// Blocks of K, and of V, that a block of the Hopper kernels holds.
const STAGES: usize = 2;

fn has_hopper_kernels(group: &KvGroup, generation: u32) -> bool {
    generation == HOPPER && group.kv_type == KvType::Bf16 && matches!(group.head_dim, 64 | 128)
}

/// Keys in a block, and the 16-query tiles of a wide warp in attention.cu: as many as fit in its registers. The first is
/// part of the numerics, so it must not depend on the page size, although the choice of kernels does.
fn register_budget(group: &KvGroup, generation: u32) -> (usize, usize) {
    match group.head_dim {
        _ if has_hopper_kernels(group, generation) => (128, 1),
        ..=128 => (64, 2),
        129..=256 => (32, 1),
        // Shared memory is the limit here.
        _ => (16, 1),
    }
}

fn portable_source(group: &KvGroup, generation: u32) -> Source {
    let (block_keys, m_tiles) = register_budget(group, generation);
    let mut defines = group.defines();
    defines.extend([("SPLIT_KEYS", SPLIT_KEYS), ("BLOCK_KEYS", block_keys), ("WIDE_M_TILES", m_tiles)]);
    let text = files!("bytes.cuh", "kv_codes.cuh", "softmax.cuh", "attention.cu");
    Source { name: "attention", text, defines }
}

fn hopper_source(group: &KvGroup, generation: u32) -> Option<Source> {
    let mut defines = portable_source(group, generation).defines;
    defines.push(("STAGES", STAGES));
    let text = files!("hopper.cuh", "softmax.cuh", "attention_hopper.cu");
    let suits = has_hopper_kernels(group, generation) && group.layout.page_tokens.is_multiple_of(BOX_KEYS);
    suits.then_some(Source { name: "attention_hopper", text, defines })
}

pub(in crate::cuda) fn sources(group: &KvGroup, generation: u32) -> Vec<Source> {
    hopper_source(group, generation).into_iter().chain([portable_source(group, generation)]).collect()
}

/// A kernel, the grid that fills the GPU with it, and the queries in its tiles.
pub(super) struct TiledKernel {
    pub kernel: Kernel,
    pub blocks: usize,
    pub queries: usize,
}

impl TiledKernel {
    fn new(kernel: Kernel, queries: usize) -> Result<Self> {
        Ok(Self { blocks: kernel.resident_blocks()?, kernel, queries })
    }
}

pub(super) struct AttentionKernels {
    /// `narrow` serves decode, and `wide` prefill.
    pub narrow: TiledKernel,
    pub wide: TiledKernel,
    pub merge: Kernel,
    pub merge_blocks: usize,
    pub uses_tma: bool,
}

impl AttentionKernels {
    pub fn portable(gpu: &Gpu, group: &KvGroup) -> Result<Self> {
        let module = gpu.load_for_pass(&portable_source(group, gpu.context.generation))?;
        let (block_keys, m_tiles) = register_budget(group, gpu.context.generation);
        let (TokenBytes { row, scales }, pitch) = (group.token_bytes(), 2 * group.head_dim + 16);
        // K and V as they are stored, and one of them expanded.
        let key_bytes = 2 * ((row | 16) + scales) + if scales > 0 { pitch } else { 0 };
        let tiled = |name, warps: usize, m_tiles: usize| {
            let queries = 16 * warps * m_tiles;
            let shared_bytes = block_keys * key_bytes + queries * pitch;
            TiledKernel::new(module.kernel(name, 32 * warps, shared_bytes)?, queries)
        };
        let merge = module.kernel(c"merge_splits", MERGE_THREADS, 0)?;
        Ok(Self {
            narrow: tiled(c"attend_narrow", 1, 1)?,
            wide: tiled(c"attend_wide", WIDE_WARPS, m_tiles)?,
            merge_blocks: merge.resident_blocks()?,
            merge,
            uses_tma: false,
        })
    }

    /// The Hopper kernels that can replace these, if this GPU, head size and page size have any.
    pub fn for_hopper(&self, gpu: &Gpu, group: &KvGroup) -> Result<Option<Self>> {
        let Some(source) = hopper_source(group, gpu.context.generation) else { return Ok(None) };
        let (module, (block_keys, _)) = (gpu.load_for_pass(&source)?, register_budget(group, HOPPER));
        let tiled = |name, threads, queries: usize| {
            // The barriers, K and V, and the splits so far.
            let shared_bytes = 1024 + 2 * STAGES * block_keys * 2 * group.head_dim + queries * 4 * (group.head_dim + 8);
            TiledKernel::new(module.kernel(name, threads, shared_bytes)?, queries)
        };
        Ok(Some(Self {
            narrow: tiled(c"attend_narrow", 160, 64)?,
            wide: tiled(c"attend_wide", 384, 128)?,
            merge: self.merge.clone(),
            merge_blocks: self.merge_blocks,
            uses_tma: true,
        }))
    }
}

/// `Maps` in attention_hopper.cu.
#[repr(C)]
pub(super) struct Maps {
    keys: TensorMap,
    values: TensorMap,
}

impl Parameter for Maps {}

pub(super) fn maps(layer: &KvLayer<'_>) -> Result<Maps> {
    let layout = &layer.group.layout;
    let (row_bytes, tile_bytes) = (2 * layout.head_dim, layout.tile_bytes());
    let whole = |size, stride_bytes| Dimension { size, stride_bytes, in_box: size };
    let map = |rows, further: Dimension| {
        let tiles = layer.group.pages * layout.page_bytes() / tile_bytes;
        let tiles = Dimension { size: tiles, stride_bytes: tile_bytes, in_box: 1 };
        let dimensions = [whole(rows, row_bytes), whole(row_bytes / LINE_BYTES, LINE_BYTES), further, tiles];
        TensorMap::new(layer.arena, LINE_VALUES, &dimensions, false)
    };
    Ok(Maps {
        keys: map(8, Dimension { size: layout.page_tokens / 8, stride_bytes: 8 * row_bytes, in_box: BOX_KEYS / 8 })?,
        values: map(BOX_KEYS, Dimension { size: 2 * layout.page_tokens, stride_bytes: row_bytes, in_box: 1 })?,
    })
}
