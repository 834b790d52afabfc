//! The sampler's definition does what its settings say, and the back end follows it on any logits.

use std::sync::Arc;

use baton_batch::{Chunk, Input, LogitAdjustment, LogitsRequest, NextToken, SamplingParams};
use baton_kernels::Backend;
use baton_kernels::reference::sample;
use baton_request::{MAX_ASKED_TOKENS, Scored};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::common::{Model, Rig, random_mask};
use crate::rig::{on_cpu, paths};

pub const UNFILTERED: SamplingParams = SamplingParams {
    temperature: 1.0,
    top_k: 0,
    top_p: 1.0,
    min_p: 0.0,
    seed: 7,
    sample: 0,
    adjustments: Vec::new(),
    allowed: None,
};
const ODDS: [f32; 5] = [0.1, 0.4, 0.05, 0.3, 0.15];
const BAN: f32 = f32::NEG_INFINITY;

fn sampled_id(logits: &[f32], params: SamplingParams, position: u32) -> usize {
    sample::sample_and_score(
        logits,
        &LogitsRequest { row: 0, next_token: NextToken::Sampled(params), logprobs: None, token_ids: None },
        position,
    )
    .id as usize
}

/// `sample_at` gives 10,000 tokens in the proportions of `expected`, to within four standard deviations.
#[track_caller]
fn assert_odds(expected: [f32; 5], sample_at: impl Fn(u32) -> usize) {
    let mut counts = [0.0_f32; 5];
    (0..10_000).for_each(|index| counts[sample_at(index)] += 1.0);
    for (count, weight) in counts.into_iter().zip(expected) {
        let odds = weight / expected.iter().sum::<f32>();
        assert!((count - 1e4 * odds).abs() <= 4.0 * (1e4 * odds * (1.0 - odds)).sqrt(), "{counts:?} for {expected:?}");
    }
}

#[test]
fn sampled_tokens_follow_the_softmax_across_positions_seeds_and_samples() {
    let logits = ODDS.map(f32::ln);
    assert_odds(ODDS, |position| sampled_id(&logits, UNFILTERED, position));
    assert_odds(ODDS, |seed| sampled_id(&logits, SamplingParams { seed: seed.into(), ..UNFILTERED }, 0));
    assert_odds(ODDS, |sample| sampled_id(&logits, SamplingParams { sample, ..UNFILTERED }, 0));
}

#[test]
fn filters_apply_in_order_and_keep_what_they_say() {
    let adjustment = |token, penalty, add| vec![LogitAdjustment { token, penalty, add }];
    let cases = [
        (SamplingParams { temperature: 0.5, ..UNFILTERED }, ODDS.map(|odds| odds * odds)),
        (SamplingParams { temperature: 1e-30, ..UNFILTERED }, [0.0, 1.0, 0.0, 0.0, 0.0]),
        (
            SamplingParams { temperature: 1e30, adjustments: adjustment(1, 1.0, BAN), ..UNFILTERED },
            [1.0, 0.0, 1.0, 1.0, 1.0],
        ),
        (SamplingParams { top_k: 3, ..UNFILTERED }, [0.0, 0.4, 0.0, 0.3, 0.15]),
        (SamplingParams { top_p: 0.8, ..UNFILTERED }, [0.0, 0.4, 0.0, 0.3, 0.15]),
        (SamplingParams { top_k: 3, top_p: 0.8, ..UNFILTERED }, [0.0, 0.4, 0.0, 0.3, 0.0]),
        (SamplingParams { top_p: 1e-9, ..UNFILTERED }, [0.0, 1.0, 0.0, 0.0, 0.0]),
        (SamplingParams { min_p: 0.2, ..UNFILTERED }, [0.1, 0.4, 0.0, 0.3, 0.15]),
        (SamplingParams { adjustments: adjustment(1, 2.0, 0.0), ..UNFILTERED }, [0.1, 0.16, 0.05, 0.3, 0.15]),
    ];
    for (params, expected) in cases {
        assert_odds(expected, |position| sampled_id(&ODDS.map(f32::ln), params.clone(), position));
    }
}

#[test]
fn ties_go_to_the_lowest_id() {
    let logits = [-1.0, -0.0, 0.0, f32::NAN, 0.0];
    assert_eq!(sampled_id(&logits, SamplingParams { temperature: 0.0, ..UNFILTERED }, 0), 1);
    assert_odds([0.0, 1.0, 1.0, 0.0, 0.0], |position| {
        sampled_id(&logits, SamplingParams { top_k: 2, ..UNFILTERED }, position)
    });
}

#[test]
fn logprobs_ignore_the_sampling_parameters() {
    let params = SamplingParams {
        temperature: 0.3,
        top_k: 1,
        adjustments: vec![LogitAdjustment { token: 2, penalty: 1.0, add: 50.0 }],
        ..UNFILTERED
    };
    let score = |next_token| {
        sample::sample_and_score(
            &ODDS.map(f32::ln),
            &LogitsRequest { row: 0, next_token, logprobs: Some(2), token_ids: None },
            0,
        )
    };
    assert_eq!(score(NextToken::Sampled(params)), score(NextToken::Given(2)));
}

