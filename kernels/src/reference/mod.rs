//! The CPU's numerics, written as plain scalar code. Every CPU path gives these bits.

mod arithmetic;
mod backend;
pub mod delta_rule;
mod fp8;
mod kv;
mod kv_codes;
mod latent;
pub mod moe;
mod quantized;
pub mod sample;
pub mod streams;

pub use self::arithmetic::*;
pub use self::backend::Reference;
pub use self::fp8::*;
pub(crate) use self::kv::{CODE_BYTES, RUN_TOKENS, code_flip};
pub use self::kv_codes::*;
pub use self::latent::*;
pub use self::quantized::*;
