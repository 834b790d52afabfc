//! Request metrics: TTFT, inter-token latency, token counts and outcomes. The process that a client talks to records
//! them, which is Baton's router or else a worker.

use std::sync::LazyLock;
use std::time::Duration;

use baton_request::{CachedTokens, Started};
use metrics::{Counter, Histogram, counter, histogram};

pub(super) const INTER_TOKEN_SECONDS: &str = "baton_inter_token_seconds";

/// The outcomes of answers that a client gave up.
pub(super) const ABORTED: [&str; 2] = ["abort", "disconnected"];

/// These handles are kept, because they are used for every token.
static TOKENS: LazyLock<(Counter, Histogram)> =
    LazyLock::new(|| (counter!("baton_output_tokens_total"), histogram!(INTER_TOKEN_SECONDS)));

pub(crate) fn count_started(prompt_tokens: usize, started: &Started, waited: Duration) {
    histogram!("baton_time_to_first_token_seconds").record(waited);
    counter!("baton_prompt_tokens_total").increment(prompt_tokens as u64);
    let CachedTokens { device, host, storage, peer } = started.cached;
    for (tier, tokens) in [("device", device), ("host", host), ("storage", storage), ("peer", peer)] {
        counter!("baton_cached_tokens_total", "tier" => tier).increment(tokens.into());
    }
}

/// `gap` is the time since the answer's token before, if it has one.
pub(crate) fn count_token(gap: Option<Duration>) {
    let (tokens, gaps) = &*TOKENS;
    tokens.increment(1);
    gap.into_iter().for_each(|gap| gaps.record(gap));
}

pub(super) fn is_finished(outcome: &str) -> bool {
    outcome != "failed" && !ABORTED.contains(&outcome)
}

pub(crate) fn count_ended(outcome: &'static str, time: Duration) {
    counter!("baton_requests_total", "outcome" => outcome).increment(1);
    if is_finished(outcome) {
        histogram!("baton_request_seconds").record(time);
    }
}
