//! Modules, functions and launches, within an A100's limits, but for a block's shared memory.

use std::borrow::Cow;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use super::{Out, put, with_context, with_device};
use crate::device::{Function, Handle, Work};
use crate::fault::{Code, Result, ensure, fault};
use crate::memory::{Kind, POISON};
use crate::ptx::{Module, Shape};

pub const MAX_THREADS: u32 = 1024;
pub const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
pub const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
/// A block gets more shared memory than this only by opting in.
pub const DEFAULT_SHARED_BYTES: usize = 48 << 10;
/// That of sm_86 and sm_89, the least of any GPU that Baton supports, so that what runs here fits on them all.
pub const MAX_SHARED_BYTES: usize = 99 << 10;
/// The driver takes this for itself in each block.
const RESERVED_SHARED_BYTES: usize = 1 << 10;
pub const SM_SHARED_BYTES: usize = 164 << 10;
pub const SM_THREADS: usize = 2048;
const SM_BLOCKS: usize = 32;

const ATTRIBUTE_MAX_DYNAMIC_SHARED: c_uint = 8;
const ATTRIBUTE_SHARED_CARVEOUT: c_uint = 9;

unsafe fn text<'a>(pointer: *const c_char) -> Result<Cow<'a, str>> {
    ensure!(!pointer.is_null(), InvalidValue, "a string is null");
    // SAFETY: the caller vouches for a C string.
    Ok(unsafe { CStr::from_ptr(pointer) }.to_string_lossy())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(module: Out<Handle>, image: *const c_char) -> Code {
    with_context(|device| {
        // SAFETY: PTX is a C string, and a cubin has a NUL within its header.
        let text = unsafe { text(image) }?;
        ensure!(!text.starts_with("\x7fELF"), InvalidImage, "only PTX can be loaded, not a cubin");
        let loaded = Module::load(&text, &mut device.memory)?;
        for kernel in loaded.kernels.values() {
            let bytes = kernel.static_shared_bytes();
            ensure!(
                bytes <= DEFAULT_SHARED_BYTES,
                InvalidPtx,
                "{} has {bytes} bytes of static shared memory",
                kernel.name
            );
        }
        put(module, device.modules.add(loaded))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleUnload(module: Handle) -> Code {
    with_device(|device| {
        let globals = device.modules.remove(module)?.globals;
        device.functions.retain(|function| function.module != module);
        device.drain()?;
        globals
            .into_values()
            .try_for_each(|(base, _)| device.memory.retire(base, Kind::Device).map(|()| device.memory.free(base)))
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(function: Out<Handle>, module: Handle, name: *const c_char) -> Code {
    with_device(|device| {
        // SAFETY: the caller vouches for a C string.
        let name = unsafe { text(name) }?;
        let kernel = device.modules.get(module)?.kernels.get(&*name).cloned();
        let kernel = kernel.ok_or_else(|| fault!(NotFound, "the module has no kernel `{name}`"))?;
        // Attributes belong to the kernel, so asking twice gives the same handle.
        let known = device.functions.find(|function| function.module == module && function.kernel.name == name);
        let max_dynamic_shared_bytes = DEFAULT_SHARED_BYTES - kernel.static_shared_bytes();
        put(
            function,
            known.unwrap_or_else(|| device.functions.add(Function { module, kernel, max_dynamic_shared_bytes })),
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncSetAttribute(function: Handle, attribute: c_uint, value: c_int) -> Code {
    with_device(|device| {
        let function = device.functions.get(function)?;
        if attribute != ATTRIBUTE_SHARED_CARVEOUT {
            ensure!(
                attribute == ATTRIBUTE_MAX_DYNAMIC_SHARED,
                InvalidValue,
                "function attribute {attribute} cannot be set"
            );
            let room = MAX_SHARED_BYTES - function.kernel.static_shared_bytes();
            ensure!(
                value as usize <= room,
                InvalidValue,
                "{value} bytes of dynamic shared memory exceed the limit of {room}"
            );
            function.max_dynamic_shared_bytes = value as usize;
        }
        Ok(())
    })
}

/// Registers are not modelled, so only threads and shared memory limit it.
#[unsafe(no_mangle)]
extern "C" fn cuOccupancyMaxActiveBlocksPerMultiprocessor(
    blocks: Out<c_int>,
    function: Handle,
    threads: c_int,
    dynamic_shared_bytes: usize,
) -> Code {
    with_device(|device| {
        ensure!(threads > 0, InvalidValue, "a block of {threads} threads");
        let function = device.functions.get(function)?;
        if dynamic_shared_bytes > function.max_dynamic_shared_bytes {
            return put(blocks, 0);
        }
        let each = function.kernel.static_shared_bytes() + dynamic_shared_bytes + RESERVED_SHARED_BYTES;
        let by_memory = SM_SHARED_BYTES / each;
        put(blocks, by_memory.min(SM_THREADS / threads as usize).min(SM_BLOCKS) as c_int)
    })
}

fn check_shape(function: &Function, Shape { grid, block, dynamic_shared_bytes }: Shape) -> Result {
    let within =
        |dims: [u32; 3], limits: [u32; 3]| dims.into_iter().zip(limits).all(|(dim, limit)| (1..=limit).contains(&dim));
    ensure!(within(grid, MAX_GRID), InvalidValue, "a grid of {grid:?} is out of range");
    ensure!(within(block, MAX_BLOCK), InvalidValue, "a block of {block:?} is out of range");
    let (threads, limit) = (block.iter().product::<u32>(), function.kernel.max_threads.unwrap_or(MAX_THREADS));
    ensure!(threads <= limit, InvalidValue, "a block of {threads} threads exceeds the kernel's bound of {limit}");
    let required = function.kernel.required_threads.unwrap_or(threads);
    ensure!(threads == required, InvalidValue, "a block of {threads} threads, where the kernel requires {required}");
    let (asked, allowed) = (dynamic_shared_bytes as usize, function.max_dynamic_shared_bytes);
    ensure!(asked <= allowed, InvalidValue, "{asked} bytes of dynamic shared memory, and it has opted in to {allowed}");
    Ok(())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernel(
    function: Handle,
    grid_x: c_uint,
    grid_y: c_uint,
    grid_z: c_uint,
    block_x: c_uint,
    block_y: c_uint,
    block_z: c_uint,
    dynamic_shared_bytes: c_uint,
    stream: Handle,
    arguments: *const *const u8,
    extra: *const c_void,
) -> Code {
    with_context(|device| {
        let shape = Shape { grid: [grid_x, grid_y, grid_z], block: [block_x, block_y, block_z], dynamic_shared_bytes };
        let function = device.functions.get(function)?;
        let kernel = function.kernel.clone();
        check_shape(function, shape).map_err(|fault| fault.within(&kernel.name))?;
        ensure!(extra.is_null(), NotSupported, "arguments cannot be passed through `extra`");
        ensure!(kernel.params.is_empty() || !arguments.is_null(), InvalidValue, "{} needs arguments", kernel.name);
        let mut params = vec![POISON; kernel.params.last().map_or(0, |last| last.end)];
        for (index, place) in kernel.params.iter().enumerate() {
            // SAFETY: the caller vouches for a pointer to each parameter, of the size that the kernel declares.
            params[place.clone()]
                .copy_from_slice(unsafe { std::slice::from_raw_parts(*arguments.add(index), place.len()) });
        }
        device.submit(stream, Work::Kernel { kernel, shape, params })
    })
}
