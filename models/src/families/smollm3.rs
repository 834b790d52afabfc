//! SmolLM3: a Llama in which every few layers have no RoPE. Those may have a sliding window.

use std::num::NonZeroUsize;

use baton_checkpoint::Object;

use super::{Family, llama};
use crate::Result;
use crate::builder::Builder;
use crate::config::{Defaults, refuse};
use crate::layers::Gqa;
use crate::rope::Rope;

pub(super) const FAMILY: Family = Family::new("SmolLM3ForCausalLM", "smollm3", DEFAULTS, build);

const DEFAULTS: Defaults = Defaults {
    hidden: 2048,
    layers: 36,
    heads: 16,
    kv_heads: Some(4),
    vocab: 128_256,
    context_length: 32768,
    tied_embeddings: true,
    ..llama::DEFAULTS
};

fn build(json: &Object, model: &mut Builder) -> Result<()> {
    refuse(json, &["attention_bias", "mlp_bias"], "SmolLM3 layers without biases")?;
    let (rope, layers) = (Rope::read(json, 2e6, model.config.context_length)?, model.config.layers);
    let interval = json.get("no_rope_layer_interval")?.map_or(4, NonZeroUsize::get);
    // Despite its name, `no_rope_layers` has a 1 for each layer that has RoPE.
    let has_rope: Vec<bool> = match json.get::<Vec<u8>>("no_rope_layers")? {
        Some(flags) if flags.len() >= layers => flags.into_iter().map(|flag| flag != 0).collect(),
        Some(flags) => Err(json.invalid(format!("no_rope_layers has {} entries for {layers} layers", flags.len())))?,
        None => (1..=layers).map(|number| !number.is_multiple_of(interval)).collect(),
    };
    let window = if json.get("use_sliding_window")? == Some(true) { json.get("sliding_window")? } else { None };
    let retentions = model.config.retentions(json, window, |layer| !has_rope[layer])?;
    llama::decoder(model, |layer| Gqa {
        rope: has_rope[layer.number].then_some(rope),
        retention: retentions[layer.number],
        ..Gqa::new(rope)
    });
    Ok(())
}
