//! The operations of multi-head latent attention (MLA) in its absorbed form, and of the indexer that makes it sparse (DSA).

use crate::{BufferId, CacheGroup, CacheKind, MatrixId, Norm, RopeId, VectorId};

/// A latent's rank is a multiple of this.
pub const RANK_MULTIPLE: usize = 32;
/// The most values that a latent group, or an indexer's, keeps for a token.
pub const MAX_KEY_WIDTH: usize = 1024;
/// The most tokens that share one of an indexer's keys.
pub const MAX_POOL: usize = 64;

/// What a latent group, or an indexer's, keeps for each token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeyShape {
    /// All its values.
    pub width: usize,
    /// The first so many are normed: a latent, or an indexer's key. The rest are a latent's RoPE key, or pooling gates.
    pub normed: usize,
    /// Tokens that share one key. It is 1 unless an indexer pools its keys.
    pub pool: usize,
}

impl CacheGroup {
    /// What it keeps for each token, if it holds latents or an indexer's keys.
    pub fn key_shape(&self) -> Option<KeyShape> {
        let width = 2 * self.head_dim;
        match self.kind {
            CacheKind::Latent { rank } => Some(KeyShape { width, normed: rank, pool: 1 }),
            CacheKind::IndexKeys { pool } => Some(KeyShape { width, normed: width / pool.clamp(1, 2), pool }),
            _ => None,
        }
    }
}

/// RoPE on some neighbouring values of a head or a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rotation {
    /// It rotates two values for each of its frequencies.
    pub rope: RopeId,
    /// The first of those values.
    pub first: usize,
}

/// Applies `rotation` to each head of `buffer`, in place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the type's text names them")]
pub struct RotateHeads {
    pub buffer: BufferId,
    pub heads: usize,
    pub rotation: Rotation,
}

/// Multiplies each of this rank's heads by a matrix of its own. A head's inputs are the first of its columns in `input`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the type's text names them")]
pub struct HeadLinear {
    pub input: BufferId,
    /// The first head's matrix. Those of the other heads have the next ids, and the same shape.
    pub first: MatrixId,
    pub heads: usize,
    pub output: BufferId,
}

/// How some columns of a row become what a cache group keeps for the token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CachedKey {
    /// Its [`KeyShape`] says how many columns there are.
    pub group: usize,
    /// The first of the columns.
    pub first: usize,
    /// Applied first.
    pub norm: Norm,
    /// Makes the norm a layer norm: the mean is subtracted before it, and this is added after it.
    pub bias: Option<VectorId>,
    /// Applied after the norm.
    pub rotation: Option<Rotation>,
    /// `[pool][normed]`, in a group that pools its keys. The key of a pool's last token is replaced by a mix of all the
    /// pool's keys. Each value is mixed by the softmax, over the pool, of its gates plus this bias.
    pub pool_bias: Option<VectorId>,
}

/// Stores everything that the model's layer `layer` keeps of a row of `input`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "the type's text names them")]
pub struct LatentStore {
    pub input: BufferId,
    pub layer: u32,
    pub latent: CachedKey,
    /// The indexer's key, if the layer has an indexer.
    pub index: Option<CachedKey>,
}

impl LatentStore {
    /// The latent, and then any indexer's key.
    pub fn keys(&self) -> impl Iterator<Item = CachedKey> + use<> {
        [self.latent].into_iter().chain(self.index)
    }
}

/// Selects the tokens that a row attends to. A key's score is the sum, over the indexer's heads, of the head's weight
/// times the ReLU of its query times the key. Every rank selects for itself, with all the heads.
///
/// The tokens of the best `top_k` finished pools are selected, and those of an unfinished pool. Ties go to the lowest
/// position. A row of `output` is the number of tokens, and then their positions in ascending order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the type's text names them")]
pub struct IndexTopK {
    pub queries: BufferId,
    /// It has each head's weight, from column `first_weight` on.
    pub weights: BufferId,
    pub first_weight: usize,
    pub group: usize,
    pub layer: u32,
    pub top_k: usize,
    pub output: BufferId,
}

impl IndexTopK {
    /// The width of an output that suits every back end.
    pub fn width(top_k: usize, pool: usize) -> usize {
        ((top_k + 1) * pool).next_multiple_of(8)
    }
}

/// Causal attention over the latents of `layer`, with the scores times `scale`. `output` is each head's mix of latents.
///
/// A head's query is its columns of `absorbed`, which meet the latent, and then the last of its columns of `queries`,
/// which meet the RoPE key.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(missing_docs, reason = "the type's text names them")]
pub struct LatentAttend {
    pub absorbed: BufferId,
    pub queries: BufferId,
    pub group: usize,
    pub layer: u32,
    pub scale: f32,
    /// The output of an [`IndexTopK`]. Without one, a row attends to every token so far.
    pub selection: Option<BufferId>,
    pub output: BufferId,
}
