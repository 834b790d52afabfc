//! Writes the `config.json` that a file's metadata stands for.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::header::Header;
use crate::error::{CheckpointError, Result};

pub(super) const EMBEDDING: &str = "token_embd.weight";
const MAX_LAYERS: usize = 1 << 10;
/// The product of three sizes does not overflow.
const MAX_SIZE: usize = 1 << 20;

/// Keys that change the answer, and that no family computes.
const REFUSED: [&str; 6] = [
    "attention.clamp_kqv",
    "attention.max_alibi_bias",
    "attention.temperature_scale",
    "attn_logit_softcapping",
    "rope.scale_linear",
    "rope.scaling.attn_factor",
];

/// A config in the making. The file's keys are named without their first part, which is the architecture.
pub(super) struct Settings<'a> {
    header: &'a Header,
    architecture: &'static str,
    /// Those for multi-token prediction are left out.
    pub layers: usize,
    pub heads: usize,
    pub head_dim: usize,
    /// The values of `rope_freqs.weight`, which divide the RoPE's frequencies.
    pub rope_divisors: Option<&'a [f32]>,
    pub config: Map<String, Value>,
}

impl<'a> Settings<'a> {
    /// The settings that every family has.
    pub fn new(header: &'a Header, architecture: &'static str, rope_divisors: Option<&'a [f32]>) -> Result<Self> {
        let mut own =
            Self { header, architecture, layers: 0, heads: 0, head_dim: 0, rope_divisors, config: Map::new() };
        own.refuse_variants()?;
        own.layers = own.size("block_count")?.saturating_sub(own.get("nextn_predict_layers")?.unwrap_or(0));
        if !(1..=MAX_LAYERS).contains(&own.layers) {
            return Err(own.invalid(format!("it has {} layers, but must have from 1 to {MAX_LAYERS}", own.layers)));
        }
        let (hidden, heads) = (own.size("embedding_length")?, own.size("attention.head_count")?);
        (own.heads, own.head_dim) = (heads, own.size_or("attention.key_length", (hidden / heads).max(1))?);
        let first = |key| Ok::<_, CheckpointError>(own.by_layer::<usize>(key)?.map(|sizes| sizes[0]));
        own.set(json!({
            "num_hidden_layers": own.layers,
            "hidden_size": hidden,
            "intermediate_size": first("feed_forward_length")?.filter(|&size| size > 0),
            "num_attention_heads": heads,
            "num_key_value_heads": first("attention.head_count_kv")?.unwrap_or(heads),
            "head_dim": own.head_dim,
            "vocab_size": header.tensors.get(EMBEDDING).map(|embedding| embedding.shape[0]),
            "tie_word_embeddings": !own.has("output.weight"),
            "max_position_embeddings": own.require::<usize>("context_length")?,
            "rms_norm_eps": own.require::<f64>("attention.layer_norm_rms_epsilon")?,
            "is_causal": own.get::<bool>("attention.causal")?,
        }));
        Ok(own)
    }

    fn refuse_variants(&self) -> Result<()> {
        let mut refused = self.header.metadata.keys().find(|key| key.contains("hadamard")).map(str::to_owned);
        for key in REFUSED {
            if self.get::<f64>(key)?.is_some_and(|value| value != 0.0 && (value != 1.0 || !key.starts_with("rope"))) {
                refused = Some(self.key(key));
            }
        }
        refused.map_or(Ok(()), |key| Err(CheckpointError::unsupported(format!("{key:?}"), "models without it")))
    }

    fn key(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.header.metadata.get(&self.key(key))
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.header.metadata.require(&self.key(key))
    }

    /// A positive number that is safe to compute with.
    pub fn size(&self, key: &str) -> Result<usize> {
        match self.require(key)? {
            size @ 1..=MAX_SIZE => Ok(size),
            size => Err(self.invalid(format!("{} is {size}, but must be from 1 to {MAX_SIZE}", self.key(key)))),
        }
    }

    pub fn size_or(&self, key: &str, absent: usize) -> Result<usize> {
        if self.get::<Value>(key)?.is_some() { self.size(key) } else { Ok(absent) }
    }

    /// A value for each layer, from one for all or from a list.
    pub fn by_layer<T: DeserializeOwned + Clone>(&self, key: &str) -> Result<Option<Vec<T>>> {
        let Some(value) = self.get::<Value>(key)? else { return Ok(None) };
        let mut values: Vec<T> =
            if value.is_array() { self.require(key)? } else { vec![self.require(key)?; self.layers] };
        if values.len() < self.layers {
            return Err(self.invalid(format!(
                "{} has {} items for {} layers",
                self.key(key),
                values.len(),
                self.layers
            )));
        }
        values.truncate(self.layers);
        Ok(Some(values))
    }

    /// For each layer, the first of `names` if `key` is true there, and otherwise the second.
    pub fn named_layers(&self, key: &str, [yes, no]: [&'static str; 2]) -> Result<Option<Vec<&'static str>>> {
        Ok(self.by_layer(key)?.map(|flags| flags.into_iter().map(|flag| if flag { yes } else { no }).collect()))
    }

    /// Whether the file has this tensor.
    pub fn has(&self, tensor: &str) -> bool {
        self.header.tensors.contains_key(tensor)
    }

    /// Whether any layer has this tensor.
    pub fn has_in_layers(&self, tensor: &str) -> bool {
        (0..self.layers).any(|layer| self.has(&format!("blk.{layer}.{tensor}")))
    }

    /// Adds the keys of the object `values` to the config.
    pub fn set(&mut self, values: Value) {
        let Value::Object(values) = values else { unreachable!("settings are objects") };
        self.config.extend(values);
    }

    /// Gives each of the config's keys the value of one of the file's, which it must have.
    pub fn copy(&mut self, keys: &[(&str, &str)]) -> Result<()> {
        for &(to, from) in keys {
            self.config.insert(to.to_owned(), self.require(from)?);
        }
        Ok(())
    }

    /// The same, with null for a key that the file lacks.
    pub fn copy_optional(&mut self, keys: &[(&str, &str)]) -> Result<()> {
        for &(to, from) in keys {
            self.config.insert(to.to_owned(), self.get(from)?.unwrap_or_default());
        }
        Ok(())
    }

    pub fn invalid(&self, problem: impl ToString) -> CheckpointError {
        self.header.metadata.invalid(problem)
    }
}
