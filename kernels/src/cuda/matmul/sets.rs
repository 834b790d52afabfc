//! What products need that depends on the formats of one set of weights.

use std::sync::Mutex;

use baton_program::{Activation, Op, Program};

use super::expansion::Expansion;
use super::quantized::Quantized;
use crate::cuda::driver::Result;
use crate::cuda::gpu::Gpu;
use crate::cuda::weights::Matrix;

/// Makes each set's [`SetKernels`], on any thread.
pub(in crate::cuda) struct MatrixKernels {
    gpu: Gpu,
    has_wgmma: bool,
    has_cublas: bool,
    /// Every format so far. They are kept, since loading or unloading a module can stall the whole device.
    formats: Mutex<Quantized>,
}

impl MatrixKernels {
    pub(super) fn new(gpu: &Gpu, has_wgmma: bool, has_cublas: bool) -> Self {
        Self { gpu: gpu.clone(), has_wgmma, has_cublas, formats: Mutex::default() }
    }

    pub fn for_set(&self, program: &Program, matrices: &[Matrix], max_rows: usize) -> Result<SetKernels> {
        let quantized = {
            let mut formats = self.formats.lock().unwrap();
            formats.add_formats(&self.gpu, matrices)?;
            formats.clone()
        };
        // The output matrix is left out, since logits are made for few rows at a time.
        let ids = program.ops.iter().filter(|op| !matches!(op, Op::Sample { .. })).filter_map(Op::matrix);
        let expansion = self.has_cublas.then(|| Expansion::new(&self.gpu, ids.map(|id| &matrices[id.0]), max_rows));
        Ok(SetKernels { quantized, expansion: expansion.transpose()?.flatten(), has_wgmma: self.has_wgmma })
    }
}

/// The kernels for one set's packed matrices.
pub(in crate::cuda) struct SetKernels {
    pub quantized: Quantized,
    /// `None` in deterministic mode.
    expansion: Option<Expansion>,
    has_wgmma: bool,
}

impl SetKernels {
    /// Whether a product can apply `activation` itself. If this holds for some number of rows, it does for fewer.
    pub fn can_gate(&self, matrix: &Matrix, rows: usize, activation: Activation) -> bool {
        if matrix.segments.is_empty() {
            self.has_wgmma && !matches!(activation, Activation::Clamped { .. })
        } else {
            self.expansion_for(matrix, rows).is_none()
        }
    }

    pub(super) fn expansion_for(&self, matrix: &Matrix, rows: usize) -> Option<&Expansion> {
        self.expansion.as_ref().filter(|_| Expansion::suits(matrix, rows))
    }
}
