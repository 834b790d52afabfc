//! Shares out a step's latent attention among the threads: by row, or by block of keys if there are few rows.

use std::cell::RefCell;
use std::f32::consts::LOG2_E;
use std::slice;

use baton_program::LatentAttend;

use super::block::{BlockScratch, Latents, finish, merge_states, state_len};
use super::scores::QueryShape;
use super::{SharedScratch, Step};
use crate::cpu::kv::KvLayer;
use crate::cpu::memory::{Aligned, SendPtr};
use crate::cpu::thread_pool::ThreadPool;
use crate::cpu::vector::Vector;
use crate::reference::LATENT_BLOCK;

/// With fewer rows than this for each thread, their blocks are shared out instead (split-KV, or flash-decoding).
const ROWS_PER_THREAD: usize = 4;
/// Blocks for each thread whose states are kept before they are merged, which bounds their memory.
const BLOCKS_PER_THREAD: usize = 12;

thread_local! {
    /// A block's memory, and a row's packed queries and its states.
    static SCRATCH: RefCell<(BlockScratch, Aligned, Aligned)> = RefCell::default();
}

struct Attention<'a> {
    step: &'a Step<'a>,
    op: &'a LatentAttend,
    layer: KvLayer,
    shape: QueryShape,
    rank: usize,
}

impl Step<'_> {
    /// # Safety
    /// See [`Step`].
    pub unsafe fn attend<V: Vector>(&self, op: &LatentAttend, scratch: &mut SharedScratch, pool: &mut ThreadPool) {
        let (keys, layer) = (self.shape(op.group), self.caches[op.group].layer(op.layer));
        let shape = QueryShape { heads: layer.query_heads, width: keys.width };
        let attention = Attention { step: self, op, layer, shape, rank: keys.normed };
        let are_few = pool.threads() > 1 && self.rows() < ROWS_PER_THREAD * pool.threads();
        if are_few && (0..self.rows()).any(|row| attention.latents(row).count > LATENT_BLOCK) {
            attention.by_block::<V>(&mut scratch.floats, pool);
        } else {
            pool.run(self.rows(), 1, &|rows| rows.for_each(|row| attention.whole_row::<V>(row)));
        }
    }
}

