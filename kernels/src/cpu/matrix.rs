//! Weights, repacked for the GEMM kernels.
//!
//! A matrix is a run of panels. A panel is two registers' worth of outputs, low and high: `[input][2 * lanes]` 16-bit
//! values, with the inputs padded to whole blocks. A gated matrix has gate outputs low and the same up outputs high.
//! A paired matrix is `[input / 2][2 * lanes]` words, each with two inputs, as its [`Pairing`] says.
//! The panels of a bf16 matrix are kept [compact](super::compact), unless that would take too many patches.

use std::slice;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use baton_program::{Dtype, Tensor};
use half::{bf16, f16};

use super::IsaKernels;
use super::compact::{BASES, PLANES, Panel, Patch, STRIPE};
use super::memory::{BLOCK, BumpAllocator, SendPtr};
use super::prefetch::WeightStreams;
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
    pub pairing: Option<Pairing>,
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
}

/// Which two inputs share a word, in a matrix and in its operands.
#[derive(Clone, Copy, PartialEq, Eq)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub enum Pairing {
    /// An even input is high and the next one low, since `Vector::dot_pairs` adds both to one chain.
    Neighbours,
    /// An input is low and the same input of the next chain high, since AMX keeps a chain for each half.
    Chains,
}

impl Matrix {
    /// Packs `parts` one after another or, if `is_gated`, the gate and the up matrix side by side.
    pub fn pack(
        parts: &[Tensor],
        is_gated: bool,
        &IsaKernels { lanes, pairing, read_order, .. }: &IsaKernels,
        memory: &mut BumpAllocator,
        pool: &mut ThreadPool,
    ) -> Result<Self, BackendError> {
        let packing = if half_type(parts)? == Dtype::F16 { Packing::F16 } else { Packing::Bf16 };
        let outputs = if is_gated { parts[0].rows() } else { parts.iter().map(Tensor::rows).sum() };
        let (inputs, is_bf16) = (parts[0].columns(), matches!(packing, Packing::Bf16));
        let (data, pairing) = (SendPtr(std::ptr::null_mut()), pairing.filter(|_| is_bf16));
        let mut matrix = Self { data, packing, lanes, read_order, pairing, is_gated, inputs, outputs };
        matrix.data = memory.take(matrix.room())?;
        if is_bf16 {
            matrix.packing = matrix.pack_compact(parts, memory, pool)?.unwrap_or(packing);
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
        size_of::<u16>() * if self.is_compact() { self.compact_len() } else { self.panels() * self.panel_len() }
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
        if self.pairing.is_some() { 2 * BLOCK } else { BLOCK }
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
        self.laid_out(self.is_compact())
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
                Packing::Compact(..) | Packing::Bf16 => f32::from_bits(u32::from(bits) << 16),
            };
        }
    }

    /// Where a panel keeps a weight. For bf16 that is not paired, a low and a high column share each 32-bit lane, so that
    /// one load, one shift and one mask widen both.
    fn slot(&self, input: usize, column: usize) -> usize {
        let width = 2 * self.lanes;
        match self {
            Self { pairing: Some(Pairing::Neighbours), .. } => (input / 2 * width + column) * 2 + 1 - input % 2,
            Self { pairing: Some(Pairing::Chains), .. } => {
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

/// The 16-bit type that all `parts` of a matrix are multiplied in.
fn half_type(parts: &[Tensor]) -> Result<Dtype, BackendError> {
    let first = parts[0].format();
    match parts.iter().map(Tensor::format).find(|other| other.half_type() != first.half_type()) {
        Some(other) => {
            Err(BackendError::Unsupported(format!("one matrix cannot have both {first} and {other} weights")))
        }
        None => Ok(first.half_type()),
    }
}
