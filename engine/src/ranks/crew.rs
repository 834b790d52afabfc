//! The leader's side: it gathers the other ranks, sends them orders, and ends the worker when one is lost.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, RwLock, mpsc};
use std::time::Instant;

use baton_scheduler::{Order, Report};
use baton_transfer::{ClusterSecret, rank_link};

use super::children::Children;
use super::counters::Count;
use super::door::{Door, Knock};
use super::link::{Incoming, Link, Loss, Message};
use super::{GRACE, RankConfig, settings};
use crate::device::Loaded;
use crate::pools::Pools;
use crate::rank::{Member, Rank};
use crate::{EngineConfig, EngineError, threads};

type Reporter = Arc<dyn Fn(usize, Report) + Send + Sync>;

/// The ranks of a worker, but for the leader's own. There may be none.
#[derive(Default)]
pub(crate) struct Crew {
    links: RwLock<Vec<Arc<Link>>>,
    children: OnceLock<Children>,
    failures: Mutex<BTreeMap<usize, String>>,
    is_ending: AtomicBool,
}

/// Ranks that have connected, and are loading their weights.
pub(crate) struct Muster {
    crew: Arc<Crew>,
    /// None for a lone rank.
    door: Option<Door>,
    /// By rank.
    doors: Vec<SocketAddr>,
    /// From each rank, `Loaded` and then `Ready`.
    answers: mpsc::Receiver<(usize, Message)>,
    report: Reporter,
}

impl Crew {
    /// Starts this host's other ranks, and waits until every rank has connected.
    pub fn gather(
        self: &Arc<Self>,
        config: &EngineConfig,
        report: impl Fn(usize, Report) + Send + Sync + 'static,
    ) -> Result<Muster, EngineError> {
        let (ranks, (answered, answers)) = (&config.ranks, mpsc::channel());
        let report: Reporter = Arc::new(report);
        let mut muster = Muster { crew: Arc::clone(self), door: None, doors: Vec::new(), answers, report };
        if ranks.split(0).ranks() == 1 {
            return Ok(muster);
        }
        let secret = &config.peers.secret;
        let link_secret =
            if secret.is_empty() { ClusterSecret::new(&ClusterSecret::generate()) } else { secret.clone() };
        let door = Door::open(ranks.address, &link_secret)?;
        let crew = Arc::clone(self);
        let on_loss = move |reason: String| crew.lose(&reason, None);
        self.children
            .get_or_init(|| Children::start(ranks, door.address, [secret, &link_secret], &config.folder, on_loss));
        if ranks.nodes > 1 {
            tracing::info!("waiting at {} for the ranks of the other hosts", door.address);
        }
        muster.doors = self.admit(ranks, &door, |rank, incoming| {
            let (crew, answered, report) = (Arc::clone(self), answered.clone(), Arc::clone(&muster.report));
            threads::spawn("link", move || crew.listen(rank, incoming, &answered, &report));
        })?;
        muster.door = Some(door);
        Ok(muster)
    }

    /// Gives the address of each rank's door.
    fn admit(
        &self,
        config: &RankConfig,
        door: &Door,
        listen: impl Fn(usize, Incoming),
    ) -> Result<Vec<SocketAddr>, EngineError> {
        let (ranks, deadline) = (config.split(0).ranks(), Instant::now() + config.patience);
        let mut doors = BTreeMap::from([(0, door.address)]);
        while doors.len() < ranks {
            let Ok((stream, knock)) = door.knocks.recv_timeout(deadline.saturating_duration_since(Instant::now()))
            else {
                let rank = (0..ranks).find(|rank| !doors.contains_key(rank)).expect("one is missing");
                let (node, patience) = (rank / config.local_ranks(), config.patience);
                return Err(EngineError::Absent { rank, node, address: door.address, patience });
            };
            let Knock::Lead { rank, facts, door: address } = knock else { continue };
            let (link, incoming) = Link::start(stream).map_err(|cause| EngineError::Rank { rank, address, cause })?;
            // From here on it hears why the worker ends, even if it is the reason.
            self.links.write().unwrap().push(link);
            config.facts().check(&facts).map_err(|mismatch| EngineError::Unlike { rank, mismatch })?;
            if rank >= ranks || doors.insert(rank, address).is_some() {
                return Err(EngineError::Twice(rank));
            }
            listen(rank, incoming);
        }
        Ok(doors.into_values().collect())
    }

    fn listen(
        self: &Arc<Self>,
        rank: usize,
        mut incoming: Incoming,
        answered: &mpsc::Sender<(usize, Message)>,
        report: &Reporter,
    ) -> ! {
        let Loss { is_silent, how } = loop {
            match incoming.receive() {
                Ok(Message::Report(news)) => report(rank, news),
                Ok(Message::Counts(counts)) => counts.into_iter().for_each(Count::add),
                Ok(Message::Beat(_)) => {}
                Ok(Message::Failed(reason)) => self.fail(rank, reason),
                Ok(answer @ (Message::Loaded { .. } | Message::Ready(_))) => _ = answered.send((rank, answer)),
                Ok(_) => break Loss::out_of_turn(),
                Err(loss) => break loss,
            }
        };
        self.lose(&format!("rank {rank} is lost: {how}"), is_silent.then_some(rank));
        super::wait_for_the_end()
    }

