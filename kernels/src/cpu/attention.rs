//! Paged, grouped-query attention.
//!
//! A tile is a few queries of one sequence that share a KV head, whether they are the heads of one token or of several.
//! Each block of keys gives each query a [`Partial`] result that depends on nothing else, and these merge left to right.

use std::cell::RefCell;
use std::f32::consts::LOG2_E;
use std::ops::Range;

use baton_hicache::PageId;

use super::MAX_HEAD_DIM;
use super::kv::Layer;
use super::matmul::part;
use super::memory::{Address, BLOCK, Grid};
use super::plan::Row;
use super::pool::Pool;
use super::vector::{MAX_ROWS, Vector, prefetch, with_rows};
use crate::reference::{KEY_BLOCK, SUM_LANES, exp2, fold_lanes};

/// Tiles are too few to share out evenly below this many a thread, so their blocks are shared out instead.
const TILES_PER_THREAD: usize = 4;
/// The most partial results that are kept to do so, which bounds their memory.
const MAX_PARTIALS: usize = 4096;

/// Consecutive queries of one KV head, numbered `row * group_size + head_in_group`.
#[derive(Clone)]
pub struct Tile {
    head: usize,
    queries: Range<usize>,
}

/// Cuts the queries of `rows` into tiles. Neighbours share keys.
pub fn tiles<V: Vector>(rows: &[Row], kv_heads: usize, group_size: usize) -> Vec<Tile> {
    let (mut tiles, mut first) = (Vec::new(), 0);
    for chunk in rows.chunk_by(|a, b| a.chunk == b.chunk) {
        let queries = chunk.len() * group_size;
        let count = queries.div_ceil(V::ROWS);
        for head in 0..kv_heads {
            let parts = (0..count).map(|index| part(queries, count, index));
            tiles.extend(parts.map(|part| Tile { head, queries: first + part.start..first + part.end }));
        }
        first += queries;
    }
    tiles
}

/// A row of values. The padding lets a register run past the end, and spreads rows over the cache's sets.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Padded<const LEN: usize>([f32; LEN]);

type Head = Padded<{ MAX_HEAD_DIM + BLOCK }>;
type Scores = Padded<{ KEY_BLOCK + BLOCK }>;

/// Attention over some of a query's keys, not yet divided by `sum`. Both sums are relative to `2^max`.
#[derive(Clone, Copy)]
pub struct Partial {
    mixed: Head,
    max: f32,
    sum: f32,
}

impl Partial {
    const EMPTY: Self = Self { mixed: Padded([0.0; _]), max: f32::NEG_INFINITY, sum: 0.0 };

    #[inline(always)]
    fn clear<V: Vector>(&mut self, head_dim: usize) {
        (self.max, self.sum) = (Self::EMPTY.max, Self::EMPTY.sum);
        self.mixed.0[..head_dim.next_multiple_of(V::LANES)].fill(0.0);
    }

    #[inline(always)]
    fn merge<V: Vector>(&mut self, block: &Self, head_dim: usize) {
        let max = self.max.max(block.max);
        let (old_share, block_share) = (exp2(self.max - max), exp2(block.max - max));
        (self.max, self.sum) = (max, block.sum.mul_add(block_share, self.sum * old_share));
        for at in (0..head_dim).step_by(V::LANES) {
            let old = V::read(&self.mixed.0[at..]) * V::splat(old_share);
            V::read(&block.mixed.0[at..]).mul_add(V::splat(block_share), old).write(&mut self.mixed.0[at..]);
        }
    }
}

/// One thread's working memory.
struct Scratch {
    queries: [Head; MAX_ROWS],
    scores: [Scores; MAX_ROWS],
    /// `[register][pair][lane]`, for pages that do not hold whole registers of keys.
    gathered: [[u32; MAX_HEAD_DIM / 2 * BLOCK]; 2],
}

