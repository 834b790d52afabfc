//! Shares out a product whose kernel keeps weights in registers while a band of rows passes by.

use std::ops::Range;

use super::{Gemm, ITEMS_PER_THREAD, TASK_BYTES};
use crate::cpu::memory::BLOCK;
use crate::cpu::thread_pool::{Workers, part};
use crate::cpu::vector::prefetch_to_write;

/// A band starts at a multiple of this many rows. A longer tile is no faster, and has more code.
pub(super) const TILE_ROWS: usize = 8;
/// The sums of a band stay in the L1 cache, and its inputs in L2. A prefill chunk of 128 rows fits with a few decode
/// rows.
pub(super) const MAX_BAND_ROWS: usize = 17 * TILE_ROWS;
/// With fewer rows in a band, expanding the weights again for each band would cost more than threads that finish apart.
const MIN_BAND_ROWS: usize = 32;
/// Multiplying this many rows takes as long as reading the weights.
const BALANCED_ROWS: usize = 8;

impl Gemm<'_> {
    /// Prefetches some of the outputs of a band, which has `left` blocks to go after this one. The last blocks cover them all.
    #[inline(always)]
    pub(super) fn prefetch_outputs(&self, rows: &Range<usize>, panel: usize, left: usize) {
        let (first, outputs) = (rows.start + left * TILE_ROWS, self.matrix.panel_outputs());
        for row in first..rows.end.min(first + TILE_ROWS) {
            prefetch_to_write(self.output.at(row, panel * outputs));
            if outputs > BLOCK {
                prefetch_to_write(self.output.at(row, panel * outputs + BLOCK));
            }
        }
    }

    /// Calls `multiply` with each band of rows and each panel.
    pub(super) fn each_band(
        &self,
        pool: &mut dyn Workers,
        panel_bytes: usize,
        multiply: impl Fn(Range<usize>, usize) + Sync,
    ) {
        let (panels, tiles) = (self.matrix.panels(), self.rows.div_ceil(TILE_ROWS));
        let shared_bands = (ITEMS_PER_THREAD * pool.threads()).div_ceil(panels).min(self.rows / MIN_BAND_ROWS);
        let bands = self.rows.div_ceil(MAX_BAND_ROWS).max(shared_bands);
        let item_bytes = panel_bytes * self.rows.div_ceil(bands * BALANCED_ROWS);
        pool.run(bands * panels, TASK_BYTES / item_bytes, &|items| {
            for item in items {
                // One row's panel takes so little time that divisions would show.
                let (band, panel) =
                    if bands == 1 { (0..tiles, item) } else { (part(tiles, bands, item / panels), item % panels) };
                multiply(band.start * TILE_ROWS..self.rows.min(band.end * TILE_ROWS), panel);
            }
        });
    }
}
