//! Lays a product's inputs out as its matrix takes them, once for all the panels that use them.

use baton_program::QUANTIZED_BLOCK;

use super::matrix::Matrix;
use super::memory::{BLOCK, Grid};
use super::thread_pool::Workers;
use super::vector::{LINE, Vector};
use crate::reference::quantize_inputs;

/// Values that are worth a task.
const TASK_VALUES: usize = 16 << 10;

/// Rows that a matrix unit may read past the last.
pub const SPARE_ROWS: usize = 32;

/// What a cache line of a product's inputs holds.
#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub enum OperandLayout {
    /// 16 operands, as f32.
    Plain,
    /// 32 in pairs. An even input is high and the next one low, since `Vector::dot_pairs` adds both to one chain.
    Neighbours,
    /// 32 in pairs. An input is low and the same input of the next chain high, since AMX keeps a chain for each half.
    Chains,
    /// An [`Int8Block`].
    Int8,
}

/// A block of inputs as integers. Its sums are those of the whole block, of its first half and of its second half.
#[repr(C, align(64))]
pub struct Int8Block {
    pub codes: [i8; QUANTIZED_BLOCK],
    pub scale: f32,
    /// Each sum times -128. A dot product that starts from it undoes the bias of unsigned weights.
    pub corrections: [i32; 3],
    pub sums: [f32; 3],
}

const _: () = assert!(size_of::<Int8Block>() == LINE && QUANTIZED_BLOCK == 2 * BLOCK);

impl Int8Block {
    #[inline(always)]
    fn new(operands: &[f32; QUANTIZED_BLOCK]) -> Self {
        let ((codes, scale), mut halves) = (quantize_inputs(operands), [0; 2]);
        for (sum, half) in halves.iter_mut().zip(codes.as_chunks::<BLOCK>().0) {
            // Unsigned bytes have an instruction that adds them up.
            *sum = half.iter().map(|&code| i32::from(code as u8 ^ 128)).sum::<i32>() - 128 * BLOCK as i32;
        }
        let sums = [halves[0] + halves[1], halves[0], halves[1]];
        let corrections = [-128 * sums[0], -128 * sums[1], -128 * sums[2]];
        Self { codes, scale, corrections, sums: [sums[0] as f32, sums[1] as f32, sums[2] as f32] }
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
        V::compiled(
            #[inline(always)]
            || {
                for (block, row) in blocks.flat_map(|block| (0..rows).map(move |row| (block, row))) {
                    // SAFETY: the caller's promise.
                    let read = |block: usize| unsafe { input.at(row, block * BLOCK).cast::<[f32; BLOCK]>().read() };
                    let has_second = (2 * block + 1) * BLOCK < inputs;
                    let both = [read(2 * block), if has_second { read(2 * block + 1) } else { [0.0; BLOCK] }];
                    let (line, mut words) = (room.at(row, block * BLOCK), [0.0; BLOCK]);
                    if layout == OperandLayout::Int8 {
                        let block = Int8Block::new(both.as_flattened().try_into().expect("a block is two lines"));
                        // SAFETY: the caller's promise, and only this task has this block.
                        unsafe { line.cast::<Int8Block>().write(block) };
                        continue;
                    } else if layout == OperandLayout::Neighbours {
                        for (word, &[first, second]) in words.iter_mut().zip(both.as_flattened().as_chunks().0) {
                            *word = pair(first, second);
                        }
                    } else {
                        for (at, word) in words.iter_mut().enumerate() {
                            *word = pair(both[1][at], both[0][at]);
                        }
                    }
                    // SAFETY: as above.
                    unsafe { line.cast::<[f32; BLOCK]>().write(words) };
                }
            },
        );
    });
    room
}
