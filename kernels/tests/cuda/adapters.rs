//! LoRA: the kernels against f64, whole passes against the reference, and the same bits beside any other rows.

use baton_batch::{AdapterId, Batch, Chunk, Input, LogitsRequest, NextToken};
use baton_fixtures::{PROJECTIONS, SeededLora};
use baton_kernels::cuda::{Cuda, CudaOptions};
use baton_kernels::{Backend, BackendError};
use baton_models::Lora;
use baton_program::{AdaptedMatrix, Adapter, Dtype, MAX_LORA_RANK, Op};
use half::bf16;
use rand::SeedableRng;
use rand::rngs::SmallRng;
use serde_json::json;

use crate::common::{FAMILIES, Model, QUANTIZATIONS, Rig, recurrent_models};
use crate::dense::SUM_ERROR;
use crate::rig::{self, BF16_ERROR, Counts, EAGER, GRAPHS, assert_close, bits, counts, free_bytes, on_gpu, random};

const CUBLAS: CudaOptions = CudaOptions { deterministic: false, ..GRAPHS };
pub const ADAPTERS: [Option<AdapterId>; 3] = [Some(AdapterId(1)), None, Some(AdapterId(2))];

fn small(family: &str) -> Model {
    // Every expert is chosen, so that rounding cannot change the choice.
    let extra = json!({"sliding_window": 21, "num_local_experts": 3});
    Model::with(family, [72, 40, 2, 1, 32, 50], 2, Dtype::Bf16, extra).with_capacity(|it| it.max_context = 320)
}

fn quantized(family: &str) -> Model {
    small(family).with_formats([Some(QUANTIZATIONS[6])])
}

/// The part of an adapter that `model`'s rank has.
fn seeded(model: &Model, seed: u32, rank: usize) -> Adapter {
    let others = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "in_proj_qkvz", "in_proj_ba", "out_proj"];
    let (folder, whole) = (tempfile::tempdir().unwrap(), model.architecture());
    SeededLora::new(seed, rank, &[PROJECTIONS, &others].concat()).write_for(whole.whole().tensors(), folder.path());
    Lora::open(folder.path(), whole).unwrap().for_program(&model.program).unwrap()
}

fn install(rig: &mut Rig<impl Backend>, id: AdapterId, adapter: &Adapter) {
    let prepared = rig.backend.loader().adapter(adapter).unwrap();
    rig.backend.install_adapter(id, prepared).unwrap();
}

/// Gives `rig` the [`ADAPTERS`]. Neither rank is a multiple of 8.
pub fn with_adapters<B: Backend>(mut rig: Rig<B>) -> Rig<B> {
    for (id, rank) in [(1, 5), (2, 36)] {
        let adapter = seeded(&rig.model, id, rank);
        install(&mut rig, AdapterId(id), &adapter);
    }
    rig
}

/// Scores the tokens of `sequence` from `start` on.
fn scoring(rig: &Rig<impl Backend>, sequence: usize, start: usize, rows: usize, adapter: Option<AdapterId>) -> Chunk {
    let tokens = rig.model.tokens(start + rows + 1, 1).split_off(start);
    let given =
        |(row, &token)| LogitsRequest { row, next_token: NextToken::Given(token), logprobs: Some(0), token_ids: None };
    let requests = (0..).zip(&tokens[1..]).map(given).collect();
    Chunk { adapter, ..rig.chunk(sequence, start, Input::Known(tokens[..rows].to_vec()), requests) }
}

/// The logprobs of the same `len` tokens under each of `adapters`. Every step has `step` tokens of each.
fn score(rig: &mut Rig<impl Backend>, adapters: &[Option<AdapterId>], len: usize, step: usize) -> Vec<Vec<f32>> {
    let mut logprobs = vec![Vec::new(); adapters.len()];
    for start in (0..len).step_by(step) {
        let rows = step.min(len - start);
        let chunks = adapters.iter().enumerate().map(|(at, &adapter)| scoring(rig, at, start, rows, adapter)).collect();
        for (logprobs, scored) in logprobs.iter_mut().zip(rig.run(chunks).chunks(rows)) {
            logprobs.extend(scored.iter().map(|scored| scored.logprob.unwrap()));
        }
    }
    logprobs
}

