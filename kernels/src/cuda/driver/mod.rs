//! Owned handles over the CUDA driver.
//!
//! cudarc's safe layer tracks buffers with events, which graph capture forbids, so this uses its raw bindings. A wrong
//! device address is the device's fault to report, never the host's, so only calls that touch host memory are unsafe.
//! Whoever enters from another thread calls [`Context::bind`] first.

use std::ffi::CStr;
use std::ptr::null;

use cudarc::driver::sys::{self, CUresult};

pub(super) use self::context::Context;
pub(super) use self::memory::{Address, DeviceMemory, PinnedMemory, RegisteredArena};
pub(super) use self::module::{Kernel, Module, Parameter};
pub(super) use self::shared::{Mapping, PoolMemory};
pub(super) use self::stream::{Event, Graph, Stream};
pub(super) use self::tensor_map::{Dimension, LINE_BYTES, LINE_VALUES, TensorMap};
use crate::BackendError;

pub(super) type Result<T> = std::result::Result<T, BackendError>;

/// Calls the driver and names the function in the error. Every use passes live handles and places for the outputs.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        // SAFETY: see above; `probe` has found the library, and the wrapper that makes the call owns the handles.
        check(stringify!($function), unsafe { sys::$function($($argument),*) })
    };
}

/// Frees a type's handle on whichever thread drops it. A failure there has no remedy.
macro_rules! freed_by {
    ($type:ty, $function:ident) => {
        impl Drop for $type {
            fn drop(&mut self) {
                let raw = self.raw.0;
                let _ = self.context.bind().and_then(|()| call!($function(raw)));
            }
        }
    };
}

// These come after the macros, which they use.
mod context;
mod memory;
mod module;
mod shared;
mod stream;
mod tensor_map;

fn check(function: &str, result: CUresult) -> Result<()> {
    if result == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = null();
    // SAFETY: the driver sets `text` to a static string, or leaves it null.
    let text = unsafe {
        sys::cuGetErrorString(result, &mut text);
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
    };
    let message = format!("{function}: {} ({result:?})", text.to_string_lossy());
    Err(match result {
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => BackendError::OutOfMemory(message),
        _ => BackendError::Device(message),
    })
}

/// cudarc panics at the first call into a driver that is not there.
pub(super) fn is_installed() -> bool {
    // SAFETY: loading NVIDIA's library has no precondition.
    unsafe { sys::is_culib_present() }
}

/// Starts the driver. Returns the newest CUDA that it supports, as 1000 * major + 10 * minor, and the number of GPUs.
pub(super) fn start() -> Result<(i32, usize)> {
    let (mut version, mut count) = (0, 0);
    call!(cuInit(0))?;
    call!(cuDriverGetVersion(&mut version))?;
    call!(cuDeviceGetCount(&mut count))?;
    Ok((version, count as usize))
}

/// A handle that the driver lets any thread use.
#[derive(Clone, Copy, PartialEq)]
struct Handle<T>(T);

// SAFETY: the driver's API is thread-safe.
unsafe impl<T> Send for Handle<*mut T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<*mut T> {}
