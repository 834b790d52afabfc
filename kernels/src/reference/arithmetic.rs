//! The order of every sum, as plain scalar code.
//!
//! Everything is f32, rounded to nearest. `mul_add` rounds once, and nothing else is fused or reordered.

use std::f32::consts::LOG2_E;

use baton_program::{Activation, Rope};
use half::bf16;

/// Changes whenever the reference's bits or the inside of a KV tile do.
pub(crate) const NUMERICS: &str = "cpu-4";

/// A long sum is this many interleaved sums, whatever the vector width.
pub const SUM_LANES: usize = 16;
/// Inputs in one chain of a matrix product.
pub const CHAIN: usize = 16;
/// Attention takes its keys in blocks that start at multiples of this position.
pub const KEY_BLOCK: usize = 256;

/// Adding this to a small number rounds it to an integer, and leaves that integer's biased exponent in the low bits.
pub const EXP2_ROUNDER: f32 = 12_582_912.0 + 127.0;
/// Minimax for 2^r on [-0.5, 0.5], highest power first.
#[allow(clippy::approx_constant, reason = "the fit moves it off ln 2")]
pub const EXP2_POLYNOMIAL: [f32; 6] = [0.001_326_472_5, 0.009_671_513, 0.055_507_336, 0.240_222_42, 0.693_147, 1.0];
/// [`exp2`] clamps its argument to plus or minus this.
pub const EXP2_LIMIT: f32 = 127.0;

/// `-2 * sqrt(2 / pi) * log2(e)`
pub const GELU_LINEAR: f32 = -2.302_208_2;
/// [`GELU_LINEAR`] times 0.044715.
pub const GELU_CUBIC: f32 = -0.102_943_24;

/// 2^x, within 3 units in the last place. It is exactly 1 at 0, exactly 0 below -126.5 and for NaN, and always finite.
#[inline(always)]
pub fn exp2(x: f32) -> f32 {
    let x = if x > -EXP2_LIMIT { x } else { -EXP2_LIMIT };
    let x = if x < EXP2_LIMIT { x } else { EXP2_LIMIT };
    let rounded = x + EXP2_ROUNDER;
    let fraction = x - (rounded - EXP2_ROUNDER);
    let mut power = EXP2_POLYNOMIAL[0];
    for &coefficient in &EXP2_POLYNOMIAL[1..] {
        power = power.mul_add(fraction, coefficient);
    }
    power * f32::from_bits(rounded.to_bits() << 23)
}

/// A softmax weight is 0 from this many powers of two below the highest.
pub const WEIGHT_RANGE: f32 = 49.0;
/// As [`EXP2_ROUNDER`], with a bias of [`WEIGHT_RANGE`].
pub const WEIGHT_ROUNDER: f32 = 12_582_912.0 + WEIGHT_RANGE;
/// Minimax for 2^r on [-0.5, 0.5], highest power first, times [`WEIGHT_FACTOR`].
pub const WEIGHT_POLYNOMIAL: [f32; 4] = [
    0.055_171_67 * WEIGHT_FACTOR,
    0.242_611_12 * WEIGHT_FACTOR,
    0.693_261 * WEIGHT_FACTOR,
    0.999_928_06 * WEIGHT_FACTOR,
];
/// The first factor makes up for what truncation takes on average, and the second for the bias of [`WEIGHT_ROUNDER`].
const WEIGHT_FACTOR: f32 = 1.002_82 * (1_u128 << (127 - WEIGHT_RANGE as u32)) as f32;

/// The weight of a score that is `-x` below the highest: 2^x as an [`operand`], within one unit in its last place and
/// with no bias. It is exactly 1 at 0, and exactly 0 below -48.5 and for NaN.
#[inline(always)]
pub fn softmax_weight(x: f32) -> f32 {
    let x = if x > -WEIGHT_RANGE { x } else { -WEIGHT_RANGE };
    let rounded = x + WEIGHT_ROUNDER;
    let fraction = x - (rounded - WEIGHT_ROUNDER);
    let mut power = WEIGHT_POLYNOMIAL[0];
    for &coefficient in &WEIGHT_POLYNOMIAL[1..] {
        power = power.mul_add(fraction, coefficient);
    }
    f32::from_bits((power * f32::from_bits(rounded.to_bits() << 23)).to_bits() & 0xffff_0000)
}

