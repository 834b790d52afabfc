//! Qwen2 and Qwen2.5: biases on Q, K and V, and optionally a window on the later layers.

use super::dense::{self, Defaults};
use super::{Family, llama};
use crate::ModelConfig;
use crate::error::Result;
use crate::json::Object;
use crate::rope::Rope;

pub(super) const FAMILY: Family = Family { architecture: "Qwen2ForCausalLM", model_type: "qwen2", read };

pub(super) const DEFAULTS: Defaults =
    Defaults { intermediate: 22016, kv_heads: Some(32), vocab: 151_936, context_length: 32768, ..llama::DEFAULTS };

fn read(json: &Object) -> Result<ModelConfig> {
    Ok(ModelConfig { qkv_bias: true, ..read_qwen(json, &DEFAULTS)? })
}

/// What Qwen3 has kept.
pub(super) fn read_qwen(json: &Object, defaults: &Defaults) -> Result<ModelConfig> {
    dense::refuse(json, &["dual_chunk_attention_config", "use_mrope"], "one position for each token")?;
    let config = dense::read(json, defaults, Rope::read)?;
    let in_use = json.get("use_sliding_window")?.unwrap_or(false);
    let tokens = if in_use { json.nullable("sliding_window", Some(4096))? } else { None };
    let full_layers = json.get("max_window_layers")?.unwrap_or(28);
    Ok(ModelConfig { window: dense::window(json, &config, tokens, |layer| layer >= full_layers)?, ..config })
}
