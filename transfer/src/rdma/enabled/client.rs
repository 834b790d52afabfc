//! The reader's side. Each room has a thread, and a link of its own while it reads, so no transfer waits behind
//! another.

use std::collections::HashMap;
use std::io;
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use super::nics::Nics;
use super::reader::ReaderLink;
use super::wire::{self, Request};
use crate::pipes::{HANDSHAKE_TIMEOUT, PageFetch};
use crate::protocol::{RoomId, TransportKind};
use crate::secret::Side;
use crate::{Read, ReadDone, ReadError, TransportConfig};

/// An idle link is reused for at most this long.
pub const MAX_IDLE_TIME: Duration = Duration::from_secs(60);
const MAX_IDLE_LINKS: usize = 32;

pub struct Client {
    pub(super) pool: Arc<LinkPool>,
    rooms: Mutex<HashMap<RoomId, Room>>,
}

/// The idle links and the settings that every room shares.
pub(super) struct LinkPool {
    config: TransportConfig,
    nics: Arc<Nics>,
    /// Oldest first.
    pub(super) idle: Mutex<Vec<(SocketAddr, Instant, ReaderLink)>>,
}

/// The handle to a room's thread. Dropping it is the fence: the link is closed, queued reads fail, and the thread ends.
struct Room {
    queue: mpsc::Sender<(Read, ReadDone)>,
    fence: Arc<Mutex<Fence>>,
}

#[derive(Default)]
struct Fence {
    raised: bool,
    stream: Option<Arc<TcpStream>>,
}

impl Client {
    pub fn new(config: TransportConfig, nics: Arc<Nics>) -> Self {
        Self { pool: Arc::new(LinkPool { config, nics, idle: Mutex::default() }), rooms: Mutex::default() }
    }

    pub fn read(&self, read: Read, done: ReadDone) {
        let start = || Room::start(Arc::clone(&self.pool));
        let queued = self.rooms.lock().unwrap().entry(read.room).or_insert_with(start).queue.send((read, done));
        if let Err(mpsc::SendError((_, done))) = queued {
            done(Err(io::Error::other("no thread could be started for it").into()));
        }
    }

    pub fn fence(&self, room: RoomId) {
        self.rooms.lock().unwrap().remove(&room);
    }
}

impl LinkPool {
    fn take(&self, peer: SocketAddr) -> Option<ReaderLink> {
        let mut idle = self.idle.lock().unwrap();
        idle.retain(|(_, since, _)| since.elapsed() < MAX_IDLE_TIME);
        let newest = idle.iter().rposition(|(other, ..)| *other == peer)?;
        Some(idle.remove(newest).2)
    }

    fn put_back(&self, peer: SocketAddr, link: ReaderLink) {
        let mut idle = self.idle.lock().unwrap();
        if idle.len() == MAX_IDLE_LINKS {
            idle.remove(0);
        }
        idle.push((peer, Instant::now(), link));
    }
}

impl Room {
    fn start(pool: Arc<LinkPool>) -> Self {
        let (queue, reads) = mpsc::channel::<(Read, ReadDone)>();
        let fence = Arc::default();
        let mut reader = RoomReader { pool, fence: Arc::clone(&fence), unreachable: None };
        // If the thread cannot start, its queue closes and the reads fail.
        let _ = std::thread::Builder::new().name("rdma-read".into()).spawn(move || {
            for (read, done) in reads {
                let result = reader.read(&read);
                done(reader.set_active_stream(None).and(result));
            }
        });
        Self { queue, fence }
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        let mut fence = self.fence.lock().unwrap();
        fence.raised = true;
        if let Some(stream) = &fence.stream {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }
}

struct RoomReader {
    pool: Arc<LinkPool>,
    fence: Arc<Mutex<Fence>>,
    /// The last peer that could not be reached, and why. Finding that there is no fabric takes seconds, so the queued
    /// reads fail without trying again.
    unreachable: Option<(SocketAddr, String)>,
}

impl RoomReader {
    fn read(&mut self, read: &Read) -> Result<usize, ReadError> {
        let (pool, mut bytes) = (Arc::clone(&self.pool), 0);
        for (group, (memory, pages)) in pool.config.memory.iter().zip(&read.pages).enumerate() {
            for (peer, runs) in read.parts(TransportKind::Rdma, group, memory.layout())? {
                for pages in pages.chunks(wire::MAX_FETCH_PAGES) {
                    let request = Request::Open(PageFetch {
                        export: read.export,
                        group,
                        pages: pages.iter().map(|page| page.src).collect(),
                        runs: runs.iter().map(|run| (run.src, run.len)).collect(),
                    });
                    // SAFETY: the read's lease holds these pages, which are still filling: no step uses them, and no
                    // other read of the room covers these tiles.
                    let link = unsafe { self.open(peer, &request)?.pull(group, pages, &runs) }?;
                    self.set_active_stream(None)?;
                    pool.put_back(peer, link);
                    bytes += pages.len() * runs.iter().map(|run| run.len).sum::<usize>();
                }
            }
        }
        Ok(bytes)
    }

    /// Returns a link on which the holder has allowed `request`.
    fn open(&mut self, peer: SocketAddr, request: &Request) -> Result<ReaderLink, ReadError> {
        let timeout = self.pool.config.timeout;
        self.set_active_stream(None)?;
        if let Some(link) = self.pool.take(peer) {
            self.set_active_stream(Some(&link.stream))?;
            match link.open(request, HANDSHAKE_TIMEOUT.min(timeout)) {
                // The network or a restart may have closed the link silently while it was idle.
                Err(ReadError::Link(_)) => self.set_active_stream(None)?,
                answer => return answer.map(|()| link),
            }
        }
        if let Some((_, cause)) = self.unreachable.as_ref().filter(|(other, _)| *other == peer) {
            return Err(ReadError::Unreachable(io::Error::other(cause.as_str())));
        }
        let link = self.dial(peer).map_err(|error| {
            self.unreachable = Some((peer, error.to_string()));
            ReadError::Unreachable(error)
        })?;
        link.open(request, timeout).map(|()| link)
    }

    fn dial(&self, peer: SocketAddr) -> io::Result<ReaderLink> {
        let LinkPool { config, nics, .. } = &*self.pool;
        let stream = Arc::new(TcpStream::connect_timeout(&peer, HANDSHAKE_TIMEOUT.min(config.timeout))?);
        self.set_active_stream(Some(&stream)).map_err(io::Error::other)?;
        wire::handshake(&stream, config, Side::Dialer)?;
        ReaderLink::connect(nics, stream, config.timeout)
    }

    /// Sets the connection that a fence must close, if any. Fails if the room is already fenced.
    fn set_active_stream(&self, stream: Option<&Arc<TcpStream>>) -> Result<(), ReadError> {
        let mut fence = self.fence.lock().unwrap();
        fence.stream = stream.cloned();
        if fence.raised { Err(ReadError::Fenced) } else { Ok(()) }
    }
}
