//! The settings and the tensors of the layers that several architectures have.

use serde_json::json;

use super::names::{Names, Rename};
use super::rope;
use super::settings::Settings;
use super::view::{Step, Swap};
use crate::error::{CheckpointError, Result};

const LINEAR_OR_FULL: [&str; 2] = ["linear_attention", "full_attention"];
/// The file has `-exp(A_log)`.
const LOG_RATES: Step = Step::Map(|rate| libm::log(-f64::from(rate)) as f32);

/// Grouped-query attention. With `is_paired`, the converter reordered Q and K for a RoPE on neighbouring values.
pub(super) fn attention(file: &mut Settings, names: &mut Names, is_paired: bool) -> Result<()> {
    let rope = rope::read(file, file.head_dim)?;
    if is_paired && rope.get("partial_rotary_factor").is_some_and(|share| share != 1.0) {
        return Err(CheckpointError::unsupported("a RoPE on a part of each head", "a RoPE on all of it"));
    }
    file.set(json!({"rope_scaling": rope}));
    let kv_heads = file.by_layer::<u16>("attention.head_count_kv")?.map_or(file.heads, |heads| heads[0].into());
    names.attention([file.heads, kv_heads.max(1)], is_paired.then_some(file.head_dim.div_ceil(2)));
    Ok(())
}

/// Experts with softmax routing. `module` is what their names start with.
pub(super) fn experts(file: &mut Settings, names: &mut Names, [module, router]: [&str; 2]) -> Result<()> {
    file.copy(&[("num_experts", "expert_count"), ("num_experts_per_tok", "expert_used_count")])?;
    let width = file.by_layer::<usize>("expert_feed_forward_length")?.and_then(|widths| widths.into_iter().max());
    file.set(json!({"moe_intermediate_size": width, "has_separate_experts": true}));
    names.experts(module, router, "shared_expert");
    Ok(())
}

/// Experts that are routed as DeepSeek-V3's are.
pub(super) fn grouped_experts(file: &mut Settings, names: &mut Names, module: &str) -> Result<()> {
    experts(file, names, [module, "gate"])?;
    names.experts(module, "gate", "shared_experts");
    let is_sigmoid = file.get("expert_gating_func")?.map_or(file.has_in_layers("exp_probs_b.bias"), |it: u32| it == 2);
    let count = |key| Ok::<usize, CheckpointError>(file.get(key)?.unwrap_or(0));
    file.set(json!({
        "scoring_func": if is_sigmoid { "sigmoid" } else { "softmax" },
        "n_group": count("expert_group_count")?.max(1),
        "topk_group": count("expert_group_used_count")?.max(1),
        "n_shared_experts": count("expert_shared_count")?,
        "first_k_dense_replace": count("leading_dense_block_count")?,
        "routed_scaling_factor": file.get("expert_weights_scale")?.unwrap_or(1.0),
        "norm_topk_prob": file.get("expert_weights_norm")?.unwrap_or(false),
    }));
    Ok(())
}

const LATENT_ATTENTION: &[Rename] = &[
    ("attn_q.", "self_attn.q_proj."),
    ("attn_q_a.", "self_attn.q_a_proj."),
    ("attn_q_a_norm.", "self_attn.q_a_layernorm."),
    ("attn_q_b.", "self_attn.q_b_proj."),
    ("attn_kv_a_mqa.", "self_attn.kv_a_proj_with_mqa."),
    ("attn_kv_a_norm.", "self_attn.kv_a_layernorm."),
    ("attn_kv_b.", "self_attn.kv_b_proj."),
    ("attn_k_b.", "self_attn.k_b_proj.{}."),
    ("attn_v_b.", "self_attn.v_b_proj.{}."),
];

pub(super) fn latent_attention(file: &mut Settings, names: &mut Names) -> Result<()> {
    // Older files keep `kv_b_proj` whole, and have no keys of their own for its heads' sizes.
    let is_whole = file.has_in_layers("attn_kv_b.weight");
    let size = |key| file.size(&format!("attention.{key}_mla")).or_else(|_| file.size(&format!("attention.{key}")));
    let rope_dim: usize = file.require("rope.dimension_count")?;
    file.set(json!({
        "num_key_value_heads": file.heads,
        "head_dim": rope_dim,
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": size("key_length")?.saturating_sub(rope_dim),
        "v_head_dim": size("value_length")?,
        "kv_lora_rank": file.size("attention.kv_lora_rank")?,
        "q_lora_rank": file.get::<usize>("attention.q_lora_rank")?.filter(|&rank| rank > 0),
        "rope_scaling": rope::read(file, rope_dim)?,
        "has_split_kv_b": !is_whole,
    }));
    names.rename(LATENT_ATTENTION);
    if is_whole {
        ["attn_k_b.", "attn_v_b."].into_iter().for_each(|half| names.pass_over(half));
    }
    Ok(())
}

