//! A rank: it carries out commands and reports, and decides nothing.

mod memory;

use std::collections::HashMap;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use baton_kernels::{Backend, LAYER_BLOCKS, LayersDone, StepDone};
use baton_program::RoutesGroup;
use baton_scheduler::{Command, CommandId, ConsensusChecker, Divergence, Order, Outcome, Report};
use baton_transfer::ReadError;
use baton_transfer::protocol::Holder;
use serde::{Deserialize, Serialize};

use self::memory::{BackendCall, RankMemory};
use crate::device::Loaded;
use crate::drafter::Drafter;
#[cfg(debug_assertions)]
use crate::faults::Faults;
use crate::loading::RankLoader;
use crate::pools::Pools;
use crate::step_times::StepTimer;
use crate::stores::Stores;
use crate::tiers::Tiers;
use crate::watchdog;
use crate::{EngineConfig, EngineError, threads};

type Reporter = Arc<dyn Fn(Report) + Send + Sync>;
type OnFailure = Arc<dyn Fn(String) + Send + Sync>;

/// A description of one rank, for the operator.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RankInfo {
    /// The index of the rank's host.
    pub node: usize,
    /// The rank's process id on that host.
    pub pid: u32,
    /// The device that the rank computes on.
    pub device: String,
}

/// What a rank tells the leader about itself once it is ready.
#[derive(Serialize, Deserialize)]
pub(crate) struct ReadyRank {
    pub holder: Holder,
    pub info: RankInfo,
}

/// Work for the `rank` thread.
enum Job {
    /// A step or a draft.
    Order(Arc<Order>),
    Call(BackendCall),
}

pub(crate) struct Rank {
    /// The queue to the `rank` thread. The scheduler's limit on steps in flight bounds it.
    jobs: mpsc::Sender<Job>,
    /// The steps that have yet to be sent their deferred sampling parameters.
    incomplete: HashMap<CommandId, Arc<Order>>,
    /// None once the rank has diverged.
    checker: Option<ConsensusChecker>,
    memory: RankMemory,
    routes: Option<RoutesGroup>,
    tiers: Tiers,
    report: Reporter,
    #[cfg(debug_assertions)]
    faults: Option<Faults>,
}

impl Rank {
    /// Allocates the pools, binds the KV ports, and starts the `rank` thread, which ends when the rank is dropped.
    /// `fail` is told why a step has failed, and must end the worker.
    pub fn start(
        mut loaded: Loaded,
        config: &EngineConfig,
        pools: &Pools,
        report: impl Fn(Report) + Send + Sync + 'static,
        fail: impl Fn(String) + Send + Sync + 'static,
    ) -> Result<(Self, ReadyRank), EngineError> {
        let memory = loaded.allocate(pools)?;
        let (loader, routes) = (RankLoader::new(&loaded, config), loaded.model.architecture().routes());
        let Loaded { backend, drafter, layers, split, paging, .. } = loaded;
        let (transport, holder) = config.peers.start_transport(&memory)?;
        let tiers =
            Tiers::start(&config.tiers, &memory, &paging.groups, &paging.layouts, &pools.host, split.position())?;
        let node = split.rank / config.ranks.local_ranks();
        let info = RankInfo { node, pid: std::process::id(), device: backend.describe() };
        let report: Reporter = Arc::new(report);
        let rank = Self {
            jobs: start_thread(backend, drafter, layers, Arc::clone(&report), Arc::new(fail)),
            incomplete: HashMap::new(),
            checker: Some(ConsensusChecker::new(paging.groups)),
            #[cfg(debug_assertions)]
            faults: Faults::from_environment(split.rank, [memory.clone(), tiers.host.clone()]),
            memory: RankMemory::new(split.rank, loader, memory, config.peers.clone(), transport),
            routes,
            tiers,
            report,
        };
        Ok((rank, ReadyRank { holder, info }))
    }

    pub fn stores(&self) -> Option<&Arc<Stores>> {
        self.tiers.stores.as_ref()
    }

    /// Reports a divergence unless the rank has had every order before `next`.
    pub fn expect(&mut self, next: CommandId) {
        self.agrees(|checker| checker.expect(next));
    }

    fn agrees(&mut self, check: impl FnOnce(&mut ConsensusChecker) -> Result<(), (CommandId, Divergence)>) -> bool {
        if let Some(Err((id, divergence))) = self.checker.as_mut().map(check) {
            self.checker = None;
            (self.report)(Report::Divergence(id, divergence));
        }
        self.checker.is_some()
    }

