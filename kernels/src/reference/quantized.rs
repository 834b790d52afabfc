//! Products with integer weights. The inputs become 8-bit integers too, with a scale for each block of each row, so a row
//! never depends on its batch. A block's integer sums are exact in any order, and blocks are added from first to last.

use baton_program::{QUANTIZED_BLOCK, QuantizedRow, ROUNDER};

/// A block of operands as codes from -127 to 127, and their scale. The scale is NaN if any operand is not finite.
#[inline(always)]
#[allow(clippy::eq_op, reason = "the difference is 0 or NaN")]
pub fn quantize_inputs(operands: &[f32; QUANTIZED_BLOCK]) -> ([i8; QUANTIZED_BLOCK], f32) {
    let mut largest = 0;
    for x in operands {
        largest = x.abs().to_bits().max(largest);
    }
    let largest = f32::from_bits(largest);
    let inverse = if largest > 0.0 { 127.0 / largest } else { 0.0 };
    let mut codes = [0; QUANTIZED_BLOCK];
    for (code, x) in codes.iter_mut().zip(operands) {
        *code = x.mul_add(inverse, ROUNDER).to_bits() as i8;
    }
    (codes, largest * (1.0 / 127.0) + (largest - largest))
}

/// The blocks of a row of operands. Missing inputs count as zeros.
pub fn quantize_row(operands: &[f32]) -> Vec<([i8; QUANTIZED_BLOCK], f32)> {
    let padded = |block: &[f32]| std::array::from_fn(|at| block.get(at).copied().unwrap_or(0.0));
    operands.chunks(QUANTIZED_BLOCK).map(|block| quantize_inputs(&padded(block))).collect()
}

/// One output of a matrix product. A block has one or two groups, each with its own scale and offset.
pub fn integer_product(inputs: &[([i8; QUANTIZED_BLOCK], f32)], weights: &QuantizedRow) -> f32 {
    let (codes, group) = (weights.quantization().codes, weights.quantization().group());
    let weight = |code| i32::from(codes.integer(code).expect("the codes are integers"));
    let mut total = 0.0;
    for (block, (inputs, input_scale)) in inputs.iter().enumerate() {
        let (first, mut block_sum) = (block * QUANTIZED_BLOCK, 0.0);
        for (column, inputs) in (first..weights.codes.len()).step_by(group).zip(inputs.chunks(group)) {
            let dot: i32 =
                inputs.iter().zip(&weights.codes[column..]).map(|(&x, &code)| i32::from(x) * weight(code)).sum();
            block_sum = (dot as f32).mul_add(weights.scale(column), block_sum);
            if let Some(offset) = weights.offset(column) {
                block_sum = (inputs.iter().map(|&x| i32::from(x)).sum::<i32>() as f32).mul_add(offset, block_sum);
            }
        }
        total = block_sum.mul_add(*input_scale, total);
    }
    total
}
