//! Pages over TCP: vectored I/O straight between the two arenas, on blocking threads and kept connections.

mod client;
mod server;
mod wire;

use std::io;

use baton_hicache::{PageId, PerGroup};

pub use self::wire::authenticate;
use crate::protocol::{Endpoint, ExportId, RoomId, TransportKind};
use crate::{Read, ReadDone, Transport, TransportConfig};

/// The transport that works everywhere.
pub struct TcpTransport {
    server: server::Server,
    client: client::Client,
}

impl TcpTransport {
    /// Binds the port and starts serving.
    pub fn start(config: TransportConfig) -> io::Result<Self> {
        Ok(Self { server: server::Server::start(config.clone())?, client: client::Client::new(config) })
    }
}

impl Transport for TcpTransport {
    fn endpoints(&self) -> Vec<Endpoint> {
        vec![Endpoint { kind: TransportKind::Tcp, address: self.server.address() }]
    }

    fn grant(&self, export: ExportId, pages: PerGroup<Vec<PageId>>) {
        self.server.grant(export, pages);
    }

    fn revoke(&self, export: ExportId, done: Box<dyn FnOnce() + Send>) {
        self.server.revoke(export, done);
    }

    fn read(&self, read: Read, done: ReadDone) {
        self.client.read(read, done);
    }

    fn fence(&self, room: RoomId) {
        self.client.fence(room);
    }
}
