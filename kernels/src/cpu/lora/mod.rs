//! LoRA on the CPU. Before a product, one job works out what each row's adapter adds to it. The product's epilogue then adds
//! that, so a row with no adapter takes the same operations as ever.
//!
//! The rows of one adapter are taken together wherever they are in the batch, so a step reads each adapter once.

mod pack;
mod product;

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use baton_program::{MatrixId, MatrixSpec};

pub use self::pack::PackedAdapter;
use self::pack::{LowRank, first_up};
use self::product::Inputs;
use super::memory::{Aligned, BLOCK, Grid, SendPtr};
use super::plan::Row;
use super::thread_pool::{ThreadPool, part};
use super::vector::{Vector, with_rows};

/// With fewer tiles than this for each thread, threads share a tile.
const TILES_PER_THREAD: usize = 2;
/// A tile is shared only in parts that read at least this many weights, since sharing takes a second job.
const SHARED_WEIGHTS: usize = 32 << 10;

thread_local! {
    static INPUTS: RefCell<Aligned> = RefCell::default();
}

/// What adapters add to the products of a step's rows with one matrix.
#[derive(Clone, Copy)]
pub struct Updates {
    /// By row. A column that is not adapted has -0, which changes no sum.
    grid: Grid,
    /// From a gate's column to its up's, if the matrix is gated.
    first_up: Option<usize>,
    /// For each row, whether it has any.
    is_adapted: SendPtr<bool>,
}

impl Updates {
    /// Those of the outputs from `column` on.
    pub fn after(self, column: usize) -> Self {
        Self { grid: self.grid.after(column), ..self }
    }

    /// Adds them to the low and the high sums of a panel that starts at `column`.
    ///
    /// # Safety
    /// The step must have the row, and the matrix the panel. The workspace must not have been used since they were made.
    #[inline(always)]
    pub unsafe fn add<V: Vector>(&self, row: usize, column: usize, [low, high]: [V; 2]) -> [V; 2] {
        // SAFETY: the caller's promise.
        unsafe {
            if !*self.is_adapted.at(row) {
                return [low, high];
            }
            let start = self.grid.at(row, column);
            [low + V::load(start), high + V::load(start.add(self.first_up.unwrap_or(V::LANES)))]
        }
    }
}

/// The memory that updates are made in. It grows with the largest step that has had an adapter.
#[derive(Default)]
pub struct Workspace {
    reduced: Aligned,
    updates: Aligned,
    is_adapted: Vec<bool>,
}

/// The rows of a step that have each of its adapters.
#[derive(Default)]
pub struct AdaptedRows(Vec<(Arc<PackedAdapter>, Vec<usize>)>);

impl AdaptedRows {
    /// `adapters` has the adapter of each chunk.
    pub fn new(rows: &[Row], adapters: &[Option<Arc<PackedAdapter>>]) -> Self {
        let (mut groups, mut first) = (Self::default().0, 0);
        for of_chunk in rows.chunk_by(|a, b| a.chunk == b.chunk) {
            let own = first..first + of_chunk.len();
            first = own.end;
            let Some(adapter) = &adapters[of_chunk[0].chunk as usize] else { continue };
            match groups.iter_mut().find(|(other, _)| Arc::ptr_eq(other, adapter)) {
                Some((_, rows)) => rows.extend(own),
                None => groups.push((Arc::clone(adapter), own.collect())),
            }
        }
        Self(groups)
    }

    /// Cuts the rows whose adapters update `matrix` into tiles of at most `most` rows.
    fn tiles(&self, matrix: MatrixId, most: usize) -> Vec<Tile<'_>> {
        let mut tiles = Vec::new();
        for (adapter, rows) in &self.0 {
            let (Some(weights), count) = (adapter.of(matrix), rows.len().div_ceil(most)) else { continue };
            tiles.extend((0..count).map(|index| Tile { weights, rows: &rows[part(rows.len(), count, index)] }));
        }
        tiles
    }
}

