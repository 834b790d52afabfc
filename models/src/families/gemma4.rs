//! Gemma 4's text model. Its full layers have larger heads than its sliding ones. The small models have per-layer inputs
//! and last layers that share earlier K and V; the large ones have no `v_proj` in full layers, and may have experts.

use baton_checkpoint::{CheckpointError, Object};
use baton_hicache::Retention;
use baton_program::Activation;

use super::{Family, gemma3};
use crate::Result;
use crate::builder::{Builder, Layer};
use crate::config::{Config, Defaults, refuse};
use crate::layers::{
    ExpertTensors, Gqa, Heads, KvSource, Moe, Output, PerLayerInputs, QkNorm, Residual, RmsNorm, experts, gqa, route,
    sized_mlp,
};
use crate::rope::Rope;

pub(super) const FAMILY: Family = Family::new("Gemma4ForCausalLM", "gemma4_text", DEFAULTS, build);
/// Its vision and audio towers are left out.
pub(super) const WITH_VISION: Family = Family {
    text_config: Some("text_config"),
    ..Family::new("Gemma4ForConditionalGeneration", "gemma4", DEFAULTS, build)
};

const DEFAULTS: Defaults = Defaults { layers: 30, vocab: 262_144, ..gemma3::DEFAULTS };
const ROPES: &str = r#"{"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}"#;
/// The most values in a head, and in a layer's own input.
const MAX_SIZE: usize = 1 << 10;

fn build(json: &Object, model: &mut Builder) -> Result<()> {
    let config = model.config;
    refuse_variants(json, &config)?;
    let ropes = Rope::settings_or(json, ROPES);
    let full_rope = Rope::read_full(&ropes, 1e6, config.context_length)?;
    let sliding_rope = Rope::read_sliding(&ropes, 1e4, config.context_length)?;
    let window = json.get("sliding_window")?.or(Some(512));
    let mut retentions = config.retentions(json, window, |layer| !(layer + 1).is_multiple_of(6))?;
    // As in transformers, the last layer is a full one whatever the config says.
    retentions[config.layers - 1] = Retention::Full;
    let keys_are_values = json.get("attention_k_eq_v")?.unwrap_or(false);
    let heads = heads(json, &config, &retentions, keys_are_values)?;
    let sources = kv_sources(json, &retentions)?;
    let is_double_wide = json.get("use_double_wide_mlp")?.unwrap_or(false);
    let moe = (json.get("enable_moe_block")? == Some(true)).then(|| mixture(json, &config)).transpose()?;
    let input_size = per_layer_size(json, &config)?;
    let soft_cap = json.positive("final_logit_softcapping")?.map(|cap| cap as f32);

    let embedding_scale = (config.hidden as f32).sqrt();
    let mut stream = Residual::embed(model, embedding_scale).with_soft_cap(soft_cap);
    let inputs = (input_size > 0).then(|| PerLayerInputs::new(model, &mut stream, embedding_scale, input_size));
    model.last_storing_layer = sources.iter().filter(|source| source.is_none()).count() - 1;
    model.last_stage_by = sources.iter().flatten().copied().min().unwrap_or(config.layers);
    for layer in model.layers() {
        let (norm, retention, source) =
            (|part| RmsNorm::new(layer.name(part)), retentions[layer.number], sources[layer.number]);
        let is_full = retention == Retention::Full;
        let own_kv = if keys_are_values && is_full { KvSource::KeyProjection } else { KvSource::Projections };
        let attention = Gqa {
            heads: Some(heads[source.unwrap_or(layer.number)]),
            retention,
            scale: Some(1.0),
            qk_norm: QkNorm::EachHead(["self_attn.q_norm", "self_attn.k_norm"].map(norm)),
            kv: source.map_or(own_kv, KvSource::Layer),
            value_norm: true,
            ..Gqa::new(if is_full { full_rope } else { sliding_rope })
        };
        let input = stream.norm(model, norm("input_layernorm"));
        stream.add(gqa(model, &layer.module("self_attn"), input, attention).normed(norm("post_attention_layernorm")));

        let width = config.intermediate * if is_double_wide && source.is_some() { 2 } else { 1 };
        let mut output = feed_forward(model, &layer, &mut stream, width, moe.as_ref());
        if let Some(inputs) = &inputs {
            stream.add(output);
            let input = stream.read(model);
            output = inputs.block(model, &layer, input).normed(norm("post_per_layer_input_norm"));
        }
        stream.add(output.then_scaling_stream(model, layer.name("layer_scalar")));
        if source.is_some() {
            // Published checkpoints have these tensors, though nothing reads them.
            model.pass_over(["k_proj.", "v_proj.", "k_norm."].map(|part| layer.name(&format!("self_attn.{part}"))));
        }
    }
    if let Some(inputs) = inputs {
        inputs.finish(model);
    }
    stream.sample(model, RmsNorm::new("model.norm"));
    model.pass_over(["model.audio_tower.", "model.embed_audio.", "model.embed_vision."].map(str::to_owned));
    Ok(())
}

