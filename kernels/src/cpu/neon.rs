//! [`Vector`] and [`Integers`] for NEON, which every AArch64 processor has.
//!
//! A vector is two of its 32 registers. Nothing here has been timed on a real processor.

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};
use std::mem::transmute;
use std::ops::{Add, Div, Mul, Sub};

use super::integers::Integers;
use super::vector::{FP8_IN_F16, Vector, in_halves};

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Neon([float32x4_t; 2]);

/// Works out `$body` for both halves of some vectors. Each is named and typed for it, and it gives a `$result`.
macro_rules! halves {
    (|$($name:ident: $bits:ty = $vector:ident),*| -> $result:ty $body:block) => {
        // SAFETY: NEON is part of the baseline, and any bits are a valid register.
        unsafe {
            $(let $name = transmute::<Neon, [$bits; 2]>($vector);)*
            transmute::<[$result; 2], Neon>([{ $(let $name = $name[0];)* $body }, { $(let $name = $name[1];)* $body }])
        }
    };
}

macro_rules! operators {
    ($($operator:ident $method:ident $intrinsic:ident),*) => {$(
        impl $operator for Neon {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                halves!(|x: float32x4_t = self, y: float32x4_t = other| -> float32x4_t { $intrinsic(x, y) })
            }
        }
    )*};
}
operators!(Add add vaddq_f32, Sub sub vsubq_f32, Mul mul vmulq_f32, Div div vdivq_f32);

/// Defines the methods that take lanes as integers.
macro_rules! bit_methods {
    ($($method:ident $intrinsic:ident),*) => {$(
        #[inline(always)]
        fn $method(self, other: Self) -> Self {
            halves!(|x: uint32x4_t = self, y: uint32x4_t = other| -> uint32x4_t { $intrinsic(x, y) })
        }
    )*};
}

/// Defines the methods that choose by a comparison. NEON's own maximum and minimum treat NaNs and zeros differently.
macro_rules! choices {
    ($($method:ident $compare:ident),*) => {$(
        #[inline(always)]
        fn $method(self, other: Self) -> Self {
            halves!(|x: float32x4_t = self, y: float32x4_t = other| -> uint32x4_t {
                vbslq_u32($compare(x, y), vreinterpretq_u32_f32(x), vreinterpretq_u32_f32(y))
            })
        }
    )*};
}

impl Vector for Neon {
    const LANES: usize = 8;
    /// With six, the compiler spills a tile's sums.
    const ROWS: usize = 4;
    const WIDE_KEYS: usize = 2;

    #[inline(never)]
    fn compiled<T>(body: impl FnOnce() -> T) -> T {
        body()
    }

    bit_methods!(and vandq_u32, or vorrq_u32, add_bits vaddq_u32);
    choices!(greater vcgtq_f32, lesser vcltq_f32);

    #[inline(always)]
    fn splat(x: f32) -> Self {
        // SAFETY: NEON is part of the baseline.
        Self([unsafe { vdupq_n_f32(x) }; 2])
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        halves!(|x: float32x4_t = self, y: float32x4_t = factor, sum: float32x4_t = addend| -> float32x4_t {
            vfmaq_f32(sum, x, y)
        })
    }

    #[inline(always)]
    fn exchange(self, distance: usize) -> Self {
        let swapped = if distance & 4 == 0 { self } else { Self([self.0[1], self.0[0]]) };
        halves!(|x: uint32x4_t = swapped| -> uint32x4_t {
            let x = if distance & 2 == 0 { x } else { vextq_u32::<2>(x, x) };
            if distance & 1 == 0 { x } else { vrev64q_u32(x) }
        })
    }

    #[inline(always)]
    fn shift(self, left: i32) -> Self {
        halves!(|x: uint32x4_t = self| -> uint32x4_t { vshlq_u32(x, vdupq_n_s32(left)) })
    }

