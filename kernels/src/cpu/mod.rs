//! The CPU back end: one generic source for each width of vector, and products on a matrix unit. All give the bits of [`crate::reference`].

#[cfg(target_arch = "x86_64")]
mod amx;
mod attention;
mod buffers;
mod ceilings;
mod compact;
mod head_start;
mod isa;
mod kv;
mod matmul;
mod matrix;
mod memory;
mod norm;
mod pairs;
mod pass;
mod plan;
mod pool;
mod process_group;
mod reading;
mod sample;
mod vector;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::sync::Arc;

use baton_batch::Batch;
use baton_hicache::{KvMemory, MAX_GROUPS, PerGroup};
use baton_request::{Scored, TokenId};

use self::buffers::Buffers;
use self::head_start::Itinerary;
pub use self::isa::Isa;
use self::kv::Cache;
use self::matrix::Matrix;
use self::memory::{Grid, Memory};
use self::pairs::Pairing;
use self::pool::Pool;
use self::process_group::Links;
use self::reading::Reading;
use self::vector::Vector;
use crate::reference::sample::MAX_VOCAB;
use crate::{
    Backend, BackendError, Ceilings, Forward, GatedId, Group, LayersDone, MatrixId, ProcessGroup, Shape, Shard,
    StepDone, Tensor, VectorId,
};

/// Changes whenever the reference's bits or the inside of a KV tile do.
const NUMERICS: &str = "cpu-3";
/// A value's pairs fill the widest register.
const MIN_HEAD_DIM: usize = 32;
const MAX_HEAD_DIM: usize = 256;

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
    shape: Shape,
    /// Of each rank in the stage.
    shards: Vec<Shard>,
    /// From when it has joined a team, until a step fails.
    links: Option<Links>,
    spin: bool,
    path: Path,
    /// Why the fastest path that the processor has was passed over, if none was named.
    obstacle: Option<&'static str>,
    pool: Pool,
    /// Holds the buffers and the matrices.
    memory: Memory,
    buffers: Buffers,
    matrices: Vec<Matrix>,
    vectors: Vec<Vec<f32>>,
    caches: Vec<Cache>,
    partials: Vec<attention::Partial>,
    itinerary: Itinerary,
    /// What the last step chose.
    picked: Vec<TokenId>,
}

type RunPass = fn(&mut Cpu, &Batch, &dyn Fn(&mut dyn Forward), LayersDone) -> Result<Vec<Scored>, BackendError>;

/// The kernels of an instruction set that this machine has.
struct Path {
    isa: Isa,
    lanes: usize,
    /// Of its bf16 matrices.
    pairing: Option<Pairing>,
    reading: Reading,
    run: RunPass,
    measure: fn(&mut Pool, usize) -> Result<Ceilings, BackendError>,
}

