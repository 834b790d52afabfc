//! Weights, repacked for the GEMM kernels.
//!
//! A matrix is a run of panels. A panel is two registers' worth of outputs, low and high: `[input][2 * lanes]` 16-bit
//! values, with the inputs padded to whole blocks. A gated matrix has gate outputs low and the same up outputs high.
//! A paired matrix is `[input / 2][2 * lanes]` words, each with two inputs, as its [`OperandLayout`] says.
//! The panels of a bf16 matrix are kept [compact](super::compact), unless that would take too many patches.
//! Those of a [quantized](super::quantized) matrix have the same columns.

use std::slice;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use baton_program::{Codes, Dtype, Quantization, QuantizedRow, Tensor};
use half::{bf16, f16};

use super::IsaKernels;
use super::compact::{BASES, PLANES, Panel, Patch, STRIPE};
use super::memory::{BLOCK, BumpAllocator, SendPtr};
use super::operands::OperandLayout;
use super::prefetch::WeightStreams;
use super::quantized::Layout;
use super::read_order::ReadOrder;
use super::thread_pool::ThreadPool;
use super::vector::LINE;
use crate::BackendError;
use crate::reference::{CHAIN, LEAST_OPERAND};

/// Inputs that are packed at a time, so that what is being transposed stays in the L1 cache.
const PACK_INPUTS: usize = 4 * (2 * CHAIN);
/// Panels that are worth a task.
const PACK_PANELS: usize = 4;
/// A patch costs a mispredicted branch, so with fewer weights for each a compact matrix would be the slower.
const WEIGHTS_PER_PATCH: usize = 512;
/// How far ahead weights are prefetched: in each plane, and in a single run.
const PLANE_AHEAD_BYTES: usize = 4 * LINE;
pub const RUN_AHEAD_BYTES: usize = 128 * LINE;

/// A packed matrix. It lives as long as the [`BumpAllocator`] that it was packed into.
#[derive(Clone, Copy)]
pub struct Matrix {
    data: SendPtr<u16>,
    pub packing: Packing,
    lanes: usize,
    read_order: ReadOrder,
    pub operands: OperandLayout,
    pub is_gated: bool,
    pub inputs: usize,
    pub outputs: usize,
}

/// How a packed matrix keeps its weights. Every `WeightFormat` converts to one of these.
#[derive(Clone, Copy)]
pub enum Packing {
    /// bf16, in 12 bits a weight. It has all the patches of the matrix, and where those of each panel start.
    Compact(SendPtr<Patch>, SendPtr<usize>),
    Bf16,
    F16,
    Integers(Layout),
}

impl Matrix {
    /// Packs `parts` one after another or, if `is_gated`, the gate and the up matrix side by side. Each run of parts that
    /// are multiplied alike becomes a matrix of its own, called a segment.
    pub fn pack(
        parts: &[Tensor],
        is_gated: bool,
        kernels: &IsaKernels,
        memory: &mut BumpAllocator,
        pool: &mut ThreadPool,
    ) -> Result<Vec<Self>, BackendError> {
        let kind = |part: &Tensor| (integers(part), part.format().half_type());
        if is_gated && kind(&parts[0]) != kind(&parts[1]) {
            let [gate, up] = [0, 1].map(|part| parts[part].format());
            return Err(BackendError::Unsupported(format!("one matrix cannot have both {gate} and {up} weights")));
        }
        let pack = |parts: &[Tensor]| {
            let outputs = if is_gated { parts[0].rows() } else { parts.iter().map(Tensor::rows).sum() };
            let (&IsaKernels { lanes, operands, read_order, .. }, inputs) = (kernels, parts[0].columns());
            let (data, packing) = (SendPtr(std::ptr::null_mut()), Packing::Bf16);
            let matrix = Self { data, packing, lanes, read_order, operands, is_gated, inputs, outputs };
            match kind(&parts[0]) {
                (Some(quantization), _) => {
                    matrix.pack_integers(Layout::new(quantization, inputs, kernels.integers), parts, memory, pool)
                }
                (None, Dtype::F16) => Self { packing: Packing::F16, operands: OperandLayout::Plain, ..matrix }
                    .pack_floats(parts, memory, pool),
                (None, _) => {
                    let parts: Vec<_> = parts.iter().map(|part| part.dequantized(Dtype::Bf16)).collect();
                    matrix.pack_floats(&parts, memory, pool)
                }
            }
        };
        parts.chunk_by(|first, second| kind(first) == kind(second)).map(pack).collect()
    }