    pub fn send(&self, order: &Arc<Order>) {
        let links = self.links.read().unwrap();
        if !links.is_empty() {
            let frame = rank_link::encode(&Message::Order(Arc::clone(order)));
            links.iter().for_each(|link| link.send_order(order.id, &frame));
        }
    }

    /// Ends the worker in a moment, because `rank` cannot start or go on.
    pub fn fail(self: &Arc<Self>, rank: usize, reason: String) {
        let mut failures = self.failures.lock().unwrap();
        if failures.is_empty() {
            let crew = Arc::clone(self);
            threads::spawn("grace", move || {
                std::thread::sleep(GRACE);
                let failures = crew.failures.lock().unwrap().clone();
                let reasons: Vec<_> = failures.iter().map(|(rank, why)| format!("rank {rank} failed: {why}")).collect();
                crew.lose(&reasons.join("; "), None);
            });
        }
        failures.entry(rank).or_insert(reason);
    }

    /// Gives `error` back, unless there are ranks that must be told of it. Then it ends the process.
    pub fn abandon(self: &Arc<Self>, error: EngineError) -> EngineError {
        if self.links.read().unwrap().is_empty() {
            return error;
        }
        match error {
            EngineError::Absent { .. } | EngineError::Unlike { .. } | EngineError::Twice(_) => {
                self.halt(&error.to_string())
            }
            _ => self.fail(0, error.to_string()),
        }
        super::wait_for_the_end()
    }

    /// Ends the worker now.
    pub fn halt(&self, reason: &str) -> ! {
        self.lose(reason, None);
        super::wait_for_the_end()
    }

    fn out_of_turn(&self, rank: usize) -> ! {
        self.halt(&format!("rank {rank} is lost: {}", Loss::out_of_turn().how))
    }

    /// Returns only if the worker is ending already.
    fn lose(&self, reason: &str, silent_rank: Option<usize>) {
        if !self.is_ending.swap(true, Ordering::AcqRel) {
            tracing::error!("the worker stops, because {reason}");
            self.say_last(Message::End { reason: Some(reason.to_owned()), silent_rank });
            super::exit(false);
        }
    }

    /// Has the ranks finish their writes to L3 and end, and blocks until those on this host have.
    pub fn dismiss(&self) {
        if self.is_ending.swap(true, Ordering::AcqRel) {
            super::wait_for_the_end();
        }
        self.say_last(Message::End { reason: None, silent_rank: None });
        self.children.get().into_iter().for_each(Children::wait);
    }

    /// A frozen rank's link may block, so each gets a thread.
    fn say_last(&self, message: Message) {
        let (message, (sending, sent)) = (Arc::new(message), mpsc::channel::<()>());
        for link in self.links.read().unwrap().iter() {
            let (link, message, sending) = (Arc::clone(link), Arc::clone(&message), sending.clone());
            threads::spawn("link", move || {
                link.send(&message);
                drop(sending);
            });
        }
        drop(sending);
        let _ = sent.recv_timeout(GRACE);
    }
}

impl Muster {
    /// Checks that all ranks are alike, cuts `loaded`'s pools to what all have room for, and starts the leader's own rank.
    /// Gives that, every rank's account of itself, and the pools.
    pub fn start(
        self,
        mut loaded: Loaded,
        config: &EngineConfig,
        weights: &str,
    ) -> Result<(Rank, Vec<Member>, Pools), EngineError> {
        let Self { crew, door, doors, answers, report } = self;
        let others = doors.len().saturating_sub(1);
        for (rank, answer) in answers.iter().take(others) {
            let Message::Loaded { settings: theirs, pools } = answer else { crew.out_of_turn(rank) };
            let weights = rank.is_multiple_of(config.ranks.local_ranks()).then_some(weights);
            let own = settings(config, &loaded.limits, &loaded.backend.numerics(), weights);
            own.check(&theirs).map_err(|mismatch| EngineError::Unlike { rank, mismatch })?;
            loaded.pools.cut_to(&pools);
        }
        let pools = loaded.pools.clone();
        let plan = Message::Plan { pools: pools.clone(), doors: doors.clone() };
        crew.links.read().unwrap().iter().for_each(|link| link.send(&plan));
        let (split, failing) = (config.ranks.split(0), Arc::clone(&crew));
        let meet = || door.map(|door| door.meet(split, &doors)).transpose();
        let (own, member) =
            Rank::start(loaded, config, meet, move |news| report(0, news), move |why| failing.fail(0, why))?;
        let mut members = BTreeMap::from([(0, member)]);
        for (rank, answer) in answers.iter().take(others) {
            let Message::Ready(member) = answer else { crew.out_of_turn(rank) };
            members.insert(rank, *member);
        }
        Ok((own, members.into_values().collect(), pools))
    }
}
