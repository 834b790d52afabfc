//! How the cache keeps keys, values and latents.

use std::fmt;
use std::str::FromStr;

/// Consecutive values of a row that share a scale, in an 8-bit [`KvType`].
pub const SCALE_BLOCK: usize = 32;

/// The type of the values in a cache group's tiles.
///
/// The 8-bit types are microscaling formats. A row is one token's key, value or latent in one head. Each [`SCALE_BLOCK`]
/// of it has a power of two as its scale, in one byte, and a code times its scale is exactly a bf16.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum KvType {
    /// 16 bits, with no scales.
    #[default]
    Bf16,
    /// Integers from -127 to 127.
    Int8,
    /// Floats with 4 bits of exponent and 3 of fraction.
    Fp8E4m3,
}

impl KvType {
    /// Every type.
    pub const ALL: [Self; 3] = [Self::Bf16, Self::Int8, Self::Fp8E4m3];

    /// Its name in flags, page keys and hand-offs.
    pub fn name(self) -> &'static str {
        match self {
            Self::Bf16 => "bf16",
            Self::Int8 => "int8",
            Self::Fp8E4m3 => "fp8_e4m3",
        }
    }

    /// Bytes of a row of `values`, with its scales. A last short block is padded.
    #[inline]
    pub fn row_bytes(self, values: usize) -> usize {
        if self == Self::Bf16 { 2 * values } else { values.div_ceil(SCALE_BLOCK) * (SCALE_BLOCK + 1) }
    }

    /// The tokens in a page must be a multiple of this.
    pub fn page_multiple(self) -> usize {
        if self == Self::Bf16 { 1 } else { 16 }
    }
}

impl fmt::Display for KvType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for KvType {
    type Err = &'static str;

    /// It also takes the other names that SGLang and vLLM have for these types.
    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "auto" | "bfloat16" => Ok(Self::Bf16),
            "fp8" => Ok(Self::Fp8E4m3),
            _ => Self::ALL.into_iter().find(|it| it.name() == name).ok_or("it must be auto, int8 or fp8_e4m3"),
        }
    }
}
