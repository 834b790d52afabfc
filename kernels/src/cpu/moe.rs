//! A mixture of experts (fused MoE): routing, a grouped GEMM over the rows of each expert, and the weighted sum.
//!
//! A *slot* is one row's use of one expert. Slots are sorted by expert, so that each expert's are consecutive rows.

use std::cell::RefCell;
use std::ops::Range;

use baton_program::{Experts, Op, Program, Route};

use super::buffers::Buffers;
use super::matmul::Gemm;
use super::matrix::Matrix;
use super::memory::{Aligned, BLOCK, BumpAllocator, Grid, SendPtr};
use super::operands::{self, OperandLayout, SPARE_ROWS};
use super::process_group::Collectives;
use super::thread_pool::{Portion, ThreadPool, Workers};
use super::vector::Vector;
use crate::BackendError;
use crate::reference::moe::{add_expert, route};

/// With fewer busy experts than this for each thread, threads share an expert.
const EXPERTS_PER_THREAD: usize = 4;
/// Rows that are worth a task, in routing and in the weighted sum.
const TASK_ROWS: usize = 4;

/// The memory that every mixture of a program works in.
pub struct Workspace {
    logits: SendPtr<f32>,
    /// For all slots, when threads or ranks share an expert.
    inputs: SendPtr<f32>,
    activated: SendPtr<f32>,
    laid_out: SendPtr<f32>,
    results: SendPtr<f32>,
}

thread_local! {
    /// For the slots of one expert that a thread runs by itself. It stays in that thread's cache.
    static OWN: RefCell<[Aligned; 3]> = RefCell::default();
}

impl Workspace {
    pub fn new(program: &Program, max_rows: usize, memory: &mut BumpAllocator) -> Result<Self, BackendError> {
        let (mut logits, mut slots, mut outer, mut inner) = (0, 0, 0, 0);
        for op in &program.ops {
            if let Op::Route(route) = op {
                logits = route.logits().max(logits);
            } else if let Op::Experts(op) = op {
                slots = (max_rows * op.top_k + SPARE_ROWS).max(slots);
                outer = program.width(op.input).max(program.width(op.output)).max(outer);
                inner = op.intermediate.max(inner);
            }
        }
        let mut take = |rows, width| memory.take(Grid::capacity(rows, width));
        Ok(Self {
            logits: take(max_rows.min(slots), logits)?,
            inputs: take(slots, outer)?,
            activated: take(slots, inner)?,
            laid_out: take(slots, inner)?,
            results: take(slots, outer)?,
        })
    }

    /// Where the router's product goes.
    pub fn logits(&self, op: &Route) -> Grid {
        Grid::by_row(self.logits, op.logits())
    }
}

/// Turns the router's logits into `routes`.
///
/// # Safety
/// Both grids must be laid out by row, hold `rows` rows, and be used by nothing else meanwhile.
pub unsafe fn choose(op: &Route, vectors: &[Vec<f32>], logits: Grid, routes: Grid, rows: usize, pool: &mut ThreadPool) {
    pool.run(rows, TASK_ROWS, &|rows| {
        for row in rows {
            // SAFETY: the caller's promise, and only this task has this row.
            unsafe { route(op, vectors, logits.row(row, op.logits()), routes.row(row, Route::width(op.top_k))) };
        }
    });
}

/// One run of [`Op::Experts`].
pub struct Mixture<'a> {
    pub op: &'a Experts,
    pub program: &'a Program,
    pub matrices: &'a [Vec<Matrix>],
    pub vectors: &'a [Vec<f32>],
    pub buffers: &'a Buffers,
    pub workspace: &'a Workspace,
    pub rows: usize,
}

/// A step's slots, sorted by expert.
struct Slots {
    /// Where each expert's start, and where the last one's end.
    starts: Vec<usize>,
    /// Each slot's row, and its expert.
    sorted: Vec<(u32, u32)>,
    /// `[row][choice]`: the slot of each of a row's experts.
    of_choice: Vec<u32>,
}

