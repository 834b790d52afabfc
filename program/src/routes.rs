//! The cache group that records which experts each token was routed to.

use baton_hicache::Retention;

use crate::{CacheGroup, CacheKind, KvType, Op, Program, Route};

/// A token's row is a multiple of this many bytes, because a GPU moves each half of a row 16 bytes at a time.
const ROW_MULTIPLE: usize = 32;

/// A model's group of [`CacheKind::Routes`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RoutesGroup {
    /// Its index, which is the last.
    pub group: usize,
    /// How many experts a token has in each layer.
    pub top_k: usize,
}

impl RoutesGroup {
    /// Bytes of one token in a tile.
    pub fn token_bytes(self) -> usize {
        (2 * self.top_k).next_multiple_of(ROW_MULTIPLE)
    }

    /// The experts, ascending, of the token in row `row` of a page. `tile` is that page's tile for one layer.
    pub fn experts(self, tile: &[u8], row: usize) -> impl Iterator<Item = u16> {
        tile[row * self.token_bytes()..][..2 * self.top_k].as_chunks().0.iter().map(|&id| u16::from_le_bytes(id))
    }

    /// The group that follows a whole model's `others`. It has no layers yet.
    ///
    /// A trailer names a tile by its layer and its head, so the one head's number is past those of the others.
    pub fn cache_group(self, others: &[CacheGroup]) -> CacheGroup {
        let head = others.iter().map(|group| group.kv_heads.end).max().unwrap_or(0);
        CacheGroup {
            kind: CacheKind::Routes { top_k: self.top_k },
            kv_type: KvType::Bf16,
            layers: Vec::new(),
            kv_heads: head..head + 1,
            query_heads: 1,
            head_dim: self.token_bytes() / 4,
            retention: Retention::Full,
        }
    }
}

impl Program {
    /// The group in which it stores routes, if it does.
    pub fn routes(&self) -> Option<RoutesGroup> {
        let CacheKind::Routes { top_k } = self.caches.last()?.kind else { return None };
        Some(RoutesGroup { group: self.caches.len() - 1, top_k })
    }

    /// Whether a [`Route`] stores the last tile of `layer`, and so is the one to announce it.
    pub fn stores_routes_in(&self, layer: u32) -> bool {
        self.routes().is_some_and(|routes| self.caches[routes.group].layers.contains(&layer))
    }

    /// The layer whose last tiles `op` stores, if any. A back end may announce it once `op` has run.
    pub fn layer_finished_by(&self, op: &Op) -> Option<u32> {
        let layer = match *op {
            Op::Route(Route { store, .. }) => return store.map(|store| store.layer),
            Op::RopeStore { layer, .. } => layer,
            Op::LatentStore(ref store) => store.layer,
            Op::DeltaRule(ref rule) => rule.layer,
            _ => return None,
        };
        (!self.stores_routes_in(layer)).then_some(layer)
    }
}
