//! A forward pass as a list.

use std::mem::take;

use super::buffers::Buffer;
use crate::{Forward, GatedId, MatrixId, Projection, Split, VectorId};

/// One call of [`Forward`], a part of one, or several that one kernel does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operation {
    Embed(MatrixId),
    Receive,
    Norm(VectorId),
    /// Adds `delta`, after its own norm if it has one, and then norms the sum if there is a weight for that.
    Add {
        delta_norm: Option<VectorId>,
        norm: Option<VectorId>,
    },
    Linear(Projection, MatrixId),
    GatedLinear(GatedId),
    RopeAndStore(u32, BeforeRope),
    Attend(u32),
    /// Makes whole the buffer of which the operation before it computed a shard.
    Gather(Buffer),
    KeepPickedRows,
    Send,
    Sample(MatrixId),
}

/// What is done to `qkv` on its way into RoPE.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct BeforeRope {
    pub bias: Option<VectorId>,
    pub query_norm: Option<VectorId>,
    pub key_norm: Option<VectorId>,
}

pub(super) fn record(model: &dyn Fn(&mut dyn Forward), split: Split) -> Vec<Operation> {
    let mut recorder = Recorder { gathers: split.tp > 1, ..Recorder::default() };
    model(&mut recorder);
    let is_done = recorder.before_rope == BeforeRope::default() && recorder.delta_norm.is_none();
    assert!(is_done, "a bias or a norm is not followed by the operation that applies it");
    recorder.operations
}

#[derive(Default)]
struct Recorder {
    operations: Vec<Operation>,
    gathers: bool,
    before_rope: BeforeRope,
    delta_norm: Option<VectorId>,
}

impl Recorder {
    fn push_and_gather(&mut self, operation: Operation, buffer: Buffer) {
        self.operations.push(operation);
        self.operations.extend(self.gathers.then_some(Operation::Gather(buffer)));
    }
}

impl Forward for Recorder {
    fn embed(&mut self, table: MatrixId) {
        self.operations.push(Operation::Embed(table));
    }

    fn receive(&mut self) {
        self.operations.push(Operation::Receive);
    }

    fn norm(&mut self, weight: VectorId) {
        self.operations.push(Operation::Norm(weight));
    }

    fn add_and_norm(&mut self, weight: VectorId) {
        self.operations.push(Operation::Add { delta_norm: self.delta_norm.take(), norm: Some(weight) });
    }

    fn norm_delta(&mut self, weight: VectorId) {
        self.delta_norm = Some(weight);
    }

    fn linear(&mut self, projection: Projection, matrix: MatrixId) {
        match projection {
            Projection::Qkv => self.operations.push(Operation::Linear(projection, matrix)),
            _ => self.push_and_gather(Operation::Linear(projection, matrix), Buffer::Delta),
        }
    }

    fn gated_linear(&mut self, matrices: GatedId) {
        self.push_and_gather(Operation::GatedLinear(matrices), Buffer::Activated);
    }

    fn add_bias(&mut self, bias: VectorId) {
        self.before_rope.bias = Some(bias);
    }

    fn norm_heads(&mut self, query: VectorId, key: VectorId) {
        (self.before_rope.query_norm, self.before_rope.key_norm) = (Some(query), Some(key));
    }

    fn rope_and_store(&mut self, layer: u32) {
        self.operations.push(Operation::RopeAndStore(layer, take(&mut self.before_rope)));
    }

    fn attend(&mut self, layer: u32) {
        self.push_and_gather(Operation::Attend(layer), Buffer::Attended);
    }

    fn keep_picked_rows(&mut self) {
        self.operations.push(Operation::KeepPickedRows);
    }

    fn add_and_send(&mut self) {
        self.operations.extend([Operation::Add { delta_norm: self.delta_norm.take(), norm: None }, Operation::Send]);
    }

    fn pick(&mut self, head: MatrixId) {
        self.operations.push(Operation::Sample(head));
    }
}
