//! What work costs on one worker, measured from its statuses and from the hand-offs to it. It has no clock of its own.

use std::time::Duration;

use baton_server::{StepTotals, WorkerStatus};

/// A measurement's weight halves in this time. A worker's speed changes with the length of its prompts, and with what
/// its neighbours on the host do.
const HALF_LIFE_SECONDS: f64 = 10.0;
/// Another worker's rate counts for as much as this many tokens of a worker's own.
const PRIOR_TOKENS: f64 = 256.0;
/// How long after it had several requests at once a worker is expected to have several again.
const SHARING_MEMORY: Duration = Duration::from_secs(10);

/// A mean that gives recent measurements more weight.
#[derive(Clone, Copy, Default)]
struct Rate {
    seconds_each: Option<f64>,
    /// How many units were measured, less what has faded.
    weight: f64,
}

impl Rate {
    fn add(&mut self, seconds: f64, units: f64) {
        if units > 0.0 {
            let earlier = self.seconds_each.unwrap_or(0.0) * self.weight;
            self.weight += units;
            self.seconds_each = Some((earlier + seconds) / self.weight);
        }
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct WorkerCosts {
    totals: StepTotals,
    prompt_token: Rate,
    decode_step: Rate,
    transferred_token: Rate,
    /// The mean time of a step since the status before.
    latest_step_seconds: f64,
    /// All the time that prompts have taken since the router first saw this worker.
    prompt_seconds: f64,
    has_status: bool,
    /// How much longer it counts as shared.
    shared_for: Duration,
}

impl WorkerCosts {
    /// Takes a healthy worker's status, which came `elapsed` after the one before.
    pub fn observe(&mut self, status: &WorkerStatus, elapsed: Duration) {
        let fade = 0.5_f64.powf(elapsed.as_secs_f64() / HALF_LIFE_SECONDS);
        for rate in [&mut self.prompt_token, &mut self.decode_step, &mut self.transferred_token] {
            rate.weight *= fade;
        }
        self.shared_for = if status.requests > 1 { SHARING_MEMORY } else { self.shared_for.saturating_sub(elapsed) };
        let (old, new) = (std::mem::replace(&mut self.totals, status.steps), status.steps);
        // A count falls when the worker restarts, or when one poll overtakes another.
        if new.decode_steps < old.decode_steps || new.prompt_tokens < old.prompt_tokens {
            return;
        }
        let (steps, seconds) = ((new.decode_steps - old.decode_steps) as f64, new.decode_seconds - old.decode_seconds);
        self.decode_step.add(seconds, steps);
        if steps > 0.0 {
            self.latest_step_seconds = seconds / steps;
        }
        // A mixed step would have taken a decode step's time without its prompts.
        let for_answers = new.mixed_steps.saturating_sub(old.mixed_steps) as f64 * self.decode_step_seconds();
        let for_prompts = (new.prompt_seconds - old.prompt_seconds - for_answers).max(0.0);
        self.prompt_token.add(for_prompts, (new.prompt_tokens - old.prompt_tokens) as f64);
        if std::mem::replace(&mut self.has_status, true) {
            self.prompt_seconds += for_prompts;
        }
    }

    /// Takes a hand-off to this worker, whose last pages came `tail` after the prefill worker had computed them.
    pub fn observe_transfer(&mut self, tokens: usize, tail: Duration) {
        self.transferred_token.add(tail.as_secs_f64(), tokens as f64);
    }

    /// The time for one token of a prompt. Where this worker has computed few tokens lately, it is taken to be about as
    /// fast as `other`, so that one slow measurement does not keep prompts from it for ever.
    pub fn prompt_token_seconds(&self, other: &Self) -> Option<f64> {
        let mut rate = self.prompt_token;
        other.prompt_token.seconds_each.inspect(|each| rate.add(each * PRIOR_TOKENS, PRIOR_TOKENS));
        rate.seconds_each
    }

    /// The gap between two tokens of its answers, or 0 if it has generated none.
    pub fn decode_step_seconds(&self) -> f64 {
        self.decode_step.seconds_each.unwrap_or(0.0)
    }

    /// The share of its latest steps' time that does not grow with their batch.
    pub fn fixed_share_of_step(&self) -> f64 {
        let (shortest, latest) = (self.totals.shortest_step_seconds, self.latest_step_seconds);
        if shortest < latest { shortest / latest } else { 1.0 }
    }

    /// What a hand-off's transfer adds to the time to the first token, for each token that moves.
    pub fn transferred_token_seconds(&self) -> Option<f64> {
        self.transferred_token.seconds_each
    }

    /// The time that it has spent on prompts, up to its latest status.
    pub fn prompt_seconds(&self) -> f64 {
        self.prompt_seconds + self.totals.unfinished_prompt_seconds
    }

    /// Whether it has lately had several requests at once.
    pub fn is_shared(&self) -> bool {
        !self.shared_for.is_zero()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn prompts(prompt_tokens: u64, prompt_seconds: f64) -> WorkerStatus {
        WorkerStatus { steps: StepTotals { prompt_tokens, prompt_seconds, ..Default::default() }, ..Default::default() }
    }

    fn millis(costs: &WorkerCosts, other: &WorkerCosts) -> f64 {
        (costs.prompt_token_seconds(other).unwrap() * 1e4).round() / 10.0
    }

    #[test]
    fn the_answers_in_a_mixed_step_are_not_charged_to_its_prompt() {
        let mut status = prompts(1000, 1.5);
        status.steps = StepTotals { decode_steps: 10, decode_seconds: 1.0, mixed_steps: 5, ..status.steps };
        let mut costs = WorkerCosts::default();
        costs.observe(&status, SECOND);
        assert_eq!((costs.decode_step_seconds(), millis(&costs, &costs)), (0.1, 1.0));
    }

    #[test]
    fn a_rate_follows_a_change_of_speed_and_survives_a_restart() {
        let mut costs = WorkerCosts::default();
        costs.observe(&prompts(1000, 1.0), SECOND);
        (1..=60).for_each(|at| costs.observe(&prompts(1000 + 500 * at, 1.0 + at as f64), SECOND));
        costs.observe(&prompts(0, 0.0), SECOND);
        assert_eq!((millis(&costs, &costs), costs.prompt_seconds()), (2.0, 60.0));
    }

    #[test]
    fn an_old_measurement_gives_way_to_another_workers() {
        let (mut cold, mut other) = (WorkerCosts::default(), WorkerCosts::default());
        cold.observe(&prompts(100_000, 900.0), SECOND);
        other.observe(&prompts(1000, 1.0), SECOND);
        assert_eq!(millis(&cold, &other), 9.0);
        cold.observe(&prompts(100_000, 900.0), 200 * SECOND);
        assert_eq!(millis(&cold, &other), 1.0);
    }
}