    fn pack_integers(
        self,
        layout: Layout,
        parts: &[Tensor],
        memory: &mut BumpAllocator,
        pool: &mut ThreadPool,
    ) -> Result<Self, BackendError> {
        let (packing, lanes) = (Packing::Integers(layout), layout.kernel.lanes);
        let mut matrix = Self { packing, lanes, operands: OperandLayout::Int8, ..self };
        matrix.data = SendPtr(memory.take::<u8>(matrix.bytes())?.0.cast());
        pool.run(matrix.panels(), PACK_PANELS, &|panels| {
            let mut row = QuantizedRow::new(layout.quantization, matrix.inputs);
            for panel in panels {
                // SAFETY: the panel is in the matrix, and only this task has it.
                let packed =
                    unsafe { slice::from_raw_parts_mut(matrix.quantized_panel(&layout, panel), layout.panel_bytes) };
                for column in 0..2 * lanes {
                    if let Some((part, index)) = matrix.source(parts, panel, column) {
                        part.read_quantized(index, &mut row);
                        layout.pack(&row, column, packed);
                    }
                }
            }
        });
        Ok(matrix)
    }

    fn pack_floats(
        self,
        parts: &[Tensor],
        memory: &mut BumpAllocator,
        pool: &mut ThreadPool,
    ) -> Result<Self, BackendError> {
        let mut matrix = self;
        matrix.data = memory.take(matrix.room())?;
        if matches!(matrix.packing, Packing::Bf16) {
            matrix.packing = matrix.pack_compact(parts, memory, pool)?.unwrap_or(Packing::Bf16);
        }
        if !matrix.is_compact() {
            pool.run(matrix.panels(), PACK_PANELS, &|panels| {
                for panel in panels {
                    // SAFETY: the panel is in the matrix, and only this task has it.
                    let packed = unsafe { slice::from_raw_parts_mut(matrix.panel(panel), matrix.panel_len()) };
                    matrix.pack_panel(parts, panel, packed);
                }
            });
        }
        Ok(matrix)
    }

    /// Fills the start of the room that was last taken and gives back the rest, unless there are too many patches.
    fn pack_compact(
        &self,
        parts: &[Tensor],
        memory: &mut BumpAllocator,
        pool: &mut ThreadPool,
    ) -> Result<Option<Packing>, BackendError> {
        let len = self.panel_len();
        let (count, limit) = (AtomicUsize::new(0), self.panels() * len / WEIGHTS_PER_PATCH);
        let compress = if self.lanes == BLOCK { Panel::compress::<{ 2 * BLOCK }> } else { Panel::compress::<BLOCK> };
        let lists = vec![OnceLock::new(); self.panels()];
        pool.run(self.panels(), PACK_PANELS, &|panels| {
            let mut whole = vec![0; len];
            for panel in panels.take_while(|_| count.load(Relaxed) <= limit) {
                self.pack_panel(parts, panel, &mut whole);
                // SAFETY: the panel is in the room, and only this task has it.
                let patches = unsafe { compress(&self.compact_panel(panel), &whole) };
                count.fetch_add(lists[panel].get_or_init(|| patches).len() - 1, Relaxed);
            }
        });
        if count.into_inner() > limit {
            return Ok(None);
        }
        memory.give_back::<u16>(self.room() - self.compact_len());
        let (mut patches, mut starts) = (Vec::new(), vec![0]);
        for list in lists {
            patches.extend(list.into_inner().expect("every panel is packed"));
            starts.push(patches.len());
        }
        Ok(Some(Packing::Compact(memory.keep(&patches)?, memory.keep(&starts)?)))
    }

    pub fn is_compact(&self) -> bool {
        matches!(self.packing, Packing::Compact(..))
    }

    /// Bytes of its panels, without the few patches.
    pub fn bytes(&self) -> usize {
        match &self.packing {
            Packing::Compact(..) => size_of::<u16>() * self.compact_len(),
            Packing::Bf16 | Packing::F16 => size_of::<u16>() * self.panels() * self.panel_len(),
            Packing::Integers(layout) => self.panels() * layout.panel_bytes,
        }
    }

