//! Several sets of weights in one back end.

use std::sync::atomic::{AtomicBool, Ordering};

use baton_batch::{Batch, Input, WeightsId};
use baton_kernels::cuda::{Cuda, CudaOptions};
use baton_kernels::{Backend, BackendError, Loader, Prepared};
use baton_program::{Dtype, Tensor, WeightError, WeightSource};
use baton_request::Scored;
use serde_json::json;

use crate::common::{Model, QUANTIZATIONS, Rig, recurrent};
use crate::passes::sampled;
use crate::rig::{self, GRAPHS, counts, free_bytes, on_gpu};

const FIRST: WeightsId = WeightsId(0);
const SECOND: WeightsId = WeightsId(7);

fn small(family: &str) -> Model {
    let model = Model::with(family, [72, 40, 2, 1, 32, 50], 1, Dtype::Bf16, json!({"num_local_experts": 4}));
    model.with_capacity(|it| (it.max_rows, it.max_context) = (272, 272))
}

fn load(loader: &dyn Loader, source: &dyn WeightSource) -> Result<Prepared, BackendError> {
    loader.weights(source, &mut |_| Ok(None))
}

pub fn install(rig: &mut Rig<Cuda>, id: WeightsId, model: &Model) {
    let prepared = load(&*rig.backend.loader(), model).unwrap();
    rig.backend.install_weights(id, prepared).unwrap();
}

/// Step `index` of a sequence: a prompt of `prompt` tokens, and then one token at a time.
fn step(rig: &Rig<Cuda>, weights: WeightsId, sequence: usize, prompt: usize, index: usize) -> Batch {
    let (start, rows) = if index == 0 { (0, prompt) } else { (prompt + index - 1, 1) };
    let chunk = sampled(rig, sequence, start, Input::Known(rig.model.tokens(rows, index as u64)));
    Batch { chunks: vec![chunk], weights, ..Batch::default() }
}

fn answer(rig: &mut Rig<Cuda>, weights: WeightsId, sequence: usize, prompt: usize) -> Vec<Vec<Scored>> {
    (0..3).map(|index| rig.issue(&step(rig, weights, sequence, prompt, index))()).collect()
}

/// Steps alternate between the two sets, and none waits for the one before.
fn check_alternation(first: &Model, second: &Model, options: CudaOptions, prompt: usize, case: &str) {
    let expected = [(0, first), (1, second)].map(|(at, model)| answer(&mut on_gpu(model, options), FIRST, at, prompt));
    assert_ne!(expected[0], answer(&mut on_gpu(second, options), FIRST, 0, prompt), "{case}");
    let mut rig = on_gpu(first, options);
    install(&mut rig, SECOND, second);
    let issue = |at: usize| (at, rig.issue(&step(&rig, [FIRST, SECOND][at % 2], at % 2, prompt, at / 2)));
    for (at, wait) in Vec::from_iter((0..6).map(issue)) {
        assert_eq!(wait(), expected[at % 2][at / 2], "{case}, step {at}");
    }
}

#[test]
fn steps_that_alternate_between_two_sets_have_the_bits_of_a_fresh_back_end_on_each_in_every_kind_of_layer() {
    needs_gpu!();
    let latent = Model::latent("deepseek_v3", [2, 32, 8, 32, 24], 1, Dtype::Bf16, json!({}));
    let streams = recurrent("glm5_next", [32, 40, 2, 2, 32, 50], 2, [2, 2, 64, 64]);
    for (case, model) in [("biases", small("qwen2")), ("experts", small("gpt_oss")), ("MLA", latent), ("KDA", streams)]
    {
        check_alternation(&model, &model.reseeded(1, Dtype::F32), GRAPHS, 9, case);
    }
}

#[test]
fn an_installed_set_has_the_bits_of_a_fresh_back_end_in_every_format() {
    needs_gpu!();
    let model = small("llama");
    let mut rig = on_gpu(&model, GRAPHS);
    for format in QUANTIZATIONS {
        let quantized = model.clone().with_formats([Some(format)]);
        // The id is used again, so a graph that outlived its set would be replayed.
        drop(rig.backend.remove_weights(FIRST).unwrap());
        install(&mut rig, FIRST, &quantized);
        let expected = answer(&mut on_gpu(&quantized, GRAPHS), FIRST, 0, 5);
        assert_eq!(answer(&mut rig, FIRST, 0, 5), expected, "{}", format.name);
    }
}

#[test]
fn sets_of_floats_and_of_quantized_weights_alternate_in_steps_that_are_long_enough_for_cublas() {
    needs_gpu!();
    let (floats, options) = (small("llama"), CudaOptions { deterministic: false, ..GRAPHS });
    let quantized = floats.clone().with_formats([Some(QUANTIZATIONS[6])]);
    check_alternation(&floats, &quantized, options, 260, "floats first");
    let (floats, options) = (small("mixtral"), GRAPHS);
    check_alternation(&floats.clone().with_formats([Some(QUANTIZATIONS[6]), None]), &floats, options, 9, "experts");
}

