//! GEMM with bf16 dot-product instructions (AVX-512 BF16), which multiply pairs of inputs. One chain's weights are a
//! stripe, and they stay in registers while the rows pass by. So a weight is expanded once and never stored, and memory
//! is read at an even pace for any number of rows.

use std::array;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::slice;
use std::sync::atomic::{Ordering, compiler_fence};

use super::Gemm;
use super::bands::{MAX_BAND_ROWS, TILE_ROWS};
use super::runs::{Runs, end_run};
use super::totals::{Sums, Totals, add_chains};
use crate::cpu::compact::CompactGroups;
use crate::cpu::fp8::Fp8Groups;
use crate::cpu::memory::BLOCK;
use crate::cpu::planes::{GROUP, Groups, STRIPE};
use crate::cpu::prefetch::RUN_AHEAD_BYTES;
use crate::cpu::thread_pool::Workers;
use crate::cpu::vector::{LINE, Vector, prefetch, prefetch_once};
use crate::reference::CHAIN;

/// The rows of a tile that are in progress at once. Their chains and a stripe nearly fill the registers.
const LIVE_ROWS: usize = 5;
/// The words of a row that go with a stripe.
const WORDS: usize = CHAIN / 2;

/// Which chain of its block a stripe is for. The second may also be the last of a run that has scales.
const FIRST: u8 = 0;
const SECOND: u8 = 1;
const LAST: u8 = 2;

/// For each word of a row, the low and the high weights.
type Stripe<V> = [[V; 2]; WORDS];

/// Yields the stripes of a panel, in order.
trait Stripes<V> {
    /// # Safety
    /// The panel must have another.
    unsafe fn stripe(&mut self) -> Stripe<V>;
}

/// The rest of a panel in planes.
struct Expanded<G>(G);

impl<V: Vector, G: Groups<V>> Stripes<V> for Expanded<G> {
    #[inline(always)]
    unsafe fn stripe(&mut self) -> Stripe<V> {
        // SAFETY: the caller's promise.
        let groups: [_; STRIPE / GROUP] = unsafe { [self.0.next(), self.0.next(), self.0.next(), self.0.next()] };
        self.0.end_stripe();
        array::from_fn(|word| [groups[word / 2][word % 2 * 2], groups[word / 2][word % 2 * 2 + 1]])
    }
}

/// The rest of a panel of 16-bit weights.
struct Whole<V>(*const Stripe<V>);

impl<V: Vector> Stripes<V> for Whole<V> {
    #[inline(always)]
    unsafe fn stripe(&mut self) -> Stripe<V> {
        let stripe = self.0;
        self.0 = stripe.wrapping_add(1);
        for register in 0..STRIPE {
            prefetch_once(stripe.cast::<V>().wrapping_add(register).wrapping_byte_add(RUN_AHEAD_BYTES));
        }
        // SAFETY: the caller's promise.
        unsafe { stripe.read() }
    }
}

impl Gemm<'_> {
    /// # Safety
    /// As for [`run`](Self::run).
    pub(super) unsafe fn run_paired<V: Vector>(&self, pool: &mut dyn Workers) {
        let matrix = &self.matrix;
        self.each_band(pool, matrix.panel_len() * size_of::<u16>(), |rows, panel| {
            if matrix.is_compact() {
                let (weights, patches) = (matrix.compact_panel(panel), matrix.patches(panel).as_ptr());
                prefetch(patches.wrapping_byte_add(2 * LINE));
                V::compiled(
                    #[inline(always)]
                    // SAFETY: the caller vouches for the matrix.
                    || self.band::<V, false>(rows, panel, Expanded(unsafe { CompactGroups::new(weights, patches) })),
                );
            } else if matrix.has_planes() {
                let weights = Expanded(Fp8Groups::<true>(matrix.planes(panel)));
                V::compiled(
                    #[inline(always)]
                    || self.band::<V, true>(rows, panel, weights),
                );
            } else {
                V::compiled(
                    #[inline(always)]
                    || self.band::<V, false>(rows, panel, Whole(matrix.panel(panel).cast())),
                );
            }
        });
    }

    /// `rows` times `panel`, whose `weights` these are. A block is two chains.
    #[inline(always)]
    fn band<V: Vector, const HAS_SCALES: bool>(&self, rows: Range<usize>, panel: usize, mut weights: impl Stripes<V>) {
        assert!(rows.len() <= MAX_BAND_ROWS);
        let mut room = MaybeUninit::<[Sums<V, MAX_BAND_ROWS>; 3]>::uninit();
        let firsts = room.as_mut_ptr().cast::<[V; 2]>();
        let (count, blocks, mut runs) = (rows.len(), self.matrix.blocks(), Runs::of(&self.matrix, panel));
        let (totals, scaled) = (firsts.wrapping_add(count), firsts.wrapping_add(2 * count));
        let (block, block_stride, scales) = (self.input.at(rows.start, 0), self.input.block_stride, [V::splat(1.0); 2]);
        let mut adapters = self.adapter_prefetcher(panel, blocks);
        let mut band = Band { block, block_stride, rows: count, firsts, totals, scales, scaled };
        // SAFETY: `run`'s caller vouches for the panel and the rows, which are padded to whole blocks. The room holds
        // each kind of sum, and a block's first chains are written before its second read them.
        unsafe {
            let scaled_count = if HAS_SCALES { count } else { 0 };
            totals.write_bytes(0, count + scaled_count);
            for next in 1..blocks + 1 {
                self.prefetch_outputs(&rows, panel, blocks - next);
                adapters.step();
                band.multiply::<FIRST>(&weights.stripe());
                let second = weights.stripe();
                if HAS_SCALES && runs.ends_before(2 * next) && next < blocks {
                    band.scales = runs.take_scales();
                    band.multiply::<LAST>(&second);
                } else {
                    band.multiply::<SECOND>(&second);
                }
                band.block = band.block.wrapping_add(block_stride);
            }
            let (totals, scaled) =
                (slice::from_raw_parts_mut(totals, count), slice::from_raw_parts_mut(scaled, scaled_count));
            self.store(rows.start, panel, runs.finish(totals, scaled));
        }
    }
}

