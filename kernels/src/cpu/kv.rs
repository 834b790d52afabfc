//! The inside of a KV tile, and the operations that write it.
//!
//! In bf16, both halves are 32-bit words that hold two bf16 values each, so that one load widens to two registers.
//! - K is `[pair][token]`, where pair `i` is values `2i` (high) and `2i + 1`. A register of scores spans tokens.
//! - V is `[token][pair]`, where pair `i` is values `i` (low) and `i + head_dim / 2`. A register of outputs spans
//!   pairs.
//!
//! [`kv_codes`](super::kv_codes) has the inside of an 8-bit tile.

use std::sync::Arc;

use baton_batch::TrailerWrite;
use baton_hicache::trailer::{self, Label};
use baton_hicache::{HostArena, KvMemory, PageId};
use baton_program::{CacheGroup, CacheKind, KvType};

use super::MAX_HEAD_DIM;
use super::kv_codes::CodedRun;
use super::memory::{Grid, SendPtr};
use super::norm::Norm;
use super::plan::Row;
use super::rope::Rope;
use super::thread_pool::ThreadPool;
use super::vector::Vector;
use crate::BackendError;
use crate::reference::moe::store_routes;
use crate::reference::{RUN_TOKENS, cached};

/// One cache group's arena.
pub struct KvCache {
    pub arena: Arc<HostArena>,
    group: CacheGroup,
}

impl KvCache {
    pub fn new(group: &CacheGroup, page_tokens: usize, pages: usize) -> Result<Self, BackendError> {
        let layout = group.spec(page_tokens).layout;
        let arena = HostArena::shareable(layout.clone(), pages).map_err(|error| {
            BackendError::OutOfMemory(format!("cannot map {pages} KV pages of {} bytes: {error}", layout.page_bytes()))
        })?;
        Ok(Self { arena: Arc::new(arena), group: group.clone() })
    }

    /// [Prepares](HostArena::prepare) the pages that `rows` are stored in. `tables` has the pages of each chunk.
    pub fn prepare(&self, rows: &[Row], tables: &[&[PageId]]) {
        let page_tokens = self.arena.layout().page_tokens;
        let pages = rows.iter().filter_map(|row| tables[row.chunk as usize].get(row.position as usize / page_tokens));
        pages.for_each(|&page| self.arena.prepare(page));
    }

    /// The tiles of the model's layer `layer`, which belongs to this group.
    pub fn layer(&self, layer: u32) -> KvLayer {
        let layout = self.arena.layout();
        let offset = layout.layer_offset(layer).expect("the program was checked");
        KvLayer {
            first_tile: SendPtr(self.arena.base().wrapping_add(offset)),
            page_bytes: layout.page_bytes(),
            tile_bytes: layout.tile_bytes(),
            body_bytes: layout.body_bytes(),
            number: layer,
            first_head: layout.heads.start,
            kind: self.group.kind,
            query_heads: self.group.query_heads,
            heads: layout.heads.len(),
            page_tokens: layout.page_tokens,
            pairs: self.group.head_dim / 2,
            kv_type: self.group.kv_type,
            token_bytes: self.group.token_bytes(),
            window: self.group.retention.visible_tokens(),
        }
    }
}

/// What is done to a row of Q, K and V before K and V are stored, in this order.
pub struct Preparation<'a> {
    pub bias: Option<&'a [f32]>,
    /// QK norm: one norm for each head of Q, and one for each head of K.
    pub head_norms: Option<[Norm<'a>; 2]>,
    /// The epsilon of a norm with no weights on each head of V.
    pub value_norm: Option<f32>,
    pub rope: &'a Rope,
}

