//! What each operation does to one row.

use std::sync::Arc;

use baton_batch::Chunk;
use baton_hicache::{HostArena, KvMemory};
use baton_program::{Activation, BufferId, Combine, Delta, Experts, MatrixId, Norm, Op, Program, RouteStore, VectorId};
use baton_request::{Scored, TokenId};

use super::matrix::{Matrix, multiply};
use super::weights::LowRanks;
use crate::reference::arithmetic::{attend, gated, gated_sigmoid, inverse_rms, norm, operand, rope, soft_capped};
use crate::reference::kv::{Head, Part};
use crate::reference::{moe, sample, streams};

/// What the operations of one step read.
pub struct Step<'a> {
    pub program: &'a Program,
    pub matrices: &'a [Matrix],
    pub vectors: &'a [Vec<f32>],
    pub arenas: &'a [Arc<HostArena>],
}

/// One token of a step.
pub struct Row<'a> {
    pub chunk: &'a Chunk,
    pub adapter: Option<&'a LowRanks>,
    pub position: usize,
    pub token: TokenId,
    /// Its row of each of the program's buffers.
    pub buffers: Vec<Vec<f32>>,
}

impl Step<'_> {
    /// Returns the row's scored token, if the operation gives one.
    pub fn apply(&self, op: &Op, row: &mut Row<'_>) -> Option<Scored> {
        let Row { chunk, adapter, position, token, ref mut buffers } = *row;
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
                buffers[output.0] = self.linear(&buffers[input.0], matrix, adapter);
            }
            Op::GatedLinear { input, matrix, activation, output } => {
                let sums = self.linear(&buffers[input.0], matrix, adapter);
                buffers[output.0] = activate(activation, &sums);
            }
            Op::Route(ref op) => {
                let logits = multiply(&buffers[op.input.0], &self.matrices[op.router.0]);
                moe::route(op, self.vectors, &logits, &mut buffers[op.output.0]);
                if let Some(RouteStore { group, layer }) = op.store {
                    let experts = &buffers[op.output.0][..op.top_k];
                    self.heads(group, layer).for_each(|head| head.write_routes(&chunk.pages[group], position, experts));
                }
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
                    streams::mix(&mixing, self.vectors, inverse_rms(&all, mixing.norm_epsilon), weights);
                    weights.clone()
                });
                streams::read(&all, weights.as_deref(), &mut buffers[op.output.0]);
            }
            Op::WriteStreams(op) => {
                let (input, weights) = (buffers[op.input.0].clone(), op.weights.map(|it| buffers[it.0].clone()));
                streams::write(&input, weights.as_deref(), &mut buffers[op.streams.0]);
            }
            Op::DeltaRule(_) => unreachable!("it takes a whole chunk at a time"),
            Op::Receive { .. } | Op::Send { .. } | Op::Gather(_) | Op::AllReduce(_) => {
                unreachable!("a lone rank has no collectives")
            }
        }
        None
    }

    fn linear(&self, inputs: &[f32], matrix: MatrixId, adapter: Option<&LowRanks>) -> Vec<f32> {
        let mut sums = multiply(inputs, &self.matrices[matrix.0]);
        if let Some(adapter) = adapter {
            adapter.add(matrix, inputs, &mut sums);
        }
        sums
    }

    fn add_bias(&self, values: &mut [f32], bias: Option<VectorId>) {
        values.iter_mut().zip(bias.iter().flat_map(|bias| &self.vectors[bias.0])).for_each(|(x, bias)| *x += bias);
    }

    pub fn norm(&self, values: &[f32], with: Option<Norm>) -> Vec<f32> {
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

    pub fn heads(&self, group: usize, layer: u32) -> impl Iterator<Item = Head<'_>> {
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
