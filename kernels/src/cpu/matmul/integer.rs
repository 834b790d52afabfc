//! GEMM with integer weights, in the order of [`crate::reference::integer_product`]. A block of weights stays in registers
//! while the rows pass by, so it is unpacked once and never stored.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::slice;

use baton_program::QUANTIZED_BLOCK;

use super::Gemm;
use super::bands::MAX_BAND_ROWS;
use super::totals::Sums;
use crate::cpu::integers::{Integers, splat_bits};
use crate::cpu::matrix::Packing;
use crate::cpu::operands::Int8Block;
use crate::cpu::quantized::{Block, Layout, Unpacker, WORDS};
use crate::cpu::thread_pool::Workers;
use crate::cpu::vector::{Vector, prefetch};

impl Gemm {
    /// # Safety
    /// As for [`run`](Self::run). The matrix must be packed for `I`.
    pub unsafe fn run_integer<I: Integers>(&self, pool: &mut dyn Workers) {
        let Packing::Integers(layout) = &self.matrix.packing else { unreachable!("the matrix is quantized") };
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
                let mut weights = Unpacker::<I, GROUPS>::new(layout, self.matrix.quantized_panel(layout, panel));
                // SAFETY: `run`'s caller vouches for the panel and the rows, and the room holds their totals.
                unsafe {
                    totals.write_bytes(0, count);
                    for _ in 0..self.matrix.blocks() {
                        let block = weights.next::<HAS_OFFSETS>();
                        let next_inputs = inputs.wrapping_byte_add(self.input.block_stride * size_of::<f32>());
                        let mut row = 0;
                        macro_rules! tile {
                            ($rows:literal) => {{
                                let (inputs, next) = (inputs.add(row), next_inputs.wrapping_add(row));
                                tile::<I, GROUPS, HAS_OFFSETS, $rows>(&block, inputs, next, totals.add(row));
                                row += $rows;
                            }};
                        }
                        while I::ROWS >= 4 && row + 4 <= count {
                            tile!(4);
                        }
                        while row + 2 <= count {
                            tile!(2);
                        }
                        while row < count {
                            tile!(1);
                        }
                        inputs = next_inputs;
                    }
                    self.store(rows.start, panel, slice::from_raw_parts(totals, count));
                }
            },
        );
    }
}

/// Adds one block's products to the totals of `ROWS` rows, and prefetches their `next` inputs.
///
/// # Safety
/// `inputs` and `totals` must hold for that many rows.
#[inline(always)]
unsafe fn tile<I: Integers, const GROUPS: usize, const HAS_OFFSETS: bool, const ROWS: usize>(
    block: &Block<I::V, GROUPS>,
    inputs: *const Int8Block,
    next: *const Int8Block,
    totals: *mut [I::V; 2],
) {
    // SAFETY: the caller's promise.
    let (inputs, totals) = unsafe { (&*inputs.cast::<[Int8Block; ROWS]>(), &mut *totals.cast::<Sums<I::V, ROWS>>()) };
    let mut block_sums = [[I::V::splat(0.0); 2]; ROWS];
    for group in 0..GROUPS {
        // Which of an input block's sums goes with this group.
        let which = GROUPS - 1 + group;
        let mut dots = [[I::V::splat(0.0); 2]; ROWS];
        for row in 0..if I::BIAS == 0 { 0 } else { ROWS } {
            dots[row] = [splat_bits(inputs[row].corrections[which] as u32); 2];
        }
        for word in group * WORDS / GROUPS..(group + 1) * WORDS / GROUPS {
            let [low, high] = block.words[word];
            for (dots, inputs) in dots.iter_mut().zip(inputs) {
                // SAFETY: the word is in the codes, which are aligned.
                let codes = I::V::splat(unsafe { *inputs.codes.as_ptr().cast::<f32>().add(word) });
                *dots = [I::dot(dots[0], low, codes), I::dot(dots[1], high, codes)];
            }
        }
        for row in 0..ROWS {
            for half in 0..2 {
                let (dot, scale, sum) =
                    (I::to_float(dots[row][half]), block.scales[group][half], &mut block_sums[row][half]);
                // A product can be -0 where an FMA onto 0 gives 0, but a total starts from 0 and so never shows that.
                *sum = if group == 0 { dot * scale } else { dot.mul_add(scale, *sum) };
                if HAS_OFFSETS {
                    *sum = I::V::splat(inputs[row].sums[which]).mul_add(block.offsets[group][half], *sum);
                }
            }
        }
    }
    for row in 0..ROWS {
        let (scale, [low, high]) = (I::V::splat(inputs[row].scale), block_sums[row]);
        totals[row] = [low.mul_add(scale, totals[row][0]), high.mul_add(scale, totals[row][1])];
        if ROWS > 2 {
            prefetch(next.wrapping_add(row));
        }
    }
}
