//! Models split over NCCL, with a process and a GPU for each rank.

mod processes;

use std::io::{Read, Write};
use std::sync::mpsc;
use std::time::Duration;

use baton_batch::{
    AdapterId, Batch, Chunk, Input, LogitAdjustment, LogitsRequest, NextToken, SamplingParams, TrailerWrite, WeightsId,
};
use baton_hicache::{Tag, trailer};
use baton_kernels::cuda::{Cuda, CudaOptions};
use baton_kernels::{Backend, Capacity, ProcessGroup};
use baton_program::{Dtype, Split};
use baton_request::Scored;
use serde::{Deserialize, Serialize};
use serde_json::json;

use self::processes::{on_ranks, serve_if_rank};
use crate::adapters::{ADAPTERS, with_adapters};
use crate::common::{Model, QUANTIZATIONS, Rig};
use crate::rig::{self, EAGER, GRAPHS, counts, on_gpu};
use crate::weight_sets;

/// Its first and last layers have a window.
const GEMMA: &str = "gemma3_text";
const ROLLOUTS: &str = " for rollouts";

/// How the ranks run.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
enum Mode {
    /// Deterministic, kernel by kernel.
    Eager,
    /// Deterministic, with graphs.
    Graphs,
    /// With cuBLAS, graphs and all-reduces.
    Default,
}

impl Mode {
    fn on(self, ordinal: usize) -> CudaOptions {
        CudaOptions {
            ordinal,
            deterministic: self != Self::Default,
            ..if self == Self::Eager { EAGER } else { GRAPHS }
        }
    }
}

/// No width divides evenly, and three ranks have two, one and three of the query heads. A `family` that starts with
/// "quantized " has matrices of several formats. One that ends with " for rollouts" runs under a second set of weights,
/// with an adapter for two of its three sequences. A tiny checkpoint's model caches its routes.
fn rank_of(family: &str, split: Split, options: CudaOptions) -> Rig<Cuda> {
    let (family, has_rollouts) = family.strip_suffix(ROLLOUTS).map_or((family, false), |it| (it, true));
    let formats =
        [Some(QUANTIZATIONS[6]), Some(QUANTIZATIONS[7]), None, Some(QUANTIZATIONS[6]), Some(QUANTIZATIONS[13])];
    let (family, formats) = family.strip_prefix("quantized ").map_or((family, vec![None]), |it| (it, formats.into()));
    let types = ["sliding_attention", "full_attention", "sliding_attention"];
    let extra = match family {
        GEMMA => json!({"layer_types": types, "sliding_window": 21}),
        // Every expert is chosen, so that rounding cannot change the choice.
        _ if !options.deterministic => json!({"num_local_experts": 5, "num_experts_per_tok": 5}),
        _ => json!({}),
    };
    let mut model = if family.starts_with("tiny-") {
        Model::of_fixture(family, true).unwrap()
    } else {
        Model::with(family, [72, 104, 6, 2, 32, 101], 3, Dtype::Bf16, extra).with_formats(formats)
    };
    model.capacity = Capacity { max_rows: 64, max_chunks: 3, max_context: 64, page_tokens: 16 };
    model.parallelism.all_reduces = !options.deterministic;
    let model = model.of_rank(split);
    if !has_rollouts {
        return on_gpu(&model, options);
    }
    // Each split starts with other weights, so a step that used those would differ from the lone rank's.
    let mut rig = with_adapters(on_gpu(&model.reseeded(1 + split.ranks() as u64, Dtype::Bf16), options));
    drop(rig.backend.remove_weights(WeightsId::default()));
    weight_sets::install(&mut rig, WeightsId::default(), &model);
    rig
}

