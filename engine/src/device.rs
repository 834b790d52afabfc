//! Chooses the back end, loads the model onto it, and sizes its batches and its pool.

use std::sync::Arc;

use baton_checkpoint::{Checkpoint, ModelConfig};
use baton_hicache::{KvMemory, PerGroup};
use baton_kernels::cpu::{Cpu, CpuOptions};
use baton_kernels::cuda::{self, Cuda, CudaOptions};
use baton_kernels::{Backend, BackendError, Group, Shape, Split};

use crate::model::{self, Model};
use crate::{Device, EngineConfig, EngineError, GpuConfig};

/// The sizes that a device runs with.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub page_tokens: usize,
    pub max_running: usize,
    pub chunk_tokens: usize,
    pub steps_in_flight: usize,
}

/// A CPU gains nothing from planning ahead: the planning would run on the same cores.
const CPU_LIMITS: Limits = Limits { page_tokens: 16, max_running: 64, chunk_tokens: 512, steps_in_flight: 1 };
const GPU_LIMITS: Limits = Limits { page_tokens: 16, max_running: 256, chunk_tokens: 4096, steps_in_flight: 2 };
/// The default L1 on a CPU, unless one context needs more or the machine has too little.
const CPU_POOL_BYTES: usize = 2 << 30;

impl Limits {
    fn overridden_by(self, config: &EngineConfig) -> Self {
        Self {
            page_tokens: config.page_tokens.unwrap_or(self.page_tokens),
            max_running: config.max_running.unwrap_or(self.max_running),
            chunk_tokens: config.chunk_tokens.unwrap_or(self.chunk_tokens).min(config.context_length),
            steps_in_flight: config.steps_in_flight.unwrap_or(self.steps_in_flight),
        }
    }

    fn shape(&self, model: &ModelConfig, config: &EngineConfig) -> Shape {
        Shape {
            max_rows: self.chunk_tokens + self.max_running,
            max_chunks: self.max_running,
            max_context: config.context_length,
            ..model::shape(model, Split::WHOLE)
        }
    }
}

/// A device that is ready to run steps.
pub(crate) struct Loaded {
    pub backend: Box<dyn Backend>,
    pub model: Model,
    pub memory: PerGroup<Arc<dyn KvMemory>>,
    pub limits: Limits,
}

pub(crate) fn load(checkpoint: &Checkpoint, config: &EngineConfig) -> Result<Loaded, EngineError> {
    if config.device == Device::Cpu {
        return load_cpu(checkpoint, config);
    }
    let limits = GPU_LIMITS.overridden_by(config);
    let GpuConfig { deterministic, decode_graphs, prefill_graphs, .. } = config.gpu;
    let (ordinal, sharers) = config.gpu.place(cuda::gpu_count());
    let options = CudaOptions { ordinal, deterministic, decode_graphs, prefill_graphs };
    match Cuda::new(limits.shape(checkpoint.config(), config), options) {
        Err(BackendError::Unsupported(reason)) if config.device == Device::Auto => {
            tracing::info!("using the CPU, because {reason}");
            load_cpu(checkpoint, config)
        }
        backend => finish(backend?, checkpoint, config, limits, |backend, model, page_bytes| {
            config.gpu.pool_pages(sharers, backend.memory()?, model.bytes, page_bytes)
        }),
    }
}

fn load_cpu(checkpoint: &Checkpoint, config: &EngineConfig) -> Result<Loaded, EngineError> {
    let limits = CPU_LIMITS.overridden_by(config);
    let options = CpuOptions { threads: config.threads, spin: config.spin, isa: config.isa };
    let backend = Cpu::new(limits.shape(checkpoint.config(), config), options)?;
    finish(backend, checkpoint, config, limits, |_, _, page_bytes| {
        let context_pages = config.context_length.div_ceil(limits.page_tokens);
        let wanted = (CPU_POOL_BYTES / page_bytes).clamp(context_pages, context_pages * limits.max_running.max(64));
        Ok(wanted.min(host_memory_bytes().map_or(usize::MAX, |bytes| bytes / 4 / page_bytes)))
    })
}

/// Loads the weights, then allocates the pool. `default_pages` is given the bytes of a page over all layer groups.
fn finish<B: Backend + 'static>(
    mut backend: B,
    checkpoint: &Checkpoint,
    config: &EngineConfig,
    limits: Limits,
    default_pages: impl FnOnce(&B, &Model, usize) -> Result<usize, EngineError>,
) -> Result<Loaded, EngineError> {
    let page_tokens = limits.page_tokens;
    if let Some(pool_tokens) = config.pool_tokens.filter(|&tokens| tokens < page_tokens) {
        return Err(EngineError::EmptyPool { pool_tokens, page_tokens });
    }
    let model = Model::load(checkpoint, &mut backend, Split::WHOLE)?;
    let groups = model::groups(checkpoint.config(), page_tokens, Split::WHOLE);
    let pages = match config.pool_tokens {
        Some(tokens) => tokens / page_tokens,
        None => default_pages(&backend, &model, groups.iter().map(|group| group.layout.page_bytes()).sum())?.max(1),
    };
    let groups: Vec<Group> = groups.into_iter().map(|group| Group { pages: pages + 1, ..group }).collect();
    let memory = backend.allocate_kv(&groups)?;
    Ok(Loaded { backend: Box::new(backend), model, memory, limits })
}

/// The machine's memory, or the container's limit if that is lower. Unknown outside Linux.
fn host_memory_bytes() -> Option<usize> {
    let machine = std::fs::read_to_string("/proc/meminfo").ok()?;
    let kibibytes: usize = machine.strip_prefix("MemTotal:")?.split_whitespace().next()?.parse().ok()?;
    let container = std::fs::read_to_string("/sys/fs/cgroup/memory.max").ok().and_then(|text| text.trim().parse().ok());
    Some((kibibytes << 10).min(container.unwrap_or(usize::MAX)))
}
