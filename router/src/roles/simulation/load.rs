//! What a simulated worker's steps cost, and the requests that arrive.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::cluster::WORKERS;

/// A worker's costs in seconds, its limits, and the latency that its users accept.
#[derive(Clone, Copy)]
pub struct Machine {
    pub step: f64,
    pub prompt_token: f64,
    pub stream: f64,
    /// For each token that the step's streams attend to.
    pub context_token: f64,
    pub moved_token: f64,
    pub chunk_tokens: usize,
    pub max_running: usize,
    pub pool_tokens: usize,
    pub first_token_limit: f64,
    /// The limit on an answer's mean gap between tokens.
    pub token_gap_limit: f64,
}

/// Llama 3 8B on an H100: 40,000 prompt tokens a second, 5.4 ms a step for one answer and 16 ms for 256 short ones,
/// 128 KiB of KV a token, 3 TB/s of memory and a network of 25 GB/s.
pub const GPU: Machine = Machine {
    step: 5.4e-3,
    prompt_token: 25e-6,
    stream: 20e-6,
    context_token: 43e-9,
    moved_token: 5e-6,
    chunk_tokens: 4096,
    max_running: 256,
    pool_tokens: 420_000,
    first_token_limit: 2.0,
    token_gap_limit: 0.03,
};

/// A small model on a few cores, with the CPU's default limits.
pub const CPU: Machine = Machine {
    step: 6e-3,
    prompt_token: 400e-6,
    stream: 500e-6,
    context_token: 1e-6,
    moved_token: 10e-6,
    chunk_tokens: 512,
    max_running: 64,
    pool_tokens: 93_000,
    first_token_limit: 4.0,
    token_gap_limit: 0.08,
};

impl Machine {
    pub fn step_seconds(&self, prompt_tokens: usize, streams: usize, context_tokens: usize) -> f64 {
        self.step
            + self.prompt_token * prompt_tokens as f64
            + self.stream * streams as f64
            + self.context_token * context_tokens as f64
    }

    /// The workers' time that one request takes, if every step is full.
    fn seconds_for(&self, Shape { prompt_tokens, answer_tokens }: Shape) -> f64 {
        let streams = self.max_running.min(self.pool_tokens / (prompt_tokens + answer_tokens));
        let decode_step = self.step_seconds(0, streams, streams * (prompt_tokens + answer_tokens / 2));
        self.step_seconds(self.chunk_tokens, 0, 0) * prompt_tokens as f64 / self.chunk_tokens as f64
            + decode_step * answer_tokens as f64 / streams as f64
    }
}

/// The lengths of a request, or the mean lengths in a phase.
#[derive(Clone, Copy)]
pub struct Shape {
    pub prompt_tokens: usize,
    pub answer_tokens: usize,
}

#[derive(Clone, Copy)]
pub struct Arrival {
    pub at: f64,
    pub shape: Shape,
}

pub struct Scenario {
    pub machine: Machine,
    pub phases: &'static [Shape],
    pub phase_seconds: f64,
    /// Each phase's rate, as a share of what the workers could serve if their time were divided perfectly.
    pub utilization: f64,
    /// A client leaves if work on its prompt has not begun within this many times the limit on the first token.
    pub patience: f64,
}

impl Scenario {
    /// Each phase's requests: Poisson arrivals, with lengths spread evenly from half to one and a half times the mean.
    pub fn arrivals(&self, seed: u64) -> Vec<Vec<Arrival>> {
        let mut random = SmallRng::seed_from_u64(seed);
        let phase = |(number, &mean): (usize, &Shape)| {
            let rate = self.utilization * WORKERS as f64 / self.machine.seconds_for(mean);
            let mut at = number as f64 * self.phase_seconds;
            let end = at + self.phase_seconds;
            let next = || {
                at -= (1.0 - random.random::<f64>()).ln() / rate;
                let [prompt_tokens, answer_tokens] =
                    [mean.prompt_tokens, mean.answer_tokens].map(|mean| random.random_range(mean / 2..=mean * 3 / 2));
                (at < end).then_some(Arrival { at, shape: Shape { prompt_tokens, answer_tokens } })
            };
            std::iter::from_fn(next).collect()
        };
        self.phases.iter().enumerate().map(phase).collect()
    }
}
