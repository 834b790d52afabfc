//! The 8-bit KV types: their codes are the nearest, and every path gives the reference's bits and bytes.

use baton_batch::{Batch, Input, TrailerWrite};
use baton_hicache::{Tag, trailer};
use baton_kernels::Backend;
use baton_kernels::cpu::{Cpu, CpuOptions, Isa};
use baton_kernels::reference::{dequantize, operand, quantize_block, scale_value, stored};
use baton_program::{Dtype, KvType, fp8_e4m3};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use serde_json::json;

use crate::common::{Model, Rig};
use crate::passes::Text;
use crate::rig::{on_cpu, paths};

const TYPES: [KvType; 2] = [KvType::Int8, KvType::Fp8E4m3];

fn with_type(mut model: Model, kv_type: KvType) -> Model {
    model.program = model.program.with_kv_type(kv_type);
    model
}

#[test]
fn a_value_gets_the_nearest_code_and_reads_back_as_a_finite_operand() {
    let integers = Vec::from_iter((-127_i8..=127).map(|code| (code as u8, f32::from(code))));
    let normal_floats = (0..=255).map(|code| (code, fp8_e4m3(code))).filter(|(_, value)| value.abs() >= 1.0 / 64.0);
    let mut rng = SmallRng::seed_from_u64(0);
    for (kv_type, codebook) in TYPES.into_iter().zip([integers, normal_floats.collect()]) {
        for _ in 0..300 {
            let size = rng.random_range(-30.0..100_f32).exp2();
            let values = [(); 32].map(|()| rng.random_range(-1.0..1_f32).powi(5) * size);
            let (scale, codes) = quantize_block(kv_type, &values);
            let largest = values.iter().fold(0.0, |largest, x| x.abs().max(largest)) / scale_value(scale);
            assert!(if kv_type == KvType::Int8 { 64.0..128.0 } else { 128.0..256.0 }.contains(&largest));
            for (x, code) in values.into_iter().zip(codes) {
                let error = |value: f32| (f64::from(value) - f64::from(x / scale_value(scale))).abs();
                let &(_, value) = codebook.iter().find(|it| it.0 == code).unwrap();
                assert!(codebook.iter().all(|other| error(value) <= error(other.1)), "{kv_type}: {x} became {code}");
                assert_eq!(dequantize(kv_type, scale, code), value * scale_value(scale));
            }
        }
        for extreme in [0.0, -0.0, 1e-40, -1e-20, 3e-14, 1.0, f32::MAX, f32::NEG_INFINITY, f32::NAN] {
            for x in stored(kv_type, &[extreme, extreme / 3.0, 0.0]) {
                assert!(x.is_finite() && operand(x).to_bits() == x.to_bits(), "{kv_type}: {extreme} gave {x}");
            }
        }
    }
    assert_eq!(stored(KvType::Int8, &[100.0, 0.5, 1.5, f32::NAN]), [100.0, 0.0, 2.0, 0.0]);
    assert_eq!(stored(KvType::Fp8E4m3, &[128.0, 17.0, -19.0]), [128.0, 16.0, -20.0]);
}

#[test]
fn every_path_gives_the_bits_of_the_reference_for_any_shape_and_tile() {
    for (heads, kv_heads, head_dim) in [(9, 3, 64), (2, 2, 80), (7, 1, 32), (1, 1, 512), (13, 1, 34), (4, 2, 96)] {
        for kv_type in TYPES {
            let model = with_type(Model::plain([24, 16, heads, kv_heads, head_dim, 9]), kv_type);
            let text = Text::new(&model, 150, 0);
            for isa in paths() {
                let case = format!("{heads} heads of {head_dim} in {kv_type} on {isa}");
                text.check(&mut on_cpu(&model, isa, 2, 16), (1..=13).chain([59]), &case);
            }
        }
    }
}

