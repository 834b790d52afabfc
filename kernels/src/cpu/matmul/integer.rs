//! GEMM with integer weights, in the order of [`crate::reference::integer_product`]. A block of weights stays in registers
//! while the rows pass by, so it is unpacked once and never stored.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::slice;
use std::sync::atomic::{Ordering, compiler_fence};

use baton_program::QUANTIZED_BLOCK;

use super::Gemm;
use super::bands::MAX_BAND_ROWS;
use super::totals::Sums;
use crate::cpu::integer_kernel::with_integers;
use crate::cpu::integers::{Integers, splat_bits};
use crate::cpu::memory::BLOCK;
use crate::cpu::operands::Int8Block;
use crate::cpu::quantized::{Block, Layout, Unpacker, WORDS};
use crate::cpu::thread_pool::Workers;
use crate::cpu::vector::{Vector, prefetch, unrolled};

/// Rows that are in progress at once. Their sums and a block nearly fill the registers.
const LIVE_ROWS: usize = 4;

impl Gemm<'_> {
    /// # Safety
    /// As for [`run`](Self::run). The matrix must have this `layout`.
    pub(super) unsafe fn run_integer(&self, layout: &Layout, pool: &mut dyn Workers) {
        with_integers!(layout.kernel.instructions, I => self.integer_bands::<I>(layout, pool));
    }

    fn integer_bands<I: Integers>(&self, layout: &Layout, pool: &mut dyn Workers) {
        let band = match (layout.quantization.group() < QUANTIZED_BLOCK, layout.quantization.offset.is_some()) {
            (false, false) => Self::integer_band::<I, 1, false>,
            (false, true) => Self::integer_band::<I, 1, true>,
            (true, false) => Self::integer_band::<I, 2, false>,
            (true, true) => Self::integer_band::<I, 2, true>,
        };
        self.each_band(pool, layout.panel_bytes, |rows, panel| band(self, layout, rows, panel));
    }

    /// `rows` times `panel`.
    fn integer_band<I: Integers, const GROUPS: usize, const HAS_OFFSETS: bool>(
        &self,
        layout: &Layout,
        rows: Range<usize>,
        panel: usize,
    ) {
        I::compiled(
            #[inline(always)]
            || {
                assert!(rows.len() <= MAX_BAND_ROWS);
                let mut room = MaybeUninit::<Sums<I::V, MAX_BAND_ROWS>>::uninit();
                let (totals, count) = (room.as_mut_ptr().cast::<[I::V; 2]>(), rows.len());
                let mut inputs = self.input.at(rows.start, 0).cast_const().cast::<Int8Block>();
                let block_stride = self.input.block_stride / BLOCK;
                let (bias, mut adapters) =
                    (f32::from(layout.kernel.bias), self.adapter_prefetcher(panel, self.matrix.blocks()));
                let mut weights = Unpacker::<I, GROUPS>::new(layout, self.matrix.quantized_panel(layout, panel));
                // SAFETY: `run`'s caller vouches for the panel and the rows, and the room holds their totals.
                unsafe {
                    totals.write_bytes(0, count);
                    for left in (0..self.matrix.blocks()).rev() {
                        self.prefetch_outputs(&rows, panel, left);
                        adapters.step();
                        let block = &weights.next::<HAS_OFFSETS>();
                        Band::<I, GROUPS, HAS_OFFSETS> { block, bias, inputs, block_stride, totals }.multiply(count);
                        inputs = inputs.wrapping_add(block_stride);
                    }
                    self.store(rows.start, panel, slice::from_raw_parts_mut(totals, count));
                }
            },
        );
    }
}

/// Some rows, and the block of weights that they are passing.
struct Band<'a, I: Integers, const GROUPS: usize, const HAS_OFFSETS: bool> {
    block: &'a Block<I::V, GROUPS>,
    /// What was added to each weight.
    bias: f32,
    inputs: *const Int8Block,
    /// From a row's inputs to its next ones.
    block_stride: usize,
    totals: *mut [I::V; 2],
}

/// One row on its way through a block.
#[derive(Clone, Copy)]
struct Progress<V> {
    /// The integer sums of the current group.
    dots: [V; 2],
    /// The 16-bit sums that are not yet in those.
    shorts: [V; 2],
    /// The scaled sums of the groups before.
    sums: [V; 2],
}

