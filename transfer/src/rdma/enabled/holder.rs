//! The holder's end of a link. The NIC serves the READs, so this only admits readers, and stages the pages that the NIC
//! cannot reach.

use std::convert::Infallible;
use std::io;
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;

use baton_hicache::{Run, Span};

use super::lanes::Lanes;
use super::nics::{Arena, Nics};
use super::verbs::{QueuePairInfo, Role};
use super::wire::{self, HolderLane, Piece, Request, Welcome};
use crate::codec;
use crate::grants::{GrantGuard, Grants};
use crate::pipes::PageFetch;

pub struct HolderLink<'a> {
    /// Declared before `guard`, so that the NIC stops serving a link before the grant's pages are released.
    pub(super) lanes: Lanes,
    guard: Option<GrantGuard>,
    nics: &'a Nics,
    stream: &'a Arc<TcpStream>,
}

impl<'a> HolderLink<'a> {
    /// Sets up queue pairs with a reader that has proved the secret.
    pub fn accept(nics: &'a Nics, stream: &'a Arc<TcpStream>) -> io::Result<Self> {
        let link = Self::welcome(nics, stream)?;
        wire::send(stream, &true).map(|()| link)
    }

    pub(super) fn welcome(nics: &'a Nics, stream: &'a Arc<TcpStream>) -> io::Result<Self> {
        let count = nics.devices.len().min(wire::receive(stream)?);
        let lanes = Lanes::new(nics, count, Role::Holder)?;
        let described = lanes.all.iter().map(|lane| HolderLane {
            info: lane.pair.info,
            buffer: lane.buffer.region.remote(),
            arenas: nics.arenas.iter().map(|arena| Some(arena.regions.as_ref()?.get(lane.nic)?.remote())).collect(),
        });
        let page_bytes = nics.arenas.iter().map(|arena| arena.memory.layout().page_bytes()).collect();
        wire::send(stream, &Welcome { nics: count, page_bytes, lanes: described.collect() })?;
        lanes.connect(&wire::receive::<Vec<QueuePairInfo>>(stream)?)?;
        Ok(Self { lanes, guard: None, nics, stream })
    }

    pub fn serve(mut self, grants: &Grants) -> io::Result<Infallible> {
        loop {
            let Request::Open(fetch) = wire::receive(self.stream)? else {
                return Err(codec::invalid("it has not asked for any pages"));
            };
            self.guard = self.acquire(grants, &fetch);
            wire::send(self.stream, &self.guard.is_some())?;
            if self.guard.is_none() {
                return Err(codec::invalid("it asked for bytes that were not offered"));
            }
            self.serve_fetch(&fetch)?;
            self.guard = None;
            wire::send(self.stream, &true)?;
        }
    }

    /// Makes the link a reader of the grant, if the grant covers everything that `fetch` asks for.
    fn acquire(&self, grants: &Grants, fetch: &PageFetch) -> Option<GrantGuard> {
        let page_bytes = self.nics.arenas.get(fetch.group)?.memory.layout().page_bytes();
        let runs_end = fetch.runs.iter().try_fold(0, |end, &(offset, len)| {
            (offset >= end && len > 0).then_some(())?;
            offset.checked_add(len)
        });
        runs_end.filter(|&end| end > 0 && end <= page_bytes)?;
        let stream = Arc::clone(self.stream);
        grants.acquire(fetch.export, fetch.group, &fetch.pages, move || drop(stream.shutdown(Shutdown::Both)))
    }

    fn serve_fetch(&mut self, fetch: &PageFetch) -> io::Result<()> {
        let arena = &self.nics.arenas[fetch.group];
        let runs: Vec<Run> = fetch.runs.iter().map(|&(src, len)| Run { src, dst: 0, len }).collect();
        let mut batches = wire::batches(fetch.pages.len(), &runs, arena.memory.layout().tile_bytes());
        loop {
            let (lane, batch) = match wire::receive(self.stream)? {
                Request::Close => return Ok(()),
                Request::Stage(lane) if arena.regions.is_none() => (self.lanes.all.get_mut(lane), batches.next()),
                _ => (None, None),
            };
            let (lane, batch) = lane.zip(batch).ok_or_else(|| codec::invalid("it asked for something out of turn"))?;
            // SAFETY: this end posts no READs.
            stage(arena, fetch, &batch, unsafe { lane.buffer.bytes() })?;
            wire::send(self.stream, &true)?;
        }
    }
}

fn stage(arena: &Arena, fetch: &PageFetch, batch: &[Piece], mut buffer: &mut [u8]) -> io::Result<()> {
    let layout = arena.memory.layout();
    let span =
        |&Piece { page, run }: &Piece| Span { offset: layout.page_offset(fetch.pages[page]) + run.src, len: run.len };
    let mut copy = |parts: &[&[u8]]| parts.iter().try_for_each(|part| io::Write::write_all(&mut buffer, part));
    // SAFETY: the export's lease holds the pages until this reader has left, and a peer asks only for tiles that were
    // announced as finished. The bytes are only copied, so a peer that asks early only gets tiles that fail its check.
    unsafe { arena.memory.read(&batch.iter().map(span).collect::<Vec<_>>(), &mut copy) }
}
