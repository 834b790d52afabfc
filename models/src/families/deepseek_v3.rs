//! DeepSeek-V3, R1 and Kimi K2: latent attention, and experts with grouped routing after a few dense layers.

use baton_checkpoint::Object;

use super::{Family, llama};
use crate::Result;
use crate::builder::Builder;
use crate::config::{Defaults, refuse};
use crate::layers::{GroupedDefaults, Indexer, Mla, Moe, Residual, RmsNorm, mla, moe};
use crate::rope::Rope;

pub(super) const FAMILY: Family = Family::new("DeepseekV3ForCausalLM", "deepseek_v3", DEFAULTS, build);
pub(super) const KIMI_K2: Family = Family { model_type: "kimi_k2", ..FAMILY };

pub(super) const DEFAULTS: Defaults = Defaults {
    hidden: 7168,
    intermediate: 18432,
    layers: 61,
    heads: 128,
    head_dim: Some(64),
    vocab: 129_280,
    context_length: 4096,
    ..llama::DEFAULTS
};
pub(super) const ROUTING: GroupedDefaults =
    GroupedDefaults { groups: 8, kept_groups: 4, scale: 2.5, shared_experts: 1 };

fn build(json: &Object, model: &mut Builder) -> Result<()> {
    refuse(json, &["index_topk"], "an indexer in deepseek_v32")?;
    model.config.refuse_windows(json)?;
    decoder(json, model, &attention(json, model, Mla::DEEPSEEK_V3)?, None, ROUTING)
}

/// Latent attention with RoPE. `defaults` has the sizes of absent keys.
pub(super) fn attention(json: &Object, model: &Builder, defaults: Mla) -> Result<Mla> {
    let rope = Rope::read(json, llama::ROPE_THETA, model.config.context_length)?;
    let is_interleaved = json.nullable("rope_interleave", Some(true))?.unwrap_or(false);
    defaults.read(json)?.rotated(json, rope.interleaved(is_interleaved))
}

/// DeepSeek-V3's decoder, for the families that differ from it only in their indexer and their defaults.
pub(super) fn decoder(
    json: &Object,
    model: &mut Builder,
    attention: &Mla,
    indexer: Option<&Indexer>,
    routing: GroupedDefaults,
) -> Result<()> {
    refuse(json, &["mlp_bias"], "MLPs without biases")?;
    model.allow_mtp_layers(json)?;
    let experts = Moe::read(json, &model.config, [256, 8], Some(2048))?.grouped(json, routing)?;
    stack(model, attention, indexer, &experts, &sparse_layers(json, model.config.layers, 3)?);
    Ok(())
}

/// The layers of that decoder.
pub(super) fn stack(
    model: &mut Builder,
    attention: &Mla,
    indexer: Option<&Indexer>,
    experts: &Moe,
    is_sparse: &[bool],
) {
    let mut stream = Residual::embed(model, 1.0);
    indexer.inspect(|indexer| indexer.receive(model));
    for layer in model.layers() {
        let input = stream.norm(model, RmsNorm::new(layer.name("input_layernorm")));
        stream.add(mla(model, &layer.module("self_attn"), input, attention, indexer));
        let input = stream.norm(model, RmsNorm::new(layer.name("post_attention_layernorm")));
        stream.add(match model.builds_mtp || is_sparse[layer.number] {
            true => moe(model, &layer.module("mlp"), input, experts),
            false => llama::dense(model, &layer, input),
        });
    }
    stream.sample(model, RmsNorm::new("model.norm"));
    indexer.inspect(|indexer| indexer.send(model));
}

/// For each layer, whether it has experts. `dense` is the default of `first_k_dense_replace`.
pub(super) fn sparse_layers(json: &Object, layers: usize, dense: usize) -> Result<Vec<bool>> {
    let Some(types) = json.get::<Vec<String>>("mlp_layer_types")? else {
        let dense = json.get("first_k_dense_replace")?.unwrap_or(dense);
        let period = json.get("moe_layer_freq")?.map_or(1, std::num::NonZeroUsize::get);
        return Ok((0..layers).map(|layer| layer >= dense && layer.is_multiple_of(period)).collect());
    };
    if types.len() != layers || types.iter().any(|name| name != "dense" && name != "sparse") {
        return Err(json.invalid(format!("mlp_layer_types must be dense or sparse for each of {layers} layers")));
    }
    Ok(types.iter().map(|name| name == "sparse").collect())
}
