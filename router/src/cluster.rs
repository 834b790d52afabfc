//! The links to the workers, and the polling that keeps the roster true.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, MutexGuard};
use std::time::{Duration, Instant};

use baton_server::Link;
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
    roster: watch::Sender<Roster>,
    /// Whoever needs the roster too borrows that first.
    placer: std::sync::Mutex<Placer>,
    fetching_card: Mutex<()>,
}

pub(crate) struct Worker {
    pub link: Link,
    /// Of its metrics.
    pub labels: [(&'static str, String); 2],
    /// As of its last poll. Waiting on this, unlike the roster, is not woken by other workers' polls.
    pub healthy: watch::Sender<bool>,
    suspected: Notify,
    load: AtomicUsize,
    load_gauge: Gauge,
    healthy_gauge: Gauge,
    requests: Counter,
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
                healthy: watch::Sender::new(false),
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
            worker.healthy_gauge.set(u8::from(healthy));
            worker.healthy.send_if_modified(|was| std::mem::replace(was, healthy) != healthy);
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

    /// Asks a worker for its status, and for its card if the router needs it.
    pub async fn refresh(&self, index: usize) {
        let (link, asked) = (&self.workers[index].link, Instant::now());
        let answer = link.status().await.map_err(|error| error.to_string());
        self.roster.send_modify(|roster| roster.record(index, asked, answer));

        let card_wanted = || self.roster().card_wanted() == Some(index);
        if !card_wanted() {
            return;
        }
        let _alone = self.fetching_card.lock().await;
        if card_wanted() {
            let card = link.card().await;
            self.roster.send_modify(|roster| match card {
                Ok(card) => roster.adopt(index, card),
                Err(error) => roster.record(index, Instant::now(), Err(error.to_string())),
            });
        }
    }
}
