//! The host's side of matmul.cu, the mma.sync GEMM, which runs on any GPU.

use super::tiling::Tiling;
use super::{Epilogue, Gemm};
use crate::cuda::compiler::{Source, files};
use crate::cuda::driver::{Kernel, Result, Stream};
use crate::cuda::gpu::Gpu;

const TILINGS: [Tiling; 3] = [
    Tiling { name: c"matmul_16", rows: 16, columns: 32, depth: 6 * 128, threads: 64 },
    Tiling { name: c"matmul_64", rows: 64, columns: 64, depth: 6 * 64, threads: 128 },
    Tiling { name: c"matmul_128", rows: 128, columns: 128, depth: 3 * 64, threads: 128 },
];

fn blocks(tiling: &Tiling, product: &Gemm<'_>) -> usize {
    product.rows.div_ceil(tiling.rows) * product.matrix.outputs.div_ceil(tiling.columns)
}

pub(super) fn source() -> Source {
    let text = files!("gemm.cuh", "matmul.cu");
    Source { name: "matmul", text, defines: Vec::new() }
}

pub(super) struct Mma(Vec<(Tiling, Kernel)>);

impl Mma {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        let module = gpu.load_for_pass(&source())?;
        let kernel = |tiling: Tiling| Ok((tiling, tiling.kernel(&module)?));
        TILINGS.into_iter().map(kernel).collect::<Result<_>>().map(Self)
    }

    pub fn multiply(&self, stream: &Stream, product: &Gemm<'_>) -> Result<()> {
        // The largest tile that the rows more than half fill, and that has a block for a third of the SMs or more.
        let suits = |tiling: &Tiling| {
            2 * product.rows > tiling.rows && 3 * blocks(tiling, product) >= stream.context.multiprocessors
        };
        let (tiling, kernel) = self.0.iter().rfind(|(tiling, _)| suits(tiling)).unwrap_or(&self.0[0]);
        let Gemm { matrix, rows, input, output, epilogue } = product;
        let (rows, outputs, inputs) = (*rows as u32, matrix.outputs as u32, matrix.inputs as u32);
        let (weights, f32_output) = (matrix.memory.address(), u32::from(*epilogue == Epilogue::F32));
        let grid = (blocks(tiling, product), 1);
        kernel.launch(stream, grid, [input, &weights, output, &rows, &outputs, &inputs, &f32_output])
    }
}
