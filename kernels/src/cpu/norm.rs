//! RMS norm, with the residual addition before it.

use super::memory::{BLOCK, Grid};
use super::pool::Pool;
use super::vector::Vector;
use crate::reference::SUM_LANES;

/// Values that are worth a task.
const TASK_VALUES: usize = 4096;

/// `residual += delta`, if there is one, and then `normed` = RMS norm of `residual`, times `weight`, as operands.
pub struct Norm<'a> {
    pub residual: Grid,
    pub delta: Option<Grid>,
    pub normed: Grid,
    /// Padded to whole blocks.
    pub weight: &'a [f32],
    pub hidden: usize,
    pub epsilon: f32,
}

impl Norm<'_> {
    /// # Safety
    /// The grids must be distinct, hold `rows` rows as long as `weight` with zeros in their padding, and be used by
    /// nothing else meanwhile. `residual` and `delta` must be laid out by row.
    pub unsafe fn run<V: Vector>(&self, rows: usize, pool: &mut Pool) {
        pool.run(rows, TASK_VALUES / self.hidden, &|rows| {
            V::compiled(
                #[inline(always)]
                || {
                    for row in rows {
                        self.row::<V>(row);
                    }
                },
            );
        });
    }

    #[inline(always)]
    fn row<V: Vector>(&self, row: usize) {
        // SAFETY: `run`'s caller vouches for the grids, and only this task has this row.
        let residual = unsafe { self.residual.row(row, self.weight.len()) };
        if let Some(delta) = self.delta {
            // SAFETY: as above.
            let delta = unsafe { delta.row(row, self.weight.len()) };
            for (x, delta) in residual.iter_mut().zip(delta) {
                *x += *delta;
            }
        }
        let scale = V::splat(inverse_rms::<V>(residual, self.hidden, self.epsilon));
        for (index, (x, weight)) in residual.chunks_exact(V::LANES).zip(self.weight.chunks_exact(V::LANES)).enumerate()
        {
            // SAFETY: as above.
            unsafe { (V::read(x) * scale * V::read(weight)).operand().store(self.normed.at(row, index * V::LANES)) };
        }
    }
}

/// `values` = their RMS norm, times `weight`.
#[inline(always)]
pub fn in_place<V: Vector>(values: &mut [f32], weight: &[f32], epsilon: f32) {
    let (scale, weight) = (inverse_rms::<V>(values, values.len(), epsilon), &weight[..values.len()]);
    for (x, weight) in values.iter_mut().zip(weight) {
        *x = *x * scale * weight;
    }
}

/// `values` are `count` values, and perhaps zeros after them.
#[inline(always)]
fn inverse_rms<V: Vector>(values: &[f32], count: usize, epsilon: f32) -> f32 {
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
