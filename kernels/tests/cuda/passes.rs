//! Whole passes: against the CPU's arithmetic, eager against graphs, and with steps in flight.

use std::collections::BTreeSet;
use std::sync::Arc;

use baton_batch::{
    Batch, Chunk, DeferredParams, Input, LogitAdjustment, LogitsRequest, NextToken, SamplingParams, TrailerWrite,
};
use baton_hicache::{PageId, Tag, trailer};
use baton_kernels::cuda::{Cuda, CudaOptions};
use baton_kernels::{Backend, Capacity};
use baton_program::Dtype;
use baton_request::Scored;

use crate::common::{self, FAMILIES, Model, Rig};
use crate::rig::{self, Counts, EAGER, GRAPHS, assert_close, counts, on_gpu, on_gpu_with_pages};

fn small(family: &str) -> Model {
    let mut model = Model::of(family, [32, 40, 2, 1, 32, 50], 2, Dtype::Bf16, Some(21));
    model.capacity = Capacity { max_rows: 200, max_chunks: 100, max_context: 640, page_tokens: 16 };
    model
}

fn small_model() -> Model {
    small("mistral")
}

/// A chunk whose last row is sampled.
pub fn sampled(rig: &Rig<Cuda>, sequence: usize, start: usize, input: Input) -> Chunk {
    let chunk = rig.chunk(sequence, start, input, Vec::new());
    let params = SamplingParams { temperature: 1.0, seed: sequence as u64, ..SamplingParams::GREEDY };
    let request = LogitsRequest {
        row: chunk.rows() as u32 - 1,
        next_token: NextToken::Sampled(params),
        logprobs: Some(0),
        token_ids: None,
    };
    Chunk { logits_requests: [request].into(), ..chunk }
}

/// The logprob of each token but the first, computed `step` tokens at a time.
pub fn score(rig: &mut Rig<impl Backend>, tokens: &[u32], step: usize) -> Vec<f32> {
    let mut logprobs = Vec::new();
    for (index, piece) in tokens[..tokens.len() - 1].chunks(step).enumerate() {
        let next = &tokens[index * step + 1..][..piece.len()];
        let given = |(row, &token)| LogitsRequest {
            row,
            next_token: NextToken::Given(token),
            logprobs: Some(0),
            token_ids: None,
        };
        let chunk = rig.chunk(0, index * step, Input::Known(piece.to_vec()), (0..).zip(next).map(given).collect());
        logprobs.extend(rig.run(vec![chunk]).iter().map(|scored| scored.logprob.unwrap()));
    }
    logprobs
}

#[test]
fn a_pass_of_every_family_is_close_to_the_references_in_both_modes_prefilled_and_decoded() {
    needs_gpu!();
    for family in FAMILIES {
        let model = small(family);
        let tokens = model.tokens(41, 1);
        let expected = score(&mut Rig::reference(&model), &tokens, 40);
        for (deterministic, step) in [(false, 1), (false, 13), (true, 40)] {
            let got = score(&mut on_gpu(&model, CudaOptions { deterministic, ..GRAPHS }), &tokens, step);
            assert_eq!(got.len(), expected.len());
            // The CPU keeps activations in f32, and the GPU rounds them to bf16 about twenty times on the way.
            for (&got, &cpu) in got.iter().zip(&expected) {
                assert_close(got, cpu.into(), 0.1, (family, deterministic, step));
            }
        }
    }
}

#[test]
fn four_cache_groups_with_heads_of_their_own_are_close_to_the_reference_and_get_their_trailers() {
    needs_gpu!();
    let model = Model::of_mixed_layers().with_capacity(|it| (it.max_rows, it.max_context) = (64, 64));
    let (tokens, mut rig) = (model.tokens(41, 1), on_gpu(&model, GRAPHS));
    let (got, expected) = (score(&mut rig, &tokens, 40), score(&mut Rig::reference(&model), &tokens, 40));
    got.iter().zip(expected).for_each(|(&got, cpu)| assert_close(got, cpu.into(), 0.1, "mixed layers"));
    assert_eq!(rig::bits(&score(&mut rig, &tokens, 1)), rig::bits(&got));
    let write = TrailerWrite { pages: rig.page(0, 1), rows: 9, tag: Tag([9; 16]) };
    rig.issue(&Batch { chunks: Vec::new(), trailer_writes: vec![write.clone()], weights: Default::default() })();
    assert_eq!(write.pages.len(), 4);
    for (group, &page) in write.pages.iter().enumerate() {
        assert_eq!(trailer::check(rig.layout(group), write.tag, 0, &rig.bytes(group, page)), Ok(()));
    }
}