impl Path {
    fn choose(wanted: Option<Isa>) -> Result<Self, BackendError> {
        // Only the wanted path is tried, so naming another keeps the matrix unit untouched.
        match Isa::ALL.into_iter().rfind(|&isa| wanted.is_none_or(|wanted| wanted == isa) && isa.runs_here()) {
            Some(isa @ Isa::Portable) => Ok(Self::of::<vector::Portable>(isa)),
            #[cfg(target_arch = "x86_64")]
            Some(isa @ Isa::Avx2) => Ok(Self::of::<x86::Avx2>(isa)),
            #[cfg(target_arch = "x86_64")]
            Some(isa @ Isa::Avx512) => Ok(Self::of::<x86::Avx512>(isa)),
            #[cfg(target_arch = "x86_64")]
            Some(isa @ Isa::Avx512Bf16) => Ok(Self::of::<x86::Avx512Bf16>(isa)),
            #[cfg(target_arch = "x86_64")]
            Some(isa @ Isa::Amx) => Ok(Self {
                pairing: Some(Pairing::Chains),
                measure: ceilings::measure_with_unit,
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
            pairing: V::HAS_PAIRS.then_some(Pairing::Neighbours),
            reading: Reading::best_here(),
            run: pass::run::<V>,
            measure: ceilings::measure::<V>,
        }
    }
}

impl Cpu {
    /// Starts the threads and reserves the buffers, which take memory only as steps use them.
    pub fn new(shape: Shape, options: CpuOptions) -> Result<Self, BackendError> {
        check_shape(&shape)?;
        shape.check_split()?;
        let path = Path::choose(options.isa)?;
        let threads = options.threads.max(1);
        let pool = Pool::new(threads, options.spin)
            .map_err(|error| BackendError::Device(format!("cannot start {threads} compute threads: {error}")))?;
        let mut memory = Memory::default();
        let buffers = Buffers::new(&shape, &mut memory)?;
        let (shards, spin) = (shape.shards(), options.spin);
        let (links, matrices, vectors, caches, partials, itinerary, picked) = Default::default();
        Ok(Self {
            shape,
            shards,
            links,
            spin,
            path,
            obstacle: options.isa.map_or_else(|| Isa::Amx.obstacle(), |_| None),
            pool,
            memory,
            buffers,
            matrices,
            vectors,
            caches,
            partials,
            itinerary,
            picked,
        })
    }

    /// Times its threads on bare FMAs, and on reading `bytes`, which should be far more than the caches hold.
    pub fn measure_ceilings(&mut self, bytes: usize) -> Result<Ceilings, BackendError> {
        (self.path.measure)(&mut self.pool, bytes)
    }

    fn shard(&self) -> &Shard {
        &self.shards[self.shape.split.position()]
    }

    fn pack(&mut self, parts: &[Tensor<'_>], is_gated: bool) -> Result<usize, BackendError> {
        self.matrices.push(Matrix::pack(parts, is_gated, &self.path, &mut self.memory, &mut self.pool)?);
        Ok(self.matrices.len() - 1)
    }
}

impl Backend for Cpu {
    fn numerics(&self) -> String {
        NUMERICS.to_owned()
    }

    fn describe(&self) -> String {
        let threads = self.pool.threads();
        let links = self.links.as_ref().map_or(String::new(), |links| format!(", {}", links.description));
        let obstacle = self.obstacle.map_or(String::new(), |obstacle| format!("; {obstacle}"));
        format!("CPU ({}, {threads} thread{}{links}{obstacle})", self.path.isa, if threads == 1 { "" } else { "s" })
    }

    fn load_matrix(&mut self, parts: &[Tensor<'_>]) -> Result<MatrixId, BackendError> {
        self.pack(parts, false).map(MatrixId)
    }

    fn load_gated(&mut self, gate: Tensor<'_>, up: Tensor<'_>) -> Result<GatedId, BackendError> {
        self.pack(&[gate, up], true).map(GatedId)
    }

    fn load_vector(&mut self, vector: Tensor<'_>) -> Result<VectorId, BackendError> {
        self.vectors.push(matrix::widen(vector)?);
        Ok(VectorId(self.vectors.len() - 1))
    }

    fn allocate_kv(&mut self, groups: &[Group]) -> Result<PerGroup<Arc<dyn KvMemory>>, BackendError> {
        assert!(self.caches.is_empty() && groups.len() <= MAX_GROUPS, "there are too many layer groups");
        let Shape { max_rows, head_dim, .. } = self.shape;
        for group in groups {
            let angles = Grid::by_row(self.memory.take(Grid::capacity(max_rows, head_dim))?, head_dim);
            self.caches.push(Cache::new(group, &self.shape, angles)?);
        }
        Ok(self.caches.iter().map(|cache| Arc::clone(&cache.arena) as Arc<dyn KvMemory>).collect())
    }

    fn join(&mut self, team: ProcessGroup) -> Result<(), BackendError> {
        assert_eq!(team.split, self.shape.split, "the team is that of another rank");
        self.links = Some(Links::new(team, self.spin)?);
        Ok(())
    }

    fn step(&mut self, batch: &Batch, model: &dyn Fn(&mut dyn Forward), progress: LayersDone, done: StepDone) {
        let scored = (self.path.run)(self, batch, model, progress);
        if scored.is_err() {
            // The other ranks would wait for this one for ever.
            self.links = None;
        }
        self.picked = scored.iter().flatten().map(|scored| scored.id).collect();
        done(scored);
    }
}

fn check_shape(shape: &Shape) -> Result<(), BackendError> {
    let &Shape { hidden, intermediate, heads, kv_heads, head_dim, vocab, max_rows, .. } = shape;
    let needed = if [hidden, intermediate, heads, kv_heads, vocab, max_rows].contains(&0) {
        format!("sizes above zero, but the model has {shape:?}")
    } else if !(MIN_HEAD_DIM..=MAX_HEAD_DIM).contains(&head_dim) || !head_dim.is_multiple_of(2) {
        format!("an even head_dim from {MIN_HEAD_DIM} to {MAX_HEAD_DIM}, but it is {head_dim}")
    } else if !heads.is_multiple_of(kv_heads) {
        format!("KV heads that divide the query heads, but there are {kv_heads} and {heads}")
    } else if vocab >= MAX_VOCAB {
        format!("a vocabulary below {MAX_VOCAB}, but it has {vocab} tokens")
    } else {
        return Ok(());
    };
    Err(BackendError::Unsupported(format!("the CPU back end needs {needed}")))
}
