//! The indexer of DeepSeek sparse attention (DSA), which selects the tokens that latent attention reads.
//!
//! Every rank runs all of it, so the ranks of a stage select alike without a word between them.

use std::num::NonZeroUsize;

use baton_checkpoint::{CheckpointError, Object};
use baton_hicache::Retention;
use baton_program::{
    BufferId, CacheGroup, CacheKind, CachedKey, Columns, IndexTopK, KvType, MAX_KEY_WIDTH, MAX_POOL, Norm, Op,
    Precision, RotateHeads, Rotation, Stacking, TensorRows, VectorSpec,
};

use super::linear::project_replicated;
use super::moe::size;
use super::norm::RmsNorm;
use crate::Result;
use crate::builder::{Builder, Layer};
use crate::config::Config;

/// The epsilon of the keys' layer norm, which no config gives.
const EPSILON: f32 = 1e-6;

/// A model's indexers.
pub(crate) struct Indexer {
    heads: usize,
    head_dim: usize,
    /// Tokens that share a key.
    pool: usize,
    /// How many keys are selected.
    top_k: usize,
    /// It rotates the first values of a query or a key.
    rope: Option<baton_program::Rope>,
    /// For each layer, whether it has no indexer and reuses the last selection.
    is_shared: Vec<bool>,
}

impl Indexer {
    /// `heads` and `pool` are the defaults of `index_n_heads` and `index_kpool`. `query_rank` is attention's.
    pub fn read(
        json: &Object,
        config: &Config,
        [heads, pool]: [usize; 2],
        query_rank: Option<usize>,
        rope: Option<baton_program::Rope>,
    ) -> Result<Self> {
        let head_dim = size(json, &["index_head_dim"], 128, 1..MAX_KEY_WIDTH / 2)?;
        let (pool, rotated) =
            (size(json, &["index_kpool"], pool, 1..MAX_POOL)?, rope.as_ref().map_or(0, |rope| rope.width()));
        if query_rank.is_none() {
            return Err(json.invalid("q_lora_rank is null, but an indexer needs one"));
        } else if !head_dim.is_multiple_of(4) || head_dim < rotated {
            return Err(json.invalid(format!(
                "index_head_dim is {head_dim}, but must be a multiple of 4, and at least {rotated}"
            )));
        } else if pool > 1 && json.get("index_kpool_always_select_tail")? == Some(false) {
            return Err(CheckpointError::unsupported(
                "index_kpool_always_select_tail: false",
                "attending to an unfinished pool",
            ));
        }
        Ok(Self {
            heads: size(json, &["index_n_heads"], heads, 1..1 << 10)?,
            head_dim,
            pool,
            top_k: size(json, &["index_topk"], 2048, pool..1 << 16)? / pool,
            rope: rope.filter(|_| rotated > 0),
            is_shared: shared_layers(json, config.layers)?,
        })
    }

    /// Takes the last selection from the pipeline stage before, if this one starts by reusing it. It follows `Residual::embed`.
    pub fn receive(&self, model: &mut Builder) {
        if self.is_shared[model.split.layers(model.config.layers).start as usize] {
            let output = self.selection(model);
            model.push(Op::Receive { output });
        }
    }

    /// The other side of [`receive`](Self::receive). It follows `Residual::sample`.
    pub fn send(&self, model: &mut Builder) {
        if self.is_shared.get(model.split.layers(model.config.layers).end as usize) == Some(&true) {
            let input = self.selection(model);
            model.push(Op::Send { input });
        }
    }

    /// An MTP layer always does.
    pub fn selects_in(&self, layer: usize) -> bool {
        self.is_shared.get(layer) != Some(&true)
    }

    /// The buffer of the selected positions.
    pub(super) fn selection(&self, model: &mut Builder) -> BufferId {
        model.buffer("selection", Precision::Full, Columns::replicated(IndexTopK::width(self.top_k, self.pool)))
    }

    /// What it needs of a layer's input: the key, any pooling gates, and each head's weight.
    pub(super) fn projections(&self, module: &Layer) -> Vec<TensorRows> {
        let whole = |name: &str, rows| TensorRows::new(module.name(&format!("indexer.{name}")), rows, 0..rows);
        let gates = (self.pool > 1).then(|| whole("index_kpool_compress_gate", self.head_dim));
        let parts = [Some(whole("wk.weight", self.head_dim)), gates, Some(whole("weights_proj.weight", self.heads))];
        parts.into_iter().flatten().map(TensorRows::sensitive).collect()
    }

