//! Pulls pages. Each room has a thread, and a connection while it reads, so no transfer waits behind another.

use std::collections::HashMap;
use std::io;
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use baton_hicache::{KvMemory, Run, Span, trailer};

use super::wire::{self, Fetch};
use crate::protocol::{RoomId, TransportKind};
use crate::secret::Side;
use crate::{PageRead, Read, ReadDone, ReadError, TransportConfig, codec};

/// An unused connection is not trusted for longer than this.
pub const KEEP_IDLE: Duration = Duration::from_secs(60);
const MAX_IDLE_CONNECTIONS: usize = 64;
/// A fence cannot interrupt a dial, so this also bounds how long one takes.
const DIAL_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Client {
    shared: Arc<Shared>,
    lanes: Mutex<HashMap<RoomId, Lane>>,
}

struct Shared {
    config: TransportConfig,
    /// Oldest first.
    idle: Mutex<Vec<(SocketAddr, Instant, Arc<TcpStream>)>>,
}

/// A room's thread. It ends when the lane is dropped and its queue is empty.
struct Lane {
    queue: mpsc::Sender<(Read, ReadDone)>,
    fence: Arc<Fence>,
}

/// Lets another thread cut the connection that a lane is using.
#[derive(Default)]
struct Fence(Mutex<FenceState>);

#[derive(Default)]
struct FenceState {
    raised: bool,
    stream: Option<Arc<TcpStream>>,
}

impl Fence {
    fn raise(&self) {
        let mut state = self.0.lock().unwrap();
        state.raised = true;
        if let Some(stream) = &state.stream {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }

    /// Names the connection in use, or none.
    fn watch(&self, stream: Option<&Arc<TcpStream>>) -> Result<(), ReadError> {
        let mut state = self.0.lock().unwrap();
        state.stream = stream.cloned();
        if state.raised { Err(ReadError::Fenced) } else { Ok(()) }
    }
}

impl Client {
    pub fn new(config: TransportConfig) -> Self {
        Self { shared: Arc::new(Shared { config, idle: Mutex::default() }), lanes: Mutex::default() }
    }

    pub fn read(&self, read: Read, done: ReadDone) {
        let mut lanes = self.lanes.lock().unwrap();
        let lane = lanes.entry(read.room).or_insert_with(|| self.start_lane());
        if let Err(mpsc::SendError((_, done))) = lane.queue.send((read, done)) {
            done(Err(io::Error::other("no thread could be started for it").into()));
        }
    }

    pub fn fence(&self, room: RoomId) {
        if let Some(lane) = self.lanes.lock().unwrap().remove(&room) {
            lane.fence.raise();
        }
    }

    fn start_lane(&self) -> Lane {
        let (queue, reads) = mpsc::channel::<(Read, ReadDone)>();
        let lane = Lane { queue, fence: Arc::default() };
        let (shared, fence) = (Arc::clone(&self.shared), Arc::clone(&lane.fence));
        // If the thread cannot start, its queue closes and the reads fail.
        let _ = std::thread::Builder::new().name("kv-read".into()).spawn(move || {
            for (read, done) in reads {
                done(shared.read(&read, &fence));
            }
        });
        lane
    }
}

impl Shared {
    fn read(&self, read: &Read, fence: &Fence) -> Result<usize, ReadError> {
        let mut bytes = 0;
        for (group, (memory, pages)) in self.config.memory.iter().zip(&read.pages).enumerate() {
            for (address, runs) in read.parts(TransportKind::Tcp, group, memory.layout())? {
                let fetch = Fetch {
                    export: read.export,
                    group,
                    pages: pages.iter().map(|page| page.src).collect(),
                    runs: runs.iter().map(|run| (run.src, run.len)).collect(),
                };
                let received = self
                    .ask(address, &fetch, fence)
                    .and_then(|stream| receive(&stream, &**memory, pages, &runs).map(|received| (stream, received)));
                fence.watch(None)?;
                let (stream, received) = received?;
                self.keep(address, stream);
                bytes += received;
            }
        }
        Ok(bytes)
    }

    /// Sends `fetch`, and returns a connection on which its bytes come next.
    fn ask(&self, address: SocketAddr, fetch: &Fetch, fence: &Fence) -> Result<Arc<TcpStream>, ReadError> {
        let ask_on = |stream: Arc<TcpStream>| {
            wire::send(&stream, fetch)?;
            if codec::read(&mut &*stream, 1)? { Ok(stream) } else { Err(ReadError::Refused) }
        };
        if let Some(stream) = self.take_idle(address) {
            fence.watch(Some(&stream))?;
            match ask_on(stream) {
                // The network or a restart may have closed it while it was idle.
                Err(ReadError::Link(_)) => {}
                answer => return answer,
            }
        }
        fence.watch(None)?;
        let stream = Arc::new(TcpStream::connect_timeout(&address, DIAL_TIMEOUT.min(self.config.timeout))?);
        fence.watch(Some(&stream))?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(self.config.timeout))?;
        stream.set_write_timeout(Some(self.config.timeout))?;
        super::authenticate(&stream, &self.config.secret, Side::Dialer)?;
        ask_on(stream)
    }

    fn take_idle(&self, address: SocketAddr) -> Option<Arc<TcpStream>> {
        let mut idle = self.idle.lock().unwrap();
        idle.retain(|(_, since, _)| since.elapsed() < KEEP_IDLE);
        let newest = idle.iter().rposition(|(peer, ..)| *peer == address)?;
        Some(idle.remove(newest).2)
    }

    fn keep(&self, address: SocketAddr, stream: Arc<TcpStream>) {
        let mut idle = self.idle.lock().unwrap();
        if idle.len() == MAX_IDLE_CONNECTIONS {
            idle.remove(0);
        }
        idle.push((address, Instant::now(), stream));
    }
}

/// Receives `runs` of each page into the arena, checking each batch as it lands.
fn receive(stream: &TcpStream, memory: &dyn KvMemory, pages: &[PageRead], runs: &[Run]) -> Result<usize, ReadError> {
    let layout = memory.layout();
    let page_bytes: usize = runs.iter().map(|run| run.len).sum();
    for batch in pages.chunks(wire::batch_pages(page_bytes)) {
        let mut pieces = batch.iter().flat_map(|page| runs.iter().map(move |run| (page, run)));
        let spans: Vec<Span> = pieces
            .clone()
            .map(|(page, run)| Span { offset: layout.page_offset(page.dst) + run.dst, len: run.len })
            .collect();
        let mut verdict = Ok(());
        let mut fill = |parts: &mut [&mut [u8]]| {
            wire::read_exact(stream, parts)?;
            for (bytes, (page, run)) in parts.iter().zip(&mut pieces) {
                verdict = verdict.and_then(|()| trailer::check(layout, page.tag, run.dst, bytes));
            }
            Ok(())
        };
        // SAFETY: the read's lease holds these pages, which are still filling: no step uses them, and no other read of
        // the room covers these tiles.
        unsafe { memory.write(&spans, &mut fill) }?;
        verdict?;
    }
    Ok(pages.len() * page_bytes)
}
