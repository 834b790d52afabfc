//! Puts the inputs of a paired matrix in pairs, once for all the panels that use them.

use super::matrix::Matrix;
use super::memory::{BLOCK, Grid};
use super::pool::Pool;
use super::vector::Vector;

/// Values that are worth a task.
const TASK_VALUES: usize = 16 << 10;

/// Rows that a matrix unit may read past the last.
pub const SPARE_ROWS: usize = 32;

/// Which two inputs share a word, in a matrix and in its operands.
#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub enum Pairing {
    /// An even input is high and the next one low, since [`Vector::dot_pairs`] adds both to one chain.
    Neighbours,
    /// An input is low and its like in the next chain high, since Intel's matrix unit keeps a chain for each half.
    Chains,
}

/// Two operands in one word, as [`Vector::dot_pairs`] and a matrix unit take them.
#[inline(always)]
pub fn pair(high: f32, low: f32) -> f32 {
    f32::from_bits(high.to_bits() | low.to_bits() >> 16)
}

/// The operands in `input` as `matrix` takes them. If it is paired that is `room`, where two blocks make one.
///
/// # Safety
/// The grids must be distinct and laid out by block, hold `rows` rows of the matrix's inputs, and be used by nothing else
/// meanwhile. `input` must have zeros in its padding.
pub unsafe fn as_needed<V: Vector>(input: Grid, room: Grid, rows: usize, matrix: &Matrix, pool: &mut Pool) -> Grid {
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
