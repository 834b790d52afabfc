//! Qwen3.5's mixtures of experts, which have a gated shared expert in every layer.

use baton_checkpoint::Object;

use super::{Family, qwen3_5};
use crate::Result;
use crate::builder::Builder;
use crate::config::{Config, Defaults};
use crate::layers::{DeltaForm, Moe, SharedExpert};

pub(super) const FAMILY: Family = Family::new("Qwen3_5MoeForCausalLM", "qwen3_5_moe_text", DEFAULTS, build);
/// Its vision tower is left out.
pub(super) const WITH_VISION: Family = Family {
    text_config: Some("text_config"),
    ..Family::new("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", DEFAULTS, build)
};

pub(super) const DEFAULTS: Defaults = Defaults { hidden: 2048, layers: 40, kv_heads: Some(2), ..qwen3_5::DEFAULTS };

fn build(json: &Object, model: &mut Builder) -> Result<()> {
    let experts = experts(json, &model.config, [256, 8])?;
    qwen3_5::decoder(json, model, DeltaForm::Separate, |_| Some(experts))
}

/// `defaults` are the number of experts, and how many run for each token.
pub(super) fn experts(json: &Object, config: &Config, defaults: [usize; 2]) -> Result<Moe> {
    let intermediate = json.get("shared_expert_intermediate_size")?.unwrap_or(512);
    if !(1..=1 << 20).contains(&intermediate) {
        return Err(
            json.invalid(format!("shared_expert_intermediate_size is {intermediate}, but must be from 1 to 1048576"))
        );
    }
    let shared = Some(SharedExpert { module: "shared_expert", intermediate, gate: Some("shared_expert_gate.weight") });
    let renormalize = json.get("norm_topk_prob")?.unwrap_or(true);
    Ok(Moe { shared, renormalize, ..Moe::read(json, config, defaults, Some(512))? })
}
