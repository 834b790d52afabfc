//! What the back end cannot run is refused by name.

use std::sync::Arc;

use baton_batch::{Batch, Chunk, Input, LogitsRequest, NextToken};
use baton_hicache::PageId;
use baton_kernels::cpu::{Cpu, CpuOptions, Isa};
use baton_kernels::{Backend, Dtype, Shape, Split, Tensor};

use crate::model::{Model, shape};
use crate::rig::Rig;

const SIZES: [usize; 6] = [8, 8, 2, 1, 32, 10];
const OPTIONS: CpuOptions = CpuOptions { threads: 1, spin: false, isa: None };

#[track_caller]
fn assert_names<T>(result: Result<T, impl ToString>, cause: &str) {
    let message = result.err().expect("it was not refused").to_string();
    assert!(message.contains(cause), "{message:?} does not name {cause:?}");
}

#[test]
fn each_instruction_set_is_parsed_from_its_name_and_runs_only_where_it_is_available() {
    for isa in Isa::ALL {
        assert_eq!(isa.to_string().parse(), Ok(isa));
        let cpu = Cpu::new(shape(SIZES), CpuOptions { isa: Some(isa), ..OPTIONS });
        if Isa::available().contains(&isa) {
            assert!(cpu.unwrap().describe().contains(&isa.to_string()));
        } else {
            assert_names(cpu, &isa.to_string());
        }
    }
    assert_names("neon".parse::<Isa>(), "neon");
}

#[test]
fn shapes_and_tensors_that_do_not_fit_are_refused() {
    assert_names(Cpu::new(shape([8, 8, 2, 1, 512, 10]), OPTIONS), "head_dim");
    assert_names(Cpu::new(shape([8, 8, 3, 2, 32, 10]), OPTIONS), "KV heads");
    assert_names(Cpu::new(shape([0, 8, 2, 1, 32, 10]), OPTIONS), "above zero");
    let split = Split { tp: 2, pp: 1, rank: 0 };
    assert_names(Cpu::new(Shape { split, ..shape(SIZES) }, OPTIONS), "TP size of 2");
    let mut cpu = Cpu::new(shape(SIZES), OPTIONS).unwrap();
    let tensor = Tensor { dtype: Dtype::Bf16, rows: 2, columns: 8, bytes: &[0; 32] };
    assert_names(cpu.load_matrix(&[Tensor { rows: 3, ..tensor }]), "32 bytes");
    assert_names(cpu.load_gated(tensor, Tensor { dtype: Dtype::F16, ..tensor }), "F16");
}

#[test]
fn a_batch_that_reaches_outside_the_buffers_fails_its_step() {
    let mut rig = Rig::new(&Model::new(SIZES, Dtype::Bf16, None), Isa::Portable, 1, 16);
    let good = rig.chunk(0, 0, Input::Known(vec![1, 2]), Vec::new());
    let pick = |row, token| vec![LogitsRequest { row, next_token: NextToken::Given(token), logprobs: None }];
    let cases = [
        (Chunk { input: Input::Known(vec![10]), ..good.clone() }, "token 10"),
        (Chunk { input: Input::Known(vec![0; 1025]), ..good.clone() }, "1025 rows"),
        (Chunk { input: Input::SampledBy { index: 0 }, ..good.clone() }, "no token 0"),
        (Chunk { start: 15, ..good.clone() }, "17 tokens"),
        (
            Chunk { pages: Arc::new([vec![PageId(1)], vec![PageId(9999)]].into_iter().collect()), ..good.clone() },
            "page 9999",
        ),
        (Chunk { logits_requests: pick(2, 0).into(), ..good.clone() }, "no row 2"),
        (Chunk { logits_requests: pick(0, 11).into(), ..good.clone() }, "token 11"),
    ];
    assert_names(rig.step(&Batch { chunks: vec![good.clone(); 2], trailer_writes: Vec::new() }), "written twice");
    for (chunk, cause) in cases {
        assert_names(rig.step(&Batch { chunks: vec![chunk], trailer_writes: Vec::new() }), cause);
    }
}
