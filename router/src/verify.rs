//! Has every worker check its cache, and one of those that share a store check that.

use std::collections::HashSet;

use baton_server::{Link, Scope, WorkerVerdict};
use futures_util::future::join_all;

use crate::cluster::Cluster;

pub(crate) async fn all(cluster: &Cluster, scope: Scope) -> Vec<WorkerVerdict> {
    let workers = cluster.workers();
    let links = || workers.iter().map(|worker| &worker.link);
    let mut verdicts = join_all(links().map(|link| ask(link, Scope { storage: false, ..scope }))).await;
    let mut stores = HashSet::new();
    let scrubs = links().zip(&mut verdicts).filter(|(_, verdict)| {
        scope.storage && verdict.store.as_ref().is_some_and(|store| stores.insert(store.clone()))
    });
    join_all(scrubs.map(async |(link, verdict)| {
        let scrubbed = ask(link, Scope { memory: false, storage: true }).await;
        verdict.storage_objects = scrubbed.storage_objects;
        verdict.storage_passed_over = scrubbed.storage_passed_over;
        verdict.faults.extend(scrubbed.faults);
    }))
    .await;
    for (verdict, worker) in verdicts.iter_mut().zip(&workers) {
        (verdict.url, verdict.role) = (worker.link.url().to_owned(), cluster.roster().role(worker));
    }
    verdicts
}

/// A worker that does not answer has not been shown to be sound.
async fn ask(link: &Link, scope: Scope) -> WorkerVerdict {
    let unchecked = |error| WorkerVerdict { faults: vec![format!("not checked: {error}")], ..WorkerVerdict::default() };
    link.verify(scope).await.unwrap_or_else(unchecked)
}
