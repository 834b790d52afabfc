//! Puts the inputs of a paired matrix in pairs, once for all the panels that use them.

use super::matrix::Matrix;
use super::memory::{BLOCK, Grid};
use super::pool::Pool;
use super::vector::Vector;

/// Values that are worth a task.
const TASK_VALUES: usize = 16 << 10;

/// Two operands in one word, as [`Vector::dot_pairs`] takes them.
#[inline(always)]
pub fn pair(first: f32, second: f32) -> f32 {
    f32::from_bits(first.to_bits() | second.to_bits() >> 16)
}

/// The operands in `input` as `matrix` takes them. If it is paired that is `room`, where two blocks make one.
///
/// # Safety
/// The grids must be distinct and laid out by block, hold `rows` rows of the matrix's inputs, and be used by nothing else
/// meanwhile. `input` must have zeros in its padding.
pub unsafe fn as_needed<V: Vector>(input: Grid, room: Grid, rows: usize, matrix: &Matrix, pool: &mut Pool) -> Grid {
    if !(V::HAS_PAIRS && matrix.is_paired) {
        return input;
    }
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
                    for (word, &[first, second]) in words.iter_mut().zip(both.as_flattened().as_chunks().0) {
                        *word = pair(first, second);
                    }
                    // SAFETY: the caller's promise, and only this task has this block.
                    unsafe { room.at(row, block * BLOCK).cast::<[f32; BLOCK]>().write(words) };
                }
            },
        );
    });
    room
}
