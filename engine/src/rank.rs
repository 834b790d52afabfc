//! A rank: it carries out commands and reports, and decides nothing.

use std::sync::{Arc, mpsc};
use std::time::Instant;

use baton_hicache::{Block, PageId};
use baton_kernels::{Backend, LayersDone, StepDone};
use baton_scheduler::{Command, CommandId, Outcome, Report};
use baton_transfer::{ReadError, Transport};

use crate::model::Model;
use crate::tiers::Tiers;

/// A step's pages are announced in about this many blocks of layers. More would hide a little more of the transfer, at
/// the price of more and smaller reads.
const LAYER_BLOCKS: u32 = 8;

type Reporter = Arc<dyn Fn(Report) + Send + Sync>;

pub(crate) struct Rank {
    /// The scheduler's limit on steps in flight bounds it.
    steps: mpsc::Sender<(CommandId, Arc<Command>)>,
    transport: Box<dyn Transport>,
    tiers: Tiers,
    report: Reporter,
}

impl Rank {
    /// Starts the `rank` thread, which ends when the rank is dropped.
    pub fn start(
        mut backend: Box<dyn Backend>,
        model: Model,
        transport: Box<dyn Transport>,
        tiers: Tiers,
        report: impl Fn(Report) + Send + Sync + 'static,
    ) -> Self {
        let report: Reporter = Arc::new(report);
        let (steps, queue) = mpsc::channel::<(CommandId, Arc<Command>)>();
        let reporter = Arc::clone(&report);
        let run = move || {
            for (id, command) in queue {
                let Command::Step { batch, streams } = &*command else { unreachable!("only steps are queued") };
                let progress = if *streams { progress(id, model.layers(), &reporter) } else { Box::new(|_| {}) };
                backend.step(batch, &|pass| model.forward(pass), progress, done(id, &reporter));
            }
        };
        std::thread::Builder::new().name("rank".into()).spawn(run).expect("a thread can be started");
        Self { steps, transport, tiers, report }
    }

    /// Starts `command` without waiting for it.
    pub fn run(&self, id: CommandId, command: Arc<Command>) {
        let report = Arc::clone(&self.report);
        let finish = move |outcome| report(Report::Finished(id, outcome));
        match &*command {
            Command::Step { .. } => self.steps.send((id, command)).expect("the rank thread outlives its rank"),
            Command::Grant(export, pages) => {
                self.transport.grant(*export, pages.clone());
                finish(Outcome::Done);
            }
            Command::Revoke(export) => self.transport.revoke(*export, Box::new(move || finish(Outcome::Done))),
            Command::Read(read) => {
                self.transport.read(read.clone(), Box::new(move |result| finish(read_outcome(result))))
            }
            Command::Fence(room) => {
                self.transport.fence(*room);
                finish(Outcome::Done);
            }
            Command::Copy(to, pages) => self.tiers.copy(*to, pages.clone(), counted(finish)),
            Command::Lookup(keys) => self.tiers.storage().lookup(id.0, keys.clone(), counted(finish)),
            Command::Load(keys, pages) => {
                self.tiers.storage().load(id.0, keys.clone(), first_group(pages), counted(finish))
            }
            Command::Save(keys, pages) => {
                let done = Box::new(move || finish(Outcome::Done));
                self.tiers.storage().save(keys.clone(), keys.len() - pages.len(), first_group(pages), done);
            }
            Command::Cancel(job) => {
                self.tiers.storage().fence(job.0);
                finish(Outcome::Done);
            }
        }
    }
}

fn first_group(pages: &[Block]) -> Vec<PageId> {
    pages.iter().map(|block| block[0]).collect()
}

fn counted(finish: impl FnOnce(Outcome) + Send + 'static) -> Box<dyn FnOnce(usize) + Send> {
    Box::new(move |pages| finish(Outcome::Pages(pages)))
}

fn read_outcome(result: Result<usize, ReadError>) -> Outcome {
    result.map(crate::telemetry::count_read).map_or_else(|error| Outcome::Failed(error.to_string()), |()| Outcome::Done)
}

fn progress(id: CommandId, layers: u32, report: &Reporter) -> LayersDone {
    let (report, block) = (Arc::clone(report), layers.div_ceil(LAYER_BLOCKS));
    let mut reported = 0;
    Box::new(move |done| {
        if done >= reported + block || done == layers {
            reported = done;
            report(Report::Layers(id, done));
        }
    })
}

fn done(id: CommandId, report: &Reporter) -> StepDone {
    let (report, issued) = (Arc::clone(report), Instant::now());
    Box::new(move |picks| {
        crate::telemetry::time_step(issued.elapsed());
        report(Report::Finished(id, Outcome::Picks(picks.unwrap_or_else(|error| panic!("a step failed: {error}")))));
    })
}
