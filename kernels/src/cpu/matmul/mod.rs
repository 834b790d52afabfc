//! Matrix products (GEMM, and GEMV for one row) on the CPU. Lanes lie across outputs, so each output is summed in one
//! order however the work is tiled.

#[cfg(target_arch = "x86_64")]
mod amx;
mod bands;
mod integer;
mod paired;
mod runs;
#[cfg(test)]
mod tests;
mod tiles;
mod totals;

use std::ops::Range;
use std::ptr;

use self::tiles::PanelPrefetcher;
use super::lora::{AdapterPrefetcher, Updates};
use super::matrix::{Matrix, Packing};
use super::memory::{Grid, SendPtr};
use super::operands::OperandLayout;
use super::prefetch::WeightStreams;
use super::thread_pool::{Workers, part};
use super::vector::{LINE, Vector, with_rows};
use baton_program::Activation;

/// The fewest tiles in a band of rows. With fewer, fetching a panel again for each band would cost more than a band
/// that spills.
const MIN_BAND_TILES: usize = 4;
/// Bands are shortened until each thread has this many items, so that the threads finish together.
const ITEMS_PER_THREAD: usize = 8;
/// Expanding a panel takes as long as this many rows.
const EXPANDING_ROWS: usize = 2;
/// Weights that the tiles of one task read.
const TASK_BYTES: usize = 64 << 10;

/// With fewer rows, writing panels out as f32 costs more than it saves.
const MIN_WIDE_ROWS: usize = 20;
/// Two panels of f32 must stay in the L2 cache. That cache has at least 1 MiB wherever widening pays, so bands are
/// doubled too.
const MAX_WIDE_BYTES: usize = 640 << 10;

/// `output` = `input` times `matrix`, or the activation of the gate times the up product if it is gated.
#[derive(Clone, Copy)]
pub struct Gemm<'a> {
    /// Operands for this matrix, laid out by block.
    pub input: Grid,
    pub matrix: Matrix,
    pub output: Grid,
    pub rows: usize,
    /// Set exactly when the matrix is gated.
    pub activation: Option<Activation>,
    /// For a gated matrix, what is added to the gates and to the ups. Both are padded to whole panels.
    pub bias: Option<[SendPtr<f32>; 2]>,
    /// What adapters add to the products, before any bias or activation, and which of their outputs is this matrix's first.
    pub updates: Option<(&'a Updates<'a>, usize)>,
}

