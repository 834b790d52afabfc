//! Keeps the index true to each worker's feed. Any doubt empties that worker's part, and a new snapshot fills it.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use baton_server::LinkError;
use futures_util::StreamExt;
use metrics::{Counter, Gauge};
use tokio::time::timeout;

use crate::cluster::Cluster;
use crate::index::Index;
use crate::worker::Worker;

const SHORTEST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// A snapshot goes in by parts, so that requests are placed meanwhile.
const IDS_UNDER_ONE_LOCK: usize = 4096;

/// Dropping it takes the worker's pages out of the index.
struct Follower<'a> {
    cluster: &'a Cluster,
    worker: &'a Worker,
    pages: Gauge,
    snapshots: Counter,
}

/// Follows one worker for ever, whenever it is healthy.
pub(crate) async fn follow(cluster: &Cluster, worker: &Worker) -> Infallible {
    let (labels, mut standing) = (worker.origin.labels(), worker.standing.subscribe());
    let pages = metrics::gauge!("baton_router_worker_indexed_pages", &labels);
    let snapshots = metrics::counter!("baton_router_worker_snapshots_total", &labels);
    let (follower, mut pause) = (Follower { cluster, worker, pages, snapshots }, SHORTEST_PAUSE);
    loop {
        standing.wait_for(|standing| !standing.is_down()).await.expect("the worker holds the sender");
        let began = Instant::now();
        let broken = tokio::select! {
            Err(error) = follower.read() => Some(error),
            _ = standing.wait_for(|standing| standing.is_down()) => None,
        };
        follower.edit(Index::clear);
        if let Some(error) = broken {
            tracing::debug!(%error, "lost the cache feed of {}", worker.link.url());
            worker.suspect();
            pause = if began.elapsed() > LONGEST_PAUSE { SHORTEST_PAUSE } else { LONGEST_PAUSE.min(2 * pause) };
            let _ = timeout(pause, standing.changed()).await;
        }
    }
}

impl Follower<'_> {
    async fn read(&self) -> Result<Infallible, LinkError> {
        let mut feed = self.worker.link.cache_feed().await?;
        let mut due = None;
        while let Some(update) = feed.next().await {
            if !due.map_or(update.cleared, |due| update.sequence == due) {
                return Err(LinkError::Stranger("its feed skipped an update".into()));
            }
            if update.cleared {
                self.edit(Index::clear);
            }
            self.edit(|index, seat| index.remove(seat, &update.removed));
            for ids in update.stored.chunks(IDS_UNDER_ONE_LOCK) {
                self.edit(|index, seat| index.store(seat, ids));
                if ids.len() == IDS_UNDER_ONE_LOCK {
                    tokio::task::yield_now().await;
                }
            }
            if due.replace(update.sequence.wrapping_add(1)).is_none() {
                self.snapshots.increment(1);
            }
        }
        Err(LinkError::Lost("its feed ended".into()))
    }

    fn edit(&self, change: impl FnOnce(&mut Index, usize)) {
        let (index, seat) = (&mut self.cluster.placer().index, self.worker.seat);
        let before = index.pages_of(seat);
        change(index, seat);
        self.pages.increment(index.pages_of(seat) as f64 - before as f64);
    }
}

impl Drop for Follower<'_> {
    fn drop(&mut self) {
        self.edit(Index::clear);
    }
}
