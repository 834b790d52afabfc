//! The folder, and the `flock`s by which processes agree on it. The system drops the locks of a process that dies.
//!
//! | Lock on | Means |
//! |---|---|
//! | The folder | Its holder is opening, creating, renaming or removing files |
//! | `KEY.partial` | Its holder is writing it. The file has its full size from the start, so it counts against the limit |
//! | `KEY.weights`, shared | Its holders have it mapped, so removing it would free nothing |

use std::fs::{self, DirBuilder, File, FileTimes, Metadata, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Instant, SystemTime};

use bytesize::ByteSize;
use rustix::fs::FallocateFlags;
use rustix::io::Errno;

use crate::{Key, PATIENCE, POLL_INTERVAL, WeightCache, own_user};

pub const WHOLE: &str = "weights";
const PARTIAL: &str = "partial";

/// The folder, locked.
pub struct Folder<'a> {
    cache: &'a WeightCache,
    lock: File,
}

/// A file that is being written. Dropping it removes the file.
pub struct Partial {
    /// `None` once it has been renamed.
    path: Option<PathBuf>,
    pub file: File,
}

impl Drop for Partial {
    fn drop(&mut self) {
        self.path.iter().for_each(|path| _ = fs::remove_file(path));
        let _ = self.file.unlock();
    }
}

