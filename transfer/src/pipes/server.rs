//! The holder's side. It serves granted pages, with a thread for each pipe.

use std::convert::Infallible;
use std::fmt::Display;
use std::io;
use std::sync::{Arc, Mutex};

use baton_hicache::{PageId, Span};

use super::{MAX_IDLE_TIME, PageFetch, Pipe, batch_pages};
use crate::grants::{GrantGuard, Grants};
use crate::{TransportConfig, codec};

const MAX_PIPES: usize = 1024;

/// How pages get to the reader.
pub enum Delivery {
    /// The server sends them.
    OverPipe,
    /// The reader copies them from mapped arenas. Each pipe starts with `first_frame`, which says where to get those.
    Mapped { first_frame: Vec<u8> },
}

pub struct Server {
    pub(super) grants: Grants,
    config: TransportConfig,
    delivery: Delivery,
    /// The open pipes, or `None` once the transport has been dropped.
    pipes: Mutex<Option<Vec<Arc<dyn Pipe>>>>,
}

impl Server {
    pub fn new(config: TransportConfig, delivery: Delivery) -> Self {
        Self { grants: Grants::default(), config, delivery, pipes: Mutex::new(Some(Vec::new())) }
    }

    /// Runs `handshake` and then serves `pipe`, on a new thread. A pipe beyond [`MAX_PIPES`] is dropped.
    pub fn spawn_handler(
        self: &Arc<Self>,
        peer: impl Display + Send + 'static,
        pipe: Arc<dyn Pipe>,
        handshake: impl FnOnce() -> io::Result<()> + Send + 'static,
    ) {
        match &mut *self.pipes.lock().unwrap() {
            Some(pipes) if pipes.len() < MAX_PIPES => pipes.push(Arc::clone(&pipe)),
            _ => return,
        }
        let (server, served) = (Arc::clone(self), Arc::clone(&pipe));
        let started = std::thread::Builder::new().name("kv-serve".into()).spawn(move || {
            let Err(error) = handshake().and_then(|()| server.serve(&served));
            tracing::debug!(%peer, %error, "a KV connection ended");
            server.remove(&served);
        });
        if started.is_err() {
            self.remove(&pipe);
        }
    }

    pub(super) fn close(&self) {
        self.pipes.lock().unwrap().take().into_iter().flatten().for_each(|pipe| pipe.abort());
    }

    fn remove(&self, pipe: &Arc<dyn Pipe>) {
        if let Some(pipes) = &mut *self.pipes.lock().unwrap() {
            pipes.retain(|other| !Arc::ptr_eq(other, pipe));
        }
    }

    fn serve(&self, pipe: &Arc<dyn Pipe>) -> io::Result<Infallible> {
        if let Delivery::Mapped { first_frame } = &self.delivery {
            pipe.send(&[first_frame])?;
        }
        loop {
            let fetch: PageFetch = pipe.receive_frame(MAX_IDLE_TIME * 2)?;
            let guard = self.acquire(&fetch, pipe);
            pipe.send_frame(&guard.is_some())?;
            let guard = guard.ok_or_else(|| codec::invalid("it asked for bytes that were not offered"))?;
            match self.delivery {
                Delivery::Mapped { .. } => drop(pipe.receive_frame::<bool>(self.config.timeout)?),
                Delivery::OverPipe => self.send_pages(&fetch, &**pipe)?,
            }
            drop(guard);
            pipe.send_frame(&true)?;
        }
    }

    /// Makes `pipe` a reader of the grant, if the grant covers everything that `fetch` asks for.
    fn acquire(&self, fetch: &PageFetch, pipe: &Arc<dyn Pipe>) -> Option<GrantGuard> {
        let layout = self.config.memory.get(fetch.group)?.layout();
        let whole_tiles = |bytes: usize| bytes.is_multiple_of(layout.tile_bytes());
        let runs_end = fetch.runs.iter().try_fold(0, |end, &(offset, len)| {
            (offset >= end && len > 0 && whole_tiles(offset) && whole_tiles(len)).then_some(())?;
            offset.checked_add(len)
        });
        runs_end.filter(|&end| end > 0 && end <= layout.page_bytes())?;
        let pipe = Arc::clone(pipe);
        self.grants.acquire(fetch.export, fetch.group, &fetch.pages, move || pipe.abort())
    }

    fn send_pages(&self, fetch: &PageFetch, pipe: &dyn Pipe) -> io::Result<()> {
        let memory = &self.config.memory[fetch.group];
        let spans_of = |&page: &PageId| {
            let start = memory.layout().page_offset(page);
            fetch.runs.iter().map(move |&(offset, len)| Span { offset: start + offset, len })
        };
        for pages in fetch.pages.chunks(batch_pages(fetch.runs.iter().map(|&(_, len)| len).sum())) {
            let spans: Vec<Span> = pages.iter().flat_map(spans_of).collect();
            // SAFETY: the export's lease holds the pages until this reader has left, and a peer asks only for tiles that
            // were announced as finished. The bytes are only copied, so a peer that asks early only gets tiles that fail
            // its check.
            unsafe { memory.read(&spans, &mut |parts| pipe.send(parts)) }?;
        }
        Ok(())
    }
}
