//! The CPU back end against the scalar reference, and the reference against exact arithmetic.

mod accuracy;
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
mod sampling;
