//! Chooses workers for each request, indexes their caches and watches their health.
//!
//! - A request goes to one decode worker, with the address of a prefill worker of the same format if there is one.
//! - All requests are tokenized one way, so a decode worker with another tokenizer gets none.
//! - A stream outlives its worker: it goes on, from its last token, on any other of the same lineage.
//! - Load is counted only by guards, so no way of leaving can skew it.
//! - The index of cached pages only steers. If it is stale, time is lost, and no answer changes.
//! - A worker keeps its seat, the number that it goes by, for as long as any request has load on it.
//! - A hint that reaches a worker names one of this router's own workers.

mod attempt;
mod cluster;
mod coming;
mod config;
mod discovery;
mod dispatch;
mod feed;
mod gather;
mod index;
mod losses;
mod member;
mod operate;
mod placer;
mod policy;
mod probe;
mod roster;
mod verify;
mod worker;

use std::sync::Arc;

use baton_request::{Failure, Lineage, ModelCard, Namespace, Request, TokenId};
use baton_server::{
    ClusterStatus, Generation, LinkError, Operated, Operation, Placement, Scope, Service, WorkerId, WorkerProbe,
    WorkerVerdict, async_trait,
};
use futures_util::future::join_all;
pub use reqwest::Url;
use tokio::task::JoinSet;

use crate::cluster::Cluster;
pub use crate::config::{ConfigError, RouterConfig};
use crate::discovery::Discovery;
pub use crate::discovery::{Discover, Resolver};
use crate::member::Member;
pub use crate::policy::Policy;

/// The cluster as one [`Service`].
pub struct Router {
    cluster: Arc<Cluster>,
    /// Dropping it ends them.
    _watchers: JoinSet<()>,
}

impl Router {
    /// Starts watching the workers, on the current tokio runtime, until the router is dropped.
    pub fn new(config: RouterConfig) -> Result<Self, ConfigError> {
        dispatch::start_counters();
        let (cluster, mut watchers) = (Arc::new(Cluster::new(&config)), JoinSet::new());
        let given = config.links()?.into_iter().filter_map(|(origin, link)| cluster.admit(link, origin));
        watchers.extend(given.map(|worker| Arc::clone(&cluster).watch(worker)));
        watchers.extend(config.discover.iter().map(|name| Discovery::new(&cluster, &config, name).follow()));
        Ok(Self { _watchers: watchers, cluster })
    }

    /// Waits until requests can be served and every known worker is healthy.
    pub async fn all_healthy(&self) {
        self.cluster.until(|roster| roster.health().is_ok() && roster.members().all(|it| it.verdict.healthy)).await;
    }

    /// Says that the workers are about to be ended, so that none is logged as down.
    pub fn expect_end(&self) {
        self.cluster.edit_roster(|roster| roster.ending = true);
    }
}

#[async_trait]
impl Service for Router {
    fn card(&self) -> Option<Arc<ModelCard>> {
        self.cluster.roster().card()
    }

    async fn generate(&self, request: Request, placement: Placement) -> Result<Generation, Failure> {
        dispatch::generate(Arc::clone(&self.cluster), request, placement.beside).await
    }

    fn lineage(&self, WorkerId(seat): WorkerId) -> Option<Lineage> {
        let roster = self.cluster.roster();
        roster.is_up(seat).then(|| baton_server::lineage(&roster.member(seat).heard.format))
    }

    async fn status(&self) -> ClusterStatus {
        join_all(self.cluster.workers().iter().map(|worker| self.cluster.refresh(worker))).await;
        ClusterStatus { workers: self.cluster.roster().listing().map(Member::status).collect() }
    }

    async fn health(&self) -> Result<(), Failure> {
        self.cluster.roster().health()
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

    async fn verify(&self, scope: Scope) -> Result<Vec<WorkerVerdict>, Failure> {
        Ok(verify::all(&self.cluster, scope).await)
    }

    async fn operate(&self, operation: Operation, worker: Option<&str>) -> Result<Vec<Operated>, Failure> {
        operate::apply(&self.cluster, operation, worker).await
    }

    fn is_worker(&self) -> bool {
        false
    }
}
