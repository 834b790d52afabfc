//! The host's side of matmul_hopper.cu, the wgmma GEMM. Every tiling gives matmul.cu's bits, so the choice among them
//! is one of speed.

use baton_program::Activation;

use super::mma::Mma;
use super::{Epilogue, Gemm};
use crate::BackendError;
use crate::cuda::compiler::{Source, files};
use crate::cuda::driver::{Address, DeviceMemory, Dimension, Kernel, LINE_BYTES, Parameter, Result, Stream, TensorMap};
use crate::cuda::gpu::Gpu;
use crate::cuda::weights::Matrix;

/// TMA is slow to make up rows that are not there, so a tile reads on to a multiple of this many.
pub(in crate::cuda) const READ_ROWS_MULTIPLE: usize = 16;
const WARPGROUP_ROWS: usize = 64;
/// Short of an SM's 228 KiB, so that the small kernel between two products can start beside the first.
const SHARED_BYTES: usize = 222 << 10;
const BARRIER_BYTES: usize = 1 << 10;
/// Up to this many rows, sharing them within a cluster saves less than it costs.
const MOST_UNSHARED_ROWS: usize = 16;

#[derive(Clone, Copy, Debug)]
struct Tiling {
    warpgroups: usize,
    columns: usize,
    /// The tiles of a cluster, down the rows and across the columns.
    down: usize,
    across: usize,
}

const fn tiling(warpgroups: usize, columns: usize, down: usize, across: usize) -> Tiling {
    Tiling { warpgroups, columns, down, across }
}

/// Chosen on an H100 from some 60 tilings, over 15 matrices of models from 1B to 70B and 1 to 4,096 rows.
const TILINGS: [Tiling; 12] = [
    tiling(1, 32, 1, 1),
    tiling(1, 48, 1, 1),
    tiling(1, 64, 1, 2),
    tiling(1, 80, 2, 2),
    tiling(2, 80, 2, 2),
    tiling(2, 128, 1, 2),
    tiling(2, 128, 2, 1),
    tiling(2, 128, 2, 2),
    tiling(2, 160, 2, 2),
    tiling(2, 192, 2, 1),
    tiling(2, 224, 1, 2),
    tiling(2, 256, 2, 1),
];

impl Tiling {
    /// A narrow tile takes more inputs at once, as each stage has a fixed cost.
    fn slabs(self) -> usize {
        if self.columns <= 80 { 2 } else { 1 }
    }

    fn source(self) -> Source {
        let defines = vec![
            ("WARPGROUPS", self.warpgroups),
            ("COLUMNS", self.columns),
            ("SLABS", self.slabs()),
            ("CLUSTER_DOWN", self.down),
            ("CLUSTER_ACROSS", self.across),
        ];
        let text = files!("hopper.cuh", "matmul_hopper.cu");
        Source { name: "matmul_hopper", text, defines }
    }

    /// The rows in a tile, and the number of tiles.
    fn divide(self, rows: usize, columns: usize) -> (usize, usize) {
        let down = rows.div_ceil(WARPGROUP_ROWS * self.warpgroups).next_multiple_of(self.down);
        let tile_rows = rows.div_ceil(down).next_multiple_of(8 * self.across);
        (tile_rows, down * columns.div_ceil(self.columns).next_multiple_of(self.across))
    }

    /// Ranks tilings by a soft maximum of the times that an SM and L2 would take. The weights are fitted to an H100.
    fn cost(self, rows: usize, columns: usize, resident_blocks: usize, multiprocessors: usize) -> f64 {
        let (tile_rows, tiles) = self.divide(rows, columns);
        let of_tile = (self.warpgroups * self.columns + 16).max(tile_rows + self.columns);
        let in_sm = of_tile * tiles.div_ceil(resident_blocks);
        let in_l2 = 2 * tiles * (tile_rows / self.across + self.columns / self.down);
        (in_sm as f64).powi(4) + (in_l2 as f64 / multiprocessors as f64).powi(4)
    }
}

pub(super) fn sources() -> Vec<Source> {
    TILINGS.map(Tiling::source).into()
}

/// `Gemm` in matmul_hopper.cu.
#[repr(C)]
struct Arguments {
    input: TensorMap,
    weights: TensorMap,
    output: Address,
    rows: u32,
    outputs: u32,
    inputs: u32,
    epilogue: u32,
    tile_rows: u32,
    stages: u32,
}

impl Parameter for Arguments {}

struct TiledKernel {
    tiling: Tiling,
    kernel: Kernel,
    resident_blocks: usize,
}

pub(super) struct Wgmma(Vec<TiledKernel>);

impl Wgmma {
    /// Fails unless every tiling gives the bits of `mma` on this GPU.
    pub fn new(gpu: &Gpu, stream: &Stream, mma: &Mma) -> Result<Self> {
        let mut all = Vec::new();
        for (tiling, module) in TILINGS.into_iter().zip(gpu.load_all_for_pass(&sources())?) {
            let kernel = module.kernel(c"matmul_hopper", 128 * tiling.warpgroups + 64, SHARED_BYTES)?;
            let kernel = kernel.in_clusters(tiling.down * tiling.across);
            all.push(TiledKernel { tiling, resident_blocks: kernel.resident_blocks()?, kernel });
        }
        compare(stream, mma, &all).map(|()| Self(all))
    }

