//! gpt-oss: sliding and full layers in turn, with attention sinks and biases, and experts with a clamped SwiGLU.

use baton_checkpoint::Object;
use baton_program::Activation;

use super::{Family, llama};
use crate::Result;
use crate::builder::Builder;
use crate::config::Defaults;
use crate::layers::{ExpertTensors, Gqa, Moe, moe};
use crate::rope::Rope;

pub(super) const FAMILY: Family = Family::new("GptOssForCausalLM", "gpt_oss", DEFAULTS, build);

const DEFAULTS: Defaults = Defaults {
    hidden: 2880,
    intermediate: 2880,
    layers: 36,
    heads: 64,
    kv_heads: Some(8),
    head_dim: Some(64),
    vocab: 201_088,
    context_length: 131_072,
    norm_epsilon: 1e-5,
    ..llama::DEFAULTS
};
const ROPE: &str =
    r#"{"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096}"#;

fn build(json: &Object, model: &mut Builder) -> Result<()> {
    let rope = Rope::read(&Rope::settings_or(json, ROPE), 150_000.0, model.config.context_length)?;
    let window = json.nullable("sliding_window", Some(128))?;
    let retentions = model.config.retentions(json, window, |layer| layer.is_multiple_of(2))?;
    let has_biases = json.get("attention_bias")?.unwrap_or(true);
    let alpha = json.positive("swiglu_alpha")?.unwrap_or(1.702) as f32;
    let limit = json.positive("swiglu_limit")?.unwrap_or(7.0) as f32;
    let experts = Moe {
        activation: Activation::Clamped { limit, alpha, up_offset: 1.0 },
        tensors: ExpertTensors::Interleaved,
        router: "router.weight",
        logit_bias: Some("router.bias"),
        ..Moe::read(json, &model.config, [128, 4], None)?
    };
    llama::decoder_with(
        model,
        |layer| Gqa {
            retention: retentions[layer.number],
            qkv_bias: has_biases,
            output_bias: has_biases,
            sinks: true,
            ..Gqa::new(rope)
        },
        |model, layer, input| moe(model, &layer.module("mlp"), input, &experts),
    );
    Ok(())
}
