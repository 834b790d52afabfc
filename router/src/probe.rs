//! Asks every worker how much of a prompt it holds.

use baton_request::{Namespace, TokenId};
use baton_server::WorkerProbe;
use futures_util::future::join_all;

use crate::cluster::Cluster;

/// A worker that does not answer is listed with the reason, and hides nothing of the others.
pub(crate) async fn all(cluster: &Cluster, prompt: &[TokenId], namespace: &Namespace) -> Vec<WorkerProbe> {
    let workers = cluster.workers();
    let answers = join_all(workers.iter().map(|worker| worker.link.probe(prompt, namespace))).await;
    let registry = cluster.registry();
    let workers = workers.iter().zip(answers).map(|(worker, answer)| WorkerProbe {
        url: worker.link.url().to_owned(),
        role: registry.role(worker),
        error: answer.as_ref().err().map(ToString::to_string),
        cached_tokens: answer.ok(),
    });
    workers.collect()
}
