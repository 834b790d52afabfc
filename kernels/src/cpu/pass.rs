//! One forward pass: each operation of the program hands its buffers to a kernel.
//!
//! The kernels are sound because the program has passed its check, a valid batch fits the buffers and the arenas and
//! writes distinct pages, and the pass has the back end to itself.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use baton_batch::{Batch, LogitsRequest};
use baton_hicache::{KvMemory, PerGroup};
use baton_program::{Activation, BufferId, Experts, MatrixId, Op, Program, Route, RouteStore, VectorId};
use baton_request::Scored;

use super::attention::{self, Attention, Tile};
use super::buffers::Buffers;
use super::delta_rule::Recurrence;
use super::kv::Preparation;
use super::lora::{AdaptedRows, Operands, PackedAdapter};
use super::matmul::Gemm;
use super::memory::{BLOCK, Grid, SendPtr};
use super::norm::{AddNorm, Delta, Norm, NormColumns};
use super::operands::OperandLayout;
use super::plan::Plan;
use super::vector::Vector;
use super::weights::Weights;
use super::{Cpu, gate, latent, moe, operands, sample, streams};
use crate::backend::wait_for_params;
use crate::{BackendError, LayersDone};

/// Runs the back end's operations over `batch` with `V`, and returns a scored token for each logits request.
pub fn run<V: Vector>(cpu: &mut Cpu, batch: &Batch, mut progress: LayersDone) -> Result<Vec<Scored>, BackendError> {
    if cpu.program.split.ranks() > 1 && cpu.collectives.is_none() {
        return Err(BackendError::Device("this rank is not linked to the others".to_owned()));
    }
    let pages = cpu.caches.iter().map(|cache| cache.arena.pages());
    cpu.capacity.validate(batch, &cpu.program, pages, cpu.sampled.len())?;
    let weights = &Arc::clone(cpu.weights.get(batch.weights)?);
    let adapters: Vec<_> = cpu.adapters.of_chunks(batch)?.into_iter().map(Option::<&_>::cloned).collect();
    let plan = Plan::new(batch, cpu.caches.len(), &cpu.sampled);
    cpu.caches.iter().zip(&plan.pages).for_each(|(cache, tables)| cache.prepare(&plan.rows, tables));
    for rope in &cpu.ropes {
        // SAFETY: see the module.
        unsafe { rope.prepare(&plan.rows, &mut cpu.pool) };
    }
    let (ops, tiles) = (Arc::clone(&cpu.ops), cpu.caches.iter().map(|_| Vec::new()).collect());
    let (adapted, scored) = (AdaptedRows::new(&plan.rows, &adapters), Vec::new());
    let mut pass = Pass::<V> { cpu, weights, adapters, adapted, batch, plan, tiles, scored, vector: PhantomData };
    for op in ops.iter() {
        // After a failure nothing more runs, so no page gets its trailer or is announced with wrong values in it.
        pass.run(op)?;
        if let Some(layer) = pass.cpu.program.layer_finished_by(op) {
            progress(layer + 1);
        }
    }
    Ok(pass.scored)
}

struct Pass<'a, V> {
    cpu: &'a mut Cpu,
    weights: &'a Weights,
    /// The adapter of each chunk.
    adapters: Vec<Option<Arc<PackedAdapter>>>,
    adapted: AdaptedRows,
    batch: &'a Batch,
    plan: Plan<'a>,
    /// For each cache group, attention's tiles of the plan's rows. They are made when they are first needed.
    tiles: PerGroup<Vec<Tile>>,
    scored: Vec<Scored>,
    vector: PhantomData<V>,
}