/// Prefills with and without logits requests, decodes, and last a plan that outgrows its buffer. Graphs of each kind
/// are replayed. With `feeds_back`, a decode takes its tokens from the step before.
fn script(rig: &Rig<Cuda>, feeds_back: bool, adapters: [Option<AdapterId>; 3]) -> (Vec<Batch>, Vec<Batch>) {
    let known = |start, rows| Input::Known((start..start + rows).map(|at| (37 * at + rows) as u32 % 101).collect());
    let chunk = |sequence: usize, start, input, adjustments| {
        let chunk = rig.chunk(sequence, start, input, Vec::new());
        let adjustments = vec![LogitAdjustment { token: 0, penalty: 1.0, add: 0.0 }; adjustments];
        let params = SamplingParams {
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            seed: sequence as u64,
            sample: 0,
            adjustments,
            allowed: None,
        };
        let request = LogitsRequest {
            row: chunk.rows() as u32 - 1,
            next_token: NextToken::Sampled(params),
            logprobs: Some(3),
            token_ids: None,
        };
        Chunk { logits_requests: [request].into(), adapter: adapters[sequence], ..chunk }
    };
    let prefill = |(sequence, start, rows)| chunk(sequence, start, known(start, rows), 0);
    let batch = |chunks| Batch { chunks, trailer_writes: Vec::new(), weights: Default::default() };
    let decode = |step: usize, adjustments| {
        let input = |index| if feeds_back { Input::SampledBy { index } } else { known(step + index as usize, 1) };
        batch((0..3).map(|at| chunk(at, [45, 9, 30][at] + step, input(at as u32), adjustments)).collect())
    };
    let usual = vec![
        batch(vec![Chunk { adapter: adapters[0], ..rig.chunk(0, 0, known(0, 20), Vec::new()) }]),
        batch([(0, 20, 24), (1, 0, 7)].map(prefill).to_vec()),
        Batch { chunks: Vec::new(), trailer_writes: vec![trailer_write(rig)], weights: Default::default() },
        batch([(0, 44, 1), (1, 7, 2), (2, 0, 30)].map(prefill).to_vec()),
        decode(0, 0),
        decode(1, 0),
    ];
    (usual, vec![decode(2, 2000), decode(3, 0)])
}

fn trailer_write(rig: &Rig<Cuda>) -> TrailerWrite {
    TrailerWrite { pages: rig.page(0, 1), rows: 16, tag: Tag([7; 16]) }
}

/// What a rank has made.
#[derive(Serialize, Deserialize)]
struct Outcome {
    scored: Vec<Vec<Scored>>,
    /// The tiles of the page whose trailers were written, by layer and KV head.
    tiles: Vec<((u32, u32), Vec<u8>)>,
}

fn run_rank((family, mode, feeds_back): (String, Mode, bool), process_group: ProcessGroup, ordinal: usize) -> Outcome {
    let options = mode.on(ordinal);
    let mut rig = rank_of(&family, process_group.split, options);
    if process_group.split.ranks() > 1 {
        rig.backend.join(process_group).unwrap();
    }
    rig.backend.warm_up().unwrap();
    let adapters = if family.ends_with(ROLLOUTS) { ADAPTERS } else { [None; 3] };
    let ((usual, large), before) = (script(&rig, feeds_back, adapters), counts());
    let mut steps = Vec::from_iter(usual.iter().map(|batch| rig.issue(batch)));
    if let Some((before, after)) = before.zip(counts()) {
        assert_eq!(after.synchronisations, before.synchronisations, "a step waited for the device");
        assert_eq!(after.graph_launches > before.graph_launches, options.decode_graphs);
    }
    steps.extend(large.iter().map(|batch| rig.issue(batch)));
    let (scored, trailer_write) = (steps.into_iter().map(|wait| wait()).collect(), trailer_write(&rig));
    for (group, &page) in trailer_write.pages.iter().enumerate() {
        assert_eq!(trailer::check(rig.layout(group), trailer_write.tag, 0, &rig.bytes(group, page)), Ok(()));
    }
    let tiles = rig.tiles(&trailer_write.pages).into_iter().collect();
    drop(rig);
    assert!(!rig::last_failure().contains("communicator"), "{}", rig::last_failure());
    Outcome { scored, tiles }
}

fn run(family: &str, (tp, pp, mode): (usize, usize, Mode), feeds_back: bool) -> Vec<Outcome> {
    serve_if_rank(run_rank);
    on_ranks(tp, pp, (family, mode, feeds_back))
}

