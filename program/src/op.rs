//! The operations of a forward pass.

pub(crate) mod delta_rule;
pub(crate) mod latent;
pub(crate) mod moe;
pub(crate) mod streams;

use std::ops::Range;

use self::delta_rule::DeltaRule;
use self::latent::{HeadLinear, IndexTopK, LatentAttend, LatentStore, RotateHeads};
use self::moe::{Experts, Route};
use self::streams::{ReadStreams, WriteStreams};
use crate::{BufferId, MatrixId, RopeId, VectorId};

/// One operation, over every row of a step. Operations are coarse: what a kernel can fuse is a field, not another operation.
///
/// An operation whose output buffer is sharded writes only this rank's columns, and a [`Gather`](Op::Gather) follows it.
/// Unless a program has an [`AllReduce`](Op::AllReduce), ranks only copy values to each other, so the split changes no bit.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs, reason = "each variant's text names its fields")]
pub enum Op {
    /// `output` = the embeddings of the step's tokens, times `scale`. `table` has this rank's shard of the vocabulary, so
    /// each row is copied from the one rank that has its token. It starts the pass in the first pipeline stage, and any stage may use it.
    Embed { table: MatrixId, scale: f32, output: BufferId },
    /// `output` = what the previous pipeline stage sent for this step. Such operations start the pass in every later stage.
    Receive { output: BufferId },
    /// Adds `delta` to `residual`. Then `output` = `residual`, after `norm`, rounded as an operand is. Each of the three
    /// may be absent.
    AddNorm { residual: BufferId, delta: Option<Delta>, norm: Option<Norm>, output: Option<BufferId> },
    /// Applies `norm`, if there is one, to the columns `columns` of `input` as one vector. Of the result, it writes the
    /// columns `kept` (numbered as in `input`) to `output`, from column `at` on. An operand must be written whole.
    NormColumns {
        input: BufferId,
        columns: Range<usize>,
        norm: Option<Norm>,
        kept: Range<usize>,
        output: BufferId,
        at: usize,
    },
    /// `output` = `input` times the transpose of `matrix`.
    Linear { input: BufferId, matrix: MatrixId, output: BufferId },
    /// `output` = `activation`(gate of `input`) * (up of `input`). `matrix` is a gate matrix and an up matrix.
    GatedLinear { input: BufferId, matrix: MatrixId, activation: Activation, output: BufferId },
    /// Chooses the experts of a mixture.
    Route(Route),
    /// Runs the chosen experts, and mixes their results.
    Experts(Experts),
    /// Stores K and V in the pages of the model's layer `layer`, which is in cache group `group`, and leaves Q in `qkv`,
    /// ready for attention. A row of `qkv` has this rank's Q, then its K, then its V.
    ///
    /// First `bias` is added to the row. Then `head_norms` are applied to each head of Q and of K, and an RMS
    /// norm with no weights and the epsilon `value_norm` to each head of V. Then Q and K are rotated.
    RopeStore {
        qkv: BufferId,
        bias: Option<VectorId>,
        head_norms: Option<[Norm; 2]>,
        value_norm: Option<f32>,
        rope: RopeId,
        group: usize,
        layer: u32,
    },
    /// As [`RopeStore`](Op::RopeStore), for a layer that has only Q, and reads the K and V of the earlier layer `layer`.
    RopeQueries { queries: BufferId, norm: Option<Norm>, rope: RopeId, group: usize, layer: u32 },
    /// `output` = causal attention of the Q that starts each row of `qkv` over the pages of `layer`, with the scores times
    /// `scale`. `sinks` has a further score for each of this rank's query heads, whose value is zero.
    Attend { qkv: BufferId, group: usize, layer: u32, scale: f32, sinks: Option<VectorId>, output: BufferId },
    /// `output` = GELU(`gates`) * (`norm` of `projected` + `embedded`), with GELU in its tanh form. Of `projected` and
    /// `embedded`, it takes as many columns as there are gates, from column `at` on. It may overwrite `gates`.
    PerLayerInput { gates: BufferId, projected: BufferId, norm: Norm, embedded: BufferId, at: usize, output: BufferId },
    /// Multiplies this rank's columns of the operand `output` by the sigmoids of `gates`, which has one for each.
    SigmoidGate { gates: BufferId, output: BufferId },
    /// Stores a layer's latent, and its indexer's key.
    LatentStore(LatentStore),
    /// RoPE on a part of each head.
    RotateHeads(RotateHeads),
    /// A product with one matrix for each head.
    HeadLinear(HeadLinear),
    /// Selects the tokens of sparse attention.
    IndexTopK(IndexTopK),
    /// Attention over latents.
    LatentAttend(LatentAttend),
    /// Runs a recurrent layer, and stores its state.
    DeltaRule(DeltaRule),
    /// Makes one row of several residual streams.
    ReadStreams(ReadStreams),
    /// Adds a row to several residual streams.
    WriteStreams(WriteStreams),
    /// Makes a sharded buffer whole, on every rank of the stage.
    Gather(BufferId),
    /// Adds up the ranks' partial sums in a buffer, and gives every rank of the stage the same total. Only CUDA runs it.
    AllReduce(BufferId),
    /// Says that nothing more will be cached, so later operations may skip the rows that have no logits request. The
    /// buffers are those whose values are still needed. A back end that drops rows moves the rest to the top of these.
    KeepLogitsRows(Vec<BufferId>),
    /// Sends `input` to the next pipeline stage, and does not wait for that stage to finish an earlier step. Such
    /// operations end the pass in every stage but the last.
    Send { input: BufferId },
    /// For each logits request, multiplies its row of `input` by `head` into f32 logits, gathers them, and samples or
    /// scores a token. `head` has this rank's shard of the vocabulary. It ends the pass in the last stage.
    ///
    /// With a `soft_cap`, each logit becomes `soft_cap * tanh(logit / soft_cap)` first.
    Sample { input: BufferId, head: MatrixId, soft_cap: Option<f32> },
}

