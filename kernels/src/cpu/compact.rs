//! bf16 weights in 12 bits each, with nothing lost. A decode step is as fast as memory, so it gains what this saves.
//!
//! Nearly all the weights of one output lie within 16 powers of two of its largest. Such a weight is kept as its sign and
//! the 11 bits by which its magnitude exceeds a *base*. Any other is kept whole, as a [`Patch`].
//!
//! A compact panel is two registers of bases, which the panel's registers use in turn, and then three registers for each
//! *group* of four. Bits 11 to 14 of their values hold the fourth register.

use super::vector::Vector;

/// Registers in a group.
pub const GROUP: usize = 4;
/// Registers that hold a group.
pub const KEPT: usize = 3;
const BASES: usize = 2;

const SIGN: u16 = 0x8000;
const EXPONENT: u16 = 0x7f80;
const EXCESS: u16 = 0x07ff;
/// For each piece of the fourth value: the register that has it, how far left of its place it is there, and its bits.
const PIECES: [(usize, i32, u16); 4] = [(0, 4, 0x0780), (1, 8, 0x0078), (2, 11, 0x0007), (2, -1, SIGN)];

/// A weight that is below its base. A panel's patches ascend, and end with [`Patch::END`].
#[derive(Clone, Copy)]
pub struct Patch {
    slot: u32,
    value: u16,
}

impl Patch {
    pub const END: Self = Self { slot: u32::MAX, value: 0 };
}

/// The 16-bit values that hold a panel of `len`, in registers of `width`.
pub fn compact_len(len: usize, width: usize) -> usize {
    BASES * width + len / GROUP * KEPT
}

/// Fills `compact` from `panel`, which is whole groups of registers of `WIDTH` values, and returns its patches.
pub fn compress<const WIDTH: usize>(panel: &[u16], compact: &mut [u16]) -> Vec<Patch> {
    let registers = panel.as_chunks::<WIDTH>().0;
    let mut bases = [[0; WIDTH]; BASES];
    for registers in registers.as_chunks::<BASES>().0 {
        for (base, value) in bases.as_flattened_mut().iter_mut().zip(registers.as_flattened()) {
            *base = (value & EXPONENT).saturating_sub(EXCESS & EXPONENT).max(*base);
        }
    }
    let (head, rest) = compact.as_chunks_mut::<WIDTH>().0.split_at_mut(BASES);
    head.copy_from_slice(&bases);

    let mut patches = Vec::new();
    let groups = registers.as_chunks::<GROUP>().0.iter().zip(rest.as_chunks_mut::<KEPT>().0);
    for (index, (group, kept)) in groups.enumerate() {
        let (mut short, mut shortfall) = (*group, 0);
        for (register, bases) in short.iter_mut().zip(bases.iter().cycle()) {
            for (value, base) in register.iter_mut().zip(bases) {
                shortfall |= base.saturating_sub(*value & !SIGN);
                *value = *value & SIGN | (*value & !SIGN).saturating_sub(*base);
            }
        }
        let [first, second, third, fourth] = short;
        *kept = [first, second, third];
        for (register, left, bits) in PIECES {
            for (value, fourth) in kept[register].iter_mut().zip(fourth) {
                *value |= shifted(fourth & bits, left);
            }
        }
        if shortfall != 0 {
            let values = (index * GROUP * WIDTH..).zip(group.as_flattened()).zip(bases.as_flattened().iter().cycle());
            let below = values.filter(|&((_, value), &base)| value & !SIGN < base);
            patches.extend(below.map(|((slot, &value), _)| Patch { slot: slot as u32, value }));
        }
    }
    patches.push(Patch::END);
    patches
}

#[inline(always)]
fn shifted(value: u16, left: i32) -> u16 {
    if left >= 0 { value << left } else { value >> -left }
}

/// The value that the whole panel had at `slot`.
pub fn value(compact: &[u16], patches: &[Patch], width: usize, slot: usize) -> u16 {
    if let Ok(found) = patches.binary_search_by_key(&slot, |patch| patch.slot as usize) {
        return patches[found].value;
    }
    let (register, lane) = (slot >> width.ilog2(), slot & (width - 1));
    let kept = |at| compact[(BASES + register / GROUP * KEPT + at) * width + lane];
    let short = match register % GROUP {
        KEPT => PIECES.iter().fold(0, |short, &(at, left, bits)| short | shifted(kept(at), -left) & bits),
        at => kept(at) & (SIGN | EXCESS),
    };
    short + compact[register % BASES * width + lane]
}

/// Yields the groups of a compact panel, in order.
#[derive(Clone, Copy)]
pub struct Groups<V> {
    bases: [V; BASES],
    next: *const f32,
    patch: *const Patch,
    /// Of the next group.
    first_slot: u32,
}

impl<V: Vector> Groups<V> {
    /// # Safety
    /// These must be a panel that was compressed for `V`, and its patches.
    #[inline(always)]
    pub unsafe fn new(compact: *const u16, patch: *const Patch) -> Self {
        let start = compact.cast::<f32>();
        // SAFETY: the caller's promise.
        let bases = unsafe { [V::load(start), V::load(start.add(V::LANES))] };
        Self { bases, next: start.wrapping_add(BASES * V::LANES), patch, first_slot: 0 }
    }

    /// # Safety
    /// The panel must have another group.
    #[inline(always)]
    pub unsafe fn next(&mut self) -> [V; GROUP] {
        // SAFETY: the caller's promise.
        let kept =
            unsafe { [V::load(self.next), V::load(self.next.add(V::LANES)), V::load(self.next.add(2 * V::LANES))] };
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
                    words.as_mut_ptr().cast::<u16>().add((slot - first) as usize).write(value);
                    self.patch = self.patch.add(1);
                }
                group = words.assume_init();
            }
        }
        (self.next, self.first_slot) = (self.next.wrapping_add(KEPT * V::LANES), end);
        group
    }
}

#[inline(always)]
fn in_halves<V: Vector>(bits: u16) -> V {
    V::splat(f32::from_bits(u32::from(bits) * 0x1_0001))
}