thread_local! {
    /// With the partial results of a block, and of the blocks so far.
    static SCRATCH: RefCell<Box<(Scratch, [[Partial; MAX_ROWS]; 2])>> = RefCell::new(Box::new((
        Scratch { queries: [Padded([0.0; _]); _], scores: [Padded([0.0; _]); _], gathered: [[0; _]; _] },
        [[Partial::EMPTY; _]; _],
    )));
}

/// `attended` = causal attention of the queries in `qkv` over `layer`.
pub struct Attention<'a> {
    pub layer: Layer,
    pub rows: &'a [Row],
    /// For each chunk.
    pub pages: &'a [&'a [PageId]],
    pub qkv: Grid,
    pub attended: Grid,
    /// Query heads for each KV head.
    pub group_size: usize,
    pub scale: f32,
}

/// A tile and what its queries see.
struct View<'a> {
    tile: &'a Tile,
    pages: &'a [PageId],
    /// The positions that each query sees.
    seen: [Range<usize>; MAX_ROWS],
    /// From the first of those to the last. They are all stored, and so they are finite.
    keys: Range<usize>,
}

impl View<'_> {
    fn blocks(&self) -> Range<usize> {
        self.keys.start / KEY_BLOCK..self.keys.end.div_ceil(KEY_BLOCK)
    }
}

/// The part of `positions` that is in `block`.
#[inline(always)]
fn within(positions: &Range<usize>, block: usize) -> Range<usize> {
    positions.start.max(block * KEY_BLOCK)..positions.end.min((block + 1) * KEY_BLOCK)
}

