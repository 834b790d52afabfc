//! The C functions, under the names and signatures of `cuda.h`, `cublas_api.h` and `nccl.h`.
//!
//! A function that is `unsafe` trusts its pointers as far as those headers do.

mod blas;
mod context;
mod graphs;
mod kernels;
mod launches;
mod memory;
mod nccl;
mod probes;
mod streams;
mod tensor_maps;

use std::mem::MaybeUninit;

use crate::device::Device;
use crate::fault::{Code, Result, fault};

/// A pointer to which the caller wants a result written.
type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

fn put<T>(out: Out<T>, value: T) -> Result {
    out.ok_or_else(|| fault!(InvalidValue, "an output pointer is null"))?.write(value);
    Ok(())
}

/// Prints the cause of a failure, since the caller gets only its code.
fn report(result: Result) -> Code {
    let Err(fault) = result else { return Code::Success };
    // Callers probe for these two codes, so they are not printed as mistakes.
    if !matches!(fault.code, Code::NotReady | Code::InvalidImage) {
        eprintln!("cuda-sim: {:?}: {}", fault.code, fault.cause);
    }
    probes::remember(fault.cause);
    fault.code
}

/// A call on a handle. It needs no context, but a handle of any GPU but the first is found only under its own.
fn with_device(call: impl FnOnce(&mut Device) -> Result) -> Code {
    let device = &mut *Device::lock(context::current().unwrap_or(0));
    match &device.sticky {
        Some(fault) => {
            probes::remember(fault.cause.clone());
            fault.code
        }
        None if device.retains == 0 => report(Err(fault!(InvalidContext, "the primary context is not retained"))),
        None => report(call(device)),
    }
}

/// A call that needs the context to be current on this thread.
fn with_context(call: impl FnOnce(&mut Device) -> Result) -> Code {
    with_device(|device| context::require_current().and_then(|_| call(device)))
}
