//! Device memory that NICs and other processes can reach.
//!
//! Processes share it through the driver's virtual memory calls, which count references: a mapping outlives the process
//! that made the memory. With `cuIpcOpenMemHandle`, that process's end would leave the mapping undefined.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Arc;

use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::{self, CUmemAccess_flags, CUmemAllocationHandleType};

use super::{Address, Context, DeviceMemory, Result, check};
use crate::BackendError;

const AS_FILE: CUmemAllocationHandleType = CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
/// A dma-buf is whole pages of the host's, and this is a multiple of every size that those have.
const PLAIN_GRANULARITY: usize = 2 << 20;

/// The memory of a KV pool. It starts uninitialised.
pub(in crate::cuda) enum PoolMemory {
    Shareable(Mapping),
    /// Memory that other processes cannot map, with the reason.
    Private(DeviceMemory, BackendError),
}

impl PoolMemory {
    pub fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        Mapping::create(context, bytes).map(Self::Shareable).or_else(|reason| {
            let bytes = bytes.checked_next_multiple_of(PLAIN_GRANULARITY).unwrap_or(bytes);
            Ok(Self::Private(DeviceMemory::new(context, bytes, "the KV pool")?, reason))
        })
    }

    pub fn address(&self) -> Address {
        match self {
            Self::Shareable(mapping) => mapping.address(),
            Self::Private(memory, _) => memory.address(),
        }
    }

    /// The size that was asked for, rounded up.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Shareable(mapping) => mapping.bytes(),
            Self::Private(memory, _) => memory.bytes,
        }
    }

    /// A descriptor for [`Mapping::import`] in another process.
    pub fn export(&self) -> io::Result<OwnedFd> {
        let Allocation { context, raw } = match self {
            Self::Shareable(mapping) => &mapping.allocation,
            Self::Private(_, reason) => return Err(io::Error::other(format!("the GPU cannot share memory: {reason}"))),
        };
        let mut file = -1;
        context.bind()?;
        call!(cuMemExportToShareableHandle((&raw mut file).cast(), raw.0, AS_FILE, 0))?;
        // SAFETY: the driver has opened it for us.
        let file = unsafe { OwnedFd::from_raw_fd(file) };
        // A copy is closed on `exec`, so that no child keeps the memory alive.
        file.try_clone()
    }

    /// The pool as a dma-buf, which only NVIDIA's open kernel module can make.
    pub fn dma_buf(&self, context: &Context) -> Option<OwnedFd> {
        if context.capability(CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) == 0 {
            return None;
        }
        let (kind, mut file) = (sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, -1);
        context.bind().ok()?;
        call!(cuMemGetHandleForAddressRange((&raw mut file).cast(), self.address().0, self.bytes(), kind, 0)).ok()?;
        // SAFETY: the driver has opened it for us.
        Some(unsafe { OwnedFd::from_raw_fd(file) })
    }
}

/// One reference to physical memory.
struct Allocation {
    context: Arc<Context>,
    raw: AllocationHandle,
}
freed_by!(Allocation, cuMemRelease);

struct AllocationHandle(sys::CUmemGenericAllocationHandle);

struct Reservation {
    start: Address,
    bytes: usize,
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let _ = call!(cuMemAddressFree(self.start.0, self.bytes));
    }
}

/// Physical memory at an address of this process. No queued work may still need it when it is dropped.
pub(in crate::cuda) struct Mapping {
    range: Reservation,
    allocation: Allocation,
}

impl Mapping {
    fn create(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        if context.admits_nics() && context.capability(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) == 0
        {
            return Err(BackendError::Unsupported("a NIC could then not reach it".into()));
        }
        let (properties, mut raw) = (properties(context), 0);
        let bytes = bytes.max(1).checked_next_multiple_of(granularity(context)?).unwrap_or(bytes);
        call!(cuMemCreate(&mut raw, bytes, &properties, 0))?;
        let allocation = Allocation { context: context.clone(), raw: AllocationHandle(raw) };
        Self::new(allocation, bytes, CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE)
    }

    /// Maps another process's memory for reading alone. The driver refuses more bytes than there are, and the memory of
    /// a GPU that this one cannot see or has no peer access to.
    pub fn import(context: &Arc<Context>, file: BorrowedFd<'_>, bytes: usize) -> Result<Self> {
        let mut raw = 0;
        context.bind()?;
        call!(cuMemImportFromShareableHandle(&mut raw, without_provenance_mut(file.as_raw_fd() as usize), AS_FILE))?;
        let allocation = Allocation { context: context.clone(), raw: AllocationHandle(raw) };
        Self::new(allocation, bytes, CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READ)
    }

    fn new(allocation: Allocation, bytes: usize, flags: CUmemAccess_flags) -> Result<Self> {
        let (context, mut start) = (allocation.context.clone(), 0);
        let alignment = granularity(&context)?;
        call!(cuMemAddressReserve(&mut start, bytes, alignment, 0, 0))?;
        let range = Reservation { start: Address(start), bytes };
        call!(cuMemMap(start, bytes, 0, allocation.raw.0, 0))?;
        let (mapping, access) =
            (Self { range, allocation }, sys::CUmemAccessDesc { location: location(&context), flags });
        call!(cuMemSetAccess(start, bytes, &access, 1)).map(|()| mapping)
    }

    pub fn address(&self) -> Address {
        self.range.start
    }

    pub fn bytes(&self) -> usize {
        self.range.bytes
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        let _ = self.allocation.context.bind();
        let _ = call!(cuMemUnmap(self.range.start.0, self.range.bytes));
    }
}

fn location(context: &Context) -> sys::CUmemLocation {
    sys::CUmemLocation { type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, id: context.device }
}

fn properties(context: &Context) -> sys::CUmemAllocationProp {
    sys::CUmemAllocationProp {
        type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        requestedHandleTypes: AS_FILE,
        location: location(context),
        win32HandleMetaData: null_mut(),
        allocFlags: sys::CUmemAllocationProp_st__bindgen_ty_1 {
            compressionType: 0,
            gpuDirectRDMACapable: context.admits_nics().into(),
            usage: 0,
            reserved: [0; 4],
        },
    }
}

fn granularity(context: &Context) -> Result<usize> {
    let (properties, mut bytes) = (properties(context), 0);
    let which = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_RECOMMENDED;
    call!(cuMemGetAllocationGranularity(&mut bytes, &properties, which)).map(|()| bytes)
}
