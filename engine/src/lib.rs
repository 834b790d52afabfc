//! Carries out the scheduler's decisions: loads the model, runs the ranks, and connects them to peers and to clients.
//!
//! - The `sched` thread owns the scheduler and takes no lock. The `rank` thread runs forward passes. Transfers have
//!   threads of their own, so aborts, probes and reads never wait for a forward pass.
//! - An [`Engine`] is the scheduler and rank 0. Every other rank is a process with a [`Follower`].
//! - Every thread sleeps when it has nothing to do.

mod config;
mod cores;
mod device;
mod drafter;
mod driver;
mod engine;
mod error;
#[cfg(debug_assertions)]
mod faults;
mod gpu;
mod limits;
mod loading;
mod memory;
mod output;
mod peers;
mod pools;
mod rank;
mod ranks;
mod step_times;
mod stores;
mod telemetry;
mod threads;
mod tiers;
mod watchdog;

pub use baton_batch::{AdapterId, WeightsId};
pub use baton_hicache::{Change, EvictionPolicy};
pub use baton_kernels::HostMemory;
pub use baton_kernels::cpu::Isa;
pub use baton_scheduler::{
    Adapter, CanaryMode, Catalog, Counters, Epoch, Intake, Loadable, Policies, PrefetchPolicy, PriorityPolicy,
    SchedulePolicy, Stats, VerifyReport, WritePolicy,
};
pub use baton_storage::Location;
pub use config::{Device, DraftConfig, DraftModel, EngineConfig, GpuConfig, RankConfig};
pub use device::check_fit;
pub use engine::{Answer, Engine, Loaded};
pub use error::EngineError;
pub use memory::check_lone_worker;
pub use peers::PeerConfig;
pub use rank::RankInfo;
pub use ranks::{Follower, RankSpawnArgs, die_with_parent, own_program};
pub use step_times::{StepTimes, step_times};
pub use telemetry::bytes_read;
pub use tiers::{HostSize, TierConfig};
pub use watchdog::Timeouts;
