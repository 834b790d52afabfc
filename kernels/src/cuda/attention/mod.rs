//! Plans a step's paged attention on the host, with split-KV (flash-decoding) where it pays, and launches it.
//! softmax.cuh says why no choice here can change a bit.

mod comparison;
mod kernels;
mod shape;
mod tiles;

use baton_batch::Batch;

use self::kernels::AttentionKernels;
pub(super) use self::kernels::sources;
pub(super) use self::shape::Operands;
use self::shape::{ShapeAttention, Workspace};
use self::tiles::SPLIT_KEYS;
use super::driver::{DeviceMemory, Result, Stream};
use super::gpu::Gpu;
use super::group::{KvGroup, distinct};
use super::pages::KvLayer;
use super::plan::{Plan, Section};
use crate::Capacity;

/// The workspace has room for the splits of this many times the pool's tokens, as sequences may share their pages.
const SHARING: usize = 4;
const MOST_WORKSPACE_BYTES: usize = 256 << 20;

/// Attention over every cache group that holds K and V.
pub(super) struct Attention {
    shapes: Vec<ShapeAttention>,
    workspace: Workspace,
    max_rows: usize,
}

impl Attention {
    pub fn new(gpu: &Gpu, stream: &Stream, capacity: Capacity, groups: &[KvGroup]) -> Result<Self> {
        let used = groups.iter().filter(|group| group.holds_kv() && !group.layout.layers.is_empty());
        let pool_tokens = used.map(|group| group.pages * group.layout.page_tokens).max().unwrap_or(0);
        let wanted_slots = SHARING * pool_tokens / SPLIT_KEYS + 2 * capacity.max_chunks;
        let examples = || distinct(groups).filter(|group| group.holds_kv());
        let portable = |group: &KvGroup| {
            let (heads, kv_heads, head_dim) = (group.query_heads, group.layout.heads.len(), group.head_dim);
            let slots = wanted_slots.min(MOST_WORKSPACE_BYTES / (4 * heads * head_dim));
            let kernels = AttentionKernels::portable(gpu, group)?;
            Ok(ShapeAttention {
                kernels,
                kv_type: group.kv_type,
                head_dim,
                kv_heads,
                group_size: heads / kv_heads,
                slots,
            })
        };
        let mut shapes = examples().map(portable).collect::<Result<Vec<_>>>()?;
        let [partial_values, partial_states, carry] = [0, 1, 2].map(|part| {
            let bytes = shapes.iter().map(|shape| shape.workspace_bytes()[part]).max();
            DeviceMemory::new(&gpu.context, bytes.unwrap_or(1), "attention's workspace")
        });
        let workspace = Workspace {
            partial_values: partial_values?,
            partial_states: partial_states?,
            carry: carry?,
            job_counter: stream.zeroed(4, "attention's workspace")?,
        };
        for (shape, group) in shapes.iter_mut().zip(examples()) {
            let upgraded = shape.kernels.for_hopper(gpu, group).and_then(|hopper| {
                hopper.map_or(Ok(()), |hopper| comparison::adopt(shape, hopper, stream, &workspace, group))
            });
            if let Err(error) = upgraded {
                tracing::warn!("attention falls back from wgmma: {error}");
            }
        }
        Ok(Self { shapes, workspace, max_rows: capacity.max_rows })
    }

    pub fn describe(&self) -> &'static str {
        match self.shapes.iter().filter(|shape| shape.kernels.uses_tma).count() {
            0 => "mma.sync",
            count if count == self.shapes.len() => "wgmma",
            _ => "wgmma and mma.sync",
        }
    }

    /// The most that [`plan`](Self::plan) returns for `group`.
    pub fn most_record_bytes(&self, group: &KvGroup) -> usize {
        self.shape(group).map_or(0, |shape| shape.most_record_bytes(self.max_rows))
    }

    /// Lists the tiles of cache group `index`, if it holds K and V, and returns the bytes of their records.
    pub fn plan(&self, plan: &mut Plan, batch: &Batch, index: usize, group: &KvGroup) -> usize {
        self.shape(group).map_or(0, |shape| shape.plan(plan, batch, index, group))
    }

    /// Attends in `layer`, with the kernels whose sections `may_have` work.
    pub fn launch(
        &self,
        stream: &Stream,
        operands: Operands,
        layer: &KvLayer<'_>,
        may_have: impl Fn(Section) -> bool,
    ) -> Result<()> {
        let shape = self.shape(layer.group).expect("the program was checked");
        shape.launch(stream, &self.workspace, operands, layer, may_have)
    }

    fn shape(&self, group: &KvGroup) -> Option<&ShapeAttention> {
        self.shapes.iter().find(|shape| shape.serves(group))
    }
}
