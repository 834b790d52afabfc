//! What a model keeps of its tokens: a list of cache groups.

use serde::{Deserialize, Serialize};

use crate::Layout;

/// One cache group: layers that keep the same tokens, in a pool and a page table of their own.
///
/// A model's first group has [`Retention::Full`], even if no layer is in it, because the prefix tree is made of its pages.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CacheSpec {
    /// The layers, heads and bytes of a page.
    pub layout: Layout,
    /// Which of a sequence's pages are still needed.
    pub retention: Retention,
}

/// Which earlier tokens a group's layers read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Retention {
    /// The whole context.
    Full,
    /// The last so many tokens, the current one included.
    Window(usize),
}

impl Retention {
    /// The most tokens that one token attends to, itself included. Attention kernels mask the rest.
    pub fn visible_tokens(self) -> usize {
        match self {
            Self::Full => usize::MAX,
            Self::Window(tokens) => tokens,
        }
    }
}
