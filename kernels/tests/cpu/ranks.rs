//! Ranks, as threads, give the bits of the reference however the model is split and whatever links them.

use std::collections::BTreeMap;
use std::net::{TcpListener, TcpStream};
use std::sync::{Barrier, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use baton_batch::{Batch, Input, TrailerWrite};
use baton_hicache::Tag;
use baton_kernels::cpu::Cpu;
use baton_kernels::{Backend, BackendError, ProcessGroup};
use baton_program::{Dtype, Split};
use serde_json::json;

use crate::common::{Model, QUANTIZATIONS, Rig, SEQUENCES, recurrent};
use crate::passes::{Text, logits_request};
use crate::rig::{on_cpu, paths};

const WINDOW: usize = 20;
const SMALL: [usize; 6] = [64, 64, 2, 1, 32, 64];

/// Which host a rank is on.
type Hosts = fn(usize) -> usize;
const ONE_HOST: Hosts = |_| 0;
const A_HOST_EACH: Hosts = |rank| rank;
pub const TWO_A_HOST: Hosts = |rank| rank / 2;

/// Ranks take a connection with two addresses to be between hosts.
pub fn process_groups(tp: usize, pp: usize, hosts: Hosts) -> Vec<ProcessGroup> {
    let process_group =
        |rank| ProcessGroup { split: Split { tp, pp, rank }, links: (0..tp * pp).map(|_| None).collect() };
    let mut process_groups: Vec<_> = (0..tp * pp).map(process_group).collect();
    for (low, high) in (0..tp * pp).flat_map(|high| (0..high).map(move |low| (low, high))) {
        let listener =
            TcpListener::bind((if hosts(low) == hosts(high) { "127.0.0.1" } else { "127.0.0.2" }, 0)).unwrap();
        process_groups[low].links[high] = Some(TcpStream::connect(listener.local_addr().unwrap()).unwrap());
        process_groups[high].links[low] = Some(listener.accept().unwrap().0);
    }
    process_groups
}

/// Runs `body` on every rank. Neighbours differ in instruction set and in threads.
pub fn together<T: Send>(
    model: &Model,
    process_groups: Vec<ProcessGroup>,
    body: impl Fn(Rig<Cpu>, Split) -> T + Sync,
) -> Vec<T> {
    let run = &|process_group: ProcessGroup| {
        let (split, paths) = (process_group.split, paths());
        let isa = paths[paths.len() - 1 - split.rank % paths.len().min(2)];
        let mut rig = on_cpu(&model.of_rank(split), isa, 2 - split.rank / 2 % 2, 16);
        if split.ranks() > 1 {
            rig.backend.join(process_group).unwrap();
        }
        body(rig, split)
    };
    thread::scope(|scope| {
        let ranks: Vec<_> =
            process_groups.into_iter().map(|process_group| scope.spawn(move || run(process_group))).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

/// Runs two texts side by side, and returns the finished tiles of the last page of one, by layer and head.
fn check_texts(mut rig: Rig<Cpu>, split: Split, texts: &[Text; 2]) -> BTreeMap<(u32, u32), Vec<u8>> {
    for (rows, stride) in [(0..1, 1), (1..30, 4), (30..41, 100), (41..42, 1), (42..60, 1)] {
        let (mut chunks, mut expected) = (Vec::new(), Vec::new());
        for (sequence, text) in texts.iter().enumerate() {
            let (chunk, scored) = text.chunk(&rig, sequence, rows.clone(), stride);
            chunks.push(chunk);
            expected.extend(scored.into_iter().filter(|_| split.next().is_none()));
        }
        assert!(rig.run(chunks) == expected, "rows {rows:?} differ on {split:?}");
    }
    let pages = rig.page(0, 3);
    let write = TrailerWrite { pages: pages.clone(), rows: 12, tag: Tag([7; 16]) };
    let (result, progress) =
        rig.start(&Batch { chunks: Vec::new(), trailer_writes: vec![write], weights: Default::default() })();
    assert!(result == Ok(Vec::new()) && progress.iter().map(|done| done - 1).eq(split.layers(4)));
    rig.tiles(&pages)
}

#[test]
fn ranks_share_out_a_recurrent_layers_value_heads_even_within_a_key_head() {
    for (family, heads) in
        [("qwen3_5_text", [2, 6, 32, 32]), ("qwen3_next", [2, 6, 32, 64]), ("glm5_next", [5, 5, 32, 32])]
    {
        let model = recurrent(family, [128, 128, 4, 4, 32, 128], 4, heads);
        let texts = [0, 1].map(|seed| Text::new(&model, 60, seed));
        let run =
            |tp, pp| together(&model, process_groups(tp, pp, ONE_HOST), |rig, split| check_texts(rig, split, &texts));
        let whole = run(1, 1).remove(0);
        for (tp, pp) in [(2, 1), (3, 2), (4, 1), (1, 4)] {
            let tiles: BTreeMap<_, _> = run(tp, pp).into_iter().flatten().collect();
            assert!(tiles == whole, "{family}, TP {tp}, PP {pp}");
        }
    }
}

#[test]
fn logits_and_pages_are_the_same_for_tp_1_to_4_and_pp_1_to_3() {
    // KV heads that are split unevenly or replicated, and widths that end inside a block.
    let sizes = [[100, 130, 6, 3, 34, 203], [128, 97, 5, 1, 32, 128], [160, 128, 5, 5, 32, 100]];
    let families = ["gemma3_text", "qwen2", "granite", "olmo2", "olmo2", "olmo2"];
    for (case, (family, sizes)) in families.into_iter().zip(sizes.into_iter().cycle()).enumerate() {
        let model = Model::of(family, sizes, 4, Dtype::Bf16, Some(WINDOW));
        let texts = [0, 1].map(|seed| Text::new(&model, 60, seed));
        let run = |process_groups| together(&model, process_groups, |rig, split| check_texts(rig, split, &texts));
        let whole = run(process_groups(1, 1, ONE_HOST)).remove(0);
        assert_eq!(whole.len(), 4 * sizes[3]);
        for (tp, pp) in (1..=4).flat_map(|tp| (1..=3).map(move |pp| (tp, pp))) {
            let ranks = run(process_groups(tp, pp, [ONE_HOST, A_HOST_EACH, TWO_A_HOST][(case + tp + pp) % 3]));
            assert!(
                ranks.iter().flatten().all(|(place, tile)| *tile == whole[place]),
                "{family}, {sizes:?}, TP {tp}, PP {pp}"
            );
            assert!(whole.keys().all(|place| ranks.iter().any(|tiles| tiles.contains_key(place))));
        }
    }
}

#[test]
fn quantized_weights_give_the_same_logits_under_any_split() {
    for family in ["qwen2", "gpt_oss", "granitemoe"] {
        let model = Model::of(family, [100, 130, 6, 3, 34, 203], 4, Dtype::Bf16, Some(WINDOW));
        let mut model = model.with_formats(QUANTIZATIONS.map(Some));
        let texts = [0, 1].map(|seed| Text::new(&model, 60, seed));
        for (tp, ep, pp) in [(2, 1, 2), (3, 1, 1), (4, 2, 1)] {
            model.parallelism.ep = ep;
            together(&model, process_groups(tp, pp, TWO_A_HOST), |rig, split| check_texts(rig, split, &texts));
        }
    }
}

#[test]
fn experts_give_the_same_logits_under_any_tp_and_ep() {
    // With three experts, the last of four ranks has none.
    for (experts, intermediate) in [(8, 130), (3, 40)] {
        let extra = json!({"num_local_experts": experts, "num_experts_per_tok": 2});
        let mut model = Model::with("mixtral", [100, intermediate, 4, 2, 32, 128], 4, Dtype::Bf16, extra);
        let texts = [0, 1].map(|seed| Text::new(&model, 60, seed));
        for (tp, ep, pp) in [(2, 1, 1), (2, 2, 2), (3, 1, 1), (4, 2, 1), (4, 4, 1)] {
            model.parallelism.ep = ep;
            together(&model, process_groups(tp, pp, TWO_A_HOST), |rig, split| check_texts(rig, split, &texts));
        }
    }
}

#[test]
fn a_later_stage_of_gemma4_computes_its_own_per_layer_inputs_and_reads_its_own_shared_kv() {
    let model = Model::gemma4([96, 96, 6, 3, 32, 100], Dtype::Bf16);
    let text = Text::new(&model, 40, 0);
    for (tp, pp) in [(1, 3), (2, 2), (3, 1)] {
        together(&model, process_groups(tp, pp, ONE_HOST), |mut rig, split| {
            for (rows, stride) in [(0..30, 4), (30..39, 100), (39..40, 1)] {
                let (chunk, expected) = text.chunk(&rig, 0, rows, stride);
                assert!(
                    rig.run(vec![chunk]) == if split.next().is_none() { expected } else { Vec::new() },
                    "{split:?}"
                );
            }
        });
    }
}

#[test]
fn ranks_of_one_host_share_memory_that_has_no_name() {
    let model = Model::new(SMALL, Dtype::Bf16, None);
    for (hosts, links) in [(ONE_HOST, (2, 0)), (A_HOST_EACH, (0, 2)), (TWO_A_HOST, (1, 1))] {
        together(&model, process_groups(2, 2, hosts), |rig, _| {
            let description = rig.backend.describe();
            assert!(
                description.contains(&format!("{} by shared memory, {} by TCP", links.0, links.1)),
                "{description}"
            );
            let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
            let rings: Vec<_> = maps.lines().filter(|line| line.contains("baton-ring")).collect();
            assert!(rings.len() >= 2 * links.0 && rings.iter().all(|line| line.contains("/memfd:")), "{rings:?}");
        });
    }
}

#[test]
fn messages_larger_than_any_buffer_cross_each_other() {
    let model = Model::new([33, 33, 2, 1, 32, 200_003], Dtype::Bf16, None);
    let tokens = model.tokens(17, 0);
    let run = |process_groups| {
        together(&model, process_groups, |mut rig, _| {
            rig.run(vec![rig.chunk(0, 0, Input::Known(tokens.clone()), (0..17).map(logits_request).collect())])
        })
    };
    let whole = run(process_groups(1, 1, ONE_HOST)).remove(0);
    for hosts in [ONE_HOST, A_HOST_EACH] {
        assert!(run(process_groups(2, 1, hosts)).iter().all(|scored| *scored == whole));
    }
}

#[test]
fn a_stage_finishes_its_steps_before_the_next_has_started_any() {
    let model = Model::new([2048, 8, 1, 1, 32, 40], Dtype::Bf16, None);
    let steps = |rig: &mut Rig<Cpu>| -> Vec<_> {
        let input = |sequence| Input::Known(model.tokens(600, sequence as u64));
        (0..SEQUENCES)
            .map(|sequence| rig.run(vec![rig.chunk(sequence, 0, input(sequence), vec![logits_request(599)])]))
            .collect()
    };
    let whole = together(&model, process_groups(1, 1, ONE_HOST), |mut rig, _| steps(&mut rig));
    for hosts in [ONE_HOST, A_HOST_EACH] {
        let first_has_finished = Barrier::new(2);
        let stages = together(&model, process_groups(1, 2, hosts), |mut rig, split| {
            let early = (split.stage() == 0).then(|| steps(&mut rig));
            first_has_finished.wait();
            early.unwrap_or_else(|| steps(&mut rig))
        });
        assert!(stages[1] == whole[0]);
    }
}

#[test]
fn a_rank_sleeps_while_it_waits_and_fails_without_announcing_a_layer_when_the_other_goes() {
    let model = Model::new(SMALL, Dtype::Bf16, None);
    for ((tp, pp), hosts) in [(2, 1), (1, 2)].into_iter().flat_map(|sizes| [(sizes, ONE_HOST), (sizes, A_HOST_EACH)]) {
        let waiter = OnceLock::new();
        together(&model, process_groups(tp, pp, hosts), |mut rig, split| {
            if split.rank == 0 {
                let (stat, deadline) = (waiter.wait(), Instant::now() + Duration::from_secs(60));
                while !std::fs::read_to_string(stat).unwrap().contains(") S ") {
                    assert!(Instant::now() < deadline, "the waiting rank is still awake");
                    thread::yield_now();
                }
                return;
            }
            let chunks = vec![rig.chunk(0, 0, Input::Known(vec![1]), vec![logits_request(0)])];
            let batch = Batch { chunks, trailer_writes: Vec::new(), weights: Default::default() };
            waiter.set(std::fs::canonicalize("/proc/thread-self/stat").unwrap()).unwrap();
            let (Err(BackendError::Device(message)), progress) = rig.start(&batch)() else {
                panic!("the step did not fail")
            };
            assert!(message.contains("rank 0 is lost") && progress.is_empty(), "{message}");
            assert!(rig.start(&batch)().0.is_err());
        });
    }
}
