//! Four residual streams with hyper-connections (mHC), in place of the one of [`Residual`].

use baton_checkpoint::{CheckpointError, Object};
use baton_program::{
    BufferId, Columns, Combine, MatrixSpec, Op, Precision, ReadStreams, STREAM_WEIGHTS, STREAMS, StreamMixing,
    TensorRows, VectorSpec, WriteStreams,
};

use super::linear::Output;
use super::norm::RmsNorm;
use super::residual::Residual;
use crate::Result;
use crate::builder::Builder;

const MAX_ITERATIONS: u32 = 1000;

/// The streams of a program. A block's input passes through the plain residual stream, which keeps nothing.
pub(crate) struct Streams {
    single: Residual,
    streams: BufferId,
    weights: BufferId,
    epsilon: f32,
    iterations: u32,
}

impl Streams {
    /// Starts each as the embeddings of the tokens. A later pipeline stage receives them instead.
    pub fn embed(json: &Object, model: &mut Builder) -> Result<Self> {
        if let Some(count) = json.get::<usize>("hc_mult")?.filter(|&count| count != STREAMS) {
            return Err(CheckpointError::unsupported(
                format!("hc_mult {count}"),
                format!("{STREAMS} residual streams"),
            ));
        }
        let (epsilon, iterations) = (json.get("hc_eps")?.unwrap_or(1e-6), json.get("hc_sinkhorn_iters")?.unwrap_or(20));
        if !(epsilon > 0.0 && epsilon < 1.0) {
            return Err(json.invalid(format!("hc_eps is {epsilon}, but must be between 0 and 1")));
        } else if !(1..=MAX_ITERATIONS).contains(&iterations) {
            return Err(
                json.invalid(format!("hc_sinkhorn_iters is {iterations}, but must be from 1 to {MAX_ITERATIONS}"))
            );
        }
        let streams = model.buffer("streams", Precision::Full, Columns::replicated(STREAMS * model.config.hidden));
        let weights = model.buffer("stream_weights", Precision::Full, Columns::replicated(STREAM_WEIGHTS));
        let single = if model.split.previous().is_none() {
            let (single, input) = (Residual::embed(model, 1.0), model.residual());
            model.push(Op::WriteStreams(WriteStreams { input, weights: None, streams }));
            single
        } else {
            model.push(Op::Receive { output: streams });
            Residual::default()
        };
        Ok(Self { single, streams, weights, epsilon, iterations })
    }

    /// The input of a block, after `norm`. The connection's tensors are `PREFIX_fn`, `PREFIX_base` and `PREFIX_scale`.
    pub fn norm(&mut self, model: &mut Builder, prefix: &str, norm: RmsNorm) -> BufferId {
        let Self { streams, weights, epsilon, iterations, .. } = *self;
        let width = model.width(streams);
        let whole = |suffix, rows| vec![TensorRows::new(format!("{prefix}_{suffix}"), rows, 0..rows).sensitive()];
        let rounded = model.buffer("rounded_streams", Precision::Operand, Columns::replicated(width));
        let matrix = model.matrix(MatrixSpec { parts: whole("fn", STREAM_WEIGHTS), inputs: width, is_gated: false });
        model.push(Op::AddNorm { residual: streams, delta: None, norm: None, output: Some(rounded) });
        model.push(Op::Linear { input: rounded, matrix, output: weights });
        let [biases, scales] = [whole("base", STREAM_WEIGHTS), whole("scale", 3)]
            .map(|parts| model.vector(VectorSpec { parts, adds_one: false, scale: 1.0 }));
        let norm_epsilon = model.config.norm_epsilon;
        self.read(model, Some(StreamMixing { weights, biases, scales, norm_epsilon, epsilon, iterations }));
        self.single.norm(model, norm)
    }

    /// Mixes the streams, and adds what the block gave.
    pub fn add(&self, model: &mut Builder, output: Output) {
        let is_plain =
            matches!(output, Output { bias: None, norm: None, scale: 1.0, combine: Combine::Add, buffer: _ });
        assert!(is_plain, "the streams take a block's output as it is");
        let input =
            if model.precision(output.buffer) == Precision::Full { output.buffer } else { output.into_full(model) };
        model.push(Op::WriteStreams(WriteStreams { input, weights: Some(self.weights), streams: self.streams }));
    }

    /// Ends their mean as [`Residual::sample`] does. An earlier pipeline stage sends them all on instead.
    pub fn sample(self, model: &mut Builder, norm: RmsNorm) {
        if model.split.next().is_some() {
            return model.push(Op::Send { input: self.streams });
        }
        model.keep_logits_rows_of([self.streams, self.weights]);
        self.read(model, None);
        self.single.sample(model, norm);
    }

    fn read(&self, model: &mut Builder, mixing: Option<StreamMixing>) {
        let output = model.residual();
        model.push(Op::ReadStreams(ReadStreams { streams: self.streams, mixing, output }));
    }
}
