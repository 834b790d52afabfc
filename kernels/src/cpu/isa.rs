//! The instruction sets that the kernels are compiled for.

use std::fmt;
use std::str::FromStr;

/// An instruction set that the CPU kernels are compiled for, also called a path. All give the same bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isa {
    /// Plain arrays, for any processor.
    Portable,
    /// NEON, on AArch64. Integer weights use its dot products if the processor has them.
    Neon,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// AVX2, with AVX-VNNI for integer weights.
    AvxVnni,
    /// AVX-512F. Integer weights use AVX-512 VNNI if the processor has it, and otherwise AVX2.
    Avx512,
    /// AVX-512 with bf16 dot products, on AMD: their bits and their speed have been seen only there.
    Avx512Bf16,
    /// AVX-512F, with Intel's matrix unit for the products of bf16 matrices.
    Amx,
}

impl Isa {
    /// Every path, slowest first.
    pub const ALL: [Self; 7] =
        [Self::Portable, Self::Neon, Self::Avx2, Self::AvxVnni, Self::Avx512, Self::Avx512Bf16, Self::Amx];

    /// The paths that this machine can run, slowest first.
    pub fn available() -> Vec<Self> {
        Self::ALL.into_iter().filter(|isa| isa.runs_here()).collect()
    }

    /// Why this process cannot take a path that its processor has.
    pub fn obstacle(self) -> Option<&'static str> {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Amx => super::amx::obstacle(),
            _ => None,
        }
    }

    pub(super) fn runs_here(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        let (avx2, vnni, avx512, bf16, amx) = (
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c"),
            is_x86_feature_detected!("avxvnni"),
            is_x86_feature_detected!("avx512f"),
            is_x86_feature_detected!("avx512bf16")
                && is_x86_feature_detected!("avx512vl")
                && is_x86_feature_detected!("avx512vbmi")
                && super::x86::is_amd(),
            super::amx::is_present(),
        );
        #[cfg(not(target_arch = "x86_64"))]
        let (avx2, vnni, avx512, bf16, amx) = (false, false, false, false, false);
        match self {
            Self::Portable => true,
            Self::Neon => cfg!(target_arch = "aarch64"),
            Self::Avx2 => avx2,
            Self::AvxVnni => avx2 && vnni,
            Self::Avx512 => avx2 && avx512,
            Self::Avx512Bf16 => avx2 && avx512 && bf16,
            Self::Amx => avx2 && avx512 && amx && self.obstacle().is_none(),
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Portable => "portable",
            Self::Neon => "neon",
            Self::Avx2 => "avx2",
            Self::AvxVnni => "avxvnni",
            Self::Avx512 => "avx512",
            Self::Avx512Bf16 => "avx512bf16",
            Self::Amx => "amx",
        }
    }
}

impl fmt::Display for Isa {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Isa {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let known = Self::ALL.into_iter().find(|isa| isa.name() == name);
        known.ok_or_else(|| {
            format!("{name:?} is not an instruction set; use one of {}", Self::ALL.map(Self::name).join(", "))
        })
    }
}
