//! Latent attention (MLA) and its sparse indexer (DSA) on the CPU.
//!
//! A register of scores spans the heads of one token. So all heads share one pass over the keys, a key is read as it lies
//! in its page, and selected keys cost what consecutive ones do.

mod attend;
mod block;
mod heads;
mod index;
mod scores;
mod store;

use baton_program::{BufferId, KeyShape};

use super::Cpu;
use super::memory::{Aligned, Grid};
use super::plan::Plan;
use super::thread_pool::ThreadPool;
use super::weights::Weights;

/// Scratch memory that the threads of a job share.
#[derive(Default)]
pub struct SharedScratch {
    floats: Aligned,
    score_orders: Vec<u32>,
}

/// What the kernels read of the back end and of the step.
///
/// Each kernel is `unsafe`, with the conditions of a pass: the operation is one of the checked program, the plan is that of
/// a valid batch, and nothing else uses the buffers, or the pages that the batch writes.
pub struct Step<'a> {
    program: &'a baton_program::Program,
    buffers: &'a super::buffers::Buffers,
    matrices: &'a [Vec<super::matrix::Matrix>],
    vectors: &'a [Vec<f32>],
    ropes: &'a [super::rope::Rope],
    caches: &'a [super::kv::KvCache],
    plan: &'a Plan<'a>,
}

impl<'a> Step<'a> {
    pub fn new(
        cpu: &'a mut Cpu,
        weights: &'a Weights,
        plan: &'a Plan<'a>,
    ) -> (Self, &'a mut SharedScratch, &'a mut ThreadPool) {
        let (Cpu { program, buffers, ropes, caches, latent_scratch, pool, .. }, Weights { matrices, vectors, .. }) =
            (cpu, weights);
        (Self { program, buffers, matrices, vectors, ropes, caches, plan }, latent_scratch, pool)
    }

    fn rows(&self) -> usize {
        self.plan.rows.len()
    }

    fn grid(&self, buffer: BufferId) -> Grid {
        self.buffers[buffer].grid(self.rows())
    }

    /// A row of a buffer that is laid out by row.
    ///
    /// # Safety
    /// The step must have the row, and nothing may write to it meanwhile.
    #[inline(always)]
    unsafe fn read(&self, buffer: BufferId, row: usize) -> &[f32] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.grid(buffer).at(row, 0), self.buffers[buffer].width) }
    }

    fn shape(&self, group: usize) -> KeyShape {
        self.program.caches[group].key_shape().expect("the program was checked")
    }
}
