//! A thread that pulls one room's pages from one holder. It has a pipe only while it has work.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use baton_hicache::{Run, Span, trailer};

use super::{Fetch, KEEP_IDLE, Network, PROMPTLY, Pipe, batch_pages};
use crate::shm::Mapping;
use crate::{PageRead, ReadDone, ReadError, TransportConfig};

const MAX_IDLE_PIPES: usize = 64;
/// Fetches that are sent ahead of their answers. So few fit in any socket's buffer, so sending them cannot wait for a
/// holder that is itself waiting to send.
const FETCHES_IN_FLIGHT: usize = 8;

/// One fetch, and where its bytes go.
pub struct Piece {
    pub fetch: Fetch,
    pub pages: Vec<PageRead>,
    pub runs: Vec<Run>,
    pub outcome: Arc<Outcome>,
}

/// The bytes of a read so far, or its first error. It is reported when the read's last piece is dropped.
pub struct Outcome(Mutex<Option<(ReadDone, Result<usize, ReadError>)>>);

impl Outcome {
    pub fn new(done: ReadDone) -> Self {
        Self(Mutex::new(Some((done, Ok(0)))))
    }

    pub fn add(&self, result: Result<usize, ReadError>) {
        if let Some((_, total)) = &mut *self.0.lock().unwrap()
            && let Ok(before) = *total
        {
            *total = result.map(|bytes| before + bytes);
        }
    }
}

impl Drop for Outcome {
    fn drop(&mut self) {
        if let Some((done, total)) = self.0.get_mut().unwrap().take() {
            // Unwinding drops pieces that were never read.
            done(if std::thread::panicking() { Err(io::Error::other("its thread failed").into()) } else { total });
        }
    }
}

/// What every lane shares.
pub struct Pool {
    pub config: TransportConfig,
    pub network: Box<dyn Network>,
    /// Oldest first.
    idle: Mutex<Vec<Idle>>,
}

struct Idle {
    peer: SocketAddr,
    since: Instant,
    pipe: Arc<dyn Pipe>,
}

impl Pool {
    pub fn new(config: TransportConfig, network: Box<dyn Network>) -> Self {
        Self { config, network, idle: Mutex::default() }
    }

    fn take(&self, peer: SocketAddr) -> Option<Arc<dyn Pipe>> {
        let mut idle = self.idle.lock().unwrap();
        idle.retain(|idle| idle.since.elapsed() < KEEP_IDLE);
        let newest = idle.iter().rposition(|idle| idle.peer == peer)?;
        Some(idle.remove(newest).pipe)
    }

    fn keep(&self, peer: SocketAddr, pipe: Arc<dyn Pipe>) {
        let mut idle = self.idle.lock().unwrap();
        if idle.len() == MAX_IDLE_PIPES {
            idle.remove(0);
        }
        idle.push(Idle { peer, since: Instant::now(), pipe });
    }
}

/// Dropping it is the fence: the pipe is cut, what is queued fails, and the thread ends.
pub struct Lane {
    queue: mpsc::Sender<Piece>,
    fence: Arc<Mutex<Fence>>,
}

#[derive(Default)]
struct Fence {
    raised: bool,
    pipe: Option<Arc<dyn Pipe>>,
}

impl Lane {
    pub fn start(pool: Arc<Pool>, peer: SocketAddr) -> Self {
        let (queue, pieces) = mpsc::channel();
        let fence = Arc::default();
        let puller = Puller { pool, peer, pieces, fence: Arc::clone(&fence) };
        // If the thread cannot start, its queue closes and the pieces fail.
        let _ = std::thread::Builder::new().name("kv-read".into()).spawn(move || puller.run());
        Self { queue, fence }
    }

    pub fn push(&self, piece: Piece) {
        if let Err(mpsc::SendError(piece)) = self.queue.send(piece) {
            piece.outcome.add(Err(io::Error::other("no thread could be started for it").into()));
        }
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        let mut fence = self.fence.lock().unwrap();
        fence.raised = true;
        fence.pipe.iter().for_each(|pipe| pipe.cut());
    }
}

struct Puller {
    pool: Arc<Pool>,
    peer: SocketAddr,
    pieces: mpsc::Receiver<Piece>,
    fence: Arc<Mutex<Fence>>,
}

impl Puller {
    fn run(&self) {
        for first in &self.pieces {
            let mut asked = VecDeque::from([first]);
            let Err(error) = self.pull(&mut asked) else { continue };
            let fenced = self.watch(None).is_err();
            let cause = format!("an earlier read on it failed: {error}");
            let errors = std::iter::once(error).chain(std::iter::repeat_with(|| io::Error::other(&*cause).into()));
            for (piece, error) in asked.into_iter().zip(errors) {
                piece.outcome.add(Err(if fenced { ReadError::Fenced } else { error }));
            }
        }
    }

