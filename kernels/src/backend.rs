//! What a model asks of a device.

use std::net::TcpStream;
use std::ops::Range;
use std::sync::Arc;

use baton_batch::{Batch, Limits, PoolSize};
use baton_hicache::{KvMemory, Layout, PerGroup};
use baton_request::Scored;

use crate::{Split, SplitError};

/// The sizes that a back end allocates its buffers for, once. They are the whole model's, whatever the split.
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
    /// Multiplies the embeddings, in f32.
    pub embedding_scale: f32,
    /// What the MLP applies to its gate.
    pub activation: Activation,
    /// Which part of the model this rank has.
    pub split: Split,
    /// The most tokens in a batch.
    pub max_rows: usize,
    /// The most chunks in a batch.
    pub max_chunks: usize,
    /// The most tokens in a sequence.
    pub max_context: usize,
}

impl Shape {
    /// This rank's part of each layer.
    pub fn shard(&self) -> Shard {
        self.shard_of(self.split)
    }

    /// The part of each rank in this stage, by position.
    pub fn shards(&self) -> Vec<Shard> {
        self.split.peers().map(|peer| self.shard_of(peer)).collect()
    }

    /// Checks that no range of any [`Shard`] is empty. A back end calls it before it uses one.
    pub fn check_split(&self) -> Result<(), SplitError> {
        self.split.check_shards(self.heads, self.hidden, self.intermediate, self.vocab)
    }

    /// Checks that `batch` fits these sizes and `groups`. This rank knows the tokens of `last_sampled` picks of the step before.
    pub(crate) fn validate<'a>(
        &self,
        batch: &Batch,
        groups: impl IntoIterator<Item = &'a Group>,
        last_sampled: usize,
    ) -> Result<(), BackendError> {
        let pool = |group: &Group| PoolSize { pages: group.pages, page_tokens: group.layout.page_tokens };
        let (&Self { max_rows, max_context, vocab, .. }, pools) = (self, groups.into_iter().map(pool).collect());
        batch.validate(&Limits { max_rows, max_context, vocab, pools, last_sampled }).map_err(bad_batch)
    }

    /// Blocks until the late draws of `batch` have come, and checks them.
    pub(crate) fn wait_for_params(&self, batch: &Batch) -> Result<(), BackendError> {
        batch.wait_for_params(self.vocab).map_err(bad_batch)
    }

    fn shard_of(&self, split: Split) -> Shard {
        Shard {
            heads: split.heads(self.heads, self.kv_heads),
            kv_heads: split.kv_heads(self.kv_heads),
            hidden: split.outputs(self.hidden),
            intermediate: split.outputs(self.intermediate),
            vocab: split.outputs(self.vocab),
        }
    }
}

fn bad_batch(cause: String) -> BackendError {
    BackendError::Device(format!("a batch cannot be run: {cause}"))
}

/// The outputs of each matrix that one rank loads and computes. It has every input of every matrix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shard {
    /// Query heads. The rank's head `i` reads its KV head `i / (heads.len() / kv_heads.len())`.
    pub heads: Range<usize>,
    /// KV heads. Alone of these ranges, it may be the same on several ranks.
    pub kv_heads: Range<usize>,
    /// Of [`Projection::AttentionOutput`] and [`Projection::Down`].
    pub hidden: Range<usize>,
    /// Of the gate and the up matrix.
    pub intermediate: Range<usize>,
    /// Rows of the embedding, and of the head.
    pub vocab: Range<usize>,
}

/// The function of a gated MLP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    /// `x * sigmoid(x)`.
    Silu,
    /// GELU in its tanh form, which is `x * sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 * x^3))`.
    GeluTanh,
}

/// The ranks that run one model together.
#[derive(Debug)]
pub struct ProcessGroup {
    /// The same as the back end's [`Shape::split`].
    pub split: Split,
    /// By rank: a connected, authenticated, blocking stream with nothing unread to every rank but this one. The back end
    /// has them to itself, and may close those that it does not need.
    pub links: Vec<Option<TcpStream>>,
}

/// One layer group: its pool, and how its layers attend.
///
/// Its layout has this rank's layers and KV heads. It may have no layers, and then its pages have no bytes. In a group
/// with a window, [`PageId::SCRATCH`](baton_hicache::PageId::SCRATCH) stands for a page that has left the window: no
/// result depends on what it holds, and any number of a step's stamps may name it.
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

impl From<SplitError> for BackendError {
    fn from(error: SplitError) -> Self {
        Self::Unsupported(error.to_string())
    }
}

/// Called when a step has finished. On every rank of the last stage it gets the same scored token for each pick, and on
/// other ranks it gets none.
pub type StepDone = Box<dyn FnOnce(Result<Vec<Scored>, BackendError>) + Send>;

/// A step's pages are announced in about this many blocks of layers. More would hide a little more of the transfer, at
/// the price of more and smaller reads.
pub const LAYER_BLOCKS: u32 = 8;

/// Told, in ascending order, that a step's stamps are written in every layer below this one, so that those tiles can be
/// read. It counts the model's layers, and speaks only for this rank's. A back end may skip layers, the last included.
pub type LayersDone = Box<dyn FnMut(u32) + Send>;

