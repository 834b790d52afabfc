//! Issues a step: one upload, the kernels, one download, and no wait for the device.
//!
//! A step with deferred sampling parameters has a second upload, of its logits requests alone. The host waits for the
//! parameters while the device runs the rest.

use baton_batch::{AdapterId, Batch, WeightsId};
use baton_program::Op;

use super::CudaOptions;
use super::adapters::{self, AdapterKernels, DeviceAdapter, StepAdapters};
use super::attention::Attention;
use super::completion::{Completion, IssuedStep, StepAborter, StepSlot};
use super::delta_rule::Recurrence;
use super::driver::{DeviceMemory, PinnedMemory, Result, Stream};
use super::gpu::Gpu;
use super::graphs::{GraphMode, Graphs};
use super::group::KvGroup;
use super::pages::Pages;
use super::pass::{LaunchScope, Pass};
use super::pieces::{TrailerWriter, pieces, run_in_pieces};
use super::plan::Plan;
use super::program::DeviceProgram;
use super::resident::Resident;
use super::sample::{self, ResultLayout};
use super::weight_set::WeightSet;
use super::{delta_rule, tiles};
use crate::backend::wait_for_params;
use crate::loader::Installed;
use crate::{LayersDone, StepDone};

/// The graphs that a decode step is replayed from: the first alone, or with deferred sampling parameters the other two.
const FULL_PASS: usize = 0;
const ALL_BUT_SAMPLING: usize = 1;
const DEFERRED_SAMPLING: usize = 2;

/// All that a step may run with.
pub(super) struct DeviceModel {
    pub loaded: DeviceProgram,
    pub weights: Installed<WeightsId, Resident<WeightSet>>,
    pub adapters: Installed<AdapterId, Resident<DeviceAdapter>>,
}

/// How one step is launched, and with what.
#[derive(Clone, Copy)]
struct Planned<'a> {
    mode: GraphMode,
    /// Padding included.
    rows: usize,
    loaded: &'a DeviceProgram,
    weights_id: WeightsId,
    weights: &'a WeightSet,
    /// If it has adapters: their kernels, and the place of their rows in the plan.
    adapters: Option<(&'a AdapterKernels, usize)>,
}

pub(super) struct Steps {
    /// It is dropped first, so that the steps in flight end before anything that they use is freed.
    pub completion: Completion,
    pub graphs: Graphs,
    options: CudaOptions,
    /// What a step runs: the program's operations, unless some were selected.
    ops: Vec<Op>,
    plan: Plan,
    last_sampled: usize,
    /// One copy of the plan on the device is enough: a step's upload is behind the last kernel of the step before.
    device_plan: DeviceMemory,
    /// The bytes of `device_plan` that are kept for attention's records, which always fit, and the bytes that this
    /// step's records take.
    record_room: usize,
    record_bytes: usize,
    pub attention: Attention,
    pub pages: Pages,
    /// For each cache group that holds a recurrent state.
    recurrences: Vec<Option<Recurrence>>,
}

impl Steps {
    pub fn new(
        gpu: &Gpu,
        stream: &Stream,
        loaded: &DeviceProgram,
        groups: &[KvGroup],
        options: CudaOptions,
        aborter: StepAborter,
    ) -> Result<Self> {
        let DeviceProgram { program, capacity, .. } = loaded;
        let attention = Attention::new(gpu, stream, *capacity, groups)?;
        let record_room: usize = groups.iter().map(|group| attention.most_record_bytes(group)).sum();
        let plan_bytes = Plan::usual_bytes(*capacity, groups) + record_room;
        // One slot for each stage to run, while the next is planned and waits behind them.
        let slots = program.split.pp + 1;
        Ok(Self {
            completion: Completion::start(
                &gpu.context,
                slots,
                plan_bytes,
                sample::most_result_bytes(capacity.max_rows),
                aborter,
            )?,
            graphs: Graphs::new(Stream::new(&gpu.context, false)?),
            options,
            ops: program.ops.clone(),
            plan: Plan::default(),
            last_sampled: 0,
            device_plan: DeviceMemory::new(&gpu.context, plan_bytes, "a step's plan")?,
            record_room,
            record_bytes: 0,
            attention,
            pages: Pages::new(gpu, stream, groups)?,
            recurrences: groups.iter().map(|group| Recurrence::load(gpu, group)).collect::<Result<_>>()?,
        })
    }