    /// Puts the layer in the indexer's cache group. The [`projections`](Self::projections) start at column `first`.
    pub(super) fn key(&self, model: &mut Builder, module: &Layer, first: usize) -> CachedKey {
        let (&Self { heads, head_dim, pool, .. }, module) = (self, module.module("indexer"));
        // The layer's latent is head 0.
        let (kind, kv_heads, retention) = (CacheKind::IndexKeys { pool }, 1..2, Retention::Full);
        let cache = CacheGroup {
            kind,
            kv_type: KvType::Bf16,
            layers: Vec::new(),
            kv_heads,
            query_heads: heads,
            head_dim: self.width() / 2,
            retention,
        };
        let whole = |name| TensorRows::new(module.name(name), head_dim, 0..head_dim);
        let of_token = |index| TensorRows {
            stacking: Some(Stacking { index, count: pool, transposed: None }),
            ..whole("index_kpool_compress_ape")
        };
        let plain = |parts| VectorSpec { parts, adds_one: false, scale: 1.0 };
        CachedKey {
            group: model.cache(&module, cache),
            first,
            norm: Norm { epsilon: EPSILON, ..RmsNorm::new(module.name("k_norm")).load(model, head_dim) },
            bias: Some(model.vector(plain(vec![whole("k_norm.bias")]))),
            rotation: self.rope.clone().map(|rope| Rotation { rope: model.rope(rope), first: 0 }),
            pool_bias: (pool > 1).then(|| model.vector(plain((0..pool).map(of_token).collect()))),
        }
    }

    /// Adds the operations that make its queries from `input`, and returns the one that selects, which it does not add.
    /// `projected` is what `key` is stored from.
    pub(super) fn top_k(
        &self,
        model: &mut Builder,
        module: &Layer,
        input: BufferId,
        projected: BufferId,
        key: &CachedKey,
    ) -> IndexTopK {
        let (&Self { heads, top_k, .. }, rows) = (self, self.heads * self.head_dim);
        let part = TensorRows::new(module.name("indexer.wq_b.weight"), rows, 0..rows);
        let queries = project_replicated(model, input, vec![part], "index_queries");
        if let Some(rotation) = key.rotation {
            model.push(Op::RotateHeads(RotateHeads { buffer: queries, heads, rotation }));
        }
        let (first_weight, layer, output) = (key.first + self.width(), module.number as u32, self.selection(model));
        IndexTopK { queries, weights: projected, first_weight, group: key.group, layer, top_k, output }
    }

    /// The values that it keeps for a token.
    fn width(&self) -> usize {
        if self.pool > 1 { 2 * self.head_dim } else { self.head_dim }
    }
}

/// Configs say which layers reuse a selection with a list, a pattern of letters, or a period.
fn shared_layers(json: &Object, layers: usize) -> Result<Vec<bool>> {
    let is_shared = |name: &String| match name.as_str() {
        "full" | "F" => Ok(false),
        "shared" | "S" => Ok(true),
        other => Err(CheckpointError::unsupported(format!("the indexer type {other:?}"), "full, shared")),
    };
    let pattern = match json.fields().get("index_topk_pattern").and_then(|pattern| pattern.as_str()) {
        Some(letters) => Some(letters.chars().map(String::from).collect()),
        None => json.get("index_topk_pattern")?,
    };
    let shared: Vec<bool> = match json.get::<Vec<String>>("indexer_types")?.or(pattern) {
        Some(types) => types.iter().map(is_shared).collect::<Result<_>>()?,
        None => {
            let period = json.get("index_topk_freq")?.map_or(1, NonZeroUsize::get);
            let offset = json.get("index_skip_topk_offset")?.unwrap_or(2);
            (0..layers).map(|layer| !(layer + 1).saturating_sub(offset).is_multiple_of(period)).collect()
        }
    };
    if shared.len() != layers {
        Err(json.invalid(format!("it has {} indexer types for {layers} layers", shared.len())))
    } else if shared[0] {
        Err(json.invalid("the first layer has no indexer, and no earlier selection to reuse"))
    } else {
        Ok(shared)
    }
}
