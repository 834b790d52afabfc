//! Compiled files, and launching their kernels.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::{from_ref, null_mut};
use std::sync::Arc;

use cudarc::driver::sys;

use super::{Address, Context, Handle, Result, Stream, check};

/// A compiled file.
pub(in crate::cuda) struct Module {
    context: Arc<Context>,
    raw: Handle<sys::CUmodule>,
}
freed_by!(Module, cuModuleUnload);

impl Module {
    /// `image` is from NVRTC: a cubin, or PTX that ends in a zero byte.
    pub fn load(context: &Arc<Context>, image: &[u8]) -> Result<Arc<Self>> {
        let mut raw = null_mut();
        call!(cuModuleLoadData(&mut raw, image.as_ptr().cast()))?;
        Ok(Arc::new(Self { context: context.clone(), raw: Handle(raw) }))
    }

    /// Its kernel `name`, to run in blocks of `threads` with `shared_bytes` of dynamic shared memory.
    pub fn kernel(self: &Arc<Self>, name: &CStr, threads: usize, shared_bytes: usize) -> Result<Kernel> {
        let mut raw = null_mut();
        call!(cuModuleGetFunction(&mut raw, self.raw.0, name.as_ptr()))?;
        if shared_bytes > 0 {
            let attribute = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            call!(cuFuncSetAttribute(raw, attribute, shared_bytes as c_int))?;
        }
        Ok(Kernel { module: self.clone(), raw: Handle(raw), threads, shared_bytes })
    }
}

/// A type that has the layout of the kernel parameter that it is passed for.
pub(in crate::cuda) trait Parameter {}
impl Parameter for u32 {}
impl Parameter for f32 {}
impl Parameter for Address {}

#[derive(Clone)]
pub(in crate::cuda) struct Kernel {
    module: Arc<Module>,
    raw: Handle<sys::CUfunction>,
    pub threads: usize,
    shared_bytes: usize,
}

impl Kernel {
    /// How many of its blocks the GPU runs at once.
    pub fn resident_blocks(&self) -> Result<usize> {
        let (mut each, threads) = (0, self.threads as c_int);
        call!(cuOccupancyMaxActiveBlocksPerMultiprocessor(&mut each, self.raw.0, threads, self.shared_bytes))?;
        Ok(each.max(1) as usize * self.module.context.multiprocessors)
    }

    /// Runs a grid of `x` by `y` blocks. `parameters` must be those that the kernel declares.
    pub fn launch<const N: usize>(
        &self,
        stream: &Stream,
        (x, y): (usize, usize),
        parameters: [&dyn Parameter; N],
    ) -> Result<()> {
        let mut pointers = parameters.map(|parameter| from_ref(parameter).cast::<c_void>().cast_mut());
        let (x, y, threads, shared) = (x as u32, y as u32, self.threads as u32, self.shared_bytes as u32);
        let pointers = pointers.as_mut_ptr();
        call!(cuLaunchKernel(self.raw.0, x, y, 1, threads, 1, 1, shared, stream.raw(), pointers, null_mut()))
    }
}
