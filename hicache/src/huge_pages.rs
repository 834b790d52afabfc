//! Huge pages for mapped files. A step reads every weight and strides across KV pages, so small TLB entries are costly.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};

use memmap2::{MmapMut, MmapRaw};

/// The size of a huge page.
pub const HUGE_PAGE_BYTES: usize = 2 << 20;

/// Linux 6.1 added it, and not every C library names it.
const MADV_COLLAPSE: libc::c_int = 25;

/// Whether the system gives huge pages to private memory that asks for them.
pub fn are_enabled() -> bool {
    let setting = std::fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled");
    setting.is_ok_and(|setting| !setting.contains("[never]"))
}

/// Whether the kernel has the call behind [`AlignedMap::collapse`].
pub(crate) fn can_collapse() -> bool {
    // SAFETY: the range is empty, so the kernel only checks the advice.
    unsafe { libc::madvise(std::ptr::null_mut(), 0, MADV_COLLAPSE) == 0 }
}

/// A mapping that starts at a huge page. A file's huge pages can be mapped whole only at such an address.
pub struct AlignedMap {
    /// It owns the addresses, and unmaps whatever has been mapped over them.
    reserved: MmapRaw,
    len: usize,
}

impl AlignedMap {
    /// `len` zeros in private memory. The system backs a page only once it is used.
    pub fn private(len: usize) -> io::Result<Self> {
        let reserved = MmapMut::map_anon(len.checked_add(HUGE_PAGE_BYTES).ok_or(io::ErrorKind::OutOfMemory)?)?;
        let map = Self { reserved: reserved.into(), len };
        let _ = map.advise(0, len, libc::MADV_HUGEPAGE);
        Ok(map)
    }

    /// The first `len` bytes of `file`, shared with whoever else maps it.
    pub fn of_file(file: BorrowedFd<'_>, len: usize, is_writable: bool) -> io::Result<Self> {
        let map = Self::private(len)?;
        let protection = libc::PROT_READ | if is_writable { libc::PROT_WRITE } else { 0 };
        let flags = libc::MAP_SHARED | libc::MAP_FIXED;
        // SAFETY: it replaces only addresses that `map` owns, and that nothing has used.
        if unsafe { libc::mmap(map.base().cast(), len, protection, flags, file.as_raw_fd(), 0) } == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        let _ = map.advise(0, len, libc::MADV_HUGEPAGE);
        Ok(map)
    }

    /// Its first byte.
    pub fn base(&self) -> *mut u8 {
        self.reserved.as_mut_ptr().map_addr(|address| address.next_multiple_of(HUGE_PAGE_BYTES))
    }

    /// Its size in bytes.
    pub fn bytes(&self) -> usize {
        self.len
    }

    /// Has the system back `len` bytes from `offset` now, as if they were written. Linux before 5.14 refuses.
    pub(crate) fn populate(&self, offset: usize, len: usize) {
        let _ = self.advise(offset, len, libc::MADV_POPULATE_WRITE);
    }

    /// Reads all of a file in. It reports the errors that a first access would raise as `SIGBUS`.
    pub fn read_in(&self) -> io::Result<()> {
        match self.advise(0, self.len, libc::MADV_POPULATE_READ) {
            // Linux before 5.14 reads each page when it is used.
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(()),
            result => result,
        }
    }

    /// Makes the `index`th huge page of a file in memory (tmpfs or a memfd) huge, if the system can. Page faults give
    /// such a file only small pages by default. The huge page must have a small page already.
    pub fn collapse(&self, index: usize) {
        if (index + 1) * HUGE_PAGE_BYTES <= self.len {
            let _ = self.advise(index * HUGE_PAGE_BYTES, HUGE_PAGE_BYTES, MADV_COLLAPSE);
        }
    }

    /// Whether any of a file is mapped by huge pages, if the system says.
    pub fn has_huge_file_pages(&self) -> Option<bool> {
        let (maps, start) = (std::fs::read_to_string("/proc/self/smaps").ok()?, format!("\n{:x}-", self.base().addr()));
        let (fields, _) = maps.split_once(&start)?.1.split_once("VmFlags:")?;
        let mut sizes = fields.lines().filter_map(|line| line.split_once("PmdMapped:"));
        Some(sizes.any(|(_, size)| size.trim() != "0 kB"))
    }

    /// Moves the memory of `other`, which is as large, to these addresses. A thread that reads them meanwhile sees
    /// either the old bytes or the new.
    ///
    /// # Safety
    /// If anything refers to these bytes, `other` must have the same ones.
    pub unsafe fn replace_with(&self, other: Self) -> io::Result<()> {
        assert_eq!(self.len, other.len);
        let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
        // SAFETY: both ranges are owned here, and the caller answers for their contents.
        if unsafe { libc::mremap(other.base().cast(), self.len, self.len, flags, self.base()) } == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        // Another thread may have been given its addresses already, so it must not unmap them.
        std::mem::forget(other);
        Ok(())
    }

    /// `advice` must change no byte.
    fn advise(&self, offset: usize, len: usize, advice: libc::c_int) -> io::Result<()> {
        assert!(offset + len <= self.len);
        // SAFETY: the range is in the mapping.
        let failed = unsafe { libc::madvise(self.base().add(offset).cast(), len, advice) } != 0;
        if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
    }
}
