//! A follower: the process of any rank but rank 0. It serves no client, and exits when the leader says so or is lost.

use std::net::{IpAddr, SocketAddr, TcpStream};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

use baton_models::Model;
use baton_transfer::ClusterSecret;

use super::children::{ChildRanks, RankSpawnArgs};
use super::counters::CounterRecorder;
use super::link::{LinkLoss, RankLink, RankLinkReader, RankMessage};
use super::listener::{HANDSHAKE_TIMEOUT, Hello, RankListener, send_hello};
use super::settings;
use crate::device;
use crate::rank::Rank;
use crate::{EngineConfig, EngineError, RankConfig, threads};

const RECONNECT_INTERVAL: Duration = Duration::from_millis(100);

/// A rank that has reached its leader.
pub struct Follower {
    state: Arc<FollowerState>,
    listener: Option<RankListener>,
    /// This host's address, as the leader's host reaches it.
    host: IpAddr,
    /// The leader's `Listeners`, and then its `Pools`.
    plan: mpsc::Receiver<RankMessage>,
    /// Hands the started rank to the thread that receives orders.
    started: mpsc::Sender<Rank>,
}

struct FollowerState {
    rank: usize,
    link: Arc<RankLink>,
    recorder: CounterRecorder,
    /// The rank and process id of this process's parent. `None` if the user started it.
    parent: Option<(usize, u32)>,
    children: OnceLock<ChildRanks>,
}

impl Follower {
    /// Connects to the leader. Without `spawn_args`, this is the first rank of a host other than the leader's, and it
    /// retries until the leader listens. From here on, the process exits by itself when the worker ends.
    pub fn connect(
        config: &RankConfig,
        secret: &ClusterSecret,
        spawn_args: Option<&RankSpawnArgs>,
    ) -> Result<Self, EngineError> {
        let (rank, address, secret) = match spawn_args {
            Some(spawn_args) => (spawn_args.rank, spawn_args.leader, &spawn_args.link_secret),
            None => (config.first_rank(), config.address, secret),
        };
        let unreachable = |cause: std::io::Error| EngineError::RankUnreachable { rank: 0, address, cause };
        let stream = dial(address, if spawn_args.is_some() { Duration::ZERO } else { config.dist_timeout });
        let stream = stream.map_err(unreachable)?;
        let host = stream.local_addr().map_err(unreachable)?.ip();
        let listener = RankListener::open(SocketAddr::new(host, 0), secret)?;
        send_hello(&stream, secret, &Hello::ToLeader { rank, facts: config.facts(), listener: listener.address })
            .map_err(unreachable)?;
        let (link, incoming) = RankLink::start(stream).map_err(unreachable)?;
        let parent = spawn_args.map(|spawn_args| (config.first_rank(), spawn_args.parent));
        let state = Arc::new(FollowerState {
            rank,
            link,
            recorder: CounterRecorder::install(),
            parent,
            children: OnceLock::new(),
        });
        let ((planned, plan), (started, own)) = (mpsc::channel(), mpsc::channel());
        let receiver = Arc::clone(&state);
        threads::spawn("link", move || receiver.receive_orders(incoming, &planned, &own));
        Ok(Self { state, listener: Some(listener), host, plan, started })
    }

