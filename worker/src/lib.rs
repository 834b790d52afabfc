//! Joins an engine to the HTTP frontend: the flags and the wiring that both roles share.
//!
//! Both roles run the same engine and answer the same routes. A [`RoleSettings`] is all that differs.

mod cache;
mod events;
mod flags;
mod foreign;
mod gpu;
mod handoff;
mod live;
mod lora;
mod model;
mod process;
mod ranks;
mod role;
mod run;
mod service;
mod speculation;
mod throughput;
mod verify;
mod weight_cache;

pub use baton_daemon::{config_flag, parse_with_config};
pub use baton_engine::{HostMemory, check_lone_worker, die_with_parent, own_program};
pub use baton_server::{DEFAULT_BOOTSTRAP_PORT, Role};
pub use flags::WorkerFlags;
pub use foreign::ForeignFlags;
pub use model::{ModelFlags, QuantizationFlag};
pub use ranks::RankFlags;
pub use role::RoleSettings;
pub use run::run;
pub use speculation::SpeculationFlags;
pub use weight_cache::WeightCacheFlags;
