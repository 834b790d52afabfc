//! Llama, and the models published in its shape.

use super::Family;
use super::dense::{self, Defaults};
use crate::ModelConfig;
use crate::error::Result;
use crate::json::Object;
use crate::rope::Rope;

pub(super) const FAMILY: Family = Family { architecture: "LlamaForCausalLM", model_type: "llama", read };

pub(super) const DEFAULTS: Defaults = Defaults {
    hidden: 4096,
    intermediate: 11008,
    layers: 32,
    heads: 32,
    kv_heads: None,
    head_dim: None,
    vocab: 32000,
    context_length: 2048,
    tied_embeddings: false,
    activation: ("hidden_act", "silu"),
};

fn read(json: &Object) -> Result<ModelConfig> {
    dense::refuse(json, &["attention_bias", "mlp_bias"], "Llama layers without biases")?;
    let config = dense::read(json, &DEFAULTS, Rope::read)?;
    // With no size of window, this refuses any `layer_types` but full attention.
    Ok(ModelConfig { window: dense::window(json, &config, None, |_| false)?, ..config })
}
