//! Llama, and the models published in its shape.

use baton_checkpoint::Object;
use baton_program::BufferId;

use super::Family;
use crate::Result;
use crate::builder::{Builder, Layer};
use crate::config::{Defaults, refuse};
use crate::layers::{Gqa, Output, Residual, RmsNorm, gqa, mlp};
use crate::rope::Rope;

pub(super) const FAMILY: Family = Family::new("LlamaForCausalLM", "llama", DEFAULTS, build);

pub(super) const DEFAULTS: Defaults = Defaults {
    hidden: 4096,
    intermediate: 11008,
    layers: 32,
    heads: 32,
    kv_heads: None,
    head_dim: None,
    vocab: 32000,
    context_length: 2048,
    context_key: "max_position_embeddings",
    norm_epsilon: 1e-6,
    tied_embeddings: false,
    activation: ("hidden_act", "silu"),
};
pub(super) const ROPE_THETA: f64 = 10_000.0;

fn build(json: &Object, model: &mut Builder) -> Result<()> {
    refuse(json, &["attention_bias", "mlp_bias"], "Llama layers without biases")?;
    let rope = Rope::read(json, ROPE_THETA, model.config.context_length)?;
    model.config.refuse_windows(json)?;
    decoder(model, |_| Gqa::new(rope));
    Ok(())
}

/// Llama's decoder, for the families that differ from it only in how a layer attends.
pub(super) fn decoder(model: &mut Builder, attention: impl Fn(&Layer) -> Gqa) {
    decoder_with(model, attention, dense);
}

/// A layer's MLP.
pub(super) fn dense(model: &mut Builder, layer: &Layer, input: BufferId) -> Output {
    mlp(model, &layer.module("mlp"), input)
}

/// Llama's decoder, with `feed_forward` in place of each layer's MLP.
pub(super) fn decoder_with(
    model: &mut Builder,
    attention: impl Fn(&Layer) -> Gqa,
    feed_forward: impl Fn(&mut Builder, &Layer, BufferId) -> Output,
) {
    let mut stream = Residual::embed(model, 1.0);
    for layer in model.layers() {
        let input = stream.norm(model, RmsNorm::new(layer.name("input_layernorm")));
        stream.add(gqa(model, &layer.module("self_attn"), input, attention(&layer)));
        let input = stream.norm(model, RmsNorm::new(layer.name("post_attention_layernorm")));
        stream.add(feed_forward(model, &layer, input));
    }
    stream.sample(model, RmsNorm::new("model.norm"));
}
