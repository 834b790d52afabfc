//! The process of any rank but the leader's. It serves no client, and ends when the leader says so or is lost.

use std::net::{IpAddr, SocketAddr, TcpStream};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

use baton_checkpoint::Checkpoint;
use baton_transfer::ClusterSecret;

use super::children::{Children, Summons};
use super::counters::Tally;
use super::door::{Door, Knock, PROMPTLY, knock};
use super::link::{Incoming, Link, Loss, Message};
use super::{RankConfig, settings};
use crate::device;
use crate::pools::Pools;
use crate::rank::Rank;
use crate::{EngineConfig, EngineError, threads};

const REDIAL: Duration = Duration::from_millis(100);

/// A rank that has reached its leader.
pub struct Follower {
    shared: Arc<Shared>,
    door: Option<Door>,
    /// This host's address, as the leader's host reaches it.
    host: IpAddr,
    plan: mpsc::Receiver<(Pools, Vec<SocketAddr>)>,
    /// To the thread that takes orders.
    started: mpsc::Sender<Rank>,
}

struct Shared {
    rank: usize,
    link: Arc<Link>,
    tally: Tally,
    /// The rank and the process that started this one, unless the user did.
    parent: Option<(usize, u32)>,
    children: OnceLock<Children>,
}

impl Follower {
    /// Without a `summons`, this is the first rank of a host other than the leader's, and waits for the leader to listen.
    /// From here on the process ends by itself with the worker.
    pub fn connect(
        config: &RankConfig,
        secret: &ClusterSecret,
        summons: Option<&Summons>,
    ) -> Result<Self, EngineError> {
        let (rank, address, secret) = match summons {
            Some(summons) => (summons.rank, summons.leader, &summons.link_secret),
            None => (config.first_rank(), config.address, secret),
        };
        let unreachable = |cause: std::io::Error| EngineError::Rank { rank: 0, address, cause };
        let stream = dial(address, if summons.is_some() { Duration::ZERO } else { config.patience });
        let stream = stream.map_err(unreachable)?;
        let host = stream.local_addr().map_err(unreachable)?.ip();
        let door = Door::open(SocketAddr::new(host, 0), secret)?;
        knock(&stream, secret, &Knock::Lead { rank, facts: config.facts(), door: door.address })
            .map_err(unreachable)?;
        let (link, incoming) = Link::start(stream).map_err(unreachable)?;
        let parent = summons.map(|summons| (config.first_rank(), summons.parent));
        let shared = Arc::new(Shared { rank, link, tally: Tally::install(), parent, children: OnceLock::new() });
        let ((planned, plan), (started, own)) = (mpsc::channel(), mpsc::channel());
        let listener = Arc::clone(&shared);
        threads::spawn("link", move || listener.obey(incoming, &planned, &own));
        Ok(Self { shared, door: Some(door), host, plan, started })
    }

    /// Starts this host's other ranks if it is the first, loads its part of the model, and returns once it takes orders.
    /// It must be called once, inside a tokio runtime.
    pub fn start(&mut self, checkpoint: &Checkpoint, mut config: EngineConfig) -> Result<(), EngineError> {
        let (shared, door) = (&self.shared, self.door.take().expect("a rank starts once"));
        let split = config.ranks.split(shared.rank);
        crate::model::check_split(checkpoint.config(), split)?;
        let link = Arc::clone(&shared.link);
        let fail = move |reason: String| link.send(&Message::Failed(reason));
        if shared.parent.is_none() {
            let (secrets, folder) = ([&config.peers.secret; 2], &config.folder);
            shared
                .children
                .get_or_init(|| Children::start(&config.ranks, config.ranks.address, secrets, folder, fail.clone()));
        }
        if config.ranks.node > 0 {
            config.peers.move_to(self.host);
        }
        let (mut loaded, weights) = device::load(checkpoint, &config, split)?;
        let settings = settings(&config, &loaded.limits, &loaded.backend.numerics(), weights.as_deref());
        shared.link.send(&Message::Loaded { settings, pools: loaded.pools.clone() });
        let Ok((pools, doors)) = self.plan.recv() else { super::wait_for_the_end() };
        loaded.pools = pools;
        let reporter = Arc::clone(shared);
        let report = move |report| {
            // Counts go first, so that whoever sees the result sees them too.
            reporter.send_counts();
            reporter.link.send(&Message::Report(report));
        };
        let (rank, member) = Rank::start(loaded, &config, || door.meet(split, &doors).map(Some), report, fail)?;
        tracing::info!("following the leader, on {}", member.info.device);
        let _ = self.started.send(rank);
        shared.link.send(&Message::Ready(Box::new(member)));
        Ok(())
    }