impl<'a> Folder<'a> {
    pub fn lock(cache: &'a WeightCache) -> io::Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(&cache.folder)?;
        let (lock, began) = (File::open(&cache.folder)?, Instant::now());
        while !is_granted(lock.try_lock())? {
            if began.elapsed() > PATIENCE {
                return Err(io::Error::other("another process keeps the folder locked"));
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        Ok(Self { cache, lock })
    }

    /// Opens the whole file of `key`, if there is one, and marks it as in use. Anything else of that name is removed:
    /// what another user can write is not to be trusted, and what they can read is not private.
    pub fn open(&self, key: Key) -> io::Result<Option<File>> {
        let path = self.cache.path(key);
        let file = match open_for_reading(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            opened => opened.ok().filter(|file| file.metadata().is_ok_and(|it| is_own(&it) && it.mode() & 0o077 == 0)),
        };
        let Some(file) = file else { return fs::remove_file(path).map(|()| None) };
        file.try_lock_shared()?;
        // This fails on a read-only disk, from which nothing is evicted either.
        let _ = file.set_times(FileTimes::new().set_accessed(SystemTime::now()));
        Ok(Some(file))
    }

    /// Removes `file`, unless another worker has already done so.
    pub fn discard(&self, key: Key, file: &File) -> io::Result<()> {
        let (path, inode) = (self.cache.path(key), file.metadata()?.ino());
        if fs::symlink_metadata(&path).is_ok_and(|named| named.ino() == inode) { fs::remove_file(path) } else { Ok(()) }
    }

    /// Removes the file of `key`, if there is one that nobody has mapped.
    pub fn remove_if_idle(&self, key: Key) -> io::Result<()> {
        let path = self.cache.path(key);
        if open_for_reading(&path).is_ok_and(|file| !is_locked(&file)) { fs::remove_file(path) } else { Ok(()) }
    }

    /// Whether a live worker is writing the file of `key`. It is an error if that worker has stalled.
    pub fn is_being_written(&self, key: Key) -> io::Result<bool> {
        let Ok(file) = open_for_reading(&self.partial_path(key)) else { return Ok(false) };
        if !is_locked(&file) {
            return Ok(false);
        }
        if file.metadata()?.modified()?.elapsed().is_ok_and(|idle| idle > PATIENCE) {
            return Err(io::Error::other("the worker that is packing the same weights has stalled"));
        }
        Ok(true)
    }

    /// Makes room for `bytes`, and takes them for the file of `key`.
    pub fn create(&self, key: Key, bytes: u64) -> io::Result<Partial> {
        let disk = rustix::fs::fstatvfs(&self.lock)?;
        self.make_room(bytes, Some(disk.f_bavail * disk.f_frsize))?;
        let path = self.partial_path(key);
        let file = File::options().write(true).create_new(true).mode(0o400).open(&path)?;
        let partial = Partial { path: Some(path), file };
        partial.file.try_lock()?;
        match rustix::fs::fallocate(&partial.file, FallocateFlags::empty(), 0, bytes.max(1)) {
            Err(Errno::OPNOTSUPP) => partial.file.set_len(bytes)?,
            reserved => reserved?,
        }
        Ok(partial)
    }

    /// Gives a finished file its name, and opens it.
    pub fn publish(&self, key: Key, mut partial: Partial) -> io::Result<File> {
        // It may be a little larger than the room that it took.
        self.make_room(0, None)?;
        fs::rename(self.partial_path(key), self.cache.path(key))?;
        partial.path = None;
        drop(partial);
        self.open(key)?.ok_or_else(|| io::Error::other("this file system does not keep files private"))
    }

    /// Evicts until `bytes` more are within the limit, and take at most half of the disk's `free` space. If that cannot
    /// be, it removes only what dead writers have left.
    fn make_room(&self, bytes: u64, free: Option<u64>) -> io::Result<()> {
        let (mut idle, mut used, mut free) = (Vec::new(), 0, free.unwrap_or(u64::MAX));
        for (path, metadata) in list(&self.cache.folder)? {
            let is_idle = !open_for_reading(&path).is_ok_and(|file| is_locked(&file));
            if is_idle && path.extension().is_some_and(|extension| extension == PARTIAL) {
                fs::remove_file(path)?;
                free = free.saturating_add(metadata.len());
            } else {
                used += metadata.len();
                idle.extend(is_idle.then_some((metadata.accessed()?, metadata.len(), path)));
            }
        }
        let (evictable, limit) = (idle.iter().map(|&(_, len, _)| len).sum::<u64>(), self.cache.limit);
        let (over_limit, over_disk) = ((used + bytes).saturating_sub(limit), (2 * bytes).saturating_sub(free));
        if over_limit > evictable {
            let (needed, limit) = (ByteSize(used - evictable + bytes), ByteSize(limit));
            return Err(io::Error::other(format!("the weights in use need {needed}, and its limit is {limit}")));
        } else if over_disk > evictable {
            let (bytes, free) = (ByteSize(bytes), ByteSize(free + evictable));
            return Err(io::Error::other(format!("{bytes} would be over half of the {free} that its disk has free")));
        }
        idle.sort();
        let mut excess = over_limit.max(over_disk);
        for (_, len, path) in idle {
            if excess > 0 {
                fs::remove_file(path)?;
                excess = excess.saturating_sub(len);
            }
        }
        Ok(())
    }

    fn partial_path(&self, key: Key) -> PathBuf {
        self.cache.path(key).with_extension(PARTIAL)
    }
}

impl Drop for Folder<'_> {
    fn drop(&mut self) {
        // Closing is not enough while a child that has yet to `exec` has the descriptor too.
        let _ = self.lock.unlock();
    }
}

/// This user's whole and partial files. Nothing else in the folder is counted or touched.
pub fn list(folder: &Path) -> io::Result<Vec<(PathBuf, Metadata)>> {
    let is_ours = |name: &str| {
        name.split_once('.')
            .is_some_and(|(key, kind)| [WHOLE, PARTIAL].contains(&kind) && blake3::Hash::from_hex(key).is_ok())
    };
    let entries = fs::read_dir(folder)?.flatten().filter(|entry| entry.file_name().to_str().is_some_and(is_ours));
    Ok(entries.filter_map(|entry| Some((entry.path(), entry.metadata().ok().filter(is_own)?))).collect())
}

/// It follows no link, and does not wait for the other end of a pipe.
fn open_for_reading(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)
}

fn is_own(metadata: &Metadata) -> bool {
    metadata.is_file() && metadata.uid() == own_user()
}

fn is_locked(file: &File) -> bool {
    file.try_lock().is_err() || file.unlock().is_err()
}

fn is_granted(attempt: Result<(), TryLockError>) -> io::Result<bool> {
    match attempt {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}
