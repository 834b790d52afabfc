//! One forward pass: each operation of [`Forward`] hands its buffers to a kernel.
//!
//! The kernels are sound because a [`Plan`] fits the buffers and the arenas, each matrix is checked against the buffers
//! that it joins, and the pass has the back end to itself.

use std::marker::PhantomData;

use baton_batch::{Batch, Pick, Stamp};
use baton_request::Scored;

use super::attention::{self, Attention, Tile};
use super::kv::Layer;
use super::matmul::{Product, streams};
use super::matrix::Matrix;
use super::memory::{Address, BLOCK, Grid, Memory};
use super::norm::Norm;
use super::plan::Plan;
use super::vector::Vector;
use super::{Cpu, sample};
use crate::{BackendError, Forward, GatedId, LayersDone, MatrixId, Projection, Shape, VectorId};

/// Logits are made for as many picks at a time as fit in this.
const LOGITS_BYTES: usize = 12 << 20;

/// A buffer for the most rows. A step's rows are packed at its start, so the rest is never touched.
#[derive(Clone, Copy)]
struct Buffer {
    base: Address<f32>,
    width: usize,
}

impl Buffer {
    fn by_row(self) -> Grid {
        Grid::by_row(self.base, self.width)
    }

    fn by_block(self, rows: usize) -> Grid {
        Grid::by_block(self.base, rows)
    }
}

/// The buffers that [`Forward`] names, and those of a slab of picks.
#[derive(Clone, Copy)]
pub struct Buffers {
    residual: Buffer,
    normed: Buffer,
    qkv: Buffer,
    attended: Buffer,
    activated: Buffer,
    delta: Buffer,
    picked: Buffer,
    logits: Buffer,
    slab_rows: usize,
}

impl Buffers {
    pub fn new(shape: &Shape, memory: &mut Memory) -> Result<Self, BackendError> {
        let &Shape { hidden, intermediate, heads, kv_heads, head_dim, vocab, max_rows, .. } = shape;
        let slab_rows = (LOGITS_BYTES / (size_of::<f32>() * vocab.max(hidden))).clamp(1, max_rows);
        let mut buffer = |rows, width| Ok(Buffer { base: memory.take(Grid::capacity(rows, width))?, width });
        Ok(Self {
            residual: buffer(max_rows, hidden)?,
            normed: buffer(max_rows, hidden)?,
            qkv: buffer(max_rows, (heads + 2 * kv_heads) * head_dim)?,
            attended: buffer(max_rows, heads * head_dim)?,
            activated: buffer(max_rows, intermediate)?,
            delta: buffer(max_rows, hidden)?,
            picked: buffer(slab_rows, hidden)?,
            logits: buffer(slab_rows, vocab)?,
            slab_rows,
        })
    }
}

/// Runs `model` over `batch` with `V`, and returns its picks.
pub fn run<V: Vector>(
    cpu: &mut Cpu,
    batch: &Batch,
    model: &dyn Fn(&mut dyn Forward),
    progress: LayersDone,
) -> Result<Vec<Scored>, BackendError> {
    let plan = Plan::new(batch, &cpu.shape, &cpu.caches, &cpu.picked)
        .map_err(|cause| BackendError::Device(format!("a batch cannot be run: {cause}")))?;
    for cache in &cpu.caches {
        // SAFETY: see the module.
        unsafe { cache.prepare_rope(&plan.rows, &mut cpu.pool) };
    }
    let (buffers, stamps) = (cpu.buffers, &batch.stamps);
    let mut pass =
        Pass::<V> { cpu, buffers, plan, stamps, progress, tiles: Vec::new(), scored: Vec::new(), vector: PhantomData };
    model(&mut pass);
    pass.cpu.itinerary.end_pass();
    Ok(pass.scored)
}