#[test]
fn gemma4_is_close_to_the_reference_with_heads_of_up_to_512_values_and_has_the_same_bits_decoded() {
    needs_gpu!();
    for head_dim in [32, 256] {
        let model = Model::gemma4([32, 40, 2, 2, head_dim, 50], Dtype::Bf16);
        let model = model.with_capacity(|it| (it.max_rows, it.max_context) = (32, 32));
        let (tokens, mut rig) = (model.tokens(26, 1), on_gpu(&model, GRAPHS));
        let (got, expected) = (score(&mut rig, &tokens, 25), score(&mut Rig::reference(&model), &tokens, 25));
        got.iter().zip(expected).for_each(|(&got, cpu)| assert_close(got, cpu.into(), 0.1, head_dim));
        assert_eq!(rig::bits(&score(&mut rig, &tokens[..4], 1)), rig::bits(&got[..3]));
    }
}

#[test]
fn deterministic_logprobs_do_not_depend_on_chunks_pages_or_graphs_with_room_for_one_request() {
    needs_gpu!();
    let mut model = small_model();
    model.capacity.max_chunks = 1;
    let tokens = model.tokens(71, 2);
    let whole = rig::bits(&score(&mut on_gpu(&model, EAGER), &tokens, 70));
    for (page_tokens, step) in [(16, 1), (5, 9), (16, 33)] {
        model.capacity.page_tokens = page_tokens;
        assert_eq!(rig::bits(&score(&mut on_gpu(&model, GRAPHS), &tokens, step)), whole, "steps of {step}");
    }
}

/// Every bucket up to the default `--max-running-requests`.
const DECODE_BUCKETS: [usize; 19] = [1, 2, 4, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256];
const PREFILL_BUCKETS: [usize; 20] =
    [16, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384, 448, 512, 640, 768, 896, 1024];

/// The sizes just under, at and just over each bucket, each with whether it is the first to need its bucket.
fn sizes_around(buckets: &[usize]) -> Vec<(usize, bool)> {
    let sizes: BTreeSet<_> = buckets.iter().flat_map(|&x| [x - 1, x, x + 1]).filter(|&x| x > 0).collect();
    sizes.into_iter().enumerate().map(|(at, size)| (size, at == 0 || buckets.contains(&(size - 1)))).collect()
}

/// Runs `chunks` both ways with NaN in the scratch page, and compares their sampled tokens and the last norm of every
/// row.
/// Gives whether graphs were replayed, if the driver tells.
fn compare_with_eager(eager: &mut Rig<Cuda>, graphs: &mut Rig<Cuda>, chunks: &[Chunk]) -> Option<bool> {
    let rows = chunks.iter().map(Chunk::rows).sum();
    let run = |rig: &mut Rig<Cuda>| {
        rig.poison(|page| page == PageId::SCRATCH);
        rig.backend.write(rig.buffer("normed"), &vec![f32::NAN; rows * rig.model.config().hidden]).unwrap();
        (rig.run(chunks.to_vec()), rig.backend.read(rig.buffer("normed"), rows).unwrap())
    };
    let (expected, before) = (run(eager), counts());
    let got = run(graphs);
    assert!(expected.1.iter().all(|x| x.is_finite()), "{rows} rows");
    assert!(got.0 == expected.0 && rig::bits(&got.1) == rig::bits(&expected.1), "{rows} rows");
    Some(counts()?.graph_launches > before?.graph_launches)
}

