//! The products of a few keys with every head of one token, which attention and the indexer both start from.
//!
//! Operands are kept in words. With [`Vector::HAS_PAIRS`] a word is two bf16 values, and otherwise it is one f32.

use baton_program::MAX_KEY_WIDTH;

use crate::cpu::attention::word_values;
use crate::cpu::memory::{Aligned, BLOCK};
use crate::cpu::operands::pair;
use crate::cpu::vector::{HIGH_HALF, MAX_ROWS, Vector, with_rows};
use crate::reference::operand;

/// Words from one staged key to the next. It is an odd number of cache lines, so that keys spread over the cache's sets.
const STAGED_STRIDE: usize = MAX_KEY_WIDTH + BLOCK;

/// How one token's queries are packed: `[register][word][lane]`, with a head in each lane.
#[derive(Clone, Copy)]
pub struct QueryShape {
    pub heads: usize,
    /// Values in a head's query.
    pub width: usize,
}

impl QueryShape {
    pub fn registers<V: Vector>(self) -> usize {
        self.heads.div_ceil(V::LANES)
    }

    /// Words in one register's queries.
    pub fn register_len<V: Vector>(self) -> usize {
        self.width / word_values::<V>() * V::LANES
    }

    pub fn len<V: Vector>(self) -> usize {
        self.registers::<V>() * self.register_len::<V>()
    }

    /// Fills `packed` with the heads of `register`, times `scale`. `query` gives a head's values, in two parts of even length.
    #[inline(always)]
    pub fn pack<'a, V: Vector>(
        self,
        register: usize,
        scale: f32,
        query: impl Fn(usize) -> [&'a [f32]; 2],
        packed: &mut [f32],
    ) {
        let (first, words) = (register * V::LANES, &mut [0.0; MAX_KEY_WIDTH][..self.width / word_values::<V>()]);
        if first + V::LANES > self.heads {
            packed.fill(0.0);
        }
        for head in first..self.heads.min(first + V::LANES) {
            let [front, back] = query(head);
            let (front_words, back_words) = words.split_at_mut(front.len() / word_values::<V>());
            for (words, values) in [(front_words, front), (back_words, back)] {
                if V::HAS_PAIRS {
                    for (word, &[high, low]) in words.iter_mut().zip(values.as_chunks().0) {
                        *word = pair(operand(high * scale), operand(low * scale));
                    }
                } else {
                    for (word, &value) in words.iter_mut().zip(values) {
                        *word = operand(value * scale);
                    }
                }
            }
            for (lanes, &word) in packed.chunks_exact_mut(V::LANES).zip(&*words) {
                lanes[(head - first) % V::LANES] = word;
            }
        }
    }
}

/// The keys of one tile of scores, copied next to each other.
#[derive(Default)]
pub struct StagedKeys(Aligned);

impl StagedKeys {
    /// Makes the first `width` values of `key` the tile's key number `index`.
    ///
    /// # Safety
    /// The key must have that many values.
    #[inline(always)]
    pub unsafe fn stage<V: Vector>(&mut self, index: usize, key: *const u32, width: usize) {
        let staged = &mut self.0.take(MAX_ROWS * STAGED_STRIDE)[index * STAGED_STRIDE..][..width];
        // SAFETY: the caller's promise.
        let key = unsafe { std::slice::from_raw_parts(key, width / 2) };
        if V::HAS_PAIRS {
            let (whole, rest) = key.as_chunks::<BLOCK>();
            for (staged, words) in staged.chunks_exact_mut(BLOCK).zip(whole) {
                // Going through registers keeps this copy from becoming a call.
                for at in (0..BLOCK).step_by(V::LANES) {
                    // SAFETY: a block is whole registers.
                    unsafe { V::load(words[at..].as_ptr().cast()) }.write(&mut staged[at..]);
                }
            }
            staged[whole.len() * BLOCK..].iter_mut().zip(rest).for_each(|(to, &word)| *to = f32::from_bits(word));
        } else {
            for (values, word) in staged.as_chunks_mut().0.iter_mut().zip(key) {
                *values = [f32::from_bits(word & HIGH_HALF), f32::from_bits(word << 16)];
            }
        }
    }

    /// Multiplies all [`Vector::ROWS`] keys by the packed `queries`. The scores of a register of heads are
    /// `[key][lane]`, and start `stride` values after those of the register before.
    #[inline(always)]
    pub fn score<V: Vector>(&mut self, shape: QueryShape, queries: &[f32], scores: &mut [f32], stride: usize) {
        let (registers, len) = (shape.registers::<V>(), shape.register_len::<V>());
        let keys = Words { first: self.0.take(MAX_ROWS * STAGED_STRIDE).as_ptr(), across: STAGED_STRIDE, along: 1 };
        assert!(shape.width <= MAX_KEY_WIDTH && queries.len() >= registers * len);
        with_rows!(V, V::ROWS, ROWS => if const { ROWS == V::ROWS } {
            for register in (0..registers).step_by(2) {
                let queries = Words { first: queries[register * len..].as_ptr(), across: len, along: V::LANES };
                let (scores, words) = (&mut scores[register * stride..], len / V::LANES);
                // SAFETY: the keys and the queries have these words.
                unsafe {
                    if register + 1 < registers {
                        write_scores(&multiply::<V, ROWS, 2>(keys, queries, words), scores, stride);
                    } else {
                        write_scores(&multiply::<V, ROWS, 1>(keys, queries, words), scores, stride);
                    }
                }
            }
        });
    }
}

#[inline(always)]
fn write_scores<V: Vector, const ROWS: usize, const WIDTH: usize>(
    sums: &[[V; WIDTH]; ROWS],
    scores: &mut [f32],
    stride: usize,
) {
    assert!((WIDTH - 1) * stride + ROWS * V::LANES <= scores.len());
    for (key, sums) in sums.iter().enumerate() {
        for (register, sum) in sums.iter().enumerate() {
            // SAFETY: the assertion covers the last of them.
            unsafe { sum.store(scores.as_mut_ptr().add(register * stride + key * V::LANES)) };
        }
    }
}

/// One side of a product, with its strides in words: from one chain's operands to the next chain's, and along a chain.
#[derive(Clone, Copy)]
pub struct Words {
    pub first: *const f32,
    pub across: usize,
    pub along: usize,
}

/// A chain over `count` words, for each of `ROWS` runs of single words and each of `WIDTH` runs of registers.
///
/// # Safety
/// Both sides must have those words.
#[inline(always)]
pub unsafe fn multiply<V: Vector, const ROWS: usize, const WIDTH: usize>(
    singles: Words,
    registers: Words,
    count: usize,
) -> [[V; WIDTH]; ROWS] {
    let mut sums = [[V::splat(0.0); WIDTH]; ROWS];
    for word in 0..count {
        let mut right = [V::splat(0.0); WIDTH];
        for (index, right) in right.iter_mut().enumerate() {
            // SAFETY: the caller's promise.
            *right = unsafe { V::load(registers.first.add(index * registers.across + word * registers.along)) };
        }
        for (row, sums) in sums.iter_mut().enumerate() {
            // SAFETY: the caller's promise.
            let left = V::splat(unsafe { singles.first.add(row * singles.across + word * singles.along).read() });
            for (sum, right) in sums.iter_mut().zip(right) {
                *sum = if V::HAS_PAIRS { right.dot_pairs(left, *sum) } else { left.mul_add(right, *sum) };
            }
        }
    }
    sums
}
