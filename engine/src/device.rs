//! Chooses the back end, loads a rank's part of the model onto it, and sizes its batches and its pools.

use std::sync::Arc;

use baton_checkpoint::{Checkpoint, ModelConfig};
use baton_hicache::{FULL, KvMemory, Layout, PerGroup, WINDOW};
use baton_kernels::cpu::{Cpu, CpuOptions};
use baton_kernels::cuda::{self, Cuda, CudaOptions};
use baton_kernels::{Backend, BackendError, Group, Shape, Split};
use baton_scheduler::Window;
use serde::{Deserialize, Serialize};

use crate::model::{self, Model};
use crate::{Device, EngineConfig, EngineError, GpuConfig};

/// The sizes that a device runs with.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub page_tokens: usize,
    pub max_running: usize,
    pub chunk_tokens: usize,
    pub steps_in_flight: usize,
    /// Whether steps run on the cores that move pages between tiers.
    pub shares_cores: bool,
}

/// A CPU gains nothing from planning ahead: the planning would run on the same cores.
const CPU_LIMITS: Limits =
    Limits { page_tokens: 16, max_running: 64, chunk_tokens: 512, steps_in_flight: 1, shares_cores: true };
const GPU_LIMITS: Limits =
    Limits { page_tokens: 16, max_running: 256, chunk_tokens: 4096, steps_in_flight: 2, shares_cores: false };
/// The default L1 of a worker on CPUs, unless one context needs more or a machine has too little.
const CPU_POOL_BYTES: usize = 2 << 30;
const WINDOW_SHARE: f64 = 0.8;

impl Limits {
    fn overridden_by(self, config: &EngineConfig, split: Split) -> Self {
        Self {
            page_tokens: config.page_tokens.unwrap_or(self.page_tokens),
            max_running: config.max_running.unwrap_or(self.max_running),
            chunk_tokens: config.chunk_tokens.unwrap_or(self.chunk_tokens).min(config.context_length),
            steps_in_flight: config.steps_in_flight.unwrap_or(self.steps_in_flight + split.pp - 1),
            ..self
        }
    }

    fn shape(&self, model: &ModelConfig, config: &EngineConfig, split: Split) -> Shape {
        Shape {
            max_rows: self.chunk_tokens + self.max_running,
            max_chunks: self.max_running,
            max_context: config.context_length,
            ..model::shape(model, split)
        }
    }
}

/// The pages of each layer group, without the scratch page. They are the same on every rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Pools {
    pub device: PerGroup<usize>,
    pub host: PerGroup<usize>,
}

impl Pools {
    pub fn cut_to(&mut self, other: &Self) {
        let pairs = self.device.iter_mut().zip(&other.device).chain(self.host.iter_mut().zip(&other.host));
        pairs.for_each(|(own, &other)| *own = other.min(*own));
    }
}

/// What is the same on every rank about a page.
#[derive(Clone)]
pub(crate) struct Paging {
    /// The whole model's.
    pub layouts: Vec<Layout>,
    /// [`Window::span`], in a model that has a window.
    pub window_span: Option<usize>,
    /// Window pages for each page of the full-attention group.
    window_share: f64,
}

impl Paging {
    fn of(model: &ModelConfig, config: &EngineConfig, page_tokens: usize) -> Self {
        let groups = model::groups(model, page_tokens, Split::WHOLE);
        let layouts: Vec<Layout> = groups.into_iter().map(|group| group.layout).collect();
        Self {
            window_span: model.window.as_ref().map(|window| Window::span_of(window.tokens, page_tokens)),
            window_share: config.window_ratio.unwrap_or(if layouts[FULL].layers.is_empty() {
                1.0
            } else {
                WINDOW_SHARE
            }),
            layouts,
        }
    }

    /// What a page of the full-attention group costs, with its share of a window page.
    fn page_bytes<'a>(&self, layouts: impl Iterator<Item = &'a Layout>) -> usize {
        let bytes = layouts.zip([1.0, self.window_share]).map(|(layout, share)| layout.page_bytes() as f64 * share);
        bytes.sum::<f64>().ceil() as usize
    }

    fn pools(&self, pages: usize, config: &EngineConfig, limits: &Limits) -> Pools {
        let window_pages = |span| {
            let least = Window::peak(span, limits.chunk_tokens, limits.page_tokens).min(pages);
            least.max((pages as f64 * self.window_share) as usize)
        };
        let device: PerGroup<usize> = [pages].into_iter().chain(self.window_span.map(window_pages)).collect();
        Pools { host: config.tiers.host_pages(&device, &self.layouts), device }
    }

    pub fn window(&self, pools: &Pools) -> Option<Window> {
        self.window_span.map(|span| Window { span, pages: pools.device[WINDOW], host_pages: pools.host[WINDOW] })
    }
}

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
        Ok((Cuda::new(limits.shape(checkpoint.config(), config, split), options)?, sharers))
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

fn load_cpu(checkpoint: &Checkpoint, config: &EngineConfig, split: Split) -> Result<Loaded, EngineError> {
    let limits = CPU_LIMITS.overridden_by(config, split);
    let options = CpuOptions { threads: config.threads, spin: config.spin, isa: config.isa };
    let backend = Cpu::new(limits.shape(checkpoint.config(), config, split), options)?;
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
    let paging = Paging::of(checkpoint.config(), config, page_tokens);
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
