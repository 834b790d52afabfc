//! The KV arenas, and the kernels that write them.

use std::ops::Range;
use std::sync::Arc;

use baton_hicache::{KvMemory, PerGroup};
use baton_program::{CacheKind, Rope};

use super::arena::DeviceArena;
use super::compiler::{Source, files};
use super::driver::{Address, Kernel, Result, Stream};
use super::gpu::Gpu;
use super::group::KvGroup;
use super::tiles::TileKernels;

/// Threads in a block: one for every 16 values of a row, so that a step of few rows waits for memory once, and at
/// least one for each of RoPE's angles.
fn threads(KvGroup { layout, query_heads, head_dim, .. }: &KvGroup) -> usize {
    ((query_heads + 2 * layout.heads.len()) * head_dim / 16).max(head_dim / 2).next_multiple_of(128).min(512)
}

pub(super) fn source(group: &KvGroup) -> Source {
    let mut defines = group.defines();
    defines.push(("BLOCK_THREADS", threads(group)));
    Source { name: "pages", text: files!("rope.cuh", "bytes.cuh", "kv_codes.cuh", "pages.cu"), defines }
}

/// One of the model's layers.
pub(super) struct KvLayer<'a> {
    /// The index of its cache group.
    pub index: usize,
    pub group: &'a KvGroup,
    pub arena: Address,
    /// The offset of its first tile in a page.
    pub offset: usize,
}

impl KvLayer<'_> {
    /// The address of its first tile in page 0.
    pub fn address(&self) -> Address {
        self.arena.plus(self.offset)
    }
}

/// A step's Q, K and V, and what is applied to them, in this order. What a layer lacks is null.
pub(super) struct Qkv<'a> {
    pub address: Address,
    pub rows: usize,
    /// Values in a row. If it has only Q, nothing is stored.
    pub width: usize,
    pub bias: Address,
    /// Each norm's weights, and its epsilon.
    pub query_norm: (Address, f32),
    pub key_norm: (Address, f32),
    /// The epsilon of V's norm, which has no weights.
    pub value_norm: Option<f32>,
    pub rope: &'a Rope,
    /// The RoPE's, on the device.
    pub frequencies: Address,
}

pub(super) struct Pages {
    pub groups: Vec<KvGroup>,
    arenas: Vec<Arc<DeviceArena>>,
    /// For each group that holds K and V.
    rope_and_store: Vec<Option<Kernel>>,
}

impl Pages {
    pub fn new(gpu: &Gpu, stream: &Stream, groups: &[KvGroup]) -> Result<Self> {
        let (mut arenas, mut rope_and_store) = (Vec::new(), Vec::new());
        let mut kernels: Vec<(Arc<TileKernels>, Option<Kernel>)> = Vec::new();
        for (index, group) in groups.iter().enumerate() {
            let load_store = || gpu.load_for_pass(&source(group))?.kernel(c"rope_and_store", threads(group), 0);
            let (tiles, store) = match groups[..index].iter().position(|earlier| earlier.shape() == group.shape()) {
                Some(earlier) => kernels[earlier].clone(),
                None => (
                    TileKernels::load(gpu, stream, &group.layout, group.token_bytes())?,
                    group.holds_kv().then(load_store).transpose()?,
                ),
            };
            arenas.push(Arc::new(DeviceArena::new(&tiles, stream, &group.layout, group.pages)?));
            rope_and_store.push(store.clone());
            kernels.push((tiles, store));
        }
        Ok(Self { groups: groups.to_vec(), arenas, rope_and_store })
    }

    pub fn memories(&self) -> PerGroup<Arc<dyn KvMemory>> {
        self.arenas.iter().map(|arena| arena.clone() as Arc<dyn KvMemory>).collect()
    }

    /// Fails while an arena is released.
    pub fn require_memory(&self) -> Result<()> {
        self.arenas.iter().try_for_each(|arena| arena.require_memory())
    }

    pub fn layer_count(&self) -> usize {
        self.groups
            .iter()
            .filter(|group| !matches!(group.kind, CacheKind::Routes { .. }))
            .map(|group| group.layout.layers.len())
            .sum()
    }

    /// The model's layer `layer`, which is in group `index`.
    pub fn layer(&self, index: usize, layer: u32) -> KvLayer<'_> {
        let (group, arena) = (&self.groups[index], self.arenas[index].address());
        KvLayer { index, group, arena, offset: group.layout.layer_offset(layer).expect("the program was checked") }
    }

    pub fn rope_and_store(&self, stream: &Stream, plan: Address, qkv: &Qkv<'_>, layer: &KvLayer<'_>) -> Result<()> {
        let (index, address, page_bytes) =
            (layer.index as u32, layer.address(), layer.group.layout.page_bytes() as u32);
        let Qkv { address: qkv, rows, width, bias, query_norm: query, key_norm: key, value_norm, rope, frequencies } =
            qkv;
        let (pairs, heads) = (rope.frequencies.len() as u32, (width / layer.group.head_dim) as u32);
        self.rope_and_store[layer.index].as_ref().expect("the program was checked").launch(
            stream,
            (*rows, 1),
            [
                &plan,
                &index,
                frequencies,
                &pairs,
                &rope.scale,
                qkv,
                &heads,
                bias,
                &query.0,
                &query.1,
                &key.0,
                &key.1,
                &value_norm.unwrap_or(0.0),
                &address,
                &page_bytes,
            ],
        )
    }

    /// Carries out the plan's `count` trailer writes in the model's `layers`.
    pub fn write_trailers(&self, stream: &Stream, plan: Address, count: usize, layers: Range<u32>) -> Result<()> {
        (0..).zip(self.arenas.iter().zip(&self.groups)).try_for_each(|(index, (arena, group))| {
            // A recurrent state has no rows, so none of it is zeroed.
            let least_rows =
                if matches!(group.kind, CacheKind::Recurrent(_)) { group.layout.page_tokens as u32 } else { 0 };
            arena.tiles.write_trailers(stream, plan, count, index, least_rows, &layers)
        })
    }
}
