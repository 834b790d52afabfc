//! A ring buffer of bytes in shared memory, from one process to another.
//!
//! The memory is a file with no name (a memfd), which the reader opens through the writer's descriptor. It is freed
//! when both processes have ended, however they end.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::{io, process, ptr};

use memmap2::MmapRaw;

use crate::cpu::memory::CachePadded;

/// Small enough to stay in the L2 cache. A longer message passes through in pieces.
const CAPACITY: usize = 256 << 10;
const FILE_BYTES: usize = size_of::<Header>() + CAPACITY;

/// How another process finds a ring: a process id, a descriptor, and the random part of the file's name.
pub type RingHandle = [u64; 3];

/// Each field has its own cache lines.
#[repr(C)]
struct Header {
    /// The bytes written and read so far.
    written: CachePadded<AtomicUsize>,
    read: CachePadded<AtomicUsize>,
    writer_sleeps: CachePadded<AtomicBool>,
}

/// One end of a ring: the one that created it writes, and the one that opened it reads.
pub struct ShmRing {
    map: MmapRaw,
}

impl ShmRing {
    /// Creates the writer's end. The handle is valid while the file is open.
    pub fn create() -> io::Result<(Self, File, RingHandle)> {
        let nonce = getrandom::u64().map_err(|error| io::Error::other(error.to_string()))?;
        let file = unnamed_file(&label(nonce))?;
        file.set_len(FILE_BYTES as u64)?;
        let handle = [process::id().into(), file.as_raw_fd() as u64, nonce];
        Ok((Self { map: MmapRaw::map_raw(&file)? }, file, handle))
    }

    /// Opens the reader's end. It fails if the handle comes from another host, container or user.
    pub fn open([process, descriptor, nonce]: RingHandle) -> io::Result<Self> {
        let path = format!("/proc/{process}/fd/{descriptor}");
        // Elsewhere the same numbers may be those of any file, which must not even be opened.
        if !fs::read_link(&path)?.to_string_lossy().contains(&label(nonce)) {
            return Err(io::ErrorKind::NotFound.into());
        }
        let map = MmapRaw::map_raw(&File::options().read(true).write(true).open(path)?)?;
        if map.len() == FILE_BYTES { Ok(Self { map }) } else { Err(io::ErrorKind::InvalidData.into()) }
    }

    /// Set while the writer's process is waiting for the reader's, to send or to receive.
    pub fn writer_sleeps(&self) -> &AtomicBool {
        &self.header().writer_sleeps.0
    }

    /// Appends as much of `bytes` as fits before the end of the memory, and says how much that was.
    pub fn write(&mut self, bytes: &[u8]) -> usize {
        let Header { written: CachePadded(written), read: CachePadded(read), .. } = self.header();
        let position = written.load(SeqCst);
        let free = CAPACITY.saturating_sub(position.wrapping_sub(read.load(SeqCst)));
        let (start, len) = self.run(position, free.min(bytes.len()));
        if len > 0 {
            // SAFETY: the run is inside the mapping, and the reader leaves it alone until `written` has passed it.
            unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), start, len) };
            written.store(position.wrapping_add(len), SeqCst);
        }
        len
    }

    /// Fills the start of `bytes` with what has been written, and says how much that was.
    pub fn read(&mut self, bytes: &mut [u8]) -> usize {
        let Header { written: CachePadded(written), read: CachePadded(read), .. } = self.header();
        let position = read.load(SeqCst);
        let (start, len) = self.run(position, written.load(SeqCst).wrapping_sub(position).min(bytes.len()));
        if len > 0 {
            // SAFETY: the run is inside the mapping, and the writer leaves it alone until `read` has passed it.
            unsafe { ptr::copy_nonoverlapping(start, bytes.as_mut_ptr(), len) };
            read.store(position.wrapping_add(len), SeqCst);
        }
        len
    }

    fn header(&self) -> &Header {
        // SAFETY: the mapping starts with a header, aligned to a page. It is all atomics, and starts as zeros.
        unsafe { &*self.map.as_ptr().cast() }
    }

    /// Where byte `position` of the queue is, and how many of `len` bytes lie between there and the end.
    fn run(&self, position: usize, len: usize) -> (*mut u8, usize) {
        let offset = position % CAPACITY;
        (self.map.as_mut_ptr().wrapping_add(size_of::<Header>() + offset), len.min(CAPACITY - offset))
    }
}

fn label(nonce: u64) -> String {
    format!("baton-ring-{nonce:016x}")
}

#[cfg(target_os = "linux")]
fn unnamed_file(label: &str) -> io::Result<File> {
    let label = std::ffi::CString::new(label)?;
    // SAFETY: the label ends with a zero.
    match unsafe { libc::memfd_create(label.as_ptr(), libc::MFD_CLOEXEC) } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor is new, so nothing else owns it.
        descriptor => Ok(unsafe { std::os::fd::FromRawFd::from_raw_fd(descriptor) }),
    }
}

#[cfg(not(target_os = "linux"))]
fn unnamed_file(_label: &str) -> io::Result<File> {
    Err(io::ErrorKind::Unsupported.into())
}