    /// Waits for the worker's end. A `failure` brings it about, with this as the reason.
    pub fn wait(self, failure: Option<String>) -> ! {
        failure.into_iter().for_each(|reason| self.shared.link.send(&Message::Failed(reason)));
        super::wait_for_the_end()
    }
}

fn dial(address: SocketAddr, patience: Duration) -> std::io::Result<TcpStream> {
    let (deadline, mut has_said) = (Instant::now() + patience, false);
    loop {
        match TcpStream::connect_timeout(&address, PROMPTLY) {
            Err(error) if Instant::now() < deadline => {
                if !std::mem::replace(&mut has_said, true) {
                    tracing::info!("waiting for the leader at {address}: {error}");
                }
                std::thread::sleep(REDIAL);
            }
            outcome => return outcome,
        }
    }
}

impl Shared {
    fn obey(
        &self,
        mut incoming: Incoming,
        planned: &mpsc::Sender<(Pools, Vec<SocketAddr>)>,
        own: &mpsc::Receiver<Rank>,
    ) {
        let mut rank: Option<Rank> = None;
        let Loss { is_silent, how } = loop {
            let message = incoming.receive();
            rank = rank.or_else(|| own.try_recv().ok());
            match (message, &mut rank) {
                (Ok(Message::Order(order)), Some(rank)) => rank.run(order),
                (Ok(Message::Beat(next)), rank) => {
                    rank.iter_mut().for_each(|rank| rank.expect(next));
                    self.send_counts();
                }
                (Ok(Message::Plan { pools, doors }), None) => _ = planned.send((pools, doors)),
                (Ok(Message::End { reason: Some(reason), silent_rank }), _) => self.leave(&reason, silent_rank),
                (Ok(Message::End { reason: None, .. }), rank) => {
                    rank.iter()
                        .filter_map(Rank::stores)
                        .for_each(|stores| stores.flush(crate::engine::STORAGE_PATIENCE));
                    self.children.get().into_iter().for_each(Children::wait);
                    super::exit(true);
                }
                (Ok(_), _) => break Loss::out_of_turn(),
                (Err(loss), _) => break loss,
            }
        };
        self.leave(&format!("rank 0 is lost: {how}"), is_silent.then_some(0));
    }

    fn send_counts(&self) {
        let counts = self.tally.take();
        if !counts.is_empty() {
            self.link.send(&Message::Counts(counts));
        }
    }

    /// One process on each host says why. If the host's first rank is the one that has frozen, its children end it.
    fn leave(&self, reason: &str, silent_rank: Option<usize>) -> ! {
        let frozen_parent = self.parent.filter(|&(rank, _)| silent_rank == Some(rank));
        if self.parent.is_none() || frozen_parent.is_some() {
            tracing::error!("the worker stops, because {reason}");
        }
        if let Some((_, pid)) = frozen_parent
            && pid == std::os::unix::process::parent_id()
        {
            // This process dies with its parent, so the log must be out first.
            baton_budget::stderr::drain();
            // SAFETY: it takes no pointers.
            unsafe { libc::kill(pid as libc::pid_t, libc::SIGKILL) };
        }
        super::exit(false)
    }
}
