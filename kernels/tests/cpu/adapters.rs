//! A row with a LoRA adapter has the reference's bits beside any others, and a row with none has the base model's.

use baton_batch::AdapterId;
use baton_fixtures::{PROJECTIONS, SeededLora};
use baton_kernels::Backend;
use baton_models::Lora;
use baton_program::{AdaptedPart, Adapter, Dtype, MatrixId, Quantizer, Tensor};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::common::{FAMILIES, Model, QUANTIZATIONS, Rig, SEQUENCES, recurrent, recurrent_models};
use crate::passes::Text;
use crate::ranks::{TWO_A_HOST, process_groups, together};
use crate::rig::{on_cpu, paths};

/// Every module of any family that takes an adapter.
const EVERY_TARGET: &str = "q_proj k_proj v_proj o_proj gate_proj up_proj down_proj q_a_proj q_b_proj kv_a_proj_with_mqa \
    wq_b wk weights_proj in_proj_qkv in_proj_z in_proj_b in_proj_a in_proj_qkvz in_proj_ba out_proj b_proj f_a_proj f_b_proj \
    g_a_proj g_b_proj per_layer_input_gate per_layer_projection per_layer_model_projection";

fn open(model: &Model, lora: SeededLora<'_>) -> Lora {
    let folder = tempfile::tempdir().unwrap();
    lora.write_for(model.architecture().whole().tensors(), folder.path());
    Lora::open(folder.path(), model.architecture()).unwrap()
}

/// Adapters for a model, and a text for each. A further text has no adapter.
struct Adapted {
    loras: Vec<Lora>,
    texts: Vec<Text>,
    len: usize,
}

impl Adapted {
    /// The first adapter has every target, the second has odd ranks and leaves parts of matrices out, and the third is wide.
    fn new(model: &Model, len: usize, widest: usize) -> Self {
        let targets = Vec::from_iter(EVERY_TARGET.split_whitespace());
        let some = ["k_proj", "up_proj", "o_proj", "q_a_proj", "in_proj_z", "in_proj_ba"];
        let loras = [
            SeededLora::new(1, 16, &targets),
            SeededLora { rank_pattern: &[("up_proj", 1), ("o_proj", 35)], ..SeededLora::new(2, 5, &some) },
            SeededLora { rank_pattern: &[("q_proj", 7)], ..SeededLora::new(3, widest, PROJECTIONS) },
        ];
        let mut adapted = Self { loras: loras.map(|lora| open(model, lora)).into(), texts: Vec::new(), len };
        let mut reference = adapted.installed(Rig::reference(model));
        for id in 0..loras.len() as u32 {
            adapted.texts.push(Text::on(&mut reference, model.tokens(len, 0), Some(AdapterId(id))));
        }
        let plain = Text::new(model, len, 0);
        assert!(adapted.texts.iter().all(|text| text.expected[0] != plain.expected[0]));
        adapted.texts.push(plain);
        adapted
    }

    fn installed<B: Backend>(&self, mut rig: Rig<B>) -> Rig<B> {
        for (id, lora) in (0..).zip(&self.loras) {
            let prepared = rig.backend.loader().adapter(&lora.for_program(&rig.model.program).unwrap());
            rig.backend.install_adapter(AdapterId(id), prepared.unwrap()).unwrap();
        }
        rig
    }

    /// Runs one of the `texts` as each sequence, in chunks of random sizes that want logits for random rows.
    fn check(&self, rig: &mut Rig<impl Backend>, texts: [usize; SEQUENCES], case: &str) {
        let (mut rng, mut done) = (SmallRng::seed_from_u64(texts[1] as u64), [0; SEQUENCES]);
        let is_last_stage = rig.model.program.split.next().is_none();
        while done.iter().any(|&done| done < self.len) {
            let (mut chunks, mut expected) = (Vec::new(), Vec::new());
            for (sequence, done) in done.iter_mut().enumerate() {
                let end = (*done + [0, 1, 1, 2, 3, 7, 21][rng.random_range(0..7)]).min(self.len);
                if end > *done {
                    let stride = [1, 1, 3, 50][rng.random_range(0..4)];
                    let (chunk, scored) = self.texts[texts[sequence]].chunk(rig, sequence, *done..end, stride);
                    chunks.push(chunk);
                    expected.extend(scored.into_iter().filter(|_| is_last_stage));
                }
                *done = end;
            }
            assert!(rig.run(chunks) == expected, "{case}: {texts:?} at {done:?}");
        }
    }

    fn check_on_every_path(&self, model: &Model, case: &str) {
        for (isa, threads) in paths().into_iter().zip([2, 1, 5].into_iter().cycle()) {
            let (mut rig, case) = (self.installed(on_cpu(model, isa, threads, 16)), format!("{case} on {isa}"));
            self.check(&mut rig, [0, 1, 2, 3], &case);
            self.check(&mut rig, [0, 3, 1, 0], &case);
        }
    }
}

