//! One forward pass as plain data: what the scheduler decides and a back end runs.
//!
//! There is no prefill phase and no decode phase. A [`Chunk`] is some consecutive tokens of one sequence, whether that
//! is one sampled token or part of a prompt. A batch says everything, so a rank remembers nothing of a sequence.

mod validate;

use std::sync::{Arc, OnceLock};

use baton_hicache::{PageId, PerGroup, Tag};
use baton_request::TokenId;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

pub use self::validate::{Limits, PoolSize};

/// Names one of the sets of weights that a back end has. The default is the set that it started with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct WeightsId(pub u32);

/// Names one of the LoRA adapters that a back end has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct AdapterId(pub u32);

/// The work of one step. It may have trailer writes and no chunks.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Batch {
    /// At most one for each sequence. No two write the same page, and none reads a page that another writes.
    pub chunks: Vec<Chunk>,
    /// Pages whose trailers are written in this step, layer by layer, after the chunks' K and V are stored.
    pub trailer_writes: Vec<TrailerWrite>,
    /// The weights that the whole step runs under. They must be installed, even if there are no chunks.
    pub weights: WeightsId,
}

impl Batch {
    /// Tokens in all the chunks.
    pub fn rows(&self) -> usize {
        self.chunks.iter().map(Chunk::rows).sum()
    }

    /// The step's logits requests, in order. A step yields one scored token for each.
    pub fn logits_requests(&self) -> impl Iterator<Item = &LogitsRequest> {
        self.chunks.iter().flat_map(|chunk| &chunk.logits_requests)
    }

    /// The sampling parameters that arrive after the step is issued, in order.
    pub fn deferred_params(&self) -> impl Iterator<Item = &DeferredParams> {
        self.logits_requests().filter_map(|request| {
            if let NextToken::Deferred(deferred) = &request.next_token { Some(deferred) } else { None }
        })
    }
}

/// Consecutive tokens of one sequence, whose earlier tokens are all in the cache.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Chunk {
    /// The position of the first token in its sequence.
    pub start: u32,
    /// At least one token.
    pub input: Input,
    /// The sequence's pages from its start to at least the chunk's end. Rows past the end hold anything, NaN included.
    /// Most steps share them with the step before. [`Retention::Snapshot`](baton_hicache::Retention::Snapshot) says what
    /// the entries of a recurrent state's group mean.
    pub pages: Arc<PerGroup<Vec<PageId>>>,
    /// The rows whose logits are needed, in ascending order.
    pub logits_requests: LogitsRequests,
    /// The adapter of its rows. Other chunks of the batch may have another, or none.
    pub adapter: Option<AdapterId>,
}

/// Nearly every chunk has one logits request, which then needs no allocation.
pub type LogitsRequests = SmallVec<[LogitsRequest; 1]>;

impl Chunk {
    /// The number of tokens in the chunk.
    pub fn rows(&self) -> usize {
        match &self.input {
            Input::Known(tokens) | Input::Speculative { tokens, .. } => tokens.len(),
            Input::SampledBy { .. } => 1,
        }
    }

    /// Whether it is an answer's next token, with or without a draft, and not a stretch of a prompt.
    pub fn is_decode(&self) -> bool {
        self.rows() == 1 || matches!(self.input, Input::Speculative { .. })
    }

    /// The number of tokens before its draft. A recurrent state cannot be rolled back, so it keeps only these.
    pub fn kept_rows(&self) -> usize {
        match self.input {
            Input::Speculative { draft_len, .. } => self.rows() - draft_len as usize,
            Input::Known(_) | Input::SampledBy { .. } => self.rows(),
        }
    }
}

/// The tokens of a chunk.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Input {
    /// Tokens that the scheduler knows.
    Known(Vec<TokenId>),
    /// A few tokens that end with a draft, which is a guess at what follows. K and V are stored for all of them, and a
    /// later step overwrites those of a wrong guess.
    Speculative {
        /// The known tokens, and then the draft.
        tokens: Vec<TokenId>,
        /// The number of tokens in the draft.
        draft_len: u32,
    },
    /// One token that the step just before this one chooses, so that this step can be issued before that one ends.
    SampledBy {
        /// The token's index among that step's logits requests.
        index: u32,
    },
}