pub(super) fn indexer(file: &mut Settings, names: &mut Names) -> Result<()> {
    file.copy(&[
        ("index_n_heads", "attention.indexer.head_count"),
        ("index_head_dim", "attention.indexer.key_length"),
        ("index_topk", "attention.indexer.top_k"),
    ])?;
    file.set(json!({"indexer_types": file.named_layers("attention.indexer.types", ["full", "shared"])?}));
    names.rename(&[
        ("indexer.attn_q_b.", "self_attn.indexer.wq_b."),
        ("indexer.attn_k.", "self_attn.indexer.wk."),
        ("indexer.k_norm.", "self_attn.indexer.k_norm."),
        ("indexer.proj.", "self_attn.indexer.weights_proj."),
    ]);
    Ok(())
}

/// With `is_tiled`, the converter put the first value head of every key head first, then every second one, and so on.
pub(super) fn gated_delta_net(file: &mut Settings, names: &mut Names, is_tiled: bool) -> Result<()> {
    let (key_heads, value_heads) = (file.size("ssm.group_count")?, file.size("ssm.time_step_rank")?);
    let (key_dim, values) = (file.size("ssm.state_size")?, file.size("ssm.inner_size")?);
    let (per_key, value_dim) = (value_heads.div_ceil(key_heads), values.div_ceil(value_heads));
    file.copy_optional(&[("full_attention_interval", "full_attention_interval")])?;
    file.set(json!({
        "layer_types": file.named_layers("attention.recurrent_layers", LINEAR_OR_FULL)?,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": key_dim,
        "linear_value_head_dim": value_dim,
        "linear_conv_kernel_dim": file.size("ssm.conv_kernel")?,
    }));

    let keys = 2 * key_heads * key_dim;
    let heads = |skip, run| Swap { skip, a: key_heads, b: if is_tiled { per_key } else { 1 }, run };
    let rows = |skip, run| Step::SwapRows(heads(skip, run));
    names.undo("recurrent attn_qkv.", "linear_attn.in_proj_qkv.", [rows(keys, value_dim)]);
    names.undo("ssm_conv1d.", "linear_attn.conv1d.", [rows(keys, value_dim)]);
    names.undo("attn_gate.", "linear_attn.in_proj_z.", [rows(0, value_dim)]);
    names.undo("ssm_beta.", "linear_attn.in_proj_b.", [rows(0, 1)]);
    names.undo("ssm_alpha.", "linear_attn.in_proj_a.", [rows(0, 1)]);
    names.undo("ssm_dt.bias", "linear_attn.dt_bias", [rows(0, 1)]);
    names.undo("ssm_a", "linear_attn.A_log", [rows(0, 1), LOG_RATES]);
    names.undo("ssm_norm.", "linear_attn.norm.", []);
    names.undo("ssm_out.", "linear_attn.out_proj.", [Step::SwapColumns(heads(0, value_dim))]);
    names.split("attn_qkv_gate.", &[("recurrent attn_qkv.", keys + values), ("attn_gate.", values)]);
    names.split("ssm_beta_alpha.", &[("ssm_beta.", 1), ("ssm_alpha.", 1)]);
    // Qwen3-Next's has the betas and the decays of one key head after another.
    names.split("ssm_ba.", &[("ssm_beta.", 1), ("ssm_alpha.", 1)]);
    names.first("ssm_ba.", Step::SwapRows(Swap { skip: 0, a: 2, b: key_heads, run: per_key }));
    Ok(())
}

const KDA: &[Rename] = &[
    ("ssm_conv1d_q.", "self_attn.q_conv1d."),
    ("ssm_conv1d_k.", "self_attn.k_conv1d."),
    ("ssm_conv1d_v.", "self_attn.v_conv1d."),
    ("ssm_f_a.", "self_attn.f_a_proj."),
    ("ssm_f_b.", "self_attn.f_b_proj."),
    ("ssm_g_a.", "self_attn.g_a_proj."),
    ("ssm_g_b.", "self_attn.g_b_proj."),
    ("ssm_beta.", "self_attn.b_proj."),
    ("ssm_dt.bias", "self_attn.dt_bias"),
    ("ssm_norm.", "self_attn.o_norm."),
];

/// Kimi Delta Attention, in the layers that have no KV heads.
pub(super) fn kda(file: &mut Settings, names: &mut Names) -> Result<()> {
    let kv_heads: Vec<usize> = file.by_layer("attention.head_count_kv")?.unwrap_or_default();
    let types = Vec::from_iter(kv_heads.into_iter().map(|heads| LINEAR_OR_FULL[usize::from(heads > 0)]));
    file.set(json!({"layer_types": types, "linear_num_heads": file.heads}));
    file.copy(&[("linear_head_dim", "kda.head_dim"), ("linear_conv_kernel_dim", "ssm.conv_kernel")])?;
    names.attention([1, 1], None);
    names.rename(KDA);
    names.undo("ssm_a", "self_attn.A_log", [LOG_RATES]);
    Ok(())
}