#[test]
fn rows_keep_their_bits_beside_other_adapters_and_beside_none_in_every_family_on_every_path() {
    let cases = [([64, 96, 4, 2, 64, 40], Dtype::Bf16), ([51, 37, 3, 1, 34, 33], Dtype::F16)];
    let dense = FAMILIES
        .into_iter()
        .flat_map(|family| cases.map(|(sizes, dtype)| (family, Model::of(family, sizes, 2, dtype, Some(9)))));
    let others = [
        ("Gemma 4", Model::gemma4([50, 37, 3, 3, 34, 33], Dtype::Bf16)),
        ("sparse attention", Model::sparse([4, 64, 32, 16, 32], 3, [8, 16, 1])),
    ];
    for (family, model) in dense.chain(others).chain(recurrent_models()) {
        Adapted::new(&model, 30, 33).check_on_every_path(&model, family);
    }
}

#[test]
fn threads_that_share_the_rows_of_a_wide_adapter_give_the_same_bits() {
    let model = Model::plain([130, 300, 3, 1, 34, 33]);
    let adapted = Adapted::new(&model, 24, 256);
    for (isa, threads) in paths().into_iter().flat_map(|isa| [(isa, 2), (isa, 7)]) {
        let mut rig = adapted.installed(on_cpu(&model, isa, threads, 16));
        adapted.texts[2].check(&mut rig, [1, 2, 9, 1], &format!("{threads} threads on {isa}"));
    }
}

#[test]
fn adapters_give_the_bits_of_the_reference_on_a_base_of_any_format() {
    for first in 0..4 {
        let formats = QUANTIZATIONS.into_iter().map(Some).chain([None]).skip(first).step_by(4);
        let model = Model::of("qwen2", [72, 41, 3, 1, 34, 33], 2, Dtype::Bf16, None).with_formats(formats);
        Adapted::new(&model, 24, 20).check_on_every_path(&model, &format!("formats from {first}"));
    }
    for quantizer in Quantizer::NAMED {
        let mut model = recurrent("qwen3_next", [32, 40, 2, 2, 32, 50], 2, [2, 4, 32, 32]);
        model.program.quantize(quantizer);
        Adapted::new(&model, 24, 20).check_on_every_path(&model, &format!("{quantizer:?}"));
    }
}

#[test]
fn adapters_give_the_same_bits_under_any_tp_and_pp() {
    let models = [
        Model::of("qwen2", [100, 130, 6, 3, 34, 203], 4, Dtype::Bf16, Some(20)),
        Model::of("olmo2", [128, 97, 5, 1, 32, 128], 4, Dtype::Bf16, None),
        recurrent("qwen3_next", [128, 128, 4, 4, 32, 128], 4, [2, 6, 32, 64]),
        recurrent("glm5_next", [128, 128, 4, 4, 32, 128], 4, [5, 5, 32, 32]),
        Model::gemma4([128, 96, 6, 3, 32, 128], Dtype::Bf16),
    ];
    for (index, model) in models.iter().enumerate() {
        let adapted = Adapted::new(model, 24, 20);
        for (tp, pp) in [(2, 2), (3, 1), (4, 1), (1, 3)] {
            together(model, process_groups(tp, pp, TWO_A_HOST), |rig, split| {
                adapted.check(&mut adapted.installed(rig), [0, 1, 2, 3], &format!("model {index}, {split:?}"));
            });
        }
    }
}

#[test]
fn an_id_takes_another_adapter_once_its_first_is_removed() {
    let model = Model::plain([32, 24, 3, 1, 32, 40]);
    let adapted = Adapted::new(&model, 6, 8);
    let mut rig = adapted.installed(on_cpu(&model, *paths().last().unwrap(), 2, 16));
    let [_, second] = [0, 1].map(|id| rig.backend.remove_adapter(AdapterId(id)).unwrap());
    let (mut chunk, expected) = adapted.texts[1].chunk(&rig, 0, 0..6, 1);
    assert!(rig.refusal(vec![chunk.clone()]).contains("AdapterId(1) is not installed"));
    rig.backend.install_adapter(AdapterId(0), second).unwrap();
    chunk.adapter = Some(AdapterId(0));
    assert!(rig.run(vec![chunk]) == expected);
}

#[test]
fn an_adapter_that_does_not_fit_the_program_is_refused() {
    let model = Model::plain([32, 24, 3, 1, 32, 40]);
    let good = open(&model, SeededLora::new(1, 4, PROJECTIONS)).for_program(&model.program).unwrap();
    fn part(adapter: &mut Adapter) -> &mut AdaptedPart {
        adapter.matrices[0].parts[2].as_mut().unwrap()
    }
    let faults: [fn(&mut Adapter); 8] = [
        |adapter| adapter.matrices.swap(0, 1),
        |adapter| adapter.matrices[0].matrix = MatrixId(0),
        |adapter| adapter.matrices.last_mut().unwrap().matrix = MatrixId(1000),
        |adapter| adapter.matrices[0].parts.truncate(2),
        |adapter| adapter.matrices[0].a = Tensor::from_values(Dtype::F32, &[12, 32], [0.0; 12 * 32]),
        |adapter| part(adapter).ranks = 9..13,
        |adapter| part(adapter).b = part(adapter).b.slice(0..31),
        |adapter| part(adapter).scale = f32::NAN,
    ];
    let loaders = [Rig::reference(&model).backend.loader(), on_cpu(&model, paths()[0], 1, 16).backend.loader()];
    for (index, fault) in faults.into_iter().enumerate() {
        let mut bad = good.clone();
        fault(&mut bad);
        assert!(loaders.iter().all(|loader| loader.adapter(&good).is_ok() && loader.adapter(&bad).is_err()), "{index}");
    }
}
