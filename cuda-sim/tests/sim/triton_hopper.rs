//! Triton's matmuls for sm_90a, which show that descriptors, swizzles and fragments are read as NVIDIA means them.

use cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES as DYNAMIC_SHARED;
use cudarc::driver::sys::CUresult::*;
use cudarc::driver::{DriverError, LaunchConfig, PushKernelArg};

use crate::hopper_rig::matrix_map;
use crate::rig::{Gpu, assert_fails, bf16_bits, exact_values, gpu};

#[derive(Clone, Copy)]
struct Matmul<'a> {
    ptx: &'a str,
    tile_columns: usize,
    b_is_nk: bool,
}

const WITHOUT_TMA: Matmul = Matmul { ptx: include_str!("../fixtures/wgmma_kn.ptx"), tile_columns: 64, b_is_nk: false };
const KN: Matmul = Matmul { ptx: include_str!("../fixtures/wgmma_tma_kn.ptx"), tile_columns: 128, b_is_nk: false };
const NK: Matmul = Matmul { ptx: include_str!("../fixtures/wgmma_tma_nk.ptx"), tile_columns: 32, b_is_nk: true };
const REGISTERS: Matmul = Matmul { ptx: include_str!("../fixtures/wgmma_registers.ptx"), ..NK };
const SHAPE: [usize; 3] = [77, 256, 448];

/// Whether a matmul's answer is the host's.
fn is_exact(
    gpu: &Gpu,
    Matmul { ptx, tile_columns, b_is_nk }: Matmul,
    [m, n, k]: [usize; 3],
) -> Result<bool, DriverError> {
    let (a, b) = (exact_values(m * k, 1), exact_values(k * n, 2));
    let [left, right] = [&a, &b].map(|values| gpu.upload(&values.iter().copied().map(bf16_bits).collect::<Vec<_>>()));
    let (product, uses_tma) = (gpu.upload(&vec![f32::NAN; m * n]), ptx.contains("cp.async.bulk"));
    let kernel = gpu.load(ptx, if uses_tma { "matmul_by_tma" } else { "matmul" })?;
    let shared_mem_bytes = ptx.split("It needs ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
    kernel.set_attribute(DYNAMIC_SHARED, shared_mem_bytes as i32)?;

    let (b_width, b_box_rows) = if b_is_nk { (k, tile_columns as u32) } else { (n, 64) };
    let maps = [matrix_map(gpu, &left, k, 64), matrix_map(gpu, &right, b_width, b_box_rows)];
    let (sizes, unused) = ([m, n, k].map(|len| len as i32), 0u64);
    let mut launch = gpu.stream.launch_builder(&kernel);
    for (map, matrix) in maps.iter().zip([&left, &right]) {
        // A map comes with a shape and strides, which these kernels do not read.
        match uses_tma {
            true => launch.arg(map).arg(&unused).arg(&unused).arg(&unused).arg(&unused),
            false => launch.arg(matrix),
        };
    }
    launch.arg(&product).arg(&sizes[0]).arg(&sizes[1]).arg(&sizes[2]).arg(&unused).arg(&unused);
    let grid_dim = (m.div_ceil(64) as u32, (n / tile_columns) as u32, 1);
    // SAFETY: the arguments match the kernel's, and the emulator checks every access that it makes.
    unsafe { launch.launch(LaunchConfig { grid_dim, block_dim: (128, 1, 1), shared_mem_bytes }) }?;
    gpu.stream.synchronize()?;

    let [k_stride, n_stride] = if b_is_nk { [1, k] } else { [n, 1] };
    let expected = |at: usize| (0..k).map(|i| a[at / n * k + i] * b[i * k_stride + at % n * n_stride]).sum::<f32>();
    Ok(gpu.download(&product).into_iter().eq((0..m * n).map(expected)))
}

fn with_fault(gpu: &Gpu, matmul: Matmul, original: &str, fault: &str) -> Result<bool, DriverError> {
    assert!(matmul.ptx.contains(original), "the fixture has no `{original}`");
    is_exact(gpu, Matmul { ptx: &matmul.ptx.replace(original, fault), ..matmul }, SHAPE)
}

#[test]
fn tritons_wgmma_gives_exact_answers() {
    let gpu = gpu!(90);
    assert!(WITHOUT_TMA.ptx.contains("1, 1, 0, 1;") && !WITHOUT_TMA.ptx.contains("bulk"));
    assert!(KN.ptx.contains("1, 1, 0, 1;") && NK.ptx.contains("1, 1, 0, 0;") && REGISTERS.ptx.contains("}, {%r"));
    for (index, matmul) in [WITHOUT_TMA, KN, NK, REGISTERS].into_iter().enumerate() {
        for shape in [[1, 128, 64], SHAPE] {
            assert!(is_exact(&gpu, matmul, shape).unwrap(), "matmul {index} at {shape:?}");
        }
    }
    // TMA fills the rest of the last step with zeros.
    assert!([KN, NK, REGISTERS].into_iter().all(|matmul| is_exact(&gpu, matmul, [64, 128, 200]).unwrap()));
}

#[test]
fn a_product_wait_that_spares_one_group_too_many_is_caught() {
    for matmul in [WITHOUT_TMA, NK] {
        let result = with_fault(&gpu!(90), matmul, "wait_group.sync.aligned 1", "wait_group.sync.aligned 2");
        assert_fails(result, CUDA_ERROR_LAUNCH_FAILED, &["cp.async", "follows the read by the wgmma"]);
    }
}

#[test]
fn expecting_too_few_bytes_is_caught() {
    let result = with_fault(&gpu!(90), NK, ", 12288;", ", 8192;");
    assert_fails(result, CUDA_ERROR_LAUNCH_FAILED, &["`wgmma.mma_async", "follows the write by TMA"]);
}

#[test]
fn wgmma_needs_the_target_sm_90a() {
    let result = with_fault(&gpu!(90), NK, "sm_90a", "sm_90");
    assert_fails(result, CUDA_ERROR_INVALID_PTX, &["`wgmma` needs the target sm_90a"]);
}