    /// Spawns this host's other ranks if this is its first, loads the rank's shard of the model, and returns once the
    /// rank takes orders. It must be called once, inside a tokio runtime.
    pub fn start(&mut self, model: &Arc<Model>, mut config: EngineConfig) -> Result<(), EngineError> {
        let (state, listener) = (&self.state, self.listener.take().expect("a rank starts once"));
        let split = config.ranks.split(state.rank);
        model.architecture().check_split(split)?;
        let link = Arc::clone(&state.link);
        let fail = move |reason: String| link.send(&RankMessage::Failed(reason));
        if state.parent.is_none() {
            let (secrets, folder) = ([&config.peers.secret; 2], &config.folder);
            state
                .children
                .get_or_init(|| ChildRanks::start(&config.ranks, config.ranks.address, secrets, folder, fail.clone()));
        }
        if config.ranks.node > 0 {
            config.peers.move_to(self.host);
        }
        let (mut loaded, weights) = device::load(model, &config, split)?;
        let (numerics, kv_type) = (loaded.backend.numerics(), model.architecture().kv_type());
        let settings = settings(&config, &loaded.limits, &numerics, kv_type, weights.as_deref());
        state.link.send(&RankMessage::Loaded(settings));
        let Ok(RankMessage::Listeners(listeners)) = self.plan.recv() else { super::park_until_exit() };
        loaded.backend.join(listener.form_process_group(split, &listeners)?)?;
        state.link.send(&RankMessage::Pools(loaded.affordable_pools(&config)?));
        let Ok(RankMessage::Pools(pools)) = self.plan.recv() else { super::park_until_exit() };
        let reporter = Arc::clone(state);
        let report = move |report| {
            // Counters go first, so that whoever sees the result sees them too.
            reporter.send_counters();
            reporter.link.send(&RankMessage::Report(report));
        };
        let (rank, member) = Rank::start(loaded, &config, &pools, report, fail)?;
        tracing::info!("following the leader, on {}", member.info.device);
        let _ = self.started.send(rank);
        state.link.send(&RankMessage::Ready(Box::new(member)));
        Ok(())
    }

    /// Blocks until the worker ends. A `failure` is sent to the leader, which ends the worker with it as the reason.
    pub fn wait(self, failure: Option<String>) -> ! {
        failure.into_iter().for_each(|reason| self.state.link.send(&RankMessage::Failed(reason)));
        super::park_until_exit()
    }
}

fn dial(address: SocketAddr, timeout: Duration) -> std::io::Result<TcpStream> {
    let (deadline, mut has_logged) = (Instant::now() + timeout, false);
    loop {
        match TcpStream::connect_timeout(&address, HANDSHAKE_TIMEOUT) {
            Err(error) if Instant::now() < deadline => {
                if !std::mem::replace(&mut has_logged, true) {
                    tracing::info!("waiting for the leader at {address}: {error}");
                }
                std::thread::sleep(RECONNECT_INTERVAL);
            }
            outcome => return outcome,
        }
    }
}

impl FollowerState {
    fn receive_orders(
        &self,
        mut incoming: RankLinkReader,
        planned: &mpsc::Sender<RankMessage>,
        own: &mpsc::Receiver<Rank>,
    ) {
        let mut rank: Option<Rank> = None;
        let LinkLoss { is_silent, how } = loop {
            let message = incoming.receive();
            rank = rank.or_else(|| own.try_recv().ok());
            match (message, &mut rank) {
                (Ok(RankMessage::Order(order)), Some(rank)) => rank.run(order),
                (Ok(RankMessage::Heartbeat(next)), rank) => {
                    rank.iter_mut().for_each(|rank| rank.expect(next));
                    self.send_counters();
                }
                (Ok(plan @ (RankMessage::Listeners(_) | RankMessage::Pools(_))), None) => _ = planned.send(plan),
                (Ok(RankMessage::Shutdown { reason: Some(reason), silent_rank }), _) => {
                    self.exit_with_failure(&reason, silent_rank)
                }
                (Ok(RankMessage::Shutdown { reason: None, .. }), rank) => {
                    rank.iter()
                        .filter_map(Rank::stores)
                        .for_each(|stores| stores.flush(crate::config::STORAGE_TIMEOUT));
                    self.children.get().into_iter().for_each(ChildRanks::wait);
                    super::exit(true);
                }
                (Ok(_), _) => break LinkLoss::unexpected_message(),
                (Err(loss), _) => break loss,
            }
        };
        self.exit_with_failure(&format!("rank 0 is lost: {how}"), is_silent.then_some(0));
    }

    fn send_counters(&self) {
        let counters = self.recorder.take();
        if !counters.is_empty() {
            self.link.send(&RankMessage::Counters(counters));
        }
    }

    /// Exits with a failure. One process on each host logs the reason. If the host's first rank has frozen, its
    /// children kill it.
    fn exit_with_failure(&self, reason: &str, silent_rank: Option<usize>) -> ! {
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
