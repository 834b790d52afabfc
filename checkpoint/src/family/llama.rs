//! Llama, and the models published in its shape. Defaults are those of transformers' `LlamaConfig`.

use super::Family;
use crate::ModelConfig;
use crate::error::{CheckpointError, Result};
use crate::json::Object;
use crate::rope::Rope;

pub(super) const FAMILY: Family = Family { architecture: "LlamaForCausalLM", model_type: "llama", read };

fn read(json: &Object) -> Result<ModelConfig> {
    for key in ["attention_bias", "mlp_bias"] {
        if json.get(key)? == Some(true) {
            return Err(CheckpointError::unsupported(key, "Llama layers without biases"));
        }
    }
    let activation = json.get::<String>("hidden_act")?;
    if let Some(name) = activation.filter(|name| name != "silu" && name != "swish") {
        return Err(CheckpointError::unsupported(format!("the activation {name:?}"), "silu"));
    }
    let hidden: usize = json.get("hidden_size")?.unwrap_or(4096);
    let heads: usize = json.get("num_attention_heads")?.unwrap_or(32);
    let context_length = json.get("max_position_embeddings")?.unwrap_or(2048);
    Ok(ModelConfig {
        hidden,
        intermediate: json.get("intermediate_size")?.unwrap_or(11008),
        layers: json.get("num_hidden_layers")?.unwrap_or(32),
        heads,
        kv_heads: json.get("num_key_value_heads")?.unwrap_or(heads),
        head_dim: json.get("head_dim")?.or(hidden.checked_div(heads)).unwrap_or(0),
        vocab: json.get("vocab_size")?.unwrap_or(32000),
        context_length,
        norm_epsilon: json.get("rms_norm_eps")?.unwrap_or(1e-6),
        tied_embeddings: json.get("tie_word_embeddings")?.unwrap_or(false),
        rope: Rope::read(json, 10_000.0, context_length)?,
    })
}
