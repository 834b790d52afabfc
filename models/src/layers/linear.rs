//! The product that ends attention or an MLP, and what it adds to the residual stream.

use baton_program::{BufferId, Columns, Combine, Delta, MatrixSpec, Op, Precision, TensorRows, VectorId};

use super::norm::RmsNorm;
use crate::builder::Builder;

/// What attention or an MLP gives to the residual stream.
pub(crate) struct Output {
    pub(super) buffer: BufferId,
    pub(super) bias: Option<VectorId>,
    pub(super) norm: Option<RmsNorm>,
    pub(super) scale: f32,
    pub(super) combine: Combine,
}

impl Output {
    pub(super) fn of(buffer: BufferId) -> Self {
        Self { buffer, bias: None, norm: None, scale: 1.0, combine: Combine::Add }
    }

    /// Applies `norm` to it before it is added.
    pub fn normed(self, norm: RmsNorm) -> Self {
        Self { norm: Some(norm), ..self }
    }

    /// Multiplies it by `scale` before it is added, after any norm.
    pub fn scaled(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    /// Multiplies the whole stream by the one value of the tensor `name`, once it has been added.
    pub fn then_scaling_stream(self, model: &mut Builder, name: String) -> Self {
        Self { combine: Combine::AddThenScale(model.plain_vector(name, 1, 0..1)), ..self }
    }

    /// Its sum with `other`, which must have another buffer, as one output.
    pub fn plus(self, model: &mut Builder, other: Self) -> Self {
        let sum = model.buffer("sum", Precision::Full, Columns::replicated(model.config.hidden));
        for output in [Self { combine: Combine::Replace, ..self }, other] {
            let delta = Some(output.load(model));
            model.push(Op::AddNorm { residual: sum, delta, norm: None, output: None });
        }
        Self::of(sum)
    }

    /// Adds its norm's weights to the program.
    pub(super) fn load(self, model: &mut Builder) -> Delta {
        let (Self { buffer, bias, norm, scale, combine }, hidden) = (self, model.config.hidden);
        Delta { buffer, bias, norm: norm.map(|norm| norm.load(model, hidden)), scale, combine }
    }
}

/// Multiplies `input` by the module `name`, back to the width of the residual stream.
pub(super) fn project_out(model: &mut Builder, name: &str, input: BufferId) -> Output {
    let (hidden, split) = (model.config.hidden, model.split);
    let parts = vec![TensorRows::new(format!("{name}.weight"), hidden, split.outputs(hidden))];
    let matrix = model.matrix(MatrixSpec { parts, inputs: model.width(input), is_gated: false });
    let output = model.buffer("delta", Precision::Full, Columns::sharded(split, |rank| rank.outputs(hidden)));
    model.push_and_gather(Op::Linear { input, matrix, output }, output);
    Output::of(output)
}

/// Multiplies `input` by `parts` into the buffer `name`, which no other rank needs.
pub(super) fn project_replicated(
    model: &mut Builder,
    input: BufferId,
    parts: Vec<TensorRows>,
    name: &'static str,
) -> BufferId {
    let spec = MatrixSpec { parts, inputs: model.width(input), is_gated: false };
    let output = model.buffer(name, Precision::Intermediate, Columns::replicated(spec.outputs()));
    let matrix = model.matrix(spec);
    model.push(Op::Linear { input, matrix, output });
    output
}
