//! The shared-memory transport, for workers on one host. The reader is given the holder's arenas once, and copies tiles
//! out of them itself.
//!
//! The reader still asks permission for each fetch, on a TCP pipe, so a read succeeds only if its grant was valid
//! throughout:
//!
//! ```text
//! listener  the name of the Unix socket that passes out its arenas
//! dialer    PageFetch  any number of times
//! listener  true       or false, and the pipe closes
//! dialer    true       once it has copied the pages
//! listener  true       once it has released them
//! ```
//!
//! Nothing here knows what kind of memory an arena is.

mod arena_socket;
mod mapping;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use self::arena_socket::{ArenaSocket, SocketName};
use self::mapping::{Mapping, Mappings};
use crate::pipes::{Delivery, HANDSHAKE_TIMEOUT, MappedArenas, Network, Pipe, PipeTransport, Server};
use crate::protocol::{Endpoint, TransportKind};
use crate::tcp::Tcp;
use crate::{TransportConfig, codec};

/// Fails if the arenas cannot be shared.
pub fn start(config: TransportConfig) -> io::Result<PipeTransport> {
    let name = SocketName::random();
    let delivery = Delivery::Mapped { first_frame: codec::encode(&name) };
    PipeTransport::start_with(Server::new(config.clone(), delivery), config, |config, server| {
        let _arena_socket = ArenaSocket::listen(name, config, Arc::clone(&server))?;
        Ok(Shm { tcp: Tcp::listen(config, server)?, mappings: Mappings::new(config.clone()), _arena_socket })
    })
}

struct Shm {
    tcp: Tcp,
    mappings: Mappings,
    _arena_socket: ArenaSocket,
}

impl Network for Shm {
    fn endpoint(&self) -> Endpoint {
        Endpoint { kind: TransportKind::Shm, ..self.tcp.endpoint() }
    }

    fn dial(&self, peer: SocketAddr) -> io::Result<Arc<dyn Pipe>> {
        let pipe = self.tcp.dial(peer)?;
        let mapping = self.mappings.open(pipe.receive_frame(HANDSHAKE_TIMEOUT)?, peer)?;
        Ok(Arc::new(MappedPipe { pipe, mapping }))
    }
}

struct MappedPipe {
    pipe: Arc<dyn Pipe>,
    mapping: Arc<Mapping>,
}

impl Pipe for MappedPipe {
    fn send(&self, parts: &[&[u8]]) -> io::Result<()> {
        self.pipe.send(parts)
    }

    fn receive(&self, parts: &mut [&mut [u8]], timeout: Duration) -> io::Result<()> {
        self.pipe.receive(parts, timeout)
    }

    fn abort(&self) {
        self.pipe.abort();
    }

    fn mapping(&self) -> Option<&dyn MappedArenas> {
        Some(&*self.mapping)
    }
}
