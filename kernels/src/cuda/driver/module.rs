//! Compiled files, and launching their kernels.

use std::ffi::{CStr, c_int, c_void};
use std::mem::zeroed;
use std::ptr::{from_ref, null_mut};
use std::sync::Arc;

use cudarc::driver::sys;

use super::{Address, Context, Handle, Result, Stream, check};

/// A compiled file.
pub(in crate::cuda) struct Module {
    context: Arc<Context>,
    raw: Handle<sys::CUmodule>,
    starts_early: bool,
}
freed_by!(Module, cuModuleUnload);

impl Module {
    /// `image` is from NVRTC: a cubin, or PTX that ends in a zero byte. If it `starts_early`, each of its kernels
    /// may start while the one before it in the stream still runs (programmatic dependent launch), as common.cuh
    /// describes.
    pub fn load(context: &Arc<Context>, image: &[u8], starts_early: bool) -> Result<Arc<Self>> {
        let mut raw = null_mut();
        call!(cuModuleLoadData(&mut raw, image.as_ptr().cast()))?;
        Ok(Arc::new(Self { context: context.clone(), raw: Handle(raw), starts_early }))
    }

    /// Its kernel `name`, to run in blocks of `threads` with `shared_bytes` of dynamic shared memory.
    pub fn kernel(self: &Arc<Self>, name: &CStr, threads: usize, shared_bytes: usize) -> Result<Kernel> {
        let mut raw = null_mut();
        call!(cuModuleGetFunction(&mut raw, self.raw.0, name.as_ptr()))?;
        if shared_bytes > 0 {
            let attribute = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            call!(cuFuncSetAttribute(raw, attribute, shared_bytes as c_int))?;
        }
        Ok(Kernel { module: self.clone(), raw: Handle(raw), threads, shared_bytes, cluster: 1 })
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
    /// Blocks that run together, and can reach each other's shared memory.
    cluster: usize,
}

impl Kernel {
    pub fn in_clusters(self, blocks: usize) -> Self {
        Self { cluster: blocks, ..self }
    }

    /// How many of its blocks the GPU runs at once.
    pub fn resident_blocks(&self) -> Result<usize> {
        let (mut each, threads) = (0, self.threads as c_int);
        if self.cluster > 1 {
            let mut attributes = self.attributes(false);
            let config = self.config(null_mut(), (self.cluster, 1), &mut attributes);
            call!(cuOccupancyMaxActiveClusters(&mut each, self.raw.0, &config))?;
            return Ok(each.max(1) as usize * self.cluster);
        }
        call!(cuOccupancyMaxActiveBlocksPerMultiprocessor(&mut each, self.raw.0, threads, self.shared_bytes))?;
        Ok(each.max(1) as usize * self.module.context.multiprocessors)
    }

    /// Runs a `grid` of blocks. `parameters` must be those that the kernel declares.
    pub fn launch<const N: usize>(
        &self,
        stream: &Stream,
        grid: (usize, usize),
        parameters: [&dyn Parameter; N],
    ) -> Result<()> {
        let mut pointers = parameters.map(|parameter| from_ref(parameter).cast::<c_void>().cast_mut());
        let mut attributes = self.attributes(self.module.starts_early);
        let config = self.config(stream.raw(), grid, &mut attributes);
        call!(cuLaunchKernelEx(&config, self.raw.0, pointers.as_mut_ptr(), null_mut()))
    }

    fn attributes(&self, starts_early: bool) -> Vec<sys::CUlaunchAttribute> {
        use sys::CUlaunchAttributeID::*;
        // SAFETY: zeros are an attribute that is ignored.
        let blank = |id| sys::CUlaunchAttribute { id, ..unsafe { zeroed() } };
        let mut cluster = blank(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
        cluster.value.clusterDim.x = self.cluster as u32;
        cluster.value.clusterDim.y = 1;
        cluster.value.clusterDim.z = 1;
        let mut early = blank(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
        early.value.programmaticStreamSerializationAllowed = 1;
        (self.cluster > 1).then_some(cluster).into_iter().chain(starts_early.then_some(early)).collect()
    }

    fn config(
        &self,
        stream: sys::CUstream,
        (x, y): (usize, usize),
        attributes: &mut [sys::CUlaunchAttribute],
    ) -> sys::CUlaunchConfig {
        sys::CUlaunchConfig {
            gridDimX: x as u32,
            gridDimY: y as u32,
            gridDimZ: 1,
            blockDimX: self.threads as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: self.shared_bytes as u32,
            hStream: stream,
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        }
    }
}
