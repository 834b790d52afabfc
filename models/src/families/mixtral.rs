//! Mixtral: a Mistral whose MLPs are mixtures of experts.

use baton_checkpoint::Object;

use super::{Family, llama};
use crate::Result;
use crate::builder::Builder;
use crate::config::Defaults;
use crate::layers::{ExpertTensors, Gqa, Moe, moe};
use crate::rope::Rope;

pub(super) const FAMILY: Family = Family::new("MixtralForCausalLM", "mixtral", DEFAULTS, build);

const DEFAULTS: Defaults =
    Defaults { intermediate: 14336, kv_heads: Some(8), context_length: 131_072, norm_epsilon: 1e-5, ..llama::DEFAULTS };

fn build(json: &Object, model: &mut Builder) -> Result<()> {
    let rope = Rope::read(json, 1e6, model.config.context_length)?;
    let retentions = model.config.retentions(json, json.get("sliding_window")?, |_| true)?;
    let experts =
        Moe { tensors: ExpertTensors::Separate(["w1", "w3", "w2"]), ..Moe::read(json, &model.config, [8, 2], None)? };
    // transformers renames the module when it saves the experts fused.
    let module = if model.config.has_fused_experts { "mlp" } else { "block_sparse_moe" };
    llama::decoder_with(
        model,
        |layer| Gqa { retention: retentions[layer.number], ..Gqa::new(rope) },
        |model, layer, input| moe(model, &layer.module(module), input, &experts),
    );
    Ok(())
}
