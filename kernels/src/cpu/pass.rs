//! One forward pass: each operation of [`Forward`] hands its buffers to a kernel.
//!
//! The kernels are sound because a valid batch fits the buffers and the arenas and writes distinct pages, each matrix is
//! checked against the buffers that it joins, and the pass has the back end to itself.

use std::marker::PhantomData;
use std::ops::Range;

use baton_batch::{Batch, LogitsRequest, TrailerWrite};
use baton_request::Scored;

use super::attention::{self, Attention, Tile};
use super::buffers::{Buffer, Buffers};
use super::kv::Layer;
use super::matmul::Product;
use super::matrix::Matrix;
use super::memory::{Address, BLOCK, Grid};
use super::norm::{self, Norm};
use super::plan::Plan;
use super::pool::Pool;
use super::vector::Vector;
use super::{Cpu, pairs, sample};
use crate::{BackendError, Forward, GatedId, LayersDone, MatrixId, Projection, Shape, Shard, VectorId};

/// Values that are worth a task, in an operation that does little with each.
const TASK_VALUES: usize = 4096;

/// Runs `model` over `batch` with `V`, and returns its picks.
pub fn run<V: Vector>(
    cpu: &mut Cpu,
    batch: &Batch,
    model: &dyn Fn(&mut dyn Forward),
    progress: LayersDone,
) -> Result<Vec<Scored>, BackendError> {
    if cpu.shape.split.ranks() > 1 && cpu.links.is_none() {
        return Err(BackendError::Device("this rank is not linked to the others".to_owned()));
    }
    cpu.shape.validate(batch, cpu.caches.iter().map(|cache| &cache.group), cpu.picked.len())?;
    let plan = Plan::new(batch, cpu.caches.len(), &cpu.picked);
    for cache in cpu.caches.iter().filter(|cache| !cache.group.layout.layers.is_empty()) {
        // SAFETY: see the module.
        unsafe { cache.prepare_rope(&plan.rows, &mut cpu.pool) };
    }
    let (buffers, trailer_writes) = (cpu.buffers, &batch.trailer_writes);
    let (tiles, scored, failure, vector) = Default::default();
    let mut pass = Pass::<V> { cpu, buffers, batch, plan, trailer_writes, progress, tiles, scored, failure, vector };
    model(&mut pass);
    pass.cpu.itinerary.end_pass();
    pass.failure.map_or(Ok(pass.scored), Err)
}

struct Pass<'a, V> {
    cpu: &'a mut Cpu,
    buffers: Buffers,
    batch: &'a Batch,
    plan: Plan<'a>,
    trailer_writes: &'a [TrailerWrite],
    progress: LayersDone,
    /// Those of the plan's rows, or none until they are needed.
    tiles: Vec<Tile>,
    scored: Vec<Scored>,
    failure: Option<BackendError>,
    vector: PhantomData<V>,
}

