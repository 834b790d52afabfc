//! In a grammar's process: measures each job, and pauses it after every slice of processor time.
//!
//! The pause is a signal handler. It makes only system calls, so it may interrupt anything, the allocator included.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicU64};

use super::wire::{Report, Status};

const SLICE_NANOS: libc::c_long = 4_000_000;

// State for the signal handler. The process has one running thread, and one `Meter` at a time.
static SOCKET: AtomicI32 = AtomicI32::new(-1);
static STATM: AtomicI32 = AtomicI32::new(-1);
static FIRST_BYTES: AtomicU64 = AtomicU64::new(0);
static BEGAN_MICROS: AtomicU64 = AtomicU64::new(0);

/// A process's end of its socket.
pub(super) struct Meter {
    socket: UnixStream,
    timer: libc::timer_t,
    _statm: File,
}

impl Meter {
    /// Sets up a process that has just been forked, and tells the worker that it is ready.
    pub fn new(mut socket: UnixStream) -> io::Result<Self> {
        let (statm, mut timer) = (File::open("/proc/self/statm")?, null_mut());
        SOCKET.store(socket.as_raw_fd(), Relaxed);
        STATM.store(statm.as_raw_fd(), Relaxed);
        FIRST_BYTES.store(private_bytes(statm.as_raw_fd()), Relaxed);
        // SAFETY: the handler is async-signal-safe, and `timer` is a local. A timer with no event raises SIGALRM.
        unsafe {
            libc::signal(libc::SIGALRM, pause as extern "C" fn(libc::c_int) as libc::sighandler_t);
            if libc::timer_create(libc::CLOCK_PROCESS_CPUTIME_ID, null_mut(), &mut timer) != 0 {
                return Err(io::Error::last_os_error());
            }
        }
        socket.write_all(&unmeasured(Status::Done, 0).encode())?;
        Ok(Self { socket, timer, _statm: statm })
    }

    /// Waits for a job, does it in slices, and sends the outcome. Gives what `work` made beside its reply.
    pub fn serve<T>(&mut self, work: impl FnOnce(Vec<u8>) -> Result<(T, Vec<u8>), String>) -> io::Result<T> {
        let job = read_job(&mut self.socket)?;
        BEGAN_MICROS.store(processor_micros(), Relaxed);
        self.pause_every(SLICE_NANOS);
        let outcome = work(job);
        self.pause_every(0);
        reply(&mut self.socket, outcome, usage)
    }

    pub fn into_socket(self) -> UnixStream {
        self.socket
    }

    /// Sets the length of a slice. 0 turns pausing off.
    fn pause_every(&self, nanos: libc::c_long) {
        let slice = libc::timespec { tv_sec: 0, tv_nsec: nanos };
        // SAFETY: the timer is this process's, and the setting is a local.
        unsafe {
            libc::timer_settime(self.timer, 0, &libc::itimerspec { it_interval: slice, it_value: slice }, null_mut())
        };
    }
}

/// The same as [`Meter::serve`] for a job that no client chose, which is not measured.
pub(super) fn serve_unmetered<T>(
    socket: &mut UnixStream,
    work: impl FnOnce(Vec<u8>) -> Result<T, String>,
) -> io::Result<T> {
    let outcome = work(read_job(socket)?).map(|made| (made, Vec::new()));
    reply(socket, outcome, unmeasured)
}

fn unmeasured(status: Status, bytes: u32) -> Report {
    Report { status, bytes, micros: 0, kibibytes: 0 }
}

fn read_job(socket: &mut UnixStream) -> io::Result<Vec<u8>> {
    // A process that sleeps in `read` is also woken when the worker takes its last reply. One that sleeps in `poll` is not.
    let mut readable = libc::pollfd { fd: socket.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    // SAFETY: it is given one local entry. If it fails, the read waits instead.
    unsafe { libc::poll(&mut readable, 1, -1) };
    let mut length = [0; size_of::<usize>()];
    socket.read_exact(&mut length)?;
    let mut job = vec![0; usize::from_ne_bytes(length)];
    socket.read_exact(&mut job).map(|()| job)
}

fn reply<T>(
    socket: &mut UnixStream,
    outcome: Result<(T, Vec<u8>), String>,
    report: fn(Status, u32) -> Report,
) -> io::Result<T> {
    let (status, bytes) = match &outcome {
        Ok((_, bytes)) => (Status::Done, &bytes[..]),
        Err(why) => (Status::Refused, why.as_bytes()),
    };
    socket.write_all(&[&report(status, bytes.len() as u32).encode(), bytes].concat())?;
    outcome.map(|(made, _)| made).map_err(io::Error::other)
}

extern "C" fn pause(_: libc::c_int) {
    let (socket, mut report) = (SOCKET.load(Relaxed), usage(Status::Paused, 0).encode());
    // SAFETY: the calls are async-signal-safe, and stay within `report`. One that fails ends the process, so the
    // interrupted code never sees its `errno`.
    unsafe {
        if libc::write(socket, report.as_ptr().cast(), report.len()) != report.len() as isize
            || libc::read(socket, report.as_mut_ptr().cast(), 1) != 1
        {
            libc::_exit(0);
        }
    }
}

fn usage(status: Status, bytes: u32) -> Report {
    let micros = processor_micros() - BEGAN_MICROS.load(Relaxed);
    Report { status, bytes, micros: micros as u32, kibibytes: (taken_bytes() >> 10) as u32 }
}

/// The memory that the process has taken since it was forked.
pub(super) fn taken_bytes() -> u64 {
    private_bytes(STATM.load(Relaxed)).saturating_sub(FIRST_BYTES.load(Relaxed))
}

pub(super) fn processor_micros() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes to a local.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    time.tv_sec as u64 * 1_000_000 + time.tv_nsec as u64 / 1000
}

/// The resident pages that no file backs: heap and stack.
fn private_bytes(statm: RawFd) -> u64 {
    let mut text = [0_u8; 128];
    // SAFETY: the read stays within `text`, and `sysconf` takes no pointer.
    let page = unsafe {
        libc::pread(statm, text.as_mut_ptr().cast(), text.len(), 0);
        libc::sysconf(libc::_SC_PAGESIZE)
    };
    let mut counts = text.split(|&byte| byte == b' ').skip(1).map(|digits| str::from_utf8(digits).ok()?.parse().ok());
    let [resident, shared]: [u64; 2] = [(); 2].map(|()| counts.next().flatten().unwrap_or(0));
    resident.saturating_sub(shared) * page as u64
}