/// What to do with the logits of one row, which predict the token after it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LogitsRequest {
    /// The row's index within the chunk.
    pub row: u32,
    /// Which token follows.
    pub next_token: NextToken,
    /// `Some(k)` asks for the token's logprob and the `k` likeliest tokens, all from the unadjusted logits.
    pub logprobs: Option<u32>,
    /// With `logprobs`, asks for the logprobs of these tokens too. There are at most [`baton_request::MAX_ASKED_TOKENS`], in any order.
    pub token_ids: Option<Arc<[TokenId]>>,
}

/// Where the token of a logits request comes from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum NextToken {
    /// The next token of the prompt, which is only scored (prompt logprobs).
    Given(TokenId),
    /// A token that is sampled with these parameters.
    Sampled(SamplingParams),
    /// A token that is sampled with parameters that arrive while the step runs.
    Deferred(DeferredParams),
}

/// Sampling parameters that depend on a token or a grammar mask which is still being computed when the step is issued.
/// A back end starts the forward pass, and waits for them only just before it samples.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DeferredParams {
    #[serde(skip)]
    params: Arc<OnceLock<SamplingParams>>,
}

impl DeferredParams {
    /// Supplies the parameters to this handle and every clone of it. Only the first call counts.
    pub fn set(&self, params: SamplingParams) {
        let _ = self.params.set(params);
    }

    /// The parameters, if they have arrived.
    pub fn get(&self) -> Option<&SamplingParams> {
        self.params.get()
    }

    /// Blocks until the parameters have arrived.
    pub fn wait(&self) -> &SamplingParams {
        self.params.wait()
    }
}

/// How to sample one token: logit adjustments and the mask, then temperature, top-k, top-p and min-p, in that order.
/// Ties go to the lowest id.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SamplingParams {
    /// 0 is greedy.
    pub temperature: f32,
    /// 0 keeps every token.
    pub top_k: u32,
    /// Keeps the fewest likeliest tokens that hold this share of what top-k left.
    pub top_p: f32,
    /// Keeps the tokens that are at least this likely, relative to the likeliest.
    pub min_p: f32,
    /// The randomness is a function of `seed`, `sample` and the position of the row in its sequence, and nothing else.
    pub seed: u64,
    /// See `seed`.
    pub sample: u32,
    /// Ascending by token, each at most once.
    pub adjustments: Vec<LogitAdjustment>,
    /// Bans every token but those that have their bit: `token % 32` of word `token / 32`. It covers the vocabulary.
    pub allowed: Option<Arc<[u32]>>,
}

impl SamplingParams {
    /// Takes the likeliest token.
    pub const GREEDY: Self = Self {
        temperature: 0.0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        seed: 0,
        sample: 0,
        adjustments: Vec::new(),
        allowed: None,
    };

    /// Whether the mask lets `token` be sampled.
    pub fn allows(&self, token: TokenId) -> bool {
        self.allowed.as_ref().is_none_or(|words| words[token as usize / 32] >> (token % 32) & 1 == 1)
    }
}

/// A change to one logit, which covers penalties, bias and bans: `(if x > 0 { x / penalty } else { x * penalty }) + add`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct LogitAdjustment {
    /// The token whose logit changes.
    pub token: TokenId,
    /// The repetition penalty, or 1.
    pub penalty: f32,
    /// Negative infinity bans the token.
    pub add: f32,
}

/// A page to finish: its unused rows are zeroed, so that no earlier owner's bytes remain, and each tile gets its trailer.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TrailerWrite {
    /// The page in each cache group.
    pub pages: PerGroup<PageId>,
    /// How many of its rows hold tokens. A recurrent state has no rows, and nothing of it is zeroed.
    pub rows: u32,
    /// The page's identity, which goes into each trailer.
    pub tag: Tag,
}
