//! A model with every family's operations, split over NCCL, with a thread and a GPU for each rank.

use std::collections::BTreeMap;
use std::net::{TcpListener, TcpStream};
use std::ops::Range;
use std::sync::{Barrier, Mutex, PoisonError, mpsc};
use std::time::Duration;

use baton_batch::{Batch, Chunk, Input, LogitAdjustment, LogitsRequest, NextToken, SamplingParams, TrailerWrite};
use baton_hicache::{Layout, Tag, trailer};
use baton_kernels::cuda::{self, Cuda, CudaOptions};
use baton_kernels::{Activation, Backend, Forward, Group, ProcessGroup, Projection, Shape, Shard, Split};
use baton_request::Scored;
use rand::SeedableRng;
use rand::rngs::SmallRng;

use crate::model;
use crate::rig::{self, EAGER, GRAPHS, Rig, counts};

const LAYERS: usize = 3;
/// The others have a window.
const FULL_LAYER: u32 = 1;

/// No width divides evenly, and three ranks have two, one and three of the query heads.
fn shape(split: Split) -> Shape {
    let shape = model::shape([72, 104, 6, 2, 32, 101]);
    let (embedding_scale, activation) = (8.5, Activation::GeluTanh);
    Shape { embedding_scale, activation, split, max_rows: 64, max_chunks: 3, max_context: 64, ..shape }
}

fn groups(shape: &Shape) -> Vec<Group> {
    let Range { start, end } = shape.shard().kv_heads;
    let group = |(group, (window, theta)): (Group, (Option<usize>, f32))| {
        let layers = shape.split.layers(LAYERS).filter(|&layer| (layer == FULL_LAYER) == window.is_none()).collect();
        let layout = Layout { layers, heads: start as u32..end as u32, ..group.layout };
        let rope_frequencies = (0..16).map(|pair| theta.powf(-(pair as f32) / 16.0)).collect();
        Group { layout, window, rope_frequencies, ..group }
    };
    rig::groups(shape, 0, 16).into_iter().zip([(None, 1e4), (Some(21), 500.0)]).map(group).collect()
}

/// Some rows of a random tensor without end.
fn rows(name: [u32; 2], rows: &Range<usize>, columns: usize) -> Vec<u8> {
    let mut rng = SmallRng::seed_from_u64(u64::from(100 * name[0] + name[1]));
    let values = rig::random(&mut rng, rows.end * columns).into_iter().map(|x| 2.0 * x / (columns as f32).sqrt());
    rig::bf16_bytes(&values.skip(rows.start * columns).collect::<Vec<_>>())
}

