//! Every allocation that the device can reach, by address.
//!
//! Device addresses are not host addresses, so the host cannot read through one. They are never reused, even by
//! another GPU, and lie far apart, so a stale or overrun pointer never lands in another allocation.

mod shared;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};

pub use self::shared::GRANULARITY;
use self::shared::{Physical, VirtualMemory};
use crate::fault::{Result, ensure, fault};

/// Repeated, this byte is NaN in every float format and -1 in every signed integer.
pub const POISON: u8 = 0xff;
const FIRST_ADDRESS: u64 = 1 << 56;
const SPACING: u64 = 1 << 36;
/// CUDA promises this alignment and no more.
const ALIGNMENT: u64 = 256;
const POISON_FILE_BYTES: usize = 4 << 20;

static POISON_FILE: LazyLock<File> = LazyLock::new(|| {
    // SAFETY: the name is a C string.
    let descriptor = unsafe { libc::memfd_create(c"poison".as_ptr(), libc::MFD_CLOEXEC) };
    assert!(descriptor >= 0, "memfd_create: {}", std::io::Error::last_os_error());
    // SAFETY: the descriptor is open, and nothing else owns it.
    let mut file = unsafe { File::from_raw_fd(descriptor) };
    file.write_all(&vec![POISON; POISON_FILE_BYTES]).expect("a few MiB fit in memory");
    file
});

/// Private mappings of one file of poison, end to end: a page costs nothing until it is written.
struct Mapping {
    start: usize,
    len: usize,
}

impl Mapping {
    fn new(len: usize) -> Result<Self> {
        let map = |at: usize, len, flags, descriptor| {
            let flags = flags | libc::MAP_PRIVATE | libc::MAP_NORESERVE;
            // SAFETY: the kernel chooses the address, or it lies within the range that this function reserved.
            let start = unsafe { libc::mmap(at as _, len, libc::PROT_READ | libc::PROT_WRITE, flags, descriptor, 0) };
            ensure!(start != libc::MAP_FAILED, OutOfMemory, "mmap: {}", std::io::Error::last_os_error());
            Ok(start as usize)
        };
        let mapping = Self { start: map(0, len, libc::MAP_ANONYMOUS, -1)?, len };
        for offset in (0..len).step_by(POISON_FILE_BYTES) {
            map(mapping.start + offset, POISON_FILE_BYTES.min(len - offset), libc::MAP_FIXED, POISON_FILE.as_raw_fd())?;
        }
        Ok(mapping)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping's own, and no span of it outlives the device's lock.
        unsafe { libc::munmap(self.start as _, self.len) };
    }
}

/// The start of a range that has never been used, and is far from any other.
fn new_addresses(len: usize) -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(FIRST_ADDRESS);
    NEXT.fetch_add((len as u64).next_multiple_of(SPACING) + SPACING, Ordering::Relaxed)
}

/// An allocation's addresses and the host bytes behind them.
#[derive(Clone, Copy, Default)]
pub struct Span {
    base: u64,
    len: u64,
    host: usize,
}

impl Span {
    #[inline(always)]
    pub fn locate(&self, address: u64, len: u64) -> Option<*mut u8> {
        let offset = address.wrapping_sub(self.base);
        (offset < self.len && len <= self.len - offset).then(|| (self.host + offset as usize) as *mut u8)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Device,
    Pinned,
    /// The caller's own memory, pinned in place.
    Registered,
    /// Physical memory that `cuMemMap` has put at a reserved address.
    Mapped,
}

struct Allocation {
    span: Span,
    kind: Kind,
    /// False until the stream reaches a stream-ordered allocation, or until a mapping's access is set.
    usable: bool,
    /// Whether it counts against the device's size, as it does until its free is requested.
    charged: bool,
    _mapping: Option<Mapping>,
    physical: Option<Arc<Physical>>,
}

#[derive(Default)]
pub struct Memory {
    live: BTreeMap<u64, Allocation>,
    /// The lengths of freed allocations, by base address, to report a use after free.
    freed: BTreeMap<u64, u64>,
    used: usize,
    shared: VirtualMemory,
}

impl Memory {
    pub fn total() -> usize {
        static TOTAL: LazyLock<usize> = LazyLock::new(|| match std::env::var("BATON_SIM_MEMORY_MIB") {
            Ok(text) => text.parse::<usize>().expect("BATON_SIM_MEMORY_MIB is a whole number of MiB") << 20,
            Err(_) => 1 << 30,
        });
        *TOTAL
    }

    pub fn available(&self) -> usize {
        Self::total() - self.used - self.shared.used()
    }

    pub fn allocate(&mut self, len: usize, usable: bool) -> Result<u64> {
        ensure!(len > 0, InvalidValue, "an allocation of no bytes");
        ensure!(len <= self.available(), OutOfMemory, "{len} bytes were asked for and {} are free", self.available());
        let mapping = Mapping::new(len)?;
        let base = new_addresses(len) + ALIGNMENT;
        let span = Span { base, len: len as u64, host: mapping.start };
        self.used += len;
        let allocation =
            Allocation { span, kind: Kind::Device, usable, charged: true, _mapping: Some(mapping), physical: None };
        self.live.insert(span.base, allocation);
        Ok(span.base)
    }

