//! The gated delta rule, one token and one value at a time, and the inside of its tiles on the CPU.
//!
//! Prefill and decode take the same steps, and the state is never rounded, so chunking changes no bit.

use std::f32::consts::LOG2_E;

use baton_batch::{Batch, Chunk, TrailerWrite};
use baton_hicache::trailer::{self, Label};
use baton_hicache::{HostArena, KvMemory, PageId};
use baton_program::{CONVOLUTION_TAPS, ColumnsFrom, DeltaRule, OutputGate, Program, RecurrentState};

use super::arithmetic::{chain, exp2, norm, sigmoid};

/// A tile keeps its matrix in panels of this many columns, each of them row by row.
pub const PANEL_COLUMNS: usize = RecurrentState::DIM_MULTIPLE;
/// The tokens that a tile keeps for the convolution.
pub const HISTORY: usize = CONVOLUTION_TAPS - 1;

/// Added to the sum of squares in the L2 norms of Q and K.
const L2_EPSILON: f32 = 1e-6;
/// Taken off every decay. It changes none above 2^-34, and keeps a smaller one from making the state subnormal.
const DECAY_FLOOR: f32 = 1.0 / (1_u64 << 60) as f32;

/// Where a tile has a value of its matrix.
#[inline(always)]
pub fn matrix_index(state: RecurrentState, row: usize, column: usize) -> usize {
    (column / PANEL_COLUMNS * state.key_dim + row) * PANEL_COLUMNS + column % PANEL_COLUMNS
}

/// The L2 norms are RMS norms with these weights, for Q and for K, and this epsilon.
pub fn l2_norms(key_dim: usize) -> ([f32; 2], f32) {
    let size = key_dim as f32;
    ([1.0 / size, 1.0 / size.sqrt()], L2_EPSILON / size)
}

/// `x * sigmoid(x)`.
#[inline(always)]
pub fn silu(x: f32) -> f32 {
    x * sigmoid(x)
}

/// `softplus(x) * log2(e)`. The logarithm of `1 + y` is the series of `2 * atanh(y / (2 + y))`.
#[inline(always)]
fn softplus_in_bits(x: f32) -> f32 {
    let x = x * LOG2_E;
    let power = exp2(-x.abs());
    let ratio = power / (2.0 + power);
    // The floor keeps the square from being subnormal, and is far too small to change the sum.
    let square = ratio.max(DECAY_FLOOR) * ratio.max(DECAY_FLOOR);
    let mut series = 1.0_f32 / 13.0;
    for odd in [11.0, 9.0, 7.0, 5.0, 3.0, 1.0] {
        series = series.mul_add(square, 1.0 / odd);
    }
    (ratio * series).mul_add(2.0 * LOG2_E, if x > 0.0 { x } else { 0.0 })
}

/// A head's rate of decay, from its logarithm.
#[inline(always)]
pub fn decay_rate(log_rate: f32) -> f32 {
    exp2(log_rate * LOG2_E)
}

/// The factor on a row of the state, as [`Decay`](baton_program::Decay) defines it.
#[inline(always)]
pub fn decay(x: f32, rate: f32, lower_bound: Option<f32>) -> f32 {
    decay_factor(decay_exponent(x, rate, lower_bound))
}

/// The logarithm of [`decay`], to base 2.
#[inline(always)]
pub fn decay_exponent(x: f32, rate: f32, lower_bound: Option<f32>) -> f32 {
    match lower_bound {
        Some(bound) => bound * LOG2_E * sigmoid(rate * x),
        None => -rate * softplus_in_bits(x),
    }
}

/// The [`decay`] that has this exponent.
#[inline(always)]
pub fn decay_factor(exponent: f32) -> f32 {
    let factor = exp2(exponent) - DECAY_FLOOR;
    if factor > 0.0 { factor } else { 0.0 }
}

/// The factor on a value of the normed output.
#[inline(always)]
pub fn output_gate(gate: OutputGate, x: f32) -> f32 {
    match gate {
        OutputGate::Silu => silu(x),
        OutputGate::Sigmoid => sigmoid(x),
    }
}

/// One value head's tiles in one layer.
#[derive(Clone, Copy)]
pub struct StateTiles<'a> {
    /// The arena of the cache group.
    pub arena: &'a HostArena,
    /// The sizes of the head.
    pub state: RecurrentState,
    /// The layer's number in the model.
    pub layer: u32,
    /// The head's index among the arena's heads.
    pub head: usize,
}

impl StateTiles<'_> {
    /// The start of the tile in `page`.
    pub fn address(self, page: PageId) -> *mut f32 {
        let layout = self.arena.layout();
        let layer = layout.layer_offset(self.layer).expect("the program was checked");
        self.arena.base().wrapping_add(layout.page_offset(page) + layer + self.head * layout.tile_bytes()).cast()
    }

    /// Zeroes what follows the history in the tile of `page`, and writes the trailer. It leaves the scratch page alone.
    ///
    /// # Safety
    /// The page must be in the arena, and nothing else may use the tile meanwhile.
    pub unsafe fn finish(self, page: PageId, write: &TrailerWrite) {
        if page.is_real() {
            let layout = self.arena.layout();
            // SAFETY: the caller's promise.
            let tile = unsafe { std::slice::from_raw_parts_mut(self.address(page).cast(), layout.tile_bytes()) };
            let label = Label { tag: write.tag, layer: self.layer, head: layout.heads.start + self.head as u32 };
            trailer::write(tile, self.state.bytes(), label);
        }
    }
}

