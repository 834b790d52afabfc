//! The reader's end of a link: it keeps every lane busy, and checks batches in whatever order they land.

use std::io;
use std::net::TcpStream;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_hicache::{Run, Span, trailer};

use super::lanes::{Lanes, PROBE_BYTES};
use super::nics::{Arena, Nics};
use super::verbs::{Role, WorkRequest};
use super::wire::{self, Piece, Request, Welcome};
use crate::pipes::{closed, stalled};
use crate::{PageRead, ReadError, codec};

/// How long to wait for a halted queue pair to flush. A NIC does that at once, and if it does not, destroying the pair
/// still stops it.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

/// A link must not be used after an error. Once it is dropped, the NIC writes nothing more.
pub struct ReaderLink {
    lanes: Lanes,
    /// Which lanes have a chain of READs in flight.
    busy: Vec<bool>,
    /// Where the search for a free lane starts, so that small reads use every NIC too.
    next_lane: usize,
    pub(super) holder: Welcome,
    nics: Arc<Nics>,
    pub stream: Arc<TcpStream>,
    timeout: Duration,
}

/// The destination of one fetch.
struct Target<'a> {
    group: usize,
    arena: &'a Arena,
    pages: &'a [PageRead],
}

impl ReaderLink {
    /// Sets up queue pairs with a holder that has proved the secret, and tries each of them: two machines can both have
    /// RDMA, and no fabric between them.
    pub fn connect(nics: &Arc<Nics>, stream: Arc<TcpStream>, timeout: Duration) -> io::Result<Self> {
        wire::send(&stream, &nics.devices.len())?;
        let holder: Welcome = wire::receive(&stream)?;
        let groups = nics.arenas.len();
        if holder.page_bytes.len() != groups || holder.lanes.iter().any(|lane| lane.arenas.len() != groups) {
            return Err(codec::invalid("the peer has other cache groups"));
        }
        let lanes = Lanes::new(nics, holder.nics, Role::Reader(wire::MAX_BATCH_PIECES))?;
        lanes.connect(&holder.lanes.iter().map(|lane| lane.info).collect::<Vec<_>>())?;
        wire::send(&stream, &lanes.all.iter().map(|lane| lane.pair.info).collect::<Vec<_>>())?;
        wire::receive::<bool>(&stream)?;
        let busy = vec![false; lanes.all.len()];
        let mut link = Self { lanes, busy, next_lane: 0, holder, nics: Arc::clone(nics), stream, timeout };
        for (index, (lane, theirs)) in link.lanes.all.iter().zip(&link.holder.lanes).enumerate() {
            let probe = WorkRequest { from: 0, to: 0, len: PROBE_BYTES };
            // SAFETY: the buffer is the lane's own, and is not looked at while the lane is busy.
            unsafe { lane.pair.read(index as u32, theirs.buffer, &lane.buffer.region, &[probe]) }?;
            link.busy[index] = true;
        }
        while link.busy.contains(&true) {
            link.wait()?;
        }
        Ok(link)
    }

    /// Asks the holder's permission to read, and waits at most `timeout` for the answer.
    pub fn open(&self, request: &Request, timeout: Duration) -> Result<(), ReadError> {
        self.stream.set_read_timeout(Some(timeout))?;
        wire::send(&self.stream, request)?;
        let is_allowed = wire::receive(&self.stream)?;
        self.stream.set_read_timeout(Some(self.timeout))?;
        if is_allowed { Ok(()) } else { Err(ReadError::Refused) }
    }

