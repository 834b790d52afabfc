//! The gated delta rule, which is the recurrence of Gated DeltaNet and of Kimi Delta Attention (KDA).

use std::ops::Range;

use baton_hicache::Retention;

use crate::Precision::{Intermediate, Operand};
use crate::check::{Checked, require};
use crate::{BufferId, CacheKind, Norm, Program, VectorId};

/// The tokens that the short causal convolution reads: the current one, and the three before it.
pub const CONVOLUTION_TAPS: usize = 4;

/// Runs each chunk's tokens through the recurrent state of the model's layer `layer`, which is in cache group `group`.
///
/// For each value head, with a state `S` of `key_dim` rows and `value_dim` columns:
///
/// 1. Q, K and V pass through the convolution and SiLU. Q and K are L2-normed, and Q is divided by `sqrt(key_dim)`.
/// 2. Each row of `S` is multiplied by its decay.
/// 3. `S += k * beta * (v - S^T k)^T`, where `beta` is the sigmoid of the head's value in `betas`.
/// 4. `output` = `norm`(`S^T q`) * `gate`(the head's values in `gates`).
///
/// [`Retention::Snapshot`] says which pages a chunk reads and writes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeltaRule {
    /// A row starts with this rank's Q, then its K, then its V.
    pub qkv: BufferId,
    /// A head of Q and of K serves a run of this many value heads.
    pub heads_per_key: usize,
    /// How many heads of this rank's first run belong to the ranks before it.
    pub skipped_heads: usize,
    /// [`CONVOLUTION_TAPS`] weights for each value of Q, K and V, the oldest token's first.
    pub convolution: VectorId,
    /// One value for each value head.
    pub betas: ColumnsFrom,
    /// How fast the state is forgotten.
    pub decay: Decay,
    /// Applied to each head of the output.
    pub norm: Norm,
    /// One value for each value of the output.
    pub gates: ColumnsFrom,
    /// Applied to `gates`.
    pub gate: OutputGate,
    /// The cache group, whose heads are the value heads.
    pub group: usize,
    /// The layer's number in the model.
    pub layer: u32,
    /// Gets this rank's value heads.
    pub output: BufferId,
}

/// The columns of `buffer` from `first` on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the text above names them")]
pub struct ColumnsFrom {
    pub buffer: BufferId,
    pub first: usize,
}

/// The factor on a row of the state. With `x` = input + bias and `rate` = `exp(log_rate)`, it is
/// `exp(-rate * softplus(x))`, or with a lower bound `exp(lower_bound * sigmoid(rate * x))`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Decay {
    /// Whether each row of a head's state has its own input and bias (KDA), or all share one (Gated DeltaNet).
    pub is_per_channel: bool,
    /// The inputs, head by head.
    pub inputs: ColumnsFrom,
    /// One for each input (`dt_bias`).
    pub biases: VectorId,
    /// One for each value head (`A_log`).
    pub log_rates: VectorId,
    /// The least logarithm of the factor. It is below zero.
    pub lower_bound: Option<f32>,
}

impl Decay {
    /// How many inputs a head has.
    pub fn head_inputs(&self, state: RecurrentState) -> usize {
        if self.is_per_channel { state.key_dim } else { 1 }
    }
}

/// The function of the gate that multiplies the normed output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it")]
pub enum OutputGate {
    Silu,
    Sigmoid,
}

/// The sizes of what a recurrent layer keeps for one value head. Its tile has, as f32, the state matrix and then the
/// convolution's history: the head's Q, K and V of the last tokens, before the convolution, the oldest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecurrentState {
    /// Values in a head of Q or K, and rows of the matrix.
    pub key_dim: usize,
    /// Values in a head of V, and columns of the matrix.
    pub value_dim: usize,
}

impl RecurrentState {
    /// Each size is a multiple of this.
    pub const DIM_MULTIPLE: usize = 32;
    /// The largest size. A GPU keeps a whole matrix in one block's registers.
    pub const MAX_DIM: usize = 128;

    /// Whether the kernels take these sizes.
    pub fn is_supported(self) -> bool {
        let fits = |dim: usize| (1..=Self::MAX_DIM).contains(&dim) && dim.is_multiple_of(Self::DIM_MULTIPLE);
        fits(self.key_dim) && fits(self.value_dim)
    }

    /// Values in the matrix.
    pub fn matrix_values(self) -> usize {
        self.key_dim * self.value_dim
    }

    /// Values in the head's Q, K and V of one token.
    pub fn channels(self) -> usize {
        2 * self.key_dim + self.value_dim
    }

    /// Bytes of the matrix and the history.
    pub fn bytes(self) -> usize {
        size_of::<f32>() * (self.matrix_values() + (CONVOLUTION_TAPS - 1) * self.channels())
    }
}

impl DeltaRule {
    /// The sizes of a head, and how many value heads this rank has.
    pub fn heads(&self, program: &Program) -> (RecurrentState, usize) {
        let group = &program.caches[self.group];
        let CacheKind::Recurrent(state) = group.kind else { panic!("{group:?} holds no recurrent state") };
        (state, group.kv_heads.len())
    }

    /// How many heads of Q and of K this rank has.
    pub fn key_heads(&self, program: &Program) -> usize {
        (self.skipped_heads + self.heads(program).1).div_ceil(self.heads_per_key)
    }

    /// The columns of `qkv` that have the Q, the K and the V of this rank's value head `head`.
    pub fn qkv_columns(&self, program: &Program, head: usize) -> [Range<usize>; 3] {
        let (RecurrentState { key_dim, value_dim }, _) = self.heads(program);
        let (query, keys) =
            ((self.skipped_heads + head) / self.heads_per_key * key_dim, self.key_heads(program) * key_dim);
        [(query, key_dim), (keys + query, key_dim), (2 * keys + head * value_dim, value_dim)]
            .map(|(at, len)| at..at + len)
    }

    pub(crate) fn check(&self, program: &Program) -> Checked {
        let Self { qkv, convolution, betas, decay, norm, gates, group, layer, output, .. } = *self;
        let group = &program.caches[group];
        let is_recurrent = matches!(group.kind, CacheKind::Recurrent(state) if state.is_supported());
        require(is_recurrent && group.retention == Retention::Snapshot && group.layers.contains(&layer), || {
            format!("the layer has no state in {group:?}")
        })?;
        let (state, heads) = self.heads(program);
        require(self.skipped_heads < self.heads_per_key, || "it skips a whole run of heads".to_owned())?;
        let (values, decays) = (heads * state.value_dim, heads * decay.head_inputs(state));
        let (qkv, qkv_width) =
            (ColumnsFrom { buffer: qkv, first: 0 }, 2 * self.key_heads(program) * state.key_dim + values);
        for (ColumnsFrom { buffer, first }, len) in
            [(qkv, qkv_width), (betas, heads), (decay.inputs, decays), (gates, values)]
        {
            program.check_replicated(buffer, Intermediate)?;
            require(first + len <= program.width(buffer), || "the columns are outside the buffers".to_owned())?;
        }
        program.check_vector(convolution, CONVOLUTION_TAPS * qkv_width)?;
        program.check_vector(decay.biases, decays)?;
        program.check_vector(decay.log_rates, heads)?;
        require(decay.lower_bound.is_none_or(|bound| bound < 0.0), || "the bound is not below zero".to_owned())?;
        program.check_norm(Some(norm), state.value_dim)?;
        program.check_precision(output, Operand)?;
        let own = program.own_columns(output);
        require(own.len() == values && own.start.is_multiple_of(state.value_dim), || {
            "the output does not have this rank's heads".to_owned()
        })
    }
}
