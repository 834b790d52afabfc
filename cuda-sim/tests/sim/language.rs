//! Ordinary CUDA C++, compiled by NVRTC and compared with the same computation on the host.

use cudarc::driver::DeviceRepr;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use crate::rig::{Gpu, bf16_bits, f16_bits, gpu, launch, one_block};

const THREADS: usize = 64;

#[repr(C)]
struct Table {
    tag: u8,
    values: [u64; 4],
}

// SAFETY: it is plain data, laid out as the kernel declares it.
unsafe impl DeviceRepr for Table {}

/// Each thread's value of each expression, as `[expression][thread]`. Its inputs are `a` and `b`, and its index `t`.
fn evaluate<I: DeviceRepr, O: DeviceRepr + Default + Copy>(
    gpu: &Gpu,
    [input, output]: [&str; 2],
    inputs: &[[I; THREADS]; 2],
    expressions: impl Iterator<Item = &'static str>,
) -> Vec<Vec<O>> {
    let lines: Vec<_> =
        expressions.enumerate().map(|(row, text)| format!("out[{row} * {THREADS} + t] = {text};")).collect();
    let source = format!(
        "{} extern \"C\" __global__ void evaluate(Table table, const {input}* as, const {input}* bs, {output}* out) {{
            u32 t = threadIdx.x; {input} a = as[t], b = bs[t]; {} }}",
        include_str!("../fixtures/prelude.cu"),
        lines.join("\n"),
    );
    let (a, b, out) =
        (gpu.upload(&inputs[0]), gpu.upload(&inputs[1]), gpu.upload(&vec![O::default(); lines.len() * THREADS]));
    let (kernel, table) = (gpu.compile(&source, "evaluate"), Table { tag: 7, values: [10, 20, 30, 40] });
    launch!(gpu.stream, &kernel, one_block(THREADS as u32), &table, &a, &b, &out).unwrap();
    gpu.download(&out).chunks(THREADS).map(<[O]>::to_vec).collect()
}

