//! One tile of queries against one block of keys: score (Q times K), weigh (softmax) and mix (weights times V).

use std::array;
use std::hint::black_box;
use std::ops::Range;
use std::sync::atomic::{Ordering, compiler_fence};

use baton_hicache::PageId;

use crate::cpu::MAX_HEAD_DIM;
use crate::cpu::kv::KvLayer;
use crate::cpu::memory::BLOCK;
use crate::cpu::vector::{MAX_ROWS, Vector, prefetch, with_rows};
use crate::reference::{KEY_BLOCK, RUN_TOKENS, softmax_start};

/// How far ahead keys and values are prefetched, in runs of [`RUN_TOKENS`]. The hardware cannot guess where the next page
/// is. A run is a page of the default size, and other sizes are prefetched less well.
const AHEAD_TOKENS: usize = KEY_BLOCK / 2;

/// A row of values. The padding lets a register run past the end, and spreads rows over the cache's sets.
#[derive(Clone, Copy)]
#[repr(align(64))]
pub struct Padded<const LEN: usize>(pub [f32; LEN]);

pub type Head = Padded<{ MAX_HEAD_DIM + BLOCK }>;
pub type Scores = Padded<{ KEY_BLOCK + BLOCK }>;
/// `[register][pair][lane]`
pub type Gathered = [[u32; MAX_HEAD_DIM / 2 * BLOCK]; 2];

/// Attention over some of a query's keys, not yet divided by `sum`. Both sums are relative to `2^max`.
#[derive(Clone, Copy)]
pub struct PartialAttention {
    pub(super) max: f32,
    pub(super) sum: f32,
    pub(super) mixed: Head,
}

impl PartialAttention {
    pub const EMPTY: Self = Self { max: f32::NEG_INFINITY, sum: 0.0, mixed: Padded([0.0; _]) };

    #[inline(always)]
    pub(super) fn clear<V: Vector>(&mut self, head_dim: usize, sink: Option<f32>) {
        (self.max, self.sum) = softmax_start(sink);
        for mixed in self.mixed.0[..head_dim.next_multiple_of(V::LANES)].chunks_exact_mut(V::LANES) {
            // Hiding the zero keeps this short loop from becoming a call.
            V::splat(black_box(0.0)).write(mixed);
        }
    }

    /// A share is `exp2` of a maximum less the higher of the two.
    #[inline(always)]
    pub(super) fn merge<V: Vector>(&mut self, block: &Self, [old_share, block_share]: [f32; 2], head_dim: usize) {
        (self.max, self.sum) = (self.max.max(block.max), block.sum.mul_add(block_share, self.sum * old_share));
        let totals = self.mixed.0[..head_dim.next_multiple_of(V::LANES)].chunks_exact_mut(V::LANES);
        for (total, block) in totals.zip(block.mixed.0.chunks_exact(V::LANES)) {
            V::read(block).mul_add(V::splat(block_share), V::read(total) * V::splat(old_share)).write(total);
        }
    }

    /// The result as operands, once every block has been merged.
    #[inline(always)]
    pub(super) fn finish<V: Vector>(&mut self, head_dim: usize) -> &[f32] {
        let scale = V::splat(1.0 / self.sum);
        for mixed in self.mixed.0[..head_dim.next_multiple_of(V::LANES)].chunks_exact_mut(V::LANES) {
            (V::read(mixed) * scale).operand().write(mixed);
        }
        &self.mixed.0[..head_dim]
    }
}

/// Scratch memory for one block.
pub struct Scratch {
    pub scores: [Scores; MAX_ROWS],
    /// The weights, times the scales of 8-bit values.
    pub scaled: [Scores; MAX_ROWS],
    /// A copy of keys, for pages that do not hold whole registers of keys.
    pub gathered: Gathered,
}

impl Scratch {
    pub const EMPTY: Self =
        Self { scores: [Padded([0.0; _]); _], scaled: [Padded([0.0; _]); _], gathered: [[0; _]; _] };
}

/// Keys and values of one head of one sequence. They are all stored, and so they are finite.
pub struct Keys<'a> {
    pub pages: &'a [PageId],
    pub head: usize,
    pub positions: Range<usize>,
}

/// Prefetches several runs interleaved, which is far faster on an Intel core and no slower on an AMD one.
struct RunPrefetcher {
    runs: [*const u8; AHEAD_TOKENS / RUN_TOKENS],
    count: usize,
    next: usize,
    offset: usize,
}

impl RunPrefetcher {
    /// Prefetches as many bytes as a register holds.
    #[inline(always)]
    fn fetch<V: Vector>(&mut self) {
        prefetch(self.runs[self.next % self.runs.len()].wrapping_add(self.offset));
        self.next += 1;
        if self.next == self.count {
            (self.next, self.offset) = (0, self.offset + size_of::<V>());
        }
    }
}

