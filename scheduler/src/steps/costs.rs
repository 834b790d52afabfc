//! What a draft token costs, from the measured times of steps.
//!
//! Times are in *plain steps*: the time of a step that has the same answers, and no drafts.

/// A draft token must be expected to save this much more time than it takes.
const MARGIN: f32 = 1.2;
/// Before any is measured, a row's cost is known as well as if drafts had added this much to a step.
const PRIOR_WEIGHT: f32 = 0.5;
/// What a step leaves of the measurements before it: if it is one itself, and if not. So with no drafts the estimate
/// returns to the prior, and drafts are tried again.
const DECAYS: (f32, f32) = (0.98, 0.997);
/// The weight of the latest step in the speedup.
const SPEEDUP_WEIGHT: f32 = 0.1;
/// A measurement is cut off at this many times the prior, plus half a step, because another process may have run meanwhile.
const MAX_SURPRISE: f32 = 4.0;
const MIN_FACTOR: f32 = 0.1;

/// A step that had no prompt in it.
#[derive(Clone, Copy)]
pub(super) struct DecodeStep {
    pub answers: usize,
    /// Its rows beyond one for each answer.
    pub extra_rows: usize,
    /// The tokens that the answers got.
    pub tokens: usize,
    pub seconds: f32,
}

/// How much longer steps were for having more rows than their neighbours, and how much longer the prior expected.
#[derive(Clone, Copy, Default)]
struct Evidence {
    measured: f32,
    expected: f32,
}

pub(super) struct StepCosts {
    free_rows: usize,
    /// By the logarithm of the number of answers.
    evidence: [Evidence; usize::BITS as usize],
    last: Option<DecodeStep>,
    /// The time that the draft model has taken since the last step.
    drafting_seconds: f32,
    /// Moving means of the tokens that a step gives an answer, and of its time with its drafting.
    tokens: f32,
    time: f32,
}

impl StepCosts {
    pub fn new(free_rows: usize) -> Self {
        Self {
            free_rows,
            evidence: [Evidence::default(); _],
            last: None,
            drafting_seconds: 0.0,
            tokens: 1.0,
            time: 1.0,
        }
    }

    fn expected_row_cost(&self, answers: usize) -> f32 {
        1.0 / (answers + self.free_rows) as f32
    }

    /// What one more row adds to a step of so many `answers`.
    fn row_cost(&self, answers: usize) -> f32 {
        let Evidence { measured, expected } = self.evidence[answers.ilog2() as usize];
        self.expected_row_cost(answers) * ((measured + PRIOR_WEIGHT) / (expected + PRIOR_WEIGHT)).max(MIN_FACTOR)
    }

    fn plain_seconds(&self, step: DecodeStep) -> f32 {
        step.seconds / (1.0 + self.row_cost(step.answers) * step.extra_rows as f32)
    }

    /// `seconds` in plain steps, once a step has been timed.
    pub fn in_steps(&self, seconds: f32) -> Option<f32> {
        self.last.map(|last| seconds / self.plain_seconds(last))
    }

    /// The tokens that an answer loses by waiting for `time`.
    pub fn tokens_lost(&self, time: f32) -> f32 {
        MARGIN * time * (self.tokens / self.time).max(1.0)
    }

    /// The tokens that so many `answers` lose to one more row. A draft token pays if it has a greater chance than this.
    pub fn row_price(&self, answers: usize) -> f32 {
        self.tokens_lost(self.row_cost(answers)) * answers as f32
    }

    pub fn record_drafting(&mut self, seconds: f32) {
        self.drafting_seconds += seconds;
    }

    /// Only neighbouring steps are compared, so that neither a growing context nor a busy host is taken for a row's cost.
    pub fn record(&mut self, step: DecodeStep) {
        let drafting_seconds = std::mem::take(&mut self.drafting_seconds);
        if step.seconds == 0.0 {
            return;
        }
        let last = self.last.replace(step).filter(|last| last.answers == step.answers).unwrap_or(step);
        let (fewer, more) = if last.extra_rows < step.extra_rows { (last, step) } else { (step, last) };
        let expected = self.expected_row_cost(step.answers) * (more.extra_rows - fewer.extra_rows) as f32;
        let most = if expected > 0.0 { MAX_SURPRISE * expected + 0.5 } else { 0.0 };
        let measured = ((more.seconds - fewer.seconds) / self.plain_seconds(fewer)).clamp(-most, most);
        let decay = if expected > 0.0 { DECAYS.0 } else { DECAYS.1 };
        let old = &mut self.evidence[step.answers.ilog2() as usize];
        *old = Evidence { measured: old.measured * decay + measured, expected: old.expected * decay + expected };

        let time = (step.seconds + drafting_seconds) / self.plain_seconds(step);
        self.time += SPEEDUP_WEIGHT * (time - self.time);
        self.tokens += SPEEDUP_WEIGHT * (step.tokens as f32 / step.answers as f32 - self.tokens);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After steps whose rows each add `cost`, on a host that slows down and has hiccups.
    fn costs_after(cost: f32) -> StepCosts {
        let mut costs = StepCosts::new(8);
        for step in 0..400 {
            let (extra_rows, hiccup) = (step * 7 % 5, if step % 97 == 0 { 30.0 } else { 1.0 });
            let seconds = (1.0 + step as f32 / 200.0) * (1.0 + cost * extra_rows as f32) * hiccup;
            costs.record(DecodeStep { answers: 1, extra_rows, tokens: 1, seconds });
        }
        costs
    }

    #[test]
    fn a_rows_cost_is_measured_through_drift_and_hiccups() {
        for cost in [0.03, 0.1, 0.4] {
            let found = costs_after(cost).row_cost(1);
            assert!((found - cost).abs() < 0.02 + cost / 8.0, "{found} for {cost}");
        }
    }

    #[test]
    fn drafts_that_cost_too_much_are_tried_again_in_time() {
        let mut costs = costs_after(0.45);
        let before = costs.row_price(1);
        (0..3000).for_each(|_| costs.record(DecodeStep { answers: 1, extra_rows: 0, tokens: 1, seconds: 1.0 }));
        assert!(before > 0.45 && costs.row_price(1) < 0.15 && costs.row_price(64) > 1.0);
    }
}
