//! The parts that families are composed from. Each adds its buffers, weights and operations to a program, and cuts
//! its matrices for the rank.

mod delta_net;
mod gqa;
mod indexer;
mod linear;
mod mla;
mod mlp;
mod moe;
mod mtp;
mod norm;
mod per_layer;
mod residual;
mod streams;

pub(crate) use delta_net::{DeltaForm, DeltaNet, delta_net, recurrent_layers};
pub(crate) use gqa::{Gqa, Heads, KvSource, QkNorm, default_scale, gqa};
pub(crate) use indexer::Indexer;
pub(crate) use linear::Output;
pub(crate) use mla::{Mla, mla};
pub(crate) use mlp::{mlp, sized_mlp};
pub(crate) use moe::{ExpertTensors, GroupedDefaults, Moe, SharedExpert, experts, moe, route};
pub(crate) use mtp::hidden_input;
pub(crate) use norm::RmsNorm;
pub(crate) use per_layer::PerLayerInputs;
pub(crate) use residual::{EMBEDDING, HEAD, Residual};
pub(crate) use streams::Streams;