impl Attention<'_> {
    /// `partials` is only room to work in.
    ///
    /// # Safety
    /// `tiles` must be those of `rows` for `V`. The grids must hold the rows, `qkv` by row. Each chunk must have pages
    /// of the arena up to its last row. Nothing else may write to any of these meanwhile.
    pub unsafe fn run<V: Vector>(&self, tiles: &[Tile], partials: &mut Vec<Partial>, pool: &mut Pool) {
        if pool.threads() > 1 && tiles.len() < TILES_PER_THREAD * pool.threads() {
            let views: Vec<_> = tiles.iter().map(|tile| self.view(tile)).collect();
            let count: usize = views.iter().map(|view| view.blocks().len() * view.tile.queries.len()).sum();
            if count <= MAX_PARTIALS && views.iter().any(|view| view.blocks().len() > 1) {
                partials.resize(count.max(partials.len()), Partial::EMPTY);
                return self.by_block::<V>(&views, partials, pool);
            }
        }
        pool.run(tiles.len(), 1, &|indices| {
            SCRATCH.with_borrow_mut(|memory| {
                let (scratch, [partials, totals]) = &mut **memory;
                for view in tiles[indices].iter().map(|tile| self.view(tile)) {
                    self.load_queries::<V>(view.tile, scratch);
                    for block in view.blocks() {
                        self.block::<V>(&view, block, scratch, partials);
                        self.merge::<V>(&view, block, partials, totals);
                    }
                }
            });
        });
    }

    fn by_block<V: Vector>(&self, views: &[View<'_>], partials: &mut [Partial], pool: &mut Pool) {
        let (mut items, mut next) = (Vec::new(), 0);
        for (view, block) in views.iter().flat_map(|view| view.blocks().map(move |block| (view, block))) {
            items.push((view, block, next..next + view.tile.queries.len()));
            next += view.tile.queries.len();
        }
        let room = Address(partials[..next].as_mut_ptr());
        pool.run(items.len(), 1, &|indices| {
            SCRATCH.with_borrow_mut(|memory| {
                for (view, block, slots) in &items[indices] {
                    // SAFETY: the slots are in `partials`, and only this item has them.
                    let partials = unsafe { std::slice::from_raw_parts_mut(room.at(slots.start), slots.len()) };
                    self.load_queries::<V>(view.tile, &mut memory.0);
                    self.block::<V>(view, *block, &mut memory.0, partials);
                }
            });
        });
        SCRATCH.with_borrow_mut(|memory| {
            for (view, block, slots) in items {
                self.merge::<V>(view, block, &partials[slots], &mut memory.1[0]);
            }
        });
    }

    fn view<'a>(&'a self, tile: &'a Tile) -> View<'a> {
        let row = |query: usize| self.rows[query.min(tile.queries.end - 1) / self.group_size];
        let seen: [_; MAX_ROWS] = std::array::from_fn(|index| {
            let end = row(tile.queries.start + index).position as usize + 1;
            end.saturating_sub(self.layer.window)..end
        });
        let keys = seen[0].start..seen[MAX_ROWS - 1].end;
        View { tile, pages: self.pages[row(tile.queries.start).chunk as usize], seen, keys }
    }

    /// The row and the first column of one of a tile's queries.
    #[inline(always)]
    fn place(&self, tile: &Tile, query: usize) -> (usize, usize) {
        (query / self.group_size, (tile.head * self.group_size + query % self.group_size) * 2 * self.layer.pairs)
    }

    fn load_queries<V: Vector>(&self, tile: &Tile, scratch: &mut Scratch) {
        V::compiled(
            #[inline(always)]
            || {
                for (query, scaled) in tile.queries.clone().zip(&mut scratch.queries) {
                    let (row, column) = self.place(tile, query);
                    for at in (0..2 * self.layer.pairs).step_by(V::LANES) {
                        // SAFETY: the row has the query, and K after it for a register to run into.
                        let values = unsafe { V::load(self.qkv.at(row, column + at)) };
                        (values * V::splat(self.scale * LOG2_E)).write(&mut scaled.0[at..]);
                    }
                }
            },
        );
    }

    /// Finds each query's partial result for `block`.
    fn block<V: Vector>(&self, view: &View<'_>, block: usize, scratch: &mut Scratch, partials: &mut [Partial]) {
        let (count, keys) = (view.tile.queries.len(), within(&view.keys, block));
        with_rows!(V, count, ROWS => V::compiled(
            #[inline(always)]
            || self.score::<V, ROWS>(view, &keys, scratch)
        ));
        V::compiled(
            #[inline(always)]
            || {
                for ((scores, partial), seen) in scratch.scores[..count].iter_mut().zip(&mut *partials).zip(&view.seen)
                {
                    (partial.max, partial.sum) = weigh::<V>(scores, &keys, seen);
                }
            },
        );
        with_rows!(V, count, ROWS => V::compiled(
            #[inline(always)]
            || self.mix::<V, ROWS>(view, &keys, &scratch.scores, partials)
        ));
    }

    /// Scores `keys`, two registers at a time. Lanes outside `keys` get anything.
    #[inline(always)]
    fn score<V: Vector, const ROWS: usize>(&self, view: &View<'_>, keys: &Range<usize>, scratch: &mut Scratch) {
        let (layer, head) = (&self.layer, view.tile.head);
        let in_place = layer.page_tokens.is_multiple_of(V::LANES);
        let stride = if in_place { layer.page_tokens } else { V::LANES };
        // Past the last key, any register will do.
        let locate = |position: usize| {
            let position = position.clamp(view.keys.start, view.keys.end - 1) / V::LANES * V::LANES;
            let (page, token) =
                (position as u32 / layer.page_tokens as u32, position as u32 % layer.page_tokens as u32);
            layer.keys(view.pages[page as usize], head).wrapping_add(token as usize).cast_const()
        };
        for first in (keys.start / (2 * V::LANES) * (2 * V::LANES)..keys.end).step_by(2 * V::LANES) {
            let (words, coming) = if in_place {
                ([locate(first), locate(first + V::LANES)], [2, 3].map(|ahead| locate(first + ahead * V::LANES)))
            } else {
                let words = self.gather(view, first, V::LANES, &mut scratch.gathered);
                (words, words)
            };
            let mut sums = [[V::splat(0.0); 2]; ROWS];
            for pair in 0..layer.pairs {
                for register in 0..2 {
                    prefetch(coming[register].wrapping_add(pair * stride));
                    if ROWS <= 4 {
                        prefetch(words[register].wrapping_add((layer.pairs + pair) * stride));
                    }
                }
                for half in 0..2 {
                    // SAFETY: the registers are inside tiles of the sequence's pages, or gathered.
                    let pairs = unsafe {
                        [V::load(words[0].add(pair * stride).cast()), V::load(words[1].add(pair * stride).cast())]
                    };
                    let keys = match half {
                        0 => [pairs[0].low_bf16(), pairs[1].low_bf16()],
                        _ => [pairs[0].high_bf16(), pairs[1].high_bf16()],
                    };
                    for (sums, query) in sums.iter_mut().zip(&scratch.queries) {
                        // SAFETY: a head has at most `MAX_HEAD_DIM` values.
                        let x = V::splat(unsafe { *query.0.get_unchecked(2 * pair + half) });
                        *sums = [x.mul_add(keys[0], sums[0]), x.mul_add(keys[1], sums[1])];
                    }
                    std::sync::atomic::compiler_fence(std::sync::atomic::Ordering::SeqCst);
                }
            }
            for (sums, scores) in sums.iter().zip(&mut scratch.scores) {
                sums[0].write(&mut scores.0[first % KEY_BLOCK..]);
                sums[1].write(&mut scores.0[first % KEY_BLOCK + V::LANES..]);
            }
        }
    }

    /// Copies two registers of keys, from position `first` on, out of their pages.
    #[inline(never)]
    fn gather(
        &self,
        view: &View<'_>,
        first: usize,
        lanes: usize,
        gathered: &mut [[u32; MAX_HEAD_DIM / 2 * BLOCK]; 2],
    ) -> [*const u32; 2] {
        let Layer { page_tokens, pairs, .. } = self.layer;
        for position in first.max(view.keys.start)..view.keys.end.min(first + 2 * lanes) {
            let words = self.layer.keys(view.pages[position / page_tokens], view.tile.head);
            let (register, lane) = ((position - first) / lanes, position % lanes);
            for (pair, word) in gathered[register][lane..].iter_mut().step_by(lanes).take(pairs).enumerate() {
                // SAFETY: the word is inside a tile of the sequence's pages.
                *word = unsafe { words.add(pair * page_tokens + position % page_tokens).read() };
            }
        }
        [gathered[0].as_ptr(), gathered[1].as_ptr()]
    }

    /// Sums the values at `keys` by their `weights`, one register of pairs at a time.
    #[inline(always)]
    fn mix<V: Vector, const ROWS: usize>(
        &self,
        view: &View<'_>,
        keys: &Range<usize>,
        weights: &[Scores; MAX_ROWS],
        partials: &mut [Partial],
    ) {
        let Layer { page_tokens, pairs, .. } = self.layer;
        let (pages, first_token) = (&view.pages[keys.start / page_tokens..], keys.start % page_tokens);
        for pair in (0..pairs).step_by(V::LANES) {
            // A last register that would run past the end steps back, and finds some values again.
            let pair = pair.min(pairs - V::LANES);
            let mut sums = [[V::splat(0.0); 2]; ROWS];
            let (mut column, end, mut token) =
                (keys.start % KEY_BLOCK, keys.start % KEY_BLOCK + keys.len(), first_token);
            for (index, &page) in pages.iter().enumerate() {
                let words = self.layer.values(page, view.tile.head).wrapping_add(token * pairs + pair);
                let coming =
                    self.layer.values(*pages.get(index + 1).unwrap_or(&page), view.tile.head).wrapping_add(pair);
                let count = (page_tokens - token).min(end - column);
                for offset in 0..count {
                    prefetch(coming.wrapping_add(offset * pairs));
                    // SAFETY: the register is inside a tile of the sequence's pages.
                    let both = unsafe { V::load(words.add(offset * pairs).cast()) };
                    let (low, high) = (both.low_bf16(), both.high_bf16());
                    for (sums, weights) in sums.iter_mut().zip(weights) {
                        // SAFETY: `keys` are in one block.
                        let weight = V::splat(unsafe { *weights.0.get_unchecked(column + offset) });
                        *sums = [weight.mul_add(low, sums[0]), weight.mul_add(high, sums[1])];
                    }
                }
                (column, token) = (column + count, 0);
                if column == end {
                    break;
                }
            }
            for (sums, partial) in sums.iter().zip(&mut partials[..ROWS]) {
                sums[0].write(&mut partial.mixed.0[pair..]);
                sums[1].write(&mut partial.mixed.0[pairs + pair..]);
            }
        }
    }

    /// Merges the `partials` of `block` into `totals`. It starts them at a tile's first block and writes them out at its last.
    fn merge<V: Vector>(&self, view: &View<'_>, block: usize, partials: &[Partial], totals: &mut [Partial]) {
        let (head_dim, blocks) = (2 * self.layer.pairs, view.blocks());
        V::compiled(
            #[inline(always)]
            || {
                for (index, query) in view.tile.queries.clone().enumerate() {
                    let total = &mut totals[index];
                    if block == blocks.start {
                        total.clear::<V>(head_dim);
                    }
                    if !within(&view.seen[index], block).is_empty() {
                        total.merge::<V>(&partials[index], head_dim);
                    }
                    if block + 1 == blocks.end {
                        self.write::<V>(self.place(view.tile, query), total);
                    }
                }
            },
        );
    }

    #[inline(always)]
    fn write<V: Vector>(&self, (row, column): (usize, usize), total: &mut Partial) {
        let (mut len, mixed) = (2 * self.layer.pairs, &mut total.mixed.0);
        for at in (0..len).step_by(V::LANES) {
            (V::read(&mixed[at..]) * V::splat(1.0 / total.sum)).write(&mut mixed[at..]);
        }
        // The last head brings the row's padding with it.
        let width = self.layer.heads * self.group_size * len;
        if column + len == width {
            mixed[len..len + BLOCK].fill(0.0);
            len += width.next_multiple_of(BLOCK) - width;
        }
        // SAFETY: the grid has the row, and only this tile has these columns of it.
        unsafe { self.attended.write(row, column, &mixed[..len]) };
    }
}

