//! Gates that multiply a row value by value.

use std::ops::Range;

use super::memory::{BLOCK, Grid};
use super::norm::each_row;
use super::thread_pool::ThreadPool;
use super::vector::Vector;
use crate::reference::{gated_sigmoid, operand};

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
