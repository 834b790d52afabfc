//! Drains workers and switches their roles.

use std::sync::Arc;

use baton_request::Failure;
use baton_server::{Operation, OperationResult, Role};
use futures_util::future::join_all;

use crate::cluster::Cluster;
use crate::registry::WorkerRegistry;
use crate::worker::WorkerHandle;

pub(crate) async fn apply(
    cluster: &Cluster,
    operation: Operation,
    url: Option<&str>,
) -> Result<Vec<OperationResult>, Failure> {
    let mut chosen = cluster.workers();
    chosen.retain(|worker| url.is_none_or(|url| worker.link.url() == url.trim_end_matches('/')));
    if chosen.is_empty() {
        return Err(Failure::invalid("worker", "the router has no worker at that URL; `baton status` lists them"));
    }
    if operation == Operation::Switch(Role::Prefill) && are_the_last_decoders(&chosen, &cluster.registry()) {
        return Err(Failure::invalid("new_role", "that would leave no decode worker; switch another to decode first"));
    }
    let outcomes = join_all(chosen.iter().map(|worker| apply_to(cluster, worker, operation))).await;
    let changed: Vec<&str> = outcomes.iter().flatten().map(|operated| operated.url.as_str()).collect();
    let others =
        if changed.is_empty() { String::new() } else { format!("; these were changed: {}", changed.join(", ")) };
    outcomes
        .into_iter()
        .map(|outcome| outcome.map_err(|failure| Failure::Unavailable(format!("{failure}{others}"))))
        .collect()
}

/// Changes one worker, or says why it was not changed.
pub(crate) async fn apply_to(
    cluster: &Cluster,
    worker: &WorkerHandle,
    operation: Operation,
) -> Result<OperationResult, String> {
    let operated = worker.link.operate(operation).await;
    // So that the next request is routed by it, and streams start to move.
    cluster.refresh(worker).await;
    let url = worker.link.url().to_owned();
    match operated {
        Ok(operated) => Ok(OperationResult { url, ..operated }),
        Err(error) => Err(format!("{url} was not changed: {error}")),
    }
}

pub(crate) fn are_the_last_decoders(chosen: &[Arc<WorkerHandle>], registry: &WorkerRegistry) -> bool {
    chosen.iter().any(|worker| registry.role(worker) == Role::Decode)
        && registry.decoders().all(|slot| chosen.iter().any(|worker| worker.slot == slot))
}
