//! Owned handles over the CUDA driver.
//!
//! cudarc's safe layer tracks buffers with events, which graph capture forbids, so this uses its raw bindings. A wrong
//! device address is the device's fault to report, never the host's, so only calls that touch host memory are unsafe.
//! Whoever enters from another thread calls [`Context::bind`] first.

use std::ffi::{CStr, c_int, c_void};
use std::os::fd::{FromRawFd, OwnedFd};
use std::ptr::{from_ref, null, null_mut};
use std::sync::Arc;

use baton_hicache::{HostArena, KvMemory};
use cudarc::driver::sys::{self, CUresult};

use crate::BackendError;

pub(super) type Result<T> = std::result::Result<T, BackendError>;

/// Calls the driver and names the function in the error. Every use passes live handles and places for the outputs.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        // SAFETY: see above; `probe` has found the library, and the wrapper that makes the call owns the handles.
        check(stringify!($function), unsafe { sys::$function($($argument),*) })
    };
}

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

/// One GPU's primary context.
pub(super) struct Context {
    raw: Handle<sys::CUcontext>,
    device: sys::CUdevice,
    pub name: String,
    /// As in `sm_90`.
    pub generation: u32,
    pub multiprocessors: usize,
}

impl Context {
    pub fn open(ordinal: usize) -> Result<Arc<Self>> {
        use sys::CUdevice_attribute::*;
        let (mut device, mut raw, mut name) = (0, null_mut(), [0u8; 256]);
        call!(cuDeviceGet(&mut device, ordinal as c_int))?;
        call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int - 1, device))?;
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        let attribute = |which| {
            let mut value = 0;
            call!(cuDeviceGetAttribute(&mut value, which, device)).map(|()| value as u32)
        };
        let generation = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize;
        call!(cuDevicePrimaryCtxRetain(&mut raw, device))?;
        let context = Arc::new(Self { raw: Handle(raw), device, name, generation, multiprocessors });
        context.bind()?;
        Ok(context)
    }

    /// Makes it the calling thread's context.
    pub fn bind(&self) -> Result<()> {
        call!(cuCtxSetCurrent(self.raw.0))
    }

    /// Free and total bytes.
    pub fn memory(&self) -> Result<(usize, usize)> {
        let (mut free, mut total) = (0, 0);
        self.bind()?;
        call!(cuMemGetInfo_v2(&mut free, &mut total))?;
        Ok((free, total))
    }

    /// What the driver does not know, the GPU does not have.
    fn capability(&self, which: sys::CUdevice_attribute) -> c_int {
        let mut value = 0;
        call!(cuDeviceGetAttribute(&mut value, which, self.device)).map_or(0, |()| value)
    }

    /// Whether a NIC can use its memory, in a way that [`Self::flush_nic_writes`] can make visible.
    pub fn admits_nics(&self) -> bool {
        use sys::CUdevice_attribute::*;
        let can_flush = || self.capability(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS) & 1 != 0;
        self.capability(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED) != 0 && (self.orders_nic_writes() || can_flush())
    }

    fn orders_nic_writes(&self) -> bool {
        self.capability(sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING) != 0
    }

    /// Makes what a NIC has finished writing visible to this GPU's kernels and copies.
    pub fn flush_nic_writes(&self) -> Result<()> {
        if self.orders_nic_writes() {
            return Ok(());
        }
        self.bind()?;
        call!(cuFlushGPUDirectRDMAWrites(
            sys::CUflushGPUDirectRDMAWritesTarget::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX,
            sys::CUflushGPUDirectRDMAWritesScope::CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER
        ))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let _ = call!(cuDevicePrimaryCtxRelease_v2(self.device));
    }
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

/// A place in device memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub(super) struct Address(pub u64);

impl Address {
    pub const NULL: Self = Self(0);

    pub fn plus(self, bytes: usize) -> Self {
        Self(self.0 + bytes as u64)
    }
}

/// Device memory. It starts as anything.
pub(super) struct Memory {
    context: Arc<Context>,
    raw: Address,
    pub bytes: usize,
}
freed_by!(Memory, cuMemFree_v2);

