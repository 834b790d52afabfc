//! Splits reads into fetches. Each room has a lane to each holder, so no transfer waits behind another.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use super::lane::{Lane, Outcome, Piece, Pool};
use super::{Fetch, Network, PAGES_IN_A_FETCH};
use crate::protocol::{Endpoint, RoomId};
use crate::{Read, ReadDone, ReadError, TransportConfig};

pub struct Client {
    pool: Arc<Pool>,
    lanes: Mutex<HashMap<RoomId, HashMap<SocketAddr, Lane>>>,
}

impl Client {
    pub fn new(config: TransportConfig, network: Box<dyn Network>) -> Self {
        Self { pool: Arc::new(Pool::new(config, network)), lanes: Mutex::default() }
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
        for (peer, piece) in pieces {
            lanes.entry(peer).or_insert_with(|| Lane::start(Arc::clone(&self.pool), peer)).push(piece);
        }
    }

    pub fn fence(&self, room: RoomId) {
        self.lanes.lock().unwrap().remove(&room);
    }

    fn split(&self, read: &Read, outcome: &Arc<Outcome>) -> Result<Vec<(SocketAddr, Piece)>, ReadError> {
        let mut pieces = Vec::new();
        for (group, (memory, pages)) in self.pool.config.memory.iter().zip(&read.pages).enumerate() {
            for (peer, runs) in read.parts(self.endpoint().kind, group, memory.layout())? {
                pieces.extend(pages.chunks(PAGES_IN_A_FETCH).map(|pages| {
                    let fetch = Fetch {
                        export: read.export,
                        group,
                        pages: pages.iter().map(|page| page.src).collect(),
                        runs: runs.iter().map(|run| (run.src, run.len)).collect(),
                    };
                    (peer, Piece { fetch, pages: pages.to_vec(), runs: runs.clone(), outcome: Arc::clone(outcome) })
                }));
            }
        }
        Ok(pieces)
    }
}
