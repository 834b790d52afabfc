//! A back end holds any number of sets of weights, and each gives the bits of a back end that started with it.

use std::sync::Arc;
use std::thread;

use baton_batch::{AdapterId, Batch, Chunk, WeightsId};
use baton_kernels::cpu::Image;
use baton_kernels::{Backend, BackendError, Prepared};
use baton_program::{Adapter, Dtype, Quantizer, Tensor, WeightError, WeightSource};
use baton_request::Scored;
use memmap2::MmapMut;

use crate::common::{FAMILIES, Model, QUANTIZATIONS, Rig, recurrent_models};
use crate::passes::Text;
use crate::ranks::{TWO_A_HOST, process_groups, together};
use crate::rig::{on_cpu, paths};

const SIZES: [usize; 6] = [72, 40, 3, 1, 34, 33];

fn prepare(rig: &Rig<impl Backend>, source: &dyn WeightSource) -> Result<Prepared, BackendError> {
    rig.backend.loader().weights(source, &mut |_| Ok(None))
}

fn install(rig: &mut Rig<impl Backend>, id: u32, model: &Model) {
    let prepared = prepare(rig, model).unwrap();
    rig.backend.install_weights(WeightsId(id), prepared).unwrap();
}

fn run_under(rig: &mut Rig<impl Backend>, id: u32, chunk: Chunk) -> Result<Vec<Scored>, BackendError> {
    rig.start(&Batch { chunks: vec![chunk], weights: WeightsId(id), ..Batch::default() })().0
}

/// Installs each model after the first, and has the steps of their texts take turns.
fn check_in_turn(mut rig: Rig<impl Backend>, models: &[Model], texts: &[Text], case: &str) {
    (1..).zip(&models[1..]).for_each(|(id, model)| install(&mut rig, id, model));
    let is_last_stage = rig.model.program.split.next().is_none();
    for rows in [0..9, 9..10, 10..12] {
        for (index, text) in texts.iter().enumerate() {
            let (chunk, mut expected) = text.chunk(&rig, index, rows.clone(), 1);
            expected.retain(|_| is_last_stage);
            assert!(run_under(&mut rig, index as u32, chunk) == Ok(expected), "{case}: set {index}, rows {rows:?}");
        }
    }
}

fn texts_of(models: &[Model]) -> Vec<Text> {
    let texts = Vec::from_iter(models.iter().map(|model| Text::new(model, 12, 0)));
    assert!(texts[0].expected != texts[1].expected);
    texts
}

#[test]
fn steps_take_turns_under_sets_of_any_format_with_the_bits_of_a_fresh_back_end() {
    let dense = FAMILIES.map(|family| (family, Model::of(family, SIZES, 2, Dtype::Bf16, Some(9))));
    for (index, (family, mut first)) in dense.into_iter().chain(recurrent_models()).enumerate() {
        if index % 3 == 0 {
            first.program.quantize(Quantizer::NAMED[index / 3 % 3]);
        }
        let formats = QUANTIZATIONS.into_iter().map(Some).chain([None]).cycle().skip(index).step_by(3).take(5);
        let others = [first.reseeded(1, Dtype::F16), first.reseeded(2, Dtype::F32).with_formats(formats)];
        let models = [&[first][..], &others].concat();
        let texts = texts_of(&models);
        check_in_turn(Rig::reference(&models[0]), &models, &texts, family);
        for isa in paths() {
            check_in_turn(on_cpu(&models[0], isa, 2, 16), &models, &texts, &format!("{family} on {isa}"));
        }
    }
}

#[test]
fn each_rank_of_any_split_loads_its_own_part_of_a_further_set() {
    let mut first = Model::of("qwen3_moe", [100, 130, 6, 3, 34, 203], 4, Dtype::Bf16, None);
    let models = [first.clone(), first.reseeded(1, Dtype::Bf16)];
    let texts = texts_of(&models);
    for (tp, ep, pp) in [(2, 1, 2), (4, 2, 1)] {
        first.parallelism.ep = ep;
        together(&first, process_groups(tp, pp, TWO_A_HOST), |rig, split| {
            check_in_turn(rig, &models, &texts, &format!("{split:?}"));
        });
    }
}

