//! Checks that each operation suits its buffers and weights. Kernels use raw addresses, and trust a checked program.

mod delta_rule;
mod latent;
mod moe;
mod streams;

use baton_hicache::{MAX_GROUPS, Retention};

use crate::Precision::{self, Full, Intermediate, Operand};
use crate::{
    BufferId, CacheGroup, CacheKind, Columns, Combine, Delta, KvType, MatrixId, Norm, Op, Program, RopeId,
    SHARD_MULTIPLE, VectorId,
};

/// What is wrong with a program. It is a fault of the family that built it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the model's program is malformed: {0}")]
pub struct ProgramError(String);

pub(crate) type Checked = Result<(), String>;

pub(crate) fn require(holds: bool, otherwise: impl FnOnce() -> String) -> Checked {
    if holds { Ok(()) } else { Err(otherwise()) }
}

impl Program {
    /// Checks every size that a kernel relies on, and the order of the operations. It panics at an id that is out of range.
    pub fn check(&self) -> Result<(), ProgramError> {
        self.check_tables().and_then(|()| self.check_order()).map_err(ProgramError)?;
        self.ops
            .iter()
            .try_for_each(|op| self.check_op(op).map_err(|cause| ProgramError(format!("in {op:?}, {cause}"))))
    }

    fn check_tables(&self) -> Checked {
        let named = self.buffers.iter().map(|buffer| (buffer.name, &buffer.columns));
        for (name, columns) in named.chain([("the vocabulary", &self.vocab)]) {
            let edges = columns.edges();
            let has_each_rank = !columns.is_sharded() || edges.len() == self.split.tp + 1;
            require(has_each_rank && edges.is_sorted_by(|a, b| a < b), || format!("{name} has the shards {edges:?}"))?;
        }
        require(self.vocab.is_sharded() == (self.split.tp > 1), || "the vocabulary is not sharded".to_owned())?;
        let is_first_full = self.caches.first().is_some_and(|group| group.retention == Retention::Full);
        require(is_first_full && self.caches.len() <= MAX_GROUPS, || {
            format!("it needs 1 to {MAX_GROUPS} cache groups, of which the first keeps the whole context")
        })?;
        self.caches.iter().try_for_each(|group| {
            let CacheGroup { layers, kv_heads, query_heads, head_dim, retention, kind, kv_type } = group;
            let has_heads = *query_heads > 0 && query_heads.is_multiple_of(kv_heads.len());
            let has_values = *head_dim > 0 && head_dim.is_multiple_of(2) && retention.visible_tokens() > 0;
            let has_type =
                *kv_type == KvType::Bf16 || matches!(kind, CacheKind::KeysAndValues | CacheKind::Latent { .. });
            require(has_heads && has_values && has_type && layers.is_sorted_by(|a, b| a < b), || {
                format!("it has {group:?}")
            })
        })
    }

