//! Runs each rank as a process. Rank 0 shares the leader's process with the scheduler, and the other ranks are
//! followers. They start like this:
//!
//! ```text
//! follower  Hello::ToLeader  its rank, its version and the split
//! follower  Loaded           its weights are on its device; carries its settings
//! leader    Listeners        where each rank listens
//! ranks     Hello::ToPeer    one more connection between every two ranks, for the process group
//! follower  Pools            the pools that it has room for, now that its collectives have taken their memory
//! leader    Pools            the pool sizes for all ranks
//! follower  Ready
//! leader    Order ...        each follower answers with Report and Counters
//! leader    Shutdown
//! ```
//!
//! Both ends of a link send heartbeats from the start. No rank can be replaced, so when one is lost every process exits
//! at once, whatever its threads are waiting for.

mod children;
mod counters;
mod follower;
mod link;
mod listener;
mod rendezvous;
mod supervisor;

use std::time::Duration;

use baton_program::KvType;
use baton_transfer::Format;

pub use self::children::{RankSpawnArgs, die_with_parent, own_program};
pub use self::follower::Follower;
pub(crate) use self::rendezvous::Rendezvous;
pub(crate) use self::supervisor::RankSupervisor;
use crate::EngineConfig;
use crate::limits::Limits;

/// When one rank fails, those that wait for it fail too. The worker ends this long after the first failure, so that its
/// log has them all, and so the cause.
const FAILURE_GRACE: Duration = Duration::from_millis(300);

/// What ranks must agree on to run a step together. Only the first rank of a host has hashed the `weights`.
fn settings(config: &EngineConfig, limits: &Limits, numerics: &str, kv_type: KvType, weights: Option<&str>) -> Format {
    let facts = [
        ("role", if config.intake == crate::Intake::Claims { "prefill" } else { "decode" }.to_owned()),
        ("numerics", numerics.to_owned()),
        ("--context-length", config.context_length.to_string()),
        ("--kv-cache-dtype", kv_type.to_string()),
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

/// Parks a thread that has nothing left to do, because another thread will end the process.
fn park_until_exit() -> ! {
    loop {
        std::thread::park();
    }
}

/// Exits without running exit handlers, because a GPU driver's would wait for a collective that can never finish.
fn exit(is_success: bool) -> ! {
    baton_budget::stderr::drain();
    // SAFETY: it takes no pointers.
    unsafe { libc::_exit((!is_success).into()) }
}
