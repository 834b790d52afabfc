//! The products with B, which the epilogue of a matrix product adds to its sums.
//!
//! Made in a job of their own, they would have to pass from one core's cache to another's, which takes longer than making them.

use std::array;
use std::ops::Range;

use super::pack::Expansion;
use super::product::Inputs;
use crate::cpu::memory::{BLOCK, Grid};
use crate::cpu::vector::Vector;

/// What adapters add to the products of a step's rows with one matrix.
pub struct Updates<'a> {
    /// The rows, ascending, of each adapter that updates the matrix.
    pub(super) rows: Vec<&'a [usize]>,
    /// `[part][adapter]`.
    pub(super) expansions: Vec<Option<Expansion>>,
    /// Each row's products with its A, as operands.
    pub(super) reduced: Grid,
    /// The same, two in a word. A matrix of integers may be multiplied with other instructions than A was.
    pub(super) paired: Grid,
    /// Where each of the matrix's parts starts among its outputs, and where the last one ends.
    pub(super) edges: Vec<usize>,
    pub(super) is_gated: bool,
}

/// Some outputs of one part.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    pub part: usize,
    /// The first one's index in the part.
    pub first: usize,
}

impl Updates<'_> {
    /// Adds them to the `sums` of the rows from `first_row` on, in the panel that starts at `column`.
    ///
    /// # Safety
    /// The rows' products with A must be in their grids.
    #[inline(always)]
    pub unsafe fn add<V: Vector>(&self, first_row: usize, column: usize, sums: &mut [[V; 2]]) {
        for half in 0..2 {
            let (Piece { mut part, mut first }, mut done) = (self.piece(column, half, V::LANES), 0);
            // A register mostly holds one register of one part's B, but it may start inside one, and run on into other parts.
            let parts = if self.is_gated { half + 1 } else { self.edges.len() - 1 };
            while done < V::LANES && part < parts {
                let (left, skipped) =
                    ((self.edges[part + 1] - self.edges[part]).saturating_sub(first), first % V::LANES);
                let count = left.min(V::LANES - done.max(skipped));
                let mut band = Band { first_row, half, sums, lanes: done..done + count, skipped };
                let piece = Piece { part, first: first - skipped };
                // SAFETY: the caller's promise, and the part has these outputs.
                unsafe {
                    if count == V::LANES {
                        self.add_piece::<V, true>(piece, &mut band);
                    } else if count > 0 {
                        V::compiled(
                            #[inline(always)]
                            || self.add_piece::<V, false>(piece, &mut band),
                        );
                    }
                }
                done += count;
                (part, first) = if count == left { (part + 1, 0) } else { (part, first + count) };
            }
        }
    }

    /// Where the low or the high register of the panel at `column` starts. In the padding, its part is past the last.
    #[inline(always)]
    pub(super) fn piece(&self, column: usize, half: usize, lanes: usize) -> Piece {
        if self.is_gated {
            return Piece { part: half, first: column };
        }
        let column = column + half * lanes;
        let part = self.edges[1..].partition_point(|&end| end <= column);
        Piece { part, first: column - self.edges[part] }
    }

    /// Each adapter's B for `part`. Past the last part there are none.
    #[inline(always)]
    pub(super) fn of_part(&self, part: usize) -> &[Option<Expansion>] {
        self.expansions.get(part * self.rows.len()..(part + 1) * self.rows.len()).unwrap_or_default()
    }

    /// # Safety
    /// As for [`add`](Self::add). The piece must start a register of its part's outputs.
    #[inline(always)]
    unsafe fn add_piece<V: Vector, const IS_WHOLE: bool>(&self, piece: Piece, band: &mut Band<'_, V>) {
        let own = band.first_row..band.first_row + band.sums.len();
        for (expansion, &(mut rows)) in self.of_part(piece.part).iter().zip(&self.rows) {
            let Some(expansion) = expansion else { continue };
            if rows[0] < own.start || rows[rows.len() - 1] >= own.end {
                rows = &rows[rows.partition_point(|&row| row < own.start)..rows.partition_point(|&row| row < own.end)];
            }
            let (twos, rest) = rows.as_chunks::<2>();
            // SAFETY: the caller's promise.
            unsafe {
                for &rows in twos {
                    band.add::<2, IS_WHOLE>(rows, self.products(expansion, piece.first, rows));
                }
                if let &[row] = rest {
                    band.add::<1, IS_WHOLE>([row], self.products(expansion, piece.first, [row]));
                }
            }
        }
    }

    /// # Safety
    /// As for [`add_piece`](Self::add_piece).
    #[inline(always)]
    unsafe fn products<V: Vector, const ROWS: usize>(
        &self,
        &Expansion { ref b, first_rank, scale }: &Expansion,
        first: usize,
        rows: [usize; ROWS],
    ) -> [V; ROWS] {
        let (grid, at) = if V::HAS_PAIRS { (self.paired, first_rank / 2) } else { (self.reduced, first_rank) };
        let rows = array::from_fn(|index| grid.at(rows[index], 0).wrapping_add(at).cast_const());
        // SAFETY: the caller's promise.
        let mut products =
            unsafe { Inputs { rows, block_stride: BLOCK, are_paired: V::HAS_PAIRS }.times::<V, false>(b, first) };
        for product in &mut products {
            *product = *product * V::splat(scale);
        }
        products
    }
}

/// The sums that one piece is added to.
struct Band<'a, V> {
    first_row: usize,
    half: usize,
    sums: &'a mut [[V; 2]],
    /// The lanes that get it, and the first lane of its products that they take.
    lanes: Range<usize>,
    skipped: usize,
}

impl<V: Vector> Band<'_, V> {
    #[inline(always)]
    fn add<const ROWS: usize, const IS_WHOLE: bool>(&mut self, rows: [usize; ROWS], products: [V; ROWS]) {
        for index in 0..ROWS {
            let sums = &mut self.sums[rows[index] - self.first_row][self.half];
            if IS_WHOLE {
                *sums = *sums + products[index];
                continue;
            }
            let [mut lanes, mut updates] = [[0.0; BLOCK]; 2];
            sums.write(&mut lanes);
            products[index].write(&mut updates);
            lanes[self.lanes.clone()].iter_mut().zip(&updates[self.skipped..]).for_each(|(sum, update)| *sum += update);
            *sums = V::read(&lanes);
        }
    }
}
