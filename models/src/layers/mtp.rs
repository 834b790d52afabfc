//! Multi-token prediction (MTP): a further decoder layer that some checkpoints have for drafting.
//!
//! From a token's final hidden state and the token after it, the layer predicts the token after that. It shares the
//! model's embedding and head.

use baton_program::{BufferId, Columns, MatrixSpec, Op, Precision, TensorRows};

use super::norm::RmsNorm;
use crate::builder::Builder;
use crate::mtp::MtpNames;

/// The buffer in which the layer is given the hidden states.
pub(crate) fn hidden_input(model: &mut Builder) -> BufferId {
    model.buffer("earlier_hidden", Precision::Intermediate, Columns::replicated(model.config.hidden))
}

/// Replaces the embeddings in `residual` with a projection of them and of the hidden states, each after its norm.
pub(super) fn join_hidden_states(model: &mut Builder, residual: BufferId, names: &MtpNames) {
    let (width, hidden) = (model.config.hidden, hidden_input(model));
    let [embedding_norm, hidden_norm] = [&names.embedding_norm, &names.hidden_norm]
        .map(|name| Some(RmsNorm { adds_one: names.adds_one, ..RmsNorm::new(name) }.load(model, width)));
    let embedded = model.buffer("normed_embedding", Precision::Intermediate, Columns::replicated(width));
    let [halves, joined] = [Precision::Intermediate, Precision::Operand]
        .map(|it| model.buffer("joined", it, Columns::replicated(2 * width)));
    let copy =
        |input, len, norm, output, at| Op::NormColumns { input, columns: 0..len, norm, kept: 0..len, output, at };

    model.push(Op::AddNorm { residual, delta: None, norm: embedding_norm, output: Some(embedded) });
    model.push(copy(embedded, width, None, halves, 0));
    model.push(copy(hidden, width, hidden_norm, halves, width));
    model.push(copy(halves, 2 * width, None, joined, 0));
    let parts = vec![TensorRows::new(&names.projection, width, 0..width)];
    let matrix = model.matrix(MatrixSpec { parts, inputs: 2 * width, is_gated: false });
    model.push(Op::Linear { input: joined, matrix, output: residual });
}
