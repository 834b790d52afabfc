//! The host's side of quantized.cu, which is compiled for each format that a model has.

use std::ffi::CStr;
use std::sync::Arc;

use baton_program::Activation;

use super::{Epilogue, Gating, Gemm};
use crate::cuda::compiler::{PORTABLE_SHARED_BYTES, Source, files};
use crate::cuda::driver::{Address, Kernel, Module, Parameter, Result, Stream};
use crate::cuda::gpu::Gpu;
use crate::cuda::packing::{Packing, SLAB, STRIP};
use crate::cuda::weights::Matrix;

/// The most tiles of tokens that neighbouring blocks take the same weights through.
const MOST_BAND: usize = 16;
pub(super) const EXPAND_WARPS: usize = 4;
const EMBED_THREADS: usize = 512;

/// The sizes of a block of one GEMM. They all give the same bits.
#[derive(Clone, Copy)]
struct BlockShape {
    name: &'static CStr,
    stages_name: &'static str,
    tokens: usize,
    /// Teams of warps, which take the splits of the inputs side by side.
    teams: usize,
    strips: usize,
    threads: usize,
}

const SHAPES: [BlockShape; 4] = [
    BlockShape { name: c"matmul_8", stages_name: "STAGES_8", tokens: 8, teams: 4, strips: 2, threads: 256 },
    BlockShape { name: c"matmul_16", stages_name: "STAGES_16", tokens: 16, teams: 4, strips: 2, threads: 256 },
    BlockShape { name: c"matmul_32", stages_name: "STAGES_32", tokens: 32, teams: 4, strips: 2, threads: 256 },
    BlockShape { name: c"matmul_64", stages_name: "STAGES_64", tokens: 64, teams: 1, strips: 8, threads: 128 },
];

impl BlockShape {
    /// How many stages it has, and their bytes. Of the widest formats, `matmul_32` cannot hold even two.
    fn stages(self, packing: Packing) -> (usize, usize) {
        let bytes = self.teams * (2 * SLAB * self.tokens + self.strips * packing.record_bytes());
        let stages = (PORTABLE_SHARED_BYTES / bytes).clamp(2, 4);
        (stages, stages * bytes)
    }
}

pub(in crate::cuda) fn source(packing: Packing) -> Source {
    let mut defines = packing.defines();
    defines.extend(SHAPES.map(|shape| (shape.stages_name, shape.stages(packing).0)));
    let text = files!("bytes.cuh", "packed.cuh", "fragments.cuh", "slots.cuh", "embed.cuh", "quantized.cu");
    Source { name: "quantized", text, defines }
}

/// As in quantized.cu. Pitches count values.
#[repr(C)]
pub(in crate::cuda) struct Job {
    pub matrix: Address,
    pub matrices: Address,
    pub tiles: Address,
    pub sorted: Address,
    pub biases: Address,
    pub input: Address,
    pub output: Address,
    pub rows: u32,
    pub heads: u32,
    pub inputs: u32,
    pub outputs: u32,
    pub input_pitch: u32,
    pub head_input_pitch: u32,
    pub output_pitch: u32,
    pub head_output_pitch: u32,
    pub slots_per_input: u32,
    pub band: u32,
    pub epilogue: u32,
    pub gating: Gating,
}

impl Parameter for Job {}

const GATED: u32 = 2;

impl Job {
    /// The product with all of one matrix.
    pub fn new(&Gemm { matrix, rows, input, output, epilogue }: &Gemm<'_>) -> Self {
        let (epilogue, activation, outputs) = match epilogue {
            Epilogue::Bf16 => (0, Activation::Silu, matrix.outputs as u32),
            Epilogue::F32 => (1, Activation::Silu, matrix.outputs as u32),
            Epilogue::Gated(activation) => (GATED, activation, matrix.outputs as u32 / 2),
        };
        assert!(matrix.interleaves_gates || epilogue != GATED);
        Self {
            matrix: matrix.memory.address(),
            matrices: Address::NULL,
            tiles: Address::NULL,
            sorted: Address::NULL,
            biases: Address::NULL,
            input,
            output,
            rows: rows as u32,
            heads: 1,
            inputs: matrix.inputs as u32,
            outputs,
            input_pitch: matrix.inputs as u32,
            head_input_pitch: 0,
            output_pitch: outputs,
            head_output_pitch: 0,
            slots_per_input: 1,
            band: 1,
            epilogue,
            gating: activation.into(),
        }
    }

