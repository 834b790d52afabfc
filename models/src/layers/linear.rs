//! The product that ends attention or an MLP, and what it adds to the residual stream.

use baton_program::{
    BufferId, Columns, Combine, Delta, InputShard, MatrixId, MatrixSpec, Op, Precision, SHARD_MULTIPLE, TensorRows,
    VectorId,
};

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
        let (sum, delta) = (self.into_full(model), Some(other.load(model)));
        model.push(Op::AddNorm { residual: sum, delta, norm: None, output: None });
        Self::of(sum)
    }

    /// Its finished values, in a buffer of full precision.
    pub(super) fn into_full(self, model: &mut Builder) -> BufferId {
        let sum = model.buffer("sum", Precision::Full, Columns::replicated(model.config.hidden));
        let delta = Some(Self { combine: Combine::Replace, ..self }.load(model));
        model.push(Op::AddNorm { residual: sum, delta, norm: None, output: None });
        sum
    }

    /// Adds its norm's weights to the program.
    pub(super) fn load(self, model: &mut Builder) -> Delta {
        let (Self { buffer, bias, norm, scale, combine }, hidden) = (self, model.config.hidden);
        Delta { buffer, bias, norm: norm.map(|norm| norm.load(model, hidden)), scale, combine }
    }
}

/// The values inside attention or an MLP, which the last matrix takes back to the width of the residual stream.
///
/// If the ranks all-reduce, each keeps its own columns, and has those inputs of that matrix. Otherwise they gather the
/// columns, and share out its outputs.
#[derive(Clone, Copy)]
pub(super) struct Inner {
    pub buffer: BufferId,
    input_shard: Option<InputShard>,
}

impl Inner {
    /// Each rank computes its shard of `columns`.
    pub fn new(model: &mut Builder, name: &'static str, columns: Columns) -> Self {
        // A shard of a quantized matrix cannot start inside a block.
        let starts = &columns.edges()[..columns.edges().len() - 1];
        if !(model.all_reduces() && columns.is_sharded() && starts.iter().all(|it| it.is_multiple_of(SHARD_MULTIPLE))) {
            return Self::whole(model.buffer(name, Precision::Operand, columns));
        }
        let own = columns.shard(model.split.position());
        Self {
            buffer: model.buffer(name, Precision::Operand, Columns::replicated(own.len())),
            input_shard: Some(InputShard { first: own.start, all: columns.width() }),
        }
    }

    /// Every rank has all of `buffer`.
    pub fn whole(buffer: BufferId) -> Self {
        Self { buffer, input_shard: None }
    }

    /// Multiplies it by the module `name`.
    pub fn project_out(self, model: &mut Builder, name: &str) -> Output {
        let (input, matrix, hidden) = (self.buffer, self.matrix(model, name), model.config.hidden);
        if self.input_shard.is_some() {
            let output = model.buffer("delta", Precision::Intermediate, Columns::replicated(hidden));
            model.push(Op::Linear { input, matrix, output });
            model.push(Op::AllReduce(output));
            return Output::of(output);
        }
        let output = model.buffer("delta", Precision::Full, Columns::sharded(model.split, |rank| rank.outputs(hidden)));
        model.push_and_gather(Op::Linear { input, matrix, output }, output);
        Output::of(output)
    }

    /// This rank's term of that product, for an all-reduce that comes later. It may have none.
    pub fn project_partly(self, model: &mut Builder, name: &str) -> Option<BufferId> {
        if self.input_shard.is_none() {
            return Some(self.project_out(model, name).buffer).filter(|_| model.split.position() == 0);
        }
        let matrix = self.matrix(model, name);
        let output = model.buffer("partial_delta", Precision::Full, Columns::replicated(model.config.hidden));
        model.push(Op::Linear { input: self.buffer, matrix, output });
        Some(output)
    }

    fn matrix(self, model: &mut Builder, name: &str) -> MatrixId {
        let (Self { buffer, input_shard }, hidden) = (self, model.config.hidden);
        let own = if input_shard.is_some() { 0..hidden } else { model.split.outputs(hidden) };
        let parts = vec![TensorRows { input_shard, ..TensorRows::new(format!("{name}.weight"), hidden, own) }];
        model.matrix(MatrixSpec { parts, inputs: model.width(buffer), is_gated: false })
    }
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
