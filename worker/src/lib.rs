//! Joins an engine to the HTTP edge: the flags and the wiring that both roles share.
//!
//! Both roles run the same engine and answer the same routes. A [`RoleSettings`] is all that differs.

mod cache;
mod edge;
mod ending;
mod events;
mod flags;
mod gpu;
mod handoff;
mod logging;
mod model;
mod post;
mod process;
mod ranks;
mod run;
mod secret;
mod service;
mod sglang;
mod tenants;
mod throughput;
mod verify;

pub use baton_engine::{die_with_parent, own_program};
pub use baton_server::{DEFAULT_BOOTSTRAP_PORT, Role};
pub use edge::EdgeFlags;
pub use ending::Ending;
pub use flags::{WorkerFlags, parse_host, parse_seconds};
pub use logging::LogFlags;
pub use model::ModelFlags;
pub use ranks::RankFlags;
pub use run::{RoleSettings, run};
pub use secret::SecretFlags;
pub use sglang::SglangFlags;
