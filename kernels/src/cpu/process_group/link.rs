//! Bytes to and from other ranks, through shared memory or TCP.
//!
//! Nothing here blocks on one link while another could move, so messages of any size cannot deadlock. A rank with
//! nothing to do sleeps on its streams. Where the bytes go through memory, the stream carries only wake-ups, and its end
//! tells that the other rank has gone.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};
use std::{hint, mem};

use super::ring::{RingHandle, ShmRing};
use crate::BackendError;

/// How long a waiting rank spins. It covers the usual difference between two ranks' times for one operation.
const SPIN: Duration = Duration::from_micros(200);
/// Sent in place of a handle when there is no ring. No process has this id.
const NO_RING: RingHandle = [0; 3];

/// The connection to one other rank.
pub struct RankLink {
    pub rank: usize,
    stream: TcpStream,
    rings: Option<Rings>,
    /// The stream has ended, though a ring may still hold what was sent before that.
    has_ended: bool,
}

struct Rings {
    outgoing: ShmRing,
    incoming: ShmRing,
}

/// Makes links of `streams`, whose ranks must be doing the same. Each round writes to all before it reads from any.
pub fn connect(streams: Vec<(usize, TcpStream)>) -> Result<Vec<RankLink>, BackendError> {
    let mut links: Vec<_> =
        streams.into_iter().map(|(rank, stream)| RankLink { rank, stream, rings: None, has_ended: false }).collect();
    let mut created = Vec::new();
    for link in &mut links {
        let ring = link.is_local().then(ShmRing::create).and_then(Result::ok);
        let handle = ring.as_ref().map_or(NO_RING, |&(_, _, handle)| handle).map(u64::to_le_bytes);
        link.stream
            .set_nodelay(true)
            .and_then(|()| link.stream.write_all(handle.as_flattened()))
            .map_err(lost(link.rank))?;
        created.push(ring);
    }
    let mut opened = Vec::new();
    for link in &mut links {
        let mut handle = [[0; 8]; 3];
        link.stream.read_exact(handle.as_flattened_mut()).map_err(lost(link.rank))?;
        let ring = ShmRing::open(handle.map(u64::from_le_bytes)).ok();
        link.stream.write_all(&[ring.is_some().into()]).map_err(lost(link.rank))?;
        opened.push(ring);
    }
    for ((link, created), opened) in links.iter_mut().zip(created).zip(opened) {
        let mut was_opened = [0];
        link.stream
            .read_exact(&mut was_opened)
            .and_then(|()| link.stream.set_nonblocking(true))
            .map_err(lost(link.rank))?;
        if let (Some((outgoing, ..)), Some(incoming), [1]) = (created, opened, was_opened) {
            link.rings = Some(Rings { outgoing, incoming });
        }
    }
    Ok(links)
}

impl RankLink {
    pub fn shares_memory(&self) -> bool {
        self.rings.is_some()
    }

    /// A connection within a host has the same address at both ends.
    fn is_local(&self) -> bool {
        matches!((self.stream.local_addr(), self.stream.peer_addr()), (Ok(here), Ok(there)) if here.ip() == there.ip())
    }

    /// Moves the bytes that it can without waiting, and says how many bytes were sent and how many received.
    fn advance(&mut self, outgoing: &[u8], incoming: &mut [u8]) -> io::Result<(usize, usize)> {
        let Some(rings) = &mut self.rings else {
            let sent = if outgoing.is_empty() { 0 } else { moved(self.stream.write(outgoing))? };
            return Ok((sent, if incoming.is_empty() { 0 } else { moved(self.stream.read(incoming))? }));
        };
        let counts = (rings.outgoing.write(outgoing), rings.incoming.read(incoming));
        if counts == (0, 0) {
            return if self.has_ended { Err(ended()) } else { Ok(counts) };
        }
        let sleeps = rings.incoming.writer_sleeps();
        if sleeps.load(SeqCst) && sleeps.swap(false, SeqCst) {
            // If this fails, the rank has wake-ups to read already, or it has gone, which the next sleep finds.
            let _ = self.stream.write_all(&[0]);
        }
        Ok(counts)
    }

