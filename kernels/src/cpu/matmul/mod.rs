//! Matrix products. Lanes lie across outputs, so each output is one chain of FMAs however the work is tiled.

#[cfg(test)]
mod tests;
mod tiles;

use std::ops::Range;
use std::ptr;

use self::tiles::Ahead;
use super::head_start::Streams;
use super::matrix::Matrix;
use super::memory::Grid;
use super::pool::{Pool, part};
use super::vector::{LINE, Vector, with_rows};
use crate::Activation;

/// Inputs in a band: half of the smallest second cache that matters.
const BAND_BYTES: usize = 256 << 10;
/// With fewer, fetching a panel again for each band would cost more than a band that spills.
const MIN_BAND_TILES: usize = 4;
/// Expanding a compact panel takes as long as this many rows.
const EXPANDING_ROWS: usize = 2;
/// Weights that the tiles of one task read.
const TASK_BYTES: usize = 64 << 10;

/// With fewer rows, writing panels out as f32 costs more than it saves.
const MIN_WIDE_ROWS: usize = 20;
/// Two panels of f32 must stay in the second cache. That is at least 1 MiB wherever they pay, so bands are doubled too.
const MAX_WIDE_BYTES: usize = 640 << 10;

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
        let wide_bytes = 2 * self.matrix.panel_len() * size_of::<f32>();
        let is_wide =
            V::WIDENS_ONCE && self.matrix.is_compact() && self.rows >= MIN_WIDE_ROWS && wide_bytes <= MAX_WIDE_BYTES;
        let tiles = self.rows.div_ceil(V::ROWS);
        let band_tiles = (BAND_BYTES / (V::ROWS * LINE * self.matrix.blocks())).max(MIN_BAND_TILES);
        let (bands, weights) = (tiles.div_ceil(band_tiles << u8::from(is_wide)), self.matrix.streams());
        let panels = weights.items;
        let grain = if is_wide { 2 } else { TASK_BYTES / (weights.runs * weights.run_bytes * (tiles / bands)) };
        // An item is one panel times a band of rows. The band stays in the second cache while the panels pass by.
        pool.run(bands * panels, grain, &|mut items| {
            while let Some(item) = items.next() {
                let (band, panel) = (part(tiles, bands, item / panels), item % panels);
                let rows = part(self.rows, tiles, band.start).start..part(self.rows, tiles, band.end - 1).end;
                if const { V::WIDENS_ONCE } && is_wide && panel + 1 < panels && items.next().is_some() {
                    self.two_panels::<V>(panel, rows, &weights);
                } else {
                    self.one_panel::<V>(panel, rows, band.len(), &weights);
                }
            }
        });
    }

    /// Each pass over the panel fetches as much of the next as it has of the work, so that memory is always busy. The
    /// pass that expands a panel fetches for itself.
    fn one_panel<V: Vector>(&self, panel: usize, band: Range<usize>, tiles: usize, weights: &Streams) {
        let is_compact = self.matrix.is_compact();
        let expanding = if is_compact { EXPANDING_ROWS } else { 0 };
        let whole = match is_compact {
            true if band.len() <= expanding_rows::<V>() => ptr::null_mut(),
            true => tiles::scratch(self.matrix.panel_len() / 2),
            false => self.matrix.panel(panel).cast(),
        };
        for tile in 0..tiles {
            let rows = part(band.len(), tiles, tile);
            let (row, expands) = (band.start + rows.start, is_compact && tile == 0);
            if expands && rows.len() <= expanding_rows::<V>() {
                with_rows!(V, rows.len(), ROWS => if const { ROWS <= expanding_rows::<V>() } {
                    self.compact_tile::<V, ROWS, false>(row, panel, whole);
                });
                continue;
            }
            if expands {
                self.compact_tile::<V, 0, false>(row, panel, whole);
            }
            let work = expanding + rows.start..expanding + rows.end;
            let ahead = Ahead::share::<V>(weights, panel + 1, work, expanding + band.len());
            with_rows!(V, rows.len(), ROWS => self.tile::<V, ROWS>(row, panel, whole.cast(), ahead));
        }
    }

    /// The first rows widen `panel` and the next to f32 as they go, and the others take both at once.
    fn two_panels<V: Vector>(&self, panel: usize, band: Range<usize>, weights: &Streams) {
        // The padding keeps the two out of each other's sets in the cache.
        let len = self.matrix.panel_len() + LINE / size_of::<f32>();
        let wide = tiles::scratch(2 * len);
        let wide = [wide, wide.wrapping_add(len)];
        for (panel, wide) in (panel..).zip(wide) {
            with_rows!(V, expanding_rows::<V>(), ROWS => if const { ROWS == expanding_rows::<V>() } {
                self.compact_tile::<V, ROWS, true>(band.start, panel, wide);
            });
        }
        let band = band.start + expanding_rows::<V>()..band.end;
        let tiles = band.len().div_ceil(V::ROWS / 2);
        for tile in 0..tiles {
            let rows = part(band.len(), tiles, tile);
            let ahead = [2, 3].map(|step| Ahead::share::<V>(weights, panel + step, tile..tile + 1, tiles));
            with_rows!(V, rows.len(), ROWS => if const { ROWS <= V::ROWS / 2 } {
                self.wide_tile::<V, ROWS>(band.start + rows.start, panel, wide, ahead);
            });
        }
    }
}

/// Only a tile of at most this many rows has the registers to expand a panel as it goes.
const fn expanding_rows<V: Vector>() -> usize {
    V::ROWS * 2 / 3
}