/// What `update` adds to each output of a row, and by how much that may be off.
fn exact_update(model: &Model, update: &AdaptedMatrix, row: &[f32]) -> Vec<(f64, f64)> {
    let dot = |weights: &[f32], values: &[f32]| {
        let terms = weights.iter().zip(values).map(|(&weight, &x)| f64::from(weight) * f64::from(x));
        (terms.clone().sum::<f64>(), terms.map(f64::abs).sum::<f64>())
    };
    let a = Vec::from_iter(update.a.values());
    let reduced = Vec::from_iter(a.chunks(row.len()).map(|a| bf16::from_f64(dot(a, row).0).to_f32()));
    let mut outputs = Vec::new();
    for (part, rows) in update.parts.iter().zip(&model.program.matrices[update.matrix.0].parts) {
        let Some(part) = part else {
            outputs.resize(outputs.len() + rows.own.len(), (0.0, 0.0));
            continue;
        };
        for b in Vec::from_iter(part.b.values()).chunks(part.ranks.len()) {
            let ((sum, size), scale) = (dot(b, &reduced[part.ranks.clone()]), f64::from(part.scale));
            // A reduced value that is nearly a tie may round the other way.
            outputs.push((sum * scale, BF16_ERROR * size * scale.abs()));
        }
    }
    outputs
}

#[test]
fn an_update_of_any_rank_matches_f64_and_leaves_the_other_parts_and_rows_as_they_are() {
    needs_gpu!();
    let mut rng = SmallRng::seed_from_u64(1);
    // More inputs than a block loads at once, and more outputs than it has threads.
    let wide = Model::of("llama", [1064, 8, 7, 1, 32, 8], 1, Dtype::Bf16, None);
    // Its parts are slices of one tensor, and some have only two outputs.
    let interleaved = recurrent_models().swap_remove(2).1;
    for (model, rank, rows) in [(&wide, 1, 18), (&wide, MAX_LORA_RANK, 2), (&interleaved, 12, 3)] {
        let (mut rig, mut adapter) = (on_gpu(model, EAGER), seeded(model, 1, rank));
        adapter.matrices[0].parts[1] = None;
        install(&mut rig, AdapterId(1), &adapter);
        for op in model.program.ops.iter().filter(|op| matches!(op, Op::Linear { .. })).take(3) {
            let &Op::Linear { input, matrix, output } = op else { unreachable!() };
            let (inputs, outputs) = (model.program.width(input), model.program.width(output));
            let values = random(&mut rng, (rows + 1) * inputs);
            rig.backend.write(input, &values).unwrap();
            rig.select(|other| other == op);
            let [base, got] = [None, Some(AdapterId(1))].map(|adapter| {
                rig.run(vec![rig.rows(0, 0, 1), Chunk { adapter, ..rig.rows(1, 0, rows) }]);
                rig.backend.read(output, rows + 1).unwrap()
            });
            assert_eq!(bits(&got[..outputs]), bits(&base[..outputs]));
            assert_ne!(got, base);
            let update = adapter.matrices.iter().find(|it| it.matrix == matrix).unwrap();
            for row in 1..=rows {
                let exact = exact_update(model, update, &values[row * inputs..][..inputs]);
                for (at, (change, error)) in (row * outputs..).zip(exact) {
                    let exact = f64::from(base[at]) + change;
                    let rounding = if error > 0.0 { (BF16_ERROR + SUM_ERROR) * exact.abs() } else { 0.0 };
                    assert_close(got[at], exact, error + rounding, (rank, matrix, at));
                }
            }
        }
    }
}

