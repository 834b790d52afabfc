//! Page ids, and values that come one to a cache group.

use serde::{Deserialize, Serialize};

/// The group whose pages the prefix tree is made of. Every model has it, even if no layer is in it.
pub const TREE_GROUP: usize = 0;
/// The most cache groups in a model.
pub const MAX_GROUPS: usize = 4;

/// One value for each cache group.
pub type PerGroup<T> = arrayvec::ArrayVec<T, MAX_GROUPS>;

/// The pages that hold the same tokens, one in each cache group.
pub type Block = PerGroup<PageId>;

/// A page in one group's pool. It is the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[repr(transparent)]
pub struct PageId(pub u32);

impl PageId {
    /// Never given to a sequence. A back end may write padding there. In an independent group it stands for a page that
    /// is not held.
    pub const SCRATCH: Self = Self(0);

    /// The page's position in the arena.
    pub fn index(self) -> usize {
        self.0 as usize
    }

    /// Whether it is any page but [`SCRATCH`](Self::SCRATCH).
    pub fn is_real(self) -> bool {
        self != Self::SCRATCH
    }
}
