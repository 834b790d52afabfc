//! Whole passes: against the CPU's arithmetic, eager against graphs, and with steps in flight.

use baton_batch::{Batch, Choice, Chunk, Draw, Input, Nudge, Pick, Stamp};
use baton_hicache::{PageId, Tag, trailer};
use baton_kernels::cuda::CudaOptions;
use baton_kernels::{Backend, Dtype, Forward, Projection, Shape};
use baton_request::Scored;

use crate::model::{LAYERS, Model, Weights};
use crate::rig::{self, Counts, EAGER, GRAPHS, Rig, assert_close, counts};

fn small_model() -> Model {
    let mut model = Model::new([32, 40, 2, 1, 32, 50], Dtype::Bf16, Some(21));
    model.shape = Shape { max_rows: 200, max_chunks: 100, max_context: 640, ..model.shape };
    model
}

type Pass = Box<dyn Fn(&mut dyn Forward)>;

struct Loaded {
    rig: Rig,
    pass: Pass,
}

impl Loaded {
    fn new(model: &Model, options: CudaOptions, page_tokens: usize) -> Self {
        let mut groups = rig::groups(&model.shape, LAYERS as u32, page_tokens);
        for (layer, group) in groups.iter_mut().enumerate() {
            (group.window, group.rope_frequencies) = (model.window(layer), model.frequencies(layer));
        }
        let mut rig = Rig::new(&model.shape, options, groups);
        Self { pass: load(model, &mut rig.cuda), rig }
    }

    /// Its last row is sampled.
    fn chunk(&self, sequence: usize, start: usize, input: Input) -> Chunk {
        let chunk = self.rig.chunk(sequence, start, input);
        let (seed, nudges) = (sequence as u64, Vec::new());
        let draw = Draw { temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0, seed, sample: 0, nudges };
        let pick = Pick { row: chunk.rows() as u32 - 1, choice: Choice::Draw(draw), logprobs: Some(0) };
        Chunk { picks: vec![pick], ..chunk }
    }

    fn run(&mut self, chunks: Vec<Chunk>) -> Vec<Scored> {
        self.rig.run(chunks, &self.pass)
    }

    /// The logprob of each token but the first, computed `step` tokens at a time.
    fn score(&mut self, tokens: &[u32], step: usize) -> Vec<f32> {
        let mut logprobs = Vec::new();
        for (index, piece) in tokens[..tokens.len() - 1].chunks(step).enumerate() {
            let next = &tokens[index * step + 1..][..piece.len()];
            let pick = |(row, &token)| Pick { row, choice: Choice::Given(token), logprobs: Some(0) };
            let chunk = self.rig.chunk(0, index * step, Input::Known(piece.to_vec()));
            let scored = self.run(vec![Chunk { picks: (0..).zip(next).map(pick).collect(), ..chunk }]);
            logprobs.extend(scored.iter().map(|scored| scored.logprob.unwrap()));
        }
        logprobs
    }
}

fn load(model: &Model, backend: &mut dyn Backend) -> Pass {
    let table = backend.load_matrix(&[model.table.tensor()]).unwrap();
    let first_norm = backend.load_vector(model.first_norm.tensor()).unwrap();
    let mut layers = Vec::new();
    for layer in &model.layers {
        let qkv = backend.load_matrix(&layer.qkv.each_ref().map(Weights::tensor)).unwrap();
        let [output, down] = [&layer.output, &layer.down].map(|x| backend.load_matrix(&[x.tensor()]).unwrap());
        let gated = backend.load_gated(layer.gate.tensor(), layer.up.tensor()).unwrap();
        let norms = layer.norms.each_ref().map(|norm| backend.load_vector(norm.tensor()).unwrap());
        layers.push((qkv, output, gated, down, norms));
    }
    Box::new(move |pass| {
        pass.embed(table);
        pass.norm(first_norm);
        for (layer, &(qkv, output, gated, down, norms)) in (0..).zip(&layers) {
            pass.linear(Projection::Qkv, qkv);
            pass.rope_and_store(layer);
            if layer as usize == LAYERS - 1 {
                pass.keep_picked_rows();
            }
            pass.attend(layer);
            pass.linear(Projection::AttentionOutput, output);
            pass.add_and_norm(norms[0]);
            pass.gated_linear(gated);
            pass.linear(Projection::Down, down);
            pass.add_and_norm(norms[1]);
        }
        pass.pick(table);
    })
}

