//! The virtual memory management API: physical memory, its mappings, and passing it to other processes.

use std::ffi::{c_int, c_uint};

use crate::api::context::require_current;
use crate::api::{Out, put, with_context};
use crate::fault::{Code, Result, ensure};
use crate::memory::GRANULARITY;

/// `CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR`.
const AS_FILE: c_uint = 1;
/// Values of `CUmemAccess_flags`.
const READ: c_uint = 1;
const READ_WRITE: c_uint = 3;

#[repr(C)]
struct Location {
    kind: c_uint,
    id: c_int,
}

impl Location {
    fn gpu(&self) -> Result<usize> {
        let gpu = require_current()?;
        ensure!(self.kind == 1 && self.id as usize == gpu, NotSupported, "only the current GPU can be a location");
        Ok(gpu)
    }
}

/// The start of `CUmemAllocationProp`.
#[repr(C)]
struct Properties {
    kind: c_uint,
    handle_types: c_uint,
    location: Location,
}

#[repr(C)]
struct Access {
    location: Location,
    flags: c_uint,
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAllocationGranularity(bytes: Out<usize>, properties: &Properties, _which: c_uint) -> Code {
    with_context(|_| properties.location.gpu().and_then(|_| put(bytes, GRANULARITY)))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemCreate(handle: Out<u64>, len: usize, properties: &Properties, flags: u64) -> Code {
    with_context(|device| {
        ensure!(properties.kind == 1 && flags == 0, InvalidValue, "an allocation is pinned, and has no flags");
        put(handle, device.memory.create(len, properties.location.gpu()?, properties.handle_types & AS_FILE != 0)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemRelease(handle: u64) -> Code {
    with_context(|device| device.memory.release(handle))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemExportToShareableHandle(file: Out<c_int>, handle: u64, kind: c_uint, flags: u64) -> Code {
    with_context(|device| {
        ensure!(kind == AS_FILE && flags == 0, InvalidValue, "memory is exported as a file, with no flags");
        put(file, device.memory.export(handle)?)
    })
}

/// The descriptor is passed in place of a pointer, and stays the caller's.
#[unsafe(no_mangle)]
extern "C" fn cuMemImportFromShareableHandle(handle: Out<u64>, file: usize, kind: c_uint) -> Code {
    with_context(|device| {
        ensure!(kind == AS_FILE && file <= c_int::MAX as usize, InvalidValue, "memory is imported from a file");
        put(handle, device.memory.import(file as c_int)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressReserve(address: Out<u64>, len: usize, alignment: usize, _hint: u64, flags: u64) -> Code {
    with_context(|device| {
        let is_aligned = alignment == 0 || alignment.is_power_of_two();
        ensure!(is_aligned && flags == 0, InvalidValue, "a reservation is aligned to a power of two, and has no flags");
        put(address, device.memory.reserve(len)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressFree(address: u64, len: usize) -> Code {
    with_context(|device| device.memory.unreserve(address, len))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemMap(address: u64, len: usize, offset: usize, handle: u64, flags: u64) -> Code {
    with_context(|device| {
        ensure!(offset == 0 && flags == 0, InvalidValue, "a mapping has no offset and no flags");
        device.memory.map(address, len, handle)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemSetAccess(address: u64, len: usize, access: &Access, count: usize) -> Code {
    with_context(|device| {
        let is_modelled = count == 1 && [READ, READ_WRITE].contains(&access.flags);
        ensure!(is_modelled, NotSupported, "access is given to one GPU, and is not taken away");
        device.memory.set_access(address, len, access.location.gpu()?, access.flags == READ_WRITE)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemUnmap(address: u64, len: usize) -> Code {
    with_context(|device| device.memory.unmap(address, len))
}
