//! The inner loops: some rows times one or two panels, in registers.

use std::cell::RefCell;
use std::f32::consts::LOG2_E;

use super::{Product, STREAMED_ROWS};
use crate::Activation;
use crate::cpu::compact::{GROUP, Groups, KEPT, Patch};
use crate::cpu::memory::BLOCK;
use crate::cpu::vector::{LINE, Vector, prefetch, prefetch_far};
use crate::reference::{EXP2_LIMIT, GELU_CUBIC, GELU_LINEAR};

thread_local! {
    /// The compact panel that this thread's tiles are on, made whole.
    static WHOLE_PANEL: RefCell<Vec<u16>> = const { RefCell::new(Vec::new()) };
}

/// The weights that a tile prefetches: they start here, and move on by `step` bytes for each register.
#[derive(Clone, Copy)]
pub(super) struct Ahead {
    pub start: *const u16,
    pub step: usize,
}

impl Product {
    /// Room for one panel, whole. It is this thread's until it asks again.
    pub(super) fn whole_panel(&self) -> *mut u16 {
        WHOLE_PANEL.with_borrow_mut(|values| {
            values.resize(values.len().max(self.matrix.panel_len() + LINE), 0);
            values.as_mut_ptr().map_addr(|address| address.next_multiple_of(LINE))
        })
    }

    /// Fills `whole` from a compact panel.
    pub(super) fn expand<V: Vector>(&self, panel: usize, whole: *mut u16, ahead: Ahead) {
        V::compiled(
            #[inline(always)]
            || {
                let (mut to, Ahead { start: mut coming, step }) = (whole.cast::<f32>(), ahead);
                // SAFETY: `run`'s caller vouches for the panel, and there is room for it.
                unsafe {
                    let mut groups = Groups::<V>::new(self.matrix.panel(panel), self.matrix.patches(panel).as_ptr());
                    for _ in 0..self.matrix.panel_len() / (GROUP * 2 * V::LANES) {
                        for (index, register) in groups.next().into_iter().enumerate() {
                            if index % 2 == 0 {
                                prefetch_far(coming);
                            }
                            register.store(to);
                            (to, coming) = (to.add(V::LANES), coming.wrapping_byte_add(step));
                        }
                    }
                }
            },
        );
    }

    /// `weights` are those of `panels`, whole.
    pub(super) fn tile<V: Vector, const ROWS: usize, const PANELS: usize>(
        &self,
        row: usize,
        panels: [usize; PANELS],
        weights: [*const u16; PANELS],
        ahead: Ahead,
    ) {
        if V::HAS_PAIRS && self.matrix.is_paired {
            V::compiled(
                #[inline(always)]
                || self.finish(row, panels, &self.multiply_pairs::<V, ROWS, PANELS>(row, weights, ahead)),
            );
        } else if self.matrix.is_f16 {
            V::compiled(
                #[inline(always)]
                || self.finish(row, panels, &self.multiply::<V, true, ROWS, PANELS>(row, weights, ahead)),
            );
        } else {
            V::compiled(
                #[inline(always)]
                || self.finish(row, panels, &self.multiply::<V, false, ROWS, PANELS>(row, weights, ahead)),
            );
        }
    }

    /// As [`tile`](Self::tile), for compact `panels`, which are expanded in registers. One panel can be kept in `whole`.
    pub(super) fn compact_tile<V: Vector, const ROWS: usize, const PANELS: usize>(
        &self,
        row: usize,
        panels: [usize; PANELS],
        whole: Option<*mut u16>,
        ahead: Ahead,
    ) {
        let starts = panels.map(|panel| (self.matrix.panel(panel).cast_const(), self.matrix.patches(panel).as_ptr()));
        V::compiled(
            #[inline(always)]
            || self.finish(row, panels, &self.multiply_compact::<V, ROWS, PANELS>(row, starts, whole, ahead)),
        );
    }