    /// Pins `len` bytes of host memory: the caller's at `existing`, or else new ones.
    pub fn pin(&mut self, existing: Option<u64>, len: usize) -> Result<u64> {
        ensure!(len > 0, InvalidValue, "an allocation of no bytes");
        let (base, kind, mapping) = match existing {
            Some(base) => (base, Kind::Registered, None),
            None => Mapping::new(len).map(|mapping| (mapping.start as u64, Kind::Pinned, Some(mapping)))?,
        };
        let span = Span { base, len: len as u64, host: base as usize };
        let overlaps = self.below(base + span.len - 1).is_some_and(|other| other.span.base + other.span.len > base);
        ensure!(!overlaps, InvalidValue, "host memory at {base:#x} is pinned already");
        self.live
            .insert(base, Allocation { span, kind, usable: true, charged: false, _mapping: mapping, physical: None });
        Ok(base)
    }

    pub fn make_usable(&mut self, base: u64) {
        self.live.entry(base).and_modify(|allocation| allocation.usable = true);
    }

    /// Checks a request to free, and returns the bytes to the budget. They stay reachable until [`Self::free`].
    pub fn retire(&mut self, base: u64, kind: Kind) -> Result {
        match self.live.get_mut(&base) {
            Some(allocation) if allocation.kind == kind && allocation.charged == (kind == Kind::Device) => {
                if std::mem::take(&mut allocation.charged) {
                    self.used -= allocation.span.len as usize;
                }
                Ok(())
            }
            _ => Err(fault!(InvalidValue, "{base:#x} is not the start of a live {kind:?} allocation")),
        }
    }

    pub fn free(&mut self, base: u64) {
        if let Some(allocation) = self.live.remove(&base) {
            self.freed.insert(base, allocation.span.len);
        }
    }

    pub fn free_all(&mut self) {
        self.live.clear();
        (self.used, self.shared) = Default::default();
    }

    fn below(&self, address: u64) -> Option<&Allocation> {
        self.live.range(..=address).next_back().map(|(_, allocation)| allocation)
    }

    /// Whether the address belongs to the device or to pinned memory, rather than to pageable memory.
    pub fn reaches(&self, address: u64) -> bool {
        address >= FIRST_ADDRESS || self.below(address).is_some_and(|near| near.span.locate(address, 1).is_some())
    }

    fn holding(&self, address: u64, len: u64) -> Result<&Allocation> {
        let near = self.below(address);
        if let Some(allocation) = near.filter(|near| near.span.locate(address, len).is_some()) {
            return Ok(allocation);
        }
        let freed = self.freed.range(..=address).next_back().is_some_and(|(base, len)| address - base < *len);
        let place = match near.map(|near| near.span) {
            _ if freed => "in memory that was freed".to_owned(),
            Some(span) if address - span.base < span.len + SPACING / 2 => {
                format!("out of bounds, at offset {} of an allocation of {}", address - span.base, span.len)
            }
            _ => "out of bounds of every allocation".to_owned(),
        };
        Err(fault!(IllegalAddress, "{len} bytes at {address:#x} are {place}"))
    }

    /// The check that the driver makes when work is submitted, whose failure is not sticky.
    pub fn check(&self, address: u64, len: usize) -> Result {
        self.holding(address, len as u64).map(drop).map_err(|fault| fault!(InvalidValue, "{}", fault.cause))
    }

    /// As much of the allocation around this range as running work may touch.
    pub fn span(&self, address: u64, len: u64) -> Result<Span> {
        let allocation = self.holding(address, len)?;
        ensure!(
            allocation.usable,
            IllegalAddress,
            "{address:#x} is used before the stream that allocates it has done so, or before its access is set"
        );
        Ok(allocation
            .physical
            .as_ref()
            .map_or(allocation.span, |physical| physical.touch(allocation.span, address, len)))
    }

    /// A pointer to `len` bytes, valid until the next free.
    pub fn locate(&self, address: u64, len: usize) -> Result<*mut u8> {
        let span = self.span(address, len as u64)?;
        Ok((span.host + (address - span.base) as usize) as *mut u8)
    }

    pub fn bytes(&self, address: u64, len: usize) -> Result<&[u8]> {
        // SAFETY: the range lies within a live allocation, which the borrow of `self` keeps alive and unwritten.
        self.locate(address, len).map(|start| unsafe { std::slice::from_raw_parts(start, len) })
    }

    pub fn bytes_mut(&mut self, address: u64, len: usize) -> Result<&mut [u8]> {
        // SAFETY: the range lies within a live allocation, which the borrow of `self` keeps alive and unshared.
        self.locate(address, len).map(|start| unsafe { std::slice::from_raw_parts_mut(start, len) })
    }
}
