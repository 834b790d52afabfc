//! Issues a step: one upload, the kernels, one download, and no wait for the device.
//!
//! A step with late draws has a second upload, of its picks alone. The host waits for them while the device runs the rest.

use baton_batch::Batch;
use baton_program::Op;

use super::CudaOptions;
use super::attention::Attention;
use super::completion::{Completion, Issued, Marks, Slot};
use super::driver::{Memory, Pinned, Result, Stream};
use super::gpu::Gpu;
use super::graphs::{Graphs, Mode};
use super::group::Group;
use super::pages::Pages;
use super::pass::{Pass, Scope};
use super::plan::Plan;
use super::program::DeviceProgram;
use super::sample::{self, Expected};
use super::tiles;
use crate::backend::wait_for_params;
use crate::{LAYER_BLOCKS, LayersDone, StepDone};

/// The pieces that a step of one token a chunk is replayed from: the first alone, or the other two.
const WHOLE_PASS: usize = 0;
const ALL_BUT_PICKS: usize = 1;
const LATE_PICKS: usize = 2;

pub(super) struct Steps {
    /// First, so that the steps in flight end before anything that they use is freed.
    pub completion: Completion,
    graphs: Graphs,
    options: CudaOptions,
    /// What a step runs: the program's operations, unless some were selected.
    ops: Vec<Op>,
    plan: Plan,
    last_sampled: usize,
    /// One is enough: a step's upload is behind the last kernel of the step before.
    device_plan: Memory,
    /// How much of it is kept for attention's records, which always fit, and how much of the plan they are.
    record_room: usize,
    record_bytes: usize,
    pub attention: Attention,
    pub pages: Pages,
}

impl Steps {
    pub fn new(
        gpu: &Gpu,
        stream: &Stream,
        loaded: &DeviceProgram,
        groups: &[Group],
        options: CudaOptions,
    ) -> Result<Self> {
        let DeviceProgram { program, capacity, .. } = loaded;
        let attention = Attention::new(gpu, stream, *capacity, groups)?;
        let record_room = groups.len() * attention.most_record_bytes();
        let plan_bytes = Plan::usual_bytes(*capacity, groups) + record_room;
        // One for each stage to run, while the next is planned and waits behind them.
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
            device_plan: Memory::new(&gpu.context, plan_bytes, "a step's plan")?,
            record_room,
            record_bytes: 0,
            attention,
            pages: Pages::new(gpu, stream, groups)?,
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
        let expected = planned.and_then(|mode| self.issue(loaded, stream, batch, mode, &mut slot));
        if expected.is_err() {
            // No event covers the copies that did start, and the slot is about to be used again.
            let _ = stream.wait();
        }
        self.completion.watch(Issued { slot, expected, progress, done });
    }

    /// Plans all but the picks.
    fn plan(&mut self, batch: &Batch, DeviceProgram { program, capacity, .. }: &DeviceProgram) -> Result<Mode> {
        let groups = &self.pages.groups;
        capacity.validate(batch, program, groups.iter().map(|group| group.pages), self.last_sampled)?;
        // The first stage of several never sees the picks.
        self.last_sampled = if program.split.pp == 1 { batch.logits_requests().count() } else { 0 };
        let (mode, rows) = Mode::of(batch, capacity.max_rows, &self.options);
        self.plan.start(batch, rows, groups);
        tiles::plan_stamps(&mut self.plan, batch);
        let used = groups.iter().enumerate().filter(|(_, group)| !group.layout.layers.is_empty());
        self.record_bytes = used.map(|(index, group)| self.attention.plan(&mut self.plan, batch, index, group)).sum();
        Ok(mode)
    }

    fn issue(
        &mut self,
        loaded: &DeviceProgram,
        stream: &Stream,
        batch: &Batch,
        mode: Mode,
        slot: &mut Slot,
    ) -> Result<Expected> {
        let (program, rows) = (&loaded.program, self.padded_rows());
        let has_picks = program.split.next().is_none() && batch.logits_requests().next().is_some();
        let is_late = has_picks && batch.deferred_params().next().is_some();
        let mut expected = if has_picks && !is_late {
            sample::plan(&mut self.plan, batch, program.vocab.width())
        } else {
            Expected::default()
        };
        stream.context.bind()?;
        self.upload(stream, &mut slot.plans[0])?;
        self.launch(loaded, stream, mode, |graphs, pass, operations| {
            let (receive, own, send) = split_at_stage_ends(if rows > 0 { operations } else { &[] });
            let own = &own[..own.len() - usize::from(is_late)];
            let mut stamper =
                Stamper { pass, trailer_writes: batch.trailer_writes.len(), below: 0, marks: &mut slot.marks };
            pass.run(receive)?;
            if mode == Mode::Whole {
                graphs.run(&pass, mode, if is_late { ALL_BUT_PICKS } else { WHOLE_PASS }, own)?;
            } else {
                run_in_pieces(graphs, mode, own, has_picks, &mut stamper)?;
            }
            stamper.write_below(u32::MAX)?;
            pass.run(send)
        })?;

        if is_late {
            wait_for_params(batch, program)?;
            self.plan.start(batch, rows, &self.pages.groups);
            (expected, self.record_bytes) = (sample::plan(&mut self.plan, batch, program.vocab.width()), 0);
            self.upload(stream, &mut slot.plans[1])?;
            self.launch(loaded, stream, mode, |graphs, pass, operations| {
                let pick = &operations[operations.len() - 1..];
                if mode == Mode::Whole { graphs.run(&pass, mode, LATE_PICKS, pick) } else { pass.run(pick) }
            })?;
        }
        if expected.bytes() > 0 {
            // SAFETY: the results are read only once `finished` has passed.
            unsafe { stream.start_download(&mut slot.results[..expected.bytes()], loaded.results.address()) }?;
        }
        stream.record(&slot.finished).map(|()| expected)
    }

