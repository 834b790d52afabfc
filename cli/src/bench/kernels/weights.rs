//! Random weights for any program, made quickly.

use baton_program::{Dtype, Program, Tensor, WeightError, WeightSource};
use bytes::Bytes;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

/// Weights repeat after this many. It is a prime, so that no two rows of a matrix are alike.
const RANDOM_VALUES: usize = 131_071;

/// Every matrix is the start of one run of bf16 values, and every vector is ones.
pub struct RandomWeights(Bytes);

impl RandomWeights {
    pub fn new(program: &Program) -> Self {
        // A product then keeps the size of its inputs.
        let (bound, mut rng) = ((3.0 / program.matrices[0].inputs as f32).sqrt(), SmallRng::seed_from_u64(1));
        let random = Dtype::Bf16.encode((0..RANDOM_VALUES).map(|_| rng.random_range(-bound..bound)));
        let largest = program.tensors().map(|(_, shape)| shape.iter().product::<usize>()).max().unwrap_or(0);
        Self(random.repeat(largest.div_ceil(RANDOM_VALUES)).into())
    }
}

impl WeightSource for RandomWeights {
    fn tensor(&self, _: &str, shape: &[usize]) -> Result<Tensor, WeightError> {
        Ok(match *shape {
            [rows, columns] => Tensor::new(Dtype::Bf16, shape, self.0.slice(..rows * columns * Dtype::Bf16.bytes())),
            _ => Tensor::from_values(Dtype::Bf16, shape, vec![1.0; shape.iter().product()]),
        })
    }
}
