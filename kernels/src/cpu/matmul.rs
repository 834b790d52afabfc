//! Matrix products. Lanes lie across outputs, so each output is one chain of FMAs however the work is tiled.

use std::array;
use std::f32::consts::LOG2_E;

use super::head_start::Streams;
use super::matrix::Matrix;
use super::memory::{BLOCK, Grid};
use super::pool::{Pool, part};
use super::vector::{LINE, Vector, prefetch, prefetch_far, with_rows};
use crate::Activation;
use crate::reference::{EXP2_LIMIT, GELU_CUBIC, GELU_LINEAR};

/// Panels that a thread reads at once, when there are at most [`STREAMED_ROWS`] rows.
const STREAMS: usize = 2;
const STREAMED_ROWS: usize = 2;
/// How far ahead each stream is prefetched.
const STREAM_AHEAD_BYTES: usize = 4 << 10;
/// The same for a product whose rows are one tile.
const TILE_AHEAD_BYTES: usize = 16 << 10;
/// Inputs in a band: half of the smallest second cache that matters.
const BAND_BYTES: usize = 256 << 10;
/// With fewer, fetching a panel again for each band would cost more than a band that spills.
const MIN_BAND_TILES: usize = 4;
/// Weights that the tiles of one task read.
const TASK_BYTES: usize = 64 << 10;

/// `output` = `input` times `matrix`, or the activation of the gate times the up product if it is gated.
#[derive(Clone, Copy)]
pub struct Product {
    /// Operands for this matrix, laid out by block.
    pub input: Grid,
    pub matrix: Matrix,
    pub output: Grid,
    pub rows: usize,
    pub activation: Activation,
}

/// The weights that a tile prefetches: they start here, and move on by `step` bytes for each input.
#[derive(Clone, Copy)]
struct Ahead {
    start: *const u16,
    step: usize,
}

impl Product {
    /// # Safety
    /// The matrix must be packed for `V`. The grids must be distinct, hold `rows` rows of its inputs and outputs, and
    /// be used by nothing else meanwhile.
    pub unsafe fn run<V: Vector>(&self, pool: &mut Pool) {
        match self.rows {
            1 => self.in_streams::<V, 1>(pool),
            STREAMED_ROWS => self.in_streams::<V, STREAMED_ROWS>(pool),
            _ => self.in_tiles::<V>(pool),
        }
    }

    /// So few rows have too few chains to keep up with memory, unless a thread works on distant panels at once.
    fn in_streams<V: Vector, const ROWS: usize>(&self, pool: &mut Pool) {
        let (panels, Streams { items, item_bytes, .. }) = (self.matrix.panels(), streams(&self.matrix, ROWS));
        pool.run(items, TASK_BYTES / (STREAMS * item_bytes), &|firsts| {
            for first in firsts {
                // A stream that has run out repeats the first.
                let panels =
                    array::from_fn(|stream| Some(first + stream * items).filter(|&at| at < panels).unwrap_or(first));
                let start = self.matrix.panel(first).wrapping_byte_add(STREAM_AHEAD_BYTES);
                self.tile::<V, ROWS, STREAMS>(0, panels, Ahead { start, step: size_of::<V>() });
            }
        });
    }

    /// An item is one panel times a band of rows. The band stays in the second cache while the panels pass by.
    fn in_tiles<V: Vector>(&self, pool: &mut Pool) {
        let (panels, panel_bytes) = (self.matrix.panels(), self.matrix.panel_bytes());
        let tiles = self.rows.div_ceil(V::ROWS);
        let band_tiles = BAND_BYTES / (V::ROWS * LINE * self.matrix.blocks());
        let bands = tiles.div_ceil(band_tiles.max(MIN_BAND_TILES));
        pool.run(bands * panels, TASK_BYTES / (panel_bytes * (tiles / bands)), &|items| {
            for item in items {
                let (band, panel) = (part(tiles, bands, item / panels), item % panels);
                let (coming, count) = match band.len() {
                    1 => (self.matrix.panel(panel).wrapping_byte_add(TILE_AHEAD_BYTES), 1),
                    count => (self.matrix.panel((panel + 1) % panels), count),
                };
                for (index, tile) in band.enumerate() {
                    // Each tile fetches its part of the next panel, so that memory is busy all the time.
                    let start = coming.wrapping_byte_add(index * panel_bytes / count);
                    let ahead = Ahead { start, step: size_of::<V>().div_ceil(count) };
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
        if V::HAS_PAIRS && self.matrix.is_paired {
            V::compiled(
                #[inline(always)]
                || self.finish(row, panels, &self.multiply_pairs::<V, ROWS, PANELS>(row, panels, ahead)),
            );
        } else if self.matrix.is_f16 {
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

    /// Row `row` on, times `panels`: `[panel][row][low, high]`.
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
        panels: [usize; PANELS],
        ahead: Ahead,
    ) -> [[[V; 2]; ROWS]; PANELS] {
        let mut sums = [[[V::splat(0.0); 2]; ROWS]; PANELS];
        let offsets = panels.map(|panel| (panel - panels[0]) * self.matrix.panel_len());
        let (mut weights, mut block, mut coming) = (self.matrix.panel(panels[0]), self.input.at(row, 0), ahead.start);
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

/// How a product of `rows` rows reads `matrix`.
pub fn streams(matrix: &Matrix, rows: usize) -> Streams {
    let count = if rows <= STREAMED_ROWS { STREAMS } else { 1 };
    let (start, item_bytes) = (matrix.panel(0).addr(), matrix.panel_bytes());
    Streams { start, count, items: matrix.panels().div_ceil(count), item_bytes }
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
