//! What the families share: a decoder in Llama's shape, and the keys that describe it.

use crate::error::{CheckpointError, Result};
use crate::json::Object;
use crate::rope::Rope;
use crate::{Activation, ModelConfig, Window};

/// The values of absent keys, which are those of the family's config class in transformers.
pub(super) struct Defaults {
    pub hidden: usize,
    pub intermediate: usize,
    pub layers: usize,
    pub heads: usize,
    /// `None` is one for each query head.
    pub kv_heads: Option<usize>,
    /// `None` divides `hidden` among the heads.
    pub head_dim: Option<usize>,
    pub vocab: usize,
    pub context_length: usize,
    pub tied_embeddings: bool,
    /// Its key, and its name.
    pub activation: (&'static str, &'static str),
}

/// A plain decoder with full attention, for a family to amend.
pub(super) fn read(
    json: &Object,
    defaults: &Defaults,
    rope: fn(&Object, usize) -> Result<Rope>,
) -> Result<ModelConfig> {
    if json.get("is_causal")? == Some(false) {
        return Err(CheckpointError::unsupported("is_causal: false", "causal attention"));
    }
    let hidden = json.get("hidden_size")?.unwrap_or(defaults.hidden);
    let heads = json.get("num_attention_heads")?.unwrap_or(defaults.heads);
    let head_dim = json.get("head_dim")?.or(defaults.head_dim).or(hidden.checked_div(heads)).unwrap_or(0);
    let context_length = json.get("max_position_embeddings")?.unwrap_or(defaults.context_length);
    Ok(ModelConfig {
        hidden,
        intermediate: json.get("intermediate_size")?.unwrap_or(defaults.intermediate),
        layers: json.get("num_hidden_layers")?.unwrap_or(defaults.layers),
        heads,
        kv_heads: json.nullable("num_key_value_heads", defaults.kv_heads)?.unwrap_or(heads),
        head_dim,
        vocab: json.get("vocab_size")?.unwrap_or(defaults.vocab),
        context_length,
        norm_epsilon: json.get("rms_norm_eps")?.unwrap_or(1e-6),
        tied_embeddings: json.get("tie_word_embeddings")?.unwrap_or(defaults.tied_embeddings),
        activation: activation(json, defaults.activation)?,
        attention_scale: inverse_root(head_dim as f32),
        embedding_scale: 1.0,
        qkv_bias: false,
        head_norms: false,
        output_norms: false,
        norms_add_one: false,
        window: None,
        rope: rope(json, context_length)?,
    })
}

pub(crate) fn inverse_root(value: f32) -> f32 {
    1.0 / value.sqrt()
}

fn activation(json: &Object, (key, default): (&str, &str)) -> Result<Activation> {
    match json.get::<String>(key)?.as_deref().unwrap_or(default) {
        "silu" | "swish" => Ok(Activation::Silu),
        "gelu_pytorch_tanh" | "gelu_new" => Ok(Activation::GeluTanh),
        name => Err(CheckpointError::unsupported(format!("the activation {name:?}"), "silu, gelu_pytorch_tanh")),
    }
}

/// Refuses a config in which any of `keys` is neither absent, null nor false.
pub(super) fn refuse(json: &Object, keys: &[&str], supported: &str) -> Result<()> {
    let is_set = |key: &&&str| json.fields().get(**key).is_some_and(|value| !value.is_null() && value != false);
    keys.iter().find(is_set).map_or(Ok(()), |key| Err(CheckpointError::unsupported(*key, supported)))
}

/// The window of `tokens` over the layers that `layer_types` names, or without it over those for which `slides` holds.
pub(super) fn window(
    json: &Object,
    config: &ModelConfig,
    tokens: Option<usize>,
    slides: impl Fn(usize) -> bool,
) -> Result<Option<Window>> {
    config.check().map_err(|problem| json.invalid(problem))?;
    let sliding: Vec<bool> = match json.get::<Vec<String>>("layer_types")? {
        Some(types) => types.iter().map(|name| is_sliding(name)).collect::<Result<_>>()?,
        None => (0..config.layers).map(|layer| tokens.is_some() && slides(layer)).collect(),
    };
    if sliding.len() != config.layers {
        return Err(json.invalid(format!("layer_types has {} entries for {} layers", sliding.len(), config.layers)));
    }
    let layers: Vec<u32> = (0..).zip(sliding).filter_map(|(layer, slides)| slides.then_some(layer)).collect();
    match tokens {
        _ if layers.is_empty() => Ok(None),
        None => Err(json.invalid("layer_types has sliding_attention, but there is no sliding_window in use")),
        Some(tokens @ 1..=MAX_WINDOW) => Ok(Some(Window { tokens, layers, rope: config.rope })),
        Some(tokens) => Err(json.invalid(format!("sliding_window is {tokens}, but must be from 1 to {MAX_WINDOW}"))),
    }
}

/// As long as the longest context.
const MAX_WINDOW: usize = 1 << 24;

fn is_sliding(layer_type: &str) -> Result<bool> {
    match layer_type {
        "full_attention" => Ok(false),
        "sliding_attention" => Ok(true),
        other => {
            Err(CheckpointError::unsupported(format!("the layer type {other:?}"), "full_attention, sliding_attention"))
        }
    }
}