impl<I: Integers, const GROUPS: usize, const HAS_OFFSETS: bool> Band<'_, I, GROUPS, HAS_OFFSETS> {
    /// Adds the block's products to the totals of the first `count` rows.
    ///
    /// # Safety
    /// The pointers must hold for that many rows.
    #[inline(always)]
    unsafe fn multiply(&self, count: usize) {
        let zeros = [I::V::splat(0.0); 2];
        let (mut live, mut row) = ([Progress { dots: zeros, shorts: zeros, sums: zeros }; LIVE_ROWS], 0);
        // SAFETY: the caller's promise.
        unsafe {
            if I::STAGGERS && count >= LIVE_ROWS {
                self.round::<false, true>(0, &mut live);
                row = LIVE_ROWS;
                while row + LIVE_ROWS <= count {
                    self.round::<true, true>(row, &mut live);
                    row += LIVE_ROWS;
                }
                self.round::<true, false>(row, &mut live);
            }
            while row + 2 <= count {
                unrolled!(WORD in [0 1 2 3 4 5 6 7] {
                    self.step(row, WORD, &mut live[0]);
                    self.step(row + 1, WORD, &mut live[1]);
                });
                row += 2;
            }
            if row < count {
                unrolled!(WORD in [0 1 2 3 4 5 6 7] {
                    self.step(row, WORD, &mut live[0]);
                });
            }
        }
    }

    /// Takes each live row eight words further. The rows are staggered, so that they end one at a time and scaling their sums
    /// leaves no gap in the multiplying. So a round `ENDS` the rows before `first`, and `STARTS` those from it on.
    ///
    /// # Safety
    /// The pointers must hold for those rows.
    #[inline(always)]
    #[allow(clippy::absurd_extreme_comparisons, reason = "only the first slot has no delay")]
    unsafe fn round<const ENDS: bool, const STARTS: bool>(&self, first: usize, live: &mut [Progress<I::V>; LIVE_ROWS]) {
        unrolled!(BEAT in [0 1 2 3 4 5 6 7] {
            unrolled!(SLOT in [0 1 2 3] {
                const DELAY: usize = SLOT * WORDS / LIVE_ROWS;
                if const { if BEAT < DELAY { ENDS } else { STARTS } } {
                    let row = first + SLOT - if const { BEAT < DELAY } { LIVE_ROWS } else { 0 };
                    if const { BEAT == DELAY } {
                        prefetch(self.inputs.wrapping_add(row + self.block_stride));
                    }
                    // SAFETY: the caller's promise.
                    unsafe { self.step(row, (BEAT + WORDS - DELAY) % WORDS, &mut live[SLOT]) };
                }
            });
            // Keeps the compiler from undoing the order.
            compiler_fence(Ordering::SeqCst);
        });
    }

    /// Takes `row` through one word of the block. `word` must be a constant.
    ///
    /// # Safety
    /// The pointers must hold for the row.
    #[inline(always)]
    unsafe fn step(&self, row: usize, word: usize, Progress { dots, shorts, sums }: &mut Progress<I::V>) {
        // SAFETY: the caller's promise.
        let (inputs, totals) = unsafe { (&*self.inputs.add(row), &mut *self.totals.add(row)) };
        let (block, group_words) = (self.block, WORDS / GROUPS);
        let group = word / group_words;
        // Which of the inputs' sums goes with this group.
        let which = GROUPS - 1 + group;
        if word.is_multiple_of(group_words) {
            *dots = [splat_bits(if I::BIAS == 0 { 0 } else { inputs.corrections[which] }); 2];
        }
        // SAFETY: the word is in the codes, which are aligned.
        let codes = I::V::splat(unsafe { *inputs.codes.as_ptr().cast::<f32>().add(word) });
        let ([low, high], short_words) = (block.words[word], I::SHORT_DOTS.min(group_words));
        if short_words == 0 {
            *dots = [I::dot(dots[0], low, codes), I::dot(dots[1], high, codes)];
        } else {
            let before = if word.is_multiple_of(short_words) { [I::V::splat(0.0); 2] } else { *shorts };
            *shorts = [I::dot(before[0], low, codes), I::dot(before[1], high, codes)];
            if (word + 1).is_multiple_of(short_words) {
                *dots = [dots[0].add_bits(I::widen(shorts[0])), dots[1].add_bits(I::widen(shorts[1]))];
            }
        }
        if (word + 1).is_multiple_of(group_words) {
            for half in 0..2 {
                let (mut dot, scale) = (I::to_float(dots[half]), block.scales[group][half]);
                if short_words > 0 {
                    // All three are small integers, so this is exact.
                    dot = I::V::splat(inputs.sums[which]).mul_add(I::V::splat(-self.bias), dot);
                }
                // A product can be -0 where an FMA onto 0 gives 0, but a total starts from 0 and so never shows that.
                sums[half] = if group == 0 { dot * scale } else { dot.mul_add(scale, sums[half]) };
                if HAS_OFFSETS {
                    sums[half] = I::V::splat(inputs.sums[which]).mul_add(block.offsets[group][half], sums[half]);
                }
            }
        }
        if word + 1 == WORDS {
            let scale = I::V::splat(inputs.scale);
            *totals = [sums[0].mul_add(scale, totals[0]), sums[1].mul_add(scale, totals[1])];
        }
    }
}
