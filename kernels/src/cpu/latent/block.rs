//! All heads of one token against one block of latents: score, weigh (softmax) and mix.
//!
//! A *state* is attention over some keys for one register of heads, not yet divided by its sums. It is a register of
//! maxima, a register of sums, and then the mix as `[span][head][even values, odd values]`. A span is two registers.

use baton_program::MAX_KEY_WIDTH;

use super::scores::{QueryShape, StagedKeys, Words, multiply};
use super::store::Tokens;
use crate::cpu::attention::word_values;
use crate::cpu::memory::{Aligned, BLOCK};
use crate::cpu::vector::{HIGH_HALF, MAX_ROWS, Vector, with_rows};
use crate::reference::LATENT_BLOCK;

/// The latents that one token attends to.
#[derive(Clone, Copy)]
pub struct Latents<'a> {
    pub tokens: Tokens<'a>,
    /// Their positions, unless they are the first `count`.
    pub selected: Option<&'a [f32]>,
    pub count: usize,
    pub rank: usize,
}

impl Latents<'_> {
    pub fn blocks(&self) -> usize {
        self.count.div_ceil(LATENT_BLOCK)
    }

    #[inline(always)]
    fn position(&self, index: usize) -> usize {
        self.selected.map_or(index, |positions| positions[index] as u32 as usize)
    }
}

/// Values in a state.
pub fn state_len<V: Vector>(rank: usize) -> usize {
    (2 + rank) * V::LANES
}

/// One thread's memory for a block.
#[derive(Default)]
pub struct BlockScratch {
    /// One tile of 8-bit latents, as bf16.
    expanded: Aligned,
    staged: StagedKeys,
    /// `[register][key][lane]`. The weights replace the scores, as words.
    scores: Aligned,
    /// `[span][word][even values, odd values]`. With pairs, a word has one value of two neighbouring keys.
    values: Aligned,
}

/// Words from one expanded latent to the next.
const EXPANDED_STRIDE: usize = MAX_KEY_WIDTH / 2 + BLOCK;

/// Words from one span of the values to the next. The padding spreads the spans over the cache's sets.
const fn span_stride<V: Vector>() -> usize {
    LATENT_BLOCK / word_values::<V>() * 2 * V::LANES + BLOCK
}

impl BlockScratch {
    /// Merges `block` of `latents` into `states`, one for each register of `queries`. With `is_first`, they start afresh.
    pub fn attend<V: Vector>(
        &mut self,
        latents: &Latents<'_>,
        block: usize,
        (shape, queries): (QueryShape, &[f32]),
        states: &mut [f32],
        is_first: bool,
    ) {
        const { assert!(LATENT_BLOCK.is_multiple_of(V::ROWS) && V::ROWS.is_multiple_of(2)) };
        let (keys, stride) =
            (block * LATENT_BLOCK..latents.count.min((block + 1) * LATENT_BLOCK), LATENT_BLOCK * V::LANES);
        let (staged, scores) = (&mut self.staged, self.scores.take(shape.registers::<V>() * stride));
        let values = self.values.take(latents.rank / (2 * V::LANES) * span_stride::<V>());
        let expanded = self.expanded.take(MAX_ROWS * EXPANDED_STRIDE);
        V::compiled(
            #[inline(always)]
            || {
                for first in keys.clone().step_by(V::ROWS) {
                    let (count, mut tile) = (V::ROWS.min(keys.end - first), [std::ptr::null(); MAX_ROWS]);
                    for (index, room) in expanded.chunks_exact_mut(EXPANDED_STRIDE).take(count).enumerate() {
                        let later = latents.position((first + index + V::ROWS).min(latents.count - 1));
                        latents.tokens.prefetch(later, shape.width);
                        // SAFETY: no task writes the latents, and a key is as wide as a query.
                        unsafe {
                            tile[index] = latents.tokens.words(latents.position(first + index), room);
                            staged.stage::<V>(index, tile[index], shape.width);
                        }
                    }
                    pack_values::<V>(
                        &tile[..count],
                        latents.rank,
                        &mut values[(first - keys.start) / word_values::<V>() * 2 * V::LANES..],
                    );
                    staged.score::<V>(shape, queries, &mut scores[(first - keys.start) * V::LANES..], stride);
                }
            },
        );
        let registers = scores.chunks_exact_mut(stride).zip(states.chunks_exact_mut(state_len::<V>(latents.rank)));
        for (register, (scores, state)) in registers.enumerate() {
            V::compiled(
                #[inline(always)]
                || {
                    let (max, sum) = weigh::<V>(scores, keys.len());
                    let (shares, mixed) = Shares::merge::<V>(state, max, sum, is_first);
                    let heads = V::LANES.min(shape.heads - register * V::LANES);
                    with_rows!(V, V::LANES / 2, ROWS => if const { ROWS == V::LANES / 2 } {
                        mix::<V, ROWS>(scores, values, keys.len(), heads, &shares, mixed);
                    });
                },
            );
        }
    }
}