/// One layer of a [`KvCache`], which must outlive it.
#[derive(Clone, Copy)]
pub struct KvLayer {
    first_tile: SendPtr<u8>,
    page_bytes: usize,
    tile_bytes: usize,
    body_bytes: usize,
    number: u32,
    first_head: u32,
    kind: CacheKind,
    pub query_heads: usize,
    /// KV heads.
    pub heads: usize,
    pub page_tokens: usize,
    /// Half of the values in a key, and in a value.
    pub pairs: usize,
    pub kv_type: KvType,
    /// Bytes of one token in a tile.
    pub token_bytes: usize,
    /// The most tokens that one token attends to.
    pub window: usize,
}

impl KvLayer {
    #[inline(always)]
    pub fn keys(&self, page: PageId, head: usize) -> *mut u32 {
        self.first_tile.at(page.index() * self.page_bytes + head * self.tile_bytes).cast()
    }

    #[inline(always)]
    pub fn values(&self, page: PageId, head: usize) -> *mut u32 {
        self.keys(page, head).wrapping_add(self.pairs * self.page_tokens)
    }

    /// The run of the 8-bit `tile` that has `token`.
    #[inline(always)]
    pub fn coded_run(&self, tile: *const u32, token: usize) -> CodedRun {
        let start = tile.cast::<u8>().wrapping_add(token / RUN_TOKENS * RUN_TOKENS * self.token_bytes);
        CodedRun::new(start.cast_mut(), 2 * self.pairs)
    }

    /// Prepares each row of `qkv`, and stores its K and V in its page.
    ///
    /// # Safety
    /// `qkv` must hold `rows` by row, the RoPE must have their angles, and `pages` must hold a page of the arena for
    /// each. Nothing else may use any of these.
    pub unsafe fn rope_and_store<V: Vector>(
        &self,
        qkv: Grid,
        &Preparation { bias, head_norms, value_norm, rope }: &Preparation<'_>,
        rows: &[Row],
        pages: &[&[PageId]],
        pool: &mut ThreadPool,
    ) {
        let head_dim = 2 * self.pairs;
        let (query_width, kv_width) = (self.query_heads * head_dim, self.heads * head_dim);
        // Tokens of one page share the cache lines of its keys, so a long chunk is better not cut finely.
        let grain = (rows.len() / pages.len().max(1)).clamp(2, 32);
        pool.run(rows.len(), grain, &|indices| {
            V::compiled(
                #[inline(always)]
                || {
                    let mut rounded = [0; MAX_HEAD_DIM];
                    for index in indices {
                        // SAFETY: the grid has the row, and only this task has it.
                        let row = unsafe { qkv.row(index, query_width + 2 * kv_width) };
                        for (x, bias) in row.iter_mut().zip(bias.unwrap_or_default()) {
                            *x += bias;
                        }
                        let (rotated, values) = row.split_at_mut(query_width + kv_width);
                        if let Some([query, key]) = head_norms {
                            for (number, head) in rotated.chunks_exact_mut(head_dim).enumerate() {
                                let norm = if number < self.query_heads { query } else { key };
                                norm.in_place::<V>(head);
                            }
                        }
                        if let Some(epsilon) = value_norm {
                            for head in values.chunks_exact_mut(head_dim) {
                                Norm { weight: &[1.0; MAX_HEAD_DIM], epsilon }.in_place::<V>(head);
                            }
                        }
                        // SAFETY: as above.
                        unsafe { rope.rotate::<V>(index, rotated, head_dim) };
                        let (Row { chunk, position }, keys) = (rows[index], &rotated[query_width..]);
                        let page = pages[chunk as usize][position as usize / self.page_tokens];
                        self.store(page, position as usize % self.page_tokens, keys, values, &mut rounded);
                    }
                },
            );
        });
    }