fn load(cuda: &mut Cuda, shape: &Shape) -> impl Fn(&mut dyn Forward) + use<> {
    let (split, width) = (shape.split, shape.hidden);
    let Shard { heads, kv_heads, hidden, intermediate, vocab } = shape.shard();
    let qkv = [heads, kv_heads.clone(), kv_heads].map(|heads| 32 * heads.start..32 * heads.end);
    let qkv = |layer, name, columns| Vec::from_iter((name..).zip(&qkv).flat_map(|x| rows([layer, x.0], x.1, columns)));
    let matrix = |cuda: &mut Cuda, bytes: Vec<u8>, columns| cuda.load_matrix(&[rig::tensor(&bytes, columns)]).unwrap();
    let vector = |cuda: &mut Cuda, bytes: Vec<u8>| cuda.load_vector(rig::tensor(&bytes, bytes.len() / 2)).unwrap();
    let table = matrix(cuda, rows([9, 0], &vocab, width), width);
    let last_norm = vector(cuda, rows([9, 1], &(0..width), 1));
    let load_layer = |layer| {
        let [gate, up] = [0, 1].map(|name| rows([layer, name], &intermediate, width));
        let gated = cuda.load_gated(rig::tensor(&gate, width), rig::tensor(&up, width)).unwrap();
        let [output, down] = [(2, 32 * shape.heads), (3, shape.intermediate)]
            .map(|(name, columns)| matrix(cuda, rows([layer, name], &hidden, columns), columns));
        let norms = [4, 5, 6, 7].map(|name| vector(cuda, rows([layer, name], &(0..width), 1)));
        let head_norms = [8, 9].map(|name| vector(cuda, rows([layer, name], &(0..32), 1)));
        let (qkv, bias) = (matrix(cuda, qkv(layer, 10, width), width), vector(cuda, qkv(layer, 13, 1)));
        (layer, [qkv, output, down], gated, norms, head_norms, bias)
    };
    let layers: Vec<_> = split.layers(LAYERS).map(load_layer).collect();
    move |pass| {
        if split.previous().is_some() {
            pass.receive()
        } else {
            pass.embed(table)
        }
        for (index, &(layer, [qkv, output, down], gated, norms, [query, key], bias)) in layers.iter().enumerate() {
            if index == 0 {
                pass.norm(norms[0])
            } else {
                pass.add_and_norm(norms[0])
            }
            pass.linear(Projection::Qkv, qkv);
            pass.add_bias(bias);
            pass.norm_heads(query, key);
            pass.rope_and_store(layer);
            if layer as usize == LAYERS - 1 {
                pass.keep_picked_rows();
            }
            pass.attend(layer);
            pass.linear(Projection::AttentionOutput, output);
            pass.norm_delta(norms[1]);
            pass.add_and_norm(norms[2]);
            pass.gated_linear(gated);
            pass.linear(Projection::Down, down);
            pass.norm_delta(norms[3]);
        }
        if split.next().is_some() {
            return pass.add_and_send();
        }
        pass.add_and_norm(last_norm);
        pass.pick(table);
    }
}

/// Prefills with and without picks, decodes, and last a plan that outgrows its buffer. Graphs of each kind are
/// replayed. With `feeds_back`, a decode takes its tokens from the step before.
fn script(rig: &Rig, feeds_back: bool) -> (Vec<Batch>, Vec<Batch>) {
    let known = |start, rows| Input::Known((start..start + rows).map(|at| (37 * at + rows) as u32 % 101).collect());
    let chunk = |sequence: usize, start, input, adjustments| {
        let chunk = rig.chunk(sequence, start, input);
        let adjustments = vec![LogitAdjustment { token: 0, penalty: 1.0, add: 0.0 }; adjustments];
        let draw = SamplingParams {
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            seed: sequence as u64,
            sample: 0,
            adjustments,
            allowed: None,
        };
        let pick =
            LogitsRequest { row: chunk.rows() as u32 - 1, next_token: NextToken::Sampled(draw), logprobs: Some(3) };
        Chunk { logits_requests: [pick].into(), ..chunk }
    };
    let prefill = |(sequence, start, rows)| chunk(sequence, start, known(start, rows), 0);
    let batch = |chunks| Batch { chunks, trailer_writes: Vec::new() };
    let decode = |step: usize, adjustments| {
        let input = |index| if feeds_back { Input::SampledBy { index } } else { known(step + index as usize, 1) };
        batch((0..3).map(|at| chunk(at, [45, 9, 30][at] + step, input(at as u32), adjustments)).collect())
    };
    let usual = vec![
        batch(vec![rig.chunk(0, 0, known(0, 20))]),
        batch([(0, 20, 24), (1, 0, 7)].map(prefill).to_vec()),
        Batch { chunks: Vec::new(), trailer_writes: vec![stamp(rig)] },
        batch([(0, 44, 1), (1, 7, 2), (2, 0, 30)].map(prefill).to_vec()),
        decode(0, 0),
        decode(1, 0),
    ];
    (usual, vec![decode(2, 2000), decode(3, 0)])
}

fn stamp(rig: &Rig) -> TrailerWrite {
    TrailerWrite { pages: rig.page(0, 1), rows: 16, tag: Tag([7; 16]) }
}

/// What a rank has made.
struct Outcome {
    logits_requests: Vec<Vec<Scored>>,
    /// Of the stamped page, by layer and KV head.
    tiles: BTreeMap<(u32, u32), Vec<u8>>,
}

