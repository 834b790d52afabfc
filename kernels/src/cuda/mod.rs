//! The back end for NVIDIA GPUs of compute capability 8.0 and later.
//!
//! - NVIDIA's libraries are loaded at run time. Whatever is missing is an error that says what to install.
//! - A step is planned on the host, uploaded once and queued. The host does not wait for it.
//! - Attention, norms and sampling give a token the same bits in any batch. In deterministic mode, so do matrix
//!   products.
//! - Ranks work through NCCL. In that mode they only copy values to each other, so a split changes no bit.

mod adapters;
mod arena;
mod attention;
mod bare_pool;
mod buffers;
mod ceilings;
mod compiler;
mod completion;
mod crc;
mod cublas_warm_up;
mod delta_rule;
mod driver;
mod gpu;
mod graphs;
mod group;
mod latent;
mod library;
mod limits;
mod loader;
mod matmul;
mod moe;
mod nccl;
mod nvrtc;
mod packing;
mod pages;
mod pass;
mod pieces;
mod plan;
mod program;
mod ranks;
mod regions;
mod resident;
mod sample;
mod staging;
mod steps;
mod stream_pool;
mod streams;
mod tiles;
mod weight_set;
mod weights;

use std::sync::Arc;

use baton_batch::{AdapterId, Batch, WeightsId};
use baton_hicache::{KvMemory, PerGroup};
use baton_program::{BufferId, Program, Quantization, WeightSource};

pub use self::bare_pool::BarePool;
use self::compiler::Target;
use self::completion::StepAborter;
use self::driver::Stream;
use self::gpu::Gpu;
pub use self::gpu::absence;
use self::graphs::{GraphKey, GraphMode};
use self::group::KvGroup;
use self::loader::DeviceLoader;
use self::nccl::Nccl;
use self::packing::Packing;
use self::program::DeviceProgram;
use self::ranks::NcclCollectives;
use self::steps::{DeviceModel, Steps};
use crate::loader::Installed;
use crate::{Backend, BackendError, Capacity, Ceilings, LayersDone, Loader, Prepared, ProcessGroup, StepDone};

/// Raised by any change to the kernels that changes a bit of their results, or the order of the values in a tile.
const NUMERICS_VERSION: u32 = 3;

/// How to use a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CudaOptions {
    /// The GPU's index among those that the driver shows.
    pub ordinal: usize,
    /// Multiplies with our own kernels, whose bits do not depend on the batch, in place of cuBLAS.
    pub deterministic: bool,
    /// Runs a step that only decodes, with or without drafts, as one CUDA graph.
    pub decode_graphs: bool,
    /// Runs other short steps as piecewise CUDA graphs, one for each layer.
    pub prefill_graphs: bool,
}

/// How many GPUs the driver shows; 0 if there is no driver.
pub fn gpu_count() -> usize {
    gpu::start_driver().map_or(0, |(_, count)| count)
}

/// A GPU's memory before a model is loaded, in bytes.
pub struct GpuMemory {
    /// What no process has taken.
    pub free: usize,
    /// All of it.
    pub total: usize,
    /// Opening a context is slow, so this one stays open for a [`Cuda`] that is made meanwhile.
    _gpu: Gpu,
}