#[test]
fn bits_do_not_depend_on_threads_page_size_or_chunking_with_or_without_a_window() {
    for (kv_type, window) in TYPES.into_iter().flat_map(|kv_type| [(kv_type, 21), (kv_type, 300)]) {
        let model = with_type(Model::new([32, 24, 3, 1, 64, 40], Dtype::Bf16, Some(window)), kv_type);
        let text = Text::new(&model, 530, 0);
        let cases: [(usize, usize, &[usize]); 3] =
            [(2, 16, &[250, 3, 7, 245]), (3, 48, &[511, 2, 5]), (1, 512, &[257, 250])];
        for (isa, (threads, page, sizes)) in paths().into_iter().flat_map(|isa| cases.map(|case| (isa, case))) {
            let case = format!("{kv_type} on {isa}, window {window}, {threads} threads, pages of {page}");
            text.check(&mut on_cpu(&model, isa, threads, page), sizes.iter().copied(), &case);
        }
    }
}

#[test]
fn latents_give_the_bits_of_the_reference_and_an_indexers_keys_stay_bf16() {
    for kv_type in TYPES {
        let dense = with_type(Model::latent("deepseek_v3", [3, 64, 10, 12, 7], 2, Dtype::Bf16, json!({})), kv_type);
        let sparse = with_type(Model::sparse([2, 32, 8, 16, 8], 3, [9, 20, 4]), kv_type);
        assert_eq!(Vec::from_iter(sparse.program.caches.iter().map(|group| group.kv_type)), [kv_type, KvType::Bf16]);
        for (model, len) in [(dense, 210), (sparse, 100)] {
            let text = Text::new(&model, len, 0);
            for isa in paths() {
                text.check(&mut on_cpu(&model, isa, 2, 32), [1, 2, len - 9], &format!("{kv_type} on {isa}"));
            }
        }
    }
}

#[test]
fn finished_pages_have_the_references_bytes_and_none_of_an_earlier_owners() {
    fn finish(mut rig: Rig<impl Backend>, is_dirty: bool) -> Vec<Vec<u8>> {
        let run = |rig: &mut Rig<_>, tokens, trailer_writes| {
            let chunks = vec![rig.chunk(0, 0, Input::Known(tokens), Vec::new())];
            rig.issue(&Batch { chunks, trailer_writes, weights: Default::default() })();
        };
        let (earlier, tokens) = (rig.model.tokens(64, 1), rig.model.tokens(38, 0));
        if is_dirty {
            run(&mut rig, earlier, Vec::new());
        }
        let write = |(index, rows)| TrailerWrite { pages: rig.page(0, index), rows, tag: Tag([7; 16]) };
        let writes = [(0, 32), (1, 6)].map(write);
        run(&mut rig, tokens, writes.to_vec());
        let pages = writes.map(|write| rig.bytes(0, write.pages[0]));
        pages.iter().for_each(|page| assert_eq!(trailer::check(rig.layout(0), Tag([7; 16]), 0, page), Ok(())));
        // The second page has 6 of its 32 tokens.
        assert!(pages[1].iter().filter(|&&byte| byte == 0).count() > pages[1].len() * 3 / 4);
        pages.into()
    }
    for model in [Model::plain([32, 24, 4, 2, 80, 40]), Model::sparse([2, 64, 8, 16, 8], 3, [4, 8, 4])] {
        for kv_type in TYPES {
            let model = with_type(model.clone(), kv_type).with_capacity(|capacity| capacity.page_tokens = 32);
            let expected = finish(Rig::reference(&model), false);
            paths().into_iter().for_each(|isa| assert!(finish(on_cpu(&model, isa, 2, 32), true) == expected, "{isa}"));
        }
    }
}

#[test]
fn a_page_size_that_cuts_a_run_is_refused() {
    let model = with_type(Model::plain([8, 8, 1, 1, 32, 8]), KvType::Int8).with_capacity(|it| it.page_tokens = 24);
    let options = CpuOptions { threads: 1, spin: false, isa: Some(Isa::Portable) };
    let said = Cpu::new(model.program.clone(), &model, model.capacity, options).err().unwrap().to_string();
    assert!(said.contains("a multiple of 16 for KV in int8, but it is 24"), "{said}");
}
