//! A LoRA adapter, as one rank needs it.

use std::ops::Range;

use crate::{Dtype, MatrixId, Op, Program, Tensor, WeightError, WeightFormat};

/// The highest rank of one adapted tensor.
pub const MAX_LORA_RANK: usize = 256;

/// Low-rank updates to some matrices of one rank's [`Program`].
///
/// For a row `x` with the adapter, an adapted matrix first gives `reduced = x * transpose(a)`, rounded as an operand is.
/// Each output of an adapted part then becomes `base + (reduced[ranks] * transpose(b)) * scale`, where `base` is the
/// finished product with the matrix itself. Any activation or bias comes after that. Every other output is left alone.
///
/// A rank has its own inputs of A and its own rows of B, so an adapter needs no collective.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Adapter {
    /// Ascending by matrix. A pipeline stage may have none.
    pub matrices: Vec<AdaptedMatrix>,
}

/// The updates to the matrix of a [`Linear`](Op::Linear) or a [`GatedLinear`](Op::GatedLinear).
#[derive(Clone, Debug, PartialEq)]
pub struct AdaptedMatrix {
    /// The matrix.
    pub matrix: MatrixId,
    /// The A of each adapted tensor, one below the other: `[the sum of their ranks, inputs]`, in bf16.
    pub a: Tensor,
    /// One for each of the [matrix's parts](crate::MatrixSpec::parts), with `None` for a part that is not adapted.
    pub parts: Vec<Option<AdaptedPart>>,
}

/// The update to one part of a matrix.
#[derive(Clone, Debug, PartialEq)]
pub struct AdaptedPart {
    /// Its rows of [`AdaptedMatrix::a`]: from 1 to [`MAX_LORA_RANK`] of them, at any offset. Parts that are rows of one
    /// tensor have the same range, and other ranges do not overlap.
    pub ranks: Range<usize>,
    /// `[the part's own rows, ranks.len()]`, in bf16.
    pub b: Tensor,
    /// Multiplies the product with `b`.
    pub scale: f32,
}

impl Adapter {
    /// Checks that it fits `program`. Kernels trust an adapter that has passed.
    pub fn check(&self, program: &Program) -> Result<(), WeightError> {
        if !self.matrices.is_sorted_by(|a, b| a.matrix.0 < b.matrix.0) {
            return Err(WeightError("an adapter's matrices are out of order".to_owned()));
        }
        let adaptable = program.adaptable_matrices();
        match self.matrices.iter().find(|it| !adaptable.contains(&it.matrix) || !it.fits(program)) {
            Some(misfit) => Err(WeightError(format!("an adapter does not fit matrix {}", misfit.matrix.0))),
            None => Ok(()),
        }
    }
}

impl AdaptedMatrix {
    fn fits(&self, program: &Program) -> bool {
        let spec = &program.matrices[self.matrix.0];
        let is_bf16 = |tensor: &Tensor| tensor.format() == WeightFormat::Float(Dtype::Bf16);
        let fits = |AdaptedPart { ranks, b, scale }: &AdaptedPart, rows: usize| {
            (1..=MAX_LORA_RANK).contains(&ranks.len())
                && ranks.end <= self.a.rows()
                && (b.rows(), b.columns()) == (rows, ranks.len())
                && is_bf16(b)
                && scale.is_finite()
        };
        let mut parts = self.parts.iter().zip(&spec.parts);
        (self.a.columns(), self.parts.len()) == (spec.inputs, spec.parts.len())
            && is_bf16(&self.a)
            && parts.all(|(part, rows)| part.as_ref().is_none_or(|part| fits(part, rows.own.len())))
    }
}

impl Program {
    /// The matrices that an [`Adapter`] may update, in the order of their operations.
    pub fn adaptable_matrices(&self) -> Vec<MatrixId> {
        let is_linear = |op: &&Op| matches!(op, Op::Linear { .. } | Op::GatedLinear { .. });
        self.ops.iter().filter(is_linear).filter_map(Op::matrix).collect()
    }
}
