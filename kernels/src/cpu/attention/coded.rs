//! A few queries against one block of 8-bit keys and values, which are expanded in registers.
//!
//! A key's scales are applied as it is expanded. A value's scale is applied to its weight instead. That gives the same
//! bits, since a scale is a power of two.

use std::ops::Range;
use std::ptr;

use baton_program::SCALE_BLOCK;

use super::block::{Head, PartialAttention, Scores, Scratch, TileView, add_products, within, word_values};
use super::softmax::paired;
use crate::cpu::kv_codes::{BLOCK_WORDS, CodedRun, Decoder, WORD_CODES, load_scales};
use crate::cpu::vector::{MAX_ROWS, Vector, prefetch, with_rows};
use crate::reference::{GREATEST_SCALE, KEY_BLOCK, RUN_TOKENS, scale_value};

const RUNS: usize = KEY_BLOCK / RUN_TOKENS;
/// While it scores a run, it prefetches the keys of the run so many later.
const NEAR_RUNS: usize = 4;

/// The most queries whose sums leave registers for expanding.
const fn most_rows<V: Vector>() -> usize {
    V::LANES / 2
}

/// As [`TileView::attend`], for a layer whose codes `D` expands.
pub fn attend<V: Vector, D: Decoder<V>>(
    view: &TileView<'_>,
    block: usize,
    queries: &[Head],
    scratch: &mut Scratch,
    partials: &mut [PartialAttention],
) {
    let (keys, Scratch { scores, scaled, .. }) = (within(&view.keys.positions, block), scratch);
    let runs = Runs::new(view, &keys);
    let size = view.queries.div_ceil(view.queries.div_ceil(most_rows::<V>()));
    for (queries, scores) in queries[..view.queries].chunks(size).zip(scores.chunks_mut(size)) {
        with_rows!(V, queries.len(), ROWS => if const { ROWS <= most_rows::<V>() } {
            V::compiled(
                #[inline(always)]
                || runs.score::<V, D, ROWS>(queries, scores),
            );
        });
    }
    view.weigh::<V, false>(&keys, scores, partials);
    for (weights, partials) in scores[..view.queries].chunks(size).zip(partials.chunks_mut(size)) {
        for block in 0..runs.own[0].blocks {
            V::compiled(
                #[inline(always)]
                || runs.scale_weights::<V>(block, weights, scaled),
            );
            with_rows!(V, weights.len(), ROWS => if const { ROWS <= most_rows::<V>() } {
                V::compiled(
                    #[inline(always)]
                    || runs.mix::<V, D, ROWS>(block, scaled, partials),
                );
            });
        }
    }
}

/// The runs that have some keys of a block.
struct Runs {
    own: [CodedRun; RUNS],
    count: usize,
    /// The column of the scores at which the first starts.
    first: usize,
    /// The runs one block later. Scoring one run prefetches half of one of these, and so does mixing it.
    later: [CodedRun; RUNS],
}

impl Runs {
    fn new(view: &TileView<'_>, keys: &Range<usize>) -> Self {
        let start = keys.start / RUN_TOKENS * RUN_TOKENS;
        let count = (keys.end - start).div_ceil(RUN_TOKENS);
        let run = |index: usize| view.layer.coded_run(view.run(start + index * RUN_TOKENS).cast(), 0);
        let mut runs = Self { own: [run(0); _], count, first: start % KEY_BLOCK, later: [run(0); _] };
        for index in 0..count {
            (runs.own[index], runs.later[index]) = (run(index), run(index + RUNS));
        }
        runs
    }

    /// The words to prefetch during `block` of a run. `step` counts the runs that were scored and then those mixed.
    #[inline(always)]
    fn ahead(&self, step: usize, block: usize) -> *const f32 {
        let run = self.later[step / 2];
        prefetch(run.key_scales(step % 2 * run.blocks + block));
        run.key_words(step % 2 * run.blocks + block)
    }