/// Turns the `scores` of `keys` into weights, which are zero outside `seen`. Returns the highest score and their sum.
#[inline(always)]
fn weigh<V: Vector>(scores: &mut Scores, keys: &Range<usize>, seen: &Range<usize>) -> (f32, f32) {
    let (start, end) = (keys.start / SUM_LANES * SUM_LANES, keys.end.next_multiple_of(SUM_LANES));
    let scores = &mut scores.0[start % KEY_BLOCK..][..end - start];
    let [from, to] = [seen.start, seen.end].map(|position| position.clamp(keys.start, keys.end) - start);
    scores[..from].fill(f32::NEG_INFINITY);
    scores[to..].fill(f32::NEG_INFINITY);
    let (groups, _) = scores.as_chunks_mut::<SUM_LANES>();
    let (mut lanes, mut max) = ([0.0; SUM_LANES], V::splat(f32::NEG_INFINITY));
    for group in &*groups {
        for lane in (0..SUM_LANES).step_by(V::LANES) {
            max = V::read(&group[lane..]).greater(max);
        }
    }
    let max = max.greatest();
    for lane in (0..SUM_LANES).step_by(V::LANES) {
        let mut sum = V::splat(0.0);
        for group in &mut *groups {
            let weight = (V::read(&group[lane..]) - V::splat(max)).exp2();
            weight.write(&mut group[lane..]);
            sum = sum + weight;
        }
        sum.write(&mut lanes[lane..]);
    }
    (max, fold_lanes(lanes))
}
