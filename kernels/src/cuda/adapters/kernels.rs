//! The host's side of adapters.cu. Its launches depend only on the number of rows, so one graph serves any adapters.

use std::ops::Range;
use std::sync::Arc;

use baton_program::{Activation, MatrixId, Op, Program};

use super::image::{BLOCK_RANKS, most_ranks};
use crate::cuda::compiler::{Source, files};
use crate::cuda::driver::{Address, DeviceMemory, Kernel, Module, Parameter, Result, Stream};
use crate::cuda::matmul::Gating;
use crate::cuda::weights::ROW_MULTIPLE;

const THREADS: usize = 256;
/// The rows of a `RowTile`.
pub(super) const TILE_ROWS: usize = 16;
/// A grid has blocks for this many tiles that are not full. Any more wait for their turn.
const SPARE_TILES: usize = 16;
const MOST_GRID_TILES: usize = 4096;
/// Blocks that share the rows of one A.
const RANK_BLOCKS: usize = 128 / BLOCK_RANKS;
/// Gates and ups that a product would have activated itself are kept for this many rows at a time, to bound their memory.
pub(in crate::cuda) const GATED_ROWS: usize = 512;

pub(in crate::cuda) fn source() -> Source {
    Source { name: "adapters", text: files!("fragments.cuh", "adapters.cu"), defines: Vec::new() }
}

/// How the values of a product lie in a row.
#[derive(Clone, Copy, PartialEq)]
#[repr(u32)]
pub(in crate::cuda) enum Form {
    Bf16,
    F32,
    /// f32, with eight gates and then their eight ups.
    GatedStrips,
}

/// As in adapters.cu.
#[repr(C)]
pub(in crate::cuda) struct Product {
    values: Address,
    first_row: u32,
    end_row: u32,
    units: u32,
    form: Form,
}

impl Parameter for Product {}

impl Product {
    /// `values` has these `rows` of the step, each with the `outputs` of a matrix.
    pub fn new(values: Address, rows: Range<usize>, outputs: usize, form: Form) -> Self {
        let [first_row, end_row, units] = [rows.start, rows.end, outputs / ROW_MULTIPLE].map(|x| x as u32);
        Self { values, first_row, end_row, units, form }
    }
}

/// The kernels and the workspace that a back end's adapters share.
pub(in crate::cuda) struct AdapterKernels {
    shrink: Kernel,
    expand: Kernel,
    activate_strips: Kernel,
    /// Each row's product with A, in bf16.
    reduced: DeviceMemory,
    reduced_units: u32,
    /// Room for [`GATED_ROWS`] rows in any form.
    pub gate_up: DeviceMemory,
}

impl AdapterKernels {
    pub fn new(module: &Arc<Module>, stream: &Stream, program: &Program, max_rows: usize) -> Result<Self> {
        let ranks = program.adaptable_matrices().into_iter().map(|id| most_ranks(&program.matrices[id.0])).max();
        let gates = program.ops.iter().filter_map(|op| match *op {
            Op::GatedLinear { output, .. } => Some(program.own_columns(output).len()),
            _ => None,
        });
        let (ranks, gates) = (ranks.unwrap_or(0), gates.max().unwrap_or(0));
        let allocate = |bytes| DeviceMemory::new(&stream.context, bytes, "the adapters' workspace");
        Ok(Self {
            shrink: module.kernel(c"shrink", THREADS, 0)?,
            expand: module.kernel(c"expand", THREADS, 0)?,
            activate_strips: module.kernel(c"activate_strips", THREADS, 0)?,
            reduced: allocate(2 * max_rows * ranks)?,
            reduced_units: (ranks / ROW_MULTIPLE) as u32,
            gate_up: allocate(4 * max_rows.min(GATED_ROWS) * 2 * gates)?,
        })
    }

    /// Activates `rows` rows of [`Form::GatedStrips`] in [`gate_up`](Self::gate_up), each of `width` gates.
    pub fn activate_strips(
        &self,
        stream: &Stream,
        [rows, width]: [usize; 2],
        activation: Activation,
        output: Address,
    ) -> Result<()> {
        self.activate_strips.launch(
            stream,
            (rows, width.div_ceil(ROW_MULTIPLE * THREADS)),
            [&self.gate_up.address(), &output, &(width as u32), &Gating::from(activation)],
        )
    }
}

/// The adapters of a step.
#[derive(Clone, Copy)]
pub(in crate::cuda) struct StepAdapters<'a> {
    pub kernels: &'a AdapterKernels,
    /// The `RowTiles` in the step's plan.
    pub tiles: Address,
    /// The step's rows, padding included.
    pub rows: usize,
}

impl StepAdapters<'_> {
    /// Multiplies the adapted rows of `input`, which has `inputs` values in each, by their A for `matrix`.
    pub fn shrink(&self, stream: &Stream, matrix: MatrixId, input: Address, inputs: usize) -> Result<()> {
        let AdapterKernels { shrink, reduced, reduced_units, .. } = self.kernels;
        let [matrix, input_units] = [matrix.0, inputs / ROW_MULTIPLE].map(|x| x as u32);
        shrink.launch(
            stream,
            (RANK_BLOCKS, self.grid_tiles()),
            [&self.tiles, &matrix, &input, &input_units, &reduced.address(), reduced_units],
        )
    }

    /// Multiplies what [`shrink`](Self::shrink) gave last by each row's B, and adds that to `product`.
    pub fn expand(&self, stream: &Stream, matrix: MatrixId, product: &Product) -> Result<()> {
        let AdapterKernels { expand, reduced, reduced_units, .. } = self.kernels;
        expand.launch(
            stream,
            ((product.units as usize * ROW_MULTIPLE).div_ceil(THREADS), self.grid_tiles()),
            [&self.tiles, &(matrix.0 as u32), &reduced.address(), reduced_units, product],
        )
    }

    fn grid_tiles(&self) -> usize {
        self.rows.min(self.rows / TILE_ROWS + SPARE_TILES).min(MOST_GRID_TILES)
    }
}
