//! Keeps stored responses on the workers, so that every router sees the same ones and a router holds none.
//!
//! Rendezvous hashing orders the workers for each key. A record goes to the first that answer, and a read goes down the
//! same order. The order only saves calls: routers that list the workers differently still find every record.

use std::sync::Arc;

use baton_request::Failure;
use baton_server::{LinkError, ResponseKey, ResponseRecord, StoreCall};
use futures_util::future::join_all;

use crate::cluster::Cluster;
use crate::worker::{Availability, WorkerHandle};

/// The workers that keep each record, so that it outlives any one of them.
pub(crate) const COPIES: usize = 2;

type Outcome = Result<Option<ResponseRecord>, Failure>;

/// The workers by `rank`, with those that are draining or down last.
pub(crate) fn in_rendezvous_order(cluster: &Cluster, rank: impl Fn(&str) -> [u8; 32]) -> Vec<Arc<WorkerHandle>> {
    let mut workers = cluster.workers();
    workers.sort_by_cached_key(|worker| {
        let is_draining = *worker.availability.borrow() == Availability::Draining;
        (worker.is_down(), is_draining, rank(worker.link.url()))
    });
    workers
}

pub(crate) async fn call(cluster: &Cluster, key: &ResponseKey, call: StoreCall) -> Outcome {
    let mut workers = in_rendezvous_order(cluster, |url| key.rank(url));
    // A frozen worker would hold up every read that misses.
    workers.retain(|worker| !(matches!(call, StoreCall::Get) && worker.is_down()));
    let mut outcomes: Vec<Outcome> = Vec::new();
    let mut rest = &workers[..];
    while !rest.is_empty() {
        let answers = || outcomes.iter().flatten();
        let wanted = match call {
            StoreCall::Put(_) => (COPIES - answers().count()).min(rest.iter().filter(|it| !it.is_down()).count()),
            StoreCall::Get if answers().any(Option::is_some) => 0,
            StoreCall::Get if outcomes.len() < COPIES => 1,
            StoreCall::Get | StoreCall::Delete => rest.len(),
        };
        let Some(next) = rest.split_off(..wanted).filter(|next| !next.is_empty()) else { break };
        outcomes.extend(ask_all(next, key, &call).await);
    }
    // A failure matters if it may hide the only copy, or has left one that was to be deleted.
    let (record, failure) =
        (outcomes.iter().flatten().flatten().next(), outcomes.iter().find_map(|it| it.as_ref().err()));
    match failure {
        Some(failure) if record.is_none() || matches!(call, StoreCall::Delete) => Err(failure.clone()),
        _ => Ok(record.cloned()),
    }
}

async fn ask_all(workers: &[Arc<WorkerHandle>], key: &ResponseKey, call: &StoreCall) -> Vec<Outcome> {
    let ask = async |worker: &Arc<WorkerHandle>| match worker.link.store(key, call.clone()).await {
        Ok(record) => Ok(record),
        // A worker that has ended has lost its records, and one of an older version never had any.
        Err(error) if worker.is_down() || matches!(error, LinkError::Incompatible(_)) => Ok(None),
        Err(error) => {
            worker.poll_soon();
            Err(Failure::Unavailable(format!("a worker's stored responses are out of reach: {error}")))
        }
    };
    join_all(workers.iter().map(ask)).await
}
