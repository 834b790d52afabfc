//! The few SIMD operations that the kernels are written in, and their portable form.

#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use std::arch::asm;
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64::{_MM_HINT_NTA, _MM_HINT_T0, _MM_HINT_T1, _mm_prefetch};
use std::array;
use std::ops::{Add, Div, Mul, Sub};

use half::f16;

use crate::reference::{EXP2_LIMIT, EXP2_POLYNOMIAL, EXP2_ROUNDER, SUM_LANES, operand};

/// A register of f32 values. Each operation acts on every lane exactly as its scalar form does.
pub trait Vector:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self> + 'static
{
    /// Values in a register: 8 or 16.
    const LANES: usize;
    /// Rows in the largest tile. Two registers a row, and the operands, fill the register file.
    const ROWS: usize;
    /// Whether [`dot_pairs`](Self::dot_pairs) is one instruction, and so worth laying operands out for.
    const HAS_PAIRS: bool = false;
    /// Whether widening a weight takes the place of an FMA, and so is better done once for many rows.
    const WIDENS_ONCE: bool = false;
    /// Registers across a tile of many queries, for which keys and values are widened once: 2 or 4. With 0, none are.
    const WIDE_KEYS: usize = 0;
    /// Inputs that stay in a cache while a matrix passes by: half of the smallest L2 cache that matters.
    const BAND_BYTES: usize = 256 << 10;
    /// Whether a band's first tile is cut short to expand a compact panel as it goes. It is set where that was measured.
    const SHORTENS_FIRST_TILE: bool = false;
    /// Whether a product's chain is one straight run of code, with no zeroing. It is set where that was measured.
    const UNROLLS_CHAINS: bool = false;
    /// Whether [`prefetch_once`] is faster for compact weights. It is set where that was measured.
    const BYPASSES_CACHES: bool = false;

    /// Runs `body` as a function of its own, compiled for this instruction set. `body` must be `#[inline(always)]`, as
    /// must all that it calls, or it is compiled for the baseline.
    fn compiled<T>(body: impl FnOnce() -> T) -> T;

    fn splat(x: f32) -> Self;
    /// `self * factor + addend`, rounded once.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// `if self > other { self } else { other }`
    fn greater(self, other: Self) -> Self;
    /// `if self < other { self } else { other }`
    fn lesser(self, other: Self) -> Self;
    /// Lane `i` takes the value of lane `i ^ distance`.
    fn exchange(self, distance: usize) -> Self;
    /// Shifts each lane's bits `left`, or right if that is negative. It must be a constant.
    fn shift(self, left: i32) -> Self;
    fn and(self, other: Self) -> Self;
    fn or(self, other: Self) -> Self;
    /// Adds the lanes' bits as integers.
    fn add_bits(self, other: Self) -> Self;

    /// # Safety
    /// `LANES` values must be readable.
    unsafe fn load(from: *const f32) -> Self;
    /// # Safety
    /// `LANES` values must be readable.
    unsafe fn load_f16(from: *const u16) -> Self;
    /// # Safety
    /// `LANES` values must be writable.
    unsafe fn store(self, to: *mut f32);

    /// Each lane's bits are two bf16 values: this is the low one.
    #[inline(always)]
    fn low_bf16(self) -> Self {
        self.shift(16)
    }

    /// The high one of each lane's two bf16 values.
    #[inline(always)]
    fn high_bf16(self) -> Self {
        self.and(Self::splat(f32::from_bits(HIGH_HALF)))
    }

    /// The register's bits are f16 values: these are the first half of them, and the second.
    #[inline(always)]
    fn widen_f16(self) -> [Self; 2] {
        let halves = (&raw const self).cast::<u16>();
        // SAFETY: the register has `2 * LANES` of them.
        unsafe { [Self::load_f16(halves), Self::load_f16(halves.add(Self::LANES))] }
    }

    /// The register's bytes are FP8 codes: these are the [f16](crate::reference::FP8_PER_F16) of each even one, and of
    /// each odd one. Processors widen that type at full speed even where it is subnormal.
    #[inline(always)]
    fn fp8_to_f16(self) -> [Self; 2] {
        let (sign, magnitude) = (in_halves(FP8_IN_F16 & 0x8000), in_halves(FP8_IN_F16 & 0x7fff));
        [self.shift(8).and(sign).or(self.shift(7).and(magnitude)), self.and(sign).or(self.shift(-1).and(magnitude))]
    }

    /// The same values as bf16. A lane's low and high one are those that it gets from [`widen_f16`](Self::widen_f16).
    #[inline(always)]
    fn fp8_to_pairs(self) -> [Self; 2] {
        let mut registers = self.fp8_to_f16();
        for register in &mut registers {
            // A code has so few digits that the low half of its f32 is zero.
            let [low, high] = register.widen_f16();
            *register = low.shift(-16).or(high);
        }
        registers
    }

