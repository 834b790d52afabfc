//! The state that all of a router's requests and tasks share.

use std::sync::{Arc, MutexGuard};
use std::time::{Duration, Instant};

use baton_server::WorkerClient;
use tokio::sync::{Mutex, watch};

use crate::registry::WorkerRegistry;
use crate::state::RoutingState;
use crate::worker::{WorkerHandle, WorkerOrigin};
use crate::{Policy, RouterConfig};

pub(crate) struct Cluster {
    pub policy: Policy,
    pub worker_wait: Duration,
    /// Requests that may be killing workers take this lock, so they are tried one at a time and the harmless ones get
    /// through. Its value is when a worker last accepted such a request. Their wait for a worker counts from then, so
    /// time in this queue does not use it up.
    pub quarantine: Arc<Mutex<tokio::time::Instant>>,
    pub poll_interval: Duration,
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
            worker_wait: config.worker_wait,
            quarantine: Arc::new(Mutex::new(tokio::time::Instant::now())),
            poll_interval: config.poll_interval,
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

    /// Asks a worker for its status, and for its card if the router needs it.
    pub async fn refresh(&self, worker: &WorkerHandle) {
        let asked = Instant::now();
        let answer = worker.link.status().await.map_err(|error| error.to_string());
        self.edit_registry(|registry| registry.record(worker, asked, answer));

        let card_wanted = || self.registry().card_wanted() == Some(worker.slot);
        if !card_wanted() {
            return;
        }
        let _alone = self.fetching_card.lock().await;
        if card_wanted() {
            let card = worker.link.card().await;
            self.edit_registry(|registry| match card {
                Ok(card) => registry.set_served_model(worker, card),
                Err(error) => registry.record(worker, Instant::now(), Err(error.to_string())),
            });
        }
    }
}