    /// Starts `order` without waiting for it, if the consensus checker agrees.
    pub fn run(&mut self, order: Arc<Order>) {
        #[cfg(debug_assertions)]
        let Some(order) = self.faults.iter_mut().try_fold(order, |order, faults| faults.apply(order)) else { return };
        if !self.agrees(|checker| checker.enter(&order)) {
            return;
        }
        let (id, report) = (order.id, Arc::clone(&self.report));
        let finish = move |outcome| report(Report::Finished(id, outcome));
        match &order.command {
            Command::Step { batch, .. } => {
                self.incomplete.extend(batch.deferred_params().next().map(|_| (id, Arc::clone(&order))));
                self.queue(Job::Order(order));
            }
            Command::Draft(_) => self.queue(Job::Order(order)),
            Command::SamplingParams(step, all_params) => {
                let step = self.incomplete.remove(step).expect("a step is sent its sampling parameters once");
                let Command::Step { batch, .. } = &step.command else {
                    unreachable!("only steps have sampling parameters")
                };
                batch.deferred_params().zip(all_params).for_each(|(deferred, params)| deferred.set(params.clone()));
                finish(Outcome::Done);
            }
            Command::Grant(export, pages) => {
                self.memory.transport().grant(*export, pages.clone());
                finish(Outcome::Done);
            }
            Command::Revoke(export) => self.memory.transport().revoke(*export, Box::new(move || finish(Outcome::Done))),
            Command::Read(read) => {
                self.memory.transport().read(read.clone(), Box::new(move |result| finish(read_outcome(result))))
            }
            Command::Fence(room) => {
                self.memory.transport().fence(*room);
                finish(Outcome::Done);
            }
            Command::Copy(to, pages) => self.tiers.copy(*to, pages.clone(), counted(finish)),
            Command::Duplicate { from, to, tag } => {
                self.tiers.duplicate(from.clone(), to.clone(), *tag, counted(finish))
            }
            Command::Check(tier, pages) => self.tiers.check(*tier, pages.clone(), move |bad| finish(Outcome::Bad(bad))),
            Command::Lookup(keys) => self.tiers.stores().lookup(id.0, keys.clone(), counted(finish)),
            Command::Load(keys, pages) => self.tiers.stores().load(id.0, keys, pages, counted(finish)),
            Command::Save(keys, pages, owner) => {
                let outcome = |is_bad| if is_bad { Outcome::Failed("a page was bad".into()) } else { Outcome::Done };
                self.tiers.stores().save(id.0, keys, pages, *owner, Box::new(move |is_bad| finish(outcome(is_bad))));
            }
            Command::Forget(keys) => {
                self.tiers.stores().forget(keys);
                finish(Outcome::Done);
            }
            Command::Cancel(job) => {
                self.tiers.stores().fence(job.0);
                finish(Outcome::Done);
            }
            Command::Experts { pages, tokens } => {
                let routes = self.routes.expect("only a model that caches its routes is asked for them");
                let start =
                    self.tiers.read_experts(routes, pages.clone(), *tokens, move |it| finish(Outcome::Experts(it)));
                self.queue(Job::Call(Box::new(|_| start())));
            }
            Command::Memory(command) => {
                let jobs = self.jobs.clone();
                self.memory.run(command.clone(), move |call| _ = jobs.send(Job::Call(call)), Box::new(finish));
            }
        }
    }

    fn queue(&self, job: Job) {
        self.jobs.send(job).expect("the rank thread outlives its rank");
    }
}

fn start_thread(
    mut backend: Box<dyn Backend>,
    mut drafter: Option<Drafter>,
    layers: u32,
    report: Reporter,
    fail: OnFailure,
) -> mpsc::Sender<Job> {
    let (jobs, queue) = mpsc::channel();
    let busy = Arc::clone(&report);
    let run = move || {
        let mut last_rows = 0;
        for job in queue {
            let order = match job {
                Job::Order(order) => order,
                Job::Call(call) => {
                    call(&mut *backend);
                    continue;
                }
            };
            match &order.command {
                Command::Step { batch, streams } => {
                    let progress = progress(order.id, streams.then_some(layers), &report);
                    backend.step(batch, progress, done(order.id, StepTimer::start(batch), &report, &fail));
                    last_rows = batch.rows();
                }
                Command::Draft(jobs) => match drafter.as_mut().map(|it| it.run(jobs, &*backend, last_rows)).transpose()
                {
                    Ok(drafts) => report(Report::Finished(order.id, drafts.map_or(Outcome::Done, Outcome::Drafted))),
                    Err(error) => fail(format!("in command {} (draft), {error}", order.id.0)),
                },
                _ => unreachable!("only steps and drafts are queued"),
            }
        }
    };
    let thread = threads::spawn("rank", run);
    watchdog::watch(thread, move || busy(Report::Busy));
    jobs
}

fn counted(finish: impl FnOnce(Outcome) + Send + 'static) -> Box<dyn FnOnce(usize) + Send> {
    Box::new(move |pages| finish(Outcome::Pages(pages)))
}

fn read_outcome(result: Result<usize, ReadError>) -> Outcome {
    result.map(crate::telemetry::count_read).map_or_else(|error| Outcome::Failed(error.to_string()), |()| Outcome::Done)
}

/// `streamed` is the model's layers, if a peer waits for them. Otherwise layers are reported only as a sign of health.
fn progress(id: CommandId, streamed: Option<u32>, report: &Reporter) -> LayersDone {
    let report = Arc::clone(report);
    let (mut reported, mut at) = (0, Instant::now());
    Box::new(move |done| {
        let awaited = streamed.is_some_and(|layers| done >= reported + layers.div_ceil(LAYER_BLOCKS) || done == layers);
        if awaited || at.elapsed() >= watchdog::INTERVAL {
            (reported, at) = (done, Instant::now());
            report(Report::Layers(id, done));
        }
    })
}

fn done(id: CommandId, timer: StepTimer, report: &Reporter, fail: &OnFailure) -> StepDone {
    let (report, fail, issued) = (Arc::clone(report), Arc::clone(fail), Instant::now());
    Box::new(move |tokens| {
        crate::telemetry::time_step(issued.elapsed());
        timer.stop();
        match tokens {
            Ok(tokens) => report(Report::Finished(id, Outcome::Sampled(tokens))),
            Err(error) => fail(format!("in command {} (step), {error}", id.0)),
        }
    })
}
