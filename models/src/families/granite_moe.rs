//! Granite MoE: a Granite whose MLPs are mixtures of experts.

use baton_checkpoint::Object;

use super::{Family, granite, llama};
use crate::Result;
use crate::builder::Builder;
use crate::layers::{ExpertTensors, Moe, moe};

pub(super) const FAMILY: Family = Family::new("GraniteMoeForCausalLM", "granitemoe", llama::DEFAULTS, build);

fn build(json: &Object, model: &mut Builder) -> Result<()> {
    let mut experts = Moe { router: "router.weight", ..Moe::read(json, &model.config, [8, 2], None)? };
    // Published checkpoints have these names, and transformers can also save under its own.
    if !model.config.has_fused_experts {
        experts.tensors = ExpertTensors::Fused(["input_linear.weight", "output_linear.weight"]);
        experts.router = "router.layer.weight";
    }
    granite::decoder(json, model, |model, layer, input| moe(model, &layer.module("block_sparse_moe"), input, &experts))
}
