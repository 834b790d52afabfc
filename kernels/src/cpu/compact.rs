//! Lossless compression of bf16 weights to 12 bits each. A decode step is bound by memory bandwidth, so it gains what
//! this saves.
//!
//! Nearly all the weights of one output lie within 16 powers of two of its largest. Such a weight is kept as its sign and
//! the 11 bits by which its magnitude exceeds a *base*. Any other is kept whole, as a [`Patch`].
//!
//! A compact panel has two registers of bases, which the panel's registers use in turn, and three registers for each
//! [group](super::planes) of four. Bits 11 to 14 of their values hold the fourth register.

use super::planes::{GROUP, Groups, Planes, STRIPE};
use super::vector::{Vector, in_halves, prefetch};

/// Registers that hold a group.
const KEPT: usize = 3;
pub const BASES: usize = 2;
/// Registers that hold a stripe.
pub const PLANES: usize = STRIPE / GROUP * KEPT;

const SIGN: u16 = 0x8000;
const EXPONENT: u16 = 0x7f80;
const EXCESS: u16 = 0x07ff;
/// For each piece of the fourth value: the register that has it, how far left of its place it is there, and its bits.
const PIECES: [(usize, i32, u16); 4] = [(0, 4, 0x0780), (1, 8, 0x0078), (2, 11, 0x0007), (2, -1, SIGN)];

/// A weight that is below its base. A panel's patches ascend, and end with [`Patch::END`].
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Patch {
    slot: u32,
    /// Its 16 bits. The field is wider, so that a patch has no padding and can be saved as bytes.
    value: u32,
}

impl Patch {
    pub const END: Self = Self { slot: u32::MAX, value: 0 };
}

/// Where a compact panel is.
#[derive(Clone, Copy)]
pub struct Panel {
    pub bases: *mut u16,
    pub planes: Planes,
}

impl Panel {
    /// Fills the panel from the uncompressed `whole`, and returns its patches.
    ///
    /// # Safety
    /// `WIDTH` must be its width, and `whole` as many stripes as it has room for. Nothing else may use it meanwhile.
    pub unsafe fn compress<const WIDTH: usize>(&self, whole: &[u16]) -> Vec<Patch> {
        let registers = whole.as_chunks::<WIDTH>().0;
        let mut bases = [[0; WIDTH]; BASES];
        for registers in registers.as_chunks::<BASES>().0 {
            for (base, value) in bases.as_flattened_mut().iter_mut().zip(registers.as_flattened()) {
                *base = (value & EXPONENT).saturating_sub(EXCESS & EXPONENT).max(*base);
            }
        }
        // SAFETY: the caller's promise.
        unsafe { self.bases.cast::<[[u16; WIDTH]; BASES]>().write(bases) };

        let mut patches = Vec::new();
        for (index, group) in registers.as_chunks::<GROUP>().0.iter().enumerate() {
            let (mut short, mut shortfall) = (*group, 0);
            for (register, bases) in short.iter_mut().zip(bases.iter().cycle()) {
                for (value, base) in register.iter_mut().zip(bases) {
                    shortfall |= base.saturating_sub(*value & !SIGN);
                    *value = *value & SIGN | (*value & !SIGN).saturating_sub(*base);
                }
            }
            let [mut kept @ .., fourth] = short;
            for (register, left, bits) in PIECES {
                for (value, fourth) in kept[register].iter_mut().zip(fourth) {
                    *value |= shifted(fourth & bits, left);
                }
            }
            for (at, register) in kept.into_iter().enumerate() {
                // SAFETY: the caller's promise.
                unsafe { self.planes.register(KEPT, index, at).cast::<[u16; WIDTH]>().write(register) };
            }
            if shortfall != 0 {
                let slots = (index * GROUP * WIDTH..).zip(group.as_flattened());
                let values = slots.zip(bases.as_flattened().iter().cycle());
                let below = values.filter(|&((_, value), &base)| value & !SIGN < base);
                patches.extend(below.map(|((slot, &value), _)| Patch { slot: slot as u32, value: value.into() }));
            }
        }
        patches.push(Patch::END);
        patches
    }

