//! Mistakes planted in CUDA C++, each beside the same kernel without it.

use std::sync::LazyLock;

use cudarc::driver::LaunchConfig;
use cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES as DYNAMIC_SHARED;
use cudarc::driver::sys::CUresult::{self, *};

use crate::rig::{assert_fails, gpu, launch, one_block, ptx_of};

static PTX: LazyLock<String> = LazyLock::new(|| ptx_of(include_str!("../fixtures/faults.cu")));

#[track_caller]
fn assert_caught(name: &str, code: CUresult, phrases: &[&str]) {
    let gpu = gpu!();
    let (kernel, out) = (gpu.load(&PTX, name).unwrap(), gpu.upload(&[0; 64]));
    launch!(gpu.stream, &kernel, one_block(64), &out, &0).unwrap();
    gpu.stream.synchronize().unwrap();
    launch!(gpu.stream, &kernel, one_block(64), &out, &1).unwrap();
    assert_fails(gpu.stream.synchronize(), code, phrases);
    // The fault is sticky: every later call reports it.
    assert_fails(gpu.context.new_stream(), code, &[name]);
}

#[test]
fn an_access_out_of_bounds_is_caught_in_every_space() {
    assert_caught("global_overrun", CUDA_ERROR_ILLEGAL_ADDRESS, &["`st.global", "offset 256 of an allocation of 256"]);
    assert_caught("shared_overrun", CUDA_ERROR_ILLEGAL_ADDRESS, &["`st.shared", "out of bounds of its variable"]);
    assert_caught("local_overrun", CUDA_ERROR_ILLEGAL_ADDRESS, &["`ld.local", "out of bounds"]);
}

#[test]
fn a_misaligned_vector_is_caught() {
    assert_caught("misaligned", CUDA_ERROR_MISALIGNED_ADDRESS, &["`st.global.v4", "16 bytes"]);
}

#[test]
fn a_missing_barrier_names_both_instructions() {
    assert_caught(
        "read_before_barrier",
        CUDA_ERROR_LAUNCH_FAILED,
        &["`ld.shared", "follows the write by warp 0", "`st.shared"],
    );
    assert_caught(
        "write_before_barrier",
        CUDA_ERROR_LAUNCH_FAILED,
        &["`st.shared", "follows the read by warp 0", "`ld.shared"],
    );
    assert_caught("read_among_atomics", CUDA_ERROR_LAUNCH_FAILED, &["`ld.volatile.shared", "`atom.shared"]);
}

#[test]
fn lanes_of_one_warp_race_without_a_warp_sync() {
    assert_caught("read_before_warp_sync", CUDA_ERROR_LAUNCH_FAILED, &["reached by warp 0 lane 0", "by warp 0 lane 1"]);
}

#[test]
fn a_shuffle_that_a_named_lane_never_reaches_is_a_deadlock() {
    assert_caught("shuffle_without_every_lane", CUDA_ERROR_LAUNCH_FAILED, &["deadlock", "`shfl.sync", "`bar.sync"]);
}

#[test]
fn shared_memory_is_nan_in_every_block() {
    let gpu = gpu!();
    let (kernel, out) = (gpu.load(&PTX, "unwritten_shared").unwrap(), gpu.upload(&[0f32; 64]));
    launch!(
        gpu.stream,
        &kernel,
        LaunchConfig { grid_dim: (2, 1, 1), shared_mem_bytes: 256, ..one_block(64) },
        &out,
        &0
    )
    .unwrap();
    assert!(gpu.download(&out).iter().all(|value| value.is_nan()));
}

#[test]
fn a_launch_beyond_the_limits_is_refused_and_does_no_lasting_harm() {
    let gpu = gpu!();
    let (kernel, out) = (gpu.load(&PTX, "unwritten_shared").unwrap(), gpu.upload(&[0; 64]));
    let run = |config| launch!(gpu.stream, &kernel, config, &out, &0);
    let large = LaunchConfig { shared_mem_bytes: (48 << 10) + 1, ..one_block(64) };
    assert_fails(run(large), CUDA_ERROR_INVALID_VALUE, &["opted in to 49152"]);
    assert_fails(run(LaunchConfig { block_dim: (64, 17, 1), ..large }), CUDA_ERROR_INVALID_VALUE, &["1088 threads"]);
    assert_fails(run(LaunchConfig { grid_dim: (0, 1, 1), ..large }), CUDA_ERROR_INVALID_VALUE, &["a grid of"]);
    assert_fails(run(LaunchConfig { grid_dim: (1, 65536, 1), ..large }), CUDA_ERROR_INVALID_VALUE, &["a grid of"]);
    assert_fails(kernel.set_attribute(DYNAMIC_SHARED, 100 << 10), CUDA_ERROR_INVALID_VALUE, &["exceed the limit"]);
    kernel.set_attribute(DYNAMIC_SHARED, 64 << 10).unwrap();
    run(large).unwrap();
    gpu.stream.synchronize().unwrap();
}
