//! What an engine is started with, and why it may not start.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use baton_checkpoint::CheckpointError;
use baton_kernels::BackendError;
use baton_kernels::cpu::Isa;
use baton_transfer::Mismatch;

use crate::{CanaryMode, Intake, PeerConfig, Policies, RankConfig, TierConfig, Timeouts};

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
    /// The number of this worker's first rank among the ranks that share the GPUs from `first` on, and how many they are.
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
    /// Where the model is on this host.
    pub folder: PathBuf,
    /// How it is divided.
    pub ranks: RankConfig,
    /// Where to compute.
    pub device: Device,
    /// Each rank's compute threads on the CPU.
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
    pub window_ratio: Option<f64>,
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
    /// What peers may ask of it at first.
    pub intake: Intake,
    /// With steps that make no progress.
    pub patience: Timeouts,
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
    /// Another rank cannot be reached.
    #[error("cannot connect to rank {rank} at {address}: {cause}")]
    #[allow(missing_docs, reason = "the message says what the fields are")]
    Rank { rank: usize, address: SocketAddr, cause: std::io::Error },
    /// A rank never came.
    #[error("rank {rank}, of --node-rank {node}, did not connect to {address} within --dist-timeout ({patience:?})")]
    #[allow(missing_docs, reason = "the message says what the fields are")]
    Absent { rank: usize, node: usize, address: SocketAddr, patience: Duration },
    /// A rank has other weights or settings than the leader.
    #[error("rank {rank} differs from the leader in {}", .mismatch.differences())]
    #[allow(missing_docs, reason = "the message says what the fields are")]
    Unlike { rank: usize, mismatch: Mismatch },
    /// Two processes have the same number.
    #[error("two processes say that they are rank {0}; give each host its own --node-rank")]
    Twice(usize),
    /// The transport that was asked for cannot work here.
    #[error(transparent)]
    Transport(#[from] baton_transfer::StartError),
}
