//! sm_90's instructions in kernels of our own, with mistakes planted in them.

use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES as DYNAMIC_SHARED;
use cudarc::driver::sys::{self, CUresult::*};
use cudarc::driver::{DeviceRepr, DriverError, LaunchConfig};

use crate::hopper_rig::{Map, PTX, address, cluster_of, early_start, encode, launch_with, matrix_map, with_attribute};
use crate::rig::{Gpu, assert_fails, bf16_bits, exact_values, gpu, launch, one_block};

/// As in `fixtures/hopper.cu`.
#[derive(Clone, Copy)]
enum Fault {
    None,
    NoFullWait,
    EarlyRelease,
    NoRemoteRelease,
    WrongBytes,
    EarlyStart,
    EarlyExit,
    NoProductWait,
    NoFence,
    NoProxyFence,
    OverwritesA,
    OverwritesB,
    WrongBarrier,
    WrongCount,
}

type Outcome<T> = Result<Vec<T>, DriverError>;

#[track_caller]
fn assert_caught<T: std::fmt::Debug>(run: fn(&Gpu, Fault) -> Outcome<T>, fault: Fault, phrases: &[&str]) {
    assert_fails(run(&gpu!(90), fault), CUDA_ERROR_LAUNCH_FAILED, phrases);
}

fn with_shared(threads: u32) -> LaunchConfig {
    LaunchConfig { shared_mem_bytes: 18 << 10, ..one_block(threads) }
}

fn pipeline(gpu: &Gpu, fault: Fault) -> Outcome<f32> {
    let [a, b] =
        [128, 8].map(|rows| exact_values(rows * 256, rows as u64).into_iter().map(bf16_bits).collect::<Vec<_>>());
    let (a, b, out) = (gpu.upload(&a), gpu.upload(&b), gpu.upload(&[0f32; 128 * 8]));
    let (left, right) = (matrix_map(gpu, &a, 256, 64), matrix_map(gpu, &b, 256, 8));
    let (kernel, config) = (gpu.load(&PTX, "pipeline")?, LaunchConfig { grid_dim: (2, 1, 1), ..with_shared(160) });
    let fault = fault as u32;
    launch!(gpu.stream, &kernel, config, &left, &right, &out, &fault)?;
    gpu.stream.synchronize().map(|()| gpu.download(&out))
}

#[test]
fn a_cluster_with_loading_warps_and_multicast_gives_exact_answers() {
    let [a, b] = [128, 8].map(|rows| exact_values(rows * 256, rows as u64));
    let expected: Vec<f32> =
        (0..128 * 8).map(|at| (0..256).map(|k| a[at / 8 * 256 + k] * b[at % 8 * 256 + k]).sum()).collect();
    assert_eq!(pipeline(&gpu!(90), Fault::None).unwrap(), expected);
}

#[test]
fn a_stage_used_out_of_turn_is_caught() {
    assert_caught(pipeline, Fault::NoFullWait, &["`wgmma.mma_async", "follows the write by TMA", "multicast"]);
    assert_caught(pipeline, Fault::EarlyRelease, &["multicast", "follows the read by the wgmma", "`wgmma.mma_async"]);
    assert_caught(pipeline, Fault::NoRemoteRelease, &["multicast", "reached by warp 4 lane 0 of rank 0"]);
}

#[test]
fn a_phase_that_never_ends_is_a_deadlock_that_says_what_it_lacks() {
    assert_caught(pipeline, Fault::WrongBytes, &["deadlock", "try_wait", "lacks 0 of 1 arrivals and 16 bytes"]);
}

#[test]
fn reaching_a_block_that_may_not_have_started_or_may_have_exited_is_caught() {
    assert_caught(pipeline, Fault::EarlyStart, &["multicast", "mbarrier"]);
    assert_caught(pipeline, Fault::EarlyExit, &["may exit before it is reached by warp 0", "`mbarrier.arrive"]);
}

#[test]
fn a_product_needs_a_fence_before_it_and_a_wait_after_it() {
    assert_caught(pipeline, Fault::NoFence, &["no wgmma.fence"]);
    assert!(pipeline(&gpu!(90), Fault::NoProductWait).unwrap().iter().all(|value| value.is_nan()));
}

/// The bits of each row of each of the three products, or `None` for a row of NaN.
fn three_ways(gpu: &Gpu, rows: u32, fault: Fault) -> Outcome<Option<Vec<u32>>> {
    // The values have many magnitudes, so that sums round.
    let spread = |(index, value): (usize, f32)| bf16_bits(value / 3.0 * (1 << (index % 13)) as f32);
    let [a, b] = [64, 8]
        .map(|rows| exact_values(rows * 32, rows as u64).into_iter().enumerate().map(spread).collect::<Vec<_>>());
    let (a, b, out, fault) = (gpu.upload(&a), gpu.upload(&b), gpu.upload(&[0f32; 3 * 64 * 8]), fault as u32);
    let kernel = gpu.load(&PTX, "three_ways")?;
    launch!(gpu.stream, &kernel, with_shared(128), &a, &b, &out, &rows, &fault)?;
    gpu.stream.synchronize()?;
    let bits = |row: &[f32]| {
        (!row.iter().all(|value| value.is_nan())).then(|| row.iter().map(|value| value.to_bits()).collect())
    };
    Ok(gpu.download(&out).chunks(8).map(bits).collect())
}

