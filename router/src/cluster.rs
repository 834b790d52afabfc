//! The links to the workers, and the polling that keeps the roster true.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use baton_server::Link;
use metrics::{Counter, Gauge};
use tokio::sync::{Mutex, Notify, watch};
use tokio::time::{sleep, timeout};

use crate::roster::Roster;
use crate::{ConfigError, RouterConfig};

/// How often a worker is asked while it is down, and the least time between polls of any.
const EAGER_INTERVAL: Duration = Duration::from_millis(25);
/// A worker that has been down this long is not just restarting, and is asked ten times less often.
const EAGER_PERIOD: Duration = Duration::from_secs(60);

pub(crate) struct Cluster {
    /// In the roster's order.
    pub workers: Vec<Arc<Worker>>,
    roster: watch::Sender<Roster>,
    fetching_card: Mutex<()>,
}

pub(crate) struct Worker {
    pub link: Link,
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

    /// Brings the worker's next poll forward, because the request has met trouble there.
    pub fn suspect(&self) {
        self.0.suspected.notify_one();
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
                suspected: Notify::new(),
                load: AtomicUsize::new(0),
                load_gauge: metrics::gauge!("baton_router_worker_load", &labels),
                healthy_gauge: metrics::gauge!("baton_router_worker_healthy", &labels),
                requests: metrics::counter!("baton_router_worker_requests_total", &labels),
            })
        });
        Ok(Self { workers: workers.collect(), roster: watch::Sender::new(roster), fetching_card: Mutex::new(()) })
    }

    pub fn roster(&self) -> watch::Ref<'_, Roster> {
        self.roster.borrow()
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
