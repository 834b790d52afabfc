//! The link to one worker, and what requests and tasks share about it.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use baton_server::{Link, Role};
use metrics::{Counter, Gauge};
use tokio::sync::{Notify, watch};

/// The flag that brought a worker. Metrics go by it, so workers that come and go leave no series behind.
#[derive(Clone)]
pub(crate) struct Origin {
    pub role: Role,
    /// A URL, or the name under which workers are discovered.
    pub name: String,
}

impl Origin {
    pub fn labels(&self) -> [(&'static str, String); 2] {
        [("role", self.role.to_string()), ("worker", self.name.clone())]
    }
}

pub(crate) struct Worker {
    /// Its place in the roster, which goes to another worker once this one has left.
    pub seat: usize,
    pub link: Link,
    pub origin: Origin,
    /// As in the roster. Waiting on this, unlike the roster, is not woken by every poll.
    pub standing: watch::Sender<Standing>,
    pub suspected: Notify,
    load: AtomicUsize,
    load_gauge: Gauge,
    healthy_gauge: Gauge,
    requests: Counter,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Standing {
    Down,
    Draining,
    Serves(Role),
}

impl Standing {
    pub fn is_down(self) -> bool {
        self == Self::Down
    }
}

impl Worker {
    pub fn new(seat: usize, link: Link, origin: Origin) -> Self {
        let labels = origin.labels();
        Self {
            seat,
            link,
            origin,
            standing: watch::Sender::new(Standing::Down),
            suspected: Notify::new(),
            load: AtomicUsize::new(0),
            load_gauge: metrics::gauge!("baton_router_worker_load", &labels),
            healthy_gauge: metrics::gauge!("baton_router_worker_healthy", &labels),
            requests: metrics::counter!("baton_router_worker_requests_total", &labels),
        }
    }

    pub fn load(&self) -> usize {
        self.load.load(Ordering::Relaxed)
    }

    pub fn is_down(&self) -> bool {
        self.standing.borrow().is_down()
    }

    pub fn stand(&self, standing: Standing) {
        self.standing.send_if_modified(|was| {
            self.healthy_gauge.increment(i8::from(was.is_down()) - i8::from(standing.is_down()));
            std::mem::replace(was, standing) != standing
        });
    }

    /// Brings its next poll forward, because something has met trouble there.
    pub fn suspect(&self) {
        self.suspected.notify_one();
    }
}

/// One request's share of a worker's load. Take it while the roster is borrowed: a worker with load keeps its seat.
pub(crate) struct Load(Arc<Worker>);

impl Load {
    pub fn new(worker: &Arc<Worker>) -> Self {
        worker.load.fetch_add(1, Ordering::Relaxed);
        worker.load_gauge.increment(1);
        worker.requests.increment(1);
        Self(Arc::clone(worker))
    }

    pub fn link(&self) -> &Link {
        &self.0.link
    }

    pub fn suspect(&self) {
        self.0.suspect();
    }

    /// Completes once the worker's standing meets `condition`.
    pub fn until(&self, condition: fn(Standing) -> bool) -> impl Future<Output = ()> + use<> {
        let mut standing = self.0.standing.subscribe();
        async move { _ = standing.wait_for(|&standing| condition(standing)).await }
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.0.load.fetch_sub(1, Ordering::Relaxed);
        self.0.load_gauge.decrement(1);
    }
}
