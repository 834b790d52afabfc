//! A process a rank. Rank 0 lives with the scheduler, in the leader; the others follow it.
//!
//! ```text
//! rank    Knock::Lead        its number, its version and the split
//! rank    Loaded             its weights are on its device: its settings, and the pools that it has room for
//! leader  Plan               the pools of all, and where each rank listens
//! ranks   Knock::ProcessGroup        one more connection between every two, which the back ends get
//! rank    Ready
//! leader  Order ...          and each rank answers with Report and Counts
//! leader  End
//! ```
//!
//! Both ends of a link send heartbeats from its first moment. No rank can be replaced, so when one is lost every process
//! exits at once, whatever its threads are waiting for.

mod children;
mod counters;
mod crew;
mod door;
mod follower;
mod link;

use std::net::SocketAddr;
use std::time::Duration;

use baton_kernels::Split;
use baton_transfer::Format;
use serde::{Deserialize, Serialize};

pub use self::children::{Summons, die_with_parent, own_program};
pub(crate) use self::crew::Crew;
pub use self::follower::Follower;
use crate::EngineConfig;
use crate::limits::Limits;

/// When one rank fails, those that wait for it fail too. The worker ends this long after the first, to name the cause.
const GRACE: Duration = Duration::from_millis(300);

/// How a worker is divided into ranks, and where those are.
#[derive(Clone, Copy, Debug)]
pub struct RankConfig {
    /// Ranks in a stage.
    pub tp: usize,
    /// Stages.
    pub pp: usize,
    /// Hosts. Each has as many consecutive ranks as the others.
    pub nodes: usize,
    /// This host's number.
    pub node: usize,
    /// Where the leader listens for its ranks.
    pub address: SocketAddr,
    /// How long they may take to find each other.
    pub patience: Duration,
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

    /// What ranks must agree on to understand each other at all.
    fn facts(&self) -> Format {
        let [tp, pp, nodes] = [self.tp, self.pp, self.nodes].map(|count| count.to_string());
        let version = env!("CARGO_PKG_VERSION");
        Format::new([("version", version), ("--tp-size", &tp), ("--pp-size", &pp), ("--nnodes", &nodes)])
    }
}

/// One rank, for the operator.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RankInfo {
    /// Its host's number.
    pub node: usize,
    /// Its process on that host.
    pub pid: u32,
    /// What it computes on.
    pub device: String,
}

/// What ranks must agree on to run a step together. Only the first rank of a host has hashed the `weights`.
fn settings(config: &EngineConfig, limits: &Limits, numerics: &str, weights: Option<&str>) -> Format {
    let facts = [
        ("role", if config.intake == crate::Intake::Claims { "prefill" } else { "decode" }.to_owned()),
        ("numerics", numerics.to_owned()),
        ("--context-length", config.context_length.to_string()),
        ("--page-size", limits.page_tokens.to_string()),
        ("--max-running-requests", limits.max_running.to_string()),
        ("--chunked-prefill-size", limits.chunk_tokens.to_string()),
        ("--transport", config.peers.transport.only.map_or("auto", |kind| kind.name()).to_owned()),
        ("--hicache-storage", if config.tiers.storage.is_some() { "given" } else { "not given" }.to_owned()),
        ("--disable-decode-cuda-graph", (!config.gpu.decode_graphs).to_string()),
        ("--disable-prefill-cuda-graph", (!config.gpu.prefill_graphs).to_string()),
    ];
    let facts = facts.iter().map(|(name, value)| (*name, value.as_str()));
    Format::new(facts.chain(weights.map(|weights| ("weights", weights))))
}

/// For a thread that has nothing left to do, because another will end the process.
fn wait_for_the_end() -> ! {
    loop {
        std::thread::park();
    }
}

/// Runs no exit handler, because a GPU driver's would wait for a collective that can never finish.
fn exit(is_success: bool) -> ! {
    baton_budget::stderr::drain();
    // SAFETY: it takes no pointers.
    unsafe { libc::_exit((!is_success).into()) }
}
