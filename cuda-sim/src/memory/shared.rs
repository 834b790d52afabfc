//! Virtual memory management. Physical memory is an in-memory file, so it passes between processes as a descriptor and,
//! as in CUDA, lasts until the last of them releases it.

use std::collections::HashMap;
use std::ffi::CString;
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd, RawFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Once};

use super::{Allocation, Kind, Mapping, Memory, POISON, Span, new_addresses};
use crate::fault::{Result, ensure, fault};

/// The allocation granularity. It is finer than a real GPU's, so that less of an overrun goes unseen.
pub const GRANULARITY: usize = 64 << 10;
/// A file starts as zeros and must stay sparse, so its creator poisons this much at a time, as it is first touched.
const CHUNK_BYTES: u64 = 256 << 10;
/// The start of a file's name. The GPU's number follows it.
const FILE_NAME: &str = "baton-sim-gpu-";
/// Past this, a reservation is refused, as a real one is once addresses run out.
const MOST_RESERVED: usize = 1 << 47;

pub struct Physical {
    file: File,
    len: usize,
    gpu: usize,
    is_exportable: bool,
    /// One flag for each chunk, kept only in the process that created the memory.
    poisoned: Option<Vec<Once>>,
}

impl Physical {
    /// The part of `whole`, a mapping of this, that is ready once the given range has been touched.
    pub(super) fn touch(&self, whole: Span, address: u64, len: u64) -> Span {
        let Some(poisoned) = &self.poisoned else { return whole };
        let part = |first: u64, end: u64| {
            let (start, end) = (first * CHUNK_BYTES, whole.len.min(end * CHUNK_BYTES));
            Span { base: whole.base + start, len: end - start, host: whole.host + start as usize }
        };
        let offset = address - whole.base;
        let (first, end) = (offset / CHUNK_BYTES, (offset + len.max(1)).div_ceil(CHUNK_BYTES));
        for chunk in first..end {
            let Span { host, len, .. } = part(chunk, chunk + 1);
            // SAFETY: the chunk is inside the mapping, and nothing has been given its address yet.
            poisoned[chunk as usize].call_once(|| unsafe { (host as *mut u8).write_bytes(POISON, len as usize) });
        }
        part(first, end)
    }
}

#[derive(Default)]
pub(super) struct VirtualMemory {
    handles: HashMap<u64, Arc<Physical>>,
    /// The lengths of reserved address ranges, by base address.
    reserved: HashMap<u64, usize>,
    /// The physical memory that this process has created, for as long as it has a handle or a mapping.
    made: Vec<std::sync::Weak<Physical>>,
}

impl VirtualMemory {
    pub fn used(&self) -> usize {
        self.made.iter().filter_map(|made| Some(made.upgrade()?.len)).sum()
    }

    fn add(&mut self, physical: Arc<Physical>) -> u64 {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let handle = NEXT.fetch_add(1, Ordering::Relaxed);
        self.handles.insert(handle, physical);
        handle
    }

    fn get(&self, handle: u64) -> Result<&Arc<Physical>> {
        self.handles.get(&handle).ok_or_else(|| fault!(InvalidValue, "{handle} is not a live allocation's handle"))
    }
}

fn check_size(len: usize) -> Result {
    ensure!(len > 0 && len.is_multiple_of(GRANULARITY), InvalidValue, "{len} is not a multiple of the granularity");
    Ok(())
}

fn system(error: std::io::Error) -> crate::fault::Fault {
    fault!(InvalidValue, "{error}")
}

impl Memory {
    pub fn create(&mut self, len: usize, gpu: usize, is_exportable: bool) -> Result<u64> {
        check_size(len)?;
        ensure!(len <= self.available(), OutOfMemory, "{len} bytes were asked for and {} are free", self.available());
        let name = CString::new(format!("{FILE_NAME}{gpu}")).expect("it has no zero byte");
        // SAFETY: the name is a C string.
        let descriptor = unsafe { libc::memfd_create(name.as_ptr(), libc::MFD_CLOEXEC) };
        ensure!(descriptor >= 0, OutOfMemory, "memfd_create: {}", std::io::Error::last_os_error());
        // SAFETY: the descriptor is open, and nothing else owns it.
        let file = unsafe { File::from_raw_fd(descriptor) };
        file.set_len(len as u64).map_err(system)?;
        let poisoned = Some((0..(len as u64).div_ceil(CHUNK_BYTES)).map(|_| Once::new()).collect());
        let physical = Arc::new(Physical { file, len, gpu, is_exportable, poisoned });
        self.shared.made.retain(|made| made.strong_count() > 0);
        self.shared.made.push(Arc::downgrade(&physical));
        Ok(self.shared.add(physical))
    }