    pub fn multiply(&self, stream: &Stream, product: &Gemm<'_>) -> Result<()> {
        let (rows, columns) = (product.rows, product.matrix.outputs);
        let cost = |it: &TiledKernel| it.tiling.cost(rows, columns, it.resident_blocks, stream.context.multiprocessors);
        let suits = |it: &&TiledKernel| rows > MOST_UNSHARED_ROWS || it.tiling.down * it.tiling.across == 1;
        let best = self.0.iter().filter(suits).min_by(|a, b| cost(a).total_cmp(&cost(b)));
        best.expect("some tilings have no cluster").multiply(stream, product)
    }
}

impl TiledKernel {
    fn multiply(&self, stream: &Stream, product: &Gemm<'_>) -> Result<()> {
        let (&Gemm { matrix, rows, input, output, epilogue }, tiling) = (product, self.tiling);
        let (tile_rows, tiles) = tiling.divide(rows, matrix.outputs);
        // The matrices that a tile's columns are from, and that one block loads them from.
        let (matrices, box_matrices) =
            if matches!(epilogue, Epilogue::Gated(_)) { (2, 2 / tiling.down) } else { (1, 1) };
        let (outputs, row_bytes) = (matrix.outputs / matrices, 2 * matrix.inputs);
        let map = |at, [rows, box_rows]: [usize; 2], [matrices, box_matrices]: [usize; 2], reads_ahead| {
            let dimensions = [
                Dimension { size: rows, stride_bytes: row_bytes, in_box: box_rows },
                Dimension { size: matrices, stride_bytes: rows * row_bytes, in_box: box_matrices },
            ];
            TensorMap::new(at, matrix.inputs, &dimensions, reads_ahead)
        };
        // The last slab needs room for all the rows that wgmma reads.
        let slab_lines = tile_rows + tiling.columns;
        let overrun = (WARPGROUP_ROWS * tiling.warpgroups).saturating_sub(slab_lines);
        let lines = (SHARED_BYTES - BARRIER_BYTES) / LINE_BYTES - overrun;
        let box_columns = tiling.columns / tiling.down / box_matrices;
        let arguments = Arguments {
            input: map(input, [rows.max(tile_rows), tile_rows / tiling.across], [1, 1], false)?,
            weights: map(matrix.memory.address(), [outputs, box_columns], [matrices, box_matrices], true)?,
            output,
            rows: rows as u32,
            outputs: outputs as u32,
            inputs: matrix.inputs as u32,
            epilogue: match epilogue {
                Epilogue::Bf16 => 0,
                Epilogue::F32 => 1,
                Epilogue::Gated(Activation::Silu) => 2,
                Epilogue::Gated(Activation::GeluTanh) => 3,
                Epilogue::Gated(Activation::Clamped { .. }) => unreachable!("`SetKernels::can_gate` excludes it"),
            },
            tile_rows: tile_rows as u32,
            stages: (lines / (slab_lines * tiling.slabs())) as u32,
        };
        self.kernel.launch(stream, (tiles.min(self.resident_blocks), 1), [&arguments])
    }
}

/// Checks that every tiling gives the bits of `mma`. NVIDIA does not promise that wgmma rounds as mma.sync does.
fn compare(stream: &Stream, mma: &Mma, all: &[TiledKernel]) -> Result<()> {
    let (rows, outputs, inputs) = (5 * READ_ROWS_MULTIPLE, 72, 136);
    let (matrix, input) = (Matrix::random(stream, outputs, inputs, 0)?, Matrix::random(stream, rows, inputs, 1)?);
    let sums = DeviceMemory::new(&stream.context, 4 * rows * outputs, "a comparison of kernels")?;
    let (input, output) = (input.memory.address(), sums.address());
    let product = Gemm { matrix: &matrix, rows, input, output, epilogue: Epilogue::F32 };
    let expected = stream.result_of(&sums, || mma.multiply(stream, &product))?;
    for tiled in all {
        if stream.result_of(&sums, || tiled.multiply(stream, &product))? != expected {
            return Err(BackendError::Unsupported(format!("{:?} gives other bits than mma.sync", tiled.tiling)));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tiles_cover_any_number_of_rows_and_read_no_further_than_buffers_allow() {
        for (tiling, rows) in TILINGS.into_iter().flat_map(|tiling| (1..=1100).map(move |rows| (tiling, rows))) {
            let (tile_rows, tiles) = tiling.divide(rows, tiling.columns * tiling.across);
            assert!(tile_rows <= (WARPGROUP_ROWS * tiling.warpgroups).min(rows.next_multiple_of(READ_ROWS_MULTIPLE)));
            // The kernel counts its clusters from the rows in a tile.
            let clusters = rows.div_ceil(tile_rows * tiling.down);
            assert_eq!(clusters * tiling.down * tiling.across, tiles, "{tiling:?}, {rows} rows");
        }
    }
}
