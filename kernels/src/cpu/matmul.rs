//! Matrix products. Lanes lie across outputs, so each output is one chain of FMAs however the work is tiled.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::matrix::Matrix;
use super::memory::{BLOCK, Grid};
use super::pool::Pool;
use super::vector::{LINE, Vector, prefetch, with_rows};
use crate::reference::EXP2_LIMIT;

/// How far ahead of itself a stream prefetches.
const STREAM_AHEAD_BYTES: usize = 2048;
/// Inputs in a band.
const BAND_BYTES: usize = 256 << 10;
/// Weights that the tiles of one task read.
const TASK_BYTES: usize = 64 << 10;

/// `output` = `input` times `matrix`, or SiLU of the gate times the up product if it is gated.
#[derive(Clone, Copy)]
pub struct Product {
    /// Laid out by block, with zeros in its padding.
    pub input: Grid,
    pub matrix: Matrix,
    pub output: Grid,
    pub rows: usize,
}

/// The weights that a tile prefetches: they start here, and move on by `step` bytes for each input.
#[derive(Clone, Copy)]
struct Ahead {
    start: *const u8,
    step: usize,
}

impl Product {
    /// # Safety
    /// The matrix must be packed for `V`. The grids must be distinct, hold `rows` rows of its inputs and outputs, and
    /// be used by nothing else meanwhile.
    pub unsafe fn run<V: Vector>(&self, pool: &mut Pool) {
        match self.rows {
            1 => self.stream::<V, 1, 3>(pool),
            2 => self.stream::<V, 2, 2>(pool),
            3 => self.stream::<V, 3, 2>(pool),
            _ => self.in_tiles::<V>(pool),
        }
    }

    /// Few rows wait for memory, so a thread reads `STREAMS` distant panels at once. That also gives it enough chains.
    fn stream<V: Vector, const ROWS: usize, const STREAMS: usize>(&self, pool: &mut Pool) {
        let (panels, stride) = (self.matrix.panels(), self.matrix.panels().div_ceil(STREAMS));
        pool.run(stride, TASK_BYTES / (2 * STREAMS * self.matrix.panel_len()), &|items| {
            for first in items {
                // A stream that has run out repeats the first.
                let streams = std::array::from_fn(|stream| first + stream * stride)
                    .map(|panel| if panel < panels { panel } else { first });
                let start = self.matrix.panel(first).cast::<u8>().wrapping_add(STREAM_AHEAD_BYTES);
                self.tile::<V, ROWS, STREAMS>(0, streams, Ahead { start, step: 4 * V::LANES });
            }
        });
    }

    /// An item is one panel times a band of rows. The band stays in the second cache while the panels pass by.
    fn in_tiles<V: Vector>(&self, pool: &mut Pool) {
        let (panels, panel_bytes) = (self.matrix.panels(), 2 * self.matrix.panel_len());
        let tiles = self.rows.div_ceil(V::ROWS);
        let band_tiles = (BAND_BYTES / (V::ROWS * 4 * self.matrix.inputs)).max(4);
        let bands = tiles.div_ceil(band_tiles);
        let grain = TASK_BYTES / (panel_bytes * (tiles / bands));
        pool.run(bands * panels, grain, &|items| {
            for item in items {
                let (band, panel) = (part(tiles, bands, item / panels), item % panels);
                let (next, count) = (self.matrix.panel((panel + 1) % panels).cast::<u8>(), band.len());
                for (index, tile) in band.enumerate() {
                    // Each tile fetches its part of the next panel, so that memory is busy all the time.
                    let step = (4 * V::LANES).div_ceil(count);
                    let ahead = Ahead { start: next.wrapping_add(index * panel_bytes / count), step };
                    let rows = part(self.rows, tiles, tile);
                    with_rows!(V, rows.len(), ROWS => self.tile::<V, ROWS, 1>(rows.start, [panel], ahead));
                }
            }
        });
    }

    fn tile<V: Vector, const ROWS: usize, const PANELS: usize>(
        &self,
        row: usize,
        panels: [usize; PANELS],
        ahead: Ahead,
    ) {
        if self.matrix.is_f16 {
            V::compiled(
                #[inline(always)]
                || self.finish(row, panels, &self.multiply::<V, true, ROWS, PANELS>(row, panels, ahead)),
            );
        } else {
            V::compiled(
                #[inline(always)]
                || self.finish(row, panels, &self.multiply::<V, false, ROWS, PANELS>(row, panels, ahead)),
            );
        }
    }

    #[inline(always)]
    fn multiply<V: Vector, const IS_F16: bool, const ROWS: usize, const PANELS: usize>(
        &self,
        row: usize,
        panels: [usize; PANELS],
        ahead: Ahead,
    ) -> [[[V; 2]; ROWS]; PANELS] {
        const UNROLL: usize = 2;
        let mut sums = [[[V::splat(0.0); 2]; ROWS]; PANELS];
        let offsets = panels.map(|panel| (panel - panels[0]) * self.matrix.panel_len());
        let (mut weights, mut block, mut coming) = (self.matrix.panel(panels[0]), self.input.at(row, 0), ahead.start);
        for _ in 0..self.matrix.inputs.div_ceil(BLOCK) {
            let next_block = block.wrapping_add(self.input.block_stride);
            for column in (0..BLOCK).step_by(UNROLL) {
                for column in column..column + UNROLL {
                    if ROWS > 3 && (column % UNROLL == 0 || ROWS > BLOCK / UNROLL) {
                        prefetch(next_block.wrapping_add(column * ROWS));
                    }
                    for (sums, offset) in sums.iter_mut().zip(offsets) {
                        if (column % UNROLL * 4 * V::LANES).is_multiple_of(LINE) {
                            prefetch(coming.wrapping_add(2 * offset));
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
                    (weights, coming) = (weights.wrapping_add(2 * V::LANES), coming.wrapping_add(ahead.step));
                }
            }
            block = next_block;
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
                            gated_silu(low, high).store(output.at(row, column));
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
fn gated_silu<V: Vector>(gate: V, up: V) -> V {
    let decay = V::splat(EXP2_LIMIT).lesser(gate * V::splat(-LOG2_E)).exp2();
    gate / (V::splat(1.0) + decay) * up
}

/// Part `index` of `0..len`, cut into `parts` that differ by at most one.
pub fn part(len: usize, parts: usize, index: usize) -> Range<usize> {
    len * index / parts..len * (index + 1) / parts
}