/// Runs the chunks of `batch`, and then writes its trailers in this layer. `rows` has each token's row of each buffer.
///
/// # Safety
/// `batch` must be valid for `arena`, and nothing else may use its pages meanwhile.
pub unsafe fn run(
    op: &DeltaRule,
    program: &Program,
    vectors: &[Vec<f32>],
    arena: &HostArena,
    batch: &Batch,
    rows: &mut [&mut Vec<Vec<f32>>],
) {
    let (state, heads) = op.heads(program);
    for tiles in (0..heads).map(|head| StateTiles { arena, state, layer: op.layer, head }) {
        let mut first = 0;
        for chunk in &batch.chunks {
            run_chunk(op, program, vectors, tiles, chunk, &mut rows[first..][..chunk.rows()]);
            first += chunk.rows();
        }
        for write in &batch.trailer_writes {
            // SAFETY: a valid batch has the pages that it finishes to itself.
            unsafe { tiles.finish(write.pages[op.group], write) };
        }
    }
}

fn run_chunk(
    op: &DeltaRule,
    program: &Program,
    vectors: &[Vec<f32>],
    tiles: StateTiles<'_>,
    chunk: &Chunk,
    rows: &mut [&mut Vec<Vec<f32>>],
) {
    let (table, page_tokens) = (&chunk.pages[op.group], tiles.arena.layout().page_tokens);
    let (start, mut tile) = (chunk.start as usize, vec![0.0; tiles.state.bytes() / size_of::<f32>()]);
    if start > 0 {
        // SAFETY: a valid batch names only pages of the arena, and no step writes them meanwhile.
        unsafe { tiles.address(table[(start - 1) / page_tokens]).copy_to(tile.as_mut_ptr(), tile.len()) };
    }
    for (position, buffers) in (start..).zip(rows) {
        let output = step(op, program, vectors, tiles, &mut tile, buffers);
        buffers[op.output.0][tiles.head * output.len()..][..output.len()].copy_from_slice(&output);
        let is_kept = position < start + chunk.kept_rows();
        if let Some(&page) = table.get(position / page_tokens).filter(|page| is_kept && page.is_real()) {
            // SAFETY: a valid batch has the pages that it writes to itself.
            unsafe { tiles.address(page).copy_from(tile.as_ptr(), tile.len()) };
        }
    }
}

/// Takes one token into `tile`, and returns the head's output.
fn step(
    op: &DeltaRule,
    program: &Program,
    vectors: &[Vec<f32>],
    StateTiles { state, head, .. }: StateTiles<'_>,
    tile: &mut [f32],
    buffers: &[Vec<f32>],
) -> Vec<f32> {
    let (RecurrentState { key_dim, value_dim }, channels) = (state, state.channels());
    let (matrix, history) = tile.split_at_mut(state.matrix_values());
    let input = |from: ColumnsFrom, index: usize| buffers[from.buffer.0][from.first + index];

    let mut convolved = Vec::new();
    for (channel, column) in op.qkv_columns(program, head).into_iter().flatten().enumerate() {
        let earlier = (0..HISTORY).map(|token| history[token * channels + channel]);
        let inputs: Vec<f32> = earlier.chain([buffers[op.qkv.0][column]]).collect();
        convolved.push(silu(chain(&inputs, &vectors[op.convolution.0][CONVOLUTION_TAPS * column..])));
        (0..HISTORY).for_each(|token| history[token * channels + channel] = inputs[token + 1]);
    }
    let (weights, epsilon) = l2_norms(key_dim);
    let [query, key] =
        [0, 1].map(|at| norm(&convolved[at * key_dim..][..key_dim], &vec![weights[at]; key_dim], epsilon));
    let value = &convolved[2 * key_dim..];

    let (beta, rate) = (sigmoid(input(op.betas, head)), decay_rate(vectors[op.decay.log_rates.0][head]));
    let decay_of = |row| {
        let index = if op.decay.is_per_channel { head * key_dim + row } else { head };
        decay(input(op.decay.inputs, index) + vectors[op.decay.biases.0][index], rate, op.decay.lower_bound)
    };
    let decays: Vec<f32> = (0..key_dim).map(decay_of).collect();
    let decayed_key: Vec<f32> = key.iter().zip(&decays).map(|(key, decay)| key * decay).collect();

    let mut output = Vec::new();
    for (column, value) in value.iter().enumerate() {
        let place = |row| matrix_index(state, row, column);
        let old: Vec<f32> = (0..key_dim).map(|row| matrix[place(row)]).collect();
        let change = (value - chain(&decayed_key, &old)) * beta;
        let new: Vec<f32> = (0..key_dim).map(|row| key[row].mul_add(change, old[row] * decays[row])).collect();
        (0..key_dim).for_each(|row| matrix[place(row)] = new[row]);
        output.push(chain(&query, &new));
    }
    let normed = norm(&output, &vectors[op.norm.weight.0], op.norm.epsilon);
    (0..value_dim).map(|at| normed[at] * output_gate(op.gate, input(op.gates, head * value_dim + at))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_decay_is_close_to_exact_for_any_input_and_never_subnormal() {
        for (x, rate) in (-4000..4000).flat_map(|at| [0.01, 1.0, 16.0].map(|rate| (at as f32 / 37.0, rate))) {
            let (wide_x, wide_rate) = (f64::from(x), f64::from(rate));
            let bounded = -5.0 / (1.0 + (-wide_rate * wide_x).exp());
            for (bound, logarithm) in [(None, -wide_rate * wide_x.exp().ln_1p()), (Some(-5.0), bounded)] {
                let (got, exact) = (decay(x, rate, bound), logarithm.exp());
                let tolerance = exact * 6e-7 * (1.0 + logarithm.abs() * (1.0 + wide_x.abs().min(4.0))) + 1e-18;
                assert!((f64::from(got) - exact).abs() <= tolerance, "{got} for {exact} at {x}, {rate}, {bound:?}");
                assert!(got <= 1.0 && !got.is_subnormal());
            }
        }
    }
}
