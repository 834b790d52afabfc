//! Adds up the chains of a tile, in the order of [`crate::reference::product`].

use std::hint::black_box;

use super::runs::Runs;
use crate::cpu::matrix::Matrix;
use crate::cpu::vector::Vector;

/// `[row][low, high]`
pub(super) type Sums<V, const ROWS: usize> = [[V; 2]; ROWS];

/// Adds a row's chains of 32 inputs.
#[inline(always)]
pub(super) fn add_chains<V: Vector>([low, high]: &mut [V; 2], first: &[V; 2], second: &[V; 2]) {
    *low = *low + (first[0] + second[0]);
    *high = *high + (first[1] + second[1]);
}

/// A tile's running totals. They stay in memory, because the chains in progress take the registers.
pub(super) struct Totals<V, const ROWS: usize> {
    totals: Sums<V, ROWS>,
    /// The last chains, if they were the first of two.
    firsts: Sums<V, ROWS>,
    runs: Runs,
    /// The sums of the runs that have ended.
    scaled: Sums<V, ROWS>,
}

impl<V: Vector, const ROWS: usize> Totals<V, ROWS> {
    /// # Safety
    /// The matrix must be packed for `V`, and the totals must take no more chains than `panel` has.
    #[inline(always)]
    pub unsafe fn new(matrix: &Matrix, panel: usize) -> Self {
        Self { totals: Self::zeros(), firsts: Self::zeros(), runs: Runs::of(matrix, panel), scaled: Self::zeros() }
    }

    #[inline(always)]
    pub fn zeros() -> Sums<V, ROWS> {
        [[V::splat(0.0); 2]; ROWS]
    }

    /// Hides the totals from the compiler, which would otherwise move them through the registers that the chains need.
    #[inline(always)]
    pub fn in_memory(&mut self) -> &mut Self {
        black_box(self)
    }

    /// Takes the chains that have this `index`, after those before, and starts the next from zero.
    #[inline(always)]
    pub fn take(&mut self, index: usize, chains: &mut Sums<V, ROWS>) {
        if index.is_multiple_of(2) {
            self.firsts = *chains;
            if self.runs.ends_before(index) {
                // SAFETY: the promise of `new`'s caller.
                unsafe { self.runs.end(&mut self.totals, &mut self.scaled) };
            }
        } else {
            for (row, totals) in self.totals.iter_mut().enumerate() {
                add_chains(totals, &self.firsts[row], &chains[row]);
            }
        }
        *chains = Self::zeros();
    }

    /// The totals, once it has taken `count` chains.
    #[inline(always)]
    pub fn finish(&mut self, count: usize) -> &mut [[V; 2]] {
        if !count.is_multiple_of(2) {
            self.take(count, &mut Self::zeros());
        }
        // SAFETY: the promise of `new`'s caller.
        unsafe { self.runs.finish(&mut self.totals, &mut self.scaled) }
    }
}