    fn ask_to_be_woken(&self, wanted: bool) {
        if let Some(rings) = &self.rings {
            rings.outgoing.writer_sleeps().store(wanted, SeqCst);
        }
    }
}

/// What is still to be sent on a link, and the buffer for what is still to be received.
pub struct LinkTransfer<'a> {
    pub link: &'a mut RankLink,
    pub outgoing: &'a [u8],
    pub incoming: &'a mut [u8],
}

impl LinkTransfer<'_> {
    fn is_pending(&self) -> bool {
        !(self.outgoing.is_empty() && self.incoming.is_empty())
    }

    fn awaited(&self) -> libc::pollfd {
        let only_if = |wanted: bool, event| if wanted { event } else { 0 };
        let events = match self.link.rings {
            Some(_) => libc::POLLIN,
            None => {
                only_if(!self.incoming.is_empty(), libc::POLLIN) | only_if(!self.outgoing.is_empty(), libc::POLLOUT)
            }
        };
        libc::pollfd { fd: if self.is_pending() { self.link.stream.as_raw_fd() } else { -1 }, events, revents: 0 }
    }
}

/// Finishes all of `transfers`. With `spin`, it stays awake for a moment before it sleeps.
pub fn complete(transfers: &mut [LinkTransfer<'_>], spin: bool) -> Result<(), BackendError> {
    let mut idle_since = None;
    while transfers.iter().any(LinkTransfer::is_pending) {
        if advance(transfers)? {
            idle_since = None;
        } else if spin && idle_since.get_or_insert_with(Instant::now).elapsed() < SPIN {
            hint::spin_loop();
        } else {
            transfers.iter().for_each(|transfer| transfer.link.ask_to_be_woken(transfer.is_pending()));
            // What moved before the other ranks could see the request brings no wake-up.
            if !advance(transfers)? {
                sleep(transfers)?;
            }
            transfers.iter().for_each(|transfer| transfer.link.ask_to_be_woken(false));
        }
    }
    Ok(())
}

/// Advances each transfer without waiting, and returns whether anything moved.
fn advance(transfers: &mut [LinkTransfer<'_>]) -> Result<bool, BackendError> {
    let mut any = false;
    for LinkTransfer { link, outgoing, incoming } in transfers.iter_mut().filter(|transfer| transfer.is_pending()) {
        let (sent, received) = link.advance(outgoing, incoming).map_err(lost(link.rank))?;
        *outgoing = &outgoing[sent..];
        *incoming = &mut mem::take(incoming)[received..];
        any |= sent + received > 0;
    }
    Ok(any)
}

fn sleep(transfers: &mut [LinkTransfer<'_>]) -> Result<(), BackendError> {
    let mut awaited: Vec<_> = transfers.iter().map(LinkTransfer::awaited).collect();
    // SAFETY: the pointer and the length are those of one array.
    if unsafe { libc::poll(awaited.as_mut_ptr(), awaited.len() as libc::nfds_t, -1) } < 0 {
        let error = io::Error::last_os_error();
        if error.kind() != ErrorKind::Interrupted {
            return Err(BackendError::Device(format!("cannot wait for the other ranks: {error}")));
        }
    }
    for (LinkTransfer { link, .. }, awaited) in transfers.iter_mut().zip(awaited) {
        if link.shares_memory() && awaited.revents != 0 {
            link.has_ended |= moved(link.stream.read(&mut [0; 64])).is_err();
        }
    }
    Ok(())
}

/// The bytes that a read or a write moved, where having to wait is no error and the end of the stream is one.
fn moved(result: io::Result<usize>) -> io::Result<usize> {
    match result {
        Ok(0) => Err(ended()),
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => Ok(0),
        result => result,
    }
}

fn ended() -> io::Error {
    io::Error::other("it closed its connection")
}

fn lost(rank: usize) -> impl Fn(io::Error) -> BackendError {
    move |cause| BackendError::Device(format!("rank {rank} is lost: {cause}"))
}
