//! Mistral: a Llama whose layers may all have a window.

use super::dense::{self, Defaults};
use super::{Family, llama};
use crate::ModelConfig;
use crate::error::Result;
use crate::json::Object;
use crate::rope::Rope;

pub(super) const FAMILY: Family = Family { architecture: "MistralForCausalLM", model_type: "mistral", read };

const DEFAULTS: Defaults =
    Defaults { intermediate: 14336, kv_heads: Some(8), context_length: 131_072, ..llama::DEFAULTS };

fn read(json: &Object) -> Result<ModelConfig> {
    dense::refuse(json, &["attention_bias", "mlp_bias"], "Mistral layers without biases")?;
    let config = dense::read(json, &DEFAULTS, Rope::read)?;
    let window = dense::window(json, &config, json.nullable("sliding_window", Some(4096))?, |_| true)?;
    Ok(ModelConfig { window, ..config })
}
