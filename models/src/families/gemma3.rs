//! Gemma 3's text model: sliding and full layers with a RoPE each, and norms on heads and on outputs.

use std::num::NonZeroUsize;

use baton_checkpoint::Object;
use baton_hicache::Retention;

use super::Family;
use crate::Result;
use crate::builder::Builder;
use crate::config::{Defaults, refuse};
use crate::layers::{Gqa, QkNorm, Residual, RmsNorm, default_scale, gqa, mlp};
use crate::rope::Rope;

pub(super) const FAMILY: Family = Family::new("Gemma3ForCausalLM", "gemma3_text", DEFAULTS, build);
/// Its vision tower is left out.
pub(super) const WITH_VISION: Family = Family {
    text_config: Some("text_config"),
    ..Family::new("Gemma3ForConditionalGeneration", "gemma3", DEFAULTS, build)
};

pub(super) const DEFAULTS: Defaults = Defaults {
    hidden: 2304,
    intermediate: 9216,
    layers: 26,
    heads: 8,
    kv_heads: Some(4),
    head_dim: Some(256),
    vocab: 262_208,
    context_length: 131_072,
    context_key: "max_position_embeddings",
    norm_epsilon: 1e-6,
    tied_embeddings: true,
    activation: ("hidden_activation", "gelu_pytorch_tanh"),
};

fn build(json: &Object, model: &mut Builder) -> Result<()> {
    let variants =
        ["attention_bias", "attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"];
    refuse(json, &variants, "causal Gemma 3 layers without biases or soft caps")?;
    let config = model.config;
    let full_rope = Rope::read_full(json, 1e6, config.context_length)?;
    let sliding_rope = Rope::read_sliding(json, 1e4, config.context_length)?;
    let period = json.get("sliding_window_pattern")?.map_or(6, NonZeroUsize::get);
    let window = json.nullable("sliding_window", Some(4096))?;
    let retentions = config.retentions(json, window, |layer| !(layer + 1).is_multiple_of(period))?;
    let scale = Some(default_scale(json.positive("query_pre_attn_scalar")?.unwrap_or(256.0) as f32));

    let named_norm = |name: String| RmsNorm { adds_one: true, ..RmsNorm::new(name) };
    let mut stream = Residual::embed(model, (config.hidden as f32).sqrt());
    for layer in model.layers() {
        let (norm, retention) = (|part| named_norm(layer.name(part)), retentions[layer.number]);
        let rope = if retention == Retention::Full { full_rope } else { sliding_rope };
        let qk_norm = QkNorm::EachHead(["self_attn.q_norm", "self_attn.k_norm"].map(norm));
        let attention = Gqa { retention, scale, qk_norm, ..Gqa::new(rope) };

        let input = stream.norm(model, norm("input_layernorm"));
        stream.add(gqa(model, &layer.module("self_attn"), input, attention).normed(norm("post_attention_layernorm")));
        let input = stream.norm(model, norm("pre_feedforward_layernorm"));
        stream.add(mlp(model, &layer.module("mlp"), input).normed(norm("post_feedforward_layernorm")));
    }
    stream.sample(model, named_norm("model.norm".to_owned()));
    Ok(())
}