#[test]
fn a_decode_graph_equals_eager_under_at_and_over_each_bucket() {
    needs_gpu!();
    let mut model = small_model();
    // The bucket after the last is cut short by the most that a batch can hold.
    model.capacity = Capacity { max_rows: 260, max_chunks: 260, max_context: 16 * 130, ..model.capacity };
    let [mut eager, mut graphs] = [EAGER, GRAPHS].map(|options| on_gpu(&model, options));
    for rig in [&mut eager, &mut graphs] {
        for start in [0, 176, 352] {
            rig.run(vec![sampled(rig, 0, start, Input::Known(model.tokens(176, start as u64)))]);
        }
    }
    // Sequences that share all of sequence 0 up to a page boundary, and go on in a page of their own.
    let chunk = |rig: &Rig<Cuda>, (index, token): (usize, u32)| {
        let start = if index == 2 { 528 } else { 16 * (index % 3) };
        let mut chunk = sampled(rig, 0, start, Input::Known(vec![token]));
        let own = rig.page(1 + index % 2, index / 2);
        Arc::make_mut(&mut chunk.pages).iter_mut().zip(own).for_each(|(table, page)| *table.last_mut().unwrap() = page);
        chunk
    };
    for (size, is_new) in sizes_around(&DECODE_BUCKETS) {
        let chunks = |seed| Vec::from_iter(model.tokens(size, seed).into_iter().enumerate().map(|x| chunk(&eager, x)));
        let (captured, replayed) = (chunks(0), chunks(size as u64));
        if is_new {
            graphs.run(captured);
        }
        assert_ne!(compare_with_eager(&mut eager, &mut graphs, &replayed), Some(false), "{size} rows");
    }
}

/// `lengths` divides a step's rows among its chunks.
fn check_prefill_buckets(max_chunks: usize, lengths: fn(usize) -> Vec<usize>) -> [Rig<Cuda>; 2] {
    let mut model = small_model();
    model.capacity = Capacity { max_rows: 1025, max_chunks, max_context: 1040, ..model.capacity };
    let [mut eager, mut graphs] = [EAGER, GRAPHS].map(|options| on_gpu(&model, options));
    for (size, is_new) in sizes_around(&PREFILL_BUCKETS) {
        let chunk =
            |(sequence, rows)| sampled(&eager, sequence, 0, Input::Known(model.tokens(rows, (size + sequence) as u64)));
        // A graph must not keep the tokens, pages or chunks of the step that it was captured from.
        let captured = Vec::from_iter([2, 0].into_iter().zip(equal_parts(size, max_chunks.min(2))).map(chunk));
        let replayed = Vec::from_iter(lengths(size).into_iter().enumerate().map(chunk));
        // Past the last bucket, a step is launched kernel by kernel.
        let has_graphs = size <= 1024;
        if is_new && has_graphs {
            graphs.run(captured);
        }
        [&eager, &graphs].iter().for_each(|rig| rig.poison(|_| true));
        assert_ne!(compare_with_eager(&mut eager, &mut graphs, &replayed), Some(!has_graphs), "{size} rows");
    }
    [eager, graphs]
}

fn equal_parts(whole: usize, parts: usize) -> impl Iterator<Item = usize> {
    (0..parts).map(move |part| (whole + part) / parts)
}

#[test]
fn prefill_graphs_equal_eager_under_at_and_over_each_bucket() {
    needs_gpu!();
    // The batch is full, so the dummy chunk is one too many for any table that is sized by requests.
    check_prefill_buckets(3, |size| vec![size / 2, 1, size - size / 2 - 1]);
}

#[test]
fn with_room_for_one_request_graphs_equal_eager_under_at_and_over_each_bucket() {
    needs_gpu!();
    let [mut eager, mut graphs] = check_prefill_buckets(1, |size| vec![size]);
    // The last prompt goes on, in the one decode bucket that there is.
    for position in 1025..1028 {
        let chunk = sampled(&eager, 0, position, Input::Known(vec![position as u32 % 50]));
        assert_ne!(compare_with_eager(&mut eager, &mut graphs, &[chunk]), Some(position == 1025), "at {position}");
    }
}

