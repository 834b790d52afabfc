//! The reference's operations of latent and sparse attention.

use baton_program::{CachedKey, HeadLinear, IndexTopK, KeyShape, LatentAttend, LatentStore, RotateHeads, Rotation};

use super::matrix::multiply;
use super::ops::{Row, Step};
use crate::reference::kv::{Head, Part};
use crate::reference::latent::{attend_latents, center, index_score, pool_keys, select_tokens};

impl Step<'_> {
    pub(super) fn rotate_heads(&self, &RotateHeads { buffer, heads, rotation }: &RotateHeads, row: &mut Row<'_>) {
        for head in row.buffers[buffer.0].chunks_mut(self.program.width(buffer) / heads) {
            self.rotate_part(head, rotation, row.position);
        }
    }

    pub(super) fn head_linear(&self, &HeadLinear { input, first, heads, output }: &HeadLinear, row: &mut Row<'_>) {
        let heads = row.buffers[input.0].chunks(self.program.width(input) / heads).zip(&self.matrices[first.0..]);
        row.buffers[output.0] = heads.flat_map(|(head, matrix)| multiply(&head[..matrix.inputs()], matrix)).collect();
    }

    pub(super) fn latent_store(&self, store: &LatentStore, row: &Row<'_>) {
        for CachedKey { group, first, norm, bias, rotation, pool_bias } in store.keys() {
            let ((head, shape), pages) = (self.keys(group, store.layer), &row.chunk.pages[group]);
            let mut key = row.buffers[store.input.0][first..][..shape.width].to_vec();
            let normed = &mut key[..shape.normed];
            if bias.is_some() {
                center(normed);
            }
            normed.copy_from_slice(&self.norm(normed, Some(norm)));
            normed.iter_mut().zip(bias.iter().flat_map(|bias| &self.vectors[bias.0])).for_each(|(x, bias)| *x += bias);
            if let Some(rotation) = rotation {
                self.rotate_part(&mut key, rotation, row.position);
            }
            head.write(Part::Whole, pages, row.position, &key);
            if let Some(bias) = pool_bias.filter(|_| (row.position + 1).is_multiple_of(shape.pool)) {
                let tokens = (row.position + 1 - shape.pool..=row.position).map(|at| head.read(Part::Whole, pages, at));
                head.write(
                    Part::Whole,
                    pages,
                    row.position,
                    &pool_keys(&Vec::from_iter(tokens), &self.vectors[bias.0]),
                );
            }
        }
    }

    pub(super) fn index_top_k(&self, op: &IndexTopK, row: &mut Row<'_>) {
        let ((head, KeyShape { normed, pool, .. }), tokens) = (self.keys(op.group, op.layer), row.position + 1);
        let (queries, weights) = (&row.buffers[op.queries.0], &row.buffers[op.weights.0][op.first_weight..]);
        let keys =
            (1..=tokens / pool).map(|count| head.read(Part::Whole, &row.chunk.pages[op.group], count * pool - 1));
        let scores: Vec<f32> = keys.map(|key| index_score(queries, weights, &key[..normed])).collect();
        let positions = select_tokens(&scores, op.top_k, pool, tokens);
        row.buffers[op.output.0] = [positions.len()].into_iter().chain(positions).map(|x| x as f32).collect();
    }

    pub(super) fn latent_attend(&self, op: &LatentAttend, row: &mut Row<'_>) {
        let (head, KeyShape { width, normed: rank, .. }) = self.keys(op.group, op.layer);
        let positions: Vec<usize> = match op.selection.map(|selection| &row.buffers[selection.0]) {
            Some(selection) => selection[1..][..selection[0] as usize].iter().map(|&at| at as usize).collect(),
            None => (0..=row.position).collect(),
        };
        let keys: Vec<_> = positions.iter().map(|&at| head.read(Part::Whole, &row.chunk.pages[op.group], at)).collect();
        let head_dim = self.program.width(op.queries) / self.program.caches[op.group].query_heads;
        let heads = row.buffers[op.absorbed.0].chunks(rank).zip(row.buffers[op.queries.0].chunks(head_dim));
        let queries = heads.map(|(absorbed, query)| [absorbed, &query[head_dim - (width - rank)..]].concat());
        row.buffers[op.output.0] = queries.flat_map(|query| attend_latents(&query, op.scale, &keys, rank)).collect();
    }

    fn rotate_part(&self, head: &mut [f32], Rotation { rope, first }: Rotation, position: usize) {
        crate::reference::rope(&mut head[first..], position as u32, &self.program.ropes[rope.0]);
    }

    fn keys(&self, group: usize, layer: u32) -> (Head<'_>, KeyShape) {
        let shape = self.program.caches[group].key_shape().expect("the program was checked");
        (Head { arena: &self.arenas[group], group: &self.program.caches[group], layer, index: 0 }, shape)
    }
}
