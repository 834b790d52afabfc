//! Quantizes floats as they are loaded, for `--quantization`.
//!
//! A row depends on nothing but its own weights, and every sum has a fixed order. So the codes are the same on any machine
//! and under any split. A weight that is not finite makes its scale so too. A change to any code needs a new `REVISION`,
//! and so does a change to which matrices are quantized, or how widely.

use half::f16;

use crate::{
    Codes, Dtype, Factor, FactorType, QUANTIZED_BLOCK, Quantization, QuantizedRow, ROUNDER, Tensor, WeightFormat,
};

const REVISION: usize = 1;
const LARGEST_FP8: f32 = 448.0;

/// The values of four-bit codes, closest together where weights are most common. GGUF's IQ4 types have the same.
pub const NONLINEAR_VALUES: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// Where the search for a block's scale tries to put the weight of the largest magnitude: near the ends of the table.
const TARGETS: [f32; 4] = [-135.0, -127.0, -119.0, 113.0];

/// The code that is nearest to each `i8`, and its value.
static NEAREST: ([u8; 256], [f32; 256]) = {
    let (mut codes, mut values, mut code, mut wanted) = ([0; 256], [0.0; 256], 0, -128);
    while wanted < 128 {
        if code < 15 && 2 * wanted > NONLINEAR_VALUES[code] as i32 + NONLINEAR_VALUES[code + 1] as i32 {
            code += 1;
        }
        codes[wanted as u8 as usize] = code as u8;
        values[wanted as u8 as usize] = NONLINEAR_VALUES[code] as f32;
        wanted += 1;
    }
    (codes, values)
};

type Block = [f32; QUANTIZED_BLOCK];

/// A way to quantize floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quantizer {
    /// Eight-bit integers, with a scale for each block.
    Int8,
    /// The same with six bits.
    Int6,
    /// Four-bit codes of [`NONLINEAR_VALUES`], with a scale for each block.
    Int4,
    /// FP8 E4M3, with a scale for each row.
    Fp8,
}

impl Quantizer {
    /// Those that `--quantization` takes.
    pub const NAMED: [Self; 3] = [Self::Int8, Self::Int4, Self::Fp8];

    /// The one that `--quantization` calls `name`.
    pub fn named(name: &str) -> Option<Self> {
        Self::NAMED.into_iter().find(|quantizer| quantizer.quantization().name == name)
    }

    /// What it makes.
    pub fn quantization(self) -> Quantization {
        let of_block = Factor { span: QUANTIZED_BLOCK, kind: FactorType::F16 };
        let (name, codes, scale) = match self {
            Self::Int8 => ("int8", Codes::Integer { bits: 8, zero: 128 }, of_block),
            Self::Int6 => ("int6", Codes::Integer { bits: 6, zero: 32 }, of_block),
            Self::Int4 => ("int4", Codes::Table(NONLINEAR_VALUES), of_block),
            Self::Fp8 => ("fp8", Codes::Fp8, Factor { span: Factor::ROW, kind: FactorType::F32 }),
        };
        Quantization { name, codes, scale: (scale, None), offset: None }
    }

    /// What goes with it for embeddings and the head, whose errors reach every logit.
    pub(crate) fn for_vocabulary(self) -> Self {
        match self {
            Self::Int8 | Self::Fp8 => Self::Int8,
            Self::Int6 | Self::Int4 => Self::Int6,
        }
    }

    /// What a fingerprint calls it.
    pub fn identity(self) -> String {
        format!("{} {REVISION}", self.quantization().name)
    }

    /// The matrix `weights`, whose rows are quantized as they are read. One that is quantized already stays as it is.
    pub fn apply(self, weights: Tensor) -> Tensor {
        if weights.format().quantization().is_some() {
            return weights;
        }
        let shape = [weights.rows(), weights.columns()];
        Tensor::quantized(self.quantization(), shape, move |row: usize, into: &mut QuantizedRow| {
            self.quantize_row(&padded_row(&weights, row), into);
        })
    }

