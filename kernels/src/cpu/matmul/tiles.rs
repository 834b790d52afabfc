//! The GEMM microkernels: some rows times one or two panels, in registers.

use std::cell::RefCell;
use std::f32::consts::LOG2_E;
use std::hint::black_box;
use std::ops::Range;
use std::sync::atomic::{Ordering, compiler_fence};

use super::Gemm;
use super::totals::{Sums, Totals};
use crate::cpu::compact::CompactGroups;
use crate::cpu::fp8::Fp8Groups;
use crate::cpu::memory::BLOCK;
use crate::cpu::planes::{GROUP, Groups, STRIPE};
use crate::cpu::prefetch::WeightStreams;
use crate::cpu::vector::{LINE, Vector, prefetch, prefetch_far};
use crate::reference::{CHAIN, EXP2_LIMIT, GELU_CUBIC, GELU_LINEAR};
use baton_program::Activation;

const _: () = assert!(CHAIN == BLOCK && CHAIN == STRIPE);

/// With so few rows, the inputs stay in the L1 cache.
const CACHED_ROWS: usize = 2;
/// The columns from one prefetch of inputs to the next.
const QUARTER: usize = BLOCK / 4;

thread_local! {
    static SCRATCH: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
}

/// Room for `len` words of expanded panels. It is valid until this thread's next call.
pub(super) fn scratch(len: usize) -> *mut f32 {
    SCRATCH.with_borrow_mut(|words| {
        words.resize(words.len().max(len + BLOCK), 0.0);
        words.as_mut_ptr().map_addr(|address| address.next_multiple_of(LINE))
    })
}

/// Some runs of a later panel, which a tile prefetches: as many registers as runs for each stripe of its own.
#[derive(Clone, Copy)]
pub(super) struct PanelPrefetcher {
    next: *const u8,
    runs: usize,
    register_stride: usize,
    stripe_stride: usize,
}

impl PanelPrefetcher {
    /// The runs of `panel` that fall to the part `work` of `0..all`. The first panel follows the last.
    pub fn share<V>(weights: &WeightStreams, panel: usize, work: Range<usize>, all: usize) -> Self {
        let [first, end] = [work.start, work.end].map(|done| weights.runs * done / all);
        let (register_stride, stripe_stride) = weights.strides(end - first, size_of::<V>());
        Self { next: weights.at(panel % weights.items, first), runs: end - first, register_stride, stripe_stride }
    }

    #[inline(always)]
    pub fn stripe(&mut self) {
        let mut line = self.next;
        for _ in 0..self.runs {
            prefetch_far(line);
            line = line.wrapping_add(self.register_stride);
        }
        self.next = self.next.wrapping_add(self.stripe_stride);
    }
}