    pub fn set_ops(&mut self, ops: Vec<Op>) {
        self.graphs.forget(|_| true);
        self.ops = ops;
    }

    /// Captures the graphs of the usual steps under the first weights, so that no request waits for one, and a GPU that
    /// has no room for them says so at once.
    pub fn capture_graphs(&mut self, model: &DeviceModel, stream: &Stream) -> Result<()> {
        let (loaded, weights_id) = (&model.loaded, WeightsId::default());
        let weights = model.weights.get(weights_id)?;
        for (mode, rows) in GraphMode::buckets(loaded.capacity, &self.options) {
            let planned = Planned { mode, rows, loaded, weights_id, weights, adapters: None };
            self.launch(planned, stream, |graphs, pass, operations| {
                let (_, own, _) = split_at_stage_ends(operations);
                if mode == GraphMode::Full {
                    return graphs.capture(&pass, mode, FULL_PASS, own);
                }
                let mut captured = pieces(own).enumerate().filter(|(_, (fixed, _))| !fixed.is_empty());
                captured.try_for_each(|(index, (fixed, _))| graphs.capture(&pass, mode, index, fixed))
            })?;
        }
        stream.wait()
    }

    pub fn step(&mut self, model: &DeviceModel, stream: &Stream, batch: &Batch, progress: LayersDone, done: StepDone) {
        let planned = self.plan(batch, model);
        let mut slot = self.completion.slot();
        let result_layout = planned.and_then(|planned| self.issue(planned, stream, batch, &mut slot));
        if result_layout.is_err() {
            // No event covers the copies that did start, and the slot is about to be used again.
            let _ = stream.wait();
        }
        self.completion.watch(IssuedStep { slot, result_layout, progress, done });
    }

