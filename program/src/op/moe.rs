//! The two operations of a mixture of experts.

use crate::{Activation, BufferId, ExpertSplit, MatrixId, VectorId};

/// The most experts in a layer.
pub const MAX_EXPERTS: usize = 1024;
/// The most experts that run for one token.
pub const MAX_TOP_K: usize = 32;
/// The most groups that a router sorts its experts into.
pub const MAX_GROUPS_OF_EXPERTS: usize = 32;

/// Chooses each row's experts, and their weights. Ties go to the lowest expert, or the lowest group.
///
/// A row of `output` has the `top_k` chosen experts in ascending order, then their weights, then the shared expert's weight.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Route {
    /// What the router sees.
    pub input: BufferId,
    /// It gives a logit for each expert, and then one for the shared expert's gate if there is one. Every rank has all of it.
    pub router: MatrixId,
    /// How many experts there are.
    pub experts: usize,
    /// Whether the shared expert's weight is the sigmoid of a logit. Otherwise it is 1.
    pub has_shared_gate: bool,
    /// Added to the experts' logits.
    pub logit_bias: Option<VectorId>,
    /// Turns logits into scores.
    pub scoring: Scoring,
    /// Added to sigmoid scores to choose the experts, but not to weigh them.
    pub choice_bias: Option<VectorId>,
    /// The experts are in this many equal runs. A run's merit is the sum of its two best.
    pub groups: usize,
    /// Only the experts of the best so many runs can be chosen.
    pub kept_groups: usize,
    /// How many experts are chosen.
    pub top_k: usize,
    /// Whether a weight is its score over the sum of the chosen scores. Otherwise it is its score.
    pub renormalize: bool,
    /// Multiplies each weight.
    pub scale: f32,
    /// A further factor for each expert.
    pub expert_scales: Option<VectorId>,
    /// It is [`width`](Self::width) wide.
    pub output: BufferId,
    /// Set if the chosen experts are cached too.
    pub store: Option<RouteStore>,
}

impl Route {
    /// Values in a row of routes, with padding.
    pub fn width(top_k: usize) -> usize {
        (2 * top_k + 1).next_multiple_of(8)
    }

    /// Logits in a row.
    pub fn logits(&self) -> usize {
        self.experts + usize::from(self.has_shared_gate)
    }
}

/// Where a [`Route`] stores the experts that it chose.
///
/// It stores them for every row of the step. Then it finishes the layer's tile of each page that has a trailer write.
/// Only after that is the layer announced as done, so the operation that stores the layer's KV does not announce it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RouteStore {
    /// The cache group, which is of [`CacheKind::Routes`](crate::CacheKind::Routes).
    pub group: usize,
    /// The model's layer.
    pub layer: u32,
}

/// How a router's logits become scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scoring {
    /// A softmax over all experts.
    Softmax,
    /// The sigmoid of each.
    Sigmoid,
}

/// Runs each row of `input` through the gated MLPs that its `routes` name, and adds their results times their weights, in
/// ascending order of expert. The shared expert's comes last.
///
/// Unless it [is partial](Self::is_partial), the ranks copy what they have computed to each other inside the operation,
/// before anything is added.
#[derive(Clone, Debug, PartialEq)]
pub struct Experts {
    /// The experts' input.
    pub input: BufferId,
    /// What a [`Route`] gave.
    pub routes: BufferId,
    /// As in that route.
    pub top_k: usize,
    /// Which experts each rank has, and which of their outputs.
    pub split: ExpertSplit,
    /// The width inside an expert.
    pub intermediate: usize,
    /// Whether this rank's down matrices have only the inputs that it computes itself, and every output. It then mixes
    /// only its own results, and an all-reduce follows.
    pub is_partial: bool,
    /// For each of this rank's experts, its gate and up matrices as one, and its down matrix.
    pub matrices: Vec<[MatrixId; 2]>,
    /// First, for each of this rank's experts, its gate biases and then its up biases. Second, every expert's down biases.
    pub biases: Option<[VectorId; 2]>,
    /// Combines a gate and its up.
    pub activation: Activation,
    /// The shared expert's result, or this rank's part of that sum.
    pub shared: Option<BufferId>,
    /// The mixture.
    pub output: BufferId,
}
