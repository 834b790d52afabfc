//! Mistral: a Llama whose layers may all have a sliding window.

use baton_checkpoint::Object;

use super::{Family, llama};
use crate::Result;
use crate::builder::Builder;
use crate::config::{Defaults, refuse};
use crate::layers::Gqa;
use crate::rope::Rope;

pub(super) const FAMILY: Family = Family::new("MistralForCausalLM", "mistral", DEFAULTS, build);

const DEFAULTS: Defaults =
    Defaults { intermediate: 14336, kv_heads: Some(8), context_length: 131_072, ..llama::DEFAULTS };

fn build(json: &Object, model: &mut Builder) -> Result<()> {
    refuse(json, &["attention_bias", "mlp_bias"], "Mistral layers without biases")?;
    let rope = Rope::read(json, llama::ROPE_THETA, model.config.context_length)?;
    let retentions = model.config.retentions(json, json.nullable("sliding_window", Some(4096))?, |_| true)?;
    llama::decoder(model, |layer| Gqa { retention: retentions[layer.number], ..Gqa::new(rope) });
    Ok(())
}
