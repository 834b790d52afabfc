//! Memory on the device, and host memory that is locked for it.

use std::ffi::c_void;
use std::ptr::null_mut;
use std::sync::Arc;

use baton_hicache::{HostArena, KvMemory};
use cudarc::driver::sys;

use super::{Context, Handle, Result, check};
use crate::BackendError;

/// A place in device memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub(in crate::cuda) struct Address(pub u64);

impl Address {
    pub const NULL: Self = Self(0);

    pub fn plus(self, bytes: usize) -> Self {
        Self(self.0 + bytes as u64)
    }

    /// As a pointer lies in memory.
    pub fn words(self) -> [u32; 2] {
        [self.0 as u32, (self.0 >> 32) as u32]
    }
}

/// Device memory. It starts uninitialised.
pub(in crate::cuda) struct DeviceMemory {
    context: Arc<Context>,
    raw: Address,
    pub bytes: usize,
}
freed_by!(DeviceMemory, cuMemFree_v2);

impl DeviceMemory {
    /// `purpose` completes "bytes for" in the error.
    pub fn new(context: &Arc<Context>, bytes: usize, purpose: &str) -> Result<Self> {
        let mut raw = 0;
        call!(cuMemAlloc_v2(&mut raw, bytes.max(1)))
            .map_err(|error| context.explain_shortage(error, bytes, purpose))?;
        Ok(Self { context: context.clone(), raw: Address(raw), bytes })
    }

    pub fn address(&self) -> Address {
        self.raw
    }
}

/// Page-locked host memory, which the device copies to and from while the host goes on.
pub(in crate::cuda) struct PinnedMemory {
    context: Arc<Context>,
    raw: Handle<*mut c_void>,
    bytes: usize,
}
freed_by!(PinnedMemory, cuMemFreeHost);

impl PinnedMemory {
    pub fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        let mut raw = null_mut();
        call!(cuMemHostAlloc(&mut raw, bytes.max(1), 0))?;
        // SAFETY: the allocation has this size.
        unsafe { raw.cast::<u8>().write_bytes(0, bytes) };
        Ok(Self { context: context.clone(), raw: Handle(raw), bytes })
    }
}

impl std::ops::Deref for PinnedMemory {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: it is initialised, and whoever starts a copy promises to keep away until that ends.
        unsafe { std::slice::from_raw_parts(self.raw.0.cast(), self.bytes) }
    }
}

impl std::ops::DerefMut for PinnedMemory {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.raw.0.cast(), self.bytes) }
    }
}

/// A host arena, page-locked for as long as this lives.
pub(in crate::cuda) struct RegisteredArena {
    context: Arc<Context>,
    raw: Handle<*mut c_void>,
    _host: Arc<HostArena>,
}
freed_by!(RegisteredArena, cuMemHostUnregister);

impl RegisteredArena {
    pub fn new(context: &Arc<Context>, host: &Arc<HostArena>) -> Result<Self> {
        let (raw, bytes) = (host.base().cast(), host.pages() * host.layout().page_bytes());
        call!(cuMemHostRegister_v2(raw, bytes, 0)).map_err(|error| {
            BackendError::Device(format!("cannot lock {} MiB of host memory: {error}", bytes >> 20))
        })?;
        Ok(Self { context: context.clone(), raw: Handle(raw), _host: host.clone() })
    }
}
