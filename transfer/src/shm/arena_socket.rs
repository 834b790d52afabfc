//! The Unix socket over which a holder passes its arenas' file descriptors to readers on its host.
//!
//! ```text
//! both    check that the other is the same user, and prove the cluster secret, for this socket's name
//! holder  each arena's sizes
//! holder  a byte that carries a file descriptor, for each arena that is not empty
//! ```
//!
//! The connection then stays open and silent. When it closes, the reader unmaps the holder's memory.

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

use crate::pipes::{self, HANDSHAKE_TIMEOUT, Pipe, Server};
use crate::secret::{Side, random_bytes};
use crate::{ClusterSecret, TransportConfig, codec, tcp};

const BACKLOG: i32 = 128;

/// The socket's name. It is random for each start of a rank, so it also tells a worker from its replacement.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SocketName([u8; 32]);

impl SocketName {
    pub fn random() -> Self {
        Self(random_bytes())
    }

    /// An abstract socket address. It leaves no file behind, and is visible only in one network namespace.
    fn address(self) -> io::Result<SockAddr> {
        SockAddr::unix(format!("\0baton-kv-{}", blake3::Hash::from_bytes(self.0)))
    }
}

/// What a reader needs to map one of a holder's arenas.
pub struct ArenaHandle {
    pub arena: SharedArena,
    pub page_bytes: usize,
}

/// `None` for a group of which the holder has no layer.
pub type ArenaHandles = PerGroup<Option<ArenaHandle>>;

/// The size of each arena and of its pages, in bytes.
type Sizes = PerGroup<Option<(usize, usize)>>;

/// Dropping it closes the socket. The pipe server closes the accepted connections.
pub struct ArenaSocket {
    listener: Socket,
    _handles: Arc<ArenaHandles>,
}

impl ArenaSocket {
    pub fn listen(name: SocketName, config: &TransportConfig, server: Arc<Server>) -> io::Result<Self> {
        let handle = |memory: &Arc<dyn KvMemory>| match memory.layout().page_bytes() {
            0 => Ok(None),
            page_bytes => memory.share().map(|arena| Some(ArenaHandle { arena, page_bytes })),
        };
        let handles = Arc::new(config.memory.iter().map(handle).collect::<io::Result<ArenaHandles>>()?);
        let listener = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        listener.bind(&name.address()?)?;
        listener.listen(BACKLOG)?;
        let (secret, weak_handles) = (config.secret.clone(), Arc::downgrade(&handles));
        let arena_socket = Self { listener: listener.try_clone()?, _handles: handles };
        std::thread::Builder::new().name("kv-accept".into()).spawn(move || {
            loop {
                let stream = match listener.accept() {
                    Ok((socket, _)) => Arc::new(UnixStream::from(OwnedFd::from(socket))),
                    Err(_) if weak_handles.strong_count() == 0 => return,
                    // Most likely out of descriptors. Trying again at once would spin.
                    Err(_) => {
                        std::thread::sleep(Duration::from_millis(50));
                        continue;
                    }
                };
                let (secret, weak_handles) = (secret.clone(), weak_handles.clone());
                server.spawn_handler("this host", stream.clone(), move || {
                    send_arenas(&stream, name, &secret, &weak_handles)
                });
            }
        })?;
        Ok(arena_socket)
    }
}

impl Drop for ArenaSocket {
    fn drop(&mut self) {
        // This wakes `accept`.
        let _ = self.listener.shutdown(Shutdown::Both);
    }
}

/// Sends the arenas, and blocks until the connection closes. It therefore always returns an error.
fn send_arenas(
    stream: &UnixStream,
    name: SocketName,
    secret: &ClusterSecret,
    handles: &Weak<ArenaHandles>,
) -> io::Result<()> {
    handshake(stream, name, secret, Side::Listener)?;
    let handles = handles.upgrade().ok_or_else(pipes::closed)?;
    let sizes: Sizes =
        handles.iter().map(|handle| handle.as_ref().map(|handle| (handle.arena.bytes, handle.page_bytes))).collect();
    (stream as &dyn Pipe).send_frame(&sizes)?;
    for handle in handles.iter().flatten() {
        let (mut space, files) =
            ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [handle.arena.file.as_fd()]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        rustix::net::sendmsg(stream, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
    }
    drop(handles);
    wait_for_close(stream);
    Err(pipes::closed())
}

/// Gets the arenas of the holder whose socket has this name. Also returns the connection, which closes when the holder
/// ends.
pub fn receive_arenas(name: SocketName, secret: &ClusterSecret) -> io::Result<(ArenaHandles, UnixStream)> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    // This bounds `connect` too.
    socket.set_write_timeout(Some(HANDSHAKE_TIMEOUT))?;
    socket.connect(&name.address()?).map_err(|error| match error.kind() {
        io::ErrorKind::ConnectionRefused => {
            io::Error::new(io::ErrorKind::Unsupported, "it is on another host, or in another network namespace")
        }
        _ => error,
    })?;
    let stream = UnixStream::from(OwnedFd::from(socket));
    handshake(&stream, name, secret, Side::Dialer)?;
    let sizes: Sizes = (&stream as &dyn Pipe).receive_frame(HANDSHAKE_TIMEOUT)?;
    let handle = |(bytes, page_bytes)| {
        Ok(ArenaHandle { arena: SharedArena { file: receive_file(&stream)?, bytes }, page_bytes })
    };
    let handles = sizes.into_iter().map(|sizes| sizes.map(handle).transpose()).collect::<io::Result<_>>()?;
    Ok((handles, stream))
}

/// Returns once either end has closed the connection, or has died.
pub fn wait_for_close(mut stream: &UnixStream) {
    let _ = stream.set_read_timeout(None).and_then(|()| stream.read_exact(&mut [0]));
}

fn handshake(stream: &UnixStream, name: SocketName, secret: &ClusterSecret, side: Side) -> io::Result<()> {
    // SAFETY: it takes no pointers.
    require_user(stream, unsafe { libc::geteuid() })?;
    stream.set_read_timeout(Some(HANDSHAKE_TIMEOUT))?;
    stream.set_write_timeout(Some(HANDSHAKE_TIMEOUT))?;
    tcp::authenticate(stream, secret, side, &name.0)
}

/// Refuses a peer that runs as another user. The secret is not enough: it may be empty, and on another host anybody can
/// bind a holder's socket name and relay a reader's proofs to that holder.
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

    fn receive(&self, parts: &mut [&mut [u8]], timeout: Duration) -> io::Result<()> {
        self.set_read_timeout(Some(timeout))?;
        tcp::fill(self, parts)
    }

    fn abort(&self) {
        let _ = self.shutdown(Shutdown::Both);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pool_is_neither_sent_to_another_user_nor_accepted_from_one() {
        // SAFETY: it takes no pointers.
        let (own, (stream, _other_end)) = (unsafe { libc::geteuid() }, UnixStream::pair().unwrap());
        require_user(&stream, own).unwrap();
        assert!(require_user(&stream, own + 1).unwrap_err().to_string().contains("another user"));
    }
}
