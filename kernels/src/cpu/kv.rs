//! The inside of a KV tile, and the operations that write it.
//!
//! Both halves are 32-bit words that hold two bf16 values each, so that one load widens to two registers.
//! - K is `[pair][token]`, where pair `i` is values `2i` (high) and `2i + 1`. Scores have their lanes across tokens.
//! - V is `[token][pair]`, where pair `i` is values `i` (low) and `i + head_dim / 2`. Outputs have theirs along it.

use std::sync::Arc;

use baton_batch::TrailerWrite;
use baton_hicache::trailer::{self, Label};
use baton_hicache::{HostArena, KvMemory, PageId};

use super::memory::{Address, Grid};
use super::plan::Row;
use super::pool::Pool;
use super::vector::Vector;
use super::{MAX_HEAD_DIM, Shape};
use crate::reference::{cached, rope_angle, rotate};
use crate::{BackendError, Group};

/// One layer group's pool.
pub struct Cache {
    pub group: Group,
    pub arena: Arc<HostArena>,
    /// For each row of the step, RoPE's sines and then its cosines.
    angles: Grid,
}

impl Cache {
    /// `angles` must be laid out by row, and hold the most rows of `head_dim` values.
    pub fn new(group: &Group, shape: &Shape, angles: Grid) -> Result<Self, BackendError> {
        let Group { layout, pages, window, rope_frequencies } = group;
        let fits = layout.head_dim == shape.head_dim
            && layout.heads.len() == shape.shard().kv_heads.len()
            && 2 * rope_frequencies.len() == shape.head_dim;
        if !fits || layout.page_tokens == 0 || *window == Some(0) {
            let frequencies = rope_frequencies.len();
            return Err(BackendError::Unsupported(format!(
                "{layout:?} with window {window:?} and {frequencies} RoPE frequencies does not suit {shape:?}"
            )));
        }
        let arena = HostArena::new(layout.clone(), *pages).map_err(|error| {
            BackendError::OutOfMemory(format!("cannot map {pages} KV pages of {} bytes: {error}", layout.page_bytes()))
        })?;
        Ok(Self { group: group.clone(), arena: Arc::new(arena), angles })
    }

    /// Works out the step's angles, which all of the group's layers use.
    ///
    /// # Safety
    /// There must be no more than the most rows, and nothing else may use this cache meanwhile.
    pub unsafe fn prepare_rope(&self, rows: &[Row], pool: &mut Pool) {
        let frequencies = &self.group.rope_frequencies;
        pool.run(rows.len(), 8, &|indices| {
            for index in indices {
                // SAFETY: the grid has the row, and only this task has it.
                let angles = unsafe { self.angles.row(index, 2 * frequencies.len()) };
                let (sines, cosines) = angles.split_at_mut(frequencies.len());
                for ((sin, cos), &frequency) in sines.iter_mut().zip(cosines).zip(frequencies) {
                    (*sin, *cos) = rope_angle(rows[index].position, frequency);
                }
            }
        });
    }

    /// The tiles of the model's layer `layer`, if it belongs to this group.
    pub fn layer(&self, layer: u32) -> Option<Layer> {
        let layout = self.arena.layout();
        Some(Layer {
            first_tile: Address(self.arena.base().wrapping_add(layout.layer_offset(layer)?)),
            page_bytes: layout.page_bytes(),
            tile_bytes: layout.tile_bytes(),
            number: layer,
            first_head: layout.heads.start,
            angles: self.angles,
            heads: layout.heads.len(),
            page_tokens: layout.page_tokens,
            pairs: layout.head_dim / 2,
            window: self.group.window.unwrap_or(usize::MAX),
        })
    }
}

/// One layer of a [`Cache`], which must outlive it.
#[derive(Clone, Copy)]
pub struct Layer {
    first_tile: Address<u8>,
    page_bytes: usize,
    tile_bytes: usize,
    number: u32,
    first_head: u32,
    angles: Grid,
    pub heads: usize,
    pub page_tokens: usize,
    /// Words in a key, and in a value.
    pub pairs: usize,
    pub window: usize,
}

impl Layer {
    #[inline(always)]
    pub fn keys(&self, page: PageId, head: usize) -> *mut u32 {
        self.first_tile.at(page.index() * self.page_bytes + head * self.tile_bytes).cast()
    }

    #[inline(always)]
    pub fn values(&self, page: PageId, head: usize) -> *mut u32 {
        self.keys(page, head).wrapping_add(self.pairs * self.page_tokens)
    }

