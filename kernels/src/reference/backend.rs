//! Runs a program one row and one value at a time. It defines what each operation computes on a CPU.

mod latent;
mod matrix;

use std::sync::Arc;

use baton_batch::{Batch, Chunk, Input};
use baton_hicache::{HostArena, KvMemory, PerGroup};
use baton_program::{
    Activation, BufferId, Combine, Delta, Experts, Norm, Op, Program, Split, Tensor, VectorId, WeightSource,
};
use baton_request::{Scored, TokenId};

use self::matrix::{Matrix, multiply};
use super::arithmetic::{NUMERICS, attend, gated, gated_sigmoid, inverse_rms, norm, operand, rope, soft_capped};
use super::delta_rule;
use super::kv::{Head, Part};
use super::streams;
use super::{moe, sample};
use crate::backend::wait_for_params;
use crate::{Backend, BackendError, Capacity, LayersDone, ProcessGroup, StepDone};

/// The back end that the others are tested against. It runs a whole model as a lone rank, and is far too slow to serve.
pub struct Reference {
    program: Program,
    capacity: Capacity,
    ops: Vec<Op>,
    matrices: Vec<Matrix>,
    vectors: Vec<Vec<f32>>,
    arenas: Vec<Arc<HostArena>>,
    /// The tokens that the last step gave.
    sampled: Vec<TokenId>,
    /// Each of that step's rows of each buffer.
    last_rows: Vec<Vec<Vec<f32>>>,
    /// The values that buffers start the next step with.
    written: Vec<(BufferId, Vec<f32>)>,
}

/// One token of a step.
struct Row<'a> {
    chunk: &'a Chunk,
    position: usize,
    token: TokenId,
    /// Its row of each of the program's buffers.
    buffers: Vec<Vec<f32>>,
}

impl Reference {
    /// Loads the weights.
    pub fn new(program: Program, weights: &dyn WeightSource, capacity: Capacity) -> Result<Self, BackendError> {
        program.check()?;
        if program.split != Split::WHOLE {
            return Err(BackendError::Unsupported("the reference runs only a lone rank".to_owned()));
        }
        let load = |_: &_, parts: &[Tensor]| Ok::<_, BackendError>(Matrix::new(parts));
        let (matrices, vectors) = (program.load_matrices(weights, load)?, program.load_vectors(weights)?);
        Ok(Self {
            ops: program.ops.clone(),
            program,
            capacity,
            matrices,
            vectors,
            arenas: Vec::new(),
            sampled: Vec::new(),
            last_rows: Vec::new(),
            written: Vec::new(),
        })
    }

    fn run(&mut self, batch: &Batch, mut progress: LayersDone) -> Result<Vec<Scored>, BackendError> {
        let pages = self.arenas.iter().map(|arena| arena.pages());
        self.capacity.validate(batch, &self.program, pages, self.sampled.len())?;
        wait_for_params(batch, &self.program)?;
        let mut rows: Vec<Row<'_>> = batch.chunks.iter().flat_map(|chunk| self.rows(chunk)).collect();
        for (buffer, values) in self.written.drain(..) {
            let values = values.chunks_exact(self.program.width(buffer));
            rows.iter_mut().zip(values).for_each(|(row, values)| row.buffers[buffer.0] = values.to_vec());
        }
        let mut scored = Vec::new();
        for op in &self.ops {
            if let Op::DeltaRule(rule) = op {
                let mut buffers: Vec<_> = rows.iter_mut().map(|row| &mut row.buffers).collect();
                // SAFETY: the batch is valid, and the step has the back end to itself.
                unsafe {
                    delta_rule::run(rule, &self.program, &self.vectors, &self.arenas[rule.group], batch, &mut buffers)
                };
                progress(rule.layer + 1);
                continue;
            }
            scored.extend(rows.iter_mut().filter_map(|row| self.apply(op, row)));
            if let Op::LatentStore(store) = op {
                self.finish_latent_pages(store, batch);
                progress(store.layer + 1);
            }
            if let &Op::RopeStore { group, layer, .. } = op {
                for write in batch.trailer_writes.iter().filter(|write| write.pages[group].is_real()) {
                    self.heads(group, layer).for_each(|head| head.finish(write.pages[group], write));
                }
                progress(layer + 1);
            }
        }
        self.last_rows = rows.into_iter().map(|row| row.buffers).collect();
        Ok(scored)
    }

