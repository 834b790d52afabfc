//! Paged attention on the CPU, with grouped queries (GQA), sliding windows and an online softmax.
//!
//! A tile is some queries of one sequence that share a KV head, whether they are the heads of one token or of several.
//! Each block of keys gives each query a [`PartialAttention`] that depends on nothing else, and these merge left
//! to right.

mod block;
mod coded;
mod softmax;
mod stream;
mod wide;

use std::array;
use std::cell::RefCell;
use std::f32::consts::LOG2_E;
use std::ops::{Range, RangeInclusive};

use baton_hicache::PageId;
use baton_program::{KvType, SCALE_BLOCK};

use self::block::{Head, Keys, Padded, Scratch, TileView, within};
pub use self::block::{PartialAttention, word_values};
use self::wide::StagedBlock;
use super::kv::KvLayer;
use super::kv_codes::{Fp8, Int8};
use super::memory::{BLOCK, Grid, SendPtr};
use super::operands::pair;
use super::plan::Row;
use super::thread_pool::{ThreadPool, part};
use super::vector::{MAX_ROWS, Vector};
use crate::reference::operand;

/// With fewer tiles than this for each thread, their key blocks are shared out instead (split-KV, or flash-decoding).
const TILES_PER_THREAD: usize = 4;
/// The most partial results that are kept when blocks are shared out, which bounds their memory.
const MAX_PARTIALS: usize = 4096;
/// A tile with this many queries [stages](wide) its keys and values once. Any other tile fits in registers.
const WIDE_QUERIES: RangeInclusive<usize> = 36..=240;

/// Consecutive queries of one KV head, numbered `row * group_size + head_in_group`.
pub struct Tile {
    head: usize,
    queries: Range<usize>,
}

/// Cuts the queries of `rows` into tiles. Neighbours share keys.
pub fn tiles<V: Vector>(rows: &[Row], layer: &KvLayer, group_size: usize, threads: usize) -> Vec<Tile> {
    let (mut tiles, mut first) = (Vec::new(), 0);
    for chunk in rows.chunk_by(|a, b| a.chunk == b.chunk) {
        let queries = chunk.len() * group_size;
        // The same number for each thread, over all the heads.
        let shares_evenly = |count: &usize| (count * layer.heads).is_multiple_of(threads);
        let wide = (queries.div_ceil(*WIDE_QUERIES.end())..).find(shares_evenly).expect("some count does");
        let is_wide = wide::suits::<V>(layer) && WIDE_QUERIES.contains(&(queries / wide));
        let count = if is_wide { wide } else { queries.div_ceil(V::ROWS) };
        for head in 0..layer.heads {
            // Later queries see more keys. Taking them first leaves the threads little to wait for at the end.
            let parts = (0..count).rev().map(|index| part(queries, count, index));
            tiles.extend(parts.map(|part| Tile { head, queries: first + part.start..first + part.end }));
        }
        first += queries;
    }
    tiles
}

/// Finds the partial result of `block` for each of the `queries`, with the kernel that suits the layer.
#[inline(always)]
fn attend_block<V: Vector>(
    view: &TileView<'_>,
    block: usize,
    queries: &[Head],
    scratch: &mut Scratch,
    partials: &mut [PartialAttention],
) {
    match view.layer.kv_type {
        KvType::Int8 => coded::attend::<V, Int8<V>>(view, block, queries, scratch, partials),
        KvType::Fp8E4m3 => coded::attend::<V, Fp8<V>>(view, block, queries, scratch, partials),
        KvType::Bf16 if const { V::HAS_PAIRS } && stream::suits::<V>(view.layer) => {
            stream::attend::<V>(view, block, queries, scratch, partials);
        }
        KvType::Bf16 => view.attend::<V>(block, queries, scratch, partials),
    }
}

/// One thread's working memory.
struct Workspace {
    /// The tile's queries, scaled so that a score is a base-2 exponent, and rounded. With [`Vector::HAS_PAIRS`], two
    /// share a word.
    queries: Vec<Head>,
    scratch: Box<Scratch>,
    wide: StagedBlock,
    /// Each query's result over one block.
    partials: Vec<PartialAttention>,
    /// Each query's result over the blocks so far.
    totals: Vec<PartialAttention>,
}

thread_local! {
    static WORKSPACE: RefCell<Workspace> = RefCell::new(Workspace {
        queries: Vec::new(),
        scratch: Box::new(Scratch::EMPTY),
        wide: StagedBlock::default(),
        partials: vec![PartialAttention::EMPTY; MAX_ROWS],
        totals: vec![PartialAttention::EMPTY; MAX_ROWS],
    });
}

