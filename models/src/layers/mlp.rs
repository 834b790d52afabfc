//! The gated MLP: `down_proj(activation(gate_proj(x)) * up_proj(x))`.

use baton_program::{BufferId, Columns, MatrixSpec, Op, Precision, TensorRows};

use super::linear::{Output, project_out};
use crate::builder::{Builder, Layer};
use crate::config::Config;

/// Adds the MLP whose tensors are in `module`.
pub(crate) fn mlp(model: &mut Builder, module: &Layer, input: BufferId) -> Output {
    let (Config { intermediate, activation, .. }, split) = (model.config, model.split);
    let part = |name| TensorRows { name: module.name(name), rows: intermediate, own: split.outputs(intermediate) };
    let parts = ["gate_proj.weight", "up_proj.weight"].map(part).into();
    let matrix = model.matrix(MatrixSpec { parts, inputs: model.width(input), is_gated: true });
    let columns = Columns::sharded(split, |rank| rank.outputs(intermediate));
    let output = model.buffer("activated", Precision::Operand, columns);
    model.push_and_gather(Op::GatedLinear { input, matrix, activation, output }, output);
    project_out(model, &module.name("down_proj"), output)
}
