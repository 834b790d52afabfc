//! What a model asks of a device.

use std::sync::Arc;

use baton_batch::Batch;
use baton_hicache::{KvMemory, Layout, PerGroup};
use baton_request::Scored;

/// The sizes that a back end allocates its buffers for, once.
#[derive(Clone, Debug, PartialEq)]
pub struct Shape {
    /// Width of the residual stream.
    pub hidden: usize,
    /// Width of the MLP.
    pub intermediate: usize,
    /// Query heads.
    pub heads: usize,
    /// KV heads; they divide `heads`.
    pub kv_heads: usize,
    /// Values in a head.
    pub head_dim: usize,
    /// Logits in a row.
    pub vocab: usize,
    /// Added to the mean square in a norm.
    pub norm_epsilon: f32,
    /// Multiplies attention scores.
    pub attention_scale: f32,
    /// The most tokens in a batch.
    pub max_rows: usize,
    /// The most chunks in a batch.
    pub max_chunks: usize,
    /// The most tokens in a sequence.
    pub max_context: usize,
}

/// One layer group: its pool, and how its layers attend.
#[derive(Clone, Debug, PartialEq)]
pub struct Group {
    /// Its pages, and the layers that belong to it.
    pub layout: Layout,
    /// Pages in its arena, the scratch page included.
    pub pages: usize,
    /// A token sees this many tokens, itself included. `None` is the whole context.
    pub window: Option<usize>,
    /// RoPE's angle per position for each of the `head_dim / 2` pairs. A pair is value `i` and value `i + head_dim / 2`.
    pub rope_frequencies: Vec<f32>,
}

/// How a checkpoint stores its values, little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Dtype {
    Bf16,
    F16,
    F32,
}

/// A row-major tensor from a checkpoint: `[outputs, inputs]` for a matrix, one row for a vector. It may be unaligned.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the names say it")]
pub struct Tensor<'a> {
    pub dtype: Dtype,
    pub rows: usize,
    pub columns: usize,
    pub bytes: &'a [u8],
}

/// A matrix that a back end has loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MatrixId(pub(crate) usize);

/// A gate matrix and its up matrix that a back end has loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GatedId(pub(crate) usize);

/// A vector that a back end has loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VectorId(pub(crate) usize);

/// Which buffers a matrix multiplies between.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Projection {
    /// `normed` to `qkv`.
    Qkv,
    /// `attended` to `delta`.
    AttentionOutput,
    /// `activated` to `delta`.
    Down,
}

/// Why a back end cannot start or go on.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BackendError {
    /// The device cannot run this model, or is not there.
    #[error("{0}")]
    Unsupported(String),
    /// The weights, the buffers or the pool do not fit.
    #[error("out of memory: {0}")]
    OutOfMemory(String),
    /// The device failed. The worker cannot go on.
    #[error("{0}")]
    Device(String),
}

/// Called when a step has finished, with one scored token for each pick.
pub type StepDone = Box<dyn FnOnce(Result<Vec<Scored>, BackendError>) + Send>;

/// Told, in ascending order, that a step's stamps are written in every layer below this one, so that those tiles can be
/// read. A back end may skip layers, the last included.
pub type LayersDone = Box<dyn FnMut(u32) + Send>;

/// A device with a model's weights, buffers and KV arenas. Load the weights, allocate the arenas, then run steps.
pub trait Backend: Send {
    /// Names the arithmetic. Two back ends with the same name give the same bits and lay out K and V alike, so it is
    /// part of every page key and of the hand-off's format.
    fn numerics(&self) -> String;

    /// Says what it runs on, for the log.
    fn describe(&self) -> String;

    /// Loads `parts` as one matrix, the outputs of each after those of the one before.
    fn load_matrix(&mut self, parts: &[Tensor<'_>]) -> Result<MatrixId, BackendError>;

    /// Loads the two input matrices of a gated MLP.
    fn load_gated(&mut self, gate: Tensor<'_>, up: Tensor<'_>) -> Result<GatedId, BackendError>;

    /// Loads a norm's weights.
    fn load_vector(&mut self, vector: Tensor<'_>) -> Result<VectorId, BackendError>;

    /// Allocates the KV arenas, once.
    fn allocate_kv(&mut self, groups: &[Group]) -> Result<PerGroup<Arc<dyn KvMemory>>, BackendError>;

    /// Plans `batch` on the host and runs `model` over it. Steps run in the order of these calls. A back end may return
    /// before the step has run and call back from another thread, and it may record `model` once and replay it, so
    /// `model` must issue the same operations every time.
    fn step(&mut self, batch: &Batch, model: &dyn Fn(&mut dyn Forward), progress: LayersDone, done: StepDone);
}

/// The operations of a forward pass, each over every row of the step. They work on named buffers: `residual`, `normed`,
/// `qkv`, `attended`, `activated` and `delta`.
pub trait Forward {
    /// `residual` = the rows of `table` for the step's tokens.
    fn embed(&mut self, table: MatrixId);

    /// `normed` = RMS norm of `residual`, times `weight`.
    fn norm(&mut self, weight: VectorId);

    /// `residual += delta`, then as [`norm`](Self::norm).
    fn add_and_norm(&mut self, weight: VectorId);

    /// Multiplies by `matrix`.
    fn linear(&mut self, projection: Projection, matrix: MatrixId);

    /// `activated` = SiLU(gate of `normed`) times (up of `normed`).
    fn gated_linear(&mut self, matrices: GatedId);

    /// Rotates Q and K in `qkv`, stores K and V in the pages of the model's layer `layer`, and writes that layer of the
    /// step's stamps.
    fn rope_and_store(&mut self, layer: u32);

    /// `attended` = causal attention of Q over the pages of `layer`.
    fn attend(&mut self, layer: u32);

    /// Says that no more KV will be stored, so that the operations after it may skip the rows that have no pick. It
    /// comes between the last layer's [`rope_and_store`](Self::rope_and_store) and its [`attend`](Self::attend).
    fn keep_picked_rows(&mut self);

    /// Multiplies the picked rows of `normed` by `head` into f32 logits, and makes the picks. It ends the pass.
    fn pick(&mut self, head: MatrixId);
}