/// One of this rank's experts that has slots.
struct Busy {
    /// Among this rank's.
    index: usize,
    slots: Range<usize>,
}

/// The step's rows. They are laid out once, as the first busy expert takes them, since most experts are alike.
#[derive(Clone, Copy)]
struct Inputs {
    plain: Grid,
    laid_out: Grid,
    layout: OperandLayout,
}

/// An expert's rows on their way through it, laid out by block.
#[derive(Clone, Copy)]
struct Stages {
    inputs: Grid,
    activated: Grid,
    laid_out: Grid,
}

impl Mixture<'_> {
    /// # Safety
    /// The program must have passed its check, the matrices must be packed for `V`, and nothing else may use the buffers or
    /// the workspace meanwhile.
    pub unsafe fn run<V: Vector>(
        &self,
        pool: &mut ThreadPool,
        mut collectives: Option<&mut Collectives>,
    ) -> Result<(), BackendError> {
        let Self { op, program, workspace, rows, .. } = *self;
        if rows == 0 {
            return Ok(());
        }
        let (slots, own) = (self.sort(), op.split.experts(program.split.position()));
        let busy = own
            .enumerate()
            .map(|(index, expert)| Busy { index, slots: slots.starts[expert]..slots.starts[expert + 1] });
        let busy: Vec<_> = busy.filter(|expert| !expert.slots.is_empty()).collect();
        let (count, hidden) = (slots.sorted.len(), program.width(op.output));
        let plain = self.buffers[op.input].grid(rows);
        let mut input = Inputs { plain, laid_out: plain, layout: OperandLayout::Plain };
        if let Some(matrix) = busy.first().map(|first| self.matrix(first, 0)) {
            // SAFETY: the caller's promise.
            let laid_out =
                unsafe { operands::as_needed::<V>(plain, self.buffers.laid_out.grid(rows), rows, matrix, pool) };
            input = Inputs { plain, laid_out, layout: matrix.operands };
        }
        let mut gather = |grid: Grid, width: usize, pool: &mut ThreadPool| {
            let shard = |position: usize, slot: usize| {
                let is_owner = op.split.experts(position).contains(&(slots.sorted[slot].1 as usize));
                if is_owner { op.split.outputs(position, width) } else { 0..0 }
            };
            // SAFETY: the caller's promise, and each slot's columns have one owner.
            unsafe {
                collectives.as_mut().expect("a rank has joined its stage").all_gather(grid, count, width, &shard, pool)
            }
        };

        let threads = pool.threads();
        let is_even = busy.len() >= EXPERTS_PER_THREAD * threads || busy.len().is_multiple_of(threads);
        if is_even && op.split.ranks_per_expert() == 1 {
            pool.run(busy.len(), 1, &|indices| {
                for expert in &busy[indices] {
                    // SAFETY: the caller's promise, and only this task has this expert's slots.
                    unsafe { self.alone::<V>(expert, &slots, input) };
                }
            });
        } else {
            let [inputs, activated, laid_out] =
                [workspace.inputs, workspace.activated, workspace.laid_out].map(|base| Grid::by_block(base, count));
            let each = |pieces: usize, pool: &mut ThreadPool, stage: &(dyn Fn(&Busy, Stages, &mut Portion) + Sync)| {
                pool.run(busy.len() * pieces, 1, &|items| {
                    for item in items {
                        let expert = &busy[item / pieces];
                        let [inputs, activated, laid_out] =
                            [inputs, activated, laid_out].map(|grid| grid.below(expert.slots.start));
                        stage(
                            expert,
                            Stages { inputs, activated, laid_out },
                            &mut Portion { index: item % pieces, count: pieces },
                        );
                    }
                });
            };
            let pieces = (EXPERTS_PER_THREAD * threads).div_ceil(busy.len().max(1));
            // SAFETY: the caller's promise. Within a stage, the portions of an expert write different parts of its slots.
            unsafe {
                each(1, pool, &|expert, stages, _| self.copy_inputs::<V>(expert, &slots, input, stages));
                each(pieces, pool, &|expert, stages, portion| self.gate_up::<V>(expert, stages, portion));
                if op.split.ranks_per_expert() > 1 {
                    gather(activated, op.intermediate, pool)?;
                }
                each(1, pool, &|expert, stages, portion| self.lay_out::<V>(expert, stages, portion));
                each(pieces, pool, &|expert, stages, portion| self.down::<V>(expert, stages, portion));
            }
        }
        if op.split.is_expert_parallel() {
            gather(self.results(), hidden, pool)?;
        }
        // SAFETY: the caller's promise.
        unsafe { self.mix::<V>(&slots, pool) };
        Ok(())
    }

    fn matrix(&self, expert: &Busy, which: usize) -> &Matrix {
        &self.matrices[self.op.matrices[expert.index][which].0][0]
    }

    fn results(&self) -> Grid {
        Grid::by_row(self.workspace.results, self.program.width(self.op.output))
    }

    fn routes(&self, row: usize) -> &[f32] {
        // SAFETY: the buffer has the row, and nothing writes it during this operation.
        unsafe {
            std::slice::from_raw_parts(self.buffers[self.op.routes].grid(self.rows).at(row, 0), 2 * self.op.top_k + 1)
        }
    }

    /// A counting sort. An expert that does not exist would panic here.
    fn sort(&self) -> Slots {
        let top_k = self.op.top_k;
        let choices =
            (0..self.rows).flat_map(|row| self.routes(row)[..top_k].iter().map(move |&expert| (row, expert as usize)));
        let mut starts = vec![0; self.op.split.all_experts() + 1];
        choices.clone().for_each(|(_, expert)| starts[expert + 1] += 1);
        (1..starts.len()).for_each(|expert| starts[expert] += starts[expert - 1]);
        let (mut next, mut sorted) = (starts.clone(), vec![(0, 0); self.rows * top_k]);
        let place = |(row, expert): (usize, usize)| {
            sorted[next[expert]] = (row as u32, expert as u32);
            next[expert] += 1;
            next[expert] as u32 - 1
        };
        let of_choice = choices.map(place).collect();
        Slots { starts, sorted, of_choice }
    }

    /// Runs all of one expert on the calling thread.
    unsafe fn alone<V: Vector>(&self, expert: &Busy, slots: &Slots, input: Inputs) {
        let (rows, inner) = (expert.slots.len(), self.op.intermediate);
        OWN.with_borrow_mut(|[inputs, activated, laid_out]| {
            let grid = |memory: &mut Aligned, width: usize| {
                Grid::by_block(SendPtr(memory.take(Grid::capacity(rows + SPARE_ROWS, width)).as_mut_ptr()), rows)
            };
            let inputs = grid(inputs, self.matrix(expert, 0).inputs);
            let stages = Stages { inputs, activated: grid(activated, inner), laid_out: grid(laid_out, inner) };
            let whole = &mut Portion { index: 0, count: 1 };
            // SAFETY: the caller's promise, and the stages are this thread's.
            unsafe {
                self.copy_inputs::<V>(expert, slots, input, stages);
                self.gate_up::<V>(expert, stages, whole);
                self.lay_out::<V>(expert, stages, whole);
                self.down::<V>(expert, stages, whole);
            }
        });
    }

    unsafe fn copy_inputs<V: Vector>(&self, expert: &Busy, slots: &Slots, input: Inputs, stages: Stages) {
        let (matrix, alone) = (self.matrix(expert, 0), &mut Portion { index: 0, count: 1 });
        let input = match matrix.operands {
            layout if layout == input.layout => input.laid_out,
            OperandLayout::Plain => input.plain,
            _ => {
                for (to, &(from, _)) in slots.sorted[expert.slots.clone()].iter().enumerate() {
                    let (from, to) = (input.plain.below(from as usize), stages.inputs.below(to));
                    // SAFETY: the caller's promise.
                    unsafe { operands::as_needed::<V>(from, to, 1, matrix, alone) };
                }
                return;
            }
        };
        V::compiled(
            #[inline(always)]
            || {
                for column in (0..matrix.blocks()).map(|block| block * BLOCK) {
                    for (to, &(from, _)) in slots.sorted[expert.slots.clone()].iter().enumerate() {
                        // SAFETY: the caller's promise.
                        unsafe {
                            stages
                                .inputs
                                .at(to, column)
                                .copy_from_nonoverlapping(input.at(from as usize, column), BLOCK)
                        };
                    }
                }
            },
        );
    }

    unsafe fn gate_up<V: Vector>(&self, expert: &Busy, stages: Stages, workers: &mut dyn Workers) {
        let (matrix, own) =
            (*self.matrix(expert, 0), self.op.split.outputs(self.program.split.position(), self.op.intermediate));
        let biases = self
            .op
            .biases
            .map(|[gate_up, _]| &self.vectors[gate_up.0][2 * own.len() * expert.index..][..2 * own.len()]);
        // A panel's biases are read whole, so each half is padded.
        let padded =
            biases.map(|biases| [0, 1].map(|half| [&biases[half * own.len()..][..own.len()], &[0.0; BLOCK]].concat()));
        let bias = padded.as_ref().map(|halves| halves.each_ref().map(|half| SendPtr(half.as_ptr().cast_mut())));
        let (input, output, rows) = (stages.inputs, stages.activated.starting_at(own.start), expert.slots.len());
        // SAFETY: the caller's promise.
        unsafe {
            Gemm { input, matrix, output, rows, activation: Some(self.op.activation), bias, updates: None }
                .run::<V>(workers)
        };
    }

    unsafe fn lay_out<V: Vector>(&self, expert: &Busy, stages: Stages, workers: &mut dyn Workers) {
        // SAFETY: the caller's promise.
        unsafe {
            operands::as_needed::<V>(
                stages.activated,
                stages.laid_out,
                expert.slots.len(),
                self.matrix(expert, 1),
                workers,
            )
        };
    }

    unsafe fn down<V: Vector>(&self, expert: &Busy, stages: Stages, workers: &mut dyn Workers) {
        let (matrix, hidden) = (*self.matrix(expert, 1), self.program.width(self.op.output));
        let input = if matrix.operands == OperandLayout::Plain { stages.activated } else { stages.laid_out };
        let own = self.op.split.outputs(self.program.split.position(), hidden);
        let (output, rows) = (self.results().below(expert.slots.start).starting_at(own.start), expert.slots.len());
        // SAFETY: the caller's promise.
        unsafe { Gemm { input, matrix, output, rows, activation: None, bias: None, updates: None }.run::<V>(workers) };
    }

    /// Makes this rank's columns of the output.
    unsafe fn mix<V: Vector>(&self, slots: &Slots, pool: &mut ThreadPool) {
        let Self { op, program, buffers, rows, .. } = *self;
        let (own, hidden, results) = (program.own_columns(op.output), program.width(op.output), self.results());
        pool.run(rows, TASK_ROWS, &|indices| {
            V::compiled(
                #[inline(always)]
                || {
                    for row in indices {
                        // SAFETY: the caller's promise, and only this task has this row and its slots.
                        let columns = |grid: Grid, row: usize| unsafe { &mut grid.row(row, own.end)[own.start..] };
                        let (mixture, routes) = (columns(buffers[op.output].grid(rows), row), self.routes(row));
                        mixture.fill(0.0);
                        for (choice, &slot) in slots.of_choice[row * op.top_k..][..op.top_k].iter().enumerate() {
                            let first = routes[choice] as usize * hidden + own.start;
                            let bias = op.biases.map(|[_, down]| &self.vectors[down.0][first..]);
                            add_expert(mixture, columns(results, slot as usize), bias, routes[op.top_k + choice]);
                        }
                        if let Some(shared) = op.shared {
                            add_expert(mixture, columns(buffers[shared].grid(rows), row), None, routes[2 * op.top_k]);
                        }
                    }
                },
            );
        });
    }
}