impl Memory {
    /// `purpose` completes "bytes for" in the error.
    pub fn new(context: &Arc<Context>, bytes: usize, purpose: &str) -> Result<Self> {
        let mut raw = 0;
        call!(cuMemAlloc_v2(&mut raw, bytes.max(1))).map_err(|error| match (&error, context.memory()) {
            (BackendError::OutOfMemory(_), Ok((free, _))) => BackendError::OutOfMemory(format!(
                "{} has {} MiB free, and cannot give {} MiB for {purpose}",
                context.name,
                free >> 20,
                bytes.div_ceil(1 << 20)
            )),
            _ => error,
        })?;
        Ok(Self { context: context.clone(), raw: Address(raw), bytes })
    }

    pub fn address(&self) -> Address {
        self.raw
    }

    /// Its bytes as a dma-buf, which only NVIDIA's open kernel module can make.
    pub fn export(&self) -> Option<OwnedFd> {
        if self.context.capability(sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) == 0 {
            return None;
        }
        // SAFETY: it takes no pointers.
        let bytes = self.bytes.next_multiple_of(unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize);
        let (kind, mut file) = (sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, -1);
        self.context.bind().ok()?;
        call!(cuMemGetHandleForAddressRange((&raw mut file).cast(), self.raw.0, bytes, kind, 0)).ok()?;
        // SAFETY: the driver has opened it for us.
        Some(unsafe { OwnedFd::from_raw_fd(file) })
    }
}

/// Page-locked host memory, which the device copies to and from while the host goes on.
pub(super) struct Pinned {
    context: Arc<Context>,
    raw: Handle<*mut c_void>,
    bytes: usize,
}
freed_by!(Pinned, cuMemFreeHost);

impl Pinned {
    pub fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        let mut raw = null_mut();
        call!(cuMemHostAlloc(&mut raw, bytes.max(1), 0))?;
        // SAFETY: the allocation has this size.
        unsafe { raw.cast::<u8>().write_bytes(0, bytes) };
        Ok(Self { context: context.clone(), raw: Handle(raw), bytes })
    }
}

impl std::ops::Deref for Pinned {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: it is initialised, and whoever starts a copy promises to keep away until that ends.
        unsafe { std::slice::from_raw_parts(self.raw.0.cast(), self.bytes) }
    }
}

impl std::ops::DerefMut for Pinned {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.raw.0.cast(), self.bytes) }
    }
}

/// A host arena, page-locked for as long as this lives.
pub(super) struct Registered {
    context: Arc<Context>,
    raw: Handle<*mut c_void>,
    _host: Arc<HostArena>,
}
freed_by!(Registered, cuMemHostUnregister);

impl Registered {
    pub fn new(context: &Arc<Context>, host: &Arc<HostArena>) -> Result<Self> {
        let (raw, bytes) = (host.base().cast(), host.pages() * host.layout().page_bytes());
        call!(cuMemHostRegister_v2(raw, bytes, 0)).map_err(|error| {
            BackendError::Device(format!("cannot lock {} MiB of host memory: {error}", bytes >> 20))
        })?;
        Ok(Self { context: context.clone(), raw: Handle(raw), _host: host.clone() })
    }
}

/// A queue of device work. It never waits for another stream.
pub(super) struct Stream {
    pub context: Arc<Context>,
    raw: Handle<sys::CUstream>,
}
freed_by!(Stream, cuStreamDestroy_v2);

impl Stream {
    /// The blocks of an `urgent` stream go before any others that have not started.
    pub fn new(context: &Arc<Context>, urgent: bool) -> Result<Self> {
        let mut raw = null_mut();
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        call!(cuStreamCreateWithPriority(&mut raw, flags, -c_int::from(urgent)))?;
        Ok(Self { context: context.clone(), raw: Handle(raw) })
    }

    pub fn raw(&self) -> sys::CUstream {
        self.raw.0
    }

    pub fn wait(&self) -> Result<()> {
        call!(cuStreamSynchronize(self.raw.0))
    }

    /// Allocates memory that later work on this stream finds full of zeros.
    pub fn zeroed(&self, bytes: usize, purpose: &str) -> Result<Memory> {
        let memory = Memory::new(&self.context, bytes, purpose)?;
        self.zero(memory.raw, bytes)?;
        Ok(memory)
    }

    pub fn zero(&self, at: Address, bytes: usize) -> Result<()> {
        if bytes == 0 { Ok(()) } else { call!(cuMemsetD8Async(at.0, 0, bytes, self.raw.0)) }
    }

