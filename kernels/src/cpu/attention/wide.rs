//! A block of keys and values staged once as operand words, for many queries to take `WIDTH` registers at a time.
//!
//! With [`Vector::HAS_PAIRS`] a word of K is two values of one key, and a word of V is one value of two neighbouring keys.

use std::ops::Range;

use baton_program::{KvType, SCALE_BLOCK};

use super::block::{Gathered, Head, Padded, PartialAttention, Scratch, TileView, add_products, within, word_values};
use crate::cpu::kv::KvLayer;
use crate::cpu::kv_codes::{Decoder, Fp8, Int8, UNIT_SCALE, WORD_CODES, load_scales};
use crate::cpu::memory::BLOCK;
use crate::cpu::vector::{Vector, prefetch_far, with_rows};
use crate::reference::{KEY_BLOCK, RUN_TOKENS, scale_value};

const RUNS: usize = KEY_BLOCK / RUN_TOKENS;

/// Registers across a tile of many queries. With 0, nothing is staged.
pub const fn width<V: Vector>() -> usize {
    if V::HAS_PAIRS { 4 } else { V::WIDE_KEYS }
}

/// Whether staging is faster for `layer`.
pub fn suits<V: Vector>(layer: &KvLayer) -> bool {
    let is_padded = layer.kv_type != KvType::Bf16 && !(2 * layer.pairs).is_multiple_of(SCALE_BLOCK);
    width::<V>() > 0 && (2 * layer.pairs).is_multiple_of(width::<V>() * V::LANES) && !is_padded
}

#[derive(Default)]
pub struct StagedBlock {
    /// `[key / span][word][key % span]`, where a span is `WIDTH` registers.
    keys: Vec<Padded<BLOCK>>,
    /// `[column / span][word][column % span]`
    values: Vec<Padded<BLOCK>>,
    /// Runs of the next block that nothing has prefetched yet, in reverse order.
    unfetched_runs: Vec<*const u8>,
}

/// Where the registers of a [`StagedBlock`] go. Each method is `unsafe`, because `keys` must be in one block, and the
/// layer must [suit](suits).
struct Stage<'a, V, const WIDTH: usize> {
    view: &'a TileView<'a>,
    keys: Range<usize>,
    key_room: *mut V,
    value_room: *mut V,
}

