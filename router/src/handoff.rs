//! Decides whether a prompt is handed off or computed on its decode worker. It is a pure function of measured costs.

use baton_server::{HandoffDecision, HandoffEstimate, HandoffReason};

use crate::costs::WorkerCosts;

/// However cheap they are measured to be, no more prompt tokens than this are computed beside running answers.
const MAX_TOKENS_BESIDE_STREAMS: usize = 256;

/// When a router hands prompts off.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum HandoffPolicy {
    /// When the measured costs say that it pays.
    #[default]
    Auto,
    /// Whenever there is a prefill worker, and the decode worker lacks a page or more.
    Always,
}

/// One of the two workers that could compute a prompt.
#[derive(Clone, Copy)]
pub(crate) struct Side {
    pub costs: WorkerCosts,
    /// The tokens of this prompt that it would compute.
    pub uncached_tokens: usize,
    /// The tokens of other prompts that it would compute first.
    pub queued_tokens: usize,
}

/// A prompt, and the workers that were chosen for it.
#[derive(Clone, Copy)]
pub(crate) struct Pairing {
    pub decode: Side,
    pub prefill: Side,
    /// The other requests on the decode worker.
    pub streams: usize,
    pub page_tokens: usize,
}

impl Pairing {
    pub fn decide(&self, policy: HandoffPolicy) -> HandoffDecision {
        let (Self { decode, streams, page_tokens, .. }, estimate) = (*self, self.estimate());
        // A worker that is idle for a moment in a busy cluster will have another answer before the prompt ends.
        let harmed = streams.max(usize::from(decode.costs.is_shared())) as f64;
        let reason = match estimate {
            _ if policy == HandoffPolicy::Always => HandoffReason::Forced,
            _ if decode.uncached_tokens <= page_tokens => HandoffReason::Cached,
            None => HandoffReason::Unmeasured,
            _ if streams > 0 && decode.queued_tokens + decode.uncached_tokens > self.local_limit() => {
                HandoffReason::Streams
            }
            Some(it) if it.handoff_seconds < it.local_seconds => HandoffReason::PrefillIsSooner,
            Some(it) if it.handoff_seconds < it.local_seconds + harmed * it.stall_seconds => HandoffReason::Streams,
            Some(_) => HandoffReason::DecodeIsSooner,
        };
        HandoffDecision { reason, uncached_tokens: decode.uncached_tokens, streams, estimate }
    }

    /// The most prompt tokens that the decode worker may compute beside running answers: those that take as long as one
    /// of its steps, so that no gap between tokens more than doubles. Less than a page is never handed off.
    pub fn local_limit(&self) -> usize {
        // A few tokens can ride in a step almost for free, which says little of many. So the slower rate counts.
        let token_seconds = self.token_seconds().map_or(f64::INFINITY, |(decode, prefill)| decode.max(prefill));
        let in_a_step = (self.decode.costs.decode_step_seconds() / token_seconds) as usize;
        in_a_step.min(MAX_TOKENS_BESIDE_STREAMS).max(self.page_tokens)
    }

    /// The time for one prompt token on the decode worker, and on the prefill worker.
    fn token_seconds(&self) -> Option<(f64, f64)> {
        let (decode, prefill) = (&self.decode.costs, &self.prefill.costs);
        decode.prompt_token_seconds(prefill).zip(prefill.prompt_token_seconds(decode))
    }

