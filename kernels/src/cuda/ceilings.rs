//! Measures the GPU's peak bandwidth with the driver's own copy, and its peak FLOP/s with cuBLAS on a large square
//! GEMM.

use super::driver::{DeviceMemory, Result, Stream};
use super::matmul::{Cublas, Epilogue, Gemm};
use super::weights::{Matrix, ROW_MULTIPLE};
use crate::Ceilings;
use crate::ceilings::best_rate;

/// This many calls are queued at once, so that the wait at their end counts for little.
const REPEATS: usize = 8;

pub(super) fn measure(stream: &Stream, bytes: usize) -> Result<Ceilings> {
    let rate = |amount: usize, work: &dyn Fn() -> Result<()>| {
        best_rate(REPEATS * amount, || (0..REPEATS).try_for_each(|_| work()).and_then(|()| stream.wait()))
    };
    let (from, to) = (stream.zeroed(bytes, "a benchmark")?, DeviceMemory::new(&stream.context, bytes, "a benchmark")?);
    let bytes_per_second = rate(2 * bytes, &|| stream.copy(to.address(), from.address(), bytes))?;

    // Zeros take less power, and so multiply faster than any real weights.
    let side = (bytes / 16).isqrt().next_multiple_of(ROW_MULTIPLE);
    let (matrix, input) = (Matrix::random(stream, side, side, 0)?, Matrix::random(stream, side, side, 1)?);
    let product = Gemm {
        matrix: &matrix,
        rows: side,
        input: input.memory.address(),
        output: to.address(),
        epilogue: Epilogue::Bf16,
    };
    let cublas = Cublas::new(&stream.context)?;
    let flops_per_second = rate(2 * side.pow(3), &|| cublas.multiply(stream, &product))?;
    Ok(Ceilings { flops_per_second, f32_flops_per_second: None, integer_ops_per_second: None, bytes_per_second })
}
