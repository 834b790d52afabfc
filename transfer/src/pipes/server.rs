//! Serves granted pages, with a thread for each pipe.

use std::convert::Infallible;
use std::fmt::Display;
use std::io;
use std::sync::{Arc, Mutex};

use baton_hicache::{PageId, Span};

use super::{Fetch, KEEP_IDLE, Pipe, batch_pages};
use crate::grants::{Grants, Reading};
use crate::shm::SocketName;
use crate::{TransportConfig, codec};

const MAX_PIPES: usize = 1024;

pub struct Server {
    pub(super) grants: Grants,
    config: TransportConfig,
    /// Where readers get the arenas, if they copy pages for themselves.
    lender: Option<SocketName>,
    /// None once the transport has been dropped.
    pipes: Mutex<Option<Vec<Arc<dyn Pipe>>>>,
}

impl Server {
    pub fn new(config: TransportConfig, lender: Option<SocketName>) -> Self {
        Self { grants: Grants::default(), config, lender, pipes: Mutex::new(Some(Vec::new())) }
    }

    /// Serves `pipe` on a thread of its own, once `admit` has succeeded there. One pipe too many is dropped.
    pub fn host(
        self: &Arc<Self>,
        peer: impl Display + Send + 'static,
        pipe: Arc<dyn Pipe>,
        admit: impl FnOnce() -> io::Result<()> + Send + 'static,
    ) {
        match &mut *self.pipes.lock().unwrap() {
            Some(pipes) if pipes.len() < MAX_PIPES => pipes.push(Arc::clone(&pipe)),
            _ => return,
        }
        let (server, served) = (Arc::clone(self), Arc::clone(&pipe));
        let started = std::thread::Builder::new().name("kv-serve".into()).spawn(move || {
            let Err(error) = admit().and_then(|()| server.serve(&served));
            tracing::debug!(%peer, %error, "a KV connection ended");
            server.forget(&served);
        });
        if started.is_err() {
            self.forget(&pipe);
        }
    }

    pub(super) fn close(&self) {
        self.pipes.lock().unwrap().take().into_iter().flatten().for_each(|pipe| pipe.cut());
    }

    fn forget(&self, pipe: &Arc<dyn Pipe>) {
        if let Some(pipes) = &mut *self.pipes.lock().unwrap() {
            pipes.retain(|other| !Arc::ptr_eq(other, pipe));
        }
    }

    fn serve(&self, pipe: &Arc<dyn Pipe>) -> io::Result<Infallible> {
        self.lender.iter().try_for_each(|name| pipe.send_frame(name))?;
        loop {
            let fetch: Fetch = pipe.receive_frame(KEEP_IDLE * 2)?;
            let reading = self.enter(&fetch, pipe);
            pipe.send_frame(&reading.is_some())?;
            let reading = reading.ok_or_else(|| codec::invalid("it asked for bytes that were not offered"))?;
            match self.lender {
                Some(_) => drop(pipe.receive_frame::<bool>(self.config.timeout)?),
                None => self.send_pages(&fetch, &**pipe)?,
            }
            drop(reading);
            pipe.send_frame(&true)?;
        }
    }

    /// Makes `pipe` a reader of the grant, if that covers everything that `fetch` asks for.
    fn enter(&self, fetch: &Fetch, pipe: &Arc<dyn Pipe>) -> Option<Reading> {
        let layout = self.config.memory.get(fetch.group)?.layout();
        let whole_tiles = |bytes: usize| bytes.is_multiple_of(layout.tile_bytes());
        let runs_end = fetch.runs.iter().try_fold(0, |end, &(offset, len)| {
            (offset >= end && len > 0 && whole_tiles(offset) && whole_tiles(len)).then_some(())?;
            offset.checked_add(len)
        });
        runs_end.filter(|&end| end > 0 && end <= layout.page_bytes())?;
        let pipe = Arc::clone(pipe);
        self.grants.enter(fetch.export, fetch.group, &fetch.pages, move || pipe.cut())
    }

    fn send_pages(&self, fetch: &Fetch, pipe: &dyn Pipe) -> io::Result<()> {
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