    fn check_op(&self, op: &Op) -> Checked {
        match *op {
            Op::Embed { table, output, .. } => {
                self.check_replicated(output, Full)?;
                self.check_matrix(table, false, self.width(output), &self.vocab)
            }
            Op::Receive { output: buffer } | Op::Send { input: buffer } => self.check_replicated(buffer, Full),
            Op::AddNorm { residual, delta, norm, output } => {
                let width = self.width(residual);
                self.check_replicated(residual, Full)?;
                if let Some(Delta { buffer, bias, norm, combine, .. }) = delta {
                    require(buffer != residual, || "the residual is added to itself".to_owned())?;
                    let is_reduced = self.ops.contains(&Op::AllReduce(buffer));
                    self.check_buffer(buffer, if is_reduced { Intermediate } else { Full }, width)?;
                    bias.into_iter().try_for_each(|bias| self.check_vector(bias, width))?;
                    if let Combine::AddThenScale(factor) = combine {
                        self.check_vector(factor, 1)?;
                    }
                    self.check_norm(norm, width)?;
                }
                if let Some(output) = output {
                    let precision = if self.buffers[output.0].precision == Operand { Operand } else { Intermediate };
                    self.check_buffer(output, precision, width)?;
                    self.check_replicated(output, precision)?;
                }
                self.check_norm(norm, width)
            }
            Op::NormColumns { input, ref columns, norm, ref kept, output, at } => {
                self.check_precision(input, Intermediate)?;
                let is_operand = self.buffers[output.0].precision == Operand && kept.len() == self.width(output);
                self.check_replicated(output, if is_operand { Operand } else { Intermediate })?;
                let edges = [columns.start, kept.start, kept.end, columns.end, self.width(input)];
                let fits = input != output && edges.is_sorted() && at.saturating_add(kept.len()) <= self.width(output);
                require(fits, || "the columns are outside the buffers".to_owned())?;
                self.check_norm(norm, columns.len())
            }
            Op::Linear { input, matrix, output } => {
                self.check_precision(input, Operand)?;
                require(self.buffers[output.0].precision != Operand, || "the output is an operand".to_owned())?;
                self.check_matrix(matrix, false, self.width(input), &self.buffers[output.0].columns)
            }
            Op::GatedLinear { input, matrix, output, .. } => {
                self.check_precision(input, Operand)?;
                self.check_precision(output, Operand)?;
                require(input != output, || "the input is the output".to_owned())?;
                self.check_matrix(matrix, true, self.width(input), &self.buffers[output.0].columns)
            }
            Op::Route(ref route) => route.check(self),
            Op::Experts(ref experts) => experts.check(self),
            Op::RopeStore { qkv, bias, head_norms, value_norm, rope, group, layer } => {
                let head_dim = self.check_attention(qkv, group, layer)?.head_dim;
                self.check_buffer(qkv, Intermediate, self.caches[group].qkv_width())?;
                require(value_norm.is_none_or(|epsilon| epsilon > 0.0), || "an epsilon is not above zero".to_owned())?;
                self.check_rope(rope, head_dim)?;
                bias.into_iter().try_for_each(|bias| self.check_vector(bias, self.width(qkv)))?;
                head_norms.into_iter().flatten().try_for_each(|norm| self.check_norm(Some(norm), head_dim))
            }
            Op::RopeQueries { queries, norm, rope, group, layer } => {
                let &CacheGroup { query_heads, head_dim, .. } = self.check_attention(queries, group, layer)?;
                self.check_buffer(queries, Intermediate, query_heads * head_dim)?;
                self.check_rope(rope, head_dim)?;
                self.check_norm(norm, head_dim)
            }
            Op::PerLayerInput { gates, projected, norm, embedded, at, output } => {
                let width = self.width(gates);
                for (buffer, precision) in [(gates, Intermediate), (projected, Intermediate), (embedded, Full)] {
                    self.check_replicated(buffer, precision)?;
                }
                self.check_replicated(output, Operand)?;
                self.check_buffer(output, Operand, width)?;
                let fits = at.is_multiple_of(width) && at + width <= self.width(projected).min(self.width(embedded));
                require(fits && gates != projected, || "the columns are outside the buffers".to_owned())?;
                self.check_norm(Some(norm), width)
            }
            Op::Attend { qkv, group, layer, scale, sinks, output } => {
                let group = self.check_attention(qkv, group, layer)?;
                if self.width(qkv) != group.query_heads * group.head_dim {
                    self.check_buffer(qkv, Intermediate, group.qkv_width())?;
                }
                sinks.into_iter().try_for_each(|sinks| self.check_vector(sinks, group.query_heads))?;
                self.check_precision(output, Operand)?;
                require(scale > 0.0, || "the scale is not above zero".to_owned())?;
                let fits = self.own_columns(output).len() == group.query_heads * group.head_dim;
                require(fits, || "the output does not have this rank's query heads".to_owned())
            }
            Op::SigmoidGate { gates, output } => {
                self.check_precision(output, Operand)?;
                self.check_replicated(gates, Intermediate)?;
                self.check_buffer(gates, Intermediate, self.own_columns(output).len())
            }
            Op::LatentStore(ref op) => self.check_latent_store(op),
            Op::RotateHeads(ref op) => self.check_rotate_heads(op),
            Op::HeadLinear(ref op) => self.check_head_linear(op),
            Op::IndexTopK(ref op) => self.check_index_top_k(op),
            Op::LatentAttend(ref op) => self.check_latent_attend(op),
            Op::DeltaRule(ref rule) => rule.check(self),
            Op::ReadStreams(ref read) => read.check(self),
            Op::WriteStreams(ref write) => write.check(self),
            Op::Gather(buffer) => {
                require(self.buffers[buffer.0].columns.is_sharded(), || "nothing is sharded".to_owned())
            }
            Op::AllReduce(buffer) => {
                require(self.split.tp > 1, || "the stage has one rank".to_owned())?;
                self.check_replicated(buffer, Intermediate)
            }
            Op::KeepLogitsRows(ref buffers) => {
                let has_operand = buffers.iter().any(|buffer| self.buffers[buffer.0].precision == Operand);
                require(!has_operand, || "the rows of an operand cannot be moved".to_owned())
            }
            Op::Sample { input, head, soft_cap } => {
                require(soft_cap.is_none_or(|cap| cap > 0.0), || "the soft cap is not above zero".to_owned())?;
                self.check_precision(input, Operand)?;
                self.check_matrix(head, false, self.width(input), &self.vocab)
            }
        }
    }

