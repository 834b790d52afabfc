//! GEMM on AMX, Intel's matrix unit. The vector registers only expand the weights and finish the sums.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::tiles::{self, PanelPrefetcher};
use super::{Gemm, ITEMS_PER_THREAD, MIN_BAND_TILES, TASK_BYTES};
use crate::cpu::amx::{AmxUnit, ROWS};
use crate::cpu::compact::{GROUP, Groups, STRIPE};
use crate::cpu::prefetch::WeightStreams;
use crate::cpu::thread_pool::{Workers, part};
use crate::cpu::vector::{LINE, Vector};
use crate::cpu::x86::Avx512;

/// Inputs that stay in the L2 cache, which has 2 MiB, while a matrix passes by.
const BAND_BYTES: usize = 768 << 10;
/// The unit cannot load what is still being stored, so a block is expanded this many blocks before it is multiplied.
const LEAD: usize = 2;
/// Blocks that are kept of a panel that only one tile takes. They stay in the L1 cache.
const RING: usize = (LEAD + 1).next_power_of_two();

/// The weights of a panel for one block of inputs.
type Block = [[[Avx512; GROUP]; STRIPE / GROUP]; 2];

impl Gemm {
    /// # Safety
    /// As for [`Gemm::run`]. The matrix must be paired for the unit.
    pub(super) unsafe fn run_on_amx(&self, pool: &mut dyn Workers) {
        let (tiles, weights, panels) = (self.rows.div_ceil(ROWS), self.matrix.streams(), self.matrix.panels());
        let cached_tiles = BAND_BYTES / (ROWS * LINE * self.matrix.blocks());
        let shared_tiles = tiles.div_ceil((ITEMS_PER_THREAD * pool.threads()).div_ceil(panels));
        let bands = tiles.div_ceil(cached_tiles.min(shared_tiles).max(MIN_BAND_TILES));
        let grain = TASK_BYTES / (weights.runs * weights.run_bytes * (tiles / bands));
        pool.run(bands * panels, grain, &|items| {
            Avx512::compiled(
                #[inline(always)]
                || {
                    // SAFETY: only a path that has the unit pairs a matrix for it.
                    let mut unit = unsafe { AmxUnit::new(self.rows) };
                    for item in items {
                        self.panel_on_amx(&mut unit, item % panels, part(tiles, bands, item / panels), &weights);
                    }
                },
            );
        });
    }

    /// The first tile of `band` expands a compact panel, and the others fetch the next.
    #[inline(always)]
    fn panel_on_amx(&self, unit: &mut AmxUnit, panel: usize, mut band: Range<usize>, weights: &WeightStreams) {
        let (blocks, mut whole) = (self.matrix.blocks(), self.matrix.panel(panel).cast::<Block>());
        let rows_of = |tile: usize| tile * ROWS..self.rows.min((tile + 1) * ROWS);
        if self.matrix.is_compact() {
            let (rows, slot_mask) = (rows_of(band.start), if band.len() == 1 { RING - 1 } else { usize::MAX });
            whole = tiles::scratch(self.matrix.panel_len() / 2).cast();
            // SAFETY: `run`'s caller vouches for the panel, and the scratch has room for all of it.
            unsafe {
                let mut groups = Groups::new(self.matrix.compact_panel(panel), self.matrix.patches(panel).as_ptr());
                for block in 0..blocks + LEAD {
                    if block < blocks {
                        expand(&mut groups, whole.add(block & slot_mask));
                    }
                    if let Some(block) = block.checked_sub(LEAD) {
                        self.add_block(unit, &rows, block, whole.add(block & slot_mask));
                    }
                }
            }
            self.finish(unit, rows, panel);
            band.start += 1;
        }
        for (index, rows) in band.clone().map(rows_of).enumerate() {
            let mut ahead = PanelPrefetcher::share::<Avx512>(weights, panel + 1, index..index + 1, band.len());
            for block in 0..blocks {
                ahead.stripe();
                ahead.stripe();
                // SAFETY: the block is in the panel.
                unsafe { self.add_block(unit, &rows, block, whole.add(block)) };
            }
            self.finish(unit, rows, panel);
        }
    }

    /// # Safety
    /// `weights` must be readable.
    #[inline(always)]
    unsafe fn add_block(&self, unit: &mut AmxUnit, rows: &Range<usize>, block: usize, weights: *const Block) {
        let inputs = self.input.at(rows.start, 0).wrapping_add(block * self.input.block_stride);
        // SAFETY: the caller's promise, and that of `run_on_amx`'s. The sums of lines past the last row are dropped.
        unsafe { unit.add_products(inputs, rows.len(), weights.cast()) };
    }

    #[inline(always)]
    fn finish(&self, unit: &mut AmxUnit, rows: Range<usize>, panel: usize) {
        let mut sums = [MaybeUninit::<[Avx512; 2]>::uninit(); ROWS];
        // SAFETY: there is room for every row, and the unit sets those that it has.
        let sums = unsafe {
            unit.take_sums(rows.len(), sums.as_mut_ptr().cast());
            std::slice::from_raw_parts(sums.as_ptr().cast::<[Avx512; 2]>(), rows.len())
        };
        self.store(rows.start, panel, sums);
    }
}

/// # Safety
/// `groups` must have another block, and `to` be writable.
#[inline(always)]
unsafe fn expand(groups: &mut Groups<Avx512>, to: *mut Block) {
    for stripe in 0..2 {
        for group in 0..STRIPE / GROUP {
            // SAFETY: the caller's promise.
            unsafe { (*to)[stripe][group] = groups.next() };
        }
        groups.end_stripe();
    }
}
