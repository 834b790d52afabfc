//! The leader's side of the rendezvous: it accepts the other ranks, checks their settings, and agrees the pool sizes.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use baton_program::KvType;
use baton_scheduler::Report;
use baton_transfer::ClusterSecret;

use super::children::ChildRanks;
use super::link::{RankLink, RankLinkReader, RankMessage};
use super::listener::{Hello, RankListener};
use super::settings;
use super::supervisor::{RankSupervisor, Reporter};
use crate::device::Loaded;
use crate::pools::Pools;
use crate::rank::{Rank, ReadyRank};
use crate::{EngineConfig, EngineError, RankConfig, threads};

/// A worker's start-up, once all its ranks have connected and while they load their weights.
pub(crate) struct Rendezvous {
    supervisor: Arc<RankSupervisor>,
    /// `None` if the worker has only one rank.
    listener: Option<RankListener>,
    /// The address of each rank's listener.
    listeners: Vec<SocketAddr>,
    /// Each rank sends `Loaded`, `Pools` and then `Ready`.
    answers: mpsc::Receiver<(usize, RankMessage)>,
    report: Reporter,
}

impl Rendezvous {
    /// Spawns this host's other ranks, and waits until every rank has connected.
    pub fn gather(
        supervisor: &Arc<RankSupervisor>,
        config: &EngineConfig,
        report: impl Fn(usize, Report) + Send + Sync + 'static,
    ) -> Result<Self, EngineError> {
        let (ranks, (answered, answers)) = (&config.ranks, mpsc::channel());
        let report: Reporter = Arc::new(report);
        let mut rendezvous =
            Self { supervisor: Arc::clone(supervisor), listener: None, listeners: Vec::new(), answers, report };
        if ranks.split(0).ranks() == 1 {
            return Ok(rendezvous);
        }
        let secret = &config.peers.secret;
        let link_secret =
            if secret.is_empty() { ClusterSecret::new(&ClusterSecret::generate()) } else { secret.clone() };
        let listener = RankListener::open(ranks.address, &link_secret)?;
        let losing = Arc::clone(supervisor);
        let on_loss = move |reason: String| losing.abort(&reason, None);
        supervisor.children.get_or_init(|| {
            ChildRanks::start(ranks, listener.address, [secret, &link_secret], &config.folder, on_loss)
        });
        if ranks.nodes > 1 {
            tracing::info!("waiting at {} for the ranks of the other hosts", listener.address);
        }
        rendezvous.listeners = accept_ranks(supervisor, ranks, &listener, |rank, incoming| {
            let (supervisor, answered, report) =
                (Arc::clone(supervisor), answered.clone(), Arc::clone(&rendezvous.report));
            threads::spawn("link", move || supervisor.listen(rank, incoming, &answered, &report));
        })?;
        rendezvous.listener = Some(listener);
        Ok(rendezvous)
    }

    /// Checks that all ranks have the same settings, joins them, shrinks the pools to what every rank has room for, and
    /// starts rank 0. Returns that rank, a description of every rank, and the pool sizes.
    pub fn start(
        self,
        mut loaded: Loaded,
        config: &EngineConfig,
        kv_type: KvType,
        weights: &str,
    ) -> Result<(Rank, Vec<ReadyRank>, Pools), EngineError> {
        let Self { supervisor, listener, listeners, answers, report } = self;
        let others = listeners.len().saturating_sub(1);
        for (rank, answer) in answers.iter().take(others) {
            let RankMessage::Loaded(theirs) = answer else { supervisor.unexpected_message(rank) };
            let weights = rank.is_multiple_of(config.ranks.local_ranks()).then_some(weights);
            let own = settings(config, &loaded.limits, &loaded.backend.numerics(), kv_type, weights);
            own.check(&theirs).map_err(|mismatch| EngineError::RankMismatch { rank, mismatch })?;
        }
        let tell_all = |message| supervisor.links.read().unwrap().iter().for_each(|link| link.send(&message));
        if let Some(listener) = listener {
            tell_all(RankMessage::Listeners(listeners.clone()));
            loaded.backend.join(listener.form_process_group(config.ranks.split(0), &listeners)?)?;
        }
        let mut pools = loaded.affordable_pools(config)?;
        for (rank, answer) in answers.iter().take(others) {
            let RankMessage::Pools(theirs) = answer else { supervisor.unexpected_message(rank) };
            pools.cut_to(&theirs);
        }
        tell_all(RankMessage::Pools(pools.clone()));
        let failing = Arc::clone(&supervisor);
        let (own, member) =
            Rank::start(loaded, config, &pools, move |message| report(0, message), move |why| failing.fail(0, why))?;
        let mut members = BTreeMap::from([(0, member)]);
        for (rank, answer) in answers.iter().take(others) {
            let RankMessage::Ready(member) = answer else { supervisor.unexpected_message(rank) };
            members.insert(rank, *member);
        }
        Ok((own, members.into_values().collect(), pools))
    }
}

/// Accepts a link from every other rank, and hands each to `listen`. Returns the address of each rank's listener.
fn accept_ranks(
    supervisor: &RankSupervisor,
    config: &RankConfig,
    listener: &RankListener,
    listen: impl Fn(usize, RankLinkReader),
) -> Result<Vec<SocketAddr>, EngineError> {
    let (ranks, deadline) = (config.split(0).ranks(), Instant::now() + config.dist_timeout);
    let mut listeners = BTreeMap::from([(0, listener.address)]);
    while listeners.len() < ranks {
        let Ok((stream, hello)) = listener.hellos.recv_timeout(deadline.saturating_duration_since(Instant::now()))
        else {
            let rank = (0..ranks).find(|rank| !listeners.contains_key(rank)).expect("one is missing");
            let (node, dist_timeout) = (rank / config.local_ranks(), config.dist_timeout);
            return Err(EngineError::RankAbsent { rank, node, address: listener.address, dist_timeout });
        };
        let Hello::ToLeader { rank, facts, listener: address } = hello else { continue };
        let (link, incoming) =
            RankLink::start(stream).map_err(|cause| EngineError::RankUnreachable { rank, address, cause })?;
        // Added before the checks, so that a rank that fails them is told why the worker ends.
        supervisor.links.write().unwrap().push(link);
        config.facts().check(&facts).map_err(|mismatch| EngineError::RankMismatch { rank, mismatch })?;
        if rank >= ranks || listeners.insert(rank, address).is_some() {
            return Err(EngineError::DuplicateRank(rank));
        }
        listen(rank, incoming);
    }
    Ok(listeners.into_values().collect())
}
