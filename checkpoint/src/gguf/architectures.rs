//! llama.cpp's architectures. Each says what config its metadata stands for, and what its tensors are.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::header::Header;
use super::layers::{attention, experts, gated_delta_net, grouped_experts, indexer, kda, latent_attention};
use super::names::{Names, Rename};
use super::settings::Settings;
use super::view::{Step, View};
use crate::error::{CheckpointError, Result};
use crate::json::Object;

type Describe = fn(&mut Settings, &mut Names) -> Result<()>;

/// An architecture's name, its family's `model_type`, and the rest.
const ARCHITECTURES: [(&str, &str, Describe); 20] = [
    ("llama", "llama", llama),
    ("qwen2", "qwen2", plain),
    ("qwen3", "qwen3", plain),
    ("qwen3moe", "qwen3_moe", qwen3_moe),
    ("qwen3next", "qwen3_5_moe_text", qwen3_next),
    ("qwen35", "qwen3_5_text", |file, names| qwen3_5(file, names, true)),
    ("qwen35moe", "qwen3_5_moe_text", |file, names| qwen3_5_moe(file, names, true)),
    ("gemma3", "gemma3_text", gemma3),
    ("gemma4", "gemma4_text", gemma4),
    ("gpt-oss", "gpt_oss", gpt_oss),
    ("granite", "granite", granite),
    ("granitemoe", "granitemoe", granite_moe),
    ("olmo2", "olmo2", olmo2),
    ("smollm3", "smollm3", smollm3),
    ("glm4moe", "glm4_moe", glm4_moe),
    ("deepseek2", "deepseek_v3", deepseek_v3),
    ("deepseek32", "deepseek_v32", deepseek_v32),
    ("glm-dsa", "glm_moe_dsa", glm_moe_dsa),
    ("kimi-linear", "kimi_linear", kimi_linear),
    ("glm5-next", "glm5_next", glm5_next),
];

const SLIDING_OR_FULL: [&str; 2] = ["sliding_attention", "full_attention"];

/// The config and the tensors of the model that has `header`.
pub(super) fn describe(header: &Header, rope_divisors: Option<&[f32]>) -> Result<(Object, BTreeMap<String, View>)> {
    let name: String = header.metadata.require("general.architecture")?;
    let (name, model_type, describe) = ARCHITECTURES.into_iter().find(|it| it.0 == name).ok_or_else(|| {
        CheckpointError::unsupported(format!("the GGUF architecture {name:?}"), ARCHITECTURES.map(|it| it.0).join(", "))
    })?;
    if let Some(kind) = header.metadata.get::<String>("general.type")?.filter(|kind| kind != "model") {
        return Err(CheckpointError::unsupported(format!("a GGUF file of the type {kind:?}"), "whole models"));
    }
    let (mut file, mut names) = (Settings::new(header, name, rope_divisors)?, Names::new());
    file.set(json!({"model_type": model_type}));
    describe(&mut file, &mut names)?;
    let views = names.views(header, file.layers, file.size("block_count")?)?;
    Ok((Object::parse(&header.metadata.path, &Value::Object(file.config).to_string())?, views))
}

fn plain(file: &mut Settings, names: &mut Names) -> Result<()> {
    attention(file, names, false)
}

/// Mistral and Mixtral have this architecture too.
fn llama(file: &mut Settings, names: &mut Names) -> Result<()> {
    if let Some(window @ 1..) = file.get::<usize>("attention.sliding_window")? {
        file.set(json!({"model_type": "mistral", "sliding_window": window}));
    }
    if file.get("expert_count")?.is_some_and(|count: usize| count > 0) {
        file.set(json!({"model_type": "mixtral"}));
        experts(file, names, ["block_sparse_moe.", "gate"])?;
    }
    attention(file, names, true)
}

fn qwen3_moe(file: &mut Settings, names: &mut Names) -> Result<()> {
    file.set(json!({"norm_topk_prob": true}));
    experts(file, names, ["mlp.", "gate"])?;
    plain(file, names)
}

fn qwen3_5(file: &mut Settings, names: &mut Names, is_tiled: bool) -> Result<()> {
    names.norms_have_one_added = true;
    plain(file, names)?;
    // Each query head has a gate.
    names.attention([2 * file.heads, file.size("attention.head_count_kv")?], None);
    gated_delta_net(file, names, is_tiled)
}

fn qwen3_5_moe(file: &mut Settings, names: &mut Names, is_tiled: bool) -> Result<()> {
    file.copy(&[("shared_expert_intermediate_size", "expert_shared_feed_forward_length")])?;
    experts(file, names, ["mlp.", "gate"])?;
    qwen3_5(file, names, is_tiled)
}

