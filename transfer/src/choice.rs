//! The transports that a rank runs, and which of them each read takes.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use baton_hicache::{PageId, PerGroup};

use crate::protocol::{Endpoint, ExportId, RoomId, TransportKind};
use crate::tcp::TcpTransport;
use crate::{Read, ReadDone, ReadError, Transport, TransportConfig};

/// How long a transport that could not reach a peer is passed over for the next best.
const PASS_OVER: Duration = Duration::from_secs(60);
/// A restarted peer has new ports, so what is remembered of peers must be forgotten some time.
const MAX_REMEMBERED_PEERS: usize = 4096;

/// Which transports a rank runs.
#[derive(Clone, Debug, Default)]
pub struct TransportChoice {
    /// This one alone. Without it: RDMA where both ends have it, and otherwise TCP.
    pub only: Option<TransportKind>,
}

/// A transport that was asked for cannot work here.
#[derive(Debug, thiserror::Error)]
#[error("the {kind} transport cannot start: {reason}")]
pub struct StartError {
    kind: TransportKind,
    reason: String,
}

impl TransportChoice {
    /// Binds a port for each transport and starts serving. Dropping the result closes the ports and cuts every link.
    pub fn start(&self, config: &TransportConfig) -> Result<Box<dyn Transport>, StartError> {
        let start = |kind| self.start_one(kind, config.clone()).map_err(|reason| StartError { kind, reason });
        let transports = match self.only {
            Some(kind) => vec![start(kind)?],
            None => {
                let rdma = start(TransportKind::Rdma);
                let rdma = rdma.inspect_err(|error| tracing::info!("KV pages travel over TCP: {}", error.reason));
                rdma.into_iter().chain([start(TransportKind::Tcp)?]).collect()
            }
        };
        Ok(Box::new(Ranked::new(transports)))
    }

    fn start_one(&self, kind: TransportKind, config: TransportConfig) -> Result<Box<dyn Transport>, String> {
        fn boxed(started: Result<impl Transport + 'static, impl ToString>) -> Result<Box<dyn Transport>, String> {
            started.map(|transport| Box::new(transport) as _).map_err(|error| error.to_string())
        }
        match kind {
            TransportKind::Tcp => boxed(TcpTransport::start(config)),
            TransportKind::Quic => Err("this build has no QUIC transport".into()),
            TransportKind::Rdma => Err("this build has no RDMA support (the cargo feature `rdma`)".into()),
        }
    }
}

/// Serves on every transport, and reads through the best one that the holders have too.
struct Ranked(Arc<Shared>);

struct Shared {
    /// The best first.
    transports: Vec<(TransportKind, Box<dyn Transport>)>,
    /// Rooms that have read and are not fenced. A read is repeated only with this locked, so never after its fence.
    rooms: Mutex<HashSet<RoomId>>,
    /// Peers that were told of in the log, and when the best transport last failed to reach each, if it has.
    passed_over: Mutex<HashMap<SocketAddr, Option<Instant>>>,
}

impl Ranked {
    fn new(transports: Vec<Box<dyn Transport>>) -> Self {
        let transports = transports.into_iter().map(|transport| (transport.endpoints()[0].kind, transport)).collect();
        Self(Arc::new(Shared { transports, rooms: Mutex::default(), passed_over: Mutex::default() }))
    }
}

impl Transport for Ranked {
    fn endpoints(&self) -> Vec<Endpoint> {
        self.0.transports.iter().flat_map(|(_, transport)| transport.endpoints()).collect()
    }

    fn grant(&self, export: ExportId, pages: PerGroup<Vec<PageId>>) {
        self.0.transports.iter().for_each(|(_, transport)| transport.grant(export, pages.clone()));
    }

