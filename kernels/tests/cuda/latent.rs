//! Latent and sparse attention: against the reference, and with the same bits in any batch.

use baton_batch::{Batch, Input, TrailerWrite};
use baton_hicache::{Tag, trailer};
use baton_kernels::Backend;
use baton_kernels::reference::{index_score, select_tokens};
use baton_program::{Dtype, Op};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde_json::json;

use crate::common::{Model, Rig, write};
use crate::passes::score;
use crate::rig::{self, EAGER, GRAPHS, assert_close, on_gpu, random, widen};

fn short(model: Model) -> Model {
    model.with_capacity(|capacity| (capacity.max_rows, capacity.max_context) = (300, 304))
}

#[test]
fn latent_attention_is_close_to_the_reference_and_has_the_same_bits_for_any_chunks_pages_or_graphs() {
    needs_gpu!();
    let cases = [
        // One block takes all the splits of a row in the long chunk, and each split has a block in a short one.
        ([2, 32, 8, 32, 8], json!({}), 140, [5, 67]),
        ([19, 96, 40, 0, 24], json!({"q_lora_rank": null}), 20, [1, 7]),
        ([3, 512, 8, 64, 8], json!({"rope_interleave": false}), 10, [1, 4]),
    ];
    for (sizes, extra, len, steps) in cases {
        let mut model = short(Model::latent("deepseek_v3", sizes, 1, Dtype::Bf16, extra));
        let tokens = model.tokens(len + 1, 1);
        let whole = score(&mut on_gpu(&model, EAGER), &tokens, len);
        for (&got, expected) in whole.iter().zip(score(&mut Rig::reference(&model), &tokens, len)) {
            assert_close(got, expected.into(), 0.1, sizes);
        }
        for (page_tokens, step) in [16, 5].into_iter().zip(steps) {
            model.capacity.page_tokens = page_tokens;
            let got = score(&mut on_gpu(&model, GRAPHS), &tokens, step);
            assert_eq!(rig::bits(&got), rig::bits(&whole), "{sizes:?} in steps of {step}");
        }
    }
}

/// The lengths have splits of the usual size, and the most splits.
#[test]
fn a_long_latent_decode_matches_f64_with_the_same_bits_whether_its_splits_run_side_by_side_or_in_turn() {
    needs_gpu!();
    const WIDTH: usize = 64;
    let model = short(Model::latent("deepseek_v3", [1, 32, 8, 32, 8], 1, Dtype::Bf16, json!({})));
    let model = model.with_capacity(|capacity| capacity.max_context = 33_008);
    let (mut rig, mut rng) = (on_gpu(&model, EAGER), SmallRng::seed_from_u64(0));
    let Some(&Op::LatentAttend(op)) = model.program.ops.iter().find(|op| matches!(op, Op::LatentAttend(_))) else {
        panic!()
    };
    let keys = random(&mut rng, model.capacity.max_context * WIDTH);
    for (index, page) in keys.chunks(16 * WIDTH).enumerate() {
        let halves = (0..2).flat_map(|half| page.chunks(WIDTH / 2).skip(half).step_by(2)).flatten().copied();
        let (span, mut bytes) = (rig.layout(0).page_span(rig.page(0, index)[0]), Dtype::Bf16.encode(halves));
        bytes.resize(rig.layout(0).page_bytes(), 0);
        write(&*rig.arenas[0], &[span], &bytes);
    }
    // A sharp query, so that a split that was missed or counted twice shows.
    let query = Vec::from_iter(random(&mut rng, WIDTH).into_iter().map(|x| 8.0 * x));
    rig.backend.write(op.absorbed, &query[..32]).unwrap();
    rig.backend.write(op.queries, &[&[0.0; 8], &query[32..]].concat()).unwrap();
    rig.select(|op| matches!(op, Op::LatentAttend(_)));
    for length in [9_001, 33_001] {
        let mut attend = |others: usize| {
            let chunks = [rig.rows(0, length - 1, 1)].into_iter().chain((others > 0).then(|| rig.rows(1, 0, others)));
            rig.run(chunks.collect());
            rig.backend.read(op.output, 1).unwrap()
        };
        let got = attend(0);
        assert_eq!(rig::bits(&attend(130)), rig::bits(&got), "{length}");
        let (mut total, mut mixed, query) = (0.0, [0.0; 32], widen(&query));
        for key in keys.chunks(WIDTH).take(length).map(widen) {
            let weight = (key.iter().zip(&query).map(|(k, q)| k * q).sum::<f64>() * f64::from(op.scale)).exp();
            total += weight;
            mixed.iter_mut().zip(key).for_each(|(sum, value)| *sum += weight * value);
        }
        got.into_iter().zip(mixed).for_each(|(got, sum)| assert_close(got, sum / total, 2.0 * rig::BF16_ERROR, length));
    }
}

