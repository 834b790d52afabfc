use baton_program::{Dtype, Tensor};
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

fn check<V: Vector>(kernels: impl Fn() -> IsaKernels) {
    for read_order in [ReadOrder::Sequential, ReadOrder::Interleaved] {
        check_kernels::<V>(&IsaKernels { read_order, ..kernels() });
    }
}

fn check_kernels<V: Vector>(kernels: &IsaKernels) {
    let name = format!("{}, {:?}", kernels.isa, kernels.read_order);
    let (rng, pool) = (&mut SmallRng::seed_from_u64(1), &mut ThreadPool::new(2, false).unwrap());
    let memory = &mut BumpAllocator::default();
    for (rarity, is_compact) in [(1500, true), (20, false), (u32::MAX, true)] {
        let weights = weights(rarity, rng);
        let tensor = Tensor::from_values(Dtype::Bf16, &[OUTPUTS, INPUTS], weights.iter().map(|weight| weight.to_f32()));
        let matrix = Matrix::pack(&[tensor], false, kernels, memory, pool).unwrap()[0];
        assert_eq!(matrix.is_compact(), is_compact, "{name}");
        let WeightStreams { runs, run_bytes, .. } = matrix.streams();
        assert_eq!(runs * run_bytes * 8, matrix.panel_len() * if is_compact { 12 } else { 16 }, "{name}");

        let weights: Vec<f32> = weights.iter().map(|weight| reference::operand(weight.to_f32())).collect();
        for (output, expected) in weights.chunks(INPUTS).enumerate() {
            let mut read = [0.0; INPUTS];
            matrix.read_output(output, &mut read);
            assert_eq!(read, expected, "output {output} on {name}");
        }

        for rows in [1, 2, 3, 4, 5, 7, 8, 10, 13, 16, 17, 24, 25, 32, 33, 40, 135, 272] {
            let mut take = |width| memory.take(Grid::capacity(rows + operands::SPARE_ROWS, width)).unwrap();
            let (input, room) = (Grid::by_block(take(INPUTS), rows), Grid::by_block(take(INPUTS), rows));
            let output = Grid::by_row(take(OUTPUTS), OUTPUTS);
            let mut values: Vec<f32> =
                (0..rows * INPUTS).map(|_| reference::operand(rng.random_range(-1.0..1.0))).collect();
            if let Some(zeros) = values.chunks_mut(INPUTS).nth(8) {
                zeros.fill(0.0);
            }
            // SAFETY: the grids are new, and of these sizes.
            unsafe {
                values.chunks(INPUTS).enumerate().for_each(|(row, values)| input.write(row, 0, values));
                let input = operands::as_needed::<V>(input, room, rows, &matrix, pool);
                Gemm { input, matrix, output, rows, activation: None, bias: None }.run::<V>(pool);
                for (row, values) in values.chunks(INPUTS).enumerate() {
                    let expected: Vec<_> =
                        weights.chunks(INPUTS).map(|weights| reference::product(values, weights).to_bits()).collect();
                    let bits: Vec<_> = output.row(row, OUTPUTS).iter().map(|sum| sum.to_bits()).collect();
                    assert_eq!(bits, expected, "row {row} of {rows} on {name}");
                }
            }
        }
    }
}

#[test]
fn a_compact_matrix_loses_no_weight_and_one_with_many_patches_stays_whole() {
    for isa in Isa::available() {
        let kernels = || IsaKernels::choose(Some(isa)).unwrap();
        match isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 | Isa::AvxVnni => check::<crate::cpu::x86::Avx2>(kernels),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 | Isa::Amx => check::<crate::cpu::x86::Avx512>(kernels),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512Bf16 => check::<crate::cpu::x86::Avx512Bf16>(kernels),
            _ => check::<Portable>(kernels),
        }
    }
    check::<Portable<true>>(|| IsaKernels::of::<Portable<true>>(Isa::Portable));
}
