//! The reference's sets of weights and its adapters.

use std::ops::Range;
use std::sync::Arc;

use baton_program::{AdaptedMatrix, AdaptedPart, Adapter, MatrixId, MatrixSpec, Program, Tensor, WeightSource};

use super::matrix::{Matrix, multiply};
use crate::{BackendError, FindImage, Loader, Prepared};

pub struct Weights {
    pub matrices: Vec<Matrix>,
    pub vectors: Vec<Vec<f32>>,
}

impl Weights {
    pub fn load(program: &Program, source: &dyn WeightSource) -> Result<Self, BackendError> {
        let load = |_: &_, parts: &[Tensor]| Ok::<_, BackendError>(Matrix::new(parts));
        Ok(Self { matrices: program.load_matrices(source, load)?, vectors: program.load_vectors(source)? })
    }
}

/// An adapter.
pub struct LowRanks(Vec<LowRank>);

struct LowRank {
    matrix: MatrixId,
    a: Matrix,
    updates: Vec<Update>,
}

/// The update to one part of a matrix.
struct Update {
    first_output: usize,
    ranks: Range<usize>,
    b: Matrix,
    scale: f32,
}

impl LowRanks {
    /// Adds its updates to `sums`, which are the products of `inputs` with `matrix`.
    pub fn add(&self, matrix: MatrixId, inputs: &[f32], sums: &mut [f32]) {
        let Some(LowRank { a, updates, .. }) = self.0.iter().find(|it| it.matrix == matrix) else { return };
        let reduced = multiply(inputs, a);
        for Update { first_output, ranks, b, scale } in updates {
            for (sum, update) in sums[*first_output..].iter_mut().zip(multiply(&reduced[ranks.clone()], b)) {
                *sum += update * scale;
            }
        }
    }
}

impl LowRank {
    fn new(AdaptedMatrix { matrix, a, parts }: &AdaptedMatrix, spec: &MatrixSpec) -> Self {
        let (mut updates, mut first_output) = (Vec::new(), 0);
        for (part, rows) in parts.iter().zip(&spec.parts) {
            if let Some(AdaptedPart { ranks, b, scale }) = part.clone() {
                updates.push(Update { first_output, ranks, b: Matrix::new(&[b]), scale });
            }
            first_output += rows.own.len();
        }
        Self { matrix: *matrix, a: Matrix::new(std::slice::from_ref(a)), updates }
    }
}

pub struct ReferenceLoader(pub Arc<Program>);

impl Loader for ReferenceLoader {
    fn weights(&self, source: &dyn WeightSource, _: &mut FindImage<'_>) -> Result<Prepared, BackendError> {
        Weights::load(&self.0, source).map(Prepared::new)
    }

    fn adapter(&self, adapter: &Adapter) -> Result<Prepared, BackendError> {
        adapter.check(&self.0)?;
        let low_rank = |matrix: &AdaptedMatrix| LowRank::new(matrix, &self.0.matrices[matrix.matrix.0]);
        Ok(Prepared::new(LowRanks(adapter.matrices.iter().map(low_rank).collect())))
    }
}
