//! The operations that do not read the cache, one at a time, against f64.

use std::f64::consts::FRAC_2_PI;

use baton_batch::Input;
use baton_kernels::cuda::{Buffer, CudaOptions};
use baton_kernels::{Activation, Backend, Dtype, Projection, Shape, Tensor};
use half::{bf16, f16};
use rand::SeedableRng;
use rand::rngs::SmallRng;

use crate::model::shape;
use crate::rig::{self, BF16_ERROR, EAGER, Rig, assert_close, bits, exact_norm, random, widen};

/// Tensor cores truncate as they add, so a sum can be off by more than rounding to nearest would leave it.
const SUM_ERROR: f64 = 4e-6;

#[test]
fn embedding_gives_the_rows_of_a_table_of_any_type_rounded_to_bf16_and_scaled() {
    needs_gpu!();
    let mut rig = Rig::plain(&Shape { embedding_scale: 45.34, ..shape([2056, 8, 1, 1, 32, 5]) }, EAGER);
    let values: Vec<f32> = (0..5 * 2056).map(|at| f16::from_f32((at as f32).sin()).to_f32()).collect();
    let encodings = [
        (Dtype::Bf16, rig::bf16_bytes(&values)),
        (Dtype::F16, values.iter().flat_map(|&x| f16::from_f32(x).to_le_bytes()).collect()),
        (Dtype::F32, values.iter().flat_map(|x| x.to_le_bytes()).collect()),
    ];
    let tokens = [4, 0, 4, 2];
    let rows = tokens.iter().flat_map(|&token| &values[token as usize * 2056..][..2056]);
    let expected: Vec<_> = rows.map(|&x| bf16::from_f32(x).to_f32() * 45.34).collect();
    for (dtype, bytes) in encodings {
        let (first, rest) = bytes.split_at(bytes.len() / 5);
        let parts = [(1, first), (4, rest)].map(|(rows, bytes)| Tensor { dtype, rows, columns: 2056, bytes });
        let table = rig.cuda.load_matrix(&parts).unwrap();
        rig.cuda.write(Buffer::Residual, &vec![f32::NAN; expected.len()]).unwrap();
        rig.run(vec![rig.chunk(0, 0, Input::Known(tokens.to_vec()))], &|pass| pass.embed(table));
        assert_eq!(rig.cuda.read(Buffer::Residual, 4).unwrap(), expected, "{dtype:?}");
    }
}

#[test]
fn norms_match_f64_with_and_without_the_addition() {
    needs_gpu!();
    let mut rng = SmallRng::seed_from_u64(1);
    for (hidden, adds) in [(8, true), (576, false), (576, true), (4104, true)] {
        let mut rig = Rig::plain(&Shape { max_rows: 3, norm_epsilon: 0.05, ..shape([hidden, 8, 1, 1, 32, 8]) }, EAGER);
        let [residual, delta, weights] = [3, 3, 1].map(|rows| random(&mut rng, rows * hidden));
        let weight = rig.vector(&weights);
        rig.cuda.write(Buffer::Residual, &residual).unwrap();
        rig.cuda.write(Buffer::Delta, &delta).unwrap();
        rig.run(vec![rig.rows(0, 0, 3)], &|pass| if adds { pass.add_and_norm(weight) } else { pass.norm(weight) });
        let sums: Vec<_> = residual.iter().zip(delta).map(|(&x, delta)| if adds { x + delta } else { x }).collect();
        assert_eq!(rig.cuda.read(Buffer::Residual, 3).unwrap(), sums);
        for (row, got) in sums.chunks(hidden).zip(rig.cuda.read(Buffer::Normed, 3).unwrap().chunks(hidden)) {
            for (exact, &got) in exact_norm(&widen(row), &weights, 0.05).into_iter().zip(got) {
                assert_close(got, exact, (BF16_ERROR + SUM_ERROR) * exact.abs(), hidden);
            }
        }
    }
}

