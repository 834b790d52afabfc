//! The leader's rank supervisor. It sends orders to the other ranks, and ends the worker when one fails or is lost.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, RwLock, mpsc};
use std::time::Duration;

use baton_scheduler::{Order, Report};
use baton_transfer::rank_link;

use super::FAILURE_GRACE;
use super::children::ChildRanks;
use super::counters::CounterDelta;
use super::link::{LinkLoss, RankLink, RankLinkReader, RankMessage};
use crate::{EngineError, threads};

/// How long the leader waits for its last message to be sent. Only a frozen rank's link takes that long.
const LAST_SEND_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) type Reporter = Arc<dyn Fn(usize, Report) + Send + Sync>;

/// Supervises every rank of a worker except rank 0. There may be none.
#[derive(Default)]
pub(crate) struct RankSupervisor {
    pub(super) links: RwLock<Vec<Arc<RankLink>>>,
    pub(super) children: OnceLock<ChildRanks>,
    failures: Mutex<BTreeMap<usize, String>>,
    is_ending: AtomicBool,
}

impl RankSupervisor {
    /// Reads the link to `rank` until it is lost, which ends the worker. Start-up messages go to `answered`.
    pub(super) fn listen(
        self: &Arc<Self>,
        rank: usize,
        mut incoming: RankLinkReader,
        answered: &mpsc::Sender<(usize, RankMessage)>,
        report: &Reporter,
    ) -> ! {
        let LinkLoss { is_silent, how } = loop {
            match incoming.receive() {
                Ok(RankMessage::Report(message)) => report(rank, message),
                Ok(RankMessage::Counters(counters)) => counters.into_iter().for_each(CounterDelta::add),
                Ok(RankMessage::Heartbeat(_)) => {}
                Ok(RankMessage::Failed(reason)) => self.fail(rank, reason),
                Ok(answer @ (RankMessage::Loaded(_) | RankMessage::Pools(_) | RankMessage::Ready(_))) => {
                    _ = answered.send((rank, answer))
                }
                Ok(_) => break LinkLoss::unexpected_message(),
                Err(loss) => break loss,
            }
        };
        self.abort(&format!("rank {rank} is lost: {how}"), is_silent.then_some(rank));
        super::park_until_exit()
    }

    pub fn send(&self, order: &Arc<Order>) {
        let links = self.links.read().unwrap();
        if !links.is_empty() {
            let frame = rank_link::encode(&RankMessage::Order(Arc::clone(order)));
            links.iter().for_each(|link| link.send_order(order.id, &frame));
        }
    }

    /// Records that `rank` cannot start or go on, and ends the worker after [`FAILURE_GRACE`].
    pub fn fail(self: &Arc<Self>, rank: usize, reason: String) {
        let mut failures = self.failures.lock().unwrap();
        if failures.is_empty() {
            let supervisor = Arc::clone(self);
            threads::spawn("grace", move || {
                std::thread::sleep(FAILURE_GRACE);
                let failures = supervisor.failures.lock().unwrap().clone();
                let reasons: Vec<_> = failures.iter().map(|(rank, why)| format!("rank {rank} failed: {why}")).collect();
                supervisor.abort(&reasons.join("; "), None);
            });
        }
        failures.entry(rank).or_insert(reason);
    }

    /// Handles a failed start. Returns `error` if no other rank has connected. Otherwise tells the ranks and ends the
    /// process.
    pub fn fail_startup(self: &Arc<Self>, error: EngineError) -> EngineError {
        if self.links.read().unwrap().is_empty() {
            return error;
        }
        match error {
            EngineError::RankAbsent { .. } | EngineError::RankMismatch { .. } | EngineError::DuplicateRank(_) => {
                self.halt(&error.to_string())
            }
            _ => self.fail(0, error.to_string()),
        }
        super::park_until_exit()
    }

    /// Ends the worker now.
    pub fn halt(&self, reason: &str) -> ! {
        self.abort(reason, None);
        super::park_until_exit()
    }

    pub(super) fn unexpected_message(&self, rank: usize) -> ! {
        self.halt(&format!("rank {rank} is lost: {}", LinkLoss::unexpected_message().how))
    }

    /// Logs `reason`, tells the ranks and exits. Returns only if the worker is ending already.
    pub(super) fn abort(&self, reason: &str, silent_rank: Option<usize>) {
        if !self.is_ending.swap(true, Ordering::AcqRel) {
            tracing::error!("the worker stops, because {reason}");
            self.broadcast_last(RankMessage::Shutdown { reason: Some(reason.to_owned()), silent_rank });
            super::exit(false);
        }
    }

    /// Tells the ranks to finish their writes to L3 and exit, and blocks until those on this host have.
    pub fn shut_down(&self) {
        if self.is_ending.swap(true, Ordering::AcqRel) {
            super::park_until_exit();
        }
        self.broadcast_last(RankMessage::Shutdown { reason: None, silent_rank: None });
        self.children.get().into_iter().for_each(ChildRanks::wait);
    }

    /// Sends the last message to every rank. A frozen rank's link may block, so each send gets a thread.
    fn broadcast_last(&self, message: RankMessage) {
        let (message, (sending, sent)) = (Arc::new(message), mpsc::channel::<()>());
        for link in self.links.read().unwrap().iter() {
            let (link, message, sending) = (Arc::clone(link), Arc::clone(&message), sending.clone());
            threads::spawn("link", move || {
                link.send(&message);
                drop(sending);
            });
        }
        drop(sending);
        let _ = sent.recv_timeout(LAST_SEND_TIMEOUT);
    }
}
