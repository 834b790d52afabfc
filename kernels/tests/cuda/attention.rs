//! Attention alone, over caches of random K and V. RoPE's frequencies are zero, so it changes nothing.

use std::ops::{Range, RangeFrom};
use std::sync::Arc;

use baton_batch::Chunk;
use baton_kernels::cuda::Cuda;
use baton_kernels::reference::stored;
use baton_kernels::{Backend, Capacity};
use baton_models::Config;
use baton_program::{Dtype, KvType, Op, TensorRows, VectorId, VectorSpec};
use rand::SeedableRng;
use rand::rngs::SmallRng;

use crate::common::{self, Model, Rig, SEQUENCES};
use crate::rig::{self, BF16_ERROR, EAGER, assert_close, bits, on_gpu};

const SPLIT: usize = 512;

/// Gives two tokens one key and, in every other place, huge opposite values. The results there are what is left of a
/// cancellation, so a change to the last bit of an f32 sum survives the rounding to bf16.
fn cancel(pair: &mut [Vec<f32>], keys_at: usize, values_at: usize) {
    let [first, second] = pair else { unreachable!() };
    second[keys_at..values_at].copy_from_slice(&first[keys_at..values_at]);
    for at in (values_at..first.len()).step_by(2) {
        first[at] *= 2f32.powi(24);
        second[at] = -first[at];
    }
}

/// Some sinks outweigh every key, and some are outweighed.
fn sink(head: usize) -> f32 {
    [6.0, -3.0, 12.0][head % 3]
}

/// Layer 0 sees the whole context, and layer 1 has the window.
struct Cached {
    rig: Rig<Cuda>,
    scale: f32,
    /// For each sequence, a row of Q, K and V for each token. K and V are as the reference would store them.
    sequences: Vec<Vec<Vec<f32>>>,
}

impl Cached {
    fn new(kv_type: KvType, sizes: [usize; 3], page_tokens: usize, window: usize, lengths: &[usize]) -> Self {
        let [heads, kv_heads, head_dim] = sizes;
        let max_context = lengths.iter().copied().max().unwrap();
        let mut model = Model::new([8, 8, heads, kv_heads, head_dim, 8], Dtype::Bf16, Some(window));
        model.capacity = Capacity { max_rows: max_context.max(256), max_chunks: 32, max_context, page_tokens };
        model.program = model.program.with_kv_type(kv_type);
        model.program.ropes.iter_mut().for_each(|rope| rope.frequencies.fill(0.0));
        // Scores spread over several powers of two, so that maxima differ from block to block.
        let scale = 8.0 * (head_dim as f32).powf(-0.5);
        for op in &mut model.program.ops {
            if let Op::Attend { scale: own, sinks, layer, .. } = op {
                *own = scale;
                // The layer that has the window also has sinks.
                *sinks = (*layer == 1).then_some(VectorId(model.program.vectors.len()));
            }
        }
        let parts = vec![TensorRows::new("sinks".to_owned(), heads, 0..heads)];
        model.program.vectors.push(VectorSpec { parts, adds_one: false, scale: 1.0 });
        let model = model.with_tensor("sinks", (0..heads).map(sink).collect());
        let (mut rig, mut rng) = (on_gpu(&model, EAGER), SmallRng::seed_from_u64(1));
        rig.select(|op| matches!(op, Op::RopeStore { .. }));
        let device = rig.backend.describe();
        let is_hopper = device.contains("sm_90");
        assert_eq!(device.contains("wgmma matmuls"), is_hopper, "{device}");
        let suits = kv_type == KvType::Bf16 && matches!(head_dim, 64 | 128) && page_tokens.is_multiple_of(16);
        assert_eq!(device.contains("wgmma attention"), is_hopper && suits, "{device}");
        let mut sequences = Vec::new();
        for (sequence, &length) in lengths.iter().enumerate() {
            let mut rows: Vec<_> =
                (0..length).map(|_| rig::random(&mut rng, (heads + 2 * kv_heads) * head_dim)).collect();
            if kv_type != KvType::Bf16 {
                // Neighbouring blocks, heads and tokens get different scales.
                let keys_and_values = rows.iter_mut().flat_map(|row| row[heads * head_dim..].chunks_mut(16));
                keys_and_values.zip(0..).for_each(|(run, at)| run.iter_mut().for_each(|x| *x /= 2f32.powi(at % 7 / 2)));
            }
            for split in (SPLIT..length).step_by(SPLIT) {
                cancel(&mut rows[split - 1..=split], heads * head_dim, (heads + kv_heads) * head_dim);
            }
            rig.backend.write(rig.buffer("qkv"), &rows.concat()).unwrap();
            rig.run(vec![rig.rows(sequence, 0, length)]);
            for head in rows.iter_mut().flat_map(|row| row.chunks_mut(head_dim).skip(heads)) {
                head.copy_from_slice(&stored(kv_type, head));
            }
            sequences.push(rows);
        }
        Self { rig, scale, sequences }
    }

