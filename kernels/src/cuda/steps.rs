//! Issues a step: one upload, the kernels, one download, and no wait for the device.
//!
//! A step with deferred sampling parameters has a second upload, of its logits requests alone. The host waits for the
//! parameters while the device runs the rest.

use baton_batch::Batch;
use baton_program::{DeltaRule, LatentStore, Op};

use super::CudaOptions;
use super::attention::Attention;
use super::completion::{Completion, IssuedStep, ProgressEvents, StepSlot};
use super::delta_rule::Recurrence;
use super::driver::{DeviceMemory, PinnedMemory, Result, Stream};
use super::gpu::Gpu;
use super::graphs::{GraphMode, Graphs};
use super::group::KvGroup;
use super::pages::Pages;
use super::pass::{LaunchScope, Pass};
use super::plan::Plan;
use super::program::DeviceProgram;
use super::sample::{self, ResultLayout};
use super::{delta_rule, tiles};
use crate::backend::wait_for_params;
use crate::{LAYER_BLOCKS, LayersDone, StepDone};

/// The graphs that a decode step is replayed from: the first alone, or with deferred sampling parameters the other two.
const FULL_PASS: usize = 0;
const ALL_BUT_SAMPLING: usize = 1;
const DEFERRED_SAMPLING: usize = 2;

pub(super) struct Steps {
    /// It is dropped first, so that the steps in flight end before anything that they use is freed.
    pub completion: Completion,
    graphs: Graphs,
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
        self.graphs.forget();
        self.ops = ops;
    }

    pub fn step(
        &mut self,
        loaded: &DeviceProgram,
        stream: &Stream,
        batch: &Batch,
        progress: LayersDone,
        done: StepDone,
    ) {
        let planned = self.plan(batch, loaded);
        let mut slot = self.completion.slot();
        let result_layout = planned.and_then(|mode| self.issue(loaded, stream, batch, mode, &mut slot));
        if result_layout.is_err() {
            // No event covers the copies that did start, and the slot is about to be used again.
            let _ = stream.wait();
        }
        self.completion.watch(IssuedStep { slot, result_layout, progress, done });
    }

    /// Plans all but the logits requests.
    fn plan(
        &mut self,
        batch: &Batch,
        DeviceProgram { program, capacity, latent, .. }: &DeviceProgram,
    ) -> Result<GraphMode> {
        let groups = &self.pages.groups;
        capacity.validate(batch, program, groups.iter().map(|group| group.pages), self.last_sampled)?;
        // The first stage of several never sees the sampled tokens.
        self.last_sampled = if program.split.pp == 1 { batch.logits_requests().count() } else { 0 };
        let (mode, rows) = GraphMode::of(batch, capacity.max_rows, &self.options);
        self.plan.start(batch, rows, groups);
        tiles::plan_trailer_writes(&mut self.plan, batch);
        latent.iter().for_each(|latent| latent.plan(&mut self.plan, batch, capacity.page_tokens));
        delta_rule::plan(&mut self.plan, batch, groups);
        let used = groups.iter().enumerate().filter(|(_, group)| !group.layout.layers.is_empty());
        self.record_bytes = used.map(|(index, group)| self.attention.plan(&mut self.plan, batch, index, group)).sum();
        Ok(mode)
    }

    fn issue(
        &mut self,
        loaded: &DeviceProgram,
        stream: &Stream,
        batch: &Batch,
        mode: GraphMode,
        slot: &mut StepSlot,
    ) -> Result<ResultLayout> {
        let (program, rows) = (&loaded.program, self.padded_rows());
        let wants_logits = program.split.next().is_none() && batch.logits_requests().next().is_some();
        let is_deferred = wants_logits && batch.deferred_params().next().is_some();
        let mut result_layout = if wants_logits && !is_deferred {
            sample::plan(&mut self.plan, batch, program.vocab.width())
        } else {
            ResultLayout::default()
        };
        stream.context.bind()?;
        self.upload(stream, &mut slot.plans[0])?;
        self.launch(loaded, stream, mode, |graphs, pass, operations| {
            let (receive, own, send) = split_at_stage_ends(if rows > 0 { operations } else { &[] });
            let own = &own[..own.len() - usize::from(is_deferred)];
            let mut trailers = TrailerWriter {
                pass,
                write_count: batch.trailer_writes.len(),
                below: 0,
                progress_events: &mut slot.progress_events,
            };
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
            self.launch(loaded, stream, mode, |graphs, pass, operations| {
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

    fn padded_rows(&self) -> usize {
        self.plan.qo_indptr.last().map_or(0, |&rows| rows as usize)
    }

    /// Has `run` launch some of the model's operations, on the plan that was uploaded last.
    fn launch(
        &mut self,
        loaded: &DeviceProgram,
        stream: &Stream,
        mode: GraphMode,
        run: impl FnOnce(&mut Graphs, Pass<'_>, &[Op]) -> Result<()>,
    ) -> Result<()> {
        let (plan, rows) = (self.device_plan.address(), self.padded_rows());
        let scope = if mode == GraphMode::Full { LaunchScope::AnyDecode } else { LaunchScope::Only(&self.plan) };
        let pass = Pass {
            loaded,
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
            self.graphs.forget();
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

/// Runs a pass in pieces that each end where the launches depend on the batch, and writes trailers between the pieces.
fn run_in_pieces(
    graphs: &mut Graphs,
    mode: GraphMode,
    operations: &[Op],
    wants_logits: bool,
    trailers: &mut TrailerWriter<'_>,
) -> Result<()> {
    let pass = trailers.pass;
    let block = (pass.pages.layer_count() as u32).div_ceil(LAYER_BLOCKS);
    let ends_piece =
        |x: &Op| matches!(x, Op::Attend { .. } | Op::LatentAttend(_) | Op::KeepLogitsRows(_) | Op::Sample { .. });
    let mut stored = 0;
    for (index, piece) in operations.split_inclusive(ends_piece).enumerate() {
        let (fixed, end) = piece.split_at(piece.len() - usize::from(piece.last().is_some_and(ends_piece)));
        graphs.run(&pass, mode, index, fixed)?;
        for operation in fixed {
            if let Op::RopeStore { layer, .. }
            | Op::LatentStore(LatentStore { layer, .. })
            | Op::DeltaRule(DeltaRule { layer, .. }) = operation
            {
                stored = stored.max(layer + 1);
            }
        }
        let is_all_stored = matches!(end, [Op::KeepLogitsRows(_)]);
        if is_all_stored || stored >= trailers.below + block {
            trailers.report_below(stored)?;
        }
        if is_all_stored && !wants_logits {
            break;
        }
        pass.run(end)?;
    }
    trailers.report_below(stored)
}

/// Writes a step's trailers, lowest layers first.
struct TrailerWriter<'a> {
    pass: Pass<'a>,
    write_count: usize,
    below: u32,
    progress_events: &'a mut ProgressEvents,
}

impl TrailerWriter<'_> {
    fn write_below(&mut self, layer: u32) -> Result<()> {
        let first = std::mem::replace(&mut self.below, layer);
        self.pass.pages.write_trailers(self.pass.stream, self.pass.plan, self.write_count, first..layer)
    }

    fn report_below(&mut self, layer: u32) -> Result<()> {
        if layer == self.below {
            return Ok(());
        }
        self.write_below(layer)?;
        if self.write_count > 0 { self.progress_events.record(self.pass.stream, layer) } else { Ok(()) }
    }
}
