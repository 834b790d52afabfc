//! The KV cache as a program uses it.

use std::ops::Range;

use baton_hicache::{CacheSpec, Layout, Retention};

use crate::{KvType, RecurrentState, Split};

/// What a cache group's tiles hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheKind {
    /// A key and a value for each token.
    KeysAndValues,
    /// A latent of `rank` values and then a RoPE key, for each token: `2 * head_dim` values in all. It has one head.
    #[allow(missing_docs, reason = "the variant's text names it")]
    Latent { rank: usize },
    /// A sparse indexer's key for each token, in one head of `2 * head_dim` values. If `pool` tokens share a key, half of
    /// those values are the token's pooling gates.
    #[allow(missing_docs, reason = "the variant's text names it")]
    IndexKeys { pool: usize },
    /// The state of a recurrent layer. The heads of its group are the value heads.
    Recurrent(RecurrentState),
    /// The `top_k` experts of each token, in one head. Rows follow each other, and each has the ids in ascending order as
    /// little-endian u16, and then zeros up to `4 * head_dim` bytes.
    #[allow(missing_docs, reason = "the variant's text names it")]
    Routes { top_k: usize },
}

/// One rank's part of a cache group: attention layers that have the same kind and heads, and keep the same tokens.
///
/// Every rank of a model has the same groups in the same order. A rank may have no layers in one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CacheGroup {
    /// What its tiles hold.
    pub kind: CacheKind,
    /// How they hold it. Only keys and values, and latents, can have another type than the default.
    pub kv_type: KvType,
    /// This rank's layers, by their numbers in the whole model, ascending.
    pub layers: Vec<u32>,
    /// This rank's KV heads, by their numbers in the whole model. Several ranks may hold the same one.
    pub kv_heads: Range<u32>,
    /// How many query heads this rank has. Its query head `i` reads its KV head `i / group_size`.
    pub query_heads: usize,
    /// Values in a head.
    pub head_dim: usize,
    /// Which earlier tokens its layers read.
    pub retention: Retention,
}

impl CacheGroup {
    /// The heads that the rank `split` has of this group, which is the whole model's. It has no layers yet.
    pub fn of_rank(&self, split: Split) -> Self {
        // Every rank has all of an indexer's heads, and routes every token.
        let is_replicated = matches!(self.kind, CacheKind::IndexKeys { .. } | CacheKind::Routes { .. });
        let split = if is_replicated { Split::WHOLE } else { split };
        let (first, count) = (self.kv_heads.start, self.kv_heads.len());
        let (own, query_heads) = (split.kv_heads(count), split.heads(self.query_heads, count).len());
        Self { layers: Vec::new(), kv_heads: first + own.start as u32..first + own.end as u32, query_heads, ..*self }
    }

    /// Query heads for each KV head.
    pub fn group_size(&self) -> usize {
        self.query_heads / self.kv_heads.len()
    }

    /// Values in a row of this rank's Q, K and V.
    pub fn qkv_width(&self) -> usize {
        (self.query_heads + 2 * self.kv_heads.len()) * self.head_dim
    }

    /// Bytes of one token in a tile, unless the group is recurrent.
    pub fn token_bytes(&self) -> usize {
        match self.kind {
            CacheKind::KeysAndValues => 2 * self.kv_type.row_bytes(self.head_dim),
            _ => self.kv_type.row_bytes(2 * self.head_dim),
        }
    }

    /// What the cache needs to know of the group, if a page holds `page_tokens` tokens.
    pub fn spec(&self, page_tokens: usize) -> CacheSpec {
        let (layers, heads) = (self.layers.clone(), self.kv_heads.clone());
        // A state takes as many bytes in any page. It is padded, because a GPU moves a row's K or V 16 bytes at a time.
        let head_dim = match self.kind {
            CacheKind::Recurrent(state) => state.bytes().div_ceil(4 * page_tokens.max(1)).next_multiple_of(8),
            _ => self.token_bytes().div_ceil(4),
        };
        CacheSpec { layout: Layout { page_tokens, head_dim, layers, heads }, retention: self.retention }
    }
}
