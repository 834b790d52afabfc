//! Device memory that NICs and other processes can reach.
//!
//! Processes share it through the driver's virtual memory calls, which count references: a mapping outlives the process
//! that made the memory. With `cuIpcOpenMemHandle`, that process's end would leave the mapping undefined.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::{Arc, Mutex};

use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::{self, CUmemAccess_flags, CUmemAllocationHandleType};

use super::{Address, Context, DeviceMemory, Result, check};
use crate::BackendError;

const AS_FILE: CUmemAllocationHandleType = CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
/// A dma-buf is whole pages of the host's, and this is a multiple of every size that those have.
const PLAIN_GRANULARITY: usize = 2 << 20;

/// The memory of a KV pool. It starts uninitialised.
pub(in crate::cuda) enum PoolMemory {
    Shareable(Remappable),
    /// Memory that other processes cannot map, with the reason.
    Private(DeviceMemory, BackendError),
}

impl PoolMemory {
    pub fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        Remappable::new(context, bytes).map(Self::Shareable).or_else(|reason| {
            let bytes = bytes.checked_next_multiple_of(PLAIN_GRANULARITY).unwrap_or(bytes);
            Ok(Self::Private(DeviceMemory::new(context, bytes, "the KV pool")?, reason))
        })
    }

    pub fn address(&self) -> Address {
        match self {
            Self::Shareable(memory) => memory.range.start,
            Self::Private(memory, _) => memory.address(),
        }
    }

    /// The size that was asked for, rounded up.
    pub fn bytes(&self) -> usize {
        match self {
            Self::Shareable(memory) => memory.range.bytes,
            Self::Private(memory, _) => memory.bytes,
        }
    }

    /// `action` completes "the GPU cannot" in the error.
    fn remappable(&self, action: &str) -> io::Result<&Remappable> {
        match self {
            Self::Shareable(memory) => Ok(memory),
            Self::Private(_, reason) => {
                Err(io::Error::new(io::ErrorKind::Unsupported, format!("the GPU cannot {action}: {reason}")))
            }
        }
    }

    /// Gives up this process's hold on the physical memory, and keeps the addresses. No queued work may still need it. The
    /// driver frees it once every descriptor and every other process's mapping has gone too.
    pub fn release(&self) -> io::Result<()> {
        self.remappable("release a KV pool")?.backing.lock().unwrap().take();
        Ok(())
    }

    /// Puts new physical memory at the same addresses, if there is none.
    pub fn resume(&self) -> Result<()> {
        let Self::Shareable(Remappable { backing, range }) = self else { return Ok(()) };
        let mut backing = backing.lock().unwrap();
        if backing.is_none() {
            *backing = Some(Backing::create(range)?);
        }
        Ok(())
    }

    /// Fails while it is released. A kernel that touched it then would end this process's use of the GPU.
    pub fn require_backing(&self) -> Result<()> {
        match self {
            Self::Shareable(memory) if memory.backing.lock().unwrap().is_none() => Err(released()),
            _ => Ok(()),
        }
    }

    /// A descriptor for [`Mapping::import`] in another process. It is of the memory that is there now.
    pub fn export(&self) -> io::Result<OwnedFd> {
        let backing = self.remappable("share memory")?.backing.lock().unwrap();
        let Allocation { context, raw } = &backing.as_ref().ok_or_else(released)?.allocation;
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

fn released() -> BackendError {
    BackendError::Device("the KV pool has been released, and must be resumed first".to_owned())
}

/// One reference to physical memory.
struct Allocation {
    context: Arc<Context>,
    raw: AllocationHandle,
}
freed_by!(Allocation, cuMemRelease);

struct AllocationHandle(sys::CUmemGenericAllocationHandle);

/// A range of this process's addresses.
struct Reservation {
    context: Arc<Context>,
    start: Address,
    bytes: usize,
}

impl Reservation {
    fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        let (alignment, mut start) = (granularity(context)?, 0);
        call!(cuMemAddressReserve(&mut start, bytes, alignment, 0, 0))?;
        Ok(Self { context: context.clone(), start: Address(start), bytes })
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let _ = self.context.bind().and_then(|()| call!(cuMemAddressFree(self.start.0, self.bytes)));
    }
}

/// Physical memory at the addresses of a [`Reservation`], which must outlast it. No queued work may still need it when it is
/// dropped.
struct Backing {
    start: Address,
    bytes: usize,
    allocation: Allocation,
}

impl Backing {
    fn create(range: &Reservation) -> Result<Self> {
        let (context, mut raw) = (range.context.clone(), 0);
        let properties = context.bind().map(|()| properties(&context))?;
        call!(cuMemCreate(&mut raw, range.bytes, &properties, 0))
            .map_err(|error| context.explain_shortage(error, range.bytes, "the KV pool"))?;
        let allocation = Allocation { context, raw: AllocationHandle(raw) };
        Self::new(allocation, range, CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE)
    }

    fn new(allocation: Allocation, range: &Reservation, flags: CUmemAccess_flags) -> Result<Self> {
        let (start, bytes) = (range.start, range.bytes);
        call!(cuMemMap(start.0, bytes, 0, allocation.raw.0, 0))?;
        let (backing, access) =
            (Self { start, bytes, allocation }, sys::CUmemAccessDesc { location: location(&range.context), flags });
        call!(cuMemSetAccess(start.0, bytes, &access, 1)).map(|()| backing)
    }
}

impl Drop for Backing {
    fn drop(&mut self) {
        let _ = self.allocation.context.bind().and_then(|()| call!(cuMemUnmap(self.start.0, self.bytes)));
    }
}

/// Addresses whose physical memory can go and come back, so that graphs and tensor maps which hold them stay valid.
pub(in crate::cuda) struct Remappable {
    backing: Mutex<Option<Backing>>,
    range: Reservation,
}

impl Remappable {
    fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        if context.admits_nics() && context.capability(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) == 0
        {
            return Err(BackendError::Unsupported("a NIC could then not reach it".into()));
        }
        let bytes = bytes.max(1).checked_next_multiple_of(granularity(context)?).unwrap_or(bytes);
        let range = Reservation::new(context, bytes)?;
        Ok(Self { backing: Mutex::new(Some(Backing::create(&range)?)), range })
    }
}

/// Another process's memory, at an address of this one.
pub(in crate::cuda) struct Mapping {
    _backing: Backing,
    range: Reservation,
}

impl Mapping {
    /// Maps it for reading alone. The driver refuses more bytes than there are, and the memory of a GPU that this one
    /// cannot see or has no peer access to.
    pub fn import(context: &Arc<Context>, file: BorrowedFd<'_>, bytes: usize) -> Result<Self> {
        let mut raw = 0;
        context.bind()?;
        call!(cuMemImportFromShareableHandle(&mut raw, without_provenance_mut(file.as_raw_fd() as usize), AS_FILE))?;
        let allocation = Allocation { context: context.clone(), raw: AllocationHandle(raw) };
        let range = Reservation::new(context, bytes)?;
        Ok(Self {
            _backing: Backing::new(allocation, &range, CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READ)?,
            range,
        })
    }

    pub fn address(&self) -> Address {
        self.range.start
    }

    pub fn bytes(&self) -> usize {
        self.range.bytes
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