    /// Reads and checks the pages that [`Self::open`] asked for. On an error, the link is destroyed before this
    /// returns.
    ///
    /// # Safety
    /// Nothing else may use those runs of the destination pages until this returns.
    pub unsafe fn pull(mut self, group: usize, pages: &[PageRead], runs: &[Run]) -> Result<Self, ReadError> {
        let nics = Arc::clone(&self.nics);
        let target = Target { group, arena: &nics.arenas[group], pages };
        let mut batches = wire::batches(pages.len(), runs, target.arena.memory.layout().tile_bytes());
        let (mut carried, mut unchecked) = (vec![Vec::new(); self.busy.len()], Vec::new());
        loop {
            while let Some(lane) = self.free_lane()
                && let Some(batch) = batches.next()
            {
                // SAFETY: the caller's promise. This returns only when no lane is busy, or drops the link.
                unsafe { self.post(lane, &target, &batch) }?;
                carried[lane] = batch;
            }
            if !self.busy.contains(&true) {
                // SAFETY: the caller's promise, and no lane is busy.
                unsafe { target.check(&unchecked) }?;
                wire::send(&self.stream, &Request::Close)?;
                wire::receive::<bool>(&self.stream)?;
                return Ok(self);
            }
            let lane = self.wait()?;
            // SAFETY: the caller's promise, and these pieces' chains are over.
            unsafe {
                match target.arena.regions {
                    None => self.unstage(lane, &target, &carried[lane])?,
                    Some(_) if target.arena.memory.is_host() => target.check(&carried[lane])?,
                    // Launching a GPU check takes longer than receiving a batch, and the check is far faster than the
                    // NIC. So one launch at the end checks everything.
                    Some(_) => unchecked.append(&mut carried[lane]),
                }
            }
        }
    }

    fn free_lane(&self) -> Option<usize> {
        let lanes = self.busy.len();
        (self.next_lane..self.next_lane + lanes).map(|lane| lane % lanes).find(|&lane| !self.busy[lane])
    }

    /// Starts `batch` on a free lane. Where an arena is staged, the pieces lie end to end in the lane's buffer.
    unsafe fn post(&mut self, index: usize, target: &Target<'_>, batch: &[Piece]) -> io::Result<()> {
        let (lane, theirs) = (&self.lanes.all[index], &self.holder.lanes[index]);
        let source = theirs.arenas[target.group];
        let destination = target.arena.regions.as_ref().map(|regions| &regions[lane.nic]);
        if source.is_none() {
            wire::send(&self.stream, &Request::Stage(index))?;
            wire::receive::<bool>(&self.stream)?;
        }
        let mut packed = 0;
        let work = |piece: &Piece| {
            let page = target.pages[piece.page].src.index().wrapping_mul(self.holder.page_bytes[target.group]);
            let from = source.map_or(packed, |_| page.wrapping_add(piece.run.src));
            let to = destination.map_or(packed, |_| target.span(piece).offset);
            packed += piece.run.len;
            WorkRequest { from, to, len: piece.run.len }
        };
        let chain: Vec<WorkRequest> = batch.iter().map(work).collect();
        let (from, to) = (source.unwrap_or(theirs.buffer), destination.unwrap_or(&lane.buffer.region));
        // SAFETY: the caller has the destination to itself, and the buffer is not looked at while the lane is busy.
        unsafe { lane.pair.read(index as u32, from, to, &chain) }?;
        (self.busy[index], self.next_lane) = (true, index + 1);
        Ok(())
    }

    /// Moves a batch from a lane's buffer to the arena, and checks it on the way.
    unsafe fn unstage(&mut self, lane: usize, target: &Target<'_>, batch: &[Piece]) -> Result<(), ReadError> {
        let memory = &target.arena.memory;
        let spans: Vec<Span> = batch.iter().map(|piece| target.span(piece)).collect();
        let (mut pieces, mut verdict) = (batch.iter(), Ok(()));
        let mut check = |tiles: &[u8]| {
            let Piece { page, run } = pieces.next().expect("an arena shows one slice for each span");
            verdict = verdict.and_then(|()| trailer::check(memory.layout(), target.pages[*page].tag, run.dst, tiles));
        };
        // SAFETY: the lane is not busy.
        let mut landed = &*unsafe { self.lanes.all[lane].buffer.bytes() };
        let mut fill = |parts: &mut [&mut [u8]]| {
            parts.iter_mut().try_for_each(|part| io::Read::read_exact(&mut landed, part).map(|()| check(part)))
        };
        // SAFETY: the caller has the spans to itself.
        unsafe { memory.write(&spans, &mut fill) }?;
        Ok(verdict?)
    }

