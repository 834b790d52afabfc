//! What the engine asks of a device.

use std::net::TcpStream;
use std::sync::Arc;

use baton_batch::{AdapterId, Batch, Limits, PoolSize, WeightsId};
use baton_hicache::{KvMemory, PerGroup};
use baton_program::{BufferId, Program, Split};
use baton_request::Scored;

use crate::error::bad_batch;
use crate::{BackendError, Loader, Prepared};

/// A device with one rank's program, weights, buffers and KV arenas.
///
/// Each back end's `new` loads the weights. Then allocate the arenas, join the process group if there is one, and run steps.
pub trait Backend: Send {
    /// Names the arithmetic. Two back ends with the same name give the same bits and lay out K and V alike, so it is
    /// part of every page key and of the hand-off's format. It does not depend on the split.
    fn numerics(&self) -> String;

    /// Says what the back end runs on, for the log.
    fn describe(&self) -> String;

    /// Bytes that the matrices of every installed set of weights take, as the back end has packed them.
    fn weight_bytes(&self) -> usize;

    /// Allocates an arena for each of the program's cache groups, once. `pages` are their sizes, the scratch page included.
    ///
    /// In a page table, [`PageId::SCRATCH`](baton_hicache::PageId::SCRATCH) stands for a page that the group no longer
    /// keeps. No result depends on what it holds, and any number of a step's trailer writes may name it.
    fn allocate_kv(&mut self, pages: &[usize]) -> Result<PerGroup<Arc<dyn KvMemory>>, BackendError>;

    /// Meets the other ranks, which all call this at about the same time. It is called once, and not for a lone rank.
    /// After it, every rank must be given the same batches in the same order. A step that needs a rank that has gone
    /// fails with [`BackendError::Device`].
    fn join(&mut self, ranks: ProcessGroup) -> Result<(), BackendError>;

    /// Does what would otherwise slow the first steps down. It may be called once, when the rank has joined and has its
    /// arenas. All ranks must then call it.
    fn warm_up(&mut self) -> Result<(), BackendError> {
        Ok(())
    }

    /// What prepares further weights and adapters for this back end. It may outlive the back end.
    fn loader(&self) -> Arc<dyn Loader>;

    /// Lets later steps run under `weights`, which this back end's loader made. It fails if `id` is in use.
    ///
    /// This and the next three calls do no slow work, and leave the steps in flight as they are.
    fn install_weights(&mut self, id: WeightsId, weights: Prepared) -> Result<(), BackendError>;

    /// Lets the chunks of later steps have `adapter`, which this back end's loader made. It fails if `id` is in use.
    fn install_adapter(&mut self, id: AdapterId, adapter: Prepared) -> Result<(), BackendError>;

    /// Takes out a set of weights, even the first or the only one. The caller frees it by dropping it, on any thread.
    fn remove_weights(&mut self, id: WeightsId) -> Option<Prepared>;

    /// Takes out an adapter, in the same way.
    fn remove_adapter(&mut self, id: AdapterId) -> Option<Prepared>;

    /// From now on, a step runs only the program's operations that have these indices, in this order. Tests and
    /// benchmarks use it to run one kernel alone.
    fn select_ops(&mut self, indices: &[usize]);

    /// The values of `buffer` once the steps in flight have run. The last of them had `rows` rows, and dropped none.
    fn read(&self, buffer: BufferId, rows: usize) -> Result<Vec<f32>, BackendError>;

    /// Gives the next step `values` as its rows of `buffer`.
    fn write(&mut self, buffer: BufferId, values: &[f32]) -> Result<(), BackendError>;

    /// Plans `batch` on the host and runs the program over it. Steps run in the order of these calls. A back end may
    /// return before the step has run, and call back from another thread.
    ///
    /// A batch that fails [`Batch::validate`], or names weights or an adapter that is not installed, fails its step. In
    /// the last stage, a batch with deferred sampling parameters blocks the call until they have come, once the rest of
    /// the pass is under way.
    fn step(&mut self, batch: &Batch, progress: LayersDone, done: StepDone);
}

/// The sizes that a back end allocates its buffers for, once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    /// The most tokens in a batch.
    pub max_rows: usize,
    /// The most chunks in a batch.
    pub max_chunks: usize,
    /// The most tokens in a sequence.
    pub max_context: usize,
    /// Tokens in a page.
    pub page_tokens: usize,
}

impl Capacity {
    /// Checks that `batch` fits these sizes, `program`, and arenas of so many `pages`. This rank knows `last_sampled`
    /// tokens that the step before sampled.
    pub(crate) fn validate(
        &self,
        batch: &Batch,
        program: &Program,
        pages: impl Iterator<Item = usize>,
        last_sampled: usize,
    ) -> Result<(), BackendError> {
        let (&Self { max_rows, max_context, page_tokens, .. }, vocab) = (self, program.vocab.width());
        let pools = pages.zip(&program.caches);
        let pools = pools.map(|(pages, group)| PoolSize { pages, page_tokens, retention: group.retention }).collect();
        batch.validate(&Limits { max_rows, max_context, vocab, pools, last_sampled }).map_err(bad_batch)
    }
}

/// Blocks until the deferred sampling parameters of `batch` have come, and checks them.
pub(crate) fn wait_for_params(batch: &Batch, program: &Program) -> Result<(), BackendError> {
    batch.wait_for_params(program.vocab.width()).map_err(bad_batch)
}

/// The ranks that run one model together.
#[derive(Debug)]
pub struct ProcessGroup {
    /// This rank's place among the TP and PP ranks. It is the same as the program's.
    pub split: Split,
    /// By rank: a connected, authenticated, blocking stream with nothing unread to every rank but this one. The back end
    /// has them to itself, and may close those that it does not need.
    pub links: Vec<Option<TcpStream>>,
}

/// Called when a step has finished. On every rank of the last stage it gets the same scored token for each logits
/// request, and on other ranks it gets none.
pub type StepDone = Box<dyn FnOnce(Result<Vec<Scored>, BackendError>) + Send>;

/// A step's pages are announced in about this many blocks of layers. More would hide a little more of the transfer, at
/// the price of more and smaller reads.
pub const LAYER_BLOCKS: u32 = 8;

/// Called with ascending layer numbers during a step. The step's trailers are written in every layer below the number,
/// so those tiles can be read. Numbers are those of the whole model, and cover only this rank's layers. A back end may
/// skip layers, the last included.
pub type LayersDone = Box<dyn FnMut(u32) + Send>;
