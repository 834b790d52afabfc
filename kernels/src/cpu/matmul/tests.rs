use baton_program::{Codes, Dtype, Factor, FactorType, Quantization, QuantizedRow, Tensor};
use half::bf16;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::*;
use crate::cpu::memory::BumpAllocator;
use crate::cpu::read_order::ReadOrder;
use crate::cpu::thread_pool::ThreadPool;
use crate::cpu::vector::Portable;
use crate::cpu::{Isa, IsaKernels, operands};
use crate::reference;

const INPUTS: usize = 160;
const OUTPUTS: usize = 150;

/// Each output has its own scale. One weight in `rarity` is far below it, and so is a run of them. The last output's
/// are all negative, so that a row of zeros makes every product -0.
fn weights(rarity: u32, rng: &mut SmallRng) -> Vec<bf16> {
    let mut weight = |at: usize| {
        let is_odd = rng.random_ratio(1, rarity) || (INPUTS - 3..INPUTS + 3).contains(&at);
        let binades = if is_odd { [17, 30, 200][rng.random_range(0..3)] } else { rng.random_range(0..16) };
        let signed = rng.random_range(1.0..1.99) * if rng.random() && at / INPUTS < OUTPUTS - 1 { 1.0 } else { -1.0 };
        bf16::from_f32(signed * 2f32.powi((at / INPUTS % 20) as i32 - binades))
    };
    (0..INPUTS * OUTPUTS).map(&mut weight).collect()
}

/// A path's kernels, and its parts that are generic over the vector.
struct Path {
    name: String,
    kernels: IsaKernels,
    lay_out: unsafe fn(Grid, Grid, usize, &Matrix, &mut dyn Workers) -> Grid,
    run: unsafe fn(&Gemm<'static>, &mut dyn Workers),
}

impl Path {
    fn of<V: Vector>(isa: Isa, kernels: IsaKernels, read_order: ReadOrder) -> Self {
        let (name, kernels) = (format!("{isa}, {read_order:?}"), IsaKernels { read_order, ..kernels });
        Self { name, kernels, lay_out: operands::as_needed::<V>, run: Gemm::run::<V> }
    }