impl GpuMemory {
    /// Asks the driver about GPU `ordinal`.
    pub fn measure(ordinal: usize) -> Result<Self, BackendError> {
        let gpu = Gpu::open(ordinal)?;
        let (free, total) = gpu.context.memory()?;
        Ok(Self { free, total, _gpu: gpu })
    }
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
pub fn compile(
    program: &Program,
    capacity: Capacity,
    generation: u32,
) -> Result<Vec<(&'static str, Vec<u8>)>, BackendError> {
    limits::check(program, capacity)?;
    let groups = Vec::from_iter(program.caches.iter().map(|group| KvGroup::new(group, capacity.page_tokens, 0)));
    let kv_groups = || group::distinct(&groups).filter(|group| group.holds_kv());
    [program::source(), adapters::source(), sample::source(program.vocab.width())]
        .into_iter()
        .chain(matmul::sources(generation))
        .chain(streams::source(program))
        .chain(moe::mixtures(program).next().map(|_| moe::source()))
        .chain(group::distinct(&groups).map(|group| tiles::source(&group.layout, group.token_bytes())))
        .chain(kv_groups().map(pages::source))
        .chain(latent::sources(program, capacity.page_tokens))
        .chain(groups.iter().filter_map(delta_rule::source))
        .chain(kv_groups().flat_map(|group| attention::sources(group, generation)))
        .map(|source| Ok((source.name, source.cached(Target::Cubin(generation))?)))
        .collect()
}

/// The machine code for matrices of one `format`, as [`compile`] gives the rest. `None` is for the floats of a matrix whose
/// other parts are quantized.
pub fn compile_format(format: Option<Quantization>, generation: u32) -> Result<Vec<u8>, BackendError> {
    matmul::quantized_source(Packing(format)).cached(Target::Cubin(generation))
}

/// One GPU.
pub struct Cuda {
    /// Set once the arenas exist. It is dropped first, so that the steps in flight, and the graphs, end before anything
    /// that they use.
    steps: Option<Steps>,
    model: DeviceModel,
    loader: Arc<DeviceLoader>,
    stream: Stream,
    gpu: Gpu,
    options: CudaOptions,
    aborter: StepAborter,
}

impl Cuda {
    /// Opens the GPU, compiles what is not in the cache, allocates a step's buffers, loads the weights, and warms
    /// cuBLAS up.
    pub fn new(
        program: Program,
        weights: &dyn WeightSource,
        capacity: Capacity,
        options: CudaOptions,
    ) -> Result<Self, BackendError> {
        limits::check(&program, capacity)?;
        let gpu = Gpu::open(options.ordinal)?;
        latent::check_fit(&gpu.context, &program)?;
        if program.split.ranks() > 1 {
            // Finds a missing NCCL before the weights take their time to load.
            Nccl::get()?;
        }
        let stream = Stream::new(&gpu.context, false)?;
        let loaded = DeviceProgram::load(&gpu, &stream, program, capacity, options.deterministic)?;
        let kernels = (loaded.matmul.matrix_kernels(&gpu), capacity.max_rows);
        let (loader, first) = DeviceLoader::new(&gpu, &stream, &loaded.program, weights, kernels)?;
        let bucket_rows = GraphMode::buckets(capacity, &options).into_iter().map(|(_, rows)| rows);
        cublas_warm_up::run(&stream, &loaded, &first, &Vec::from_iter(bucket_rows.chain([capacity.max_rows])))?;
        let model = DeviceModel { loaded, weights: Installed::first(first), adapters: Installed::none() };
        Ok(Self { steps: None, model, loader: Arc::new(loader), stream, gpu, options, aborter: StepAborter::default() })
    }

    /// The GPU's free and total bytes.
    pub fn memory(&self) -> Result<(usize, usize), BackendError> {
        self.gpu.context.memory()
    }

    /// Times a copy of `bytes`, which should be far more than the caches hold, and cuBLAS on matrices an eighth as large.
    pub fn measure_ceilings(&self, bytes: usize) -> Result<Ceilings, BackendError> {
        ceilings::measure(self.bound()?, bytes)
    }

    /// The first `rows` rows of the last slab of logits. Each is padded to a multiple of 8.
    pub fn read_logits(&self, rows: usize) -> Result<Vec<f32>, BackendError> {
        self.read(self.model.loaded.buffers.logits, rows)
    }

    fn forget_graphs(&mut self, is_stale: impl Fn(&GraphKey) -> bool) {
        if let Some(steps) = &mut self.steps {
            steps.graphs.forget(is_stale);
        }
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
        format!(
            "{}, {} matmuls{}",
            self.gpu.description,
            self.model.loaded.matmul.describe(),
            attention.unwrap_or_default()
        )
    }

