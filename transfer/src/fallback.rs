//! The fallback transport. It picks the best transport for each read, and falls back to the next when a link fails.

use std::collections::{HashMap, HashSet};
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use baton_hicache::{PageId, PerGroup};

use crate::protocol::{Endpoint, ExportId, RoomId, TransportKind};
use crate::{Read, ReadDone, ReadError, Transport};

/// How long a transport that could not reach a peer is skipped for the next best.
const SKIP_DURATION: Duration = Duration::from_secs(60);
/// The first backoff: how long reads fail at once after a dial on a peer's last transport has timed out. It doubles
/// each time, up to [`SKIP_DURATION`].
const FIRST_BACKOFF: Duration = Duration::from_secs(2);
/// A restarted peer has new ports, so the table of peers must be bounded.
const MAX_REMEMBERED_PEERS: usize = 4096;

const READS: &str = "baton_transfer_reads_total";

/// Serves on every transport, and reads through the best one that the holders have too.
pub(crate) struct FallbackTransport(Arc<FallbackState>);

struct FallbackState {
    /// The best first.
    transports: Vec<(TransportKind, Box<dyn Transport>)>,
    /// Rooms that have started a read and are not fenced.
    rooms: Mutex<HashSet<RoomId>>,
    /// Each peer and transport that the log has reported as skipped, with the time of its last failure, if it has
    /// failed.
    skipped: Mutex<HashMap<(SocketAddr, usize), Option<Instant>>>,
    /// Each peer whose last dial timed out, with the time and the length of its backoff.
    backoffs: Mutex<HashMap<SocketAddr, (Instant, Duration)>>,
}

impl FallbackTransport {
    pub fn new(transports: Vec<Box<dyn Transport>>) -> Self {
        metrics::describe_counter!(READS, "Reads of a peer's pages, by transport and by how they ended");
        let transports = transports.into_iter().map(|transport| (transport.endpoints()[0].kind, transport)).collect();
        let (rooms, skipped, backoffs) = Default::default();
        Self(Arc::new(FallbackState { transports, rooms, skipped, backoffs }))
    }
}

impl Transport for FallbackTransport {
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
        let offered = |at: &usize| read.holders.iter().all(|holder| holder.address(self.0.transports[*at].0).is_some());
        let mut common: Vec<usize> = (0..self.0.transports.len()).filter(offered).collect();
        self.0.rooms.lock().unwrap().insert(read.room);
        let (Some(&best), Some(&last)) = (common.first(), common.last()) else {
            return done(Err(self.0.nothing_in_common(&read)));
        };
        if best > 0 {
            self.0.skip(&read, best - 1, best, None);
        }
        common.retain(|&at| at == last || !self.0.is_skipped(&read, at));
        self.0.read_on_first(common, read, done);
    }

    fn fence(&self, room: RoomId) {
        self.0.rooms.lock().unwrap().remove(&room);
        self.0.transports.iter().for_each(|(_, transport)| transport.fence(room));
    }
}

impl FallbackState {
    /// Reads through the first of `choices`, and through the next if a link fails.
    fn read_on_first(self: &Arc<Self>, mut choices: Vec<usize>, read: Read, done: ReadDone) {
        let first = choices.remove(0);
        let Some(&next) = choices.first() else { return self.read_on_last(first, read, done) };
        let (state, again) = (Arc::downgrade(self), read.clone());
        let repeat = move |result: Result<usize, ReadError>| {
            let Err(ReadError::Unreachable(cause) | ReadError::Link(cause)) = &result else { return done(result) };
            let Some(state) = state.upgrade() else { return done(result) };
            state.skip(&again, first, next, Some(cause));
            let room = again.room;
            let is_fenced = || !state.rooms.lock().unwrap().contains(&room);
            if is_fenced() {
                return done(Err(ReadError::Fenced));
            }
            state.read_on_first(choices, again, done);
            // A concurrent fence may have missed the new read.
            if is_fenced() {
                state.transports[next].1.fence(room);
            }
        };
        self.read_on(first, read, Box::new(repeat));
    }

