//! The Unix socket over which a holder passes its arenas to readers on its host.
//!
//! ```text
//! both    see that the other is the same user, and prove the cluster secret, for this socket's name
//! holder  each arena's sizes
//! holder  a byte that carries a file, for each arena that is not empty
//! ```
//!
//! The connection then stays open and silent. Its end tells the reader to let go of the holder's memory.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Weak};
use std::time::Duration;

use baton_hicache::{KvMemory, PerGroup, SharedArena};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use serde::{Deserialize, Serialize};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::pipes::{self, PROMPTLY, Pipe, Server};
use crate::secret::{Side, random_bytes};
use crate::{ClusterSecret, TransportConfig, codec, tcp};

const BACKLOG: i32 = 128;

/// Drawn when a rank starts, so it also tells a worker from its replacement.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SocketName([u8; 32]);

impl SocketName {
    pub fn random() -> Self {
        Self(random_bytes())
    }

    /// It is abstract, so it leaves no file behind, and is seen only in one network namespace.
    fn address(self) -> io::Result<SockAddr> {
        SockAddr::unix(format!("\0baton-kv-{}", blake3::Hash::from_bytes(self.0)))
    }
}

/// One of a holder's arenas.
pub struct Loan {
    pub arena: SharedArena,
    pub page_bytes: usize,
}

/// None for a group of which the holder has no layer.
pub type Loans = PerGroup<Option<Loan>>;

/// An arena's bytes, and a page's.
type Sizes = PerGroup<Option<(usize, usize)>>;

/// Dropping it closes the socket. The server cuts its connections.
pub struct Lender {
    listener: Socket,
    _loans: Arc<Loans>,
}

impl Lender {
    pub fn listen(name: SocketName, config: &TransportConfig, server: Arc<Server>) -> io::Result<Self> {
        let loan = |memory: &Arc<dyn KvMemory>| match memory.layout().page_bytes() {
            0 => Ok(None),
            page_bytes => memory.share().map(|arena| Some(Loan { arena, page_bytes })),
        };
        let loans = Arc::new(config.memory.iter().map(loan).collect::<io::Result<Loans>>()?);
        let listener = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        listener.bind(&name.address()?)?;
        listener.listen(BACKLOG)?;
        let (secret, lent) = (config.secret.clone(), Arc::downgrade(&loans));
        let lender = Self { listener: listener.try_clone()?, _loans: loans };
        std::thread::Builder::new().name("kv-accept".into()).spawn(move || {
            loop {
                let stream = match listener.accept() {
                    Ok((socket, _)) => Arc::new(UnixStream::from(OwnedFd::from(socket))),
                    Err(_) if lent.strong_count() == 0 => return,
                    // Out of descriptors, most likely: trying again at once would spin.
                    Err(_) => {
                        std::thread::sleep(Duration::from_millis(50));
                        continue;
                    }
                };
                let (secret, lent) = (secret.clone(), lent.clone());
                server.host("this host", stream.clone(), move || lend(&stream, name, &secret, &lent));
            }
        })?;
        Ok(lender)
    }
}

impl Drop for Lender {
    fn drop(&mut self) {
        // This wakes `accept`.
        let _ = self.listener.shutdown(Shutdown::Both);
    }
}

/// Lasts as long as the connection, and so always fails.
fn lend(stream: &UnixStream, name: SocketName, secret: &ClusterSecret, loans: &Weak<Loans>) -> io::Result<()> {
    greet(stream, name, secret, Side::Listener)?;
    let loans = loans.upgrade().ok_or_else(pipes::closed)?;
    let sizes: Sizes = loans.iter().map(|loan| loan.as_ref().map(|loan| (loan.arena.bytes, loan.page_bytes))).collect();
    (stream as &dyn Pipe).send_frame(&sizes)?;
    for loan in loans.iter().flatten() {
        let (mut space, files) =
            ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [loan.arena.file.as_fd()]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        rustix::net::sendmsg(stream, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
    }
    drop(loans);
    wait_for_end(stream);
    Err(pipes::closed())
}

/// The arenas of the holder whose socket has this name, and the connection that lasts as long as it does.
pub fn borrow(name: SocketName, secret: &ClusterSecret) -> io::Result<(Loans, UnixStream)> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    // This bounds `connect` too.
    socket.set_write_timeout(Some(PROMPTLY))?;
    socket.connect(&name.address()?).map_err(|error| match error.kind() {
        io::ErrorKind::ConnectionRefused => {
            io::Error::new(io::ErrorKind::Unsupported, "it is on another host, or in another network namespace")
        }
        _ => error,
    })?;
    let stream = UnixStream::from(OwnedFd::from(socket));
    greet(&stream, name, secret, Side::Dialer)?;
    let sizes: Sizes = (&stream as &dyn Pipe).receive_frame(PROMPTLY)?;
    let loan =
        |(bytes, page_bytes)| Ok(Loan { arena: SharedArena { file: receive_file(&stream)?, bytes }, page_bytes });
    let loans = sizes.into_iter().map(|sizes| sizes.map(loan).transpose()).collect::<io::Result<_>>()?;
    Ok((loans, stream))
}

/// Returns once either end has closed the connection, or has died.
pub fn wait_for_end(mut stream: &UnixStream) {
    let _ = stream.set_read_timeout(None).and_then(|()| stream.read_exact(&mut [0]));
}

fn greet(stream: &UnixStream, name: SocketName, secret: &ClusterSecret, side: Side) -> io::Result<()> {
    // SAFETY: it takes no pointers.
    require_user(stream, unsafe { libc::geteuid() })?;
    stream.set_read_timeout(Some(PROMPTLY))?;
    stream.set_write_timeout(Some(PROMPTLY))?;
    tcp::authenticate(stream, secret, side, &name.0)
}

/// The secret is not enough. It may be empty, and on another host anybody can take a holder's name and pass a reader's
/// proofs on to that holder.
fn require_user(stream: &UnixStream, own: u32) -> io::Result<()> {
    match rustix::net::sockopt::socket_peercred(stream)?.uid.as_raw() {
        user if user == own => Ok(()),
        user => Err(io::Error::new(io::ErrorKind::Unsupported, format!("it runs as another user ({user})"))),
    }
}

fn receive_file(stream: &UnixStream) -> io::Result<OwnedFd> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    rustix::io::retry_on_intr(|| {
        rustix::net::recvmsg(stream, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)
    })?;
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    file.ok_or_else(|| codec::invalid("its KV pool did not arrive"))
}

impl Pipe for UnixStream {
    fn send(&self, parts: &[&[u8]]) -> io::Result<()> {
        parts.iter().try_for_each(|part| (&mut &*self).write_all(part))
    }

    fn receive(&self, parts: &mut [&mut [u8]], patience: Duration) -> io::Result<()> {
        self.set_read_timeout(Some(patience))?;
        tcp::fill(self, parts)
    }

    fn cut(&self) {
        let _ = self.shutdown(Shutdown::Both);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pool_is_neither_lent_to_another_user_nor_borrowed_from_one() {
        // SAFETY: it takes no pointers.
        let (own, (stream, _other_end)) = (unsafe { libc::geteuid() }, UnixStream::pair().unwrap());
        require_user(&stream, own).unwrap();
        assert!(require_user(&stream, own + 1).unwrap_err().to_string().contains("another user"));
    }
}
