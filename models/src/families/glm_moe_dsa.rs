//! GLM-5: a DeepSeek-V3.2 whose indexer interleaves its RoPE, and in which a layer may reuse the last selection.

use baton_checkpoint::Object;

use super::{Family, deepseek_v3, deepseek_v32};
use crate::Result;
use crate::builder::Builder;
use crate::config::Defaults;
use crate::layers::{GroupedDefaults, Mla};

pub(super) const FAMILY: Family = Family::new("GlmMoeDsaForCausalLM", "glm_moe_dsa", DEFAULTS, build);

const DEFAULTS: Defaults = Defaults {
    hidden: 6144,
    intermediate: 12288,
    layers: 78,
    heads: 64,
    vocab: 154_880,
    context_length: 202_752,
    norm_epsilon: 1e-5,
    ..deepseek_v3::DEFAULTS
};
const ATTENTION: Mla = Mla { query_rank: Some(2048), nope_dim: 192, value_dim: 256, ..Mla::DEEPSEEK_V3 };
const ROUTING: GroupedDefaults = GroupedDefaults { groups: 1, kept_groups: 1, ..deepseek_v3::ROUTING };

fn build(json: &Object, model: &mut Builder) -> Result<()> {
    let attention = deepseek_v3::attention(json, model, ATTENTION)?;
    let indexer = deepseek_v32::indexer(json, model, &attention, 32, true)?;
    deepseek_v3::decoder(json, model, &attention, Some(&indexer), ROUTING)
}
