//! Rotary position embeddings (RoPE).

use super::memory::{BumpAllocator, Grid};
use super::norm::{Norm, each_row};
use super::plan::Row;
use super::thread_pool::ThreadPool;
use super::vector::Vector;
use crate::BackendError;
use crate::reference::{rope_angle, rotate};

/// One of a program's RoPEs. Its angles are worked out once a step, for all the layers that use it.
pub struct Rope {
    spec: baton_program::Rope,
    /// For each row of the step, the sines and then the cosines.
    angles: Grid,
}

impl Rope {
    pub fn new(spec: &baton_program::Rope, max_rows: usize, memory: &mut BumpAllocator) -> Result<Self, BackendError> {
        let angles = Grid::by_row(memory.take(Grid::capacity(max_rows, spec.width()))?, spec.width());
        Ok(Self { spec: spec.clone(), angles })
    }

    /// Works out a step's angles.
    ///
    /// # Safety
    /// There must be at most `max_rows` rows, and nothing else may use this RoPE meanwhile.
    pub unsafe fn prepare(&self, rows: &[Row], pool: &mut ThreadPool) {
        let (frequencies, scale) = (&self.spec.frequencies, self.spec.scale);
        pool.run(rows.len(), 8, &|indices| {
            for index in indices {
                // SAFETY: the grid has the row, and only this task has it.
                let angles = unsafe { self.angles.row(index, 2 * frequencies.len()) };
                let (sines, cosines) = angles.split_at_mut(frequencies.len());
                for ((sin, cos), &frequency) in sines.iter_mut().zip(cosines).zip(frequencies) {
                    (*sin, *cos) = rope_angle(rows[index].position, frequency, scale);
                }
            }
        });
    }

    /// The kernel of [`Op::RopeQueries`](baton_program::Op::RopeQueries), for rows of `width` values.
    ///
    /// # Safety
    /// `queries` must hold the step's `rows` rows by row, and nothing else may use them or their angles meanwhile.
    pub unsafe fn rotate_queries<V: Vector>(
        &self,
        queries: Grid,
        norm: Option<Norm<'_>>,
        [rows, width, head_dim]: [usize; 3],
        pool: &mut ThreadPool,
    ) {
        each_row::<V>(
            rows,
            width,
            pool,
            #[inline(always)]
            |row| {
                // SAFETY: the caller vouches for the grid, and only this task has this row.
                let heads = unsafe { queries.row(row, width) };
                if let Some(norm) = norm {
                    for head in heads.chunks_exact_mut(head_dim) {
                        norm.in_place::<V>(head);
                    }
                }
                // SAFETY: as above.
                unsafe { self.rotate::<V>(row, heads, head_dim) };
            },
        );
    }

    /// Rotates each of `heads`, which have `head_dim` values and are in the step's row `row`.
    ///
    /// # Safety
    /// The step must have that row, and nothing else may use its angles meanwhile.
    #[inline(always)]
    pub unsafe fn rotate<V: Vector>(&self, row: usize, heads: &mut [f32], head_dim: usize) {
        // SAFETY: the caller's promise.
        let angles = unsafe { self.angles.row(row, self.spec.width()) };
        for head in heads.chunks_exact_mut(head_dim).map(|head| &mut head[..angles.len()]) {
            if self.spec.is_interleaved {
                rotate_neighbours(head, angles);
            } else {
                rotate_halves::<V>(head, angles);
            }
        }
    }
}

#[inline(always)]
fn rotate_neighbours(head: &mut [f32], angles: &[f32]) {
    let (sines, cosines) = angles.split_at(head.len() / 2);
    for (([x, y], &sin), &cos) in head.as_chunks_mut().0.iter_mut().zip(sines).zip(cosines) {
        (*x, *y) = rotate((*x, *y), (sin, cos));
    }
}

#[inline(always)]
fn rotate_halves<V: Vector>(head: &mut [f32], angles: &[f32]) {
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
