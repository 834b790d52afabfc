//! Quantized weights: each format's values and products, their size, and whole passes against the reference.

use baton_batch::Input;
use baton_kernels::Backend;
use baton_kernels::cuda::{Cuda, CudaOptions};
use baton_kernels::reference::Reference;
use baton_program::{Codes, Dtype, Factor, FactorType, Op, Quantization, Tensor, WeightError, WeightSource};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use serde_json::json;

use crate::common::{FAMILIES, Model, QUANTIZATIONS, Rig};
use crate::dense::{check_product, run_alone};
use crate::passes::score;
use crate::rig::{self, BF16_ERROR, EAGER, GRAPHS, assert_close, bits, on_gpu, random};

/// Three planes of bits, a factor that holds for two records, and one whose runs cross from record to record.
const LONG_RUNS: Quantization = Quantization {
    name: "long runs",
    codes: Codes::Integer { bits: 7, zero: 3 },
    scale: (Factor { span: 32, kind: FactorType::I8 }, Some(Factor { span: 256, kind: FactorType::F16 })),
    offset: Some((Factor { span: 96, kind: FactorType::F32 }, None)),
};
const CUBLAS: CudaOptions = CudaOptions { deterministic: false, ..EAGER };

/// Each of `got` is the format's value rounded to bf16, but for what an f32 loses of 128 times its scale.
fn check_weights(got: &[f32], exact: &[f32], format: Quantization) {
    let slack = f64::from(exact.iter().fold(0.0, |most, x| x.abs().max(most))) / 65536.0;
    assert_eq!(got.len(), exact.len());
    for (at, (&got, &exact)) in got.iter().zip(exact).enumerate() {
        assert_close(got, exact.into(), BF16_ERROR * f64::from(exact.abs()) + slack, (format.name, at));
    }
}

fn check_format(format: Quantization) {
    // Eight slabs, of which the last has eight inputs. A real GPU takes the widest tile only for more outputs.
    let (inputs, outputs) = (904, if rig::counts().is_some() { 24 } else { 648 });
    let model = Model::of("llama", [outputs, inputs, 1, 1, 32, 8], 1, Dtype::Bf16, None).with_formats([Some(format)]);
    let op = model.program.ops.iter().rfind(|op| matches!(op, Op::Linear { .. })).unwrap();
    let &Op::Linear { input, matrix, output } = op else { unreachable!() };
    let multiply = |rig: &mut Rig<Cuda>, values: &[f32]| {
        let rows = values.len() / inputs;
        rig.backend.write(input, values).unwrap();
        rig.backend.write(output, &vec![f32::NAN; rows * outputs]).unwrap();
        run_alone(rig, op, rows);
        rig.backend.read(output, rows).unwrap()
    };
    let values = random(&mut SmallRng::seed_from_u64(1), 40 * inputs);
    let identity = (0..inputs * inputs).map(|at| f32::from(at / inputs == at % inputs));
    let all_rows = Vec::from_iter(identity.chain(values.iter().copied()));

    let mut rig = on_gpu(&model, EAGER);
    let [fused, expanded] = [&mut rig, &mut on_gpu(&model, CUBLAS)].map(|rig| multiply(rig, &all_rows));
    let (transposed, products) = fused.split_at(inputs * outputs);
    let weights = Vec::from_iter((0..outputs * inputs).map(|at| transposed[at % inputs * outputs + at / inputs]));
    check_weights(&weights, &model.matrix(matrix), format);
    assert!(expanded[..transposed.len()] == *transposed, "{}", format.name);
    check_product(&values, &weights, inputs, products, 0.0);
    for rows in [1, 11, 19, 40] {
        let got = multiply(&mut rig, &values[(40 - rows) * inputs..]);
        assert!(bits(&got) == bits(&products[(40 - rows) * outputs..]), "{}, {rows} rows", format.name);
    }

    let model = Model::of("llama", [264, 8, 1, 1, 32, 37], 1, Dtype::Bf16, None).with_formats([Some(format)]);
    let Op::Embed { table, output, .. } = model.program.ops[0] else { unreachable!() };
    let mut rig = on_gpu(&model.clone().with_capacity(|it| (it.max_rows, it.max_context) = (37, 37)), EAGER);
    rig.select(|op| matches!(op, Op::Embed { .. }));
    rig.run(vec![rig.chunk(0, 0, Input::Known((0..37).collect()), Vec::new())]);
    check_weights(&rig.backend.read(output, 37).unwrap(), &model.matrix(table), format);
}

#[test]
fn each_format_of_under_five_bits_gives_its_weights_and_a_row_the_same_product_in_any_batch() {
    needs_gpu!();
    QUANTIZATIONS.into_iter().filter(|format| format.codes.bits() < 5).for_each(check_format);
}

#[test]
fn each_wider_format_gives_its_weights_and_a_row_the_same_product_in_any_batch() {
    needs_gpu!();
    QUANTIZATIONS.into_iter().chain([LONG_RUNS]).filter(|format| format.codes.bits() >= 5).for_each(check_format);
}

