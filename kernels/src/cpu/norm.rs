//! RMS norms, and the residual addition before one.

use std::ops::Range;

use baton_program::Combine;

use super::memory::{BLOCK, Grid};
use super::thread_pool::ThreadPool;
use super::vector::{Vector, prefetch, prefetch_to_write};
use crate::reference::{SUM_LANES, operand};

/// Values that are worth a task.
const TASK_VALUES: usize = 4096;

/// An RMS norm.
#[derive(Clone, Copy)]
pub struct Norm<'a> {
    /// Padded to whole blocks.
    pub weight: &'a [f32],
    pub epsilon: f32,
}

impl Norm<'_> {
    /// `values` = their RMS norm, times the weights.
    #[inline(always)]
    pub fn in_place<V: Vector>(self, values: &mut [f32]) {
        let (scale, weight) = (inverse_rms::<V>(values, values.len(), self.epsilon), &self.weight[..values.len()]);
        for (x, weight) in values.iter_mut().zip(weight) {
            *x = *x * scale * weight;
        }
    }
}

/// As [`baton_program::Delta`].
#[derive(Clone, Copy)]
pub struct Delta<'a> {
    pub values: Grid,
    pub bias: Option<&'a [f32]>,
    pub norm: Option<Norm<'a>>,
    pub scale: f32,
    /// Multiplies the sum. `None` leaves the residual out of it.
    pub sum_scale: Option<f32>,
}

impl<'a> Delta<'a> {
    /// `values` is the grid of `delta`'s buffer, and `vectors` are the program's.
    pub fn new(delta: baton_program::Delta, values: Grid, vectors: &'a [Vec<f32>]) -> Self {
        let sum_scale = match delta.combine {
            Combine::Add => Some(1.0),
            Combine::AddThenScale(factor) => Some(vectors[factor.0][0]),
            Combine::Replace => None,
        };
        let norm = delta.norm.map(|norm| Norm { weight: &vectors[norm.weight.0], epsilon: norm.epsilon });
        Self { values, bias: delta.bias.map(|bias| &vectors[bias.0][..]), norm, scale: delta.scale, sum_scale }
    }
}

/// The kernel of [`Op::AddNorm`](baton_program::Op::AddNorm).
pub struct AddNorm<'a> {
    pub residual: Grid,
    pub delta: Option<Delta<'a>>,
    pub norm: Option<Norm<'a>>,
    pub output: Option<Grid>,
    pub width: usize,
}

impl AddNorm<'_> {
    /// # Safety
    /// The grids must be distinct, hold `rows` rows of `width` values with zeros in their padding, and be used by
    /// nothing else meanwhile. `residual` and `delta` must be laid out by row.
    pub unsafe fn run<V: Vector>(&self, rows: usize, pool: &mut ThreadPool) {
        each_row::<V>(
            rows,
            self.width,
            pool,
            #[inline(always)]
            |row| {
                if row + 1 < rows {
                    self.prefetch(row + 1);
                }
                self.row::<V>(row);
            },
        );
    }

    /// Many of a row's lines were last in another core's cache.
    #[inline(always)]
    fn prefetch(&self, row: usize) {
        for column in (0..self.width).step_by(BLOCK) {
            prefetch_to_write(self.residual.at(row, column));
            if let Some(delta) = self.delta {
                prefetch(delta.values.at(row, column));
            }
            if let Some(output) = self.output {
                prefetch_to_write(output.at(row, column));
            }
        }
    }

    #[inline(always)]
    fn row<V: Vector>(&self, row: usize) {
        let padded = self.width.next_multiple_of(BLOCK);
        // SAFETY: `run`'s caller vouches for the grids, and only this task has this row.
        let residual = unsafe { self.residual.row(row, padded) };
        if let Some(Delta { values, bias, norm, scale, sum_scale }) = self.delta {
            // SAFETY: as above.
            let delta = unsafe { values.row(row, padded) };
            for (x, bias) in delta.iter_mut().zip(bias.unwrap_or_default()) {
                *x += bias;
            }
            if let Some(norm) = norm {
                norm.in_place::<V>(&mut delta[..self.width]);
            }
            if let Some(sum_scale) = sum_scale {
                for (x, delta) in residual.iter_mut().zip(delta) {
                    *x = (*x + *delta * scale) * sum_scale;
                }
            } else {
                for (x, delta) in residual.iter_mut().zip(delta) {
                    *x = *delta * scale;
                }
            }
        }
        let Some(output) = self.output else { return };
        let registers = residual.chunks_exact(V::LANES).enumerate();
        if let Some(Norm { weight, epsilon }) = self.norm {
            let scale = V::splat(inverse_rms::<V>(residual, self.width, epsilon));
            for ((index, x), weight) in registers.zip(weight.chunks_exact(V::LANES)) {
                // SAFETY: as above.
                unsafe { (V::read(x) * scale * V::read(weight)).operand().store(output.at(row, index * V::LANES)) };
            }
        } else {
            for (index, x) in registers {
                // SAFETY: as above.
                unsafe { V::read(x).operand().store(output.at(row, index * V::LANES)) };
            }
        }
    }
}

