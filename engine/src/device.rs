//! Chooses the back end, and loads a rank's part of the model onto it.

mod weights;

use std::sync::Arc;

use baton_hicache::{KvMemory, PerGroup};
use baton_kernels::cuda::{self, Cuda, CudaOptions, GpuMemory};
use baton_kernels::{Backend, BackendError, Capacity};
use baton_models::{Architecture, Model};
use baton_program::{Program, Split};

use self::weights::open_cpu;
pub(crate) use self::weights::{Fingerprint, digest, find_image};
use crate::config::{Device, DraftModel, EngineConfig, GpuConfig};
use crate::cores::{self, SharedLease};
use crate::drafter::{Drafter, DrafterPlan, HiddenStates};
use crate::error::EngineError;
use crate::limits::{CPU_LIMITS, GPU_LIMITS, Limits};
use crate::memory::{Demand, host_memory_bytes};
use crate::pools::{Paging, Pools};

/// The default L1 of a worker on CPUs, unless one context needs more or a machine has too little.
const CPU_POOL_BYTES: usize = 2 << 30;

type OpenBackend<'a> = dyn Fn(Program, &Model, Capacity) -> Result<Box<dyn Backend>, BackendError> + 'a;

/// A back end that has its weights, and no KV pool yet.
pub(crate) struct Loaded {
    pub backend: Box<dyn Backend>,
    pub model: Arc<Model>,
    pub uses_gpu: bool,
    /// Only the first rank has the draft model, if there is one. It has its arenas.
    pub drafter: Option<Drafter>,
    /// In the whole model.
    pub layers: u32,
    pub split: Split,
    pub limits: Limits,
    pub paging: Paging,
    /// What a page of L1 costs this rank.
    own_page_bytes: usize,
}

impl Loaded {
    /// The pools that this rank has room for. It is asked once the rank has joined the others, since NCCL takes GPU memory.
    pub fn affordable_pools(&self, config: &EngineConfig) -> Result<Pools, EngineError> {
        let Self { backend, drafter, limits, paging, own_page_bytes, .. } = self;
        let pages = match config.pool_tokens {
            Some(tokens) => tokens / limits.page_tokens,
            None if self.uses_gpu => {
                let (GpuMemory { free, total, .. }, sharers) = measure_gpu(config, self.split)?;
                let weight_bytes = backend.weight_bytes() + drafter.as_ref().map_or(0, Drafter::weight_bytes);
                config.gpu.pool_pages(sharers, (free, total), weight_bytes, *own_page_bytes)?
            }
            None => cpu_pool_pages(config, limits, paging, *own_page_bytes),
        };
        Ok(paging.pools(pages, config, limits))
    }

    /// Allocates L1: each group's pool, and its scratch page. Then the back end is warmed up.
    pub fn allocate(&mut self, pools: &Pools) -> Result<PerGroup<Arc<dyn KvMemory>>, BackendError> {
        let memory = self.backend.allocate_kv(&pools.device.iter().map(|pages| pages + 1).collect::<Vec<_>>())?;
        self.backend.warm_up().map(|()| memory)
    }
}

/// A rank's part of a model, and the device that has room for its weights.
struct Placement {
    program: Program,
    uses_gpu: bool,
    limits: Limits,
    /// It keeps the GPU's context open for the back end.
    gpu: Option<GpuMemory>,
}

impl Placement {
    /// Unless the rank `loads_now`, what other processes hold of its GPU does not count.
    fn new(
        architecture: &Architecture,
        config: &EngineConfig,
        split: Split,
        loads_now: bool,
    ) -> Result<Self, EngineError> {
        let uses_gpu = uses_gpu(config.device);
        let limits = if uses_gpu { GPU_LIMITS } else { CPU_LIMITS }.overridden_by(config, split);
        let mut program = architecture.program_with(split, config.parallelism(uses_gpu))?;
        if let Some(DraftModel::Mtp) = config.drafts.model {
            program = program.with_all_hidden_states();
        }
        let demand = Demand::new(architecture, config.context_length, limits.page_tokens);
        // If the GPU cannot be used, the back end says why.
        let gpu = uses_gpu.then(|| measure_gpu(config, split).ok()).flatten();
        if let Some((GpuMemory { free, total, .. }, sharers)) = gpu {
            let room = config.gpu.room(sharers, (if loads_now { free } else { total }, total), 0);
            demand.check_gpu(&program, room, config.gpu.room(1, (total, total), 0))?;
        } else if let (false, Some(memory)) = (uses_gpu, host_memory_bytes()) {
            demand.check_host(config, memory, config.weight_cache.as_ref())?;
        }
        Ok(Self { program, uses_gpu, limits, gpu: gpu.map(|(memory, _)| memory) })
    }
}

/// Refuses a model that this host's first rank would refuse for its size or its split. It needs no weights.
pub fn check_fit(architecture: &Architecture, config: &EngineConfig) -> Result<(), EngineError> {
    Placement::new(architecture, config, config.ranks.split(config.ranks.first_rank()), false).map(drop)
}

/// The first rank of each host also gives the weights' fingerprint. The others there read the same files.
pub(crate) fn load(
    model: &Arc<Model>,
    config: &EngineConfig,
    split: Split,
) -> Result<(Loaded, Option<String>), EngineError> {
    let Placement { program, uses_gpu, limits, gpu: _gpu } = Placement::new(model.architecture(), config, split, true)?;
    let (is_first, fingerprint) = (split.rank == config.ranks.first_rank(), Fingerprint::new());
    let loaded = std::thread::scope(|scope| {
        is_first.then(|| scope.spawn(|| digest(model, &fingerprint)));
        load_backend(program, (model, &fingerprint), config, uses_gpu, limits)
    })?;
    Ok((loaded, fingerprint.into_inner().filter(|_| is_first).transpose()?))
}

