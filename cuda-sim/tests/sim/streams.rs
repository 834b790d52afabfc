//! Work runs late, and only when something depends on it.

use cudarc::driver::sys::CUevent_flags::CU_EVENT_DEFAULT;
use cudarc::driver::sys::CUresult::*;
use cudarc::driver::{DevicePtr, result};

use crate::rig::{assert_fails, counts, gpu};

#[test]
fn a_missing_event_wait_gives_stale_data() {
    let gpu = gpu!();
    let (copies, mut data) = (gpu.context.new_stream().unwrap(), gpu.upload(&[1]));
    gpu.stream.memcpy_htod(&[2], &mut data).unwrap();
    let written = gpu.stream.record_event(None).unwrap();
    gpu.stream.memcpy_htod(&[3], &mut data).unwrap();
    assert_eq!(copies.clone_dtoh(&data).unwrap(), [1]);
    copies.wait(&written).unwrap();
    assert_eq!(copies.clone_dtoh(&data).unwrap(), [2], "the wait covers the first write, and not the second");
    assert_eq!(gpu.download(&data), [3]);
}

#[test]
fn pinned_memory_is_read_and_written_only_when_the_stream_gets_there() {
    let gpu = gpu!();
    let data = gpu.upload(&[0u32]);
    let (address, stream) = (data.device_ptr(&gpu.stream).0, gpu.stream.cu_stream());
    // SAFETY: the pinned allocation holds two words, and lasts until the context is released.
    unsafe {
        let pinned = result::malloc_host(8, 0).unwrap().cast::<u32>();
        pinned.write(1);
        result::memcpy_htod_async(address, std::slice::from_raw_parts(pinned, 1), stream).unwrap();
        result::memcpy_dtoh_async(std::slice::from_raw_parts_mut(pinned.add(1), 1), address, stream).unwrap();
        pinned.write(2);
        assert_eq!(pinned.add(1).read(), u32::MAX);
        gpu.stream.synchronize().unwrap();
        assert_eq!(pinned.add(1).read(), 2);
    }
}

#[test]
fn fresh_memory_is_nan_and_counts_against_the_device() {
    let gpu = gpu!();
    let (free, total) = result::mem_get_info().unwrap();
    assert_eq!(free, total);
    // SAFETY: any bits are an `f32`.
    let allocate = |bytes: usize| unsafe { gpu.stream.alloc::<f32>(bytes / 4) };
    let everything = allocate(total).unwrap();
    for start in [0, everything.len() / 2 - 8, everything.len() - 16] {
        assert!(
            gpu.stream.clone_dtoh(&everything.slice(start..start + 16)).unwrap().iter().all(|value| value.is_nan())
        );
    }
    assert_fails(allocate(4), CUDA_ERROR_OUT_OF_MEMORY, &["0 are free"]);
    drop(everything);
    allocate(total).unwrap();
}

#[test]
fn memory_freed_on_one_stream_while_another_needs_it_is_caught() {
    let gpu = gpu!();
    let (copies, source, mut target) = (gpu.context.new_stream().unwrap(), gpu.upload(&[1]), gpu.upload(&[0]));
    copies.memcpy_dtod(&source, &mut target).unwrap();
    drop(source);
    gpu.stream.synchronize().unwrap();
    assert_fails(copies.synchronize(), CUDA_ERROR_ILLEGAL_ADDRESS, &["freed"]);
}

#[test]
fn the_legacy_stream_waits_for_blocking_streams_alone() {
    let gpu = gpu!();
    let mut data = gpu.upload(&[0u8; 2]);
    let blocking = result::stream::create(result::stream::StreamKind::Default).unwrap();
    gpu.stream.memcpy_htod(&[1u8], &mut data.slice_mut(1..)).unwrap();
    // SAFETY: the byte lies within `data`.
    unsafe { result::memset_d8_async(data.device_ptr(&gpu.stream).0, 7, 1, blocking) }.unwrap();
    assert_eq!(gpu.context.default_stream().clone_dtoh(&data).unwrap(), [7, 0]);
}

#[test]
fn polling_an_event_says_not_ready_once_and_then_completes_it() {
    let gpu = gpu!();
    let mut data = gpu.upload(&[1; 1024]);
    let start = gpu.stream.record_event(Some(CU_EVENT_DEFAULT)).unwrap();
    gpu.stream.memset_zeros(&mut data).unwrap();
    let end = gpu.stream.record_event(Some(CU_EVENT_DEFAULT)).unwrap();
    assert_eq!([end.is_complete(), end.is_complete()], [false, true]);
    assert_eq!(gpu.context.new_stream().unwrap().clone_dtoh(&data).unwrap(), [0; 1024]);
    assert!(start.elapsed_ms(&end).unwrap() > 0.0);
}

#[test]
fn another_thread_can_wait_for_an_event_and_the_wait_is_counted_as_its_own() {
    let gpu = gpu!();
    let (copies, mut data) = (gpu.context.new_stream().unwrap(), gpu.upload(&[1]));
    let (mine, everyones) = (counts(true), counts(false));
    gpu.stream.memcpy_htod(&[2], &mut data).unwrap();
    let written = gpu.stream.record_event(None).unwrap();
    let waiter = std::thread::spawn(move || {
        assert_fails(result::mem_get_info(), CUDA_ERROR_INVALID_CONTEXT, &["current"]);
        written.synchronize().map(|()| counts(true).synchronisations)
    });
    assert_eq!(waiter.join().unwrap(), Ok(1));
    assert_eq!(counts(true).synchronisations, mine.synchronisations);
    assert_eq!(counts(true).pageable_copies, mine.pageable_copies + 1);
    assert_eq!(counts(false).synchronisations, everyones.synchronisations + 1);
    assert_eq!(copies.clone_dtoh(&data).unwrap(), [2]);
}
