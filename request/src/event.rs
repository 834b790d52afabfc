//! The stream that answers a request: `Started`, any number of `Token`s, then `Finished`. `Failed` can end it anywhere, and
//! so can an abort.

use std::ops::Range;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Lineage, TokenId};

/// OpenAI's wording for a prompt that is too long. Clients match it, to shorten the chat or pick a larger model.
const TOO_LONG: &str = "This model's maximum context length is";

/// One item of an answer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Event {
    /// The prompt has been processed, and its whole pages are in this worker's cache.
    Started(Box<Started>),
    /// An output token. A token that stops the answer is sent too.
    Token(Scored),
    /// So many of the tokens before this took no step of their own, because a draft was right.
    Speculated(u32),
    /// The tokens after this come from other weights than those before, because of an update during a pause.
    Switched(Box<WeightVersion>),
    /// One layer's routed experts, if they were asked for. All layers come just before `Finished`.
    Experts(Box<RoutedExperts>),
    /// The answer is complete.
    Finished(Finish),
    /// The answer will not be completed.
    Failed(Failure),
}

impl Event {
    /// Whether it ends the answer.
    pub fn is_last(&self) -> bool {
        matches!(self, Self::Finished(_) | Self::Failed(_))
    }

    /// The size in memory of its logprobs or experts.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Started(started) => started.prompt_scores.iter().map(Scored::bytes).sum(),
            Self::Token(token) => token.bytes(),
            Self::Experts(experts) => size_of_val(&*experts.ids),
            Self::Speculated(_) | Self::Switched(_) | Self::Finished(_) | Self::Failed(_) => 0,
        }
    }
}

/// The weights that tokens come from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WeightVersion {
    /// Their lineage, with the request's adapter.
    pub lineage: Lineage,
    /// The operator's name for them.
    pub label: String,
}

/// The experts that one layer chose for the prompt's tokens, and for all of the answer's but the last.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RoutedExperts {
    /// The layer.
    pub layer: u32,
    /// The model's number of layers, those without experts included.
    pub layers: u32,
    /// Whether no later layer has experts.
    pub is_last: bool,
    /// How many experts a token has.
    pub top_k: u32,
    /// Each token's experts, ascending.
    pub ids: Vec<u16>,
}

/// Where the prompt's KV came from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Started {
    /// Prompt tokens that no worker had to compute.
    pub cached: CachedTokens,
    /// Prompt tokens whose KV was pulled from a prefill worker.
    pub transferred_tokens: u32,
    /// Why a hand-off was given up and the prompt computed locally, if it was.
    pub fallback: Option<String>,
    /// The prompt logprobs: one for each token from [`PromptScoring::from`](crate::PromptScoring) on.
    pub prompt_scores: Vec<Scored>,
    /// The most tokens that the answer will have.
    pub token_limit: u32,
    /// The lineage of the answer's first token.
    pub lineage: Lineage,
    /// The operator's name for its weights.
    #[serde(default)]
    pub weight_version: String,
    /// Whether the weights were updated while it waited in a paused worker.
    #[serde(default)]
    pub follows_update: bool,
    /// The worker's page size.
    pub page_tokens: u32,
    /// Whether a tier or a peer supplied fewer pages than the lookup had promised.
    pub restore_fell_short: bool,
    /// Tokens after the cached ones whose K and V were cached too, but with no snapshot of the recurrent state after them.
    pub tokens_without_snapshot: u32,
    /// How long each phase took on the worker, in the order in which the phases first began.
    pub phases: Vec<(Phase, Duration)>,
    /// When the worker waited for each tier, counted from the start of the first phase.
    #[serde(default)]
    pub restores: Vec<(LowerTier, Range<Duration>)>,
}

/// A place beyond L1 that cached pages come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LowerTier {
    /// L2.
    Host,
    /// Another worker's cache.
    Peer,
    /// L3.
    Storage,
}

/// What a request can be doing before its first token, as its decode worker sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    /// L3 is asked what it holds.
    Lookup,
    /// The request waits for free pages or for its turn.
    Queue,
    /// The cached prefix is loaded into L1.
    Restore,
    /// From the claim to the prefill worker's offer.
    PrefillQueue,
    /// From the offer until the last layer is announced.
    Prefill,
    /// From the last layer's announcement until the pages are sealed.
    Transfer,
    /// Replaces `PrefillQueue`, `Prefill` and `Transfer` if the hand-off failed.
    FailedHandoff,
    /// This worker computes the rest of the prompt.
    Compute,
}

/// Cached prompt tokens, by the tier that held them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CachedTokens {
    /// L1, the attention arena.
    pub device: u32,
    /// L2, the host pool.
    pub host: u32,
    /// L3, a store.
    pub storage: u32,
    /// Another worker's cache.
    pub peer: u32,
}

impl CachedTokens {
    /// The sum over all tiers.
    pub fn total(&self) -> u32 {
        self.device + self.host + self.storage + self.peer
    }
}

/// A token and, if they were asked for, its logprob and its likeliest alternatives.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scored {
    /// The token.
    pub id: TokenId,
    /// The token's logprob, which is always finite.
    pub logprob: Option<f32>,
    /// The top logprobs, likeliest first. Ties go to the lowest id.
    pub top: Vec<Logprob>,
    /// The logprobs of the tokens that were asked for by id, in that order. They are always finite.
    #[serde(default)]
    pub asked: Vec<f32>,
}

impl Scored {
    /// Its size in memory.
    pub fn bytes(&self) -> usize {
        size_of::<Self>() + size_of_val(&*self.top) + size_of_val(&*self.asked)
    }
}

/// An alternative token.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Logprob {
    /// The token.
    pub id: TokenId,
    /// The token's logprob, which is always finite.
    pub logprob: f32,
}

/// Why an answer ended: its `finish_reason`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Finish {
    /// The last token was this stop token.
    Stop(TokenId),
    /// It reached its token limit.
    Length,
    /// The operator ended every request.
    Abort,
}

/// Why a request was refused or given up.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Failure {
    /// The request is at fault, and sending it again will not help (400).
    #[error("{message}")]
    Invalid {
        /// The field at fault.
        field: String,
        /// What was wrong, and what to do.
        message: String,
    },
    /// The queue is full (429).
    #[error("{0}")]
    Overloaded(String),
    /// No worker can serve it now (503).
    #[error("{0}")]
    Unavailable(String),
}

impl Failure {
    /// A request that is at fault in `field`.
    pub fn invalid(field: &str, message: impl Into<String>) -> Self {
        Self::Invalid { field: field.to_owned(), message: message.into() }
    }

    /// A request that names an adapter which is not loaded.
    pub fn no_adapter(name: &str) -> Self {
        Self::invalid("lora_path", format!("no adapter named {name:?} is loaded; /v1/models lists them"))
    }

    /// A request that does not fit in `limit` tokens. The message goes on with `rest`, after the word "tokens".
    pub fn too_long(field: &str, limit: usize, rest: std::fmt::Arguments) -> Self {
        Self::invalid(field, format!("{TOO_LONG} {limit} tokens{rest}"))
    }

    /// Whether it was made by [`too_long`](Self::too_long).
    pub fn is_too_long(&self) -> bool {
        matches!(self, Self::Invalid { message, .. } if message.starts_with(TOO_LONG))
    }
}