impl Gemm<'_> {
    /// `ROWS` rows from `row` on, times `panel`, whose 16-bit `weights` these are.
    pub(super) fn tile<V: Vector, const ROWS: usize>(
        &self,
        row: usize,
        panel: usize,
        weights: *const u16,
        ahead: PanelPrefetcher,
    ) {
        if self.matrix.is_f16() {
            V::compiled(
                #[inline(always)]
                || self.multiply::<V, true, ROWS>(row, panel, weights, ahead),
            );
        } else {
            V::compiled(
                #[inline(always)]
                || self.multiply::<V, false, ROWS>(row, panel, weights, ahead),
            );
        }
    }

    /// The same for a panel in planes, which is expanded in registers. Unless `keep` is null it gets the panel, as f32 if
    /// `WIDENS`.
    pub(super) fn expanding_tile<V: Vector, const ROWS: usize, const WIDENS: bool>(
        &self,
        row: usize,
        panel: usize,
        keep: *mut f32,
    ) {
        if self.matrix.is_compact() {
            let (weights, patches) = (self.matrix.compact_panel(panel), self.matrix.patches(panel).as_ptr());
            V::compiled(
                #[inline(always)]
                || {
                    // SAFETY: `run`'s caller vouches for the matrix.
                    let groups = unsafe { CompactGroups::new(weights, patches) };
                    self.multiply_expanding::<V, _, ROWS, WIDENS>(row, panel, groups, keep);
                },
            );
        } else {
            let groups = Fp8Groups::<false>(self.matrix.planes(panel));
            V::compiled(
                #[inline(always)]
                || self.multiply_expanding::<V, _, ROWS, WIDENS>(row, panel, groups, keep),
            );
        }
    }

    /// The same for `panel` and the next, whose f32 `weights` these are.
    pub(super) fn wide_tile<V: Vector, const ROWS: usize>(
        &self,
        row: usize,
        panel: usize,
        weights: [*mut f32; 2],
        ahead: [PanelPrefetcher; 2],
    ) {
        V::compiled(
            #[inline(always)]
            || self.multiply_wide::<V, ROWS>(row, panel, weights, ahead),
        );
    }

    #[inline(always)]
    fn totals<V: Vector, const ROWS: usize>(&self, panel: usize) -> Totals<V, ROWS> {
        // SAFETY: `run`'s caller vouches for the matrix, and a tile takes one chain for each block.
        unsafe { Totals::new(&self.matrix, panel) }
    }

    /// The kernel of [`tile`](Self::tile). Each block of inputs is one chain of FMAs.
    #[inline(always)]
    fn multiply<V: Vector, const IS_F16: bool, const ROWS: usize>(
        &self,
        row: usize,
        panel: usize,
        mut weights: *const u16,
        mut ahead: PanelPrefetcher,
    ) {
        let (mut sums, mut block) = (Totals::<V, ROWS>::zeros(), self.input.at(row, 0));
        let mut totals = self.totals(panel);
        let totals = totals.in_memory();
        for chain in 0..self.matrix.blocks() {
            let next_block = block.wrapping_add(self.input.block_stride);
            ahead.stripe();
            // SAFETY: `run`'s caller vouches for the panel and the rows, which are padded to whole blocks.
            unsafe {
                if V::UNROLLS_CHAINS {
                    add_quarter::<V, IS_F16, ROWS>(&mut sums, block, next_block, 0, &mut weights);
                    add_quarter::<V, IS_F16, ROWS>(&mut sums, block, next_block, QUARTER, &mut weights);
                    add_quarter::<V, IS_F16, ROWS>(&mut sums, block, next_block, 2 * QUARTER, &mut weights);
                    add_quarter::<V, IS_F16, ROWS>(&mut sums, block, next_block, 3 * QUARTER, &mut weights);
                } else {
                    for first in (0..BLOCK).step_by(QUARTER) {
                        add_quarter::<V, IS_F16, ROWS>(&mut sums, block, next_block, first, &mut weights);
                    }
                }
            }
            totals.take(chain, &mut sums);
            block = next_block;
        }
        self.store(row, panel, totals.finish(self.matrix.blocks()));
    }

    /// The same for a panel that is expanded a group at a time.
    #[inline(always)]
    fn multiply_expanding<V: Vector, G: Groups<V>, const ROWS: usize, const WIDENS: bool>(
        &self,
        row: usize,
        panel: usize,
        mut groups: G,
        keep: *mut f32,
    ) {
        let (mut sums, mut block, mut keep) = (Totals::<V, ROWS>::zeros(), self.input.at(row, 0), keep.cast::<V>());
        let mut totals = self.totals(panel);
        let totals = totals.in_memory();
        // If the compiler knew this count it would expand a whole stripe first, and have no registers to keep it in.
        let groups_in_stripe = if G::IS_F16 { black_box(STRIPE / GROUP) } else { STRIPE / GROUP };
        let (keeps_whole, block_stride) = (!WIDENS && !keep.is_null(), self.input.block_stride);
        // SAFETY: `run`'s caller vouches for the panel and the rows, which are padded to whole blocks. There is room to
        // keep the panel.
        unsafe {
            for chain in 0..self.matrix.blocks() {
                let next_block = block.wrapping_add(block_stride);
                for index in 0..groups_in_stripe {
                    let first = index * GROUP;
                    prefetch_inputs::<ROWS>(next_block, first, GROUP);
                    let group = groups.next();
                    if keeps_whole {
                        keep.cast::<[V; GROUP]>().write(group);
                        keep = keep.add(GROUP);
                    }
                    for (column, weights) in group.into_iter().enumerate() {
                        let wide =
                            if G::IS_F16 { weights.widen_f16() } else { [weights.low_bf16(), weights.high_bf16()] };
                        if WIDENS {
                            keep.cast::<[V; 2]>().write(wide);
                            keep = keep.add(2);
                        }
                        for (row, [low, high]) in sums.iter_mut().enumerate() {
                            let input = V::splat(*block.add(row * BLOCK + first + column));
                            *low = input.mul_add(wide[0], *low);
                            *high = input.mul_add(wide[1], *high);
                        }
                    }
                }
                groups.end_stripe();
                totals.take(chain, &mut sums);
                block = next_block;
            }
        }
        self.store(row, panel, totals.finish(self.matrix.blocks()));
    }

    /// The same for two panels of f32.
    #[inline(always)]
    fn multiply_wide<V: Vector, const ROWS: usize>(
        &self,
        row: usize,
        panel: usize,
        panels: [*mut f32; 2],
        mut ahead: [PanelPrefetcher; 2],
    ) {
        let (mut sums, mut block) = ([Totals::<V, ROWS>::zeros(); 2], self.input.at(row, 0));
        let (mut of_left, mut of_right) = (self.totals(panel), self.totals(panel + 1));
        let totals = [of_left.in_memory(), of_right.in_memory()];
        let [mut left, mut right] = panels.map(|panel| panel.cast::<[V; 2]>());
        for chain in 0..self.matrix.blocks() {
            let next_block = block.wrapping_add(self.input.block_stride);
            ahead[0].stripe();
            ahead[1].stripe();
            for first in (0..BLOCK).step_by(QUARTER) {
                prefetch_inputs::<ROWS>(next_block, first, QUARTER);
                for column in first..first + QUARTER {
                    // SAFETY: as in `multiply`.
                    unsafe {
                        let weights = [left.read(), right.read()];
                        for row in 0..ROWS {
                            let input = V::splat(*block.add(row * BLOCK + column));
                            for (sums, [low, high]) in sums.iter_mut().zip(weights) {
                                sums[row] = [input.mul_add(low, sums[row][0]), input.mul_add(high, sums[row][1])];
                            }
                        }
                        (left, right) = (left.add(1), right.add(1));
                    }
                }
            }
            totals[0].take(chain, &mut sums[0]);
            totals[1].take(chain, &mut sums[1]);
            block = next_block;
        }
        self.store(row, panel, totals[0].finish(self.matrix.blocks()));
        self.store(row, panel + 1, totals[1].finish(self.matrix.blocks()));
    }

    /// The epilogue, which is compiled once and not into every size of tile.
    #[inline(always)]
    pub(super) fn store<V: Vector>(&self, first_row: usize, panel: usize, sums: &mut [[V; 2]]) {
        V::compiled(
            #[inline(always)]
            || {
                let (output, column) = (self.output, panel * self.matrix.panel_outputs());
                if let Some((updates, first)) = self.updates {
                    V::compiled(
                        #[inline(always)]
                        // SAFETY: `run`'s caller vouches for the updates.
                        || unsafe { updates.add(first_row, first + column, sums) },
                    );
                }
                for (row, &[low, high]) in (first_row..).zip(&*sums) {
                    // SAFETY: the output is padded to whole panels, and only this task has these rows of this panel.
                    unsafe {
                        if let Some(activation) = self.activation {
                            let (gate, up) = match self.bias {
                                Some([gate, up]) => (low + V::load(gate.at(column)), high + V::load(up.at(column))),
                                None => (low, high),
                            };
                            gated(activation, gate, up).operand().store(output.at(row, column));
                        } else {
                            low.store(output.at(row, column));
                            high.store(output.at(row, column + V::LANES));
                        }
                    }
                }
            },
        );
    }
}

