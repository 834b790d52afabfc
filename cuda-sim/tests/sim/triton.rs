//! PTX that we did not write. A kernel of ours could share a wrong fragment order with the interpreter; this cannot.

use cudarc::driver::sys::CUresult::*;
use cudarc::driver::{DriverError, LaunchConfig};

use crate::rig::{Gpu, assert_fails, bf16_bits, exact_values, f16_bits, gpu, launch};

const PTX: &str = include_str!("../fixtures/matmul_bf16_kn.ptx");
const OTHER_PTX: &str = include_str!("../fixtures/matmul_f16_nk.ptx");
const TILE: usize = 32;
const SHARED_BYTES: u32 = 8192;
const SHAPE: [usize; 3] = [45, 64, 160];

/// Runs a matmul and compares it with the host's. `missing` elements are left off the end of A.
fn check(gpu: &Gpu, ptx: &str, [m, n, k]: [usize; 3], missing: usize) -> Result<(), DriverError> {
    let (encode, [k_stride, n_stride]): (fn(f32) -> u16, _) =
        if ptx == OTHER_PTX { (f16_bits, [1, k]) } else { (bf16_bits, [n, 1]) };
    let (a, b) = (exact_values(m * k, 1), exact_values(k * n, 2));
    let [left, right] =
        [&a[missing..], &b].map(|values| gpu.upload(&values.iter().copied().map(encode).collect::<Vec<_>>()));
    let product = gpu.upload(&vec![f32::NAN; m * n]);
    let grid_dim = (m.div_ceil(TILE) as u32, (n / TILE) as u32, 1);
    let config = LaunchConfig { grid_dim, block_dim: (128, 1, 1), shared_mem_bytes: SHARED_BYTES };
    let (kernel, [rows, columns, depth], unused) = (gpu.load(ptx, "matmul")?, [m, n, k].map(|len| len as i32), 0u64);
    launch!(gpu.stream, &kernel, config, &left, &right, &product, &rows, &columns, &depth, &unused, &unused)?;
    gpu.stream.synchronize()?;
    let expected: Vec<f32> =
        (0..m * n).map(|at| (0..k).map(|i| a[at / n * k + i] * b[i * k_stride + at % n * n_stride]).sum()).collect();
    assert_eq!(gpu.download(&product), expected);
    Ok(())
}

fn planted(original: &str, fault: &str) -> String {
    assert!(PTX.contains(original), "the fixture has no `{original}`");
    PTX.replace(original, fault)
}

#[test]
fn tritons_matmul_gives_exact_answers() {
    let gpu = gpu!();
    for opcode in ["mma.sync.aligned.m16n8k16", "ldmatrix.sync.aligned.m8n8.x4.shared", "x4.trans", "cp.async.cg"] {
        assert!(PTX.contains(opcode), "the fixture has no {opcode}");
    }
    assert!(OTHER_PTX.contains("f32.f16.f16.f32") && !OTHER_PTX.contains(".trans"));
    for shape in [[1, 32, 32], [32, 32, 64], SHAPE] {
        check(&gpu, PTX, shape, 0).unwrap();
        check(&gpu, OTHER_PTX, shape, 0).unwrap();
    }
}

#[test]
fn a_copy_past_the_end_of_a_matrix_is_caught() {
    let gpu = gpu!();
    assert_fails(check(&gpu, PTX, SHAPE, 1), CUDA_ERROR_ILLEGAL_ADDRESS, &["cp.async.cg", "out of bounds"]);
}

#[test]
fn a_wait_that_spares_one_group_too_many_is_caught() {
    let gpu = gpu!();
    let result = check(&gpu, &planted("wait_group \t2", "wait_group 3"), SHAPE, 0);
    assert_fails(result, CUDA_ERROR_LAUNCH_FAILED, &["`ldmatrix", "no wait has covered", "`cp.async.cg"]);
}

#[test]
fn a_missing_barrier_after_the_wait_is_caught() {
    let gpu = gpu!();
    let result = check(&gpu, &planted("wait_group \t2;\n\tbar.sync \t0;", "wait_group 2;"), SHAPE, 0);
    assert_fails(result, CUDA_ERROR_LAUNCH_FAILED, &["race on shared", "`ldmatrix", "`cp.async.cg"]);
}

#[test]
fn a_missing_barrier_before_a_stage_is_refilled_is_caught() {
    let gpu = gpu!();
    let after_mma = PTX.find("mma.sync").unwrap();
    let ptx = PTX[..after_mma].to_owned() + &PTX[after_mma..].replacen("bar.sync \t0;", "", 1);
    assert_fails(
        check(&gpu, &ptx, SHAPE, 0),
        CUDA_ERROR_LAUNCH_FAILED,
        &["race on shared", "`ldmatrix", "`cp.async.cg"],
    );
}

#[test]
fn what_the_interpreter_does_not_know_is_refused_by_name() {
    let gpu = gpu!();
    let faults = [
        ("xor.b32", "frobnicate.b32", "unknown instruction `frobnicate"),
        ("add.s32", "add.sat.s32", "unknown modifier `.sat`"),
        ("m16n8k16", "m16n8k32", "m16n8k32"),
        ("%tid.x", "%clock", "unknown name `%clock`"),
        ("commit_group;", "commit_group 1;", "unknown operand"),
        ("0x10, %r21", "0x10, %p1", "`%p1` is Predicate"),
        ("sm_80", "sm_90", "sm_90 does not run"),
    ];
    for (original, fault, cause) in faults {
        assert_fails(gpu.load(&planted(original, fault), "matmul"), CUDA_ERROR_INVALID_PTX, &[cause]);
    }
    assert_fails(gpu.load(&PTX[..PTX.find("ret;").unwrap()], "matmul"), CUDA_ERROR_INVALID_PTX, &["ends too soon"]);
}
