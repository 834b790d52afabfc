//! Measures the processor's peak FLOP/s and memory bandwidth, on the kernels' own threads and instruction set.

use std::array;
use std::hint::black_box;

use super::integer_kernel::{IntegerKernel, with_integers};
use super::integers::Integers;
use super::memory::{BLOCK, BumpAllocator};
use super::thread_pool::ThreadPool;
use super::vector::{MAX_ROWS, Vector, prefetch};
use crate::ceilings::best_rate;
use crate::{BackendError, Ceilings};

/// How many places a thread reads at once. Which is fastest depends on the processor.
const STREAM_COUNTS: [usize; 5] = [1, 2, 4, 8, 12];
/// Every count divides this into whole lines.
const UNIT_VALUES: usize = 24 * BLOCK;
/// How far ahead all the streams together are prefetched.
const PREFETCH_VALUES: usize = 2 * UNIT_VALUES;

pub fn measure<V: Vector>(pool: &mut ThreadPool, bytes: usize) -> Result<Ceilings, BackendError> {
    let threads = pool.threads();
    // An odd number keeps the streams out of each other's sets in the cache.
    let share = ((bytes / size_of::<f32>() / threads / UNIT_VALUES) | 1) * UNIT_VALUES;
    let mut memory = BumpAllocator::default();
    let values = memory.take::<f32>(share * threads)?;
    // Untouched memory is one shared page of zeros, which would be read from the cache.
    // SAFETY: only this task has this share.
    pool.run(threads, 1, &|at| unsafe { values.at(at.start * share).write_bytes(1, share) });

    let mut rate = |amount: usize, task: &(dyn Fn(usize) -> f32 + Sync)| {
        best_rate(amount * threads, || {
            pool.run(threads, 1, &|at| _ = black_box(task(at.start)));
            Ok(())
        })
    };
    let mut bytes_per_second = 0f64;
    for streams in STREAM_COUNTS {
        // SAFETY: the share is initialised, and nothing writes to it.
        let read = |thread| read::<V>(unsafe { std::slice::from_raw_parts(values.at(thread * share), share) }, streams);
        bytes_per_second = bytes_per_second.max(rate(share * size_of::<f32>(), &read)?);
    }
    let rounds = bytes / 128;
    let flops = rounds * 2 * V::ROWS * 2 * V::LANES;
    let of_f32 = rate(flops, &|_| multiply::<V, false>(rounds))?;
    let flops_per_second = if V::HAS_PAIRS { rate(2 * flops, &|_| multiply::<V, true>(rounds))? } else { of_f32 };
    Ok(Ceilings {
        flops_per_second,
        f32_flops_per_second: Some(of_f32),
        integer_ops_per_second: None,
        bytes_per_second,
    })
}

/// As [`measure`], with the peak FLOP/s of AMX.
#[cfg(target_arch = "x86_64")]
pub fn measure_with_amx(pool: &mut ThreadPool, bytes: usize) -> Result<Ceilings, BackendError> {
    use super::amx::{AmxUnit, ROWS};

    let (threads, rounds) = (pool.threads(), bytes / 1024);
    let flops_per_second = best_rate(threads * rounds * AmxUnit::FLOPS_PER_ROUND, || {
        // SAFETY: only a path that has the unit measures it.
        pool.run(threads, 1, &|_| unsafe { AmxUnit::new(ROWS) }.spin(rounds));
        Ok(())
    })?;
    Ok(Ceilings { flops_per_second, ..measure::<super::x86::Avx512>(pool, bytes)? })
}

/// The peak rate of `kernel`'s dot products, in a run about as long as reading `bytes`.
pub fn measure_integers(pool: &mut ThreadPool, kernel: IntegerKernel, bytes: usize) -> Result<f64, BackendError> {
    let (threads, rounds) = (pool.threads(), bytes / 128);
    let spin = with_integers!(kernel.instructions, I => integer_operations::<I> as fn(usize) -> usize);
    best_rate(threads * rounds * spin(1), || {
        pool.run(threads, 1, &|_| _ = spin(rounds));
        Ok(())
    })
}

/// Runs independent chains of integer dot products with no loads, and returns how many operations that was.
fn integer_operations<I: Integers>(rounds: usize) -> usize {
    const CHAINS: usize = 12;
    I::compiled(
        #[inline(always)]
        || {
            let (weights, mut chains) = black_box((I::V::splat(0.5), [I::V::splat(1.0); CHAINS]));
            for _ in 0..rounds {
                // Each chain is its own input too, so that no part of a product can be worked out once for all.
                for chain in &mut chains {
                    *chain = I::dot(*chain, weights, *chain);
                }
            }
            black_box(chains);
        },
    );
    rounds * CHAINS * 2 * size_of::<I::V>()
}

/// As many independent chains of FMAs as a matrix product's tile has, with no loads.
fn multiply<V: Vector, const IN_PAIRS: bool>(rounds: usize) -> f32 {
    V::compiled(
        #[inline(always)]
        || {
            let (factor, addend) = (V::splat(black_box(0.5)), V::splat(black_box(1.0)));
            let starts: [f32; 2 * MAX_ROWS] = black_box(array::from_fn(|chain| chain as f32));
            let mut chains = [factor; 2 * MAX_ROWS];
            for chain in 0..2 * V::ROWS {
                chains[chain] = V::splat(starts[chain]);
            }
            for _ in 0..rounds {
                for chain in &mut chains[..2 * V::ROWS] {
                    *chain = if IN_PAIRS { factor.dot_pairs(addend, *chain) } else { factor.mul_add(addend, *chain) };
                }
            }
            let mut sum = addend;
            for &chain in &chains[..2 * V::ROWS] {
                sum = sum + chain;
            }
            sum.fold(V::add)
        },
    )
}

/// Loads from every cache line of `values`, in `streams` equal parts at once.
fn read<V: Vector>(values: &[f32], streams: usize) -> f32 {
    V::compiled(
        #[inline(always)]
        || {
            let (part, ahead, mut sum) = (values.len() / streams, PREFETCH_VALUES / streams, V::splat(0.0));
            for at in (0..part).step_by(BLOCK) {
                for stream in 0..streams {
                    let line = &values[stream * part + at..];
                    prefetch(line.as_ptr().wrapping_add(ahead));
                    sum = sum.greater(V::read(line));
                }
            }
            sum.fold(V::greater)
        },
    )
}
