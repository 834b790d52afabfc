//! The back end for NVIDIA GPUs of compute capability 8.0 and later.
//!
//! - NVIDIA's libraries are loaded at run time. Whatever is missing is an error that says what to install.
//! - A step is planned on the host, uploaded once and queued. The host does not wait for it.
//! - Attention, norms and picks give a token the same bits in any batch. In deterministic mode, so do matrix products.
//! - Ranks only copy values to each other, through NCCL, so a split changes no bit in that mode.

mod arena;
mod attention;
mod bare_pool;
mod buffers;
mod ceilings;
mod compiler;
mod completion;
mod crc;
mod driver;
mod gpu;
mod graphs;
mod lanes;
mod library;
mod limits;
mod matmul;
mod nccl;
mod nvrtc;
mod operation;
mod pages;
mod pass;
mod plan;
mod ranks;
mod sample;
mod staging;
mod steps;
mod tiles;
mod weights;

use std::sync::Arc;

use baton_batch::Batch;
use baton_hicache::{KvMemory, Layout, PerGroup};

pub use self::bare_pool::BarePool;
pub use self::buffers::Buffer;
use self::compiler::Target;
use self::driver::Stream;
use self::gpu::Gpu;
pub use self::gpu::absence;
use self::nccl::Nccl;
use self::pass::Dense;
use self::ranks::Links;
use self::steps::Steps;
use crate::{
    Backend, BackendError, Ceilings, Forward, GatedId, Group, LayersDone, MatrixId, ProcessGroup, Shape, StepDone,
    Tensor, VectorId,
};

/// Raised by any change to the kernels that changes a bit of their results, or the order of the values in a tile.
const NUMERICS_VERSION: u32 = 2;

/// How to use a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CudaOptions {
    /// Among the GPUs that the driver shows.
    pub ordinal: usize,
    /// Multiplies with our own kernels, whose bits do not depend on the batch, in place of cuBLAS.
    pub deterministic: bool,
    /// Runs a step with one token in each chunk as one graph.
    pub decode_graphs: bool,
    /// Runs other short steps as one graph for each layer.
    pub prefill_graphs: bool,
}

/// How many GPUs the driver shows; 0 if there is no driver.
pub fn gpu_count() -> usize {
    gpu::start_driver().map_or(0, |(_, count)| count)
}

/// Describes GPU `ordinal` if [`Cuda`] can run on it in any mode.
///
/// Otherwise the error is [`BackendError::Unsupported`], and says what is missing and what to install.
pub fn probe(ordinal: usize) -> Result<String, BackendError> {
    let open = || {
        let gpu = Gpu::open(ordinal)?;
        matmul::Cublas::new(&gpu.context).map(|_| gpu.description)
    };
    open().map_err(|error| BackendError::Unsupported(error.to_string()))
}

/// The name and machine code of each kernel file, as a GPU of `generation` (90 for sm_90) would run it for this model.
/// It needs NVRTC, and no GPU.
pub fn compile(shape: &Shape, layout: &Layout, generation: u32) -> Result<Vec<(&'static str, Vec<u8>)>, BackendError> {
    limits::check_shape(shape)?;
    [pass::source(), sample::source(shape), pages::source(shape, layout), tiles::source(layout)]
        .into_iter()
        .chain(matmul::sources(generation))
        .chain(attention::sources(shape, layout, generation))
        .map(|source| Ok((source.name, source.cached(Target::Cubin(generation))?)))
        .collect()
}

/// One GPU.
pub struct Cuda {
    /// From when the arenas exist. First, so that the steps in flight, and the graphs, end before anything
    /// that they use.
    steps: Option<Steps>,
    dense: Dense,
    stream: Stream,
    gpu: Gpu,
    options: CudaOptions,
}

impl Cuda {
    /// Opens the GPU, compiles what is not in the cache, and allocates a step's buffers.
    pub fn new(shape: Shape, options: CudaOptions) -> Result<Self, BackendError> {
        limits::check_shape(&shape)?;
        let gpu = Gpu::open(options.ordinal)?;
        if shape.split.ranks() > 1 {
            // Before the weights take their time to load.
            Nccl::get()?;
        }
        let stream = Stream::new(&gpu.context, false)?;
        Ok(Self { steps: None, dense: Dense::new(&gpu, &stream, shape, options.deterministic)?, stream, gpu, options })
    }

