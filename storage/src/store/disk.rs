//! The free space that a storage folder leaves on its disk, whatever its cap.

use std::io;
use std::path::Path;

/// One part in this many of a disk stays free, up to [`MAX_RESERVED_BYTES`].
const RESERVED_SHARE: u64 = 20;
const MAX_RESERVED_BYTES: u64 = 1 << 30;

/// A file system's size, and how much of it an unprivileged process may still fill.
#[derive(Clone, Copy)]
pub(super) struct Disk {
    pub total_bytes: u64,
    pub free_bytes: u64,
}

impl Disk {
    pub fn under(path: &Path) -> io::Result<Self> {
        let stat = rustix::fs::statvfs(path)?;
        let [total_bytes, free_bytes] = [stat.f_blocks, stat.f_bavail].map(|count| count.saturating_mul(stat.f_frsize));
        Ok(Self { total_bytes, free_bytes })
    }

    /// What must be freed before `bytes` more are written. A file system that reports no size lacks nothing.
    pub fn shortfall(self, bytes: u64) -> u64 {
        let reserved = (self.total_bytes / RESERVED_SHARE).min(MAX_RESERVED_BYTES);
        if self.total_bytes == 0 { 0 } else { (reserved + bytes).saturating_sub(self.free_bytes) }
    }
}