    /// The patches of one panel of a compact matrix.
    pub fn patches(&self, panel: usize) -> &[Patch] {
        let Packing::Compact(patches, starts) = self.packing else { panic!("the matrix is not compact") };
        assert!(panel < self.panels());
        // SAFETY: there is a start for each panel, and one for the end.
        unsafe { slice::from_raw_parts(patches.at(*starts.at(panel)), *starts.at(panel + 1) - *starts.at(panel)) }
    }

    /// Outputs that a panel yields.
    pub fn panel_outputs(&self) -> usize {
        if self.is_gated { self.lanes } else { 2 * self.lanes }
    }

    /// The number of panels. Together they yield whole blocks of outputs, and the padding is zero.
    pub fn panels(&self) -> usize {
        self.outputs.next_multiple_of(BLOCK).div_ceil(self.panel_outputs())
    }

    /// Inputs in one block of its operands.
    pub fn block_inputs(&self) -> usize {
        if self.operands == OperandLayout::Plain { BLOCK } else { 2 * BLOCK }
    }

    /// Blocks in a row of its operands.
    pub fn blocks(&self) -> usize {
        self.inputs.div_ceil(self.block_inputs())
    }

    /// Weights in a panel.
    pub fn panel_len(&self) -> usize {
        self.blocks() * self.block_inputs() * 2 * self.lanes
    }

    /// The 16-bit values needed to hold the matrix, whether it is compact or not.
    fn room(&self) -> usize {
        self.compact_len().max(self.panels() * self.panel_len())
    }

    /// The 16-bit values in a compact matrix: the stripes, with room for planes, and then the bases.
    fn compact_len(&self) -> usize {
        PLANES * self.plane_bytes() / size_of::<u16>() + self.panels() * BASES * 2 * self.lanes
    }

    /// A plane is an odd number of cache lines, so that the planes spread over the cache's sets.
    fn plane_bytes(&self) -> usize {
        ((self.panels() * self.run_bytes()).div_ceil(LINE) | 1) * LINE
    }

    /// Bytes in a run, which has one register of each of a panel's stripes.
    fn run_bytes(&self) -> usize {
        self.panel_len() / STRIPE * size_of::<u16>()
    }

    /// The matrix as the prefetcher sees it: panels, each made of equal runs.
    pub fn streams(&self) -> WeightStreams {
        let Packing::Integers(Layout { panel_bytes, .. }) = self.packing else {
            return self.laid_out(self.is_compact());
        };
        let (run_bytes, read_order) = (panel_bytes / STRIPE, ReadOrder::Sequential);
        WeightStreams { item_stride: panel_bytes, run_stride: run_bytes, run_bytes, read_order, ..self.laid_out(false) }
    }

    /// As [`streams`](Self::streams), for either form. Packing tries the compact form before it knows which the matrix
    /// will have.
    fn laid_out(&self, is_compact: bool) -> WeightStreams {
        let (runs, run_bytes) = (if is_compact { PLANES } else { STRIPE }, self.run_bytes());
        let (item_stride, run_stride) = match self.read_order {
            ReadOrder::Interleaved if is_compact => (run_bytes, self.plane_bytes()),
            _ => (runs * run_bytes, run_bytes),
        };
        let (start, items, read_order) = (self.data.0.addr(), self.panels(), self.read_order);
        WeightStreams { start, items, item_stride, runs, run_stride, run_bytes, read_order }
    }

    /// The start of a panel of a matrix that is not compact.
    pub fn panel(&self, panel: usize) -> *mut u16 {
        self.data.at(panel * self.panel_len())
    }

    /// The start of a panel of a matrix that has this `layout`.
    pub fn quantized_panel(&self, layout: &Layout, panel: usize) -> *mut u8 {
        self.data.0.cast::<u8>().wrapping_add(panel * layout.panel_bytes)
    }

    pub fn compact_panel(&self, panel: usize) -> Panel {
        let (streams, width) = (self.laid_out(true), 2 * self.lanes);
        let (register_stride, stripe_stride) = streams.strides(streams.runs, width * size_of::<u16>());
        let ahead_bytes = match self.read_order {
            ReadOrder::Sequential => RUN_AHEAD_BYTES,
            ReadOrder::Interleaved => PLANE_AHEAD_BYTES,
        };
        let bases = self.data.at(panel * BASES * width).wrapping_byte_add(PLANES * self.plane_bytes());
        let start = self.data.0.wrapping_byte_add(panel * streams.item_stride);
        Panel { bases, start, register_stride, stripe_stride, ahead_bytes, width }
    }

