//! What a draft model is asked to do for one sequence.

use baton_request::{Scored, TokenId};
use serde::{Deserialize, Serialize};

/// A draft model's tokens are told apart by the probability that it gives them. These are the classes' edges.
const CONFIDENCE_EDGES: [f32; 4] = [0.3, 0.5, 0.7, 0.9];
/// The number of those classes.
pub const CONFIDENCE_CLASSES: usize = CONFIDENCE_EDGES.len() + 1;

pub(crate) fn confidence_class(token: &Scored) -> usize {
    let probability = token.logprob.map_or(0.0, f32::exp);
    CONFIDENCE_EDGES.partition_point(|&edge| edge <= probability)
}

/// Adds tokens to one of the draft model's contexts, and then drafts greedily from it. The draft does not stay in the context.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DraftJob {
    /// The context's number.
    pub slot: usize,
    /// The tokens that the context has already. With 0, it starts afresh.
    pub start: usize,
    /// At least one token.
    pub tokens: Vec<TokenId>,
    /// For an MTP layer: the row of the last step whose hidden state the first token follows. The others follow the next rows.
    pub hidden_row: usize,
    /// The most tokens to draft. It may be 0.
    pub most: usize,
    /// The acceptance rate in each class of confidence.
    pub acceptance: [f32; CONFIDENCE_CLASSES],
    /// Drafting stops once the chance that the whole draft is right falls below this.
    pub least_chance: f32,
}

impl DraftJob {
    /// Whether a further token should follow `draft`, whose tokens have their logprobs.
    pub fn wants_more(&self, draft: &[Scored]) -> bool {
        let chance: f32 = draft.iter().map(|token| self.acceptance[confidence_class(token)]).product();
        draft.len() < self.most && (draft.is_empty() || chance >= self.least_chance)
    }
}
