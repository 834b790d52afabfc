//! Panels of FP8 codes, which stay 8 bits in memory.
//!
//! One register holds two of a [group](super::planes): each 16-bit value has a code of the first in its low byte, and
//! one of the second in its high byte.

use super::planes::{GROUP, Groups, Planes, STRIPE};
use super::vector::Vector;

/// Registers that hold a group.
const KEPT: usize = 2;
/// Registers that hold a stripe.
pub const PLANES: usize = STRIPE / GROUP * KEPT;

/// Fills a panel from `whole`, which has a code in each value.
///
/// # Safety
/// `whole` must be as many stripes as the panel has room for. Nothing else may use the panel meanwhile.
pub unsafe fn compress(planes: &Planes, whole: &[u16]) {
    for (index, both) in whole.chunks_exact(2 * planes.width).enumerate() {
        let (firsts, seconds) = both.split_at(planes.width);
        // SAFETY: the caller's promise.
        let kept =
            unsafe { std::slice::from_raw_parts_mut(planes.register(KEPT, index / KEPT, index % KEPT), planes.width) };
        for (kept, (first, second)) in kept.iter_mut().zip(firsts.iter().zip(seconds)) {
            *kept = first | second << 8;
        }
    }
}

/// The code that the whole panel had at `slot`.
///
/// # Safety
/// `slot` must be inside the panel.
#[inline(always)]
pub unsafe fn code(planes: &Planes, slot: usize) -> u8 {
    let (register, lane) = (slot >> planes.width.ilog2(), slot & (planes.width - 1));
    // SAFETY: the caller's promise.
    let kept = unsafe { planes.register(KEPT, register / GROUP, register % GROUP / 2).add(lane).read() };
    kept.to_le_bytes()[register % 2]
}

/// Yields the groups of a panel as [f16](Vector::fp8_to_f16), or with `IN_PAIRS` as [bf16](Vector::fp8_to_pairs).
pub struct Fp8Groups<const IN_PAIRS: bool>(pub Planes);

impl<V: Vector, const IN_PAIRS: bool> Groups<V> for Fp8Groups<IN_PAIRS> {
    const IS_F16: bool = !IN_PAIRS;

    #[inline(always)]
    fn end_stripe(&mut self) {
        self.0.end_stripe(PLANES);
    }

    #[inline(always)]
    unsafe fn next(&mut self) -> [V; GROUP] {
        // SAFETY: the caller's promise.
        let [first, second] = unsafe { self.0.next::<V, KEPT>() };
        let ([a, b], [c, d]) = match IN_PAIRS {
            true => (first.fp8_to_pairs(), second.fp8_to_pairs()),
            false => (first.fp8_to_f16(), second.fp8_to_f16()),
        };
        [a, b, c, d]
    }
}
