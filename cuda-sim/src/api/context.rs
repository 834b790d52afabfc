//! Initialisation, device attributes, primary contexts and error names.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::atomic::{AtomicBool, Ordering};

use super::kernels::DEFAULT_SHARED_BYTES;
use super::launches::{MAX_BLOCK, MAX_GRID, MAX_THREADS, SM_THREADS};
use super::{Out, put, report, with_context};
use crate::device::{Device, GPUS, Handle};
use crate::fault::{Code, Result, ensure, fault};
use crate::generation::Generation;
use crate::memory::Memory;

const NAME: &CStr = c"Baton stand-in GPU";
/// The primary context of GPU 0. The others' follow.
const FIRST_CONTEXT: Handle = 0x100;

static INITIALISED: AtomicBool = AtomicBool::new(false);
thread_local!(static CURRENT: Cell<Handle> = const { Cell::new(0) });

/// The GPU whose context is current on this thread.
pub fn current() -> Option<usize> {
    CURRENT.get().checked_sub(FIRST_CONTEXT)
}

pub fn require_current() -> Result<usize> {
    current().ok_or_else(|| fault!(InvalidContext, "no context is current on this thread"))
}

fn about(ordinal: c_int, call: impl FnOnce() -> Result) -> Code {
    report(match ordinal {
        _ if !INITIALISED.load(Ordering::Relaxed) => Err(fault!(NotInitialized, "cuInit has not been called")),
        _ if (ordinal as usize) < GPUS => call(),
        _ => Err(fault!(InvalidDevice, "there is no device {ordinal}")),
    })
}

/// Attribute values, by `CUdevice_attribute`.
fn attribute(number: c_uint) -> Result<usize> {
    let generation = Generation::current();
    Ok(match number {
        1 => MAX_THREADS as usize,
        2..=4 => MAX_BLOCK[number as usize - 2] as usize,
        5..=7 => MAX_GRID[number as usize - 5] as usize,
        8 => DEFAULT_SHARED_BYTES,
        10 => 32,         // warp size
        12 | 82 => 65536, // registers per block and per SM
        16 => generation.sms,
        38 => 1 << 20, // L2 bytes
        39 => SM_THREADS,
        75 => generation.number as usize / 10, // compute capability, major
        76 => generation.number as usize % 10, // and minor
        81 => generation.sm_shared_bytes,
        97 => generation.block_shared_bytes,
        120 => usize::from(generation.number >= 90), // clusters
        41 | 78 | 115 => 1,                          // unified addressing, stream priorities, memory pools
        18 | 116 | 124 => 0,                         // integrated, GPUDirect RDMA, dma-buf
        _ => return Err(fault!(InvalidValue, "device attribute {number} is not modelled")),
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuInit(_flags: c_uint) -> Code {
    if std::env::var_os("CUDA_VISIBLE_DEVICES").is_some_and(|list| list.is_empty()) {
        return Code::NoDevice;
    }
    INITIALISED.store(true, Ordering::Relaxed);
    Code::Success
}

#[unsafe(no_mangle)]
extern "C" fn cuDriverGetVersion(version: Out<c_int>) -> Code {
    report(put(version, 13000))
}

/// NVRTC opens the driver for itself, and crashes unless this exists.
#[unsafe(no_mangle)]
extern "C" fn cuGetExportTable(_table: *mut *const c_void, _id: *const c_void) -> Code {
    Code::NotSupported
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorName(code: c_int, name: Out<*const c_char>) -> Code {
    let known = Code::name_of(code).ok_or_else(|| fault!(InvalidValue, "{code} is not a result code"));
    report(known.and_then(|known| put(name, known.as_ptr())))
}

#[unsafe(no_mangle)]
extern "C" fn cuGetErrorString(code: c_int, text: Out<*const c_char>) -> Code {
    cuGetErrorName(code, text)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: Out<c_int>) -> Code {
    about(0, || put(count, GPUS as c_int))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: Out<c_int>, ordinal: c_int) -> Code {
    about(ordinal, || put(device, ordinal))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetName(name: *mut c_char, len: c_int, device: c_int) -> Code {
    about(device, || {
        ensure!(!name.is_null() && len > NAME.count_bytes() as c_int, InvalidValue, "no room for the device's name");
        // SAFETY: the caller has room for `len` bytes, which is enough for the name and its NUL.
        unsafe { name.copy_from(NAME.as_ptr(), NAME.count_bytes() + 1) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: Out<c_int>, number: c_uint, device: c_int) -> Code {
    about(device, || put(value, attribute(number)? as c_int))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(bytes: Out<usize>, device: c_int) -> Code {
    about(device, || put(bytes, Memory::total()))
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: Out<Handle>, ordinal: c_int) -> Code {
    about(ordinal, || {
        let mut device = Device::lock(ordinal as usize);
        if device.retains == 0 {
            device.reset();
        }
        device.retains += 1;
        put(context, FIRST_CONTEXT + ordinal as usize)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(ordinal: c_int) -> Code {
    about(ordinal, || {
        let mut device = Device::lock(ordinal as usize);
        ensure!(device.retains > 0, InvalidContext, "the primary context is not retained");
        device.retains -= 1;
        if device.retains == 0 {
            device.reset();
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(context: Out<Handle>) -> Code {
    about(0, || put(context, CURRENT.get()))
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: Handle) -> Code {
    about(0, || {
        let is_primary = (FIRST_CONTEXT..FIRST_CONTEXT + GPUS).contains(&context);
        ensure!(context == 0 || is_primary, InvalidContext, "{context:#x} is not a context");
        CURRENT.set(context);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> Code {
    with_context(|device| device.refuse_in_any_capture("synchronising the context").and_then(|()| device.drain()))
}