    fn weight_bytes(&self) -> usize {
        self.model.weights.iter().map(|set| set.matrix_bytes()).sum()
    }

    fn allocate_kv(&mut self, pages: &[usize]) -> Result<PerGroup<Arc<dyn KvMemory>>, BackendError> {
        let DeviceProgram { program, capacity, .. } = &self.model.loaded;
        assert!(self.steps.is_none() && pages.len() == program.caches.len(), "each group gets one arena");
        let group = |(group, &pages)| KvGroup::new(group, capacity.page_tokens, pages);
        let groups: Vec<_> = program.caches.iter().zip(pages).map(group).collect();
        let steps =
            Steps::new(&self.gpu, self.bound()?, &self.model.loaded, &groups, self.options, self.aborter.clone())?;
        Ok(self.steps.insert(steps).pages.memories())
    }

    fn join(&mut self, ranks: ProcessGroup) -> Result<(), BackendError> {
        let Capacity { max_rows, max_chunks, max_context, .. } = self.model.loaded.capacity;
        let CudaOptions { decode_graphs, prefill_graphs, .. } = self.options;
        let settings = format!(
            "{}, decode graphs {decode_graphs}, prefill graphs {prefill_graphs}, {max_rows} tokens and {max_chunks} \
             requests in a step, context {max_context}",
            self.numerics()
        );
        let collectives = NcclCollectives::join(self.bound()?, &ranks, &settings, &self.aborter)?;
        let collectives = collectives.warmed_up(&self.stream, &self.model.loaded.program, max_rows, &self.aborter)?;
        self.model.loaded.collectives = Some(collectives);
        Ok(())
    }

    fn warm_up(&mut self) -> Result<(), BackendError> {
        self.bound()?;
        let steps = self.steps.as_mut().expect("the arenas are allocated before the warm-up");
        steps.capture_graphs(&self.model, &self.stream)
    }

    fn loader(&self) -> Arc<dyn Loader> {
        self.loader.clone()
    }

    fn install_weights(&mut self, id: WeightsId, weights: Prepared) -> Result<(), BackendError> {
        resident::install(&mut self.model.weights, &self.stream, id, weights)
    }

    fn install_adapter(&mut self, id: AdapterId, adapter: Prepared) -> Result<(), BackendError> {
        resident::install(&mut self.model.adapters, &self.stream, id, adapter)
    }

    fn remove_weights(&mut self, id: WeightsId) -> Option<Prepared> {
        self.forget_graphs(|graph| graph.weights == id);
        resident::remove(&mut self.model.weights, &self.stream, id)
    }

    fn remove_adapter(&mut self, id: AdapterId) -> Option<Prepared> {
        let removed = resident::remove(&mut self.model.adapters, &self.stream, id);
        // Graphs hold no adapter's address, but they do hold that of the workspace, which goes with the last adapter.
        if self.model.adapters.iter().next().is_none() {
            self.forget_graphs(|graph| graph.is_adapted);
        }
        removed
    }

    fn select_ops(&mut self, indices: &[usize]) {
        let steps = self.steps.as_mut().expect("the arenas are allocated before operations are selected");
        steps.set_ops(indices.iter().map(|&index| self.model.loaded.program.ops[index].clone()).collect());
    }

    fn read(&self, buffer: BufferId, rows: usize) -> Result<Vec<f32>, BackendError> {
        self.model.loaded.buffers.read(self.bound()?, buffer, rows)
    }

    fn write(&mut self, buffer: BufferId, values: &[f32]) -> Result<(), BackendError> {
        self.model.loaded.buffers.write(self.bound()?, buffer, values)
    }

    fn step(&mut self, batch: &Batch, progress: LayersDone, done: StepDone) {
        let steps = self.steps.as_mut().expect("the arenas are allocated before the first step");
        steps.step(&self.model, &self.stream, batch, progress, done);
    }
}
