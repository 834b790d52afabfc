//! Unpacks a quantized panel into registers, a block at a time.
//!
//! It branches on the layout at run time. The branches are predictable, one row leaves time to spare while it waits for
//! memory, and many rows share the cost. So one kernel serves every format.

use baton_program::{Factor, FactorType, QUANTIZED_BLOCK};

use super::{EACH_BYTE, Layout, WORDS};
use crate::cpu::integers::{Integers, splat_bits};
use crate::cpu::prefetch::RUN_AHEAD_BYTES;
use crate::cpu::vector::{LINE, Vector, prefetch_once, unrolled};

/// The weights of a panel for 32 inputs, in `GROUPS` groups. Each pair of registers is the low and the high columns.
pub struct Block<V, const GROUPS: usize> {
    /// The codes' values, plus the bias.
    pub words: [[V; 2]; WORDS],
    pub scales: [[V; 2]; GROUPS],
    pub offsets: [[V; 2]; GROUPS],
}

/// The rest of a panel.
pub struct Unpacker<I: Integers, const GROUPS: usize> {
    next: *const u8,
    bits: usize,
    table: I::V,
    /// What is added to codes of 5 or 6 bits.
    added: I::V,
    /// The scale's, and then the offset's.
    fine: [Run<I::V, GROUPS>; 2],
    coarse: [Run<I::V, 1>; 2],
}

/// The current run of a factor.
#[derive(Clone, Copy)]
struct Run<V, const GROUPS: usize> {
    values: [[V; 2]; GROUPS],
    kind: FactorType,
    blocks: usize,
    blocks_left: usize,
}

impl<V: Vector, const GROUPS: usize> Run<V, GROUPS> {
    /// An absent factor is 1 for ever.
    #[inline(always)]
    fn new(factor: Option<Factor>) -> Self {
        let values = [[V::splat(1.0); 2]; GROUPS];
        match factor {
            Some(Factor { span, kind }) => {
                Self { values, kind, blocks: span.div_ceil(QUANTIZED_BLOCK), blocks_left: 0 }
            }
            None => Self { values, kind: FactorType::F32, blocks: 0, blocks_left: usize::MAX },
        }
    }

    /// Goes on to the next block. If a run starts there, `next` must point to it, and is moved past it.
    #[inline(always)]
    unsafe fn advance<I: Integers<V = V>>(&mut self, next: &mut *const u8) {
        if self.blocks_left == 0 {
            self.blocks_left = self.blocks;
            macro_rules! read {
                ($bytes:literal, |$from:ident| $value:expr) => {
                    for value in self.values.as_flattened_mut() {
                        let $from = *next;
                        // SAFETY: the caller's promise.
                        (*value, *next) = unsafe { ($value, $from.add($bytes * V::LANES)) };
                    }
                };
            }
            if self.kind == FactorType::F16 {
                read!(2, |from| V::load_f16(from.cast()));
            } else if self.kind == FactorType::I8 {
                read!(1, |from| I::to_float(I::load_i8(from)));
            } else {
                match self.kind {
                    FactorType::E8m0 => read!(1, |from| I::load_i8(from).and(splat_bits(0xff)).shift(23)),
                    // The bits are first those of an f32 that is 2^120 times too small.
                    FactorType::E4m3 => read!(1, |from| I::load_i8(from).shift(20) * splat_bits((127 + 120) << 23)),
                    FactorType::Bf16 => read!(2, |from| I::load_u16(from).shift(16)),
                    _ => read!(4, |from| V::load(from.cast())),
                }
            }
        }
        self.blocks_left -= 1;
    }
}

impl<I: Integers, const GROUPS: usize> Unpacker<I, GROUPS> {
    #[inline(always)]
    pub fn new(layout: &Layout, panel: *const u8) -> Self {
        let [scale, coarse_scale, offset, coarse_offset] = layout.quantization.factors();
        Self {
            next: panel,
            bits: layout.bits,
            table: I::table(&layout.table),
            added: splat_bits(u32::from(layout.table[0]) * EACH_BYTE),
            fine: [Run::new(scale), Run::new(offset)],
            coarse: [Run::new(coarse_scale), Run::new(coarse_offset)],
        }
    }

    /// Without `HAS_OFFSETS`, the offsets mean nothing.
    ///
    /// # Safety
    /// The panel must have another block, and its layout must be for `I`, `GROUPS` and `HAS_OFFSETS`.
    #[inline(always)]
    pub unsafe fn next<const HAS_OFFSETS: bool>(&mut self) -> Block<I::V, GROUPS> {
        // The factors of a block are seldom more than two lines.
        self.prefetch(2 * LINE);
        // SAFETY: the caller's promise.
        unsafe {
            let scales = self.product(0);
            let offsets = if HAS_OFFSETS { self.product(1) } else { scales };
            let words = match self.bits {
                4 => self.words::<4>(),
                8 => self.words::<8>(),
                6 => self.words::<6>(),
                _ => self.words::<5>(),
            };
            Block { words, scales, offsets }
        }
    }

    #[inline(always)]
    fn prefetch(&self, bytes: usize) {
        for line in 0..bytes / LINE {
            prefetch_once(self.next.wrapping_add(RUN_AHEAD_BYTES + line * LINE));
        }
    }

    #[inline(always)]
    unsafe fn product(&mut self, which: usize) -> [[I::V; 2]; GROUPS] {
        // SAFETY: the caller's promise.
        unsafe {
            self.fine[which].advance::<I>(&mut self.next);
            self.coarse[which].advance::<I>(&mut self.next);
        }
        let (mut product, [[low, high]]) = (self.fine[which].values, self.coarse[which].values);
        for group in &mut product {
            *group = [group[0] * low, group[1] * high];
        }
        product
    }

    #[inline(always)]
    unsafe fn words<const BITS: usize>(&mut self) -> [[I::V; 2]; WORDS] {
        let (from, register_bytes) = (self.next, size_of::<I::V>());
        self.prefetch(2 * BITS * register_bytes);
        self.next = from.wrapping_add(2 * BITS * register_bytes);
        let mut words = [[self.table; 2]; WORDS];
        unrolled!(WORD in [0 1 2 3 4 5 6 7] {
            // SAFETY: the caller's promise.
            words[WORD] = unsafe { [self.register::<BITS>(from, 2 * WORD), self.register::<BITS>(from, 2 * WORD + 1)] };
        });
        words
    }

    /// One of the 16 registers of the block whose codes start at `from`. `index` must be a constant.
    #[inline(always)]
    unsafe fn register<const BITS: usize>(&self, from: *const u8, index: usize) -> I::V {
        let from = from.cast::<I::V>();
        // SAFETY: the caller's promise.
        let first = unsafe { I::V::load(from.add(if BITS == 8 { index } else { index / 2 }).cast()) };
        let nibbles = if index.is_multiple_of(2) { first } else { first.shift(-4) }.and(splat_bits(15 * EACH_BYTE));
        match BITS {
            8 => first,
            4 => I::look_up(self.table, nibbles),
            _ => {
                let (first_bit, mask) = (index * (BITS - 4), ((1 << BITS) - 16) * EACH_BYTE);
                // SAFETY: the caller's promise.
                let rest = unsafe { I::V::load(from.add(WORDS + first_bit / 8).cast()) };
                I::add_bytes(nibbles.or(rest.shift(4 - (first_bit % 8) as i32).and(splat_bits(mask))), self.added)
            }
        }
    }
}
