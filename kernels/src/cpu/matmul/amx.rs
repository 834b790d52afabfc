//! GEMM on AMX, Intel's matrix unit. The vector registers only expand the weights and finish the sums.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::slice;

use super::runs::Runs;
use super::tiles::{self, PanelPrefetcher};
use super::{Gemm, ITEMS_PER_THREAD, MIN_BAND_TILES, TASK_BYTES};
use crate::cpu::amx::{AmxUnit, ROWS};
use crate::cpu::compact::CompactGroups;
use crate::cpu::fp8::Fp8Groups;
use crate::cpu::planes::{GROUP, Groups, STRIPE};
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
/// Room for the sums of a tile.
type Room = [MaybeUninit<[Avx512; 2]>; ROWS];

impl Gemm<'_> {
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
                        self.adapter_prefetcher(item % panels, 1).step();
                        self.panel_on_amx(&mut unit, item % panels, part(tiles, bands, item / panels), &weights);
                    }
                },
            );
        });
    }

    /// The first tile of `band` expands a panel in planes, and the others fetch the next.
    #[inline(always)]
    fn panel_on_amx(&self, unit: &mut AmxUnit, panel: usize, mut band: Range<usize>, weights: &WeightStreams) {
        let (matrix, mut whole) = (&self.matrix, self.matrix.panel(panel).cast::<Block>());
        let mut room = [[MaybeUninit::uninit(); ROWS]; 2];
        let rows_of = |tile: usize| tile * ROWS..self.rows.min((tile + 1) * ROWS);
        if matrix.has_planes() {
            let tile = Tile::new(self, unit, rows_of(band.start), panel, &mut room);
            let slot_mask = if band.len() == 1 { RING - 1 } else { usize::MAX };
            whole = tiles::scratch(matrix.panel_len() / 2).cast();
            // SAFETY: `run`'s caller vouches for the panel, and the scratch has room for all of it.
            unsafe {
                if matrix.is_compact() {
                    let groups = CompactGroups::new(matrix.compact_panel(panel), matrix.patches(panel).as_ptr());
                    tile.expand_and_multiply(groups, whole, slot_mask);
                } else {
                    tile.expand_and_multiply(Fp8Groups::<true>(matrix.planes(panel)), whole, slot_mask);
                }
            }
            band.start += 1;
        }
        for (index, rows) in band.clone().map(rows_of).enumerate() {
            let mut ahead = PanelPrefetcher::share::<Avx512>(weights, panel + 1, index..index + 1, band.len());
            let mut tile = Tile::new(self, unit, rows, panel, &mut room);
            for block in 0..matrix.blocks() {
                ahead.stripe();
                ahead.stripe();
                // SAFETY: the block is in the panel.
                unsafe { tile.add_block(block, whole.add(block)) };
            }
            tile.finish();
        }
    }
}

/// Some rows on their way through a panel. The unit has their totals of the current run.
struct Tile<'a> {
    gemm: &'a Gemm<'a>,
    unit: &'a mut AmxUnit,
    rows: Range<usize>,
    panel: usize,
    runs: Runs,
    /// Where the unit puts its totals.
    totals: &'a mut Room,
    /// The sums of the runs that have ended, if the panel has scales.
    scaled: &'a mut [[Avx512; 2]],
}

impl<'a> Tile<'a> {
    #[inline(always)]
    fn new(
        gemm: &'a Gemm<'a>,
        unit: &'a mut AmxUnit,
        rows: Range<usize>,
        panel: usize,
        room: &'a mut [Room; 2],
    ) -> Self {
        let (runs, [totals, scaled]) = (Runs::of(&gemm.matrix, panel), room);
        let scaled = &mut scaled[..if runs.has_scales() { rows.len() } else { 0 }];
        scaled.fill(MaybeUninit::zeroed());
        // SAFETY: they were just set.
        Self { gemm, unit, rows, panel, runs, totals, scaled: unsafe { scaled.assume_init_mut() } }
    }

    /// Each block is expanded into the slot of `whole` that `slot_mask` leaves of its index.
    ///
    /// # Safety
    /// `groups` must be the panel's, and those slots must be writable.
    #[inline(always)]
    unsafe fn expand_and_multiply(mut self, mut groups: impl Groups<Avx512>, whole: *mut Block, slot_mask: usize) {
        let blocks = self.gemm.matrix.blocks();
        for block in 0..blocks + LEAD {
            // SAFETY: the caller's promise.
            unsafe {
                if block < blocks {
                    expand(&mut groups, whole.add(block & slot_mask));
                }
                if let Some(block) = block.checked_sub(LEAD) {
                    self.add_block(block, whole.add(block & slot_mask));
                }
            }
        }
        self.finish();
    }

    /// # Safety
    /// The block must be the panel's next, and `weights` must be readable.
    #[inline(always)]
    unsafe fn add_block(&mut self, block: usize, weights: *const Block) {
        let (input, rows) = (self.gemm.input, self.rows.len());
        let inputs = input.at(self.rows.start, 0).wrapping_add(block * input.block_stride);
        // SAFETY: the caller's promise, and that of `run_on_amx`'s. The sums of lines past the last row are dropped.
        unsafe {
            if self.runs.ends_before(2 * block) {
                self.runs.end(take_totals(self.unit, rows, self.totals), self.scaled);
            }
            self.unit.add_products(inputs, rows, weights.cast());
        }
    }

    #[inline(always)]
    fn finish(mut self) {
        let totals = take_totals(self.unit, self.rows.len(), self.totals);
        // SAFETY: `run_on_amx`'s caller vouches for the panel.
        self.gemm.store(self.rows.start, self.panel, unsafe { self.runs.finish(totals, self.scaled) });
    }
}

#[inline(always)]
fn take_totals<'a>(unit: &mut AmxUnit, rows: usize, room: &'a mut Room) -> &'a mut [[Avx512; 2]] {
    // SAFETY: there is room for every row, and the unit sets those that it has.
    unsafe {
        unit.take_sums(rows, room.as_mut_ptr().cast());
        slice::from_raw_parts_mut(room.as_mut_ptr().cast(), rows)
    }
}

/// # Safety
/// `groups` must have another block, and `to` be writable.
#[inline(always)]
unsafe fn expand(groups: &mut impl Groups<Avx512>, to: *mut Block) {
    for stripe in 0..2 {
        for group in 0..STRIPE / GROUP {
            // SAFETY: the caller's promise.
            unsafe { (*to)[stripe][group] = groups.next() };
        }
        groups.end_stripe();
    }
}