/// The converter takes the fused projections apart, which leaves a Qwen3.5. Older files still have them.
fn qwen3_next(file: &mut Settings, names: &mut Names) -> Result<()> {
    qwen3_5_moe(file, names, false)?;
    if file.has_in_layers("ssm_in.weight") {
        file.set(json!({"model_type": "qwen3_next"}));
        names.rename(&[("ssm_in.", "linear_attn.in_proj_qkvz."), ("ssm_ba.", "linear_attn.in_proj_ba.")]);
    }
    Ok(())
}

/// What Gemma 3 and Gemma 4 share.
fn gemma(file: &mut Settings, names: &mut Names) -> Result<()> {
    file.copy_optional(&[
        ("sliding_window", "attention.sliding_window"),
        ("rope_local_base_freq", "rope.freq_base_swa"),
        ("final_logit_softcapping", "final_logit_softcapping"),
    ])?;
    file.set(match file.get::<Value>("attention.sliding_window_pattern")? {
        Some(Value::Number(period)) => json!({"sliding_window_pattern": period}),
        _ => json!({"layer_types": file.named_layers("attention.sliding_window_pattern", SLIDING_OR_FULL)?}),
    });
    names.rename(&[("ffn_norm.", "pre_feedforward_layernorm.")]);
    plain(file, names)
}

fn gemma3(file: &mut Settings, names: &mut Names) -> Result<()> {
    // The file lacks this. Only the 27B model, which has 62 layers, does not use its heads' size.
    let scalar = if file.layers == 62 { file.size("embedding_length")? / file.heads } else { file.head_dim };
    file.set(json!({"query_pre_attn_scalar": scalar}));
    names.norms_have_one_added = true;
    gemma(file, names)
}

const GEMMA4: &[Rename] = &[
    ("inp_gate.", "per_layer_input_gate."),
    ("proj.", "per_layer_projection."),
    ("post_norm.", "post_per_layer_input_norm."),
    ("layer_output_scale.weight", "layer_scalar"),
    ("pre_ffw_norm_2.", "pre_feedforward_layernorm_2."),
    ("post_ffw_norm_1.", "post_feedforward_layernorm_1."),
    ("post_ffw_norm_2.", "post_feedforward_layernorm_2."),
    ("ffn_gate_inp.scale", "router.scale"),
    ("ffn_down_exps.scale", "router.per_expert_scale"),
];

fn gemma4(file: &mut Settings, names: &mut Names) -> Result<()> {
    gemma(file, names)?;
    names.rename(GEMMA4);
    let slides: Vec<bool> = file.require("attention.sliding_window_pattern")?;
    let kv_heads = file.by_layer("attention.head_count_kv")?.unwrap_or(vec![file.heads; file.layers]);
    let full = slides.iter().zip(kv_heads).enumerate().filter(|(_, (slides, _))| !**slides);
    let full: BTreeMap<usize, _> =
        full.map(|(layer, (_, kv))| (layer, json!({"head_dim": file.head_dim, "num_key_value_heads": kv}))).collect();
    let has = |layer: &usize, matrix| file.has(&format!("blk.{layer}.attn_{matrix}.weight"));
    let widths: Vec<usize> = file.by_layer("feed_forward_length")?.unwrap_or_default();
    file.set(json!({
        "head_dim": file.size("attention.key_length_swa")?,
        "attention_k_eq_v": full.keys().any(|layer| has(layer, "k") && !has(layer, "v")),
        "per_layer_config": full,
        "use_double_wide_mlp": widths.first() != widths.last(),
        "vocab_size_per_layer_input": file.config["vocab_size"],
    }));
    file.copy_optional(&[
        ("num_kv_shared_layers", "attention.shared_kv_layers"),
        ("hidden_size_per_layer_input", "embedding_length_per_layer_input"),
    ])?;
    if file.has_in_layers("ffn_gate_inp.weight") {
        file.set(json!({"enable_moe_block": true}));
        experts(file, names, ["", "router.proj"])?;
    }
    Ok(())
}

fn gpt_oss(file: &mut Settings, names: &mut Names) -> Result<()> {
    plain(file, names)?;
    // Files from before this key was written.
    file.config["rope_scaling"]["truncate"] = file.get("rope.scaling.yarn_truncate")?.unwrap_or(false).into();
    file.copy(&[("sliding_window", "attention.sliding_window"), ("intermediate_size", "expert_feed_forward_length")])?;
    experts(file, names, ["mlp.", "router"])
}

