//! Checks the operations of latent and sparse attention.

use baton_hicache::Retention;

use super::{Checked, require};
use crate::Precision::{Full, Intermediate, Operand};
use crate::{
    BufferId, CacheKind, CachedKey, HeadLinear, IndexTopK, KeyShape, LatentAttend, LatentStore, MAX_KEY_WIDTH,
    MAX_POOL, Program, RANK_MULTIPLE, RotateHeads, Rotation,
};

impl Program {
    pub(super) fn check_rotate_heads(&self, &RotateHeads { buffer, heads, rotation }: &RotateHeads) -> Checked {
        self.check_rotation(rotation, self.check_heads(buffer, heads)?)
    }

    pub(super) fn check_head_linear(&self, &HeadLinear { input, first, heads, output }: &HeadLinear) -> Checked {
        let (head_dim, specs) = (self.check_heads(input, heads)?, &self.matrices[first.0..][..heads]);
        let shape = (false, specs[0].inputs, self.own_columns(output).len());
        let are_alike = specs.iter().all(|spec| (spec.is_gated, spec.inputs, heads * spec.outputs()) == shape);
        let is_output = input != output && matches!(self.buffers[output.0].precision, Intermediate | Operand);
        require(are_alike && is_output && (1..=head_dim).contains(&shape.1), || "the matrices do not fit".to_owned())
    }

    pub(super) fn check_latent_store(&self, store: &LatentStore) -> Checked {
        self.check_replicated(store.input, Intermediate)?;
        for (key, is_latent) in store.keys().zip([true, false]) {
            let CachedKey { group, first, norm, bias, rotation, pool_bias } = key;
            let KeyShape { width, normed, pool } = self.check_keys(group, store.layer, is_latent)?;
            require(first + width <= self.width(store.input), || "the key is outside the buffer".to_owned())?;
            require(pool_bias.is_some() == (pool > 1), || "only pooled keys have a pool's bias".to_owned())?;
            self.check_norm(Some(norm), normed)?;
            bias.into_iter().try_for_each(|bias| self.check_vector(bias, normed))?;
            pool_bias.into_iter().try_for_each(|bias| self.check_vector(bias, pool * normed))?;
            rotation.into_iter().try_for_each(|rotation| self.check_rotation(rotation, width))?;
        }
        Ok(())
    }

    pub(super) fn check_index_top_k(&self, op: &IndexTopK) -> Checked {
        let KeyShape { normed, pool, .. } = self.check_keys(op.group, op.layer, false)?;
        let heads = self.caches[op.group].query_heads;
        self.check_replicated(op.weights, Intermediate)?;
        self.check_replicated(op.output, Full)?;
        self.check_buffer(op.output, Full, IndexTopK::width(op.top_k, pool))?;
        let fits = self.check_heads(op.queries, heads)? == normed && op.first_weight + heads <= self.width(op.weights);
        require(fits && op.top_k > 0, || "the buffers do not have the indexer's heads".to_owned())
    }

    pub(super) fn check_latent_attend(&self, op: &LatentAttend) -> Checked {
        let KeyShape { width, normed: rank, .. } = self.check_keys(op.group, op.layer, true)?;
        let head_dim = |buffer| self.check_heads(buffer, self.caches[op.group].query_heads);
        let fits = [head_dim(op.absorbed)?, head_dim(op.output)?] == [rank; 2] && head_dim(op.queries)? >= width - rank;
        op.selection.into_iter().try_for_each(|selection| self.check_replicated(selection, Full))?;
        require(op.scale > 0.0, || "the scale is not above zero".to_owned())?;
        require(fits && ![op.absorbed, op.queries].contains(&op.output), || "the buffers do not fit".to_owned())
    }

    /// Returns the values in each of the buffer's `heads`.
    fn check_heads(&self, buffer: BufferId, heads: usize) -> Result<usize, String> {
        self.check_replicated(buffer, Intermediate)?;
        let width = self.width(buffer);
        require(width.is_multiple_of(heads), || format!("{width} values are not {heads} heads")).map(|()| width / heads)
    }

    fn check_rotation(&self, Rotation { rope, first }: Rotation, width: usize) -> Checked {
        let rotated = self.ropes[rope.0].width();
        require(rotated > 0 && first + rotated <= width, || "the RoPE does not fit the head".to_owned())
    }

    fn check_keys(&self, group: usize, layer: u32, is_latent: bool) -> Result<KeyShape, String> {
        let group = &self.caches[group];
        let fits = |&KeyShape { width, normed, pool }: &KeyShape| {
            let has_sizes = (1..=width).contains(&normed) && width <= MAX_KEY_WIDTH && (1..=MAX_POOL).contains(&pool);
            let is_kind = matches!(group.kind, CacheKind::Latent { .. }) == is_latent;
            has_sizes && is_kind && normed.is_multiple_of(if is_latent { RANK_MULTIPLE } else { 2 })
        };
        let has_layer = group.layers.contains(&layer) && group.kv_heads.len() == 1;
        let is_whole = group.retention == Retention::Full;
        group
            .key_shape()
            .filter(|shape| has_layer && is_whole && fits(shape))
            .ok_or_else(|| format!("it has {group:?}"))
    }
}
