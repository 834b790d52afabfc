//! Puts the inputs of a paired matrix in pairs, once for all the panels that use them.

use super::matrix::{Matrix, Pairing};
use super::memory::{BLOCK, Grid};
use super::thread_pool::Workers;
use super::vector::Vector;

/// Values that are worth a task.
const TASK_VALUES: usize = 16 << 10;

/// Rows that a matrix unit may read past the last.
pub const SPARE_ROWS: usize = 32;

/// Two operands in one word, as [`Vector::dot_pairs`] and a matrix unit take them.
#[inline(always)]
pub fn pair(high: f32, low: f32) -> f32 {
    f32::from_bits(high.to_bits() | low.to_bits() >> 16)
}

/// The operands in `input` as `matrix` takes them. For a paired matrix they are written to `room`, two blocks into one.
/// Otherwise `input` is returned.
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
    let Some(pairing) = matrix.pairing else { return input };
    let inputs = matrix.inputs;
    pool.run(matrix.blocks(), TASK_VALUES / (rows * matrix.block_inputs()), &|blocks| {
        V::compiled(
            #[inline(always)]
            || {
                for (block, row) in blocks.flat_map(|block| (0..rows).map(move |row| (block, row))) {
                    // SAFETY: the caller's promise.
                    let read = |block: usize| unsafe { input.at(row, block * BLOCK).cast::<[f32; BLOCK]>().read() };
                    let has_second = (2 * block + 1) * BLOCK < inputs;
                    let both = [read(2 * block), if has_second { read(2 * block + 1) } else { [0.0; BLOCK] }];
                    let mut words = [0.0; BLOCK];
                    if pairing == Pairing::Neighbours {
                        for (word, &[first, second]) in words.iter_mut().zip(both.as_flattened().as_chunks().0) {
                            *word = pair(first, second);
                        }
                    } else {
                        for (at, word) in words.iter_mut().enumerate() {
                            *word = pair(both[1][at], both[0][at]);
                        }
                    }
                    // SAFETY: the caller's promise, and only this task has this block.
                    unsafe { room.at(row, block * BLOCK).cast::<[f32; BLOCK]>().write(words) };
                }
            },
        );
    });
    room
}
