//! The host's side of matmul.cu, the mma.sync GEMM, which runs on any GPU.

use std::ffi::CStr;

use super::{Epilogue, Gemm};
use crate::cuda::compiler::Source;
use crate::cuda::driver::{Kernel, Result, Stream};
use crate::cuda::gpu::Gpu;

/// One kernel of matmul.cu. They all give the same bits.
#[derive(Clone, Copy)]
struct Tiling {
    name: &'static CStr,
    rows: usize,
    outputs: usize,
    /// Inputs that a block holds for each row and output, over all its stages.
    depth: usize,
    threads: usize,
}

const TILINGS: [Tiling; 3] = [
    Tiling { name: c"matmul_16", rows: 16, outputs: 32, depth: 6 * 128, threads: 64 },
    Tiling { name: c"matmul_64", rows: 64, outputs: 64, depth: 6 * 64, threads: 128 },
    Tiling { name: c"matmul_128", rows: 128, outputs: 128, depth: 3 * 64, threads: 128 },
];

impl Tiling {
    fn blocks(&self, product: &Gemm<'_>) -> usize {
        product.rows.div_ceil(self.rows) * product.matrix.outputs.div_ceil(self.outputs)
    }
}

pub(super) fn source() -> Source {
    let text = concat!(include_str!("../../../cuda/gemm.cuh"), include_str!("../../../cuda/matmul.cu"));
    Source { name: "matmul", text, defines: Vec::new() }
}

pub(super) struct Mma(Vec<(Tiling, Kernel)>);

impl Mma {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let module = gpu.load_for_pass(&source())?;
        let kernel = |t: Tiling| Ok((t, module.kernel(t.name, t.threads, 2 * (t.rows + t.outputs) * t.depth)?));
        TILINGS.into_iter().map(kernel).collect::<Result<_>>().map(Self)
    }

    pub fn multiply(&self, stream: &Stream, product: &Gemm<'_>) -> Result<()> {
        // The largest tile that the rows more than half fill, and that has a block for a third of the SMs or more.
        let suits = |tiling: &Tiling| {
            2 * product.rows > tiling.rows && 3 * tiling.blocks(product) >= stream.context.multiprocessors
        };
        let (tiling, kernel) = self.0.iter().rfind(|(tiling, _)| suits(tiling)).unwrap_or(&self.0[0]);
        let Gemm { matrix, rows, input, output, epilogue } = product;
        let (rows, outputs, inputs) = (*rows as u32, matrix.outputs as u32, matrix.inputs as u32);
        let (weights, f32_output) = (matrix.memory.address(), u32::from(*epilogue == Epilogue::F32));
        let grid = (tiling.blocks(product), 1);
        kernel.launch(stream, grid, [input, &weights, output, &rows, &outputs, &inputs, &f32_output])
    }
}