fn random_request(rng: &mut SmallRng, vocab: u32) -> LogitsRequest {
    let adjusted = *[0.0, 0.0, 0.01, 1.0].choose(rng).unwrap();
    let add = *[BAN, 3.0, -100.0].choose(rng).unwrap();
    let params = SamplingParams {
        temperature: *[0.0, 1e-45, 1e-30, 0.7, 1.0, 1.0, 4.0, 1e30, f32::MAX].choose(rng).unwrap(),
        top_k: *[0, 0, 0, 1, 5, 40, vocab, u32::MAX].choose(rng).unwrap(),
        top_p: *[1.0, 1.0, 1e-9, 0.5, 0.9, 0.999_999].choose(rng).unwrap(),
        min_p: *[0.0, 0.0, 0.05, 1.0].choose(rng).unwrap(),
        seed: rng.random(),
        sample: rng.random(),
        allowed: random_mask(rng, vocab),
        adjustments: (0..vocab)
            .filter(|_| rng.random_bool(adjusted))
            .map(|token| LogitAdjustment { token, penalty: 1.3, add })
            .collect(),
    };
    let next_token =
        if rng.random_bool(0.1) { NextToken::Given(rng.random_range(0..vocab)) } else { NextToken::Sampled(params) };
    LogitsRequest {
        row: 0,
        next_token,
        logprobs: *[None, Some(0), Some(3), Some(128)].choose(rng).unwrap(),
        token_ids: [0, 1, 40, MAX_ASKED_TOKENS]
            .get(rng.random_range(0..8))
            .map(|&count| (0..count).map(|_| rng.random_range(0..vocab)).collect()),
    }
}

/// Serves each request from the logits of a sequence that is the one token 0. A page must hold one token.
fn serve_each(mut rig: Rig<impl Backend>, requests: &[LogitsRequest]) -> Vec<Scored> {
    let chunk = |(at, request): (usize, &LogitsRequest)| Chunk {
        pages: Arc::new(rig.page(0, at).into_iter().map(|page| vec![page]).collect()),
        ..rig.chunk(0, 0, Input::Known(vec![0]), vec![request.clone()])
    };
    rig.run(requests.iter().enumerate().map(chunk).collect())
}

#[test]
fn every_path_samples_as_the_reference_does_and_stays_in_range_on_any_logits() {
    const VOCAB: u32 = 1003;
    type Table = fn(&mut SmallRng) -> f32;
    // Weights must be finite, so a large norm makes the logits overflow: some to infinity, and in the last case all to NaN.
    let tables: [(f32, Table); 7] = [
        (1.0, |rng| rng.random_range(-0.1..0.1)),
        (1.0, |rng| rng.random_range(-8.0..8.0)),
        (1.0, |rng| f32::from(rng.random_range(-1_i8..=1))),
        (8.0, |rng| *[1e38, -1e38, 3e37, 1.0, -2.0].choose(rng).unwrap()),
        (3e38, |rng| f32::from(rng.random_range(-1_i8..=1))),
        (1.0, |_| 0.0),
        (3e38, |_| 0.0),
    ];
    let mut rng = SmallRng::seed_from_u64(3);
    for (norm, table) in tables {
        // The table is also the head, so it shapes the logits. Token 0 is the input, and is kept ordinary.
        let values = [1.0, -0.5].into_iter().chain((2..2 * VOCAB).map(|_| table(&mut rng))).collect();
        let model = Model::plain([2, 8, 1, 1, 32, VOCAB as usize]).with_tensor("model.embed_tokens.weight", values);
        let model = model.with_tensor("model.norm.weight", vec![norm; 2]);
        let logits_requests: Vec<_> = (0..300).map(|_| random_request(&mut rng, VOCAB)).collect();
        let reference = Rig::reference(&model.clone().with_capacity(|capacity| capacity.page_tokens = 1));
        let expected = serve_each(reference, &logits_requests);
        for scored in &expected {
            assert!(scored.id < VOCAB && scored.logprob.is_none_or(f32::is_finite));
            assert!(scored.top.iter().all(|top| top.id < VOCAB && top.logprob.is_finite()));
            assert!(scored.asked.iter().all(|logprob| logprob.is_finite()));
        }
        for (scored, request) in expected.iter().zip(&logits_requests) {
            let asked = request.token_ids.as_deref().filter(|_| request.logprobs.is_some()).unwrap_or_default();
            assert_eq!(scored.asked.len(), asked.len());
            for (&id, &logprob) in asked.iter().zip(&scored.asked) {
                assert!(scored.top.iter().all(|top| top.id != id || top.logprob == logprob));
                assert!(scored.id != id || scored.logprob == Some(logprob));
            }
        }
        for isa in paths() {
            let found = serve_each(on_cpu(&model, isa, 2, 1), &logits_requests);
            assert_eq!(found.len(), logits_requests.len());
            for ((found, expected), request) in found.iter().zip(&expected).zip(&logits_requests) {
                assert_eq!(found, expected, "{isa}, {request:?}");
            }
        }
    }
}

#[test]
fn a_row_with_no_usable_logit_gives_the_first_token_and_finite_logprobs() {
    for logit in [f32::NAN, BAN] {
        let scored = sample::sample_and_score(
            &[logit; 3],
            &LogitsRequest { row: 0, next_token: NextToken::Sampled(UNFILTERED), logprobs: Some(1), token_ids: None },
            0,
        );
        assert_eq!((scored.id, scored.logprob, scored.top[0].logprob), (0, Some(f32::MIN), f32::MIN));
    }
}
