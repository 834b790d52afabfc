//! The sizes of a kernel that is built on gemm.cuh.

use std::ffi::CStr;
use std::sync::Arc;

use crate::cuda::driver::{Kernel, Module, Result};

/// All tilings give the same bits.
#[derive(Clone, Copy)]
pub(in crate::cuda) struct Tiling {
    pub name: &'static CStr,
    pub rows: usize,
    /// Rows of weights.
    pub columns: usize,
    /// Inputs that a block holds for each row and column, over all its stages.
    pub depth: usize,
    pub threads: usize,
}

impl Tiling {
    pub fn kernel(&self, module: &Arc<Module>) -> Result<Kernel> {
        module.kernel(self.name, self.threads, 2 * (self.rows + self.columns) * self.depth)
    }
}
