//! A block of keys and values widened to f32 once, for many queries to take `WIDTH` registers at a time.

use std::ops::Range;

use super::block::{Gathered, Head, Padded, PartialAttention, RUN_TOKENS, Scratch, TileView, within};
use crate::cpu::kv::KvLayer;
use crate::cpu::memory::BLOCK;
use crate::cpu::vector::{Vector, prefetch_far, with_rows};
use crate::reference::KEY_BLOCK;

const RUNS: usize = KEY_BLOCK / RUN_TOKENS;

/// Whether widening is faster for `layer`.
pub fn suits<V: Vector>(layer: &KvLayer) -> bool {
    V::WIDE_KEYS > 0 && (2 * layer.pairs).is_multiple_of(V::WIDE_KEYS * V::LANES)
}

#[derive(Default)]
pub struct WidenedBlock {
    /// `[key / span][column][key % span]`, where a span is `WIDTH` registers.
    keys: Vec<Padded<BLOCK>>,
    /// `[span][key][column]`. A span has the low and the high half of each of its registers of pairs.
    values: Vec<Padded<BLOCK>>,
    /// Runs of the next block that nothing has prefetched yet, in reverse order.
    unfetched_runs: Vec<*const u8>,
}

impl WidenedBlock {
    /// Widens the keys and values that `view` sees of `block`. Its layer must [suit](suits).
    pub fn fill<V: Vector, const WIDTH: usize>(&mut self, view: &TileView<'_>, block: usize, gathered: &mut Gathered) {
        let (KvLayer { pairs, page_tokens, .. }, keys) = (*view.layer, within(&view.keys.positions, block));
        let (span, lines) = (WIDTH * V::LANES, KEY_BLOCK * 2 * pairs / BLOCK);
        for room in [&mut self.keys, &mut self.values] {
            room.resize(lines.max(room.len()), Padded([0.0; _]));
        }
        self.unfetched_runs.clear();
        self.unfetched_runs
            .extend((0..RUNS).rev().map(|run| view.run(keys.end.next_multiple_of(RUN_TOKENS) + run * RUN_TOKENS)));
        let (wide_keys, wide_values) = (self.keys.as_mut_ptr().cast::<V>(), self.values.as_mut_ptr().cast::<V>());
        V::compiled(
            #[inline(always)]
            // SAFETY: the words are inside tiles of the sequence's pages, or gathered, and there is room for a block.
            || unsafe {
                for first in (keys.start / (2 * V::LANES) * (2 * V::LANES)..keys.end).step_by(2 * V::LANES) {
                    let (words, stride) = view.key_words::<V>(&keys, first, gathered);
                    let to = wide_keys.add(first % KEY_BLOCK / span * 2 * pairs * WIDTH + first % span / V::LANES);
                    for pair in 0..pairs {
                        for (register, words) in words.into_iter().enumerate() {
                            let both = V::load(words.add(pair * stride).cast());
                            to.add(2 * pair * WIDTH + register).write(both.high_bf16());
                            to.add((2 * pair + 1) * WIDTH + register).write(both.low_bf16());
                        }
                    }
                }
                let mut position = keys.start;
                while position < keys.end {
                    let (tile, first) = view.locate(&view.keys, position);
                    for token in first..page_tokens.min(first + keys.end - position) {
                        for pair in (0..pairs).step_by(V::LANES) {
                            let both = V::load(tile.add((page_tokens + token) * pairs + pair).cast());
                            let (span, register) = (2 * pair / span, 2 * pair % span / V::LANES);
                            let to = wide_values.add((span * KEY_BLOCK + position % KEY_BLOCK) * WIDTH + register);
                            to.cast::<[V; 2]>().write([both.low_bf16(), both.high_bf16()]);
                        }
                        position += 1;
                    }
                }
            },
        );
    }

    /// As [`TileView::attend`], for one register tile of queries that see no more of `block` than was widened.
    pub fn attend<V: Vector, const WIDTH: usize>(
        &mut self,
        view: &TileView<'_>,
        block: usize,
        queries: &[Head],
        scratch: &mut Scratch,
        partials: &mut [PartialAttention],
    ) {
        let (keys, pairs, span) = (within(&view.keys.positions, block), view.layer.pairs, WIDTH * V::LANES);
        let own = keys.start - block * KEY_BLOCK..keys.end - block * KEY_BLOCK;
        // Scoring a block and mixing it each take the time to fetch one run.
        let [mut scoring, mut mixing] =
            [(); 2].map(|()| self.unfetched_runs.pop().unwrap_or(self.keys.as_ptr().cast()));
        let (wide_keys, wide_values) =
            (self.keys.as_ptr().cast::<[V; WIDTH]>(), self.values.as_ptr().cast::<[V; WIDTH]>());
        with_rows!(V, queries.len(), ROWS => if const { ROWS * WIDTH <= 2 * V::ROWS } {
            V::compiled(
                #[inline(always)]
                || for index in own.start / span..own.end.div_ceil(span) {
                    let keys = wide_keys.wrapping_add(index * 2 * pairs);
                    // SAFETY: the span is in the block, and a head has at most `MAX_HEAD_DIM` values.
                    let sums = unsafe { multiply::<V, ROWS, _, _>(queries, keys, 0..2 * pairs, &mut scoring) };
                    for (sums, scores) in sums.iter().zip(&mut scratch.scores) {
                        for (register, sum) in sums.iter().enumerate() {
                            sum.write(&mut scores.0[index * span + register * V::LANES..]);
                        }
                    }
                },
            );
            V::compiled(
                #[inline(always)]
                || view.weigh::<V>(&keys, &mut scratch.scores[..ROWS], partials),
            );
            V::compiled(
                #[inline(always)]
                || for index in 0..2 * pairs / span {
                    let values = wide_values.wrapping_add(index * KEY_BLOCK);
                    // SAFETY: the span is in a head, and the keys are in the block.
                    let sums = unsafe { multiply::<V, ROWS, _, _>(&scratch.scores, values, own.clone(), &mut mixing) };
                    for (sums, partial) in sums.iter().zip(&mut partials[..ROWS]) {
                        for (register, sum) in sums.iter().enumerate() {
                            let pair = index * span / 2 + register / 2 * V::LANES;
                            sum.write(&mut partial.mixed.0[register % 2 * pairs + pair..]);
                        }
                    }
                },
            );
        });
    }
}

/// The `columns` of the first `ROWS` of `rows`, times those of `matrix`. It prefetches from `ahead` on.
///
/// # Safety
/// The rows and the matrix must have the columns.
#[inline(always)]
unsafe fn multiply<V: Vector, const ROWS: usize, const WIDTH: usize, const LEN: usize>(
    rows: &[Padded<LEN>],
    matrix: *const [V; WIDTH],
    columns: Range<usize>,
    ahead: &mut *const u8,
) -> [[V; WIDTH]; ROWS] {
    let (mut sums, rows) = ([[V::splat(0.0); WIDTH]; ROWS], &rows[..ROWS]);
    for column in columns {
        prefetch_far(*ahead);
        *ahead = ahead.wrapping_add(size_of::<[V; WIDTH]>() / RUN_TOKENS);
        // SAFETY: the caller's promise.
        let weights = unsafe { matrix.add(column).read() };
        for (sums, row) in sums.iter_mut().zip(rows) {
            // SAFETY: the caller's promise.
            let x = V::splat(unsafe { *row.0.get_unchecked(column) });
            for (sum, weight) in sums.iter_mut().zip(weights) {
                *sum = x.mul_add(weight, *sum);
            }
        }
    }
    sums
}