    /// Sleeps until some lane's chain has landed, and returns that lane.
    ///
    /// The holder sends nothing meanwhile, so a readable connection has been closed: by a fence, a revocation or the
    /// peer's death.
    fn wait(&mut self) -> io::Result<usize> {
        let (deadline, stream) = (Instant::now() + self.timeout, Arc::clone(&self.stream));
        self.next_completion(deadline, Some(stream.as_fd()))?
    }

    /// The inner error is a chain's failure. The outer error means that no completion came.
    fn next_completion(
        &mut self,
        deadline: Instant,
        connection: Option<BorrowedFd<'_>>,
    ) -> io::Result<io::Result<usize>> {
        let (queues, mut is_armed) = (&self.lanes.completions, false);
        loop {
            if let Some(completion) = queues.iter().find_map(|queue| queue.poll().transpose()).transpose()? {
                let lane = completion.tag as usize;
                self.busy[lane] &= !completion.is_last;
                return Ok(completion.outcome.map(|()| lane));
            }
            if is_armed {
                sleep(connection, queues.iter().map(|queue| queue.event_fd()), deadline)?;
            } else {
                queues.iter().try_for_each(|queue| queue.arm())?;
            }
            is_armed = !is_armed;
        }
    }

    #[cfg(test)]
    pub(super) fn write_to_holder(&mut self) -> io::Result<usize> {
        let (lane, arena) = (&self.lanes.all[0], self.holder.lanes[0].arenas[0].expect("the holder is not staged"));
        lane.pair.write(0, arena, &lane.buffer.region, &[WorkRequest { from: 0, to: 0, len: PROBE_BYTES }])?;
        self.busy[0] = true;
        self.wait()
    }
}

impl Drop for ReaderLink {
    /// Drains the lanes. Their queue pairs are destroyed next.
    fn drop(&mut self) {
        let deadline = Instant::now() + DRAIN_TIMEOUT;
        if self.busy.contains(&true) && self.lanes.all.iter().try_for_each(|lane| lane.pair.halt()).is_ok() {
            while self.busy.contains(&true) && self.next_completion(deadline, None).is_ok() {}
        }
    }
}

impl Target<'_> {
    fn span(&self, piece: &Piece) -> Span {
        let page = self.arena.memory.layout().page_offset(self.pages[piece.page].dst);
        Span { offset: page + piece.run.dst, len: piece.run.len }
    }

    /// Checks pieces that the NIC has put in the arena.
    ///
    /// # Safety
    /// Nothing may write to them until this returns.
    unsafe fn check(&self, pieces: &[Piece]) -> Result<(), ReadError> {
        if pieces.is_empty() {
            return Ok(());
        }
        self.arena.memory.flush_nic_writes()?;
        let spans: Vec<_> = pieces.iter().map(|piece| (self.span(piece), self.pages[piece.page].tag)).collect();
        // SAFETY: the caller's promise.
        Ok(unsafe { self.arena.memory.check(&spans) }?.into_iter().collect::<Result<(), _>>()?)
    }
}

/// Returns when a completion event or a signal comes. Fails at the deadline, or when `connection` is readable.
fn sleep<'a>(
    connection: Option<BorrowedFd<'a>>,
    event_fds: impl Iterator<Item = BorrowedFd<'a>>,
    deadline: Instant,
) -> io::Result<()> {
    let watch = |file: BorrowedFd<'_>| libc::pollfd { fd: file.as_raw_fd(), events: libc::POLLIN, revents: 0 };
    let mut files: Vec<_> = connection.into_iter().chain(event_fds).map(watch).collect();
    let left = deadline.checked_duration_since(Instant::now()).ok_or_else(stalled)?;
    let milliseconds = i32::try_from(left.as_millis() + 1).unwrap_or(i32::MAX);
    // SAFETY: the list has that many entries.
    if unsafe { libc::poll(files.as_mut_ptr(), files.len() as _, milliseconds) } < 0 {
        let error = io::Error::last_os_error();
        return if error.kind() == io::ErrorKind::Interrupted { Ok(()) } else { Err(error) };
    }
    if connection.is_some() && files[0].revents != 0 { Err(closed()) } else { Ok(()) }
}
