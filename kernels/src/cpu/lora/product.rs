//! A few rows times one panel of an adapter's A or B, in the order of [`crate::reference::product`].

use super::pack::Panels;
use crate::cpu::operands::pair;
use crate::cpu::prefetch::RUN_AHEAD_BYTES;
use crate::cpu::vector::{Vector, prefetch_far};
use crate::reference::CHAIN;

/// The words of a panel's column that one chain takes.
const CHAIN_PAIRS: usize = CHAIN / 2;

/// The inputs of a product: for each pair of them, each row's two operands. With [`Vector::HAS_PAIRS`] those are one word.
pub struct Inputs<'a, const ROWS: usize>(&'a [f32]);

impl<'a, const ROWS: usize> Inputs<'a, ROWS> {
    /// The room that [`new`](Self::new) needs, in values.
    pub fn room(inputs: usize) -> usize {
        ROWS * inputs.next_multiple_of(CHAIN)
    }

    /// Lays out `count` operands of each row, chain by chain. `chain` gives those of a row from some input on.
    ///
    /// # Safety
    /// A whole chain must be readable at each address. What lies past the last input is not used.
    #[inline(always)]
    pub unsafe fn new<V: Vector>(
        room: &'a mut [f32],
        count: usize,
        chain: impl Fn(usize, usize) -> *const f32,
    ) -> Self {
        let words = if V::HAS_PAIRS { CHAIN_PAIRS } else { CHAIN };
        for (first, lines) in (0..count).step_by(CHAIN).zip(room.chunks_exact_mut(ROWS * words)) {
            for (row, line) in lines.chunks_exact_mut(words).enumerate() {
                // SAFETY: the caller's promise.
                let mut operands = unsafe { chain(row, first).cast::<[f32; CHAIN]>().read() };
                if count - first < CHAIN {
                    operands[count - first..].fill(0.0);
                }
                if V::HAS_PAIRS {
                    for (word, &[even, odd]) in line.iter_mut().zip(operands.as_chunks().0) {
                        *word = pair(even, odd);
                    }
                } else {
                    line.copy_from_slice(&operands);
                }
            }
        }
        Self(room)
    }

    /// Each row's products with the panel of `matrix` that starts with output `first`.
    ///
    /// # Safety
    /// The matrix must be packed for `V`, and have that panel and these inputs.
    #[inline(always)]
    pub unsafe fn times<V: Vector>(&self, matrix: &Panels, first: usize) -> [V; ROWS] {
        let (weights, pairs, mut totals) = (matrix.starting_at(first), matrix.pairs(), [V::splat(0.0); ROWS]);
        for start in (0..pairs).step_by(2 * CHAIN_PAIRS) {
            // SAFETY: the caller's promise.
            let (first, second) = unsafe {
                (self.chain::<V>(weights, start, pairs), self.chain::<V>(weights, start + CHAIN_PAIRS, pairs))
            };
            for row in 0..ROWS {
                totals[row] = totals[row] + (first[row] + second[row]);
            }
        }
        totals
    }

    /// The chains that start at pair `start`, of `pairs` in all.
    ///
    /// # Safety
    /// As for [`times`](Self::times).
    #[inline(always)]
    unsafe fn chain<V: Vector>(&self, weights: *const f32, start: usize, pairs: usize) -> [V; ROWS] {
        let mut sums = [V::splat(0.0); ROWS];
        // SAFETY: the caller's promise.
        unsafe {
            // A constant count lets the compiler unroll the usual case.
            if start + CHAIN_PAIRS <= pairs {
                for word in 0..CHAIN_PAIRS {
                    self.add_pair(weights, start, word, &mut sums);
                }
            } else {
                for word in 0..pairs.saturating_sub(start) {
                    self.add_pair(weights, start, word, &mut sums);
                }
            }
        }
        sums
    }

    /// # Safety
    /// As for [`times`](Self::times). The panel must have pair `start + word`.
    #[inline(always)]
    unsafe fn add_pair<V: Vector>(&self, weights: *const f32, start: usize, word: usize, sums: &mut [V; ROWS]) {
        let (weights, inputs) = (weights.wrapping_add((start + word) * V::LANES), self.0.as_ptr());
        // At the end of a matrix this runs on into the next, which the step needs after the product in between.
        prefetch_far(weights.wrapping_byte_add(RUN_AHEAD_BYTES));
        // SAFETY: the caller's promise.
        unsafe {
            let weights = V::load(weights);
            for (row, sum) in sums.iter_mut().enumerate() {
                let at = start * ROWS + row * CHAIN_PAIRS + word;
                *sum = if V::HAS_PAIRS {
                    weights.dot_pairs(V::splat(*inputs.add(at)), *sum)
                } else {
                    let [even, odd] = [V::splat(*inputs.add(2 * at)), V::splat(*inputs.add(2 * at + 1))];
                    odd.mul_add(weights.low_bf16(), even.mul_add(weights.high_bf16(), *sum))
                };
            }
        }
    }
}