    /// The blocks of `shape` that one tile of tokens takes.
    fn blocks(&self, shape: BlockShape) -> usize {
        ((self.outputs as usize) << usize::from(self.epilogue == GATED)).div_ceil(STRIP * shape.strips)
    }
}

/// The kernels for one format.
#[derive(Clone)]
pub(in crate::cuda) struct FormatKernels {
    packing: Packing,
    products: Vec<(BlockShape, Kernel)>,
    pub expand: Kernel,
    pub embed: Kernel,
}

impl FormatKernels {
    fn new(packing: Packing, module: &Arc<Module>) -> Result<Self> {
        let shapes = SHAPES.into_iter().filter(|shape| shape.stages(packing).1 <= PORTABLE_SHARED_BYTES);
        let product =
            |shape: BlockShape| Ok((shape, module.kernel(shape.name, shape.threads, shape.stages(packing).1)?));
        Ok(Self {
            packing,
            products: shapes.map(product).collect::<Result<_>>()?,
            expand: module.kernel(c"expand", 32 * EXPAND_WARPS, 0)?,
            embed: module.kernel(c"embed", EMBED_THREADS, 0)?,
        })
    }

    /// Runs a `job` of one matrix, or of one for each head.
    pub fn multiply(&self, stream: &Stream, job: Job) -> Result<()> {
        let tiles = |shape: BlockShape| (job.heads * job.rows.div_ceil(shape.tokens as u32)) as usize;
        // The largest tile that the rows more than half fill. One with a single team must have a block for half the SMs.
        let suits = |shape: BlockShape| {
            2 * job.rows as usize > shape.tokens
                && (shape.teams > 1 || 2 * tiles(shape) * job.blocks(shape) >= stream.context.multiprocessors)
        };
        let (shape, kernel) = self.products.iter().rfind(|(shape, _)| suits(*shape)).unwrap_or(&self.products[0]);
        let band = (tiles(*shape) / job.heads as usize).min(MOST_BAND);
        let grid = (band * job.blocks(*shape), tiles(*shape).div_ceil(band));
        kernel.launch(stream, grid, [&Job { band: band as u32, ..job }])
    }

    /// Runs a `job` of experts over `tiles` tiles, of which none has more than `tile_rows` slots.
    pub fn multiply_experts(&self, stream: &Stream, job: &Job, tiles: usize, tile_rows: usize) -> Result<()> {
        let (shape, kernel) = self.products.iter().find(|(shape, _)| shape.tokens >= tile_rows).expect("a tile fits");
        kernel.launch(stream, (job.blocks(*shape), tiles), [job])
    }
}

/// The kernels for every format of a model's packed matrices.
#[derive(Clone, Default)]
pub(in crate::cuda) struct Quantized(Vec<FormatKernels>);

impl Quantized {
    /// Loads the formats of `matrices` that it lacks.
    pub fn add_formats(&mut self, gpu: &Gpu, matrices: &[Matrix]) -> Result<()> {
        let mut packings = Vec::new();
        for segment in matrices.iter().flat_map(|matrix| &matrix.segments) {
            if !packings.contains(&segment.packing) && self.0.iter().all(|it| it.packing != segment.packing) {
                packings.push(segment.packing);
            }
        }
        let modules = gpu.load_all_for_pass(&Vec::from_iter(packings.iter().copied().map(source)))?;
        for (packing, module) in packings.into_iter().zip(&modules) {
            self.0.push(FormatKernels::new(packing, module)?);
        }
        Ok(())
    }

    pub fn of(&self, packing: Packing) -> &FormatKernels {
        self.0.iter().find(|kernels| kernels.packing == packing).expect("every format of the model was compiled")
    }

    /// Multiplies by a packed matrix, with a launch for each segment.
    pub fn multiply(&self, stream: &Stream, product: &Gemm<'_>) -> Result<()> {
        for segment in product.matrix.segments.iter().filter(|segment| segment.rows > 0) {
            let job = Job {
                matrix: segment.address,
                output: product.output.plus(segment.first * product.epilogue.value_bytes()),
                outputs: (segment.rows >> usize::from(matches!(product.epilogue, Epilogue::Gated(_)))) as u32,
                ..Job::new(product)
            };
            self.of(segment.packing).multiply(stream, job)?;
        }
        Ok(())
    }
}