    fn rows<'a>(&self, chunk: &'a Chunk) -> Vec<Row<'a>> {
        let tokens = match &chunk.input {
            Input::Known(tokens) | Input::Speculative { tokens, .. } => tokens.as_slice(),
            Input::SampledBy { index } => &[self.sampled[*index as usize]],
        };
        let buffers = || self.program.buffers.iter().map(|buffer| vec![0.0; buffer.columns.width()]).collect();
        let row = |(position, &token)| Row { chunk, position, token, buffers: buffers() };
        (chunk.start as usize..).zip(tokens).map(row).collect()
    }

    /// Returns the row's scored token, if the operation gives one.
    fn apply(&self, op: &Op, row: &mut Row<'_>) -> Option<Scored> {
        let Row { chunk, position, token, ref mut buffers } = *row;
        match *op {
            Op::Embed { table, scale, output } => {
                buffers[output.0] = self.matrices[table.0].weights(token as usize).iter().map(|x| x * scale).collect();
            }
            Op::AddNorm { residual, delta, norm, output } => {
                if let Some(Delta { buffer, bias, norm, scale, combine }) = delta {
                    self.add_bias(&mut buffers[buffer.0], bias);
                    let delta = self.norm(&buffers[buffer.0], norm);
                    for (x, delta) in buffers[residual.0].iter_mut().zip(delta) {
                        *x = match combine {
                            Combine::Add => *x + delta * scale,
                            Combine::AddThenScale(factor) => (*x + delta * scale) * self.vectors[factor.0][0],
                            Combine::Replace => delta * scale,
                        };
                    }
                }
                if let Some(output) = output {
                    buffers[output.0] = self.norm(&buffers[residual.0], norm).into_iter().map(operand).collect();
                }
            }
            Op::NormColumns { input, ref columns, norm, ref kept, output, at } => {
                let normed = self.norm(&buffers[input.0][columns.clone()], norm);
                buffers[output.0][at..][..kept.len()]
                    .copy_from_slice(&normed[kept.start - columns.start..][..kept.len()]);
            }
            Op::Linear { input, matrix, output } => {
                buffers[output.0] = multiply(&buffers[input.0], &self.matrices[matrix.0]);
            }
            Op::GatedLinear { input, matrix, activation, output } => {
                let sums = multiply(&buffers[input.0], &self.matrices[matrix.0]);
                buffers[output.0] = activate(activation, &sums);
            }
            Op::Route(ref op) => {
                let logits = multiply(&buffers[op.input.0], &self.matrices[op.router.0]);
                moe::route(op, &self.vectors, &logits, &mut buffers[op.output.0]);
            }
            Op::Experts(ref op) => buffers[op.output.0] = self.mix(op, buffers),
            Op::RopeStore { qkv, bias, head_norms, value_norm, rope: frequencies, group, layer } => {
                let (qkv, cache) = (&mut buffers[qkv.0], &self.program.caches[group]);
                self.add_bias(qkv, bias);
                let (queries, kv_heads) = (cache.query_heads, cache.kv_heads.len());
                let mut heads: Vec<&mut [f32]> = qkv.chunks_mut(cache.head_dim).collect();
                for (index, head) in heads[..queries + kv_heads].iter_mut().enumerate() {
                    head.copy_from_slice(
                        &self.norm(head, head_norms.map(|norms| norms[usize::from(index >= queries)])),
                    );
                    rope(head, position as u32, &self.program.ropes[frequencies.0]);
                }
                if let Some(epsilon) = value_norm {
                    for head in &mut heads[queries + kv_heads..] {
                        head.copy_from_slice(&norm(head, &vec![1.0; cache.head_dim], epsilon));
                    }
                }
                for head in self.heads(group, layer) {
                    head.write(Part::Key, &chunk.pages[group], position, heads[queries + head.index]);
                    head.write(Part::Value, &chunk.pages[group], position, heads[queries + kv_heads + head.index]);
                }
            }
            Op::RopeQueries { queries, norm, rope: frequencies, group, layer: _ } => {
                for head in buffers[queries.0].chunks_mut(self.program.caches[group].head_dim) {
                    head.copy_from_slice(&self.norm(head, norm));
                    rope(head, position as u32, &self.program.ropes[frequencies.0]);
                }
            }
            Op::PerLayerInput { gates, projected, norm, embedded, at, output } => {
                let normed = self.norm(&buffers[projected.0][at..][..buffers[gates.0].len()], Some(norm));
                let inputs = normed.iter().zip(&buffers[embedded.0][at..]).map(|(normed, embedded)| normed + embedded);
                buffers[output.0] = buffers[gates.0]
                    .iter()
                    .zip(inputs)
                    .map(|(&gate, x)| gated(Activation::GeluTanh, gate, x))
                    .collect();
            }
            Op::Attend { qkv, group, layer, scale, sinks, output } => {
                row.buffers[output.0] = self.attend(row, qkv, group, layer, scale, sinks);
            }
            Op::SigmoidGate { gates, output } => {
                let pairs = buffers[gates.0].iter().zip(&buffers[output.0]);
                buffers[output.0] = pairs.map(|(&gate, &value)| gated_sigmoid(gate, operand(value))).collect();
            }
            Op::LatentStore(ref op) => self.latent_store(op, row),
            Op::RotateHeads(ref op) => self.rotate_heads(op, row),
            Op::HeadLinear(ref op) => self.head_linear(op, row),
            Op::IndexTopK(ref op) => self.index_top_k(op, row),
            Op::LatentAttend(ref op) => self.latent_attend(op, row),
            Op::Sample { input, head, soft_cap } => {
                let own_row = (position - chunk.start as usize) as u32;
                let request = chunk.logits_requests.iter().find(|request| request.row == own_row)?;
                let mut logits = multiply(&buffers[input.0], &self.matrices[head.0]);
                logits.iter_mut().for_each(|x| *x = soft_cap.map_or(*x, |cap| soft_capped(*x, cap)));
                return Some(sample::sample_and_score(&logits, request, position as u32));
            }
            // Skipping rows saves work, and changes nothing.
            Op::KeepLogitsRows(_) => {}
            Op::ReadStreams(op) => {
                let all = buffers[op.streams.0].clone();
                let weights = op.mixing.map(|mixing| {
                    let weights = &mut buffers[mixing.weights.0];
                    streams::mix(&mixing, &self.vectors, inverse_rms(&all, mixing.norm_epsilon), weights);
                    weights.clone()
                });
                streams::read(&all, weights.as_deref(), &mut buffers[op.output.0]);
            }
            Op::WriteStreams(op) => {
                let (input, weights) = (buffers[op.input.0].clone(), op.weights.map(|it| buffers[it.0].clone()));
                streams::write(&input, weights.as_deref(), &mut buffers[op.streams.0]);
            }
            Op::DeltaRule(_) => unreachable!("it takes a whole chunk at a time"),
            Op::Receive { .. } | Op::Send { .. } | Op::Gather(_) => unreachable!("a lone rank has no collectives"),
        }
        None
    }

    fn add_bias(&self, values: &mut [f32], bias: Option<VectorId>) {
        values.iter_mut().zip(bias.iter().flat_map(|bias| &self.vectors[bias.0])).for_each(|(x, bias)| *x += bias);
    }

    fn norm(&self, values: &[f32], with: Option<Norm>) -> Vec<f32> {
        with.map_or(values.to_vec(), |Norm { weight, epsilon }| norm(values, &self.vectors[weight.0], epsilon))
    }

    fn mix(&self, op: &Experts, buffers: &[Vec<f32>]) -> Vec<f32> {
        let (routes, mut mixture) = (&buffers[op.routes.0], vec![0.0; self.program.width(op.output)]);
        for (&expert, &weight) in routes[..op.top_k].iter().zip(&routes[op.top_k..]) {
            let (expert, widths) = (expert as usize, [2 * op.intermediate, mixture.len()]);
            let bias = |which: usize| op.biases.map(|biases| &self.vectors[biases[which].0][expert * widths[which]..]);
            let [gate_up, down] = op.matrices[expert].map(|matrix| &self.matrices[matrix.0]);
            let mut sums = multiply(&buffers[op.input.0], gate_up);
            sums.iter_mut().zip(bias(0).unwrap_or_default()).for_each(|(sum, bias)| *sum += bias);
            moe::add_expert(&mut mixture, &multiply(&activate(op.activation, &sums), down), bias(1), weight);
        }
        if let Some(shared) = op.shared {
            moe::add_expert(&mut mixture, &buffers[shared.0], None, routes[2 * op.top_k]);
        }
        mixture
    }

    fn heads(&self, group: usize, layer: u32) -> impl Iterator<Item = Head<'_>> {
        let (arena, group) = (&*self.arenas[group], &self.program.caches[group]);
        (0..arena.layout().heads.len()).map(move |index| Head { arena, group, layer, index })
    }

    fn attend(
        &self,
        row: &Row<'_>,
        qkv: BufferId,
        group: usize,
        layer: u32,
        scale: f32,
        sinks: Option<VectorId>,
    ) -> Vec<f32> {
        let cache = &self.program.caches[group];
        let first = (row.position + 1).saturating_sub(cache.retention.visible_tokens());
        let mut attended = Vec::new();
        for (head, queries) in
            self.heads(group, layer).zip(row.buffers[qkv.0].chunks(cache.group_size() * cache.head_dim))
        {
            let read =
                |part| Vec::from_iter((first..=row.position).map(|at| head.read(part, &row.chunk.pages[group], at)));
            let (keys, values) = (read(Part::Key), read(Part::Value));
            for query in queries.chunks(cache.head_dim) {
                let sink = sinks.map(|sinks| self.vectors[sinks.0][attended.len() / cache.head_dim]);
                attended.extend(attend(query, scale, sink, first, &keys, &values));
            }
        }
        attended
    }
}

