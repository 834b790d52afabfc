//! Granite, dense: a Llama with factors on its embeddings, attention scores, residual branches and logits.

use baton_checkpoint::Object;
use baton_program::BufferId;

use super::{Family, llama};
use crate::Result;
use crate::builder::{Builder, Layer};
use crate::config::refuse;
use crate::layers::{Gqa, Output, Residual, RmsNorm, gqa};
use crate::rope::Rope;

pub(super) const FAMILY: Family = Family::new("GraniteForCausalLM", "granite", llama::DEFAULTS, build);

fn build(json: &Object, model: &mut Builder) -> Result<()> {
    decoder(json, model, llama::dense)
}

/// Granite's decoder, with `feed_forward` as each layer's MLP.
pub(super) fn decoder(
    json: &Object,
    model: &mut Builder,
    feed_forward: impl Fn(&mut Builder, &Layer, BufferId) -> Output,
) -> Result<()> {
    refuse(json, &["attention_bias", "mlp_bias"], "Granite layers without biases")?;
    let rope = Rope::read(json, llama::ROPE_THETA, model.config.context_length)?;
    model.config.refuse_windows(json)?;
    let factor = |key| json.positive(key).map(|factor| factor.unwrap_or(1.0) as f32);
    let (scale, residual_scale) = (Some(factor("attention_multiplier")?), factor("residual_multiplier")?);

    let mut stream = Residual::embed(model, factor("embedding_multiplier")?);
    for layer in model.layers() {
        let attention = Gqa { scale, ..Gqa::new(rope) };
        let input = stream.norm(model, RmsNorm::new(layer.name("input_layernorm")));
        stream.add(gqa(model, &layer.module("self_attn"), input, attention).scaled(residual_scale));
        let input = stream.norm(model, RmsNorm::new(layer.name("post_attention_layernorm")));
        stream.add(feed_forward(model, &layer, input).scaled(residual_scale));
    }
    // The output matrix is linear, so dividing its input divides the logits.
    stream.sample(model, RmsNorm { scale: 1.0 / factor("logits_scaling")?, ..RmsNorm::new("model.norm") });
    Ok(())
}
