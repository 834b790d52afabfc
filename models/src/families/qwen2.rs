//! Qwen2 and Qwen2.5: a Llama with biases on Q, K and V, and optionally a sliding window on the later layers.

use baton_checkpoint::Object;

use super::{Family, llama};
use crate::Result;
use crate::builder::{Builder, Layer};
use crate::config::{Config, Defaults, refuse};
use crate::layers::Gqa;
use crate::rope::Rope;

pub(super) const FAMILY: Family = Family::new("Qwen2ForCausalLM", "qwen2", DEFAULTS, build);

pub(super) const DEFAULTS: Defaults =
    Defaults { intermediate: 22016, kv_heads: Some(32), vocab: 151_936, context_length: 32768, ..llama::DEFAULTS };

fn build(json: &Object, model: &mut Builder) -> Result<()> {
    let attention = attention(json, &model.config)?;
    llama::decoder(model, |layer| Gqa { qkv_bias: true, ..attention(layer) });
    Ok(())
}

/// Each layer's RoPE and window, which Qwen3 reads in the same way.
pub(super) fn attention(json: &Object, config: &Config) -> Result<impl Fn(&Layer) -> Gqa + use<>> {
    refuse(json, &["dual_chunk_attention_config", "use_mrope"], "one position for each token")?;
    let rope = Rope::read(json, llama::ROPE_THETA, config.context_length)?;
    let has_window = json.get("use_sliding_window")?.unwrap_or(false);
    let window = if has_window { json.nullable("sliding_window", Some(4096))? } else { None };
    let full_layers = json.get("max_window_layers")?.unwrap_or(28);
    let retentions = config.retentions(json, window, |layer| layer >= full_layers)?;
    Ok(move |layer: &Layer| Gqa { retention: retentions[layer.number], ..Gqa::new(rope) })
}
