//! Turns a block's scores into weights.

use std::ops::Range;

use super::block::{PartialAttention, Scores, TileView};
use crate::cpu::vector::Vector;
use crate::reference::{KEY_BLOCK, SUM_LANES, WEIGHT_POLYNOMIAL, WEIGHT_RANGE, WEIGHT_ROUNDER};

impl TileView<'_> {
    /// Turns the `scores` of `keys` into weights, which are zero where a query does not see. It sets the maximum and the
    /// sum in each of `partials`. If `PAIRED`, the weights are left as [`paired`] gives them.
    pub fn weigh<V: Vector, const PAIRED: bool>(
        &self,
        keys: &Range<usize>,
        scores: &mut [Scores],
        partials: &mut [PartialAttention],
    ) {
        V::compiled(
            #[inline(always)]
            || {
                let (start, end) = (keys.start / SUM_LANES * SUM_LANES, keys.end.next_multiple_of(SUM_LANES));
                let columns = start % KEY_BLOCK..start % KEY_BLOCK + end - start;
                for (scores, seen) in scores[..self.queries].iter_mut().zip(&self.seen) {
                    let scores = &mut scores.0[columns.clone()];
                    hide::<V>(scores, 0..seen.start.clamp(start, end) - start);
                    hide::<V>(scores, seen.end.clamp(start, end) - start..end - start);
                }
                // One weight is a long chain of operations, so those of several queries are interleaved.
                let mut done = 0;
                while done < self.queries {
                    let (scores, partials) = (&mut scores[done..], &mut partials[done..]);
                    done += match self.queries - done {
                        6.. if V::ROWS > 6 => weigh_rows::<V, 6, PAIRED>(scores, columns.clone(), partials),
                        3.. => weigh_rows::<V, 3, PAIRED>(scores, columns.clone(), partials),
                        _ => weigh_rows::<V, 1, PAIRED>(scores, columns.clone(), partials),
                    };
                }
            },
        );
    }
}

/// Sets the `columns` of `scores`, which is whole registers, to negative infinity.
#[inline(always)]
fn hide<V: Vector>(scores: &mut [f32], columns: Range<usize>) {
    /// A register's window on this is negative infinity in its first lanes.
    const FIRST: [[f32; SUM_LANES]; 2] = [[f32::NEG_INFINITY; _], [f32::INFINITY; _]];
    /// And on this, in its last lanes.
    const LAST: [[f32; SUM_LANES]; 2] = [FIRST[1], FIRST[0]];
    if columns.is_empty() {
        return;
    }
    for at in (columns.start / V::LANES * V::LANES..columns.end).step_by(V::LANES) {
        let before_end = V::read(&FIRST.as_flattened()[SUM_LANES.saturating_sub(columns.end - at)..]);
        let from_start = V::read(&LAST.as_flattened()[SUM_LANES - columns.start.saturating_sub(at)..]);
        // NaN stays NaN, which is never the maximum and weighs nothing.
        before_end.greater(from_start).lesser(V::read(&scores[at..])).write(&mut scores[at..]);
    }
}

/// Weighs the `columns` of the first `ROWS` of `scores`, and returns `ROWS`.
#[inline(always)]
fn weigh_rows<V: Vector, const ROWS: usize, const PAIRED: bool>(
    scores: &mut [Scores],
    columns: Range<usize>,
    partials: &mut [PartialAttention],
) -> usize {
    let (scores, partials) = (&mut scores[..ROWS], &mut partials[..ROWS]);
    let groups = columns.start / SUM_LANES..columns.end.min(KEY_BLOCK) / SUM_LANES;
    let mut maxima = [V::splat(f32::NEG_INFINITY); ROWS];
    for group in groups.clone() {
        for lane in (0..SUM_LANES).step_by(V::LANES) {
            for (max, scores) in maxima.iter_mut().zip(&*scores) {
                *max = V::read(&scores.0[group * SUM_LANES + lane..]).greater(*max);
            }
        }
    }
    for (max, partial) in maxima.iter_mut().zip(&mut *partials) {
        partial.max = max.fold(V::greater);
        *max = V::splat(partial.max);
    }
    let mut totals = [V::splat(0.0); ROWS];
    for lane in (0..SUM_LANES).step_by(V::LANES) {
        let mut sums = [V::splat(0.0); ROWS];
        for group in groups.clone() {
            let (at, mut weights) = (group * SUM_LANES + lane, maxima);
            for (weight, scores) in weights.iter_mut().zip(&*scores) {
                *weight = V::read(&scores.0[at..]) - *weight;
            }
            softmax_weights(&mut weights);
            for ((sum, weight), scores) in sums.iter_mut().zip(weights).zip(&mut *scores) {
                *sum = *sum + weight;
                if PAIRED { paired(weight) } else { weight }.write(&mut scores.0[at..]);
            }
        }
        for (total, sum) in totals.iter_mut().zip(sums) {
            *total = if lane == 0 { sum } else { *total + sum };
        }
    }
    for (total, partial) in totals.into_iter().zip(partials) {
        partial.sum = total.fold(V::add);
    }
    ROWS
}

/// [`crate::reference::softmax_weight`] of each lane.
#[inline(always)]
fn softmax_weights<V: Vector, const COUNT: usize>(values: &mut [V; COUNT]) {
    let (mut rounded, mut powers) = (*values, [V::splat(WEIGHT_POLYNOMIAL[0]); COUNT]);
    for (x, rounded) in values.iter_mut().zip(&mut rounded) {
        *x = x.greater(V::splat(-WEIGHT_RANGE));
        *rounded = *x + V::splat(WEIGHT_ROUNDER);
    }
    for (x, &rounded) in values.iter_mut().zip(&rounded) {
        *x = *x - (rounded - V::splat(WEIGHT_ROUNDER));
    }
    for &coefficient in &WEIGHT_POLYNOMIAL[1..] {
        for (power, &fraction) in powers.iter_mut().zip(&*values) {
            *power = power.mul_add(fraction, V::splat(coefficient));
        }
    }
    for index in 0..COUNT {
        values[index] = (powers[index] * rounded[index].shift(f32::MANTISSA_DIGITS as i32 - 1)).high_bf16();
    }
}

/// Makes each even lane of `operands` a pair with the next lane, for [`Vector::dot_pairs`].
#[inline(always)]
pub fn paired<V: Vector>(operands: V) -> V {
    operands.or(operands.exchange(1).shift(-16))
}