fn run_rank(team: ProcessGroup, options: CudaOptions, feeds_back: bool) -> Outcome {
    let shape = shape(team.split);
    let mut rig = Rig::new(&shape, options, groups(&shape));
    let pass = load(&mut rig.cuda, &shape);
    if team.split.ranks() > 1 {
        rig.cuda.join(team).unwrap();
    }
    let ((usual, large), before) = (script(&rig, feeds_back), counts());
    let mut steps = Vec::from_iter(usual.iter().map(|batch| rig.issue(batch, &pass)));
    if let Some((before, after)) = before.zip(counts()) {
        assert_eq!(after.synchronisations, before.synchronisations, "a step waited for the device");
        assert_eq!(after.graph_launches > before.graph_launches, options.decode_graphs);
    }
    steps.extend(large.iter().map(|batch| rig.issue(batch, &pass)));
    let (logits_requests, mut tiles, stamp) =
        (steps.into_iter().map(|wait| wait()).collect(), BTreeMap::new(), stamp(&rig));
    for (number, Group { layout, .. }) in rig.groups.iter().enumerate() {
        let page = rig.bytes(number, stamp.pages[number]);
        assert_eq!(trailer::check(layout, stamp.tag, 0, &page), Ok(()));
        let labels = layout.layers.iter().flat_map(|&layer| layout.heads.clone().map(move |head| (layer, head)));
        tiles.extend(labels.zip(page.chunks(layout.tile_bytes()).map(<[u8]>::to_vec)));
    }
    drop(rig);
    assert!(!rig::last_failure().contains("communicator"), "{}", rig::last_failure());
    Outcome { logits_requests, tiles }
}