fn assert_bits_of_a_lone_rank(family: &str, splits: &[(usize, usize, Mode)], feeds_back: bool) {
    let lone = run(family, (1, 1, Mode::Eager), feeds_back).remove(0);
    let logprobs = Vec::from_iter(lone.scored.iter().flatten().map(|scored| scored.logprob.unwrap()));
    assert!(logprobs.len() == 17 && logprobs.iter().all(|x| (-20.0..0.0).contains(x)), "{logprobs:?}");
    for &(tp, pp, mode) in splits {
        for (rank, Outcome { scored, tiles }) in run(family, (tp, pp, mode), feeds_back).into_iter().enumerate() {
            let context = format!("{family}, rank {rank} of TP {tp} with PP {pp}");
            assert!(!tiles.is_empty() && tiles.iter().all(|tile| lone.tiles.contains(tile)), "{context}");
            let expected = if rank / tp == pp - 1 { lone.scored.clone() } else { vec![Vec::new(); scored.len()] };
            assert_eq!(scored, expected, "{context}");
        }
    }
}

#[test]
fn tensor_parallel_ranks_give_the_bits_of_a_lone_rank_with_uneven_shards_and_a_shared_kv_head() {
    needs_gpu!();
    assert_bits_of_a_lone_rank(
        GEMMA,
        &[(1, 1, Mode::Graphs), (2, 1, Mode::Eager), (2, 1, Mode::Graphs), (3, 1, Mode::Graphs)],
        true,
    );
}

#[test]
fn pipeline_stages_give_the_bits_of_a_lone_rank_though_a_group_has_no_layers() {
    needs_gpu!();
    assert_bits_of_a_lone_rank(GEMMA, &[(1, 2, Mode::Eager), (1, 3, Mode::Graphs), (2, 2, Mode::Graphs)], false);
}

#[test]
fn biases_and_norms_over_all_heads_give_the_bits_of_a_lone_rank_when_split() {
    needs_gpu!();
    assert_bits_of_a_lone_rank("qwen2", &[(3, 1, Mode::Graphs)], true);
    assert_bits_of_a_lone_rank("olmo2", &[(3, 1, Mode::Graphs), (2, 2, Mode::Eager)], false);
}

/// Two ranks share out each expert's outputs. The experts are too narrow for three, so those share out the experts.
#[test]
fn experts_give_the_bits_of_a_lone_rank_when_split() {
    needs_gpu!();
    assert_bits_of_a_lone_rank("qwen3_moe", &[(1, 1, Mode::Graphs), (2, 1, Mode::Eager), (3, 1, Mode::Graphs)], true);
}

#[test]
fn quantized_weights_give_the_bits_of_a_lone_rank_when_split() {
    needs_gpu!();
    assert_bits_of_a_lone_rank("quantized qwen2", &[(3, 1, Mode::Graphs)], true);
    assert_bits_of_a_lone_rank("quantized qwen3_moe", &[(2, 1, Mode::Eager), (3, 1, Mode::Graphs)], true);
}

#[test]
fn installed_weights_adapters_and_cached_routes_give_the_bits_of_a_lone_rank_when_split() {
    needs_gpu!();
    assert_bits_of_a_lone_rank("qwen2 for rollouts", &[(3, 1, Mode::Graphs)], true);
    assert_bits_of_a_lone_rank("quantized olmo2 for rollouts", &[(2, 2, Mode::Graphs)], false);
    assert_bits_of_a_lone_rank("tiny-qwen3_moe for rollouts", &[(2, 2, Mode::Graphs)], false);
}

#[test]
fn with_cublas_the_ranks_of_a_stage_still_sample_the_same_tokens() {
    needs_gpu!();
    let ranks = run(GEMMA, (3, 1, Mode::Default), true);
    ranks.windows(2).for_each(|pair| assert_eq!(pair[0].scored, pair[1].scored));
}

