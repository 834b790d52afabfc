//! Capture, its rules, and replay.

use cudarc::driver::sys::CUresult::{self, *};
use cudarc::driver::sys::CUstreamCaptureMode::{CU_STREAM_CAPTURE_MODE_GLOBAL, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL};
use cudarc::driver::{CudaGraph, DriverError, result, sys};

use crate::rig::{Counts, Gpu, NO_GRAPH_FLAGS, assert_fails, counts, gpu, launch, one_block};

const ADD: &str = r#"extern "C" __global__ void add(int* total, int amount) { *total += amount; }"#;

fn capture(gpu: &Gpu, body: impl FnOnce()) -> Result<CudaGraph, DriverError> {
    gpu.stream.begin_capture(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
    body();
    gpu.stream.end_capture(NO_GRAPH_FLAGS).map(Option::unwrap)
}

#[test]
fn a_graph_runs_only_when_launched_and_with_the_scalars_that_it_captured() {
    let gpu = gpu!();
    let (add, total, before) = (gpu.compile(ADD, "add"), gpu.upload(&[0]), counts(true));
    let graph =
        capture(&gpu, || (1..=2).for_each(|amount| launch!(gpu.stream, &add, one_block(1), &total, &amount).unwrap()));
    let graph = graph.unwrap();
    (0..3).for_each(|_| graph.launch().unwrap());
    launch!(gpu.stream, &add, one_block(1), &total, &100).unwrap();
    assert_eq!(
        counts(true),
        Counts { launches: before.launches + 1, graph_launches: before.graph_launches + 3, ..before }
    );
    assert_eq!(gpu.download(&total), [109]);
}

#[test]
fn a_graph_replayed_over_freed_memory_fails() {
    let gpu = gpu!();
    let (add, total) = (gpu.compile(ADD, "add"), gpu.upload(&[0]));
    let graph = capture(&gpu, || launch!(gpu.stream, &add, one_block(1), &total, &1).unwrap()).unwrap();
    drop(total);
    let _replacement = gpu.upload(&[0]);
    graph.launch().unwrap();
    assert_fails(gpu.stream.synchronize(), CUDA_ERROR_ILLEGAL_ADDRESS, &["add", "freed"]);
}

#[test]
fn an_external_event_marks_its_place_in_each_replay() {
    let gpu = gpu!();
    let (add, total) = (gpu.compile(ADD, "add"), gpu.upload(&[0]));
    let (halfway, copies) = (gpu.context.new_event(None).unwrap(), gpu.context.new_stream().unwrap());
    let graph = capture(&gpu, || {
        launch!(gpu.stream, &add, one_block(1), &total, &1).unwrap();
        // SAFETY: both handles are live.
        unsafe { sys::cuEventRecordWithFlags(halfway.cu_event(), gpu.stream.cu_stream(), 1) }.result().unwrap();
        launch!(gpu.stream, &add, one_block(1), &total, &10).unwrap();
    });
    for expected in [1, 12] {
        graph.as_ref().unwrap().launch().unwrap();
        copies.wait(&halfway).unwrap();
        assert_eq!(copies.clone_dtoh(&total).unwrap(), [expected]);
    }
    capture(&gpu, || halfway.record(&gpu.stream).unwrap()).unwrap();
    assert_fails(halfway.synchronize(), CUDA_ERROR_CAPTURED_EVENT, &["not as external"]);
}

#[test]
fn a_forked_stream_must_be_joined() {
    let gpu = gpu!();
    let (side, mut data) = (gpu.context.new_stream().unwrap(), gpu.upload(&[1]));
    let mut fork = |joins| {
        capture(&gpu, || {
            side.join(&gpu.stream).unwrap();
            side.memset_zeros(&mut data).unwrap();
            if joins {
                gpu.stream.join(&side).unwrap();
            }
        })
    };
    assert_fails(fork(false).map(drop), CUDA_ERROR_STREAM_CAPTURE_UNJOINED, &["never waited"]);
    fork(true).unwrap().launch().unwrap();
    assert_eq!(gpu.download(&data), [0]);
}

fn allocate() -> Result<(), DriverError> {
    // SAFETY: the memory is never used.
    unsafe { result::malloc_sync(4) }.map(drop)
}

#[test]
fn a_call_that_breaks_the_rules_fails_and_spoils_the_capture() {
    let gpu = gpu!();
    let (data, earlier) = (gpu.upload(&[0]), gpu.stream.record_event(None).unwrap());
    let assert_spoils = |code: CUresult, cause, call: &dyn Fn() -> Result<(), DriverError>| {
        let graph = capture(&gpu, || assert_fails(call(), code, &[cause]));
        assert_fails(graph.map(drop), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, &[cause]);
    };
    let unsupported = CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    assert_spoils(unsupported, "a stream", &|| gpu.stream.synchronize());
    assert_spoils(unsupported, "the context", &|| gpu.context.synchronize());
    assert_spoils(unsupported, "an event", &|| earlier.synchronize());
    assert_spoils(unsupported, "allocating", &allocate);
    assert_spoils(unsupported, "pageable", &|| gpu.stream.clone_dtoh(&data).map(drop));
    assert_spoils(CUDA_ERROR_STREAM_CAPTURE_ISOLATION, "outside", &|| gpu.stream.wait(&earlier));
    capture(&gpu, || ()).unwrap();
}

#[test]
fn only_a_global_capture_forbids_other_threads_to_allocate() {
    let gpu = gpu!();
    for (mode, allowed) in [(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL, true), (CU_STREAM_CAPTURE_MODE_GLOBAL, false)] {
        gpu.stream.begin_capture(mode).unwrap();
        let context = gpu.context.clone();
        let other = std::thread::spawn(move || context.bind_to_thread().and_then(|()| allocate()));
        assert_eq!(other.join().unwrap().is_ok(), allowed);
        assert_eq!(gpu.stream.end_capture(NO_GRAPH_FLAGS).is_ok(), allowed);
    }
}

#[test]
fn a_capture_must_end_on_the_thread_that_began_it() {
    let gpu = gpu!();
    gpu.stream.begin_capture(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
    let stream = gpu.stream.clone();
    let ended = std::thread::spawn(move || stream.end_capture(NO_GRAPH_FLAGS).map(drop)).join().unwrap();
    assert_eq!(ended, Err(DriverError(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD)));
}