    fn padded_rows(&self) -> usize {
        self.plan.qo_indptr.last().map_or(0, |&rows| rows as usize)
    }

    /// Has `run` launch some of the model's operations, on the plan that was uploaded last.
    fn launch(
        &mut self,
        loaded: &DeviceProgram,
        stream: &Stream,
        mode: Mode,
        run: impl FnOnce(&mut Graphs, Pass<'_>, &[Op]) -> Result<()>,
    ) -> Result<()> {
        let (plan, rows) = (self.device_plan.address(), self.padded_rows());
        let scope = if mode == Mode::Whole { Scope::AnyDecode } else { Scope::Only(&self.plan) };
        let pass = Pass { loaded, pages: &self.pages, attention: &self.attention, stream, plan, rows, scope };
        run(&mut self.graphs, pass, &self.ops)
    }

    /// Sends the plan by way of `pinned`. It grows the buffers for a plan that is larger than any before, and only that
    /// makes a step wait for the device.
    ///
    /// The graphs go with the old buffer, so the ranks of a stage must grow theirs at the same step.
    fn upload(&mut self, stream: &Stream, pinned: &mut Option<Pinned>) -> Result<()> {
        let needed = self.plan.bytes().len();
        let common = needed - self.record_bytes;
        assert!(self.record_bytes <= self.record_room, "attention planned more records than it allowed for");
        if common + self.record_room > self.device_plan.bytes {
            stream.wait()?;
            self.graphs.forget();
            self.device_plan = Memory::new(&stream.context, 2 * common + self.record_room, "a step's plan")?;
        }
        let pinned = match pinned {
            Some(pinned) if needed <= pinned.len() => pinned,
            _ => pinned.insert(Pinned::new(&stream.context, self.device_plan.bytes)?),
        };
        pinned[..needed].copy_from_slice(self.plan.bytes());
        // SAFETY: its slot comes back only once `finished` has passed.
        unsafe { stream.start_upload(self.device_plan.address(), &pinned[..needed]) }
    }
}

/// A stage's receive, what it does by itself, and its send.
fn split_at_stage_ends(operations: &[Op]) -> (&[Op], &[Op], &[Op]) {
    let (receive, rest) = operations.split_at(usize::from(matches!(operations.first(), Some(Op::Receive { .. }))));
    let (own, send) = rest.split_at(rest.len() - usize::from(matches!(rest.last(), Some(Op::Send { .. }))));
    (receive, own, send)
}

/// Runs a pass in pieces that each end where the launches depend on the batch, and stamps between the pieces.
fn run_in_pieces(
    graphs: &mut Graphs,
    mode: Mode,
    operations: &[Op],
    has_picks: bool,
    stamper: &mut Stamper<'_>,
) -> Result<()> {
    let pass = stamper.pass;
    let block = (pass.pages.layer_count() as u32).div_ceil(LAYER_BLOCKS);
    let ends_piece = |x: &Op| matches!(x, Op::Attend { .. } | Op::KeepLogitsRows(_) | Op::Sample { .. });
    let mut stored = 0;
    for (index, piece) in operations.split_inclusive(ends_piece).enumerate() {
        let (fixed, end) = piece.split_at(piece.len() - usize::from(piece.last().is_some_and(ends_piece)));
        graphs.run(&pass, mode, index, fixed)?;
        for operation in fixed {
            if let Op::RopeStore { layer, .. } = operation {
                stored = stored.max(layer + 1);
            }
        }
        let is_all_stored = matches!(end, [Op::KeepLogitsRows(_)]);
        if is_all_stored || stored >= stamper.below + block {
            stamper.report_below(stored)?;
        }
        if is_all_stored && !has_picks {
            break;
        }
        pass.run(end)?;
    }
    stamper.report_below(stored)
}

/// Writes a step's stamps, lowest layers first.
struct Stamper<'a> {
    pass: Pass<'a>,
    trailer_writes: usize,
    below: u32,
    marks: &'a mut Marks,
}

impl Stamper<'_> {
    fn write_below(&mut self, layer: u32) -> Result<()> {
        let first = std::mem::replace(&mut self.below, layer);
        self.pass.pages.write_trailers(self.pass.stream, self.pass.plan, self.trailer_writes, first..layer)
    }

    fn report_below(&mut self, layer: u32) -> Result<()> {
        if layer == self.below {
            return Ok(());
        }
        self.write_below(layer)?;
        if self.trailer_writes > 0 { self.marks.record(self.pass.stream, layer) } else { Ok(()) }
    }
}