    pub fn copy(&self, to: Address, from: Address, bytes: usize) -> Result<()> {
        call!(cuMemcpyDtoDAsync_v2(to.0, from.0, bytes, self.raw.0))
    }

    /// # Safety
    /// `from` must stay as it is until the stream has passed this point.
    pub unsafe fn start_upload(&self, to: Address, from: &[u8]) -> Result<()> {
        call!(cuMemcpyHtoDAsync_v2(to.0, from.as_ptr().cast(), from.len(), self.raw.0))
    }

    /// # Safety
    /// Nothing may use or free `to` until the stream has passed this point.
    pub unsafe fn start_download(&self, to: &mut [u8], from: Address) -> Result<()> {
        call!(cuMemcpyDtoHAsync_v2(to.as_mut_ptr().cast(), from.0, to.len(), self.raw.0))
    }

    /// Copies, and waits.
    pub fn upload(&self, to: Address, from: &[u8]) -> Result<()> {
        // SAFETY: the borrow lasts through the wait.
        unsafe { self.start_upload(to, from) }.and_then(|()| self.wait())
    }

    /// Copies, and waits.
    pub fn download(&self, to: &mut [u8], from: Address) -> Result<()> {
        // SAFETY: the borrow lasts through the wait.
        unsafe { self.start_download(to, from) }.and_then(|()| self.wait())
    }

    /// Allocates a copy of `words`.
    pub fn constant(&self, words: impl IntoIterator<Item = u32>, purpose: &str) -> Result<Memory> {
        let bytes: Vec<u8> = words.into_iter().flat_map(u32::to_le_bytes).collect();
        let memory = Memory::new(&self.context, bytes.len(), purpose)?;
        self.upload(memory.raw, &bytes)?;
        Ok(memory)
    }

    pub fn record(&self, event: &Event) -> Result<()> {
        call!(cuEventRecord(event.raw.0, self.raw.0))
    }

    /// Turns what `issue` puts on this stream into a graph, and runs none of it. Other threads may go on as they like.
    pub fn capture(&self, issue: impl FnOnce() -> Result<()>) -> Result<Graph> {
        let (mut graph, mut raw) = (null_mut(), null_mut());
        call!(cuStreamBeginCapture_v2(self.raw.0, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))?;
        let issued = issue();
        let ended = call!(cuStreamEndCapture(self.raw.0, &mut graph));
        let made = issued.and(ended).and_then(|()| call!(cuGraphInstantiateWithFlags(&mut raw, graph, 0)));
        if !graph.is_null() {
            let _ = call!(cuGraphDestroy(graph));
        }
        made.map(|()| Graph { context: self.context.clone(), raw: Handle(raw) })
    }

    pub fn replay(&self, graph: &Graph) -> Result<()> {
        call!(cuGraphLaunch(graph.raw.0, self.raw.0))
    }
}

/// A point in a stream.
pub(super) struct Event {
    context: Arc<Context>,
    raw: Handle<sys::CUevent>,
}
freed_by!(Event, cuEventDestroy_v2);

impl Event {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        use sys::CUevent_flags::*;
        let mut raw = null_mut();
        call!(cuEventCreate(&mut raw, CU_EVENT_BLOCKING_SYNC as u32 | CU_EVENT_DISABLE_TIMING as u32))?;
        Ok(Self { context: context.clone(), raw: Handle(raw) })
    }

    /// Sleeps until the stream has passed the point last recorded, if there is one.
    pub fn wait(&self) -> Result<()> {
        call!(cuEventSynchronize(self.raw.0))
    }
}

/// Captured work. It holds addresses, and does not keep their memory alive.
pub(super) struct Graph {
    context: Arc<Context>,
    raw: Handle<sys::CUgraphExec>,
}
freed_by!(Graph, cuGraphExecDestroy);

/// A compiled file.
pub(super) struct Module {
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
pub(super) trait Parameter {}
impl Parameter for u32 {}
impl Parameter for f32 {}
impl Parameter for Address {}

#[derive(Clone)]
pub(super) struct Kernel {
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
        call!(cuLaunchKernel(self.raw.0, x, y, 1, threads, 1, 1, shared, stream.raw.0, pointers, null_mut()))
    }
}
