//! The parts that families are composed from. Each adds its buffers, weights and operations to a program, and cuts
//! its matrices for the rank.

mod gqa;
mod linear;
mod mlp;
mod moe;
mod norm;
mod residual;

pub(crate) use gqa::{Gqa, Heads, QkNorm, default_scale, gqa};
pub(crate) use linear::Output;
pub(crate) use mlp::mlp;
pub(crate) use moe::{ExpertTensors, Moe, moe};
pub(crate) use norm::RmsNorm;
pub(crate) use residual::{EMBEDDING, HEAD, Residual};
