//! Has every worker check its cache, and one of those that share a store check that.

use std::collections::HashSet;

use baton_server::{VerifyScope, WorkerClient, WorkerVerifyReport};
use futures_util::future::join_all;

use crate::cluster::Cluster;

pub(crate) async fn all(cluster: &Cluster, scope: VerifyScope) -> Vec<WorkerVerifyReport> {
    let workers = cluster.workers();
    let links = || workers.iter().map(|worker| &worker.link);
    let mut reports = join_all(links().map(|link| ask(link, VerifyScope { storage: false, ..scope }))).await;
    let mut stores = HashSet::new();
    let scrubs = links()
        .zip(&mut reports)
        .filter(|(_, report)| scope.storage && report.store.as_ref().is_some_and(|store| stores.insert(store.clone())));
    join_all(scrubs.map(async |(link, report)| {
        let scrubbed = ask(link, VerifyScope { memory: false, storage: true }).await;
        report.storage_objects = scrubbed.storage_objects;
        report.storage_passed_over = scrubbed.storage_passed_over;
        report.faults.extend(scrubbed.faults);
    }))
    .await;
    for (report, worker) in reports.iter_mut().zip(&workers) {
        (report.url, report.role) = (worker.link.url().to_owned(), cluster.registry().role(worker));
    }
    reports
}

/// A worker that does not answer has not been shown to be sound.
async fn ask(link: &WorkerClient, scope: VerifyScope) -> WorkerVerifyReport {
    let unchecked =
        |error| WorkerVerifyReport { faults: vec![format!("not checked: {error}")], ..WorkerVerifyReport::default() };
    link.verify(scope).await.unwrap_or_else(unchecked)
}
