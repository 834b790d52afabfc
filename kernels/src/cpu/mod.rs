//! The CPU back end: one generic source for each width of vector, and GEMM on AMX. All give the bits of
//! [`crate::reference`].

#[cfg(target_arch = "x86_64")]
mod amx;
mod attention;
mod buffers;
mod ceilings;
mod compact;
mod core_share;
mod delta_rule;
mod fp8;
mod gate;
mod integer_kernel;
mod integers;
mod isa;
mod kv;
mod kv_codes;
mod latent;
mod lora;
mod matmul;
mod matrix;
mod memory;
mod moe;
#[cfg(target_arch = "aarch64")]
mod neon;
mod norm;
mod operands;
mod pass;
mod plan;
mod planes;
mod prefetch;
mod process_group;
mod quantized;
mod read_order;
mod rope;
mod sample;
mod streams;
mod thread_pool;
mod vector;
mod weights;
#[cfg(target_arch = "x86_64")]
mod x86;
#[cfg(target_arch = "x86_64")]
mod x86_integers;

use std::sync::Arc;

use baton_batch::{AdapterId, Batch, NextToken, WeightsId};
use baton_hicache::{KvMemory, PerGroup};
use baton_program::{BufferId, CacheKind, MatrixId, Op, Program, WeightSource};
use baton_request::{Scored, TokenId};

use self::buffers::Buffers;
pub use self::core_share::{Allowance, CoreShare};
use self::integer_kernel::{Instructions, IntegerKernel};
pub use self::isa::Isa;
use self::kv::KvCache;
use self::lora::PackedAdapter;
pub use self::matrix::image::{Image, PackError, Packer};
use self::memory::BumpAllocator;
use self::operands::OperandLayout;
use self::process_group::Collectives;
use self::read_order::ReadOrder;
use self::rope::Rope;
use self::thread_pool::ThreadPool;
use self::vector::Vector;
use self::weights::{CpuLoader, Weights};
use crate::loader::Installed;
use crate::reference::NUMERICS;
use crate::reference::sample::MAX_VOCAB;
use crate::{
    Backend, BackendError, Capacity, Ceilings, FindImage, LayersDone, Loader, Prepared, ProcessGroup, StepDone,
};

/// A value's pairs fill the widest register.
const MIN_HEAD_DIM: usize = 32;
const MAX_HEAD_DIM: usize = 512;

/// How a [`Cpu`] runs. None of it changes a bit of the results.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CpuOptions {
    /// Threads that compute, the one that calls [`Backend::step`] included.
    pub threads: usize,
    /// Whether a waiting thread stays awake for some microseconds. It pays only if each thread has a core to itself.
    pub spin: bool,
    /// `None` is the best that the machine has.
    pub isa: Option<Isa>,
}

/// A back end that runs each step before it returns, and calls back on the calling thread.
pub struct Cpu {
    program: Arc<Program>,
    capacity: Capacity,
    /// What a step runs: the program's operations, unless some were selected.
    ops: Arc<[Op]>,
    /// For each matrix, the one that `ops` multiply by next.
    successors: Vec<MatrixId>,
    /// Set from when the rank has joined its process group, until a step fails.
    collectives: Option<Collectives>,
    kernels: IsaKernels,
    /// Why the fastest path that the processor has was passed over, if none was named.
    obstacle: Option<&'static str>,
    pool: ThreadPool,
    loader: Arc<CpuLoader>,
    weights: Installed<WeightsId, Arc<Weights>>,
    adapters: Installed<AdapterId, Arc<PackedAdapter>>,
    /// Holds the buffers, which point into it.
    _memory: BumpAllocator,
    buffers: Buffers,
    experts: moe::Workspace,
    low_ranks: lora::Workspace,
    ropes: Vec<Rope>,
    caches: Vec<KvCache>,
    partials: Vec<attention::PartialAttention>,
    latent_scratch: latent::SharedScratch,
    /// The tokens that the last step gave.
    sampled: Vec<TokenId>,
}