#[test]
fn a_normed_delta_matches_f64() {
    needs_gpu!();
    let mut rng = SmallRng::seed_from_u64(5);
    for hidden in [8, 4104] {
        let mut rig = Rig::plain(&Shape { max_rows: 3, norm_epsilon: 0.05, ..shape([hidden, 8, 1, 1, 32, 8]) }, EAGER);
        let [residual, delta, of_delta, of_sum] = [3, 3, 1, 1].map(|rows| random(&mut rng, rows * hidden));
        let weights = [&of_delta, &of_sum].map(|weights| rig.vector(weights));
        rig.cuda.write(Buffer::Residual, &residual).unwrap();
        rig.cuda.write(Buffer::Delta, &delta).unwrap();
        rig.run(vec![rig.rows(0, 0, 3)], &|pass| {
            pass.norm_delta(weights[0]);
            pass.add_and_norm(weights[1]);
        });
        let [sums, normed] = [Buffer::Residual, Buffer::Normed].map(|buffer| rig.cuda.read(buffer, 3).unwrap());
        let norm_rows = |rows: &[f32], weights| {
            Vec::from_iter(rows.chunks(hidden).flat_map(|row| exact_norm(&widen(row), weights, 0.05)))
        };
        for (at, (change, exact)) in norm_rows(&delta, &of_delta).iter().zip(norm_rows(&sums, &of_sum)).enumerate() {
            assert_close(sums[at], f64::from(residual[at]) + change, SUM_ERROR, (hidden, at));
            assert_close(normed[at], exact, (BF16_ERROR + SUM_ERROR) * exact.abs(), (hidden, at));
        }
    }
}

/// Checks that `got` is `inputs` times `weights` transposed, rounded by at most `rounding` of itself.
fn check_product(inputs: &[f32], weights: &[f32], width: usize, got: &[f32], rounding: f64) {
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
        let shape = Shape { max_rows: rows, max_context: rows, ..shape([hidden, intermediate, 1, 1, 32, 8]) };
        let mut rig = Rig::plain(&shape, CudaOptions { deterministic, ..EAGER });
        for (projection, from, to, [inputs, outputs], rounding) in [
            (Projection::Qkv, Buffer::Normed, Buffer::Qkv, [hidden, 96], BF16_ERROR),
            (Projection::AttentionOutput, Buffer::Attended, Buffer::Delta, [32, hidden], 0.0),
            (Projection::Down, Buffer::Activated, Buffer::Delta, [intermediate, hidden], 0.0),
        ] {
            let [input, weights] = [rows, outputs].map(|rows| random(&mut rng, rows * inputs));
            let matrix = rig.matrix(&weights, inputs);
            rig.cuda.write(from, &input).unwrap();
            rig.run(vec![rig.rows(0, 0, rows)], &|pass| pass.linear(projection, matrix));
            check_product(&input, &weights, inputs, &rig.cuda.read(to, rows).unwrap(), rounding);
        }
    }
}

#[test]
fn our_matmul_gives_a_row_the_same_bits_in_any_batch_and_place() {
    needs_gpu!();
    // A larger tile is chosen only if its blocks would fill the GPU, so a real one needs more outputs.
    let hidden = if rig::counts().is_some() { 264 } else { 16_392 };
    let shape = Shape { max_rows: 530, max_context: 530, ..shape([hidden, 200, 1, 1, 32, 8]) };
    let (mut rig, mut rng) = (Rig::plain(&shape, EAGER), SmallRng::seed_from_u64(3));
    let (input, weights) = (random(&mut rng, 530 * 200), random(&mut rng, hidden * 200));
    let matrix = rig.matrix(&weights, 200);
    let mut last_rows = |rows| {
        rig.cuda.write(Buffer::Activated, &input[(530 - rows) * 200..]).unwrap();
        rig.cuda.write(Buffer::Delta, &vec![f32::NAN; rows * hidden]).unwrap();
        rig.run(vec![rig.rows(0, 0, rows)], &|pass| pass.linear(Projection::Down, matrix));
        bits(&rig.cuda.read(Buffer::Delta, rows).unwrap())
    };
    let all = last_rows(530);
    for rows in [1, 17, 33, 64, 65, 140, 300] {
        assert!(last_rows(rows) == all[(530 - rows) * hidden..], "{rows} rows");
    }
}

