//! What `GET /explain` and `baton explain --json` report.

use serde::{Deserialize, Serialize};

use super::HandoffDecision;

/// One request.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Explanation {
    /// One for each of its prompts.
    pub prompts: Vec<PromptExplanation>,
}

/// One prompt and its first sample.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PromptExplanation {
    /// The request's id, as in logs.
    pub id: String,
    /// The route that it came by.
    pub route: String,
    /// How long ago it arrived.
    pub age_seconds: f64,
    /// `running`, `stop`, `length`, `abort`, `disconnected`, or `failed: ` and why.
    pub outcome: String,
    /// The prompt's length.
    pub prompt_tokens: usize,
    /// The answer's length, once it has ended.
    pub completion_tokens: Option<usize>,
    /// Its `n`.
    pub samples: u32,
    /// The seed that it gave, or that was chosen for it.
    pub seed: i64,
    /// Its reply's `system_fingerprint`, from the first token on.
    pub system_fingerprint: Option<String>,
    /// The time from its arrival to its first token (TTFT).
    pub first_token_seconds: Option<f64>,
    /// Where its time went, with no gaps.
    pub timeline: Vec<Stage>,
    /// Where its KV came from, with no gaps. It is empty until the first token.
    pub kv: Vec<KvPart>,
    /// Why a router did or did not hand the prompt off, if it had a prefill worker to hand it to.
    pub handoff_decision: Option<HandoffDecision>,
    /// Tokens whose KV decode pulled from prefill.
    pub transferred_tokens: u32,
    /// Why a hand-off was given up, if one was.
    pub handoff_fallback: Option<String>,
}

/// A stretch of a request's time.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stage {
    /// Its name as a span of a trace.
    #[serde(default)]
    pub name: String,
    /// When it began, counted from the request's arrival.
    pub start_seconds: f64,
    /// How long it took.
    pub seconds: f64,
    /// `router`, `prefill` or `decode`.
    pub place: String,
    /// The worker's URL, if a router chose it.
    pub worker: Option<String>,
    /// What was done or waited for.
    pub what: String,
}

/// A stretch of a prompt.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct KvPart {
    /// The position of its first token.
    pub start: usize,
    /// Its length in tokens.
    pub tokens: usize,
    /// `device`, `host`, `peer`, `storage` or `computed`.
    pub source: String,
    /// Why it was computed, if it was.
    pub why: Option<String>,
}