impl Attention<'_> {
    fn whole_row<V: Vector>(&self, row: usize) {
        let (latents, shape, state_len) = (self.latents(row), self.shape, state_len::<V>(self.rank));
        SCRATCH.with_borrow_mut(|(scratch, queries, states)| {
            let (queries, states) = (queries.take(shape.len::<V>()), states.take(shape.registers::<V>() * state_len));
            for (register, packed) in queries.chunks_exact_mut(shape.register_len::<V>()).enumerate() {
                self.pack::<V>(row, register, packed);
            }
            for block in 0..latents.blocks() {
                scratch.attend::<V>(&latents, block, (shape, queries), states, block == 0);
            }
            for (register, state) in states.chunks_exact(state_len).enumerate() {
                self.finish::<V>(row, register, state);
            }
        });
    }

    fn by_block<V: Vector>(&self, memory: &mut Aligned, pool: &mut ThreadPool) {
        let (rows, shape, registers) = (self.step.rows(), self.shape, self.shape.registers::<V>());
        let (packed_len, state_len) = (shape.register_len::<V>(), state_len::<V>(self.rank));
        let items: Vec<_> =
            (0..rows).flat_map(|row| (0..self.latents(row).blocks()).map(move |block| (row, block))).collect();
        let wave_len = items.len().min(BLOCKS_PER_THREAD * pool.threads());
        // Each row's queries, then each row's states, then the states of each block of a wave.
        let memory = SendPtr(memory.take(registers * (rows * packed_len + (rows + wave_len) * state_len)).as_mut_ptr());
        let queries = |row: usize, register: usize| memory.at((row * registers + register) * packed_len);
        let state =
            |slot: usize, register: usize| queries(rows, 0).wrapping_add((slot * registers + register) * state_len);

        pool.run(rows * registers, 1, &|indices| {
            for (row, register) in indices.map(|index| (index / registers, index % registers)) {
                // SAFETY: the memory has these queries, and only this task has them.
                self.pack::<V>(row, register, unsafe { slice::from_raw_parts_mut(queries(row, register), packed_len) });
            }
        });
        for wave in items.chunks(wave_len) {
            pool.run(wave.len(), 1, &|indices| {
                for (index, (row, block)) in indices.map(|index| (index, wave[index])) {
                    // SAFETY: the memory has both. No task writes queries, and only this one has this slot.
                    let (queries, states) = unsafe {
                        let states = slice::from_raw_parts_mut(state(rows + index, 0), registers * state_len);
                        (slice::from_raw_parts(queries(row, 0), shape.len::<V>()), states)
                    };
                    SCRATCH.with_borrow_mut(|(scratch, ..)| {
                        scratch.attend::<V>(&self.latents(row), block, (shape, queries), states, true);
                    });
                }
            });
            let (first_row, last_row) = (wave[0].0, wave[wave.len() - 1].0);
            pool.run((last_row + 1 - first_row) * registers, 1, &|indices| {
                for (row, register) in indices.map(|index| (first_row + index / registers, index % registers)) {
                    // SAFETY: the memory has the state, and only this task has it.
                    let total = unsafe { slice::from_raw_parts_mut(state(row, register), state_len) };
                    for (index, &(_, block)) in wave.iter().enumerate().filter(|(_, item)| item.0 == row) {
                        // SAFETY: the memory has the state, and no task writes it.
                        let partial = unsafe { slice::from_raw_parts(state(rows + index, register), state_len) };
                        V::compiled(
                            #[inline(always)]
                            || merge_states::<V>(total, partial, block == 0),
                        );
                        if block + 1 == self.latents(row).blocks() {
                            self.finish::<V>(row, register, total);
                        }
                    }
                }
            });
        }
    }

    fn latents(&self, row: usize) -> Latents<'_> {
        // SAFETY: the caller of `attend` vouches for the buffer, which no task writes.
        let selection = self.op.selection.map(|selection| unsafe { self.step.read(selection, row) });
        let selected = selection.map(|selection| &selection[1..][..selection[0] as usize]);
        let count = selected.map_or(self.step.plan.rows[row].position as usize + 1, <[f32]>::len);
        Latents { tokens: self.step.tokens(&self.layer, self.op.group, row), selected, count, rank: self.rank }
    }

    fn pack<V: Vector>(&self, row: usize, register: usize, packed: &mut [f32]) {
        // SAFETY: the caller of `attend` vouches for the buffers, which no task writes.
        let (absorbed, queries) =
            unsafe { (self.step.read(self.op.absorbed, row), self.step.read(self.op.queries, row)) };
        let (rank, rope_dim, head_dim) = (self.rank, self.shape.width - self.rank, queries.len() / self.shape.heads);
        let query =
            |head: usize| [&absorbed[head * rank..][..rank], &queries[(head + 1) * head_dim - rope_dim..][..rope_dim]];
        V::compiled(
            #[inline(always)]
            || self.shape.pack::<V>(register, self.op.scale * LOG2_E, query, packed),
        );
    }

    fn finish<V: Vector>(&self, row: usize, register: usize, state: &[f32]) {
        let (first, rank) = (register * V::LANES, self.rank);
        let (start, heads) =
            (self.step.grid(self.op.output).at(row, first * rank), V::LANES.min(self.shape.heads - first));
        // SAFETY: the caller of `attend` vouches for the buffer, and only this task has these heads of the row.
        let output = unsafe { slice::from_raw_parts_mut(start, heads * rank) };
        V::compiled(
            #[inline(always)]
            || finish::<V>(state, rank, output),
        );
    }
}
