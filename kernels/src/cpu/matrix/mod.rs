//! Weights, repacked for the GEMM kernels.
//!
//! A matrix is a run of panels. A panel is two registers' worth of outputs, low and high: `[input][2 * lanes]` 16-bit
//! values, with the inputs padded to whole blocks. A gated matrix has gate outputs low and the same up outputs high.
//! A paired matrix is `[input / 2][2 * lanes]` words, each with two inputs, as its [`OperandLayout`] says.
//! The panels of a bf16 matrix are kept [compact](super::compact), unless that would take too many patches.
//! Those of an [FP8](super::fp8) matrix expand to f16, or to bf16 if it is paired. Those of a
//! [quantized](super::quantized) matrix have the same columns.

pub mod image;
mod pack;

use std::slice;

use baton_program::fp8_e4m3;
use half::f16;

use super::compact::{self, BASES, Panel, Patch};
use super::fp8;
use super::memory::{BLOCK, SendPtr};
use super::planes::{Planes, STRIPE};
use super::prefetch::{RUN_AHEAD_BYTES, WeightStreams};
use super::quantized::Layout;
use super::read_order::ReadOrder;
use super::vector::LINE;
use crate::reference::CHAIN;

/// How far ahead weights are prefetched in each plane.
const PLANE_AHEAD_BYTES: usize = 4 * LINE;

/// A packed matrix. It lives as long as the [allocator](super::memory::BumpAllocator) that it was packed into,
/// or the [image] that it was read from.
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
    Fp8(Scales),
    Integers(Layout),
}

/// What a cache line of a product's inputs holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub enum OperandLayout {
    /// 16 operands, as f32.
    Plain,
    /// 32 in pairs. An even input is high and the next one low, since `Vector::dot_pairs` adds both to one chain.
    Neighbours,
    /// 32 in pairs. An input is low and the same input of the next chain high, since AMX keeps a chain for each half.
    Chains,
    /// An `Int8Block`.
    Int8,
}

/// The scales of an FP8 matrix: `[panel][run][column]`.
#[derive(Clone, Copy)]
pub struct Scales {
    values: SendPtr<f32>,
    /// Inputs that share one.
    pub run: usize,
    /// Runs in a row.
    runs: usize,
}

impl Matrix {
    pub fn is_compact(&self) -> bool {
        matches!(self.packing, Packing::Compact(..))
    }

    /// Whether its panels are kept in [planes](super::planes), and so must be expanded.
    pub fn has_planes(&self) -> bool {
        self.runs() < STRIPE
    }

    /// Whether its panels are f16, once they are expanded.
    pub fn is_f16(&self) -> bool {
        matches!(self.packing, Packing::F16 | Packing::Fp8(_)) && self.operands == OperandLayout::Plain
    }