/// Smaller operands count as zero. No sum of products is then subnormal, which bf16 instructions would flush.
pub const LEAST_OPERAND: f32 = 1.0 / (1_u64 << 50) as f32;

/// A value as products take it: the nearest bf16, ties to even, and 0 below [`LEAST_OPERAND`].
#[inline(always)]
pub fn operand(x: f32) -> f32 {
    let bits = if x.is_nan() { f32::NAN.to_bits() } else { x.to_bits() };
    let rounded = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff_0000;
    f32::from_bits(if x.abs() < LEAST_OPERAND { 0 } else { rounded })
}

/// One output of a matrix product, whose inputs are [`operand`]s. Chains of [`CHAIN`] inputs are added in twos, and each
/// such sum to the total. This is the order of Intel's matrix unit, which cannot follow any other.
pub fn product(inputs: &[f32], weights: &[f32]) -> f32 {
    inputs.chunks(2 * CHAIN).zip(weights.chunks(2 * CHAIN)).fold(0.0, |total, (inputs, weights)| {
        let half = inputs.len().min(CHAIN);
        total + (chain(&inputs[..half], &weights[..half]) + chain(&inputs[half..], &weights[half..]))
    })
}

/// A sum of products, from the first to the last.
pub fn chain(inputs: &[f32], weights: &[f32]) -> f32 {
    inputs.iter().zip(weights).fold(0.0, |sum, (input, &weight)| input.mul_add(weight, sum))
}

/// Ends an interleaved sum: the upper half of the lanes is added to the lower half until one is left.
#[inline(always)]
pub fn fold_lanes(mut lanes: [f32; SUM_LANES]) -> f32 {
    for half in [8, 4, 2, 1] {
        for lane in 0..half {
            lanes[lane] += lanes[lane + half];
        }
    }
    lanes[0]
}

/// What an RMS norm multiplies `row` by.
pub fn inverse_rms(row: &[f32], epsilon: f32) -> f32 {
    let mut squares = [0.0; SUM_LANES];
    for (index, &x) in row.iter().enumerate() {
        squares[index % SUM_LANES] = x.mul_add(x, squares[index % SUM_LANES]);
    }
    1.0 / (fold_lanes(squares) / row.len() as f32 + epsilon).sqrt()
}

/// RMS norm of `row`, times `weight`.
pub fn norm(row: &[f32], weight: &[f32], epsilon: f32) -> Vec<f32> {
    let scale = inverse_rms(row, epsilon);
    row.iter().zip(weight).map(|(x, weight)| x * scale * weight).collect()
}

/// The activation of `gate`, times `up`. Each activation is the gate times a sigmoid: in GELU's tanh form,
/// `(1 + tanh(x)) / 2` is the sigmoid of `2 * x`.
#[inline(always)]
pub fn gated(activation: Activation, gate: f32, up: f32) -> f32 {
    let (gate, up, slope) = match activation {
        Activation::Silu => (gate, up, -LOG2_E),
        Activation::GeluTanh => (gate, up, (gate * gate).mul_add(GELU_CUBIC, GELU_LINEAR)),
        Activation::Clamped { limit, alpha, up_offset } => {
            (gate.min(limit), up.min(limit).max(-limit) + up_offset, alpha * -LOG2_E)
        }
    };
    gate / (1.0 + exp2(gate * slope)) * up
}

/// `1 / (1 + exp(-x))`.
#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    gated_sigmoid(x, 1.0)
}

/// `value` times the sigmoid of `gate`.
#[inline(always)]
pub fn gated_sigmoid(gate: f32, value: f32) -> f32 {
    value / (1.0 + exp2(gate * -LOG2_E))
}

