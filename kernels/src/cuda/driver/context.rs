//! A GPU, and what it can do.

use std::ffi::{CStr, c_int};
use std::ptr::null_mut;
use std::sync::Arc;

use baton_hicache::GpuPlace;
use cudarc::driver::sys;

use super::{Handle, Result, check};
use crate::BackendError;

/// One GPU's primary context.
pub(in crate::cuda) struct Context {
    raw: Handle<sys::CUcontext>,
    pub(super) device: sys::CUdevice,
    pub name: String,
    /// The compute capability, such as 90 for `sm_90`.
    pub generation: u32,
    pub multiprocessors: usize,
    /// The most shared memory that a block can have.
    pub block_shared_bytes: usize,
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
        let block_shared_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)? as usize;
        call!(cuDevicePrimaryCtxRetain(&mut raw, device))?;
        let context =
            Arc::new(Self { raw: Handle(raw), device, name, generation, multiprocessors, block_shared_bytes });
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

    /// Adds the sizes to an `error` that came of too little memory for `bytes`. `purpose` completes "bytes for".
    pub(super) fn explain_shortage(&self, error: BackendError, bytes: usize, purpose: &str) -> BackendError {
        match (&error, self.memory()) {
            (BackendError::OutOfMemory(_), Ok((free, _))) => BackendError::OutOfMemory(format!(
                "{} has {} MiB free, and cannot give {} MiB for {purpose}",
                self.name,
                free >> 20,
                bytes.div_ceil(1 << 20)
            )),
            _ => error,
        }
    }

    /// A device attribute. One that the driver does not know counts as 0.
    pub(super) fn capability(&self, which: sys::CUdevice_attribute) -> c_int {
        let mut value = 0;
        call!(cuDeviceGetAttribute(&mut value, which, self.device)).map_or(0, |()| value)
    }

    pub fn place(&self) -> GpuPlace {
        use sys::CUdevice_attribute::*;
        let parts =
            [CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID, CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID];
        let [domain, bus, slot] = parts.map(|part| self.capability(part));
        GpuPlace { ordinal: self.device as usize, pci_address: format!("{domain:04x}:{bus:02x}:{slot:02x}.0") }
    }

    /// Whether a NIC can use the GPU's memory (GPUDirect RDMA), in a way that [`Self::flush_nic_writes`] can make
    /// visible.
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