    /// Plans all but the logits requests.
    fn plan<'a>(&mut self, batch: &Batch, model: &'a DeviceModel) -> Result<Planned<'a>> {
        let DeviceProgram { program, capacity, latent, .. } = &model.loaded;
        let (weights, adapters) = (model.weights.get(batch.weights)?, model.adapters.of_chunks(batch)?);
        let groups = &self.pages.groups;
        self.pages.require_memory()?;
        capacity.validate(batch, program, groups.iter().map(|group| group.pages), self.last_sampled)?;
        // The first stage of several never sees the sampled tokens.
        self.last_sampled = if program.split.pp == 1 { batch.logits_requests().count() } else { 0 };
        let (mode, rows) = GraphMode::of(batch, capacity.max_rows, &self.options);
        self.plan.start(batch, rows, groups);
        let kernels = adapters.iter().flatten().next().map(|adapter| &*adapter.kernels);
        let adapters = kernels.map(|kernels| (kernels, adapters::plan(&mut self.plan, &adapters)));
        tiles::plan_trailer_writes(&mut self.plan, batch);
        latent.iter().for_each(|latent| latent.plan(&mut self.plan, batch, capacity.page_tokens));
        delta_rule::plan(&mut self.plan, batch, groups);
        let used = groups.iter().enumerate().filter(|(_, group)| !group.layout.layers.is_empty());
        self.record_bytes = used.map(|(index, group)| self.attention.plan(&mut self.plan, batch, index, group)).sum();
        Ok(Planned { mode, rows, loaded: &model.loaded, weights_id: batch.weights, weights, adapters })
    }

    fn issue(
        &mut self,
        planned: Planned<'_>,
        stream: &Stream,
        batch: &Batch,
        slot: &mut StepSlot,
    ) -> Result<ResultLayout> {
        let Planned { mode, rows, loaded, .. } = planned;
        let program = &loaded.program;
        let wants_logits = program.split.next().is_none() && batch.logits_requests().next().is_some();
        let is_deferred = wants_logits && batch.deferred_params().next().is_some();
        let mut result_layout = if wants_logits && !is_deferred {
            sample::plan(&mut self.plan, batch, program.vocab.width())
        } else {
            ResultLayout::default()
        };
        stream.context.bind()?;
        self.upload(stream, &mut slot.plans[0])?;
        self.launch(planned, stream, |graphs, pass, operations| {
            let (receive, own, send) = split_at_stage_ends(if rows > 0 { operations } else { &[] });
            let own = &own[..own.len() - usize::from(is_deferred)];
            let mut trailers = TrailerWriter::new(pass, batch.trailer_writes.len(), &mut slot.progress_events);
            pass.run(receive)?;
            if mode == GraphMode::Full {
                graphs.run(&pass, mode, if is_deferred { ALL_BUT_SAMPLING } else { FULL_PASS }, own)?;
            } else {
                run_in_pieces(graphs, mode, own, wants_logits, &mut trailers)?;
            }
            trailers.write_below(u32::MAX)?;
            pass.run(send)
        })?;

        if is_deferred {
            wait_for_params(batch, program)?;
            self.plan.start(batch, rows, &self.pages.groups);
            (result_layout, self.record_bytes) = (sample::plan(&mut self.plan, batch, program.vocab.width()), 0);
            self.upload(stream, &mut slot.plans[1])?;
            self.launch(planned, stream, |graphs, pass, operations| {
                let sampling = &operations[operations.len() - 1..];
                if mode == GraphMode::Full {
                    graphs.run(&pass, mode, DEFERRED_SAMPLING, sampling)
                } else {
                    pass.run(sampling)
                }
            })?;
        }
        if result_layout.bytes() > 0 {
            // SAFETY: the results are read only once `finished` has passed.
            unsafe { stream.start_download(&mut slot.results[..result_layout.bytes()], loaded.results.address()) }?;
        }
        stream.record(&slot.finished).map(|()| result_layout)
    }

    /// Has `run` launch some of the model's operations, on the plan that was uploaded last.
    fn launch(
        &mut self,
        Planned { mode, rows, loaded, weights_id, weights, adapters }: Planned<'_>,
        stream: &Stream,
        run: impl FnOnce(&mut Graphs, Pass<'_>, &[Op]) -> Result<()>,
    ) -> Result<()> {
        let plan = self.device_plan.address();
        let scope = if mode == GraphMode::Full { LaunchScope::AnyDecode } else { LaunchScope::Only(&self.plan) };
        let pass = Pass {
            loaded,
            weights_id,
            weights,
            adapters: adapters.map(|(kernels, at)| StepAdapters { kernels, tiles: plan.plus(at), rows }),
            pages: &self.pages,
            attention: &self.attention,
            recurrences: &self.recurrences,
            stream,
            plan,
            rows,
            scope,
        };
        run(&mut self.graphs, pass, &self.ops)
    }

    /// Sends the plan by way of `pinned`. It grows the buffers for a plan that is larger than any before, and only that
    /// makes a step wait for the device.
    ///
    /// The graphs go with the old buffer, so the ranks of a stage must grow theirs at the same step.
    fn upload(&mut self, stream: &Stream, pinned: &mut Option<PinnedMemory>) -> Result<()> {
        let needed = self.plan.bytes().len();
        let common = needed - self.record_bytes;
        assert!(self.record_bytes <= self.record_room, "attention planned more records than it allowed for");
        if common + self.record_room > self.device_plan.bytes {
            stream.wait()?;
            self.graphs.forget(|_| true);
            self.device_plan = DeviceMemory::new(&stream.context, 2 * common + self.record_room, "a step's plan")?;
        }
        let pinned = match pinned {
            Some(pinned) if needed <= pinned.len() => pinned,
            _ => pinned.insert(PinnedMemory::new(&stream.context, self.device_plan.bytes)?),
        };
        pinned[..needed].copy_from_slice(self.plan.bytes());
        // SAFETY: its slot comes back only once `finished` has passed.
        unsafe { stream.start_upload(self.device_plan.address(), &pinned[..needed]) }
    }
}

/// A stage's receives, what it does by itself, and its sends.
fn split_at_stage_ends(operations: &[Op]) -> (&[Op], &[Op], &[Op]) {
    let (receive, rest) =
        operations.split_at(operations.iter().take_while(|op| matches!(op, Op::Receive { .. })).count());
    let (own, send) = rest.split_at(rest.iter().take_while(|op| !matches!(op, Op::Send { .. })).count());
    (receive, own, send)
}
