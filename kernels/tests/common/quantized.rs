//! Random quantized weights, in every arrangement of codes and factors that a file format has.

use baton_program::FactorType::{Bf16, E4m3, E8m0, F16, F32, I8};
use baton_program::{Codes, DOUBLED_FP4, Factor, FactorType, Quantization, QuantizedRow, Tensor};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

const FP4: Codes = Codes::Table(DOUBLED_FP4);
const WIDE_TABLE: Codes = Codes::Table([-128, -100, -80, -60, -45, -30, -20, -9, 1, 12, 25, 40, 55, 70, 90, 127]);

type Product = (Factor, Option<Factor>);

const fn one(span: usize, kind: FactorType) -> Product {
    (Factor { span, kind }, None)
}

const fn two(span: usize, kind: FactorType, coarse_span: usize, coarse_kind: FactorType) -> Product {
    (Factor { span, kind }, Some(Factor { span: coarse_span, kind: coarse_kind }))
}

const fn integer(name: &'static str, bits: u8, zero: u8, scale: Product, offset: Option<Product>) -> Quantization {
    Quantization { name, codes: Codes::Integer { bits, zero }, scale, offset }
}

/// Each is named after a format that it is like. Long runs are shortened, so that a small matrix has several.
pub const QUANTIZATIONS: [Quantization; 15] = [
    integer("Q8_0", 8, 128, one(32, F16), None),
    integer("Q4_0", 4, 8, one(32, F16), None),
    integer("Q5_0", 5, 16, one(32, F16), None),
    integer("Q5_1", 5, 0, one(32, F16), Some(one(32, F16))),
    integer("Q2_K", 2, 0, two(16, I8, 64, F16), Some(two(16, I8, 64, F16))),
    integer("Q3_K", 3, 4, two(16, I8, 64, F16), None),
    integer("Q4_K", 4, 0, two(32, I8, 64, F16), Some(two(32, I8, 64, F16))),
    integer("Q6_K", 6, 32, two(16, I8, 64, F16), None),
    integer("GPTQ", 4, 0, one(64, Bf16), Some(two(64, I8, 64, Bf16))),
    integer("W8A8", 8, 128, one(Factor::ROW, F32), None),
    Quantization { name: "IQ4_XS", codes: WIDE_TABLE, scale: two(32, I8, 64, F16), offset: None },
    Quantization { name: "MXFP4", codes: FP4, scale: two(32, E8m0, Factor::ROW, F32), offset: None },
    Quantization { name: "NVFP4", codes: FP4, scale: two(16, E4m3, Factor::ROW, F32), offset: None },
    Quantization { name: "FP8 by block", codes: Codes::Fp8, scale: one(64, F32), offset: None },
    Quantization { name: "FP8 by channel", codes: Codes::Fp8, scale: one(Factor::ROW, Bf16), offset: None },
];

/// A matrix whose weights have a mean of about 0, and are at most about `limit`.
pub fn random_quantized(quantization: Quantization, shape: [usize; 2], limit: f32, seed: u64) -> Tensor {
    let codes = quantization.codes;
    let count = 1 << codes.bits();
    let largest = (0..count).map(|code| codes.value(code as u8).abs()).fold(0.0, f32::max);
    let read = move |row: usize, into: &mut QuantizedRow| {
        let mut rng = SmallRng::seed_from_u64(seed.wrapping_add(row as u64));
        for code in &mut into.codes {
            *code = rng.random_range(0..count) as u8;
            // FP8's NaNs are never in a matrix.
            *code -= u8::from(codes == Codes::Fp8 && *code & 0x7f == 0x7f);
        }
        let sizes = match quantization.offset {
            None => [limit / largest, 0.0],
            Some(_) => [2.0 * limit / largest, -limit],
        };
        let factors = quantization.factors();
        for (index, values) in into.factors.iter_mut().enumerate() {
            let Some(Factor { kind, .. }) = factors[index] else { continue };
            let size = match (index % 2, factors[index | 1]) {
                (0, Some(_)) => 50.0,
                (0, None) => sizes[index / 2],
                _ => sizes[index / 2] / 50.0,
            };
            values.fill_with(|| kind.decode(kind.encode(size * rng.random_range(0.8..1.0))));
        }
    };
    Tensor::quantized(quantization, shape, read)
}