    fn quantize_row(self, weights: &[f32], into: &mut QuantizedRow) {
        let quantize_block = match self {
            Self::Int8 => int8_block,
            Self::Int6 => int6_block,
            Self::Int4 => int4_block,
            Self::Fp8 => return into.factors[0][0] = fp8_row(weights, &mut into.codes),
        };
        let outputs = into.codes.chunks_mut(QUANTIZED_BLOCK).zip(&mut into.factors[0]);
        for (block, (codes, scale)) in weights.as_chunks().0.iter().zip(outputs) {
            let all_codes;
            (all_codes, *scale) = quantize_block(block);
            codes.copy_from_slice(&all_codes[..codes.len()]);
        }
    }
}

/// A row of floats, and zeros to the end of its last block.
fn padded_row(weights: &Tensor, row: usize) -> Vec<f32> {
    let (row, padded) = (weights.slice(row..row + 1), weights.columns().next_multiple_of(QUANTIZED_BLOCK));
    let mut values = Vec::with_capacity(padded);
    match row.format() {
        // Naming the usual type lets the compiler vectorise the loop.
        WeightFormat::Float(Dtype::Bf16) => values.extend(Dtype::Bf16.decode(&row.bytes_as(Dtype::Bf16))),
        _ => values.extend(row.values()),
    }
    values.resize(padded, 0.0);
    values
}

/// It is NaN if any of `weights` is.
#[inline]
fn largest_magnitude(weights: &[f32]) -> f32 {
    f32::from_bits(weights.iter().map(|weight| weight.abs().to_bits()).fold(0, u32::max))
}

/// The weight of the largest magnitude.
#[inline]
fn extreme(block: &Block) -> f32 {
    let largest = largest_magnitude(block);
    if block.contains(&largest) { largest } else { -largest }
}

/// 0 for a number that is too small to have one.
#[inline]
fn reciprocal(number: f32) -> f32 {
    if number.abs() > 1e-30 { 1.0 / number } else { 0.0 }
}

/// Each weight times `factor`, as the bits of the nearest integer from -127 to 127.
#[inline]
fn rounded(block: &Block, factor: f32) -> [u8; QUANTIZED_BLOCK] {
    let mut integers = [0; QUANTIZED_BLOCK];
    for (integer, weight) in integers.iter_mut().zip(block) {
        *integer = ((weight * factor).clamp(-127.0, 127.0) + ROUNDER).to_bits() as u8;
    }
    integers
}

fn int8_block(block: &Block) -> ([u8; QUANTIZED_BLOCK], f32) {
    let scale = f16::from_f32(largest_magnitude(block) / 127.0).to_f32();
    (rounded(block, reciprocal(scale)).map(|integer| integer ^ 0x80), scale)
}

/// There is one more negative value than there are positive ones, and the extreme weight gets it.
fn int6_block(block: &Block) -> ([u8; QUANTIZED_BLOCK], f32) {
    let scale = f16::from_f32(extreme(block) / -32.0).to_f32();
    (rounded(block, reciprocal(scale)).map(|integer| ((integer as i8).clamp(-32, 31) + 32) as u8), scale)
}

/// Each target gives a set of codes, and least squares gives their scale. The set with the least error wins.
fn int4_block(block: &Block) -> ([u8; QUANTIZED_BLOCK], f32) {
    let extreme = extreme(block);
    let (mut best_fit, mut scale) = (0.0, extreme / -127.0);
    for target in TARGETS {
        let values = rounded(block, target * reciprocal(extreme)).map(|integer| NEAREST.1[usize::from(integer)]);
        let (product, norm) = (dot(&values, block), dot(&values, &values));
        let fit = product * (product / norm);
        if fit > best_fit {
            (best_fit, scale) = (fit, product / norm);
        }
    }
    let scale = f16::from_f32(scale).to_f32();
    (rounded(block, reciprocal(scale)).map(|integer| NEAREST.0[usize::from(integer)]), scale)
}

#[inline]
fn dot(left: &Block, right: &Block) -> f32 {
    let mut sums = [0.0; 4];
    for (left, right) in left.as_chunks::<4>().0.iter().zip(right.as_chunks::<4>().0) {
        sums = std::array::from_fn(|lane| sums[lane] + left[lane] * right[lane]);
    }
    (sums[0] + sums[2]) + (sums[1] + sums[3])
}