#[test]
fn sparse_attention_is_close_to_the_reference_and_has_the_same_bits_for_any_chunks_or_graphs() {
    needs_gpu!();
    for indexer in [[16, 6, 1], [8, 8, 4]] {
        let model = short(Model::sparse([2, 32, 8, 32, 8], 2, indexer));
        let tokens = model.tokens(41, 2);
        let whole = score(&mut on_gpu(&model, EAGER), &tokens, 40);
        let expected = score(&mut Rig::reference(&model), &tokens, 40);
        // Rounding may change a row's selection, and then that row is far off.
        let close = whole.iter().zip(expected).filter(|(got, expected)| (*got - expected).abs() < 0.1).count();
        assert!(close >= 36, "{indexer:?}: only {close} of 40 rows are close");
        for step in [1, 7] {
            assert_eq!(rig::bits(&score(&mut on_gpu(&model, GRAPHS), &tokens, step)), rig::bits(&whole), "{step}");
        }
    }
}

/// Queries and weights are small whole numbers and keys are signs, so every score is exact and many are tied.
#[test]
fn the_indexer_selects_what_the_reference_does_among_many_ties_and_its_pages_are_finished() {
    needs_gpu!();
    const TOKENS: usize = 300;
    let model = short(Model::sparse([1, 32, 8, 0, 8], 1, [8, 70, 1]))
        .with_tensor("model.layers.0.self_attn.indexer.k_norm.weight", vec![1.0; 32])
        .with_tensor("model.layers.0.self_attn.indexer.k_norm.bias", vec![0.0; 32]);
    let (mut rig, mut rng) = (on_gpu(&model, EAGER), SmallRng::seed_from_u64(0));
    let Some(&Op::IndexTopK(op)) = model.program.ops.iter().find(|op| matches!(op, Op::IndexTopK(_))) else { panic!() };
    let (width, first_key) = (model.program.width(op.weights), op.first_weight - 32);
    let mut projected: Vec<f32> = (0..TOKENS * width).map(|_| f32::from(rng.random_range(-1..=1_i8))).collect();
    for pair in projected.chunks_mut(width).flat_map(|row| row[first_key..op.first_weight].chunks_mut(2)) {
        pair.copy_from_slice(if rng.random() { &[1.0, -1.0] } else { &[-1.0, 1.0] });
    }
    rig.backend.write(op.weights, &projected).unwrap();
    rig.select(|op| matches!(op, Op::LatentStore(_)));
    let write = TrailerWrite { pages: rig.page(0, TOKENS / 16), rows: TOKENS as u32 % 16, tag: Tag([7; 16]) };
    rig.issue(&Batch {
        chunks: vec![rig.rows(0, 0, TOKENS)],
        trailer_writes: vec![write.clone()],
        weights: Default::default(),
    })();
    for (group, &page) in write.pages.iter().enumerate() {
        let tile = rig.bytes(group, page);
        assert_eq!(trailer::check(rig.layout(group), write.tag, 0, &tile), Ok(()));
        assert!(!tile.windows(4).any(|bytes| bytes == [0xff; 4]), "an earlier owner's bytes remain");
    }

    rig.select(|op| matches!(op, Op::IndexTopK(_)));
    for start in [67, TOKENS - 6] {
        let queries: Vec<f32> = (0..6 * 8 * 32).map(|_| f32::from(rng.random_range(-1..=1_i8))).collect();
        rig.backend.write(op.queries, &queries).unwrap();
        rig.run(vec![rig.chunk(0, start, Input::Known(vec![0; 6]), Vec::new())]);
        let selections = rig.backend.read(op.output, 6).unwrap();
        for (row, selection) in selections.chunks(model.program.width(op.output)).enumerate() {
            let (queries, weights) = (&queries[row * 256..][..256], &projected[row * width + op.first_weight..]);
            let keys = projected.chunks(width).take(start + row + 1).map(|row| &row[first_key..op.first_weight]);
            let scores: Vec<_> = keys.map(|key| index_score(queries, weights, key)).collect();
            let got: Vec<_> = selection[1..][..selection[0] as usize].iter().map(|&at| at as usize).collect();
            assert_eq!(got, select_tokens(&scores, 70, 1, scores.len()), "position {}", start + row);
        }
    }
}