/// Copies the first `rank` values of each of `keys` to the start of each span of `values`.
#[inline(always)]
fn pack_values<V: Vector>(keys: &[*const u32], rank: usize, values: &mut [f32]) {
    let low_half = V::splat(f32::from_bits(!HIGH_HALF));
    for (word, keys) in keys.chunks(word_values::<V>()).enumerate() {
        // An odd last key is paired with itself, and the copy gets a weight of zero.
        let (first, second) = (keys[0].cast::<f32>(), keys[keys.len() - 1].cast::<f32>());
        for span in 0..rank / (2 * V::LANES) {
            let to = &mut values[span * span_stride::<V>() + word * 2 * V::LANES..][..2 * V::LANES];
            // SAFETY: a key starts with its values.
            let (first, second) =
                unsafe { (V::load(first.add(span * V::LANES)), V::load(second.add(span * V::LANES))) };
            let (mut even, mut odd) = (first.high_bf16(), first.low_bf16());
            if V::HAS_PAIRS {
                (even, odd) = (even.or(second.shift(-16)), odd.or(second.and(low_half)));
            }
            even.write(to);
            odd.write(&mut to[V::LANES..]);
        }
    }
}

/// Turns the scores of `keys` keys into words of weights, and returns each head's highest score and sum of weights.
#[inline(always)]
fn weigh<V: Vector>(scores: &mut [f32], keys: usize) -> (V, V) {
    let (mut max, mut sum) = (V::splat(f32::NEG_INFINITY), V::splat(0.0));
    for scores in scores[..keys * V::LANES].chunks_exact(V::LANES) {
        max = V::read(scores).greater(max);
    }
    for scores in scores[..keys * V::LANES].chunks_exact_mut(V::LANES) {
        (V::read(scores) - max).exp2().write(scores);
    }
    for weight in &mut scores[..keys * V::LANES] {
        *weight = crate::reference::operand(*weight);
    }
    for key in (0..keys).step_by(word_values::<V>()) {
        let first = V::read(&scores[key * V::LANES..]);
        sum = sum + first;
        if V::HAS_PAIRS {
            let second = if key + 1 < keys { V::read(&scores[(key + 1) * V::LANES..]) } else { V::splat(0.0) };
            sum = sum + second;
            first.or(second.shift(-16)).write(&mut scores[key / 2 * V::LANES..]);
        }
    }
    (max, sum)
}

