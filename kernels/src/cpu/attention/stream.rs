//! A block's keys and then its values as one stream of runs, which is prefetched in the order that it is read.
//!
//! It serves the AVX-512 BF16 kernels, whose cores read best sequentially, when a page holds one register of keys.

use std::ops::Range;
use std::{array, ptr};

use super::block::{Head, PartialAttention, Scores, Scratch, TileView, within};
use crate::cpu::kv::KvLayer;
use crate::cpu::vector::{MAX_ROWS, Vector, prefetch, with_rows};
use crate::reference::{KEY_BLOCK, RUN_TOKENS};

/// How far ahead of a run the stream is prefetched.
const AHEAD_RUNS: usize = 4;
/// Registers of keys that a tile of few queries scores at once. Any other takes half as many.
const WIDTH: usize = 4;
/// The runs of a block, and those after them that are prefetched.
const MAX_RUNS: usize = 2 * KEY_BLOCK / RUN_TOKENS + AHEAD_RUNS + WIDTH;

/// Whether `layer` can be read this way.
pub fn suits<V: Vector>(layer: &KvLayer) -> bool {
    V::LANES == RUN_TOKENS && layer.page_tokens == RUN_TOKENS && layer.pairs.is_multiple_of(WIDTH / 2 * V::LANES)
}

/// As [`TileView::attend`], for a layer that [suits].
pub fn attend<V: Vector>(
    view: &TileView<'_>,
    block: usize,
    queries: &[Head],
    scratch: &mut Scratch,
    partials: &mut [PartialAttention],
) {
    let (keys, scores) = (within(&view.keys.positions, block), &mut scratch.scores);
    let stream = RunStream::new(view, keys.clone());
    with_rows!(V, view.queries, ROWS => V::compiled(
        #[inline(always)]
        || if const { ROWS * WIDTH <= 2 * V::ROWS } {
            stream.score::<V, ROWS, WIDTH>(queries, scores);
        } else {
            stream.score::<V, ROWS, { WIDTH / 2 }>(queries, scores);
        }
    ));
    view.weigh::<V, false>(&keys, scores, partials);
    with_rows!(V, view.queries, ROWS => V::compiled(
        #[inline(always)]
        || if const { ROWS * WIDTH <= 2 * V::ROWS } {
            stream.mix::<V, ROWS, { WIDTH / 2 }>(scores, partials);
        } else {
            stream.mix::<V, ROWS, { WIDTH / 4 }>(scores, partials);
        }
    ));
}

struct RunStream {
    /// The keys of each page, the values of each, and then the keys that are likely to follow.
    runs: [*const f32; MAX_RUNS],
    pages: usize,
    /// Words in a key, and in a value.
    pairs: usize,
    /// The columns of the scores that have keys.
    columns: Range<usize>,
    /// The column at which the first page starts.
    first: usize,
}

impl RunStream {
    fn new(view: &TileView<'_>, keys: Range<usize>) -> Self {
        let (start, pairs) = (keys.start / RUN_TOKENS * RUN_TOKENS, view.layer.pairs);
        let (pages, mut runs) = ((keys.end - start).div_ceil(RUN_TOKENS), [ptr::null(); MAX_RUNS]);
        for page in 0..pages + AHEAD_RUNS + WIDTH {
            let run = view.run(start + page * RUN_TOKENS).cast::<f32>();
            if page < pages {
                (runs[page], runs[pages + page]) = (run, run.wrapping_add(pairs * RUN_TOKENS));
            } else {
                runs[pages + page] = run;
            }
        }
        let column = keys.start % KEY_BLOCK;
        Self { runs, pages, pairs, columns: column..column + keys.len(), first: start % KEY_BLOCK }
    }

    /// Scores `PAGES` pages at a time. Lanes that have no key get anything.
    #[inline(always)]
    fn score<V: Vector, const ROWS: usize, const PAGES: usize>(
        &self,
        queries: &[Head],
        scores: &mut [Scores; MAX_ROWS],
    ) {
        for first in (0..self.pages).step_by(PAGES) {
            // Past the last page it scores that one again.
            let pages: [_; PAGES] = array::from_fn(|at| (first + at).min(self.pages - 1));
            let runs: [_; PAGES] = array::from_fn(|at| (self.runs[pages[at]], self.runs[first + at + AHEAD_RUNS]));
            let mut sums = [[V::splat(0.0); PAGES]; ROWS];
            for pair in 0..self.pairs {
                let mut keys = [V::splat(0.0); PAGES];
                for (keys, (run, ahead)) in keys.iter_mut().zip(runs) {
                    prefetch(ahead.wrapping_add(pair * RUN_TOKENS));
                    // SAFETY: the register is inside a tile of the sequence's pages.
                    *keys = unsafe { V::load(run.add(pair * RUN_TOKENS)) };
                }
                for (sums, query) in sums.iter_mut().zip(&queries[..ROWS]) {
                    // SAFETY: a head has at most `MAX_HEAD_DIM` values.
                    let x = V::splat(unsafe { *query.0.get_unchecked(pair) });
                    for (sum, keys) in sums.iter_mut().zip(keys) {
                        *sum = keys.dot_pairs(x, *sum);
                    }
                }
            }
            for (sums, scores) in sums.iter().zip(&mut *scores) {
                for (sum, page) in sums.iter().zip(pages) {
                    sum.write(&mut scores.0[self.first + page * RUN_TOKENS..]);
                }
            }
        }
    }

    /// Sums the values by their `weights`, `REGISTERS` registers of pairs at a time.
    #[inline(always)]
    fn mix<V: Vector, const ROWS: usize, const REGISTERS: usize>(
        &self,
        weights: &[Scores; MAX_ROWS],
        partials: &mut [PartialAttention],
    ) {
        for pair in (0..self.pairs).step_by(REGISTERS * V::LANES) {
            let mut sums = [[[V::splat(0.0); 2]; REGISTERS]; ROWS];
            for page in 0..self.pages {
                let (run, ahead) = (self.runs[self.pages + page], self.runs[self.pages + page + AHEAD_RUNS]);
                let start = self.first + page * RUN_TOKENS;
                for column in start.max(self.columns.start)..self.columns.end.min(start + RUN_TOKENS) {
                    let mut values = [[V::splat(0.0); 2]; REGISTERS];
                    for (register, values) in values.iter_mut().enumerate() {
                        let word = (column - start) * self.pairs + pair + register * V::LANES;
                        prefetch(ahead.wrapping_add(word));
                        // SAFETY: the register is inside a tile of the sequence's pages.
                        let both = unsafe { V::load(run.add(word)) };
                        *values = [both.low_bf16(), both.high_bf16()];
                    }
                    for (sums, weights) in sums.iter_mut().zip(weights) {
                        // SAFETY: the columns are those of one block.
                        let weight = V::splat(unsafe { *weights.0.get_unchecked(column) });
                        for (sums, [low, high]) in sums.iter_mut().zip(values) {
                            *sums = [weight.mul_add(low, sums[0]), weight.mul_add(high, sums[1])];
                        }
                    }
                }
            }
            for (sums, partial) in sums.iter().zip(&mut partials[..ROWS]) {
                for (register, [low, high]) in sums.iter().enumerate() {
                    low.write(&mut partial.mixed.0[pair + register * V::LANES..]);
                    high.write(&mut partial.mixed.0[self.pairs + pair + register * V::LANES..]);
                }
            }
        }
    }
}