type Case<I, O> = (&'static str, fn(I, I) -> O);

fn assert_exact<I: DeviceRepr + Copy + std::fmt::Debug>(
    input: &str,
    inputs: [[I; THREADS]; 2],
    cases: &[Case<I, u64>],
) {
    let results = evaluate::<I, u64>(&gpu!(), [input, "u64"], &inputs, cases.iter().map(|case| case.0));
    for ((text, expected), results) in cases.iter().zip(results) {
        for ((a, b), result) in inputs[0].into_iter().zip(inputs[1]).zip(results) {
            assert_eq!(result, expected(a, b), "{text} for {a:?} and {b:?}");
        }
    }
}

/// Two rows of inputs. The first starts with the edge cases.
fn inputs<T: Copy>(edges: &[T], draw: fn(&mut SmallRng) -> T) -> [[T; THREADS]; 2] {
    let mut random = SmallRng::seed_from_u64(3);
    let mut rows = [(); 2].map(|()| std::array::from_fn(|_| draw(&mut random)));
    rows[0][..edges.len()].copy_from_slice(edges);
    rows
}

fn collatz(mut value: u32) -> u32 {
    for steps in 0..50 {
        if value == 1 {
            return steps;
        }
        value = if value % 2 == 1 { 3 * value + 1 } else { value / 2 };
    }
    value
}

#[test]
fn word_arithmetic_matches_the_hosts() {
    let inputs = inputs(&[0, 1, u32::MAX, 1 << 31, 0x7fff_ffff], |random| random.random());
    let cases: &[Case<u32, u64>] = &[
        ("a * b - (a ^ ~b)", |a, b| a.wrapping_mul(b).wrapping_sub(a ^ !b).into()),
        ("(i64)(int)a * (int)b", |a, b| (i64::from(a as i32) * i64::from(b as i32)) as u64),
        ("__mulhi(a, b)", |a, b| ((i64::from(a as i32) * i64::from(b as i32)) >> 32) as u64),
        ("a / (b >> 20 | 1) + a % 7", |a, b| (a / (b >> 20 | 1)).wrapping_add(a % 7).into()),
        ("(int)a % ((int)b >> 20 | 2)", |a, b| (a as i32 % (b as i32 >> 20 | 2)) as u64),
        ("min((int)a, (int)b)", |a, b| (a as i32).min(b as i32) as u64),
        ("max(a, b)", |a, b| a.max(b).into()),
        ("abs((int)b)", |_, b| (b as i32).unsigned_abs().into()),
        ("(int)a >> b % 32", |a, b| (a as i32 >> (b % 32)) as u64),
        ("(short)((short)a / ((signed char)b | 1))", |a, b| {
            (i32::from(a as i16) / i32::from(b as i8 | 1)) as i16 as u64
        }),
        ("(int)a < (int)b != (a >= 99 && b % 2)", |a, b| (((a as i32) < b as i32) != (a >= 99 && b % 2 == 1)).into()),
        ("__clz(a) + 64 * __popc(a)", |a, _| (a.leading_zeros() + 64 * a.count_ones()).into()),
        ("__ffs(a)", |a, _| if a == 0 { 0 } else { u64::from(a.trailing_zeros()) + 1 }),
        ("__brev(a)", |a, _| a.reverse_bits().into()),
        ("__funnelshift_l(a, a, b)", |a, b| a.rotate_left(b).into()),
        ("__byte_perm(a, b, 0x1742)", |a, b| {
            u32::from_le_bytes([(a >> 16) as u8, b as u8, (b >> 24) as u8, (a >> 8) as u8]).into()
        }),
        ("choose(a, b, a + b)", |a, b| ((a & b) | (!a & a.wrapping_add(b))).into()),
        ("inserted(a, b)", |a, b| ((b & !(511 << 5)) | ((a & 511) << 5)).into()),
        ("extracted(a)", |a, _| ((a << 18) as i32 >> 23) as u64),
        ("__float_as_uint(a)", |a, _| (a as f32).to_bits().into()),
        ("PRIMES[a % 8]", |a, _| [2, 3, 5, 7, 11, 13, 17, 19][a as usize % 8]),
        ("table.values[a % 4] + table.tag", |a, _| u64::from(a % 4) * 10 + 17),
        ("jump(a % 2)", |a, _| u64::from(a % 2) * 10 + 10),
        ("collatz(a % 100)", |a, _| collatz(a % 100).into()),
        ("through_generic(a / 4)", |a, _| (a / 4 + 2 - a / 4 % 2).into()),
    ];
    assert_exact("u32", inputs, cases);
}

#[test]
fn long_arithmetic_matches_the_hosts() {
    let inputs = inputs(&[0, 1, u64::MAX, 1 << 63, (1 << 60) + (1 << 36) + 1], |random| random.random());
    let cases: &[Case<u64, u64>] = &[
        ("a * b + (a << b % 64)", |a, b| a.wrapping_mul(b).wrapping_add(a << (b % 64))),
        ("__umul64hi(a, b)", |a, b| ((u128::from(a) * u128::from(b)) >> 64) as u64),
        ("__mul64hi(a, b)", |a, b| ((i128::from(a as i64) * i128::from(b as i64)) >> 64) as u64),
        ("(i64)a / ((i64)b >> 40 | 2)", |a, b| (a as i64 / (b as i64 >> 40 | 2)) as u64),
        ("max((i64)a, (i64)b) ^ min(a, b)", |a, b| (a as i64).max(b as i64) as u64 ^ a.min(b)),
        ("(i64)a < (i64)b ? a >> 7 : -b", |a, b| if (a as i64) < b as i64 { a >> 7 } else { b.wrapping_neg() }),
        ("__clzll(a) + 128 * __popcll(a)", |a, _| (a.leading_zeros() + 128 * a.count_ones()).into()),
        ("__float_as_uint(a)", |a, _| (a as f32).to_bits().into()),
        ("__double_as_longlong((i64)a)", |a, _| (a as i64 as f64).to_bits()),
    ];
    assert_exact("u64", inputs, cases);
}

/// The greatest `f32` that is not above the value.
fn below(value: f64) -> f32 {
    if f64::from(value as f32) > value { (value as f32).next_down() } else { value as f32 }
}

#[test]
fn rounding_matches_the_hosts_bit_for_bit() {
    let edges = [0.0, -0.0, 2.5, -3.5, 1.0 + 1.0 / 256.0, 65520.0, 1e-7, 1e-40, f32::MAX, f32::NEG_INFINITY];
    let inputs = inputs(&edges, |random| random.random_range(-100.0..100.0));
    let cases: &[Case<f32, u64>] = &[
        ("__float_as_uint(fmaf(a, b, b) / b)", |a, b| (a.mul_add(b, b) / b).to_bits().into()),
        ("__float_as_uint(sqrtf(fabsf(a)))", |a, _| a.abs().sqrt().to_bits().into()),
        ("__float_as_uint(__fmul_rd(a, b))", |a, b| below(f64::from(a) * f64::from(b)).to_bits().into()),
        ("__float_as_uint(__fmul_ru(a, b))", |a, b| (-below(f64::from(-a) * f64::from(b))).to_bits().into()),
        ("__float_as_uint(__fadd_rd(b, -1e-30f))", |_, b| b.next_down().to_bits().into()),
        ("__float_as_uint(fmaxf(a, b) - fminf(b, sqrtf(-fabsf(b))))", |a, b| (a.max(b) - b).to_bits().into()),
        ("__float_as_uint(copysignf(b, a))", |a, b| b.copysign(a).to_bits().into()),
        ("__float_as_uint(roundf(a) + floorf(b))", |a, b| (a.round() + b.floor()).to_bits().into()),
        ("__float_as_uint((double)a / b)", |a, b| ((f64::from(a) / f64::from(b)) as f32).to_bits().into()),
        ("__float2int_rn(a)", |a, _| a.round_ties_even() as i32 as u64),
        ("__float2ull_rz(a)", |a, _| a as u64),
        ("!(sqrtf(a) >= b) + 2 * isinf(a)", |a, b| u64::from(a < 0.0 || a.sqrt() < b) + 2 * u64::from(a.is_infinite())),
        ("shortened(a, true)", |a, _| bf16_bits(a).into()),
        ("shortened(a, false)", |a, _| f16_bits(a).into()),
        ("packed(a, b)", |a, b| (u64::from(bf16_bits(a)) << 16) | u64::from(bf16_bits(b))),
        ("__float_as_uint(widened(shortened(a, false) << 16))", |a, _| {
            half::f16::from_f32(a).to_f32().to_bits().into()
        }),
    ];
    assert_exact("float", inputs, cases);
}

#[test]
fn nvidias_math_library_is_as_accurate_as_on_a_gpu() {
    let gpu = gpu!();
    let inputs = inputs(&[0.5, 1.0, 16.0], |random| f64::from(random.random_range(0.01f32..20.0)));
    let (single, double) = (1e-6, 1e-14);
    let cases: &[(f64, Case<f64, f64>)] = &[
        (single, ("expf(-a)", |a, _| (-a).exp())),
        (single, ("logf(a)", |a, _| a.ln())),
        (single, ("__log2f(a)", |a, _| a.log2())),
        (single, ("powf(a, b)", f64::powf)),
        (single, ("tanhf(a)", |a, _| a.tanh())),
        (single, ("rsqrtf(a)", |a, _| a.sqrt().recip())),
        (single, ("__sinf(a) * __cosf(b)", |a, b| a.sin() * b.cos())),
        (single, ("sinf(a)", |a, _| a.sin())),
        // Large arguments take a long path, of multi-word integer arithmetic.
        (single, ("cosf(a * 1048576)", |a, _| (a * 1048576.0).cos())),
        (double, ("sin(a * 1e12)", |a, _| (a * 1e12).sin())),
        (double, ("exp(a) * log(b)", |a, b| a.exp() * b.ln())),
        (double, ("pow(a, b)", f64::powf)),
    ];
    let results = evaluate::<f64, f64>(&gpu, ["double"; 2], &inputs, cases.iter().map(|(_, case)| case.0));
    for ((tolerance, (text, expected)), results) in cases.iter().zip(results) {
        for ((a, b), result) in inputs[0].into_iter().zip(inputs[1]).zip(results) {
            assert!(
                (result - expected(a, b)).abs() <= tolerance * expected(a, b).abs(),
                "{text} gave {result} for {a} and {b}"
            );
        }
    }
}

/// From the whole block's values and a thread's index.
type Collective = (&'static str, fn(&[u32], usize) -> u64);

fn ballot(block: &[u32], thread: usize, test: impl Fn(u32) -> bool) -> u64 {
    (0..32).map(|lane| u64::from(test(block[thread / 32 * 32 + lane])) << lane).sum()
}

#[test]
fn threads_exchange_values_as_documented() {
    let gpu = gpu!();
    let inputs = inputs(&[u32::MAX], |random| random.random::<u32>() >> 8);
    let cases: &[Collective] = &[
        ("__shfl_xor_sync(~0u, a, 5)", |a, t| a[t ^ 5].into()),
        ("__shfl_sync(~0u, a, 11, 8)", |a, t| a[t / 8 * 8 + 3].into()),
        ("__shfl_up_sync(~0u, a, 3, 16)", |a, t| a[if t % 16 < 3 { t } else { t - 3 }].into()),
        ("__shfl_down_sync(~0u, a, 3)", |a, t| a[if t % 32 > 28 { t } else { t + 3 }].into()),
        ("__shfl_xor_sync(~0u, a % 2 ? collatz(a % 100) : 0, 1)", |a, t| {
            (a[t ^ 1] % 2 * collatz(a[t ^ 1] % 100)).into()
        }),
        ("t % 2 ? __shfl_xor_sync(0xaaaaaaaa, a, 2) : 0", |a, t| (t as u32 % 2 * a[t ^ 2]).into()),
        ("__ballot_sync(~0u, a % 2)", |a, t| ballot(a, t, |value| value % 2 == 1)),
        ("__any_sync(~0u, a == ~0u) + 2 * __all_sync(~0u, a != ~0u)", |_, t| if t < 32 { 1 } else { 2 }),
        ("__match_any_sync(~0u, a % 3)", |a, t| ballot(a, t, |value| value % 3 == a[t] % 3)),
        ("__reduce_min_sync(~0u, (int)a)", |a, t| {
            a[t / 32 * 32..][..32].iter().map(|a| *a as i32).min().unwrap() as u64
        }),
        ("__reduce_add_sync(0xffffu << (t & 16), a >> 1)", |a, t| {
            a[t / 16 * 16..][..16].iter().map(|a| u64::from(a >> 1)).sum()
        }),
        ("__syncthreads_count(a % 2)", |a, _| a.iter().map(|a| u64::from(a % 2)).sum()),
        ("__syncthreads_or(a == ~0u) != 0", |_, _| 1),
        ("__syncthreads_and(a != ~0u)", |_, _| 0),
        ("gathered(a)", |a, _| a.iter().map(|a| u64::from(*a)).sum::<u64>() + u64::from(u32::MAX) + THREADS as u64),
    ];
    let results = evaluate::<u32, u64>(&gpu, ["u32", "u64"], &inputs, cases.iter().map(|case| case.0));
    for ((text, expected), results) in cases.iter().zip(results) {
        assert_eq!(results, (0..THREADS).map(|thread| expected(&inputs[0], thread)).collect::<Vec<_>>(), "{text}");
    }
}
