//! The inside of a tile of latents or of an indexer's keys, and the operation that writes it.
//!
//! A tile has one token's words after another's. Word `i` is values `2i` (high) and `2i + 1`, as bf16. In 8 bits a
//! token has its codes in the same order, and then its scales.

use baton_batch::TrailerWrite;
use baton_hicache::PageId;
use baton_program::{CachedKey, KeyShape, KvType, LatentStore, MAX_KEY_WIDTH, SCALE_BLOCK};

use super::Step;
use crate::cpu::kv::KvLayer;
use crate::cpu::norm::{Norm, each_row};
use crate::cpu::thread_pool::ThreadPool;
use crate::cpu::vector::{HIGH_HALF, LINE, Vector, prefetch_far};
use crate::reference::{cached, center, dequantize, pool_keys, quantize_block};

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
        tile.wrapping_byte_add((position % page_tokens) as usize * self.layer.token_bytes)
    }

    /// Prefetches the first `width` values of the token at `position`.
    #[inline(always)]
    pub fn prefetch(&self, position: usize, width: usize) {
        let (token, bytes) = (self.at(position), self.layer.kv_type.row_bytes(width));
        (0..bytes).step_by(LINE).for_each(|offset| prefetch_far(token.wrapping_byte_add(offset)));
    }

    /// The words of the token at `position`, as bf16. Those of an 8-bit type are expanded into `room`.
    ///
    /// # Safety
    /// Nothing may write to the token meanwhile.
    #[inline(always)]
    pub unsafe fn words(&self, position: usize, room: &mut [f32]) -> *const u32 {
        #[inline(always)]
        fn expand(kv_type: KvType, token: &[u8], room: &mut [f32]) -> *const u32 {
            let (codes, scales) = token.split_at(token.len() / (SCALE_BLOCK + 1) * SCALE_BLOCK);
            let blocks = codes.as_chunks::<SCALE_BLOCK>().0.iter().zip(scales);
            for ((codes, &scale), words) in blocks.zip(room[..codes.len() / 2].as_chunks_mut::<{ SCALE_BLOCK / 2 }>().0)
            {
                for (word, &[low, high]) in words.iter_mut().zip(codes.as_chunks().0) {
                    let (low, high) = (dequantize(kv_type, scale, low), dequantize(kv_type, scale, high));
                    *word = f32::from_bits(high.to_bits() | low.to_bits() >> 16);
                }
            }
            room.as_ptr().cast()
        }
        // SAFETY: the caller's promise.
        let token = unsafe { std::slice::from_raw_parts(self.at(position).cast::<u8>(), self.layer.token_bytes) };
        // Each arm has a constant type, so that its loop is vectorized.
        match self.layer.kv_type {
            KvType::Bf16 => token.as_ptr().cast(),
            KvType::Int8 => expand(KvType::Int8, token, room),
            KvType::Fp8E4m3 => expand(KvType::Fp8E4m3, token, room),
        }
    }

    /// # Safety
    /// A token must have room for `values`, and nothing else may use this one meanwhile.
    #[inline(always)]
    unsafe fn write(&self, position: usize, values: &[f32]) {
        let KvLayer { kv_type, token_bytes, .. } = *self.layer;
        if kv_type != KvType::Bf16 {
            // SAFETY: the caller's promise.
            let token = unsafe { std::slice::from_raw_parts_mut(self.at(position).cast::<u8>(), token_bytes) };
            let (all_codes, scales) = token.split_at_mut(values.len().next_multiple_of(SCALE_BLOCK));
            for (block, values) in values.chunks(SCALE_BLOCK).enumerate() {
                let codes;
                (scales[block], codes) = quantize_block(kv_type, values);
                let to = &mut all_codes[block * SCALE_BLOCK..][..SCALE_BLOCK];
                to.iter_mut().enumerate().for_each(|(index, code)| *code = codes[index ^ 1]);
            }
            return;
        }
        // SAFETY: the caller's promise.
        let words = unsafe { std::slice::from_raw_parts_mut(self.at(position), values.len() / 2) };
        for (word, &[high, low]) in words.iter_mut().zip(values.as_chunks().0) {
            *word = u32::from(cached(high).to_bits()) << 16 | u32::from(cached(low).to_bits());
        }
    }

    /// # Safety
    /// The token must be in bf16, and nothing may write to it meanwhile.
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
