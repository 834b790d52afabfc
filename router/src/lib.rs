//! Chooses workers for each request, indexes their caches and watches their health.
//!
//! - A request goes to one decode worker, with the address of a prefill worker of the same format if there is one.
//! - The prompt is handed off if measured costs say that it pays. A long one is never left beside running answers.
//! - Routers keep nothing that must outlive them: roles, the roster, the record of changes, stored responses and tenants'
//!   ledgers are on the workers.
//! - A worker that lacks a change to the cluster's weights, adapters, memory or pausing gets no request until it has caught up.
//! - All requests are tokenized one way, so a decode worker with another tokenizer gets none.
//! - A stream outlives its worker: it goes on, from its last token, on any other of the same lineage.
//! - Load is counted only by guards, so no way of leaving can skew it.
//! - The index of cached pages only steers. If it is stale, time is lost, and no answer changes.
//! - A worker keeps its slot, which is its number in the registry, for as long as any request has load on it.
//! - A hint that reaches a worker names one of this router's own workers.

mod attempt;
mod changes;
mod cluster;
mod coalesce;
mod config;
mod costs;
mod discovery;
mod dispatch;
mod dns;
mod entry;
mod feed;
mod handoff;
mod index;
mod limits;
mod membership;
mod monitor;
mod operate;
mod pending;
mod policy;
mod probe;
mod registry;
mod retries;
mod roles;
mod route;
mod state;
mod store;
mod verify;
mod worker;

use std::collections::BTreeSet;
use std::sync::Arc;

use baton_request::{Failure, ModelCard, Namespace, Request, TokenId};
use baton_server::{
    Charge, ClusterStatus, Generation, LinkError, ModelChange, Operation, OperationResult, OverLimit, Placement,
    ResponseKey, ResponseRecord, Service, StoreCall, VerifyScope, WorkerProbe, WorkerVerifyReport, async_trait,
};
use futures_util::future::join_all;
pub use reqwest::Url;
use tokio::task::JoinSet;

use crate::cluster::Cluster;
pub use crate::config::{ConfigError, RouterConfig};
use crate::discovery::Discovery;
pub use crate::dns::{Discover, Resolver};
use crate::entry::WorkerEntry;
pub use crate::handoff::HandoffPolicy;
pub use crate::policy::Policy;

/// The cluster as one [`Service`].
pub struct Router {
    cluster: Arc<Cluster>,
    config: RouterConfig,
    /// The tasks that watch workers, DNS names, the roster and the load. Dropping the set ends them.
    _watchers: JoinSet<()>,
}

impl Router {
    /// Starts watching the workers, on the current tokio runtime, until the router is dropped.
    pub fn new(config: RouterConfig) -> Result<Self, ConfigError> {
        dispatch::start_counters();
        let (cluster, mut watchers) = (Arc::new(Cluster::new(&config)), JoinSet::new());
        let given = config.links()?.into_iter().filter_map(|(origin, link)| cluster.admit(link, origin));
        watchers.extend(given.map(|worker| monitor::watch(Arc::clone(&cluster), worker)));
        watchers.extend(config.discover.iter().map(|name| Discovery::new(&cluster, &config, name).follow()));
        watchers.spawn(membership::follow(Arc::clone(&cluster), config.clone()));
        watchers.spawn(roles::follow(Arc::clone(&cluster), config.auto_roles));
        Ok(Self { _watchers: watchers, cluster, config })
    }

    /// Waits until requests can be served and every known worker is healthy.
    pub async fn all_healthy(&self) {
        self.cluster
            .until(|registry| registry.health().is_ok() && registry.entries().all(|it| it.effective.healthy))
            .await;
    }

    /// Says that the workers are about to be ended, so that none is logged as down.
    pub fn expect_end(&self) {
        self.cluster.edit_registry(|registry| registry.is_shutting_down = true);
    }
}

#[async_trait]
impl Service for Router {
    fn card(&self) -> Option<Arc<ModelCard>> {
        self.cluster.registry().card()
    }

    async fn generate(&self, request: Request, placement: Placement) -> Result<Generation, Failure> {
        dispatch::generate(Arc::clone(&self.cluster), request, placement.beside).await
    }

    fn adapters(&self) -> BTreeSet<String> {
        self.cluster.registry().adapters().cloned().collect()
    }

    async fn status(&self) -> ClusterStatus {
        self.cluster.refresh_all().await;
        ClusterStatus { workers: self.cluster.registry().listing().map(WorkerEntry::status).collect() }
    }

    async fn health(&self) -> Result<(), Failure> {
        self.cluster.registry().health()
    }

    async fn flush_cache(&self) -> Result<(), Failure> {
        let workers = self.cluster.workers();
        let flushes = workers.iter().map(|worker| async {
            worker.link.flush_cache().await.map_err(|error| {
                let message = format!("{} was not flushed: {error}", worker.link.url());
                match error {
                    LinkError::Refused(Failure::Invalid { field, .. }) => Failure::Invalid { field, message },
                    _ => Failure::Unavailable(message),
                }
            })
        });
        join_all(flushes).await.into_iter().collect()
    }

    async fn probe(&self, prompt: Vec<TokenId>, namespace: Namespace) -> Result<Vec<WorkerProbe>, Failure> {
        Ok(probe::all(&self.cluster, &prompt, &namespace).await)
    }

    async fn verify(&self, scope: VerifyScope) -> Result<Vec<WorkerVerifyReport>, Failure> {
        Ok(verify::all(&self.cluster, scope).await)
    }

    async fn operate(&self, operation: Operation, worker: Option<&str>) -> Result<Vec<OperationResult>, Failure> {
        match (operation, worker) {
            (Operation::Add(role), Some(url)) => {
                Ok(vec![membership::add(&self.cluster, &self.config, url, role).await?])
            }
            (Operation::Remove, Some(url)) => Ok(vec![membership::remove(&self.cluster, url).await?]),
            _ => operate::apply(&self.cluster, operation, worker).await,
        }
    }

    async fn change(&self, change: ModelChange) -> Result<usize, Failure> {
        changes::make(Arc::clone(&self.cluster), change).await
    }

    async fn store(&self, key: &ResponseKey, call: StoreCall) -> Result<Option<ResponseRecord>, Failure> {
        store::call(&self.cluster, key, call).await
    }

    async fn charge(&self, charge: &Charge) -> Result<(), OverLimit> {
        limits::charge(&self.cluster, charge).await
    }

    fn is_worker(&self) -> bool {
        false
    }
}
