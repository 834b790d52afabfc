//! Gemma 3's text model: windowed and full layers with a RoPE each, and norms on heads and on outputs.

use std::num::NonZeroUsize;

use super::Family;
use super::dense::{self, Defaults};
use crate::error::Result;
use crate::json::Object;
use crate::rope::Rope;
use crate::{ModelConfig, Window};

pub(super) const FAMILY: Family = Family { architecture: "Gemma3ForCausalLM", model_type: "gemma3_text", read };
/// Its vision tower is left out.
pub(super) const WITH_VISION: Family = Family {
    architecture: "Gemma3ForConditionalGeneration",
    model_type: "gemma3",
    read: |json| read(&json.object("text_config")?.ok_or_else(|| json.invalid("text_config is missing"))?),
};

const DEFAULTS: Defaults = Defaults {
    hidden: 2304,
    intermediate: 9216,
    layers: 26,
    heads: 8,
    kv_heads: Some(4),
    head_dim: Some(256),
    vocab: 262_208,
    context_length: 131_072,
    tied_embeddings: true,
    activation: ("hidden_activation", "gelu_pytorch_tanh"),
};

fn read(json: &Object) -> Result<ModelConfig> {
    let variants =
        ["attention_bias", "attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"];
    dense::refuse(json, &variants, "causal Gemma 3 layers without biases or soft caps")?;
    let config = dense::read(json, &DEFAULTS, |json, context| Rope::read_full(json, 1e6, context))?;
    let period = json.get("sliding_window_pattern")?.map_or(6, NonZeroUsize::get);
    let tokens = json.nullable("sliding_window", Some(4096))?;
    let window = dense::window(json, &config, tokens, |layer| !(layer + 1).is_multiple_of(period))?;
    let rope = Rope::read_sliding(json, config.context_length)?;
    Ok(ModelConfig {
        attention_scale: dense::inverse_root(json.positive("query_pre_attn_scalar")?.unwrap_or(256.0) as f32),
        embedding_scale: (config.hidden as f32).sqrt(),
        head_norms: true,
        output_norms: true,
        norms_add_one: true,
        window: window.map(|window| Window { rope, ..window }),
        ..config
    })
}
