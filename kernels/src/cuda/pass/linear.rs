//! Launches the products with one matrix, and the adapters' updates to them.

use baton_program::{Activation, BufferId, Dtype, MatrixId};

use super::Pass;
use crate::cuda::adapters::{Form, GATED_ROWS, Product, StepAdapters};
use crate::cuda::driver::{Address, Result};
use crate::cuda::matmul::{Epilogue, Gating, Gemm};
use crate::cuda::program::ROW_THREADS;
use crate::cuda::weights::ROW_MULTIPLE;

impl Pass<'_> {
    /// The product of every row, in the type of `output`.
    pub(super) fn gemm(&self, input: BufferId, matrix: MatrixId, output: BufferId) -> Gemm<'_> {
        let epilogue = if self.loaded.buffers.dtype(output) == Dtype::F32 { Epilogue::F32 } else { Epilogue::Bf16 };
        let (matrix, input, output) = (&self.weights.matrices[matrix.0], self.address(input), self.output(output));
        Gemm { matrix, rows: self.rows, input, output, epilogue }
    }

    pub(super) fn multiply(&self, product: &Gemm<'_>) -> Result<()> {
        self.loaded.matmul.multiply(self.stream, &self.weights.kernels, product)
    }

    /// `id` names the product's matrix.
    pub(super) fn linear(&self, id: MatrixId, product: &Gemm<'_>) -> Result<()> {
        self.multiply(product)?;
        let Some(adapters) = self.adapters else { return Ok(()) };
        let form = if product.epilogue == Epilogue::F32 { Form::F32 } else { Form::Bf16 };
        adapters.shrink(self.stream, id, product.input, product.matrix.inputs)?;
        adapters.expand(self.stream, id, &Product::new(product.output, 0..self.rows, product.matrix.outputs, form))
    }

    pub(super) fn gated_linear(&self, id: MatrixId, product: Gemm<'_>, activation: Activation) -> Result<()> {
        let can_gate = self.weights.kernels.can_gate(product.matrix, self.rows, activation);
        match (self.weights.gate_up.as_ref().filter(|_| !can_gate), self.adapters) {
            (Some(gate_up), _) => {
                self.linear(id, &Gemm { output: gate_up.address(), ..product })?;
                self.activate(gate_up.address(), [self.rows, product.matrix.outputs / 2], activation, product.output)
            }
            (None, Some(adapters)) => self.adapt_before_activation(adapters, id, product, activation),
            (None, None) => self.multiply(&Gemm { epilogue: Epilogue::Gated(activation), ..product }),
        }
    }

    /// Stands for a product that would have applied its own activation. The same kernel stores the very values that it would
    /// have activated, so a row with no adapter keeps its bits.
    fn adapt_before_activation(
        &self,
        adapters: StepAdapters<'_>,
        id: MatrixId,
        Gemm { matrix, input, output, .. }: Gemm<'_>,
        activation: Activation,
    ) -> Result<()> {
        let (stream, gate_up, width) = (self.stream, adapters.kernels.gate_up.address(), matrix.outputs / 2);
        let (epilogue, form) =
            if matrix.interleaves_gates { (Epilogue::F32, Form::GatedStrips) } else { (Epilogue::Bf16, Form::Bf16) };
        adapters.shrink(stream, id, input, matrix.inputs)?;
        for first in (0..self.rows).step_by(GATED_ROWS) {
            let rows = GATED_ROWS.min(self.rows - first);
            let (input, output) = (input.plus(2 * first * matrix.inputs), output.plus(2 * first * width));
            let product = Gemm { matrix, rows, input, output: gate_up, epilogue };
            self.loaded.matmul.multiply_invariantly(stream, &self.weights.kernels, &product)?;
            adapters.expand(stream, id, &Product::new(gate_up, first..first + rows, matrix.outputs, form))?;
            if form == Form::GatedStrips {
                adapters.kernels.activate_strips(stream, [rows, width], activation, output)?;
            } else {
                self.activate(gate_up, [rows, width], activation, output)?;
            }
        }
        Ok(())
    }

    /// Each row of `gate_up` has `width` gates and then their ups, in bf16.
    fn activate(&self, gate_up: Address, [rows, width]: [usize; 2], activation: Activation, to: Address) -> Result<()> {
        let grid = (rows, width.div_ceil(ROW_MULTIPLE * ROW_THREADS));
        self.loaded.activate.launch(self.stream, grid, [&gate_up, &to, &(width as u32), &Gating::from(activation)])
    }
}