#[test]
fn wgmma_rounds_as_mma_does_and_a_bad_row_of_a_spoils_only_its_own() {
    let gpu = gpu!(90);
    let unwritten = (64..3 * 64).filter(|row| row % 64 >= 21).collect();
    let cases = [(64, Fault::None, vec![]), (21, Fault::None, unwritten), (64, Fault::OverwritesA, vec![64 + 27])];
    for (rows, fault, spoiled) in cases {
        let results = three_ways(&gpu, rows, fault).unwrap();
        for (row, result) in results.iter().enumerate() {
            assert_eq!(
                result.as_ref(),
                (!spoiled.contains(&row)).then(|| results[row % 64].as_ref().unwrap()),
                "row {row}"
            );
        }
    }
}

#[test]
fn stores_to_what_wgmma_reads_need_a_fence_before_it_or_a_wait_after_it() {
    let run = |gpu: &Gpu, fault| three_ways(gpu, 64, fault);
    assert_caught(run, Fault::NoProxyFence, &["no fence.proxy.async follows the write", "`st.shared"]);
    assert_caught(run, Fault::OverwritesB, &["`st.shared", "follows the read by the wgmma"]);
}

#[repr(C)]
struct BoxAt {
    corner: [i32; 5],
    words: u32,
    map: Map,
}

// SAFETY: it is plain data, laid out as the kernel declares it.
unsafe impl DeviceRepr for BoxAt {}

const DIMS: [u64; 5] = [20, 3, 4, 2, 3];
/// They overlap, and do not ascend.
const STRIDES: [u64; 4] = [480, 48, 48, 1600];
const BOX: [u32; 5] = [16, 2, 3, 2, 2];

/// A box of a tensor whose every value is one more than its index.
fn copy_box(gpu: &Gpu, corner: [i32; 5], fault: Fault) -> Outcome<u16> {
    let (tensor, len) = (gpu.upload(&(1..=2200).collect::<Vec<u16>>()), BOX.iter().product::<u32>());
    let asked = BoxAt { corner, words: len / 2, map: encode(address(gpu, &tensor), &DIMS, &STRIDES, &BOX, false)? };
    let (kernel, out, fault) = (gpu.load(&PTX, "copy_box")?, gpu.upload(&vec![0u16; len as usize]), fault as u32);
    launch!(gpu.stream, &kernel, with_shared(64), &asked, &out, &fault)?;
    gpu.stream.synchronize().map(|()| gpu.download(&out))
}

#[test]
fn a_box_has_zeros_where_it_leaves_its_tensor() {
    let gpu = gpu!(90);
    for corner in [[0; 5], [8, 2, 2, 0, 1], [-8, -1, 1, 1, -1], [24, 0, 0, 0, 0], [0, 0, 0, 0, i32::MIN]] {
        let expected = |mut index: u32| {
            let mut offset = 0;
            for dim in 0..5 {
                let at = u64::try_from(corner[dim] + (index % BOX[dim]) as i32).ok().filter(|at| *at < DIMS[dim])?;
                offset += at * if dim == 0 { 1 } else { STRIDES[dim - 1] / 2 };
                index /= BOX[dim];
            }
            Some(offset as u16 + 1)
        };
        let expected: Vec<_> = (0..BOX.iter().product()).map(|index| expected(index).unwrap_or(0)).collect();
        assert_eq!(copy_box(&gpu, corner, Fault::None).unwrap(), expected, "{corner:?}");
    }
    assert_fails(copy_box(&gpu, [1, 0, 0, 0, 0], Fault::None), CUDA_ERROR_MISALIGNED_ADDRESS, &["2 bytes into a line"]);
}

#[test]
fn a_box_is_there_only_for_those_who_waited() {
    let run = |gpu: &Gpu, fault| copy_box(gpu, [0; 5], fault);
    assert_caught(run, Fault::NoFullWait, &["`ld.shared", "reached by warp 1", "the write by TMA"]);
}

#[test]
fn a_tensor_map_that_the_driver_would_refuse_is_refused() {
    let _gpu = gpu!(90);
    let refuses = |result, cause| assert_fails(result, CUDA_ERROR_INVALID_VALUE, &[cause]);
    refuses(encode(264, &[64, 8], &[128], &[64, 8], true), "not aligned to 16");
    refuses(encode(256, &[64, 0], &[128], &[64, 8], true), "a tensor of [64, 0]");
    refuses(encode(256, &[64, 8], &[136], &[64, 8], true), "a stride of 136");
    refuses(encode(256, &[64, 8], &[1 << 40], &[64, 8], true), "below 2^40");
    refuses(encode(256, &[64, 8], &[128], &[64, 257], true), "a box of [64, 257]");
    refuses(encode(256, &[64, 8], &[128], &[4, 8], false), "line of 8 bytes");
    refuses(encode(256, &[64, 8], &[128], &[72, 8], true), "exceeds its swizzle");
    refuses(encode(256, &[8; 6], &[16; 5], &[8; 6], false), "6 dimensions");
}