    fn revoke(&self, export: ExportId, done: Box<dyn FnOnce() + Send>) {
        let done = Arc::new(Mutex::new(done));
        let shares = vec![done; self.0.transports.len()];
        for ((_, transport), share) in self.0.transports.iter().zip(shares) {
            let leave = move || Arc::into_inner(share).map_or((), |done| done.into_inner().unwrap()());
            transport.revoke(export, Box::new(leave));
        }
    }

    fn read(&self, read: Read, done: ReadDone) {
        let offered = |kind| read.holders.iter().all(|holder| holder.address(kind).is_some());
        let common: Vec<usize> = (0..self.0.transports.len()).filter(|&at| offered(self.0.transports[at].0)).collect();
        self.0.rooms.lock().unwrap().insert(read.room);
        let first = match common[..] {
            [] => return done(Err(self.0.nothing_in_common(&read))),
            [0] => 0,
            [only] => {
                self.0.pass_over(&read, only, None);
                only
            }
            [_, next, ..] if self.0.is_passed_over(&read) => next,
            [best, next, ..] => {
                let done = repeat_if_unreachable(Arc::downgrade(&self.0), read.clone(), next, done);
                return self.0.transports[best].1.read(read, done);
            }
        };
        self.0.transports[first].1.read(read, done);
    }

    fn fence(&self, room: RoomId) {
        self.0.rooms.lock().unwrap().remove(&room);
        self.0.transports.iter().for_each(|(_, transport)| transport.fence(room));
    }
}

fn repeat_if_unreachable(shared: Weak<Shared>, read: Read, next: usize, done: ReadDone) -> ReadDone {
    Box::new(move |result| {
        let Err(ReadError::Unreachable(cause)) = &result else { return done(result) };
        let Some(shared) = shared.upgrade() else { return done(result) };
        shared.pass_over(&read, next, Some(cause));
        let rooms = shared.rooms.lock().unwrap();
        if rooms.contains(&read.room) {
            shared.transports[next].1.read(read, done);
        } else {
            drop(rooms);
            done(Err(ReadError::Fenced));
        }
    })
}

impl Shared {
    /// Notes that the read's peer is read through transport `taken`, because the best is not offered or has failed.
    fn pass_over(&self, read: &Read, taken: usize, failure: Option<&io::Error>) {
        let Some(peer) = peer_of(read) else { return };
        let mut peers = self.passed_over.lock().unwrap();
        if peers.len() == MAX_REMEMBERED_PEERS {
            peers.clear();
        }
        if peers.insert(peer, failure.map(|_| Instant::now())).is_none() {
            let (best, taken, host) = (self.transports[0].0, self.transports[taken].0, peer.ip());
            match failure {
                Some(cause) => tracing::warn!("reading from {host} over {taken}: {best} cannot connect: {cause}"),
                None => tracing::info!("reading from {host} over {taken}: it does not offer {best}"),
            }
        }
    }

    fn is_passed_over(&self, read: &Read) -> bool {
        let failed = peer_of(read).and_then(|peer| *self.passed_over.lock().unwrap().get(&peer)?);
        failed.is_some_and(|at| at.elapsed() < PASS_OVER)
    }

    fn nothing_in_common(&self, read: &Read) -> ReadError {
        let names = |kinds: &mut dyn Iterator<Item = TransportKind>| {
            let kinds: HashSet<_> = kinds.collect();
            let present = TransportKind::ALL.iter().filter(|kind| kinds.contains(kind));
            present.map(TransportKind::to_string).collect::<Vec<_>>().join(" or ")
        };
        let theirs = read.holders.iter().flat_map(|holder| &holder.endpoints);
        ReadError::NoCommonTransport {
            here: names(&mut self.transports.iter().map(|(kind, _)| *kind)),
            there: names(&mut theirs.map(|endpoint| endpoint.kind)),
        }
    }
}

/// A worker is known by the first port of its first rank.
fn peer_of(read: &Read) -> Option<SocketAddr> {
    Some(read.holders.first()?.endpoints.first()?.address)
}