    /// Row `row` on, times `panels`: `[panel][row][low, high]`.
    #[inline(always)]
    fn multiply<V: Vector, const IS_F16: bool, const ROWS: usize, const PANELS: usize>(
        &self,
        row: usize,
        panels: [*const u16; PANELS],
        ahead: Ahead,
    ) -> [[[V; 2]; ROWS]; PANELS] {
        const UNROLL: usize = 2;
        let mut sums = [[[V::splat(0.0); 2]; ROWS]; PANELS];
        let offsets = panels.map(|panel| (panel.addr() - panels[0].addr()) / size_of::<u16>());
        let (mut weights, mut block, mut coming) = (panels[0], self.input.at(row, 0), ahead.start);
        for _ in 0..self.matrix.blocks() {
            let next_block = block.wrapping_add(self.input.block_stride);
            for column in (0..BLOCK).step_by(UNROLL) {
                for column in column..column + UNROLL {
                    // The rows of the next block are `ROWS` lines, spread over this one.
                    if ROWS > STREAMED_ROWS && (column % UNROLL == 0 || ROWS > BLOCK / UNROLL) {
                        prefetch(next_block.wrapping_add(column * ROWS));
                    }
                    for (sums, offset) in sums.iter_mut().zip(offsets) {
                        if (column % UNROLL * size_of::<V>()).is_multiple_of(LINE) {
                            prefetch_far(coming.wrapping_add(offset));
                        }
                        // SAFETY: `run`'s caller vouches for the panel and the rows, which are padded to whole blocks.
                        unsafe {
                            let [low, high] = widen::<V, IS_F16>(weights.add(offset));
                            for (row, sums) in sums.iter_mut().enumerate() {
                                let input = V::splat(*block.add(row * BLOCK + column));
                                *sums = [input.mul_add(low, sums[0]), input.mul_add(high, sums[1])];
                            }
                        }
                    }
                    (weights, coming) = (weights.wrapping_add(2 * V::LANES), coming.wrapping_byte_add(ahead.step));
                }
            }
            block = next_block;
        }
        sums
    }

    /// The same for a paired matrix, two inputs at a time.
    #[inline(always)]
    fn multiply_pairs<V: Vector, const ROWS: usize, const PANELS: usize>(
        &self,
        row: usize,
        panels: [*const u16; PANELS],
        ahead: Ahead,
    ) -> [[[V; 2]; ROWS]; PANELS] {
        let mut sums = [[[V::splat(0.0); 2]; ROWS]; PANELS];
        let offsets = panels.map(|panel| (panel.addr() - panels[0].addr()) / size_of::<u16>());
        let (mut weights, mut block, mut coming) = (panels[0], self.input.at(row, 0), ahead.start);
        for _ in 0..self.matrix.blocks() {
            let next_block = block.wrapping_add(self.input.block_stride);
            for column in 0..BLOCK {
                if ROWS > STREAMED_ROWS {
                    prefetch(next_block.wrapping_add(column * ROWS));
                }
                for (sums, offset) in sums.iter_mut().zip(offsets) {
                    prefetch_far(coming.wrapping_add(offset));
                    prefetch_far(coming.wrapping_add(offset).wrapping_byte_add(ahead.step));
                    // SAFETY: as in `multiply`.
                    unsafe {
                        let words = weights.add(offset).cast::<f32>();
                        let (low, high) = (V::load(words), V::load(words.add(V::LANES)));
                        for (row, sums) in sums.iter_mut().enumerate() {
                            let inputs = V::splat(*block.add(row * BLOCK + column));
                            *sums = [low.dot_pairs(inputs, sums[0]), high.dot_pairs(inputs, sums[1])];
                        }
                    }
                }
                (weights, coming) = (weights.wrapping_add(4 * V::LANES), coming.wrapping_byte_add(2 * ahead.step));
            }
            block = next_block;
        }
        sums
    }

