//! The parts that families are composed from. Each adds its buffers, weights and operations to a program, and cuts
//! its matrices for the rank.

mod gqa;
mod indexer;
mod linear;
mod mla;
mod mlp;
mod moe;
mod norm;
mod residual;

pub(crate) use gqa::{Gqa, Heads, QkNorm, default_scale, gqa};
pub(crate) use indexer::Indexer;
pub(crate) use linear::Output;
pub(crate) use mla::{Mla, mla};
pub(crate) use mlp::mlp;
pub(crate) use moe::{ExpertTensors, GroupedDefaults, Moe, moe};
pub(crate) use norm::RmsNorm;
pub(crate) use residual::{EMBEDDING, HEAD, Residual};
