//! The reference's matrices.

use baton_program::{Codes, Dtype, QuantizedRow, Tensor};

use crate::reference::{fp8_product, integer_product, operand, product, quantize_row};

/// The weights of each output.
pub struct Matrix(Vec<Output>);

enum Output {
    /// As products take them: f16 as it is, and any other type as operands.
    Floats(Vec<f32>),
    Quantized(QuantizedRow),
}

impl Matrix {
    /// The outputs of each part come after those of the part before.
    pub fn new(parts: &[Tensor]) -> Self {
        Self(parts.iter().flat_map(outputs_of).collect())
    }

    pub fn bytes(&self) -> usize {
        self.0.len() * self.inputs() * size_of::<f32>()
    }

    pub fn inputs(&self) -> usize {
        self.weights(0).len()
    }

    pub fn weights(&self, output: usize) -> Vec<f32> {
        match &self.0[output] {
            Output::Floats(weights) => weights.clone(),
            Output::Quantized(row) => row.values().collect(),
        }
    }
}

pub fn multiply(inputs: &[f32], matrix: &Matrix) -> Vec<f32> {
    let operands: Vec<f32> = inputs.iter().map(|&x| operand(x)).collect();
    let integers = quantize_row(&operands);
    let sum = |output: &Output| match output {
        Output::Floats(weights) => product(&operands, weights),
        Output::Quantized(weights) if weights.quantization().codes == Codes::Fp8 => fp8_product(&operands, weights),
        Output::Quantized(weights) => integer_product(&integers, weights),
    };
    matrix.0.iter().map(sum).collect()
}

fn outputs_of(tensor: &Tensor) -> Vec<Output> {
    if let Some(quantization) = tensor.format().quantization() {
        let read = |index| {
            let mut row = QuantizedRow::new(quantization, tensor.columns());
            tensor.read_quantized(index, &mut row);
            Output::Quantized(row)
        };
        return (0..tensor.rows()).map(read).collect();
    }
    let dtype = tensor.format().half_type();
    let bytes = tensor.bytes_as(dtype);
    let weights: Vec<f32> = dtype.decode(&bytes).map(|x| if dtype == Dtype::F16 { x } else { operand(x) }).collect();
    weights.chunks(tensor.columns()).map(|row| Output::Floats(row.to_vec())).collect()
}
