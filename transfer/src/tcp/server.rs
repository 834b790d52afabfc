//! Serves granted pages, with a thread for each connection.

use std::io;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use baton_hicache::{PageId, PerGroup, Span};

use super::wire::{self, Fetch};
use crate::grants::{Grants, Reading};
use crate::protocol::ExportId;
use crate::secret::Side;
use crate::{TransportConfig, codec};

const MAX_CONNECTIONS: usize = 1024;

struct Shared {
    config: TransportConfig,
    grants: Grants,
}

pub struct Server {
    address: SocketAddr,
    shared: Arc<Shared>,
}

impl Server {
    pub fn start(config: TransportConfig) -> io::Result<Self> {
        let listener = TcpListener::bind(config.bind)?;
        let address = listener.local_addr()?;
        let shared = Arc::new(Shared { config, grants: Grants::default() });
        let accepting = Arc::clone(&shared);
        std::thread::Builder::new().name("kv-accept".into()).spawn(move || accept(&listener, &accepting))?;
        Ok(Self { address, shared })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn grant(&self, export: ExportId, pages: PerGroup<Vec<PageId>>) {
        self.shared.grants.grant(export, pages);
    }

    pub fn revoke(&self, export: ExportId, done: Box<dyn FnOnce() + Send>) {
        self.shared.grants.revoke(export, done);
    }
}

fn accept(listener: &TcpListener, shared: &Arc<Shared>) {
    loop {
        let Ok((stream, peer)) = listener.accept() else {
            // Out of descriptors, most likely: trying again at once would spin.
            std::thread::sleep(Duration::from_millis(50));
            continue;
        };
        if Arc::strong_count(shared) > MAX_CONNECTIONS {
            continue;
        }
        let shared = Arc::clone(shared);
        let _ = std::thread::Builder::new().name("kv-serve".into()).spawn(move || {
            let Err(error) = shared.serve(&Arc::new(stream));
            tracing::debug!(%peer, %error, "a KV connection ended");
        });
    }
}

impl Shared {
    fn serve(&self, stream: &Arc<TcpStream>) -> io::Result<std::convert::Infallible> {
        stream.set_nodelay(true)?;
        stream.set_write_timeout(Some(self.config.timeout))?;
        stream.set_read_timeout(Some(self.config.timeout))?;
        wire::authenticate(stream, &self.config.secret, Side::Listener)?;
        stream.set_read_timeout(Some(super::client::KEEP_IDLE * 2))?;
        loop {
            let fetch: Fetch = codec::read(&mut &**stream, codec::MAX_FRAME_BYTES)?;
            let Some(_reading) = self.enter(&fetch, stream) else {
                wire::send(stream, &false)?;
                return Err(codec::invalid("it asked for bytes that were not offered"));
            };
            self.send_pages(&fetch, stream)?;
        }
    }

    /// Makes `stream` a reader of the grant, if that covers everything that `fetch` asks for.
    fn enter(&self, fetch: &Fetch, stream: &Arc<TcpStream>) -> Option<Reading> {
        let memory = self.config.memory.get(fetch.group)?;
        let runs_end = fetch.runs.iter().try_fold(0, |end, &(offset, len)| {
            (offset >= end && len > 0).then_some(())?;
            offset.checked_add(len)
        });
        runs_end.filter(|&end| end > 0 && end <= memory.layout().page_bytes())?;
        let stream = Arc::clone(stream);
        self.grants.enter(fetch.export, fetch.group, &fetch.pages, move || drop(stream.shutdown(Shutdown::Both)))
    }

    fn send_pages(&self, fetch: &Fetch, stream: &TcpStream) -> io::Result<()> {
        wire::send(stream, &true)?;
        let memory = &self.config.memory[fetch.group];
        let spans_of = |&page: &PageId| {
            let start = memory.layout().page_offset(page);
            fetch.runs.iter().map(move |&(offset, len)| Span { offset: start + offset, len })
        };
        for pages in fetch.pages.chunks(wire::batch_pages(fetch.runs.iter().map(|&(_, len)| len).sum())) {
            let spans: Vec<Span> = pages.iter().flat_map(spans_of).collect();
            // SAFETY: the export's lease holds the pages until this reader has left, and a peer asks only for tiles that
            // were announced as finished. The bytes go straight to the socket, so a peer that asks early only gets tiles
            // that fail its check.
            unsafe { memory.read(&spans, &mut |parts| wire::write_all(stream, parts)) }?;
        }
        Ok(())
    }
}
