//! Adds up the chains of a tile, in the order of [`crate::reference::product`].

use std::hint::black_box;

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
            for (row, totals) in self.totals.iter_mut().enumerate() {
                add_chains(totals, &self.firsts[row], &chains[row]);
            }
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
