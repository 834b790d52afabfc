//! What the back end cannot run is refused by name.

use std::sync::Arc;

use baton_batch::{Chunk, Input, LogitsRequest, NextToken};
use baton_hicache::PageId;
use baton_kernels::cpu::{Cpu, CpuOptions, Isa};
use baton_kernels::{Backend, BackendError};
use baton_program::{Dtype, Op, Program, Quantizer};

use crate::common::Model;
use crate::rig::on_cpu;

const SIZES: [usize; 6] = [8, 8, 2, 1, 32, 10];
const OPTIONS: CpuOptions = CpuOptions { threads: 1, spin: false, isa: None };

fn open(model: &Model, options: CpuOptions) -> Result<Cpu, BackendError> {
    Cpu::new(model.program.clone(), model, model.capacity, options)
}

#[track_caller]
fn assert_names<T>(result: Result<T, impl ToString>, cause: &str) {
    let message = result.err().expect("it was not refused").to_string();
    assert!(message.contains(cause), "{message:?} does not name {cause:?}");
}

#[test]
fn each_instruction_set_is_parsed_from_its_name_and_runs_only_where_it_is_available() {
    for isa in Isa::ALL {
        assert_eq!(isa.to_string().parse(), Ok(isa));
        let cpu = open(&Model::plain(SIZES), CpuOptions { isa: Some(isa), ..OPTIONS });
        if Isa::available().contains(&isa) {
            assert!(cpu.unwrap().describe().contains(&isa.to_string()));
        } else {
            assert_names(cpu, &isa.to_string());
        }
    }
    assert_names("sve".parse::<Isa>(), "sve");
}

#[test]
fn the_default_path_is_the_fastest_and_on_aarch64_that_is_neon() {
    let fastest = *Isa::available().last().unwrap();
    assert_eq!(fastest == Isa::Neon, cfg!(target_arch = "aarch64"));
    let cpu = open(&Model::plain(SIZES), CpuOptions { isa: None, ..OPTIONS }).unwrap();
    assert!(cpu.describe().starts_with(&format!("CPU ({fastest},")), "{}", cpu.describe());
}

#[test]
fn sizes_and_tensors_that_do_not_fit_are_refused() {
    assert_names(open(&Model::plain([8, 8, 2, 1, 514, 10]), OPTIONS), "head_dim");
    assert_names(open(&Model::plain(SIZES).with_capacity(|capacity| capacity.max_rows = 0), OPTIONS), "above zero");
}

#[test]
fn a_float_that_is_not_finite_is_refused_in_a_matrix_or_a_vector() {
    for (name, len) in [("model.layers.1.mlp.up_proj.weight", SIZES[0] * SIZES[1]), ("model.norm.weight", SIZES[0])] {
        for dtype in [Dtype::Bf16, Dtype::F16, Dtype::F32] {
            // The largest f32 is infinite in 16 bits.
            for bad in [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY, f32::MAX] {
                let weights = (1..=len).map(|count| if count == len { bad } else { -60000.0 }).collect();
                let model = Model::of("llama", SIZES, 2, dtype, None).with_tensor(name, weights);
                assert_names(open(&model, OPTIONS), &format!("{name} has a weight or a scale that is not finite"));
            }
        }
    }
}

#[test]
fn a_weight_that_is_not_finite_is_refused_when_it_is_quantized() {
    for quantizer in Quantizer::NAMED {
        let (name, mut weights) = ("model.layers.1.mlp.up_proj.weight", vec![0.5; SIZES[0] * SIZES[1]]);
        weights[9] = f32::NAN;
        let mut model = Model::plain(SIZES).with_tensor(name, weights);
        model.program.quantize(quantizer);
        assert_names(open(&model, OPTIONS), &format!("{name} has a weight or a scale that is not finite"));
    }
}

#[test]
fn a_program_that_would_reach_outside_its_buffers_or_weights_is_refused() {
    type Edit = fn(&mut Program);
    let edits: [(Edit, &str); 9] = [
        (|program| program.matrices[1].inputs += 1, "does not lead from 8 inputs"),
        (|program| program.matrices[0].parts[0].own.end -= 1, "to the outputs 0..10"),
        (|program| program.vectors[0].parts[0].own.end -= 1, "does not have 8 values"),
        (|program| _ = program.ops.pop(), "end with its output"),
        (|program| program.ops.insert(1, Op::KeepLogitsRows(Vec::new())), "after rows were dropped"),
        (|program| program.buffers.swap(0, 1), "is not Full"),
        (|program| program.caches[0].query_heads = 4, "is not 192 wide"),
        (|program| program.caches[1].layers.clear(), "not in the cache group"),
        (|program| program.ropes[0].frequencies.push(0.0), "another head size"),
    ];
    for (edit, cause) in edits {
        let mut model = Model::plain(SIZES);
        edit(&mut model.program);
        assert_names(open(&model, OPTIONS), cause);
    }
}

#[test]
fn a_batch_that_reaches_outside_the_buffers_fails_its_step() {
    let mut rig = on_cpu(&Model::plain(SIZES), Isa::Portable, 1, 16);
    let good = rig.chunk(0, 0, Input::Known(vec![1, 2]), Vec::new());
    let requests =
        |row, token| vec![LogitsRequest { row, next_token: NextToken::Given(token), logprobs: None, token_ids: None }];
    let cases = [
        (Chunk { input: Input::Known(vec![10]), ..good.clone() }, "token 10"),
        (Chunk { input: Input::Known(vec![0; 1025]), ..good.clone() }, "1025 rows"),
        (Chunk { input: Input::SampledBy { index: 0 }, ..good.clone() }, "no token 0"),
        (Chunk { start: 15, ..good.clone() }, "17 tokens"),
        (
            Chunk { pages: Arc::new([vec![PageId(1)], vec![PageId(9999)]].into_iter().collect()), ..good.clone() },
            "page 9999",
        ),
        (Chunk { logits_requests: requests(2, 0).into(), ..good.clone() }, "no row 2"),
        (Chunk { logits_requests: requests(0, 11).into(), ..good.clone() }, "token 11"),
    ];
    assert!(rig.refusal(vec![good.clone(); 2]).contains("written twice"));
    for (chunk, cause) in cases {
        let error = rig.refusal(vec![chunk]);
        assert!(error.contains(cause), "{error}");
    }
}
