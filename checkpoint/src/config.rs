//! A model's shape, and the checks that hold for every family.

use std::path::Path;

use crate::error::{CheckpointError, Result};
use crate::family;
use crate::json::Object;
use crate::rope::Rope;

pub(crate) const CONFIG: &str = "config.json";

/// What `config.json` says about the arithmetic. Every size is positive.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelConfig {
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
    /// The width of one head: even.
    pub head_dim: usize,
    /// Rows of the embedding.
    pub vocab: usize,
    /// The most positions in a sequence.
    pub context_length: usize,
    /// Added to the mean square in RMSNorm.
    pub norm_epsilon: f32,
    /// Whether the embedding is also the output matrix.
    pub tied_embeddings: bool,
    /// What the MLP applies to its gate.
    pub activation: Activation,
    /// Multiplies attention scores.
    pub attention_scale: f32,
    /// Multiplies the embeddings.
    pub embedding_scale: f32,
    /// Whether Q, K and V have biases.
    pub qkv_bias: bool,
    /// Whether each head of Q and of K is normed before RoPE.
    pub head_norms: bool,
    /// Whether the outputs of attention and of the MLP are normed before they join the residual.
    pub output_norms: bool,
    /// Whether a norm multiplies by one plus its weights.
    pub norms_add_one: bool,
    /// The layers that do not see the whole context, if there are any.
    pub window: Option<Window>,
    pub(crate) rope: Rope,
}

/// The function of a gated MLP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Activation {
    Silu,
    GeluTanh,
}

/// Sliding-window attention.
#[derive(Clone, Debug, PartialEq)]
pub struct Window {
    /// A token sees this many tokens, itself included.
    pub tokens: usize,
    /// The layers that have it: at least one, ascending.
    pub layers: Vec<u32>,
    pub(crate) rope: Rope,
}

impl Window {
    /// As [`ModelConfig::rope_frequencies`], for these layers.
    pub fn rope_frequencies(&self, head_dim: usize) -> Vec<f32> {
        self.rope.frequencies(head_dim)
    }
}

impl ModelConfig {
    /// Radians per position for each of a head's `head_dim / 2` pairs, in layers with no window. They have the same bits
    /// on every platform.
    pub fn rope_frequencies(&self) -> Vec<f32> {
        self.rope.frequencies(self.head_dim)
    }

    pub(crate) fn read(folder: &Path) -> Result<ModelConfig> {
        let json = Object::read(&folder.join(CONFIG))?;
        let family = family::of(&json)?;
        if let Some(quantization) = json.object("quantization_config")?.or(json.object("quantization")?) {
            let method = quantization.get::<String>("quant_method")?;
            let what = method.map_or("quantization".into(), |method| format!("{method:?} quantization"));
            return Err(CheckpointError::unsupported(what, "bf16, f16 and f32 weights"));
        }
        let config = (family.read)(&json)?;
        config.check().map_err(|problem| json.invalid(problem))?;
        Ok(config)
    }

    /// The limits are far above any published model. They keep products of sizes from overflowing.
    pub(crate) fn check(&self) -> std::result::Result<(), String> {
        for (key, value, limit) in [
            ("hidden_size", self.hidden, 1 << 17),
            ("intermediate_size", self.intermediate, 1 << 20),
            ("num_hidden_layers", self.layers, 1 << 10),
            ("num_attention_heads", self.heads, 1 << 10),
            ("num_key_value_heads", self.kv_heads, 1 << 10),
            ("head_dim", self.head_dim, 1 << 10),
            ("vocab_size", self.vocab, 1 << 22),
            ("max_position_embeddings", self.context_length, 1 << 24),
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
}
