//! The operations on each head by itself: RoPE on a part of it, and a product with its own matrix.

use std::cell::RefCell;

use baton_program::{HeadLinear, Precision, RotateHeads, Rotation};

use super::Step;
use crate::cpu::matmul::Gemm;
use crate::cpu::memory::{Aligned, BLOCK, Grid, SendPtr};
use crate::cpu::norm::each_row;
use crate::cpu::operands::{self, SPARE_ROWS};
use crate::cpu::thread_pool::{Portion, ThreadPool};
use crate::cpu::vector::{Vector, prefetch_far};
use crate::reference::operand;

/// Rows that a head's product takes at a time, so that its inputs and sums stay in the L2 cache.
const BAND_ROWS: usize = 128;
/// How many rows ahead inputs are prefetched.
const AHEAD_ROWS: usize = 4;
/// Products of a weight and an input that are worth a task.
const TASK_PRODUCTS: usize = 1 << 18;

thread_local! {
    /// A band's operands, the same in pairs, its sums, and one row.
    static SCRATCH: RefCell<[Aligned; 4]> = RefCell::default();
}

impl Step<'_> {
    /// # Safety
    /// See [`Step`].
    pub unsafe fn rotate_heads<V: Vector>(&self, op: &RotateHeads, pool: &mut ThreadPool) {
        let (grid, width) = (self.grid(op.buffer), self.buffers[op.buffer].width);
        each_row::<V>(
            self.rows(),
            width,
            pool,
            #[inline(always)]
            // SAFETY: the caller's promise, and only this task has this row.
            |row| unsafe { self.rotate::<V>(op.rotation, row, grid.row(row, width), width / op.heads) },
        );
    }

    /// Rotates each of `heads`, which belong to the step's row `row`.
    ///
    /// # Safety
    /// Only this task may have the row.
    #[inline(always)]
    pub(super) unsafe fn rotate<V: Vector>(&self, rotation: Rotation, row: usize, heads: &mut [f32], head_dim: usize) {
        for head in heads.chunks_exact_mut(head_dim) {
            // SAFETY: the caller's promise.
            unsafe {
                self.ropes[rotation.rope.0].rotate::<V>(row, &mut head[rotation.first..], head_dim - rotation.first)
            };
        }
    }

    /// Threads share out the heads, since one head's matrix is too small to share.
    ///
    /// # Safety
    /// See [`Step`].
    pub unsafe fn head_linear<V: Vector>(&self, op: &HeadLinear, pool: &mut ThreadPool) {
        let (rows, matrices) = (self.rows(), &self.matrices[op.first.0..][..op.heads]);
        let (inputs, outputs, bands) = (matrices[0][0].inputs, matrices[0][0].outputs, rows.div_ceil(BAND_ROWS));
        let grain = TASK_PRODUCTS / (inputs * outputs * rows.clamp(1, BAND_ROWS));
        pool.run(op.heads * bands, grain, &|items| {
            SCRATCH.with_borrow_mut(|scratch| {
                for item in items {
                    let first = item % bands * BAND_ROWS;
                    // SAFETY: the caller's promise, and only this task has this band of this head.
                    unsafe { self.band::<V>(op, item / bands, first..rows.min(first + BAND_ROWS), scratch) };
                }
            });
        });
    }

    /// # Safety
    /// See [`Step`]. Only this task may have these rows of this head.
    unsafe fn band<V: Vector>(
        &self,
        op: &HeadLinear,
        head: usize,
        band: std::ops::Range<usize>,
        [operands, laid_out, sums, line]: &mut [Aligned; 4],
    ) {
        let (matrix, rows) = (self.matrices[op.first.0 + head][0], band.len());
        let (inputs, outputs, head_dim) = (matrix.inputs, matrix.outputs, self.buffers[op.input].width / op.heads);
        let room =
            |memory: &mut Aligned, width| SendPtr(memory.take(Grid::capacity(rows + SPARE_ROWS, width)).as_mut_ptr());
        let [operands, laid_out] = [operands, laid_out].map(|memory| Grid::by_block(room(memory, inputs), rows));
        let (sums, line) = (Grid::by_row(room(sums, outputs), outputs), line.take(inputs));
        let (output, column) = (self.grid(op.output), self.program.own_columns(op.output).start + head * outputs);
        let is_operand = self.program.buffers[op.output.0].precision == Precision::Operand;
        let alone = &mut Portion { index: 0, count: 1 };
        V::compiled(
            #[inline(always)]
            // SAFETY: the caller's promise. The scratch grids are distinct, and have room for the band.
            || unsafe {
                for (index, row) in band.clone().enumerate() {
                    // Rows are far apart, so the hardware cannot guess the next one's inputs, or this one's outputs.
                    for at in (0..inputs).step_by(BLOCK) {
                        prefetch_far(self.grid(op.input).at(row + AHEAD_ROWS, head * head_dim + at));
                    }
                    for at in (0..outputs).step_by(BLOCK) {
                        prefetch_far(output.at(row, column + at));
                    }
                    for (rounded, &x) in line.iter_mut().zip(&self.read(op.input, row)[head * head_dim..]) {
                        *rounded = operand(x);
                    }
                    operands.write(index, 0, line);
                    operands.pad(index, inputs);
                }
                let input = operands::as_needed::<V>(operands, laid_out, rows, &matrix, alone);
                Gemm { input, matrix, output: sums, rows, activation: None, bias: None, updates: None }.run::<V>(alone);
                for (index, row) in band.enumerate() {
                    let sums = sums.row(index, outputs);
                    if is_operand {
                        sums.iter_mut().for_each(|x| *x = operand(*x));
                    }
                    output.write(row, column, sums);
                    if head + 1 == op.heads {
                        output.pad(row, column + outputs);
                    }
                }
            },
        );
    }
}
