//! The state that all of a router's requests and tasks share.

use std::sync::{Arc, MutexGuard};
use std::time::{Duration, Instant};

use baton_server::{ClusterRecord, Roster, WorkerClient};
use futures_util::future::join_all;
use tokio::sync::{Mutex, watch};

use crate::registry::WorkerRegistry;
use crate::state::RoutingState;
use crate::worker::{WorkerHandle, WorkerOrigin};
use crate::{HandoffPolicy, Policy, RouterConfig};

pub(crate) struct Cluster {
    pub policy: Policy,
    pub handoff: HandoffPolicy,
    pub link_token: String,
    pub worker_wait: Duration,
    /// Requests that may be killing workers take this lock, so they are tried one at a time and the harmless ones get
    /// through. Its value is when a worker last accepted such a request. Their wait for a worker counts from then, so
    /// time in this queue does not use it up.
    pub quarantine: Arc<Mutex<tokio::time::Instant>>,
    pub poll_interval: Duration,
    /// The workers that were added and removed through any router. Lock order: the registry first, and then this.
    pub roster: watch::Sender<Roster>,
    /// Held while this router makes a change to every worker.
    pub changing: Mutex<()>,
    /// Availability changes only under this lock, so a worker that was just chosen never shows an older one.
    registry: watch::Sender<WorkerRegistry>,
    /// Lock order: the registry first, and then this.
    routing: std::sync::Mutex<RoutingState>,
    fetching_card: Mutex<()>,
}

impl Cluster {
    /// A cluster with no workers yet.
    pub fn new(config: &RouterConfig) -> Self {
        Self {
            policy: config.policy,
            handoff: config.handoff,
            link_token: config.link_token.clone(),
            worker_wait: config.worker_wait,
            quarantine: Arc::new(Mutex::new(tokio::time::Instant::now())),
            poll_interval: config.poll_interval,
            roster: watch::Sender::default(),
            changing: Mutex::new(()),
            registry: watch::Sender::default(),
            routing: Default::default(),
            fetching_card: Mutex::new(()),
        }
    }

    pub fn routing(&self) -> MutexGuard<'_, RoutingState> {
        self.routing.lock().expect("nothing panics under this lock")
    }

    pub fn registry(&self) -> watch::Ref<'_, WorkerRegistry> {
        self.registry.borrow()
    }

    pub fn edit_registry<T>(&self, edit: impl FnOnce(&mut WorkerRegistry) -> T) -> T {
        let mut outcome = None;
        self.registry.send_modify(|registry| outcome = Some(edit(registry)));
        outcome.expect("the edit has run")
    }

    /// The workers, in the order in which users see them.
    pub fn workers(&self) -> Vec<Arc<WorkerHandle>> {
        self.registry().listing().map(|entry| Arc::clone(&entry.worker)).collect()
    }

    pub async fn until(&self, condition: impl FnMut(&WorkerRegistry) -> bool) {
        self.registry.subscribe().wait_for(condition).await.expect("the cluster holds the sender");
    }

    /// Registers a worker, unless its URL is registered already. The caller must then run
    /// [`watch`](crate::monitor::watch).
    pub fn admit(&self, link: WorkerClient, origin: WorkerOrigin) -> Option<Arc<WorkerHandle>> {
        self.edit_registry(|registry| registry.admit(link, origin).inspect(|worker| self.routing().admit(worker.slot)))
    }

    /// Merges the router's roster and a worker's into each other. If that fails, the next poll tries again.
    pub async fn exchange_roster(&self, worker: &WorkerHandle) {
        let ours = self.roster.borrow().clone();
        let Ok(theirs) = worker.link.exchange_roster(&ours).await else { return };
        let theirs = theirs.signed_with(&self.link_token);
        if theirs != ours {
            self.roster.send_modify(|roster| roster.merge(theirs));
            self.apply_roster();
        }
    }

    /// Marks the registered workers as listed or not, as the roster says.
    pub fn apply_roster(&self) {
        self.edit_registry(|registry| {
            for (url, role) in self.roster.borrow().listings() {
                let worker = registry.at_url(url).map(|entry| Arc::clone(&entry.worker));
                if let Some(worker) = worker.filter(|worker| !worker.origin.is_discovered) {
                    registry.set_listed(&worker, role == Some(worker.origin.role));
                    worker.poll_soon();
                }
            }
        });
    }

    /// Takes `record` if it is later than the router's own.
    pub fn adopt(&self, record: ClusterRecord) {
        if self.edit_registry(|registry| registry.adopt(record)) {
            self.workers().iter().for_each(|worker| worker.poll_soon());
        }
    }

    pub async fn refresh_all(&self) {
        join_all(self.workers().iter().map(|worker| self.refresh(worker))).await;
    }

    /// Asks a worker for its status, and for its card if the router needs it.
    pub async fn refresh(&self, worker: &WorkerHandle) {
        let asked = Instant::now();
        let answer = worker.link.status().await.map_err(|error| error.to_string());
        // The roster comes first, so that a router that has just started never uses a worker that was removed.
        let digest = answer.as_ref().ok().and_then(|status| status.roster_digest);
        if digest.is_some_and(|digest| digest != self.roster.borrow().digest()) {
            self.exchange_roster(worker).await;
        }
        let revision = answer.as_ref().map_or(0, |status| status.revision);
        if revision > self.registry().record.revision
            && let Ok(record) = worker.link.record().await
            && record.is_signed_with(&self.link_token)
        {
            self.adopt(record);
        }
        self.edit_registry(|registry| registry.record_poll(worker, asked, answer));

        let card_wanted = || self.registry().card_wanted() == Some(worker.slot);
        if !card_wanted() {
            return;
        }
        let _alone = self.fetching_card.lock().await;
        if card_wanted() {
            let card = worker.link.card().await;
            self.edit_registry(|registry| match card {
                Ok(card) => registry.set_served_model(worker, card),
                Err(error) => registry.record_poll(worker, Instant::now(), Err(error.to_string())),
            });
        }
    }
}