    /// A row for each token of each chunk.
    fn attend(&mut self, layer: u32, chunks: &[(usize, Range<usize>)]) -> Vec<Vec<f32>> {
        let rows = chunks.iter().flat_map(|(sequence, tokens)| &self.sequences[*sequence][tokens.clone()]);
        let (count, width) = (rows.clone().count(), self.rig.model.program.width(self.rig.buffer("attended")));
        self.rig.backend.write(self.rig.buffer("qkv"), &rows.flatten().copied().collect::<Vec<_>>()).unwrap();
        self.rig.backend.write(self.rig.buffer("attended"), &vec![f32::NAN; count * width]).unwrap();
        let mut spare = 0..;
        let chunk = |(sequence, tokens): &(usize, Range<usize>)| {
            let mut chunk = self.rig.rows(*sequence, tokens.start, tokens.len());
            if chunks.iter().filter(|(other, _)| other == sequence).count() > 1 {
                self.copy_own_pages(&mut chunk, &mut spare);
            }
            chunk
        };
        let chunks = chunks.iter().map(chunk).collect();
        self.rig.select(|op| matches!(op, Op::Attend { layer: own, .. } if *own == layer));
        self.rig.run(chunks);
        self.rig.backend.read(self.rig.buffer("attended"), count).unwrap().chunks(width).map(<[f32]>::to_vec).collect()
    }

    /// A chunk has the pages of its own tokens to itself. So one of several from a sequence gets copies, in these
    /// pages of the last sequence.
    fn copy_own_pages(&self, chunk: &mut Chunk, spare: &mut RangeFrom<usize>) {
        assert!(self.sequences.len() < SEQUENCES, "no sequence is spare");
        let first = chunk.start as usize / self.rig.layout(0).page_tokens;
        for (index, place) in (first..chunk.pages[0].len()).zip(spare) {
            for (group, copy) in self.rig.page(SEQUENCES - 1, place).into_iter().enumerate() {
                let page = std::mem::replace(&mut Arc::make_mut(&mut chunk.pages)[group][index], copy);
                let arena = &*self.rig.arenas[group];
                common::write(arena, &[arena.layout().page_span(copy)], &self.rig.bytes(group, page));
            }
        }
    }

    /// Weights and the result are each rounded to bf16 once, which bounds the error by the weighted mean of |V|.
    fn check(&self, layer: u32, sequence: usize, position: usize, got: &[f32]) {
        let &Config { heads, kv_heads, head_dim, .. } = self.rig.model.config();
        let window = self.rig.model.program.caches[layer as usize].retention.visible_tokens();
        let seen = &self.sequences[sequence][(position + 1).saturating_sub(window)..=position];
        for (head, got) in got.chunks(head_dim).enumerate() {
            let query = &seen[seen.len() - 1][head * head_dim..][..head_dim];
            let key_at = (heads + head / (heads / kv_heads)) * head_dim;
            let score = |row: &[f32]| query.iter().zip(&row[key_at..]).map(|(&q, &k)| f64::from(q * k)).sum::<f64>();
            let weights: Vec<_> = seen.iter().map(|row| (score(row) * f64::from(self.scale)).exp()).collect();
            let total = weights.iter().sum::<f64>() + if layer == 1 { f64::from(sink(head)).exp() } else { 0.0 };
            for (index, &got) in got.iter().enumerate() {
                let value_at = key_at + kv_heads * head_dim + index;
                let terms = seen.iter().zip(&weights).map(|(row, weight)| weight / total * f64::from(row[value_at]));
                let tolerance = 2.0 * BF16_ERROR * terms.clone().map(f64::abs).sum::<f64>();
                assert_close(got, terms.sum(), tolerance, (head_dim, layer, sequence, position, head));
            }
        }
    }

    fn attend_and_check(&mut self, layer: u32, chunks: &[(usize, Range<usize>)]) -> Vec<Vec<f32>> {
        let rows = self.attend(layer, chunks);
        let tokens = chunks.iter().flat_map(|(sequence, tokens)| tokens.clone().map(|position| (*sequence, position)));
        tokens.zip(&rows).for_each(|((sequence, position), row)| self.check(layer, sequence, position, row));
        rows
    }
}