/// Adds the [`QUARTER`] of `block` from column `first` on to the chains in `sums`, and moves `weights` past it.
///
/// # Safety
/// The block must have `ROWS` rows, and the weights must have those columns.
#[inline(always)]
unsafe fn add_quarter<V: Vector, const IS_F16: bool, const ROWS: usize>(
    sums: &mut Sums<V, ROWS>,
    block: *const f32,
    next_block: *const f32,
    first: usize,
    weights: &mut *const u16,
) {
    prefetch_inputs::<ROWS>(next_block, first, QUARTER);
    for column in first..first + QUARTER {
        // SAFETY: the caller's promise.
        unsafe {
            let [low, high] = widen::<V, IS_F16>(*weights);
            for (row, sums) in sums.iter_mut().enumerate() {
                let input = V::splat(*block.add(row * BLOCK + column));
                *sums = if V::UNROLLS_CHAINS && column == 0 {
                    // This can be -0 where an FMA onto 0 gives 0, but a total starts from 0 and so never shows that.
                    [input * low, input * high]
                } else {
                    [input.mul_add(low, sums[0]), input.mul_add(high, sums[1])]
                };
            }
            *weights = weights.add(2 * V::LANES);
        }
        if V::UNROLLS_CHAINS {
            // Keeps the compiler from loading the next column early: there is no register to keep it in.
            compiler_fence(Ordering::SeqCst);
        }
    }
}

/// A tile's part of a block of inputs is `ROWS` lines. Prefetches those that fall to `columns` columns from `first` on.
#[inline(always)]
fn prefetch_inputs<const ROWS: usize>(block: *const f32, first: usize, columns: usize) {
    for line in 0..if ROWS > CACHED_ROWS { (columns * ROWS).div_ceil(BLOCK) } else { 0 } {
        prefetch(block.wrapping_add(first * ROWS + line * BLOCK));
    }
}

/// The low and the high weights of one input.
///
/// # Safety
/// `2 * V::LANES` values must be readable.
#[inline(always)]
unsafe fn widen<V: Vector, const IS_F16: bool>(weights: *const u16) -> [V; 2] {
    // SAFETY: the caller's promise.
    unsafe {
        if IS_F16 {
            [V::load_f16(weights), V::load_f16(weights.add(V::LANES))]
        } else {
            let pairs = V::load(weights.cast());
            [pairs.low_bf16(), pairs.high_bf16()]
        }
    }
}

#[inline(always)]
fn gated<V: Vector>(activation: Activation, gate: V, up: V) -> V {
    let (gate, up, slope) = match activation {
        Activation::Silu => (gate, up, V::splat(-LOG2_E)),
        Activation::GeluTanh => (gate, up, (gate * gate).mul_add(V::splat(GELU_CUBIC), V::splat(GELU_LINEAR))),
        Activation::Clamped { limit, alpha, up_offset } => {
            let up = up.lesser(V::splat(limit)).greater(V::splat(-limit)) + V::splat(up_offset);
            (gate.lesser(V::splat(limit)), up, V::splat(alpha * -LOG2_E))
        }
    };
    let decay = V::splat(EXP2_LIMIT).lesser(gate * slope).exp2();
    gate / (V::splat(1.0) + decay) * up
}