    /// The value that the uncompressed panel had at `slot`.
    ///
    /// # Safety
    /// `slot` must be inside the panel.
    #[inline(always)]
    pub unsafe fn value(&self, patches: &[Patch], slot: usize) -> u16 {
        let width = self.planes.width;
        let (register, lane) = (slot >> width.ilog2(), slot & (width - 1));
        // SAFETY: the caller's promise.
        let read = |register: *mut u16| unsafe { register.add(lane).read() };
        let kept = |at| read(self.planes.register(KEPT, register / GROUP, at));
        let short = match register % GROUP {
            KEPT => PIECES.iter().fold(0, |short, &(at, left, bits)| short | shifted(kept(at), -left) & bits),
            at => kept(at) & (SIGN | EXCESS),
        };
        // A weight that has a patch has no excess.
        if short & EXCESS == 0
            && let Ok(found) = patches.binary_search_by_key(&slot, |patch| patch.slot as usize)
        {
            return patches[found].value as u16;
        }
        short + read(self.bases.wrapping_add(register % BASES * width))
    }
}

#[inline(always)]
fn shifted(value: u16, left: i32) -> u16 {
    if left >= 0 { value << left } else { value >> -left }
}

/// Yields the groups of a compact panel, in order.
#[derive(Clone, Copy)]
pub struct CompactGroups<V> {
    bases: [V; BASES],
    planes: Planes,
    patch: *const Patch,
    /// The first slot of the next group.
    first_slot: u32,
}

impl<V: Vector> CompactGroups<V> {
    /// # Safety
    /// These must be a panel that was compressed for `V`, and its patches.
    #[inline(always)]
    pub unsafe fn new(panel: Panel, patch: *const Patch) -> Self {
        let bases = panel.bases.cast::<f32>();
        // Prefetches the bases of the next panel.
        prefetch(bases.wrapping_add(BASES * V::LANES));
        prefetch(bases.wrapping_add((BASES + 1) * V::LANES));
        // SAFETY: the caller's promise.
        let bases = unsafe { [V::load(bases), V::load(bases.add(V::LANES))] };
        Self { bases, planes: panel.planes, patch, first_slot: 0 }
    }
}

impl<V: Vector> Groups<V> for CompactGroups<V> {
    const IS_F16: bool = false;

    #[inline(always)]
    fn end_stripe(&mut self) {
        self.planes.end_stripe(PLANES);
    }

    #[inline(always)]
    unsafe fn next(&mut self) -> [V; GROUP] {
        // SAFETY: the caller's promise.
        let kept = unsafe { self.planes.next::<V, KEPT>() };
        let mut group = [V::splat(0.0); GROUP];
        for at in 0..KEPT {
            group[at] = kept[at].and(in_halves(SIGN | EXCESS));
        }
        for (at, left, bits) in PIECES {
            group[KEPT] = group[KEPT].or(kept[at].shift(-left).and(in_halves(bits)));
        }
        for (at, register) in group.iter_mut().enumerate() {
            *register = register.add_bits(self.bases[at % BASES]);
        }

        let (first, end) = (self.first_slot, self.first_slot + (GROUP * 2 * V::LANES) as u32);
        // SAFETY: the last patch is past every group, and any other that is before `end` is in this group.
        unsafe {
            if (*self.patch).slot < end {
                let mut words = std::mem::MaybeUninit::new(group);
                while (*self.patch).slot < end {
                    let Patch { slot, value } = *self.patch;
                    words.as_mut_ptr().cast::<u16>().add((slot - first) as usize).write(value as u16);
                    self.patch = self.patch.add(1);
                }
                group = words.assume_init();
            }
        }
        self.first_slot = end;
        group
    }
}
