//! A cache group, with the size of its arena.

use baton_hicache::Layout;
use baton_program::{CacheGroup, CacheKind, KvType, SCALE_BLOCK};

/// What the kernels that read and write its pages are compiled for and launched with.
#[derive(Clone)]
pub(super) struct KvGroup {
    pub kind: CacheKind,
    pub kv_type: KvType,
    /// As in [`CacheGroup`]. That of the layout is only a size.
    pub head_dim: usize,
    pub layout: Layout,
    /// Pages in its arena, the scratch page included.
    pub pages: usize,
    /// This rank's query heads.
    pub query_heads: usize,
    /// The most tokens that one token attends to.
    pub visible_tokens: usize,
}

impl KvGroup {
    pub fn new(group: &CacheGroup, page_tokens: usize, pages: usize) -> Self {
        let (query_heads, visible_tokens) = (group.query_heads, group.retention.visible_tokens());
        Self {
            kind: group.kind,
            kv_type: group.kv_type,
            head_dim: group.head_dim,
            layout: group.spec(page_tokens).layout,
            pages,
            query_heads,
            visible_tokens,
        }
    }

    pub fn holds_kv(&self) -> bool {
        self.kind == CacheKind::KeysAndValues
    }

    /// Groups for which this is the same can share their kernels.
    pub fn shape(&self) -> (CacheKind, KvType, usize, usize, usize) {
        (self.kind, self.kv_type, self.query_heads, self.layout.heads.len(), self.head_dim)
    }

    pub fn token_bytes(&self) -> TokenBytes {
        let scales = match self.kv_type {
            // Routes have no K and V. Whole tokens follow each other, as scales do.
            _ if matches!(self.kind, CacheKind::Routes { .. }) => {
                return TokenBytes { row: 0, scales: self.layout.body_bytes() / self.layout.page_tokens };
            }
            KvType::Bf16 => return TokenBytes::unscaled(&self.layout),
            _ if self.holds_kv() => 2 * self.head_dim.div_ceil(SCALE_BLOCK),
            _ => (2 * self.head_dim).div_ceil(SCALE_BLOCK),
        };
        TokenBytes { row: self.head_dim, scales }
    }

    pub fn defines(&self) -> Vec<(&'static str, usize)> {
        vec![
            type_define(self.kv_type),
            ("HEAD_DIM", self.head_dim),
            ("HEADS", self.query_heads),
            ("KV_HEADS", self.layout.heads.len()),
            ("PAGE_TOKENS", self.layout.page_tokens),
            ("TILE_BYTES", self.layout.tile_bytes()),
        ]
    }
}

/// What a token takes in a tile: a `row` in K, as much in V, and then its `scales`.
#[derive(Clone, Copy)]
pub(super) struct TokenBytes {
    pub row: usize,
    pub scales: usize,
}

impl TokenBytes {
    pub fn unscaled(layout: &Layout) -> Self {
        Self { row: 2 * layout.head_dim, scales: 0 }
    }
}

/// What kv_codes.cuh is compiled with.
pub(super) fn type_define(kv_type: KvType) -> (&'static str, usize) {
    let number = match kv_type {
        KvType::Bf16 => 0,
        KvType::Int8 => 1,
        KvType::Fp8E4m3 => 2,
    };
    ("KV_TYPE", number)
}

/// The first of `groups` that has each shape.
pub(super) fn distinct(groups: &[KvGroup]) -> impl Iterator<Item = &KvGroup> {
    let is_first =
        move |&(index, group): &(usize, &KvGroup)| groups[..index].iter().all(|it| it.shape() != group.shape());
    groups.iter().enumerate().filter(is_first).map(|(_, group)| group)
}
