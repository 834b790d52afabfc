//! cuBLAS's matrix product, computed natively. Matrices are column-major.

use half::{bf16, f16};

use crate::fault::Result;
use crate::memory::{Memory, POISON};
use crate::ptx::{Format, Rounding, round};

/// How much of its workspace each product overwrites with poison.
const SCRIBBLE_BYTES: usize = 4096;

/// A matrix as it is stored.
#[derive(Clone, Copy)]
pub struct Matrix {
    pub address: u64,
    pub format: Format,
    pub rows: usize,
    pub columns: usize,
    /// Elements from one column to the next.
    pub leading: usize,
}

impl Matrix {
    pub fn element_bytes(&self) -> usize {
        self.format.bits() as usize / 8
    }

    /// The matrix's extent, from its first element through its last.
    pub fn bytes(&self) -> usize {
        ((self.columns - 1) * self.leading + self.rows) * self.element_bytes()
    }

    /// Reads a column, or a row if `across`, out of the matrix's bytes.
    fn read_line(&self, bytes: &[u8], index: usize, across: bool, line: &mut [f32]) {
        let (start, stride) = if across { (index, self.leading) } else { (index * self.leading, 1) };
        match self.format {
            Format::Bf16 => gather(&bytes.as_chunks().0[start..], stride, line, |raw| {
                f32::from_bits(u32::from(bf16::from_le_bytes(raw).to_bits()) << 16)
            }),
            Format::F16 => gather(&bytes.as_chunks().0[start..], stride, line, |raw| f16::from_le_bytes(raw).to_f32()),
            _ => gather(&bytes.as_chunks().0[start..], stride, line, f32::from_le_bytes),
        }
    }
}

fn gather<const N: usize>(elements: &[[u8; N]], stride: usize, line: &mut [f32], read: impl Fn([u8; N]) -> f32) {
    if stride == 1 {
        line.iter_mut().zip(elements).for_each(|(value, raw)| *value = read(*raw));
    } else {
        line.iter_mut().zip(elements.iter().step_by(stride)).for_each(|(value, raw)| *value = read(*raw));
    }
}

/// `c = alpha * op(a) * op(b) + beta * c`, with no dimension zero.
pub struct Gemm {
    pub a: Matrix,
    pub b: Matrix,
    pub c: Matrix,
    pub transposes_a: bool,
    pub transposes_b: bool,
    pub alpha: f32,
    pub beta: f32,
    pub workspace: Option<(u64, usize)>,
}

impl Gemm {
    pub fn run(&self, memory: &mut Memory) -> Result {
        if let Some((address, len)) = self.workspace {
            memory.bytes_mut(address, len)?[..len.min(SCRIBBLE_BYTES)].fill(POISON);
        }
        let products = self.products(memory)?;
        let (c, size) = (self.c, self.c.element_bytes());
        let bytes = memory.bytes_mut(c.address, c.bytes())?;
        let mut old = vec![0.0; c.rows];
        for (column, products) in products.chunks_exact(c.rows).enumerate() {
            // With a beta of zero C is not read, so NaN in it does no harm.
            if self.beta != 0.0 {
                c.read_line(bytes, column, false, &mut old);
            }
            let elements = bytes[column * c.leading * size..].chunks_exact_mut(size);
            for (element, (product, old)) in elements.zip(products.iter().zip(&old)) {
                let value = self.alpha * product + self.beta * old;
                element.copy_from_slice(&round(c.format, Rounding::Nearest, value.into(), 0.0).to_le_bytes()[..size]);
            }
        }
        Ok(())
    }

    /// `op(a) * op(b)`, column by column.
    fn products(&self, memory: &Memory) -> Result<Vec<f32>> {
        let (m, n) = (self.c.rows, self.c.columns);
        let k = if self.transposes_a { self.a.rows } else { self.a.columns };
        let (a, b) = (memory.bytes(self.a.address, self.a.bytes())?, memory.bytes(self.b.address, self.b.bytes())?);
        let mut columns = vec![0.0; n * k];
        for (index, column) in columns.chunks_exact_mut(k).enumerate() {
            self.b.read_line(b, index, self.transposes_b, column);
        }
        // cuBLAS splits the sum by shape, so a row's bits depend on its batch. This does the same.
        let split = k.div_ceil(1 + (m + n + n.ilog2() as usize) % 4);
        let (mut row, mut products) = (vec![0.0; k], vec![0.0; m * n]);
        for i in 0..m {
            self.a.read_line(a, i, !self.transposes_a, &mut row);
            for (j, column) in columns.chunks_exact(k).enumerate() {
                products[j * m + i] = row.chunks(split).zip(column.chunks(split)).map(|(a, b)| dot(a, b)).sum();
            }
        }
        Ok(products)
    }
}

#[inline(always)]
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let ((a_blocks, a_rest), (b_blocks, b_rest)) = (a.as_chunks::<16>(), b.as_chunks::<16>());
    let mut sums = [0.0; 16];
    for (a, b) in a_blocks.iter().zip(b_blocks) {
        sums = std::array::from_fn(|lane| sums[lane] + a[lane] * b[lane]);
    }
    sums.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}