/// The ranks of a stage must sample the same tokens, with logprobs that differ from a lone rank's only by rounding.
fn assert_close_to_a_lone_rank(family: &str, tp: usize) {
    let likeliest =
        |rank: &Outcome| Vec::from_iter(rank.scored.iter().flatten().flat_map(|it| &it.top).map(|it| it.logprob));
    let lone = likeliest(&run(family, (1, 1, Mode::Default), false)[0]);
    let ranks = run(family, (tp, 1, Mode::Default), false);
    ranks.windows(2).for_each(|pair| assert_eq!(pair[0].scored, pair[1].scored, "{family}"));
    let Some(split) = ranks.first().map(likeliest) else { return };
    let errors = Vec::from_iter(split.iter().zip(&lone).map(|(split, lone)| (split - lone).abs()));
    let (mean, worst) = (errors.iter().sum::<f32>() / 51.0, errors.iter().copied().fold(0.0, f32::max));
    assert!(errors.len() == 51 && mean > 0.0 && mean < 0.02 && worst < 0.1, "{family}, TP {tp}: {errors:?}");
}

#[test]
fn all_reduced_layers_are_close_to_a_lone_rank_with_any_formats_and_adapters() {
    needs_gpu!();
    assert_close_to_a_lone_rank(GEMMA, 3);
    assert_close_to_a_lone_rank("quantized qwen2 for rollouts", 3);
}

/// gpt-oss's ranks have terms of every expert, and its experts have biases. Qwen's three have whole experts.
#[test]
fn all_reduced_experts_are_close_to_a_lone_rank() {
    needs_gpu!();
    assert_close_to_a_lone_rank("gpt_oss", 3);
    assert_close_to_a_lone_rank("qwen3_moe", 3);
    assert_close_to_a_lone_rank("quantized qwen3_moe", 2);
}

#[test]
fn ranks_with_different_flags_all_refuse_to_join_and_so_does_one_whose_peer_has_left() {
    needs_gpu!();
    serve_if_rank(|leaver: Option<usize>, process_group, ordinal| {
        let (split, decode_graphs) = (process_group.split, process_group.split.rank != 2);
        let join =
            || rank_of(GEMMA, split, CudaOptions { ordinal, decode_graphs, ..GRAPHS }).backend.join(process_group);
        (leaver != Some(split.rank)).then(|| join().unwrap_err().to_string())
    });
    for error in on_ranks::<String>(3, 1, None::<usize>) {
        assert!(error.contains("decode graphs true") && error.contains("decode graphs false"), "{error}");
    }
    for error in on_ranks::<Option<String>>(1, 2, Some(1)).into_iter().flatten() {
        assert!(error.contains("rank 1 left"), "{error}");
    }
}

#[test]
fn a_step_that_waits_in_nccl_fails_when_nccl_reports_that_its_network_has() {
    needs_gpu!();
    // SAFETY: the driver is there, and the emulator declares the function so.
    let found = unsafe { cudarc::driver::sys::culib().get::<extern "C" fn(i32)>(b"batonSimFailNetwork") };
    let Ok(&fail_network) = found.as_deref() else { return rig::say_skipped("only the emulator fails on demand") };
    serve_if_rank(|(), process_group, ordinal| {
        let (rank, mut rig) = (process_group.split.rank, rank_of(GEMMA, process_group.split, Mode::Eager.on(ordinal)));
        let batch = script(&rig, false, [None; 3]).0.remove(0);
        let mut link = process_group.links[1 - rank].as_ref().unwrap().try_clone().unwrap();
        rig.backend.join(process_group).unwrap();
        if rank == 1 {
            // It holds the other up, and then lets its GPU go.
            link.read_exact(&mut [0]).unwrap();
            rig.backend.step(&batch, Box::new(|_| ()), Box::new(drop));
            return String::new();
        }
        let (finish, result) = mpsc::channel();
        rig.backend.step(&batch, Box::new(|_| ()), Box::new(move |scored| finish.send(scored).unwrap()));
        fail_network(1);
        let result = result.recv_timeout(Duration::from_secs(60));
        fail_network(0);
        link.write_all(&[0]).unwrap();
        result.unwrap().unwrap_err().to_string()
    });
    let error = on_ranks::<String>(2, 1, ()).remove(0);
    assert!(error.contains("NCCL has failed: remote error"), "{error}");
}
