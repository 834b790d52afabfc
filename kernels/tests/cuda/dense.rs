//! The operations that do not read the cache, one at a time, against f64.

use std::f64::consts::FRAC_2_PI;

use baton_batch::Input;
use baton_kernels::Backend;
use baton_kernels::cuda::{Cuda, CudaOptions};
use baton_program::{Activation, Delta, Dtype, Norm, Op, Precision};
use half::bf16;
use rand::SeedableRng;
use rand::rngs::SmallRng;
use serde_json::{Value, json};

use crate::common::{Model, Rig};
use crate::rig::{self, BF16_ERROR, EAGER, assert_close, bits, exact_norm, on_gpu, random, widen};

/// Tensor cores truncate as they add, so a sum can be off by more than rounding to nearest would leave it.
pub const SUM_ERROR: f64 = 4e-6;

/// One layer with one small head, and room for `rows` rows.
pub fn one_layer(family: &str, [hidden, intermediate]: [usize; 2], rows: usize, extra: Value) -> Model {
    let model = Model::with(family, [hidden, intermediate, 1, 1, 32, 8], 1, Dtype::Bf16, extra);
    model.with_capacity(|capacity| (capacity.max_rows, capacity.max_context) = (rows, rows))
}

pub fn run_alone(rig: &mut Rig<Cuda>, op: &Op, rows: usize) {
    rig.select(|other| other == op);
    rig.run(vec![rig.rows(0, 0, rows)]);
}

/// Each row of `width` values, after `norm` if there is one.
fn exact_rows(model: &Model, rows: &[f32], width: usize, norm: Option<Norm>) -> Vec<f64> {
    let Some(Norm { weight, epsilon }) = norm else { return widen(rows) };
    rows.chunks(width).flat_map(|row| exact_norm(&widen(row), &model.vector(weight), epsilon)).collect()
}

#[test]
fn embedding_gives_the_rows_of_a_table_of_any_type_rounded_to_bf16_and_scaled() {
    needs_gpu!();
    for dtype in [Dtype::Bf16, Dtype::F16, Dtype::F32] {
        let model = Model::with("granite", [2056, 8, 1, 1, 32, 5], 1, dtype, json!({"embedding_multiplier": 45.34}));
        let Op::Embed { table, output, .. } = model.program.ops[0] else { unreachable!() };
        let (mut rig, tokens, values) = (on_gpu(&model, EAGER), [4, 0, 4, 2], model.matrix(table));
        let rows = tokens.iter().flat_map(|&token| &values[token as usize * 2056..][..2056]);
        let expected: Vec<_> = rows.map(|&x| bf16::from_f32(x).to_f32() * 45.34).collect();
        rig.backend.write(output, &vec![f32::NAN; expected.len()]).unwrap();
        rig.select(|op| matches!(op, Op::Embed { .. }));
        rig.run(vec![rig.chunk(0, 0, Input::Known(tokens.to_vec()), Vec::new())]);
        assert_eq!(rig.backend.read(output, 4).unwrap(), expected, "{dtype:?}");
    }
}

#[test]
fn every_familys_residual_additions_and_norms_match_f64() {
    needs_gpu!();
    let mut rng = SmallRng::seed_from_u64(1);
    let families = ["llama", "gemma3_text", "granite", "olmo2"];
    for (hidden, family) in [8, 576, 4104].into_iter().flat_map(|hidden| families.map(|family| (hidden, family))) {
        let model = one_layer(family, [hidden, 8], 3, json!({"rms_norm_eps": 0.05}));
        let mut rig = on_gpu(&model, EAGER);
        for op in &model.program.ops {
            let &Op::AddNorm { residual, delta, norm, output: Some(output) } = op else { continue };
            let [before, change] = [(); 2].map(|()| random(&mut rng, 3 * hidden));
            rig.backend.write(residual, &before).unwrap();
            rig.backend.write(rig.buffer("delta"), &change).unwrap();
            run_alone(&mut rig, op, 3);
            let [sums, normed] = [residual, output].map(|buffer| rig.backend.read(buffer, 3).unwrap());
            match delta {
                None => assert_eq!(sums, before),
                Some(Delta { norm: None, scale, .. }) => {
                    assert_eq!(sums, Vec::from_iter(before.iter().zip(change).map(|(x, change)| x + change * scale)));
                }
                Some(Delta { norm, scale, .. }) => {
                    for ((&sum, x), change) in
                        sums.iter().zip(widen(&before)).zip(exact_rows(&model, &change, hidden, norm))
                    {
                        assert_close(sum, x + change * f64::from(scale), SUM_ERROR, (family, hidden));
                    }
                }
            }
            for (&got, exact) in normed.iter().zip(exact_rows(&model, &sums, hidden, norm)) {
                assert_close(got, exact, (BF16_ERROR + SUM_ERROR) * exact.abs(), (family, hidden));
            }
        }
    }
}

