//! Runs a pass piece by piece, and announces its layers as their trailers are written.

use baton_program::Op;

use super::completion::ProgressEvents;
use super::driver::Result;
use super::graphs::{GraphMode, Graphs};
use super::pass::Pass;
use crate::LAYER_BLOCKS;

/// Cuts a pass after each operation whose launches depend on the batch. Gives what a graph can hold of each piece, and
/// that operation.
pub(super) fn pieces(operations: &[Op]) -> impl Iterator<Item = (&[Op], &[Op])> {
    let ends_piece =
        |x: &Op| matches!(x, Op::Attend { .. } | Op::LatentAttend(_) | Op::KeepLogitsRows(_) | Op::Sample { .. });
    let cut = operations.split_inclusive(ends_piece);
    cut.map(move |piece| piece.split_at(piece.len() - usize::from(piece.last().is_some_and(ends_piece))))
}

/// Runs a pass in its [`pieces`], and writes trailers between them.
pub(super) fn run_in_pieces(
    graphs: &mut Graphs,
    mode: GraphMode,
    operations: &[Op],
    wants_logits: bool,
    trailers: &mut TrailerWriter<'_>,
) -> Result<()> {
    let pass = trailers.pass;
    let block = (pass.pages.layer_count() as u32).div_ceil(LAYER_BLOCKS);
    let mut stored = 0;
    for (index, (fixed, end)) in pieces(operations).enumerate() {
        graphs.run(&pass, mode, index, fixed)?;
        stored = fixed
            .iter()
            .filter_map(|op| pass.loaded.program.layer_finished_by(op))
            .fold(stored, |stored, layer| stored.max(layer + 1));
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
pub(super) struct TrailerWriter<'a> {
    pass: Pass<'a>,
    write_count: usize,
    below: u32,
    progress_events: &'a mut ProgressEvents,
}

impl<'a> TrailerWriter<'a> {
    pub fn new(pass: Pass<'a>, write_count: usize, progress_events: &'a mut ProgressEvents) -> Self {
        Self { pass, write_count, below: 0, progress_events }
    }

    pub fn write_below(&mut self, layer: u32) -> Result<()> {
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
