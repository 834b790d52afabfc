//! GLM-4.5 to GLM-4.7: grouped-query attention with partial RoPE, and experts that are routed as DeepSeek-V3's are.

use baton_checkpoint::Object;

use super::{Family, llama, qwen3};
use crate::Result;
use crate::builder::Builder;
use crate::config::Defaults;
use crate::layers::{Gqa, GroupedDefaults, Moe, QkNorm, mlp, moe};
use crate::rope::Rope;

pub(super) const FAMILY: Family = Family::new("Glm4MoeForCausalLM", "glm4_moe", DEFAULTS, build);

const DEFAULTS: Defaults = Defaults {
    intermediate: 10944,
    layers: 46,
    heads: 96,
    kv_heads: Some(8),
    vocab: 151_552,
    context_length: 131_072,
    norm_epsilon: 1e-5,
    ..llama::DEFAULTS
};
const ROUTING: GroupedDefaults = GroupedDefaults { groups: 1, kept_groups: 1, scale: 1.0, shared_experts: 1 };

fn build(json: &Object, model: &mut Builder) -> Result<()> {
    let rope = Rope::read(json, llama::ROPE_THETA, model.config.context_length)?.or_partial(0.5);
    model.config.refuse_windows(json)?;
    let qkv_bias = json.get("attention_bias")?.unwrap_or(false);
    let has_norms = json.get("use_qk_norm")?.unwrap_or(false);
    let dense_layers: usize = json.get("first_k_dense_replace")?.unwrap_or(1);
    let experts = Moe::read(json, &model.config, [128, 8], Some(1408))?.grouped(json, ROUTING)?;
    model.allow_mtp_layers(json)?;
    llama::decoder_with(
        model,
        |layer| Gqa {
            qkv_bias,
            qk_norm: if has_norms { qwen3::head_norms(layer) } else { QkNorm::None },
            ..Gqa::new(rope)
        },
        |model, layer, input| match layer.number < dense_layers {
            true => mlp(model, &layer.module("mlp"), input),
            false => moe(model, &layer.module("mlp"), input, &experts),
        },
    );
    Ok(())
}