fn load_backend(
    program: Program,
    (model, fingerprint): (&Arc<Model>, &Fingerprint),
    config: &EngineConfig,
    uses_gpu: bool,
    limits: Limits,
) -> Result<Loaded, EngineError> {
    let split = program.split;
    let page_tokens = limits.page_tokens;
    if let Some(pool_tokens) = config.pool_tokens.filter(|&tokens| tokens < page_tokens) {
        return Err(EngineError::EmptyPool { pool_tokens, page_tokens });
    }
    let paging = Paging::of(&model.architecture().whole().cache_specs(page_tokens), config);
    let own_page_bytes = paging.page_bytes(program.cache_specs(page_tokens).iter().map(|spec| &spec.layout));
    let (capacity, drafting) = (limits.capacity(config), plan_drafter(&program, model, config)?);
    let load_drafter = |open: &OpenBackend<'_>| {
        let (served, max_draft) = ((capacity, model.config().vocab), config.drafts.max_draft);
        let load = |(plan, weights)| Drafter::load(plan, served, max_draft, |program, it| open(program, weights, it));
        drafting.map(load).transpose().map_err(EngineError::Drafter)
    };
    let (backend, drafter) = if uses_gpu {
        let open = |program, weights: &Model, capacity| open_gpu(program, weights, config, capacity);
        (open(program, model, capacity)?, load_drafter(&open)?)
    } else {
        let (options, lease) = cores::plan(config);
        let lease = lease.map(SharedLease::new);
        let open = |program, weights: &Model, capacity| {
            let fingerprint = if std::ptr::eq(weights, &**model) { fingerprint } else { &Fingerprint::new() };
            let mut cpu = open_cpu(program, (weights, fingerprint), capacity, options, config)?;
            if let Some(lease) = &lease {
                cpu.share_cores(Box::new(lease.clone()));
            }
            Ok(Box::new(cpu) as Box<dyn Backend>)
        };
        (open(program, model, capacity)?, load_drafter(&open)?)
    };
    let (layers, model) = (model.config().layers as u32, Arc::clone(model));
    Ok(Loaded { backend, model, uses_gpu, drafter, layers, split, limits, paging, own_page_bytes })
}

/// The draft model of the rank that runs `served`, if it has one, and the checkpoint of its weights.
fn plan_drafter<'a>(
    served: &Program,
    model: &'a Model,
    config: &'a EngineConfig,
) -> Result<Option<(DrafterPlan, &'a Model)>, EngineError> {
    let Some(draft_model) = config.drafts.model.as_ref().filter(|_| served.split.rank == 0) else { return Ok(None) };
    let (program, hidden, weights) = match draft_model {
        DraftModel::Standalone(small) => (small.architecture().whole().clone(), None, &**small),
        DraftModel::Mtp => {
            let (mtp, served) = model.mtp()?.zip(served.hidden_states()).expect("the flags were checked");
            (mtp.program, Some(HiddenStates { served, input: mtp.input }), model)
        }
    };
    Ok(Some((DrafterPlan { program, hidden, context_length: weights.config().context_length }, weights)))
}

fn uses_gpu(device: Device) -> bool {
    match device {
        Device::Cpu => false,
        Device::Cuda => true,
        Device::Auto => cuda::absence().inspect(|reason| tracing::info!("using the CPU, because {reason}")).is_none(),
    }
}

/// The GPU of the rank `split`, and how many ranks of all workers share it.
fn place(config: &EngineConfig, split: Split) -> Result<(usize, usize), BackendError> {
    let local_ranks = config.ranks.local_ranks();
    config.gpu.place(cuda::gpu_count(), (split.rank % local_ranks, local_ranks))
}

fn measure_gpu(config: &EngineConfig, split: Split) -> Result<(GpuMemory, usize), BackendError> {
    let (ordinal, sharers) = place(config, split)?;
    Ok((GpuMemory::measure(ordinal)?, sharers))
}

fn open_gpu(
    program: Program,
    model: &Model,
    config: &EngineConfig,
    capacity: Capacity,
) -> Result<Box<dyn Backend>, BackendError> {
    let GpuConfig { deterministic, decode_graphs, prefill_graphs, .. } = config.gpu;
    let opened = place(config, program.split).and_then(|(ordinal, _)| {
        let options = CudaOptions { ordinal, deterministic, decode_graphs, prefill_graphs };
        Ok(Box::new(Cuda::new(program, model.checkpoint(), capacity, options)?) as Box<dyn Backend>)
    });
    opened.map_err(|error| match error {
        BackendError::Unsupported(reason) if config.device == Device::Auto => {
            BackendError::Unsupported(format!("{reason}; or serve without the GPU, with --device cpu"))
        }
        error => error,
    })
}

/// The default size of L1 on a CPU, if a page costs this rank `own_page_bytes`.
fn cpu_pool_pages(config: &EngineConfig, limits: &Limits, paging: &Paging, own_page_bytes: usize) -> usize {
    let context_pages = config.context_length.div_ceil(limits.page_tokens);
    let wanted = CPU_POOL_BYTES / paging.page_bytes(paging.layouts.iter());
    let affordable =
        host_memory_bytes().map_or(usize::MAX, |bytes| bytes / 4 / config.ranks.local_ranks() / own_page_bytes);
    wanted.clamp(context_pages, context_pages * limits.max_running.max(64)).min(affordable).max(1)
}