    /// Reads through the last transport, with a backoff. Without one, a peer that cannot be dialled would cost every
    /// hand-off the dial's timeout.
    fn read_on_last(self: &Arc<Self>, index: usize, read: Read, done: ReadDone) {
        let Some(peer) = peer_of(&read) else { return self.read_on(index, read, done) };
        let last = self.backoffs.lock().unwrap().get(&peer).copied();
        if last.is_some_and(|(since, backoff)| since.elapsed() < backoff) {
            return done(Err(ReadError::Unreachable(io::Error::other("it did not answer when it was last dialled"))));
        }
        let state = Arc::downgrade(self);
        let note = move |result: Result<usize, ReadError>| {
            if let Some(state) = state.upgrade() {
                let mut backoffs = state.backoffs.lock().unwrap();
                match &result {
                    Err(ReadError::Unreachable(cause)) if cause.kind() == io::ErrorKind::TimedOut => {
                        backoffs.retain(|_, (since, _)| since.elapsed() < 2 * SKIP_DURATION);
                        backoffs.insert(
                            peer,
                            (Instant::now(), last.map_or(FIRST_BACKOFF, |(_, backoff)| SKIP_DURATION.min(2 * backoff))),
                        );
                    }
                    Ok(_) => _ = backoffs.remove(&peer),
                    Err(_) => {}
                }
            }
            done(result);
        };
        self.read_on(index, read, Box::new(note));
    }

    fn read_on(&self, index: usize, read: Read, done: ReadDone) {
        let (kind, transport) = &self.transports[index];
        let kind = kind.name();
        let count = move |result: Result<usize, ReadError>| {
            let outcome = result.as_ref().map_or_else(ReadError::label, |_| "ok");
            metrics::counter!(READS, "transport" => kind, "outcome" => outcome).increment(1);
            done(result);
        };
        transport.read(read, Box::new(count));
    }

    /// Records, and logs once, that the peer is read through transport `taken`, because `better` is not offered or has
    /// failed.
    fn skip(&self, read: &Read, better: usize, taken: usize, failure: Option<&io::Error>) {
        let Some(peer) = peer_of(read) else { return };
        let mut peers = self.skipped.lock().unwrap();
        if peers.len() == MAX_REMEMBERED_PEERS {
            peers.clear();
        }
        if peers.insert((peer, better), failure.map(|_| Instant::now())).is_none() {
            let (better, taken, host) = (self.transports[better].0, self.transports[taken].0, peer.ip());
            match failure {
                Some(cause) if cause.kind() == io::ErrorKind::Unsupported => {
                    tracing::info!("reading from {host} over {taken}, not {better}: {cause}");
                }
                Some(cause) => tracing::warn!("reading from {host} over {taken}: {better} failed: {cause}"),
                None => tracing::info!("reading from {host} over {taken}: it does not offer {better}"),
            }
        }
    }

