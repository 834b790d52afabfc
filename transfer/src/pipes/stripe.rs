//! A stripe: a thread that pulls one room's pages from one holder. It holds a pipe only while it has work.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use baton_hicache::{Run, Span, trailer};

use super::{HANDSHAKE_TIMEOUT, MAX_IDLE_TIME, MappedArenas, Network, PageFetch, Pipe, batch_pages};
use crate::{PageRead, ReadDone, ReadError, TransportConfig};

const MAX_IDLE_PIPES: usize = 64;
/// The most fetches that are sent ahead of their replies. This few fit in any socket's buffer, so sending them cannot
/// deadlock with a holder that is itself blocked on a send.
const FETCHES_IN_FLIGHT: usize = 8;

/// One fetch, and where its bytes go.
pub struct QueuedFetch {
    pub fetch: PageFetch,
    pub pages: Vec<PageRead>,
    pub runs: Vec<Run>,
    pub completion: Arc<ReadCompletion>,
}

/// Collects the bytes of a read, or its first error. The read is reported when its last fetch is dropped.
pub struct ReadCompletion(Mutex<Option<(ReadDone, Result<usize, ReadError>)>>);

impl ReadCompletion {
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

impl Drop for ReadCompletion {
    fn drop(&mut self) {
        if let Some((done, total)) = self.0.get_mut().unwrap().take() {
            // Unwinding drops fetches that were never read.
            done(if std::thread::panicking() { Err(io::Error::other("its thread failed").into()) } else { total });
        }
    }
}

/// The idle pipes and the settings that every stripe shares.
pub struct PipePool {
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

impl PipePool {
    pub fn new(config: TransportConfig, network: Box<dyn Network>) -> Self {
        Self { config, network, idle: Mutex::default() }
    }

    fn take(&self, peer: SocketAddr) -> Option<Arc<dyn Pipe>> {
        let mut idle = self.idle.lock().unwrap();
        idle.retain(|idle| idle.since.elapsed() < MAX_IDLE_TIME);
        let newest = idle.iter().rposition(|idle| idle.peer == peer)?;
        Some(idle.remove(newest).pipe)
    }

    fn put_back(&self, peer: SocketAddr, pipe: Arc<dyn Pipe>) {
        let mut idle = self.idle.lock().unwrap();
        if idle.len() == MAX_IDLE_PIPES {
            idle.remove(0);
        }
        idle.push(Idle { peer, since: Instant::now(), pipe });
    }
}

/// The handle to a stripe's thread. Dropping it is the fence: the pipe is aborted, queued fetches fail, and the thread
/// ends.
pub struct Stripe {
    queue: mpsc::Sender<QueuedFetch>,
    fence: Arc<Mutex<Fence>>,
}

#[derive(Default)]
struct Fence {
    raised: bool,
    pipe: Option<Arc<dyn Pipe>>,
}

impl Stripe {
    pub fn start(pool: Arc<PipePool>, peer: SocketAddr) -> Self {
        let (queue, fetches) = mpsc::channel();
        let fence = Arc::default();
        let reader = StripeReader { pool, peer, fetches, fence: Arc::clone(&fence) };
        // If the thread cannot start, its queue closes and the fetches fail.
        let _ = std::thread::Builder::new().name("kv-read".into()).spawn(move || reader.run());
        Self { queue, fence }
    }

    pub fn push(&self, queued: QueuedFetch) {
        if let Err(mpsc::SendError(queued)) = self.queue.send(queued) {
            queued.completion.add(Err(io::Error::other("no thread could be started for it").into()));
        }
    }
}

impl Drop for Stripe {
    fn drop(&mut self) {
        let mut fence = self.fence.lock().unwrap();
        fence.raised = true;
        fence.pipe.iter().for_each(|pipe| pipe.abort());
    }
}

struct StripeReader {
    pool: Arc<PipePool>,
    peer: SocketAddr,
    fetches: mpsc::Receiver<QueuedFetch>,
    fence: Arc<Mutex<Fence>>,
}

impl StripeReader {
    fn run(&self) {
        for first in &self.fetches {
            let mut in_flight = VecDeque::from([first]);
            let Err(error) = self.pull(&mut in_flight) else { continue };
            let fenced = self.set_active_pipe(None).is_err();
            let cause = format!("an earlier read on it failed: {error}");
            let errors = std::iter::once(error).chain(std::iter::repeat_with(|| io::Error::other(&*cause).into()));
            for (queued, error) in in_flight.into_iter().zip(errors) {
                queued.completion.add(Err(if fenced { ReadError::Fenced } else { error }));
            }
        }
    }

