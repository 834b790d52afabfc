//! Kernels that may start before the one ahead of them has ended.

use cudarc::driver::DriverError;
use cudarc::driver::sys::{CUresult::*, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL};

use crate::hopper_rig::{PTX, address, early_start, launch_with};
use crate::rig::{Gpu, NO_GRAPH_FLAGS, assert_fails, gpu, one_block};
use Order::*;

/// As in `fixtures/hopper.cu`.
#[derive(Clone, Copy)]
enum Order {
    WaitsThenSignals,
    SignalsThenWaits,
    ReadsEarly,
    WritesEarly,
}

/// Which of four neighbouring arrays a kernel reads, which it writes, and when.
type Increment = (u64, u64, Order);

/// Returns each array's last value.
fn run(gpu: &Gpu, kernels: &[Increment], starts_early: bool, in_graph: bool) -> Result<Vec<u32>, DriverError> {
    let (kernel, arrays) = (gpu.load(&PTX, "increment")?, gpu.upload(&[0u32; 4 * 64]));
    let base = address(gpu, &arrays);
    if in_graph {
        gpu.stream.begin_capture(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)?;
    }
    for &(from, to, order) in kernels {
        let arguments = [base + 256 * from, base + 256 * to, order as u64];
        launch_with(gpu, &kernel, one_block(64), early_start(starts_early), &arguments)?;
    }
    if in_graph {
        gpu.stream.end_capture(NO_GRAPH_FLAGS)?.unwrap().launch()?;
    }
    gpu.stream.synchronize()?;
    Ok(gpu.download(&arrays).chunks(64).map(|array| array[63]).collect())
}

#[track_caller]
fn assert_races(kernels: &[Increment], phrase: &str) {
    for in_graph in [false, true] {
        let gpu = gpu!(90);
        run(&gpu, kernels, false, in_graph).unwrap();
        assert_fails(run(&gpu, kernels, true, in_graph), CUDA_ERROR_LAUNCH_FAILED, &[phrase, "griddepcontrol.wait"]);
    }
}

#[test]
fn a_kernel_may_touch_early_what_the_one_before_leaves_alone() {
    let gpu = gpu!(90);
    for in_graph in [false, true] {
        let run = |kernels: &[Increment]| run(&gpu, kernels, true, in_graph).unwrap();
        assert_eq!(run(&[(0, 1, SignalsThenWaits), (1, 2, SignalsThenWaits), (2, 0, WaitsThenSignals)]), [3, 1, 2, 0]);
        assert_eq!(run(&[(0, 1, SignalsThenWaits), (0, 2, ReadsEarly), (2, 3, WritesEarly)]), [0, 1, 1, 2]);
        assert_eq!(run(&[(0, 1, SignalsThenWaits), (0, 2, WaitsThenSignals), (1, 3, ReadsEarly)]), [0, 1, 1, 2]);
    }
}

#[test]
fn touching_what_the_kernel_before_uses_needs_a_wait() {
    assert_races(&[(0, 1, WaitsThenSignals), (1, 2, ReadsEarly)], "increment may still be writing");
    assert_races(&[(0, 1, WaitsThenSignals), (2, 0, WritesEarly)], "increment may still be reading");
}

#[test]
fn a_kernel_that_signals_before_it_waits_lets_three_overlap() {
    assert_races(&[(0, 1, WaitsThenSignals), (0, 2, SignalsThenWaits), (1, 3, ReadsEarly)], "may still be writing");
}
