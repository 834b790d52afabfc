//! The keys of `config.json` that the families share.

use baton_checkpoint::{CheckpointError, Object};
use baton_hicache::Retention;
use baton_program::Activation;

use crate::Result;

/// The longest context, and so the longest sliding window.
const MAX_POSITIONS: usize = 1 << 24;

/// The sizes that every family has. Each is positive.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Config {
    /// The width of the residual stream.
    pub hidden: usize,
    /// The width inside the MLP.
    pub intermediate: usize,
    /// Decoder layers.
    pub layers: usize,
    /// Query heads: a multiple of `kv_heads`.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// The width of one head, which is even.
    pub head_dim: usize,
    /// Rows of the embedding.
    pub vocab: usize,
    /// The most positions in a sequence.
    pub context_length: usize,
    /// Added to the mean square in an RMS norm.
    pub norm_epsilon: f32,
    /// Whether the embedding is also the output matrix.
    pub tied_embeddings: bool,
    /// Whether one tensor holds all the experts of a layer, as transformers can save them. Only the tensors' names say so.
    pub has_fused_experts: bool,
    /// What the MLP applies to its gate.
    pub activation: Activation,
}

/// The values of absent keys, which are those of the family's config class in transformers.
#[derive(Debug)]
pub(crate) struct Defaults {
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
    /// The key that has the context length. `max_position_embeddings` stands in for it.
    pub context_key: &'static str,
    pub norm_epsilon: f32,
    pub tied_embeddings: bool,
    /// The key that names the activation, and its default.
    pub activation: (&'static str, &'static str),
}

impl Config {
    pub(crate) fn read(json: &Object, defaults: &Defaults) -> Result<Self> {
        refuse_false(json, &["is_causal"], "causal attention")?;
        let hidden = json.get("hidden_size")?.unwrap_or(defaults.hidden);
        let heads = json.get("num_attention_heads")?.unwrap_or(defaults.heads);
        // With latent attention it is the size of the RoPE key, which a model may lack.
        let head_dim =
            json.get("head_dim")?.filter(|&size: &usize| size > 0 || !json.fields().contains_key("kv_lora_rank"));
        let context_length = json.get(defaults.context_key)?.or(json.get("max_position_embeddings")?);
        let config = Self {
            hidden,
            intermediate: json.get("intermediate_size")?.unwrap_or(defaults.intermediate),
            layers: json.get("num_hidden_layers")?.unwrap_or(defaults.layers),
            heads,
            kv_heads: json.nullable("num_key_value_heads", defaults.kv_heads)?.unwrap_or(heads),
            head_dim: head_dim.or(defaults.head_dim).or(hidden.checked_div(heads)).unwrap_or(0),
            vocab: json.get("vocab_size")?.unwrap_or(defaults.vocab),
            context_length: context_length.unwrap_or(defaults.context_length),
            norm_epsilon: json.get("rms_norm_eps")?.unwrap_or(defaults.norm_epsilon),
            tied_embeddings: json.get("tie_word_embeddings")?.unwrap_or(defaults.tied_embeddings),
            has_fused_experts: false,
            activation: activation(json, defaults.activation)?,
        };
        config.check().map_err(|problem| json.invalid(problem)).map(|()| config)
    }