impl Op {
    /// The buffer that it fills with its result, if it has one.
    pub fn output(&self) -> Option<BufferId> {
        match *self {
            Self::Embed { output, .. }
            | Self::Receive { output }
            | Self::NormColumns { output, .. }
            | Self::Linear { output, .. }
            | Self::GatedLinear { output, .. }
            | Self::Route(Route { output, .. })
            | Self::Experts(Experts { output, .. })
            | Self::Attend { output, .. }
            | Self::PerLayerInput { output, .. }
            | Self::SigmoidGate { output, .. }
            | Self::HeadLinear(HeadLinear { output, .. })
            | Self::IndexTopK(IndexTopK { output, .. })
            | Self::LatentAttend(LatentAttend { output, .. })
            | Self::DeltaRule(DeltaRule { output, .. })
            | Self::ReadStreams(ReadStreams { output, .. })
            | Self::WriteStreams(WriteStreams { streams: output, .. }) => Some(output),
            Self::AddNorm { output, .. } => output,
            Self::RopeStore { .. }
            | Self::RopeQueries { .. }
            | Self::LatentStore(_)
            | Self::RotateHeads(_)
            | Self::Gather(_)
            | Self::AllReduce(_)
            | Self::KeepLogitsRows(_)
            | Self::Send { .. }
            | Self::Sample { .. } => None,
        }
    }

    /// Whether it writes to the cache, and so needs every row of a step.
    pub fn stores(&self) -> bool {
        matches!(
            self,
            Self::RopeStore { .. }
                | Self::LatentStore(_)
                | Self::DeltaRule(_)
                | Self::Route(Route { store: Some(_), .. })
        )
    }

    /// The matrix that it multiplies by, unless that depends on the rows.
    pub fn matrix(&self) -> Option<MatrixId> {
        match *self {
            Self::Linear { matrix, .. } | Self::GatedLinear { matrix, .. } | Self::Sample { head: matrix, .. } => {
                Some(matrix)
            }
            Self::Route(Route { router, .. }) => Some(router),
            _ => None,
        }
    }
}

/// An RMS norm: `x / sqrt(mean(x^2) + epsilon) * weight`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    /// As long as `x`.
    pub weight: VectorId,
    /// Added to the mean square.
    pub epsilon: f32,
}

/// What attention or an MLP adds to the residual stream: `buffer` plus `bias`, after `norm`, times `scale`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Delta {
    /// The addition may overwrite it. Its precision is full, unless it was all-reduced.
    pub buffer: BufferId,
    /// Added first.
    pub bias: Option<VectorId>,
    /// Applied next.
    pub norm: Option<Norm>,
    /// The product is rounded before it is added.
    pub scale: f32,
    /// What becomes of the residual.
    pub combine: Combine,
}

/// How a [`Delta`] changes the residual.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Combine {
    /// It is added.
    Add,
    /// It is added, and the sum is multiplied by this vector's one value.
    AddThenScale(VectorId),
    /// It takes the residual's place.
    Replace,
}

/// The function that a gated MLP applies to its gate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    /// `x * sigmoid(x)`.
    Silu,
    /// GELU in its tanh form, which is `x * sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 * x^3))`.
    GeluTanh,
    /// `x * sigmoid(alpha * x)`, of a gate that is first cut off above `limit`. The up value is clamped to plus or minus
    /// `limit`, and then `up_offset` is added to it.
    #[allow(missing_docs, reason = "the variant's text names its fields")]
    Clamped { limit: f32, alpha: f32, up_offset: f32 },
}
