//! Qwen3-MoE: a Qwen3 in which most or all MLPs are mixtures of experts.

use std::num::NonZeroUsize;

use baton_checkpoint::Object;

use super::{Family, llama, qwen2, qwen3};
use crate::Result;
use crate::builder::Builder;
use crate::config::{Defaults, refuse};
use crate::layers::{Gqa, Moe, moe};
use crate::rope::Rope;

pub(super) const FAMILY: Family = Family::new("Qwen3MoeForCausalLM", "qwen3_moe", DEFAULTS, build);

const DEFAULTS: Defaults =
    Defaults { hidden: 2048, intermediate: 6144, layers: 24, kv_heads: Some(4), ..qwen2::DEFAULTS };

fn build(json: &Object, model: &mut Builder) -> Result<()> {
    refuse(
        json,
        &["attention_bias", "dual_chunk_attention_config"],
        "Qwen3 layers without biases or chunked positions",
    )?;
    let rope = Rope::read(json, llama::ROPE_THETA, model.config.context_length)?;
    let window =
        if json.get("use_sliding_window")? == Some(true) { json.nullable("sliding_window", Some(4096))? } else { None };
    let retentions = model.config.retentions(json, window, |_| true)?;
    let renormalize = json.get("norm_topk_prob")?.unwrap_or(false);
    let experts = Moe { renormalize, ..Moe::read(json, &model.config, [128, 8], Some(768))? };
    let is_sparse = sparse_layers(json)?;
    llama::decoder_with(
        model,
        |layer| Gqa { retention: retentions[layer.number], qk_norm: qwen3::head_norms(layer), ..Gqa::new(rope) },
        |model, layer, input| match is_sparse(layer.number) {
            true => moe(model, &layer.module("mlp"), input, &experts),
            false => llama::dense(model, layer, input),
        },
    );
    Ok(())
}

/// Which layers have experts, as all of Qwen's families say it.
pub(super) fn sparse_layers(json: &Object) -> Result<impl Fn(usize) -> bool + use<>> {
    let dense: Vec<usize> = json.get("mlp_only_layers")?.unwrap_or_default();
    let step = json.get("decoder_sparse_step")?.map_or(1, NonZeroUsize::get);
    Ok(move |layer: usize| !dense.contains(&layer) && (layer + 1).is_multiple_of(step))
}
