//! Maps a file, checks it, and keeps the bytes as they were checked.
//!
//! A write to a mapped file would change the weights under a running worker, and truncating it would crash the worker. So
//! each mapping holds a read lease (`F_SETLEASE`). The system then holds up whoever opens the file for writing, while
//! the worker moves its weights to private memory at the same addresses.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::JoinHandle;
use std::time::{Duration, SystemTime};

use baton_hicache::huge_pages::{self, AlignedMap};

use crate::Key;
use crate::checksum::{self, Digest};

/// The system holds a writer up for 45 s by default.
const LEASE_POLL_INTERVAL: Duration = Duration::from_millis(500);
/// Smaller weights are not slowed by small pages.
const MIN_HUGE_BYTES: usize = 32 << 20;
/// Not every C library names it.
const F_SETSIG: libc::c_int = 10;

/// Checked weights. Their address starts a page.
pub struct Weights {
    contents: Arc<Contents>,
    /// The thread that watches the lease, which ends when the sender is dropped. Or why the memory is private.
    watcher: Result<(mpsc::Sender<()>, JoinHandle<()>), String>,
}

struct Contents {
    map: AlignedMap,
    key: Key,
    digest: Digest,
}

impl Weights {
    /// Weights of at most `spare_memory` bytes are copied if the file's own pages would be slower.
    pub(crate) fn load(file: &File, key: Key, spare_memory: u64) -> io::Result<Self> {
        // A broken lease raises a signal. This one is ignored by default.
        let lease = fcntl(file, F_SETSIG, libc::SIGURG).and_then(|_| fcntl(file, libc::F_SETLEASE, libc::F_RDLCK));
        let (metadata, mut digest) = (file.metadata()?, Digest::default());
        let len = (metadata.len() as usize).saturating_sub(digest.len());
        if len == 0 {
            return Err(checksum::damaged());
        }
        file.read_exact_at(&mut digest, len as u64)?;
        let private = |why| Ok(Self { contents: Contents::copy(file, len, key, digest)?.into(), watcher: Err(why) });
        if let Err(error) = lease {
            return private(format!("the file cannot be guarded against writes: {error}"));
        }
        let map = map_file(file, len)?;
        let prefers_huge_pages = len >= MIN_HUGE_BYTES && len as u64 <= spare_memory && huge_pages::are_enabled();
        if prefers_huge_pages && map.has_huge_file_pages() == Some(false) {
            drop(map);
            return private("this file system has no huge pages, and there is memory to spare".into());
        }
        let contents = Arc::new(Contents { map, key, digest }.verified()?);
        let (watched, file, modified) = (Arc::clone(&contents), file.try_clone()?, metadata.modified()?);
        let (stop, stopped) = mpsc::channel();
        let watch = move || watched.watch(&file, modified, &stopped);
        let thread = std::thread::Builder::new().name("weight-lease".into()).spawn(watch)?;
        Ok(Self { contents, watcher: Ok((stop, thread)) })
    }

    /// Why they were loaded into private memory, unless they are the file's own pages.
    pub fn why_private(&self) -> Option<&str> {
        self.watcher.as_ref().err().map(String::as_str)
    }
}

impl AsRef<[u8]> for Weights {
    fn as_ref(&self) -> &[u8] {
        self.contents.bytes()
    }
}

impl Drop for Weights {
    fn drop(&mut self) {
        // Once the thread has ended, the file is closed and can be evicted.
        if let Ok((stop, thread)) = std::mem::replace(&mut self.watcher, Err(String::new())) {
            drop(stop);
            let _ = thread.join();
        }
    }
}

impl Contents {
    fn copy(file: &File, len: usize, key: Key, digest: Digest) -> io::Result<Self> {
        let map = AlignedMap::private(len)?;
        // SAFETY: the memory is new, and of this size.
        file.read_exact_at(unsafe { std::slice::from_raw_parts_mut(map.base(), len) }, 0)?;
        Self { map, key, digest }.verified()
    }

    fn verified(self) -> io::Result<Self> {
        checksum::verify(self.bytes(), self.key, self.digest).map(|()| self)
    }

    fn bytes(&self) -> &[u8] {
        // SAFETY: the memory is private, or is that of a file which the lease keeps from changing.
        unsafe { std::slice::from_raw_parts(self.map.base(), self.map.bytes()) }
    }

    /// Returns when `stop` closes, or once the weights have been moved out of a writer's way.
    fn watch(&self, file: &File, modified: SystemTime, stop: &mpsc::Receiver<()>) {
        while stop.recv_timeout(LEASE_POLL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
            if fcntl(file, libc::F_GETLEASE, 0).is_ok_and(|lease| lease == libc::F_RDLCK) {
                continue;
            }
            // The writer has had its way if this process was frozen for as long as the system waits.
            let is_unchanged = file.metadata().and_then(|now| now.modified()).is_ok_and(|now| now == modified);
            assert!(is_unchanged, "the file of the packed weights has been written to");
            let copy = Self::copy(file, self.map.bytes(), self.key, self.digest);
            // SAFETY: the copy has the same digest.
            let moved = copy.and_then(|copy| unsafe { self.map.replace_with(copy.map) });
            moved.unwrap_or_else(|error| {
                panic!("the packed weights cannot be saved from a write to their file: {error}")
            });
            tracing::warn!(
                "another process is writing to the file of the packed weights, so they are now a private copy"
            );
            break;
        }
        let _ = fcntl(file, libc::F_SETLEASE, libc::F_UNLCK);
        let _ = file.unlock();
    }
}

fn map_file(file: &File, len: usize) -> io::Result<AlignedMap> {
    let map = AlignedMap::of_file(file.as_fd(), len, false)?;
    map.read_in()?;
    (0..len / huge_pages::HUGE_PAGE_BYTES).for_each(|index| map.collapse(index));
    // Locked pages are never dropped and read again, which would be slow and unchecked. `ulimit -l` may forbid it.
    // SAFETY: the range is the mapping's.
    unsafe { libc::mlock(map.base().cast(), len) };
    Ok(map)
}

fn fcntl(file: &File, command: libc::c_int, argument: libc::c_int) -> io::Result<libc::c_int> {
    // SAFETY: none of the commands used here takes a pointer.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, argument) } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result),
    }
}