impl<V: Vector> Pass<'_, V> {
    fn rows(&self) -> usize {
        self.plan.rows.len()
    }

    /// The group that has the model's layer `layer`, and its tiles.
    fn layer(&self, layer: u32) -> (usize, Layer) {
        let mut found =
            self.cpu.caches.iter().enumerate().filter_map(|(group, cache)| Some((group, cache.layer(layer)?)));
        found.next().unwrap_or_else(|| panic!("layer {layer} is in no group"))
    }

    fn normalize(&mut self, weight: VectorId, delta: Option<Grid>) {
        let (Buffers { residual, normed, .. }, rows) = (self.buffers, self.rows());
        let Cpu { shape, vectors, pool, .. } = &mut *self.cpu;
        let (weight, hidden, epsilon) = (&vectors[weight.0], shape.hidden, shape.norm_epsilon);
        assert_eq!(weight.len(), hidden.next_multiple_of(BLOCK), "a norm's weights do not suit the residual");
        let norm = Norm { residual: residual.by_row(), delta, normed: normed.by_block(rows), weight, hidden, epsilon };
        // SAFETY: see the module.
        unsafe { norm.run::<V>(rows, pool) };
    }

    /// Calls `task` on each row of `buffer`, which is laid out by row. `task` must be `#[inline(always)]`.
    fn each_row(buffer: Buffer, rows: usize, pool: &mut Pool, task: impl Fn(&mut [f32]) + Sync) {
        pool.run(rows, TASK_VALUES / buffer.width, &|rows| {
            V::compiled(
                #[inline(always)]
                || {
                    for row in rows {
                        // SAFETY: see the module. Only this task has this row.
                        task(unsafe { buffer.by_row().row(row, buffer.width) });
                    }
                },
            );
        });
    }

    /// Makes `columns` of `output`. A gated product is the input of another, so its output is laid out by block.
    fn multiply(&mut self, rows: usize, input: Buffer, matrix: Matrix, output: Buffer, columns: Range<usize>) -> Grid {
        assert_eq!((matrix.inputs, matrix.outputs), (input.width, columns.len()), "a matrix does not suit its buffers");
        let whole = if matrix.is_gated { output.by_block(rows) } else { output.by_row() };
        let next = self.cpu.itinerary.visit(matrix);
        self.cpu.pool.prefetch_when_idle(next.streams());
        if rows > 0 {
            let (input, output) = (input.by_block(rows), whole.starting_at(columns.start));
            let (activation, pool) = (self.cpu.shape.activation, &mut self.cpu.pool);
            // SAFETY: see the module.
            unsafe {
                let input = pairs::as_needed::<V>(input, self.buffers.pairs.by_block(rows), rows, &matrix, pool);
                Product { input, matrix, output, rows, activation }.run::<V>(pool);
            }
        }
        whole
    }

    /// Makes all of `output`, of which each rank computes the columns `part`.
    fn multiply_together(
        &mut self,
        rows: usize,
        input: Buffer,
        matrix: Matrix,
        output: Buffer,
        part: fn(&Shard) -> Range<usize>,
    ) {
        let grid = self.multiply(rows, input, matrix, output, part(self.cpu.shard()));
        self.gather(grid, rows, output.width, |shard, _| part(shard));
    }

    /// Completes `grid`, in each row of which each rank has the columns `part(shard, row)`.
    fn gather(&mut self, grid: Grid, rows: usize, width: usize, part: impl Fn(&Shard, usize) -> Range<usize> + Sync) {
        let Cpu { shards, links: Some(links), pool, .. } = &mut *self.cpu else { return };
        if shards.len() > 1 {
            // SAFETY: see the module.
            let result = unsafe {
                (0..rows).for_each(|row| grid.pad(row, width));
                links.gather(grid, rows, &|position, row| part(&shards[position], row), pool)
            };
            self.stop_unless(result);
        }
    }

    /// After a failure the rest of the pass has no rows, and so no page is stamped or announced with wrong values in it.
    fn stop_unless(&mut self, result: Result<(), BackendError>) {
        if let Err(error) = result {
            (self.failure, self.cpu.links) = (Some(error), None);
            self.trailer_writes = &[];
            self.progress = Box::new(|_| ());
            self.plan.logits_requests.clear();
            self.keep_picked_rows();
        }
    }

    fn pick_slab(&mut self, logits_requests: &[(usize, &LogitsRequest)], head: Matrix) {
        let Buffers { normed, picked, logits, .. } = self.buffers;
        let (from, to) = (normed.by_block(self.rows()), picked.by_block(logits_requests.len()));
        for (index, &(row, _)) in logits_requests.iter().enumerate() {
            for column in (0..normed.width).step_by(BLOCK) {
                // SAFETY: see the module.
                unsafe { to.at(index, column).copy_from_nonoverlapping(from.at(row, column), BLOCK) };
            }
        }
        self.multiply_together(logits_requests.len(), picked, head, logits, |shard| shard.vocab.clone());
        if self.failure.is_some() {
            return;
        }
        let first = self.scored.len();
        self.scored.resize(first + logits_requests.len(), Scored { id: 0, logprob: None, top: Vec::new() });
        let (scored, rows) = (Address(self.scored[first..].as_mut_ptr()), &self.plan.rows);
        self.cpu.pool.run(logits_requests.len(), 1, &|indices| {
            for index in indices {
                let (row, pick) = logits_requests[index];
                // SAFETY: only this task has this row of the logits, and this pick's result.
                let (logits, scored) = unsafe { (logits.by_row().row(index, logits.width), &mut *scored.at(index)) };
                *scored = sample::pick::<V>(logits, pick, rows[row].position);
            }
        });
    }
}

