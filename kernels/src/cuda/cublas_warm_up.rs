//! Shows cuBLAS the products that steps will have. It loads a kernel when it first picks one, which takes time and memory.

use baton_program::{Op, Precision};

use super::buffers::SLAB_ROWS;
use super::driver::{DeviceMemory, Result, Stream};
use super::matmul::{Epilogue, Gemm};
use super::program::DeviceProgram;
use super::weight_set::WeightSet;

/// Runs each kind of product that the program gives to cuBLAS, at each of these numbers of rows.
pub(super) fn run(
    stream: &Stream,
    DeviceProgram { program, matmul, .. }: &DeviceProgram,
    weights: &WeightSet,
    all_rows: &[usize],
) -> Result<()> {
    let mut seen = Vec::new();
    for op in &program.ops {
        let Some(matrix) = op.matrix().map(|id| &weights.matrices[id.0]) else { continue };
        let epilogue_at = |rows| match *op {
            Op::GatedLinear { activation, .. } if weights.kernels.can_gate(matrix, rows, activation) => {
                Epilogue::Gated(activation)
            }
            Op::GatedLinear { output, .. } | Op::Linear { output, .. }
                if program.buffers[output.0].precision != Precision::Full =>
            {
                Epilogue::Bf16
            }
            _ => Epilogue::F32,
        };
        // Logits are made a slab at a time.
        let most_rows = if matches!(op, Op::Sample { .. }) { SLAB_ROWS } else { usize::MAX };
        for rows in all_rows.iter().map(|&rows| rows.min(most_rows)) {
            let (epilogue, segments) = (epilogue_at(rows), Vec::from_iter(matrix.segments.iter().map(|it| it.rows)));
            let kind = (rows, matrix.outputs, matrix.inputs, segments, epilogue);
            if matmul.cublas_for(&weights.kernels, matrix, rows, epilogue).is_none() || seen.contains(&kind) {
                continue;
            }
            seen.push(kind);
            let input = stream.zeroed(2 * rows * matrix.inputs, "cuBLAS's first calls")?;
            let output_bytes = epilogue.value_bytes() * rows * matrix.outputs;
            let output = DeviceMemory::new(&stream.context, output_bytes, "cuBLAS's first calls")?;
            let product = Gemm { matrix, rows, input: input.address(), output: output.address(), epilogue };
            matmul.multiply(stream, &weights.kernels, &product).and_then(|()| stream.wait())?;
        }
    }
    Ok(())
}
