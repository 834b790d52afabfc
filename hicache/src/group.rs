//! Page ids and layer groups.
//!
//! Layers that keep the same tokens form a group, with a pool and a page table of its own. Every model has the group
//! [`FULL`], even if no layer is in it, because the prefix tree is made of its pages.

use serde::{Deserialize, Serialize};

/// The group of the layers that attend to the whole context.
pub const FULL: usize = 0;
/// The group of the layers that attend to a sliding window, in a model that has any.
pub const WINDOW: usize = 1;
/// The most layer groups in a model.
pub const MAX_GROUPS: usize = 2;

/// One value for each layer group.
pub type PerGroup<T> = arrayvec::ArrayVec<T, MAX_GROUPS>;

/// The pages that hold the same tokens, one in each layer group.
pub type Block = PerGroup<PageId>;

/// A page in one group's pool. It is the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[repr(transparent)]
pub struct PageId(pub u32);

impl PageId {
    /// Never given to a sequence. A back end may write padding there. In the group [`WINDOW`] it stands for a page that
    /// is not held.
    pub const SCRATCH: Self = Self(0);

    /// Its position in the arena.
    pub fn index(self) -> usize {
        self.0 as usize
    }

    /// Whether it is any page but [`SCRATCH`](Self::SCRATCH).
    pub fn is_real(self) -> bool {
        self != Self::SCRATCH
    }
}
