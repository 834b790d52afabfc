//! Gemma 4's per-layer embeddings (PLE): each layer gets a small input of its own, which depends only on the token.

use baton_program::{BufferId, Columns, MatrixSpec, Norm, Op, Precision, TensorRows};

use super::gqa::project;
use super::linear::{Inner, Output};
use super::norm::RmsNorm;
use super::residual::Residual;
use crate::builder::{Builder, Layer};
use crate::config::Config;

/// The two halves of every layer's input, side by side in the order of the layers.
pub(crate) struct PerLayerInputs {
    /// Values in one layer's input.
    size: usize,
    /// A projection of the token's usual embedding, and its norm.
    projected: BufferId,
    norm: Norm,
    /// The token's row of a second embedding.
    embedded: BufferId,
}

impl PerLayerInputs {
    /// `stream` has just begun, from embeddings times `scale`. Every rank computes all of the inputs.
    pub fn new(model: &mut Builder, stream: &mut Residual, scale: f32, size: usize) -> Self {
        let Config { hidden, layers, vocab, .. } = model.config;
        let (width, half) = (layers * size, 0.5_f32.sqrt());
        let projected = model.buffer("per_layer_projected", Precision::Intermediate, Columns::replicated(width));
        let embedded = model.buffer("per_layer_embedded", Precision::Full, Columns::replicated(width));

        let input = stream.embeddings(model, scale);
        let rows = TensorRows::new("model.per_layer_model_projection.weight".to_owned(), width, 0..width);
        project(model, input, vec![rows], projected);
        let rows = TensorRows::new("model.embed_tokens_per_layer.weight".to_owned(), vocab, model.split.outputs(vocab));
        let table = model.matrix(MatrixSpec { parts: vec![rows], inputs: width, is_gated: false });
        model.push(Op::Embed { table, scale: (size as f32).sqrt() * half, output: embedded });

        let norm = RmsNorm { scale: half, ..RmsNorm::new("model.per_layer_projection_norm") }.load(model, size);
        // The model divides the projection by `sqrt(hidden)` before its norm, which only makes the epsilon count for more.
        Self { size, projected, norm: Norm { epsilon: norm.epsilon * hidden as f32, ..norm }, embedded }
    }

    /// Call it after the last layer, so that the layers which skip rows find the inputs of the others.
    pub fn finish(self, model: &mut Builder) {
        model.keep_logits_rows_of([self.projected, self.embedded]);
    }

    /// Adds the block in which `input`, the residual stream, gates the input of `layer`.
    pub fn block(&self, model: &mut Builder, layer: &Layer, input: BufferId) -> Output {
        let &Self { size, projected, norm, embedded } = self;
        let gates = model.buffer("per_layer_gates", Precision::Intermediate, Columns::replicated(size));
        let output = model.buffer("per_layer_gated", Precision::Operand, Columns::replicated(size));
        project(model, input, vec![TensorRows::new(layer.name("per_layer_input_gate.weight"), size, 0..size)], gates);
        model.push(Op::PerLayerInput { gates, projected, norm, embedded, at: layer.number * size, output });
        Inner::whole(output).project_out(model, &layer.name("per_layer_projection"))
    }
}