/// The keys and values that a tile's queries attend to.
pub struct TileView<'a> {
    pub layer: &'a KvLayer,
    pub queries: usize,
    /// The positions that each query sees.
    pub seen: [Range<usize>; MAX_ROWS],
    /// The keys from the first position that any query sees to the last.
    pub keys: Keys<'a>,
    /// The keys of the tile that this thread is likely to take next.
    pub next: Keys<'a>,
}

/// The part of `positions` that is in `block`.
#[inline(always)]
pub fn within(positions: &Range<usize>, block: usize) -> Range<usize> {
    positions.start.max(block * KEY_BLOCK)..positions.end.min((block + 1) * KEY_BLOCK)
}

/// Values in an operand word: a pair of bf16 values with [`Vector::HAS_PAIRS`], and otherwise one f32.
pub const fn word_values<V: Vector>() -> usize {
    if V::HAS_PAIRS { 2 } else { 1 }
}

/// Adds the products of two registers of operand words to `sum`.
#[inline(always)]
pub fn add_products<V: Vector>(x: V, y: V, sum: V) -> V {
    if V::HAS_PAIRS { y.dot_pairs(x, sum) } else { x.mul_add(y, sum) }
}

impl TileView<'_> {
    pub fn blocks(&self) -> Range<usize> {
        self.keys.positions.start / KEY_BLOCK..self.keys.positions.end.div_ceil(KEY_BLOCK)
    }

    /// Finds the partial result of `block` for each of the `queries`.
    pub fn attend<V: Vector>(
        &self,
        block: usize,
        queries: &[Head],
        scratch: &mut Scratch,
        partials: &mut [PartialAttention],
    ) {
        let keys = within(&self.keys.positions, block);
        // Scoring and mixing read as much as each other, so each fetches the keys and values of half as many tokens.
        let (first, count) = (keys.start + AHEAD_TOKENS, keys.len().div_ceil(2 * RUN_TOKENS));
        let [scoring, mixing] = [first, first + count * RUN_TOKENS].map(|first| RunPrefetcher {
            runs: array::from_fn(|run| self.run(first + run * RUN_TOKENS)),
            count,
            next: 0,
            offset: 0,
        });
        with_rows!(V, self.queries, ROWS => V::compiled(
            #[inline(always)]
            || self.score::<V, ROWS>(&keys, &queries[..ROWS], scratch, scoring)
        ));
        self.weigh::<V, false>(&keys, &mut scratch.scores, partials);
        with_rows!(V, self.queries, ROWS => V::compiled(
            #[inline(always)]
            || self.mix::<V, ROWS>(&keys, &scratch.scores, partials, mixing)
        ));
    }

    /// The tile that holds `position`, and which of its tokens that is.
    #[inline(always)]
    pub fn locate(&self, keys: &Keys<'_>, position: usize) -> (*const u32, usize) {
        let (position, page_tokens) = (position as u32, self.layer.page_tokens as u32);
        (self.layer.keys(keys.pages[(position / page_tokens) as usize], keys.head), (position % page_tokens) as usize)
    }

    /// The start of the run that has `position`. Positions past this tile's keys continue into the next tile's.
    #[inline(always)]
    pub fn run(&self, position: usize) -> *const u8 {
        let (position, next) = (position / RUN_TOKENS * RUN_TOKENS, &self.next.positions);
        let (tile, token) = match position.checked_sub(self.keys.positions.end.next_multiple_of(RUN_TOKENS)) {
            None => self.locate(&self.keys, position),
            Some(beyond) => self.locate(&self.next, (next.start + beyond).min(next.end - 1) / RUN_TOKENS * RUN_TOKENS),
        };
        tile.wrapping_byte_add(token * self.layer.token_bytes).cast()
    }

    /// The first pair of the two registers of `keys` from position `first` on, and the words from one pair to the next.
    /// Lanes outside `keys` have anything.
    #[inline(always)]
    pub fn key_words<V: Vector>(
        &self,
        keys: &Range<usize>,
        first: usize,
        gathered: &mut Gathered,
    ) -> ([*const u32; 2], usize) {
        if !self.layer.page_tokens.is_multiple_of(V::LANES) {
            return (self.gather(first, V::LANES, gathered), V::LANES);
        }
        let register = |first: usize| {
            let (tile, token) = self.locate(&self.keys, first.clamp(keys.start, keys.end - 1) / V::LANES * V::LANES);
            tile.wrapping_add(token)
        };
        ([register(first), register(first + V::LANES)], self.layer.page_tokens)
    }

    /// Scores `keys`, two registers at a time. Lanes outside `keys` get anything.
    #[inline(always)]
    fn score<V: Vector, const ROWS: usize>(
        &self,
        keys: &Range<usize>,
        queries: &[Head],
        scratch: &mut Scratch,
        mut ahead: RunPrefetcher,
    ) {
        for first in (keys.start / (2 * V::LANES) * (2 * V::LANES)..keys.end).step_by(2 * V::LANES) {
            let (words, stride) = self.key_words::<V>(keys, first, &mut scratch.gathered);
            let mut sums = [[V::splat(0.0); 2]; ROWS];
            for pair in 0..self.layer.pairs {
                let at = words.map(|words| words.wrapping_add(pair * stride).cast::<f32>());
                ahead.fetch::<V>();
                ahead.fetch::<V>();
                if V::HAS_PAIRS {
                    // SAFETY: the registers are inside tiles of the sequence's pages, or gathered.
                    let (left, right) = unsafe { (V::load(at[0]), V::load(at[1])) };
                    for (sums, query) in sums.iter_mut().zip(&queries[..ROWS]) {
                        // SAFETY: a head has at most `MAX_HEAD_DIM` values.
                        let x = V::splat(unsafe { *query.0.get_unchecked(pair) });
                        *sums = [left.dot_pairs(x, sums[0]), right.dot_pairs(x, sums[1])];
                    }
                    continue;
                }
                for half in 0..2 {
                    // SAFETY: the registers are inside tiles of the sequence's pages, or gathered.
                    let (left, right) = unsafe { (V::load(at[0]), V::load(at[1])) };
                    let keys = if half == 1 {
                        [left.low_bf16(), right.low_bf16()]
                    } else {
                        [left.high_bf16(), right.high_bf16()]
                    };
                    for (sums, query) in sums.iter_mut().zip(&queries[..ROWS]) {
                        // SAFETY: a head has at most `MAX_HEAD_DIM` values.
                        let x = V::splat(unsafe { *query.0.get_unchecked(2 * pair + half) });
                        *sums = [x.mul_add(keys[0], sums[0]), x.mul_add(keys[1], sums[1])];
                    }
                    // Makes the compiler load the words again for the low half: there is no register to keep them in.
                    compiler_fence(Ordering::SeqCst);
                }
            }
            for (sums, scores) in sums.iter().zip(&mut scratch.scores) {
                sums[0].write(&mut scores.0[first % KEY_BLOCK..]);
                sums[1].write(&mut scores.0[first % KEY_BLOCK + V::LANES..]);
            }
        }
    }

    /// Copies two registers of keys, from position `first` on, out of their pages.
    #[inline(never)]
    fn gather(&self, first: usize, lanes: usize, gathered: &mut Gathered) -> [*const u32; 2] {
        let (KvLayer { page_tokens, pairs, .. }, stored) = (*self.layer, &self.keys.positions);
        for position in first.max(stored.start)..stored.end.min(first + 2 * lanes) {
            let (tile, token) = self.locate(&self.keys, position);
            let (register, lane) = ((position - first) / lanes, position % lanes);
            for (pair, word) in gathered[register][lane..].iter_mut().step_by(lanes).take(pairs).enumerate() {
                // SAFETY: the word is inside a tile of the sequence's pages.
                *word = unsafe { tile.add(pair * page_tokens + token).read() };
            }
        }
        [gathered[0].as_ptr(), gathered[1].as_ptr()]
    }

    /// Sums the values at `keys` by their `weights`, one register of pairs at a time.
    #[inline(always)]
    fn mix<V: Vector, const ROWS: usize>(
        &self,
        keys: &Range<usize>,
        weights: &[Scores; MAX_ROWS],
        partials: &mut [PartialAttention],
        mut ahead: RunPrefetcher,
    ) {
        let KvLayer { page_tokens, pairs, .. } = *self.layer;
        for pair in (0..pairs).step_by(V::LANES) {
            // A last register that would run past the end steps back, and finds some values again.
            let pair = pair.min(pairs - V::LANES);
            let (mut sums, mut position) = ([[V::splat(0.0); 2]; ROWS], keys.start);
            while position < keys.end {
                let (tile, token) = self.locate(&self.keys, position);
                let words = tile.wrapping_add((page_tokens + token) * pairs + pair);
                let count = (page_tokens - token).min(keys.end - position);
                for offset in 0..count {
                    ahead.fetch::<V>();
                    // SAFETY: the register is inside a tile of the sequence's pages.
                    let both = unsafe { V::load(words.add(offset * pairs).cast()) };
                    let (low, high) = (both.low_bf16(), both.high_bf16());
                    for (sums, weights) in sums.iter_mut().zip(weights) {
                        // SAFETY: `keys` are in one block.
                        let weight = V::splat(unsafe { *weights.0.get_unchecked(position % KEY_BLOCK + offset) });
                        *sums = [weight.mul_add(low, sums[0]), weight.mul_add(high, sums[1])];
                    }
                }
                position += count;
            }
            for (sums, partial) in sums.iter().zip(&mut partials[..ROWS]) {
                sums[0].write(&mut partial.mixed.0[pair..]);
                sums[1].write(&mut partial.mixed.0[pairs + pair..]);
            }
        }
    }
}
