//! The reader's side. It splits reads into fetches. Each room has its own stripes to each holder, so no transfer waits
//! behind another.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use super::stripe::{PipePool, QueuedFetch, ReadCompletion, Stripe};
use super::{MAX_FETCH_PAGES, Network, PageFetch};
use crate::protocol::{Endpoint, RoomId, TransportKind};
use crate::{Read, ReadDone, ReadError, TransportConfig};

/// A large read is spread over several pipes, because one keeps only one core busy at each end.
const MAX_STRIPES: usize = 4;
const MIN_STRIPE_BYTES: usize = 1 << 20;

/// A holder's address, and the index of a stripe from it.
type StripeId = (SocketAddr, usize);

pub struct Client {
    pool: Arc<PipePool>,
    stripes: Mutex<HashMap<RoomId, HashMap<StripeId, Stripe>>>,
    /// Counts the fetches that a GPU copies, which take the stripes in turn.
    turn: AtomicUsize,
}

impl Client {
    pub fn new(config: TransportConfig, network: Box<dyn Network>) -> Self {
        Self { pool: Arc::new(PipePool::new(config, network)), stripes: Mutex::default(), turn: AtomicUsize::new(0) }
    }

    pub fn endpoint(&self) -> Endpoint {
        self.pool.network.endpoint()
    }

    pub fn read(&self, read: &Read, done: ReadDone) {
        // This reference outlives the lock below, so `done` is never called under the lock.
        let completion = Arc::new(ReadCompletion::new(done));
        let fetches = match self.split(read, &completion) {
            Ok(fetches) => fetches,
            Err(error) => return completion.add(Err(error)),
        };
        let mut rooms = self.stripes.lock().unwrap();
        let stripes = rooms.entry(read.room).or_default();
        for (id @ (peer, _), queued) in fetches {
            stripes.entry(id).or_insert_with(|| Stripe::start(Arc::clone(&self.pool), peer)).push(queued);
        }
    }

    pub fn fence(&self, room: RoomId) {
        self.stripes.lock().unwrap().remove(&room);
    }

    fn split(&self, read: &Read, completion: &Arc<ReadCompletion>) -> Result<Vec<(StripeId, QueuedFetch)>, ReadError> {
        let mut fetches = Vec::new();
        for (group, (memory, pages)) in self.pool.config.memory.iter().zip(&read.pages).enumerate() {
            // One copy kernel fills a GPU, so nothing is gained by dividing its work. Whole fetches take the stripes in
            // turn, so that one is copied while the next is requested.
            let gpu_copies = self.endpoint().kind == TransportKind::Shm && !memory.is_host();
            for (peer, runs) in read.parts(self.endpoint().kind, group, memory.layout())? {
                let bytes = pages.len() * runs.iter().map(|run| run.len).sum::<usize>();
                let stripes = if gpu_copies { 1 } else { (bytes / MIN_STRIPE_BYTES).clamp(1, MAX_STRIPES) };
                let chunks = pages.chunks(pages.len().div_ceil(stripes).clamp(1, MAX_FETCH_PAGES));
                fetches.extend(chunks.enumerate().map(|(index, pages)| {
                    let fetch = PageFetch {
                        export: read.export,
                        group,
                        pages: pages.iter().map(|page| page.src).collect(),
                        runs: runs.iter().map(|run| (run.src, run.len)).collect(),
                    };
                    let queued = QueuedFetch {
                        fetch,
                        pages: pages.to_vec(),
                        runs: runs.clone(),
                        completion: Arc::clone(completion),
                    };
                    let stripe = if gpu_copies {
                        self.turn.fetch_add(1, Ordering::Relaxed) % MAX_STRIPES
                    } else {
                        index % stripes
                    };
                    ((peer, stripe), queued)
                }));
            }
        }
        Ok(fetches)
    }
}