    /// Pulls until the queue is empty. On failure, `asked` has the pieces that the pipe took with it.
    fn pull(&self, asked: &mut VecDeque<Piece>) -> Result<(), ReadError> {
        let pipe = self.open(&asked[0].fetch)?;
        loop {
            let bytes = match pipe.mapping() {
                Some(mapping) => {
                    let bytes = self.copy(&pipe, mapping, &asked[0])?;
                    self.ask_ahead(&pipe, asked, 2)?;
                    bytes
                }
                None => {
                    self.ask_ahead(&pipe, asked, FETCHES_IN_FLIGHT)?;
                    self.receive(&*pipe, &asked[0])?
                }
            };
            accepted(&pipe, self.pool.config.timeout)?;
            asked[0].outcome.add(Ok(bytes));
            if asked.len() == 1 {
                // Before the read is reported, so that the fence that follows finds no pipe to cut.
                self.watch(None)?;
                self.pool.keep(self.peer, pipe);
                return Ok(());
            }
            asked.pop_front();
            accepted(&pipe, self.pool.config.timeout)?;
        }
    }

    /// Sends queued fetches until `most` are in flight.
    fn ask_ahead(&self, pipe: &Arc<dyn Pipe>, asked: &mut VecDeque<Piece>, most: usize) -> io::Result<()> {
        self.pieces.try_iter().take(most - asked.len()).try_for_each(|piece| {
            let sent = pipe.send_frame(&piece.fetch);
            asked.push_back(piece);
            sent
        })
    }

    /// Sends `fetch`, and returns a pipe on which its bytes come next.
    fn open(&self, fetch: &Fetch) -> Result<Arc<dyn Pipe>, ReadError> {
        let timeout = self.pool.config.timeout;
        let ask = |pipe: Arc<dyn Pipe>, patience| {
            self.watch(Some(&pipe))?;
            pipe.send_frame(fetch)?;
            accepted(&pipe, patience).map(|()| pipe)
        };
        self.watch(None)?;
        if let Some(pipe) = self.pool.take(self.peer) {
            match ask(pipe, PROMPTLY.min(timeout)) {
                // The network or a restart may have closed it while it was idle, and need not have said so.
                Err(ReadError::Link(_)) => self.watch(None)?,
                answer => return answer,
            }
        }
        ask(self.pool.network.dial(self.peer).map_err(ReadError::Unreachable)?, timeout)
    }

    /// Names the pipe that a fence must cut, or none.
    fn watch(&self, pipe: Option<&Arc<dyn Pipe>>) -> Result<(), ReadError> {
        let mut fence = self.fence.lock().unwrap();
        fence.pipe = pipe.cloned();
        if fence.raised { Err(ReadError::Fenced) } else { Ok(()) }
    }

    /// Copies a piece from the holder's arena, and tells the holder that it has.
    fn copy(&self, pipe: &Arc<dyn Pipe>, mapping: &Mapping, piece: &Piece) -> Result<usize, ReadError> {
        let Piece { fetch, pages, runs, .. } = piece;
        // SAFETY: as in `receive`.
        let verdict = unsafe { mapping.pull(fetch.group, pages, runs) }?;
        pipe.send_frame(&true)?;
        if let Err(damage) = verdict {
            // Pages that the holder took back meanwhile were not damaged.
            return accepted(pipe, self.pool.config.timeout).and(Err(damage.into()));
        }
        Ok(pages.len() * runs.iter().map(|run| run.len).sum::<usize>())
    }

    /// Receives a piece into the arena, checking each batch as it lands.
    fn receive(&self, pipe: &dyn Pipe, Piece { fetch, pages, runs, .. }: &Piece) -> Result<usize, ReadError> {
        let memory = &self.pool.config.memory[fetch.group];
        let layout = memory.layout();
        let page_bytes: usize = runs.iter().map(|run| run.len).sum();
        for batch in pages.chunks(batch_pages(page_bytes)) {
            let mut places = batch.iter().flat_map(|page| runs.iter().map(move |run| (page, run)));
            let spans: Vec<Span> = places
                .clone()
                .map(|(page, run)| Span { offset: layout.page_offset(page.dst) + run.dst, len: run.len })
                .collect();
            let mut verdict = Ok(());
            let mut fill = |parts: &mut [&mut [u8]]| {
                pipe.receive(parts, self.pool.config.timeout)?;
                for (bytes, (page, run)) in parts.iter().zip(&mut places) {
                    verdict = verdict.and_then(|()| trailer::check(layout, page.tag, run.dst, bytes));
                }
                Ok(())
            };
            // SAFETY: the read's lease holds these pages, which are still filling: no step uses them, and no other piece
            // of the room covers these tiles.
            unsafe { memory.write(&spans, &mut fill) }?;
            verdict?;
        }
        Ok(pages.len() * page_bytes)
    }
}

fn accepted(pipe: &Arc<dyn Pipe>, patience: Duration) -> Result<(), ReadError> {
    if pipe.receive_frame(patience)? { Ok(()) } else { Err(ReadError::Refused) }
}
