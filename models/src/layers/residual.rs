//! The residual stream, from the embedding to the logits, and from one pipeline stage to the next.

use baton_program::{BufferId, Columns, MatrixId, MatrixSpec, Op, Precision, TensorRows};

use super::linear::Output;
use super::norm::RmsNorm;
use crate::builder::Builder;
use crate::config::Config;
use crate::mtp::MtpNames;

/// The embedding's tensor.
pub(crate) const EMBEDDING: &str = "model.embed_tokens.weight";
/// The output matrix's tensor.
pub(crate) const HEAD: &str = "lm_head.weight";

/// The residual stream of a program. An addition waits for the next read, so that one operation does both.
#[derive(Default)]
pub(crate) struct Residual {
    /// Only in a pipeline stage that embeds its tokens.
    embedding: Option<MatrixId>,
    pending: Option<Output>,
    soft_cap: Option<f32>,
}

impl Residual {
    /// Starts it from the embeddings of the tokens, times `scale`. A later pipeline stage receives it instead.
    pub fn embed(model: &mut Builder, scale: f32) -> Self {
        let output = model.residual();
        let embedding = model.split.previous().is_none().then(|| vocabulary(model, EMBEDDING));
        model.push(embedding.map_or(Op::Receive { output }, |table| Op::Embed { table, scale, output }));
        if let Some(names) = model.built_mtp() {
            super::mtp::join_hidden_states(model, output, &names);
        }
        Self { embedding, pending: None, soft_cap: None }
    }

    /// Makes each logit `cap * tanh(logit / cap)`, if there is a `cap`.
    pub fn with_soft_cap(self, cap: Option<f32>) -> Self {
        Self { soft_cap: cap, ..self }
    }

    /// The embeddings of the tokens times `scale`, as a matrix's input, in any pipeline stage. Call it before any addition.
    pub(super) fn embeddings(&mut self, model: &mut Builder, scale: f32) -> BufferId {
        if self.embedding.is_some() {
            return self.read(model);
        }
        let (table, columns) =
            (*self.embedding.insert(vocabulary(model, EMBEDDING)), Columns::replicated(model.config.hidden));
        let embedded = model.buffer("embedded", Precision::Full, columns.clone());
        let output = model.buffer("normed", Precision::Operand, columns);
        model.push(Op::Embed { table, scale, output: embedded });
        model.push(Op::AddNorm { residual: embedded, delta: None, norm: None, output: Some(output) });
        output
    }

    /// Adds what attention or an MLP gave.
    pub fn add(&mut self, output: Output) {
        assert!(self.pending.replace(output).is_none(), "the stream is read between two additions");
    }

    /// Its values after `norm`, as the input of attention or an MLP.
    pub fn norm(&mut self, model: &mut Builder, norm: RmsNorm) -> BufferId {
        self.read_through(model, Some(norm))
    }

    /// Its values as they are, as the input of attention or an MLP.
    pub fn read(&mut self, model: &mut Builder) -> BufferId {
        self.read_through(model, None)
    }

    /// Ends it with `norm`, the output matrix and sampling. An earlier pipeline stage sends it on instead.
    pub fn sample(mut self, model: &mut Builder, norm: RmsNorm) {
        if model.split.next().is_some() {
            let input = model.residual();
            self.flush(model, None, None);
            return model.push(Op::Send { input });
        }
        let of_mtp = |names: MtpNames| RmsNorm { adds_one: names.adds_one, ..RmsNorm::new(names.final_norm) };
        let input = self.norm(model, model.built_mtp().map_or(norm, of_mtp));
        let head = match self.embedding {
            _ if !model.config.tied_embeddings => vocabulary(model, HEAD),
            Some(embedding) => embedding,
            None => vocabulary(model, EMBEDDING),
        };
        model.push(Op::Sample { input, head, soft_cap: self.soft_cap });
    }

    fn read_through(&mut self, model: &mut Builder, norm: Option<RmsNorm>) -> BufferId {
        let output = model.buffer("normed", Precision::Operand, Columns::replicated(model.config.hidden));
        self.flush(model, norm, Some(output));
        output
    }

    fn flush(&mut self, model: &mut Builder, norm: Option<RmsNorm>, output: Option<BufferId>) {
        let (residual, hidden) = (model.residual(), model.config.hidden);
        let delta = self.pending.take().map(|output| output.load(model));
        let norm = norm.map(|norm| norm.load(model, hidden));
        model.push(Op::AddNorm { residual, delta, norm, output });
    }
}

/// This rank's rows of a matrix that has one for each token.
fn vocabulary(model: &mut Builder, name: &str) -> MatrixId {
    let Config { hidden, vocab, .. } = model.config;
    let parts = vec![TensorRows::new(name, vocab, model.split.outputs(vocab))];
    model.matrix(MatrixSpec { parts, inputs: hidden, is_gated: false })
}
