//! What the GPU can do at best: the driver's own copy, and cuBLAS on a large square product.

use half::bf16;

use super::driver::{Memory, Result, Stream};
use super::matmul::{Cublas, Matmul, Product};
use super::weights::{self, ROW_MULTIPLE};
use crate::ceilings::best_rate;
use crate::reference::sample::random;
use crate::{Ceilings, Dtype, Tensor};

/// Queued at once, so that the wait at their end counts for little.
const REPEATS: usize = 8;

pub(super) fn measure(stream: &Stream, bytes: usize) -> Result<Ceilings> {
    let rate = |amount: usize, work: &dyn Fn() -> Result<()>| {
        best_rate(REPEATS * amount, || (0..REPEATS).try_for_each(|_| work()).and_then(|()| stream.wait()))
    };
    let (from, to) = (stream.zeroed(bytes, "a benchmark")?, Memory::new(&stream.context, bytes, "a benchmark")?);
    let bytes_per_second = rate(2 * bytes, &|| stream.copy(to.address(), from.address(), bytes))?;

    // Zeros take less power, and so multiply faster than any real weights.
    let side = (bytes / 16).isqrt().next_multiple_of(ROW_MULTIPLE);
    let value = |at: usize| bf16::from_f32(random(0, 0, at as u32) as i16 as f32 / 32768.0).to_le_bytes();
    let values: Vec<_> = (0..side * side).map(value).collect();
    let tensor = Tensor { dtype: Dtype::Bf16, rows: side, columns: side, bytes: values.as_flattened() };
    let (matrix, input) = (weights::load_matrix(stream, &[tensor])?, weights::load_matrix(stream, &[tensor])?);
    let product =
        Product { matrix: &matrix, rows: side, input: input.memory.address(), output: to.address(), f32_output: false };
    let cublas = Matmul::Cublas(Cublas::new(&stream.context)?);
    let flops_per_second = rate(2 * side.pow(3), &|| cublas.multiply(stream, &product))?;
    Ok(Ceilings { flops_per_second, bytes_per_second })
}