    /// The same for compact panels and their patches, a group at a time. They are paired wherever `V` has pairs.
    #[inline(always)]
    fn multiply_compact<V: Vector, const ROWS: usize, const PANELS: usize>(
        &self,
        row: usize,
        panels: [(*const u16, *const Patch); PANELS],
        whole: Option<*mut u16>,
        ahead: Ahead,
    ) -> [[[V; 2]; ROWS]; PANELS] {
        // The operands of each row that go with a group.
        let words = if V::HAS_PAIRS { GROUP / 2 } else { GROUP };
        let lines = (KEPT * size_of::<V>()).div_ceil(LINE);
        let (line_step, block_stride) = (GROUP * ahead.step / lines, self.input.block_stride);
        let (mut block, mut coming) = (self.input.at(row, 0), ahead.start);
        let mut whole = whole.filter(|_| PANELS == 1).unwrap_or_default().cast::<[V; GROUP]>();
        let mut sums = [[[V::splat(0.0); 2]; ROWS]; PANELS];
        // SAFETY: `run`'s caller vouches for the panels and the rows, which are padded to whole blocks.
        unsafe {
            let mut streams = [Groups::<V>::new(panels[0].0, panels[0].1); PANELS];
            for stream in 1..PANELS {
                streams[stream] = Groups::new(panels[stream].0, panels[stream].1);
            }
            for _ in 0..self.matrix.blocks() {
                let next_block = block.wrapping_add(block_stride);
                for index in 0..BLOCK / words {
                    for line in 0..if ROWS > STREAMED_ROWS { (words * ROWS).div_ceil(BLOCK) } else { 0 } {
                        prefetch(next_block.wrapping_add(index * words * ROWS + line * BLOCK));
                    }
                    for stream in 0..PANELS {
                        let offset = panels[stream].0.addr() - panels[0].0.addr();
                        for line in 0..lines {
                            prefetch_far(coming.wrapping_byte_add(offset + line * line_step));
                        }
                        let group = streams[stream].next();
                        if !whole.is_null() {
                            whole.write(group);
                            whole = whole.add(1);
                        }
                        for word in 0..words {
                            for (row, [low, high]) in sums[stream].iter_mut().enumerate() {
                                let input = V::splat(*block.add(row * BLOCK + index * words + word));
                                if V::HAS_PAIRS {
                                    *low = group[2 * word].dot_pairs(input, *low);
                                    *high = group[2 * word + 1].dot_pairs(input, *high);
                                } else {
                                    *low = input.mul_add(group[word].low_bf16(), *low);
                                    *high = input.mul_add(group[word].high_bf16(), *high);
                                }
                            }
                        }
                    }
                    coming = coming.wrapping_byte_add(GROUP * ahead.step);
                }
                block = next_block;
            }
        }
        sums
    }

    #[inline(always)]
    fn finish<V: Vector, const ROWS: usize, const PANELS: usize>(
        &self,
        row: usize,
        panels: [usize; PANELS],
        sums: &[[[V; 2]; ROWS]; PANELS],
    ) {
        for (panel, sums) in panels.into_iter().zip(sums) {
            self.store(row, panel, sums);
        }
    }

    /// The epilogue, which is compiled once and not into every size of tile.
    #[inline(always)]
    fn store<V: Vector>(&self, first_row: usize, panel: usize, sums: &[[V; 2]]) {
        V::compiled(
            #[inline(always)]
            || {
                let (output, column) = (self.output, panel * self.matrix.panel_outputs());
                for (row, &[low, high]) in (first_row..).zip(sums) {
                    // SAFETY: the output is padded to whole panels, and only this task has these rows of this panel.
                    unsafe {
                        if self.matrix.is_gated {
                            gated(self.activation, low, high).store(output.at(row, column));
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
    let slope = match activation {
        Activation::Silu => V::splat(-LOG2_E),
        Activation::GeluTanh => (gate * gate).mul_add(V::splat(GELU_CUBIC), V::splat(GELU_LINEAR)),
    };
    let decay = V::splat(EXP2_LIMIT).lesser(gate * slope).exp2();
    gate / (V::splat(1.0) + decay) * up
}