    /// Pulls until the queue is empty. On failure, `in_flight` has the fetches that were lost with the pipe.
    fn pull(&self, in_flight: &mut VecDeque<QueuedFetch>) -> Result<(), ReadError> {
        let pipe = self.open(&in_flight[0].fetch)?;
        loop {
            let bytes = match pipe.mapping() {
                Some(mapping) => {
                    let bytes = self.copy(&pipe, mapping, &in_flight[0])?;
                    self.send_ahead(&pipe, in_flight, 2)?;
                    bytes
                }
                None => {
                    self.send_ahead(&pipe, in_flight, FETCHES_IN_FLIGHT)?;
                    self.receive(&*pipe, &in_flight[0])?
                }
            };
            expect_ack(&pipe, self.pool.config.timeout)?;
            in_flight[0].completion.add(Ok(bytes));
            if in_flight.len() == 1 {
                // Done before the read is reported, so that the fence that follows finds no pipe to abort.
                self.set_active_pipe(None)?;
                self.pool.put_back(self.peer, pipe);
                return Ok(());
            }
            in_flight.pop_front();
            expect_ack(&pipe, self.pool.config.timeout)?;
        }
    }

    /// Sends queued fetches until `most` are in flight.
    fn send_ahead(&self, pipe: &Arc<dyn Pipe>, in_flight: &mut VecDeque<QueuedFetch>, most: usize) -> io::Result<()> {
        self.fetches.try_iter().take(most - in_flight.len()).try_for_each(|queued| {
            let sent = pipe.send_frame(&queued.fetch);
            in_flight.push_back(queued);
            sent
        })
    }

    /// Sends `fetch`, and returns a pipe on which its bytes come next.
    fn open(&self, fetch: &PageFetch) -> Result<Arc<dyn Pipe>, ReadError> {
        let timeout = self.pool.config.timeout;
        let ask = |pipe: Arc<dyn Pipe>, timeout| {
            self.set_active_pipe(Some(&pipe))?;
            pipe.send_frame(fetch)?;
            expect_ack(&pipe, timeout).map(|()| pipe)
        };
        self.set_active_pipe(None)?;
        if let Some(pipe) = self.pool.take(self.peer) {
            match ask(pipe, HANDSHAKE_TIMEOUT.min(timeout)) {
                // The network or a restart may have closed the pipe silently while it was idle.
                Err(ReadError::Link(_)) => self.set_active_pipe(None)?,
                answer => return answer,
            }
        }
        ask(self.pool.network.dial(self.peer).map_err(ReadError::Unreachable)?, timeout)
    }

    /// Sets the pipe that a fence must abort, if any. Fails if the room is already fenced.
    fn set_active_pipe(&self, pipe: Option<&Arc<dyn Pipe>>) -> Result<(), ReadError> {
        let mut fence = self.fence.lock().unwrap();
        fence.pipe = pipe.cloned();
        if fence.raised { Err(ReadError::Fenced) } else { Ok(()) }
    }

    /// Copies a fetch's pages from the holder's mapped arena, and tells the holder when that is done.
    fn copy(&self, pipe: &Arc<dyn Pipe>, mapping: &dyn MappedArenas, queued: &QueuedFetch) -> Result<usize, ReadError> {
        let QueuedFetch { fetch, pages, runs, .. } = queued;
        // SAFETY: as in `receive`.
        let verdict = unsafe { mapping.pull(fetch.group, pages, runs) }?;
        pipe.send_frame(&true)?;
        if let Err(damage) = verdict {
            // If the holder revoked the pages during the copy, report that and not damage.
            return expect_ack(pipe, self.pool.config.timeout).and(Err(damage.into()));
        }
        Ok(pages.len() * runs.iter().map(|run| run.len).sum::<usize>())
    }

    /// Receives a fetch's pages into the arena, checking each batch as it lands.
    fn receive(
        &self,
        pipe: &dyn Pipe,
        QueuedFetch { fetch, pages, runs, .. }: &QueuedFetch,
    ) -> Result<usize, ReadError> {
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
            // SAFETY: the read's lease holds these pages, which are still filling: no step uses them, and no other
            // fetch of the room covers these tiles.
            unsafe { memory.write(&spans, &mut fill) }?;
            verdict?;
        }
        Ok(pages.len() * page_bytes)
    }
}

/// Reads the holder's yes or no.
fn expect_ack(pipe: &Arc<dyn Pipe>, timeout: Duration) -> Result<(), ReadError> {
    if pipe.receive_frame(timeout)? { Ok(()) } else { Err(ReadError::Refused) }
}
