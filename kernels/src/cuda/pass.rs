//! Launches the kernels of each operation.

mod latent;
mod linear;

use baton_batch::WeightsId;
use baton_program::{BufferId, Combine, Delta, Dtype, Experts, MatrixId, Norm, Op, RopeId, Route, VectorId};

use super::adapters::StepAdapters;
use super::attention::{Attention, Operands};
use super::delta_rule::Recurrence;
use super::driver::{Address, Parameter, Result, Stream};
use super::matmul::{Epilogue, Gemm};
use super::moe::{self, Moe, RouteTiles};
use super::pages::{Pages, Qkv};
use super::plan::{Plan, Section};
use super::program::{DeviceProgram, ROW_THREADS};
use super::ranks::{AllGatherer, NcclCollectives};
use super::sample;
use super::streams::StreamKernels;
use super::weight_set::WeightSet;
use super::weights::ROW_MULTIPLE;

/// Which steps a pass's launches must suit.
#[derive(Clone, Copy)]
pub(super) enum LaunchScope<'a> {
    /// Only the step with this plan, so kernels with no work are left out.
    Only(&'a Plan),
    /// Any step that only decodes, as a full CUDA graph must.
    AnyDecode,
}

#[derive(Clone, Copy)]
pub(super) struct Pass<'a> {
    pub loaded: &'a DeviceProgram,
    pub weights_id: WeightsId,
    pub weights: &'a WeightSet,
    /// Set if any chunk of the step has an adapter.
    pub adapters: Option<StepAdapters<'a>>,
    pub pages: &'a Pages,
    pub attention: &'a Attention,
    pub recurrences: &'a [Option<Recurrence>],
    pub stream: &'a Stream,
    pub plan: Address,
    /// The step's rows, padding included.
    pub rows: usize,
    pub scope: LaunchScope<'a>,
}

/// `Delta` in rows.cu.
#[repr(C)]
struct DeltaRows {
    values: Address,
    shard: u32,
    is_bf16: u32,
}

impl Parameter for DeltaRows {}

