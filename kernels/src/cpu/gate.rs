//! Gates and caps, which change a row value by value.

use std::ops::Range;

use baton_program::Activation;

use super::memory::{BLOCK, Grid};
use super::norm::{Norm, each_row, inverse_rms};
use super::thread_pool::ThreadPool;
use super::vector::Vector;
use crate::reference::{gated, gated_sigmoid, operand, soft_capped};

/// The kernel of [`Op::SigmoidGate`](baton_program::Op::SigmoidGate), for the columns `own` of `output`.
///
/// # Safety
/// The grids must be distinct, hold these columns of `rows` rows, `gates` by row, and be used by nothing else meanwhile.
pub unsafe fn sigmoid_gate<V: Vector>(
    gates: Grid,
    output: Grid,
    own: Range<usize>,
    rows: usize,
    pool: &mut ThreadPool,
) {
    each_row::<V>(
        rows,
        own.len(),
        pool,
        #[inline(always)]
        |row| {
            // SAFETY: the caller vouches for the grids, and only this task has this row.
            let mut gates: &[f32] = unsafe { gates.row(row, own.len()) };
            while !gates.is_empty() {
                let column = own.end - gates.len();
                let count = gates.len().min(BLOCK - column % BLOCK);
                // SAFETY: as above. The values of one block are contiguous in any layout.
                let values = unsafe { std::slice::from_raw_parts_mut(output.at(row, column), count) };
                for (value, &gate) in values.iter_mut().zip(gates) {
                    *value = operand(gated_sigmoid(gate, *value));
                }
                gates = &gates[count..];
            }
        },
    );
}

/// The kernel of [`Op::PerLayerInput`](baton_program::Op::PerLayerInput).
pub struct PerLayerInput<'a> {
    /// The kernel overwrites them.
    pub gates: Grid,
    pub projected: Grid,
    pub norm: Norm<'a>,
    pub embedded: Grid,
    pub columns: Range<usize>,
    pub output: Grid,
}

impl PerLayerInput<'_> {
    /// # Safety
    /// The grids must be distinct, hold these columns of `rows` rows, all but `output` by row, and be used by nothing else
    /// meanwhile.
    pub unsafe fn run<V: Vector>(&self, rows: usize, pool: &mut ThreadPool) {
        let (Range { start, end }, width) = (self.columns.clone(), self.columns.len());
        each_row::<V>(
            rows,
            width,
            pool,
            #[inline(always)]
            |row| {
                // SAFETY: the caller vouches for the grids, and only this task has this row.
                let (gates, projected, embedded) = unsafe {
                    (
                        self.gates.row(row, width),
                        &self.projected.row(row, end)[start..],
                        &self.embedded.row(row, end)[start..],
                    )
                };
                let scale = inverse_rms::<V>(projected, width, self.norm.epsilon);
                for (((gate, x), weight), embedded) in
                    gates.iter_mut().zip(projected).zip(self.norm.weight).zip(embedded)
                {
                    *gate = operand(gated(Activation::GeluTanh, *gate, x * scale * weight + embedded));
                }
                // SAFETY: as above.
                unsafe {
                    self.output.write(row, 0, gates);
                    self.output.pad(row, width);
                }
            },
        );
    }
}

/// Applies a soft cap to each of `logits`.
pub fn soft_cap<V: Vector>(logits: &mut [f32], cap: f32) {
    V::compiled(
        #[inline(always)]
        || {
            for logit in logits {
                *logit = soft_capped(*logit, cap);
            }
        },
    );
}
