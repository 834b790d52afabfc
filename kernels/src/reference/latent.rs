//! The order of every sum in latent attention and in its indexer, as plain scalar code.

use std::f32::consts::LOG2_E;

use super::arithmetic::{SUM_LANES, chain, exp2, fold_lanes, operand};

/// Latent attention takes the tokens that a query attends to in blocks of this many, from the first.
pub const LATENT_BLOCK: usize = 192;

/// Attention of one query over `keys`, which ascend by position. The first `rank` values of a key are also its value.
pub fn attend_latents(query: &[f32], scale: f32, keys: &[Vec<f32>], rank: usize) -> Vec<f32> {
    let query: Vec<f32> = query.iter().map(|x| operand(x * (scale * LOG2_E))).collect();
    let (mut max, mut sum, mut mixed) = (f32::NEG_INFINITY, 0.0, vec![0.0; rank]);
    for block in keys.chunks(LATENT_BLOCK) {
        let scores: Vec<f32> = block.iter().map(|key| chain(&query, key)).collect();
        let block_max = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let weights: Vec<f32> = scores.iter().map(|score| operand(exp2(score - block_max))).collect();
        let new_max = max.max(block_max);
        let (old_share, block_share) = (exp2(max - new_max), exp2(block_max - new_max));
        max = new_max;
        sum = weights.iter().fold(0f32, |sum, weight| sum + weight).mul_add(block_share, sum * old_share);
        for (column, mixed) in mixed.iter_mut().enumerate() {
            let values: Vec<f32> = block.iter().map(|key| key[column]).collect();
            *mixed = chain(&weights, &values).mul_add(block_share, *mixed * old_share);
        }
    }
    mixed.iter().map(|mixed| mixed * (1.0 / sum)).collect()
}

/// Subtracts the mean of `values` from each, as a layer norm does first.
#[inline(always)]
pub fn center(values: &mut [f32]) {
    let mut sums = [0.0; SUM_LANES];
    values.iter().enumerate().for_each(|(index, x)| sums[index % SUM_LANES] += x);
    let mean = fold_lanes(sums) / values.len() as f32;
    values.iter_mut().for_each(|x| *x -= mean);
}

/// The key of a pool. Each of its `tokens` is a key and then as many gates, and `bias` has a value for each gate.
#[inline(always)]
pub fn pool_keys(tokens: &[Vec<f32>], bias: &[f32]) -> Vec<f32> {
    let dim = tokens[0].len() / 2;
    let mix = |column: usize| {
        let gate = |token: usize| tokens[token][dim + column] + bias[token * dim + column];
        let max = (0..tokens.len()).map(gate).fold(f32::NEG_INFINITY, f32::max);
        let (mixed, sum) = (0..tokens.len()).fold((0.0, 0.0), |(mixed, sum), token| {
            let weight = exp2((gate(token) - max) * LOG2_E);
            (weight.mul_add(tokens[token][column], mixed), sum + weight)
        });
        mixed / sum
    };
    (0..dim).map(mix).collect()
}

/// The indexer's score of `key`, from a query and a weight for each head. Positive factors are left out, since they
/// change no rank.
pub fn index_score(queries: &[f32], weights: &[f32], key: &[f32]) -> f32 {
    let mut sums = [0.0; SUM_LANES];
    for (head, (query, weight)) in queries.chunks(key.len()).zip(weights).enumerate() {
        let product = chain(&Vec::from_iter(query.iter().map(|&x| operand(x))), key);
        sums[head % SUM_LANES] = weight.mul_add(if product > 0.0 { product } else { 0.0 }, sums[head % SUM_LANES]);
    }
    fold_lanes(sums)
}

/// An integer that orders as `score` does. Both zeros are equal, and NaN is below every number.
#[inline(always)]
pub fn score_order(score: f32) -> u32 {
    let bits = (score + 0.0).to_bits();
    match bits >> 31 {
        _ if score.is_nan() => 0,
        0 => bits | 1 << 31,
        _ => !bits,
    }
}

/// The positions that a row attends to, of its `tokens`, given a score for each finished pool.
pub fn select_tokens(scores: &[f32], top_k: usize, pool: usize, tokens: usize) -> Vec<usize> {
    let mut pools: Vec<usize> = (0..scores.len()).collect();
    pools.sort_by_key(|&index| (std::cmp::Reverse(score_order(scores[index])), index));
    pools.truncate(top_k);
    pools.sort();
    pools.iter().flat_map(|index| index * pool..(index + 1) * pool).chain(scores.len() * pool..tokens).collect()
}