#[test]
fn the_gated_product_gives_a_row_the_same_bits_in_any_batch_and_place() {
    needs_gpu!();
    let width = if rig::counts().is_some() { 520 } else { 14_344 };
    let shape = Shape { max_rows: 530, max_context: 530, ..shape([72, width, 1, 1, 32, 8]) };
    let (mut rig, mut rng) = (Rig::plain(&shape, EAGER), SmallRng::seed_from_u64(6));
    let input = random(&mut rng, 530 * 72);
    let [gate, up] = [(); 2].map(|()| rig::bf16_bytes(&random(&mut rng, width * 72)));
    let gated = rig.cuda.load_gated(rig::tensor(&gate, 72), rig::tensor(&up, 72)).unwrap();
    let mut last_rows = |rows| {
        rig.cuda.write(Buffer::Normed, &input[(530 - rows) * 72..]).unwrap();
        rig.cuda.write(Buffer::Activated, &vec![f32::NAN; rows * width]).unwrap();
        rig.run(vec![rig.rows(0, 0, rows)], &|pass| pass.gated_linear(gated));
        rig.cuda.read(Buffer::Activated, rows).unwrap()
    };
    let all = last_rows(530);
    for rows in [1, 17, 33, 65, 140, 200, 300] {
        assert!(last_rows(rows) == all[(530 - rows) * width..], "{rows} rows");
    }
}

#[test]
fn the_gated_product_matches_f64_with_silu_and_with_gelu() {
    needs_gpu!();
    let mut rng = SmallRng::seed_from_u64(4);
    for (intermediate, activation) in [(8, Activation::Silu), (2056, Activation::Silu), (2056, Activation::GeluTanh)] {
        let mut rig = Rig::plain(&Shape { max_rows: 3, activation, ..shape([16, intermediate, 1, 1, 32, 8]) }, EAGER);
        // Sixteenths, so that the products are exact. The last row's gates overflow the exponential.
        let mut coarse = |count| Vec::from_iter(random(&mut rng, count).iter().map(|x| (16.0 * x).round() / 16.0));
        let input: Vec<_> = coarse(48).iter().zip(0..).map(|(x, at)| x * [1.0, 4.0, 256.0][at / 16]).collect();
        let weights = coarse(2 * intermediate * 16);
        let bytes = rig::bf16_bytes(&weights);
        let (gate, up) = bytes.split_at(bytes.len() / 2);
        let gated = rig.cuda.load_gated(rig::tensor(gate, 16), rig::tensor(up, 16)).unwrap();
        rig.cuda.write(Buffer::Normed, &input).unwrap();
        rig.run(vec![rig.rows(0, 0, 3)], &|pass| pass.gated_linear(gated));
        let product = |x: &[f32], y: &[f32]| bf16::from_f32(x.iter().zip(y).map(|(x, y)| x * y).sum()).to_f32();
        let products = Vec::from_iter(input.chunks(16).flat_map(|x| weights.chunks(16).map(|y| product(x, y))));
        let activated = rig.cuda.read(Buffer::Activated, 3).unwrap();
        for (products, got) in products.chunks(2 * intermediate).zip(activated.chunks(intermediate)) {
            for ((&gate, &up), &got) in products.iter().zip(&products[intermediate..]).zip(got) {
                let x = f64::from(gate);
                // With what f64 itself loses, since 1 + tanh cancels.
                let (share, floor) = match activation {
                    Activation::Silu => (1.0 / (1.0 + (-x).exp()), 1e-30),
                    Activation::GeluTanh => (0.5 + 0.5 * (FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3))).tanh(), 1e-12),
                };
                let exact = x * share * f64::from(up);
                assert_close(got, exact, (BF16_ERROR + 1e-4) * exact.abs() + floor, (activation, gate, up));
            }
        }
    }
}