/// `sums` are the gates, and then the ups.
fn activate(activation: Activation, sums: &[f32]) -> Vec<f32> {
    let (gates, ups) = sums.split_at(sums.len() / 2);
    gates.iter().zip(ups).map(|(&gate, &up)| gated(activation, gate, up)).collect()
}

impl Backend for Reference {
    fn numerics(&self) -> String {
        NUMERICS.to_owned()
    }

    fn describe(&self) -> String {
        "the scalar reference".to_owned()
    }

    fn weight_bytes(&self) -> usize {
        self.matrices.iter().map(Matrix::bytes).sum()
    }

    fn allocate_kv(&mut self, pages: &[usize]) -> Result<PerGroup<Arc<dyn KvMemory>>, BackendError> {
        let specs = self.program.cache_specs(self.capacity.page_tokens);
        let arenas =
            specs.into_iter().zip(pages).map(|(spec, &pages)| HostArena::new(spec.layout, pages).map(Arc::new));
        self.arenas = arenas.collect::<Result<_, _>>().map_err(|error| BackendError::OutOfMemory(error.to_string()))?;
        Ok(self.arenas.iter().map(|arena| Arc::clone(arena) as Arc<dyn KvMemory>).collect())
    }

    fn join(&mut self, _: ProcessGroup) -> Result<(), BackendError> {
        unreachable!("a lone rank joins no process group")
    }

