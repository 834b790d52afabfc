//! Pages between workers on one host. The reader maps the holder's arenas, once, and copies tiles out of them itself.
//!
//! Leave to read is still asked for each fetch, on a TCP pipe, so a read succeeds only if its grant stood throughout:
//!
//! ```text
//! listener  the name of its lender, a Unix socket that passes out its arenas
//! dialer    Fetch    any number of times
//! listener  true     or false, and the pipe closes
//! dialer    true     once it has copied the pages
//! listener  true     once it has let go of them
//! ```
//!
//! Nothing here knows what kind of memory an arena is.

mod lender;
mod mapping;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use self::lender::Lender;
pub use self::lender::SocketName;
pub use self::mapping::Mapping;
use self::mapping::Mappings;
use crate::TransportConfig;
use crate::pipes::{Network, PROMPTLY, Pipe, PipeTransport, Server};
use crate::protocol::{Endpoint, TransportKind};
use crate::tcp::Tcp;

/// Fails if the arenas cannot be shared.
pub fn start(config: TransportConfig) -> io::Result<PipeTransport> {
    let name = SocketName::random();
    PipeTransport::start_with(Server::new(config.clone(), Some(name)), config, |config, server| {
        let _lender = Lender::listen(name, config, Arc::clone(&server))?;
        Ok(Shm { tcp: Tcp::listen(config, server)?, mappings: Mappings::new(config.clone()), _lender })
    })
}

struct Shm {
    tcp: Tcp,
    mappings: Mappings,
    _lender: Lender,
}

impl Network for Shm {
    fn endpoint(&self) -> Endpoint {
        Endpoint { kind: TransportKind::Shm, ..self.tcp.endpoint() }
    }

    fn dial(&self, peer: SocketAddr) -> io::Result<Arc<dyn Pipe>> {
        let pipe = self.tcp.dial(peer)?;
        let mapping = self.mappings.open(pipe.receive_frame(PROMPTLY)?, peer)?;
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

    fn receive(&self, parts: &mut [&mut [u8]], patience: Duration) -> io::Result<()> {
        self.pipe.receive(parts, patience)
    }

    fn cut(&self) {
        self.pipe.cut();
    }

    fn mapping(&self) -> Option<&Mapping> {
        Some(&self.mapping)
    }
}
