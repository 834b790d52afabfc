//! What passes between a worker and a grammar's process. Both are the same program on the same machine.
//!
//! The worker sends a job (a length, then bytes), a byte that lets a paused process go on, or a byte with a socket, which
//! asks for a fork. The process sends [`Report`]s.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    recvmsg, sendmsg,
};

/// The size of a control message with one descriptor.
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(1));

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
    /// The length of what follows the report.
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

/// Encodes lists of tokens and masks, one after another.
pub(super) fn from_words(lists: &[&[u32]]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(lists.iter().map(|list| list.len()).sum());
    lists.iter().for_each(|list| bytes.extend(list.iter().map(|word| word.to_ne_bytes())));
    bytes.into_flattened()
}

pub fn to_words<T: FromIterator<u32>>(bytes: &[u8]) -> T {
    bytes.as_chunks().0.iter().copied().map(u32::from_ne_bytes).collect()
}

/// Sends one byte that carries `socket`.
pub(super) fn send_socket(through: BorrowedFd, socket: BorrowedFd) -> io::Result<()> {
    let (mut space, sockets) = ([MaybeUninit::uninit(); CONTROL_BYTES], [socket]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&sockets));
    sendmsg(through, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// Waits for a socket. Returns `None` once the other end has closed.
pub(super) fn receive_socket(through: BorrowedFd) -> io::Result<Option<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    recvmsg(through, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::empty())?;
    let Some(RecvAncillaryMessage::ScmRights(mut sockets)) = control.drain().next() else { return Ok(None) };
    Ok(sockets.next())
}
