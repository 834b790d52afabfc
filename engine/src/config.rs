//! What an engine is started with, and why it may not start.

use std::net::SocketAddr;

use baton_checkpoint::CheckpointError;
use baton_kernels::BackendError;
use baton_kernels::cpu::Isa;

use crate::{CanaryMode, PeerConfig, Policies, TierConfig};

/// Where the forward pass runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    /// The best that the machine has.
    Auto,
    /// The CPU.
    Cpu,
    /// An NVIDIA GPU.
    Cuda,
}

/// How to use a GPU.
#[derive(Clone, Copy, Debug)]
pub struct GpuConfig {
    /// The first GPU that may be used.
    pub first: usize,
    /// This worker's number among those that share the GPUs from `first` on, and how many they are.
    pub seat: (usize, usize),
    /// The share of the GPU's memory for the weights and L1.
    pub memory_fraction: Option<f64>,
    /// Whether a token's bits must not depend on its batch.
    pub deterministic: bool,
    /// Whether decode steps are replayed as graphs.
    pub decode_graphs: bool,
    /// Whether short prefill steps are.
    pub prefill_graphs: bool,
}

/// A worker's settings. `None` leaves the choice to the device or the model.
#[derive(Clone, Debug)]
pub struct EngineConfig {
    /// Where to compute.
    pub device: Device,
    /// Compute threads on the CPU.
    pub threads: usize,
    /// Whether those may spin, which only helps when each has a core.
    pub spin: bool,
    /// The CPU's instruction set.
    pub isa: Option<Isa>,
    /// For a GPU.
    pub gpu: GpuConfig,
    /// The most tokens in a sequence; at most the model's own limit.
    pub context_length: usize,
    /// Tokens in a page.
    pub page_tokens: Option<usize>,
    /// The size of L1.
    pub pool_tokens: Option<usize>,
    /// The window group's pages, as a share of the full-attention group's.
    pub window_ratio: f64,
    /// L2 and L3.
    pub tiers: TierConfig,
    /// How it orders requests and keeps pages.
    pub policies: Policies,
    /// What is done about a cached page that has gone bad.
    pub canary: CanaryMode,
    /// Forward passes between two of the canary's sweeps; 0 is never.
    pub sweep_interval: u64,
    /// The most sequences that hold pages at once.
    pub max_running: Option<usize>,
    /// How many more may wait.
    pub max_queued: usize,
    /// The most prompt tokens in a step.
    pub chunk_tokens: Option<usize>,
    /// How many steps may be issued before the first has finished.
    pub steps_in_flight: Option<usize>,
    /// Whether peers may have prompts computed here.
    pub accepts_claims: bool,
    /// A prompt that lacks fewer tokens than this is computed here. The default is a page.
    pub min_handoff_tokens: Option<usize>,
    /// How it meets other workers.
    pub peers: PeerConfig,
}

/// Why an engine cannot start.
#[derive(Debug, thiserror::Error)]
pub enum EngineError {
    /// The model cannot be read.
    #[error(transparent)]
    Checkpoint(#[from] CheckpointError),
    /// The device cannot run it.
    #[error(transparent)]
    Backend(#[from] BackendError),
    /// The store can never work.
    #[error("--hicache-storage: {0}")]
    Storage(#[from] baton_storage::StorageError),
    /// The pool is too small to hold anything.
    #[error("--max-total-tokens {pool_tokens} is less than one page of {page_tokens} tokens")]
    EmptyPool {
        /// As asked.
        pool_tokens: usize,
        /// As asked.
        page_tokens: usize,
    },
    /// The weights leave no room for a page.
    #[error(
        "the weights take {weights_mib} MiB and leave no room for KV: the GPU has {total_mib} MiB, {free_mib} MiB of it \
         free, and --mem-fraction-static is {fraction:.2}"
    )]
    #[allow(missing_docs, reason = "the message says what the fields are")]
    NoRoomOnGpu { weights_mib: usize, total_mib: usize, free_mib: usize, fraction: f64 },
    /// A port cannot be bound.
    #[error("cannot listen on {address} for {purpose}: {cause}")]
    Listen {
        /// What the port is for.
        purpose: &'static str,
        /// As asked.
        address: SocketAddr,
        /// From the system.
        cause: std::io::Error,
    },
    /// The transport that was asked for cannot work here.
    #[error(transparent)]
    Transport(#[from] baton_transfer::StartError),
}