#[test]
fn sets_load_and_are_freed_on_another_thread_while_steps_capture_their_graphs() {
    needs_gpu!();
    let (model, is_done) = (small("llama"), AtomicBool::new(false));
    let (mut rig, mut alone) = (on_gpu(&model, GRAPHS), on_gpu(&model, GRAPHS));
    let (loader, other) = (rig.backend.loader(), model.reseeded(1, Dtype::F32));
    let answers = |rig: &mut Rig<Cuda>| Vec::from_iter((1..6).map(|size| answer(rig, FIRST, 0, 16 * size)));
    let (got, last) = std::thread::scope(|scope| {
        let loads = scope.spawn(|| {
            std::iter::repeat_with(|| load(&*loader, &other).unwrap()).find(|_| is_done.load(Ordering::Relaxed))
        });
        // The other thread must end even if a step fails.
        let got = scope.spawn(|| answers(&mut rig)).join();
        is_done.store(true, Ordering::Relaxed);
        (got.unwrap(), loads.join().unwrap().unwrap())
    });
    assert_eq!(got, answers(&mut alone));
    rig.backend.install_weights(SECOND, last).unwrap();
    assert_eq!(answer(&mut rig, SECOND, 0, 9), answer(&mut on_gpu(&other, GRAPHS), FIRST, 0, 9));
}

#[test]
fn installing_and_removing_wait_for_nothing_and_a_set_outlasts_the_steps_in_flight_that_read_it() {
    needs_gpu!();
    let model = small("llama");
    let (mut rig, expected) = (on_gpu(&model, GRAPHS), answer(&mut on_gpu(&model, GRAPHS), FIRST, 0, 9));
    let (second, before) = (load(&*rig.backend.loader(), &model).unwrap(), counts());
    let in_flight = [0, 1].map(|index| rig.issue(&step(&rig, FIRST, 0, 9, index)));
    rig.backend.install_weights(SECOND, second).unwrap();
    let removed = rig.backend.remove_weights(FIRST).unwrap();
    assert_eq!(counts().map(|it| it.synchronisations), before.map(|it| it.synchronisations));
    drop(removed);
    assert_eq!(in_flight.map(|wait| wait()), expected[..2]);
    assert_eq!(rig.issue(&step(&rig, SECOND, 0, 9, 2))(), expected[2]);
}

#[test]
fn a_set_that_is_missing_or_in_use_or_another_back_ends_is_refused_and_steps_go_on() {
    needs_gpu!();
    let model = small("llama");
    let (mut rig, mut other) = (on_gpu(&model, GRAPHS), on_gpu(&model, GRAPHS));
    let [own, foreign] = [&rig, &other].map(|rig| load(&*rig.backend.loader(), &model).unwrap());
    assert!(rig.backend.install_weights(FIRST, own).unwrap_err().to_string().contains("in use"));
    assert!(rig.backend.install_weights(SECOND, foreign).unwrap_err().to_string().contains("another back end"));
    assert!(rig.start(&step(&rig, SECOND, 0, 9, 0))().0.unwrap_err().to_string().contains("not installed"));
    assert!(rig.backend.remove_weights(SECOND).is_none());
    assert_eq!(answer(&mut rig, FIRST, 0, 9), answer(&mut other, FIRST, 0, 9));
}

#[test]
fn a_back_end_with_no_weights_has_freed_them_and_its_memory_is_flat_over_many_sets() {
    let Some((_turn, options)) = rig::gpu_to_itself() else { return };
    let model = small("mixtral").with_formats([Some(QUANTIZATIONS[6]), None]);
    let mut rig = on_gpu(&model, CudaOptions { deterministic: false, ..options });
    let (expected, free, bytes) = (answer(&mut rig, FIRST, 0, 9), free_bytes(&rig), rig.backend.weight_bytes());
    for id in (0..4).map(WeightsId) {
        drop(rig.backend.remove_weights(id).unwrap());
        assert!(rig.backend.weight_bytes() == 0 && free_bytes(&rig) >= free + bytes);
        install(&mut rig, WeightsId(id.0 + 1), &model);
        assert_eq!(answer(&mut rig, WeightsId(id.0 + 1), 0, 9), expected);
        assert_eq!((free_bytes(&rig), rig.backend.weight_bytes()), (free, bytes));
    }
}

/// Calls its function before it gives each tensor.
struct Watched<'a>(&'a Model, &'a dyn Fn(&str));

impl WeightSource for Watched<'_> {
    fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor, WeightError> {
        self.1(name);
        self.0.tensor(name, shape)
    }
}

#[test]
fn a_set_that_does_not_fit_leaves_nothing_allocated_and_fits_once_the_old_one_is_gone() {
    let Some((_turn, options)) = rig::gpu_to_itself() else { return };
    let model = Model::of("llama", [72, 1024, 2, 1, 32, 50], 2, Dtype::Bf16, None);
    let mut rig = on_gpu(&model, options);
    let (expected, free, loader) = (answer(&mut rig, FIRST, 0, 3), free_bytes(&rig), rig.backend.loader());

    // Something else takes the memory halfway through the load.
    for left in [0, 64 << 20] {
        let taken = std::cell::OnceCell::new();
        let take =
            |name: &str| _ = name.contains(".1.mlp").then(|| taken.get_or_init(|| rig::take_all_but(&rig, left)));
        assert!(matches!(load(&*loader, &Watched(&model, &take)), Err(BackendError::OutOfMemory(_))));
        assert!(taken.into_inner().is_some());
        assert_eq!(free_bytes(&rig), free);
    }

    let _taken = rig::take_all_but(&rig, (128 << 20) + rig.backend.weight_bytes() / 2);
    let (free, read) = (free_bytes(&rig), std::cell::Cell::new(0));
    let refusal = load(&*loader, &Watched(&model, &|_| read.set(read.get() + 1)));
    assert!(matches!(refusal, Err(BackendError::OutOfMemory(_))) && read.get() <= 2, "{refusal:?}, {read:?}");
    assert_eq!((free_bytes(&rig), &answer(&mut rig, FIRST, 0, 3)), (free, &expected));
    drop(rig.backend.remove_weights(FIRST));
    install(&mut rig, SECOND, &model);
    assert_eq!(answer(&mut rig, SECOND, 0, 3), expected);
}
