//! Packs a checkpoint's tensors into panels, on all threads.

use std::sync::OnceLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::{ptr, slice};

use baton_program::{Codes, Dtype, Quantization, QuantizedRow, Tensor};
use half::bf16;

use super::{Matrix, OperandLayout, Packing, Scales};
use crate::BackendError;
use crate::cpu::compact::Panel;
use crate::cpu::memory::{BLOCK, BumpAllocator, SendPtr};
use crate::cpu::quantized::Layout;
use crate::cpu::thread_pool::ThreadPool;
use crate::cpu::{IsaKernels, fp8};
use crate::reference::{CHAIN, LEAST_OPERAND, fp8_run};

/// Inputs that are packed at a time, so that what is being transposed stays in the L1 cache.
const PACK_INPUTS: usize = 4 * (2 * CHAIN);
/// Panels that are worth a task.
const PACK_PANELS: usize = 4;
/// A patch costs a mispredicted branch, so with fewer weights for each a compact matrix would be the slower.
const WEIGHTS_PER_PATCH: usize = 512;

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
        let kind = |part: &Tensor| (part.format().quantization(), part.format().half_type());
        let pack = |parts: &[Tensor]| {
            let outputs = if is_gated { parts[0].rows() } else { parts.iter().map(Tensor::rows).sum() };
            let matrix = Self::empty(kernels, is_gated, parts[0].columns(), outputs);
            match kind(&parts[0]) {
                (Some(quantization), _) if quantization.codes == Codes::Fp8 => {
                    matrix.pack_fp8(quantization, parts, memory, pool)
                }
                (Some(quantization), _) => matrix.of_integers(quantization, kernels).pack_integers(parts, memory, pool),
                (None, Dtype::F16) => matrix.of_f16().pack_floats(parts, memory, pool),
                (None, _) => matrix.pack_floats(parts, memory, pool),
            }
        };
        parts.chunk_by(|first, second| kind(first) == kind(second)).map(pack).collect()
    }

    /// A bf16 matrix that has no weights yet.
    pub(super) fn empty(kernels: &IsaKernels, is_gated: bool, inputs: usize, outputs: usize) -> Self {
        let (&IsaKernels { lanes, operands, read_order, .. }, data) = (kernels, SendPtr(ptr::null_mut()));
        Self { data, packing: Packing::Bf16, lanes, read_order, operands, is_gated, inputs, outputs }
    }

    pub(super) fn of_f16(self) -> Self {
        Self { packing: Packing::F16, operands: OperandLayout::Plain, ..self }
    }

    pub(super) fn of_integers(self, quantization: Quantization, kernels: &IsaKernels) -> Self {
        let layout = Layout::new(quantization, self.inputs, kernels.integers.for_codes(quantization.codes));
        Self { packing: Packing::Integers(layout), lanes: layout.kernel.lanes, operands: OperandLayout::Int8, ..self }
    }

    fn pack_integers(
        self,
        parts: &[Tensor],
        memory: &mut BumpAllocator,
        pool: &mut ThreadPool,
    ) -> Result<Self, BackendError> {
        let Packing::Integers(layout) = self.packing else { panic!("the matrix is not of integers") };
        let matrix = Self { data: SendPtr(memory.take::<u8>(self.bytes())?.0.cast()), ..self };
        pool.run(matrix.panels(), PACK_PANELS, &|panels| {
            let mut row = QuantizedRow::new(layout.quantization, matrix.inputs);
            for panel in panels {
                // SAFETY: the panel is in the matrix, and only this task has it.
                let packed =
                    unsafe { slice::from_raw_parts_mut(matrix.quantized_panel(&layout, panel), layout.panel_bytes) };
                for column in 0..2 * matrix.lanes {
                    if let Some((part, index)) = matrix.source(parts, panel, column) {
                        part.read_quantized(index, &mut row);
                        layout.pack(&row, column, packed);
                    }
                }
            }
        });
        Ok(matrix)
    }

    fn pack_fp8(
        self,
        quantization: Quantization,
        parts: &[Tensor],
        memory: &mut BumpAllocator,
        pool: &mut ThreadPool,
    ) -> Result<Self, BackendError> {
        let (run, width) = (fp8_run(quantization), 2 * self.lanes);
        let runs = self.inputs.div_ceil(run);
        let scales = Scales { values: memory.take(self.panels() * runs * width)?, run, runs };
        let data = memory.take(self.fp8_len())?;
        let matrix = Self { data, packing: Packing::Fp8(scales), ..self };
        pool.run(matrix.panels(), PACK_PANELS, &|panels| {
            let mut whole = vec![0; matrix.panel_len()];
            let mut rows = vec![QuantizedRow::new(quantization, matrix.inputs); width];
            for panel in panels {
                // SAFETY: the panel is in the matrix, and only this task has it.
                let scales = unsafe { slice::from_raw_parts_mut(matrix.scales(scales, panel), runs * width) };
                let mut columns = Vec::new();
                for (column, row) in rows.iter_mut().enumerate() {
                    let Some((part, index)) = matrix.source(parts, panel, column) else { continue };
                    part.read_quantized(index, row);
                    (0..runs).for_each(|at| scales[at * width + column] = row.scale(at * run));
                    columns.push((column, &row.codes));
                }
                matrix.transpose(&columns, &mut whole, |codes, first, values| {
                    values.iter_mut().zip(&codes[first..]).for_each(|(value, &code)| *value = code.into());
                });
                // SAFETY: as above.
                unsafe { fp8::compress(&matrix.planes(panel), &whole) };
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
        let room = self.compact_len().max(self.panels() * self.panel_len());
        let matrix = Self { data: memory.take(room)?, ..self };
        if !matrix.is_f16()
            && let Some(packing) = matrix.pack_compact(parts, room, memory, pool)?
        {
            return Ok(Self { packing, ..matrix });
        }
        pool.run(matrix.panels(), PACK_PANELS, &|panels| {
            for panel in panels {
                // SAFETY: the panel is in the matrix, and only this task has it.
                let packed = unsafe { slice::from_raw_parts_mut(matrix.panel(panel), matrix.panel_len()) };
                matrix.pack_panel(parts, panel, packed);
            }
        });
        Ok(matrix)
    }

    /// Fills the start of the `room` that was last taken and gives back the rest, unless there are too many patches.
    fn pack_compact(
        &self,
        parts: &[Tensor],
        room: usize,
        memory: &mut BumpAllocator,
        pool: &mut ThreadPool,
    ) -> Result<Option<Packing>, BackendError> {
        let len = self.panel_len();
        let compact = Self { packing: Packing::Compact(SendPtr(ptr::null_mut()), SendPtr(ptr::null_mut())), ..*self };
        let (count, limit) = (AtomicUsize::new(0), self.panels() * len / WEIGHTS_PER_PATCH);
        let compress = if self.lanes == BLOCK { Panel::compress::<{ 2 * BLOCK }> } else { Panel::compress::<BLOCK> };
        let lists = vec![OnceLock::new(); self.panels()];
        pool.run(self.panels(), PACK_PANELS, &|panels| {
            let mut whole = vec![0; len];
            for panel in panels.take_while(|_| count.load(Relaxed) <= limit) {
                self.pack_panel(parts, panel, &mut whole);
                // SAFETY: the panel is in the room, and only this task has it.
                let patches = unsafe { compress(&compact.compact_panel(panel), &whole) };
                count.fetch_add(lists[panel].get_or_init(|| patches).len() - 1, Relaxed);
            }
        });
        if count.into_inner() > limit {
            return Ok(None);
        }
        memory.give_back::<u16>(room - self.compact_len());
        let (mut patches, mut starts) = (Vec::new(), vec![0]);
        for list in lists {
            patches.extend(list.into_inner().expect("every panel is packed"));
            starts.push(patches.len());
        }
        Ok(Some(Packing::Compact(memory.keep(&patches)?, memory.keep(&starts)?)))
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
        let source = |column| Some((column, self.source(parts, panel, column)?));
        let columns: Vec<_> = (0..2 * self.lanes).filter_map(source).collect();
        let least = if self.is_f16() { 0 } else { bf16::from_f32(LEAST_OPERAND).to_bits() };
        self.transpose(&columns, packed, |&(part, row), first, values| {
            part.read_halves(row, first, values);
            values.iter_mut().for_each(|value| *value = if *value & 0x7fff < least { 0 } else { *value });
        });
    }

    /// Fills a panel with `columns`, and zeros elsewhere. `read` gives a column's weights from some input on.
    fn transpose<T>(&self, columns: &[(usize, T)], packed: &mut [u16], read: impl Fn(&T, usize, &mut [u16])) {
        packed.fill(0);
        // Columns differ only in where their first weight is.
        let starts: Vec<_> = columns.iter().map(|&(column, _)| self.slot(0, column)).collect();
        let steps: [usize; PACK_INPUTS] =
            std::array::from_fn(|input| self.slot(input, 0).wrapping_sub(self.slot(0, 0)));
        let mut values = [0; PACK_INPUTS];
        let chunks = packed.chunks_mut(PACK_INPUTS * 2 * self.lanes);
        for (first, packed) in (0..self.inputs).step_by(PACK_INPUTS).zip(chunks) {
            let values = &mut values[..PACK_INPUTS.min(self.inputs - first)];
            for ((_, source), start) in columns.iter().zip(&starts) {
                read(source, first, values);
                for (&step, &value) in steps.iter().zip(&*values) {
                    packed[start.wrapping_add(step)] = value;
                }
            }
        }
    }
}
