//! An adapter's A and B matrices, packed in the order in which a step reads them.
//!
//! A matrix is a run of panels, each a block of outputs wide: `[input / 2][output]` words that hold two bf16 weights, with
//! the even input high. Inputs are padded only to a pair, since a rank is often far less than a block of them.

use std::collections::BTreeMap;
use std::ops::Range;

use baton_hicache::huge_pages::AlignedMap;
use baton_program::{AdaptedMatrix, AdaptedPart, Adapter, MatrixId, Tensor};

use crate::BackendError;
use crate::HostMemory;
use crate::cpu::memory::{BLOCK, SendPtr};
use crate::cpu::operands::pair;
use crate::cpu::vector::prefetch;
use crate::reference::operand;

/// One rank's part of an adapter. Dropping it unmaps it.
pub struct PackedAdapter {
    /// The matrices that it updates, ascending.
    ids: Vec<u32>,
    /// For each of those, its A, and its range of `parts`.
    matrices: Vec<(Panels, Range<usize>)>,
    parts: Vec<Option<Expansion>>,
    _memory: AlignedMap,
}

/// The updates to one matrix.
pub(super) struct LowRank<'a> {
    pub a: Panels,
    /// For each of the matrix's parts.
    pub parts: &'a [Option<Expansion>],
}

/// One part's B.
#[derive(Clone, Copy)]
pub(super) struct Expansion {
    pub b: Panels,
    /// The first of the outputs of A that it takes. It is even, and a zero follows an odd number of them.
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
    #[inline(always)]
    pub fn pairs(&self) -> usize {
        self.inputs.div_ceil(2)
    }

    /// The first word of `output`. Its next is a block further on.
    #[inline(always)]
    pub fn column(&self, output: usize) -> *mut f32 {
        self.words.at(output / BLOCK * BLOCK * self.pairs() + output % BLOCK)
    }

    /// Sets the outputs from `first` on to the rows of `tensor`.
    ///
    /// # Safety
    /// The panels must have those outputs, and nothing else may be using them.
    unsafe fn fill(&self, first: usize, tensor: &Tensor) {
        let mut halves = vec![0; 2 * self.pairs()];
        for row in 0..tensor.rows() {
            tensor.read_halves(row, 0, &mut halves[..self.inputs]);
            let column = self.column(first + row);
            for (index, weights) in halves.as_chunks::<2>().0.iter().enumerate() {
                let [high, low] = weights.map(|bits| operand(f32::from_bits(u32::from(bits) << 16)));
                // SAFETY: the caller's promise.
                unsafe { column.add(index * BLOCK).write(pair(high, low)) };
            }
        }
    }
}

fn words(outputs: usize, inputs: usize) -> usize {
    outputs.next_multiple_of(BLOCK) * inputs.div_ceil(2)
}

impl PackedAdapter {
    /// `adapter` has passed its check.
    pub fn new(adapter: &Adapter) -> Result<Self, BackendError> {
        let stacks = Vec::from_iter(adapter.matrices.iter().map(Stack::of));
        let of_a: usize = stacks.iter().map(|stack| words(stack.ranks, stack.matrix.a.columns())).sum();
        let parts = adapter.matrices.iter().flat_map(|matrix| &matrix.parts).flatten();
        let bytes = (of_a + parts.map(|part| words(part.b.rows(), part.b.columns())).sum::<usize>()) * size_of::<f32>();
        HostMemory::require_room("the adapter", bytes)?;
        let memory = AlignedMap::private(bytes)
            .map_err(|error| BackendError::OutOfMemory(format!("cannot map an adapter of {bytes} bytes: {error}")))?;
        // The As are together, so that a prefetch runs on into what is read next.
        let start = memory.base().cast::<f32>();
        let (mut next_a, mut next_b) = (start, start.wrapping_add(of_a));
        let (ids, mut parts) = (adapter.matrices.iter().map(|it| it.matrix.0 as u32).collect(), Vec::new());
        let pack = |stack: &Stack<'_>| {
            let first = parts.len();
            // SAFETY: the mapping is new, and has the words that were counted for each.
            (unsafe { stack.pack(&mut next_a, &mut next_b, &mut parts) }, first..parts.len())
        };
        Ok(Self { ids, matrices: stacks.iter().map(pack).collect(), parts, _memory: memory })
    }

    pub(super) fn of(&self, matrix: MatrixId) -> Option<LowRank<'_>> {
        let index = self.ids.binary_search(&(matrix.0 as u32)).ok()?;
        let (a, ref parts) = self.matrices[index];
        // A step sweeps these tables out of the caches, and all threads would wait for the next matrix's entries.
        prefetch(self.matrices.as_ptr().wrapping_add(index + 2));
        (0..4).for_each(|later| prefetch(self.parts.as_ptr().wrapping_add(parts.end + later)));
        Some(LowRank { a, parts: &self.parts[parts.clone()] })
    }
}

/// A matrix's A, with each part's range of it moved to an even place.
struct Stack<'a> {
    matrix: &'a AdaptedMatrix,
    /// By the two ends of a range.
    places: BTreeMap<(usize, usize), usize>,
    ranks: usize,
}

impl<'a> Stack<'a> {
    fn of(matrix: &'a AdaptedMatrix) -> Self {
        let (mut places, mut ranks) = (BTreeMap::new(), 0);
        for part in matrix.parts.iter().flatten() {
            places.entry((part.ranks.start, part.ranks.end)).or_insert_with(|| {
                let end = ranks + part.ranks.len().next_multiple_of(2);
                std::mem::replace(&mut ranks, end)
            });
        }
        Self { matrix, places, ranks }
    }

    /// Gives its A, and adds its `parts`. It moves each address past what it has filled.
    ///
    /// # Safety
    /// Each must be that of enough zeros, which nothing else is using.
    unsafe fn pack(&self, next_a: &mut *mut f32, next_b: &mut *mut f32, parts: &mut Vec<Option<Expansion>>) -> Panels {
        let take = |next: &mut *mut f32, outputs, inputs| {
            let start = std::mem::replace(next, next.wrapping_add(words(outputs, inputs)));
            Panels { words: SendPtr(start), inputs, outputs }
        };
        let a = take(next_a, self.ranks, self.matrix.a.columns());
        for (&(start, end), &place) in &self.places {
            // SAFETY: the caller's promise.
            unsafe { a.fill(place, &self.matrix.a.slice(start..end)) };
        }
        let mut expansion = |AdaptedPart { ranks, b: tensor, scale }: &AdaptedPart| {
            let b = take(next_b, tensor.rows(), tensor.columns());
            // SAFETY: the caller's promise.
            unsafe { b.fill(0, tensor) };
            Expansion { b, first_rank: self.places[&(ranks.start, ranks.end)], scale: *scale }
        };
        parts.extend(self.matrix.parts.iter().map(|part| part.as_ref().map(&mut expansion)));
        a
    }
}