    pub(crate) fn check_precision(&self, buffer: BufferId, precision: Precision) -> Checked {
        let buffer = &self.buffers[buffer.0];
        require(buffer.precision == precision, || format!("{buffer:?} is not {precision:?}"))
    }

    pub(crate) fn check_buffer(&self, buffer: BufferId, precision: Precision, width: usize) -> Checked {
        self.check_precision(buffer, precision)?;
        require(self.width(buffer) == width, || format!("{:?} is not {width} wide", self.buffers[buffer.0]))
    }

    pub(crate) fn check_replicated(&self, buffer: BufferId, precision: Precision) -> Checked {
        self.check_precision(buffer, precision)?;
        require(!self.buffers[buffer.0].columns.is_sharded(), || format!("{:?} is sharded", self.buffers[buffer.0]))
    }

    pub(crate) fn check_matrix(&self, matrix: MatrixId, is_gated: bool, inputs: usize, outputs: &Columns) -> Checked {
        let (spec, own) = (&self.matrices[matrix.0], outputs.shard(self.split.position()));
        let is_paired = matches!(&spec.parts[..], [gate, up] if gate.own.len() == up.own.len());
        let fits = (spec.is_gated, spec.inputs, spec.outputs()) == (is_gated, inputs, own.len());
        require(fits && (is_paired || !is_gated) && own.start.is_multiple_of(SHARD_MULTIPLE), || {
            format!("{spec:?} does not lead from {inputs} inputs to the outputs {own:?}")
        })
    }

    pub(crate) fn check_vector(&self, vector: VectorId, length: usize) -> Checked {
        let spec = &self.vectors[vector.0];
        require(spec.length() == length, || format!("{spec:?} does not have {length} values"))
    }

    pub(crate) fn check_norm(&self, norm: Option<Norm>, width: usize) -> Checked {
        norm.into_iter().try_for_each(|norm| self.check_vector(norm.weight, width))
    }

    fn check_rope(&self, rope: RopeId, head_dim: usize) -> Checked {
        require(self.ropes[rope.0].width() <= head_dim, || "the RoPE is for another head size".to_owned())?;
        require(!self.ropes[rope.0].is_interleaved, || "the RoPE of K and V is interleaved".to_owned())
    }

    fn check_attention(&self, qkv: BufferId, group: usize, layer: u32) -> Result<&CacheGroup, String> {
        let group = &self.caches[group];
        require(group.kind == CacheKind::KeysAndValues, || "the cache group does not hold K and V".to_owned())?;
        self.check_replicated(qkv, Intermediate)?;
        require(group.layers.contains(&layer), || "the layer is not in the cache group".to_owned()).map(|()| group)
    }
}
