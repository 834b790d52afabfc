//! The reference is close to the same formulas in f64.

use baton_batch::{LogitsRequest, NextToken};
use baton_kernels::reference::{self, sample};
use baton_program::Activation;
use half::bf16;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

fn random(len: usize, limit: f32, seed: u64) -> Vec<f32> {
    let mut rng = SmallRng::seed_from_u64(seed);
    (0..len).map(|_| rng.random_range(-limit..limit)).collect()
}

fn exact_dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

#[track_caller]
fn assert_close(found: f32, exact: f64, tolerance: f64) {
    assert!((f64::from(found) - exact).abs() <= tolerance, "{found} is not within {tolerance} of {exact}");
}

#[test]
fn exp2_is_within_three_places_and_has_exact_ends() {
    for x in random(100_000, 125.0, 0) {
        let exact = f64::from(x).exp2();
        assert_close(reference::exp2(x), exact, 3.0 * f64::from(f32::EPSILON) * f64::from(x).floor().exp2());
    }
    assert_eq!([0.0, -126.6, f32::NEG_INFINITY, f32::NAN].map(reference::exp2), [1.0, 0.0, 0.0, 0.0]);
    assert!(reference::exp2(f32::INFINITY).is_finite());
}

#[test]
fn a_softmax_weight_is_an_unbiased_operand_within_one_place_and_has_exact_ends() {
    let mut bias = 0.0;
    for x in random(100_000, 48.0, 9).into_iter().map(|x| -x.abs()) {
        let (weight, exact) = (reference::softmax_weight(x), f64::from(x).exp2());
        assert_close(weight, exact, f64::from(bf16::EPSILON) * f64::from(x).floor().exp2());
        assert_eq!(reference::operand(weight), weight);
        bias += (f64::from(weight) / exact - 1.0) / 100_000.0;
    }
    assert!(bias.abs() < 1e-4, "{bias}");
    assert_eq!([0.0, -48.6, f32::NEG_INFINITY, f32::NAN].map(reference::softmax_weight), [1.0, 0.0, 0.0, 0.0]);
}

#[test]
fn dot_norm_and_silu_are_close() {
    let (row, weight) = (random(1001, 3.0, 1), random(1001, 1.0, 2));
    assert_close(reference::product(&row, &weight), exact_dot(&row, &weight), 1e-4);
    let rms = (exact_dot(&row, &row) / 1001.0 + 0.25).sqrt();
    for (index, normed) in reference::norm(&row, &weight, 0.25).into_iter().enumerate() {
        assert_close(normed, f64::from(row[index]) / rms * f64::from(weight[index]), 1e-6);
    }
    for gate in random(1000, 12.0, 3).into_iter().chain([-1000.0, 1000.0]) {
        let exact = f64::from(gate) / (1.0 + f64::from(-gate).exp()) * 0.5;
        assert_close(reference::gated(Activation::Silu, gate, 0.5), exact, 2e-6);
    }
}

#[test]
fn gelu_is_close_to_its_tanh_form() {
    for gate in random(1000, 8.0, 8).into_iter().chain([0.0, -1000.0, 1000.0]) {
        let x = f64::from(gate);
        let exact = 0.5 * x * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh());
        assert_close(reference::gated(Activation::GeluTanh, gate, 0.5), exact * 0.5, 1e-6);
    }
}

#[test]
fn rope_turns_each_pair_by_its_angle() {
    let (before, frequencies) = (random(6, 1.0, 4), [1.0, 0.25, 0.0078125]);
    let mut after = before.clone();
    let rope = baton_program::Rope { frequencies: frequencies.into(), scale: 1.0, is_interleaved: false };
    reference::rope(&mut after, 100_001, &rope);
    for (pair, frequency) in frequencies.into_iter().enumerate() {
        let (sin, cos) = (100_001.0 * f64::from(frequency)).sin_cos();
        let (x, y) = (f64::from(before[pair]), f64::from(before[pair + 3]));
        assert_close(after[pair], x * cos - y * sin, 3e-7);
        assert_close(after[pair + 3], y * cos + x * sin, 3e-7);
    }
}

#[test]
fn cached_values_are_the_nearest_finite_bf16() {
    let ties = [0x3f80_8000, 0x3f81_8000].map(f32::from_bits);
    for x in random(10_000, 100.0, 5).into_iter().chain(ties) {
        assert_eq!(reference::cached(x), bf16::from_f32(x));
    }
    assert_eq!([f32::MAX, f32::NEG_INFINITY, f32::NAN].map(reference::cached), [bf16::MAX, bf16::MIN, bf16::ZERO]);
}

#[test]
fn attention_over_several_blocks_is_close_to_one_softmax() {
    let query = random(32, 3.0, 6);
    let [keys, values] =
        [1000, 2000].map(|seed| (seed..seed + 700).map(|seed| random(32, 2.0, seed)).collect::<Vec<_>>());
    let scaled: Vec<f32> =
        query.iter().map(|x| bf16::from_f32(x * (0.25 * std::f32::consts::LOG2_E)).to_f32()).collect();
    // A weight is rounded beside the highest score of its block, and the keys start at position 100.
    let scores: Vec<f32> = keys.iter().map(|key| reference::chain(&scaled, key)).collect();
    let mut weights = Vec::new();
    for block in [&scores[..156], &scores[156..412], &scores[412..668], &scores[668..]] {
        let max = block.iter().copied().fold(f32::MIN, f32::max);
        weights.extend(
            block.iter().map(|score| f64::from(reference::softmax_weight(score - max)) * f64::from(max).exp2()),
        );
    }
    let exact: Vec<f64> = keys.iter().map(|key| exact_dot(&scaled, key).exp2()).collect();
    for (index, found) in reference::attend(&query, 0.25, None, 100, &keys, &values).into_iter().enumerate() {
        for (weights, tolerance) in [(&weights, 5e-6), (&exact, 2e-3)] {
            let mixed: f64 = weights.iter().zip(&values).map(|(weight, value)| weight * f64::from(value[index])).sum();
            assert_close(found, mixed / weights.iter().sum::<f64>(), tolerance);
        }
    }
}

#[test]
fn logprobs_are_close_to_log_softmax() {
    let logits = random(50_000, 15.0, 7);
    let log_total = logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
    let scored = sample::sample_and_score(
        &logits,
        &LogitsRequest { row: 0, next_token: NextToken::Given(9), logprobs: Some(50_000), token_ids: None },
        0,
    );
    assert_close(scored.logprob.unwrap(), f64::from(logits[9]) - log_total, 4e-6);
    assert!(scored.top.len() == 50_000 && scored.top.is_sorted_by(|a, b| a.logprob >= b.logprob));
    for top in scored.top {
        assert_close(top.logprob, f64::from(logits[top.id as usize]) - log_total, 4e-6);
    }
}
