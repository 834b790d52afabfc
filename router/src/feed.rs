//! Applies each worker's KV events to the prefix index. After a gap or an error that worker's pages are cleared, and a
//! new snapshot fills them in.

use std::convert::Infallible;
use std::time::{Duration, Instant};

use baton_server::LinkError;
use futures_util::StreamExt;
use metrics::{Counter, Gauge};
use tokio::time::timeout;

use crate::cluster::Cluster;
use crate::index::PrefixIndex;
use crate::worker::WorkerHandle;

const SHORTEST_PAUSE: Duration = Duration::from_millis(25);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// A snapshot is applied in parts of this size, so that requests are routed meanwhile.
const IDS_UNDER_ONE_LOCK: usize = 4096;

/// Reads one worker's feed. Dropping it takes the worker's pages out of the index.
struct FeedReader<'a> {
    cluster: &'a Cluster,
    worker: &'a WorkerHandle,
    pages: Gauge,
    state_snapshots: Gauge,
    snapshots: Counter,
}

/// Follows one worker for ever, whenever it is healthy.
pub(crate) async fn follow(cluster: &Cluster, worker: &WorkerHandle) -> Infallible {
    let (labels, mut availability) = (worker.origin.labels(), worker.availability.subscribe());
    let pages = metrics::gauge!("baton_router_worker_indexed_pages", &labels);
    let state_snapshots = metrics::gauge!("baton_router_worker_indexed_states", &labels);
    let snapshots = metrics::counter!("baton_router_worker_snapshots_total", &labels);
    let (reader, mut pause) = (FeedReader { cluster, worker, pages, state_snapshots, snapshots }, SHORTEST_PAUSE);
    loop {
        availability.wait_for(|availability| !availability.is_down()).await.expect("the worker holds the sender");
        let began = Instant::now();
        let broken = tokio::select! {
            Err(error) = reader.read() => Some(error),
            _ = availability.wait_for(|availability| availability.is_down()) => None,
        };
        reader.clear();
        if let Some(error) = broken {
            tracing::debug!(%error, "lost the cache feed of {}", worker.link.url());
            worker.poll_soon();
            pause = if began.elapsed() > LONGEST_PAUSE { SHORTEST_PAUSE } else { LONGEST_PAUSE.min(2 * pause) };
            let _ = timeout(pause, availability.changed()).await;
        }
    }
}

impl FeedReader<'_> {
    async fn read(&self) -> Result<Infallible, LinkError> {
        let mut feed = self.worker.link.cache_feed().await?;
        let mut due = None;
        while let Some(update) = feed.next().await {
            if !due.map_or(update.cleared, |due| update.sequence == due) {
                return Err(LinkError::Incompatible("its feed skipped an update".into()));
            }
            if update.cleared {
                self.clear();
            }
            self.edit_snapshots(|index, slot| {
                index.remove(slot, &update.snapshots_removed);
                index.store(slot, &update.snapshots_stored);
            });
            self.edit(|index, slot| index.remove(slot, &update.removed));
            for ids in update.stored.chunks(IDS_UNDER_ONE_LOCK) {
                self.edit(|index, slot| index.store(slot, ids));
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

    fn clear(&self) {
        self.edit(PrefixIndex::clear);
        self.edit_snapshots(PrefixIndex::clear);
    }

    fn edit(&self, change: impl FnOnce(&mut PrefixIndex, usize)) {
        self.edit_counted(&mut self.cluster.routing().index, &self.pages, change);
    }

    fn edit_snapshots(&self, change: impl FnOnce(&mut PrefixIndex, usize)) {
        self.edit_counted(&mut self.cluster.routing().snapshots, &self.state_snapshots, change);
    }

    fn edit_counted(&self, index: &mut PrefixIndex, count: &Gauge, change: impl FnOnce(&mut PrefixIndex, usize)) {
        let before = index.pages_of(self.worker.slot);
        change(index, self.worker.slot);
        count.increment(index.pages_of(self.worker.slot) as f64 - before as f64);
    }
}

impl Drop for FeedReader<'_> {
    fn drop(&mut self) {
        self.clear();
    }
}
