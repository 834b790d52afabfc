//! The handle on one worker that requests and tasks share.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use baton_server::{Role, WorkerClient};
use metrics::{Counter, Gauge};
use tokio::sync::{Notify, watch};

use crate::costs::WorkerCosts;

/// The flag that a worker came from. Metrics are labelled by it, so discovered workers that come and go leave no series
/// behind.
#[derive(Clone)]
pub(crate) struct WorkerOrigin {
    pub role: Role,
    /// A URL, the name under which workers are discovered, or one name for all that `/workers` added.
    pub name: String,
    pub is_discovered: bool,
}

impl WorkerOrigin {
    pub fn labels(&self) -> [(&'static str, String); 2] {
        [("role", self.role.to_string()), ("worker", self.name.clone())]
    }
}

pub(crate) struct WorkerHandle {
    /// Its slot in the registry, which goes to another worker once this one has left.
    pub slot: usize,
    pub link: WorkerClient,
    pub origin: WorkerOrigin,
    /// A copy of the registry's view. Waiting on this one does not wake at every poll.
    pub availability: watch::Sender<Availability>,
    /// The same, of whether it is up but lacks a change to the cluster.
    pub is_behind: watch::Sender<bool>,
    pub poll_requested: Notify,
    costs: Mutex<WorkerCosts>,
    load: AtomicUsize,
    load_gauge: Gauge,
    healthy_gauge: Gauge,
    requests: Counter,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Availability {
    Down,
    Draining,
    Serves(Role),
}

impl Availability {
    pub fn is_down(self) -> bool {
        self == Self::Down
    }
}

impl WorkerHandle {
    pub fn new(slot: usize, link: WorkerClient, origin: WorkerOrigin) -> Self {
        let labels = origin.labels();
        Self {
            slot,
            link,
            origin,
            availability: watch::Sender::new(Availability::Down),
            is_behind: watch::Sender::new(false),
            poll_requested: Notify::new(),
            costs: Mutex::default(),
            load: AtomicUsize::new(0),
            load_gauge: metrics::gauge!("baton_router_worker_load", &labels),
            healthy_gauge: metrics::gauge!("baton_router_worker_healthy", &labels),
            requests: metrics::counter!("baton_router_worker_requests_total", &labels),
        }
    }

    /// No other lock is taken under this one.
    pub fn costs(&self) -> MutexGuard<'_, WorkerCosts> {
        self.costs.lock().expect("nothing panics under this lock")
    }

    pub fn load(&self) -> usize {
        self.load.load(Ordering::Relaxed)
    }

    pub fn is_down(&self) -> bool {
        self.availability.borrow().is_down()
    }

    pub fn set_availability(&self, availability: Availability) {
        self.availability.send_if_modified(|was| {
            self.healthy_gauge.increment(i8::from(was.is_down()) - i8::from(availability.is_down()));
            std::mem::replace(was, availability) != availability
        });
    }

    /// Brings the next health check forward, because a call to this worker has failed.
    pub fn poll_soon(&self) {
        self.poll_requested.notify_one();
    }
}

/// One request's share of a worker's load. Take it while the registry is borrowed, because a worker with load keeps its
/// slot.
pub(crate) struct LoadGuard(Arc<WorkerHandle>);

impl LoadGuard {
    pub fn new(worker: &Arc<WorkerHandle>) -> Self {
        worker.load.fetch_add(1, Ordering::Relaxed);
        worker.load_gauge.increment(1);
        worker.requests.increment(1);
        Self(Arc::clone(worker))
    }

    pub fn link(&self) -> &WorkerClient {
        &self.0.link
    }

    pub fn costs(&self) -> MutexGuard<'_, WorkerCosts> {
        self.0.costs()
    }

    pub fn poll_soon(&self) {
        self.0.poll_soon();
    }

    /// Completes once the worker's availability meets `condition`.
    pub fn until(&self, condition: fn(Availability) -> bool) -> impl Future<Output = ()> + use<> {
        let mut availability = self.0.availability.subscribe();
        async move { _ = availability.wait_for(|&availability| condition(availability)).await }
    }
}

impl Drop for LoadGuard {
    fn drop(&mut self) {
        self.0.load.fetch_sub(1, Ordering::Relaxed);
        self.0.load_gauge.decrement(1);
    }
}