/// Some rows, on their way through a panel.
struct Band<V> {
    /// The rows' inputs for the next two stripes.
    block: *const f32,
    block_stride: usize,
    rows: usize,
    /// Each row's first chain of the block.
    firsts: *mut [V; 2],
    totals: *mut [V; 2],
    /// Those of the run that is ending.
    scales: [V; 2],
    /// Each row's sums of the runs that have ended.
    scaled: *mut [V; 2],
}

impl<V: Vector> Band<V> {
    /// # Safety
    /// The pointers must hold for every row.
    #[inline(always)]
    unsafe fn multiply<const WHICH: u8>(&self, stripe: &Stripe<V>) {
        let mut row = 0;
        // SAFETY: the caller's promise.
        unsafe {
            while row + TILE_ROWS <= self.rows {
                self.tile::<WHICH, TILE_ROWS>(row, stripe);
                row += TILE_ROWS;
            }
            if row + 4 <= self.rows {
                self.tile::<WHICH, 4>(row, stripe);
                row += 4;
            }
            if row + 2 <= self.rows {
                self.tile::<WHICH, 2>(row, stripe);
                row += 2;
            }
            if row < self.rows {
                self.tile::<WHICH, 1>(row, stripe);
            }
        }
    }

    /// Multiplies one tile of rows by a stripe. It goes in *beats*, each of which takes the rows that are in progress
    /// one word further.
    ///
    /// # Safety
    /// The pointers must hold for `ROWS` rows from `first` on.
    #[inline(always)]
    unsafe fn tile<const WHICH: u8, const ROWS: usize>(&self, first: usize, stripe: &Stripe<V>) {
        let mut chains = Totals::<V, ROWS>::zeros();
        macro_rules! beats {
            ($($beat:literal)*) => {
                const { assert!(start::<ROWS>(ROWS - 1) + WORDS <= [$($beat),*].len()) };
                // SAFETY: the caller's promise.
                $(unsafe { self.beat::<WHICH, ROWS, $beat>(first, stripe, &mut chains) };)*
            };
        }
        // The compiler would not unroll so long a loop.
        beats!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18);
    }

    /// # Safety
    /// As for [`tile`](Self::tile).
    #[inline(always)]
    unsafe fn beat<const WHICH: u8, const ROWS: usize, const BEAT: usize>(
        &self,
        first: usize,
        stripe: &Stripe<V>,
        chains: &mut Sums<V, ROWS>,
    ) {
        let ended = const { started::<ROWS>((BEAT + 1).saturating_sub(WORDS)) };
        let begun = const { started::<ROWS>(BEAT + 1) };
        for (at, chains) in (ended..begun).zip(&mut chains[ended..begun]) {
            let (row, word) = (first + at, BEAT - start::<ROWS>(at));
            let [low, high] = stripe[word];
            let inputs = self.block.wrapping_add(row * BLOCK + usize::from(WHICH != FIRST) * WORDS);
            if word == 0 && WHICH == FIRST {
                prefetch(inputs.wrapping_add(self.block_stride));
            }
            // SAFETY: the caller's promise.
            unsafe {
                let inputs = V::splat(*inputs.add(word));
                *chains = [low.dot_pairs(inputs, chains[0]), high.dot_pairs(inputs, chains[1])];
                if word + 1 == WORDS {
                    let (firsts, totals) = (self.firsts.add(row), self.totals.add(row));
                    if WHICH == FIRST {
                        firsts.write(*chains);
                    } else {
                        let mut sums = totals.read();
                        add_chains(&mut sums, &*firsts, chains);
                        if WHICH == LAST {
                            end_run(&mut sums, &self.scales, &mut *self.scaled.add(row));
                        }
                        totals.write(sums);
                    }
                }
            }
        }
        // Keeps the compiler from loading the next inputs early: there are no registers to keep them in.
        compiler_fence(Ordering::SeqCst);
    }
}

/// The beat at which `row` of a tile starts. Staggered rows end one at a time, so that adding up their chains leaves no gap
/// in the multiplying.
const fn start<const ROWS: usize>(row: usize) -> usize {
    if ROWS > LIVE_ROWS { row * WORDS / LIVE_ROWS } else { 0 }
}

/// How many rows of a tile start before `beat`.
const fn started<const ROWS: usize>(beat: usize) -> usize {
    let mut rows = 0;
    while rows < ROWS && start::<ROWS>(rows) < beat {
        rows += 1;
    }
    rows
}
