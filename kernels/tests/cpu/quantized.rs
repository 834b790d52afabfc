//! Quantized weights give the reference's bits, and the reference is close to exact arithmetic.

use baton_kernels::Backend;
use baton_kernels::reference::{fp8_product, integer_product, operand, quantize_inputs, quantize_row};
use baton_program::{Codes, Dtype, QuantizedRow};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::common::{FAMILIES, Model, QUANTIZATIONS, random_quantized};
use crate::passes::Text;
use crate::rig::{on_cpu, paths};

#[test]
fn every_format_gives_the_bits_of_the_reference_on_every_path() {
    for quantization in QUANTIZATIONS {
        for sizes in [[160, 96, 4, 2, 32, 70], [50, 37, 3, 1, 34, 33]] {
            let model = Model::of("qwen2", sizes, 1, Dtype::Bf16, None).with_formats([Some(quantization)]);
            let text = Text::new(&model, 170, 0);
            for isa in paths() {
                let case = format!("{}, {sizes:?} on {isa}", quantization.name);
                text.check(&mut on_cpu(&model, isa, 2, 16), [1, 2, 3, 15, 149], &case);
            }
        }
    }
}

#[test]
fn the_parts_of_a_matrix_and_the_matrices_of_any_family_may_differ_in_format() {
    for (index, family) in FAMILIES.into_iter().enumerate() {
        let formats = QUANTIZATIONS.into_iter().map(Some).chain([None; 2]).cycle().skip(index).step_by(3).take(7);
        let model = Model::of(family, [72, 40, 3, 1, 34, 33], 2, Dtype::Bf16, Some(9)).with_formats(formats);
        let text = Text::new(&model, 40, 0);
        for isa in paths() {
            text.check(&mut on_cpu(&model, isa, 2, 16), [1, 2, 3, 13, 21], &format!("{family} on {isa}"));
        }
    }
}

#[test]
fn a_gate_and_its_up_matrix_and_the_experts_of_a_layer_may_differ_in_format() {
    let [integers, .., fp8] = QUANTIZATIONS;
    let mut formats = [None, Some(integers), Some(fp8)];
    for (family, dtype) in
        [[("llama", Dtype::F16); 3], [("qwen3_moe", Dtype::F16); 3], [("qwen3_moe", Dtype::Bf16); 3]].concat()
    {
        formats.rotate_left(1);
        let model = Model::of(family, [64, 40, 2, 1, 32, 33], 2, dtype, None).with_formats(formats);
        let text = Text::new(&model, 24, 0);
        for isa in paths() {
            text.check(&mut on_cpu(&model, isa, 2, 16), [1, 2, 21], &format!("{family} on {isa}"));
        }
    }
}

#[test]
fn quantized_weights_take_their_stored_size_with_at_least_four_bits_a_code_and_fp8s_scales_in_f32() {
    for quantization in QUANTIZATIONS {
        let model =
            Model::of("llama", [128, 256, 4, 2, 32, 64], 1, Dtype::Bf16, None).with_formats([Some(quantization)]);
        let (scale, _) = quantization.scale;
        let widened = |inputs: usize| match quantization.codes {
            Codes::Fp8 => scale.count(inputs) * (size_of::<f32>() - scale.kind.bytes()),
            codes => inputs * 4_usize.saturating_sub(codes.bits()) / 8,
        };
        let specs = model.program.matrices.iter();
        let stored: usize = specs
            .map(|spec| spec.weights() / spec.inputs * (quantization.row_bytes(spec.inputs) + widened(spec.inputs)))
            .sum();
        assert_eq!(
            on_cpu(&model, *paths().last().unwrap(), 1, 16).backend.weight_bytes(),
            stored,
            "{}",
            quantization.name
        );
    }
}

#[test]
fn an_integer_product_is_exact_but_for_half_a_step_in_each_input() {
    let mut rng = SmallRng::seed_from_u64(1);
    for quantization in QUANTIZATIONS.into_iter().filter(|quantization| quantization.codes != Codes::Fp8) {
        let (tensor, mut row) =
            (random_quantized(quantization, [1, 200], 1.0, 2), QuantizedRow::new(quantization, 200));
        tensor.read_quantized(0, &mut row);
        let inputs: Vec<f32> = (0..200).map(|at| rng.random_range(-1.0..1.0) * (1 + at / 32 * 9) as f32).collect();
        let blocks = quantize_row(&inputs);
        let rounded =
            Vec::from_iter(blocks.iter().flat_map(|(codes, scale)| codes.map(|code| f32::from(code) * scale)));
        for (at, (x, rounded)) in inputs.iter().zip(&rounded).enumerate() {
            assert!((x - rounded).abs() <= 0.5001 * blocks[at / 32].1);
        }
        let exact: f64 = rounded.iter().zip(tensor.values()).map(|(&x, w)| f64::from(x) * f64::from(w)).sum();
        assert!((f64::from(integer_product(&blocks, &row)) - exact).abs() < 1e-3, "{}", quantization.name);
    }
}

#[test]
fn an_fp8_product_rounds_no_weight() {
    let mut rng = SmallRng::seed_from_u64(1);
    for quantization in QUANTIZATIONS.into_iter().filter(|quantization| quantization.codes == Codes::Fp8) {
        let (tensor, mut row) =
            (random_quantized(quantization, [1, 200], 1.0, 2), QuantizedRow::new(quantization, 200));
        tensor.read_quantized(0, &mut row);
        let inputs: Vec<f32> = (0..200).map(|_| operand(rng.random_range(-1.0..1.0))).collect();
        let exact: f64 = inputs.iter().zip(tensor.values()).map(|(&x, w)| f64::from(x) * f64::from(w)).sum();
        assert!((f64::from(fp8_product(&inputs, &row)) - exact).abs() < 1e-6, "{}", quantization.name);
        for (at, weight) in tensor.values().enumerate() {
            let only_one = Vec::from_iter((0..200).map(|input| f32::from(input == at)));
            assert_eq!(fp8_product(&only_one, &row), weight, "weight {at} of {}", quantization.name);
        }
    }
}

#[test]
fn a_block_of_zeros_has_no_scale_and_one_that_is_not_finite_spoils_its_product() {
    assert_eq!(quantize_inputs(&[0.0; 32]), ([0; 32], 0.0));
    for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
        assert!(quantize_inputs(&std::array::from_fn(|at| if at == 7 { bad } else { 1.0 })).1.is_nan());
    }
}
