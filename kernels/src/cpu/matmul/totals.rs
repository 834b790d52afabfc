//! Adds up the chains of a tile, in the order of [`crate::reference::product`].

use std::hint::black_box;

use crate::cpu::vector::Vector;

/// `[row][low, high]`
pub(super) type Sums<V, const ROWS: usize> = [[V; 2]; ROWS];

/// Adds the chains of 32 inputs.
#[inline(always)]
pub(super) fn add_chains<V: Vector, const ROWS: usize>(
    totals: &mut Sums<V, ROWS>,
    first: &Sums<V, ROWS>,
    second: &Sums<V, ROWS>,
) {
    for (row, [low, high]) in totals.iter_mut().enumerate() {
        *low = *low + (first[row][0] + second[row][0]);
        *high = *high + (first[row][1] + second[row][1]);
    }
}

/// The chains in progress take the registers, so these stay in memory.
pub(super) struct Totals<V, const ROWS: usize> {
    totals: Sums<V, ROWS>,
    /// The last chains, if they were the first of two.
    firsts: Sums<V, ROWS>,
}

impl<V: Vector, const ROWS: usize> Totals<V, ROWS> {
    #[inline(always)]
    pub fn new() -> Self {
        Self { totals: Self::zeros(), firsts: Self::zeros() }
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
        } else {
            add_chains(&mut self.totals, &self.firsts, chains);
        }
        *chains = Self::zeros();
    }

    /// The totals, once it has taken `count` chains.
    #[inline(always)]
    pub fn finish(&mut self, count: usize) -> &Sums<V, ROWS> {
        if !count.is_multiple_of(2) {
            self.take(count, &mut Self::zeros());
        }
        &self.totals
    }
}
