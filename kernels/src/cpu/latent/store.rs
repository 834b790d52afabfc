//! The inside of a tile of latents or of an indexer's keys, and the operation that writes it.
//!
//! A tile has one token's words after another's. Word `i` is values `2i` (high) and `2i + 1`, as bf16.

use baton_batch::TrailerWrite;
use baton_hicache::PageId;
use baton_program::{CachedKey, KeyShape, LatentStore, MAX_KEY_WIDTH};

use super::Step;
use crate::cpu::kv::KvLayer;
use crate::cpu::norm::{Norm, each_row};
use crate::cpu::thread_pool::ThreadPool;
use crate::cpu::vector::{HIGH_HALF, Vector};
use crate::reference::{cached, center, pool_keys};

/// One sequence's tokens in one layer.
#[derive(Clone, Copy)]
pub struct Tokens<'a> {
    layer: &'a KvLayer,
    pages: &'a [PageId],
}

impl Tokens<'_> {
    /// The first word of the token at `position`. It panics if the sequence has no page for it.
    #[inline(always)]
    pub fn at(&self, position: usize) -> *mut u32 {
        let (position, page_tokens) = (position as u32, self.layer.page_tokens as u32);
        let tile = self.layer.keys(self.pages[(position / page_tokens) as usize], 0);
        tile.wrapping_add((position % page_tokens) as usize * 2 * self.layer.pairs)
    }

    /// # Safety
    /// A token must have room for `values`, and nothing else may use this one meanwhile.
    #[inline(always)]
    unsafe fn write(&self, position: usize, values: &[f32]) {
        // SAFETY: the caller's promise.
        let words = unsafe { std::slice::from_raw_parts_mut(self.at(position), values.len() / 2) };
        for (word, &[high, low]) in words.iter_mut().zip(values.as_chunks().0) {
            *word = u32::from(cached(high).to_bits()) << 16 | u32::from(cached(low).to_bits());
        }
    }

    /// # Safety
    /// Nothing may write to the token meanwhile.
    unsafe fn read(&self, position: usize) -> Vec<f32> {
        // SAFETY: the caller's promise.
        let words = unsafe { std::slice::from_raw_parts(self.at(position), 2 * self.layer.pairs) };
        words.iter().flat_map(|word| [word & HIGH_HALF, word << 16]).map(f32::from_bits).collect()
    }
}

impl Step<'_> {
    /// The tokens of `row`'s sequence in `layer`, which is in cache group `group`.
    #[inline(always)]
    pub(super) fn tokens<'a>(&'a self, layer: &'a KvLayer, group: usize, row: usize) -> Tokens<'a> {
        Tokens { layer, pages: self.plan.pages[group][self.plan.rows[row].chunk as usize] }
    }

    /// It also finishes the layer's tiles of `trailer_writes`.
    ///
    /// # Safety
    /// See [`Step`].
    pub unsafe fn store<V: Vector>(&self, op: &LatentStore, trailer_writes: &[TrailerWrite], pool: &mut ThreadPool) {
        for CachedKey { group, first, norm, bias, rotation, pool_bias } in op.keys() {
            let (layer, shape) = (&self.caches[group].layer(op.layer), self.shape(group));
            let KeyShape { width, normed, .. } = shape;
            let norm = Norm { weight: &self.vectors[norm.weight.0], epsilon: norm.epsilon };
            let position = |row: usize| self.plan.rows[row].position as usize;
            each_row::<V>(
                self.rows(),
                width,
                pool,
                #[inline(always)]
                |row| {
                    let key = &mut [0.0; MAX_KEY_WIDTH][..width];
                    // SAFETY: the caller's promise.
                    key.copy_from_slice(&unsafe { self.read(op.input, row) }[first..][..width]);
                    if bias.is_some() {
                        center(&mut key[..normed]);
                    }
                    norm.in_place::<V>(&mut key[..normed]);
                    if let Some(bias) = bias {
                        key[..normed].iter_mut().zip(&self.vectors[bias.0]).for_each(|(x, bias)| *x += bias);
                    }
                    // SAFETY: the caller's promise, and only this task has this row.
                    unsafe {
                        if let Some(rotation) = rotation {
                            self.rotate::<V>(rotation, row, key, width);
                        }
                        self.tokens(layer, group, row).write(position(row), key);
                    }
                },
            );
            if let Some(bias) = pool_bias {
                each_row::<V>(
                    self.rows(),
                    width,
                    pool,
                    #[inline(always)]
                    |row| {
                        let (tokens, end) = (self.tokens(layer, group, row), position(row) + 1);
                        if end.is_multiple_of(shape.pool) {
                            // SAFETY: the caller's promise, and only this task has this pool.
                            let members: Vec<_> =
                                (end - shape.pool..end).map(|at| unsafe { tokens.read(at) }).collect();
                            // SAFETY: as above.
                            unsafe { tokens.write(end - 1, &pool_keys(&members, &self.vectors[bias.0])) };
                        }
                    },
                );
            }
            // SAFETY: the caller's promise.
            unsafe { layer.write_trailers(trailer_writes, group, pool) };
        }
    }
}
