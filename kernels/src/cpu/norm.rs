//! RMS norm, with the residual addition before it.

use super::memory::{BLOCK, Grid};
use super::pool::Pool;
use super::vector::Vector;
use crate::reference::SUM_LANES;

/// Values that are worth a task.
const TASK_VALUES: usize = 4096;

/// `residual += delta`, if there is one, and then `normed` = RMS norm of `residual`, times `weight`.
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
        const { assert!(BLOCK == SUM_LANES) };
        // SAFETY: `run`'s caller vouches for the grids, and only this task has this row.
        let residual = unsafe { self.residual.row(row, self.weight.len()) };
        if let Some(delta) = self.delta {
            // SAFETY: as above.
            let delta = unsafe { delta.row(row, self.weight.len()) };
            for (x, delta) in residual.iter_mut().zip(delta) {
                *x += *delta;
            }
        }
        let squares = V::sum_lanes(
            #[inline(always)]
            |lane| {
                let mut sum = V::splat(0.0);
                for block in residual.as_chunks::<SUM_LANES>().0 {
                    let x = V::read(&block[lane..]);
                    sum = x.mul_add(x, sum);
                }
                sum
            },
        );
        let scale = V::splat(1.0 / (squares / self.hidden as f32 + self.epsilon).sqrt());
        for (index, (x, weight)) in residual.chunks_exact(V::LANES).zip(self.weight.chunks_exact(V::LANES)).enumerate()
        {
            // SAFETY: as above.
            unsafe { (V::read(x) * scale * V::read(weight)).store(self.normed.at(row, index * V::LANES)) };
        }
    }
}