/// The low-rank products that go with one matrix of the program.
pub struct LowRankProducts<'a> {
    pub adapted: &'a AdaptedRows,
    pub matrix: MatrixId,
    pub spec: &'a MatrixSpec,
    /// The matrix's operands, as f32 and laid out by block.
    pub input: Grid,
    pub rows: usize,
}

impl LowRankProducts<'_> {
    /// `None` if no row's adapter updates the matrix.
    ///
    /// # Safety
    /// The adapters must be packed for `V`, and the input must hold the rows.
    pub unsafe fn run<V: Vector>(&self, workspace: &mut Workspace, pool: &mut ThreadPool) -> Option<Updates> {
        let tiles = self.adapted.tiles(self.matrix, tile_rows::<V>());
        let ranks = tiles.iter().map(|tile| tile.weights.a.outputs).max()?;
        let first_up = self.spec.is_gated.then(|| first_up(self.spec));
        let width = first_up.map_or(self.spec.outputs(), |first_up| 2 * first_up);
        let grid = |memory: &mut Aligned, width| {
            Grid::by_row(SendPtr(memory.take(Grid::capacity(self.rows, width)).as_mut_ptr()), width)
        };
        let (reduced, updates) = (grid(&mut workspace.reduced, ranks), grid(&mut workspace.updates, width));
        workspace.is_adapted.clear();
        workspace.is_adapted.resize(self.rows, false);
        tiles.iter().flat_map(|tile| tile.rows).for_each(|&row| workspace.is_adapted[row] = true);

        let grids = Grids { input: self.input, reduced, updates };
        let wanted = if pool.threads() == 1 { 1 } else { (TILES_PER_THREAD * pool.threads()).div_ceil(tiles.len()) };
        let shares = wanted.min(ranks * (self.spec.inputs + width) / SHARED_WEIGHTS).max(1);
        let jobs: &[&[Phase]] =
            if shares == 1 { &[&[Phase::Reduce, Phase::Expand]] } else { &[&[Phase::Reduce], &[Phase::Expand]] };
        for phases in jobs {
            pool.run(tiles.len() * shares, 1, &|items| {
                for (item, &phase) in items.flat_map(|item| phases.iter().map(move |phase| (item, phase))) {
                    // SAFETY: the caller's promise, and only this task has this share of this tile's rows.
                    unsafe {
                        tiles[item / shares].run::<V>(phase, Share { index: item % shares, count: shares }, grids)
                    };
                }
            });
        }
        Some(Updates { grid: updates, first_up, is_adapted: SendPtr(workspace.is_adapted.as_mut_ptr()) })
    }
}

/// A row takes three registers: its total and two chains.
const fn tile_rows<V: Vector>() -> usize {
    V::ROWS * 2 / 3
}

#[derive(Clone, Copy)]
struct Grids {
    input: Grid,
    /// The inputs times A, as operands.
    reduced: Grid,
    updates: Grid,
}

#[derive(Clone, Copy)]
enum Phase {
    /// The product with A.
    Reduce,
    /// The products with each B.
    Expand,
}

/// One task's part of a tile's outputs.
#[derive(Clone, Copy)]
struct Share {
    index: usize,
    count: usize,
}

impl Share {
    /// Its outputs, of so many. They start at a panel.
    #[inline(always)]
    fn of<V: Vector>(self, outputs: usize) -> Range<usize> {
        let panels = part(outputs.div_ceil(V::LANES), self.count, self.index);
        outputs.min(panels.start * V::LANES)..outputs.min(panels.end * V::LANES)
    }
}

/// Some rows that have the same adapter.
struct Tile<'a> {
    weights: &'a LowRank,
    rows: &'a [usize],
}