impl Gemm<'_> {
    /// # Safety
    /// The matrix must be packed for `V`. The grids must be distinct, hold `rows` rows of its inputs and outputs, and
    /// be used by nothing else meanwhile. Paired inputs must have [`SPARE_ROWS`](super::operands::SPARE_ROWS) more.
    /// Any updates must have been made for these rows.
    pub unsafe fn run<V: Vector>(&self, pool: &mut dyn Workers) {
        if let Packing::Integers(layout) = &self.matrix.packing {
            // SAFETY: the caller's promise.
            return unsafe { self.run_integer(layout, pool) };
        }
        #[cfg(target_arch = "x86_64")]
        if self.matrix.operands == OperandLayout::Chains {
            // SAFETY: the caller's promise.
            return unsafe { self.run_on_amx(pool) };
        }
        if const { V::HAS_PAIRS } && self.matrix.operands == OperandLayout::Neighbours {
            // SAFETY: the caller's promise.
            return unsafe { self.run_paired::<V>(pool) };
        }
        let wide_bytes = 2 * self.matrix.panel_len() * size_of::<f32>();
        let is_wide =
            V::WIDENS_ONCE && self.matrix.has_planes() && self.rows >= MIN_WIDE_ROWS && wide_bytes <= MAX_WIDE_BYTES;
        let tiles = self.rows.div_ceil(V::ROWS);
        let (weights, panels) = (self.matrix.streams(), self.matrix.panels());
        let cached_tiles = V::BAND_BYTES / (V::ROWS * LINE * self.matrix.blocks());
        let shared_tiles = tiles.div_ceil((ITEMS_PER_THREAD * pool.threads()).div_ceil(panels));
        let bands = tiles.div_ceil(cached_tiles.min(shared_tiles).max(MIN_BAND_TILES) << u8::from(is_wide));
        let grain = if is_wide { 2 } else { TASK_BYTES / (weights.runs * weights.run_bytes * (tiles / bands)) };
        // An item is one panel times a band of rows. The band stays in a cache while the panels pass by.
        pool.run(bands * panels, grain, &|mut items| {
            while let Some(item) = items.next() {
                let (band, panel) = (part(tiles, bands, item / panels), item % panels);
                let rows = part(self.rows, tiles, band.start).start..part(self.rows, tiles, band.end - 1).end;
                self.adapter_prefetcher(panel, 1).step();
                if const { V::WIDENS_ONCE } && is_wide && panel + 1 < panels && items.next().is_some() {
                    self.two_panels::<V>(panel, rows, &weights);
                } else {
                    self.one_panel::<V>(panel, rows, band.len(), &weights);
                }
            }
        });
    }

    /// What prefetches the adapters' weights for `panel`, in so many `steps`.
    #[inline(always)]
    fn adapter_prefetcher(&self, panel: usize, steps: usize) -> AdapterPrefetcher<'_> {
        let Some((updates, first)) = self.updates else { return AdapterPrefetcher::default() };
        AdapterPrefetcher::new(updates, first + panel * self.matrix.panel_outputs(), steps)
    }

    /// Each pass over the panel fetches as much of the next as it has of the work, so that memory is always busy. The
    /// pass that expands a panel fetches for itself.
    fn one_panel<V: Vector>(&self, panel: usize, band: Range<usize>, tiles: usize, weights: &WeightStreams) {
        let (mut whole, mut expanding, mut first_rows) = (self.matrix.panel(panel).cast(), 0, 0);
        if const { !V::HAS_PAIRS } && self.matrix.has_planes() {
            first_rows = match band.len().div_ceil(tiles) {
                rows if rows <= expanding_rows::<V>() => rows,
                _ if V::SHORTENS_FIRST_TILE && tiles > 1 => expanding_rows::<V>(),
                _ => 0,
            };
            expanding = EXPANDING_ROWS + first_rows;
            whole =
                if first_rows == band.len() { ptr::null_mut() } else { tiles::scratch(self.matrix.panel_len() / 2) };
            if first_rows == 0 {
                self.expanding_tile::<V, 0, false>(band.start, panel, whole);
            } else {
                with_rows!(V, first_rows, ROWS => if const { ROWS <= expanding_rows::<V>() } {
                    self.expanding_tile::<V, ROWS, false>(band.start, panel, whole);
                });
            }
        }
        let rest = band.start + first_rows..band.end;
        let tiles = rest.len().div_ceil(V::ROWS);
        for tile in 0..tiles {
            let rows = part(rest.len(), tiles, tile);
            let work = expanding + rows.start..expanding + rows.end;
            let ahead = PanelPrefetcher::share::<V>(weights, panel + 1, work, expanding + rest.len());
            with_rows!(V, rows.len(), ROWS => self.tile::<V, ROWS>(rest.start + rows.start, panel, whole.cast(), ahead));
        }
    }

    /// The first rows widen `panel` and the next to f32 as they go, and the others take both at once.
    fn two_panels<V: Vector>(&self, panel: usize, band: Range<usize>, weights: &WeightStreams) {
        // The padding keeps the two out of each other's sets in the cache.
        let len = self.matrix.panel_len() + LINE / size_of::<f32>();
        let wide = tiles::scratch(2 * len);
        let wide = [wide, wide.wrapping_add(len)];
        for (panel, wide) in (panel..).zip(wide) {
            with_rows!(V, expanding_rows::<V>(), ROWS => if const { ROWS == expanding_rows::<V>() } {
                self.expanding_tile::<V, ROWS, true>(band.start, panel, wide);
            });
        }
        let band = band.start + expanding_rows::<V>()..band.end;
        let tiles = band.len().div_ceil(V::ROWS / 2);
        for tile in 0..tiles {
            let rows = part(band.len(), tiles, tile);
            let ahead = [2, 3].map(|step| PanelPrefetcher::share::<V>(weights, panel + step, tile..tile + 1, tiles));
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
