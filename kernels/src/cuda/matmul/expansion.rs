//! Products of many rows with a packed matrix: it is expanded to bf16 a piece at a time, and cuBLAS multiplies.

use super::quantized::{EXPAND_WARPS, Quantized};
use super::{Cublas, Gemm};
use crate::cuda::driver::{DeviceMemory, Result, Stream};
use crate::cuda::gpu::Gpu;
use crate::cuda::packing::{SLAB, STRIP};
use crate::cuda::weights::{Matrix, ROW_MULTIPLE};

/// Up to this many rows, writing a matrix out and reading it back should cost more than cuBLAS saves.
const MOST_UNEXPANDED_ROWS: usize = 256;
const MOST_SCRATCH_BYTES: usize = 128 << 20;

pub(super) struct Expansion {
    scratch: DeviceMemory,
}

impl Expansion {
    /// `None` if it suits none of `matrices` in a step of `max_rows`. The scratch buffer is no larger than the largest of them.
    pub fn new<'a>(gpu: &Gpu, matrices: impl Iterator<Item = &'a Matrix>, max_rows: usize) -> Result<Option<Self>> {
        let wanted = |matrix: &Matrix| matrix.memory.bytes.min(MOST_SCRATCH_BYTES).max(strip_bytes(matrix));
        let bytes = matrices.filter(|matrix| Self::suits(matrix, max_rows)).map(wanted).max();
        let scratch = bytes.map(|bytes| DeviceMemory::new(&gpu.context, bytes, "expanded weights")).transpose()?;
        Ok(scratch.map(|scratch| Self { scratch }))
    }

    /// cuBLAS is fast only on aligned columns.
    pub fn suits(matrix: &Matrix, rows: usize) -> bool {
        rows > MOST_UNEXPANDED_ROWS
            && !matrix.segments.is_empty()
            && matrix.segments.iter().all(|segment| segment.first.is_multiple_of(ROW_MULTIPLE))
    }

    /// Of a gated matrix, it gives the gates and then the ups.
    pub fn multiply(&self, stream: &Stream, kernels: &Quantized, cublas: &Cublas, product: &Gemm<'_>) -> Result<()> {
        let (matrix, scratch) = (product.matrix, self.scratch.address());
        let halves = if matrix.interleaves_gates { 2 } else { 1 };
        for segment in matrix.segments.iter().filter(|segment| segment.rows > 0) {
            let (strips, outputs) = (segment.rows.div_ceil(STRIP), segment.rows / halves);
            let piece_strips = strips.div_ceil(strips.div_ceil(self.scratch.bytes / strip_bytes(matrix)));
            for first in (0..strips).step_by(piece_strips) {
                let count = piece_strips.min(strips - first);
                let [first_strip, inputs, is_gated] = [first, matrix.inputs, halves - 1].map(|x| x as u32);
                kernels.of(segment.packing).expand.launch(
                    stream,
                    (count, matrix.inputs.div_ceil(EXPAND_WARPS * SLAB)),
                    [&segment.address, &first_strip, &inputs, &is_gated, &scratch],
                )?;
                for half in 0..halves {
                    let column = |strip: usize| segment.first + half * outputs + outputs.min(strip * STRIP / halves);
                    let weights = scratch.plus(half * count * strip_bytes(matrix) / 2);
                    cublas.multiply_part(stream, product, weights, column(first)..column(first + count))?;
                }
            }
        }
        Ok(())
    }
}

/// Of one strip, as bf16.
fn strip_bytes(matrix: &Matrix) -> usize {
    2 * STRIP * matrix.inputs
}