fn granite(file: &mut Settings, names: &mut Names) -> Result<()> {
    if file.get("rope.scaling.finetuned")? == Some(false) {
        return Err(CheckpointError::unsupported("Granite layers without RoPE", "layers with it"));
    }
    file.copy(&[("attention_multiplier", "attention.scale"), ("logits_scaling", "logit_scale")])?;
    file.copy_optional(&[("embedding_multiplier", "embedding_scale"), ("residual_multiplier", "residual_scale")])?;
    attention(file, names, true)
}

fn granite_moe(file: &mut Settings, names: &mut Names) -> Result<()> {
    experts(file, names, ["block_sparse_moe.", "router.layer"])?;
    granite(file, names)
}

fn olmo2(file: &mut Settings, names: &mut Names) -> Result<()> {
    if file.get("attention.sliding_window")?.is_some_and(|window: usize| window > 0) {
        return Err(CheckpointError::unsupported("OLMo 3's sliding windows", "OLMo 2"));
    }
    plain(file, names)
}

fn smollm3(file: &mut Settings, names: &mut Names) -> Result<()> {
    let has_rope = file.by_layer::<bool>("attention.rope_pattern")?;
    file.set(json!({"no_rope_layers": has_rope.map(|flags| Vec::from_iter(flags.into_iter().map(u8::from)))}));
    attention(file, names, true)
}

fn glm4_moe(file: &mut Settings, names: &mut Names) -> Result<()> {
    file.set(json!({
        "attention_bias": file.has_in_layers("attn_q.bias") || file.has_in_layers("attn_qkv.bias"),
        "use_qk_norm": file.has_in_layers("attn_q_norm.weight"),
    }));
    grouped_experts(file, names, "mlp.")?;
    plain(file, names)
}

fn deepseek_v3(file: &mut Settings, names: &mut Names) -> Result<()> {
    latent_attention(file, names)?;
    grouped_experts(file, names, "mlp.")?;
    // Files of DeepSeek-V3 and R1 from before these keys were written.
    if file.layers == 61 && file.size("expert_count")? == 256 && file.get::<usize>("expert_group_count")?.is_none() {
        file.set(json!({"n_group": 8, "topk_group": 4}));
    }
    Ok(())
}

fn deepseek_v32(file: &mut Settings, names: &mut Names) -> Result<()> {
    deepseek_v3(file, names)?;
    indexer(file, names)
}

fn glm_moe_dsa(file: &mut Settings, names: &mut Names) -> Result<()> {
    // The models with this long a context have layers that reuse a selection, so the file must say which.
    if file.require::<usize>("context_length")? >= 1 << 20 {
        file.require::<Value>("attention.indexer.types")?;
    }
    deepseek_v32(file, names)
}

fn kimi_linear(file: &mut Settings, names: &mut Names) -> Result<()> {
    latent_attention(file, names)?;
    kda(file, names)?;
    grouped_experts(file, names, "block_sparse_moe.")?;
    file.set(json!({"norm_topk_prob": true}));
    Ok(())
}

fn glm5_next(file: &mut Settings, names: &mut Names) -> Result<()> {
    deepseek_v32(file, names)?;
    kda(file, names)?;
    file.copy(&[
        ("index_kpool", "attention.indexer.kpool"),
        ("hc_mult", "hyper_connection.count"),
        ("hc_sinkhorn_iters", "hyper_connection.sinkhorn_iterations"),
        ("hc_eps", "hyper_connection.epsilon"),
    ])?;
    file.copy_optional(&[
        ("index_kpool_always_select_tail", "attention.indexer.kpool_select_tail"),
        ("linear_lower_bound", "kda.gate_lower_bound"),
    ])?;
    let limits = [file.by_layer::<f64>("swiglu_clamp_exp")?, file.by_layer("swiglu_clamp_shexp")?];
    let limits: Vec<f64> = limits.into_iter().flatten().flatten().collect();
    if limits.windows(2).any(|pair| pair[0] != pair[1]) {
        return Err(CheckpointError::unsupported("several SwiGLU limits", "one for all layers"));
    }
    file.set(json!({"swiglu_limit": limits.first()}));
    file.set(json!({"text_config": file.config}));

    for name in
        ["attn", "ffn"].into_iter().flat_map(|block| ["fn", "base", "scale"].map(|it| format!("hc_{block}_{it}")))
    {
        names.undo(&format!("{name}.weight"), &name, []);
    }
    names.rename(&[("indexer_compressor_gate.weight", "self_attn.indexer.index_kpool_compress_gate")]);
    // Its rows are read as vectors.
    let floats = [Step::Map(|value| value)];
    names.undo("indexer_compressor_ape.weight", "self_attn.indexer.index_kpool_compress_ape", floats);
    Ok(())
}
