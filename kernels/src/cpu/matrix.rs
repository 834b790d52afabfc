//! Weights, packed for the matmul.
//!
//! A matrix is a run of panels. A panel is two registers' worth of outputs, low and high: `[input][2 * lanes]` 16-bit
//! values, with the inputs padded to whole blocks. A gated matrix has gate outputs low and the same up outputs high.
//! A paired matrix is `[input / 2][2 * lanes]` words, each with two inputs, as its [`Pairing`] says.
//! The panels of a bf16 matrix are kept [compact](super::compact), unless that would take too many patches.

use std::slice;
use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use half::{bf16, f16};

use super::Path;
use super::compact::{BASES, PLANES, Panel, Patch, STRIPE};
use super::head_start::Streams;
use super::memory::{Address, BLOCK, Memory};
use super::pairs::Pairing;
use super::pool::Pool;
use super::reading::Reading;
use super::vector::LINE;
use crate::reference::{CHAIN, LEAST_OPERAND};
use crate::{BackendError, Dtype, Tensor};

/// Inputs that are packed at a time, so that what is being transposed stays in the first cache.
const PACK_INPUTS: usize = 4 * (2 * CHAIN);
/// Panels that are worth a task.
const PACK_PANELS: usize = 4;
/// A patch costs a mispredicted branch, so with fewer weights for each a compact matrix would be the slower.
const WEIGHTS_PER_PATCH: usize = 512;
/// How far ahead weights are prefetched: in each plane, and in a single run.
const PLANE_AHEAD_BYTES: usize = 4 * LINE;
pub const RUN_AHEAD_BYTES: usize = 128 * LINE;

/// A packed matrix. It lives as long as the [`Memory`] that it was packed into.
#[derive(Clone, Copy)]
pub struct Matrix {
    data: Address<u16>,
    /// If it is compact.
    patches: Option<Patches>,
    lanes: usize,
    reading: Reading,
    /// Otherwise the values are bf16.
    pub is_f16: bool,
    pub pairing: Option<Pairing>,
    pub is_gated: bool,
    pub inputs: usize,
    pub outputs: usize,
}

/// All the patches of a matrix, and where those of each panel start.
type Patches = (Address<Patch>, Address<usize>);