struct Pass<'a, V> {
    cpu: &'a mut Cpu,
    buffers: Buffers,
    plan: Plan<'a>,
    stamps: &'a [Stamp],
    progress: LayersDone,
    /// Those of the plan's rows, or none until they are needed.
    tiles: Vec<Tile>,
    scored: Vec<Scored>,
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

    /// A gated product is the input of another, so its output is laid out by block.
    fn multiply(&mut self, rows: usize, input: Buffer, matrix: Matrix, output: Buffer) {
        assert_eq!((matrix.inputs, matrix.outputs), (input.width, output.width), "a matrix does not suit its buffers");
        let output = if matrix.is_gated { output.by_block(rows) } else { output.by_row() };
        let next = self.cpu.itinerary.visit(matrix);
        self.cpu.pool.prefetch_when_idle(streams(&next, rows));
        if rows > 0 {
            // SAFETY: see the module.
            unsafe { Product { input: input.by_block(rows), matrix, output, rows }.run::<V>(&mut self.cpu.pool) };
        }
    }

    fn pick_slab(&mut self, picks: &[(usize, &Pick)], head: Matrix) {
        let Buffers { normed, picked, logits, .. } = self.buffers;
        let (from, to) = (normed.by_block(self.rows()), picked.by_block(picks.len()));
        for (index, &(row, _)) in picks.iter().enumerate() {
            for column in (0..normed.width).step_by(BLOCK) {
                // SAFETY: see the module.
                unsafe { to.at(index, column).copy_from_nonoverlapping(from.at(row, column), BLOCK) };
            }
        }
        self.multiply(picks.len(), picked, head, logits);
        let first = self.scored.len();
        self.scored.resize(first + picks.len(), Scored { id: 0, logprob: None, top: Vec::new() });
        let (scored, rows) = (Address(self.scored[first..].as_mut_ptr()), &self.plan.rows);
        self.cpu.pool.run(picks.len(), 1, &|indices| {
            for index in indices {
                let (row, pick) = picks[index];
                // SAFETY: only this task has this row of the logits, and this pick's result.
                let (logits, scored) = unsafe { (logits.by_row().row(index, logits.width), &mut *scored.at(index)) };
                *scored = sample::pick::<V>(logits, pick, rows[row].position);
            }
        });
    }
}

impl<V: Vector> Forward for Pass<'_, V> {
    fn embed(&mut self, table: MatrixId) {
        let (table, residual, tokens) = (self.cpu.matrices[table.0], self.buffers.residual, &self.plan.tokens);
        self.cpu.pool.run(tokens.len(), 2, &|rows| {
            for row in rows {
                // SAFETY: only this task has this row.
                let values = unsafe { residual.by_row().row(row, residual.width.next_multiple_of(BLOCK)) };
                let (values, padding) = values.split_at_mut(residual.width);
                table.read_output(tokens[row] as usize, values);
                padding.fill(0.0);
            }
        });
    }

    fn norm(&mut self, weight: VectorId) {
        self.normalize(weight, None);
    }

    fn add_and_norm(&mut self, weight: VectorId) {
        self.normalize(weight, Some(self.buffers.delta.by_row()));
    }

    fn linear(&mut self, projection: Projection, matrix: MatrixId) {
        let Buffers { normed, qkv, attended, activated, delta, .. } = self.buffers;
        let (input, output) = match projection {
            Projection::Qkv => (normed, qkv),
            Projection::AttentionOutput => (attended, delta),
            Projection::Down => (activated, delta),
        };
        self.multiply(self.rows(), input, self.cpu.matrices[matrix.0], output);
    }

    fn gated_linear(&mut self, matrices: GatedId) {
        self.multiply(self.rows(), self.buffers.normed, self.cpu.matrices[matrices.0], self.buffers.activated);
    }

    fn rope_and_store(&mut self, number: u32) {
        let ((group, layer), Plan { rows, pages, .. }) = (self.layer(number), &self.plan);
        let Cpu { shape, pool, .. } = &mut *self.cpu;
        // SAFETY: see the module. A batch has the pages that it writes to itself.
        unsafe {
            layer.rope_and_store::<V>(self.buffers.qkv.by_row(), shape.heads, rows, &pages[group], pool);
            layer.stamp(self.stamps, group, pool);
        }
        (self.progress)(number + 1);
    }

    fn attend(&mut self, layer: u32) {
        let ((group, layer), Plan { rows, pages, .. }) = (self.layer(layer), &self.plan);
        let Cpu { shape, pool, partials, .. } = &mut *self.cpu;
        let (group_size, scale) = (shape.heads / shape.kv_heads, shape.attention_scale);
        if self.tiles.is_empty() {
            self.tiles = attention::tiles::<V>(rows, shape.kv_heads, group_size);
        }
        let (qkv, attended) = (self.buffers.qkv.by_row(), self.buffers.attended.by_block(rows.len()));
        let attention =
            Attention { layer, rows, tiles: &self.tiles, pages: &pages[group], qkv, attended, group_size, scale };
        // SAFETY: see the module.
        unsafe { attention.run::<V>(partials, pool) };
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

    fn pick(&mut self, head: MatrixId) {
        let picks = std::mem::take(&mut self.plan.picks);
        for slab in picks.chunks(self.buffers.slab_rows) {
            self.pick_slab(slab, self.cpu.matrices[head.0]);
        }
    }
}
