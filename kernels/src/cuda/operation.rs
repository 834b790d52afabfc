//! A forward pass as a list.

use crate::{Forward, GatedId, MatrixId, Projection, VectorId};

/// One call of [`Forward`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operation {
    Embed(MatrixId),
    Norm(VectorId),
    AddAndNorm(VectorId),
    Linear(Projection, MatrixId),
    GatedLinear(GatedId),
    RopeAndStore(u32),
    Attend(u32),
    KeepPickedRows,
    Pick(MatrixId),
}

pub(super) fn record(model: &dyn Fn(&mut dyn Forward)) -> Vec<Operation> {
    let mut recorder = Recorder(Vec::new());
    model(&mut recorder);
    recorder.0
}

struct Recorder(Vec<Operation>);

impl Forward for Recorder {
    fn embed(&mut self, table: MatrixId) {
        self.0.push(Operation::Embed(table));
    }

    fn norm(&mut self, weight: VectorId) {
        self.0.push(Operation::Norm(weight));
    }

    fn add_and_norm(&mut self, weight: VectorId) {
        self.0.push(Operation::AddAndNorm(weight));
    }

    fn linear(&mut self, projection: Projection, matrix: MatrixId) {
        self.0.push(Operation::Linear(projection, matrix));
    }

    fn gated_linear(&mut self, matrices: GatedId) {
        self.0.push(Operation::GatedLinear(matrices));
    }

    fn rope_and_store(&mut self, layer: u32) {
        self.0.push(Operation::RopeAndStore(layer));
    }

    fn attend(&mut self, layer: u32) {
        self.0.push(Operation::Attend(layer));
    }

    fn keep_picked_rows(&mut self) {
        self.0.push(Operation::KeepPickedRows);
    }

    fn pick(&mut self, head: MatrixId) {
        self.0.push(Operation::Pick(head));
    }
}
