//! The CPU back end against the scalar reference, and the reference against exact arithmetic.

mod accuracy;
#[cfg(target_os = "linux")]
mod adapters;
mod checkpoints;
#[path = "../common/mod.rs"]
mod common;
mod families;
mod images;
mod kv_types;
mod latent;
mod passes;
mod quantized;
#[cfg(target_os = "linux")]
mod ranks;
mod recurrence;
mod refusals;
mod rig;
#[cfg(target_os = "linux")]
mod routes;
mod sampling;
#[cfg(target_os = "linux")]
mod weights;
