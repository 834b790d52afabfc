//! The core table: a small file that all of one user's ranks on a host map, with a slot for each rank's lease.

use std::fs::{self, File, OpenOptions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;
use std::{io, mem, ptr};

use super::LEASE;
use super::division::Demand;

const SLOTS: usize = 1023;
/// The flags of a demand lie above its number of threads.
const IS_FIXED: u64 = 1 << 16;
const SAMPLES: u64 = 1 << 17;

/// The file's contents. It starts as zeros, and any bytes are valid. Another layout needs another [`default_path`].
#[repr(C)]
struct Contents {
    /// No slot from this one on has ever been taken.
    used: AtomicU64,
    slots: [Slot; SLOTS],
}

#[repr(C, align(64))]
struct Slot {
    /// When the lease ends, in microseconds of [`now`].
    until: AtomicU64,
    demand: AtomicU64,
    core_set: AtomicU64,
}

/// One rank's view of the table.
pub struct CoreTable {
    path: PathBuf,
    /// It holds the lock on the slot, which the system releases however the process ends.
    file: File,
    contents: &'static Contents,
    slot: usize,
    core_set: u64,
}

impl CoreTable {
    /// Takes a free slot, in a table that it creates if need be. Only ranks with the same `core_set` see each other.
    pub fn join(path: PathBuf, core_set: u64) -> io::Result<Self> {
        let mut options = OpenOptions::new();
        let file =
            options.read(true).write(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW).open(&path)?;
        let metadata = file.metadata()?;
        if metadata.uid() != user() || metadata.mode() & 0o077 != 0 {
            return Err(io::Error::other("it is not private to this user"));
        }
        if !metadata.is_file() || ![0, size_of::<Contents>() as u64].contains(&metadata.len()) {
            return Err(io::Error::other("it is not a table of cores"));
        }
        let slot = lock_free_slot(&file)?;
        let contents = map(&file)?;
        contents.used.fetch_max(slot as u64 + 1, Relaxed);
        Ok(Self { path, file, contents, slot, core_set })
    }

    /// A rank that starts after the file was removed makes a new one. systemd removes it when its user logs out.
    pub fn rejoin_if_removed(&mut self) {
        if self.file.metadata().is_ok_and(|metadata| metadata.nlink() == 0)
            && let Ok(table) = Self::join(self.path.clone(), self.core_set)
        {
            *self = table;
        }
    }

    pub fn slot(&self) -> usize {
        self.slot
    }

    /// Sets this rank's lease.
    pub fn hold(&self, Demand { threads, is_fixed, samples }: Demand, until: Duration) {
        let slot = &self.contents.slots[self.slot];
        slot.core_set.store(self.core_set, Relaxed);
        slot.demand.store(threads as u64 | (u64::from(is_fixed) * IS_FIXED) | (u64::from(samples) * SAMPLES), Relaxed);
        slot.until.store(until.as_micros() as u64, Release);
    }

    /// The slots and demands of the other ranks that hold a lease on the same cores.
    pub fn others(&self, now: Duration) -> impl Iterator<Item = (usize, Demand)> + Clone {
        // A lease that ends much later than a new one would is from an earlier boot.
        let current = now.as_micros() as u64 + 1..(now + 2 * LEASE).as_micros() as u64;
        let slots = self.contents.slots.iter().enumerate().take(self.contents.used.load(Relaxed) as usize);
        slots.filter_map(move |(index, slot)| {
            let is_busy = index != self.slot && current.contains(&slot.until.load(Acquire));
            (is_busy && slot.core_set.load(Relaxed) == self.core_set).then(|| {
                let word = slot.demand.load(Relaxed);
                let threads = (word % IS_FIXED) as usize;
                (index, Demand { threads, is_fixed: word & IS_FIXED != 0, samples: word & SAMPLES != 0 })
            })
        })
    }
}

impl Drop for CoreTable {
    fn drop(&mut self) {
        // SAFETY: it is the mapping that `map` made, and no borrow of it outlives this table.
        unsafe { libc::munmap(ptr::from_ref(self.contents).cast_mut().cast(), size_of::<Contents>()) };
    }
}

pub fn default_path() -> PathBuf {
    format!("/dev/shm/baton-cores-v1-{}", user()).into()
}

/// Names the `cores` that this process may use: its CPUs, and its cgroup too if a quota allows fewer than those.
pub fn core_set(cores: usize) -> u64 {
    let mut hasher = DefaultHasher::new();
    // SAFETY: a set is plain bits, and the size is its own. If the call fails, the set stays empty.
    let cpus: Vec<_> = unsafe {
        let mut set = mem::zeroed();
        libc::sched_getaffinity(0, size_of::<libc::cpu_set_t>(), &mut set);
        (0..libc::CPU_SETSIZE as usize).filter(|&cpu| libc::CPU_ISSET(cpu, &set)).collect()
    };
    cpus.hash(&mut hasher);
    if cores < cpus.len() {
        // A cgroup's path is relative to its namespace, so two containers can have the same.
        (fs::read("/proc/self/cgroup").ok(), fs::read_link("/proc/self/ns/cgroup").ok()).hash(&mut hasher);
    }
    hasher.finish()
}

/// The time on a clock that all processes of a host share. An `Instant` cannot be passed between them.
pub fn now() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a local.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

fn user() -> u32 {
    // SAFETY: it takes nothing, and cannot fail.
    unsafe { libc::geteuid() }
}

/// A slot is taken while the byte of the file that has its number is locked.
fn lock_free_slot(file: &File) -> io::Result<usize> {
    for slot in 0..SLOTS {
        let (l_type, l_whence) = (libc::F_WRLCK as _, libc::SEEK_SET as _);
        let lock = libc::flock { l_type, l_whence, l_start: slot as _, l_len: 1, l_pid: 0 };
        // SAFETY: the pointer is to a local.
        if unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &lock) } == 0 {
            return Ok(slot);
        }
        let error = io::Error::last_os_error();
        if error.kind() != io::ErrorKind::WouldBlock {
            return Err(error);
        }
    }
    Err(io::Error::other(format!("all of its {SLOTS} slots are taken")))
}

/// The caller unmaps it.
fn map(file: &File) -> io::Result<&'static Contents> {
    let (descriptor, bytes) = (file.as_raw_fd(), size_of::<Contents>());
    // SAFETY: no pointer is passed. The file has its blocks before it is mapped, so a full file system causes no fault.
    unsafe {
        if let code @ 1.. = libc::posix_fallocate(descriptor, 0, bytes as _) {
            return Err(io::Error::from_raw_os_error(code));
        }
        let start =
            libc::mmap(ptr::null_mut(), bytes, libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED, descriptor, 0);
        if start == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(&*start.cast()) }
    }
}