/// Merges the sums of `values` by `weights` into a state's `mixed`, for `ROWS` of its `heads` at a time.
#[inline(always)]
fn mix<V: Vector, const ROWS: usize>(
    weights: &[f32],
    values: &[f32],
    keys: usize,
    heads: usize,
    shares: &Shares,
    mixed: &mut [f32],
) {
    let spans = values.chunks_exact(span_stride::<V>()).zip(mixed.chunks_exact_mut(2 * V::LANES * V::LANES));
    for (values, mixed) in spans {
        for first in (0..heads).step_by(ROWS) {
            let weights = Words { first: weights[first..].as_ptr(), across: 1, along: V::LANES };
            let values = Words { first: values.as_ptr(), across: V::LANES, along: 2 * V::LANES };
            // SAFETY: both have room for a block.
            let sums = unsafe { multiply::<V, ROWS, 2>(weights, values, keys.div_ceil(word_values::<V>())) };
            let mixed = &mut mixed[first * 2 * V::LANES..][..ROWS * 2 * V::LANES];
            for (row, &[even, odd]) in sums.iter().enumerate() {
                shares.add(first + row, even, &mut mixed[2 * row * V::LANES..]);
                shares.add(first + row, odd, &mut mixed[(2 * row + 1) * V::LANES..]);
            }
        }
    }
}

/// Each head's factors on a state and on the block that is merged into it.
struct Shares {
    old: [f32; BLOCK],
    block: [f32; BLOCK],
    /// Whether the state counts as empty, whatever it holds.
    is_first: bool,
}

impl Shares {
    /// Merges a block's maxima and sums into `state`. It also returns the state's mix, which is yet to be merged.
    #[inline(always)]
    fn merge<V: Vector>(state: &mut [f32], block_max: V, block_sum: V, is_first: bool) -> (Self, &mut [f32]) {
        let (header, mixed) = state.split_at_mut(2 * V::LANES);
        let (old_max, old_sum) = match is_first {
            true => (V::splat(f32::NEG_INFINITY), V::splat(0.0)),
            false => (V::read(header), V::read(&header[V::LANES..])),
        };
        let max = old_max.greater(block_max);
        let (old, block) = ((old_max - max).exp2(), (block_max - max).exp2());
        max.write(header);
        block_sum.mul_add(block, old_sum * old).write(&mut header[V::LANES..]);
        let mut shares = Self { old: [0.0; _], block: [0.0; _], is_first };
        old.write(&mut shares.old);
        block.write(&mut shares.block);
        (shares, mixed)
    }

    /// Merges a register of a block's mix for `head` into the start of `total`.
    #[inline(always)]
    fn add<V: Vector>(&self, head: usize, mixed: V, total: &mut [f32]) {
        let old = if self.is_first { V::splat(0.0) } else { V::read(total) * V::splat(self.old[head % BLOCK]) };
        mixed.mul_add(V::splat(self.block[head % BLOCK]), old).write(total);
    }
}

/// Merges the state of one block into `total`. A state that started afresh has its one block's sums unchanged, so this
/// gives the bits of merging the block directly.
#[inline(always)]
pub fn merge_states<V: Vector>(total: &mut [f32], block: &[f32], is_first: bool) {
    let (shares, total) = Shares::merge(total, V::read(block), V::read(&block[V::LANES..]), is_first);
    let registers = total.chunks_exact_mut(V::LANES).zip(block[2 * V::LANES..].chunks_exact(V::LANES));
    for (index, (total, mixed)) in registers.enumerate() {
        shares.add(index / 2 % V::LANES, V::read(mixed), total);
    }
}

/// Writes the result of each of the first heads of `state` to `output`, which has `rank` values for each.
#[inline(always)]
pub fn finish<V: Vector>(state: &[f32], rank: usize, output: &mut [f32]) {
    for (head, output) in output.chunks_exact_mut(rank).enumerate() {
        let scale = V::splat(1.0 / state[V::LANES + head]);
        for (span, output) in output.chunks_exact_mut(2 * V::LANES).enumerate() {
            let (mixed, mut halves) = (&state[(1 + span * V::LANES + head) * 2 * V::LANES..], [[0.0; BLOCK]; 2]);
            (V::read(mixed) * scale).write(&mut halves[0]);
            (V::read(&mixed[V::LANES..]) * scale).write(&mut halves[1]);
            for lane in 0..V::LANES {
                (output[2 * lane], output[2 * lane + 1]) = (halves[0][lane], halves[1][lane]);
            }
        }
    }
}
