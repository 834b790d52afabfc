//! CUDA graphs: which steps use full or piecewise graphs, the batch sizes that they are padded to, and those captured
//! so far.

use std::collections::HashMap;

use baton_batch::{Batch, Chunk, WeightsId};
use baton_program::Op;

use super::CudaOptions;
use super::driver::{Graph, Result, Stream};
use super::pass::Pass;
use crate::{BackendError, Capacity};

/// Past this many tokens a kernel takes far longer than its launch, and padding would cost more than a graph saves.
const MOST_PIECEWISE_ROWS: usize = 1024;

/// How a step is launched.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum GraphMode {
    /// Kernel by kernel.
    Eager,
    /// A graph for each stretch between two attentions, whose own launches depend on more than the number of rows.
    Piecewise,
    /// As one graph. Each chunk is a [decode](Chunk::is_decode).
    Full,
}

impl GraphMode {
    /// The mode for `batch`, and the rows to pad it to.
    pub fn of(batch: &Batch, max_rows: usize, options: &CudaOptions) -> (Self, usize) {
        Self::of_rows(batch.rows(), batch.chunks.iter().all(Chunk::is_decode), max_rows, options)
    }

    /// The mode and the padded rows of every step that has graphs, but for decodes whose drafts outnumber all requests.
    pub fn buckets(Capacity { max_rows, max_chunks, .. }: Capacity, options: &CudaOptions) -> Vec<(Self, usize)> {
        let of = |is_decode| move |rows| Self::of_rows(rows, is_decode, max_rows, options);
        let (decodes, others) = (1..=max_chunks.min(max_rows), 1..=MOST_PIECEWISE_ROWS.min(max_rows));
        let mut buckets = Vec::from_iter(decodes.map(of(true)).chain(others.map(of(false))));
        buckets.retain(|(mode, _)| *mode != Self::Eager);
        buckets.dedup();
        buckets
    }

    fn of_rows(rows: usize, is_decode: bool, max_rows: usize, options: &CudaOptions) -> (Self, usize) {
        let (mode, padded) = match rows {
            0 => (Self::Eager, 0),
            1..=8 if is_decode && options.decode_graphs => (Self::Full, rows.next_power_of_two()),
            _ if is_decode && options.decode_graphs => (Self::Full, bucket(rows, 8)),
            ..=MOST_PIECEWISE_ROWS if !is_decode && options.prefill_graphs => (Self::Piecewise, bucket(rows, 16)),
            _ => (Self::Eager, rows),
        };
        (mode, padded.min(max_rows))
    }
}

/// Buckets are `least_step` apart, and from eight such steps on there are four to each doubling.
fn bucket(rows: usize, least_step: usize) -> usize {
    rows.next_multiple_of(least_step.max(rows.next_power_of_two() / 8))
}

/// All that a graph's launches depend on.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct GraphKey {
    pub weights: WeightsId,
    /// Which adapters the rows have is in the plan.
    pub is_adapted: bool,
    mode: GraphMode,
    rows: usize,
    piece: usize,
}

impl GraphKey {
    fn new(pass: &Pass<'_>, mode: GraphMode, piece: usize) -> Self {
        Self { weights: pass.weights_id, is_adapted: pass.adapters.is_some(), mode, rows: pass.rows, piece }
    }
}

pub(super) struct Graphs {
    /// Capture has a stream to itself, so the one that runs steps is never in a state in which waiting is an error.
    recorder: Stream,
    captured: HashMap<GraphKey, Graph>,
}

impl Graphs {
    pub fn new(recorder: Stream) -> Self {
        Self { recorder, captured: HashMap::new() }
    }

    /// Runs `operations`, which are piece number `piece` of the pass.
    ///
    /// If they have no graph yet, it launches them one by one, which lets cuBLAS load what it needs, and captures
    /// them while the device is busy with that.
    pub fn run(&mut self, pass: &Pass<'_>, mode: GraphMode, piece: usize, operations: &[Op]) -> Result<()> {
        if mode == GraphMode::Eager || operations.is_empty() {
            return pass.run(operations);
        }
        if let Some(graph) = self.captured.get(&GraphKey::new(pass, mode, piece)) {
            return pass.stream.replay(graph);
        }
        pass.run(operations)?;
        self.capture(pass, mode, piece, operations)
    }

    /// Makes the graph that [`run`](Self::run) will replay, and runs nothing. cuBLAS must have seen its products before.
    pub fn capture(&mut self, pass: &Pass<'_>, mode: GraphMode, piece: usize, operations: &[Op]) -> Result<()> {
        let graph = self.recorder.capture(|| Pass { stream: &self.recorder, ..*pass }.run(operations));
        let graph = graph.map_err(|error| {
            BackendError::Device(format!("cannot make a CUDA graph ({error}); --disable-cuda-graph runs without them"))
        })?;
        pass.stream.prepare(&graph)?;
        self.captured.insert(GraphKey::new(pass, mode, piece), graph);
        Ok(())
    }

    /// Drops the graphs that are stale, because the operations or an address that they use have changed. The driver keeps a
    /// graph until it has run.
    pub fn forget(&mut self, is_stale: impl Fn(&GraphKey) -> bool) {
        self.captured.retain(|key, _| !is_stale(key));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_holds_its_rows_wastes_under_a_step_or_a_quarter_and_is_its_own_bucket() {
        for (rows, step) in (1..=4096).flat_map(|rows| [(rows, 8), (rows, 16)]) {
            let padded = bucket(rows, step);
            assert!(padded >= rows && padded - rows < step.max(rows / 4 + 1), "{rows} to {padded}");
            assert_eq!(bucket(padded, step), padded);
        }
    }
}
