//! Sampling against its definition, from the very logits that the device had.

use baton_batch::{LogitAdjustment, LogitsRequest, NextToken, SamplingParams};
use baton_kernels::Backend;
use baton_kernels::cuda::Cuda;
use baton_kernels::reference;
use baton_program::Op;
use baton_request::MAX_ASKED_TOKENS;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::common::{self, Model, Rig};
use crate::rig::{self, EAGER, assert_close, on_gpu};

/// A rig whose steps only sample, from the logits that `head` makes of the buffer `normed`.
fn sampler(hidden: usize, head: &[f32], max_rows: usize) -> Rig<Cuda> {
    let model = Model::plain([hidden, 8, 1, 1, 32, head.len() / hidden]).with_capacity(|it| it.max_rows = max_rows);
    let mut rig = on_gpu(&model.with_tensor("model.embed_tokens.weight", head.to_vec()), EAGER);
    rig.select(|op| matches!(op, Op::Sample { .. }));
    rig
}

fn random_request(rng: &mut SmallRng, row: u32, vocab: u32) -> LogitsRequest {
    let adjusted = *[0.0, 0.0, 0.1, 1.0].choose(rng).unwrap();
    let adds: &[f32] = if rng.random_bool(0.2) { &[f32::NEG_INFINITY] } else { &[0.0, 2.5, -1.0, f32::NEG_INFINITY] };
    let adjustment = |token| {
        let (penalty, add) = (*[1.0, 1.3].choose(rng).unwrap(), *adds.choose(rng).unwrap());
        rng.random_bool(adjusted).then_some(LogitAdjustment { token, penalty, add })
    };
    let params = SamplingParams {
        adjustments: (0..vocab).filter_map(adjustment).collect(),
        temperature: *[0.0, 1e-30, 0.3, 1.0, 1.0, 4.0, 1e30].choose(rng).unwrap(),
        top_k: *[0, 0, 1, 2, 40, vocab - 1, vocab, u32::MAX].choose(rng).unwrap(),
        top_p: *[1.0, 1.0, 0.999, 0.9, 0.5, 1e-9].choose(rng).unwrap(),
        min_p: *[0.0, 0.0, 0.05, 1.0].choose(rng).unwrap(),
        seed: rng.random(),
        sample: rng.random(),
        allowed: common::random_mask(rng, vocab),
    };
    let next_token =
        if rng.random_bool(0.1) { NextToken::Given(rng.random_range(0..vocab)) } else { NextToken::Sampled(params) };
    LogitsRequest {
        row,
        next_token,
        logprobs: *[None, None, Some(0), Some(3), Some(128)].choose(rng).unwrap(),
        token_ids: [1, 3, 200, MAX_ASKED_TOKENS]
            .get(rng.random_range(0..8))
            .map(|&count| (0..count).map(|_| rng.random_range(0..vocab)).collect()),
    }
}

#[test]
fn every_kind_of_logits_request_gives_the_bits_of_the_reference_even_from_ties_infinities_and_nan() {
    needs_gpu!();
    let mut rng = SmallRng::seed_from_u64(1);
    for (vocab, rows) in [(5, 60), (323, 120), (9001, 24)] {
        let mut head = rig::random(&mut rng, vocab * 8);
        head.iter_mut().step_by(8).for_each(|x| *x = (*x * 4.0).round());
        let mut rig = sampler(8, &head, 1024);
        let mut row = |index| match index % 12 {
            0 | 1 => [1.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0].to_vec(),
            2 => vec![0.0; 8],
            3 => [f32::INFINITY, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0].to_vec(),
            4 if index < 24 => vec![f32::NAN; 8],
            _ => rig::random(&mut rng, 8).iter().map(|x| 2.0 * x).collect(),
        };
        rig.backend.write(rig.buffer("normed"), &(0..rows).flat_map(&mut row).collect::<Vec<_>>()).unwrap();
        let mut chunk = rig.rows(0, 7, rows);
        chunk.logits_requests = (0..rows as u32).map(|row| random_request(&mut rng, row, vocab as u32)).collect();
        let scored = rig.run(vec![chunk.clone()]);
        let logits = rig.backend.read_logits(rows).unwrap();
        assert_eq!(scored.len(), rows);
        for ((request, got), logits) in
            chunk.logits_requests.iter().zip(scored).zip(logits.chunks(vocab.next_multiple_of(8)))
        {
            assert_eq!(
                got,
                reference::sample::sample_and_score(&logits[..vocab], request, 7 + request.row),
                "{vocab}, {}",
                request.row
            );
        }
    }
}

#[test]
fn an_asked_token_has_the_bits_of_its_own_logprob_and_of_the_top_logprobs_when_a_full_step_asks_for_the_most() {
    needs_gpu!();
    let (mut rng, vocab, rows) = (SmallRng::seed_from_u64(3), 150, 20);
    let mut rig = sampler(8, &rig::random(&mut rng, vocab * 8), rows);
    rig.backend.write(rig.buffer("normed"), &rig::random(&mut rng, rows * 8)).unwrap();
    let (mut chunk, ids) = (rig.rows(0, 0, rows), (0..vocab as u32).cycle().take(MAX_ASKED_TOKENS));
    let token_ids = Some(ids.collect());
    let request = |row| LogitsRequest {
        row,
        next_token: NextToken::Given(row),
        logprobs: Some(128),
        token_ids: Clone::clone(&token_ids),
    };
    chunk.logits_requests = (0..rows as u32).map(request).collect();
    for scored in rig.run(vec![chunk]) {
        assert_eq!((scored.asked.len(), scored.top.len()), (MAX_ASKED_TOKENS, 128));
        for (id, logprob) in
            scored.top.iter().map(|it| (it.id, it.logprob)).chain([(scored.id, scored.logprob.unwrap())])
        {
            assert!(
                scored.asked[id as usize..].iter().step_by(vocab).all(|x| x.to_bits() == logprob.to_bits()),
                "{id}"
            );
        }
    }
}

#[test]
fn a_prompt_is_scored_across_slabs_as_f64_scores_it() {
    needs_gpu!();
    let (mut rng, vocab) = (SmallRng::seed_from_u64(2), 21);
    let [normed, weights] = [600, vocab].map(|rows| rig::random(&mut rng, rows * 16));
    let mut rig = sampler(16, &weights, 600);
    rig.backend.write(rig.buffer("normed"), &normed).unwrap();
    let mut chunks = vec![rig.rows(0, 0, 300), rig.rows(1, 9, 300)];
    let given = |row| LogitsRequest {
        row,
        next_token: NextToken::Given(row % vocab as u32),
        logprobs: Some(0),
        token_ids: None,
    };
    chunks.iter_mut().for_each(|chunk| chunk.logits_requests = (0..300).step_by(2).map(given).collect());
    let scored = rig.run(chunks);
    assert_eq!(scored.len(), 300);
    for (row, (scored, input)) in (0..300).step_by(2).cycle().zip(scored.iter().zip(normed.chunks(16).step_by(2))) {
        let logit = |weights: &[f32]| weights.iter().zip(input).map(|(&w, &x)| f64::from(w * x)).sum::<f64>();
        let logits: Vec<_> = weights.chunks(16).map(logit).collect();
        let exact = logits[row % vocab] - logits.iter().map(|x| x.exp()).sum::<f64>().ln();
        assert_eq!(scored.id as usize, row % vocab);
        assert_close(scored.logprob.unwrap(), exact, 2e-5, row);
    }
}