impl<V: Vector> Pass<'_, V> {
    fn run(&mut self, op: &Op) -> Result<(), BackendError> {
        let (rows, Cpu { program, buffers, ropes, caches, pool, .. }) = (self.plan.rows.len(), &mut *self.cpu);
        let vectors = &self.weights.vectors;
        let grid = |buffer: BufferId| buffers[buffer].grid(rows);
        let weighted = |norm: baton_program::Norm| Norm { weight: &vectors[norm.weight.0], epsilon: norm.epsilon };
        match *op {
            Op::Embed { table, scale, output } => self.embed(table, scale, output)?,
            Op::Receive { output } => self.receive(output)?,
            Op::AddNorm { residual, delta, norm, output } => {
                let delta = delta.map(|delta| Delta::new(delta, grid(delta.buffer), vectors));
                let (width, norm, output) = (buffers[residual].width, norm.map(weighted), output.map(grid));
                // SAFETY: see the module.
                unsafe { AddNorm { residual: grid(residual), delta, norm, output, width }.run::<V>(rows, pool) };
            }
            Op::NormColumns { input, ref columns, norm, ref kept, output, at } => {
                let is_operand = program.buffers[output.0].precision == baton_program::Precision::Operand;
                let (input, output, norm) = (grid(input), grid(output), norm.map(weighted));
                let kernel =
                    NormColumns { input, columns: columns.clone(), norm, kept: kept.clone(), output, at, is_operand };
                // SAFETY: see the module.
                unsafe { kernel.run::<V>(rows, pool) };
            }
            Op::Linear { input, matrix, output } => {
                let (input, output) = (grid(input), grid(output).starting_at(program.own_columns(output).start));
                self.multiply(rows, input, matrix, output, None);
            }
            Op::GatedLinear { input, matrix, activation, output } => {
                let (input, output) = (grid(input), grid(output).starting_at(program.own_columns(output).start));
                self.multiply(rows, input, matrix, output, Some(activation));
            }
            Op::Route(ref op) => self.route(op),
            Op::Experts(ref op) => self.experts(op)?,
            Op::RopeStore { qkv, bias, head_norms, value_norm, rope, group, layer } => {
                let (bias, rope) = (bias.map(|bias| &vectors[bias.0][..]), &ropes[rope.0]);
                let preparation =
                    Preparation { bias, head_norms: head_norms.map(|norms| norms.map(weighted)), value_norm, rope };
                let (layer, Plan { rows, pages, .. }) = (caches[group].layer(layer), &self.plan);
                // SAFETY: see the module. A batch has the pages that it writes to itself.
                unsafe {
                    layer.rope_and_store::<V>(grid(qkv), &preparation, rows, &pages[group], pool);
                    layer.write_trailers(&self.batch.trailer_writes, group, pool);
                }
            }
            Op::RopeQueries { queries, norm, rope, group, layer: _ } => {
                let sizes = [rows, buffers[queries].width, program.caches[group].head_dim];
                // SAFETY: see the module.
                unsafe {
                    if std::mem::take(&mut self.plan.have_rows_moved) {
                        ropes.iter().for_each(|rope| rope.prepare(&self.plan.rows, pool));
                    }
                    ropes[rope.0].rotate_queries::<V>(grid(queries), norm.map(weighted), sizes, pool);
                }
            }
            Op::Attend { qkv, group, layer, scale, sinks, output } => {
                self.attend(qkv, group, layer, scale, sinks, output)
            }
            Op::PerLayerInput { gates, projected, norm, embedded, at, output } => {
                let (columns, norm) = (at..at + buffers[gates].width, weighted(norm));
                let [gates, projected, embedded, output] = [gates, projected, embedded, output].map(grid);
                // SAFETY: see the module.
                unsafe {
                    gate::PerLayerInput { gates, projected, norm, embedded, columns, output }.run::<V>(rows, pool)
                };
            }
            // SAFETY: see the module.
            Op::SigmoidGate { gates, output } => unsafe {
                gate::sigmoid_gate::<V>(grid(gates), grid(output), program.own_columns(output), rows, pool);
            },
            Op::LatentStore(ref store) => {
                let (step, _, pool) = latent::Step::new(self.cpu, self.weights, &self.plan);
                // SAFETY: see the module.
                unsafe { step.store::<V>(store, &self.batch.trailer_writes, pool) };
            }
            Op::RotateHeads(_) | Op::HeadLinear(_) | Op::IndexTopK(_) | Op::LatentAttend(_) => {
                let (step, scratch, pool) = latent::Step::new(self.cpu, self.weights, &self.plan);
                // SAFETY: see the module.
                unsafe {
                    match op {
                        Op::RotateHeads(op) => step.rotate_heads::<V>(op, pool),
                        Op::HeadLinear(op) => step.head_linear::<V>(op, pool),
                        Op::IndexTopK(op) => step.select::<V>(op, scratch, pool),
                        Op::LatentAttend(op) => step.attend::<V>(op, scratch, pool),
                        _ => unreachable!("the outer arm has no other"),
                    }
                }
            }
            Op::DeltaRule(ref op) => {
                // SAFETY: see the module. No rows have been dropped, since this stores state.
                unsafe {
                    Recurrence { op, program, vectors, buffers, arena: &caches[op.group].arena }
                        .run::<V>(self.batch, pool)
                };
            }
            // SAFETY: see the module.
            Op::ReadStreams(ref op) => unsafe { streams::read::<V>(op, buffers, vectors, rows, pool) },
            // SAFETY: see the module.
            Op::WriteStreams(ref op) => unsafe { streams::write::<V>(op, buffers, rows, pool) },
            Op::Gather(buffer) => {
                let (grid, width) = (grid(buffer), buffers[buffer].width);
                self.all_gather(grid, rows, width, |program, position, _| {
                    program.buffers[buffer.0].columns.shard(position)
                })?;
            }
            Op::AllReduce(_) => unreachable!("such a program is refused"),
            Op::KeepLogitsRows(ref buffers) => self.keep_logits_rows(buffers),
            Op::Send { input } => self.send(input)?,
            Op::Sample { input, head, soft_cap } => {
                wait_for_params(self.batch, program)?;
                let (requests, slab_rows) = (std::mem::take(&mut self.plan.logits_requests), buffers.slab_rows);
                requests.chunks(slab_rows).try_for_each(|slab| self.sample(slab, input, head, soft_cap))?;
            }
        }
        Ok(())
    }

    fn rows(&self) -> usize {
        self.plan.rows.len()
    }

    /// `output` starts at this rank's first column. A gated matrix has an `activation`.
    fn multiply(&mut self, rows: usize, input: Grid, id: MatrixId, output: Grid, activation: Option<Activation>) {
        let (Cpu { program, successors, buffers, low_ranks, pool, .. }, matrices) =
            (&mut *self.cpu, &self.weights.matrices);
        let (segments, next) = (&matrices[id.0], &matrices[successors[id.0].0][0]);
        let (mut first, mut laid_out, mut low_ranks, mut updates) =
            (0, (OperandLayout::Plain, input), Some(low_ranks), None);
        // A segment's padding lands on the next one's outputs, so they run in order.
        for (index, &matrix) in segments.iter().enumerate().filter(|(_, matrix)| rows > 0 && matrix.outputs > 0) {
            pool.prefetch_when_idle(segments.get(index + 1).unwrap_or(next).streams());
            // SAFETY: see the module. Adapters update only matrices that take all the plan's rows.
            unsafe {
                if laid_out.0 != matrix.operands {
                    let room = buffers.laid_out.grid(rows);
                    laid_out = (matrix.operands, operands::as_needed::<V>(input, room, rows, &matrix, pool));
                }
                // The products with A serve every segment.
                if let Some(workspace) = low_ranks.take() {
                    let are_paired = V::HAS_PAIRS && laid_out.0 == OperandLayout::Neighbours;
                    let input = Operands { grid: if are_paired { laid_out.1 } else { input }, rows, are_paired };
                    updates = self.adapted.reduce::<V>((id, &program.matrices[id.0]), input, workspace, pool);
                }
                let (output, updates) = (output.after(first), updates.as_ref().map(|updates| (updates, first)));
                Gemm { input: laid_out.1, matrix, output, rows, activation, bias: None, updates }.run::<V>(pool);
            }
            first += matrix.outputs;
        }
    }

    /// All-gathers `grid` among the tensor-parallel ranks. In each row, the rank at each position has the columns
    /// `shard(program, position, row)`.
    fn all_gather(
        &mut self,
        grid: Grid,
        rows: usize,
        width: usize,
        shard: impl Fn(&Program, usize, usize) -> Range<usize> + Sync,
    ) -> Result<(), BackendError> {
        let Cpu { program, collectives, pool, .. } = &mut *self.cpu;
        let Some(collectives) = collectives.as_mut().filter(|_| program.split.tp > 1) else { return Ok(()) };
        // SAFETY: see the module.
        unsafe { collectives.all_gather(grid, rows, width, &|position, row| shard(program, position, row), pool) }
    }

    fn route(&mut self, op: &Route) {
        let (rows, logits) = (self.rows(), self.cpu.experts.logits(op));
        let [input, routes] = [op.input, op.output].map(|buffer| self.cpu.buffers[buffer].grid(rows));
        self.multiply(rows, input, op.router, logits, None);
        let Cpu { caches, pool, .. } = &mut *self.cpu;
        // SAFETY: see the module. If the routes are stored, no rows have been dropped.
        unsafe {
            moe::choose(op, &self.weights.vectors, logits, routes, rows, pool);
            if let Some(RouteStore { group, layer }) = op.store {
                let layer = caches[group].layer(layer);
                layer.store_routes(routes, op.top_k, &self.plan.rows, &self.plan.pages[group]);
                layer.write_trailers(&self.batch.trailer_writes, group, pool);
            }
        }
    }

    fn experts(&mut self, op: &Experts) -> Result<(), BackendError> {
        let (rows, Cpu { program, buffers, experts, collectives, pool, .. }) = (self.rows(), &mut *self.cpu);
        let Weights { matrices, vectors, .. } = self.weights;
        let mixture = moe::Mixture { op, program, matrices, vectors, buffers, workspace: experts, rows };
        // SAFETY: see the module.
        unsafe { mixture.run::<V>(pool, collectives.as_mut()) }
    }

    fn embed(&mut self, table: MatrixId, scale: f32, output: BufferId) -> Result<(), BackendError> {
        let (table, output, rows) = (self.weights.matrices[table.0][0], self.cpu.buffers[output], self.rows());
        let (tokens, own) = (self.plan.tokens.clone(), self.cpu.program.own_vocab());
        self.cpu.pool.run(rows, 2, &|indices| {
            for row in indices.filter(|&row| own.contains(&(tokens[row] as usize))) {
                // SAFETY: only this task has this row.
                let values = unsafe { output.grid(rows).row(row, output.width.next_multiple_of(BLOCK)) };
                let (values, padding) = values.split_at_mut(output.width);
                table.read_output(tokens[row] as usize - own.start, values);
                values.iter_mut().for_each(|value| *value *= scale);
                padding.fill(0.0);
            }
        });
        self.all_gather(output.grid(rows), rows, output.width, |program, position, row| {
            0..if program.vocab.shard(position).contains(&(tokens[row] as usize)) { output.width } else { 0 }
        })
    }

    fn receive(&mut self, output: BufferId) -> Result<(), BackendError> {
        let (output, rows) = (self.cpu.buffers[output], self.rows());
        let collectives = self.cpu.collectives.as_mut().expect("a later stage has links");
        let received = collectives.receive(rows * output.width, self.cpu.pool.spins())?;
        for (row, values) in received.chunks_exact(output.width).enumerate() {
            // SAFETY: see the module.
            unsafe {
                output.grid(rows).write(row, 0, values);
                output.grid(rows).pad(row, output.width);
            }
        }
        Ok(())
    }

    fn send(&mut self, input: BufferId) -> Result<(), BackendError> {
        let (input, rows) = (self.cpu.buffers[input], self.rows());
        let mut values = Vec::with_capacity(rows * input.width);
        // SAFETY: see the module.
        (0..rows).for_each(|row| values.extend_from_slice(unsafe { input.grid(rows).row(row, input.width) }));
        self.cpu.collectives.as_mut().expect("an earlier stage has links").send(values)
    }

    fn attend(
        &mut self,
        qkv: BufferId,
        group: usize,
        layer: u32,
        scale: f32,
        sinks: Option<VectorId>,
        output: BufferId,
    ) {
        let (Cpu { program, buffers, caches, pool, partials, .. }, Plan { rows, pages, .. }) =
            (&mut *self.cpu, &self.plan);
        let (layer, group_size) = (caches[group].layer(layer), program.caches[group].group_size());
        if self.tiles[group].is_empty() {
            self.tiles[group] = attention::tiles::<V>(rows, &layer, group_size, pool.threads());
        }
        let (qkv, attended) = (buffers[qkv].grid(rows.len()), buffers[output].grid(rows.len()));
        let (tiles, pages, first_column) = (&self.tiles[group], &pages[group], program.own_columns(output).start);
        let sinks = sinks.map(|sinks| &self.weights.vectors[sinks.0][..]);
        let attention = Attention { layer, rows, tiles, pages, qkv, attended, first_column, group_size, scale, sinks };
        // SAFETY: see the module.
        unsafe { attention.run::<V>(partials, pool) };
    }

    fn keep_logits_rows(&mut self, buffers: &[BufferId]) {
        let rows = self.rows();
        self.tiles.iter_mut().for_each(Vec::clear);
        for (to, from) in self.plan.keep_logits_rows().into_iter().enumerate().filter(|(to, from)| to != from) {
            for grid in buffers.iter().map(|&buffer| self.cpu.buffers[buffer].grid(rows)) {
                // SAFETY: see the module. The program's check has shown that the buffer is laid out by row.
                unsafe { grid.at(to, 0).copy_from_nonoverlapping(grid.at(from, 0), grid.row_stride) };
            }
        }
        self.adapted = AdaptedRows::new(&self.plan.rows, &self.adapters);
    }

    /// Serves one slab of logits requests.
    fn sample(
        &mut self,
        slab: &[(usize, &LogitsRequest)],
        input: BufferId,
        head: MatrixId,
        soft_cap: Option<f32>,
    ) -> Result<(), BackendError> {
        let (&Buffers { head_input, logits, .. }, input) = (&self.cpu.buffers, self.cpu.buffers[input]);
        let (from, to, logits_grid) = (input.grid(self.rows()), head_input.grid(slab.len()), logits.grid(slab.len()));
        for (index, &(row, _)) in slab.iter().enumerate() {
            for column in (0..input.width).step_by(BLOCK) {
                // SAFETY: see the module.
                unsafe { to.at(index, column).copy_from_nonoverlapping(from.at(row, column), BLOCK) };
            }
        }
        self.multiply(slab.len(), to, head, logits_grid.starting_at(self.cpu.program.own_vocab().start), None);
        self.all_gather(logits_grid, slab.len(), logits.width, |program, position, _| program.vocab.shard(position))?;
        let first = self.scored.len();
        self.scored.resize(first + slab.len(), Scored { id: 0, logprob: None, top: Vec::new(), asked: Vec::new() });
        let (scored, rows) = (SendPtr(self.scored[first..].as_mut_ptr()), &self.plan.rows);
        self.cpu.pool.run(slab.len(), 1, &|indices| {
            for index in indices {
                let (row, request) = slab[index];
                // SAFETY: only this task has this row of the logits, and this request's result.
                let (logits, scored) = unsafe { (logits_grid.row(index, logits.width), &mut *scored.at(index)) };
                if let Some(cap) = soft_cap {
                    gate::soft_cap::<V>(logits, cap);
                }
                *scored = sample::sample_and_score::<V>(logits, request, rows[row].position);
            }
        });
        Ok(())
    }
}
