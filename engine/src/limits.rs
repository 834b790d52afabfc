//! The sizes of pages, batches and queues that each kind of device runs with.

use baton_kernels::Capacity;
use baton_program::Split;

use crate::EngineConfig;

/// The sizes that a device runs with.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub page_tokens: usize,
    pub max_running: usize,
    pub chunk_tokens: usize,
    pub steps_in_flight: usize,
    /// Whether steps run on the cores that move pages between tiers.
    pub shares_cores: bool,
    /// About how many rows take as long as a step's reading of the weights.
    pub free_rows: usize,
}

/// A CPU gains nothing from planning ahead: the planning would run on the same cores.
pub(crate) const CPU_LIMITS: Limits = Limits {
    page_tokens: 16,
    max_running: 64,
    chunk_tokens: 512,
    steps_in_flight: 1,
    shares_cores: true,
    free_rows: 8,
};
pub(crate) const GPU_LIMITS: Limits = Limits {
    page_tokens: 16,
    max_running: 256,
    chunk_tokens: 4096,
    steps_in_flight: 2,
    shares_cores: false,
    free_rows: 64,
};

impl Limits {
    pub fn overridden_by(self, config: &EngineConfig, split: Split) -> Self {
        Self {
            page_tokens: config.page_tokens.unwrap_or(self.page_tokens),
            max_running: config.max_running.unwrap_or(self.max_running),
            chunk_tokens: config.chunk_tokens.unwrap_or(self.chunk_tokens).min(config.context_length),
            steps_in_flight: config.steps_in_flight.unwrap_or(self.steps_in_flight + split.pp - 1),
            ..self
        }
    }

    /// What the back end must have room for.
    pub fn capacity(&self, config: &EngineConfig) -> Capacity {
        let &Self { page_tokens, max_running, chunk_tokens, .. } = self;
        let max_context = config.context_length;
        Capacity { max_rows: chunk_tokens + max_running, max_chunks: max_running, max_context, page_tokens }
    }
}