type RunPass = fn(&mut Cpu, &Batch, LayersDone) -> Result<Vec<Scored>, BackendError>;

/// The kernels of an instruction set that this machine has.
#[derive(Clone, Copy)]
struct IsaKernels {
    isa: Isa,
    lanes: usize,
    /// How its bf16 matrices take their inputs.
    operands: OperandLayout,
    integers: IntegerKernel,
    read_order: ReadOrder,
    run: RunPass,
    measure: fn(&mut ThreadPool, usize) -> Result<Ceilings, BackendError>,
}

impl IsaKernels {
    fn choose(wanted: Option<Isa>) -> Result<Self, BackendError> {
        // Only the wanted path is tried, so naming another keeps the matrix unit untouched.
        match Isa::ALL.into_iter().rfind(|&isa| wanted.is_none_or(|wanted| wanted == isa) && isa.runs_here()) {
            Some(isa @ Isa::Portable) => Ok(Self::of::<vector::Portable>(isa)),
            #[cfg(target_arch = "aarch64")]
            Some(isa @ Isa::Neon) => Ok(Self::of::<neon::Neon>(isa)),
            #[cfg(target_arch = "x86_64")]
            Some(isa @ (Isa::Avx2 | Isa::AvxVnni)) => Ok(Self::of::<x86::Avx2>(isa)),
            #[cfg(target_arch = "x86_64")]
            Some(isa @ Isa::Avx512) => Ok(Self::of::<x86::Avx512>(isa)),
            #[cfg(target_arch = "x86_64")]
            Some(isa @ Isa::Avx512Bf16) => Ok(Self::of::<x86::Avx512Bf16>(isa)),
            #[cfg(target_arch = "x86_64")]
            Some(isa @ Isa::Amx) => Ok(Self {
                operands: OperandLayout::Chains,
                measure: ceilings::measure_with_amx,
                ..Self::of::<x86::Avx512>(isa)
            }),
            _ => {
                let names: Vec<_> = Isa::available().iter().map(Isa::to_string).collect();
                let (wanted, names) = (wanted.unwrap_or(Isa::Portable), names.join(" or "));
                let lacking = format!("this processor cannot run the {wanted} kernels");
                Err(BackendError::Unsupported(format!("{}; use {names}", wanted.obstacle().unwrap_or(&lacking))))
            }
        }
    }

    fn of<V: Vector>(isa: Isa) -> Self {
        Self {
            isa,
            lanes: V::LANES,
            operands: if V::HAS_PAIRS { OperandLayout::Neighbours } else { OperandLayout::Plain },
            integers: IntegerKernel::of(integer_instructions(isa)),
            read_order: ReadOrder::best_here(),
            run: pass::run::<V>,
            measure: ceilings::measure::<V>,
        }
    }
}

/// Those of a path that take any codes.
fn integer_instructions(isa: Isa) -> Instructions {
    match isa {
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512 | Isa::Avx512Bf16 | Isa::Amx if x86_integers::Avx512Vnni::is_present() => Instructions::Avx512Vnni,
        #[cfg(target_arch = "x86_64")]
        Isa::AvxVnni => Instructions::AvxVnni,
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2 | Isa::Avx512 | Isa::Avx512Bf16 | Isa::Amx => Instructions::Avx2,
        #[cfg(target_arch = "aarch64")]
        Isa::Neon if neon::has_dot() => Instructions::NeonDot,
        #[cfg(target_arch = "aarch64")]
        Isa::Neon => Instructions::Neon,
        _ => Instructions::Portable,
    }
}

impl Cpu {
    /// Starts the threads, reserves the buffers, which take memory only as steps use them, and loads the weights.
    pub fn new(
        program: Program,
        weights: &dyn WeightSource,
        capacity: Capacity,
        options: CpuOptions,
    ) -> Result<Self, BackendError> {
        Self::with_image(program, weights, capacity, options, &mut |_| Ok(None))
    }

