//! Page ids and layer groups.
//!
//! Layers that keep the same tokens form a group, with a pool and a page table of its own. A model whose layers all
//! attend to the whole context has one group.

use serde::{Deserialize, Serialize};

/// The most layer groups in a model: full attention, and one sliding window.
pub const MAX_GROUPS: usize = 2;

/// One value for each layer group.
pub type PerGroup<T> = arrayvec::ArrayVec<T, MAX_GROUPS>;

/// A page in one group's pool. It is the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[repr(transparent)]
pub struct PageId(pub u32);

impl PageId {
    /// Never given to a sequence. A back end may write padding there.
    pub const SCRATCH: Self = Self(0);

    /// Its position in the arena.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}
