//! PTX's scalar types and state spaces.

use half::f16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Format {
    F16,
    Bf16,
    F32,
    F64,
}

impl Format {
    pub fn bits(self) -> u32 {
        match self {
            Self::F16 | Self::Bf16 => 16,
            Self::F32 => 32,
            Self::F64 => 64,
        }
    }

    /// The value in the low bits of `raw`.
    #[inline]
    pub fn value(self, raw: u64) -> f64 {
        match self {
            Self::F16 => f16::from_bits(raw as u16).to_f64_const(),
            Self::Bf16 => f32::from_bits((raw as u32) << 16).into(),
            Self::F32 => f32::from_bits(raw as u32).into(),
            Self::F64 => f64::from_bits(raw),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Type {
    Predicate,
    /// Also the untyped `.b8` to `.b64`.
    Unsigned(u32),
    Signed(u32),
    Float(Format),
    /// Two 16-bit floats in one register.
    Packed(Format),
}

impl Type {
    pub const U32: Self = Self::Unsigned(32);
    pub const U64: Self = Self::Unsigned(64);
    pub const F32: Self = Self::Float(Format::F32);

    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "pred" => Self::Predicate,
            "b8" | "b16" | "b32" | "b64" | "u8" | "u16" | "u32" | "u64" => Self::Unsigned(name[1..].parse().ok()?),
            "s8" | "s16" | "s32" | "s64" => Self::Signed(name[1..].parse().ok()?),
            "f16" => Self::Float(Format::F16),
            "bf16" => Self::Float(Format::Bf16),
            "f32" => Self::Float(Format::F32),
            "f64" => Self::Float(Format::F64),
            "f16x2" => Self::Packed(Format::F16),
            "bf16x2" => Self::Packed(Format::Bf16),
            _ => return None,
        })
    }

    pub fn bits(self) -> u32 {
        match self {
            Self::Predicate => 1,
            Self::Unsigned(bits) | Self::Signed(bits) => bits,
            Self::Float(format) => format.bits(),
            Self::Packed(_) => 32,
        }
    }

    pub fn bytes(self) -> usize {
        self.bits() as usize / 8
    }

    pub fn is_signed(self) -> bool {
        matches!(self, Self::Signed(_))
    }

    pub fn format(self) -> Option<Format> {
        match self {
            Self::Float(format) | Self::Packed(format) => Some(format),
            _ => None,
        }
    }

    pub fn width(self) -> Width {
        Width { mask: u64::MAX >> (64 - self.bits()), sign: u64::from(self.is_signed()) << (self.bits() - 1) }
    }
}

/// Reads an integer out of a register, whose bits above the type's are unspecified.
#[derive(Clone, Copy)]
pub struct Width {
    pub mask: u64,
    /// The sign bit, or zero if unsigned.
    pub sign: u64,
}

impl Width {
    #[inline(always)]
    pub fn extend(self, raw: u64) -> u64 {
        ((raw & self.mask) ^ self.sign).wrapping_sub(self.sign)
    }

    /// A key whose unsigned order is the type's order.
    #[inline(always)]
    pub fn rank(self, raw: u64) -> u64 {
        (raw & self.mask) ^ self.sign
    }

    #[inline(always)]
    pub fn value(self, raw: u64) -> i128 {
        i128::from(self.rank(raw)) - i128::from(self.sign)
    }

    pub fn saturate(self, value: i128) -> u64 {
        value.clamp(-i128::from(self.sign), i128::from(self.mask - self.sign)) as u64
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Space {
    Generic,
    /// Also `.const`, whose variables are ordinary allocations.
    Global,
    Shared,
    /// The shared memory of any block of the cluster.
    Cluster,
    Local,
    Param,
}

impl Space {
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "global" | "const" => Self::Global,
            "shared" | "shared::cta" => Self::Shared,
            "shared::cluster" => Self::Cluster,
            "local" => Self::Local,
            "param" | "param::entry" | "param::func" => Self::Param,
            _ => return None,
        })
    }

    /// Where the space starts among generic addresses.
    pub fn window(self) -> u64 {
        match self {
            Self::Generic | Self::Global => 0,
            Self::Shared | Self::Cluster => 0xa << 60,
            Self::Local => 0xb << 60,
            Self::Param => 0xc << 60,
        }
    }

    #[inline(always)]
    pub fn of_generic(address: u64) -> Self {
        let windows = [Self::Cluster, Self::Local, Self::Param];
        windows.into_iter().find(|space| space.window() >> 32 == address >> 32).unwrap_or(Self::Global)
    }
}