#[test]
fn pages_far_into_a_large_pool_give_the_bits_of_those_at_its_start() {
    needs_gpu!();
    let model = small_model();
    let mut near = on_gpu(&model, GRAPHS);
    // Past 16 GiB, even an offset in words overflows 32 bits.
    let bytes = (near.backend.memory().unwrap().0 / 4 * 3).min(17 << 30);
    if bytes <= 4 << 30 {
        return rig::say_skipped("it needs 6 GiB of GPU memory; on the emulator, set BATON_SIM_MEMORY_MIB");
    }
    // A rig's sequences start at the end of the pool.
    let mut far = on_gpu_with_pages(&model, GRAPHS, &[bytes / near.layout(0).page_bytes(), near.arenas[1].pages()]);
    assert_eq!(generate(&mut far, true), generate(&mut near, true));
    let tokens = model.tokens(100, 3);
    assert_eq!(rig::bits(&score(&mut far, &tokens, 99)), rig::bits(&score(&mut near, &tokens, 99)));
    // Enough scattered pages to be gathered by a kernel.
    let [far, near] = [&far, &near].map(|rig| {
        let spans = Vec::from_iter((0..6).map(|index| rig.layout(0).page_span(rig.page(0, index)[0])));
        let (bytes, layout) = (common::read(&*rig.arenas[0], &spans), rig.layout(0));
        Vec::from_iter(bytes.chunks(layout.tile_bytes()).map(|tile| tile[..layout.body_bytes()].to_vec()))
    });
    assert!(far == near);
}

/// Two sequences' tokens, with one page's trailers written on the way. With `ahead`, each step is issued before the
/// last has ended.
fn generate(rig: &mut Rig<Cuda>, ahead: bool) -> Vec<Vec<Scored>> {
    let write = TrailerWrite { pages: rig.page(0, 0), rows: 16, tag: Tag([9; 16]) };
    let prompts = (0..2).map(|sequence| sampled(rig, sequence, 0, Input::Known(vec![sequence as u32 + 3; 13])));
    let mut running =
        Some(rig.issue(&Batch { chunks: prompts.collect(), trailer_writes: Vec::new(), weights: Default::default() }));
    let mut steps: Vec<Vec<Scored>> = Vec::new();
    for position in 13..20 {
        steps.extend(running.take_if(|_| !ahead).map(|wait| wait()));
        // The sequences change places in every step.
        let chunk = |place: usize| {
            let known = || Input::Known(vec![steps[steps.len() - 1][1 - place].id]);
            let input = if ahead { Input::SampledBy { index: 1 - place as u32 } } else { known() };
            sampled(rig, (place + position) % 2, position, input)
        };
        let trailer_writes = if position == 15 { vec![write.clone()] } else { Vec::new() };
        let next = rig.issue(&Batch { chunks: vec![chunk(0), chunk(1)], trailer_writes, weights: Default::default() });
        steps.extend(running.replace(next).map(|wait| wait()));
    }
    steps.extend(running.map(|wait| wait()));
    for (group, &page) in write.pages.iter().enumerate() {
        assert_eq!(trailer::check(rig.layout(group), write.tag, 0, &rig.bytes(group, page)), Ok(()));
    }
    steps
}

#[test]
fn a_step_takes_its_tokens_from_the_one_still_in_flight() {
    needs_gpu!();
    let expected = generate(&mut on_gpu(&small_model(), EAGER), false);
    assert!(expected.iter().any(|step| step[0].id != step[1].id));
    for options in [EAGER, GRAPHS] {
        assert_eq!(generate(&mut on_gpu(&small_model(), options), true), expected);
    }
}

#[test]
fn issuing_a_step_never_waits_for_the_device_and_a_decode_step_is_one_graph() {
    needs_gpu!();
    if counts().is_none() {
        return rig::say_skipped("only the emulator counts waits");
    }
    for options in [EAGER, GRAPHS, CudaOptions { deterministic: false, ..GRAPHS }] {
        let mut rig = on_gpu(&small_model(), options);
        for (round, rows) in [(0, 16), (0, 1), (1, 16), (1, 1)] {
            let trailer_writes =
                (rows == 16).then(|| TrailerWrite { pages: rig.page(0, 0), rows: 16, tag: Tag([0; 16]) });
            let chunks = vec![sampled(&rig, 0, 0, Input::Known(vec![1; rows]))];
            let before = counts().unwrap();
            rig.issue(&Batch {
                chunks,
                trailer_writes: trailer_writes.into_iter().collect(),
                weights: Default::default(),
            })();
            let after = counts().unwrap();
            assert_eq!(after.synchronisations, before.synchronisations);
            assert_eq!(after.pageable_copies, before.pageable_copies);
            if options.decode_graphs && (round, rows) == (1, 1) {
                assert_eq!(after, Counts { graph_launches: before.graph_launches + 1, ..before });
            }
        }
    }
}