    /// Scores two registers of keys at a time. Lanes that have no key get anything.
    #[inline(always)]
    fn score<V: Vector, D: Decoder<V>, const ROWS: usize>(&self, queries: &[Head], scores: &mut [Scores]) {
        let (queries, word_count) = (&queries[..ROWS], WORD_CODES / word_values::<V>());
        for first in (0..self.count * RUN_TOKENS).step_by(2 * V::LANES) {
            // Past the last run it scores that one again.
            let tokens = [first, (first + V::LANES).min(self.count * RUN_TOKENS - V::LANES)];
            let mut sums = [[V::splat(0.0); 2]; ROWS];
            for block in 0..self.own[0].blocks {
                let (mut words, mut ahead) = ([ptr::null(); 2], [[ptr::null(); 3]; 2]);
                let mut decoders = [D::new(V::splat(1.0)); 2];
                for (register, token) in tokens.into_iter().enumerate() {
                    let (run, lane) = (self.own[token / RUN_TOKENS], token % RUN_TOKENS);
                    // SAFETY: the run is inside a tile of the sequence's pages.
                    decoders[register] = D::new(unsafe { load_scales(run.key_scales(block).add(lane)) });
                    words[register] = run.key_words(block).wrapping_add(lane).cast_const();
                    // Nothing may have prefetched this block, so its next keys and its values are fetched too.
                    let near = self.own[(token / RUN_TOKENS + NEAR_RUNS).min(self.count - 1)];
                    ahead[register] =
                        [self.ahead(token / RUN_TOKENS, block), near.key_words(block), run.value_words(block)];
                }
                for quad in 0..SCALE_BLOCK / WORD_CODES {
                    for ahead in ahead[..2 * V::LANES / RUN_TOKENS].as_flattened() {
                        prefetch(ahead.wrapping_add(quad * RUN_TOKENS));
                    }
                    let (at, column) = (quad * RUN_TOKENS, (block * SCALE_BLOCK / WORD_CODES + quad) * word_count);
                    // SAFETY: as above, and a padded head has at most `MAX_HEAD_DIM` values.
                    unsafe {
                        accumulate(&mut sums, decoders, [words[0].add(at), words[1].add(at)], |row, index| {
                            *queries[row].0.get_unchecked(column + index)
                        })
                    };
                }
            }
            for (sums, scores) in sums.iter().zip(&mut *scores) {
                sums[0].write(&mut scores.0[self.first + tokens[0]..]);
                sums[1].write(&mut scores.0[self.first + tokens[1]..]);
            }
        }
    }

    /// Multiplies `weights` by the scales of the values' `block`, and leaves them as operand words.
    #[inline(always)]
    fn scale_weights<V: Vector>(&self, block: usize, weights: &[Scores], scaled: &mut [Scores; MAX_ROWS]) {
        for token in (0..self.count * RUN_TOKENS).step_by(V::LANES) {
            let bytes = self.own[token / RUN_TOKENS].value_scales(block).wrapping_add(token % RUN_TOKENS);
            // A token that is not stored yet has any byte. Its scale must be finite, for its weight to stay zero.
            // SAFETY: the run is inside a tile of the sequence's pages.
            let scales = unsafe { load_scales::<V>(bytes) }.lesser(V::splat(scale_value(GREATEST_SCALE)));
            for (weights, scaled) in weights.iter().zip(&mut *scaled) {
                let product = V::read(&weights.0[self.first + token..]) * scales;
                if V::HAS_PAIRS { paired(product) } else { product }.write(&mut scaled.0[token..]);
            }
        }
    }

    /// Sums the codes of the values' `block` by their `scaled` weights, two registers at a time.
    #[inline(always)]
    fn mix<V: Vector, D: Decoder<V>, const ROWS: usize>(
        &self,
        block: usize,
        scaled: &[Scores; MAX_ROWS],
        partials: &mut [PartialAttention],
    ) {
        let decoders = [D::new(V::splat(1.0)); 2];
        for first in (0..SCALE_BLOCK).step_by(2 * V::LANES) {
            let mut sums = [[V::splat(0.0); 2]; ROWS];
            for (index, run) in self.own[..self.count].iter().enumerate() {
                let ahead = self.ahead(self.count + index, block).wrapping_add(first * BLOCK_WORDS / SCALE_BLOCK);
                for quad in 0..RUN_TOKENS / WORD_CODES {
                    (0..2 * V::LANES)
                        .step_by(RUN_TOKENS)
                        .for_each(|line| prefetch(ahead.wrapping_add(quad * 2 * V::LANES + line)));
                    let (words, column) = (
                        run.value_words(block).wrapping_add(quad * SCALE_BLOCK + first),
                        index * RUN_TOKENS + quad * WORD_CODES,
                    );
                    // SAFETY: the run is inside a tile of the sequence's pages, and its tokens are in one block.
                    unsafe {
                        accumulate(&mut sums, decoders, [words, words.add(V::LANES)], |row, index| {
                            *scaled[row].0.get_unchecked(column + index * word_values::<V>())
                        })
                    };
                }
            }
            for (sums, partial) in sums.iter().zip(&mut partials[..ROWS]) {
                sums[0].write(&mut partial.mixed.0[block * SCALE_BLOCK + first..]);
                sums[1].write(&mut partial.mixed.0[block * SCALE_BLOCK + first + V::LANES..]);
            }
        }
    }
}

/// Adds the codes of two registers of `words` to each row's sums. `factor` gives a row's operand word for each of theirs.
///
/// # Safety
/// The registers must be readable.
#[inline(always)]
unsafe fn accumulate<V: Vector, D: Decoder<V>, const ROWS: usize>(
    sums: &mut [[V; 2]; ROWS],
    decoders: [D; 2],
    words: [*const f32; 2],
    factor: impl Fn(usize, usize) -> f32,
) {
    // SAFETY: the caller's promise.
    let words = unsafe { [V::load(words[0]), V::load(words[1])] };
    for index in 0..WORD_CODES / word_values::<V>() {
        let (left, right) = (decoders[0].word(words[0], index), decoders[1].word(words[1], index));
        for (row, sums) in sums.iter_mut().enumerate() {
            let x = V::splat(factor(row, index));
            *sums = [add_products(x, left, sums[0]), add_products(x, right, sums[1])];
        }
    }
}
