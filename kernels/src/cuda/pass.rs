//! Launches the kernels of one operation.

use super::attention::{Attention, Operands};
use super::buffers::{Buffer, Buffers};
use super::compiler::Source;
use super::driver::{Address, Kernel, Memory, Result, Stream};
use super::gpu::Gpu;
use super::matmul::{Form, Matmul, Product};
use super::operation::{BeforeRope, Operation};
use super::pages::{Pages, Qkv};
use super::plan::{Plan, Section};
use super::ranks::{Gatherer, Links};
use super::sample;
use super::weights::{Matrix, ROW_MULTIPLE};
use crate::{Activation, Projection, Shape, VectorId};

const THREADS: usize = 512;

pub(super) fn source() -> Source {
    Source { name: "rows", text: include_str!("../../cuda/rows.cu"), defines: Vec::new() }
}

/// All that a pass needs apart from the KV cache.
pub(super) struct Dense {
    pub shape: Shape,
    pub matrices: Vec<Matrix>,
    pub vectors: Vec<Memory>,
    pub buffers: Buffers,
    /// Of the last step that had picks.
    pub results: Memory,
    /// From when it has joined its team.
    pub links: Option<Links>,
    /// If its stage has several ranks.
    gatherer: Option<Gatherer>,
    pub matmul: Matmul,
    embed: Kernel,
    add_and_norm: Kernel,
    activate: Kernel,
    gather_picked: Kernel,
    pick: Kernel,
}

impl Dense {
    pub fn new(gpu: &Gpu, stream: &Stream, shape: Shape, deterministic: bool) -> Result<Self> {
        let matmul = Matmul::new(gpu, stream, deterministic)?;
        let rows = gpu.load_for_pass(&source())?;
        let (buffers, interleave) = (Buffers::new(stream, &shape)?, rows.kernel(c"interleave", THREADS, 0)?);
        let gatherer = (shape.split.tp > 1).then(|| Gatherer::new(stream, &buffers, shape.split.tp, interleave));
        Ok(Self {
            matrices: Vec::new(),
            vectors: Vec::new(),
            buffers,
            results: stream.zeroed(sample::most_result_bytes(&shape), "a step's results")?,
            links: None,
            gatherer: gatherer.transpose()?,
            matmul,
            embed: rows.kernel(c"embed", THREADS, 0)?,
            add_and_norm: rows.kernel(c"add_and_norm", THREADS, 0)?,
            activate: rows.kernel(c"activate", THREADS, 0)?,
            gather_picked: rows.kernel(c"gather_picked", THREADS, 0)?,
            pick: gpu.load_for_pass(&sample::source(&shape))?.kernel(c"pick", sample::threads(&shape), 0)?,
            shape,
        })
    }
}

/// Which steps a pass's launches must suit.
#[derive(Clone, Copy)]
pub(super) enum Scope<'a> {
    /// Only this one, so kernels with no work are left out.
    Only(&'a Plan),
    /// Any with one token in each chunk.
    AnyDecode,
}

#[derive(Clone, Copy)]
pub(super) struct Pass<'a> {
    pub dense: &'a Dense,
    pub pages: &'a Pages,
    pub attention: &'a Attention,
    pub stream: &'a Stream,
    pub plan: Address,
    /// With the padding.
    pub rows: usize,
    pub scope: Scope<'a>,
}

