//! Drains workers and switches their roles.

use baton_request::Failure;
use baton_server::{Operated, Operation, Role};
use futures_util::future::join_all;

use crate::cluster::Cluster;

pub(crate) async fn apply(
    cluster: &Cluster,
    operation: Operation,
    url: Option<&str>,
) -> Result<Vec<Operated>, Failure> {
    let is_named =
        |&index: &usize| url.is_none_or(|url| cluster.workers[index].link.url() == url.trim_end_matches('/'));
    let chosen: Vec<usize> = (0..cluster.workers.len()).filter(is_named).collect();
    if chosen.is_empty() {
        return Err(Failure::invalid("worker", "the router has no worker at that URL; `baton status` lists them"));
    }
    let takes_a_decoder = chosen.iter().any(|&it| cluster.roster().workers()[it].role == Role::Decode);
    let leaves_none = takes_a_decoder && cluster.roster().decoders().all(|it| chosen.contains(&it));
    if operation == Operation::Switch(Role::Prefill) && leaves_none {
        return Err(Failure::invalid("new_role", "that would leave no decode worker; switch another to decode first"));
    }
    let apply = async |&index: &usize| {
        let link = &cluster.workers[index].link;
        let operated = link.operate(operation).await;
        // So that the next request is routed by it, and streams start to move.
        cluster.refresh(index).await;
        let url = link.url().to_owned();
        match operated {
            Ok(operated) => Ok(Operated { url, ..operated }),
            Err(error) => Err(Failure::Unavailable(format!("{url} was not changed: {error}"))),
        }
    };
    join_all(chosen.iter().map(apply)).await.into_iter().collect()
}