    #[inline(always)]
    fn fp8_to_f16(self) -> [Self; 2] {
        // Each is a signed byte times 128.
        let even = halves!(|x: int16x8_t = self| -> int16x8_t { vshrq_n_s16::<1>(vshlq_n_s16::<8>(x)) });
        let odd = halves!(|x: int16x8_t = self| -> int16x8_t { vshrq_n_s16::<1>(x) });
        [even.and(in_halves(FP8_IN_F16)), odd.and(in_halves(FP8_IN_F16))]
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the caller promises that they are readable.
        unsafe { from.cast::<Self>().read_unaligned() }
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u16) -> Self {
        // SAFETY: the caller promises that they are readable.
        unsafe {
            let halves = from.cast::<float16x8_t>().read_unaligned();
            Self([vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves)])
        }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the caller promises that they are writable.
        unsafe { to.cast::<Self>().write_unaligned(self) }
    }
}

/// With `HAS_DOT` it uses `sdot`, and is reached only through [`super::IsaKernels`] of a machine that has that.
pub struct NeonIntegers<const HAS_DOT: bool>;

/// Whether the processor has `sdot`, as those since Graviton 2 do.
pub fn has_dot() -> bool {
    is_aarch64_feature_detected!("dotprod")
}

/// Rust has no stable intrinsic for it.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut sums: int32x4_t, weights: int8x16_t, inputs: int8x16_t) -> int32x4_t {
    // SAFETY: it touches only these registers.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.16b",
            inout(vreg) sums, in(vreg) weights, in(vreg) inputs,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

impl<const HAS_DOT: bool> Integers for NeonIntegers<HAS_DOT> {
    type V = Neon;
    const BIAS: u8 = 0;
    const STAGGERS: bool = false;

    #[inline(always)]
    fn compiled<T>(body: impl FnOnce() -> T) -> T {
        #[inline(never)]
        #[target_feature(enable = "dotprod")]
        fn enabled<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
        // SAFETY: the machine has the instruction, as the type says.
        if HAS_DOT { unsafe { enabled(body) } } else { Neon::compiled(body) }
    }

    #[inline(always)]
    fn dot(sums: Neon, weights: Neon, inputs: Neon) -> Neon {
        halves!(|sums: int32x4_t = sums, w: int8x16_t = weights, x: int8x16_t = inputs| -> int32x4_t {
            if HAS_DOT {
                sdot(sums, w, x)
            } else {
                // Two products fit in 16 bits, since no input is -128.
                vpadalq_s16(sums, vpaddq_s16(vmull_s8(vget_low_s8(w), vget_low_s8(x)), vmull_high_s8(w, x)))
            }
        })
    }

    #[inline(always)]
    fn to_float(integers: Neon) -> Neon {
        halves!(|x: int32x4_t = integers| -> float32x4_t { vcvtq_f32_s32(x) })
    }

    #[inline(always)]
    fn add_bytes(bytes: Neon, other: Neon) -> Neon {
        halves!(|x: uint8x16_t = bytes, y: uint8x16_t = other| -> uint8x16_t { vaddq_u8(x, y) })
    }

    #[inline(always)]
    fn table(bytes: &[u8; 16]) -> Neon {
        // SAFETY: any bits are a valid register.
        unsafe { transmute::<[[u8; 16]; 2], Neon>([*bytes; 2]) }
    }

    #[inline(always)]
    fn look_up(table: Neon, indices: Neon) -> Neon {
        halves!(|table: uint8x16_t = table, at: uint8x16_t = indices| -> uint8x16_t { vqtbl1q_u8(table, at) })
    }

    #[inline(always)]
    unsafe fn load_i8(from: *const u8) -> Neon {
        // SAFETY: the caller promises that they are readable.
        unsafe {
            let values = vmovl_s8(vld1_s8(from.cast()));
            transmute::<[int32x4_t; 2], Neon>([vmovl_s16(vget_low_s16(values)), vmovl_high_s16(values)])
        }
    }

    #[inline(always)]
    unsafe fn load_u16(from: *const u8) -> Neon {
        // SAFETY: the caller promises that they are readable.
        unsafe {
            let values = vreinterpretq_u16_u8(vld1q_u8(from));
            transmute::<[uint32x4_t; 2], Neon>([vmovl_u16(vget_low_u16(values)), vmovl_high_u16(values)])
        }
    }
}
