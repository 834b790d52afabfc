//! Keeps the index true to each worker's feed. Any doubt empties that worker's part, and a new snapshot fills it.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_server::LinkError;
use futures_util::StreamExt;
use metrics::{Counter, Gauge};
use tokio::time::timeout;

use crate::cluster::Cluster;
use crate::index::Index;

const SHORTEST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// A snapshot goes in by parts, so that requests are placed meanwhile.
const IDS_UNDER_ONE_LOCK: usize = 4096;

struct Follower {
    cluster: Arc<Cluster>,
    worker: usize,
    pages: Gauge,
    snapshots: Counter,
}

/// Follows one worker for ever, whenever it is healthy.
pub(crate) async fn follow(cluster: Arc<Cluster>, worker: usize) {
    let (labels, mut standing) = (&cluster.workers[worker].labels, cluster.workers[worker].standing.subscribe());
    let pages = metrics::gauge!("baton_router_worker_indexed_pages", labels);
    let snapshots = metrics::counter!("baton_router_worker_snapshots_total", labels);
    let (follower, mut pause) = (Follower { cluster, worker, pages, snapshots }, SHORTEST_PAUSE);
    loop {
        standing.wait_for(|standing| !standing.is_down()).await.expect("the cluster holds the sender");
        let began = Instant::now();
        let broken = tokio::select! {
            Err(error) = follower.read() => Some(error),
            _ = standing.wait_for(|standing| standing.is_down()) => None,
        };
        follower.edit(|index| index.clear(worker));
        if let Some(error) = broken {
            let worker = &follower.cluster.workers[worker];
            tracing::debug!(%error, "lost the cache feed of {}", worker.link.url());
            worker.suspect();
            pause = if began.elapsed() > LONGEST_PAUSE { SHORTEST_PAUSE } else { LONGEST_PAUSE.min(2 * pause) };
            let _ = timeout(pause, standing.changed()).await;
        }
    }
}

impl Follower {
    async fn read(&self) -> Result<Infallible, LinkError> {
        let mut feed = self.cluster.workers[self.worker].link.cache_feed().await?;
        let mut due = None;
        while let Some(update) = feed.next().await {
            if !due.map_or(update.cleared, |due| update.sequence == due) {
                return Err(LinkError::Stranger("its feed skipped an update".into()));
            }
            if update.cleared {
                self.edit(|index| index.clear(self.worker));
            }
            self.edit(|index| index.remove(self.worker, &update.removed));
            for ids in update.stored.chunks(IDS_UNDER_ONE_LOCK) {
                self.edit(|index| index.store(self.worker, ids));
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

    fn edit(&self, change: impl FnOnce(&mut Index)) {
        let index = &mut self.cluster.placer().index;
        change(index);
        self.pages.set(index.pages_of(self.worker) as f64);
    }
}