/// Fills `codes`, and gives their scale.
fn fp8_row(weights: &[f32], codes: &mut [u8]) -> f32 {
    let scale = largest_magnitude(weights) / LARGEST_FP8;
    let inverse = reciprocal(scale);
    codes.iter_mut().zip(weights).for_each(|(code, weight)| *code = nearest_fp8(weight * inverse));
    scale
}

/// The bits of the nearest FP8 E4M3 float, ties to even. It is never a NaN.
#[inline]
fn nearest_fp8(value: f32) -> u8 {
    let (size, sign) = (value.abs().min(LARGEST_FP8), (value.to_bits() >> 24) as u8 & 0x80);
    let bits = size.to_bits();
    // E4M3 keeps 3 of the 23 bits of the fraction, and its exponent's bias is 120 less.
    let normal = (bits.wrapping_add(0x7ffff).wrapping_add(bits >> 20 & 1) >> 20).wrapping_sub(120 << 3);
    let subnormal = (size * 512.0 + ROUNDER).to_bits();
    sign | (if size < 1.0 / 64.0 { subnormal } else { normal }) as u8
}

#[cfg(test)]
mod tests {
    use super::Quantizer::*;
    use super::*;
    use crate::fp8_e4m3;

    /// Close to normal, with a deviation of 0.02. A row does not end with a whole block.
    fn weights(dtype: Dtype) -> Tensor {
        let mut state = 1_u64;
        let next = || {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            let sum: f32 = [24, 32, 40, 48, 56].map(|shift| f32::from((state >> shift) as u8) - 127.5).iter().sum();
            sum * 0.02 / 165.0
        };
        Tensor::from_values(dtype, &[64, 200], std::iter::repeat_with(next).take(64 * 200))
    }

    /// Rounding such weights to 16 evenly spaced values leaves an error of 0.085.
    #[test]
    fn each_quantizer_leaves_the_error_of_its_width() {
        for (quantizer, bound) in [(Int8, 0.006), (Int6, 0.023), (Int4, 0.077), (Fp8, 0.028)] {
            for exact in [Dtype::Bf16, Dtype::F16, Dtype::F32].map(weights) {
                let quantized = quantizer.apply(exact.clone());
                let error: f32 = exact.values().zip(quantized.values()).map(|(x, y)| (x - y).powi(2)).sum();
                let relative = (error / exact.values().map(|x| x * x).sum::<f32>()).sqrt();
                assert!(relative < bound, "{quantizer:?} leaves {relative}");
                assert_eq!(quantized.slice(5..9), quantizer.apply(exact.slice(5..9)));
            }
        }
    }

    #[test]
    fn zeros_stay_zeros_and_a_weight_that_is_not_finite_is_not_hidden() {
        for quantizer in [Int8, Int6, Int4, Fp8] {
            let first = |odd: f32, others: f32| {
                let row = Tensor::from_values(Dtype::F32, &[1, 3], [odd, others, -others]);
                quantizer.apply(row).values().next().unwrap()
            };
            assert_eq!(first(0.0, 0.0), 0.0);
            assert!(first(1e-38, 1e-40).abs() < 1e-30);
            assert!([f32::NAN, f32::INFINITY, f32::NEG_INFINITY].into_iter().all(|odd| !first(odd, 1.0).is_finite()));
        }
    }

    #[test]
    fn a_float_becomes_the_nearest_fp8_and_a_tie_goes_to_the_even_one() {
        for code in (0..0x7e).chain(0x80..0xfe) {
            let (low, high) = (fp8_e4m3(code), fp8_e4m3(code + 1));
            let codes =
                [0.0, 0.49, 0.5, 0.51].map(|share| nearest_fp8((high - low).mul_add(share, low).copysign(high)));
            assert_eq!(codes, [code, code, code + code % 2, code + 1]);
        }
        assert_eq!([nearest_fp8(470.0), nearest_fp8(-1e9)], [0x7e, 0xfe]);
    }
}