impl<V: Vector, const WIDTH: usize> Stage<'_, V, WIDTH> {
    /// The first word of the register of keys from `position` on. Each next word is `WIDTH` registers later.
    #[inline(always)]
    fn key(&self, position: usize) -> *mut V {
        let (register, words) = (position % KEY_BLOCK / V::LANES, 2 * self.view.layer.pairs / word_values::<V>());
        self.key_room.wrapping_add(register / WIDTH * words * WIDTH + register % WIDTH)
    }

    /// The register of values from `column` on, in the word that has `position`.
    #[inline(always)]
    fn value(&self, position: usize, column: usize) -> *mut V {
        let (register, word) =
            (column / V::LANES, (column / V::LANES / WIDTH * KEY_BLOCK + position % KEY_BLOCK) / word_values::<V>());
        self.value_room.wrapping_add(word * WIDTH + register % WIDTH)
    }

    #[inline(always)]
    unsafe fn bf16_keys(&self, gathered: &mut Gathered) {
        for first in (self.keys.start / (2 * V::LANES) * (2 * V::LANES)..self.keys.end).step_by(2 * V::LANES) {
            let ((words, stride), to) = (self.view.key_words::<V>(&self.keys, first, gathered), self.key(first));
            for pair in 0..self.view.layer.pairs {
                for (register, words) in words.into_iter().enumerate() {
                    // SAFETY: the words are inside tiles of the sequence's pages, or gathered, and a block has room.
                    unsafe {
                        let both = V::load(words.add(pair * stride).cast());
                        if V::HAS_PAIRS {
                            to.add(pair * WIDTH + register).write(both);
                        } else {
                            to.add(2 * pair * WIDTH + register).write(both.high_bf16());
                            to.add((2 * pair + 1) * WIDTH + register).write(both.low_bf16());
                        }
                    }
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn bf16_values(&self) {
        let (KvLayer { pairs, page_tokens, .. }, Range { start, end }) = (*self.view.layer, self.keys.clone());
        // A key outside `keys` may not be stored. Its neighbour stands in for it, and gets its weight of zero.
        let (mut tile, mut token) = self.view.locate(&self.view.keys, start);
        let mut row = |position: usize| {
            if position > start && position < end {
                token += 1;
                if token == page_tokens {
                    (tile, token) = self.view.locate(&self.view.keys, position);
                }
            }
            tile.wrapping_add((page_tokens + token) * pairs).cast::<f32>()
        };
        for position in (start / word_values::<V>() * word_values::<V>()..end).step_by(word_values::<V>()) {
            let first = row(position);
            let second = if V::HAS_PAIRS { row(position + 1) } else { first };
            for pair in (0..pairs).step_by(V::LANES) {
                // SAFETY: the words are inside tiles of the sequence's pages, and a block has room.
                unsafe {
                    let (first, second) = (V::load(first.add(pair)), V::load(second.add(pair)));
                    let (mut low, mut high) = (first.low_bf16(), first.high_bf16());
                    if V::HAS_PAIRS {
                        (low, high) = (low.or(second.low_bf16().shift(-16)), high.or(second.shift(-16)));
                    }
                    self.value(position, pair).write(low);
                    self.value(position, pairs + pair).write(high);
                }
            }
        }
    }

    /// Expands the keys and the values of whole runs.
    #[inline(always)]
    unsafe fn codes<D: Decoder<V>>(&self) {
        let word_count = WORD_CODES / word_values::<V>();
        for first in (self.keys.start / RUN_TOKENS * RUN_TOKENS..self.keys.end).step_by(RUN_TOKENS) {
            let run = self.view.layer.coded_run(self.view.run(first).cast(), 0);
            for block in 0..run.blocks {
                // SAFETY: the run is inside a tile of the sequence's pages, and a block has room.
                unsafe {
                    for lane in (0..RUN_TOKENS).step_by(V::LANES) {
                        let decoder = D::new(load_scales(run.key_scales(block).add(lane)));
                        let to = self.key(first + lane).add(block * SCALE_BLOCK / word_values::<V>() * WIDTH);
                        for quad in 0..SCALE_BLOCK / WORD_CODES {
                            let words = V::load(run.key_words(block).add(quad * RUN_TOKENS + lane));
                            for index in 0..word_count {
                                to.add((quad * word_count + index) * WIDTH).write(decoder.word(words, index));
                            }
                        }
                    }
                    for token in (0..RUN_TOKENS).step_by(WORD_CODES) {
                        let mut decoders = [D::new(V::splat(1.0)); WORD_CODES];
                        for (token, decoder) in (token..).zip(&mut decoders) {
                            // A key outside `keys` may not be stored, and must be finite all the same.
                            let is_stored = self.keys.contains(&(first + token));
                            let scale = if is_stored { run.value_scales(block).add(token).read() } else { UNIT_SCALE };
                            *decoder = D::new(V::splat(scale_value(scale)));
                        }
                        for column in (0..SCALE_BLOCK).step_by(V::LANES) {
                            let words = V::load(run.value_words(block).add(token / WORD_CODES * SCALE_BLOCK + column));
                            let to = self.value(first + token, block * SCALE_BLOCK + column);
                            for index in 0..word_count {
                                let code = index * word_values::<V>();
                                let mut word = decoders[code].value(words, code);
                                if V::HAS_PAIRS {
                                    word = word.or(decoders[code + 1].value(words, code + 1).shift(-16));
                                }
                                to.add(index * WIDTH).write(word);
                            }
                        }
                    }
                }
            }
        }
    }
}

impl StagedBlock {
    /// Stages the keys and values that `view` sees of `block`. Its layer must [suit](suits).
    pub fn fill<V: Vector, const WIDTH: usize>(&mut self, view: &TileView<'_>, block: usize, gathered: &mut Gathered) {
        let keys = within(&view.keys.positions, block);
        let lines = KEY_BLOCK * 2 * view.layer.pairs / word_values::<V>() / BLOCK;
        for room in [&mut self.keys, &mut self.values] {
            room.resize(lines.max(room.len()), Padded([0.0; _]));
        }
        self.unfetched_runs.clear();
        self.unfetched_runs
            .extend((0..RUNS).rev().map(|run| view.run(keys.end.next_multiple_of(RUN_TOKENS) + run * RUN_TOKENS)));
        let (key_room, value_room) = (self.keys.as_mut_ptr().cast(), self.values.as_mut_ptr().cast());
        let stage = Stage::<V, WIDTH> { view, keys, key_room, value_room };
        V::compiled(
            #[inline(always)]
            // SAFETY: the keys are in one block, and the layer suits.
            || unsafe {
                match view.layer.kv_type {
                    KvType::Bf16 => {
                        stage.bf16_keys(gathered);
                        stage.bf16_values();
                    }
                    KvType::Int8 => stage.codes::<Int8<V>>(),
                    KvType::Fp8E4m3 => stage.codes::<Fp8<V>>(),
                }
            },
        );
    }

    /// As [`TileView::attend`], for one register tile of queries that see no more of `block` than was staged.
    pub fn attend<V: Vector, const WIDTH: usize>(
        &mut self,
        view: &TileView<'_>,
        block: usize,
        queries: &[Head],
        scratch: &mut Scratch,
        partials: &mut [PartialAttention],
    ) {
        let (keys, head_dim) = (within(&view.keys.positions, block), 2 * view.layer.pairs);
        let own = keys.start - block * KEY_BLOCK..keys.end - block * KEY_BLOCK;
        let staged = [&self.keys, &self.values].map(|room| room.as_ptr().cast::<[V; WIDTH]>());
        // Scoring a block and mixing it each take the time to fetch one run.
        let words = KEY_BLOCK / (WIDTH * V::LANES) * head_dim / word_values::<V>();
        let bytes = (RUN_TOKENS * view.layer.token_bytes).div_ceil(words);
        let [mut scoring, mut mixing] =
            [(); 2].map(|()| Ahead { next: self.unfetched_runs.pop().unwrap_or(staged[0].cast()), bytes });
        let scores = &mut scratch.scores;
        with_rows!(V, queries.len(), ROWS => if const { ROWS * WIDTH <= 2 * V::ROWS } {
            V::compiled(
                #[inline(always)]
                || for index in own.start / (WIDTH * V::LANES)..own.end.div_ceil(WIDTH * V::LANES) {
                    let words = head_dim / word_values::<V>();
                    let keys = staged[0].wrapping_add(index * words);
                    // SAFETY: the span is in the block, and a head has at most `MAX_HEAD_DIM` values.
                    let sums = unsafe { multiply::<V, ROWS, _, _>(queries, 1, keys, 0..words, &mut scoring) };
                    for (sums, scores) in sums.iter().zip(&mut *scores) {
                        write_span(sums, index, scores);
                    }
                },
            );
            if V::HAS_PAIRS {
                view.weigh::<V, true>(&keys, scores, partials);
            } else {
                view.weigh::<V, false>(&keys, scores, partials);
            }
            V::compiled(
                #[inline(always)]
                || for index in 0..head_dim / (WIDTH * V::LANES) {
                    let step = word_values::<V>();
                    let values = staged[1].wrapping_add(index * KEY_BLOCK / step);
                    let words = own.start / step..own.end.div_ceil(step);
                    // SAFETY: the span is in a head, and the keys are in the block.
                    let sums = unsafe { multiply::<V, ROWS, _, _>(scores, step, values, words, &mut mixing) };
                    for (sums, partial) in sums.iter().zip(&mut partials[..ROWS]) {
                        write_span(sums, index, &mut partial.mixed);
                    }
                },
            );
        });
    }
}

/// Sets span number `index` of `row`.
#[inline(always)]
fn write_span<V: Vector, const WIDTH: usize, const LEN: usize>(span: &[V; WIDTH], index: usize, row: &mut Padded<LEN>) {
    let to = &mut row.0[index * WIDTH * V::LANES..][..WIDTH * V::LANES];
    for (register, sum) in span.iter().enumerate() {
        sum.write(&mut to[register * V::LANES..]);
    }
}

/// What a product prefetches: so many `bytes` for each word.
struct Ahead {
    next: *const u8,
    bytes: usize,
}

/// The `words` of the first `ROWS` of `rows`, which are `stride` apart, times those of `matrix`.
///
/// # Safety
/// The rows and the matrix must have the words.
#[inline(always)]
unsafe fn multiply<V: Vector, const ROWS: usize, const WIDTH: usize, const LEN: usize>(
    rows: &[Padded<LEN>],
    stride: usize,
    matrix: *const [V; WIDTH],
    words: Range<usize>,
    ahead: &mut Ahead,
) -> [[V; WIDTH]; ROWS] {
    let (mut sums, rows) = ([[V::splat(0.0); WIDTH]; ROWS], &rows[..ROWS]);
    let Ahead { mut next, bytes } = *ahead;
    for word in words {
        prefetch_far(next);
        next = next.wrapping_add(bytes);
        // SAFETY: the caller's promise.
        let weights = unsafe { matrix.add(word).read() };
        for (sums, row) in sums.iter_mut().zip(rows) {
            // SAFETY: the caller's promise.
            let x = V::splat(unsafe { *row.0.get_unchecked(word * stride) });
            for (sum, weight) in sums.iter_mut().zip(weights) {
                *sum = add_products(x, weight, *sum);
            }
        }
    }
    ahead.next = next;
    sums
}
