//! DeepSeek-V3.2: a DeepSeek-V3 whose attention is sparse (DSA).

use baton_checkpoint::{CheckpointError, Object};

use super::{Family, deepseek_v3};
use crate::Result;
use crate::builder::Builder;
use crate::config::Defaults;
use crate::layers::{Indexer, Mla};

pub(super) const FAMILY: Family = Family::new("DeepseekV32ForCausalLM", "deepseek_v32", DEFAULTS, build);

const DEFAULTS: Defaults = Defaults { context_length: 163_840, ..deepseek_v3::DEFAULTS };
/// What `layer_types` calls a layer with sparse attention: transformers' name, and that of published configs.
pub(super) const LAYER_TYPES: [&str; 2] = ["indexed_attention", "deepseek_sparse_attention"];

fn build(json: &Object, model: &mut Builder) -> Result<()> {
    let attention = deepseek_v3::attention(json, model, Mla::DEEPSEEK_V3)?;
    let indexer = indexer(json, model, &attention, 64, false)?;
    deepseek_v3::decoder(json, model, &attention, Some(&indexer), deepseek_v3::ROUTING)
}

/// An indexer for every layer, with the frequencies of `attention`. `heads` and `is_interleaved` are the family's defaults.
pub(super) fn indexer(
    json: &Object,
    model: &Builder,
    attention: &Mla,
    heads: usize,
    is_interleaved: bool,
) -> Result<Indexer> {
    let types: Vec<String> = json.get("layer_types")?.unwrap_or_default();
    if let Some(other) = types.iter().find(|name| !LAYER_TYPES.contains(&name.as_str())) {
        return Err(CheckpointError::unsupported(format!("the layer type {other:?}"), LAYER_TYPES.join(", ")));
    }
    let is_interleaved = json.get("indexer_rope_interleave")?.unwrap_or(is_interleaved);
    let rope = attention.rope.map(|rope| rope.interleaved(is_interleaved).for_heads_of(attention.rope_dim));
    Indexer::read(json, &model.config, [heads, 1], attention.query_rank, rope)
}