    /// `rounded` is scratch memory for one head.
    #[inline(always)]
    fn store(&self, page: PageId, token: usize, keys: &[f32], values: &[f32], rounded: &mut [u32; MAX_HEAD_DIM]) {
        let head_dim = 2 * self.pairs;
        for (head, (key, value)) in keys.chunks_exact(head_dim).zip(values.chunks_exact(head_dim)).enumerate() {
            if self.kv_type != KvType::Bf16 {
                let run = self.coded_run(self.keys(page, head), token);
                // SAFETY: the page is in the arena, and only this task has this token of it.
                unsafe { run.store(self.kv_type, token % RUN_TOKENS, key, value) };
                continue;
            }
            round(key, rounded);
            let words = self.keys(page, head).wrapping_add(token);
            for (pair, &[high, low]) in rounded[..head_dim].as_chunks().0.iter().enumerate() {
                // SAFETY: the page is in the arena, and only this task has this token of it.
                unsafe { words.add(pair * self.page_tokens).write(low | high << 16) };
            }
            round(value, rounded);
            let words = self.values(page, head).wrapping_add(token * self.pairs);
            for (pair, (low, high)) in rounded.iter().zip(&rounded[self.pairs..head_dim]).enumerate() {
                // SAFETY: as above.
                unsafe { words.add(pair).write(low | high << 16) };
            }
        }
    }

    /// Stores the `top_k` experts that start each row of `routes`.
    ///
    /// # Safety
    /// `routes` must hold `rows` by row, and `pages` must hold a page of the arena for each. Nothing else may use these.
    pub unsafe fn store_routes(&self, routes: Grid, top_k: usize, rows: &[Row], pages: &[&[PageId]]) {
        for (index, &Row { chunk, position }) in rows.iter().enumerate() {
            let (page, token) = (position as usize / self.page_tokens, position as usize % self.page_tokens);
            let start = self.keys(pages[chunk as usize][page], 0).cast::<u8>().wrapping_add(token * self.token_bytes);
            // SAFETY: the caller's promise.
            unsafe { store_routes(routes.row(index, top_k), std::slice::from_raw_parts_mut(start, self.token_bytes)) };
        }
    }

    /// Finishes this layer's tiles of `trailer_writes`, whose pages in this group are number `group`.
    ///
    /// # Safety
    /// The pages must be the scratch page or distinct pages of the arena, whose tiles in this layer nothing else is using.
    pub unsafe fn write_trailers(&self, trailer_writes: &[TrailerWrite], group: usize, pool: &mut ThreadPool) {
        let half_bytes = 4 * self.pairs * self.page_tokens;
        pool.run(trailer_writes.len(), 4, &|indices| {
            let trailer_writes = trailer_writes[indices].iter().filter(|write| write.pages[group] != PageId::SCRATCH);
            for (write, head) in trailer_writes.flat_map(|write| (0..self.heads).map(move |head| (write, head))) {
                let start = self.keys(write.pages[group], head).cast::<u8>();
                let used = write.rows as usize;
                if self.kind == CacheKind::KeysAndValues && self.kv_type != KvType::Bf16 {
                    for token in used..self.page_tokens {
                        // SAFETY: the page is in the arena, and only this task has it.
                        unsafe { self.coded_run(start.cast(), token).clear(token % RUN_TOKENS) };
                    }
                }
                // SAFETY: the page is in the arena, and only this task has it.
                let tile = unsafe { std::slice::from_raw_parts_mut(start, self.tile_bytes) };
                let end = if self.kind == CacheKind::KeysAndValues { self.page_tokens } else { used };
                tile[end * self.token_bytes..self.body_bytes].fill(0);
                if self.kind == CacheKind::KeysAndValues && self.kv_type == KvType::Bf16 && used < self.page_tokens {
                    let (keys, values) = tile.split_at_mut(half_bytes);
                    keys.chunks_exact_mut(4 * self.page_tokens).for_each(|pair| pair[4 * used..].fill(0));
                    values[4 * self.pairs * used..half_bytes].fill(0);
                }
                let label = Label { tag: write.tag, layer: self.number, head: self.first_head + head as u32 };
                trailer::write(tile, self.body_bytes, label);
            }
        });
    }
}

#[inline(always)]
fn round(values: &[f32], rounded: &mut [u32]) {
    for (rounded, &value) in rounded.iter_mut().zip(values) {
        *rounded = cached(value).to_bits().into();
    }
}