    /// The weights of one output of a matrix that is not gated.
    pub fn read_output(&self, output: usize, weights: &mut [f32]) {
        assert!(!self.is_gated && output < self.outputs && weights.len() == self.inputs);
        let (panel, column) = (output / (2 * self.lanes), output % (2 * self.lanes));
        if let Packing::Integers(layout) = &self.packing {
            // SAFETY: the panel is in the matrix.
            let packed = unsafe { slice::from_raw_parts(self.quantized_panel(layout, panel), layout.panel_bytes) };
            let row = layout.read(packed, column, self.inputs);
            return weights.iter_mut().zip(row.values()).for_each(|(weight, value)| *weight = value);
        }
        let compact = self.is_compact().then(|| (self.compact_panel(panel), self.patches(panel)));
        for (input, weight) in weights.iter_mut().enumerate() {
            let slot = self.slot(input, column);
            // SAFETY: the output is in the matrix.
            let bits = unsafe {
                match compact {
                    Some((compact, patches)) => compact.value(patches, slot),
                    None => self.panel(panel).add(slot).read(),
                }
            };
            *weight = match self.packing {
                Packing::F16 => f16::from_bits(bits).to_f32(),
                _ => f32::from_bits(u32::from(bits) << 16),
            };
        }
    }

    /// Where a panel keeps a weight. For bf16 that is not paired, a low and a high column share each 32-bit lane, so that
    /// one load, one shift and one mask widen both.
    fn slot(&self, input: usize, column: usize) -> usize {
        let width = 2 * self.lanes;
        match self {
            Self { operands: OperandLayout::Neighbours, .. } => (input / 2 * width + column) * 2 + 1 - input % 2,
            Self { operands: OperandLayout::Chains, .. } => {
                ((input / (2 * CHAIN) * CHAIN + input % CHAIN) * width + column) * 2 + input / CHAIN % 2
            }
            Self { packing: Packing::F16, .. } => input * width + column,
            _ => input * width + column % self.lanes * 2 + column / self.lanes,
        }
    }

    /// The tensor and the row that a column of a panel comes from, unless it is padding.
    fn source<'a>(&self, parts: &'a [Tensor], panel: usize, column: usize) -> Option<(&'a Tensor, usize)> {
        let mut row = panel * self.panel_outputs() + column % self.panel_outputs();
        if self.is_gated {
            return (row < self.outputs).then(|| (&parts[column / self.lanes], row));
        }
        for part in parts {
            if row < part.rows() {
                return Some((part, row));
            }
            row -= part.rows();
        }
        None
    }

    fn pack_panel(&self, parts: &[Tensor], panel: usize, packed: &mut [u16]) {
        packed.fill(0);
        let width = 2 * self.lanes;
        let source = |column| Some((self.slot(0, column), self.source(parts, panel, column)?));
        // Columns differ only in where their first weight is.
        let steps: [usize; PACK_INPUTS] =
            std::array::from_fn(|input| self.slot(input, 0).wrapping_sub(self.slot(0, 0)));
        let sources: Vec<_> = (0..width).filter_map(source).collect();
        let (mut values, least) = ([0; PACK_INPUTS], bf16::from_f32(LEAST_OPERAND).to_bits());
        for (first, packed) in (0..self.inputs).step_by(PACK_INPUTS).zip(packed.chunks_mut(PACK_INPUTS * width)) {
            let count = PACK_INPUTS.min(self.inputs - first);
            for &(start, (part, row)) in &sources {
                part.read_halves(row, first, &mut values[..count]);
                if !matches!(self.packing, Packing::F16) {
                    values.iter_mut().for_each(|value| *value = if *value & 0x7fff < least { 0 } else { *value });
                }
                for (&step, &value) in steps.iter().zip(&values[..count]) {
                    packed[start.wrapping_add(step)] = value;
                }
            }
        }
    }
}

/// How `part` is quantized, if its codes are integers.
fn integers(part: &Tensor) -> Option<Quantization> {
    part.format().quantization().filter(|quantization| quantization.codes != Codes::Fp8)
}