impl Matrix {
    /// Packs `parts` one after another or, if `is_gated`, the gate and the up matrix side by side.
    pub fn pack(
        parts: &[Tensor<'_>],
        is_gated: bool,
        &Path { lanes, pairing, reading, .. }: &Path,
        memory: &mut Memory,
        pool: &mut Pool,
    ) -> Result<Self, BackendError> {
        check_parts(parts, is_gated)?;
        let outputs = if is_gated { parts[0].rows } else { parts.iter().map(|part| part.rows).sum() };
        let (inputs, is_f16) = (parts[0].columns, parts[0].dtype == Dtype::F16);
        let (data, pairing) = (Address(std::ptr::null_mut()), pairing.filter(|_| !is_f16));
        let mut matrix = Self { data, patches: None, lanes, reading, is_f16, pairing, is_gated, inputs, outputs };
        matrix.data = memory.take(matrix.room())?;
        if !is_f16 {
            matrix.patches = matrix.pack_compact(parts, memory, pool)?;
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
        parts: &[Tensor<'_>],
        memory: &mut Memory,
        pool: &mut Pool,
    ) -> Result<Option<Patches>, BackendError> {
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
        Ok(Some((memory.keep(&patches)?, memory.keep(&starts)?)))
    }

    pub fn is_compact(&self) -> bool {
        self.patches.is_some()
    }

    /// Those of a panel of a compact matrix.
    pub fn patches(&self, panel: usize) -> &[Patch] {
        let (patches, starts) = self.patches.expect("the matrix is compact");
        assert!(panel < self.panels());
        // SAFETY: there is a start for each panel, and one for the end.
        unsafe { slice::from_raw_parts(patches.at(*starts.at(panel)), *starts.at(panel + 1) - *starts.at(panel)) }
    }

    /// Outputs that a panel yields.
    pub fn panel_outputs(&self) -> usize {
        if self.is_gated { self.lanes } else { 2 * self.lanes }
    }

    /// They yield whole blocks, and the padding is zero.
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

    /// Values that hold the matrix in either form.
    fn room(&self) -> usize {
        self.compact_len().max(self.panels() * self.panel_len())
    }

    /// The stripes, with room for planes, and then the bases.
    fn compact_len(&self) -> usize {
        PLANES * self.plane_bytes() / size_of::<u16>() + self.panels() * BASES * 2 * self.lanes
    }

    /// An odd number of cache lines, so that the planes spread over the cache's sets.
    fn plane_bytes(&self) -> usize {
        ((self.panels() * self.run_bytes()).div_ceil(LINE) | 1) * LINE
    }

    /// One register of each of a panel's stripes.
    fn run_bytes(&self) -> usize {
        self.panel_len() / STRIPE * size_of::<u16>()
    }

    /// Its panels, each as equal runs.
    pub fn streams(&self) -> Streams {
        self.laid_out(self.is_compact())
    }

    /// The same for either form. A compact one is tried before it is known which the matrix will have.
    fn laid_out(&self, is_compact: bool) -> Streams {
        let (runs, run_bytes) = (if is_compact { PLANES } else { STRIPE }, self.run_bytes());
        let (item_stride, run_stride) = match self.reading {
            Reading::SideBySide if is_compact => (run_bytes, self.plane_bytes()),
            _ => (runs * run_bytes, run_bytes),
        };
        let (start, items, reading) = (self.data.0.addr(), self.panels(), self.reading);
        Streams { start, items, item_stride, runs, run_stride, run_bytes, reading }
    }

    /// Of a matrix that is not compact.
    pub fn panel(&self, panel: usize) -> *mut u16 {
        self.data.at(panel * self.panel_len())
    }

    pub fn compact_panel(&self, panel: usize) -> Panel {
        let (streams, width) = (self.laid_out(true), 2 * self.lanes);
        let (register_stride, stripe_stride) = streams.strides(streams.runs, width * size_of::<u16>());
        let ahead_bytes = match self.reading {
            Reading::InOrder => RUN_AHEAD_BYTES,
            Reading::SideBySide => PLANE_AHEAD_BYTES,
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
            *weight = if self.is_f16 { f16::from_bits(bits).to_f32() } else { f32::from_bits(u32::from(bits) << 16) };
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
            Self { is_f16: true, .. } => input * width + column,
            _ => input * width + column % self.lanes * 2 + column / self.lanes,
        }
    }

    /// The tensor and the row that a column of a panel comes from, unless it is padding.
    fn source<'a>(&self, parts: &[Tensor<'a>], panel: usize, column: usize) -> Option<(Tensor<'a>, usize)> {
        let mut row = panel * self.panel_outputs() + column % self.panel_outputs();
        if self.is_gated {
            return (row < self.outputs).then(|| (parts[column / self.lanes], row));
        }
        for &part in parts {
            if row < part.rows {
                return Some((part, row));
            }
            row -= part.rows;
        }
        None
    }

    fn pack_panel(&self, parts: &[Tensor<'_>], panel: usize, packed: &mut [u16]) {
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
                let bytes = &part.bytes[(row * self.inputs + first) * value_bytes(part.dtype)..];
                let own = values[..count].iter_mut();
                if part.dtype == Dtype::F32 {
                    let round = |bytes| bf16::from_f32(f32::from_le_bytes(bytes)).to_bits();
                    own.zip(bytes.as_chunks().0).for_each(|(value, &bytes)| *value = round(bytes));
                } else {
                    own.zip(bytes.as_chunks().0).for_each(|(value, &bytes)| *value = u16::from_le_bytes(bytes));
                }
                if !self.is_f16 {
                    values.iter_mut().for_each(|value| *value = if *value & 0x7fff < least { 0 } else { *value });
                }
                for (&step, &value) in steps.iter().zip(&values[..count]) {
                    packed[start.wrapping_add(step)] = value;
                }
            }
        }
    }
}

/// The exact values of `vector`, padded with zeros to whole blocks.
pub fn widen(vector: Tensor<'_>) -> Result<Vec<f32>, BackendError> {
    check_size(&vector)?;
    let halves = vector.bytes.as_chunks().0.iter();
    let mut values: Vec<f32> = match vector.dtype {
        Dtype::Bf16 => halves.map(|&bytes| bf16::from_le_bytes(bytes).to_f32()).collect(),
        Dtype::F16 => halves.map(|&bytes| f16::from_le_bytes(bytes).to_f32()).collect(),
        Dtype::F32 => vector.bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect(),
    };
    values.resize(values.len().next_multiple_of(BLOCK), 0.0);
    Ok(values)
}

fn value_bytes(dtype: Dtype) -> usize {
    if dtype == Dtype::F32 { 4 } else { 2 }
}

fn check_size(&Tensor { dtype, rows, columns, bytes }: &Tensor<'_>) -> Result<(), BackendError> {
    if bytes.is_empty() || rows.saturating_mul(columns).saturating_mul(value_bytes(dtype)) != bytes.len() {
        let len = bytes.len();
        return Err(BackendError::Unsupported(format!("a {rows} x {columns} tensor of {dtype:?} has {len} bytes")));
    }
    Ok(())
}

fn check_parts(parts: &[Tensor<'_>], is_gated: bool) -> Result<(), BackendError> {
    let first = parts.first().ok_or_else(|| BackendError::Unsupported("a matrix has no parts".to_owned()))?;
    parts.iter().try_for_each(|part| {
        check_size(part)?;
        let same_shape = part.columns == first.columns && (!is_gated || part.rows == first.rows);
        if same_shape && (part.dtype == Dtype::F16) == (first.dtype == Dtype::F16) {
            return Ok(());
        }
        let name = |part: &Tensor<'_>| format!("{} x {} of {:?}", part.rows, part.columns, part.dtype);
        Err(BackendError::Unsupported(format!("one matrix cannot have both {} and {}", name(first), name(part))))
    })
}