    fn loader(&self) -> Arc<dyn crate::Loader> {
        Arc::new(crate::loader::NoLoader)
    }

    fn install_weights(&mut self, _: baton_batch::WeightsId, _: crate::Prepared) -> Result<(), BackendError> {
        Err(crate::loader::cannot_load())
    }

    fn install_adapter(&mut self, _: baton_batch::AdapterId, _: crate::Prepared) -> Result<(), BackendError> {
        Err(crate::loader::cannot_load())
    }

    fn remove_weights(&mut self, _: baton_batch::WeightsId) -> Option<crate::Prepared> {
        None
    }

    fn remove_adapter(&mut self, _: baton_batch::AdapterId) -> Option<crate::Prepared> {
        None
    }

    fn select_ops(&mut self, indices: &[usize]) {
        self.ops = indices.iter().map(|&index| self.program.ops[index].clone()).collect();
    }

    fn read(&self, buffer: BufferId, rows: usize) -> Result<Vec<f32>, BackendError> {
        Ok(self.last_rows[..rows].iter().flat_map(|row| &row[buffer.0]).copied().collect())
    }

    fn write(&mut self, buffer: BufferId, values: &[f32]) -> Result<(), BackendError> {
        self.written.push((buffer, values.to_vec()));
        Ok(())
    }

    fn step(&mut self, batch: &Batch, progress: LayersDone, done: StepDone) {
        let scored = self.run(batch, progress);
        self.sampled = scored.iter().flatten().map(|scored| scored.id).collect();
        done(scored);
    }
}
