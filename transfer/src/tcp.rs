//! Pipes over TCP, which works everywhere. A pipe is a connection, and begins with the proof of the secret:
//!
//! ```text
//! both      nonce
//! dialer    proof
//! listener  proof
//! ```

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::pipes::{self, HANDSHAKE_TIMEOUT, Network, Pipe, Server};
use crate::protocol::{Endpoint, TransportKind};
use crate::secret::{Side, random_bytes};
use crate::{ClusterSecret, TransportConfig};

pub struct Tcp {
    address: SocketAddr,
    secret: ClusterSecret,
    timeout: Duration,
    stopping: Arc<AtomicBool>,
}

impl Tcp {
    pub fn listen(config: &TransportConfig, server: Arc<Server>) -> io::Result<Self> {
        let listener = TcpListener::bind(config.bind)?;
        let (secret, timeout, stopping) = (config.secret.clone(), config.timeout, Arc::<AtomicBool>::default());
        let tcp =
            Self { address: listener.local_addr()?, secret: secret.clone(), timeout, stopping: Arc::clone(&stopping) };
        std::thread::Builder::new().name("kv-accept".into()).spawn(move || {
            while !stopping.load(Ordering::Acquire) {
                let Ok((stream, peer)) = listener.accept() else {
                    // Most likely out of descriptors. Trying again at once would spin.
                    std::thread::sleep(Duration::from_millis(50));
                    continue;
                };
                let (pipe, secret) = (Arc::new(Connection::new(stream)), secret.clone());
                server.spawn_handler(peer, pipe.clone(), move || pipe.handshake(&secret, Side::Listener, timeout));
            }
        })?;
        Ok(tcp)
    }
}

impl Network for Tcp {
    fn endpoint(&self) -> Endpoint {
        Endpoint { kind: TransportKind::Tcp, address: self.address }
    }

    fn dial(&self, peer: SocketAddr) -> io::Result<Arc<dyn Pipe>> {
        let pipe = Connection::new(TcpStream::connect_timeout(&peer, HANDSHAKE_TIMEOUT.min(self.timeout))?);
        pipe.handshake(&self.secret, Side::Dialer, self.timeout)?;
        Ok(Arc::new(pipe))
    }
}

impl Drop for Tcp {
    fn drop(&mut self) {
        self.stopping.store(true, Ordering::Release);
        // A connection is the only portable way to wake `accept`.
        let _ = TcpStream::connect_timeout(&self.address, HANDSHAKE_TIMEOUT);
    }
}

struct Connection {
    stream: TcpStream,
    /// The socket's current read timeout. It is cached, because setting it costs a system call.
    read_timeout: Mutex<Duration>,
}

impl Connection {
    fn new(stream: TcpStream) -> Self {
        Self { stream, read_timeout: Mutex::default() }
    }

    fn handshake(&self, secret: &ClusterSecret, side: Side, timeout: Duration) -> io::Result<()> {
        self.stream.set_nodelay(true)?;
        self.stream.set_write_timeout(Some(timeout))?;
        self.set_read_timeout(HANDSHAKE_TIMEOUT.min(timeout))?;
        authenticate(&self.stream, secret, side, &[])
    }

    fn set_read_timeout(&self, timeout: Duration) -> io::Result<()> {
        let before = std::mem::replace(&mut *self.read_timeout.lock().unwrap(), timeout);
        if before == timeout { Ok(()) } else { self.stream.set_read_timeout(Some(timeout)) }
    }
}

impl Pipe for Connection {
    fn send(&self, parts: &[&[u8]]) -> io::Result<()> {
        let mut slices: Vec<_> = parts.iter().map(|part| IoSlice::new(part)).collect();
        let mut rest = &mut slices[..];
        while !rest.is_empty() {
            let written = progress((&self.stream).write_vectored(rest))?;
            IoSlice::advance_slices(&mut rest, written);
        }
        Ok(())
    }

    fn receive(&self, parts: &mut [&mut [u8]], timeout: Duration) -> io::Result<()> {
        self.set_read_timeout(timeout)?;
        fill(&self.stream, parts)
    }

    fn abort(&self) {
        let _ = self.stream.shutdown(Shutdown::Both);
    }
}

/// Has both ends prove the secret. The listener sends nothing that depends on the secret until the dialer has proved
/// it. A proof is valid only if both ends give the same `port_name`, so it cannot be relayed to a port of another name.
pub fn authenticate(
    mut stream: impl Read + Write + Copy,
    secret: &ClusterSecret,
    side: Side,
    port_name: &[u8],
) -> io::Result<()> {
    let receive = |stream| {
        let mut bytes = [0; 32];
        fill(stream, &mut [&mut bytes]).map(|()| bytes)
    };
    let own = random_bytes();
    stream.write_all(&own)?;
    let theirs = receive(stream)?;
    match side {
        Side::Dialer => {
            let challenge = [&own, &theirs, port_name].concat();
            stream.write_all(&secret.proof(Side::Dialer, &challenge))?;
            let proof = receive(stream).map_err(|error| match error.kind() {
                io::ErrorKind::UnexpectedEof => io::Error::other("it hung up on our proof: the cluster secrets differ"),
                _ => error,
            })?;
            secret.verify(Side::Listener, &challenge, proof)
        }
        Side::Listener => {
            let challenge = [&theirs, &own, port_name].concat();
            secret.verify(Side::Dialer, &challenge, receive(stream)?)?;
            stream.write_all(&secret.proof(Side::Listener, &challenge))
        }
    }
}

pub fn fill(mut stream: impl Read, parts: &mut [&mut [u8]]) -> io::Result<()> {
    let mut slices: Vec<_> =
        parts.iter_mut().filter(|part| !part.is_empty()).map(|part| IoSliceMut::new(part)).collect();
    let mut rest = &mut slices[..];
    while !rest.is_empty() {
        let read = progress(stream.read_vectored(rest))?;
        IoSliceMut::advance_slices(&mut rest, read);
    }
    Ok(())
}

fn progress(result: io::Result<usize>) -> io::Result<usize> {
    match result {
        Ok(0) => Err(pipes::closed()),
        Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(0),
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Err(pipes::stalled()),
        other => other,
    }
}
