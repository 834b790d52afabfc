//! Pages over reliable byte streams, which is all that TCP and QUIC have in common: I/O straight between the two arenas,
//! on blocking threads and kept pipes.
//!
//! ```text
//! dialer    Fetch              any number of times, without waiting
//! listener  true, then bytes   for each, in order; or false, and the pipe closes
//! listener  true               once it has let go of the pages, so that their revocation does not cut the pipe
//! ```
//!
//! [Shared memory](crate::shm) uses the same pipes, but no page crosses them.

mod client;
mod lane;
mod server;
#[cfg(test)]
mod tests;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use baton_hicache::{PageId, PerGroup};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use self::client::Client;
pub use self::server::Server;
use crate::protocol::{Endpoint, ExportId, RoomId};
use crate::shm::Mapping;
use crate::{Read, ReadDone, Transport, TransportConfig, codec};

/// Bytes are moved and checked in batches of about this size, so that they are checked while still in the CPU's cache.
const BATCH_BYTES: usize = 256 << 10;
/// With at most one run for each layer, a fetch is a few kilobytes.
const PAGES_IN_A_FETCH: usize = 256;
const MAX_FETCH_BYTES: usize = 64 << 10;
/// An unused pipe is not trusted for longer than this.
const KEEP_IDLE: Duration = Duration::from_secs(60);
/// For what a live peer does at once. A fence cannot interrupt a dial, so this also bounds how long one takes.
pub const PROMPTLY: Duration = Duration::from_secs(2);

/// A byte stream to a peer that has proved the secret. One thread uses it, and any other may cut it.
pub trait Pipe: Send + Sync {
    /// Sends every part. Once it returns, their memory is no longer needed.
    fn send(&self, parts: &[&[u8]]) -> io::Result<()>;

    /// Fills every part, unless the peer is silent for `patience`.
    fn receive(&self, parts: &mut [&mut [u8]], patience: Duration) -> io::Result<()>;

    /// Makes calls fail, those in progress too. It does not block.
    fn cut(&self);

    /// The holder's arenas, if this end takes pages straight from them.
    fn mapping(&self) -> Option<&Mapping> {
        None
    }
}

impl dyn Pipe {
    pub fn send_frame(&self, message: &impl Serialize) -> io::Result<()> {
        self.send(&[&codec::encode(message)])
    }

    pub fn receive_frame<T: DeserializeOwned>(&self, patience: Duration) -> io::Result<T> {
        codec::read_with(|bytes| self.receive(&mut [bytes], patience), MAX_FETCH_BYTES)
    }
}

/// One transport's port. Dropping it stops the listening.
pub trait Network: Send + Sync {
    /// Where it listens.
    fn endpoint(&self) -> Endpoint;

    /// A new pipe to the port at `peer`.
    fn dial(&self, peer: SocketAddr) -> io::Result<Arc<dyn Pipe>>;
}

/// Asks for the same runs of each of some pages. It names no address: only granted pages, and offsets inside them.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Fetch {
    pub export: ExportId,
    pub group: usize,
    pub pages: Vec<PageId>,
    /// Offset in the page, and length.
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
    /// `listen` binds a port, and gives the server every peer that comes to it.
    pub fn start<N: Network + 'static>(
        config: TransportConfig,
        listen: impl FnOnce(&TransportConfig, Arc<Server>) -> io::Result<N>,
    ) -> io::Result<Self> {
        Self::start_with(Server::new(config.clone(), None), config, listen)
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
