//! Modules and functions.

use std::borrow::Cow;
use std::ffi::{CStr, c_char, c_int, c_uint};

use super::{Out, put, with_context, with_device};
use crate::device::{Function, Handle};
use crate::fault::{Code, Result, ensure, fault};
use crate::generation::Generation;
use crate::memory::Kind;
use crate::ptx::Module;

/// A block gets more shared memory than this only by opting in.
pub const DEFAULT_SHARED_BYTES: usize = 48 << 10;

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
            let room = Generation::current().block_shared_bytes - function.kernel.static_shared_bytes();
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
