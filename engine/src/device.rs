//! Chooses the back end, and loads a rank's part of the model onto it.

use std::sync::Arc;

use baton_checkpoint::{Checkpoint, ModelConfig};
use baton_hicache::{CacheSpec, KvMemory, PerGroup, Retention};
use baton_kernels::cpu::{Cpu, CpuOptions};
use baton_kernels::cuda::{self, Cuda, CudaOptions};
use baton_kernels::{Backend, BackendError, Group, Shape, Split};

use crate::limits::{CPU_LIMITS, GPU_LIMITS, Limits};
use crate::model::{self, Model};
use crate::pools::{Paging, Pools};
use crate::{Device, EngineConfig, EngineError, GpuConfig};

/// The default L1 of a worker on CPUs, unless one context needs more or a machine has too little.
const CPU_POOL_BYTES: usize = 2 << 30;

/// A device that has its weights, and no pool yet.
pub(crate) struct Loaded {
    pub backend: Box<dyn Backend>,
    pub model: Model,
    pub split: Split,
    pub limits: Limits,
    pub paging: Paging,
    /// What this rank has room for, until all ranks have agreed.
    pub pools: Pools,
    groups: Vec<Group>,
}

impl Loaded {
    pub fn allocate(&mut self) -> Result<PerGroup<Arc<dyn KvMemory>>, BackendError> {
        self.groups.iter_mut().zip(&self.pools.device).for_each(|(group, pages)| group.pages = pages + 1);
        self.backend.allocate_kv(&self.groups)
    }
}

/// The first rank of each host also gives the weights' fingerprint. The others there read the same files.
pub(crate) fn load(
    checkpoint: &Checkpoint,
    config: &EngineConfig,
    split: Split,
) -> Result<(Loaded, Option<String>), EngineError> {
    std::thread::scope(|scope| {
        let weights = (split.rank == config.ranks.first_rank()).then(|| scope.spawn(|| checkpoint.fingerprint()));
        let loaded = load_device(checkpoint, config, split)?;
        Ok((loaded, weights.map(|weights| weights.join().expect("hashing does not panic")).transpose()?))
    })
}

fn load_device(checkpoint: &Checkpoint, config: &EngineConfig, split: Split) -> Result<Loaded, EngineError> {
    if config.device == Device::Cpu {
        return load_cpu(checkpoint, config, split);
    }
    if let Some(reason) = (config.device == Device::Auto).then(cuda::absence).flatten() {
        tracing::info!("using the CPU, because {reason}");
        return load_cpu(checkpoint, config, split);
    }
    let limits = GPU_LIMITS.overridden_by(config, split);
    let GpuConfig { deterministic, decode_graphs, prefill_graphs, .. } = config.gpu;
    let start = |(ordinal, sharers): (usize, usize)| -> Result<_, BackendError> {
        let options = CudaOptions { ordinal, deterministic, decode_graphs, prefill_graphs };
        Ok((Cuda::new(shape(&limits, checkpoint.config(), config, split), options)?, sharers))
    };
    let local_ranks = config.ranks.local_ranks();
    match config.gpu.place(cuda::gpu_count(), (split.rank % local_ranks, local_ranks)).and_then(start) {
        Err(BackendError::Unsupported(reason)) if config.device == Device::Auto => {
            Err(BackendError::Unsupported(format!("{reason}; or serve without the GPU, with --device cpu")).into())
        }
        Err(error) => Err(error.into()),
        Ok((backend, sharers)) => finish(backend, checkpoint, config, split, limits, |backend, model, [own, _]| {
            config.gpu.pool_pages(sharers, backend.memory()?, model.bytes, own)
        }),
    }
}

fn shape(limits: &Limits, model: &ModelConfig, config: &EngineConfig, split: Split) -> Shape {
    Shape {
        max_rows: limits.chunk_tokens + limits.max_running,
        max_chunks: limits.max_running,
        max_context: config.context_length,
        ..model::shape(model, split)
    }
}

fn load_cpu(checkpoint: &Checkpoint, config: &EngineConfig, split: Split) -> Result<Loaded, EngineError> {
    let limits = CPU_LIMITS.overridden_by(config, split);
    let options = CpuOptions { threads: config.threads, spin: config.spin, isa: config.isa };
    let backend = Cpu::new(shape(&limits, checkpoint.config(), config, split), options)?;
    finish(backend, checkpoint, config, split, limits, |_, _, [own, whole]| {
        let context_pages = config.context_length.div_ceil(limits.page_tokens);
        let wanted = (CPU_POOL_BYTES / whole).clamp(context_pages, context_pages * limits.max_running.max(64));
        Ok(wanted.min(host_memory_bytes().map_or(usize::MAX, |bytes| bytes / 4 / config.ranks.local_ranks() / own)))
    })
}

/// Loads the weights. `default_pages` is given what a page costs this rank, and what it costs the whole model.
fn finish<B: Backend + 'static>(
    mut backend: B,
    checkpoint: &Checkpoint,
    config: &EngineConfig,
    split: Split,
    limits: Limits,
    default_pages: impl FnOnce(&B, &Model, [usize; 2]) -> Result<usize, EngineError>,
) -> Result<Loaded, EngineError> {
    let page_tokens = limits.page_tokens;
    if let Some(pool_tokens) = config.pool_tokens.filter(|&tokens| tokens < page_tokens) {
        return Err(EngineError::EmptyPool { pool_tokens, page_tokens });
    }
    let model = Model::load(checkpoint, &mut backend, split)?;
    let groups = model::groups(checkpoint.config(), page_tokens, split);
    let spec = |group: Group| CacheSpec {
        layout: group.layout,
        retention: group.window.map_or(Retention::Full, Retention::Window),
    };
    let specs: Vec<_> = model::groups(checkpoint.config(), page_tokens, Split::WHOLE).into_iter().map(spec).collect();
    let paging = Paging::of(&specs, config);
    let bytes = [paging.page_bytes(groups.iter().map(|group| &group.layout)), paging.page_bytes(paging.layouts.iter())];
    let pages = match config.pool_tokens {
        Some(tokens) => tokens / page_tokens,
        None => default_pages(&backend, &model, bytes)?.max(1),
    };
    let pools = paging.pools(pages, config, &limits);
    Ok(Loaded { backend: Box::new(backend), model, split, limits, paging, pools, groups })
}

/// The machine's memory, or the container's limit if that is lower. Unknown outside Linux.
fn host_memory_bytes() -> Option<usize> {
    let machine = std::fs::read_to_string("/proc/meminfo").ok()?;
    let kibibytes: usize = machine.strip_prefix("MemTotal:")?.split_whitespace().next()?.parse().ok()?;
    let container = std::fs::read_to_string("/sys/fs/cgroup/memory.max").ok().and_then(|text| text.trim().parse().ok());
    Some((kibibytes << 10).min(container.unwrap_or(usize::MAX)))
}
