//! The holder's end of a link. The NIC serves the READs, so this only admits readers, and stages what it must.

use std::convert::Infallible;
use std::io;
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;

use baton_hicache::{Run, Span};

use super::lanes::Lanes;
use super::nics::{Arena, Nics};
use super::verbs::{End, Role};
use super::wire::{self, HolderLane, Piece, Request, Welcome};
use crate::codec;
use crate::grants::{Grants, Reading};
use crate::pipes::Fetch;

pub struct HolderLink<'a> {
    /// Before `reading`: however a link ends, the NIC stops serving it before the grant's pages are given back.
    pub(super) lanes: Lanes,
    reading: Option<Reading>,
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
            end: lane.pair.end,
            buffer: lane.buffer.region.remote(),
            arenas: nics.arenas.iter().map(|arena| Some(arena.regions.as_ref()?.get(lane.nic)?.remote())).collect(),
        });
        let page_bytes = nics.arenas.iter().map(|arena| arena.memory.layout().page_bytes()).collect();
        wire::send(stream, &Welcome { nics: count, page_bytes, lanes: described.collect() })?;
        lanes.connect(&wire::receive::<Vec<End>>(stream)?)?;
        Ok(Self { lanes, reading: None, nics, stream })
    }

    pub fn serve(mut self, grants: &Grants) -> io::Result<Infallible> {
        loop {
            let Request::Open(fetch) = wire::receive(self.stream)? else {
                return Err(codec::invalid("it has not asked for any pages"));
            };
            self.reading = self.enter(grants, &fetch);
            wire::send(self.stream, &self.reading.is_some())?;
            if self.reading.is_none() {
                return Err(codec::invalid("it asked for bytes that were not offered"));
            }
            self.serve_fetch(&fetch)?;
            self.reading = None;
            wire::send(self.stream, &true)?;
        }
    }

    /// Makes the link a reader of the grant, if that covers everything that `fetch` asks for.
    fn enter(&self, grants: &Grants, fetch: &Fetch) -> Option<Reading> {
        let page_bytes = self.nics.arenas.get(fetch.group)?.memory.layout().page_bytes();
        let runs_end = fetch.runs.iter().try_fold(0, |end, &(offset, len)| {
            (offset >= end && len > 0).then_some(())?;
            offset.checked_add(len)
        });
        runs_end.filter(|&end| end > 0 && end <= page_bytes)?;
        let stream = Arc::clone(self.stream);
        grants.enter(fetch.export, fetch.group, &fetch.pages, move || drop(stream.shutdown(Shutdown::Both)))
    }

    fn serve_fetch(&mut self, fetch: &Fetch) -> io::Result<()> {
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

fn stage(arena: &Arena, fetch: &Fetch, batch: &[Piece], mut buffer: &mut [u8]) -> io::Result<()> {
    let layout = arena.memory.layout();
    let span =
        |&Piece { page, run }: &Piece| Span { offset: layout.page_offset(fetch.pages[page]) + run.src, len: run.len };
    let mut copy = |parts: &[&[u8]]| parts.iter().try_for_each(|part| io::Write::write_all(&mut buffer, part));
    // SAFETY: the export's lease holds the pages until this reader has left, and a peer asks only for tiles that were
    // announced as finished. The bytes are only copied, so a peer that asks early only gets tiles that fail its check.
    unsafe { arena.memory.read(&batch.iter().map(span).collect::<Vec<_>>(), &mut copy) }
}