    /// Each that this machine has, in each order of reading, and a paired one that any machine has.
    fn all() -> Vec<Self> {
        let mut paths = Vec::new();
        for order in [ReadOrder::Sequential, ReadOrder::Interleaved] {
            for isa in Isa::available() {
                let of = match isa {
                    #[cfg(target_arch = "x86_64")]
                    Isa::Avx2 | Isa::AvxVnni => Self::of::<crate::cpu::x86::Avx2>,
                    #[cfg(target_arch = "x86_64")]
                    Isa::Avx512 | Isa::Amx => Self::of::<crate::cpu::x86::Avx512>,
                    #[cfg(target_arch = "x86_64")]
                    Isa::Avx512Bf16 => Self::of::<crate::cpu::x86::Avx512Bf16>,
                    #[cfg(target_arch = "aarch64")]
                    Isa::Neon => Self::of::<crate::cpu::neon::Neon>,
                    _ => Self::of::<Portable>,
                };
                paths.push(of(isa, IsaKernels::choose(Some(isa)).unwrap(), order));
            }
            let paired = IsaKernels::of::<Portable<true>>(Isa::Portable);
            paths.push(Self::of::<Portable<true>>(Isa::Portable, paired, order));
        }
        paths
    }
}

/// Packs `tensor` on every path, and gives each matrix to `inspect`. A matrix must read back as `weights`, and its
/// outputs must be the `product` of a row of inputs and an output's index.
fn check(tensor: Tensor, weights: &[f32], product: impl Fn(&[f32], usize) -> f32, inspect: impl Fn(&Matrix, &str)) {
    const ROW_COUNTS: [usize; 18] = [1, 2, 3, 4, 5, 7, 8, 10, 13, 16, 17, 24, 25, 32, 33, 40, 135, 272];
    let (rng, pool) = (&mut SmallRng::seed_from_u64(1), &mut ThreadPool::new(2, false).unwrap());
    let (inputs, outputs, most_rows) = (tensor.columns(), tensor.rows(), ROW_COUNTS[ROW_COUNTS.len() - 1]);
    let mut values: Vec<_> = (0..most_rows * inputs).map(|_| reference::operand(rng.random_range(-1.0..1.0))).collect();
    for (row, value) in [(8, 0.0), (9, 1.0), (10, -1.0)] {
        values[row * inputs..][..inputs].fill(value);
    }
    let bits = |values: &[f32]| Vec::from_iter(values.iter().map(|value| value.to_bits()));
    let products = |values: &[f32]| Vec::from_iter((0..outputs).map(|output| product(values, output).to_bits()));
    let expected: Vec<_> = values.chunks(inputs).map(products).collect();

    for Path { name, kernels, lay_out, run } in Path::all() {
        let memory = &mut BumpAllocator::default();
        let matrix = Matrix::pack(std::slice::from_ref(&tensor), false, &kernels, memory, pool).unwrap()[0];
        inspect(&matrix, &name);
        for (output, expected) in weights.chunks(inputs).enumerate() {
            let mut read = vec![0.0; inputs];
            matrix.read_output(output, &mut read);
            assert_eq!(bits(&read), bits(expected), "output {output} on {name}");
        }
        for rows in ROW_COUNTS {
            let mut take = |width| memory.take(Grid::capacity(rows + operands::SPARE_ROWS, width)).unwrap();
            let (input, room) = (Grid::by_block(take(inputs), rows), Grid::by_block(take(inputs), rows));
            let output = Grid::by_row(take(outputs), outputs);
            // SAFETY: the grids are new, and of these sizes.
            unsafe {
                values.chunks(inputs).take(rows).enumerate().for_each(|(row, values)| input.write(row, 0, values));
                let input = lay_out(input, room, rows, &matrix, pool);
                run(&Gemm { input, matrix, output, rows, activation: None, bias: None, updates: None }, pool);
                for (row, expected) in expected[..rows].iter().enumerate() {
                    assert_eq!(&bits(output.row(row, outputs)), expected, "row {row} of {rows} on {name}");
                }
            }
        }
    }
}

fn bits_per_weight(matrix: &Matrix) -> usize {
    let WeightStreams { runs, run_bytes, .. } = matrix.streams();
    runs * run_bytes * 8 / matrix.panel_len()
}

#[test]
fn a_compact_matrix_loses_no_weight_and_one_with_many_patches_stays_whole() {
    let rng = &mut SmallRng::seed_from_u64(1);
    for (rarity, bits) in [(1500, 12), (20, 16), (u32::MAX, 12)] {
        let weights = weights(rarity, rng);
        let tensor = Tensor::from_values(Dtype::Bf16, &[OUTPUTS, INPUTS], weights.iter().map(|weight| weight.to_f32()));
        let weights: Vec<f32> = weights.iter().map(|weight| reference::operand(weight.to_f32())).collect();
        let product = |inputs: &[f32], output: usize| reference::product(inputs, &weights[output * INPUTS..][..INPUTS]);
        check(tensor, &weights, product, |matrix, name| assert_eq!(bits_per_weight(matrix), bits, "{name}"));
    }
}

#[test]
fn an_fp8_matrix_keeps_every_code_in_8_bits_with_runs_of_any_length() {
    let factor = |span| Factor { span, kind: FactorType::F32 };
    for (inputs, fine, coarse) in [(144, 128, None), (70, Factor::ROW, None), (200, 96, Some(64))] {
        let scale = (factor(fine), coarse.map(factor));
        let quantization = Quantization { name: "FP8", codes: Codes::Fp8, scale, offset: None };
        let read = |output: usize, into: &mut QuantizedRow| {
            let mut rng = SmallRng::seed_from_u64(output as u64);
            // Every third output has only subnormals and zeros, which larger weights would hide.
            let mask = if output.is_multiple_of(3) { 0x87 } else { 0xff };
            into.codes.fill_with(|| rng.random::<u8>() & mask);
            into.factors.iter_mut().flatten().for_each(|scale| *scale = rng.random_range(-2.0..2.0));
        };
        let tensor = Tensor::quantized(quantization, [70, inputs], read);
        let mut rows = vec![QuantizedRow::new(quantization, inputs); tensor.rows()];
        rows.iter_mut().enumerate().for_each(|(output, row)| read(output, row));
        let weights: Vec<f32> = tensor.values().collect();
        let product = |inputs: &[f32], output: usize| reference::fp8_product(inputs, &rows[output]);
        check(tensor, &weights, product, |matrix, name| assert_eq!(bits_per_weight(matrix), 8, "{name}"));
    }
}

#[test]
fn no_integer_sum_overflows_when_every_weight_and_input_is_at_its_limit() {
    /// Its first and last values are its extremes.
    const fn table(lowest: i8, highest: i8) -> [i8; 16] {
        [lowest, 0, 1, 2, 3, 4, 5, 6, 7, -1, -2, -3, -4, -5, -6, highest]
    }
    // These are on both sides of each limit of 16-bit sums.
    static TABLES: [[i8; 16]; 4] = [table(-8, 8), table(-8, 9), table(-32, 32), table(-32, 33)];
    let integers = [(4, 0), (6, 32), (7, 0), (8, 128)].map(|(bits, zero)| Codes::Integer { bits, zero });
    for codes in TABLES.into_iter().map(Codes::Table).chain(integers) {
        let scale = (Factor { span: 32, kind: FactorType::F32 }, None);
        let quantization = Quantization { name: "extreme", codes, scale, offset: None };
        let read = move |output: usize, into: &mut QuantizedRow| {
            into.codes.fill((output * ((1 << codes.bits()) - 1)) as u8);
            into.factors[0].fill(1.0);
        };
        let (tensor, mut rows) =
            (Tensor::quantized(quantization, [2, 32], read), [0, 1].map(|_| QuantizedRow::new(quantization, 32)));
        rows.iter_mut().enumerate().for_each(|(output, row)| read(output, row));
        let weights: Vec<f32> = tensor.values().collect();
        let product =
            |inputs: &[f32], output: usize| reference::integer_product(&reference::quantize_row(inputs), &rows[output]);
        check(tensor, &weights, product, |_, _| ());
    }
}
