//! A cache group, with the size of its arena.

use baton_hicache::Layout;
use baton_program::{CacheGroup, CacheKind};

/// What the kernels that read and write its pages are compiled for and launched with.
#[derive(Clone)]
pub(super) struct KvGroup {
    pub kind: CacheKind,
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
        Self { kind: group.kind, layout: group.spec(page_tokens).layout, pages, query_heads, visible_tokens }
    }

    pub fn holds_kv(&self) -> bool {
        self.kind == CacheKind::KeysAndValues
    }

    /// Groups for which this is the same can share their kernels.
    pub fn shape(&self) -> (CacheKind, usize, usize, usize) {
        (self.kind, self.query_heads, self.layout.heads.len(), self.layout.head_dim)
    }

    pub fn defines(&self) -> Vec<(&'static str, usize)> {
        vec![
            ("HEAD_DIM", self.layout.head_dim),
            ("HEADS", self.query_heads),
            ("KV_HEADS", self.layout.heads.len()),
            ("PAGE_TOKENS", self.layout.page_tokens),
            ("TILE_BYTES", self.layout.tile_bytes()),
        ]
    }
}

/// The first of `groups` that has each shape.
pub(super) fn distinct(groups: &[KvGroup]) -> impl Iterator<Item = &KvGroup> {
    let is_first =
        move |&(index, group): &(usize, &KvGroup)| groups[..index].iter().all(|it| it.shape() != group.shape());
    groups.iter().enumerate().filter(is_first).map(|(_, group)| group)
}