#[test]
fn every_family_is_close_to_the_reference_with_several_adapters_in_a_batch_on_floats_and_on_quantized_weights() {
    needs_gpu!();
    let latent = Model::latent("deepseek_v3", [2, 32, 8, 32, 24], 1, Dtype::Bf16, json!({}));
    let others = [("quantized", quantized("llama")), ("MLA", latent), recurrent_models().swap_remove(2)];
    for (case, model) in FAMILIES.map(|family| (family, small(family))).into_iter().chain(others) {
        let expected = score(&mut with_adapters(Rig::reference(&model)), &ADAPTERS, 12, 12);
        let is_changed = |adapted: &[f32]| adapted.iter().zip(&expected[1]).any(|(a, b)| (a - b).abs() > 0.2);
        assert!(is_changed(&expected[0]) && is_changed(&expected[2]), "{case}: the tolerance would hide {expected:?}");
        for options in [GRAPHS, CUBLAS] {
            let got = score(&mut with_adapters(on_gpu(&model, options)), &ADAPTERS, 12, 12);
            for (&got, &cpu) in got.iter().flatten().zip(expected.iter().flatten()) {
                assert_close(got, cpu.into(), 0.1, (case, options.deterministic));
            }
        }
    }
}

#[test]
fn a_row_has_the_same_bits_alone_beside_other_adapters_and_in_any_chunks() {
    needs_gpu!();
    for model in [small("mistral"), quantized("gemma3_text")] {
        let mut rig = with_adapters(on_gpu(&model, EAGER));
        let alone = ADAPTERS.map(|adapter| bits(&score(&mut rig, &[adapter], 20, 20)[0]));
        assert_eq!(bits(&score(&mut on_gpu(&model, EAGER), &[None], 20, 20)[0]), alone[1]);
        let mut rig = with_adapters(on_gpu(&model, GRAPHS));
        // The second order replays the first one's graphs.
        for (order, len, step) in
            [([0, 1, 2, 0], 20, 10), ([2, 2, 0, 1], 20, 9), ([0, 1, 2, 0], 2, 1), ([2, 0, 1, 1], 3, 1)]
        {
            for (at, got) in order.into_iter().zip(score(&mut rig, &order.map(|at| ADAPTERS[at]), len, step)) {
                assert_eq!(bits(&got), alone[at][..len], "{order:?} in steps of {step}");
            }
        }
    }
}

#[test]
fn in_a_long_step_of_many_adapters_a_gated_product_gives_each_row_the_bits_that_it_has_without_the_others() {
    needs_gpu!();
    // More rows than the workspace has for gates, and more tiles than the grid has blocks.
    let (rows, adapters, mut rng) = (600, 60, SmallRng::seed_from_u64(2));
    for (model, options) in [small("llama"), quantized("llama")].iter().flat_map(|it| [(it, EAGER), (it, CUBLAS)]) {
        let model = model.clone().with_capacity(|it| (it.max_chunks, it.page_tokens) = (120, 5));
        let op = model.program.ops.iter().find(|op| matches!(op, Op::GatedLinear { .. })).unwrap();
        let (&Op::GatedLinear { input, output, .. }, mut rig) = (op, on_gpu(&model, options)) else { unreachable!() };
        (0..adapters).for_each(|id| install(&mut rig, AdapterId(id), &seeded(&model, id, 2)));
        rig.select(|other| other == op);
        let values = random(&mut rng, rows * 72);
        let mut run = |values: &[f32], adapter_of: &dyn Fn(u32) -> Option<u32>| {
            let chunk = |at: usize| {
                let pages = std::sync::Arc::new(rig.page(at % 4, at / 4).iter().map(|&page| vec![page]).collect());
                Chunk { pages, adapter: adapter_of(at as u32).map(AdapterId), ..rig.rows(0, 0, 5) }
            };
            let chunks = (0..values.len() / 72 / 5).map(chunk).collect();
            rig.backend.write(input, values).unwrap();
            rig.run(chunks);
            bits(&rig.backend.read(output, values.len() / 72).unwrap())
        };
        let adapter_of = |chunk: u32| (chunk % 7 != 3).then_some(chunk % adapters);
        let (mixed, plain) = (run(&values, &adapter_of), run(&values, &|_| None));
        for (chunk, (mixed, plain)) in (0..).zip(mixed.chunks(5 * 40).zip(plain.chunks(5 * 40))) {
            assert_eq!(mixed == plain, adapter_of(chunk).is_none(), "chunk {chunk}");
            if options.deterministic && chunk % 17 == 0 {
                assert_eq!(run(&values[chunk as usize * 5 * 72..][..5 * 72], &|_| adapter_of(chunk)), mixed, "{chunk}");
            }
        }
    }
}

