//! The one form that every quantized format converts to without loss: `weight = value(code) * scale + offset`.
//!
//! A scale or an offset is the product of up to two factors, each of which holds for a run of a row's inputs. A file format
//! says which factors it has, and reads a row at a time. Back ends keep each code and each factor at about its stored size.

use half::{bf16, f16};
use serde::{Deserialize, Serialize};

/// Inputs that are multiplied as one block. A factor holds for half a block, for whole blocks, or for all of a row.
pub const QUANTIZED_BLOCK: usize = 32;

/// Twice the values of FP4 E2M1, so that they are integers. A format's scale makes up for it.
pub const DOUBLED_FP4: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// Adding this to a small number rounds it to an integer, and leaves that integer in the low bits.
pub const ROUNDER: f32 = 12_582_912.0;

/// What the codes of a matrix mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Codes {
    /// `code - zero`, which must fit in an `i8`.
    Integer {
        /// From 2 to 8.
        bits: u8,
        /// The code of 0.
        zero: u8,
    },
    /// Four bits, which index a table.
    Table([i8; 16]),
    /// The bits of an FP8 E4M3 float. It has neither offsets nor factors for half a block.
    Fp8,
}

impl Codes {
    /// Bits in a code.
    pub fn bits(self) -> usize {
        match self {
            Self::Integer { bits, .. } => bits.into(),
            Self::Table(_) => 4,
            Self::Fp8 => 8,
        }
    }

    /// The value of `code`, unless the codes are floats.
    #[inline]
    pub fn integer(self, code: u8) -> Option<i8> {
        match self {
            Self::Integer { zero, .. } => Some(code.wrapping_sub(zero) as i8),
            Self::Table(table) => Some(table[usize::from(code)]),
            Self::Fp8 => None,
        }
    }

    /// The value of `code`.
    #[inline]
    pub fn value(self, code: u8) -> f32 {
        self.integer(code).map_or_else(|| fp8_e4m3(code), f32::from)
    }
}

/// The value of an FP8 E4M3 float. The two NaNs read as 480 and -480, so a checkpoint's reader must refuse them.
#[inline]
pub fn fp8_e4m3(bits: u8) -> f32 {
    f16::from_bits(u16::from(bits & 0x80) << 8 | u16::from(bits & 0x7f) << 7).to_f32_const() * 256.0
}

/// The narrowest type that holds every value of a factor exactly.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the names say it")]
pub enum FactorType {
    I8,
    /// A power of two, as the exponent bits of an f32. All zeros are 0.
    E8m0,
    /// FP8 E4M3, never negative.
    E4m3,
    F16,
    Bf16,
    F32,
}

impl FactorType {
    /// Bytes in one value.
    pub fn bytes(self) -> usize {
        match self {
            Self::I8 | Self::E8m0 | Self::E4m3 => 1,
            Self::F16 | Self::Bf16 => 2,
            Self::F32 => 4,
        }
    }

    /// The bits of `value`, which the type must hold.
    #[inline]
    pub fn encode(self, value: f32) -> u32 {
        match self {
            Self::I8 => (value as i8 as u8).into(),
            Self::E8m0 => value.to_bits() >> 23,
            Self::E4m3 => (f16::from_f32(value / 256.0).to_bits() >> 7).into(),
            Self::F16 => f16::from_f32(value).to_bits().into(),
            Self::Bf16 => bf16::from_f32(value).to_bits().into(),
            Self::F32 => value.to_bits(),
        }
    }

    /// The value that has these bits.
    #[inline]
    pub fn decode(self, bits: u32) -> f32 {
        match self {
            Self::I8 => (bits as i8).into(),
            Self::E8m0 => f32::from_bits(bits << 23),
            Self::E4m3 => fp8_e4m3(bits as u8),
            Self::F16 => f16::from_bits(bits as u16).to_f32(),
            Self::Bf16 => f32::from_bits(bits << 16),
            Self::F32 => f32::from_bits(bits),
        }
    }
}

/// A number that holds for a run of a row's inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Factor {
    /// Inputs in a run: 16, a multiple of 32, or [`Factor::ROW`]. The last run of a row may be shorter.
    pub span: usize,
    /// How it is kept.
    pub kind: FactorType,
}

impl Factor {
    /// The span of a factor that holds for a whole row.
    pub const ROW: usize = 1 << 30;

    /// How many values it has in a row of `columns` weights.
    pub fn count(self, columns: usize) -> usize {
        columns.div_ceil(self.span)
    }
}

/// How a matrix is quantized.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quantization {
    /// The format's usual name, such as `Q4_K`. It is only for messages, so it is not serialized.
    #[serde(skip)]
    pub name: &'static str,
    /// What its codes mean.
    pub codes: Codes,
    /// The scale is `fine * coarse`, in f32.
    pub scale: (Factor, Option<Factor>),
    /// The same for the offset, if it has one.
    pub offset: Option<(Factor, Option<Factor>)>,
}

impl Quantization {
    /// The fine and the coarse factor of the scale, and then those of the offset.
    #[inline]
    pub fn factors(self) -> [Option<Factor>; 4] {
        [Some(self.scale.0), self.scale.1, self.offset.map(|offset| offset.0), self.offset.and_then(|offset| offset.1)]
    }

    /// Inputs of a block that have the same scale and offset: all of them, or half.
    #[inline]
    pub fn group(self) -> usize {
        self.scale.0.span.min(QUANTIZED_BLOCK)
    }

    /// Bytes in a row of `columns` weights.
    pub fn row_bytes(self, columns: usize) -> usize {
        let factors = self.factors().into_iter().flatten().map(|factor| factor.count(columns) * factor.kind.bytes());
        (columns * self.codes.bits()).div_ceil(8) + factors.sum::<usize>()
    }

