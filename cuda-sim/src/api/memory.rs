//! Allocation, copies and fills.

mod shared;

use std::ffi::c_uint;
use std::fs::File;
use std::io::Write;
use std::sync::LazyLock;

use super::{Out, put, with_context, with_device};
use crate::device::{Device, Handle, LEGACY_STREAM, Work, count};
use crate::fault::{Code, Result, ensure};
use crate::memory::{Kind, Memory};

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) -> Code {
    with_context(|device| put(free, device.memory.available()).and(put(total, Memory::total())))
}

fn allocate(call: impl FnOnce(&mut Memory) -> Result) -> Code {
    with_context(|device| {
        device.refuse_beside_capture("allocating")?;
        count(|counts| &mut counts.synchronisations);
        call(&mut device.memory)
    })
}

/// As in CUDA, it first waits for the whole device.
fn free(base: u64, kind: Kind) -> Code {
    with_device(|device| {
        device.refuse_beside_capture("freeing")?;
        if base != 0 {
            device.memory.retire(base, kind)?;
            device.drain()?;
            device.memory.free(base);
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: Out<u64>, len: usize) -> Code {
    allocate(|memory| put(address, memory.allocate(len, true)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> Code {
    free(address, Kind::Device)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostAlloc(address: Out<u64>, len: usize, _flags: c_uint) -> Code {
    allocate(|memory| put(address, memory.pin(None, len)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeHost(address: u64) -> Code {
    free(address, Kind::Pinned)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemHostRegister_v2(address: u64, len: usize, _flags: c_uint) -> Code {
    allocate(|memory| memory.pin(Some(address), len).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostUnregister(address: u64) -> Code {
    free(address, Kind::Registered)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostGetDevicePointer_v2(address: Out<u64>, host: u64, _flags: c_uint) -> Code {
    with_context(|device| device.memory.check(host, 1).and_then(|()| put(address, host)))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocAsync(address: Out<u64>, len: usize, stream: Handle) -> Code {
    with_context(|device| {
        device.refuse_in_capture(stream, "allocating")?;
        let base = if len == 0 { 0 } else { device.memory.allocate(len, false)? };
        device.submit(stream, Work::Allocate(base))?;
        put(address, base)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeAsync(address: u64, stream: Handle) -> Code {
    with_context(|device| {
        device.refuse_in_capture(stream, "freeing")?;
        if address != 0 {
            device.memory.retire(address, Kind::Device)?;
        }
        device.submit(stream, Work::Free(address))
    })
}

/// Submits work to the stream. With no stream, it submits to the legacy stream and waits.
fn transfer(stream: Option<Handle>, len: usize, submit: impl FnOnce(&mut Device, Handle) -> Result) -> Code {
    with_context(|device| {
        if len > 0 {
            submit(device, stream.unwrap_or(LEGACY_STREAM))?;
        }
        if stream.is_none() { device.reach_stream(LEGACY_STREAM, true) } else { Ok(()) }
    })
}

fn copy(device: &mut Device, stream: Handle, to: u64, from: u64, len: usize) -> Result {
    device.memory.check(to, len)?;
    device.memory.check(from, len)?;
    device.submit(stream, Work::Copy { to, from, len })
}

fn start_pageable(device: &mut Device, stream: Handle, host: u64, address: u64, len: usize) -> Result {
    ensure!(host != 0, InvalidValue, "a host pointer is null");
    device.refuse_in_capture(stream, "copying pageable memory")?;
    count(|counts| &mut counts.pageable_copies);
    device.memory.check(address, len)
}

unsafe fn upload(to: u64, from: u64, len: usize, stream: Option<Handle>) -> Code {
    transfer(stream, len, |device, stream| {
        if device.memory.reaches(from) {
            return copy(device, stream, to, from, len);
        }
        start_pageable(device, stream, from, to, len)?;
        // SAFETY: the caller vouches for `len` readable bytes.
        let bytes = unsafe { std::slice::from_raw_parts(from as *const u8, len) }.to_vec();
        device.submit(stream, Work::Upload { to, bytes })
    })
}

/// Adds a line with the length to the file that `BATON_SIM_DOWNLOADS` names, for a test of several processes to read.
fn log_download(len: usize) {
    static LOG: LazyLock<Option<File>> = LazyLock::new(|| {
        let path = std::env::var_os("BATON_SIM_DOWNLOADS")?;
        Some(File::options().append(true).create(true).open(path).expect("BATON_SIM_DOWNLOADS can be written"))
    });
    if let Some(mut log) = LOG.as_ref() {
        log.write_all(format!("{len}\n").as_bytes()).expect("BATON_SIM_DOWNLOADS can be written");
    }
}

unsafe fn download(to: u64, from: u64, len: usize, stream: Option<Handle>) -> Code {
    log_download(len);
    transfer(stream, len, |device, stream| {
        if device.memory.reaches(to) {
            return copy(device, stream, to, from, len);
        }
        start_pageable(device, stream, to, from, len)?;
        device.reach_stream(stream, true)?;
        // SAFETY: the caller vouches for `len` writable bytes, and `locate` for the source.
        unsafe { (to as *mut u8).copy_from(device.memory.locate(from, len)?, len) };
        Ok(())
    })
}

fn fill(to: u64, pattern: &[u8], count: usize, stream: Handle) -> Code {
    transfer(Some(stream), count, |device, stream| {
        ensure!(to.is_multiple_of(pattern.len() as u64), InvalidValue, "{to:#x} is not aligned to its elements");
        device.memory.check(to, count.saturating_mul(pattern.len()))?;
        device.submit(stream, Work::Fill { to, pattern: pattern.to_vec(), count })
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoDAsync_v2(to: u64, from: u64, len: usize, stream: Handle) -> Code {
    // SAFETY: the caller's promise is passed on.
    unsafe { upload(to, from, len, Some(stream)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyHtoD_v2(to: u64, from: u64, len: usize) -> Code {
    // SAFETY: the caller's promise is passed on.
    unsafe { upload(to, from, len, None) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoHAsync_v2(to: u64, from: u64, len: usize, stream: Handle) -> Code {
    // SAFETY: the caller's promise is passed on.
    unsafe { download(to, from, len, Some(stream)) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyDtoH_v2(to: u64, from: u64, len: usize) -> Code {
    // SAFETY: the caller's promise is passed on.
    unsafe { download(to, from, len, None) }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: usize, stream: Handle) -> Code {
    transfer(Some(stream), len, |device, stream| copy(device, stream, to, from, len))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8Async(to: u64, value: u8, count: usize, stream: Handle) -> Code {
    fill(to, &[value], count, stream)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD16Async(to: u64, value: u16, count: usize, stream: Handle) -> Code {
    fill(to, &value.to_le_bytes(), count, stream)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD32Async(to: u64, value: u32, count: usize, stream: Handle) -> Code {
    fill(to, &value.to_le_bytes(), count, stream)
}
