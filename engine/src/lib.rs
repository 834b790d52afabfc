//! Carries out the scheduler's decisions: loads the model, runs the rank, and connects both to peers and to clients.
//!
//! - The `sched` thread owns the scheduler and takes no lock. The `rank` thread runs forward passes. Transfers have
//!   threads of their own, so aborts, probes and reads never wait for a forward pass.
//! - Every thread sleeps when it has nothing to do.

mod config;
mod device;
mod driver;
mod engine;
mod gpu;
mod model;
mod peers;
mod rank;
mod stores;
mod telemetry;
mod tiers;

pub use baton_hicache::{Change, Eviction};
pub use baton_kernels::cpu::Isa;
pub use baton_scheduler::{Admission, CanaryMode, Policies, Prefetch, Stats, Verdict, Write};
pub use baton_storage::Location;
pub use config::{Device, EngineConfig, EngineError, GpuConfig};
pub use engine::{Answer, Engine};
pub use peers::PeerConfig;
pub use tiers::{HostSize, TierConfig};
