//! Qwen3-Next: a Qwen3.5 mixture of experts whose recurrent layers have fused projections, and which may have dense layers.

use baton_checkpoint::Object;

use super::{Family, qwen3_5, qwen3_5_moe, qwen3_moe};
use crate::Result;
use crate::builder::Builder;
use crate::config::Defaults;
use crate::layers::DeltaForm;

pub(super) const FAMILY: Family = Family::new("Qwen3NextForCausalLM", "qwen3_next", DEFAULTS, build);

const DEFAULTS: Defaults = Defaults { intermediate: 5632, layers: 48, vocab: 151_936, ..qwen3_5_moe::DEFAULTS };

fn build(json: &Object, model: &mut Builder) -> Result<()> {
    let experts = qwen3_5_moe::experts(json, &model.config, [512, 10])?;
    let is_sparse = qwen3_moe::sparse_layers(json)?;
    let is_mtp = model.builds_mtp;
    qwen3_5::decoder(json, model, DeltaForm::Interleaved, |layer| {
        (is_mtp || is_sparse(layer.number)).then_some(experts)
    })
}