impl Pass<'_> {
    pub fn run(&self, mut ops: &[Op]) -> Result<()> {
        loop {
            ops = match (ops, &self.loaded.gatherer) {
                ([], _) => return Ok(()),
                // The addition reads even shards as NCCL leaves them, which saves a kernel and a pass over memory.
                (
                    &[Op::Gather(buffer), Op::AddNorm { residual, delta: Some(delta), norm, output }, ref rest @ ..],
                    Some(gatherer),
                ) if delta.buffer == buffer && gatherer.is_even(buffer) => {
                    let shards = gatherer.gather_shards(self.collectives().stage(), self.stream, buffer, self.rows)?;
                    self.add_and_norm(residual, Some(delta), Some(shards), norm, output)?;
                    rest
                }
                ([op, rest @ ..], _) => self.launch(op).map(|()| rest)?,
            };
        }
    }

    fn launch(&self, op: &Op) -> Result<()> {
        let (stream, rows, each_row) = (self.stream, self.rows, (self.rows, 1));
        let width = |buffer| self.loaded.buffers.width(buffer);
        match *op {
            Op::Embed { table, scale, output } => self.embed(table, scale, output),
            Op::Receive { output } => self.collectives().receive(stream, self.address(output), rows * width(output)),
            Op::AddNorm { residual, delta, norm, output } => self.add_and_norm(residual, delta, None, norm, output),
            Op::NormColumns { input, ref columns, norm, ref kept, output, at } => {
                let (from, to) = (self.address(input).plus(2 * columns.start), self.address(output).plus(2 * at));
                let [pitch, count, first, kept, output_pitch] =
                    [width(input), columns.len(), kept.start - columns.start, kept.len(), width(output)]
                        .map(|x| x as u32);
                let (weight, epsilon) = self.norm(norm);
                self.loaded.norm_columns.launch(
                    stream,
                    each_row,
                    [&from, &pitch, &count, &weight, &epsilon, &first, &kept, &to, &output_pitch],
                )
            }
            Op::Linear { input, matrix, output } => self.linear(matrix, &self.gemm(input, matrix, output)),
            Op::GatedLinear { input, matrix, activation, output } => {
                self.gated_linear(matrix, self.gemm(input, matrix, output), activation)
            }
            Op::Route(ref op) => self.route(op),
            Op::Experts(ref op) => self.experts(op),
            Op::RopeStore { qkv, bias, head_norms, value_norm, rope, group, layer } => {
                let [query_norm, key_norm] = [0, 1].map(|index| self.norm(head_norms.map(|norms| norms[index])));
                let qkv = Qkv { bias: self.vector(bias), query_norm, key_norm, value_norm, ..self.qkv(qkv, rope) };
                self.pages.rope_and_store(stream, self.plan, &qkv, &self.pages.layer(group, layer))
            }
            Op::RopeQueries { queries, norm, rope, group, layer } => {
                let queries = Qkv { query_norm: self.norm(norm), ..self.qkv(queries, rope) };
                self.pages.rope_and_store(stream, self.plan, &queries, &self.pages.layer(group, layer))
            }
            Op::PerLayerInput { gates, projected, norm, embedded, at, output } => {
                let [width, projected_pitch, embedded_pitch] = [gates, projected, embedded].map(|it| width(it) as u32);
                let [gates, projected, embedded, output] =
                    [gates, projected, embedded, output].map(|it| self.address(it));
                let (projected, embedded, norm) =
                    (projected.plus(2 * at), embedded.plus(4 * at), self.norm(Some(norm)));
                self.loaded.per_layer_input.launch(
                    stream,
                    each_row,
                    [
                        &gates,
                        &projected,
                        &projected_pitch,
                        &norm.0,
                        &norm.1,
                        &embedded,
                        &embedded_pitch,
                        &output,
                        &width,
                    ],
                )
            }
            Op::Attend { qkv, group, layer, scale, sinks, output } => {
                let (qkv_width, qkv, attended) = (width(qkv), self.address(qkv), self.output(output));
                let operands =
                    Operands { plan: self.plan, qkv, qkv_width, sinks: self.vector(sinks), attended, rows, scale };
                self.attention
                    .launch(stream, operands, &self.pages.layer(group, layer), |section| self.most(section) > 0)
            }
            Op::SigmoidGate { gates, output } => {
                let (from, to, width) = (self.address(gates), self.output(output), width(gates) as u32);
                self.loaded.sigmoid_gate.launch(stream, each_row, [&from, &to, &width])
            }
            Op::LatentStore(ref op) => self.latent_store(op),
            Op::RotateHeads(ref op) => self.rotate_heads(op),
            Op::HeadLinear(ref op) => self.head_linear(op),
            Op::IndexTopK(ref op) => self.index_top_k(op),
            Op::LatentAttend(ref op) => self.latent_attend(op),
            Op::DeltaRule(ref op) => {
                let (kernel, layer) = (self.recurrences[op.group].as_ref(), self.pages.layer(op.group, op.layer));
                kernel.expect("the program was checked").launch(
                    stream,
                    (self.loaded, &self.weights.vectors),
                    op,
                    &layer,
                    (self.plan, rows),
                    self.output(op.output),
                )
            }
            Op::ReadStreams(ref op) => {
                self.streams().read(stream, op, &self.loaded.buffers, &self.weights.vectors, rows)
            }
            Op::WriteStreams(ref op) => self.streams().write(stream, op, &self.loaded.buffers, rows),
            Op::Gather(buffer) => self.all_gather(buffer, rows),
            Op::AllReduce(buffer) => {
                self.collectives().stage().all_reduce(stream, self.address(buffer), rows * width(buffer))
            }
            Op::KeepLogitsRows(_) => Ok(()),
            Op::Send { input } => self.collectives().send(stream, self.address(input), rows * width(input)),
            Op::Sample { input, head, soft_cap } => self.sample(input, head, soft_cap),
        }
    }

    /// For logits requests, the most that there can be. For attention's sections, zero if there can be none.
    fn most(&self, section: Section) -> usize {
        match (self.scope, section) {
            (LaunchScope::Only(plan), _) => plan.count(section),
            (LaunchScope::AnyDecode, Section::WideTiles(_)) => 0,
            (LaunchScope::AnyDecode, _) => self.rows,
        }
    }

    fn address(&self, buffer: BufferId) -> Address {
        self.loaded.buffers.address(buffer)
    }

    /// Where this rank writes its columns of `buffer`.
    fn output(&self, buffer: BufferId) -> Address {
        let gatherer = self.loaded.gatherer.as_ref().filter(|_| self.loaded.buffers.is_sharded(buffer));
        gatherer.map_or(self.address(buffer), AllGatherer::own)
    }

    fn all_gather(&self, buffer: BufferId, rows: usize) -> Result<()> {
        let Some(gatherer) = &self.loaded.gatherer else { return Ok(()) };
        gatherer.gather(self.collectives().stage(), self.stream, buffer, self.address(buffer), rows)
    }

    fn streams(&self) -> &StreamKernels {
        self.loaded.streams.as_ref().expect("they are loaded for a program that has their operations")
    }

    fn collectives(&self) -> &NcclCollectives {
        self.loaded.collectives.as_ref().expect("a rank joins its process group before the first step")
    }

    /// The vector's address, or null if there is none.
    fn vector(&self, vector: Option<VectorId>) -> Address {
        vector.map_or(Address::NULL, |vector| self.weights.vectors[vector.0].address())
    }

    /// A norm's weights, which are null if there is none, and its epsilon.
    fn norm(&self, norm: Option<Norm>) -> (Address, f32) {
        (self.vector(norm.map(|norm| norm.weight)), norm.map_or(0.0, |norm| norm.epsilon))
    }

    /// The heads in `buffer`, with nothing applied to them but `rope`.
    fn qkv(&self, buffer: BufferId, rope: RopeId) -> Qkv<'_> {
        Qkv {
            address: self.address(buffer),
            rows: self.rows,
            width: self.loaded.buffers.width(buffer),
            bias: Address::NULL,
            query_norm: self.norm(None),
            key_norm: self.norm(None),
            value_norm: None,
            rope: &self.loaded.program.ropes[rope.0],
            frequencies: self.loaded.ropes[rope.0].address(),
        }
    }

    /// With `shards`, the delta is there, and not in its buffer.
    fn add_and_norm(
        &self,
        residual: BufferId,
        delta: Option<Delta>,
        shards: Option<Address>,
        norm: Option<Norm>,
        output: Option<BufferId>,
    ) -> Result<()> {
        let address = |buffer: Option<BufferId>| buffer.map_or(Address::NULL, |buffer| self.address(buffer));
        let (buffers, bias) = (&self.loaded.buffers, self.vector(delta.and_then(|it| it.bias)));
        let values = DeltaRows {
            values: shards.unwrap_or(address(delta.map(|it| it.buffer))),
            shard: (buffers.width(residual) / ROW_MULTIPLE / shards.map_or(1, |_| self.loaded.program.split.tp)) as u32,
            is_bf16: delta.is_some_and(|it| buffers.dtype(it.buffer) == Dtype::Bf16).into(),
        };
        let (first, factor) = (self.norm(delta.and_then(|it| it.norm)), delta.map_or(1.0, |it| it.scale));
        let (replaces, sum_scale) = match delta.map_or(Combine::Add, |it| it.combine) {
            Combine::Add => (0_u32, Address::NULL),
            Combine::AddThenScale(factor) => (0, self.vector(Some(factor))),
            Combine::Replace => (1, Address::NULL),
        };
        let (sum, width) = (self.address(residual), buffers.width(residual) as u32);
        let (last, to) = (self.norm(norm), address(output));
        self.loaded.add_and_norm.launch(
            self.stream,
            (self.rows, 1),
            [&sum, &values, &bias, &first.0, &first.1, &factor, &replaces, &sum_scale, &last.0, &last.1, &to, &width],
        )
    }

    fn embed(&self, table: MatrixId, scale: f32, output: BufferId) -> Result<()> {
        let DeviceProgram { program, results, embed, .. } = self.loaded;
        let WeightSet { matrices, kernels, .. } = self.weights;
        let embed = matrices[table.0].packing().map_or(embed, |packing| &kernels.quantized.of(packing).embed);
        let (own, table, address) = (program.own_vocab(), matrices[table.0].memory.address(), self.address(output));
        let [first, tokens, width] = [own.start, own.len(), program.width(output)].map(|x| x as u32);
        embed.launch(
            self.stream,
            (self.rows, 1),
            [&self.plan, &results.address(), &table, &first, &tokens, &scale, &address, &width],
        )?;
        // The host cannot say which rank has a row, since its token may still be on the device.
        if program.split.tp > 1 {
            self.collectives().stage().merge_words(self.stream, address, self.rows * program.width(output))?;
        }
        Ok(())
    }

    fn moe(&self) -> &Moe {
        self.loaded.moe.as_ref().expect("a program that routes has experts")
    }

    fn route(&self, op: &Route) -> Result<()> {
        let (matrix, input, output) =
            (&self.weights.matrices[op.router.0], self.address(op.input), self.moe().logits.address());
        self.multiply(&Gemm { matrix, rows: self.rows, input, output, epilogue: Epilogue::F32 })?;
        let store =
            op.store.map_or(RouteTiles::NONE, |it| RouteTiles::new(self.plan, &self.pages.layer(it.group, it.layer)));
        self.moe().route(self.stream, op, |vector| self.vector(vector), self.address(op.output), store, self.rows)
    }

    fn experts(&self, op: &Experts) -> Result<()> {
        let operands = moe::Operands {
            input: self.address(op.input),
            routes: self.address(op.routes),
            biases: [0, 1].map(|which| self.vector(op.biases.map(|biases| biases[which]))),
            shared: op.shared.map_or(Address::NULL, |shared| self.address(shared)),
            output: self.output(op.output),
            rows: self.rows,
            matrices: &self.weights.matrices,
            tables: &self.weights.experts,
            quantized: &self.weights.kernels.quantized,
        };
        let stage = (self.loaded.program.split.tp > 1).then(|| self.collectives().stage());
        self.moe().run(self.stream, &self.loaded.program, op, operands, stage)
    }

    fn sample(&self, input: BufferId, head: MatrixId, soft_cap: Option<f32>) -> Result<()> {
        let DeviceProgram { buffers, results, gather_logits_rows, sample, .. } = self.loaded;
        let (plan, section, words) = (self.plan, Section::Logits.index(), sample::RECORD_WORDS as u32);
        let [from, to, logits] = [input, buffers.head_input, buffers.logits].map(|buffer| buffers.address(buffer));
        let (requests, width) = (self.most(Section::Logits), buffers.width(input) as u32);
        let slab_rows = buffers.rows(buffers.logits);
        for first in (0..requests).step_by(slab_rows) {
            let (rows, first) = (slab_rows.min(requests - first), first as u32);
            gather_logits_rows.launch(self.stream, (rows, 1), [&plan, &section, &words, &first, &from, &to, &width])?;
            self.multiply(&Gemm { rows, ..self.gemm(buffers.head_input, head, buffers.logits) })?;
            self.all_gather(buffers.logits, rows)?;
            if let Some(cap) = soft_cap {
                let vocab = buffers.width(buffers.logits);
                let grid = (rows, vocab.div_ceil(ROW_MULTIPLE * ROW_THREADS));
                self.loaded.soft_cap.launch(self.stream, grid, [&logits, &(vocab as u32), &cap])?;
            }
            sample.launch(self.stream, (rows, 1), [&plan, &section, &first, &logits, &results.address()])?;
        }
        Ok(())
    }
}
