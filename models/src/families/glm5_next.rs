//! GLM-5.3-Flash's text model: KDA in most layers and sparse latent attention in the others, on four residual streams.

use baton_checkpoint::{CheckpointError, Object};
use baton_program::Activation;

use super::{Family, deepseek_v3, deepseek_v32};
use crate::Result;
use crate::builder::Builder;
use crate::config::{Defaults, refuse_false};
use crate::layers::{
    DeltaForm, DeltaNet, GroupedDefaults, Indexer, Mla, Moe, RmsNorm, Streams, delta_net, mla, moe, recurrent_layers,
    sized_mlp,
};

/// Its vision tower is left out.
pub(super) const FAMILY: Family = Family {
    text_config: Some("text_config"),
    ..Family::new("Glm5NextForConditionalGeneration", "glm5_next", DEFAULTS, build)
};

const DEFAULTS: Defaults = Defaults {
    hidden: 4096,
    intermediate: 12288,
    layers: 45,
    heads: 64,
    vocab: 154_880,
    context_length: 1 << 20,
    norm_epsilon: 1e-5,
    ..deepseek_v3::DEFAULTS
};
const ATTENTION: Mla = Mla { nope_dim: 256, rope_dim: 0, value_dim: 256, ..Mla::DEEPSEEK_V3 };
const ROUTING: GroupedDefaults = GroupedDefaults { groups: 1, kept_groups: 1, ..deepseek_v3::ROUTING };
const LOWER_BOUND: f32 = -5.0;

fn build(json: &Object, model: &mut Builder) -> Result<()> {
    refuse_false(json, &["mhc", "index_kpool_compress"], "four residual streams, and pooled indexer keys")?;
    let (config, attention) = (model.config, ATTENTION.read(json)?);
    if attention.rope_dim > 0 {
        return Err(CheckpointError::unsupported("qk_rope_head_dim above 0", "latent attention with no RoPE key"));
    }
    let indexer = Indexer::read(json, &config, [32, 16], attention.query_rank, None)?;
    let net = DeltaNet::read_kda(
        json,
        &config,
        64,
        DeltaForm::Kda { lower_bound: lower_bound(json)?, has_padded_rates: false },
    )?;
    let is_recurrent =
        recurrent_layers(json, &config, &[&deepseek_v32::LAYER_TYPES[..], &["full_attention"]].concat())?
            .unwrap_or_else(|| (0..config.layers).map(|layer| layer % 4 != 3).collect());
    // A recurrent layer hands no selection on, so only a layer just after attention can reuse one.
    let lacks_selection =
        |&layer: &usize| !indexer.selects_in(layer) && is_recurrent[layer - 1] && !is_recurrent[layer];
    if let Some(layer) = (1..config.layers).find(lacks_selection) {
        return Err(json.invalid(format!("layer {layer} has no indexer, and follows a recurrent layer")));
    }
    let limit = json.positive("swiglu_limit")?.unwrap_or(10.0) as f32;
    let activation = Activation::Clamped { limit, alpha: 1.0, up_offset: 0.0 };
    let experts = Moe { activation, ..Moe::read(json, &config, [288, 8], Some(2048))?.grouped(json, ROUTING)? };
    let is_sparse = deepseek_v3::sparse_layers(json, config.layers, 3)?;

    model.allow_mtp_layers(json)?;
    if model.builds_mtp {
        // That layer has one residual stream.
        deepseek_v3::stack(model, &attention, Some(&indexer), &experts, &is_sparse);
        return Ok(());
    }
    let mut streams = Streams::embed(json, model)?;
    indexer.receive(model);
    for layer in model.layers() {
        let (norm, module) = (|part| RmsNorm::new(layer.name(part)), layer.module("self_attn"));
        let input = streams.norm(model, &layer.name("hc_attn"), norm("input_layernorm"));
        let output = if is_recurrent[layer.number] {
            delta_net(model, &module, input, &net)
        } else {
            mla(model, &module, input, &attention, Some(&indexer))
        };
        streams.add(model, output);
        let input = streams.norm(model, &layer.name("hc_ffn"), norm("post_attention_layernorm"));
        let output = if is_sparse[layer.number] {
            moe(model, &layer.module("mlp"), input, &experts)
        } else {
            sized_mlp(model, &layer.module("mlp"), input, config.intermediate, activation)
        };
        streams.add(model, output);
    }
    streams.sample(model, RmsNorm::new("model.norm"));
    indexer.send(model);
    Ok(())
}

/// The least logarithm of a decay. As in transformers, `linear_attn_config` wins, and has none only with `safe_gate: false`.
fn lower_bound(json: &Object) -> Result<Option<f32>> {
    let mut bound = json.nullable("linear_lower_bound", Some(LOWER_BOUND))?;
    if let Some(nested) = json.object("linear_attn_config")? {
        let is_needed = nested.get("safe_gate")?.unwrap_or(true);
        bound = nested.nullable("gate_lower_bound", bound)?.or(is_needed.then_some(LOWER_BOUND));
    }
    match bound {
        Some(bound) if !(-1e6..0.0).contains(&bound) => {
            Err(json.invalid(format!("the decay's lower bound is {bound}, but must be below 0, and at least -1e6")))
        }
        bound => Ok(bound),
    }
}
