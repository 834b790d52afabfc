//! [`Integers`] for AVX2, AVX-VNNI and AVX-512 VNNI.
//!
//! The methods are safe to call because these types are reached only through [`super::IsaKernels`] that this machine
//! can run.

use std::arch::x86_64::*;
use std::mem::transmute;

use super::integers::Integers;
use super::x86::{Avx2, Avx512};

/// Defines methods that are one expression each, in which registers are of the type `$bits`.
macro_rules! intrinsics {
    ($bits:ty: $(fn $method:ident($($register:ident),*) = $body:expr;)*) => {$(
        #[inline(always)]
        fn $method($($register: Self::V),*) -> Self::V {
            // SAFETY: the machine has this instruction set, as the module says, and any bits are a valid register.
            unsafe {
                $(let $register = transmute::<Self::V, $bits>($register);)*
                transmute::<$bits, Self::V>($body)
            }
        }
    )*};
}

/// Defines the methods that differ only in the names of their intrinsics.
macro_rules! loads {
    ($bits:ty, $features:literal, $table:ident, $i8:ident($load_bytes:ident), $u16:ident($load_halves:ident)) => {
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
        fn table(bytes: &[u8; 16]) -> Self::V {
            // SAFETY: as above, and there are 16 bytes.
            unsafe { transmute::<$bits, Self::V>($table(_mm_loadu_si128(bytes.as_ptr().cast()))) }
        }

        #[inline(always)]
        unsafe fn load_i8(from: *const u8) -> Self::V {
            // SAFETY: the caller promises that they are readable.
            unsafe { transmute::<$bits, Self::V>($i8($load_bytes(from.cast()))) }
        }

        #[inline(always)]
        unsafe fn load_u16(from: *const u8) -> Self::V {
            // SAFETY: the caller promises that they are readable.
            unsafe { transmute::<$bits, Self::V>($u16($load_halves(from.cast()))) }
        }
    };
}

macro_rules! avx2 {
    ($name:ident, $features:literal, $bias:literal, |$sums:ident, $weights:ident, $inputs:ident| $dot:expr, $($extra:tt)*) => {
        pub struct $name;

        impl Integers for $name {
            type V = Avx2;
            const BIAS: u8 = $bias;
            const STAGGERS: bool = $bias != 0;

            $($extra)*

            loads! {
                __m256i, $features,
                _mm256_broadcastsi128_si256, _mm256_cvtepi8_epi32(_mm_loadl_epi64), _mm256_cvtepu16_epi32(_mm_loadu_si128)
            }
            intrinsics! { __m256i:
                fn dot($sums, $weights, $inputs) = $dot;
                fn to_float(integers) = _mm256_castps_si256(_mm256_cvtepi32_ps(integers));
                fn add_bytes(bytes, other) = _mm256_add_epi8(bytes, other);
                fn look_up(table, indices) = _mm256_shuffle_epi8(table, indices);
            }
        }
    };
}

// The sum of two products fits in 16 bits only if the unsigned factors are at most 128. So the inputs take the weights' signs.
avx2! {
    Avx2Integers, "avx2,fma,f16c", 0,
    |sums, weights, inputs| {
        let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(inputs, weights));
        _mm256_add_epi32(sums, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)))
    },
}

/// Narrow weights need no signs moved, and their products add up for a while in 16 bits. That halves the instructions.
macro_rules! avx2_narrow {
    ($name:ident, $short_dots:literal) => {
        avx2! {
            $name, "avx2,fma,f16c", 0,
            |sums, weights, inputs| _mm256_add_epi16(sums, _mm256_maddubs_epi16(weights, inputs)),

            const SHORT_DOTS: usize = $short_dots;
            intrinsics!(__m256i: fn widen(sums) = _mm256_madd_epi16(sums, _mm256_set1_epi16(1)););
        }
    };
}

avx2_narrow!(Avx2FourBits, 8);
avx2_narrow!(Avx2SixBits, 2);
avx2!(AvxVnni, "avxvnni,avx2,fma,f16c", 128, |sums, weights, inputs| _mm256_dpbusd_avx_epi32(sums, weights, inputs),);

pub struct Avx512Vnni;

impl Avx512Vnni {
    pub fn is_present() -> bool {
        is_x86_feature_detected!("avx512vnni") && is_x86_feature_detected!("avx512bw")
    }
}

impl Integers for Avx512Vnni {
    type V = Avx512;
    const BIAS: u8 = 128;
    const STAGGERS: bool = true;

    loads! {
        __m512i, "avx512vnni,avx512bw,avx512f,avx2,fma,f16c",
        _mm512_broadcast_i32x4, _mm512_cvtepi8_epi32(_mm_loadu_si128), _mm512_cvtepu16_epi32(_mm256_loadu_si256)
    }
    intrinsics! { __m512i:
        fn dot(sums, weights, inputs) = _mm512_dpbusd_epi32(sums, weights, inputs);
        fn to_float(integers) = _mm512_castps_si512(_mm512_cvtepi32_ps(integers));
        fn add_bytes(bytes, other) = _mm512_add_epi8(bytes, other);
        fn look_up(table, indices) = _mm512_shuffle_epi8(table, indices);
    }
}
