//! A router's reasons for handing a prompt off, or for leaving it to the decode worker.

use serde::{Deserialize, Serialize};

/// Where a router wanted a prompt to be computed, and why.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct HandoffDecision {
    /// What decided it.
    pub reason: HandoffReason,
    /// The prompt's tokens that the decode worker lacked, according to the router's index.
    pub uncached_tokens: usize,
    /// The router's other requests on the decode worker.
    pub streams: usize,
    /// What each way was expected to cost, if that had been measured.
    pub estimate: Option<HandoffEstimate>,
}

/// The expected costs of computing a prompt on either worker.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct HandoffEstimate {
    /// The time to the first token on the decode worker alone: its queue, and the prompt.
    pub local_seconds: f64,
    /// The same with a hand-off: the prefill worker's queue, the prompt, and the transfer.
    pub handoff_seconds: f64,
    /// How long the prompt would hold up each other answer on the decode worker.
    pub stall_seconds: f64,
}

/// What decided where a prompt is computed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HandoffReason {
    /// `--handoff always`, or the decode worker's own `--disaggregation-min-tokens`.
    Forced,
    /// The router has yet to measure a hand-off to this decode worker.
    Unmeasured,
    /// The prompt would hold up other answers on the decode worker.
    Streams,
    /// A hand-off gives the first token sooner.
    PrefillIsSooner,
    /// The decode worker gives the first token sooner, by more than it holds up other answers.
    DecodeIsSooner,
    /// The decode worker lacks less than a page.
    Cached,
}

impl HandoffReason {
    /// Whether the prompt goes to the prefill worker.
    pub fn hands_off(self) -> bool {
        !matches!(self, Self::DecodeIsSooner | Self::Cached)
    }

    /// Its name in JSON and in metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Forced => "forced",
            Self::Unmeasured => "unmeasured",
            Self::Streams => "streams",
            Self::PrefillIsSooner => "prefill_is_sooner",
            Self::DecodeIsSooner => "decode_is_sooner",
            Self::Cached => "cached",
        }
    }
}
