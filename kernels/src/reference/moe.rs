//! Routing among experts, and the order in which their results are added.

use std::cmp::Reverse;
use std::f32::consts::LOG2_E;

use baton_program::{Route, Scoring};

use super::arithmetic::{exp2, sigmoid};
use super::sample::{clean, rank};

/// Keeps a sum of sigmoid scores above zero.
const LEAST_TOTAL: f32 = 1e-20;

/// Fills one row of `routes` from that row's `logits`. `vectors` are the program's. Every CPU path calls this.
pub fn route(op: &Route, vectors: &[Vec<f32>], logits: &[f32], routes: &mut [f32]) {
    let &Route { experts, top_k, .. } = op;
    let at = |vector: Option<baton_program::VectorId>, expert: usize| vector.map(|vector| vectors[vector.0][expert]);
    let biased = |expert: usize| clean(at(op.logit_bias, expert).map_or(logits[expert], |bias| logits[expert] + bias));
    let values: Vec<f32> = match op.scoring {
        Scoring::Softmax => (0..experts).map(biased).collect(),
        Scoring::Sigmoid => (0..experts).map(biased).map(sigmoid).collect(),
    };
    let merits: Vec<f32> =
        (0..experts).map(|expert| values[expert] + at(op.choice_bias, expert).unwrap_or(0.0)).collect();

    let in_group = experts / op.groups;
    let group_merit =
        |group: usize| best(&merits, group * in_group..(group + 1) * in_group, 2).map(|at| merits[at]).sum();
    let chosen = if op.kept_groups < op.groups {
        let groups = best(&Vec::from_iter((0..op.groups).map(group_merit)), 0..op.groups, op.kept_groups);
        best(&merits, groups.flat_map(|group| group * in_group..(group + 1) * in_group), top_k)
    } else {
        best(&merits, 0..experts, top_k)
    };

    let highest = values.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let score = |expert: usize| match op.scoring {
        Scoring::Softmax => exp2((values[expert] - highest) * LOG2_E),
        Scoring::Sigmoid => values[expert],
    };
    let total = match (op.renormalize, op.scoring) {
        (true, _) => chosen.clone().fold(0.0, |total, expert| total + score(expert)) + LEAST_TOTAL,
        (false, Scoring::Softmax) => (0..experts).fold(0.0, |total, expert| total + score(expert)) + LEAST_TOTAL,
        (false, Scoring::Sigmoid) => 1.0,
    };
    for (slot, expert) in chosen.enumerate() {
        routes[slot] = expert as f32;
        routes[top_k + slot] = score(expert) / total * op.scale * at(op.expert_scales, expert).unwrap_or(1.0);
    }
    routes[2 * top_k] = if op.has_shared_gate { sigmoid(logits[experts]) } else { 1.0 };
}

/// The `count` of `candidates` that have the highest `merits`, in ascending order. Ties go to the lowest.
fn best(merits: &[f32], candidates: impl Iterator<Item = usize>, count: usize) -> std::vec::IntoIter<usize> {
    let mut ranks: Vec<_> = candidates.map(|at| Reverse(rank(clean(merits[at]), at as u32))).collect();
    ranks.select_nth_unstable(count - 1);
    let mut kept: Vec<_> = ranks[..count].iter().map(|&Reverse(rank)| !(rank as u32) as usize).collect();
    kept.sort_unstable();
    kept.into_iter()
}

/// Adds one expert's `result`, with its `bias` if it has one, to the mixture.
#[inline(always)]
pub fn add_expert(mixture: &mut [f32], result: &[f32], bias: Option<&[f32]>, weight: f32) {
    match bias {
        Some(bias) => {
            for ((sum, result), bias) in mixture.iter_mut().zip(result).zip(bias) {
                *sum = (result + bias).mul_add(weight, *sum);
            }
        }
        None => {
            for (sum, result) in mixture.iter_mut().zip(result) {
                *sum = result.mul_add(weight, *sum);
            }
        }
    }
}

/// Fills a token's `row` in a tile of routes with its `experts`, as [`route`] gave them, and then with zeros.
pub fn store_routes(experts: &[f32], row: &mut [u8]) {
    row.fill(0);
    row.as_chunks_mut().0.iter_mut().zip(experts).for_each(|(id, &expert)| *id = (expert as u16).to_le_bytes());
}
