//! Names the [`Integers`] that multiply a matrix. They depend on its path, and on how wide its codes are.

use baton_program::Codes;

use super::integers::Integers;
use super::vector::Vector;

/// One [`Integers`] that this machine can run.
#[derive(Clone, Copy, Debug)]
pub enum Instructions {
    Portable,
    #[cfg(target_arch = "x86_64")]
    Avx2,
    #[cfg(target_arch = "x86_64")]
    Avx2FourBits,
    #[cfg(target_arch = "x86_64")]
    Avx2SixBits,
    #[cfg(target_arch = "x86_64")]
    AvxVnni,
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni,
    #[cfg(target_arch = "aarch64")]
    Neon,
    #[cfg(target_arch = "aarch64")]
    NeonDot,
}

/// Works out `$body` with the type `$name` as the [`Integers`] of some [`Instructions`].
macro_rules! with_integers {
    ($instructions:expr, $name:ident => $body:expr) => {
        with_integers! { @ $instructions, $name, $body,
            Portable => $crate::cpu::integers::PortableIntegers,
            #[cfg(target_arch = "x86_64")] Avx2 => $crate::cpu::x86_integers::Avx2Integers,
            #[cfg(target_arch = "x86_64")] Avx2FourBits => $crate::cpu::x86_integers::Avx2FourBits,
            #[cfg(target_arch = "x86_64")] Avx2SixBits => $crate::cpu::x86_integers::Avx2SixBits,
            #[cfg(target_arch = "x86_64")] AvxVnni => $crate::cpu::x86_integers::AvxVnni,
            #[cfg(target_arch = "x86_64")] Avx512Vnni => $crate::cpu::x86_integers::Avx512Vnni,
            #[cfg(target_arch = "aarch64")] Neon => $crate::cpu::neon::NeonIntegers<false>,
            #[cfg(target_arch = "aarch64")] NeonDot => $crate::cpu::neon::NeonIntegers<true>,
        }
    };
    (@ $instructions:expr, $name:ident, $body:expr, $($(#[$target:meta])? $variant:ident => $integers:ty,)*) => {
        match $instructions {
            $($(#[$target])? $crate::cpu::integer_kernel::Instructions::$variant => {
                type $name = $integers;
                $body
            })*
        }
    };
}
pub(super) use with_integers;

/// A product kernel, and what packing a matrix for it must know.
#[derive(Clone, Copy)]
pub struct IntegerKernel {
    pub instructions: Instructions,
    pub lanes: usize,
    /// What is added to each weight.
    pub bias: u8,
}

impl IntegerKernel {
    pub fn of(instructions: Instructions) -> Self {
        with_integers!(instructions, I => Self { instructions, lanes: <I as Integers>::V::LANES, bias: I::BIAS })
    }

    /// The fastest kernel of the same path that takes these integer `codes`.
    pub fn for_codes(self, codes: Codes) -> Self {
        let narrow: &[Instructions] = match self.instructions {
            #[cfg(target_arch = "x86_64")]
            Instructions::Avx2 => &[Instructions::Avx2FourBits, Instructions::Avx2SixBits],
            _ => &[],
        };
        let values = (0..1 << codes.bits()).filter_map(|code: usize| codes.integer(code as u8));
        let (lowest, highest) = values.fold((0, 0), |(lowest, highest), value| (value.min(lowest), value.max(highest)));
        // Each dot adds two products to a 16-bit sum.
        let most_added = 2 * i8::MAX as usize * usize::from(highest.abs_diff(lowest));
        let fits = |&&it: &&Instructions| with_integers!(it, I => I::SHORT_DOTS) * most_added <= i16::MAX as usize;
        narrow.iter().find(fits).map_or(self, |&instructions| Self {
            instructions,
            bias: lowest.unsigned_abs(),
            ..self
        })
    }
}
