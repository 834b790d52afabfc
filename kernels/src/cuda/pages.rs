//! The KV arenas, and the kernels that write them.

use std::ops::Range;
use std::sync::Arc;

use baton_batch::{Batch, Stamp};
use baton_hicache::{KvMemory, Layout, PerGroup};

use super::compiler::Source;
use super::crc;
use super::driver::{Address, Kernel, Memory, Result, Stream};
use super::gpu::Gpu;
use super::plan::{Plan, Section};
use super::staging::DeviceArena;
use crate::{Group, Shape, Shard};

const THREADS: usize = 256;

pub(super) fn source(shape: &Shape, layout: &Layout) -> Source {
    let Shard { heads, kv_heads, .. } = shape.shard();
    let defines = vec![
        ("HEAD_DIM", shape.head_dim),
        ("HEADS", heads.len()),
        ("KV_HEADS", kv_heads.len()),
        ("PAGE_TOKENS", layout.page_tokens),
        ("TILE_BYTES", layout.tile_bytes()),
    ];
    Source { name: "pages", text: include_str!("../../cuda/pages.cu"), defines }
}

/// One of the model's layers.
pub(super) struct Layer<'a> {
    /// Of its group.
    pub index: usize,
    pub group: &'a Group,
    /// Its first tile in page 0.
    pub address: Address,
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
    layers: Memory,
}

pub(super) struct Pages {
    pub groups: Vec<Group>,
    pools: Vec<Pool>,
    rope_and_store: Kernel,
    stamp: Kernel,
    crc_tables: Memory,
}

impl Pages {
    pub fn new(gpu: &Gpu, stream: &Stream, shape: &Shape, groups: &[Group]) -> Result<Self> {
        let module = gpu.load(&source(shape, &groups[0].layout))?;
        let mover = module.kernel(c"move_pieces", THREADS, 0)?;
        let pool = |group: &Group| {
            Ok(Pool {
                arena: Arc::new(DeviceArena::new(&gpu.context, group, mover.clone())?),
                frequencies: stream.constant(group.rope_frequencies.iter().map(|x| x.to_bits()), "RoPE")?,
                layers: stream.constant(group.layout.layers.iter().copied(), "stamps")?,
            })
        };
        Ok(Self {
            groups: groups.to_vec(),
            rope_and_store: module.kernel(c"rope_and_store", THREADS, 0)?,
            stamp: module.kernel(c"stamp", THREADS, 0)?,
            crc_tables: stream.constant(crc::tables(), "stamps")?,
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
            Some(Layer { index, group, address: pool.arena.address().plus(group.layout.layer_offset(layer)?) })
        });
        found.unwrap_or_else(|| panic!("layer {layer} is in no group"))
    }

    pub fn plan_stamps(plan: &mut Plan, batch: &Batch) {
        let record = |stamp: &Stamp| {
            let mut record = [0, 0, 0, 0, 0, 0, stamp.rows, 0];
            for (word, bytes) in record.iter_mut().zip(stamp.tag.0.as_chunks().0) {
                *word = u32::from_le_bytes(*bytes);
            }
            for (word, page) in record[4..].iter_mut().zip(&stamp.pages) {
                *word = page.0;
            }
            record
        };
        plan.set(Section::Stamps, &batch.stamps.iter().map(record).collect::<Vec<_>>());
    }

    pub fn rope_and_store(&self, stream: &Stream, plan: Address, qkv: &Qkv, layer: u32) -> Result<()> {
        let Layer { index, group, address } = self.layer(layer);
        let (frequencies, page_bytes) = (self.pools[index].frequencies.address(), group.layout.page_bytes() as u32);
        let (index, Qkv { address: qkv, rows, bias, query_norm, key_norm, epsilon }) = (index as u32, qkv);
        self.rope_and_store.launch(
            stream,
            (*rows, 1),
            [&plan, &index, &frequencies, qkv, bias, query_norm, key_norm, epsilon, &address, &page_bytes],
        )
    }

    /// Writes the model's `layers` of the plan's `stamps` stamps.
    pub fn stamp(&self, stream: &Stream, plan: Address, stamps: usize, layers: Range<u32>) -> Result<()> {
        for (index, (Group { layout, .. }, pool)) in (0u32..).zip(self.groups.iter().zip(&self.pools)) {
            let below = |end| layout.layers.partition_point(|&layer| layer < end) as u32;
            let (first, count) = (below(layers.start), below(layers.end) - below(layers.start));
            let blocks = (stamps * count as usize * layout.heads.len()).div_ceil(THREADS / 32);
            if blocks == 0 {
                continue;
            }
            let (section, tables, numbers) =
                (Section::Stamps.index(), self.crc_tables.address(), pool.layers.address());
            let (head, arena, page_bytes) = (layout.heads.start, pool.arena.address(), layout.page_bytes() as u32);
            self.stamp.launch(
                stream,
                (blocks, 1),
                [&plan, &section, &index, &tables, &numbers, &first, &count, &head, &arena, &page_bytes],
            )?;
        }
        Ok(())
    }
}
