//! Rotary position embeddings (RoPE).

use super::memory::{BumpAllocator, Grid};
use super::plan::Row;
use super::thread_pool::ThreadPool;
use super::vector::Vector;
use crate::BackendError;
use crate::reference::{rope_angle, rotate};

/// One of a program's RoPEs. Its angles are worked out once a step, for all the layers that use it.
pub struct Rope {
    frequencies: Vec<f32>,
    /// For each row of the step, the sines and then the cosines.
    angles: Grid,
}

impl Rope {
    pub fn new(frequencies: &[f32], max_rows: usize, memory: &mut BumpAllocator) -> Result<Self, BackendError> {
        let head_dim = 2 * frequencies.len();
        let angles = Grid::by_row(memory.take(Grid::capacity(max_rows, head_dim))?, head_dim);
        Ok(Self { frequencies: frequencies.to_vec(), angles })
    }

    /// Works out a step's angles.
    ///
    /// # Safety
    /// There must be at most `max_rows` rows, and nothing else may use this RoPE meanwhile.
    pub unsafe fn prepare(&self, rows: &[Row], pool: &mut ThreadPool) {
        let frequencies = &self.frequencies;
        pool.run(rows.len(), 8, &|indices| {
            for index in indices {
                // SAFETY: the grid has the row, and only this task has it.
                let angles = unsafe { self.angles.row(index, 2 * frequencies.len()) };
                let (sines, cosines) = angles.split_at_mut(frequencies.len());
                for ((sin, cos), &frequency) in sines.iter_mut().zip(cosines).zip(frequencies) {
                    (*sin, *cos) = rope_angle(rows[index].position, frequency);
                }
            }
        });
    }

    /// Rotates each of `heads`, which are in the step's row `row`.
    ///
    /// # Safety
    /// The step must have that row, and nothing else may use its angles meanwhile.
    #[inline(always)]
    pub unsafe fn rotate<V: Vector>(&self, row: usize, heads: &mut [f32]) {
        // SAFETY: the caller's promise.
        let angles = unsafe { self.angles.row(row, 2 * self.frequencies.len()) };
        for head in heads.chunks_exact_mut(angles.len()) {
            rotate_head::<V>(head, angles);
        }
    }
}

#[inline(always)]
fn rotate_head<V: Vector>(head: &mut [f32], angles: &[f32]) {
    let pairs = head.len() / 2;
    let ((xs, ys), (sines, cosines)) = (head.split_at_mut(pairs), angles.split_at(pairs));
    let whole = pairs - pairs % V::LANES;
    for pair in (0..whole).step_by(V::LANES) {
        let (x, y) = (V::read(&xs[pair..]), V::read(&ys[pair..]));
        let (sin, cos) = (V::read(&sines[pair..]), V::read(&cosines[pair..]));
        x.mul_add(cos, y * sin * V::splat(-1.0)).write(&mut xs[pair..]);
        y.mul_add(cos, x * sin).write(&mut ys[pair..]);
    }
    for pair in whole..pairs {
        (xs[pair], ys[pair]) = rotate((xs[pair], ys[pair]), (sines[pair], cosines[pair]));
    }
}
