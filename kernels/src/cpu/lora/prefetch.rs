//! Prefetches a panel's Bs a few lines at a time, while the panel itself is multiplied. With several rows that product leaves
//! memory partly idle. All of this is only a hint.

use super::pack::Expansion;
use super::updates::{Piece, Updates};
use crate::cpu::memory::BLOCK;
use crate::cpu::vector::prefetch_far;

/// Lines are prefetched in bursts of a constant count, which take no branches.
const BURST_LINES: usize = 4;

/// The default has nothing to prefetch.
#[derive(Default)]
pub struct AdapterPrefetcher<'a> {
    /// For the low and the high outputs: each adapter's B, and the first output of it.
    halves: [(&'a [Option<Expansion>], usize); 2],
    /// Registers of outputs, over all adapters.
    count: usize,
    done: usize,
    per_step: usize,
}

impl<'a> AdapterPrefetcher<'a> {
    /// For the panel that starts at `column`, and takes so many `steps`.
    #[inline(always)]
    pub fn new(updates: &'a Updates<'a>, column: usize, steps: usize) -> Self {
        let half = |half| {
            let Piece { part, first } = updates.piece(column, half, BLOCK);
            (updates.of_part(part), first)
        };
        let count = 2 * updates.rows.len();
        Self { halves: [half(0), half(1)], count, done: 0, per_step: count.div_ceil(steps) }
    }

    /// They come in the order in which the epilogue needs them.
    #[inline(always)]
    pub fn step(&mut self) {
        for _ in 0..self.per_step.min(self.count - self.done) {
            let is_high = self.done >= self.count / 2;
            let (expansions, first) = self.halves[usize::from(is_high)];
            if let Some(Some(Expansion { b, .. })) = expansions.get(self.done - usize::from(is_high) * self.count / 2) {
                for burst in 0..b.pairs().div_ceil(BURST_LINES) {
                    for line in 0..BURST_LINES {
                        prefetch_far(b.column(first).wrapping_add((burst * BURST_LINES + line) * BLOCK));
                    }
                }
            }
            self.done += 1;
        }
    }
}