impl Tile<'_> {
    /// # Safety
    /// The weights must be packed for `V`. The grids must hold the rows, and nothing else may use this share of them.
    unsafe fn run<V: Vector>(&self, phase: Phase, share: Share, grids: Grids) {
        INPUTS.with_borrow_mut(|room| {
            with_rows!(V, self.rows.len(), ROWS => if const { ROWS <= tile_rows::<V>() } {
                V::compiled(
                    #[inline(always)]
                    // SAFETY: the caller's promise.
                    || unsafe {
                        match phase {
                            Phase::Reduce => self.reduce::<V, ROWS>(share, grids, room),
                            Phase::Expand => self.expand::<V, ROWS>(share, grids, room),
                        }
                    },
                );
            });
        });
    }

    /// # Safety
    /// As for [`run`](Self::run).
    #[inline(always)]
    unsafe fn reduce<V: Vector, const ROWS: usize>(&self, share: Share, grids: Grids, room: &mut Aligned) {
        let (a, rows) = (&self.weights.a, &self.rows[..ROWS]);
        let (own, room) = (share.of::<V>(a.outputs), room.take(Inputs::<ROWS>::room(a.inputs)));
        if own.is_empty() {
            return;
        }
        // SAFETY: the caller's promise. Both grids are padded to whole blocks.
        unsafe {
            let inputs = Inputs::<ROWS>::new::<V>(room, a.inputs, |row, first| grids.input.at(rows[row], first));
            for first in own.step_by(V::LANES) {
                for (&row, sums) in rows.iter().zip(inputs.times::<V>(a, first)) {
                    sums.operand().store(grids.reduced.at(row, first));
                }
            }
        }
    }

    /// # Safety
    /// As for [`run`](Self::run). All shares of the tile must have been reduced.
    #[inline(always)]
    unsafe fn expand<V: Vector, const ROWS: usize>(&self, share: Share, grids: Grids, room: &mut Aligned) {
        let (rows, Grids { reduced, updates, .. }) = (&self.rows[..ROWS], grids);
        for (index, part) in self.weights.parts.iter().enumerate() {
            let (own, updates) = (share.of::<V>(part.columns.len()), updates.after(part.columns.start));
            // SAFETY: the caller's promise. A row of either grid has two spare blocks after its last column.
            unsafe {
                // A gated product's padding is an operand, so it must stay zero.
                if share.index == 0 {
                    let next = self.weights.parts.get(index + 1).map(|next| next.columns.start);
                    let padding = next.map_or(2 * BLOCK, |next| next - part.columns.end);
                    rows.iter().for_each(|&row| updates.after(part.columns.len()).row(row, padding).fill(-0.0));
                }
                let Some(b) = part.b.as_ref().filter(|_| !own.is_empty()) else {
                    rows.iter().for_each(|&row| updates.after(own.start).row(row, own.len()).fill(-0.0));
                    continue;
                };
                let (room, scale) = (room.take(Inputs::<ROWS>::room(b.panels.inputs)), V::splat(b.scale));
                let ranks = |row: usize, first| reduced.at(rows[row], b.first_rank + first).cast_const();
                let inputs = Inputs::<ROWS>::new::<V>(room, b.panels.inputs, ranks);
                let starts: [*mut f32; ROWS] = std::array::from_fn(|row| updates.at(rows[row], 0));
                for first in own.clone().step_by(V::LANES) {
                    for (start, sums) in starts.into_iter().zip(inputs.times::<V>(&b.panels, first)) {
                        store_up_to(sums * scale, start.add(first), own.end - first);
                    }
                }
            }
        }
    }
}

/// Stores at most `count` of the lanes. The next part's columns follow at once, and may be another task's.
///
/// # Safety
/// So many values must be writable.
#[inline(always)]
unsafe fn store_up_to<V: Vector>(values: V, to: *mut f32, count: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        if count >= V::LANES {
            values.store(to);
        } else {
            let mut lanes = [0.0; BLOCK];
            values.write(&mut lanes);
            to.copy_from_nonoverlapping(lanes.as_ptr(), count);
        }
    }
}
