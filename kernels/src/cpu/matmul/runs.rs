//! Applies the scales of an FP8 matrix, in the order of [`crate::reference::fp8_product`].

use crate::cpu::matrix::{Matrix, Packing};
use crate::cpu::vector::{LINE, Vector, prefetch};
use crate::reference::{CHAIN, FP8_PER_F16};

/// How far ahead scales are prefetched.
const AHEAD_BYTES: usize = 8 * LINE;

/// A panel's runs of inputs, each of which has its own scales. A panel with no scales is one run.
pub(super) struct Runs {
    /// Those of the current run, or null.
    scales: *const f32,
    /// Chains in a run.
    chains: usize,
    /// The first chain of the next run.
    next: usize,
}

impl Runs {
    #[inline(always)]
    pub fn of(matrix: &Matrix, panel: usize) -> Self {
        let (scales, chains) = match matrix.packing {
            Packing::Fp8(scales) => (matrix.scales(scales, panel).cast_const(), scales.run / CHAIN),
            _ => (std::ptr::null(), usize::MAX),
        };
        Self { scales, chains, next: chains }
    }

    #[inline(always)]
    pub fn has_scales(&self) -> bool {
        !self.scales.is_null()
    }

    /// Whether the current run must [`end`](Self::end) before this chain is added.
    #[inline(always)]
    pub fn ends_before(&self, chain: usize) -> bool {
        chain == self.next
    }

    /// Returns the scales of the current run, and turns to the next.
    ///
    /// # Safety
    /// The panel must be packed for `V`, and have scales for this run.
    #[inline(always)]
    pub unsafe fn take_scales<V: Vector>(&mut self) -> [V; 2] {
        let mut scales = [V::splat(FP8_PER_F16); 2];
        for scale in &mut scales {
            prefetch(self.scales.wrapping_byte_add(AHEAD_BYTES));
            // SAFETY: the caller's promise.
            (*scale, self.scales) = unsafe { (V::load(self.scales) * *scale, self.scales.add(V::LANES)) };
        }
        self.next += self.chains;
        scales
    }

    /// Ends the current run for each row.
    ///
    /// # Safety
    /// As for [`take_scales`](Self::take_scales).
    #[inline(always)]
    pub unsafe fn end<V: Vector>(&mut self, totals: &mut [[V; 2]], scaled: &mut [[V; 2]]) {
        // SAFETY: the caller's promise.
        let scales = unsafe { self.take_scales() };
        for (totals, scaled) in totals.iter_mut().zip(scaled) {
            end_run(totals, &scales, scaled);
        }
    }

    /// Ends the last run, and returns the products.
    ///
    /// # Safety
    /// The panel must be packed for `V`, and this run must be in it.
    #[inline(always)]
    pub unsafe fn finish<'a, V: Vector>(
        &mut self,
        totals: &'a mut [[V; 2]],
        scaled: &'a mut [[V; 2]],
    ) -> &'a mut [[V; 2]] {
        if !self.has_scales() {
            return totals;
        }
        // SAFETY: the caller's promise.
        unsafe { self.end(totals, scaled) };
        scaled
    }
}

/// Moves a row's `totals` of a run into its `scaled` sums.
#[inline(always)]
pub(super) fn end_run<V: Vector>(totals: &mut [V; 2], scales: &[V; 2], scaled: &mut [V; 2]) {
    *scaled = [totals[0].mul_add(scales[0], scaled[0]), totals[1].mul_add(scales[1], scaled[1])];
    *totals = [V::splat(0.0); 2];
}
