//! An open port, and memory that is registered with it.

use std::ffi::CStr;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;

use ibverbs_sys::{ibv_access_flags, ibv_context, ibv_device_attr, ibv_mr, ibv_pd, ibv_port_attr};
use memmap2::{MmapMut, MmapRaw};
use serde::{Deserialize, Serialize};

use super::library::{Library, library};
use super::{Handle, check};
use crate::rdma::PortChoice;

/// The NIC may write what this side READs, and a peer may only READ. Relaxed ordering is safe, because no byte is
/// looked at before its completion.
const ACCESS: u32 = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0
    | ibv_access_flags::IBV_ACCESS_REMOTE_READ.0
    | ibv_access_flags::IBV_ACCESS_RELAXED_ORDERING.0;

/// One port, with a protection domain of its own.
pub struct Device {
    pub(super) domain: Handle<ibv_pd>,
    pub(super) context: Context,
    pub(super) limits: ibv_device_attr,
    pub choice: PortChoice,
}

pub(super) struct Context {
    pub library: &'static Library,
    pub handle: Handle<ibv_context>,
}

impl Context {
    fn open(name: &str) -> io::Result<Self> {
        let (library, mut count) = (library()?, 0);
        // SAFETY: the list has `count` devices, each with a name, until it is freed. An open device outlives it.
        let handle = unsafe {
            let list = Handle::new((library.ibv_get_device_list)(&mut count), "ibv_get_device_list")?;
            let opened = (std::slice::from_raw_parts(list.raw(), count as usize).iter())
                .find(|&&device| CStr::from_ptr((library.ibv_get_device_name)(device)).to_bytes() == name.as_bytes())
                .map(|&device| Handle::new((library.ibv_open_device)(device), "ibv_open_device"));
            (library.ibv_free_device_list)(list.raw());
            opened
        };
        let hidden = "libibverbs does not see it: install ibverbs-providers, and give a container /dev/infiniband";
        Ok(Self { library, handle: handle.ok_or_else(|| io::Error::new(io::ErrorKind::NotFound, hidden))?? })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: all that was made from it has been freed.
        unsafe { (self.library.ibv_close_device)(self.handle.raw()) };
    }
}

impl Device {
    /// Whether this process may open the device.
    pub fn try_open(name: &str) -> io::Result<()> {
        Context::open(name).map(drop)
    }

    pub fn open(choice: PortChoice) -> io::Result<Arc<Self>> {
        let context = Context::open(&choice.port.device)?;
        let (library, mut limits) = (context.library, ibv_device_attr::default());
        // SAFETY: the context is open.
        let domain = unsafe {
            check((library.ibv_query_device)(context.handle.raw(), &mut limits), "ibv_query_device")?;
            Handle::new((library.ibv_alloc_pd)(context.handle.raw()), "ibv_alloc_pd")?
        };
        Ok(Arc::new(Self { domain, context, limits, choice }))
    }

    /// Queries the port's current attributes. A subnet manager may change the LID, and an operator the MTU.
    pub(super) fn port(&self) -> io::Result<ibv_port_attr> {
        let (Context { library, handle }, mut port) = (&self.context, ibv_port_attr::default());
        // SAFETY: the context is open, and the structure that the verb fills is a prefix of this one.
        let status = unsafe { (library.ibv_query_port)(handle.raw(), self.choice.port.number, (&raw mut port).cast()) };
        check(status, "ibv_query_port").map(|()| port)
    }

    /// Pins `bytes` bytes at `address`, which are those of `dma_buf` if it is given.
    ///
    /// # Safety
    /// The memory must outlive the region.
    pub unsafe fn register(
        self: &Arc<Self>,
        address: u64,
        bytes: usize,
        dma_buf: Option<BorrowedFd<'_>>,
    ) -> io::Result<Region> {
        let (library, domain) = (self.context.library, self.domain.raw());
        // SAFETY: the caller's promise.
        let handle = unsafe {
            match dma_buf {
                Some(file) => Handle::new(
                    (library.ibv_reg_dmabuf_mr)(domain, 0, bytes, address, file.as_raw_fd(), ACCESS as i32),
                    "ibv_reg_dmabuf_mr",
                ),
                None => {
                    Handle::new((library.ibv_reg_mr_iova2)(domain, address as _, bytes, address, ACCESS), "ibv_reg_mr")
                }
            }
        }?;
        Ok(Region { handle, address, bytes, device: Arc::clone(self) })
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: its regions and queue pairs hold the device, so they are gone.
        unsafe { (self.context.library.ibv_dealloc_pd)(self.domain.raw()) };
    }
}

/// Registered memory.
pub struct Region {
    handle: Handle<ibv_mr>,
    address: u64,
    bytes: usize,
    device: Arc<Device>,
}

/// What a peer needs to READ a region.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RemoteRegion {
    pub address: u64,
    pub key: u32,
}

impl Region {
    pub fn remote(&self) -> RemoteRegion {
        // SAFETY: the handle is live.
        RemoteRegion { address: self.address, key: unsafe { (*self.handle.raw()).rkey } }
    }

    /// A scatter/gather entry for some of the region's bytes.
    pub(super) fn part(&self, offset: usize, len: usize) -> ibverbs_sys::ibv_sge {
        assert!(offset <= self.bytes && len <= self.bytes - offset, "{len} bytes at {offset} are outside the region");
        let length = len.try_into().expect("one READ is far below 4 GiB");
        // SAFETY: the handle is live.
        ibverbs_sys::ibv_sge { addr: self.address + offset as u64, length, lkey: unsafe { (*self.handle.raw()).lkey } }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and is not used again.
        unsafe { (self.device.context.library.ibv_dereg_mr)(self.handle.raw()) };
    }
}

/// A registered host buffer that the transport owns.
pub struct Buffer {
    pub region: Region,
    map: MmapRaw,
}

impl Buffer {
    pub fn new(device: &Arc<Device>, bytes: usize) -> io::Result<Self> {
        let map = MmapRaw::from(MmapMut::map_anon(bytes)?);
        // SAFETY: the region is dropped before the map.
        Ok(Self { region: unsafe { device.register(map.as_mut_ptr().expose_provenance() as u64, bytes, None) }?, map })
    }

    /// # Safety
    /// No READ into it may be in flight.
    pub unsafe fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the map is ours, and by the caller's promise the NIC is not writing to it.
        unsafe { std::slice::from_raw_parts_mut(self.map.as_mut_ptr(), self.map.len()) }
    }
}
