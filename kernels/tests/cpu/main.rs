//! The CPU back end against the scalar reference, and the reference against exact arithmetic.

mod accuracy;
mod families;
mod model;
mod passes;
mod refusals;
mod rig;
mod sampling;
#[cfg(target_os = "linux")]
mod teams;