impl<V: Vector> Forward for Pass<'_, V> {
    fn embed(&mut self, table: MatrixId) {
        let (table, residual, rows) = (self.cpu.matrices[table.0], self.buffers.residual, self.rows());
        let (tokens, own) = (std::mem::take(&mut self.plan.tokens), self.cpu.shard().vocab.clone());
        let scale = self.cpu.shape.embedding_scale;
        self.cpu.pool.run(rows, 2, &|rows| {
            for row in rows.filter(|&row| own.contains(&(tokens[row] as usize))) {
                // SAFETY: only this task has this row.
                let values = unsafe { residual.by_row().row(row, residual.width.next_multiple_of(BLOCK)) };
                let (values, padding) = values.split_at_mut(residual.width);
                table.read_output(tokens[row] as usize - own.start, values);
                values.iter_mut().for_each(|value| *value *= scale);
                padding.fill(0.0);
            }
        });
        self.gather(residual.by_row(), rows, residual.width, |shard, row| {
            0..if shard.vocab.contains(&(tokens[row] as usize)) { residual.width } else { 0 }
        });
    }

    fn receive(&mut self) {
        let (residual, rows) = (self.buffers.residual, self.rows());
        let links = self.cpu.links.as_mut().expect("a later stage has links");
        let result = links.receive(rows * residual.width).map(|values| {
            for (row, values) in values.chunks_exact(residual.width).enumerate() {
                // SAFETY: see the module.
                unsafe {
                    residual.by_row().write(row, 0, values);
                    residual.by_row().pad(row, residual.width);
                }
            }
        });
        self.stop_unless(result);
    }

    fn norm(&mut self, weight: VectorId) {
        self.normalize(weight, None);
    }

    fn add_and_norm(&mut self, weight: VectorId) {
        self.normalize(weight, Some(self.buffers.delta.by_row()));
    }

    fn norm_delta(&mut self, weight: VectorId) {
        let (rows, Cpu { shape, vectors, pool, .. }) = (self.rows(), &mut *self.cpu);
        let (weight, epsilon) = (&vectors[weight.0], shape.norm_epsilon);
        Self::each_row(
            self.buffers.delta,
            rows,
            pool,
            #[inline(always)]
            |row| norm::in_place::<V>(row, weight, epsilon),
        );
    }

    fn linear(&mut self, projection: Projection, matrix: MatrixId) {
        let Buffers { normed, qkv, attended, activated, delta, .. } = self.buffers;
        let (rows, matrix) = (self.rows(), self.cpu.matrices[matrix.0]);
        let hidden = |shard: &Shard| shard.hidden.clone();
        match projection {
            Projection::Qkv => _ = self.multiply(rows, normed, matrix, qkv, 0..qkv.width),
            Projection::AttentionOutput => self.multiply_together(rows, attended, matrix, delta, hidden),
            Projection::Down => self.multiply_together(rows, activated, matrix, delta, hidden),
        }
    }

    fn gated_linear(&mut self, matrices: GatedId) {
        let (Buffers { normed, activated, .. }, matrix) = (self.buffers, self.cpu.matrices[matrices.0]);
        self.multiply_together(self.rows(), normed, matrix, activated, |shard| shard.intermediate.clone());
    }

    fn add_bias(&mut self, bias: VectorId) {
        let (rows, Cpu { vectors, pool, .. }) = (self.rows(), &mut *self.cpu);
        let bias = &vectors[bias.0][..self.buffers.qkv.width];
        Self::each_row(
            self.buffers.qkv,
            rows,
            pool,
            #[inline(always)]
            |row| row.iter_mut().zip(bias).for_each(|(x, bias)| *x += bias),
        );
    }

    fn norm_heads(&mut self, query: VectorId, key: VectorId) {
        let (rows, Shard { heads, kv_heads, .. }) = (self.rows(), self.cpu.shard().clone());
        let Cpu { shape, vectors, pool, .. } = &mut *self.cpu;
        let (&mut Shape { head_dim, norm_epsilon, .. }, query, key) = (shape, &vectors[query.0], &vectors[key.0]);
        Self::each_row(
            self.buffers.qkv,
            rows,
            pool,
            #[inline(always)]
            |row| {
                for (index, head) in row.chunks_exact_mut(head_dim).take(heads.len() + kv_heads.len()).enumerate() {
                    norm::in_place::<V>(head, if index < heads.len() { query } else { key }, norm_epsilon);
                }
            },
        );
    }

    fn rope_and_store(&mut self, number: u32) {
        let ((group, layer), Plan { rows, pages, .. }) = (self.layer(number), &self.plan);
        let (heads, pool) = (self.cpu.shard().heads.len(), &mut self.cpu.pool);
        // SAFETY: see the module. A batch has the pages that it writes to itself.
        unsafe {
            layer.rope_and_store::<V>(self.buffers.qkv.by_row(), heads, rows, &pages[group], pool);
            layer.stamp(self.trailer_writes, group, pool);
        }
        (self.progress)(number + 1);
    }

    fn attend(&mut self, layer: u32) {
        let ((group, layer), Plan { rows, pages, .. }) = (self.layer(layer), &self.plan);
        let own = self.cpu.shard().heads.clone();
        let Cpu { shape, pool, partials, .. } = &mut *self.cpu;
        let (group_size, scale, head_dim) = (own.len() / layer.heads, shape.attention_scale, shape.head_dim);
        if self.tiles.is_empty() {
            self.tiles = attention::tiles::<V>(rows, &layer, group_size, pool.threads());
        }
        let (qkv, attended) = (self.buffers.qkv.by_row(), self.buffers.attended.by_block(rows.len()));
        let (tiles, pages, first_column) = (&self.tiles, &pages[group], own.start * head_dim);
        let attention = Attention { layer, rows, tiles, pages, qkv, attended, first_column, group_size, scale };
        // SAFETY: see the module.
        unsafe { attention.run::<V>(partials, pool) };
        let columns = |shard: &Shard, _| shard.heads.start * head_dim..shard.heads.end * head_dim;
        self.gather(attended, self.rows(), self.buffers.attended.width, columns);
    }

    fn keep_picked_rows(&mut self) {
        self.tiles.clear();
        for (to, from) in self.plan.keep_picked_rows().into_iter().enumerate().filter(|(to, from)| to != from) {
            for grid in [self.buffers.residual.by_row(), self.buffers.qkv.by_row()] {
                // SAFETY: see the module.
                unsafe { grid.at(to, 0).copy_from_nonoverlapping(grid.at(from, 0), grid.row_stride) };
            }
        }
    }

    fn add_and_send(&mut self) {
        let (Buffers { residual, delta, .. }, rows) = (self.buffers, self.rows());
        let Some(links) = &mut self.cpu.links else { return };
        let mut sums = Vec::with_capacity(rows * residual.width);
        for row in 0..rows {
            // SAFETY: see the module.
            let [residual, delta] = [residual, delta].map(|buffer| unsafe { buffer.by_row().row(row, buffer.width) });
            sums.extend(residual.iter().zip(&*delta).map(|(x, delta)| x + delta));
        }
        let result = links.send(sums);
        self.stop_unless(result);
    }

    fn pick(&mut self, head: MatrixId) {
        self.stop_unless(self.cpu.shape.wait_for_params(self.batch));
        let logits_requests = std::mem::take(&mut self.plan.logits_requests);
        for slab in logits_requests.chunks(self.buffers.slab_rows) {
            if self.failure.is_none() {
                self.pick_slab(slab, self.cpu.matrices[head.0]);
            }
        }
    }
}
