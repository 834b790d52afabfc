//! Reads and writes the residual streams of hyper-connections, row by row.

use baton_program::{BufferId, ReadStreams, WriteStreams};

use super::buffers::Buffers;
use super::norm::{each_row, inverse_rms};
use super::thread_pool::ThreadPool;
use super::vector::Vector;
use crate::reference::streams;

/// # Safety
/// The program must have passed its check. The buffers must hold `rows` rows, and nothing else may use them meanwhile.
pub unsafe fn read<V: Vector>(
    op: &ReadStreams,
    buffers: &Buffers,
    vectors: &[Vec<f32>],
    rows: usize,
    pool: &mut ThreadPool,
) {
    each_row::<V>(
        rows,
        buffers[op.streams].width,
        pool,
        #[inline(always)]
        |row| {
            // SAFETY: the caller's promise. The three buffers are distinct, and only this task has this row.
            let row = |id: BufferId| unsafe { buffers[id].grid(rows).row(row, buffers[id].width) };
            let (all, mut weights) = (row(op.streams), op.mixing.map(|mixing| row(mixing.weights)));
            if let Some((mixing, weights)) = op.mixing.as_ref().zip(weights.as_mut()) {
                streams::mix(mixing, vectors, inverse_rms::<V>(all, all.len(), mixing.norm_epsilon), weights);
            }
            streams::read(all, weights.as_deref(), row(op.output));
        },
    );
}

/// # Safety
/// As for [`read`].
pub unsafe fn write<V: Vector>(op: &WriteStreams, buffers: &Buffers, rows: usize, pool: &mut ThreadPool) {
    each_row::<V>(
        rows,
        buffers[op.streams].width,
        pool,
        #[inline(always)]
        |row| {
            // SAFETY: the caller's promise. The three buffers are distinct, and only this task has this row.
            let row = |id: BufferId| unsafe { buffers[id].grid(rows).row(row, buffers[id].width) };
            streams::write(row(op.input), op.weights.map(row).as_deref(), row(op.streams));
        },
    );
}