    /// The limits are far above any published model. They keep products of sizes from overflowing.
    fn check(&self) -> std::result::Result<(), String> {
        for (key, value, limit) in [
            ("hidden_size", self.hidden, 1 << 17),
            ("intermediate_size", self.intermediate, 1 << 20),
            ("num_hidden_layers", self.layers, 1 << 10),
            ("num_attention_heads", self.heads, 1 << 10),
            ("num_key_value_heads", self.kv_heads, 1 << 10),
            ("head_dim", self.head_dim, 1 << 10),
            ("vocab_size", self.vocab, 1 << 22),
            ("max_position_embeddings", self.context_length, MAX_POSITIONS),
        ] {
            if !(1..=limit).contains(&value) {
                return Err(format!("{key} is {value}, but must be from 1 to {limit}"));
            }
        }
        let Self { heads, kv_heads, head_dim, norm_epsilon, .. } = *self;
        if !heads.is_multiple_of(kv_heads) {
            Err(format!("num_attention_heads ({heads}) is not a multiple of num_key_value_heads ({kv_heads})"))
        } else if !head_dim.is_multiple_of(2) {
            Err(format!("head_dim is {head_dim}, but rotary embeddings need an even number"))
        } else if !(norm_epsilon > 0.0 && norm_epsilon < 1.0) {
            Err(format!("rms_norm_eps is {norm_epsilon}, but must be between 0 and 1"))
        } else {
            Ok(())
        }
    }

    /// What each layer keeps. The layers that `layer_types` calls sliding have a window of `window` tokens. If that key is
    /// absent, those for which `slides` holds have it.
    pub(crate) fn retentions(
        &self,
        json: &Object,
        window: Option<usize>,
        slides: impl Fn(usize) -> bool,
    ) -> Result<Vec<Retention>> {
        let sliding: Vec<bool> = match json.get::<Vec<String>>("layer_types")? {
            Some(types) => types.iter().map(|name| is_sliding(name)).collect::<Result<_>>()?,
            None => (0..self.layers).map(|layer| window.is_some() && slides(layer)).collect(),
        };
        if sliding.len() != self.layers {
            return Err(json.invalid(format!("layer_types has {} entries for {} layers", sliding.len(), self.layers)));
        }
        let retention = |slides: bool| match window {
            _ if !slides => Ok(Retention::Full),
            None => Err(json.invalid("layer_types has sliding_attention, but there is no sliding_window in use")),
            Some(tokens @ 1..=MAX_POSITIONS) => Ok(Retention::Window(tokens)),
            Some(tokens) => {
                Err(json.invalid(format!("sliding_window is {tokens}, but must be from 1 to {MAX_POSITIONS}")))
            }
        };
        sliding.into_iter().map(retention).collect()
    }

    /// For a family with no sliding windows: refuses any `layer_types` but full attention.
    pub(crate) fn refuse_windows(&self, json: &Object) -> Result<()> {
        self.retentions(json, None, |_| false).map(drop)
    }
}

/// Refuses a config in which any of `keys` is neither absent, null nor false.
pub(crate) fn refuse(json: &Object, keys: &[&str], supported: &str) -> Result<()> {
    let is_set = |key: &&&str| json.fields().get(**key).is_some_and(|value| !value.is_null() && value != false);
    keys.iter().find(is_set).map_or(Ok(()), |key| Err(CheckpointError::unsupported(*key, supported)))
}

/// Refuses a config in which any of `keys` is false.
pub(crate) fn refuse_false(json: &Object, keys: &[&str], supported: &str) -> Result<()> {
    keys.iter().try_for_each(|key| match json.get(key)? {
        Some(false) => Err(CheckpointError::unsupported(format!("{key}: false"), supported)),
        Some(true) | None => Ok(()),
    })
}

fn activation(json: &Object, (key, default): (&str, &str)) -> Result<Activation> {
    match json.get::<String>(key)?.as_deref().unwrap_or(default) {
        "silu" | "swish" => Ok(Activation::Silu),
        "gelu_pytorch_tanh" | "gelu_new" => Ok(Activation::GeluTanh),
        name => Err(CheckpointError::unsupported(format!("the activation {name:?}"), "silu, gelu_pytorch_tanh")),
    }
}

fn is_sliding(layer_type: &str) -> Result<bool> {
    match layer_type {
        "full_attention" => Ok(false),
        "sliding_attention" => Ok(true),
        other => {
            Err(CheckpointError::unsupported(format!("the layer type {other:?}"), "full_attention, sliding_attention"))
        }
    }
}