    pub fn release(&mut self, handle: u64) -> Result {
        self.shared.get(handle)?;
        self.shared.handles.remove(&handle);
        Ok(())
    }

    pub fn export(&self, handle: u64) -> Result<RawFd> {
        let physical = self.shared.get(handle)?;
        ensure!(physical.is_exportable, InvalidValue, "the allocation was not made to be exported as a file");
        Ok(physical.file.try_clone().map_err(system)?.into_raw_fd())
    }

    pub fn import(&mut self, descriptor: RawFd) -> Result<u64> {
        let path = format!("/proc/self/fd/{descriptor}");
        let name = std::fs::read_link(&path).map_err(system)?.to_string_lossy().into_owned();
        let gpu = name.split_once(FILE_NAME).and_then(|(_, rest)| rest.split(' ').next()?.parse().ok());
        let gpu = gpu.ok_or_else(|| fault!(InvalidValue, "{name} is not a GPU's memory"))?;
        let file = File::options().read(true).write(true).open(path).map_err(system)?;
        let len = file.metadata().map_err(system)?.len() as usize;
        Ok(self.shared.add(Arc::new(Physical { file, len, gpu, is_exportable: false, poisoned: None })))
    }

    pub fn reserve(&mut self, len: usize) -> Result<u64> {
        check_size(len)?;
        ensure!(len <= MOST_RESERVED, OutOfMemory, "there is no range of {len} addresses");
        let base = new_addresses(len);
        self.shared.reserved.insert(base, len);
        Ok(base)
    }

    pub fn unreserve(&mut self, base: u64, len: usize) -> Result {
        self.check_vacant(base, len)?;
        self.shared.reserved.remove(&base);
        Ok(())
    }

    fn check_vacant(&self, base: u64, len: usize) -> Result {
        let is_vacant = self.shared.reserved.get(&base) == Some(&len) && !self.live.contains_key(&base);
        ensure!(is_vacant, InvalidValue, "{len} bytes at {base:#x} are not a whole reservation with no mapping");
        Ok(())
    }

    pub fn map(&mut self, base: u64, len: usize, handle: u64) -> Result {
        self.check_vacant(base, len)?;
        let physical = Arc::clone(self.shared.get(handle)?);
        ensure!(len == physical.len, InvalidValue, "{len} bytes cannot be mapped of an allocation of {}", physical.len);
        // SAFETY: the kernel chooses the address.
        let start = unsafe { libc::mmap(0 as _, len, libc::PROT_NONE, libc::MAP_SHARED, physical.file.as_raw_fd(), 0) };
        ensure!(start != libc::MAP_FAILED, OutOfMemory, "mmap: {}", std::io::Error::last_os_error());
        let span = Span { base, len: len as u64, host: start as usize };
        let (_mapping, physical) = (Some(Mapping { start: span.host, len }), Some(physical));
        self.live
            .insert(base, Allocation { span, kind: Kind::Mapped, usable: false, charged: false, _mapping, physical });
        Ok(())
    }

    fn mapped(&mut self, base: u64, len: usize) -> Result<&mut Allocation> {
        let found = self.live.get_mut(&base).filter(|found| found.kind == Kind::Mapped && found.span.len == len as u64);
        found.ok_or_else(|| fault!(InvalidValue, "{len} bytes at {base:#x} are not a whole mapping"))
    }

    /// Lets `gpu` use a mapping.
    pub fn set_access(&mut self, base: u64, len: usize, gpu: usize, may_write: bool) -> Result {
        let allocation = self.mapped(base, len)?;
        let physical = allocation.physical.as_ref().expect("a mapping has physical memory");
        let has_peers = std::env::var_os("BATON_SIM_NO_PEER_ACCESS").is_none();
        ensure!(has_peers || physical.gpu == gpu, InvalidDevice, "GPU {gpu} has no access to GPU {}", physical.gpu);
        ensure!(may_write || physical.poisoned.is_none(), NotSupported, "only imported memory can be read-only here");
        let protection = libc::PROT_READ | if may_write { libc::PROT_WRITE } else { 0 };
        // SAFETY: the range is the mapping's own.
        allocation.usable = unsafe { libc::mprotect(allocation.span.host as _, len, protection) } == 0;
        Ok(())
    }

    /// It waits for nothing, so work that is still queued finds the memory gone.
    pub fn unmap(&mut self, base: u64, len: usize) -> Result {
        self.mapped(base, len)?;
        self.free(base);
        Ok(())
    }
}
