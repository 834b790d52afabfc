//! Adds and removes workers for `/workers`, and keeps the registry in step with the roster that routers share.
//!
//! A change goes into this router's roster and then to every worker. Another router, or this one after a restart, finds
//! it there at its next poll. The roster overrides `--prefill` and `--decode`, but not `--discover`.

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use baton_request::Failure;
use baton_server::{OperationResult, Role, Roster};
use futures_util::future::join_all;
use tokio::task::JoinSet;

use crate::cluster::Cluster;
use crate::operate::are_the_last_decoders;
use crate::worker::{WorkerHandle, WorkerOrigin};
use crate::{RouterConfig, monitor};

/// The `worker` label of the metrics of all workers that were added.
const ADDED: &str = "/workers";
const MAX_URL_BYTES: usize = 300;

/// Admits the roster's workers and watches them. It never returns.
pub(crate) async fn follow(cluster: Arc<Cluster>, config: RouterConfig) {
    let (mut watchers, mut roster) = (JoinSet::new(), cluster.roster.subscribe());
    loop {
        let newcomers = admit_listed(&cluster, &config);
        watchers.extend(newcomers.into_iter().map(|worker| monitor::watch(Arc::clone(&cluster), worker)));
        // A worker that is listed again in another role is admitted only once its old entry has gone.
        let _ = tokio::time::timeout(cluster.poll_interval, roster.changed()).await;
        while watchers.try_join_next().is_some() {}
    }
}

fn admit_listed(cluster: &Cluster, config: &RouterConfig) -> Vec<Arc<WorkerHandle>> {
    let roster = cluster.roster.borrow().clone();
    let admit = |(url, role): (&str, Option<Role>)| {
        let role = role.filter(|_| cluster.registry().at_url(url).is_none())?;
        let link = config.checked_link(&url.parse().ok()?).ok()?;
        cluster.admit(link, WorkerOrigin { role, name: ADDED.into(), is_discovered: false })
    };
    let newcomers = roster.listings().filter_map(admit).collect::<Vec<_>>();
    if !newcomers.is_empty() {
        // One of them may have been removed since the roster was read.
        cluster.apply_roster();
    }
    newcomers
}

pub(crate) async fn add(
    cluster: &Cluster,
    config: &RouterConfig,
    url: &str,
    role: Role,
) -> Result<OperationResult, Failure> {
    let invalid = |why: String| Failure::invalid("url", why);
    if url.len() > MAX_URL_BYTES {
        return Err(invalid(format!("a worker's URL has at most {MAX_URL_BYTES} bytes")));
    }
    let parsed = url.parse().map_err(|error| invalid(format!("url is not like http://HOST:PORT: {error}")))?;
    let url = config.checked_link(&parsed).map_err(invalid)?.url().to_owned();
    let role = match cluster.registry().at_url(&url).filter(|entry| entry.listed) {
        Some(entry) if entry.worker.origin.is_discovered => return Err(discovered()),
        // Adding a worker again changes nothing, whatever role it has been switched to.
        Some(entry) if entry.effective.healthy && entry.effective.role == role => entry.worker.origin.role,
        Some(entry) if entry.effective.healthy && entry.worker.origin.role != role => {
            let message = format!("it is a {} worker; /pd_role_switch changes that", entry.effective.role);
            return Err(Failure::invalid("worker_type", message));
        }
        _ => role,
    };
    let others = cluster.roster.borrow().listings().filter(|&(other, role)| role.is_some() && other != url).count();
    if others >= Roster::MAX_WORKERS {
        return Err(invalid(format!("{others} workers have been added, which is the most; remove one first")));
    }
    publish(cluster, &url, Some(role)).await;
    // So that the reply's `location` exists, unless an old entry for the URL still has requests to finish.
    let is_admitted = cluster.until(|registry| registry.at_url(&url).is_some());
    let _ = tokio::time::timeout(config.deadline, is_admitted).await;
    Ok(OperationResult { url, old_role: role, new_role: role, draining: false })
}

pub(crate) async fn remove(cluster: &Cluster, url: &str) -> Result<OperationResult, Failure> {
    let role = {
        let registry = cluster.registry();
        let entry = registry.at_url(url).ok_or_else(|| Failure::invalid("", "the router has no worker at that URL"))?;
        if entry.worker.origin.is_discovered {
            return Err(discovered());
        }
        if entry.effective.healthy && are_the_last_decoders(std::slice::from_ref(&entry.worker), &registry) {
            return Err(Failure::invalid("", "that would leave no decode worker; add another first"));
        }
        if registry.entries().all(|other| other.url() == url || !other.listed) {
            return Err(Failure::invalid(
                "",
                "the list is kept on the workers, so add another before removing the last",
            ));
        }
        entry.effective.role
    };
    publish(cluster, url, None).await;
    Ok(OperationResult { url: url.to_owned(), old_role: role, new_role: role, draining: true })
}

fn discovered() -> Failure {
    Failure::invalid("url", "that worker was found by --discover, so only its DNS record adds or removes it")
}

/// Changes the roster, and returns once the workers that are up have it. A worker that is removed gets it too, because
/// a router that restarts may know no other.
async fn publish(cluster: &Cluster, url: &str, role: Option<Role>) {
    let mut workers = cluster.workers();
    workers.retain(|worker| !worker.is_down());
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    cluster.roster.send_modify(|roster| roster.set(url, role, &cluster.link_token, now.as_millis() as u64));
    cluster.apply_roster();
    join_all(workers.iter().map(|worker| cluster.exchange_roster(worker))).await;
}
