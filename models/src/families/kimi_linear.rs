//! Kimi Linear: KDA in most layers, latent attention with no RoPE in the others, and experts as DeepSeek-V3 routes them.

use baton_checkpoint::Object;

use super::{Family, deepseek_v3};
use crate::Result;
use crate::builder::Builder;
use crate::config::{Config, Defaults, refuse, refuse_false};
use crate::layers::{
    DeltaForm, DeltaNet, ExpertTensors, GroupedDefaults, Mla, Moe, Residual, RmsNorm, delta_net, mla, mlp, moe,
    recurrent_layers,
};

pub(super) const FAMILY: Family = Family::new("KimiLinearForCausalLM", "kimi_linear", DEFAULTS, build);

const DEFAULTS: Defaults = Defaults {
    hidden: 2304,
    intermediate: 9216,
    layers: 27,
    heads: 32,
    kv_heads: None,
    head_dim: Some(64),
    vocab: 163_840,
    context_length: 1 << 20,
    context_key: "model_max_length",
    norm_epsilon: 1e-5,
    tied_embeddings: false,
    activation: ("hidden_act", "silu"),
};

fn build(json: &Object, model: &mut Builder) -> Result<()> {
    let variants = ["mla_use_output_gate", "dsa_config", "attn_res_block_size", "routed_expert_hidden_size"];
    refuse(json, &variants, "the layers of Kimi-Linear-48B-A3B")?;
    refuse_false(json, &["mla_use_nope"], "latent attention with no RoPE")?;
    let config = model.config;
    let net = DeltaNet::read_kda(json, &config, 32, DeltaForm::Kda { lower_bound: None, has_padded_rates: true })?;
    let attention = Mla { query_rank: None, ..Mla::DEEPSEEK_V3 }.read(json)?;
    let is_recurrent = layer_kinds(json, &config)?;
    let routing = GroupedDefaults { groups: 1, kept_groups: 1, scale: 2.446, shared_experts: 1 };
    let experts = Moe::read(json, &config, [256, 8], Some(1024))?.grouped(json, routing)?;
    let experts = Moe { tensors: ExpertTensors::Separate(["w1", "w3", "w2"]), ..experts };
    let is_sparse = deepseek_v3::sparse_layers(json, config.layers, 1)?;

    let mut stream = Residual::embed(model, 1.0);
    for layer in model.layers() {
        let (input, module) =
            (stream.norm(model, RmsNorm::new(layer.name("input_layernorm"))), layer.module("self_attn"));
        stream.add(if is_recurrent[layer.number] {
            delta_net(model, &module, input, &net)
        } else {
            mla(model, &module, input, &attention, None)
        });
        let input = stream.norm(model, RmsNorm::new(layer.name("post_attention_layernorm")));
        stream.add(if is_sparse[layer.number] {
            moe(model, &layer.module("block_sparse_moe"), input, &experts)
        } else {
            mlp(model, &layer.module("mlp"), input)
        });
    }
    stream.sample(model, RmsNorm::new("model.norm"));
    Ok(())
}

/// Whether each layer is recurrent. Published configs list the layers in `linear_attn_config`, counting from 1.
fn layer_kinds(json: &Object, config: &Config) -> Result<Vec<bool>> {
    let nested = json.object("linear_attn_config")?;
    nested.iter().try_for_each(|nested| refuse(nested, &["gate_lower_bound"], "decays with no lower bound"))?;
    if let Some(kinds) = recurrent_layers(json, config, &["full_attention"])? {
        return Ok(kinds);
    }
    let list = |key| nested.as_ref().map_or(Ok(None), |nested| nested.get::<Vec<usize>>(key));
    let Some((recurrent, full)) = list("kda_layers")?.zip(list("full_attn_layers")?) else {
        return Ok((0..config.layers).map(|layer| layer == 0 || !layer.is_multiple_of(4)).collect());
    };
    let kind = |number| match (recurrent.contains(&number), full.contains(&number)) {
        (is_recurrent, is_full) if is_recurrent != is_full => Ok(is_recurrent),
        _ => Err(json.invalid(format!("layer {number} must be in one of kda_layers and full_attn_layers"))),
    };
    (1..=config.layers).map(kind).collect()
}