/// Runs `rank` for each rank, with its GPU. `None` if there are too few GPUs.
fn on_ranks<T: Send>(tp: usize, pp: usize, rank: impl Fn(ProcessGroup, usize) -> T + Sync) -> Option<Vec<T>> {
    // Ranks of two teams that waited on each other's GPUs would wait for ever. Other tests keep to GPU 0.
    static GPUS: Mutex<()> = Mutex::new(());
    let (_turn, ranks) = (GPUS.lock().unwrap_or_else(PoisonError::into_inner), tp * pp);
    let Some(first) = cuda::gpu_count().checked_sub(ranks) else {
        rig::say_skipped(&format!("TP {tp} with PP {pp} needs {ranks} GPUs"));
        return None;
    };
    let team = |rank| ProcessGroup { split: Split { tp, pp, rank }, links: (0..ranks).map(|_| None).collect() };
    let (mut teams, listener) = (Vec::from_iter((0..ranks).map(team)), TcpListener::bind("127.0.0.1:0").unwrap());
    for (one, other) in (0..ranks).flat_map(|one| (0..one).map(move |other| (one, other))) {
        teams[one].links[other] = Some(TcpStream::connect(listener.local_addr().unwrap()).unwrap());
        teams[other].links[one] = Some(listener.accept().unwrap().0);
    }
    let rank = &rank;
    Some(std::thread::scope(|scope| {
        let threads = Vec::from_iter(teams.into_iter().zip(first..).map(|x| scope.spawn(move || rank(x.0, x.1))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    }))
}

fn run(tp: usize, pp: usize, options: CudaOptions, feeds_back: bool) -> Vec<Outcome> {
    on_ranks(tp, pp, |team, ordinal| run_rank(team, CudaOptions { ordinal, ..options }, feeds_back)).unwrap_or_default()
}

fn assert_bits_of_a_lone_rank(splits: &[(usize, usize, CudaOptions)], feeds_back: bool) {
    let lone = run(1, 1, EAGER, feeds_back).remove(0);
    let logprobs = Vec::from_iter(lone.logits_requests.iter().flatten().map(|scored| scored.logprob.unwrap()));
    assert!(logprobs.len() == 17 && logprobs.iter().all(|x| (-20.0..0.0).contains(x)), "{logprobs:?}");
    for &(tp, pp, options) in splits {
        for (rank, Outcome { logits_requests, tiles }) in run(tp, pp, options, feeds_back).into_iter().enumerate() {
            let context = format!("rank {rank} of TP {tp} with PP {pp}");
            assert!(!tiles.is_empty() && tiles.iter().all(|(label, tile)| *tile == lone.tiles[label]), "{context}");
            let expected = if rank / tp == pp - 1 {
                lone.logits_requests.clone()
            } else {
                vec![Vec::new(); logits_requests.len()]
            };
            assert_eq!(logits_requests, expected, "{context}");
        }
    }
}

#[test]
fn tensor_parallel_ranks_give_the_bits_of_a_lone_rank_with_uneven_shards_and_a_shared_kv_head() {
    needs_gpu!();
    assert_bits_of_a_lone_rank(&[(1, 1, GRAPHS), (2, 1, EAGER), (2, 1, GRAPHS), (3, 1, GRAPHS)], true);
}

#[test]
fn pipeline_stages_give_the_bits_of_a_lone_rank_though_a_group_has_no_layers() {
    needs_gpu!();
    assert_bits_of_a_lone_rank(&[(1, 2, EAGER), (1, 3, GRAPHS), (2, 2, GRAPHS)], false);
}

#[test]
fn with_cublas_the_ranks_of_a_stage_still_make_the_same_picks() {
    needs_gpu!();
    let ranks = run(3, 1, CudaOptions { deterministic: false, ..GRAPHS }, true);
    ranks.windows(2).for_each(|pair| assert_eq!(pair[0].logits_requests, pair[1].logits_requests));
}

#[test]
fn ranks_with_different_flags_all_refuse_to_join_and_so_does_one_whose_peer_has_left() {
    needs_gpu!();
    let join = |team: ProcessGroup, options| {
        let shape = shape(team.split);
        Rig::new(&shape, options, groups(&shape)).cuda.join(team).unwrap_err().to_string()
    };
    let differing = on_ranks(3, 1, |team, ordinal| {
        let decode_graphs = team.split.rank != 2;
        join(team, CudaOptions { ordinal, decode_graphs, ..GRAPHS })
    });
    for error in differing.into_iter().flatten() {
        assert!(error.contains("decode graphs true") && error.contains("decode graphs false"), "{error}");
    }
    on_ranks(1, 2, |team, ordinal| {
        if team.split.rank == 0 {
            let error = join(team, CudaOptions { ordinal, ..GRAPHS });
            assert!(error.contains("rank 1 left"), "{error}");
        }
    });
}

#[test]
fn a_step_that_waits_in_nccl_fails_when_nccl_reports_that_its_network_has() {
    needs_gpu!();
    // SAFETY: the driver is there, and the stand-in declares the function so.
    let found = unsafe { cudarc::driver::sys::culib().get::<extern "C" fn(i32)>(b"batonSimFailNetwork") };
    let Ok(&fail_network) = found.as_deref() else { return rig::say_skipped("only the stand-in fails on demand") };
    let has_failed = Barrier::new(2);
    let ranks = on_ranks(2, 1, |team, ordinal| {
        let shape = shape(team.split);
        let mut rig = Rig::new(&shape, CudaOptions { ordinal, ..EAGER }, groups(&shape));
        let (pass, batch) = (load(&mut rig.cuda, &shape), script(&rig, false).0.remove(0));
        rig.cuda.join(team).unwrap();
        if shape.split.rank == 1 {
            // It holds the other up, and then lets its GPU go.
            has_failed.wait();
            rig.cuda.step(&batch, &pass, Box::new(|_| ()), Box::new(drop));
            return Ok(Ok(Vec::new()));
        }
        let (finish, result) = mpsc::channel();
        rig.cuda.step(&batch, &pass, Box::new(|_| ()), Box::new(move |scored| finish.send(scored).unwrap()));
        fail_network(1);
        let result = result.recv_timeout(Duration::from_secs(60));
        fail_network(0);
        has_failed.wait();
        result
    });
    let error = ranks.unwrap().remove(0).unwrap().unwrap_err().to_string();
    assert!(error.contains("NCCL has failed: remote error"), "{error}");
}
