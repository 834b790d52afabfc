//! Lays a product's inputs out as its matrix takes them, once for all the panels that use them.

use std::ops::Range;

use baton_program::{QUANTIZED_BLOCK, ROUNDER};

use super::integers::splat_bits;
use super::matrix::Matrix;
pub use super::matrix::OperandLayout;
use super::memory::{BLOCK, Grid};
use super::thread_pool::Workers;
use super::vector::{LINE, Vector, prefetch, prefetch_to_write};
use crate::reference::LEAST_OPERAND;

/// Values that are worth a task.
const TASK_VALUES: usize = 16 << 10;

/// How far ahead lines are prefetched. Most were last in another core's cache.
const AHEAD_ROWS: usize = 12;

/// Rows that a matrix unit may read past the last.
pub const SPARE_ROWS: usize = 32;

/// A block of inputs as integers. Its sums are those of the whole block, of its first half and of its second half.
#[repr(C, align(64))]
pub struct Int8Block {
    pub codes: [i8; QUANTIZED_BLOCK],
    pub scale: f32,
    /// Each sum times -128. A dot product that starts from it undoes the bias of unsigned weights.
    pub corrections: [u32; 3],
    pub sums: [f32; 3],
}

const _: () = assert!(size_of::<Int8Block>() == LINE && QUANTIZED_BLOCK == 2 * BLOCK);

impl Int8Block {
    /// [`quantize_inputs`](crate::reference::quantize_inputs) of a block, with the sums of its codes.
    #[inline(always)]
    fn fill<V: Vector>(&mut self, halves: &[[f32; BLOCK]; 2]) {
        let (operands, mut largest) = (halves.as_flattened(), V::splat(0.0));
        for x in operands.chunks_exact(V::LANES) {
            largest = V::read(x).and(splat_bits(u32::MAX >> 1)).greater(largest);
        }
        let largest = largest.fold(V::greater);
        // Only a block of zeros is below the least operand, and any factor leaves those zeros.
        let inverse = V::splat(127.0 / if largest > LEAST_OPERAND { largest } else { LEAST_OPERAND });
        let mut sums = [V::splat(0.0); 2];
        for at in (0..QUANTIZED_BLOCK).step_by(V::LANES) {
            let x = V::read(&operands[at..]).mul_add(inverse, V::splat(ROUNDER));
            x.write_low_bytes(&mut self.codes[at..]);
            sums[at / BLOCK] = sums[at / BLOCK] + (x - V::splat(ROUNDER));
        }
        let (first, second) = (sums[0].fold(V::add), sums[1].fold(V::add));
        self.sums = [first + second, first, second];
        for (correction, sum) in self.corrections.iter_mut().zip(self.sums) {
            *correction = sum.mul_add(-128.0, ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits());
        }
        // The sum is NaN if any operand is not finite.
        self.scale = largest * (1.0 / 127.0) + self.sums[0] * 0.0;
    }
}

/// Two operands in one word, as [`Vector::dot_pairs`] and a matrix unit take them.
#[inline(always)]
pub fn pair(high: f32, low: f32) -> f32 {
    f32::from_bits(high.to_bits() | low.to_bits() >> 16)
}

/// The operands in `input` as `matrix` takes them. If that is plain, `input` is returned. Otherwise they are written to
/// `room`, two blocks into one.
///
/// # Safety
/// The grids must be distinct and laid out by block, hold `rows` rows of the matrix's inputs, and be used by nothing else
/// meanwhile. `input` must have zeros in its padding.
pub unsafe fn as_needed<V: Vector>(
    input: Grid,
    room: Grid,
    rows: usize,
    matrix: &Matrix,
    pool: &mut dyn Workers,
) -> Grid {
    let (layout, inputs) = (matrix.operands, matrix.inputs);
    if layout == OperandLayout::Plain {
        return input;
    }
    pool.run(matrix.blocks(), TASK_VALUES / (rows * matrix.block_inputs()), &|blocks| {
        // SAFETY: the caller's promise, and only this task has these blocks.
        unsafe {
            match layout {
                OperandLayout::Int8 => each_block::<V>(
                    [input, room],
                    rows,
                    inputs,
                    blocks,
                    #[inline(always)]
                    |halves, line| (*line.cast::<Int8Block>()).fill::<V>(halves),
                ),
                OperandLayout::Neighbours => each_block::<V>(
                    [input, room],
                    rows,
                    inputs,
                    blocks,
                    #[inline(always)]
                    |halves, line| {
                        for (word, &[first, second]) in (*line).iter_mut().zip(halves.as_flattened().as_chunks().0) {
                            *word = pair(first, second);
                        }
                    },
                ),
                OperandLayout::Chains | OperandLayout::Plain => each_block::<V>(
                    [input, room],
                    rows,
                    inputs,
                    blocks,
                    #[inline(always)]
                    |[first, second], line| {
                        for (at, word) in (*line).iter_mut().enumerate() {
                            *word = pair(second[at], first[at]);
                        }
                    },
                ),
            }
        }
    });
    room
}

/// Has `convert` make each line of `blocks` in `room` from its two lines of `input`.
///
/// # Safety
/// As for [`as_needed`].
#[inline(always)]
unsafe fn each_block<V: Vector>(
    [input, room]: [Grid; 2],
    rows: usize,
    inputs: usize,
    blocks: Range<usize>,
    convert: impl Fn(&[[f32; BLOCK]; 2], *mut [f32; BLOCK]),
) {
    V::compiled(
        #[inline(always)]
        || {
            for block in blocks {
                let [first, second] = [0, 1].map(|half| input.at(0, (2 * block + half) * BLOCK).cast::<[f32; BLOCK]>());
                let (has_second, lines) =
                    ((2 * block + 1) * BLOCK < inputs, room.at(0, block * BLOCK).cast::<[f32; BLOCK]>());
                for row in 0..rows {
                    prefetch(first.wrapping_add(row + AHEAD_ROWS));
                    prefetch(second.wrapping_add(row + AHEAD_ROWS));
                    prefetch_to_write(lines.wrapping_add(row + AHEAD_ROWS));
                    // SAFETY: the caller's promise.
                    let halves = unsafe { [*first.add(row), if has_second { *second.add(row) } else { [0.0; BLOCK] }] };
                    convert(&halves, lines.wrapping_add(row));
                }
            }
        },
    );
}
