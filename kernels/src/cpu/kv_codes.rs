//! The inside of an 8-bit tile of K and V, and how a register of its codes expands.
//!
//! A tile is runs of [`RUN_TOKENS`] tokens. A run has the scales of K and of V, each `[block][token]`, and then words of
//! four codes. A word's codes are consecutive terms of one sum.
//! - K is `[value / 4][token]`. A register of scores spans tokens.
//! - V is `[block][token / 4][value]`. A register of outputs spans values.

use std::array;

use baton_program::{KvType, SCALE_BLOCK};

use super::vector::Vector;
use crate::reference::{CODE_BYTES, FP8_BIAS, RUN_TOKENS, code_flip, quantize_block, scale_value};

/// Codes in a word.
pub const WORD_CODES: usize = 4;
/// Words in one block of a run's K, or of its V.
pub const BLOCK_WORDS: usize = RUN_TOKENS * SCALE_BLOCK / WORD_CODES;
/// The byte of a scale of 1.
pub const UNIT_SCALE: u8 = 127;

/// One run of a tile.
#[derive(Clone, Copy)]
pub struct CodedRun {
    start: *mut u8,
    /// Blocks in a key, and in a value.
    pub blocks: usize,
}

impl CodedRun {
    #[inline(always)]
    pub fn new(start: *mut u8, head_dim: usize) -> Self {
        Self { start, blocks: head_dim.div_ceil(SCALE_BLOCK) }
    }

    #[inline(always)]
    pub fn key_scales(self, block: usize) -> *mut u8 {
        self.start.wrapping_add(block * RUN_TOKENS)
    }

    #[inline(always)]
    pub fn value_scales(self, block: usize) -> *mut u8 {
        self.key_scales(self.blocks + block)
    }

    #[inline(always)]
    pub fn key_words(self, block: usize) -> *mut f32 {
        self.value_scales(self.blocks).cast::<f32>().wrapping_add(block * BLOCK_WORDS)
    }

    #[inline(always)]
    pub fn value_words(self, block: usize) -> *mut f32 {
        self.key_words(self.blocks + block)
    }

    /// Quantizes the `key` and the `value` of the run's `token`.
    ///
    /// # Safety
    /// The run must be in an arena, with heads of this size. Nothing else may use the token meanwhile.
    #[inline(always)]
    pub unsafe fn store(self, kv_type: KvType, token: usize, key: &[f32], value: &[f32]) {
        for (block, (key, value)) in key.chunks(SCALE_BLOCK).zip(value.chunks(SCALE_BLOCK)).enumerate() {
            let (key, value) = (quantize_block(kv_type, key), quantize_block(kv_type, value));
            // SAFETY: the caller's promise.
            unsafe { self.write(token, block, key, value, code_flip(kv_type)) };
        }
    }

    /// Zeroes the bytes of the run's `token`.
    ///
    /// # Safety
    /// As for [`store`](Self::store).
    pub unsafe fn clear(self, token: usize) {
        // SAFETY: the caller's promise.
        (0..self.blocks).for_each(|block| unsafe { self.write(token, block, (0, [0; _]), (0, [0; _]), 0) });
    }

    /// Sets the scale and the codes of one block of a key and of a value. Other tokens share V's words, so it writes bytes.
    #[inline(always)]
    unsafe fn write(
        self,
        token: usize,
        block: usize,
        (key_scale, key): (u8, [u8; SCALE_BLOCK]),
        (value_scale, value): (u8, [u8; SCALE_BLOCK]),
        flip: u8,
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            self.key_scales(block).add(token).write(key_scale);
            self.value_scales(block).add(token).write(value_scale);
            for (index, codes) in key.as_chunks::<WORD_CODES>().0.iter().enumerate() {
                let mut word = [0; WORD_CODES];
                (0..WORD_CODES).for_each(|at| word[CODE_BYTES[at]] = codes[at] ^ flip);
                self.key_words(block).add(index * RUN_TOKENS + token).cast::<[u8; WORD_CODES]>().write(word);
            }
            let words = self.value_words(block).add(token / WORD_CODES * SCALE_BLOCK);
            for (index, code) in value.into_iter().enumerate() {
                words.add(index).cast::<u8>().add(CODE_BYTES[token % WORD_CODES]).write(code ^ flip);
            }
        }
    }
}

/// The scales whose bytes start at `from`, one in each lane.
///
/// # Safety
/// `LANES` bytes must be readable.
#[inline(always)]
pub unsafe fn load_scales<V: Vector>(from: *const u8) -> V {
    // SAFETY: the caller's promise.
    let bytes = unsafe { std::slice::from_raw_parts(from, V::LANES) };
    V::read(&array::from_fn::<_, RUN_TOKENS, _>(|lane| scale_value(bytes[lane % V::LANES])))
}

/// Expands the codes of one 8-bit type, each times the scale of its lane.
pub trait Decoder<V: Vector>: Copy {
    fn new(scales: V) -> Self;

    /// Code `index` of each of `words`. With a scale of 1, any code is finite.
    fn value(self, words: V, index: usize) -> V;

    /// Codes `2 * index` and the next, as the operands of [`Vector::dot_pairs`].
    fn pair(self, words: V, index: usize) -> V;

    /// One of the operand words of `words`: a pair with [`Vector::HAS_PAIRS`], and otherwise a value.
    #[inline(always)]
    fn word(self, words: V, index: usize) -> V {
        if V::HAS_PAIRS { self.pair(words, index) } else { self.value(words, index) }
    }
}

#[inline(always)]
fn bits<V: Vector>(bits: u32) -> V {
    V::splat(f32::from_bits(bits))
}

/// A code plus 128 becomes the top of the fraction of `256 * scale`. That number is `(384 + code) * scale`.
#[derive(Clone, Copy)]
pub struct Int8<V> {
    base: V,
    offset: V,
}

impl<V: Vector> Decoder<V> for Int8<V> {
    #[inline(always)]
    fn new(scales: V) -> Self {
        Self { base: scales * V::splat(256.0), offset: scales * V::splat(384.0) }
    }

    #[inline(always)]
    fn value(self, words: V, index: usize) -> V {
        words.shift(15 - 8 * CODE_BYTES[index] as i32).and(bits(0xff << 15)).or(self.base) - self.offset
    }

    #[inline(always)]
    fn pair(self, words: V, index: usize) -> V {
        self.value(words, 2 * index).or(self.value(words, 2 * index + 1).shift(-16))
    }
}

/// A code's bits move to their places in a bf16, and the scale is added to the exponent.
#[derive(Clone, Copy)]
pub struct Fp8<V> {
    /// In both halves of a lane.
    exponents: V,
}

impl<V: Vector> Decoder<V> for Fp8<V> {
    #[inline(always)]
    fn new(scales: V) -> Self {
        let high = scales.add_bits(bits((FP8_BIAS << 23).wrapping_neg()));
        Self { exponents: high.or(high.shift(-16)) }
    }

    #[inline(always)]
    fn value(self, words: V, index: usize) -> V {
        let pair = self.pair(words, index / 2);
        if index.is_multiple_of(2) { pair.high_bf16() } else { pair.low_bf16() }
    }

    #[inline(always)]
    fn pair(self, words: V, index: usize) -> V {
        let words = words.shift(8 * index as i32);
        words.shift(-4).and(bits(0x07f0_07f0)).or(words.and(bits(0x8000_8000))).add_bits(self.exponents)
    }
}
