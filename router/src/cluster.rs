//! The links to the workers, and the polling that keeps the roster true.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, MutexGuard};
use std::time::{Duration, Instant};

use baton_server::{Link, Role, WorkerStatus};
use metrics::{Counter, Gauge};
use tokio::sync::{Mutex, Notify, watch};
use tokio::time::{sleep, timeout};

use crate::placer::Placer;
use crate::roster::Roster;
use crate::{ConfigError, Policy, RouterConfig};

/// How often a worker is asked while it is down, and the least time between polls of any.
const EAGER_INTERVAL: Duration = Duration::from_millis(25);
/// A worker that has been down this long is not just restarting, and is asked ten times less often.
const EAGER_PERIOD: Duration = Duration::from_secs(60);

pub(crate) struct Cluster {
    /// In the roster's order.
    pub workers: Vec<Arc<Worker>>,
    pub policy: Policy,
    pub worker_wait: Duration,
    /// Requests that may be killing workers are tried one at a time, so that the innocent get through. It holds when a
    /// worker last accepted one: a wait behind suspects that do find workers is not a wait for a worker.
    pub suspects: Arc<Mutex<tokio::time::Instant>>,
    roster: watch::Sender<Roster>,
    /// Whoever needs the roster too borrows that first.
    placer: std::sync::Mutex<Placer>,
    fetching_card: Mutex<()>,
}

pub(crate) struct Worker {
    pub link: Link,
    /// Of its metrics.
    pub labels: [(&'static str, String); 2],
    /// As in the roster. Waiting on this, unlike the roster, is not woken by every poll.
    pub standing: watch::Sender<Standing>,
    suspected: Notify,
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
    fn of(worker: &WorkerStatus) -> Self {
        match worker {
            WorkerStatus { healthy: false, .. } => Self::Down,
            WorkerStatus { draining: true, .. } => Self::Draining,
            WorkerStatus { role, .. } => Self::Serves(*role),
        }
    }

    pub fn is_down(self) -> bool {
        self == Self::Down
    }
}

impl Worker {
    pub fn load(&self) -> usize {
        self.load.load(Ordering::Relaxed)
    }

    /// Brings its next poll forward, because something has met trouble there.
    pub fn suspect(&self) {
        self.suspected.notify_one();
    }
}

/// One request's share of a worker's load.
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

impl Cluster {
    pub fn new(config: &RouterConfig) -> Result<Self, ConfigError> {
        let links = config.links()?;
        let roster = Roster::new(links.iter().map(|(role, link)| (*role, link.url().to_owned())));
        let workers = links.into_iter().map(|(role, link)| {
            let labels = [("role", role.to_string()), ("worker", link.url().to_owned())];
            Arc::new(Worker {
                link,
                standing: watch::Sender::new(Standing::Down),
                suspected: Notify::new(),
                load: AtomicUsize::new(0),
                load_gauge: metrics::gauge!("baton_router_worker_load", &labels),
                healthy_gauge: metrics::gauge!("baton_router_worker_healthy", &labels),
                requests: metrics::counter!("baton_router_worker_requests_total", &labels),
                labels,
            })
        });
        Ok(Self {
            placer: Placer::new(workers.len()).into(),
            workers: workers.collect(),
            policy: config.policy,
            worker_wait: config.worker_wait,
            suspects: Arc::new(Mutex::new(tokio::time::Instant::now())),
            roster: watch::Sender::new(roster),
            fetching_card: Mutex::new(()),
        })
    }

    pub fn placer(&self) -> MutexGuard<'_, Placer> {
        self.placer.lock().expect("nothing panics under this lock")
    }

    pub fn roster(&self) -> watch::Ref<'_, Roster> {
        self.roster.borrow()
    }

    pub fn expect_end(&self) {
        self.roster.send_modify(|roster| roster.ending = true);
    }

    pub async fn until(&self, condition: impl FnMut(&Roster) -> bool) {
        self.roster.subscribe().wait_for(condition).await.expect("the cluster holds the sender");
    }

    /// Polls one worker for ever.
    pub async fn watch(self: Arc<Self>, index: usize, interval: Duration) {
        let worker = &self.workers[index];
        let mut last_healthy = Instant::now();
        loop {
            self.refresh(index).await;
            let healthy = self.roster().workers()[index].healthy;
            if healthy {
                let polled = Instant::now();
                if timeout(interval, worker.suspected.notified()).await.is_ok() {
                    sleep(EAGER_INTERVAL.saturating_sub(polled.elapsed())).await;
                }
                last_healthy = Instant::now();
            } else {
                sleep(if last_healthy.elapsed() < EAGER_PERIOD { EAGER_INTERVAL } else { 10 * EAGER_INTERVAL }).await;
            }
        }
    }

    /// Standings change under the roster's lock, so a worker that was just chosen never has an older one.
    fn edit_roster(&self, edit: impl FnOnce(&mut Roster)) {
        self.roster.send_modify(|roster| {
            edit(roster);
            for (worker, status) in self.workers.iter().zip(roster.workers()) {
                let standing = Standing::of(status);
                worker.healthy_gauge.set(u8::from(status.healthy));
                worker.standing.send_if_modified(|was| std::mem::replace(was, standing) != standing);
            }
        });
    }

    /// Asks a worker for its status, and for its card if the router needs it.
    pub async fn refresh(&self, index: usize) {
        let (link, asked) = (&self.workers[index].link, Instant::now());
        let answer = link.status().await.map_err(|error| error.to_string());
        self.edit_roster(|roster| roster.record(index, asked, answer));

        let card_wanted = || self.roster().card_wanted() == Some(index);
        if !card_wanted() {
            return;
        }
        let _alone = self.fetching_card.lock().await;
        if card_wanted() {
            let card = link.card().await;
            self.edit_roster(|roster| match card {
                Ok(card) => roster.adopt(index, card),
                Err(error) => roster.record(index, Instant::now(), Err(error.to_string())),
            });
        }
    }
}