/// A device with a model's weights, buffers and KV arenas. Load the weights, allocate the arenas, join the team if
/// there is one, then run steps. The caller cuts the tensors: a back end is given only its [`Shard`].
pub trait Backend: Send {
    /// Names the arithmetic. Two back ends with the same name give the same bits and lay out K and V alike, so it is
    /// part of every page key and of the hand-off's format. It does not depend on the split.
    fn numerics(&self) -> String;

    /// Says what it runs on, for the log.
    fn describe(&self) -> String;

    /// Loads `parts` as one matrix, the outputs of each after those of the one before.
    fn load_matrix(&mut self, parts: &[Tensor<'_>]) -> Result<MatrixId, BackendError>;

    /// Loads the two input matrices of a gated MLP.
    fn load_gated(&mut self, gate: Tensor<'_>, up: Tensor<'_>) -> Result<GatedId, BackendError>;

    /// Loads a norm's weights or a bias, of any length, as f32.
    fn load_vector(&mut self, vector: Tensor<'_>) -> Result<VectorId, BackendError>;

    /// Allocates the KV arenas, once.
    fn allocate_kv(&mut self, groups: &[Group]) -> Result<PerGroup<Arc<dyn KvMemory>>, BackendError>;

    /// Meets the other ranks, which all call this at about the same time. It is called once, and not for a lone rank.
    /// After it, every rank must be given the same batches in the same order. A step that needs a rank that has gone
    /// fails with [`BackendError::Device`].
    fn join(&mut self, team: ProcessGroup) -> Result<(), BackendError>;

    /// Plans `batch` on the host and runs `model` over it. Steps run in the order of these calls. A back end may return
    /// before the step has run and call back from another thread, and it may record `model` once and replay it, so
    /// `model` must issue the same operations every time.
    ///
    /// A batch that fails [`Batch::validate`] fails its step. In the last stage, one with late draws blocks the call
    /// until they have come, once the rest of the pass is under way.
    fn step(&mut self, batch: &Batch, model: &dyn Fn(&mut dyn Forward), progress: LayersDone, done: StepDone);
}

/// The operations of a forward pass, each over every row of the step. They work on named buffers: `residual`, `normed`,
/// `qkv`, `attended`, `activated` and `delta`.
///
/// `qkv` has only this rank's heads: its Q, then its K, then its V. After each operation, every other buffer is whole,
/// and the same on all ranks of the stage. An operation that *gathers* computes this rank's [`Shard`] of the columns
/// and copies the rest from the other ranks. Floats are never added across ranks.
pub trait Forward {
    /// `residual` = the embeddings of the step's tokens, times [`Shape::embedding_scale`]. `table` has the rows
    /// [`Shard::vocab`], so each row of `residual` is copied from the one rank that has its token. It starts the pass
    /// in the first stage.
    fn embed(&mut self, table: MatrixId);

    /// `residual` = what the rank [`Split::previous`] sent for this step. It starts the pass in every later stage.
    fn receive(&mut self);

    /// `normed` = RMS norm of `residual`, times `weight`.
    fn norm(&mut self, weight: VectorId);

    /// `residual += delta`, then as [`norm`](Self::norm).
    fn add_and_norm(&mut self, weight: VectorId);

    /// `delta` = RMS norm of `delta`, times `weight`.
    fn norm_delta(&mut self, weight: VectorId);

    /// Multiplies by `matrix`. It gathers `delta`, but not `qkv`.
    fn linear(&mut self, projection: Projection, matrix: MatrixId);

    /// `activated` = [`Shape::activation`] of (gate of `normed`), times (up of `normed`). It gathers.
    fn gated_linear(&mut self, matrices: GatedId);

    /// `qkv += bias`, which is as wide as this rank's `qkv`. If a layer has it, it comes straight after the product.
    fn add_bias(&mut self, bias: VectorId);

    /// Each head of Q in `qkv` = its RMS norm, times `query`, and each head of K likewise with `key`. Both have
    /// `head_dim` values. If a layer has it, it comes straight before [`rope_and_store`](Self::rope_and_store).
    fn norm_heads(&mut self, query: VectorId, key: VectorId);

    /// Rotates Q and K in `qkv`, stores K and V in the pages of the model's layer `layer`, and writes that layer of the
    /// step's stamps.
    fn rope_and_store(&mut self, layer: u32);

    /// `attended` = causal attention of Q over the pages of `layer`. It gathers, by [`Shard::heads`].
    fn attend(&mut self, layer: u32);

    /// Says that no more KV will be stored, so that the operations after it may skip the rows that have no pick. It
    /// comes only in the last stage, between the last layer's [`rope_and_store`](Self::rope_and_store) and its
    /// [`attend`](Self::attend).
    fn keep_picked_rows(&mut self);

    /// `residual += delta` as in [`add_and_norm`](Self::add_and_norm), and sends it in f32 to the rank [`Split::next`].
    /// It ends the pass in every stage but the last, and does not wait for the next stage to finish an earlier step.
    fn add_and_send(&mut self);

    /// Multiplies the picked rows of `normed` by `head`, which has the rows [`Shard::vocab`], into f32 logits, gathers
    /// them, and makes the picks. It ends the pass in the last stage.
    fn pick(&mut self, head: MatrixId);
}