/// `cap * tanh(x / cap)`.
#[inline(always)]
pub fn soft_capped(x: f32, cap: f32) -> f32 {
    cap - 2.0 * cap / (1.0 + exp2(x * (2.0 * LOG2_E / cap)))
}

/// The sine and cosine of RoPE's angle, times `scale`. They do not come from the platform, whose library may differ
/// between workers.
pub fn rope_angle(position: u32, frequency: f32, scale: f32) -> (f32, f32) {
    let (sin, cos) = libm::sincosf(position as f32 * frequency);
    (sin * scale, cos * scale)
}

/// Rotates one pair.
#[inline(always)]
pub fn rotate((x, y): (f32, f32), (sin, cos): (f32, f32)) -> (f32, f32) {
    (x.mul_add(cos, -(y * sin)), y.mul_add(cos, x * sin))
}

/// Rotates one head of Q or K.
pub fn rope(head: &mut [f32], position: u32, rope: &Rope) {
    for (pair, &frequency) in rope.frequencies.iter().enumerate() {
        let (x, y) = if rope.is_interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pair + rope.width() / 2) };
        (head[x], head[y]) = rotate((head[x], head[y]), rope_angle(position, frequency, rope.scale));
    }
}

/// A value of K or V as the cache keeps it: the nearest finite [`operand`], and 0 for NaN. It is finite so that
/// a weight of zero hides it from a query that must not see it.
#[inline(always)]
pub fn cached(x: f32) -> bf16 {
    const LARGEST: f32 = bf16::MAX.to_f32_const();
    let finite = if x.is_nan() { 0.0 } else { x.clamp(-LARGEST, LARGEST) };
    bf16::from_bits((operand(finite).to_bits() >> 16) as u16)
}

/// The maximum and the sum of a softmax that has seen no key yet.
#[inline(always)]
pub fn softmax_start(sink: Option<f32>) -> (f32, f32) {
    sink.map_or((f32::NEG_INFINITY, 0.0), |sink| (sink * LOG2_E, 1.0))
}

/// Attention of one query over the `keys` and `values` that it sees, which are at consecutive positions from `first`.
/// A `sink` is a score that comes before them all, and whose value is zero.
pub fn attend(
    query: &[f32],
    scale: f32,
    sink: Option<f32>,
    first: usize,
    keys: &[Vec<f32>],
    values: &[Vec<f32>],
) -> Vec<f32> {
    let query: Vec<f32> = query.iter().map(|x| operand(x * (scale * LOG2_E))).collect();
    let positions: Vec<usize> = (first..first + keys.len()).collect();
    let ((mut max, mut sum), mut mixed) = (softmax_start(sink), vec![0.0; query.len()]);
    for block in positions.chunk_by(|a, b| a / KEY_BLOCK == b / KEY_BLOCK) {
        let scores: Vec<f32> = block.iter().map(|position| chain(&query, &keys[position - first])).collect();
        let block_max = scores.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let (mut block_sum, mut block_mixed) = ([0.0; SUM_LANES], vec![0.0; query.len()]);
        for (position, score) in block.iter().zip(scores) {
            let weight = softmax_weight(score - block_max);
            block_sum[position % SUM_LANES] += weight;
            for (mixed, &value) in block_mixed.iter_mut().zip(&values[position - first]) {
                *mixed = weight.mul_add(value, *mixed);
            }
        }
        let new_max = max.max(block_max);
        let (old_share, block_share) = (exp2(max - new_max), exp2(block_max - new_max));
        max = new_max;
        sum = fold_lanes(block_sum).mul_add(block_share, sum * old_share);
        for (mixed, block_mixed) in mixed.iter_mut().zip(block_mixed) {
            *mixed = block_mixed.mul_add(block_share, *mixed * old_share);
        }
    }
    mixed.iter().map(|mixed| mixed * (1.0 / sum)).collect()
}