    /// Each lane of `self` and of `other` is two operands. Adds the product of the high ones to `sum`, and then that of
    /// the low ones.
    #[inline(always)]
    fn dot_pairs(self, other: Self, sum: Self) -> Self {
        self.low_bf16().mul_add(other.low_bf16(), self.high_bf16().mul_add(other.high_bf16(), sum))
    }

    /// The first `LANES` of `values`.
    #[inline(always)]
    fn read(values: &[f32]) -> Self {
        // SAFETY: the slice has `LANES` values.
        unsafe { Self::load(values[..Self::LANES].as_ptr()) }
    }

    /// Sets the first `LANES` of `values`.
    #[inline(always)]
    fn write(self, values: &mut [f32]) {
        // SAFETY: the slice has `LANES` values.
        unsafe { self.store(values[..Self::LANES].as_mut_ptr()) }
    }

    /// Sets the first `LANES` of `bytes` to the lowest byte of each lane's bits.
    #[inline(always)]
    fn write_low_bytes(self, bytes: &mut [i8]) {
        let mut lanes = [0.0; 16];
        self.write(&mut lanes);
        for (byte, lane) in bytes[..Self::LANES].iter_mut().zip(lanes) {
            *byte = lane.to_bits() as i8;
        }
    }

    /// [`operand`] of each lane.
    #[inline(always)]
    fn operand(self) -> Self {
        let mut lanes = [0.0; 16];
        self.write(&mut lanes);
        for lane in &mut lanes[..Self::LANES] {
            *lane = operand(*lane);
        }
        Self::read(&lanes)
    }

    /// Combines the upper half of the lanes into the lower half until one is left.
    #[inline(always)]
    fn fold(mut self, combine: impl Fn(Self, Self) -> Self) -> f32 {
        for distance in [8, 4, 2, 1] {
            if distance < Self::LANES {
                self = combine(self, self.exchange(distance));
            }
        }
        let mut lanes = [0.0; 16];
        self.write(&mut lanes);
        lanes[0]
    }

    /// Ends an interleaved sum as [`crate::reference::fold_lanes`] does. `lanes_from` gives a register of its lanes.
    #[inline(always)]
    fn sum_lanes(mut lanes_from: impl FnMut(usize) -> Self) -> f32 {
        let low = lanes_from(0);
        let lanes = if Self::LANES < SUM_LANES { low + lanes_from(Self::LANES) } else { low };
        lanes.fold(Self::add)
    }

    /// [`crate::reference::exp2`], for lanes that are at most [`EXP2_LIMIT`], or NaN.
    #[inline(always)]
    fn exp2(self) -> Self {
        Self::exp2_each([self])[0]
    }

    /// The same for several registers. They take each step together, so that no step waits for the one before.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "an index names the same register in several arrays")]
    fn exp2_each<const N: usize>(mut fractions: [Self; N]) -> [Self; N] {
        let (mut rounded, mut powers) = (fractions, [Self::splat(EXP2_POLYNOMIAL[0]); N]);
        for at in 0..N {
            let x = fractions[at].greater(Self::splat(-EXP2_LIMIT));
            rounded[at] = x + Self::splat(EXP2_ROUNDER);
            fractions[at] = x - (rounded[at] - Self::splat(EXP2_ROUNDER));
        }
        for &coefficient in &EXP2_POLYNOMIAL[1..] {
            for at in 0..N {
                powers[at] = powers[at].mul_add(fractions[at], Self::splat(coefficient));
            }
        }
        for at in 0..N {
            powers[at] = powers[at] * rounded[at].shift(f32::MANTISSA_DIGITS as i32 - 1);
        }
        powers
    }
}

/// The bits of a lane's high bf16 value.
pub const HIGH_HALF: u32 = 0xffff_0000;

/// The bits of an f16 that an FP8 code's sign and magnitude fill.
pub const FP8_IN_F16: u16 = 0xbf80;

/// A register that has these bits in both halves of each lane.
#[inline(always)]
pub fn in_halves<V: Vector>(bits: u16) -> V {
    V::splat(f32::from_bits(u32::from(bits) * 0x1_0001))
}

/// Bytes of a cache line.
pub const LINE: usize = 64;

/// Defines prefetches, each with its instruction for x86 and its hint for AArch64.
macro_rules! prefetches {
    ($($(#[$doc:meta])* fn $name:ident($address:ident) = $x86:expr, $arm:literal;)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        pub fn $name<T>($address: *const T) {
            #[cfg(target_arch = "x86_64")]
            // SAFETY: a prefetch never faults, and a processor that lacks one skips it.
            unsafe { $x86 };
            #[cfg(target_arch = "aarch64")]
            // SAFETY: as above.
            unsafe {
                asm!(concat!("prfm ", $arm, ", [{}]"), in(reg) $address.addr(), options(nomem, nostack, preserves_flags));
            }
            let _ = $address;
        }
    )*};
}

