//! An adapter's A and B matrices, packed in the order in which a step reads them.
//!
//! A matrix is a run of panels, each one register of outputs wide: `[input / 2][lane]` words that hold two bf16 weights, with
//! the even input high. Inputs are padded only to a pair, since a rank is often far less than a block of them.

use std::ops::Range;

use baton_hicache::huge_pages::AlignedMap;
use baton_program::{AdaptedMatrix, Adapter, MatrixId, MatrixSpec, Program, Tensor};

use crate::BackendError;
use crate::cpu::headroom;
use crate::cpu::memory::{BLOCK, SendPtr};
use crate::cpu::operands::pair;
use crate::reference::operand;

/// One rank's part of an adapter. Dropping it unmaps it.
pub struct PackedAdapter {
    /// Ascending by matrix.
    matrices: Vec<(MatrixId, LowRank)>,
    _memory: AlignedMap,
}

/// The updates to one matrix.
pub(super) struct LowRank {
    pub a: Panels,
    /// Those of the matrix's parts that have rows, in order.
    pub parts: Vec<Part>,
}

pub(super) struct Part {
    /// Its columns in a row of [updates](super::Updates).
    pub columns: Range<usize>,
    /// `None` if it is not adapted.
    pub b: Option<Expansion>,
}

pub(super) struct Expansion {
    pub panels: Panels,
    /// The first of the outputs of A that it takes.
    pub first_rank: usize,
    pub scale: f32,
}

/// A packed A or B.
#[derive(Clone, Copy)]
pub(super) struct Panels {
    words: SendPtr<f32>,
    pub inputs: usize,
    pub outputs: usize,
}

impl Panels {
    pub fn pairs(&self) -> usize {
        self.inputs.div_ceil(2)
    }

    /// The panel that starts with output `first`.
    #[inline(always)]
    pub fn starting_at(&self, first: usize) -> *const f32 {
        self.words.at(first * self.pairs())
    }
}

/// Where the second half of a gated matrix's updates starts.
pub(super) fn first_up(spec: &MatrixSpec) -> usize {
    spec.outputs().next_multiple_of(BLOCK)
}

impl PackedAdapter {
    /// `adapter` has passed its check against `program`.
    pub fn new(adapter: &Adapter, program: &Program, lanes: usize) -> Result<Self, BackendError> {
        let of_parts = adapter.matrices.iter().flat_map(|matrix| &matrix.parts).flatten().map(|part| &part.b);
        let tensors = adapter.matrices.iter().map(|matrix| &matrix.a).chain(of_parts);
        let bytes = tensors.map(|tensor| words_of(tensor, lanes)).sum::<usize>() * size_of::<f32>();
        headroom::check("the adapter", bytes)?;
        let memory = AlignedMap::private(bytes)
            .map_err(|error| BackendError::OutOfMemory(format!("cannot map an adapter of {bytes} bytes: {error}")))?;
        // SAFETY: the mapping is new, aligned, and of this size.
        let room = unsafe { std::slice::from_raw_parts_mut(memory.base().cast(), bytes / size_of::<f32>()) };
        let mut packer = PanelPacker { room, lanes };
        let pack =
            |matrix: &AdaptedMatrix| (matrix.matrix, packer.low_rank(matrix, &program.matrices[matrix.matrix.0]));
        Ok(Self { matrices: adapter.matrices.iter().map(pack).collect(), _memory: memory })
    }

    pub(super) fn of(&self, matrix: MatrixId) -> Option<&LowRank> {
        self.matrices.binary_search_by_key(&matrix.0, |(id, _)| id.0).ok().map(|index| &self.matrices[index].1)
    }
}

fn words_of(tensor: &Tensor, lanes: usize) -> usize {
    tensor.rows().next_multiple_of(lanes) * tensor.columns().div_ceil(2)
}

struct PanelPacker<'a> {
    /// What is left of the adapter's memory. It holds zeros.
    room: &'a mut [f32],
    lanes: usize,
}

impl PanelPacker<'_> {
    fn low_rank(&mut self, matrix: &AdaptedMatrix, spec: &MatrixSpec) -> LowRank {
        let (a, mut parts, mut first) = (self.panels(&matrix.a), Vec::new(), 0);
        for (part, rows) in matrix.parts.iter().zip(&spec.parts).filter(|(_, rows)| !rows.own.is_empty()) {
            let b = part.as_ref().map(|part| Expansion {
                panels: self.panels(&part.b),
                first_rank: part.ranks.start,
                scale: part.scale,
            });
            parts.push(Part { columns: first..first + rows.own.len(), b });
            first = if spec.is_gated { first_up(spec) } else { first + rows.own.len() };
        }
        LowRank { a, parts }
    }

    fn panels(&mut self, tensor: &Tensor) -> Panels {
        let (lanes, inputs, pairs) = (self.lanes, tensor.columns(), tensor.columns().div_ceil(2));
        let words = self.room.split_off_mut(..words_of(tensor, lanes)).expect("the room was counted");
        let mut halves = vec![0; 2 * pairs];
        for output in 0..tensor.rows() {
            tensor.read_halves(output, 0, &mut halves[..inputs]);
            let column = words[output / lanes * lanes * pairs + output % lanes..].iter_mut().step_by(lanes);
            for (word, weights) in column.zip(halves.as_chunks::<2>().0) {
                let [high, low] = weights.map(|bits| operand(f32::from_bits(u32::from(bits) << 16)));
                *word = pair(high, low);
            }
        }
        Panels { words: SendPtr(words.as_mut_ptr()), inputs, outputs: tensor.rows() }
    }
}
