//! How a checkpoint stores weights.

use std::fmt;

use half::{bf16, f16};

use crate::Quantization;

/// A type of float, stored little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Dtype {
    Bf16,
    F16,
    F32,
}

impl Dtype {
    /// Bytes in one value.
    pub fn bytes(self) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
        }
    }

    /// The exact values that `bytes` hold.
    #[inline]
    pub fn decode(self, bytes: &[u8]) -> impl Iterator<Item = f32> {
        bytes.chunks_exact(self.bytes()).map(move |x| match self {
            Self::Bf16 => bf16::from_le_bytes([x[0], x[1]]).to_f32(),
            Self::F16 => f16::from_le_bytes([x[0], x[1]]).to_f32(),
            Self::F32 => f32::from_le_bytes([x[0], x[1], x[2], x[3]]),
        })
    }

    /// Whether every value that `bytes` hold is finite, and stays so in 16 bits.
    pub fn are_finite(self, bytes: &[u8]) -> bool {
        let largest_half = || bytes.as_chunks().0.iter().fold(0, |most, &x| most.max(u16::from_le_bytes(x) & 0x7fff));
        match self {
            Self::Bf16 => bf16::from_bits(largest_half()).is_finite(),
            Self::F16 => f16::from_bits(largest_half()).is_finite(),
            Self::F32 => {
                let magnitudes = bytes.as_chunks().0.iter().map(|&x| u32::from_le_bytes(x) & 0x7fff_ffff);
                bf16::from_f32(f32::from_bits(magnitudes.fold(0, u32::max))).is_finite()
            }
        }
    }

    /// The bytes of `values`, each rounded to the nearest value of this type, ties to even.
    #[inline]
    pub fn encode(self, values: impl Iterator<Item = f32>) -> Vec<u8> {
        match self {
            Self::Bf16 => values.flat_map(|x| bf16::from_f32(x).to_le_bytes()).collect(),
            Self::F16 => values.flat_map(|x| f16::from_f32(x).to_le_bytes()).collect(),
            Self::F32 => values.flat_map(f32::to_le_bytes).collect(),
        }
    }
}

/// How the weights of a tensor are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WeightFormat {
    /// One float for each weight.
    Float(Dtype),
    /// A code for each weight, and scales for runs of them.
    Quantized(Quantization),
}

impl WeightFormat {
    /// Bytes in a row of `columns` weights.
    pub fn row_bytes(self, columns: usize) -> usize {
        match self {
            Self::Float(dtype) => columns * dtype.bytes(),
            Self::Quantized(quantization) => quantization.row_bytes(columns),
        }
    }

    /// The 16-bit type for a back end that can multiply by either. It holds 16-bit weights exactly.
    pub fn half_type(self) -> Dtype {
        match self {
            Self::Float(Dtype::F16) => Dtype::F16,
            Self::Float(Dtype::Bf16 | Dtype::F32) | Self::Quantized(_) => Dtype::Bf16,
        }
    }

    /// `None` for floats.
    pub fn quantization(self) -> Option<Quantization> {
        match self {
            Self::Float(_) => None,
            Self::Quantized(quantization) => Some(quantization),
        }
    }
}

impl fmt::Display for WeightFormat {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Float(dtype) => write!(formatter, "{dtype:?}"),
            Self::Quantized(quantization) => formatter.write_str(quantization.name),
        }
    }
}
