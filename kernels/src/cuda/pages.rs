//! The KV arenas, and the kernels that write them.

use std::ops::Range;
use std::sync::Arc;

use baton_batch::Batch;
use baton_hicache::{KvMemory, Layout, PerGroup};

use super::arena::DeviceArena;
use super::compiler::Source;
use super::driver::{Address, Kernel, Memory, Result, Stream};
use super::gpu::Gpu;
use super::plan::Plan;
use super::tiles::{self, TileKernels};
use crate::{Group, Shape, Shard};

/// The sizes that every kernel which reads or writes K and V is compiled for.
pub(super) fn defines(shape: &Shape, layout: &Layout) -> Vec<(&'static str, usize)> {
    let Shard { heads, kv_heads, .. } = shape.shard();
    vec![
        ("HEAD_DIM", shape.head_dim),
        ("HEADS", heads.len()),
        ("KV_HEADS", kv_heads.len()),
        ("PAGE_TOKENS", layout.page_tokens),
        ("TILE_BYTES", layout.tile_bytes()),
    ]
}

/// One for every 16 values of a row, so that a step of few rows waits for memory once.
fn threads(shape: &Shape) -> usize {
    let Shard { heads, kv_heads, .. } = shape.shard();
    ((heads.len() + 2 * kv_heads.len()) * shape.head_dim / 16).next_multiple_of(128).min(512)
}

pub(super) fn source(shape: &Shape, layout: &Layout) -> Source {
    let mut defines = defines(shape, layout);
    defines.push(("BLOCK_THREADS", threads(shape)));
    Source { name: "pages", text: include_str!("../../cuda/pages.cu"), defines }
}

/// One of the model's layers.
pub(super) struct Layer<'a> {
    /// Of its group.
    pub index: usize,
    pub group: &'a Group,
    pub arena: Address,
    /// Of its first tile in a page.
    pub offset: usize,
}

impl Layer<'_> {
    /// Of its first tile in page 0.
    pub fn address(&self) -> Address {
        self.arena.plus(self.offset)
    }
}

/// A step's Q, K and V, and what is applied to them before RoPE. What a layer lacks is null.
pub(super) struct Qkv {
    pub address: Address,
    pub rows: usize,
    pub bias: Address,
    pub query_norm: Address,
    pub key_norm: Address,
    pub epsilon: f32,
}

/// What the device holds for one group.
struct Pool {
    arena: Arc<DeviceArena>,
    frequencies: Memory,
}

pub(super) struct Pages {
    pub groups: Vec<Group>,
    pools: Vec<Pool>,
    rope_and_store: Kernel,
}

impl Pages {
    pub fn new(gpu: &Gpu, stream: &Stream, shape: &Shape, groups: &[Group]) -> Result<Self> {
        let module = gpu.load_for_pass(&source(shape, &groups[0].layout))?;
        let tile_kernels = TileKernels::load(gpu, stream, &groups[0].layout)?;
        let pool = |group: &Group| {
            Ok(Pool {
                arena: Arc::new(DeviceArena::new(&tile_kernels, stream, &group.layout, group.pages)?),
                frequencies: stream.constant(group.rope_frequencies.iter().map(|x| x.to_bits()), "RoPE")?,
            })
        };
        Ok(Self {
            groups: groups.to_vec(),
            rope_and_store: module.kernel(c"rope_and_store", threads(shape), 0)?,
            pools: groups.iter().map(pool).collect::<Result<_>>()?,
        })
    }

    pub fn memories(&self) -> PerGroup<Arc<dyn KvMemory>> {
        self.pools.iter().map(|pool| pool.arena.clone() as Arc<dyn KvMemory>).collect()
    }

    pub fn layer_count(&self) -> usize {
        self.groups.iter().map(|group| group.layout.layers.len()).sum()
    }

    pub fn layer(&self, layer: u32) -> Layer<'_> {
        let found = self.groups.iter().zip(&self.pools).enumerate().find_map(|(index, (group, pool))| {
            Some(Layer { index, group, arena: pool.arena.address(), offset: group.layout.layer_offset(layer)? })
        });
        found.unwrap_or_else(|| panic!("layer {layer} is in no group"))
    }

    pub fn plan_stamps(plan: &mut Plan, batch: &Batch) {
        tiles::plan_stamps(plan, batch);
    }

    pub fn rope_and_store(&self, stream: &Stream, plan: Address, qkv: &Qkv, layer: u32) -> Result<()> {
        let layer = self.layer(layer);
        let (index, group, address) = (layer.index, layer.group, layer.address());
        let (frequencies, page_bytes) = (self.pools[index].frequencies.address(), group.layout.page_bytes() as u32);
        let (index, Qkv { address: qkv, rows, bias, query_norm, key_norm, epsilon }) = (index as u32, qkv);
        self.rope_and_store.launch(
            stream,
            (*rows, 1),
            [&plan, &index, &frequencies, qkv, bias, query_norm, key_norm, epsilon, &address, &page_bytes],
        )
    }

    /// Writes the model's `layers` of the plan's `trailer_writes` stamps.
    pub fn stamp(&self, stream: &Stream, plan: Address, trailer_writes: usize, layers: Range<u32>) -> Result<()> {
        (0..)
            .zip(&self.pools)
            .try_for_each(|(group, pool)| pool.arena.tiles.stamp(stream, plan, trailer_writes, group, &layers))
    }
}
