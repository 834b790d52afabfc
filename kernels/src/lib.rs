//! Runs a [`Program`](baton_program::Program) on a device. The CPU, CUDA and the scalar reference are each a [`Backend`].
//!
//! The kernels are batch invariant. Each output element is a fixed sequence of operations that depends only on the
//! model, the tokens and the absolute position. Work is divided among outputs freely; a reduction is never divided by
//! anything known only at run time.

mod backend;
mod ceilings;
pub mod cpu;
pub mod cuda;
mod error;
mod host_memory;
mod loader;
pub mod reference;

pub use backend::{Backend, Capacity, LAYER_BLOCKS, LayersDone, ProcessGroup, StepDone};
pub use ceilings::Ceilings;
pub use error::BackendError;
pub use host_memory::HostMemory;
pub use loader::{Loader, Prepared};

/// Gives the CPU back end an image of its packed matrices, or `None` to have it pack them into its own memory.
pub type FindImage<'a> = dyn FnMut(cpu::Packer) -> Result<Option<cpu::Image>, BackendError> + 'a;
