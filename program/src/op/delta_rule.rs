//! The gated delta rule, which is the recurrence of Gated DeltaNet and of Kimi Delta Attention (KDA).

use crate::{BufferId, Norm, RecurrentState, VectorId};

/// Runs each chunk's tokens through the recurrent state of the model's layer `layer`, which is in cache group `group`.
///
/// For each value head, with a state `S` of `key_dim` rows and `value_dim` columns:
///
/// 1. Q, K and V pass through the convolution and SiLU. Q and K are L2-normed, and Q is divided by `sqrt(key_dim)`.
/// 2. Each row of `S` is multiplied by its decay.
/// 3. `S += k * beta * (v - S^T k)^T`, where `beta` is the sigmoid of the head's value in `betas`.
/// 4. `output` = `norm`(`S^T q`) * `gate`(the head's values in `gates`).
///
/// [`Retention::Snapshot`](baton_hicache::Retention::Snapshot) says which pages a chunk reads and writes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeltaRule {
    /// A row starts with this rank's Q, then its K, then its V.
    pub qkv: BufferId,
    /// A head of Q and of K serves a run of this many value heads.
    pub heads_per_key: usize,
    /// How many heads of this rank's first run belong to the ranks before it.
    pub skipped_heads: usize,
    /// [`CONVOLUTION_TAPS`](crate::CONVOLUTION_TAPS) weights for each value of Q, K and V, the oldest token's first.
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