    fn estimate(&self) -> Option<HandoffEstimate> {
        let (Self { decode, prefill, .. }, (on_decode, on_prefill)) = (self, self.token_seconds()?);
        let tokens = |side: &Side| (side.queued_tokens + side.uncached_tokens) as f64;
        // After a hand-off, the decode worker takes one step for the prompt's last token.
        let transfer = decode.uncached_tokens as f64 * decode.costs.transferred_token_seconds()?
            + decode.costs.decode_step_seconds();
        Some(HandoffEstimate {
            local_seconds: tokens(decode) * on_decode,
            handoff_seconds: tokens(prefill) * on_prefill + transfer,
            stall_seconds: decode.uncached_tokens as f64 * on_decode,
        })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use baton_server::HandoffReason::*;
    use baton_server::{StepTotals, WorkerStatus};

    use super::*;

    /// A worker whose steps take 10 ms, and whose transfers take 0.01 ms a token.
    fn measured(token_millis: f64, requests: usize) -> WorkerCosts {
        let (prompt_tokens, prompt_seconds) = (100_000, 100.0 * token_millis);
        let steps =
            StepTotals { decode_steps: 100, decode_seconds: 1.0, prompt_tokens, prompt_seconds, ..Default::default() };
        let mut costs = WorkerCosts::default();
        costs.observe(&WorkerStatus { steps, requests, ..WorkerStatus::default() }, Duration::ZERO);
        costs.observe_transfer(1000, Duration::from_millis(10));
        costs
    }

    /// Two workers that take 0.1 ms for a prompt token, and have neither a queue nor any of the prompt.
    fn pairing(tokens: usize, streams: usize) -> Pairing {
        let side = Side { costs: measured(0.1, 0), uncached_tokens: tokens, queued_tokens: 0 };
        Pairing { decode: side, prefill: side, streams, page_tokens: 16 }
    }

    fn reason(mut pairing: Pairing, change: impl FnOnce(&mut Pairing)) -> HandoffReason {
        change(&mut pairing);
        pairing.decide(HandoffPolicy::Auto).reason
    }

    #[test]
    fn an_idle_decode_worker_keeps_a_prompt_unless_prefill_is_faster_or_has_it_cached() {
        assert_eq!(reason(pairing(4000, 0), |_| {}), DecodeIsSooner);
        assert_eq!(reason(pairing(4000, 0), |it| it.prefill.costs = measured(0.05, 0)), PrefillIsSooner);
        assert_eq!(reason(pairing(4000, 0), |it| it.prefill.uncached_tokens = 100), PrefillIsSooner);
        assert_eq!(pairing(4000, 0).decide(HandoffPolicy::Always).reason, Forced);
    }

    #[test]
    fn a_long_prompt_never_lands_beside_a_stream_whatever_the_queue_and_the_rates() {
        for (queued_tokens, token_millis) in [(0, 0.1), (10_000_000, 0.1), (10_000_000, 0.0)] {
            let change = |it: &mut Pairing| {
                (it.decode.costs, it.prefill.costs) = (measured(token_millis, 1), measured(token_millis, 0));
                it.prefill.queued_tokens = queued_tokens;
            };
            assert_eq!(reason(pairing(257, 1), change), Streams);
        }
    }

    #[test]
    fn a_short_prompt_stays_while_it_saves_more_time_than_it_costs_the_streams() {
        assert_eq!(reason(pairing(40, 2), |_| {}), DecodeIsSooner);
        assert_eq!(reason(pairing(40, 20), |_| {}), Streams);
        assert_eq!(reason(pairing(40, 20), |it| it.prefill.queued_tokens = 4000), DecodeIsSooner);
        assert_eq!(reason(pairing(40, 2), |it| it.decode.queued_tokens = 80), Streams);
        assert_eq!(reason(pairing(16, 20), |_| {}), Cached);
    }

    #[test]
    fn a_lull_on_a_busy_decode_worker_draws_a_long_prompt_only_if_prefill_is_behind() {
        let lull = Pairing { decode: Side { costs: measured(0.1, 5), ..pairing(4000, 0).decode }, ..pairing(4000, 0) };
        assert_eq!(reason(lull, |_| {}), Streams);
        assert_eq!(reason(lull, |it| it.prefill.queued_tokens = 8000), DecodeIsSooner);
    }

    #[test]
    fn a_prompt_is_handed_off_until_a_hand_off_has_been_measured() {
        assert_eq!(reason(pairing(4000, 0), |it| it.decode.costs = WorkerCosts::default()), Unmeasured);
    }
}