#[test]
fn a_step_with_no_adapter_launches_nothing_more_and_an_adapted_decode_is_one_graph_for_any_adapter() {
    needs_gpu!();
    if counts().is_none() {
        return rig::say_skipped("only the emulator counts launches");
    }
    let cost = |rig: &mut Rig<Cuda>, adapter| {
        let (chunk, before) = (scoring(rig, 0, 0, 1, adapter), counts().unwrap());
        rig.run(vec![chunk]);
        counts().unwrap().since(before)
    };
    let model = small("llama");
    let mut rig = with_adapters(on_gpu(&model, EAGER));
    let adapted = cost(&mut rig, ADAPTERS[0]);
    assert_eq!(cost(&mut rig, None), cost(&mut on_gpu(&model, EAGER), None));
    assert!(adapted.launches > cost(&mut rig, None).launches && adapted.synchronisations == 0);

    let mut rig = with_adapters(on_gpu(&model, GRAPHS));
    cost(&mut rig, ADAPTERS[0]);
    install(&mut rig, AdapterId(3), &seeded(&model, 3, 64));
    drop(rig.backend.remove_adapter(AdapterId(1)));
    let one_graph = Counts { launches: 0, graph_launches: 1, synchronisations: 0, pageable_copies: 0 };
    assert_eq!(cost(&mut rig, Some(AdapterId(3))), one_graph);
}

#[test]
fn adapters_are_freed_behind_their_steps_and_one_that_does_not_fit_leaves_nothing_allocated() {
    let Some((_turn, options)) = rig::gpu_to_itself() else { return };
    let (model, id) = (small("llama"), AdapterId(1));
    let (mut rig, adapter) = (on_gpu(&model, options), seeded(&model, 1, 8));
    // The kernels are loaded with the first adapter, and stay.
    drop(rig.backend.loader().adapter(&adapter).unwrap());
    let (free, batch) =
        (free_bytes(&rig), Batch { chunks: vec![scoring(&rig, 0, 0, 1, Some(id))], ..Batch::default() });
    let mut results = Vec::new();
    for _ in 0..3 {
        install(&mut rig, id, &adapter);
        let in_flight = [(); 2].map(|()| rig.issue(&batch));
        drop(rig.backend.remove_adapter(id).unwrap());
        assert_eq!(free_bytes(&rig), free);
        results.extend(in_flight.map(|wait| wait()));
        assert!(rig.refusal(batch.chunks.clone()).contains("not installed"));
    }
    assert!(results.iter().all(|scored| *scored == results[0]));

    // There is room for the adapter, and not for the workspace too.
    let _taken = rig::take_all_but(&rig, (128 << 20) + (256 << 10));
    let free = free_bytes(&rig);
    assert!(matches!(rig.backend.loader().adapter(&adapter), Err(BackendError::OutOfMemory(_))));
    assert_eq!(free_bytes(&rig), free);
    assert_ne!(rig.run(vec![scoring(&rig, 0, 0, 1, None)]), results[0]);
}

#[test]
fn an_adapter_for_another_model_is_refused() {
    needs_gpu!();
    let other = Model::of("llama", [64, 40, 2, 1, 32, 50], 2, Dtype::Bf16, None);
    let refusal = on_gpu(&small("llama"), EAGER).backend.loader().adapter(&seeded(&other, 1, 8)).unwrap_err();
    assert!(refusal.to_string().contains("does not fit"), "{refusal}");
}
