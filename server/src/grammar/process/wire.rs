//! What passes between a worker and a grammar's process. Both are the same program on the same machine.
//!
//! The worker sends a job (a length, then bytes), a byte that lets a paused process go on, or a byte with a socket, which
//! asks for a fork. The process sends [`Report`]s.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Status {
    Paused,
    /// A mask follows.
    Done,
    /// The reason follows.
    Refused,
}

pub(super) struct Report {
    pub status: Status,
    /// Of what follows.
    pub bytes: u32,
    /// Processor time since the job began.
    pub micros: u32,
    /// Memory that the process has taken since it was forked.
    pub kibibytes: u32,
}

impl Report {
    pub const BYTES: usize = 16;

    /// It allocates nothing, so a signal handler may call it.
    pub fn encode(&self) -> [u8; Self::BYTES] {
        let words = [self.status as u32, self.bytes, self.micros, self.kibibytes];
        std::array::from_fn(|at| words[at / 4].to_ne_bytes()[at % 4])
    }

    pub fn decode(bytes: &[u8; Self::BYTES]) -> Self {
        let word = |at: usize| u32::from_ne_bytes(bytes.as_chunks().0[at]);
        let status = [Status::Paused, Status::Done, Status::Refused][word(0) as usize];
        Self { status, bytes: word(1), micros: word(2), kibibytes: word(3) }
    }
}

/// Tokens and masks travel so.
pub fn from_words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_ne_bytes()).collect()
}

pub fn to_words<T: FromIterator<u32>>(bytes: &[u8]) -> T {
    bytes.as_chunks().0.iter().copied().map(u32::from_ne_bytes).collect()
}

/// A control message with one descriptor, laid out as the `CMSG` macros would.
#[repr(C)]
struct Rights {
    header: libc::cmsghdr,
    descriptor: RawFd,
}

/// Calls `sendmsg` or `recvmsg` for one byte and one descriptor. Gives the descriptor, if the byte passed.
fn pass(descriptor: RawFd, call: impl FnOnce(&mut libc::msghdr) -> isize) -> io::Result<Option<RawFd>> {
    // SAFETY: all zeros is a valid value of both C structures.
    let (header, mut message) = unsafe { std::mem::zeroed::<(libc::cmsghdr, libc::msghdr)>() };
    let (mut rights, mut byte) = (Rights { header, descriptor }, 0_u8);
    (rights.header.cmsg_level, rights.header.cmsg_type) = (libc::SOL_SOCKET, libc::SCM_RIGHTS);
    rights.header.cmsg_len = (std::mem::offset_of!(Rights, descriptor) + size_of::<RawFd>()) as _;
    let mut data = libc::iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
    (message.msg_iov, message.msg_iovlen) = (&raw mut data, 1);
    (message.msg_control, message.msg_controllen) = ((&raw mut rights).cast(), size_of::<Rights>() as _);
    match call(&mut message) {
        ..0 => Err(io::Error::last_os_error()),
        count => Ok((count > 0 && rights.descriptor >= 0).then_some(rights.descriptor)),
    }
}

pub(super) fn send_socket(through: BorrowedFd, socket: BorrowedFd) -> io::Result<()> {
    // SAFETY: the message points at locals of `pass`, which outlive the call.
    pass(socket.as_raw_fd(), |message| unsafe { libc::sendmsg(through.as_raw_fd(), message, libc::MSG_NOSIGNAL) })
        .map(drop)
}

/// None once the other end has closed.
pub(super) fn receive_socket(through: BorrowedFd) -> io::Result<Option<OwnedFd>> {
    // SAFETY: as above.
    let received = pass(-1, |message| unsafe { libc::recvmsg(through.as_raw_fd(), message, 0) })?;
    // SAFETY: the kernel has just made the descriptor, so nothing else owns it.
    Ok(received.map(|descriptor| unsafe { OwnedFd::from_raw_fd(descriptor) }))
}