#[test]
fn a_set_loads_on_another_thread_while_steps_keep_their_bits() {
    let first = Model::plain([256, 512, 4, 2, 64, 500]);
    let models = [first.reseeded(1, Dtype::Bf16), first];
    let (texts, mut rig) = (texts_of(&models), on_cpu(&models[1], *paths().last().unwrap(), 2, 16));
    let loader = rig.backend.loader();
    let prepared = thread::scope(|scope| {
        let loading = scope.spawn(|| loader.weights(&models[0], &mut |_| Ok(None)));
        while !loading.is_finished() {
            texts[1].check(&mut rig, [5], "during a load");
        }
        loading.join().unwrap().unwrap()
    });
    drop(rig.backend.remove_weights(WeightsId(0)).unwrap());
    rig.backend.install_weights(WeightsId(0), prepared).unwrap();
    texts[0].check(&mut rig, [5], "after a load");
}

fn check_missing_and_misplaced(mut rig: Rig<impl Backend>, model: &Model) {
    let (text, loader) = (Text::new(model, 4, 0), rig.backend.loader());
    let (chunk, expected) = text.chunk(&rig, 0, 0..4, 1);
    let said = |error: BackendError| error.to_string();
    assert!(said(run_under(&mut rig, 3, chunk.clone()).unwrap_err()).contains("WeightsId(3) is not installed"));
    let adapted = Chunk { adapter: Some(AdapterId(7)), ..chunk.clone() };
    assert!(rig.refusal(vec![adapted]).contains("AdapterId(7) is not installed"));
    let again = prepare(&rig, model).unwrap();
    assert!(said(rig.backend.install_weights(WeightsId(0), again).unwrap_err()).contains("in use"));
    let adapter = loader.adapter(&Adapter::default()).unwrap();
    assert!(said(rig.backend.install_weights(WeightsId(1), adapter).unwrap_err()).contains("something else"));

    let first = rig.backend.remove_weights(WeightsId(0)).unwrap();
    assert!(rig.backend.remove_weights(WeightsId(0)).is_none() && rig.backend.weight_bytes() == 0);
    assert!(rig.refusal(vec![chunk.clone()]).contains("WeightsId(0) is not installed"));
    rig.backend.install_weights(WeightsId(5), first).unwrap();
    assert!(run_under(&mut rig, 5, chunk) == Ok(expected));
}

#[test]
fn a_step_fails_without_its_weights_or_its_adapter_and_the_next_one_is_unharmed() {
    let model = Model::plain(SIZES);
    check_missing_and_misplaced(Rig::reference(&model), &model);
    check_missing_and_misplaced(on_cpu(&model, *paths().last().unwrap(), 2, 16), &model);
}

#[test]
fn a_checkpoint_that_cannot_be_read_fails_its_load_and_nothing_else() {
    struct Lacking<'a>(&'a Model);
    impl WeightSource for Lacking<'_> {
        fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor, WeightError> {
            if name.contains("1.mlp.up_proj") { Err(WeightError(name.to_owned())) } else { self.0.tensor(name, shape) }
        }
    }
    let model = Model::plain(SIZES);
    let mut rig = on_cpu(&model, *paths().last().unwrap(), 2, 16);
    assert!(matches!(prepare(&rig, &Lacking(&model)), Err(BackendError::Weights(_))));
    let spoiled = model.clone().with_tensor("model.norm.weight", vec![f32::NAN; SIZES[0]]);
    assert!(prepare(&rig, &spoiled).unwrap_err().to_string().contains("model.norm.weight"));
    Text::new(&model, 4, 0).check(&mut rig, [4], "after two failed loads");
}

#[test]
fn a_further_set_computes_from_its_image_and_lets_go_of_it_when_it_is_dropped() {
    struct Shared(Arc<MmapMut>);
    impl AsRef<[u8]> for Shared {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    let first = Model::plain(SIZES);
    let second = first.reseeded(1, Dtype::Bf16);
    let (mut rig, mut image) = (on_cpu(&first, *paths().last().unwrap(), 2, 16), None);
    let prepared = rig.backend.loader().weights(&second, &mut |mut packer| {
        let mut bytes = Vec::new();
        packer.write(&mut bytes).unwrap();
        let mut memory = MmapMut::map_anon(bytes.len()).unwrap();
        memory.copy_from_slice(&bytes);
        // SAFETY: this packer wrote the bytes.
        Ok(Some(unsafe { Image::new(Shared(Arc::clone(image.insert(Arc::new(memory))))) }))
    });
    rig.backend.install_weights(WeightsId(1), prepared.unwrap()).unwrap();
    let (chunk, expected) = Text::new(&second, 12, 0).chunk(&rig, 0, 0..12, 1);
    assert!(run_under(&mut rig, 1, chunk) == Ok(expected));
    let (removed, image) = (rig.backend.remove_weights(WeightsId(1)), image.unwrap());
    assert_eq!(Arc::strong_count(&image), 2);
    drop(removed);
    assert_eq!(Arc::strong_count(&image), 1);
}
