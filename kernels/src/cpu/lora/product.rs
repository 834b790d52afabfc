//! A few rows times a register's worth of an adapter's A or B, in the order of [`crate::reference::product`].

use super::pack::Panels;
use crate::cpu::memory::BLOCK;
use crate::cpu::prefetch::RUN_AHEAD_BYTES;
use crate::cpu::vector::{Vector, prefetch_far};
use crate::reference::CHAIN;

/// The words of a panel's column that one chain takes.
const CHAIN_PAIRS: usize = CHAIN / 2;

/// Some rows of operands, in blocks.
#[derive(Clone, Copy)]
pub struct Inputs<const ROWS: usize> {
    pub rows: [*const f32; ROWS],
    pub block_stride: usize,
    /// Whether they are [two in a word](crate::cpu::operands::OperandLayout::Neighbours), and not plain.
    pub are_paired: bool,
}

impl<const ROWS: usize> Inputs<ROWS> {
    /// Each row's products with the outputs of `matrix` from `first` on. With `PREFETCHES`, it prefetches the weights that
    /// follow.
    ///
    /// # Safety
    /// The rows must cover the matrix's inputs in whole pairs. `first` must be one of its outputs, and a multiple of the lanes.
    #[inline(always)]
    pub unsafe fn times<V: Vector, const PREFETCHES: bool>(self, matrix: &Panels, first: usize) -> [V; ROWS] {
        let (mut weights, mut left, mut at) = (matrix.column(first).cast_const(), matrix.pairs(), 0);
        let (second, next) =
            if self.are_paired { (CHAIN_PAIRS, self.block_stride) } else { (self.block_stride, 2 * self.block_stride) };
        let mut totals = [V::splat(0.0); ROWS];
        loop {
            // SAFETY: the caller's promise.
            let mut sums = unsafe { self.chain::<V, PREFETCHES>(weights, at, left) };
            // An empty second chain could only turn -0 into 0, and the total does that too.
            if left > CHAIN_PAIRS {
                let weights = weights.wrapping_add(CHAIN_PAIRS * BLOCK);
                // SAFETY: the caller's promise.
                let seconds = unsafe { self.chain::<V, PREFETCHES>(weights, at + second, left - CHAIN_PAIRS) };
                for row in 0..ROWS {
                    sums[row] = sums[row] + seconds[row];
                }
            }
            for row in 0..ROWS {
                totals[row] = totals[row] + sums[row];
            }
            if left <= 2 * CHAIN_PAIRS {
                return totals;
            }
            (weights, left, at) = (weights.wrapping_add(2 * CHAIN_PAIRS * BLOCK), left - 2 * CHAIN_PAIRS, at + next);
        }
    }

    /// The chains that start at word `at` of each row, where `left` pairs of inputs are left.
    ///
    /// # Safety
    /// The rows and the weights must have those pairs.
    #[inline(always)]
    unsafe fn chain<V: Vector, const PREFETCHES: bool>(self, weights: *const f32, at: usize, left: usize) -> [V; ROWS] {
        // SAFETY: the caller's promise.
        unsafe {
            // A constant count lets the compiler unroll the usual case.
            if left >= CHAIN_PAIRS {
                self.pairs::<V, PREFETCHES>(weights, at, CHAIN_PAIRS)
            } else {
                self.pairs::<V, PREFETCHES>(weights, at, left)
            }
        }
    }

    /// # Safety
    /// As for [`chain`](Self::chain), with `count` pairs.
    #[inline(always)]
    unsafe fn pairs<V: Vector, const PREFETCHES: bool>(
        self,
        weights: *const f32,
        at: usize,
        count: usize,
    ) -> [V; ROWS] {
        let mut sums = [V::splat(0.0); ROWS];
        for pair in 0..count {
            let weights = weights.wrapping_add(pair * BLOCK);
            if PREFETCHES {
                prefetch_far(weights.wrapping_byte_add(RUN_AHEAD_BYTES));
            }
            // SAFETY: the caller's promise.
            unsafe {
                let weights = V::load(weights);
                for (sum, row) in sums.iter_mut().zip(self.rows) {
                    *sum = if self.are_paired {
                        weights.dot_pairs(V::splat(*row.add(at + pair)), *sum)
                    } else {
                        let [even, odd] = [V::splat(*row.add(at + 2 * pair)), V::splat(*row.add(at + 2 * pair + 1))];
                        odd.mul_add(weights.low_bf16(), even.mul_add(weights.high_bf16(), *sum))
                    };
                }
            }
        }
        sums
    }
}