fn hand_over(gpu: &Gpu, fault: Fault) -> Outcome<u32> {
    let (kernel, out, fault) = (gpu.load(&PTX, "hand_over")?, gpu.upload(&[0u32; 128]), fault as u32);
    launch!(gpu.stream, &kernel, one_block(384), &out, &fault)?;
    gpu.stream.synchronize().map(|()| gpu.download(&out))
}

#[test]
fn named_barriers_order_only_those_who_meet_at_them() {
    assert_eq!(hand_over(&gpu!(90), Fault::None).unwrap(), (0..128).rev().map(|value| 6 * value).collect::<Vec<_>>());
    assert_caught(hand_over, Fault::EarlyRelease, &["`st.shared", "follows the read by warp 7"]);
    assert_caught(hand_over, Fault::WrongBarrier, &["deadlock", "of warp 0 wait", "of warp 4 wait", "of warp 8 wait"]);
    assert_caught(hand_over, Fault::WrongCount, &["disagree on the number of threads at barrier 1"]);
}

#[test]
fn blocks_know_their_places_in_a_cluster() {
    let gpu = gpu!(90);
    let (kernel, out) = (gpu.load(&PTX, "places").unwrap(), gpu.upload(&[0u32; 24 * 8]));
    let config = LaunchConfig { grid_dim: (12, 2, 1), ..one_block(96) };
    let run = |cluster| launch_with(&gpu, &kernel, config, cluster_of(cluster), &[address(&gpu, &out)]);
    run([4, 2, 1]).unwrap();
    for (block, values) in (0..).zip(gpu.download(&out).chunks(8)) {
        let (x, y) = (block % 12, block / 12);
        let (rank, next) = (x % 4 + 4 * y, (x % 4 + 4 * y + 1) % 8);
        assert_eq!(values, [rank, 8, x / 4, 3, y, 2, x / 4 * 4 + next % 4 + next / 4 * 12, 3]);
    }
    assert_fails(run([5, 1, 1]), CUDA_ERROR_INVALID_CLUSTER_SIZE, &["do not divide"]);
    assert_fails(run([6, 2, 1]), CUDA_ERROR_INVALID_CLUSTER_SIZE, &["out of range"]);
}

#[test]
fn the_device_has_an_h100s_shared_memory() {
    let gpu = gpu!(90);
    assert_eq!(gpu.context.compute_capability().unwrap(), (9, 0));
    assert_eq!(gpu.context.attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN).unwrap(), 227 << 10);
    let kernel = gpu.load(&PTX, "three_ways").unwrap();
    assert_fails(
        kernel.set_attribute(DYNAMIC_SHARED, (227 << 10) + 1),
        CUDA_ERROR_INVALID_VALUE,
        &["exceed the limit"],
    );
    kernel.set_attribute(DYNAMIC_SHARED, 227 << 10).unwrap();
    for (kib, expected) in [(227, 2), (114, 2), (113, 4)] {
        let config = LaunchConfig { grid_dim: (4, 1, 1), shared_mem_bytes: kib << 10, ..one_block(128) };
        let (mut cluster, mut clusters) = (cluster_of([4, 1, 1]), 0);
        let config = with_attribute(&gpu, config, &mut cluster);
        // SAFETY: the config and its attribute are live.
        unsafe { sys::cuOccupancyMaxActiveClusters(&mut clusters, kernel.cu_function(), &config) }.result().unwrap();
        assert_eq!(clusters, expected);
    }
}

#[test]
fn an_sm_80_refuses_all_of_it() {
    let gpu = gpu!();
    assert_fails(gpu.load(&PTX, "places"), CUDA_ERROR_INVALID_PTX, &["sm_90a does not run on sm_80"]);
    assert_fails(gpu.load(&PTX.replace("sm_90a", "sm_80"), "places"), CUDA_ERROR_INVALID_PTX, &["needs the target"]);
    assert_fails(encode(256, &[64, 8], &[128], &[64, 8], true), CUDA_ERROR_NOT_SUPPORTED, &["needs sm_90"]);
    let kernel = gpu.compile("extern \"C\" __global__ void idle() {}", "idle");
    for attribute in [cluster_of([2, 1, 1]), early_start(true)] {
        let config = LaunchConfig { grid_dim: (2, 1, 1), ..one_block(32) };
        assert_fails(launch_with(&gpu, &kernel, config, attribute, &[]), CUDA_ERROR_NOT_SUPPORTED, &["needs sm_90"]);
    }
}
