//! Health checks: the task that polls one worker, and follows its KV events, for as long as it is registered.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout};

use crate::cluster::Cluster;
use crate::worker::WorkerHandle;
use crate::{Policy, changes, feed};

/// How often a worker is polled while it is down. It is also the least time between any two polls of a worker.
const EAGER_INTERVAL: Duration = Duration::from_millis(25);
/// A worker that has been down this long is not just restarting, and is asked ten times less often.
const EAGER_PERIOD: Duration = Duration::from_secs(60);

/// Follows a worker's health and cache until it has left.
pub(crate) async fn watch(cluster: Arc<Cluster>, worker: Arc<WorkerHandle>) {
    loop {
        tokio::select! {
            () = poll(&cluster, &worker) => {}
            never = changes::follow(&cluster, &worker) => match never {},
            never = feed::follow(&cluster, &worker), if cluster.policy == Policy::CacheAware => match never {},
        }
        // The feed has taken its pages out of the index, so the slot is clean for the next worker.
        if cluster.edit_registry(|registry| registry.remove_if_unused(&worker)) {
            return;
        }
    }
}

async fn poll(cluster: &Cluster, worker: &WorkerHandle) {
    let mut last_healthy = Instant::now();
    while !cluster.registry().entry(worker.slot).is_unused() {
        cluster.refresh(worker).await;
        if worker.is_down() {
            sleep(if last_healthy.elapsed() < EAGER_PERIOD { EAGER_INTERVAL } else { 10 * EAGER_INTERVAL }).await;
        } else {
            let polled = Instant::now();
            if timeout(cluster.poll_interval, worker.poll_requested.notified()).await.is_ok() {
                sleep(EAGER_INTERVAL.saturating_sub(polled.elapsed())).await;
            }
            last_healthy = Instant::now();
        }
    }
}