/// `attended` = causal attention of the queries in `qkv` over `layer`.
pub struct Attention<'a> {
    pub layer: KvLayer,
    pub rows: &'a [Row],
    pub tiles: &'a [Tile],
    /// The page table of each chunk.
    pub pages: &'a [&'a [PageId]],
    pub qkv: Grid,
    pub attended: Grid,
    /// Where in `attended` this rank's heads start.
    pub first_column: usize,
    /// Query heads for each KV head.
    pub group_size: usize,
    pub scale: f32,
    /// One for each of this rank's query heads.
    pub sinks: Option<&'a [f32]>,
}

impl Attention<'_> {
    /// `partials` is only scratch memory.
    ///
    /// # Safety
    /// The tiles must be those of the rows for `V`. The grids must hold the rows, `qkv` by row. Each chunk must have
    /// pages of the arena up to its last row. Nothing else may write to any of these meanwhile.
    pub unsafe fn run<V: Vector>(&self, partials: &mut Vec<PartialAttention>, pool: &mut ThreadPool) {
        let is_wide = |tile: &Tile| const { wide::width::<V>() > 0 } && tile.queries.len() > V::ROWS;
        let are_few = pool.threads() > 1 && self.tiles.len() < TILES_PER_THREAD * pool.threads();
        if are_few && !self.tiles.iter().any(is_wide) {
            let views: Vec<_> = (0..self.tiles.len()).map(|index| self.view(&self.tiles[index], index)).collect();
            let count: usize = views.iter().map(|view| view.blocks().len() * view.queries).sum();
            if count <= MAX_PARTIALS && views.iter().any(|view| view.blocks().len() > 1) {
                partials.resize(count.max(partials.len()), PartialAttention::EMPTY);
                return self.by_block::<V>(&views, partials, pool);
            }
        }
        pool.run(self.tiles.len(), 1, &|indices| {
            WORKSPACE.with_borrow_mut(|workspace| {
                for index in indices {
                    let tile = &self.tiles[index];
                    self.load_queries::<V>(tile, &mut workspace.queries);
                    if const { wide::width::<V>() == 2 } && is_wide(tile) {
                        self.wide_tile::<V, 2>(index, workspace);
                    } else if const { wide::width::<V>() == 4 } && is_wide(tile) {
                        self.wide_tile::<V, 4>(index, workspace);
                    } else {
                        self.small_tile::<V>(index, workspace);
                    }
                }
            });
        });
    }

    fn small_tile<V: Vector>(&self, index: usize, workspace: &mut Workspace) {
        let (tile, Workspace { queries, scratch, partials, totals, .. }) = (&self.tiles[index], workspace);
        let view = self.view(tile, index);
        for block in view.blocks() {
            attend_block::<V>(&view, block, queries, scratch, partials);
            self.merge::<V>(tile, &view, block, partials, totals);
        }
    }

    /// Each block is staged, and then the tile's parts take it in turn, `WIDTH` registers at a time.
    fn wide_tile<V: Vector, const WIDTH: usize>(&self, index: usize, workspace: &mut Workspace) {
        let (tile, Workspace { queries, scratch, wide, partials, totals }) = (&self.tiles[index], workspace);
        let (whole, Range { start, end }) = (self.view(tile, index), tile.queries.clone());
        totals.resize(totals.len().max(end - start), PartialAttention::EMPTY);
        let count = (end - start).div_ceil(2 * V::ROWS / WIDTH);
        let parts: Vec<_> = (0..count)
            .map(|at| {
                let own = part(end - start, count, at);
                let tile = Tile { head: tile.head, queries: start + own.start..start + own.end };
                (self.view(&tile, index), tile, own)
            })
            .collect();
        for block in whole.blocks() {
            wide.fill::<V, WIDTH>(&whole, block, &mut scratch.gathered);
            for (view, tile, own) in parts.iter().filter(|(view, ..)| view.blocks().contains(&block)) {
                wide.attend::<V, WIDTH>(view, block, &queries[own.clone()], scratch, partials);
                self.merge::<V>(tile, view, block, partials, &mut totals[own.clone()]);
            }
        }
    }

    fn by_block<V: Vector>(&self, views: &[TileView<'_>], partials: &mut [PartialAttention], pool: &mut ThreadPool) {
        let (mut items, mut next) = (Vec::new(), 0);
        for (tile, view) in self.tiles.iter().zip(views) {
            for block in view.blocks() {
                items.push((tile, view, block, next..next + view.queries));
                next += view.queries;
            }
        }
        let room = SendPtr(partials[..next].as_mut_ptr());
        pool.run(items.len(), 1, &|indices| {
            WORKSPACE.with_borrow_mut(|workspace| {
                for (tile, view, block, slots) in &items[indices] {
                    // SAFETY: the slots are in `partials`, and only this item has them.
                    let partials = unsafe { std::slice::from_raw_parts_mut(room.at(slots.start), slots.len()) };
                    self.load_queries::<V>(tile, &mut workspace.queries);
                    attend_block::<V>(view, *block, &workspace.queries, &mut workspace.scratch, partials);
                }
            });
        });
        WORKSPACE.with_borrow_mut(|workspace| {
            for (tile, view, block, slots) in items {
                self.merge::<V>(tile, view, block, &partials[slots], &mut workspace.totals);
            }
        });
    }

    /// `tile` is tile number `index`, or a part of it.
    fn view(&self, tile: &Tile, index: usize) -> TileView<'_> {
        let next = &self.tiles[(index + 1) % self.tiles.len()];
        let mut queries = tile.queries.clone();
        let seen = array::from_fn(|_| queries.next().map_or(0..0, |query| self.seen(query)));
        TileView { layer: &self.layer, queries: tile.queries.len(), seen, keys: self.keys(tile), next: self.keys(next) }
    }

    fn keys(&self, &Tile { head, ref queries }: &Tile) -> Keys<'_> {
        let pages = self.pages[self.rows[queries.start / self.group_size].chunk as usize];
        Keys { pages, head, positions: self.seen(queries.start).start..self.seen(queries.end - 1).end }
    }

    fn seen(&self, query: usize) -> Range<usize> {
        let end = self.rows[query / self.group_size].position as usize + 1;
        end.saturating_sub(self.layer.window)..end
    }

    /// The row and the first column of one of a tile's queries.
    #[inline(always)]
    fn place(&self, tile: &Tile, query: usize) -> (usize, usize) {
        (query / self.group_size, (tile.head * self.group_size + query % self.group_size) * 2 * self.layer.pairs)
    }

    fn load_queries<V: Vector>(&self, tile: &Tile, queries: &mut Vec<Head>) {
        queries.resize(queries.len().max(tile.queries.len()), Padded([0.0; _]));
        let head_dim = 2 * self.layer.pairs;
        let padding = head_dim / word_values::<V>()..head_dim.next_multiple_of(SCALE_BLOCK) / word_values::<V>();
        V::compiled(
            #[inline(always)]
            || {
                for (query, scaled) in tile.queries.clone().zip(queries) {
                    let (row, column) = self.place(tile, query);
                    // SAFETY: the row has the query.
                    let values = unsafe { std::slice::from_raw_parts(self.qkv.at(row, column), head_dim) };
                    let scale = self.scale * LOG2_E;
                    if V::HAS_PAIRS {
                        for (word, &[first, second]) in scaled.0.iter_mut().zip(values.as_chunks().0) {
                            *word = pair(operand(first * scale), operand(second * scale));
                        }
                    } else {
                        for (word, &value) in scaled.0.iter_mut().zip(values) {
                            *word = operand(value * scale);
                        }
                    }
                    // An 8-bit key is padded to whole blocks.
                    scaled.0[padding.clone()].fill(0.0);
                }
            },
        );
    }

    /// Merges `block`'s `partials` into `totals`, which start at a tile's first block and are written out at its last.
    fn merge<V: Vector>(
        &self,
        tile: &Tile,
        view: &TileView<'_>,
        block: usize,
        partials: &[PartialAttention],
        totals: &mut [PartialAttention],
    ) {
        let (head_dim, blocks) = (2 * self.layer.pairs, view.blocks());
        V::compiled(
            #[inline(always)]
            || {
                let (totals, partials) = (&mut totals[..view.queries], &partials[..view.queries]);
                if block == blocks.start {
                    for (total, query) in totals.iter_mut().zip(tile.queries.clone()) {
                        let sink = self.sinks.map(|sinks| sinks[tile.head * self.group_size + query % self.group_size]);
                        total.clear::<V>(head_dim, sink);
                    }
                }
                // The shares of all queries' totals and blocks are found together.
                let mut shares = [[0.0; BLOCK]; 2];
                for (index, (total, partial)) in totals.iter().zip(partials).enumerate() {
                    let max = total.max.max(partial.max);
                    (shares[0][index], shares[1][index]) = (total.max - max, partial.max - max);
                }
                for lane in (0..view.queries).step_by(V::LANES) {
                    for shares in &mut shares {
                        V::read(&shares[lane..]).exp2().write(&mut shares[lane..]);
                    }
                }
                for (index, (total, partial)) in totals.iter_mut().zip(partials).enumerate() {
                    if !within(&view.seen[index], block).is_empty() {
                        total.merge::<V>(partial, [shares[0][index], shares[1][index]], head_dim);
                    }
                }
                if block + 1 == blocks.end {
                    for (total, query) in totals.iter_mut().zip(tile.queries.clone()) {
                        self.write(self.place(tile, query), total.finish::<V>(head_dim));
                    }
                }
            },
        );
    }

    #[inline(always)]
    fn write(&self, (row, column): (usize, usize), head: &[f32]) {
        let width = self.layer.heads * self.group_size * head.len();
        // SAFETY: the grid has the row, and only this tile has these columns of it. The last head has the padding too.
        unsafe {
            self.attended.write(row, self.first_column + column, head);
            if column + head.len() == width {
                self.attended.pad(row, self.first_column + width);
            }
        }
    }
}
