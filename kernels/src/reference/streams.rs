//! One token's residual streams. The CPU back end compiles these same functions for each instruction set.

use std::f32::consts::LOG2_E;

use baton_program::{STREAM_WEIGHTS, STREAMS, StreamMixing};

use super::arithmetic::{exp2, sigmoid};

/// Turns the logits in `weights` into weights. `inverse_rms` is that of all the streams.
#[inline(always)]
pub fn mix(mixing: &StreamMixing, vectors: &[Vec<f32>], inverse_rms: f32, weights: &mut [f32]) {
    let (biases, scales, epsilon) = (&vectors[mixing.biases.0], &vectors[mixing.scales.0], mixing.epsilon);
    for (at, x) in weights[..STREAM_WEIGHTS].iter_mut().enumerate() {
        *x = (*x * inverse_rms).mul_add(scales[(at / STREAMS).min(2)], biases[at]);
    }
    let [reads, writes, matrix @ ..] = weights[..STREAM_WEIGHTS].as_chunks_mut::<STREAMS>().0 else { unreachable!() };
    for (read, write) in reads.iter_mut().zip(writes) {
        (*read, *write) = (sigmoid(*read) + epsilon, 2.0 * sigmoid(*write));
    }
    for row in &mut *matrix {
        let highest = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        for x in &mut *row {
            *x = exp2((*x - highest) * LOG2_E);
        }
        let sum = sum(*row);
        *row = row.map(|x| x / sum + epsilon);
    }
    for iteration in 0..mixing.iterations {
        for row in matrix.iter_mut().filter(|_| iteration > 0) {
            let sum = sum(*row) + epsilon;
            *row = row.map(|x| x / sum);
        }
        for column in 0..STREAMS {
            let sum = sum(std::array::from_fn(|row| matrix[row][column])) + epsilon;
            matrix.iter_mut().for_each(|row| row[column] /= sum);
        }
    }
}

#[inline(always)]
fn sum([first, second, third, fourth]: [f32; STREAMS]) -> f32 {
    first + second + third + fourth
}

/// A chain over the streams for each value of `output`. With no `weights` it gives their mean.
#[inline(always)]
pub fn read(streams: &[f32], weights: Option<&[f32]>, output: &mut [f32]) {
    output.fill(0.0);
    for (stream, &weight) in streams.chunks_exact(output.len()).zip(weights.unwrap_or(&[1.0 / STREAMS as f32; STREAMS]))
    {
        for (sum, x) in output.iter_mut().zip(stream) {
            *sum = x.mul_add(weight, *sum);
        }
    }
}

/// Each new value starts as `input` times the stream's weight, and a chain adds the old streams to it.
#[inline(always)]
pub fn write(input: &[f32], weights: Option<&[f32]>, streams: &mut [f32]) {
    let Some(weights) = weights else {
        return streams.chunks_exact_mut(input.len()).for_each(|stream| stream.copy_from_slice(input));
    };
    let weights: [f32; STREAM_WEIGHTS] = *weights.first_chunk().expect("the program was checked");
    let ranges: [_; STREAMS] = std::array::from_fn(|stream| stream * input.len()..(stream + 1) * input.len());
    let [first, second, third, fourth] = streams.get_disjoint_mut(ranges).expect("the program was checked");
    for ((((first, second), third), fourth), &input) in first.iter_mut().zip(second).zip(third).zip(fourth).zip(input) {
        let old = [*first, *second, *third, *fourth];
        for (to, new) in [first, second, third, fourth].into_iter().enumerate() {
            *new = input * weights[STREAMS + to];
            for (from, old) in old.iter().enumerate() {
                *new = old.mul_add(weights[(2 + from) * STREAMS + to], *new);
            }
        }
    }
}