#[test]
fn quantized_weights_take_their_stored_size() {
    needs_gpu!();
    for format in [1, 4, 7, 11, 13].map(|index| QUANTIZATIONS[index]) {
        let model = Model::of("mixtral", [128, 256, 4, 2, 32, 64], 1, Dtype::Bf16, None).with_formats([Some(format)]);
        // The router's eight rows are padded to a strip.
        let rows = |weights: usize, inputs: usize| (weights / inputs).next_multiple_of(16);
        let stored =
            model.program.matrices.iter().map(|it| rows(it.weights(), it.inputs) * format.row_bytes(it.inputs));
        let cuda = Cuda::new(model.program.clone(), &model, model.capacity, EAGER).unwrap();
        assert_eq!(cuda.weight_bytes(), stored.sum::<usize>(), "{}", format.name);
    }
}

/// Scores `len` tokens in one chunk in both modes, and then in chunks of each of `steps`, with graphs.
fn check_pass(model: &Model, weights: &dyn WeightSource, len: usize, steps: &[usize], case: &str) {
    let model = model.clone().with_capacity(|it| (it.max_rows, it.max_context) = (len, len));
    let open = |options| Rig::new(&model, |program| Cuda::new(program, weights, model.capacity, options));
    let (tokens, mut rig) = (model.tokens(len + 1, 1), open(GRAPHS));
    let mut reference = Rig::new(&model, |program| Reference::new(program, weights, model.capacity));
    let (whole, expected) = (score(&mut rig, &tokens, len), score(&mut reference, &tokens, len));
    for got in [&whole, &score(&mut open(CUBLAS), &tokens, len)] {
        got.iter().zip(&expected).for_each(|(&got, &cpu)| assert_close(got, cpu.into(), 0.1, case));
    }
    for &step in steps {
        let len = len.min(3 * step);
        assert_eq!(bits(&score(&mut rig, &tokens[..=len], step)), bits(&whole[..len]), "{case} in steps of {step}");
    }
}

/// Seven formats, with floats among them.
fn mixed_formats(seed: usize) -> impl Iterator<Item = Option<Quantization>> {
    let quantized = QUANTIZATIONS.into_iter().cycle().skip(seed).step_by(4).take(5).map(Some);
    quantized.chain([None; 2]).cycle().skip(seed).take(7)
}

#[test]
fn every_family_with_matrices_of_mixed_formats_is_close_to_the_reference_and_has_the_same_bits_in_any_chunks() {
    needs_gpu!();
    for (index, family) in FAMILIES.into_iter().enumerate() {
        // Every expert is chosen, so that rounding cannot change the choice.
        let extra = json!({"sliding_window": 21, "num_local_experts": 3});
        let model = Model::with(family, [72, 40, 2, 1, 32, 50], 1, Dtype::Bf16, extra);
        let model = model.with_formats(mixed_formats(index));
        check_pass(&model, &model, 30, &[1, 13], family);
    }
}

#[test]
fn long_steps_whose_matrices_are_expanded_in_pieces_are_close_to_the_reference() {
    needs_gpu!();
    let model = Model::of("llama", [72, 104, 2, 1, 32, 50], 1, Dtype::Bf16, None);
    for formats in [vec![Some(QUANTIZATIONS[6])], mixed_formats(0).collect()] {
        let model = model.clone().with_formats(formats);
        check_pass(&model, &model, 260, &[], "llama");
    }
}

#[test]
fn the_quantized_heads_of_latent_attention_are_close_to_the_reference() {
    needs_gpu!();
    let model = Model::latent("deepseek_v3", [3, 160, 8, 32, 24], 1, Dtype::Bf16, json!({}));
    let model = model.with_formats([Some(QUANTIZATIONS[13])]);
    check_pass(&model, &model, 70, &[1, 9], "latent attention");
}

/// Expert `n` of a layer has the weights of model `n`.
struct ByExpert([Model; 3]);

impl WeightSource for ByExpert {
    fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor, WeightError> {
        let expert = (0..3).find(|expert| name.contains(&format!(".experts.{expert}.")));
        self.0[expert.unwrap_or(0)].tensor(name, shape)
    }
}

#[test]
fn the_experts_of_one_layer_may_differ_in_format() {
    needs_gpu!();
    let model = Model::with("mixtral", [72, 136, 2, 1, 32, 50], 1, Dtype::Bf16, json!({"num_local_experts": 3}));
    let formats = [Some(QUANTIZATIONS[11]), None, Some(QUANTIZATIONS[0])];
    let weights = ByExpert(formats.map(|format| model.clone().with_formats([format])));
    check_pass(&model, &weights, 70, &[1, 13], "mixtral");
}

#[test]
fn experts_that_share_allocations_keep_their_own_weights() {
    needs_gpu!();
    let extra = json!({"num_local_experts": 32, "num_experts_per_tok": 32});
    let model = Model::with("mixtral", [40, 24, 1, 1, 32, 50], 2, Dtype::Bf16, extra);
    let model = model.with_formats([Some(QUANTIZATIONS[0])]);
    check_pass(&model, &model, 4, &[], "many experts");
}
