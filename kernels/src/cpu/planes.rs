//! Panels that are kept in fewer than 16 bits a weight, and expanded in registers.
//!
//! Such a panel expands to *stripes* of 16 registers, each of which is four *groups*. For a core that reads best
//! interleaved, the registers that hold a stripe lie in as many distant *planes*, each of which runs through all the
//! panels of a matrix. Otherwise they follow one another.

use super::vector::{Vector, prefetch, prefetch_once};

/// Registers in a group.
pub const GROUP: usize = 4;
/// Registers in a stripe.
pub const STRIPE: usize = 16;

/// Yields the groups of a panel in order, as a panel of 16-bit weights would have them.
pub trait Groups<V> {
    /// Whether they are f16, and not bf16.
    const IS_F16: bool;

    /// # Safety
    /// The stripe must be in the panel, and have another group.
    unsafe fn next(&mut self) -> [V; GROUP];
    /// Turns to the next stripe, once this one has yielded its groups.
    fn end_stripe(&mut self);
}

/// Where the rest of a panel is.
#[derive(Clone, Copy)]
pub struct Planes {
    pub start: *mut u16,
    /// From one register of a stripe to the next.
    pub register_stride: usize,
    /// From one stripe to the next. Strides are in bytes.
    pub stripe_stride: usize,
    /// How far ahead of a register memory is brought into the L1 cache.
    pub ahead_bytes: usize,
    /// 16-bit values in a register.
    pub width: usize,
}

impl Planes {
    /// Register `at` of the `kept` that hold `group`.
    #[inline(always)]
    pub fn register(&self, kept: usize, group: usize, at: usize) -> *mut u16 {
        let (stripe, register) = (group / (STRIPE / GROUP), group % (STRIPE / GROUP) * kept + at);
        self.start.wrapping_byte_add(stripe * self.stripe_stride + register * self.register_stride)
    }

    /// Reads the `KEPT` registers that hold the next group.
    ///
    /// # Safety
    /// As for [`Groups::next`].
    #[inline(always)]
    pub unsafe fn next<V: Vector, const KEPT: usize>(&mut self) -> [V; KEPT] {
        let mut kept = [V::splat(0.0); KEPT];
        for register in &mut kept {
            let ahead = self.start.wrapping_byte_add(self.ahead_bytes);
            if V::BYPASSES_CACHES {
                prefetch_once(ahead)
            } else {
                prefetch(ahead)
            }
            // SAFETY: the caller's promise.
            *register = unsafe { V::load(self.start.cast()) };
            self.start = self.start.wrapping_byte_add(self.register_stride);
        }
        kept
    }

    /// Turns to the next stripe, once it has read all `planes` registers of this one.
    #[inline(always)]
    pub fn end_stripe(&mut self, planes: usize) {
        self.start = self.start.wrapping_byte_add(self.stripe_stride.wrapping_sub(planes * self.register_stride));
    }
}
