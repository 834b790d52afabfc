//! The gated MLP: `down_proj(activation(gate_proj(x)) * up_proj(x))`.

use baton_program::{Activation, BufferId, Columns, MatrixSpec, Op, SHARD_MULTIPLE, Split, TensorRows};

use super::linear::{Inner, Output};
use crate::builder::{Builder, Layer};
use crate::config::Config;

/// Adds the MLP whose tensors are in `module`.
pub(crate) fn mlp(model: &mut Builder, module: &Layer, input: BufferId) -> Output {
    let Config { intermediate, activation, .. } = model.config;
    sized_mlp(model, module, input, intermediate, activation)
}

/// The same, for an MLP that is not as the config's `intermediate_size` and activation say.
pub(crate) fn sized_mlp(
    model: &mut Builder,
    module: &Layer,
    input: BufferId,
    intermediate: usize,
    activation: Activation,
) -> Output {
    activated(model, module, input, intermediate, activation).project_out(model, &module.name("down_proj"))
}

/// The first half of that MLP.
pub(super) fn activated(
    model: &mut Builder,
    module: &Layer,
    input: BufferId,
    intermediate: usize,
    activation: Activation,
) -> Inner {
    // If it is too narrow to share out, every rank computes all of it.
    let split = if intermediate.div_ceil(SHARD_MULTIPLE) < model.split.tp { Split::WHOLE } else { model.split };
    let part = |name| TensorRows::new(module.name(name), intermediate, split.outputs(intermediate));
    let parts = ["gate_proj.weight", "up_proj.weight"].map(part).into();
    let matrix = model.matrix(MatrixSpec { parts, inputs: model.width(input), is_gated: true });
    let inner = Inner::new(model, "activated", Columns::sharded(split, |rank| rank.outputs(intermediate)));
    model.push_and_gather(Op::GatedLinear { input, matrix, activation, output: inner.buffer }, inner.buffer);
    inner
}
