//! The SIMD operations of products with integer weights, and their portable form.
//!
//! They are apart from [`Vector`] because processors with the same float instructions differ in these.

use std::array;

use super::vector::{Portable, Vector};

/// Operations on the bits of a register. A lane is four bytes, or one `i32`.
pub trait Integers: 'static {
    type V: Vector;
    /// What [`dot`](Self::dot) needs added to each weight: 128 if it takes them unsigned, and otherwise 0.
    const BIAS: u8;
    /// Whether four staggered rows are multiplied at once, and not two side by side. It takes much more code.
    const STAGGERS: bool;
    /// If not 0, [`dot`](Self::dot) adds to 16-bit sums, which hold this many of its results. The weights are then unsigned,
    /// with the bias of their [kernel](super::integer_kernel::IntegerKernel).
    const SHORT_DOTS: usize = 0;

    /// As [`Vector::compiled`].
    fn compiled<T>(body: impl FnOnce() -> T) -> T;

    /// Adds the four products of each lane's `weights` and signed `inputs` to its sum. No input may be -128.
    fn dot(sums: Self::V, weights: Self::V, inputs: Self::V) -> Self::V;
    /// Adds up each lane's two 16-bit sums, if `dot` makes such.
    #[inline(always)]
    fn widen(sums: Self::V) -> Self::V {
        sums
    }
    /// Each lane's `i32` as a float.
    fn to_float(integers: Self::V) -> Self::V;
    fn add_bytes(bytes: Self::V, other: Self::V) -> Self::V;
    /// Sixteen bytes, as [`look_up`](Self::look_up) takes them.
    fn table(bytes: &[u8; 16]) -> Self::V;
    /// The table's entry for each byte of `indices`, all of which are below 16.
    fn look_up(table: Self::V, indices: Self::V) -> Self::V;

    /// A signed byte for each lane.
    ///
    /// # Safety
    /// They must be readable.
    unsafe fn load_i8(from: *const u8) -> Self::V;
    /// An unsigned 16-bit value for each lane. They may be unaligned.
    ///
    /// # Safety
    /// They must be readable.
    unsafe fn load_u16(from: *const u8) -> Self::V;
}

/// A register whose lanes all have these bits.
#[inline(always)]
pub fn splat_bits<V: Vector>(bits: u32) -> V {
    V::splat(f32::from_bits(bits))
}

/// Plain arrays, which the compiler vectorizes as the target allows.
pub struct PortableIntegers;

impl PortableIntegers {
    #[inline(always)]
    fn lanes(register: Portable) -> [u32; 8] {
        register.0.map(f32::to_bits)
    }

    #[inline(always)]
    fn of_lanes(lane: impl Fn(usize) -> u32) -> Portable {
        Portable(array::from_fn(|index| f32::from_bits(lane(index))))
    }

    #[inline(always)]
    fn byte(register: Portable, index: usize) -> u8 {
        register.0[index / 4].to_bits().to_le_bytes()[index % 4]
    }

    #[inline(always)]
    fn of_bytes(byte: impl Fn(usize) -> u8) -> Portable {
        Self::of_lanes(|lane| u32::from_le_bytes(array::from_fn(|at| byte(4 * lane + at))))
    }
}

impl Integers for PortableIntegers {
    type V = Portable;
    const BIAS: u8 = 0;
    const STAGGERS: bool = false;

    #[inline(never)]
    fn compiled<T>(body: impl FnOnce() -> T) -> T {
        body()
    }

    #[inline(never)]
    fn dot(sums: Portable, weights: Portable, inputs: Portable) -> Portable {
        let product = |index| i32::from(Self::byte(weights, index) as i8) * i32::from(Self::byte(inputs, index) as i8);
        Self::of_lanes(|lane| Self::lanes(sums)[lane].wrapping_add_signed((4 * lane..4 * lane + 4).map(product).sum()))
    }

    #[inline(always)]
    fn to_float(integers: Portable) -> Portable {
        Portable(Self::lanes(integers).map(|bits| bits as i32 as f32))
    }

    #[inline(never)]
    fn add_bytes(bytes: Portable, other: Portable) -> Portable {
        Self::of_bytes(|index| Self::byte(bytes, index).wrapping_add(Self::byte(other, index)))
    }

    #[inline(always)]
    fn table(bytes: &[u8; 16]) -> Portable {
        Self::of_bytes(|index| bytes[index % 16])
    }

    #[inline(never)]
    fn look_up(table: Portable, indices: Portable) -> Portable {
        Self::of_bytes(|index| Self::byte(table, usize::from(Self::byte(indices, index) % 16)))
    }

    #[inline(always)]
    unsafe fn load_i8(from: *const u8) -> Portable {
        // SAFETY: the caller promises that they are readable.
        let values = unsafe { from.cast::<[i8; 8]>().read() };
        Self::of_lanes(|lane| i32::from(values[lane]) as u32)
    }

    #[inline(always)]
    unsafe fn load_u16(from: *const u8) -> Portable {
        // SAFETY: the caller promises that they are readable.
        let values = unsafe { from.cast::<[u16; 8]>().read_unaligned() };
        Self::of_lanes(|lane| values[lane].into())
    }
}
