//! Launches the kernels of one operation.

use super::attention::Attention;
use super::buffers::{Buffer, Buffers};
use super::compiler::Source;
use super::driver::{Address, Kernel, Memory, Result, Stream};
use super::gpu::Gpu;
use super::matmul::{Matmul, Product};
use super::operation::Operation;
use super::pages::Pages;
use super::picks;
use super::plan::{Plan, Section};
use super::weights::{Matrix, ROW_MULTIPLE};
use crate::{Projection, Shape};

const THREADS: usize = 256;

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
    matmul: Matmul,
    embed: Kernel,
    add_and_norm: Kernel,
    activate: Kernel,
    gather_picked: Kernel,
    pick: Kernel,
}

impl Dense {
    pub fn new(gpu: &Gpu, stream: &Stream, shape: Shape, deterministic: bool) -> Result<Self> {
        let matmul = Matmul::new(gpu, deterministic)?;
        let rows = gpu.load(&source())?;
        Ok(Self {
            matrices: Vec::new(),
            vectors: Vec::new(),
            buffers: Buffers::new(stream, &shape)?,
            results: stream.zeroed(picks::most_result_bytes(&shape), "a step's results")?,
            matmul,
            embed: rows.kernel(c"embed", THREADS, 0)?,
            add_and_norm: rows.kernel(c"add_and_norm", THREADS, 0)?,
            activate: rows.kernel(c"activate", THREADS, 0)?,
            gather_picked: rows.kernel(c"gather_picked", THREADS, 0)?,
            pick: gpu.load(&picks::source(&shape))?.kernel(c"pick", picks::threads(&shape), 0)?,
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
        let Dense { matrices, vectors, buffers, .. } = self.dense;
        operations.iter().try_for_each(|&operation| match operation {
            Operation::Embed(table) => self.embed(&matrices[table.0]),
            Operation::Norm(weight) => self.add_and_norm(Address::NULL, &vectors[weight.0]),
            Operation::AddAndNorm(weight) => self.add_and_norm(buffers.address(Buffer::Delta), &vectors[weight.0]),
            Operation::Linear(projection, matrix) => {
                let (from, to) = match projection {
                    Projection::Qkv => (Buffer::Normed, Buffer::Qkv),
                    Projection::AttentionOutput => (Buffer::Attended, Buffer::Delta),
                    Projection::Down => (Buffer::Activated, Buffer::Delta),
                };
                self.multiply(from, &matrices[matrix.0], to, self.rows)
            }
            Operation::GatedLinear(pair) => self.gated_linear(&matrices[pair.0]),
            Operation::RopeAndStore(layer) => {
                self.pages.rope_and_store(self.stream, self.plan, buffers.address(Buffer::Qkv), self.rows, layer)
            }
            Operation::Attend(layer) => {
                let may_have = |section| self.most(section) > 0;
                self.attention.launch(self.stream, self.plan, buffers, &self.pages.layer(layer), may_have)
            }
            Operation::KeepPickedRows => Ok(()),
            Operation::Pick(head) => self.pick(&matrices[head.0]),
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

    fn embed(&self, table: &Matrix) -> Result<()> {
        let Dense { shape, results, embed, .. } = self.dense;
        assert!(table.outputs >= shape.vocab && table.inputs == shape.hidden, "the embeddings have the wrong shape");
        let (table, residual, width) = (table.memory.address(), self.address(Buffer::Residual), shape.hidden as u32);
        embed.launch(self.stream, (self.rows, 1), [&self.plan, &results.address(), &table, &residual, &width])
    }

    fn add_and_norm(&self, delta: Address, weight: &Memory) -> Result<()> {
        let Shape { hidden, norm_epsilon, .. } = self.dense.shape;
        assert_eq!(weight.bytes, 4 * hidden, "a norm's weights have the wrong length");
        let (residual, normed) = (self.address(Buffer::Residual), self.address(Buffer::Normed));
        let (weight, width) = (weight.address(), hidden as u32);
        let kernel = &self.dense.add_and_norm;
        kernel.launch(self.stream, (self.rows, 1), [&residual, &delta, &weight, &normed, &width, &norm_epsilon])
    }

    fn multiply(&self, from: Buffer, matrix: &Matrix, to: Buffer, rows: usize) -> Result<()> {
        let buffers = &self.dense.buffers;
        let widths = (buffers.width(from), buffers.width(to));
        assert_eq!((matrix.inputs, matrix.outputs), widths, "the matrix does not lead from {from:?} to {to:?}");
        let (input, output, f32_output) = (buffers.address(from), buffers.address(to), buffers.is_f32(to));
        self.dense.matmul.multiply(self.stream, &Product { matrix, rows, input, output, f32_output })
    }

    fn gated_linear(&self, gate_up: &Matrix) -> Result<()> {
        self.multiply(Buffer::Normed, gate_up, Buffer::GateUp, self.rows)?;
        let width = self.dense.shape.intermediate;
        let grid = (self.rows, width.div_ceil(ROW_MULTIPLE * THREADS));
        let (from, to) = (self.address(Buffer::GateUp), self.address(Buffer::Activated));
        self.dense.activate.launch(self.stream, grid, [&from, &to, &(width as u32)])
    }

    fn pick(&self, head: &Matrix) -> Result<()> {
        let Dense { shape, buffers, results, gather_picked, pick, .. } = self.dense;
        let (plan, section, words) = (self.plan, Section::Picks.index(), picks::RECORD_WORDS as u32);
        let [normed, picked, logits] = [Buffer::Normed, Buffer::Picked, Buffer::Logits].map(|x| buffers.address(x));
        let (picks, width) = (self.most(Section::Picks), shape.hidden as u32);
        for first in (0..picks).step_by(buffers.slab_rows) {
            let (rows, first) = (buffers.slab_rows.min(picks - first), first as u32);
            gather_picked.launch(
                self.stream,
                (rows, 1),
                [&plan, &section, &words, &first, &normed, &picked, &width],
            )?;
            self.multiply(Buffer::Picked, head, Buffer::Logits, rows)?;
            pick.launch(self.stream, (rows, 1), [&plan, &section, &first, &logits, &results.address()])?;
        }
        Ok(())
    }
}
