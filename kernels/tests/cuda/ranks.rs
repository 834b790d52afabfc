//! Models split over NCCL, with a thread and a GPU for each rank.

use std::collections::BTreeMap;
use std::net::{TcpListener, TcpStream};
use std::sync::{Barrier, Mutex, PoisonError, mpsc};
use std::time::Duration;

use baton_batch::{
    AdapterId, Batch, Chunk, Input, LogitAdjustment, LogitsRequest, NextToken, SamplingParams, TrailerWrite, WeightsId,
};
use baton_hicache::{Tag, trailer};
use baton_kernels::cuda::{self, Cuda, CudaOptions};
use baton_kernels::{Backend, Capacity, ProcessGroup};
use baton_program::{Dtype, Split};
use baton_request::Scored;
use serde_json::json;

use crate::adapters::{ADAPTERS, with_adapters};
use crate::common::{Model, QUANTIZATIONS, Rig};
use crate::rig::{self, EAGER, GRAPHS, counts, on_gpu};
use crate::weight_sets;

/// Its first and last layers have a window.
const GEMMA: &str = "gemma3_text";
const ROLLOUTS: &str = " for rollouts";

/// No width divides evenly, and three ranks have two, one and three of the query heads. A `family` that starts with
/// "quantized " has matrices of several formats. One that ends with " for rollouts" runs under a second set of weights,
/// with an adapter for two of its three sequences. A tiny checkpoint's model caches its routes.
fn rank_of(family: &str, split: Split, options: CudaOptions) -> Rig<Cuda> {
    let (family, has_rollouts) = family.strip_suffix(ROLLOUTS).map_or((family, false), |it| (it, true));
    let formats =
        [Some(QUANTIZATIONS[6]), Some(QUANTIZATIONS[7]), None, Some(QUANTIZATIONS[6]), Some(QUANTIZATIONS[13])];
    let (family, formats) = family.strip_prefix("quantized ").map_or((family, vec![None]), |it| (it, formats.into()));
    let types = ["sliding_attention", "full_attention", "sliding_attention"];
    let extra = if family == GEMMA { json!({"layer_types": types, "sliding_window": 21}) } else { json!({}) };
    let mut model = if family.starts_with("tiny-") {
        Model::of_fixture(family, true).unwrap()
    } else {
        Model::with(family, [72, 104, 6, 2, 32, 101], 3, Dtype::Bf16, extra).with_formats(formats)
    };
    model.capacity = Capacity { max_rows: 64, max_chunks: 3, max_context: 64, page_tokens: 16 };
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
struct Outcome {
    scored: Vec<Vec<Scored>>,
    /// The tiles of the page whose trailers were written, by layer and KV head.
    tiles: BTreeMap<(u32, u32), Vec<u8>>,
}

fn run_rank(family: &str, process_group: ProcessGroup, options: CudaOptions, feeds_back: bool) -> Outcome {
    let mut rig = rank_of(family, process_group.split, options);
    if process_group.split.ranks() > 1 {
        rig.backend.join(process_group).unwrap();
    }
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
    let tiles = rig.tiles(&trailer_write.pages);
    drop(rig);
    assert!(!rig::last_failure().contains("communicator"), "{}", rig::last_failure());
    Outcome { scored, tiles }
}

/// Runs `rank` for each rank, with its GPU. `None` if there are too few GPUs.
fn on_ranks<T: Send>(tp: usize, pp: usize, rank: impl Fn(ProcessGroup, usize) -> T + Sync) -> Option<Vec<T>> {
    // Ranks of two process groups that waited on each other's GPUs would wait for ever. Other tests keep to GPU 0.
    static GPUS: Mutex<()> = Mutex::new(());
    let (_turn, ranks) = (GPUS.lock().unwrap_or_else(PoisonError::into_inner), tp * pp);
    let Some(first) = cuda::gpu_count().checked_sub(ranks) else {
        rig::say_skipped(&format!("TP {tp} with PP {pp} needs {ranks} GPUs"));
        return None;
    };
    let process_group =
        |rank| ProcessGroup { split: Split { tp, pp, rank }, links: (0..ranks).map(|_| None).collect() };
    let (mut process_groups, listener) =
        (Vec::from_iter((0..ranks).map(process_group)), TcpListener::bind("127.0.0.1:0").unwrap());
    for (one, other) in (0..ranks).flat_map(|one| (0..one).map(move |other| (one, other))) {
        process_groups[one].links[other] = Some(TcpStream::connect(listener.local_addr().unwrap()).unwrap());
        process_groups[other].links[one] = Some(listener.accept().unwrap().0);
    }
    let rank = &rank;
    Some(std::thread::scope(|scope| {
        let threads =
            Vec::from_iter(process_groups.into_iter().zip(first..).map(|x| scope.spawn(move || rank(x.0, x.1))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    }))
}

fn run(family: &str, tp: usize, pp: usize, options: CudaOptions, feeds_back: bool) -> Vec<Outcome> {
    on_ranks(tp, pp, |process_group, ordinal| {
        run_rank(family, process_group, CudaOptions { ordinal, ..options }, feeds_back)
    })
    .unwrap_or_default()
}

fn assert_bits_of_a_lone_rank(family: &str, splits: &[(usize, usize, CudaOptions)], feeds_back: bool) {
    let lone = run(family, 1, 1, EAGER, feeds_back).remove(0);
    let logprobs = Vec::from_iter(lone.scored.iter().flatten().map(|scored| scored.logprob.unwrap()));
    assert!(logprobs.len() == 17 && logprobs.iter().all(|x| (-20.0..0.0).contains(x)), "{logprobs:?}");
    for &(tp, pp, options) in splits {
        for (rank, Outcome { scored, tiles }) in run(family, tp, pp, options, feeds_back).into_iter().enumerate() {
            let context = format!("{family}, rank {rank} of TP {tp} with PP {pp}");
            assert!(!tiles.is_empty() && tiles.iter().all(|(label, tile)| *tile == lone.tiles[label]), "{context}");
            let expected = if rank / tp == pp - 1 { lone.scored.clone() } else { vec![Vec::new(); scored.len()] };
            assert_eq!(scored, expected, "{context}");
        }
    }
}

#[test]
fn tensor_parallel_ranks_give_the_bits_of_a_lone_rank_with_uneven_shards_and_a_shared_kv_head() {
    needs_gpu!();
    assert_bits_of_a_lone_rank(GEMMA, &[(1, 1, GRAPHS), (2, 1, EAGER), (2, 1, GRAPHS), (3, 1, GRAPHS)], true);
}

#[test]
fn pipeline_stages_give_the_bits_of_a_lone_rank_though_a_group_has_no_layers() {
    needs_gpu!();
    assert_bits_of_a_lone_rank(GEMMA, &[(1, 2, EAGER), (1, 3, GRAPHS), (2, 2, GRAPHS)], false);
}

#[test]
fn biases_and_norms_over_all_heads_give_the_bits_of_a_lone_rank_when_split() {
    needs_gpu!();
    assert_bits_of_a_lone_rank("qwen2", &[(3, 1, GRAPHS)], true);
    assert_bits_of_a_lone_rank("olmo2", &[(3, 1, GRAPHS), (2, 2, EAGER)], false);
}

/// Two ranks share out each expert's outputs. The experts are too narrow for three, so those share out the experts.
#[test]
fn experts_give_the_bits_of_a_lone_rank_when_split() {
    needs_gpu!();
    assert_bits_of_a_lone_rank("qwen3_moe", &[(1, 1, GRAPHS), (2, 1, EAGER), (3, 1, GRAPHS)], true);
}

#[test]
fn quantized_weights_give_the_bits_of_a_lone_rank_when_split() {
    needs_gpu!();
    assert_bits_of_a_lone_rank("quantized qwen2", &[(3, 1, GRAPHS)], true);
    assert_bits_of_a_lone_rank("quantized qwen3_moe", &[(2, 1, EAGER), (3, 1, GRAPHS)], true);
}

#[test]
fn installed_weights_adapters_and_cached_routes_give_the_bits_of_a_lone_rank_when_split() {
    needs_gpu!();
    assert_bits_of_a_lone_rank("qwen2 for rollouts", &[(3, 1, GRAPHS)], true);
    assert_bits_of_a_lone_rank("quantized olmo2 for rollouts", &[(2, 2, GRAPHS)], false);
    assert_bits_of_a_lone_rank("tiny-qwen3_moe for rollouts", &[(2, 2, GRAPHS)], false);
}

#[test]
fn with_cublas_the_ranks_of_a_stage_still_sample_the_same_tokens() {
    needs_gpu!();
    let ranks = run(GEMMA, 3, 1, CudaOptions { deterministic: false, ..GRAPHS }, true);
    ranks.windows(2).for_each(|pair| assert_eq!(pair[0].scored, pair[1].scored));
}

#[test]
fn ranks_with_different_flags_all_refuse_to_join_and_so_does_one_whose_peer_has_left() {
    needs_gpu!();
    let join = |process_group: ProcessGroup, options| {
        rank_of(GEMMA, process_group.split, options).backend.join(process_group).unwrap_err().to_string()
    };
    let differing = on_ranks(3, 1, |process_group, ordinal| {
        let decode_graphs = process_group.split.rank != 2;
        join(process_group, CudaOptions { ordinal, decode_graphs, ..GRAPHS })
    });
    for error in differing.into_iter().flatten() {
        assert!(error.contains("decode graphs true") && error.contains("decode graphs false"), "{error}");
    }
    on_ranks(1, 2, |process_group, ordinal| {
        if process_group.split.rank == 0 {
            let error = join(process_group, CudaOptions { ordinal, ..GRAPHS });
            assert!(error.contains("rank 1 left"), "{error}");
        }
    });
}

#[test]
fn a_step_that_waits_in_nccl_fails_when_nccl_reports_that_its_network_has() {
    needs_gpu!();
    // SAFETY: the driver is there, and the emulator declares the function so.
    let found = unsafe { cudarc::driver::sys::culib().get::<extern "C" fn(i32)>(b"batonSimFailNetwork") };
    let Ok(&fail_network) = found.as_deref() else { return rig::say_skipped("only the emulator fails on demand") };
    let has_failed = Barrier::new(2);
    let ranks = on_ranks(2, 1, |process_group, ordinal| {
        let (rank, mut rig) =
            (process_group.split.rank, rank_of(GEMMA, process_group.split, CudaOptions { ordinal, ..EAGER }));
        let batch = script(&rig, false, [None; 3]).0.remove(0);
        rig.backend.join(process_group).unwrap();
        if rank == 1 {
            // It holds the other up, and then lets its GPU go.
            has_failed.wait();
            rig.backend.step(&batch, Box::new(|_| ()), Box::new(drop));
            return Ok(Ok(Vec::new()));
        }
        let (finish, result) = mpsc::channel();
        rig.backend.step(&batch, Box::new(|_| ()), Box::new(move |scored| finish.send(scored).unwrap()));
        fail_network(1);
        let result = result.recv_timeout(Duration::from_secs(60));
        fail_network(0);
        has_failed.wait();
        result
    });
    let error = ranks.unwrap().remove(0).unwrap().unwrap_err().to_string();
    assert!(error.contains("NCCL has failed: remote error"), "{error}");
}
