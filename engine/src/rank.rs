//! A rank: it carries out commands and reports, and decides nothing.

use std::sync::{Arc, mpsc};
use std::time::Instant;

use baton_kernels::{Backend, LayersDone, StepDone};
use baton_scheduler::{Command, CommandId, Ledger, Order, Outcome, Report};
use baton_transfer::{ReadError, Transport};

use crate::model::Model;
use crate::tiers::Tiers;

/// A step's pages are announced in about this many blocks of layers. More would hide a little more of the transfer, at
/// the price of more and smaller reads.
const LAYER_BLOCKS: u32 = 8;

type Reporter = Arc<dyn Fn(Report) + Send + Sync>;

pub(crate) struct Rank {
    /// The scheduler's limit on steps in flight bounds it.
    steps: mpsc::Sender<Arc<Order>>,
    /// None once it has dissented.
    ledger: Option<Ledger>,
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
        ledger: Ledger,
        report: impl Fn(Report) + Send + Sync + 'static,
    ) -> Self {
        let report: Reporter = Arc::new(report);
        let (steps, queue) = mpsc::channel::<Arc<Order>>();
        let reporter = Arc::clone(&report);
        let run = move || {
            for order in queue {
                let id = order.id;
                let Command::Step { batch, streams } = &order.command else { unreachable!("only steps are queued") };
                let progress = if *streams { progress(id, model.layers(), &reporter) } else { Box::new(|_| {}) };
                backend.step(batch, &|pass| model.forward(pass), progress, done(id, &reporter));
            }
        };
        std::thread::Builder::new().name("rank".into()).spawn(run).expect("a thread can be started");
        Self { steps, ledger: Some(ledger), transport, tiers, report }
    }

    /// Starts `order` without waiting for it, if the ledger agrees.
    pub fn run(&mut self, order: Arc<Order>) {
        let Some(ledger) = &mut self.ledger else { return };
        if let Err((id, dissent)) = ledger.enter(&order) {
            self.ledger = None;
            return (self.report)(Report::Dissent(id, dissent));
        }
        let (id, report) = (order.id, Arc::clone(&self.report));
        let finish = move |outcome| report(Report::Finished(id, outcome));
        match &order.command {
            Command::Step { .. } => self.steps.send(order).expect("the rank thread outlives its rank"),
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
            Command::Check(tier, pages) => self.tiers.check(*tier, pages.clone(), move |bad| finish(Outcome::Bad(bad))),
            Command::Lookup(keys) => self.tiers.stores().lookup(id.0, keys.clone(), counted(finish)),
            Command::Load(keys, pages) => self.tiers.stores().load(id.0, keys, pages, counted(finish)),
            Command::Save(keys, pages) => {
                self.tiers.stores().save(keys, pages, Box::new(move || finish(Outcome::Done)))
            }
            Command::Cancel(job) => {
                self.tiers.stores().fence(job.0);
                finish(Outcome::Done);
            }
        }
    }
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