/// The kernel of [`Op::NormColumns`](baton_program::Op::NormColumns).
pub struct NormColumns<'a> {
    pub input: Grid,
    pub columns: Range<usize>,
    pub norm: Option<Norm<'a>>,
    pub kept: Range<usize>,
    pub output: Grid,
    pub at: usize,
    /// Whether `output` is an operand, which is then written whole.
    pub is_operand: bool,
}

impl NormColumns<'_> {
    /// # Safety
    /// The grids must be distinct, hold these columns of `rows` rows, and be used by nothing else meanwhile. Unless it is
    /// an operand, each must be laid out by row.
    pub unsafe fn run<V: Vector>(&self, rows: usize, pool: &mut ThreadPool) {
        let Self { input, columns, norm, kept, output, at, is_operand } = self;
        each_row::<V>(
            rows,
            columns.len(),
            pool,
            #[inline(always)]
            |row| {
                // SAFETY: the caller vouches for the grids, and only this task has this row.
                let input = unsafe { input.row(row, columns.end) };
                let scaled = norm.map(|Norm { weight, epsilon }| {
                    (
                        inverse_rms::<V>(&input[columns.clone()], columns.len(), epsilon),
                        &weight[kept.start - columns.start..],
                    )
                });
                for (first, values) in (0..).step_by(BLOCK).zip(input[kept.clone()].chunks(BLOCK)) {
                    let mut block = [0.0; BLOCK];
                    block.iter_mut().zip(values).for_each(|(x, value)| *x = *value);
                    if let Some((scale, weight)) = scaled {
                        block
                            .iter_mut()
                            .zip(&weight[first..first + values.len()])
                            .for_each(|(x, weight)| *x = *x * scale * weight);
                    }
                    let written = if *is_operand { &block.map(operand)[..] } else { &block[..values.len()] };
                    // SAFETY: as above. An operand's last block is padded.
                    unsafe { output.write(row, at + first, written) };
                }
            },
        );
    }
}

/// Calls `task` on each of `rows` rows of `width` values. `task` must be `#[inline(always)]`.
#[inline(always)]
pub fn each_row<V: Vector>(rows: usize, width: usize, pool: &mut ThreadPool, task: impl Fn(usize) + Sync) {
    pool.run(rows, TASK_VALUES / width.max(1), &|rows| {
        V::compiled(
            #[inline(always)]
            || {
                for row in rows {
                    task(row);
                }
            },
        );
    });
}

/// `values` are `count` values, and perhaps zeros after them.
#[inline(always)]
pub fn inverse_rms<V: Vector>(values: &[f32], count: usize, epsilon: f32) -> f32 {
    const { assert!(BLOCK == SUM_LANES) };
    let (blocks, rest) = values.as_chunks::<SUM_LANES>();
    let squares = V::sum_lanes(
        #[inline(always)]
        |lane| {
            let mut sum = V::splat(0.0);
            for block in blocks {
                let x = V::read(&block[lane..]);
                sum = x.mul_add(x, sum);
            }
            if !rest.is_empty() {
                let mut block = [0.0; SUM_LANES];
                block[..rest.len()].copy_from_slice(rest);
                let x = V::read(&block[lane..]);
                sum = x.mul_add(x, sum);
            }
            sum
        },
    );
    1.0 / (squares / count as f32 + epsilon).sqrt()
}
