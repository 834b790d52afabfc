//! Workers' coming and going, and the polling that keeps the roster true.

use std::sync::{Arc, MutexGuard};
use std::time::{Duration, Instant};

use baton_server::Link;
use tokio::sync::{Mutex, watch};
use tokio::time::{sleep, timeout};

use crate::placer::Placer;
use crate::roster::Roster;
use crate::worker::{Origin, Worker};
use crate::{Policy, RouterConfig, feed};

/// How often a worker is asked while it is down, and the least time between polls of any.
const EAGER_INTERVAL: Duration = Duration::from_millis(25);
/// A worker that has been down this long is not just restarting, and is asked ten times less often.
const EAGER_PERIOD: Duration = Duration::from_secs(60);

pub(crate) struct Cluster {
    pub policy: Policy,
    pub worker_wait: Duration,
    /// Requests that may be killing workers are tried one at a time, so that the innocent get through. It holds when a
    /// worker last accepted one: a wait behind suspects that do find workers is not a wait for a worker.
    pub suspects: Arc<Mutex<tokio::time::Instant>>,
    poll_interval: Duration,
    /// Standings change under its lock, so a worker that was just chosen never has an older one.
    roster: watch::Sender<Roster>,
    /// Whoever needs the roster too borrows that first.
    placer: std::sync::Mutex<Placer>,
    fetching_card: Mutex<()>,
}

impl Cluster {
    /// With no workers yet.
    pub fn new(config: &RouterConfig) -> Self {
        Self {
            policy: config.policy,
            worker_wait: config.worker_wait,
            suspects: Arc::new(Mutex::new(tokio::time::Instant::now())),
            poll_interval: config.poll_interval,
            roster: watch::Sender::default(),
            placer: Default::default(),
            fetching_card: Mutex::new(()),
        }
    }

    pub fn placer(&self) -> MutexGuard<'_, Placer> {
        self.placer.lock().expect("nothing panics under this lock")
    }

    pub fn roster(&self) -> watch::Ref<'_, Roster> {
        self.roster.borrow()
    }

    pub fn edit_roster<T>(&self, edit: impl FnOnce(&mut Roster) -> T) -> T {
        let mut outcome = None;
        self.roster.send_modify(|roster| outcome = Some(edit(roster)));
        outcome.expect("the edit has run")
    }

    /// As they are listed to users.
    pub fn workers(&self) -> Vec<Arc<Worker>> {
        self.roster().listing().map(|member| Arc::clone(&member.worker)).collect()
    }

    pub async fn until(&self, condition: impl FnMut(&Roster) -> bool) {
        self.roster.subscribe().wait_for(condition).await.expect("the cluster holds the sender");
    }

    /// Gives a worker a seat, unless one with its URL has one. The caller must then run [`Self::watch`].
    pub fn admit(&self, link: Link, origin: Origin) -> Option<Arc<Worker>> {
        self.edit_roster(|roster| roster.admit(link, origin).inspect(|worker| self.placer().admit(worker.seat)))
    }

    /// Follows a worker's health and cache until it has left.
    pub async fn watch(self: Arc<Self>, worker: Arc<Worker>) {
        loop {
            tokio::select! {
                () = self.poll(&worker) => {}
                never = feed::follow(&self, &worker), if self.policy == Policy::CacheAware => match never {},
            }
            // The feed has taken its pages out of the index, so the seat is clean for the next worker.
            if self.edit_roster(|roster| roster.dismiss_if_done(&worker)) {
                return;
            }
        }
    }

    async fn poll(&self, worker: &Worker) {
        let mut last_healthy = Instant::now();
        while !self.roster().member(worker.seat).is_done() {
            self.refresh(worker).await;
            if worker.is_down() {
                sleep(if last_healthy.elapsed() < EAGER_PERIOD { EAGER_INTERVAL } else { 10 * EAGER_INTERVAL }).await;
            } else {
                let polled = Instant::now();
                if timeout(self.poll_interval, worker.suspected.notified()).await.is_ok() {
                    sleep(EAGER_INTERVAL.saturating_sub(polled.elapsed())).await;
                }
                last_healthy = Instant::now();
            }
        }
    }

    /// Asks a worker for its status, and for its card if the router needs it.
    pub async fn refresh(&self, worker: &Worker) {
        let asked = Instant::now();
        let answer = worker.link.status().await.map_err(|error| error.to_string());
        self.edit_roster(|roster| roster.record(worker, asked, answer));

        let card_wanted = || self.roster().card_wanted() == Some(worker.seat);
        if !card_wanted() {
            return;
        }
        let _alone = self.fetching_card.lock().await;
        if card_wanted() {
            let card = worker.link.card().await;
            self.edit_roster(|roster| match card {
                Ok(card) => roster.adopt(worker, card),
                Err(error) => roster.record(worker, Instant::now(), Err(error.to_string())),
            });
        }
    }
}