#[test]
fn a_pass_is_close_to_the_cpus_in_both_modes_prefilled_and_decoded() {
    needs_gpu!();
    let model = small_model();
    let tokens = model.tokens(41, 1);
    let logprob = |(logits, &next): (&Vec<f32>, &u32)| {
        f64::from(logits[next as usize]) - logits.iter().map(|&x| f64::from(x).exp()).sum::<f64>().ln()
    };
    let expected: Vec<_> = model.logits(&tokens).iter().zip(&tokens[1..]).map(logprob).collect();
    for (deterministic, step) in [(false, 1), (false, 13), (true, 40)] {
        let got = Loaded::new(&model, CudaOptions { deterministic, ..GRAPHS }, 16).score(&tokens, step);
        assert_eq!(got.len(), expected.len());
        // The CPU keeps activations in f32, and the GPU rounds them to bf16 about twenty times on the way.
        got.iter().zip(&expected).for_each(|(&got, &cpu)| assert_close(got, cpu, 0.1, (deterministic, step)));
    }
}

#[test]
fn deterministic_logprobs_do_not_depend_on_chunks_pages_or_graphs_with_room_for_one_request() {
    needs_gpu!();
    let mut model = small_model();
    model.shape.max_chunks = 1;
    let tokens = model.tokens(71, 2);
    let whole = rig::bits(&Loaded::new(&model, EAGER, 16).score(&tokens, 70));
    for (page_tokens, step) in [(16, 1), (5, 9), (16, 33)] {
        assert_eq!(rig::bits(&Loaded::new(&model, GRAPHS, page_tokens).score(&tokens, step)), whole, "steps of {step}");
    }
}

/// Runs `chunks` eagerly and from graphs, until those have been replayed, with NaN in the scratch page.
fn assert_replay_equals_eager(eager: &mut Loaded, graphs: &mut Loaded, chunks: &[Chunk], is_captured: bool) {
    let expected = eager.run(chunks.to_vec());
    if !is_captured {
        graphs.run(chunks.to_vec());
    }
    graphs.rig.poison(|page| page == PageId::SCRATCH);
    let before = counts();
    assert_eq!(graphs.run(chunks.to_vec()), expected);
    assert!(expected.iter().all(|scored| scored.logprob.unwrap() > -50.0), "{expected:?}");
    assert!(before.is_none_or(|before| counts().unwrap().graph_launches > before.graph_launches));
}

#[test]
fn a_decode_graph_equals_eager_under_at_and_over_each_bucket() {
    needs_gpu!();
    let model = small_model();
    let [mut eager, mut graphs] = [EAGER, GRAPHS].map(|options| Loaded::new(&model, options, 16));
    for loaded in [&mut eager, &mut graphs] {
        for start in [0, 176, 352] {
            loaded.run(vec![loaded.chunk(0, start, Input::Known(model.tokens(176, start as u64)))]);
        }
    }
    // Sequences that share all of sequence 0 up to a page boundary, and go on in a page of their own.
    let chunk = |loaded: &Loaded, (index, token): (usize, u32)| {
        let start = if index == 2 { 528 } else { 16 * (index % 3) };
        let mut chunk = loaded.chunk(0, start, Input::Known(vec![token]));
        let own = loaded.rig.page(1 + index % 2, index / 2);
        chunk.pages.iter_mut().zip(own).for_each(|(table, page)| *table.last_mut().unwrap() = page);
        chunk
    };
    let buckets = [1, 2, 4, 8, 16, 24, 32, 64];
    let mut sizes: Vec<usize> = buckets.iter().flat_map(|&x| [x - 1, x, x + 1]).filter(|&x| x > 0).collect();
    sizes.sort_unstable();
    sizes.dedup();
    for size in sizes {
        let chunks: Vec<_> =
            model.tokens(size, size as u64).into_iter().enumerate().map(|x| chunk(&eager, x)).collect();
        assert_replay_equals_eager(&mut eager, &mut graphs, &chunks, size > 2 && buckets.contains(&size));
    }
}

#[test]
fn prefill_graphs_equal_eager_under_at_and_over_each_bucket() {
    needs_gpu!();
    let model = small_model();
    let [mut eager, mut graphs] = [EAGER, GRAPHS].map(|options| Loaded::new(&model, options, 16));
    // The last bucket is cut short by the most that a batch can hold.
    for (bucket, size) in [16, 32, 48, 128, 192].into_iter().flat_map(|x| [x - 1, x, x + 1].map(|size| (x, size))) {
        let chunk = |sequence, rows| eager.chunk(sequence, 0, Input::Known(model.tokens(rows, size as u64)));
        let chunks = [chunk(0, size - 4), chunk(1, 1), chunk(2, 3)];
        [&eager, &graphs].iter().for_each(|loaded| loaded.rig.poison(|_| true));
        assert_replay_equals_eager(&mut eager, &mut graphs, &chunks, size == bucket);
    }
}