    /// The same, but it computes from the image that `find_image` gives, if any, and packs no matrix for itself.
    pub fn with_image(
        program: Program,
        weights: &dyn WeightSource,
        capacity: Capacity,
        options: CpuOptions,
        find_image: &mut FindImage<'_>,
    ) -> Result<Self, BackendError> {
        program.check()?;
        check_limits(&program, capacity)?;
        let kernels = IsaKernels::choose(options.isa)?;
        let threads = options.threads.max(1);
        let (mut pool, program) = (start_threads(threads, options.spin)?, Arc::new(program));
        let mut memory = BumpAllocator::default();
        let buffers = Buffers::new(&program, capacity.max_rows, &mut memory)?;
        let rope = |spec| Rope::new(spec, capacity.max_rows, &mut memory);
        let ropes = program.ropes.iter().map(rope).collect::<Result<_, _>>()?;
        let weights =
            Weights::load(Packer { program: &program, weights, kernels: &kernels, pool: &mut pool }, find_image)?;
        let experts = moe::Workspace::new(&program, capacity.max_rows, &mut memory)?;
        Ok(Self {
            ops: program.ops.as_slice().into(),
            successors: prefetch::successors(&program.ops, program.matrices.len()),
            loader: Arc::new(CpuLoader { program: Arc::clone(&program), kernels, threads }),
            program,
            capacity,
            collectives: None,
            kernels,
            obstacle: options.isa.map_or_else(|| Isa::Amx.obstacle(), |_| None),
            pool,
            weights: Installed::first(Arc::new(weights)),
            adapters: Installed::none(),
            _memory: memory,
            buffers,
            experts,
            low_ranks: lora::Workspace::default(),
            ropes,
            caches: Vec::new(),
            partials: Vec::new(),
            latent_scratch: latent::SharedScratch::default(),
            sampled: Vec::new(),
        })
    }

    /// From now on, `cores` says how many of the threads compute in a step, and whether they spin.
    pub fn share_cores(&mut self, cores: Box<dyn CoreShare>) {
        self.pool.share_cores(cores);
    }

    /// Times the compute threads on bare FMAs, and on reading `bytes`, which should be far more than the caches hold.
    pub fn measure_ceilings(&mut self, bytes: usize) -> Result<Ceilings, BackendError> {
        let integer_ops_per_second = Some(ceilings::measure_integers(&mut self.pool, self.kernels.integers, bytes)?);
        Ok(Ceilings { integer_ops_per_second, ..(self.kernels.measure)(&mut self.pool, bytes)? })
    }
}

impl Backend for Cpu {
    fn numerics(&self) -> String {
        NUMERICS.to_owned()
    }

    fn describe(&self) -> String {
        let threads = self.pool.threads();
        let collectives =
            self.collectives.as_ref().map_or(String::new(), |collectives| format!(", {}", collectives.description));
        let obstacle = self.obstacle.map_or(String::new(), |obstacle| format!("; {obstacle}"));
        format!(
            "CPU ({}, {threads} thread{}{collectives}{obstacle})",
            self.kernels.isa,
            if threads == 1 { "" } else { "s" }
        )
    }

    fn weight_bytes(&self) -> usize {
        self.weights.iter().map(|weights| weights.bytes()).sum()
    }

    fn allocate_kv(&mut self, pages: &[usize]) -> Result<PerGroup<Arc<dyn KvMemory>>, BackendError> {
        assert!(self.caches.is_empty() && pages.len() == self.program.caches.len(), "each group gets one arena");
        let cache = |(group, &pages)| KvCache::new(group, self.capacity.page_tokens, pages);
        self.caches = self.program.caches.iter().zip(pages).map(cache).collect::<Result<_, _>>()?;
        Ok(self.caches.iter().map(|cache| Arc::clone(&cache.arena) as Arc<dyn KvMemory>).collect())
    }

