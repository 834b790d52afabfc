//! The RDMA transport in a build with the cargo feature `rdma`. A link is some queue pairs and a TCP connection. The
//! connection sets the queue pairs up, and they are destroyed when it closes.
//!
//! - Arenas are registered once. A peer can READ them, and can write nothing.
//! - A link that has failed in any way is drained and destroyed before its read is reported, and is never used again.
//! - A thread that waits for the NIC sleeps.

mod client;
mod holder;
mod lanes;
mod nics;
mod reader;
mod server;
#[cfg(test)]
mod tests;
mod verbs;
mod wire;

use std::io;
use std::sync::Arc;

use baton_hicache::{PageId, PerGroup};

use self::client::Client;
use self::nics::Nics;
use self::server::Server;
use super::{PortChoice, RdmaOptions};
use crate::grants::Grants;
use crate::protocol::{Endpoint, ExportId, RoomId, TransportKind};
use crate::{Read, ReadDone, Transport, TransportConfig};

/// Serves and pulls pages with RDMA READs.
pub struct RdmaTransport {
    grants: Grants,
    server: Server,
    client: Client,
}

impl RdmaTransport {
    /// Registers the arenas, binds the TCP port and starts serving. An error says what is missing.
    pub fn start(config: TransportConfig, options: RdmaOptions) -> io::Result<Self> {
        let (nics, grants) = (Arc::new(Nics::new(&options, &config.memory)?), Grants::default());
        let server = Server::start(config.clone(), Arc::clone(&nics), grants.clone())?;
        tracing::info!("KV pages can travel over RDMA: {nics}");
        Ok(Self { grants, server, client: Client::new(config, nics) })
    }

    /// The ports that [`Self::start`] would use for host memory, if they can be opened.
    pub fn probe(options: &RdmaOptions) -> io::Result<Vec<PortChoice>> {
        Ok(nics::open(options, None)?.iter().map(|device| device.choice.clone()).collect())
    }
}

impl Transport for RdmaTransport {
    fn endpoints(&self) -> Vec<Endpoint> {
        vec![Endpoint { kind: TransportKind::Rdma, address: self.server.address }]
    }

    fn grant(&self, export: ExportId, pages: PerGroup<Vec<PageId>>) {
        self.grants.grant(export, pages);
    }

    fn revoke(&self, export: ExportId, done: Box<dyn FnOnce() + Send>) {
        self.grants.revoke(export, done);
    }

    fn read(&self, read: Read, done: ReadDone) {
        self.client.read(read, done);
    }

    fn fence(&self, room: RoomId) {
        self.client.fence(room);
    }
}
