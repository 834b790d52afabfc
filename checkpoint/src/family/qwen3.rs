//! Qwen3: a Qwen2 with norms on the heads of Q and K in place of biases.

use super::dense::{self, Defaults};
use super::{Family, qwen2};
use crate::ModelConfig;
use crate::error::Result;
use crate::json::Object;

pub(super) const FAMILY: Family = Family { architecture: "Qwen3ForCausalLM", model_type: "qwen3", read };

const DEFAULTS: Defaults = Defaults { head_dim: Some(128), ..qwen2::DEFAULTS };

fn read(json: &Object) -> Result<ModelConfig> {
    dense::refuse(json, &["attention_bias"], "Qwen3 layers without biases")?;
    Ok(ModelConfig { head_norms: true, ..qwen2::read_qwen(json, &DEFAULTS)? })
}