    fn join(&mut self, ranks: ProcessGroup) -> Result<(), BackendError> {
        assert_eq!(ranks.split, self.program.split, "the process group is that of another rank");
        self.collectives = Some(Collectives::new(ranks)?);
        Ok(())
    }

    fn loader(&self) -> Arc<dyn Loader> {
        Arc::clone(&self.loader) as Arc<dyn Loader>
    }

    fn install_weights(&mut self, id: WeightsId, weights: Prepared) -> Result<(), BackendError> {
        self.weights.install(id, weights)
    }

    fn install_adapter(&mut self, id: AdapterId, adapter: Prepared) -> Result<(), BackendError> {
        self.adapters.install(id, adapter)
    }

    fn remove_weights(&mut self, id: WeightsId) -> Option<Prepared> {
        self.weights.remove(id)
    }

    fn remove_adapter(&mut self, id: AdapterId) -> Option<Prepared> {
        self.adapters.remove(id)
    }

    fn select_ops(&mut self, indices: &[usize]) {
        self.ops = indices.iter().map(|&index| self.program.ops[index].clone()).collect();
        self.successors = prefetch::successors(&self.ops, self.program.matrices.len());
    }

    fn read(&self, buffer: BufferId, rows: usize) -> Result<Vec<f32>, BackendError> {
        Ok(self.buffers.read(buffer, rows))
    }

    fn write(&mut self, buffer: BufferId, values: &[f32]) -> Result<(), BackendError> {
        self.buffers.write(buffer, values);
        Ok(())
    }

    fn step(&mut self, batch: &Batch, progress: LayersDone, done: StepDone) {
        self.pool.begin_pass(batch.logits_requests().any(|request| !matches!(request.next_token, NextToken::Given(_))));
        let scored = (self.kernels.run)(self, batch, progress);
        self.pool.end_pass();
        if scored.is_err() {
            // The other ranks would wait for this one for ever.
            self.collectives = None;
        }
        self.sampled = scored.iter().flatten().map(|scored| scored.id).collect();
        done(scored);
    }
}

fn start_threads(threads: usize, spin: bool) -> Result<ThreadPool, BackendError> {
    ThreadPool::new(threads, spin)
        .map_err(|error| BackendError::Device(format!("cannot start {threads} compute threads: {error}")))
}

fn check_limits(program: &Program, capacity: Capacity) -> Result<(), BackendError> {
    let kv_groups = program.caches.iter().filter(|group| group.kind == CacheKind::KeysAndValues);
    let (vocab, mut head_dims) = (program.vocab.width(), kv_groups.map(|group| group.head_dim));
    let mut kv_types = program.caches.iter().map(|group| group.kv_type);
    let needed = if capacity.max_rows == 0 || capacity.page_tokens == 0 {
        format!("sizes above zero, but it was given {capacity:?}")
    } else if let Some(head_dim) = head_dims.find(|head_dim| !(MIN_HEAD_DIM..=MAX_HEAD_DIM).contains(head_dim)) {
        format!("an even head_dim from {MIN_HEAD_DIM} to {MAX_HEAD_DIM}, but it is {head_dim}")
    } else if let Some(kv_type) = kv_types.find(|it| !capacity.page_tokens.is_multiple_of(it.page_multiple())) {
        let (multiple, page_tokens) = (kv_type.page_multiple(), capacity.page_tokens);
        format!("a page size that is a multiple of {multiple} for KV in {kv_type}, but it is {page_tokens}")
    } else if program.ops.iter().any(|op| matches!(op, Op::AllReduce(_))) {
        "ranks that gather their shards, and add no partial sums".to_owned()
    } else if vocab >= MAX_VOCAB {
        format!("a vocabulary below {MAX_VOCAB}, but it has {vocab} tokens")
    } else {
        return Ok(());
    };
    Err(BackendError::Unsupported(format!("the CPU back end needs {needed}")))
}
