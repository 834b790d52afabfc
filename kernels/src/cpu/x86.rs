//! [`Vector`] for AVX2 and AVX-512.
//!
//! The methods are safe to call because these types are reached only through [`super::IsaKernels`] that this machine
//! can run.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;
use std::ops::{Add, Div, Mul, Sub};

use half::f16;

use super::vector::{FP8_IN_F16, HIGH_HALF, Vector, in_halves};

/// Defines methods that are one intrinsic expression each.
macro_rules! intrinsics {
    ($(fn $method:ident($($parameters:tt)*) = $body:expr;)*) => {$(
        #[inline(always)]
        fn $method($($parameters)*) -> Self {
            // SAFETY: the machine has this instruction set, as the module says.
            Self(unsafe { $body })
        }
    )*};
}

macro_rules! operators {
    ($vector:ident: $($operator:ident $method:ident $intrinsic:ident),*) => {$(
        impl $operator for $vector {
            type Output = Self;
            intrinsics!(fn $method(self, other: Self) = $intrinsic(self.0, other.0););
        }
    )*};
}

/// Defines the methods that differ only in the names of their intrinsics.
macro_rules! unchecked_methods {
    ($features:literal, $load:ident, $load_halves:ident, $widen:ident, $store:ident) => {
        #[inline(always)]
        fn compiled<T>(body: impl FnOnce() -> T) -> T {
            #[inline(never)]
            #[target_feature(enable = $features)]
            fn enabled<T>(body: impl FnOnce() -> T) -> T {
                body()
            }
            // SAFETY: the machine has this instruction set, as the module says.
            unsafe { enabled(body) }
        }

        #[inline(always)]
        unsafe fn load(from: *const f32) -> Self {
            // SAFETY: the caller promises that they are readable.
            Self(unsafe { $load(from) })
        }

        #[inline(always)]
        unsafe fn load_f16(from: *const u16) -> Self {
            // SAFETY: the caller promises that they are readable.
            Self(unsafe { $widen($load_halves(from.cast())) })
        }

        #[inline(always)]
        unsafe fn store(self, to: *mut f32) {
            // SAFETY: the caller promises that they are writable.
            unsafe { $store(to, self.0) }
        }
    };
}

/// Defines the methods that take lanes as integers.
macro_rules! bit_methods {
    ($bits:ident, $floats:ident, $left:ident, $right:ident, $and:ident, $or:ident, $add:ident) => {
        intrinsics! {
            fn shift(self, left: i32) = {
                let count = _mm_cvtsi32_si128(left.abs());
                $floats(if left >= 0 { $left($bits(self.0), count) } else { $right($bits(self.0), count) })
            };
            fn and(self, other: Self) = $floats($and($bits(self.0), $bits(other.0)));
            fn or(self, other: Self) = $floats($or($bits(self.0), $bits(other.0)));
            fn add_bits(self, other: Self) = $floats($add($bits(self.0), $bits(other.0)));
        }
    };
}

#[derive(Clone, Copy)]
pub struct Avx2(pub __m256);

operators!(Avx2: Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps, Div div _mm256_div_ps);

impl Vector for Avx2 {
    const LANES: usize = 8;
    const ROWS: usize = 6;
    const WIDE_KEYS: usize = 2;
    /// These tiles take inputs slowly enough for the L3 cache, and a longer band expands a panel less often.
    const BAND_BYTES: usize = 4 << 20;
    const SHORTENS_FIRST_TILE: bool = true;
    const UNROLLS_CHAINS: bool = true;

    unchecked_methods!("avx2,fma,f16c", _mm256_loadu_ps, _mm_loadu_si128, _mm256_cvtph_ps, _mm256_storeu_ps);
    bit_methods! {
        _mm256_castps_si256, _mm256_castsi256_ps,
        _mm256_sll_epi32, _mm256_srl_epi32, _mm256_and_si256, _mm256_or_si256, _mm256_add_epi32
    }

    intrinsics! {
        fn splat(x: f32) = _mm256_set1_ps(x);
        fn mul_add(self, factor: Self, addend: Self) = _mm256_fmadd_ps(self.0, factor.0, addend.0);
        fn greater(self, other: Self) = _mm256_max_ps(self.0, other.0);
        fn lesser(self, other: Self) = _mm256_min_ps(self.0, other.0);
        fn exchange(self, distance: usize) = _mm256_permutevar8x32_ps(
            self.0,
            _mm256_xor_si256(_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7), _mm256_set1_epi32(distance as i32)),
        );
        fn high_bf16(self) = _mm256_and_ps(self.0, hidden(Self::splat(f32::from_bits(HIGH_HALF)).0));
    }

    #[inline(always)]
    fn write_low_bytes(self, bytes: &mut [i8]) {
        // SAFETY: the machine has this instruction set, and the slice has room.
        unsafe {
            let halves = _mm256_shuffle_epi8(_mm256_castps_si256(self.0), _mm256_set1_epi32(0x0c08_0400));
            let both = _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256::<1>(halves));
            _mm_storel_epi64(bytes[..Self::LANES].as_mut_ptr().cast(), both);
        }
    }

    #[inline(always)]
    fn fp8_to_f16(self) -> [Self; 2] {
        // SAFETY: the machine has this instruction set, as the module says.
        unsafe {
            // Each is a signed byte times 128.
            let even = _mm256_maddubs_epi16(_mm256_set1_epi16(128), _mm256_castps_si256(self.0));
            let odd = _mm256_srai_epi16::<1>(_mm256_castps_si256(self.0));
            let mask = in_halves(FP8_IN_F16);
            [Self(_mm256_castsi256_ps(even)).and(mask), Self(_mm256_castsi256_ps(odd)).and(mask)]
        }
    }
}

