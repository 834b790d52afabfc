//! What can go wrong in a back end.

use baton_program::{ProgramError, WeightError};

/// Why a back end cannot start or go on.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BackendError {
    /// The device cannot run this model, or is not there.
    #[error("{0}")]
    Unsupported(String),
    /// The weights, the buffers or the pool do not fit.
    #[error("out of memory: {0}")]
    OutOfMemory(String),
    /// The device failed. The worker cannot go on.
    #[error("{0}")]
    Device(String),
    /// A tensor cannot be read.
    #[error(transparent)]
    Weights(#[from] WeightError),
    /// The program fails its check.
    #[error(transparent)]
    Program(#[from] ProgramError),
}

pub(crate) fn bad_batch(cause: String) -> BackendError {
    BackendError::Device(format!("a batch cannot be run: {cause}"))
}
