//! The arithmetic of a forward pass, behind one [`Backend`] trait.
//!
//! Each output element is a fixed sequence of operations that depends only on the model, the tokens and the absolute
//! position. Work is divided among outputs freely; a reduction is never divided by anything known only at run time.

mod backend;
mod ceilings;
pub mod cpu;
pub mod cuda;
pub mod reference;
mod split;

pub use backend::*;
pub use ceilings::Ceilings;
pub use split::{SHARD_MULTIPLE, Split, SplitError};
