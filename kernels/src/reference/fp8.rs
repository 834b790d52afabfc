//! Products with FP8 weights. The codes are multiplied exactly as they are, and a scale is applied to each run of inputs
//! that shares it.

use baton_program::{Factor, Quantization, QuantizedRow, fp8_e4m3};

use super::arithmetic::product;

/// A code's bits are those of an f16 that is this many times smaller, even if it is subnormal. Products take that f16.
pub const FP8_PER_F16: f32 = 256.0;

/// Inputs in a run: the most that never straddle two scales.
pub fn fp8_run(quantization: Quantization) -> usize {
    fn divisor(a: usize, b: usize) -> usize {
        if b == 0 { a } else { divisor(b, a % b) }
    }
    let spans = quantization.factors().into_iter().flatten().map(|factor| factor.span);
    spans.filter(|&span| span != Factor::ROW).reduce(divisor).unwrap_or(Factor::ROW)
}

/// One output of a matrix product, whose inputs are operands. Each run is a [`product`] of its own.
pub fn fp8_product(inputs: &[f32], weights: &QuantizedRow) -> f32 {
    let run = fp8_run(weights.quantization());
    let runs = inputs.chunks(run).zip(weights.codes.chunks(run)).enumerate();
    runs.fold(0.0, |total, (index, (inputs, codes))| {
        let halves: Vec<f32> = codes.iter().map(|&code| fp8_e4m3(code) / FP8_PER_F16).collect();
        product(inputs, &halves).mul_add(weights.scale(index * run) * FP8_PER_F16, total)
    })
}
