//! The model families. Each is one file in `families/`, which composes `layers/` into a [`Program`](baton_program::Program).
//!
//! - A family names no device. Every back end runs the program that it builds.
//! - A model that would be computed wrongly is refused by name, before its weights are downloaded.
//! - A checkpoint's decoder has exactly the tensors that its program reads, or it is refused.
//! - The fingerprint covers the tensors and every setting of an operation. It does not cover how a family wires its
//!   operations, so a change to that needs new numerics.

mod architecture;
mod builder;
mod config;
mod families;
mod fingerprint;
mod layers;
mod lora;
mod model;
mod mtp;
mod quantization;
mod rope;

pub use architecture::Architecture;
pub use baton_program::RoutesGroup;
pub use config::Config;
pub use lora::Lora;
pub use model::{Model, locate, locate_architecture};
pub use mtp::Mtp;
pub use quantization::quantization_names;

type Result<T> = std::result::Result<T, baton_checkpoint::CheckpointError>;