#[test]
fn attention_matches_f64_for_every_head_size_grouping_page_size_and_window() {
    needs_gpu!();
    let sweep = [
        ([20, 1, 16], 5, 1),
        ([8, 4, 32], 16, 70),
        ([9, 3, 64], 1, 33),
        ([9, 3, 64], 32, 150),
        ([2, 2, 80], 7, 64),
        ([4, 1, 96], 64, 100),
        ([7, 1, 128], 16, 17),
        ([2, 1, 144], 3, 40),
        ([2, 1, 256], 128, 50),
        ([2, 2, 512], 16, 40),
    ];
    sweep
        .into_iter()
        .for_each(|(heads, page_tokens, window)| check_against_f64(KvType::Bf16, heads, page_tokens, window));
}

#[test]
fn attention_over_8_bit_kv_matches_f64_on_the_values_that_the_reference_stores() {
    needs_gpu!();
    let sweep = [
        (KvType::Int8, [3, 1, 16], 16, 1),
        (KvType::Fp8E4m3, [4, 2, 80], 48, 70),
        (KvType::Fp8E4m3, [3, 1, 64], 16, 510),
        (KvType::Int8, [4, 1, 128], 16, 33),
        (KvType::Fp8E4m3, [1, 1, 256], 32, 50),
        (KvType::Int8, [1, 1, 512], 16, 40),
    ];
    sweep
        .into_iter()
        .for_each(|(kv_type, heads, page_tokens, window)| check_against_f64(kv_type, heads, page_tokens, window));
}

fn check_against_f64(kv_type: KvType, heads: [usize; 3], page_tokens: usize, window: usize) {
    let mut cached = Cached::new(kv_type, heads, page_tokens, window, &[530, 70, 3]);
    for layer in 0..2 {
        cached.attend_and_check(layer, &[(2, 0..3), (0, 529..530), (1, 0..70)]);
        cached.attend_and_check(layer, &[(1, 63..65), (2, 0..1), (0, 505..530)]);
    }
}

#[test]
fn a_token_has_the_same_bits_decoded_or_prefilled_in_any_batch_with_any_page_size() {
    needs_gpu!();
    // Both ranges cross the end of a split, and the window's far edge crosses one in the second.
    let cases = [([4, 1, 32], 500..532), ([4, 1, 32], 1010..1042), ([3, 1, 144], 1010..1042)];
    // On Hopper, these heads take wgmma with the first page size and mma.sync with the second.
    for (heads, tokens) in cases.into_iter().chain([([3, 1, 64], 500..532), ([4, 1, 128], 1010..1042)]) {
        check_same_bits(KvType::Bf16, heads, [16, 3], tokens);
    }
}

#[test]
fn with_8_bit_kv_a_token_has_the_same_bits_decoded_or_prefilled_in_any_batch() {
    needs_gpu!();
    check_same_bits(KvType::Fp8E4m3, [3, 1, 64], [16, 32], 500..532);
    check_same_bits(KvType::Int8, [4, 1, 128], [16, 32], 1010..1042);
}

fn check_same_bits(kv_type: KvType, heads: [usize; 3], page_sizes: [usize; 2], tokens: Range<usize>) {
    let mut rigs = page_sizes.map(|page_tokens| Cached::new(kv_type, heads, page_tokens, 510, &[1042, 90]));
    for layer in 0..2 {
        let decoded = tokens.clone().flat_map(|at| rigs[0].attend_and_check(layer, &[(0, at..at + 1)]));
        let decoded: Vec<_> = decoded.map(|row| bits(&row)).collect();
        let pieces = |size| tokens.clone().step_by(size).map(move |at| (0, at..tokens.end.min(at + size)));
        // The workspace has 80 slots. So the splits of the larger pieces, and of some of the single tokens, are
        // merged where they are computed, and the others by the merge kernel.
        for (size, rig) in [(32, 0), (1, 0), (1, 1), (5, 1), (13, 0)] {
            let rows = rigs[rig].attend(layer, &pieces(size).collect::<Vec<_>>());
            assert!(rows.iter().map(|row| bits(row)).eq(decoded.iter().cloned()), "pieces of {size}, {tokens:?}");
        }
        for rig in &mut rigs {
            let rows = rig.attend(layer, &[(1, 0..90), (0, tokens.start - 45..tokens.end), (1, 89..90)]);
            let rows: Vec<_> = rows[135..167].iter().map(|row| bits(row)).collect();
            assert!(rows == decoded, "in a longer chunk, {tokens:?}");
        }
    }
}
