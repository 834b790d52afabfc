//! The indexer of sparse attention: it scores every key of a row's sequence, and selects the best.

use std::cell::RefCell;
use std::slice;

use baton_program::{IndexTopK, KeyShape};

use super::scores::{QueryShape, StagedKeys};
use super::{SharedScratch, Step};
use crate::cpu::kv::KvLayer;
use crate::cpu::memory::{Aligned, SendPtr};
use crate::cpu::thread_pool::ThreadPool;
use crate::cpu::vector::Vector;
use crate::reference::{SUM_LANES, score_order};

/// Keys in a task. There are enough that packing the queries again counts for little.
const TASK_KEYS: usize = 2112;
/// Rows for each thread whose scores are kept at once, which bounds their memory.
const ROWS_PER_THREAD: usize = 8;
/// How many keys ahead are prefetched.
const AHEAD_KEYS: usize = 24;

#[derive(Default)]
struct Scratch {
    staged: StagedKeys,
    queries: Aligned,
    weights: Aligned,
    products: Aligned,
    ranked: Vec<u32>,
}

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

impl Step<'_> {
    /// # Safety
    /// See [`Step`].
    pub unsafe fn select<V: Vector>(&self, op: &IndexTopK, scratch: &mut SharedScratch, pool: &mut ThreadPool) {
        let (layer, pool_tokens) = (self.caches[op.group].layer(op.layer), self.shape(op.group).pool);
        let tokens = |row: usize| self.plan.rows[row].position as usize + 1;
        // A row that selects all its keys needs no scores.
        let scored = |row: usize| Some(tokens(row) / pool_tokens).filter(|&keys| keys > op.top_k).unwrap_or(0);
        let wave_len = ROWS_PER_THREAD * pool.threads();
        for wave in (0..self.rows()).step_by(wave_len).map(|first| first..self.rows().min(first + wave_len)) {
            let stride = wave.clone().map(scored).max().unwrap_or(0);
            scratch.score_orders.resize(scratch.score_orders.len().max(wave.len() * stride), 0);
            let memory = SendPtr(scratch.score_orders.as_mut_ptr());
            let orders = |row: usize, key: usize| memory.at((row - wave.start) * stride + key);
            let tasks = |row| (0..scored(row)).step_by(TASK_KEYS).map(move |first| (row, first));
            let tasks: Vec<_> = wave.clone().flat_map(tasks).collect();
            pool.run(tasks.len(), 1, &|indices| {
                for &(row, first) in &tasks[indices] {
                    // SAFETY: the caller's promise. The memory has these scores, and only this task has them.
                    unsafe {
                        let orders = slice::from_raw_parts_mut(orders(row, first), TASK_KEYS.min(scored(row) - first));
                        SCRATCH.with_borrow_mut(|scratch| self.score::<V>(op, &layer, row, first, orders, scratch));
                    }
                }
            });
            pool.run(wave.len(), 1, &|indices| {
                for row in indices.map(|index| wave.start + index) {
                    // SAFETY: the caller's promise. The memory has the row's scores, and only this task has the row.
                    let (orders, output) = unsafe {
                        let output = self.grid(op.output).row(row, self.buffers[op.output].width);
                        (slice::from_raw_parts(orders(row, 0), scored(row)), output)
                    };
                    let count = SCRATCH.with_borrow_mut(|scratch| {
                        write_best(orders, op.top_k, pool_tokens, &mut scratch.ranked, &mut output[1..])
                    });
                    let unscored = orders.len() * pool_tokens..tokens(row);
                    output[0] = (count + unscored.len()) as f32;
                    output[1 + count..].iter_mut().zip(unscored).for_each(|(slot, position)| *slot = position as f32);
                }
            });
        }
    }

    /// Fills `orders` with the [`score_order`] of each of `row`'s keys from number `first` on.
    ///
    /// # Safety
    /// See [`Step`].
    unsafe fn score<V: Vector>(
        &self,
        op: &IndexTopK,
        layer: &KvLayer,
        row: usize,
        first: usize,
        orders: &mut [u32],
        Scratch { staged, queries: packed, weights: padded, products, .. }: &mut Scratch,
    ) {
        let (KeyShape { normed: width, pool, .. }, heads) = (self.shape(op.group), layer.query_heads);
        let (shape, tokens, last) =
            (QueryShape { heads, width }, self.tokens(layer, op.group, row), first + orders.len() - 1);
        // SAFETY: the caller's promise.
        let (queries, weights) =
            unsafe { (self.read(op.queries, row), &self.read(op.weights, row)[op.first_weight..]) };
        let (registers, stride) = (shape.registers::<V>(), V::ROWS * V::LANES);
        let (packed, padded) = (packed.take(shape.len::<V>()), padded.take(registers * V::LANES));
        let products = products.take(registers * stride);
        padded.fill(0.0);
        padded[..heads].copy_from_slice(&weights[..heads]);
        V::compiled(
            #[inline(always)]
            || {
                for (register, packed) in packed.chunks_exact_mut(shape.register_len::<V>()).enumerate() {
                    shape.pack::<V>(register, 1.0, |head| [&queries[head * width..][..width], &[]], packed);
                }
                for (tile, orders) in orders.chunks_mut(V::ROWS).enumerate() {
                    for index in 0..orders.len() {
                        let position =
                            |ahead: usize| ((first + tile * V::ROWS + index + ahead).min(last) + 1) * pool - 1;
                        tokens.prefetch(position(AHEAD_KEYS), width);
                        // SAFETY: a key is as wide as a query.
                        unsafe { staged.stage::<V>(index, tokens.at(position(0)), width) };
                    }
                    staged.score::<V>(shape, packed, products, stride);
                    for (index, order) in orders.iter_mut().enumerate() {
                        *order = score_order(V::sum_lanes(
                            #[inline(always)]
                            |lane| {
                                let (mut sum, mut register) = (V::splat(0.0), lane / V::LANES);
                                while register < registers {
                                    let product = V::read(&products[register * stride + index * V::LANES..]);
                                    sum = V::read(&padded[register * V::LANES..])
                                        .mul_add(product.greater(V::splat(0.0)), sum);
                                    register += SUM_LANES / V::LANES;
                                }
                                sum
                            },
                        ));
                    }
                }
            },
        );
    }
}

/// Writes the positions of the `top_k` pools with the highest `orders`, and returns how many positions that is. There are
/// either no orders, or more than `top_k`.
fn write_best(orders: &[u32], top_k: usize, pool: usize, ranked: &mut Vec<u32>, positions: &mut [f32]) -> usize {
    if orders.is_empty() {
        return 0;
    }
    orders.clone_into(ranked);
    let (_, &mut least, higher) = ranked.select_nth_unstable(orders.len() - top_k);
    let (mut ties, mut count) = (1 + higher.iter().filter(|&&order| order == least).count(), 0);
    // Every pool is written and only the chosen ones are counted, because a branch on the score cannot be predicted.
    for (index, &order) in orders.iter().enumerate() {
        let is_tie = (order == least) & (ties > 0);
        if let Some(slot) = positions.get_mut(count) {
            *slot = (index * pool) as u32 as f32;
        }
        ties -= usize::from(is_tie);
        count += usize::from((order > least) | is_tie);
    }
    if pool > 1 {
        (0..top_k * pool).rev().for_each(|at| positions[at] = positions[at / pool] + (at % pool) as f32);
    }
    top_k * pool
}