#[test]
fn norms_over_all_heads_match_f64_and_leave_v_as_it_is() {
    needs_gpu!();
    let mut rng = SmallRng::seed_from_u64(5);
    for (heads, kv_heads) in [(1, 1), (130, 2)] {
        let model = Model::of("olmo2", [8, 8, heads, kv_heads, 32, 8], 1, Dtype::Bf16, None);
        let (mut rig, width) = (on_gpu(&model, EAGER), (heads + 2 * kv_heads) * 32);
        let given = random(&mut rng, 3 * width);
        rig.backend.write(rig.buffer("whole_qkv"), &given).unwrap();
        rig.select(|op| matches!(op, Op::NormColumns { .. }));
        rig.run(vec![rig.rows(0, 0, 3)]);
        for (given, got) in given.chunks(width).zip(rig.backend.read(rig.buffer("qkv"), 3).unwrap().chunks(width)) {
            let exact = |op: &Op| match op {
                Op::NormColumns { columns, norm, .. } => {
                    exact_rows(&model, &given[columns.clone()], columns.len(), *norm)
                }
                _ => Vec::new(),
            };
            let exact: Vec<_> = model.program.ops.iter().flat_map(exact).collect();
            assert!(exact.len() == width && got[width - 32 * kv_heads..] == given[width - 32 * kv_heads..]);
            for (&got, exact) in got.iter().zip(exact) {
                assert_close(got, exact, (BF16_ERROR + SUM_ERROR) * exact.abs(), heads);
            }
        }
    }
}

/// Checks that `got` is `inputs` times `weights` transposed, rounded by at most `rounding` of itself.
pub fn check_product(inputs: &[f32], weights: &[f32], width: usize, got: &[f32], rounding: f64) {
    let pairs = inputs.chunks(width).flat_map(|input| weights.chunks(width).map(move |weights| (input, weights)));
    assert_eq!(pairs.clone().count(), got.len());
    for (at, ((input, weights), &got)) in pairs.zip(got).enumerate() {
        let terms = input.iter().zip(weights).map(|(&x, &weight)| f64::from(x) * f64::from(weight));
        let (exact, size) = (terms.clone().sum::<f64>(), terms.map(f64::abs).sum::<f64>());
        assert_close(got, exact, rounding * exact.abs() + SUM_ERROR * size, (width, at));
    }
}

#[test]
fn products_match_f64_by_cublas_and_by_our_kernels() {
    needs_gpu!();
    let mut rng = SmallRng::seed_from_u64(2);
    let sweep = [(1, 8, 8), (17, 40, 1000), (33, 136, 520), (130, 264, 200), (2200, 8, 24)];
    for ((rows, hidden, intermediate), deterministic) in sweep.into_iter().flat_map(|x| [(x, false), (x, true)]) {
        let model = one_layer("llama", [hidden, intermediate], rows, json!({}));
        let mut rig = on_gpu(&model, CudaOptions { deterministic, ..EAGER });
        for op in &model.program.ops {
            let &Op::Linear { input, matrix, output } = op else { continue };
            let width = model.program.width(input);
            let rounding = if model.program.buffers[output.0].precision == Precision::Full { 0.0 } else { BF16_ERROR };
            let inputs = random(&mut rng, rows * width);
            rig.backend.write(input, &inputs).unwrap();
            run_alone(&mut rig, op, rows);
            check_product(&inputs, &model.matrix(matrix), width, &rig.backend.read(output, rows).unwrap(), rounding);
        }
    }
}