/// Two sequences' tokens, with a page stamped on the way. With `ahead`, each step is issued before the last has ended.
fn generate(loaded: &mut Loaded, ahead: bool) -> Vec<Vec<Scored>> {
    let stamp = Stamp { pages: loaded.rig.page(0, 0), rows: 16, tag: Tag([9; 16]) };
    let prompts = (0..2).map(|sequence| loaded.chunk(sequence, 0, Input::Known(vec![sequence as u32 + 3; 13])));
    let mut running = Some(loaded.rig.issue(&Batch { chunks: prompts.collect(), stamps: Vec::new() }, &loaded.pass));
    let mut steps: Vec<Vec<Scored>> = Vec::new();
    for position in 13..20 {
        steps.extend(running.take_if(|_| !ahead).map(|wait| wait()));
        // The sequences change places in every step.
        let chunk = |place: usize| {
            let known = || Input::Known(vec![steps[steps.len() - 1][1 - place].id]);
            let input = if ahead { Input::SampledBy { pick: 1 - place as u32 } } else { known() };
            loaded.chunk((place + position) % 2, position, input)
        };
        let stamps = if position == 15 { vec![stamp.clone()] } else { Vec::new() };
        let next = loaded.rig.issue(&Batch { chunks: vec![chunk(0), chunk(1)], stamps }, &loaded.pass);
        steps.extend(running.replace(next).map(|wait| wait()));
    }
    steps.extend(running.map(|wait| wait()));
    for (number, group) in loaded.rig.groups.iter().enumerate() {
        assert_eq!(trailer::check(&group.layout, stamp.tag, 0, &loaded.rig.bytes(number, stamp.pages[number])), Ok(()));
    }
    steps
}

#[test]
fn a_step_takes_its_tokens_from_the_one_still_in_flight() {
    needs_gpu!();
    let expected = generate(&mut Loaded::new(&small_model(), EAGER, 16), false);
    assert!(expected.iter().any(|step| step[0].id != step[1].id));
    for options in [EAGER, GRAPHS] {
        assert_eq!(generate(&mut Loaded::new(&small_model(), options, 16), true), expected);
    }
}

#[test]
fn issuing_a_step_never_waits_for_the_device_and_a_decode_step_is_one_graph() {
    needs_gpu!();
    if counts().is_none() {
        return rig::say_skipped("only the stand-in counts waits");
    }
    for options in [EAGER, GRAPHS, CudaOptions { deterministic: false, ..GRAPHS }] {
        let mut loaded = Loaded::new(&small_model(), options, 16);
        for (round, rows) in [(0, 16), (0, 1), (1, 16), (1, 1)] {
            let stamps = (rows == 16).then(|| Stamp { pages: loaded.rig.page(0, 0), rows: 16, tag: Tag([0; 16]) });
            let chunks = vec![loaded.chunk(0, 0, Input::Known(vec![1; rows]))];
            let before = counts().unwrap();
            loaded.rig.issue(&Batch { chunks, stamps: stamps.into_iter().collect() }, &loaded.pass)();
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
fn a_plan_that_outgrows_its_buffers_runs_behind_a_step_in_flight_and_graphs_follow_it() {
    needs_gpu!();
    let mut model = Model::new([8, 8, 1, 1, 32, 2000], Dtype::Bf16, None);
    model.shape = Shape { max_rows: 1, max_chunks: 1, max_context: 16, ..model.shape };
    let mut loaded = Loaded::new(&model, GRAPHS, 16);
    let usual = Batch { chunks: vec![loaded.chunk(0, 0, Input::Known(vec![7]))], stamps: Vec::new() };
    let mut large = usual.clone();
    let Choice::Draw(draw) = &mut large.chunks[0].picks[0].choice else { unreachable!() };
    let ban = |token| Nudge { token, penalty: 1.0, add: f32::NEG_INFINITY };
    draw.nudges = (0..2000).filter(|&token| token != 1234).map(ban).collect();
    let steps = [&usual, &usual, &large, &large, &usual].map(|batch| loaded.rig.issue(batch, &loaded.pass));
    let [first, second, third, fourth, fifth] = steps.map(|wait| wait());
    assert_eq!((third[0].id, fourth[0].id), (1234, 1234));
    assert_eq!((&second, &fifth), (&first, &first));
}
