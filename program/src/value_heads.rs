//! Finds a rank's heads in the inputs of the gated delta rule.

use std::ops::Range;

use crate::{CacheKind, DeltaRule, Program, RecurrentState};

impl DeltaRule {
    /// The sizes of a head, and how many value heads this rank has.
    pub fn heads(&self, program: &Program) -> (RecurrentState, usize) {
        let group = &program.caches[self.group];
        let CacheKind::Recurrent(state) = group.kind else { panic!("{group:?} holds no recurrent state") };
        (state, group.kv_heads.len())
    }

    /// How many heads of Q and of K this rank has.
    pub fn key_heads(&self, program: &Program) -> usize {
        (self.skipped_heads + self.heads(program).1).div_ceil(self.heads_per_key)
    }

    /// The columns of `qkv` that have the Q, the K and the V of this rank's value head `head`.
    pub fn qkv_columns(&self, program: &Program, head: usize) -> [Range<usize>; 3] {
        let (RecurrentState { key_dim, value_dim }, _) = self.heads(program);
        let (query, keys) =
            ((self.skipped_heads + head) / self.heads_per_key * key_dim, self.key_heads(program) * key_dim);
        [(query, key_dim), (keys + query, key_dim), (2 * keys + head * value_dim, value_dim)]
            .map(|(at, len)| at..at + len)
    }
}
