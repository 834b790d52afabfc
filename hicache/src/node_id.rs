//! The id of a node of the prefix tree.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct NodeId(pub u32);

impl NodeId {
    /// There are no more nodes than pages, whose ids have as many bits.
    pub fn at(slot: usize) -> Self {
        Self(slot as u32)
    }

    pub fn slot(self) -> usize {
        self.0 as usize
    }
}
