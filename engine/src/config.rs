//! The settings that an engine starts with.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use baton_kernels::cpu::Isa;
use baton_models::Model;
use baton_program::{Parallelism, Split};
use baton_transfer::Format;
use baton_weight_cache::WeightCache;

use crate::{CanaryMode, Intake, PeerConfig, Policies, TierConfig, Timeouts};

/// How long a probe, or a worker's shutdown, waits for L3.
pub(crate) const STORAGE_TIMEOUT: Duration = Duration::from_secs(2);

/// Where the forward pass runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Device {
    /// The best device that the machine has.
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
    /// The index of this worker's first rank among the ranks that share the GPUs from `first` on, and the number of
    /// those ranks.
    pub seat: (usize, usize),
    /// The share of the GPU's memory for the weights and L1.
    pub memory_fraction: Option<f64>,
    /// Whether a token's bits must not depend on its batch (batch invariance).
    pub deterministic: bool,
    /// Whether decode steps are replayed as CUDA graphs.
    pub decode_graphs: bool,
    /// Whether short prefill steps are replayed as CUDA graphs.
    pub prefill_graphs: bool,
}

/// How a worker is divided into ranks, and where those are.
#[derive(Clone, Copy, Debug)]
pub struct RankConfig {
    /// The tensor-parallel size: ranks in a pipeline stage.
    pub tp: usize,
    /// The pipeline-parallel size: the number of stages.
    pub pp: usize,
    /// The expert-parallel size: how many teams of a stage's ranks share out the experts.
    pub ep: usize,
    /// The number of hosts. Each has an equal run of consecutive ranks.
    pub nodes: usize,
    /// This host's index.
    pub node: usize,
    /// Where the leader listens for its ranks.
    pub address: SocketAddr,
    /// How long the ranks may take to connect to the leader.
    pub dist_timeout: Duration,
}

impl RankConfig {
    /// How many ranks each host has.
    pub fn local_ranks(&self) -> usize {
        self.tp * self.pp / self.nodes
    }

    /// The rank of the process that the user starts on this host.
    pub fn first_rank(&self) -> usize {
        self.node * self.local_ranks()
    }

    pub(crate) fn split(&self, rank: usize) -> Split {
        Split { tp: self.tp, pp: self.pp, rank }
    }

    /// What ranks must agree on before they can decode each other's messages.
    pub(crate) fn facts(&self) -> Format {
        let [tp, pp, ep, nodes] = [self.tp, self.pp, self.ep, self.nodes].map(|count| count.to_string());
        let version = env!("CARGO_PKG_VERSION");
        Format::new([
            ("version", version),
            ("--tp-size", &tp),
            ("--pp-size", &pp),
            ("--ep-size", &ep),
            ("--nnodes", &nodes),
        ])
    }
}

/// How a worker drafts tokens.
#[derive(Clone, Debug)]
pub struct DraftConfig {
    /// The most tokens in a draft. With 0 there is no speculation.
    pub max_draft: usize,
    /// Whether every draft is checked, even if that cannot pay.
    pub ignores_costs: bool,
    /// What drafts beside the request's own text and grammar.
    pub model: Option<DraftModel>,
}

/// A model that drafts. It runs on the first rank alone.
#[derive(Clone, Debug)]
pub enum DraftModel {
    /// A smaller model with the same tokens.
    Standalone(Arc<Model>),
    /// The served model's layer for multi-token prediction, which it must have. It needs a single pipeline stage.
    Mtp,
}

/// A worker's settings. `None` leaves the choice to the device or the model.
#[derive(Clone, Debug)]
pub struct EngineConfig {
    /// The model's folder on this host.
    pub folder: PathBuf,
    /// The `--quantization` that the model was opened with, and that later weights get too.
    pub quantization: Option<String>,
    /// The operator's name for its weights.
    pub weight_version: String,
    /// How the model is divided among ranks.
    pub ranks: RankConfig,
    /// How many workers on this host load the same model on the same kind of device, this one included.
    pub copies: usize,
    /// In how many ways those workers pack it.
    pub layouts: usize,
    /// Where workers on CPUs share their packed weights, if they do.
    pub weight_cache: Option<WeightCache>,
    /// Where to compute.
    pub device: Device,
    /// Each rank's compute threads on the CPU. By default their number follows what other workers leave of the cores.
    pub threads: Option<usize>,
    /// The file through which workers share the cores. The default is one for each user of a host.
    pub core_table: Option<PathBuf>,
    /// The CPU's instruction set.
    pub isa: Option<Isa>,
    /// Settings that apply only on a GPU.
    pub gpu: GpuConfig,
    /// The most tokens in a sequence; at most the model's own limit.
    pub context_length: usize,
    /// Tokens in a page.
    pub page_tokens: Option<usize>,
    /// The size of L1, in tokens.
    pub pool_tokens: Option<usize>,
    /// The window group's pages, as a share of the full-attention group's.
    pub window_ratio: Option<f64>,
    /// The bytes of the recurrent states' pool, for one byte of the full-attention groups'.
    pub snapshot_ratio: Option<f64>,
    /// Tokens between two snapshots of a long sequence's recurrent state.
    pub snapshot_interval: Option<usize>,
    /// L2 and L3.
    pub tiers: TierConfig,
    /// The policies for scheduling, eviction, prefetch and write-back.
    pub policies: Policies,
    /// What the canary does about a damaged cached page.
    pub canary: CanaryMode,
    /// Forward passes between two of the canary's sweeps; 0 is never.
    pub sweep_interval: u64,
    /// The most sequences that hold pages at once.
    pub max_running: Option<usize>,
    /// How many more requests may wait in the queue.
    pub max_queued: usize,
    /// The most prompt tokens in a step.
    pub chunk_tokens: Option<usize>,
    /// How many steps may be issued before the first has finished.
    pub steps_in_flight: Option<usize>,
    /// Speculative decoding.
    pub drafts: DraftConfig,
    /// Which requests the worker accepts from peers when it starts.
    pub intake: Intake,
    /// How long a step may make no progress.
    pub timeouts: Timeouts,
    /// A prompt that lacks fewer tokens than this is computed here. The default is a page.
    pub min_handoff_tokens: Option<usize>,
    /// The ports, transport and secret for talking to other workers.
    pub peers: PeerConfig,
}

impl EngineConfig {
    /// How the ranks of a stage divide their work. They add partial sums only where no bits are promised.
    pub(crate) fn parallelism(&self, uses_gpu: bool) -> Parallelism {
        Parallelism { ep: self.ranks.ep, all_reduces: uses_gpu && !self.gpu.deterministic }
    }
}
