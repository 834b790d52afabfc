//! Splits reads into fetches. Each room has its own lanes to each holder, so no transfer waits behind another.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use super::lane::{Lane, Outcome, Piece, Pool};
use super::{Fetch, Network, PAGES_IN_A_FETCH};
use crate::protocol::{Endpoint, RoomId, TransportKind};
use crate::{Read, ReadDone, ReadError, TransportConfig};

/// A large read is spread over several pipes, because one keeps only one core busy at each end.
const MAX_STRIPES: usize = 4;
const MIN_STRIPE_BYTES: usize = 1 << 20;

/// A holder, and one of the stripes from it.
type LaneId = (SocketAddr, usize);

pub struct Client {
    pool: Arc<Pool>,
    lanes: Mutex<HashMap<RoomId, HashMap<LaneId, Lane>>>,
    /// The stripe of the next fetch from shared memory.
    turn: AtomicUsize,
}

impl Client {
    pub fn new(config: TransportConfig, network: Box<dyn Network>) -> Self {
        Self { pool: Arc::new(Pool::new(config, network)), lanes: Mutex::default(), turn: AtomicUsize::new(0) }
    }

    pub fn endpoint(&self) -> Endpoint {
        self.pool.network.endpoint()
    }

    pub fn read(&self, read: &Read, done: ReadDone) {
        // It outlives the lock below, so `done` is never called under it.
        let outcome = Arc::new(Outcome::new(done));
        let pieces = match self.split(read, &outcome) {
            Ok(pieces) => pieces,
            Err(error) => return outcome.add(Err(error)),
        };
        let mut rooms = self.lanes.lock().unwrap();
        let lanes = rooms.entry(read.room).or_default();
        for (id @ (peer, _), piece) in pieces {
            lanes.entry(id).or_insert_with(|| Lane::start(Arc::clone(&self.pool), peer)).push(piece);
        }
    }

    pub fn fence(&self, room: RoomId) {
        self.lanes.lock().unwrap().remove(&room);
    }

    fn split(&self, read: &Read, outcome: &Arc<Outcome>) -> Result<Vec<(LaneId, Piece)>, ReadError> {
        // One kernel fills a GPU, so nothing is gained by dividing its work. Whole fetches take the stripes in turn, so
        // that one is copied while the next is asked for.
        let (mut pieces, is_shm) = (Vec::new(), self.endpoint().kind == TransportKind::Shm);
        for (group, (memory, pages)) in self.pool.config.memory.iter().zip(&read.pages).enumerate() {
            for (peer, runs) in read.parts(self.endpoint().kind, group, memory.layout())? {
                let bytes = pages.len() * runs.iter().map(|run| run.len).sum::<usize>();
                let stripes = if is_shm { 1 } else { (bytes / MIN_STRIPE_BYTES).clamp(1, MAX_STRIPES) };
                let fetches = pages.chunks(pages.len().div_ceil(stripes).clamp(1, PAGES_IN_A_FETCH));
                pieces.extend(fetches.enumerate().map(|(index, pages)| {
                    let fetch = Fetch {
                        export: read.export,
                        group,
                        pages: pages.iter().map(|page| page.src).collect(),
                        runs: runs.iter().map(|run| (run.src, run.len)).collect(),
                    };
                    let piece =
                        Piece { fetch, pages: pages.to_vec(), runs: runs.clone(), outcome: Arc::clone(outcome) };
                    let stripe =
                        if is_shm { self.turn.fetch_add(1, Ordering::Relaxed) % MAX_STRIPES } else { index % stripes };
                    ((peer, stripe), piece)
                }));
            }
        }
        Ok(pieces)
    }
}
