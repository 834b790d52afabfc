//! LoRA on the CPU. Before a product, one job multiplies the adapted rows by their A. The product's epilogue then
//! [adds](updates) what B makes of that, so a row with no adapter takes the same operations as ever.
//!
//! The rows of one adapter are taken together wherever they are in the batch, so a step reads each adapter once.

mod pack;
mod prefetch;
mod product;
mod updates;

use std::array;
use std::ops::Range;
use std::sync::Arc;

use baton_program::{MatrixId, MatrixSpec};

pub use self::pack::PackedAdapter;
use self::pack::Panels;
pub use self::prefetch::AdapterPrefetcher;
use self::product::Inputs;
pub use self::updates::Updates;
use super::memory::{Aligned, BLOCK, Grid, SendPtr};
use super::operands::pair;
use super::plan::Row;
use super::thread_pool::{ThreadPool, part};
use super::vector::{Vector, with_rows};

/// Threads share a tile only in parts that read at least this many weights.
const TASK_WEIGHTS: usize = 16 << 10;

/// Holds the products with A. It grows with the largest step that has had an adapter.
#[derive(Default)]
pub struct Workspace([Aligned; 2]);

/// The rows of a step that have each of its adapters.
pub struct AdaptedRows(Vec<(Arc<PackedAdapter>, Vec<usize>)>);

impl AdaptedRows {
    /// `adapters` has the adapter of each chunk.
    pub fn new(rows: &[Row], adapters: &[Option<Arc<PackedAdapter>>]) -> Self {
        let (Self(mut groups), mut first) = (Self(Vec::new()), 0);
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

    /// Multiplies each row of `input` by its adapter's A for `matrix`. `None` if no row's adapter has one.
    ///
    /// # Safety
    /// `input` must hold the rows of the matrix's operands, with zeros in their padding.
    pub unsafe fn reduce<'a, V: Vector>(
        &'a self,
        (matrix, spec): (MatrixId, &MatrixSpec),
        input: Operands,
        workspace: &'a mut Workspace,
        pool: &mut ThreadPool,
    ) -> Option<Updates<'a>> {
        let (adapters, rows): (Vec<_>, Vec<_>) =
            self.0.iter().filter_map(|(adapter, rows)| Some((adapter.of(matrix)?, &rows[..]))).unzip();
        let ranks = adapters.iter().map(|weights| weights.a.outputs).max()?;
        let capacity = Grid::capacity(input.rows, ranks);
        let [reduced, paired] =
            workspace.0.each_mut().map(|room| Grid::by_row(SendPtr(room.take(capacity).as_mut_ptr()), ranks));
        let mut tiles = Vec::new();
        for (weights, rows) in adapters.iter().zip(&rows) {
            let count = rows.len().div_ceil(tile_rows::<V>());
            tiles.extend((0..count).map(|index| Tile { a: weights.a, rows: &rows[part(rows.len(), count, index)] }));
        }
        let most = (ranks * spec.inputs / TASK_WEIGHTS).min(ranks.div_ceil(BLOCK));
        let shares = pool.threads().div_ceil(tiles.len()).min(most).max(1);
        pool.run(tiles.len() * shares, 1, &|items| {
            for item in items {
                let tile = &tiles[item / shares];
                let panels = part(tile.a.outputs.div_ceil(BLOCK), shares, item % shares);
                // SAFETY: the caller's promise, and only this task has these panels of this tile's rows.
                unsafe { tile.run::<V>(panels, input, [reduced, paired]) };
            }
        });
        let (mut expansions, mut edges) = (Vec::with_capacity(spec.parts.len() * adapters.len()), vec![0]);
        for (index, part) in spec.parts.iter().enumerate() {
            expansions.extend(adapters.iter().map(|weights| weights.parts[index]));
            edges.push(edges[index] + part.own.len());
        }
        Some(Updates { rows, expansions, reduced, paired, edges, is_gated: spec.is_gated })
    }
}

/// The inputs of a product, laid out by block.
#[derive(Clone, Copy)]
pub struct Operands {
    pub grid: Grid,
    pub rows: usize,
    /// As in [`Inputs`]. Only a path that [has pairs](Vector::HAS_PAIRS) takes them so.
    pub are_paired: bool,
}

/// A row takes three registers: its total and two chains.
const fn tile_rows<V: Vector>() -> usize {
    V::ROWS * 2 / 3
}

/// Some rows that have the same adapter.
struct Tile<'a> {
    a: Panels,
    rows: &'a [usize],
}

impl Tile<'_> {
    /// Multiplies its rows of `input` by some `panels` of A. The `outputs` get the operands plain, and in pairs.
    ///
    /// # Safety
    /// The grids must hold the rows, and nothing else may use these panels' outputs.
    unsafe fn run<V: Vector>(&self, panels: Range<usize>, input: Operands, outputs: [Grid; 2]) {
        with_rows!(V, self.rows.len(), ROWS => if const { ROWS <= tile_rows::<V>() } {
            let rows = array::from_fn(|index| input.grid.at(self.rows[index], 0).cast_const());
            let inputs = |are_paired| Inputs::<ROWS> { rows, block_stride: input.grid.block_stride, are_paired };
            V::compiled(
                #[inline(always)]
                // SAFETY: the caller's promise.
                || unsafe {
                    if const { V::HAS_PAIRS } && input.are_paired {
                        self.multiply::<V, ROWS>(panels, inputs(true), outputs);
                    } else {
                        self.multiply::<V, ROWS>(panels, inputs(false), outputs);
                    }
                },
            );
        });
    }

    /// # Safety
    /// As for [`run`](Self::run).
    #[inline(always)]
    unsafe fn multiply<V: Vector, const ROWS: usize>(
        &self,
        panels: Range<usize>,
        inputs: Inputs<ROWS>,
        [reduced, paired]: [Grid; 2],
    ) {
        for first in (panels.start * BLOCK..self.a.outputs.min(panels.end * BLOCK)).step_by(V::LANES) {
            // SAFETY: the caller's promise. The grids are padded to whole blocks.
            unsafe {
                for (&row, sums) in self.rows.iter().zip(inputs.times::<V, true>(&self.a, first)) {
                    let operands = reduced.after(first).row(row, V::LANES);
                    sums.operand().write(operands);
                    let words = paired.after(first / 2).row(row, V::LANES / 2);
                    words
                        .iter_mut()
                        .zip(operands.as_chunks().0)
                        .for_each(|(word, &[even, odd])| *word = pair(even, odd));
                }
            }
        }
    }
}