    /// The GPU's free and total bytes. Beside the arenas, attention's workspace, staging and graphs are yet to come out
    /// of what is free before [`allocate_kv`](Backend::allocate_kv): leave them 1 GiB.
    pub fn memory(&self) -> Result<(usize, usize), BackendError> {
        self.gpu.context.memory()
    }

    /// Times a copy of `bytes`, which should be far more than the caches hold, and cuBLAS on matrices an eighth as large.
    pub fn measure_ceilings(&self, bytes: usize) -> Result<Ceilings, BackendError> {
        ceilings::measure(self.bound()?, bytes)
    }

    /// The first `rows` rows of `buffer` once the steps in flight have run. With [`write`](Self::write) and a model of
    /// one operation, this tests or times that operation alone.
    pub fn read(&self, buffer: Buffer, rows: usize) -> Result<Vec<f32>, BackendError> {
        self.dense.buffers.read(self.bound()?, buffer, rows)
    }

    /// Puts `values` at the start of `buffer`, rounded to its type.
    pub fn write(&mut self, buffer: Buffer, values: &[f32]) -> Result<(), BackendError> {
        self.dense.buffers.write(self.bound()?, buffer, values)
    }

    /// The stream, ready for the calling thread.
    fn bound(&self) -> Result<&Stream, BackendError> {
        self.gpu.context.bind().map(|()| &self.stream)
    }
}

impl Backend for Cuda {
    fn numerics(&self) -> String {
        let mode = if self.options.deterministic { "deterministic" } else { "cublas" };
        format!("cuda-{NUMERICS_VERSION}-sm{}-{mode}", self.gpu.context.generation)
    }

    fn describe(&self) -> String {
        let attention = self.steps.as_ref().map(|steps| format!(", {} attention", steps.attention.describe()));
        format!("{}, {} matmuls{}", self.gpu.description, self.dense.matmul.describe(), attention.unwrap_or_default())
    }

    fn load_matrix(&mut self, parts: &[Tensor<'_>]) -> Result<MatrixId, BackendError> {
        let matrix = weights::load_matrix(self.bound()?, parts)?;
        self.dense.matrices.push(matrix);
        Ok(MatrixId(self.dense.matrices.len() - 1))
    }

    fn load_gated(&mut self, gate: Tensor<'_>, up: Tensor<'_>) -> Result<GatedId, BackendError> {
        self.load_matrix(&[gate, up]).map(|matrix| GatedId(matrix.0))
    }

    fn load_vector(&mut self, vector: Tensor<'_>) -> Result<VectorId, BackendError> {
        let vector = weights::load_vector(self.bound()?, vector)?;
        self.dense.vectors.push(vector);
        Ok(VectorId(self.dense.vectors.len() - 1))
    }

    fn allocate_kv(&mut self, groups: &[Group]) -> Result<PerGroup<Arc<dyn KvMemory>>, BackendError> {
        assert!(self.steps.is_none(), "the arenas are allocated once");
        limits::check_groups(&self.dense.shape, groups)?;
        let steps = Steps::new(&self.gpu, self.bound()?, &self.dense.shape, groups, self.options)?;
        Ok(self.steps.insert(steps).pages.memories())
    }

    fn join(&mut self, team: ProcessGroup) -> Result<(), BackendError> {
        let Shape { max_rows, max_chunks, max_context, .. } = self.dense.shape;
        let CudaOptions { decode_graphs, prefill_graphs, .. } = self.options;
        let settings = format!(
            "{}, decode graphs {decode_graphs}, prefill graphs {prefill_graphs}, {max_rows} tokens and {max_chunks} \
             requests in a step, context {max_context}",
            self.numerics()
        );
        let steps = self.steps.as_ref().expect("the arenas are allocated before a rank joins");
        self.dense.links = Some(Links::join(self.bound()?, &team, &settings, &steps.completion.alarm)?);
        Ok(())
    }

    fn step(&mut self, batch: &Batch, model: &dyn Fn(&mut dyn Forward), progress: LayersDone, done: StepDone) {
        let steps = self.steps.as_mut().expect("the arenas are allocated before the first step");
        steps.set_model(operation::record(model, self.dense.shape.split));
        steps.step(&self.dense, &self.stream, batch, progress, done);
    }
}
