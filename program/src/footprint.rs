//! The memory that a program's weights and cache take, known before anything is loaded.

use std::collections::HashMap;

use baton_hicache::CacheGroups;

use crate::{MatrixSpec, Program, VectorSpec};

impl Program {
    /// The values in all the tensors that it reads. A tensor that it reads twice, such as a tied embedding, counts once.
    pub fn parameters(&self) -> usize {
        let sizes: HashMap<_, usize> = self.tensors().map(|(name, shape)| (name, shape.iter().product())).collect();
        sizes.values().sum()
    }

    /// The bytes of this rank's weights once they are loaded. Back ends keep vectors in 32 bits.
    pub fn weight_bytes(&self) -> usize {
        let matrices: usize = self.matrices.iter().map(MatrixSpec::bytes).sum();
        matrices + 4 * self.vectors.iter().map(VectorSpec::length).sum::<usize>()
    }

    /// The bytes of cache that this rank needs to go on from a sequence of `tokens`. A hand-off moves that many.
    pub fn cache_bytes(&self, tokens: usize, page_tokens: usize) -> CacheBytes {
        let specs = self.cache_specs(page_tokens);
        let (groups, mut bytes) = (CacheGroups::of(&specs), CacheBytes::default());
        for (group, spec) in specs.iter().enumerate() {
            let sum = if groups.is_independent(group) { &mut bytes.bounded } else { &mut bytes.growing };
            *sum += groups.needed(group, tokens.div_ceil(page_tokens)).len() * spec.layout.page_bytes();
        }
        bytes
    }
}

/// One sequence's pages, trailers included.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CacheBytes {
    /// In the groups that keep every token.
    pub growing: usize,
    /// In the groups that keep only a window or a state.
    pub bounded: usize,
}

impl CacheBytes {
    /// In all groups.
    pub fn total(self) -> usize {
        self.growing + self.bounded
    }
}