impl Pass<'_> {
    pub fn run(&self, operations: &[Operation]) -> Result<()> {
        let matrices = &self.dense.matrices;
        let (residual, residual_words) = (self.address(Buffer::Residual), self.rows * self.dense.shape.hidden);
        operations.iter().try_for_each(|&operation| match operation {
            Operation::Embed(table) => self.embed(&matrices[table.0]),
            Operation::Receive => self.links().receive(self.stream, residual, residual_words),
            Operation::Norm(weight) => self.add_and_norm(Address::NULL, None, Some(weight)),
            Operation::Add { delta_norm, norm } => self.add_and_norm(self.address(Buffer::Delta), delta_norm, norm),
            Operation::Linear(projection, matrix) => {
                let (from, to) = match projection {
                    Projection::Qkv => (Buffer::Normed, Buffer::Qkv),
                    Projection::AttentionOutput => (Buffer::Attended, Buffer::Delta),
                    Projection::Down => (Buffer::Activated, Buffer::Delta),
                };
                self.multiply(from, &matrices[matrix.0], to, self.rows)
            }
            Operation::GatedLinear(pair) => self.gated_linear(&matrices[pair.0]),
            Operation::RopeAndStore(layer, before) => self.rope_and_store(layer, before),
            Operation::Attend(layer) => {
                let may_have = |section| self.most(section) > 0;
                let (qkv, attended) = (self.address(Buffer::Qkv), self.output(Buffer::Attended));
                let operands = Operands { plan: self.plan, qkv, attended, rows: self.rows };
                self.attention.launch(self.stream, operands, &self.pages.layer(layer), may_have)
            }
            Operation::Gather(buffer) => self.gather(buffer, self.rows),
            Operation::KeepPickedRows => Ok(()),
            Operation::Send => self.links().send(self.stream, residual, residual_words),
            Operation::Sample(head) => self.pick(&matrices[head.0]),
        })
    }

    /// For picks, the most that there can be. For attention's sections, zero if there can be none.
    fn most(&self, section: Section) -> usize {
        match (self.scope, section) {
            (Scope::Only(plan), _) => plan.count(section),
            (Scope::AnyDecode, Section::WideTiles(_)) => 0,
            (Scope::AnyDecode, _) => self.rows,
        }
    }

    fn address(&self, buffer: Buffer) -> Address {
        self.dense.buffers.address(buffer)
    }

    /// Where this rank writes its columns of `buffer`.
    fn output(&self, buffer: Buffer) -> Address {
        let gatherer = self.dense.gatherer.as_ref().filter(|_| self.dense.buffers.is_divided(buffer));
        gatherer.map_or(self.address(buffer), Gatherer::own)
    }

    fn gather(&self, buffer: Buffer, rows: usize) -> Result<()> {
        let Some(gatherer) = &self.dense.gatherer else { return Ok(()) };
        gatherer.gather(self.links(), self.stream, &self.dense.buffers, buffer, rows)
    }

    fn links(&self) -> &Links {
        self.dense.links.as_ref().expect("a rank joins its team before the first step")
    }

    /// Null if there is none.
    fn vector(&self, vector: Option<VectorId>, length: usize) -> Address {
        vector.map_or(Address::NULL, |vector| {
            let memory = &self.dense.vectors[vector.0];
            assert_eq!(memory.bytes, 4 * length, "a norm's weights or a bias have the wrong length");
            memory.address()
        })
    }

    fn embed(&self, table: &Matrix) -> Result<()> {
        let Dense { shape, results, embed, .. } = self.dense;
        let own = shape.shard().vocab;
        assert!(table.outputs >= own.len() && table.inputs == shape.hidden, "the embeddings have the wrong shape");
        let (table, residual) = (table.memory.address(), self.address(Buffer::Residual));
        let [first, tokens, width] = [own.start, own.len(), shape.hidden].map(|x| x as u32);
        embed.launch(
            self.stream,
            (self.rows, 1),
            [&self.plan, &results.address(), &table, &first, &tokens, &shape.embedding_scale, &residual, &width],
        )?;
        // The host cannot say which rank has a row, since its token may still be on the device.
        if shape.split.tp > 1 {
            self.links().stage().overlay(self.stream, residual, self.rows * shape.hidden)?;
        }
        Ok(())
    }

    fn add_and_norm(&self, delta: Address, delta_norm: Option<VectorId>, norm: Option<VectorId>) -> Result<()> {
        let Shape { hidden, norm_epsilon, .. } = self.dense.shape;
        let (residual, normed) = (self.address(Buffer::Residual), self.address(Buffer::Normed));
        let (delta_weight, weight, width) = (self.vector(delta_norm, hidden), self.vector(norm, hidden), hidden as u32);
        self.dense.add_and_norm.launch(
            self.stream,
            (self.rows, 1),
            [&residual, &delta, &delta_weight, &weight, &normed, &width, &norm_epsilon],
        )
    }

    fn multiply(&self, from: Buffer, matrix: &Matrix, to: Buffer, rows: usize) -> Result<()> {
        let buffers = &self.dense.buffers;
        let (form, matrices) = match to {
            Buffer::Activated => (Form::Gated(self.dense.shape.activation), 2),
            _ if buffers.is_f32(to) => (Form::F32, 1),
            _ => (Form::Bf16, 1),
        };
        let widths = (buffers.width(from), matrices * buffers.own_width(to));
        assert_eq!((matrix.inputs, matrix.outputs), widths, "the matrix does not lead from {from:?} to {to:?}");
        let (input, output) = (buffers.address(from), self.output(to));
        self.dense.matmul.multiply(self.stream, &Product { matrix, rows, input, output, form })
    }

    fn gated_linear(&self, gate_up: &Matrix) -> Result<()> {
        if self.dense.matmul.can_gate() {
            return self.multiply(Buffer::Normed, gate_up, Buffer::Activated, self.rows);
        }
        self.multiply(Buffer::Normed, gate_up, Buffer::GateUp, self.rows)?;
        let width = self.dense.buffers.own_width(Buffer::Activated);
        let grid = (self.rows, width.div_ceil(ROW_MULTIPLE * THREADS));
        let (from, to) = (self.address(Buffer::GateUp), self.output(Buffer::Activated));
        let is_gelu: u32 = match self.dense.shape.activation {
            Activation::Silu => 0,
            Activation::GeluTanh => 1,
        };
        self.dense.activate.launch(self.stream, grid, [&from, &to, &(width as u32), &is_gelu])
    }

    fn rope_and_store(&self, layer: u32, before: BeforeRope) -> Result<()> {
        let Dense { shape, buffers, .. } = self.dense;
        let qkv = Qkv {
            address: buffers.address(Buffer::Qkv),
            rows: self.rows,
            bias: self.vector(before.bias, buffers.width(Buffer::Qkv)),
            query_norm: self.vector(before.query_norm, shape.head_dim),
            key_norm: self.vector(before.key_norm, shape.head_dim),
            epsilon: shape.norm_epsilon,
        };
        self.pages.rope_and_store(self.stream, self.plan, &qkv, layer)
    }

    fn pick(&self, head: &Matrix) -> Result<()> {
        let Dense { shape, buffers, results, gather_picked, pick, .. } = self.dense;
        let (plan, section, words) = (self.plan, Section::Logits.index(), sample::RECORD_WORDS as u32);
        let [normed, picked, logits] = [Buffer::Normed, Buffer::Picked, Buffer::Logits].map(|x| buffers.address(x));
        let (logits_requests, width) = (self.most(Section::Logits), shape.hidden as u32);
        let slab_rows = buffers.rows(Buffer::Logits);
        for first in (0..logits_requests).step_by(slab_rows) {
            let (rows, first) = (slab_rows.min(logits_requests - first), first as u32);
            gather_picked.launch(
                self.stream,
                (rows, 1),
                [&plan, &section, &words, &first, &normed, &picked, &width],
            )?;
            self.multiply(Buffer::Picked, head, Buffer::Logits, rows)?;
            self.gather(Buffer::Logits, rows)?;
            pick.launch(self.stream, (rows, 1), [&plan, &section, &first, &logits, &results.address()])?;
        }
        Ok(())
    }
}