    /// The format of a row's columns from `first` on, which starts a block. A run that `first` cuts becomes several
    /// shorter ones with the same value, so no weight changes.
    pub(crate) fn starting_at(self, first: usize) -> Self {
        assert!(first.is_multiple_of(QUANTIZED_BLOCK), "column {first} is inside a block");
        let cut = |factor: Factor| match factor.span {
            span if span == Factor::ROW || first.is_multiple_of(span) => factor,
            span => Factor { span: 1 << (span | first).trailing_zeros(), ..factor },
        };
        let cut_both = |(fine, coarse): (Factor, Option<Factor>)| (cut(fine), coarse.map(cut));
        Self { scale: cut_both(self.scale), offset: self.offset.map(cut_both), ..self }
    }

    /// Whether back ends take it. Only fine factors hold for half a block, and an offset's only if the scale's does.
    pub fn is_valid(self) -> bool {
        let is_whole = |factor: Factor| factor.span > 0 && factor.span.is_multiple_of(QUANTIZED_BLOCK);
        let is_halved = self.group() == QUANTIZED_BLOCK / 2;
        let fits = |(fine, coarse): (Factor, Option<Factor>)| {
            (if is_halved { fine.span == self.group() } else { is_whole(fine) }) && coarse.is_none_or(is_whole)
        };
        let has_valid_codes = match self.codes {
            Codes::Integer { bits, zero } => {
                (2..=8).contains(&bits) && zero <= 128 && (1 << bits) - i32::from(zero) <= 128
            }
            Codes::Table(_) => true,
            Codes::Fp8 => !is_halved && self.offset.is_none(),
        };
        has_valid_codes && fits(self.scale) && self.offset.is_none_or(fits)
    }
}

/// One row of a quantized matrix, unpacked.
#[derive(Clone, Debug, PartialEq)]
pub struct QuantizedRow {
    quantization: Quantization,
    /// One for each weight.
    pub codes: Vec<u8>,
    /// The values of each of [`Quantization::factors`], one for each run. An absent factor has none.
    pub factors: [Vec<f32>; 4],
}

impl QuantizedRow {
    /// Room for a row of `columns` weights.
    pub fn new(quantization: Quantization, columns: usize) -> Self {
        let factors = quantization.factors().map(|factor| vec![0.0; factor.map_or(0, |factor| factor.count(columns))]);
        Self { quantization, codes: vec![0; columns], factors }
    }

    /// How it is quantized.
    pub fn quantization(&self) -> Quantization {
        self.quantization
    }

    /// Takes the weights of `whole` from column `first` on. Its format must be [that of those](Quantization::starting_at).
    pub(crate) fn copy_columns(&mut self, whole: &Self, first: usize) {
        let count = self.codes.len();
        self.codes.copy_from_slice(&whole.codes[first..][..count]);
        let factors = self.quantization.factors().into_iter().zip(whole.quantization.factors());
        for ((own, of_whole), (values, all)) in factors.zip(self.factors.iter_mut().zip(&whole.factors)) {
            let Some((own, of_whole)) = own.zip(of_whole) else { continue };
            for (run, value) in values.iter_mut().enumerate() {
                *value = all[(first + run * own.span) / of_whole.span];
            }
        }
    }

    /// The scale of the weight in `column`.
    #[inline]
    pub fn scale(&self, column: usize) -> f32 {
        self.product(self.quantization.scale, &self.factors[..2], column)
    }

    /// The offset of the weight in `column`.
    #[inline]
    pub fn offset(&self, column: usize) -> Option<f32> {
        Some(self.product(self.quantization.offset?, &self.factors[2..], column))
    }

    /// Its weights, each rounded once.
    pub fn values(&self) -> impl Iterator<Item = f32> {
        let (codes, group) = (self.quantization.codes, self.quantization.group());
        (0..).step_by(group).zip(self.codes.chunks(group)).flat_map(move |(first, run)| {
            let (scale, offset) = (self.scale(first), self.offset(first));
            run.iter().map(move |&code| {
                offset.map_or(codes.value(code) * scale, |offset| codes.value(code).mul_add(scale, offset))
            })
        })
    }

    fn product(&self, (fine, coarse): (Factor, Option<Factor>), values: &[Vec<f32>], column: usize) -> f32 {
        values[0][column / fine.span] * coarse.map_or(1.0, |coarse| values[1][column / coarse.span])
    }
}

/// Reads a quantized matrix a row at a time. Many threads may do so at once.
pub trait QuantizedRows: Send + Sync {
    /// Sets every code and every factor of `into`. Each factor's type must hold its values exactly.
    fn read(&self, row: usize, into: &mut QuantizedRow);
}

impl<F: Fn(usize, &mut QuantizedRow) + Send + Sync> QuantizedRows for F {
    fn read(&self, row: usize, into: &mut QuantizedRow) {
        self(row, into);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fp8_has_the_values_of_its_specification() {
        let known = [(0x00, 0.0), (0x01, 1.0 / 512.0), (0x08, 1.0 / 64.0), (0x38, 1.0), (0x7e, 448.0), (0xc4, -3.0)];
        known.into_iter().for_each(|(bits, value)| assert_eq!(fp8_e4m3(bits), value));
    }

    #[test]
    fn a_factor_keeps_every_value_of_its_type() {
        use FactorType::*;
        for (kind, patterns) in [(I8, 0x100), (E8m0, 0xff), (E4m3, 0x7f), (F16, 0x7c00), (Bf16, 0x7f80), (F32, 0x100)] {
            (0..patterns).for_each(|bits| assert_eq!(kind.encode(kind.decode(bits)), bits, "{kind:?}"));
        }
    }
}