    fn is_skipped(&self, read: &Read, transport: usize) -> bool {
        let failed = peer_of(read).and_then(|peer| *self.skipped.lock().unwrap().get(&(peer, transport))?);
        failed.is_some_and(|at| at.elapsed() < SKIP_DURATION)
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

/// Identifies a worker by the first port of its first rank.
fn peer_of(read: &Read) -> Option<SocketAddr> {
    Some(read.holders.first()?.endpoints.first()?.address)
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;
    use crate::protocol::Holder;

    type Drained = Box<dyn FnOnce() + Send>;

    /// A transport that keeps its callbacks, so that the test decides when and how each operation ends.
    #[derive(Clone)]
    struct Fake {
        kind: TransportKind,
        reads: Arc<Mutex<Vec<ReadDone>>>,
        revocations: Arc<Mutex<Vec<Drained>>>,
    }

    impl Fake {
        fn finish(&self, result: Result<usize, ReadError>) {
            let done = self.reads.lock().unwrap().pop().unwrap_or_else(|| panic!("{} was not asked", self.kind));
            done(result);
        }
    }

    impl Transport for Fake {
        fn endpoints(&self) -> Vec<Endpoint> {
            vec![Endpoint { kind: self.kind, address: ([127, 0, 0, 1], self.kind as u16).into() }]
        }

        fn grant(&self, _: ExportId, _: PerGroup<Vec<PageId>>) {}

        fn revoke(&self, _: ExportId, done: Box<dyn FnOnce() + Send>) {
            self.revocations.lock().unwrap().push(done);
        }

        fn read(&self, _: Read, done: ReadDone) {
            self.reads.lock().unwrap().push(done);
        }

        fn fence(&self, _: RoomId) {}
    }

    const EXPORT: ExportId = ExportId { boot: 0, room: RoomId(0) };

    fn fake(kind: TransportKind) -> Fake {
        Fake { kind, reads: Arc::default(), revocations: Arc::default() }
    }

    fn auto() -> (FallbackTransport, Fake, Fake) {
        let (rdma, tcp) = (fake(TransportKind::Rdma), fake(TransportKind::Tcp));
        (FallbackTransport::new(vec![Box::new(rdma.clone()), Box::new(tcp.clone())]), rdma, tcp)
    }

    fn read(fallback: &FallbackTransport, peer: &dyn Transport) -> mpsc::Receiver<Result<usize, ReadError>> {
        let holders = Arc::new([Holder { endpoints: peer.endpoints(), layouts: PerGroup::new() }]);
        let (sender, result) = mpsc::channel();
        let read = Read { room: RoomId(1), export: EXPORT, holders, layers: 0..1, pages: PerGroup::new() };
        fallback.read(read, Box::new(move |result| sender.send(result).unwrap()));
        result
    }

    fn unreachable() -> Result<usize, ReadError> {
        Err(ReadError::Unreachable(io::ErrorKind::TimedOut.into()))
    }

    #[test]
    fn rdma_is_taken_when_both_ends_have_it_and_only_a_failed_link_is_tried_again() {
        let (fallback, rdma, tcp) = auto();
        let (both, only_tcp) = (read(&fallback, &fallback), read(&fallback, &tcp));
        rdma.finish(Err(ReadError::Refused));
        tcp.finish(Ok(2));
        assert!(matches!((both.try_recv(), only_tcp.try_recv()), (Ok(Err(ReadError::Refused)), Ok(Ok(2)))));
    }

    #[test]
    fn when_rdma_cannot_connect_the_read_and_those_after_it_take_tcp() {
        let (fallback, rdma, tcp) = auto();
        let first = read(&fallback, &fallback);
        rdma.finish(unreachable());
        tcp.finish(Ok(1));
        let second = read(&fallback, &fallback);
        tcp.finish(Ok(2));
        assert!(matches!((first.try_recv(), second.try_recv()), (Ok(Ok(1)), Ok(Ok(2)))));
    }

    #[test]
    fn of_three_transports_each_is_passed_over_only_for_its_own_failure() {
        let fakes = [TransportKind::Shm, TransportKind::Rdma, TransportKind::Tcp].map(fake);
        let fallback = FallbackTransport::new(fakes.iter().map(|fake| Box::new(fake.clone()) as _).collect());
        for tried in [&fakes[..2], &fakes[1..2], &fakes[1..], &fakes[2..]] {
            let (result, (last, failing)) = (read(&fallback, &fallback), tried.split_last().unwrap());
            failing.iter().for_each(|fake| fake.finish(unreachable()));
            last.finish(Ok(1));
            assert!(matches!(result.try_recv(), Ok(Ok(1))));
        }
    }

    #[test]
    fn a_peer_that_no_transport_can_dial_is_not_dialled_for_the_next_read() {
        let (fallback, rdma, tcp) = auto();
        let first = read(&fallback, &fallback);
        [rdma, tcp].iter().for_each(|transport| transport.finish(unreachable()));
        for result in [first, read(&fallback, &fallback)] {
            assert!(matches!(result.try_recv(), Ok(Err(ReadError::Unreachable(_)))));
        }
    }

    #[test]
    fn a_read_is_not_repeated_after_its_fence() {
        let (fallback, rdma, _) = auto();
        let result = read(&fallback, &fallback);
        fallback.fence(RoomId(1));
        rdma.finish(unreachable());
        assert!(matches!(result.try_recv(), Ok(Err(ReadError::Fenced))));
    }

    #[test]
    fn pages_are_given_back_only_when_every_transport_has_drained() {
        let ((fallback, rdma, tcp), (sender, drained)) = (auto(), mpsc::channel());
        fallback.revoke(EXPORT, Box::new(move || sender.send(()).unwrap()));
        for transport in [tcp, rdma] {
            assert!(drained.try_recv().is_err());
            transport.revocations.lock().unwrap().pop().unwrap()();
        }
        assert!(drained.try_recv().is_ok());
    }
}
