//! The transport over reliable byte streams (pipes), which TCP and QUIC share. I/O goes straight between the two
//! arenas, on blocking threads, and idle pipes are reused.
//!
//! ```text
//! dialer    PageFetch          any number of times, without waiting
//! listener  true, then bytes   for each, in order; or false, and the pipe closes
//! listener  true               once it has released the pages, so that their revocation does not abort the pipe
//! ```
//!
//! [Shared memory](crate::shm) uses the same pipes, but no page crosses them.

mod client;
mod server;
mod stripe;
#[cfg(test)]
mod tests;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use baton_hicache::trailer::Verdict;
use baton_hicache::{PageId, PerGroup, Run};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use self::client::Client;
pub use self::server::{Delivery, Server};
use crate::protocol::{Endpoint, ExportId, RoomId};
use crate::{PageRead, Read, ReadDone, Transport, TransportConfig, codec};

/// Bytes are moved and checked in batches of about this size, so that they are checked while still in the CPU's cache.
const BATCH_BYTES: usize = 256 << 10;
/// With at most one run for each layer, a fetch of this many pages is a few kilobytes.
const MAX_FETCH_PAGES: usize = 256;
const MAX_FETCH_BYTES: usize = 64 << 10;
/// An idle pipe is reused for at most this long.
const MAX_IDLE_TIME: Duration = Duration::from_secs(60);
/// The timeout for connecting and for the handshake, which a live peer answers at once. A fence cannot interrupt a
/// dial, so this also bounds how long a fence takes.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(2);

/// A byte stream to a peer that has proved the secret. One thread uses it, and any other may abort it.
pub trait Pipe: Send + Sync {
    /// Sends every part. Once it returns, their memory is no longer needed.
    fn send(&self, parts: &[&[u8]]) -> io::Result<()>;

    /// Fills every part. Fails if the peer is silent for `timeout`.
    fn receive(&self, parts: &mut [&mut [u8]], timeout: Duration) -> io::Result<()>;

    /// Makes all calls fail, including those in progress. It does not block.
    fn abort(&self);

    /// The holder's arenas, if this end copies pages straight from them.
    fn mapping(&self) -> Option<&dyn MappedArenas> {
        None
    }
}

impl dyn Pipe {
    pub fn send_frame(&self, message: &impl Serialize) -> io::Result<()> {
        self.send(&[&codec::encode(message)])
    }

    pub fn receive_frame<T: DeserializeOwned>(&self, timeout: Duration) -> io::Result<T> {
        codec::read_with(|bytes| self.receive(&mut [bytes], timeout), MAX_FETCH_BYTES)
    }
}

/// A holder's arenas, mapped into this process.
pub trait MappedArenas {
    /// Copies and checks `runs` of each of `pages`.
    ///
    /// # Safety
    /// Nothing else may use those runs of the destination pages until this returns.
    unsafe fn pull(&self, group: usize, pages: &[PageRead], runs: &[Run]) -> io::Result<Verdict>;
}

/// A way to make pipes, with its listening port. Dropping it closes the port.
pub trait Network: Send + Sync {
    /// The address that it listens on.
    fn endpoint(&self) -> Endpoint;

    /// A new pipe to the port at `peer`.
    fn dial(&self, peer: SocketAddr) -> io::Result<Arc<dyn Pipe>>;
}

/// A request for the same runs of several pages. It names no memory address: only granted pages, and offsets inside
/// them.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct PageFetch {
    pub export: ExportId,
    pub group: usize,
    pub pages: Vec<PageId>,
    /// Each run's offset in the page, and its length.
    pub runs: Vec<(usize, usize)>,
}

/// How many pages go in a batch when `bytes` of each are moved.
fn batch_pages(bytes: usize) -> usize {
    (BATCH_BYTES / bytes.max(1)).max(1)
}

pub fn closed() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the peer closed the connection")
}

pub fn stalled() -> io::Error {
    io::Error::new(io::ErrorKind::TimedOut, "the peer stalled")
}

/// The transport over one kind of pipe.
pub struct PipeTransport {
    server: Arc<Server>,
    client: Client,
}

impl PipeTransport {
    /// `listen` binds a port, and hands every incoming pipe to the server.
    pub fn start<N: Network + 'static>(
        config: TransportConfig,
        listen: impl FnOnce(&TransportConfig, Arc<Server>) -> io::Result<N>,
    ) -> io::Result<Self> {
        Self::start_with(Server::new(config.clone(), Delivery::OverPipe), config, listen)
    }

    pub fn start_with<N: Network + 'static>(
        server: Server,
        config: TransportConfig,
        listen: impl FnOnce(&TransportConfig, Arc<Server>) -> io::Result<N>,
    ) -> io::Result<Self> {
        let server = Arc::new(server);
        let network = listen(&config, Arc::clone(&server))?;
        Ok(Self { server, client: Client::new(config, Box::new(network)) })
    }
}

impl Transport for PipeTransport {
    fn endpoints(&self) -> Vec<Endpoint> {
        vec![self.client.endpoint()]
    }

    fn grant(&self, export: ExportId, pages: PerGroup<Vec<PageId>>) {
        self.server.grants.grant(export, pages);
    }

    fn revoke(&self, export: ExportId, done: Box<dyn FnOnce() + Send>) {
        self.server.grants.revoke(export, done);
    }

    fn read(&self, read: Read, done: ReadDone) {
        self.client.read(&read, done);
    }

    fn fence(&self, room: RoomId) {
        self.client.fence(room);
    }
}

impl Drop for PipeTransport {
    fn drop(&mut self) {
        self.server.close();
    }
}
