//! Matrix products. Lanes lie across outputs, so each output is one chain of FMAs however the work is tiled.

#[cfg(test)]
mod tests;
mod tiles;

use std::array;

use self::tiles::Ahead;
use super::compact::{GROUP, KEPT};
use super::head_start::Streams;
use super::matrix::Matrix;
use super::memory::Grid;
use super::pool::{Pool, part};
use super::vector::{LINE, Vector, with_rows};
use crate::Activation;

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
/// Expanding a compact panel takes as long as this many rows.
const EXPANDING_ROWS: usize = 2;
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
                if self.matrix.is_compact() {
                    let ahead = Ahead { start, step: size_of::<V>() * KEPT / GROUP };
                    self.compact_tile::<V, ROWS, STREAMS>(0, panels, None, ahead);
                } else {
                    let weights = panels.map(|panel| self.matrix.panel(panel).cast_const());
                    self.tile::<V, ROWS, STREAMS>(0, panels, weights, Ahead { start, step: size_of::<V>() });
                }
            }
        });
    }

    /// An item is one panel times a band of rows. The band stays in the second cache while the panels pass by.
    fn in_tiles<V: Vector>(&self, pool: &mut Pool) {
        let (panels, panel_bytes) = (self.matrix.panels(), self.matrix.panel_bytes());
        let tiles = self.rows.div_ceil(V::ROWS);
        let band_tiles = BAND_BYTES / (V::ROWS * LINE * self.matrix.blocks());
        let bands = tiles.div_ceil(band_tiles.max(MIN_BAND_TILES));
        let (is_compact, registers) = (self.matrix.is_compact(), self.matrix.panel_len() / (2 * V::LANES));
        pool.run(bands * panels, TASK_BYTES / (panel_bytes * (tiles / bands)), &|items| {
            for item in items {
                let (band, panel) = (part(tiles, bands, item / panels), item % panels);
                let coming = match band.len() {
                    1 if !is_compact => self.matrix.panel(panel).wrapping_byte_add(TILE_AHEAD_BYTES),
                    _ => self.matrix.panel((panel + 1) % panels),
                };
                // Each pass over the panel fetches as much of the next as it has of the work, so that memory is always busy.
                let expanding = if is_compact { EXPANDING_ROWS } else { 0 };
                let first_row = part(self.rows, tiles, band.start).start;
                let work = expanding + part(self.rows, tiles, band.end - 1).end - first_row;
                let ahead = |done: usize, share: usize| Ahead {
                    start: coming.wrapping_byte_add(panel_bytes * done / work),
                    step: (panel_bytes * share).div_ceil(work * registers),
                };
                let weights = if is_compact { self.whole_panel() } else { self.matrix.panel(panel) };
                for tile in band.clone() {
                    let (rows, expands) = (part(self.rows, tiles, tile), is_compact && tile == band.start);
                    // Only a small tile has the registers to expand the panel as it goes.
                    if expands && rows.len() <= V::ROWS * 2 / 3 {
                        let (whole, ahead) = ((band.len() > 1).then_some(weights), ahead(0, expanding + rows.len()));
                        with_rows!(V, rows.len(), ROWS => if const { ROWS <= V::ROWS * 2 / 3 } {
                            self.compact_tile::<V, ROWS, 1>(rows.start, [panel], whole, ahead);
                        });
                        continue;
                    }
                    if expands {
                        self.expand::<V>(panel, weights, ahead(0, expanding));
                    }
                    let ahead = ahead(expanding + rows.start - first_row, rows.len());
                    with_rows!(V, rows.len(), ROWS => self.tile::<V, ROWS, 1>(rows.start, [panel], [weights], ahead));
                }
            }
        });
    }
}

/// How a product of `rows` rows reads `matrix`.
pub fn streams(matrix: &Matrix, rows: usize) -> Streams {
    let count = if rows <= STREAMED_ROWS { STREAMS } else { 1 };
    let (start, item_bytes) = (matrix.panel(0).addr(), matrix.panel_bytes());
    Streams { start, count, items: matrix.panels().div_ceil(count), item_bytes }
}