    /// Rotates Q and K in each row of `qkv`, which has `query_heads` heads of Q, and stores K and V in the row's page.
    ///
    /// # Safety
    /// `qkv` must hold `rows` by row, and `pages` must hold a page of the arena for each. Nothing else may use either.
    pub unsafe fn rope_and_store<V: Vector>(
        &self,
        qkv: Grid,
        query_heads: usize,
        rows: &[Row],
        pages: &[&[PageId]],
        pool: &mut Pool,
    ) {
        // Tokens of one page share the cache lines of its keys, so a long chunk is better not cut finely.
        let grain = (rows.len() / pages.len().max(1)).clamp(2, 32);
        pool.run(rows.len(), grain, &|indices| {
            V::compiled(
                #[inline(always)]
                || {
                    for index in indices {
                        let (Row { chunk, position }, head_dim) = (rows[index], 2 * self.pairs);
                        // SAFETY: the grids have the row, and only this task has it.
                        let (row, angles) = unsafe {
                            (
                                qkv.row(index, (query_heads + 2 * self.heads) * head_dim),
                                self.angles.row(index, head_dim),
                            )
                        };
                        let (rotated, values) = row.split_at_mut((query_heads + self.heads) * head_dim);
                        for head in rotated.chunks_exact_mut(head_dim) {
                            rope::<V>(head, angles);
                        }
                        let page = pages[chunk as usize][position as usize / self.page_tokens];
                        self.store(
                            page,
                            position as usize % self.page_tokens,
                            &rotated[query_heads * head_dim..],
                            values,
                        );
                    }
                },
            );
        });
    }

    #[inline(always)]
    fn store(&self, page: PageId, token: usize, keys: &[f32], values: &[f32]) {
        let (head_dim, mut rounded) = (2 * self.pairs, [0; MAX_HEAD_DIM]);
        for (head, (key, value)) in keys.chunks_exact(head_dim).zip(values.chunks_exact(head_dim)).enumerate() {
            round(key, &mut rounded);
            let words = self.keys(page, head).wrapping_add(token);
            for (pair, &[high, low]) in rounded[..head_dim].as_chunks().0.iter().enumerate() {
                // SAFETY: the page is in the arena, and only this task has this token of it.
                unsafe { words.add(pair * self.page_tokens).write(low | high << 16) };
            }
            round(value, &mut rounded);
            let words = self.values(page, head).wrapping_add(token * self.pairs);
            for (pair, (low, high)) in rounded.iter().zip(&rounded[self.pairs..head_dim]).enumerate() {
                // SAFETY: as above.
                unsafe { words.add(pair).write(low | high << 16) };
            }
        }
    }

    /// Finishes this layer's tiles of `trailer_writes`, whose pages in this group are number `group`.
    ///
    /// # Safety
    /// The pages must be the scratch page or distinct pages of the arena, whose tiles in this layer nothing else is using.
    pub unsafe fn stamp(&self, trailer_writes: &[TrailerWrite], group: usize, pool: &mut Pool) {
        let half_bytes = 4 * self.pairs * self.page_tokens;
        pool.run(trailer_writes.len(), 4, &|indices| {
            let trailer_writes = trailer_writes[indices].iter().filter(|stamp| stamp.pages[group] != PageId::SCRATCH);
            for (stamp, head) in trailer_writes.flat_map(|stamp| (0..self.heads).map(move |head| (stamp, head))) {
                let start = self.keys(stamp.pages[group], head).cast::<u8>();
                // SAFETY: the page is in the arena, and only this task has it.
                let tile = unsafe { std::slice::from_raw_parts_mut(start, self.tile_bytes) };
                let (used, (keys, values)) = (stamp.rows as usize, tile.split_at_mut(half_bytes));
                if used < self.page_tokens {
                    keys.chunks_exact_mut(4 * self.page_tokens).for_each(|pair| pair[4 * used..].fill(0));
                    values[4 * self.pairs * used..half_bytes].fill(0);
                }
                let label = Label { tag: stamp.tag, layer: self.number, head: self.first_head + head as u32 };
                trailer::write(tile, 2 * half_bytes, label);
            }
        });
    }
}

#[inline(always)]
fn rope<V: Vector>(head: &mut [f32], angles: &[f32]) {
    let pairs = head.len() / 2;
    let ((xs, ys), (sines, cosines)) = (head.split_at_mut(pairs), angles.split_at(pairs));
    let whole = pairs - pairs % V::LANES;
    for pair in (0..whole).step_by(V::LANES) {
        let (x, y) = (V::read(&xs[pair..]), V::read(&ys[pair..]));
        let (sin, cos) = (V::read(&sines[pair..]), V::read(&cosines[pair..]));
        x.mul_add(cos, y * sin * V::splat(-1.0)).write(&mut xs[pair..]);
        y.mul_add(cos, x * sin).write(&mut ys[pair..]);
    }
    for pair in whole..pairs {
        (xs[pair], ys[pair]) = rotate((xs[pair], ys[pair]), (sines[pair], cosines[pair]));
    }
}

#[inline(always)]
fn round(values: &[f32], rounded: &mut [u32]) {
    for (rounded, &value) in rounded.iter_mut().zip(values) {
        *rounded = cached(value).to_bits().into();
    }
}