#[test]
fn after_a_warm_up_the_first_step_of_each_size_replays_graphs_and_equals_eager() {
    needs_gpu!();
    for deterministic in [true, false] {
        let model = small_model().with_capacity(|capacity| capacity.max_rows = 48);
        let [mut eager, mut graphs] =
            [EAGER, GRAPHS].map(|options| on_gpu(&model, CudaOptions { deterministic, ..options }));
        graphs.backend.warm_up().unwrap();
        // No step is padded, since that changes cuBLAS's bits.
        for (sequences, rows) in [(1, 16), (2, 24), (1, 1), (4, 1)] {
            let chunk = |sequence| sampled(&eager, sequence, 0, Input::Known(model.tokens(rows, sequence as u64)));
            let chunks = Vec::from_iter((0..sequences).map(chunk));
            assert_ne!(compare_with_eager(&mut eager, &mut graphs, &chunks), Some(false), "{sequences} of {rows}");
        }
    }
}

#[test]
fn deferred_sampling_parameters_give_the_same_tokens_and_cost_a_decode_step_one_more_graph_and_no_wait() {
    needs_gpu!();
    for (options, rows) in [(EAGER, 1), (GRAPHS, 1), (GRAPHS, 5)] {
        let mut rig = on_gpu(&small_model(), options);
        let mut chunks = [0, 1].map(|sequence| sampled(&rig, sequence, 0, Input::Known(vec![3; rows]))).to_vec();
        let NextToken::Sampled(params) = &mut chunks[1].logits_requests[0].next_token else { unreachable!() };
        params.allowed = Some([0, 1 << 9].into());
        let (params, expected) = (params.clone(), rig.run(chunks.clone()));
        assert_eq!(expected[1].id, 41);
        for round in 0..4 {
            let (deferred, params, before) = (DeferredParams::default(), params.clone(), counts());
            chunks[1].logits_requests[0].next_token = NextToken::Deferred(deferred.clone());
            std::thread::spawn(move || deferred.set(params));
            assert_eq!(rig.run(chunks.clone()), expected);
            if let Some((before, after)) =
                before.zip(counts()).filter(|_| options.decode_graphs && (round, rows) == (3, 1))
            {
                assert_eq!(after, Counts { graph_launches: before.graph_launches + 2, ..before });
            }
        }
    }
}

#[test]
fn a_plan_that_outgrows_its_buffers_runs_behind_a_step_in_flight_and_graphs_follow_it() {
    needs_gpu!();
    let mut model = Model::new([8, 8, 1, 1, 32, 2000], Dtype::Bf16, None);
    model.capacity = Capacity { max_rows: 1, max_chunks: 1, max_context: 16, ..model.capacity };
    let mut rig = on_gpu(&model, GRAPHS);
    let usual = Batch {
        chunks: vec![sampled(&rig, 0, 0, Input::Known(vec![7]))],
        trailer_writes: Vec::new(),
        weights: Default::default(),
    };
    let mut large = usual.clone();
    let NextToken::Sampled(params) = &mut large.chunks[0].logits_requests[0].next_token else { unreachable!() };
    let ban = |token| LogitAdjustment { token, penalty: 1.0, add: f32::NEG_INFINITY };
    params.adjustments = (0..2000).filter(|&token| token != 1234).map(ban).collect();
    let steps = [&usual, &usual, &large, &large, &usual].map(|batch| rig.issue(batch));
    let [first, second, third, fourth, fifth] = steps.map(|wait| wait());
    assert_eq!((third[0].id, fourth[0].id), (1234, 1234));
    assert_eq!((&second, &fifth), (&first, &first));
}
