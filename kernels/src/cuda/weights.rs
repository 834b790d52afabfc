//! Puts a program's matrices on the device: floats as rows of bf16, and quantized weights packed.

use std::thread;

use baton_program::{Dtype, Tensor};

use super::driver::{Address, DeviceMemory, Result, Stream};
use super::packing::{Packing, STRIP};
use super::regions::{Region, Regions};
use crate::reference::sample::random;

/// Rows of every buffer and matrix are a multiple of this many values, so that kernels move 16 bytes at a time.
pub(super) const ROW_MULTIPLE: usize = 8;
/// Bounds the host memory that converting a tensor takes.
const CONVERTED_BYTES: usize = 8 << 20;
/// Packing fewer bytes than this is not worth a thread.
const THREAD_BYTES: usize = 256 << 10;

/// `[outputs, inputs]`, with outputs of zeros added to reach a multiple of [`ROW_MULTIPLE`].
pub(super) struct Matrix {
    pub memory: Region,
    pub outputs: usize,
    pub inputs: usize,
    /// If any part is quantized, each run of parts that have one format. Otherwise there are none, and `memory` has rows of
    /// bf16.
    pub segments: Vec<Segment>,
    /// Whether it is one segment, each of whose strips is eight gates and then their ups.
    pub interleaves_gates: bool,
}

/// Some neighbouring rows of a matrix, packed.
pub(super) struct Segment {
    pub packing: Packing,
    pub address: Address,
    /// The matrix's row that it starts with.
    pub first: usize,
    pub rows: usize,
}

impl Matrix {
    /// The rows of each of `parts` come after those of the one before. If it `is_gated`, they are the gates and the ups.
    /// Nothing is left queued on `stream`.
    pub fn load(stream: &Stream, regions: &mut Regions, parts: &[Tensor], is_gated: bool) -> Result<Self> {
        let outputs = parts.iter().map(Tensor::rows).sum::<usize>().next_multiple_of(ROW_MULTIPLE);
        // Parts of which this rank has no rows count too, so that every rank multiplies in the same way.
        if parts.iter().any(|part| part.format().quantization().is_some()) {
            Self::pack(stream, regions, parts, outputs, is_gated)
        } else {
            Self::of_floats(stream, parts, outputs)
        }
    }

    /// The layout of a packed matrix that has only one.
    pub fn packing(&self) -> Option<Packing> {
        assert!(self.segments.len() <= 1, "the matrix is of one tensor, or of a gate and an up matrix");
        self.segments.first().map(|segment| segment.packing)
    }

    fn pack(stream: &Stream, regions: &mut Regions, parts: &[Tensor], outputs: usize, is_gated: bool) -> Result<Self> {
        let inputs = parts[0].columns();
        let runs = Vec::from_iter(parts.chunk_by(|a, b| Packing::of(a) == Packing::of(b)));
        let (mut segments, mut first, mut bytes) = (Vec::new(), 0, 0);
        for (index, run) in runs.iter().enumerate() {
            let rows = if index + 1 == runs.len() { outputs - first } else { run.iter().map(Tensor::rows).sum() };
            let packing = Packing::of(&run[0]);
            segments.push(Segment { packing, address: Address::NULL.plus(bytes), first, rows });
            (first, bytes) = (first + rows, bytes + rows.div_ceil(STRIP) * packing.strip_bytes(inputs));
        }
        let memory = regions.take(&stream.context, bytes)?;
        for (segment, run) in segments.iter_mut().zip(runs) {
            segment.address = memory.address().plus(segment.address.0 as usize);
            segment.upload(stream, inputs, |row| source_row(run, row, is_gated))?;
        }
        Ok(Self { memory, outputs, inputs, segments, interleaves_gates: is_gated })
    }

    fn of_floats(stream: &Stream, parts: &[Tensor], outputs: usize) -> Result<Self> {
        let inputs = parts[0].columns();
        let row_bytes = inputs * Dtype::Bf16.bytes();
        let memory = DeviceMemory::new(&stream.context, outputs * row_bytes, "the weights")?;
        let (piece_rows, mut filled) = (CONVERTED_BYTES.div_ceil(row_bytes), 0);
        for part in parts {
            for first in (0..part.rows()).step_by(piece_rows) {
                let bytes = part.slice(first..part.rows().min(first + piece_rows)).bytes_as(Dtype::Bf16);
                stream.upload(memory.address().plus(filled), &bytes)?;
                filled += bytes.len();
            }
        }
        if filled < memory.bytes {
            stream.upload(memory.address().plus(filled), &vec![0; memory.bytes - filled])?;
        }
        Ok(Self { memory: memory.into(), outputs, inputs, segments: Vec::new(), interleaves_gates: false })
    }

    /// A matrix of random values between -1 and 1.
    pub fn random(stream: &Stream, rows: usize, columns: usize, seed: u64) -> Result<Self> {
        let values = (0..rows * columns).map(|at| random(seed, 0, at as u32) as i16 as f32 / 32768.0);
        Self::load(
            stream,
            &mut Regions::default(),
            &[Tensor::from_values(Dtype::Bf16, &[rows, columns], values)],
            false,
        )
    }
}

impl Segment {
    fn upload<'a>(
        &self,
        stream: &Stream,
        inputs: usize,
        source: impl Fn(usize) -> Option<(&'a Tensor, usize)> + Sync,
    ) -> Result<()> {
        let (packing, strips, source) = (self.packing, self.rows.div_ceil(STRIP), &source);
        let strip_bytes = packing.strip_bytes(inputs);
        let [piece_strips, thread_strips] = [CONVERTED_BYTES, THREAD_BYTES].map(|bytes| bytes.div_ceil(strip_bytes));
        for first in (0..strips).step_by(piece_strips) {
            let mut piece = vec![0; piece_strips.min(strips - first) * strip_bytes];
            let pack = move |(index, bytes): (usize, &mut [u8])| {
                packing.pack(bytes, inputs, |row| source(STRIP * (first + index * thread_strips) + row));
            };
            thread::scope(|scope| {
                let mut shares = piece.chunks_mut(thread_strips * strip_bytes).enumerate();
                let own = shares.next();
                shares.for_each(|share| _ = scope.spawn(move || pack(share)));
                own.into_iter().for_each(pack);
            });
            stream.upload(self.address.plus(first * strip_bytes), &piece)?;
        }
        Ok(())
    }
}

/// Which row of which of `parts` a segment has as its `row`. The padding has none.
fn source_row(parts: &[Tensor], mut row: usize, is_gated: bool) -> Option<(&Tensor, usize)> {
    if is_gated {
        let half = STRIP / 2;
        return Some((&parts[row / half % 2], row / STRIP * half + row % half))
            .filter(|(part, row)| *row < part.rows());
    }
    for part in parts {
        if row < part.rows() {
            return Some((part, row));
        }
        row -= part.rows();
    }
    None
}