prefetches! {
    /// Prefetches the cache line at `address`, which need not be valid.
    fn prefetch(address) = _mm_prefetch::<_MM_HINT_T0>(address.cast()), "pldl1keep";
    /// As [`prefetch`], for a line that will not be needed soon: it goes to the L2 cache.
    fn prefetch_far(address) = _mm_prefetch::<_MM_HINT_T1>(address.cast()), "pldl2keep";
    /// As [`prefetch`], for a line that is read once and need not stay in the outer caches.
    fn prefetch_once(address) = _mm_prefetch::<_MM_HINT_NTA>(address.cast()), "pldl1strm";
    /// As [`prefetch`], for a line that will be written. It is taken from any other core that has it.
    fn prefetch_to_write(address) =
        asm!("prefetchw [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags)), "pstl1keep";
}

/// Calls `$kernel` with the run-time row count `$rows`, from 1 to `$vector::ROWS`, as the constant `$name`.
macro_rules! with_rows {
    ($vector:ty, $rows:expr, $name:ident => $kernel:expr) => {
        with_rows!(@ $vector, $rows, $name, $kernel, 1 2 3 4 5 6 7 8 9 10 11 12)
    };
    (@ $vector:ty, $rows:expr, $name:ident, $kernel:expr, $($count:literal)*) => {
        match $rows {
            $($count => if const { $count <= <$vector>::ROWS } {
                const $name: usize = $count;
                $kernel
            } else {
                unreachable!("a tile has too many rows")
            })*
            _ => unreachable!("a tile has too many rows"),
        }
    };
}
pub(super) use with_rows;

/// Repeats `$body` with `$name` as each of some constants. The compiler would not unroll so long a loop.
macro_rules! unrolled {
    ($name:ident in [$($value:literal)*] $body:block) => {$({
        const $name: usize = $value;
        $body
    })*};
}
pub(super) use unrolled;

/// The largest [`Vector::ROWS`].
pub const MAX_ROWS: usize = 12;

/// An array that the compiler vectorizes as the target allows. With `HAS_PAIRS`, tests cover that layout on any machine.
#[derive(Clone, Copy)]
pub struct Portable<const HAS_PAIRS: bool = false>(pub [f32; 8]);

impl<const HAS_PAIRS: bool> Portable<HAS_PAIRS> {
    #[inline(always)]
    fn each(mut self, operation: impl Fn(usize, f32) -> f32) -> Self {
        for lane in 0..Self::LANES {
            self.0[lane] = operation(lane, self.0[lane]);
        }
        self
    }
}

macro_rules! portable_operator {
    ($($operator:ident $method:ident),*) => {$(
        impl<const HAS_PAIRS: bool> $operator for Portable<HAS_PAIRS> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                self.each(|lane, x| x.$method(other.0[lane]))
            }
        }
    )*};
}
portable_operator!(Add add, Sub sub, Mul mul, Div div);

impl<const HAS_PAIRS: bool> Vector for Portable<HAS_PAIRS> {
    const LANES: usize = 8;
    const ROWS: usize = 4;
    const HAS_PAIRS: bool = HAS_PAIRS;

    #[inline(never)]
    fn compiled<T>(body: impl FnOnce() -> T) -> T {
        body()
    }

    #[inline(always)]
    fn splat(x: f32) -> Self {
        Self([x; 8])
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        self.each(|lane, x| x.mul_add(factor.0[lane], addend.0[lane]))
    }

    #[inline(always)]
    fn greater(self, other: Self) -> Self {
        self.each(|lane, x| if x > other.0[lane] { x } else { other.0[lane] })
    }

    #[inline(always)]
    fn lesser(self, other: Self) -> Self {
        self.each(|lane, x| if x < other.0[lane] { x } else { other.0[lane] })
    }

    #[inline(always)]
    fn exchange(self, distance: usize) -> Self {
        self.each(|lane, _| self.0[lane ^ distance])
    }

    #[inline(always)]
    fn shift(self, left: i32) -> Self {
        self.each(|_, x| f32::from_bits(if left >= 0 { x.to_bits() << left } else { x.to_bits() >> -left }))
    }

    #[inline(always)]
    fn and(self, other: Self) -> Self {
        self.each(|lane, x| f32::from_bits(x.to_bits() & other.0[lane].to_bits()))
    }

    #[inline(always)]
    fn or(self, other: Self) -> Self {
        self.each(|lane, x| f32::from_bits(x.to_bits() | other.0[lane].to_bits()))
    }

    #[inline(always)]
    fn add_bits(self, other: Self) -> Self {
        self.each(|lane, x| f32::from_bits(x.to_bits().wrapping_add(other.0[lane].to_bits())))
    }

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self {
        // SAFETY: the caller promises that they are readable.
        Self(unsafe { from.cast::<[f32; 8]>().read_unaligned() })
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u16) -> Self {
        // SAFETY: the caller promises that they are readable.
        let halves = unsafe { from.cast::<[f16; 8]>().read_unaligned() };
        Self(array::from_fn(|lane| halves[lane].to_f32_const()))
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut f32) {
        // SAFETY: the caller promises that they are writable.
        unsafe { to.cast::<[f32; 8]>().write(self.0) }
    }
}