/// Checks the last product of a layer of these sizes for which `is_wanted` holds.
fn assert_same_bits_in_any_batch(sizes: [usize; 2], is_wanted: fn(&&Op) -> bool) {
    let model = one_layer("llama", sizes, 530, json!({}));
    let op = model.program.ops.iter().rfind(is_wanted).unwrap();
    let (&Op::Linear { input, output, .. } | &Op::GatedLinear { input, output, .. }) = op else { unreachable!() };
    let (mut rig, [inputs, outputs]) = (on_gpu(&model, EAGER), [input, output].map(|it| model.program.width(it)));
    let values = random(&mut SmallRng::seed_from_u64(3), 530 * inputs);
    let mut last_rows = |rows| {
        rig.backend.write(input, &values[(530 - rows) * inputs..]).unwrap();
        rig.backend.write(output, &vec![f32::NAN; rows * outputs]).unwrap();
        run_alone(&mut rig, op, rows);
        rig.backend.read(output, rows).unwrap()
    };
    let all = last_rows(530);
    assert!(all.iter().all(|x| x.is_finite()));
    for rows in [1, 17, 33, 64, 65, 140, 200, 300] {
        assert!(bits(&last_rows(rows)) == bits(&all[(530 - rows) * outputs..]), "{rows} rows");
    }
}

#[test]
fn our_matmul_gives_a_row_the_same_bits_in_any_batch_and_place() {
    needs_gpu!();
    // A larger tile is chosen only if its blocks would fill the GPU, so a real one needs more outputs.
    let hidden = if rig::counts().is_some() { 264 } else { 16_392 };
    assert_same_bits_in_any_batch([hidden, 200], |op| matches!(op, Op::Linear { .. }));
}

#[test]
fn the_gated_product_gives_a_row_the_same_bits_in_any_batch_and_place() {
    needs_gpu!();
    let width = if rig::counts().is_some() { 520 } else { 14_344 };
    assert_same_bits_in_any_batch([72, width], |op| matches!(op, Op::GatedLinear { .. }));
}

#[test]
fn the_gated_product_matches_f64_with_silu_and_with_gelu() {
    needs_gpu!();
    let mut rng = SmallRng::seed_from_u64(4);
    for (intermediate, name) in [(8, "silu"), (2056, "silu"), (2056, "gelu_new")] {
        // Sixteenths, so that the products are exact. The last row's gates overflow the exponential.
        let mut coarse = |count| Vec::from_iter(random(&mut rng, count).iter().map(|x| (16.0 * x).round() / 16.0));
        let input: Vec<_> = coarse(48).iter().zip(0..).map(|(x, at)| x * [1.0, 4.0, 256.0][at / 16]).collect();
        let weights = coarse(2 * intermediate * 16);
        let (gate, up) = weights.split_at(weights.len() / 2);
        let model = one_layer("llama", [16, intermediate], 3, json!({"hidden_act": name}))
            .with_tensor("model.layers.0.mlp.gate_proj.weight", gate.to_vec())
            .with_tensor("model.layers.0.mlp.up_proj.weight", up.to_vec());
        let (mut rig, activation) = (on_gpu(&model, EAGER), model.config().activation);
        rig.backend.write(rig.buffer("normed"), &input).unwrap();
        rig.select(|op| matches!(op, Op::GatedLinear { .. }));
        rig.run(vec![rig.rows(0, 0, 3)]);
        let product = |x: &[f32], y: &[f32]| bf16::from_f32(x.iter().zip(y).map(|(x, y)| x * y).sum()).to_f32();
        let products = Vec::from_iter(input.chunks(16).flat_map(|x| weights.chunks(16).map(|y| product(x, y))));
        let activated = rig.backend.read(rig.buffer("activated"), 3).unwrap();
        for (products, got) in products.chunks(2 * intermediate).zip(activated.chunks(intermediate)) {
            for ((&gate, &up), &got) in products.iter().zip(&products[intermediate..]).zip(got) {
                let x = f64::from(gate);
                // With what f64 itself loses, since 1 + tanh cancels.
                let (share, floor) = match activation {
                    Activation::Silu => (1.0 / (1.0 + (-x).exp()), 1e-30),
                    Activation::GeluTanh => (0.5 + 0.5 * (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh(), 1e-12),
                    Activation::Clamped { .. } => unreachable!("`hidden_act` cannot name it"),
                };
                let exact = x * share * f64::from(up);
                assert_close(got, exact, (BF16_ERROR + 1e-4) * exact.abs() + floor, (activation, gate, up));
            }
        }
    }
}