/// Hides a mask from the compiler, which would otherwise blend with a zero that it makes anew each time.
#[inline]
#[target_feature(enable = "avx")]
fn hidden(mut mask: __m256) -> __m256 {
    // SAFETY: it has no instructions.
    unsafe { asm!("/* {} */", inout(ymm_reg) mask, options(pure, nomem, nostack, preserves_flags)) };
    mask
}

macro_rules! avx512 {
    ($vector:ident, $features:literal, $($extra:tt)*) => {
        #[derive(Clone, Copy)]
        pub struct $vector(pub __m512);

        operators!($vector: Add add _mm512_add_ps, Sub sub _mm512_sub_ps);
        operators!($vector: Mul mul _mm512_mul_ps, Div div _mm512_div_ps);

        impl Vector for $vector {
            const LANES: usize = 16;
            const ROWS: usize = 12;

            $($extra)*

            unchecked_methods!($features, _mm512_loadu_ps, _mm256_loadu_si256, _mm512_cvtph_ps, _mm512_storeu_ps);
            bit_methods! {
                _mm512_castps_si512, _mm512_castsi512_ps,
                _mm512_sll_epi32, _mm512_srl_epi32, _mm512_and_si512, _mm512_or_si512, _mm512_add_epi32
            }

            intrinsics! {
                fn splat(x: f32) = _mm512_set1_ps(x);
                fn mul_add(self, factor: Self, addend: Self) = _mm512_fmadd_ps(self.0, factor.0, addend.0);
                fn greater(self, other: Self) = _mm512_max_ps(self.0, other.0);
                fn lesser(self, other: Self) = _mm512_min_ps(self.0, other.0);
                fn exchange(self, distance: usize) = {
                    let lanes = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
                    _mm512_permutexvar_ps(_mm512_xor_si512(lanes, _mm512_set1_epi32(distance as i32)), self.0)
                };
            }

            #[inline(always)]
            fn write_low_bytes(self, bytes: &mut [i8]) {
                let to = bytes[..Self::LANES].as_mut_ptr();
                // SAFETY: the machine has this instruction set, and the slice has room.
                unsafe { _mm_storeu_si128(to.cast(), _mm512_cvtepi32_epi8(_mm512_castps_si512(self.0))) }
            }
        }
    };
}

avx512! {
    Avx512, "avx512f,avx2,fma,f16c",

    const WIDENS_ONCE: bool = true;
    const WIDE_KEYS: usize = 4;
}
avx512! {
    Avx512Bf16, "avx512bf16,avx512vbmi,avx512bw,avx512vl,avx512f,avx2,fma,f16c",

    const HAS_PAIRS: bool = true;
    const BYPASSES_CACHES: bool = true;

    intrinsics! {
        fn dot_pairs(self, other: Self, sum: Self) =
            _mm512_dpbf16_ps(sum.0, transmute::<__m512, __m512bh>(self.0), transmute::<__m512, __m512bh>(other.0));
    }

    /// Looks up each magnitude's two bytes.
    #[inline(always)]
    fn fp8_to_pairs(self) -> [Self; 2] {
        // SAFETY: the machine has this instruction set, as the module says, and any bits are a valid register.
        unsafe {
            let [low, high] = transmute::<[[u8; 128]; 2], [[__m512i; 2]; 2]>(FP8_MAGNITUDES);
            let codes = _mm512_permutexvar_epi8(transmute::<[u8; 64], __m512i>(FP8_ORDER), _mm512_castps_si512(self.0));
            let signs = _mm512_and_si512(codes, _mm512_set1_epi8(i8::MIN));
            let low = _mm512_permutex2var_epi8(low[0], codes, low[1]);
            let high = _mm512_or_si512(_mm512_permutex2var_epi8(high[0], codes, high[1]), signs);
            transmute::<[__m512i; 2], [Self; 2]>([_mm512_unpacklo_epi8(low, high), _mm512_unpackhi_epi8(low, high)])
        }
    }
}

/// The low bytes and the high bytes of the bf16 that [`Vector::fp8_to_pairs`] makes of each positive code.
const FP8_MAGNITUDES: [[u8; 128]; 2] = {
    let (mut bytes, mut code) = ([[0; 128]; 2], 0);
    while code < 128 {
        [_, _, bytes[0][code], bytes[1][code]] = f16::from_bits((code as u16) << 7).to_f32_const().to_le_bytes();
        code += 1;
    }
    bytes
};

/// The code that each byte must have, so that unpacking leaves the values in the order of [`Vector::fp8_to_pairs`].
/// Unpacking takes eight of each 16 bytes for the first register, and the other eight for the second.
const FP8_ORDER: [u8; 64] = {
    let (mut order, mut byte) = ([0; 64], 0);
    while byte < 64 {
        let (register, value) = (byte / 8 % 2, byte / 16 * 8 + byte % 8);
        order[byte] = (2 * (value % 2 * 16 + value / 2) + register) as u8;
        byte += 1;
    }
    order
};

/// Whether the processor is AMD's.
pub fn is_amd() -> bool {
    let CpuidResult { ebx, edx, ecx, .. } = __cpuid(0);
    [ebx, edx, ecx].map(u32::to_le_bytes).as_flattened() == b"AuthenticAMD"
}
