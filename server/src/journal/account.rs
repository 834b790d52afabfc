//! What `GET /explain` and `baton explain --json` report.

use serde::{Deserialize, Serialize};

use super::{Story, timeline};

/// One request.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Explanation {
    /// One for each of its prompts.
    pub prompts: Vec<Account>,
}

/// One prompt and its first sample.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Account {
    /// As in logs.
    pub id: String,
    /// The route that it came by.
    pub route: String,
    /// How long ago it arrived.
    pub age_seconds: f64,
    /// `running`, `stop`, `length`, `abort`, `disconnected`, or `failed: ` and why.
    pub outcome: String,
    /// Its length.
    pub prompt_tokens: usize,
    /// Once it has ended.
    pub completion_tokens: Option<usize>,
    /// Its `n`.
    pub samples: u32,
    /// The one that it gave, or that was drawn for it.
    pub seed: i64,
    /// Its reply's, from the first token on.
    pub system_fingerprint: Option<String>,
    /// From its arrival.
    pub first_token_seconds: Option<f64>,
    /// Where its time went, with no gaps.
    pub timeline: Vec<Stage>,
    /// Where its KV came from, with no gaps. It is empty until the first token.
    pub kv: Vec<KvPart>,
    /// Tokens whose KV decode pulled from prefill.
    pub transferred_tokens: u32,
    /// Why a hand-off was given up, if one was.
    pub handoff_fallback: Option<String>,
}

/// A stretch of a request's time.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stage {
    /// From the request's arrival.
    pub start_seconds: f64,
    /// Its length.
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
    /// Its length.
    pub tokens: usize,
    /// `device`, `host`, `peer`, `storage` or `computed`.
    pub source: String,
    /// Why it was computed, if it was.
    pub why: Option<String>,
}

impl Account {
    pub(super) fn of(story: &Story, kv: Vec<KvPart>) -> Self {
        let started = story.started.as_ref();
        Self {
            id: story.id.clone(),
            route: story.arrival.route.to_owned(),
            age_seconds: story.arrival.at.elapsed().as_secs_f64(),
            outcome: story.ended.as_ref().map_or("running", |(_, outcome)| outcome).to_owned(),
            prompt_tokens: story.prompt_tokens,
            completion_tokens: story.ended.as_ref().map(|_| story.tokens.len() - story.prompt_tokens),
            samples: story.samples,
            seed: story.seed as i64,
            system_fingerprint: story.fingerprint.as_deref().map(str::to_owned),
            first_token_seconds: started.map(|&(at, _)| (at - story.arrival.at).as_secs_f64()),
            timeline: timeline::of(story),
            kv,
            transferred_tokens: started.map_or(0, |(_, started)| started.transferred_tokens),
            handoff_fallback: started.and_then(|(_, started)| started.fallback.clone()),
        }
    }
}