/// An MLP of `width`, and experts beside it if the model has any.
fn feed_forward(model: &mut Builder, layer: &Layer, stream: &mut Residual, width: usize, moe: Option<&Moe>) -> Output {
    let (norm, Config { hidden, activation, .. }) = (|part| RmsNorm::new(layer.name(part)), model.config);
    let input = stream.norm(model, norm("pre_feedforward_layernorm"));
    let mut output = sized_mlp(model, &layer.module("mlp"), input, width, activation);
    if let Some(moe) = moe {
        let router_norm =
            RmsNorm { scale: (hidden as f32).sqrt().recip(), ..RmsNorm::of_tensor(layer.name("router.scale")) };
        let input = stream.norm(model, router_norm);
        let routes = route(model, layer, input, moe);
        let input = stream.norm(model, norm("pre_feedforward_layernorm_2"));
        let mixed = experts(model, layer, input, routes, moe).normed(norm("post_feedforward_layernorm_2"));
        output = output.normed(norm("post_feedforward_layernorm_1")).plus(model, mixed);
    }
    output.normed(norm("post_feedforward_layernorm"))
}

fn refuse_variants(json: &Object, config: &Config) -> Result<()> {
    let supported = "causal Gemma 4 layers with GELU, and without biases or a soft cap on attention";
    refuse(json, &["attention_bias", "attn_logit_softcapping"], supported)?;
    // With "vision", only the tokens of an image look ahead.
    if json.fields().get("use_bidirectional_attention").is_none_or(|value| value != "vision") {
        refuse(json, &["use_bidirectional_attention"], supported)?;
    }
    if config.activation != Activation::GeluTanh {
        return Err(CheckpointError::unsupported("another hidden_activation", supported));
    }
    Ok(())
}

/// Each layer's heads, from `per_layer_config` or, in the older layout, from the keys for full layers.
fn heads(json: &Object, config: &Config, retentions: &[Retention], keys_are_values: bool) -> Result<Vec<Heads>> {
    let usual = Heads::of(config);
    let mut heads = vec![usual; config.layers];
    if let Some(layers) = json.object("per_layer_config")? {
        for key in layers.fields().keys() {
            let own = key.parse().ok().and_then(|layer: usize| heads.get_mut(layer));
            let own = own.ok_or_else(|| json.invalid(format!("per_layer_config has {key:?}, which is not a layer")))?;
            let Some(settings) = layers.object(key)? else { continue };
            if let Some(other) = settings.fields().keys().find(|it| *it != "head_dim" && *it != "num_key_value_heads") {
                let what = format!("{other:?} in per_layer_config");
                return Err(CheckpointError::unsupported(what, "head_dim, num_key_value_heads"));
            }
            own.size = settings.get("head_dim")?.unwrap_or(usual.size);
            own.kv = settings.get("num_key_value_heads")?.unwrap_or(usual.kv);
        }
    } else {
        let kv = json.get("num_global_key_value_heads")?.filter(|_| keys_are_values).unwrap_or(usual.kv);
        let full = Heads { kv, size: json.get("global_head_dim")?.unwrap_or(512), ..usual };
        heads = retentions.iter().map(|&retention| if retention == Retention::Full { full } else { usual }).collect();
    }
    let is_valid =
        |it: &Heads| it.query.is_multiple_of(it.kv) && (2..=MAX_SIZE).contains(&it.size) && it.size.is_multiple_of(2);
    let Some(layer) = heads.iter().position(|it| !is_valid(it)) else { return Ok(heads) };
    let Heads { query, kv, size } = heads[layer];
    Err(json.invalid(format!(
        "layer {layer} has {kv} KV heads of {size} values, but they must divide its {query} query heads, and their size \
         must be even and at most {MAX_SIZE}"
    )))
}

/// For each of the last `num_kv_shared_layers` layers, the last layer of its type that has K and V of its own.
fn kv_sources(json: &Object, retentions: &[Retention]) -> Result<Vec<Option<usize>>> {
    let shared: usize = json.get("num_kv_shared_layers")?.unwrap_or(0);
    let (own, sharing) = retentions.split_at(retentions.len().saturating_sub(shared));
    let source = |retention: &Retention| {
        let lacking = || json.invalid(format!("num_kv_shared_layers ({shared}) leaves a type of layer no K and V"));
        own.iter().rposition(|other| other == retention).map(Some).ok_or_else(lacking)
    };
    own.iter().map(|_| Ok(None)).chain(sharing.iter().map(source)).collect()
}

/// Values in each layer's own input. With 0, layers have none.
fn per_layer_size(json: &Object, config: &Config) -> Result<usize> {
    let size = json.nullable("hidden_size_per_layer_input", Some(256))?.unwrap_or(0);
    let vocab = json.get("vocab_size_per_layer_input")?.unwrap_or(DEFAULTS.vocab);
    if size > MAX_SIZE {
        Err(json.invalid(format!("hidden_size_per_layer_input is {size}, but must be at most {MAX_SIZE}")))
    } else if size > 0 && vocab != config.vocab {
        Err(CheckpointError::unsupported(format!("vocab_size_per_layer_input {vocab}"), "the same as vocab_size"))
    } else {
        Ok(size)
    }
}

fn mixture(json: &Object, config: &Config) -> Result<Moe> {
    Ok(Moe {
        tensors: ExpertTensors::Fused(["experts.gate_up_proj", "experts.down_proj"]),
        router: "router.proj.weight",
        expert_scales: Some("router.per_expert_scale"),
        // These keys have no defaults, and a size of zero is refused by name.
        ..Moe::read(json, config, [0, 0], Some(0))?
    })
}