    /// Bytes of its panels, without the few patches.
    pub fn bytes(&self) -> usize {
        match &self.packing {
            Packing::Compact(..) => size_of::<u16>() * self.compact_len(),
            Packing::Bf16 | Packing::F16 => size_of::<u16>() * self.panels() * self.panel_len(),
            Packing::Fp8(scales) => {
                self.panels() * (self.panel_len() + scales.runs * 2 * self.lanes * size_of::<f32>())
            }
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

    /// The first of a panel's `scales`.
    pub fn scales(&self, scales: Scales, panel: usize) -> *mut f32 {
        scales.values.at(panel * scales.runs * 2 * self.lanes)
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

    /// The 16-bit values in a compact matrix: the stripes, with room for planes, and then the bases.
    fn compact_len(&self) -> usize {
        compact::PLANES * self.plane_bytes() / size_of::<u16>() + self.panels() * BASES * 2 * self.lanes
    }

    /// The 16-bit values in an FP8 matrix: the stripes, with room for planes.
    fn fp8_len(&self) -> usize {
        fp8::PLANES * self.plane_bytes() / size_of::<u16>()
    }

    /// A plane is an odd number of cache lines, so that the planes spread over the cache's sets.
    fn plane_bytes(&self) -> usize {
        ((self.panels() * self.run_bytes()).div_ceil(LINE) | 1) * LINE
    }

    /// Registers that hold a stripe. A panel has a run for each.
    fn runs(&self) -> usize {
        match self.packing {
            Packing::Compact(..) => compact::PLANES,
            Packing::Fp8(_) => fp8::PLANES,
            Packing::Bf16 | Packing::F16 | Packing::Integers(_) => STRIPE,
        }
    }

    /// Bytes in a run, which has one register of each of a panel's stripes.
    fn run_bytes(&self) -> usize {
        self.panel_len() / STRIPE * size_of::<u16>()
    }

    /// The matrix as the prefetcher sees it: panels, each made of equal runs.
    pub fn streams(&self) -> WeightStreams {
        let (runs, run_bytes, read_order) = match &self.packing {
            Packing::Integers(layout) => (STRIPE, layout.panel_bytes / STRIPE, ReadOrder::Sequential),
            _ => (self.runs(), self.run_bytes(), self.read_order),
        };
        let (item_stride, run_stride) = match read_order {
            ReadOrder::Interleaved if self.has_planes() => (run_bytes, self.plane_bytes()),
            _ => (runs * run_bytes, run_bytes),
        };
        let (start, items) = (self.data.0.addr(), self.panels());
        WeightStreams { start, items, item_stride, runs, run_stride, run_bytes, read_order }
    }

    /// The start of a panel of a matrix of 16-bit weights.
    pub fn panel(&self, panel: usize) -> *mut u16 {
        self.data.at(panel * self.panel_len())
    }

    /// The start of a panel of a matrix that has this `layout`.
    pub fn quantized_panel(&self, layout: &Layout, panel: usize) -> *mut u8 {
        self.data.0.cast::<u8>().wrapping_add(panel * layout.panel_bytes)
    }

    /// A panel of a matrix that [has planes](Self::has_planes).
    pub fn planes(&self, panel: usize) -> Planes {
        let (streams, width) = (self.streams(), 2 * self.lanes);
        let (register_stride, stripe_stride) = streams.strides(streams.runs, width * size_of::<u16>());
        let ahead_bytes = match self.read_order {
            ReadOrder::Sequential => RUN_AHEAD_BYTES,
            ReadOrder::Interleaved => PLANE_AHEAD_BYTES,
        };
        let start = self.data.0.wrapping_byte_add(panel * streams.item_stride);
        Planes { start, register_stride, stripe_stride, ahead_bytes, width }
    }

    pub fn compact_panel(&self, panel: usize) -> Panel {
        let bases =
            self.data.at(panel * BASES * 2 * self.lanes).wrapping_byte_add(compact::PLANES * self.plane_bytes());
        Panel { bases, planes: self.planes(panel) }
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
        if let Packing::Fp8(scales) = self.packing {
            let (planes, first_scale) = (self.planes(panel), self.scales(scales, panel));
            for (run, weights) in weights.chunks_mut(scales.run).enumerate() {
                for (input, weight) in (run * scales.run..).zip(weights) {
                    // SAFETY: the output is in the matrix.
                    *weight = unsafe {
                        fp8_e4m3(fp8::code(&planes, self.slot(input, column)))
                            * *first_scale.add(run * planes.width + column)
                    };
                }
            }
            return;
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
        let (word, half) = match self.operands {
            OperandLayout::Neighbours => (input / 2, 1 - input % 2),
            OperandLayout::Chains => (input / (2 * CHAIN) * CHAIN + input % CHAIN, input / CHAIN % 2),
            _ if self.is_f16() => return input * width + column,
            _ => return input * width + column % self.lanes * 2 + column / self.lanes,
        };
        match self.packing {
            // Expanding makes each lane's pair from the two halves of a register.
            Packing::Fp8(_) => (2 * word + column / self.lanes) * width + half * self.lanes + column % self.lanes,
            _ => (word * width + column) * 2 + half,
        }
    }
}
