//! The bytes of an adapter on the device, which adapters.cu reads.
//!
//! It starts with an `Update` for each matrix of the program. Each tensor's rank is padded with zeros to a multiple of 8, in A
//! and in B, so that kernels move 16 bytes at a time.

use std::collections::HashSet;
use std::ops::Range;

use baton_program::{AdaptedMatrix, AdaptedPart, Adapter, Dtype, MAX_LORA_RANK, MatrixSpec, Program, WeightError};

use crate::cuda::weights::ROW_MULTIPLE;

const UNIT_BYTES: usize = 16;
/// The rows of A that a block of `shrink` takes at a time.
pub(super) const BLOCK_RANKS: usize = 16;

/// The most reduced values that an adapter can give a row for this matrix.
pub(super) fn most_ranks(spec: &MatrixSpec) -> usize {
    MAX_LORA_RANK * spec.parts.iter().map(|part| &part.name).collect::<HashSet<_>>().len()
}

pub(in crate::cuda) struct Image(Vec<u8>);

impl Image {
    pub fn new(program: &Program, adapter: &Adapter) -> Result<Self, WeightError> {
        adapter.check(program)?;
        let mut image = Self(vec![0; program.matrices.len() * UNIT_BYTES]);
        for adapted in &adapter.matrices {
            let update = image.add_matrix(&program.matrices[adapted.matrix.0], adapted)?;
            image.0[adapted.matrix.0 * UNIT_BYTES..][..UNIT_BYTES]
                .copy_from_slice(update.map(u32::to_le_bytes).as_flattened());
        }
        if u32::try_from(image.0.len() / UNIT_BYTES).is_err() {
            return Err(WeightError("the CUDA back end needs an adapter of under 64 GiB".to_owned()));
        }
        Ok(image)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// The place of what is added next.
    fn end(&self) -> u32 {
        (self.0.len() / UNIT_BYTES) as u32
    }

    /// Adds `bytes`, and then zeros up to a multiple of `multiple` bytes.
    fn add_padded(&mut self, bytes: &[u8], multiple: usize) {
        let end = self.0.len() + bytes.len().next_multiple_of(multiple);
        self.0.extend_from_slice(bytes);
        self.0.resize(end, 0);
    }

    /// Returns the matrix's `Update`.
    fn add_matrix(&mut self, spec: &MatrixSpec, adapted: &AdaptedMatrix) -> Result<[u32; 4], WeightError> {
        let (row_bytes, mut a) = (spec.inputs * Dtype::Bf16.bytes(), Vec::new());
        // Where each tensor's rows of A start, once they are padded.
        let mut starts: Vec<(&Range<usize>, usize)> = Vec::new();
        let (mut parts, mut first_output) = (Vec::new(), 0);
        for (part, rows) in adapted.parts.iter().zip(&spec.parts) {
            if let Some(part) = part.as_ref().filter(|_| !rows.own.is_empty()) {
                let first_rank = starts.iter().find(|(ranks, _)| **ranks == part.ranks).map(|&(_, first)| first);
                let first_rank = first_rank.unwrap_or_else(|| {
                    let first = a.len() / row_bytes;
                    starts.push((&part.ranks, first));
                    a.extend_from_slice(&adapted.a.slice(part.ranks.clone()).bytes_as(Dtype::Bf16));
                    a.resize(a.len().next_multiple_of(ROW_MULTIPLE * row_bytes), 0);
                    first
                });
                parts.push(self.add_part(part, first_output, first_rank));
            }
            first_output += rows.own.len();
        }
        let ranks = (a.len() / row_bytes).next_multiple_of(BLOCK_RANKS);
        if ranks > most_ranks(spec) {
            return Err(WeightError(format!("an adapter has several A for one tensor of matrix {}", adapted.matrix.0)));
        }
        let a_place = self.end();
        self.add_padded(&a, BLOCK_RANKS * row_bytes);
        let update = [a_place, ranks as u32, self.end(), parts.len() as u32];
        self.0.extend(parts.as_flattened().iter().flat_map(|word| word.to_le_bytes()));
        Ok(update)
    }

    /// Adds its B, and returns its `Part`.
    fn add_part(&mut self, part: &AdaptedPart, first_output: usize, first_rank: usize) -> [u32; 8] {
        let (place, rank) = (self.end(), part.ranks.len());
        for row in part.b.bytes_as(Dtype::Bf16).chunks(rank * Dtype::Bf16.bytes()) {
            self.add_padded(row, UNIT_BYTES);
        }
        let [first_output, outputs, first_unit, units] =
            [first_output, part.b.rows(), first_rank / ROW_MULTIPLE, rank.div_ceil(ROW_MULTIPLE)].map(|x| x as u32);
        [place, first_output, outputs, first_unit, units, part.scale.to_bits(), 0, 0]
    }
}
