//! IEEE rounding to any of PTX's float formats, in any of its four directions.

use super::types::Format;

#[derive(Clone, Copy, PartialEq)]
pub enum Rounding {
    Nearest,
    Zero,
    Down,
    Up,
}

impl Rounding {
    pub const ALL: [Self; 4] = [Self::Nearest, Self::Zero, Self::Down, Self::Up];

    #[inline]
    pub fn to_integer(self, value: f64) -> f64 {
        match self {
            Self::Nearest => value.round_ties_even(),
            Self::Zero => value.trunc(),
            Self::Down => value.floor(),
            Self::Up => value.ceil(),
        }
    }
}

/// The nearest `f64` to a sum, and the rounding error.
pub fn exact_sum(a: f64, b: f64) -> (f64, f64) {
    let sum = a + b;
    let from_b = sum - a;
    (sum, (a - (sum - from_b)) + (b - from_b))
}

/// The bits of `value + residue`, where `value` is the nearest `f64` to that sum.
pub fn round(format: Format, rounding: Rounding, value: f64, residue: f64) -> u64 {
    let neighbour = match residue {
        _ if !value.is_finite() => value,
        residue if residue > 0.0 => value.next_up(),
        residue if residue < 0.0 => value.next_down(),
        _ => value,
    };
    // Rounding to odd first keeps the second rounding from seeing a false tie.
    let odd = if value.to_bits() & 1 == 1 { value } else { neighbour };
    match (format, rounding) {
        (Format::F16, _) => shorten(odd, 5, 10, rounding),
        (Format::Bf16, _) => shorten(odd, 8, 7, rounding),
        (Format::F32, _) => shorten(odd, 8, 23, rounding),
        (Format::F64, Rounding::Zero) if neighbour.abs() < value.abs() => neighbour.to_bits(),
        (Format::F64, Rounding::Down) if neighbour < value => neighbour.to_bits(),
        (Format::F64, Rounding::Up) if neighbour > value => neighbour.to_bits(),
        (Format::F64, _) => value.to_bits(),
    }
}

#[inline(always)]
fn shorten(value: f64, exponent_bits: i64, fraction_bits: i64, rounding: Rounding) -> u64 {
    let sign_bit = 1 << (exponent_bits + fraction_bits);
    let infinity = ((1 << exponent_bits) - 1) << fraction_bits;
    let sign = if value.is_sign_negative() { sign_bit } else { 0 };
    if !value.is_finite() {
        return if value.is_nan() { sign_bit - 1 } else { sign | infinity };
    }
    let least_exponent = 2 - (1 << (exponent_bits - 1));
    let exponent = ((value.abs().to_bits() >> 52) as i64 - 1023).max(least_exponent);
    let units = value * f64::from_bits(((1023 + fraction_bits - exponent) as u64) << 52);
    // The leading one of a normal number carries into the exponent field.
    let magnitude = (((exponent - least_exponent) as u64) << fraction_bits) + rounding.to_integer(units).abs() as u64;
    let may_overflow =
        rounding == Rounding::Nearest || rounding == if sign == 0 { Rounding::Up } else { Rounding::Down };
    sign | magnitude.min(infinity - u64::from(!may_overflow))
}

/// `.ftz`: a subnormal becomes a zero of its sign.
#[inline(always)]
pub fn flush(format: Format, raw: u64) -> u64 {
    let (exponent, sign) = match format {
        Format::F16 => (0x7c00, 0x8000),
        Format::Bf16 => (0x7f80, 0x8000),
        Format::F32 => (0x7f80_0000, 1 << 31),
        Format::F64 => (0x7ff << 52, 1 << 63),
    };
    if raw & exponent == 0 { raw & sign } else { raw }
}

/// `.sat`: clamps to the unit interval, and NaN becomes zero.
pub fn saturate(value: f64) -> f64 {
    if value > 0.0 { value.min(1.0) } else { 0.0 }
}
