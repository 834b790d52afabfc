//! The codes and scales of the 8-bit KV types.

use baton_program::{KvType, SCALE_BLOCK};

use super::arithmetic::cached;

/// A scale's byte is its exponent in an f32. From this one up, no value but zero is below the least operand.
const LEAST_SCALE: u8 = 127 - 44;
/// Up to this scale, every value is finite.
pub const GREATEST_SCALE: u8 = 127 + 119;
/// The bias of an E4M3 exponent.
pub const FP8_BIAS: u32 = 7;
/// Bits of an f32's fraction that E4M3 lacks.
const FP8_DROPPED_BITS: u32 = 20;
/// Adding this to a small number rounds it to an integer, and leaves that in the low bits.
const INTEGER_ROUNDER: f32 = 12_582_912.0;

/// The power of two that a scale's byte stands for.
#[inline(always)]
pub fn scale_value(scale: u8) -> f32 {
    f32::from_bits(u32::from(scale) << 23)
}

/// The scale and the codes of at most [`SCALE_BLOCK`] `values`, in an 8-bit type. NaN and missing values count as 0.
///
/// The scale brings the largest magnitude to between 64 and 128 for int8, and to between 128 and 256 for FP8. An FP8 code
/// is never zero or subnormal, so that a shift and an addition expand it.
#[inline(always)]
pub fn quantize_block(kv_type: KvType, values: &[f32]) -> (u8, [u8; SCALE_BLOCK]) {
    let mut block = [0.0; SCALE_BLOCK];
    match values.first_chunk() {
        Some(whole) => block = *whole,
        None => block[..values.len()].copy_from_slice(values),
    }
    let mut largest = 0;
    for x in &mut block {
        *x = if x.is_nan() { 0.0 } else { *x };
        largest = largest.max(x.abs().to_bits());
    }
    let headroom = if kv_type == KvType::Int8 { 6 } else { 7 };
    let scale = ((largest >> 23) as u8).saturating_sub(headroom).clamp(LEAST_SCALE, GREATEST_SCALE);
    let (inverse, mut codes) = (scale_value(2 * 127 - scale), [0; SCALE_BLOCK]);
    if kv_type == KvType::Int8 {
        for (code, x) in codes.iter_mut().zip(block) {
            *code = ((x * inverse).clamp(-127.0, 127.0) + INTEGER_ROUNDER).to_bits() as u8;
        }
    } else {
        for (code, x) in codes.iter_mut().zip(block) {
            let bits = (x.abs() * inverse).clamp(1.0 / 64.0, 448.0).to_bits();
            let rounded =
                (bits + (1 << (FP8_DROPPED_BITS - 1)) - 1 + (bits >> FP8_DROPPED_BITS & 1)) >> FP8_DROPPED_BITS;
            *code = (x.to_bits() >> 31 << 7 | (rounded - ((127 - FP8_BIAS) << 3))) as u8;
        }
    }
    (scale, codes)
}

/// The value of a code that [`quantize_block`] gave. It is exactly a bf16.
#[inline(always)]
pub fn dequantize(kv_type: KvType, scale: u8, code: u8) -> f32 {
    if kv_type == KvType::Int8 {
        return f32::from(code as i8) * scale_value(scale);
    }
    let (code, exponent) = (u32::from(code), u32::from(scale).wrapping_sub(FP8_BIAS) << 23);
    f32::from_bits(code >> 7 << 31 | ((code & 0x7f) << FP8_DROPPED_BITS).wrapping_add(exponent))
}

/// What `row` reads back as, from a cache of `kv_type`.
pub fn stored(kv_type: KvType, row: &[f32]) -> Vec<f32> {
    if kv_type == KvType::Bf16 {
        return row.iter().map(|&x| cached(x).to_f32()).collect();
    }
    let blocks = row.chunks(SCALE_BLOCK).map(|block| quantize_block(kv_type, block));
    blocks.flat_map(|(scale, codes)| codes.map(|code| dequantize(kv_type, scale, code))).take(row.len()).collect()
}
