//! Matrix products (GEMM). Our own kernels are batch invariant: they give a row the same bits in any batch. cuBLAS is
//! not.

mod cublas;
mod expansion;
mod mma;
mod quantized;
mod tiling;
mod wgmma;

use baton_program::{Activation, Op, Program};

pub(super) use self::cublas::Cublas;
use self::expansion::Expansion;
use self::mma::Mma;
pub(super) use self::quantized::{Job, Quantized, source as quantized_source};
pub(super) use self::tiling::Tiling;
pub(super) use self::wgmma::READ_ROWS_MULTIPLE;
use self::wgmma::Wgmma;
use super::compiler::{HOPPER, Source};
use super::driver::{Address, Parameter, Result, Stream};
use super::gpu::Gpu;
use super::weights::Matrix;

/// Up to this many rows, Hopper's kernels are as fast as cuBLAS, or faster.
const MOST_ROWS_AHEAD_OF_CUBLAS: usize = 256;

/// `output[rows, matrix.outputs] = input[rows, matrix.inputs] * matrix^T`. The input is bf16, and may be read on to a
/// multiple of [`READ_ROWS_MULTIPLE`] rows.
#[derive(Clone, Copy)]
pub(super) struct Gemm<'a> {
    pub matrix: &'a Matrix,
    pub rows: usize,
    pub input: Address,
    pub output: Address,
    pub epilogue: Epilogue,
}

/// What is stored of a product's sums.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Epilogue {
    Bf16,
    F32,
    /// The matrix is gates and then ups, and each gate's activation times its up is stored. Unless the matrix is packed,
    /// both are first rounded to bf16. Only a [`Matmul`] that [`can_gate`](Matmul::can_gate) takes it.
    Gated(Activation),
}

impl Epilogue {
    pub fn value_bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }
}

/// An activation, as in common.cuh.
#[repr(C)]
pub(super) struct Gating {
    kind: u32,
    settings: [f32; 3],
}

impl Parameter for Gating {}

impl From<Activation> for Gating {
    fn from(activation: Activation) -> Self {
        match activation {
            Activation::Silu => Self { kind: 0, settings: [0.0; 3] },
            Activation::GeluTanh => Self { kind: 1, settings: [0.0; 3] },
            Activation::Clamped { limit, alpha, up_offset } => Self { kind: 2, settings: [limit, alpha, up_offset] },
        }
    }
}

pub(super) fn sources(generation: u32) -> Vec<Source> {
    let hopper = (generation == HOPPER).then(wgmma::sources);
    hopper.into_iter().flatten().chain([mma::source()]).collect()
}

pub(super) struct Matmul {
    mma: Mma,
    wgmma: Option<Wgmma>,
    /// `None` in deterministic mode.
    cublas: Option<Cublas>,
    pub quantized: Quantized,
    /// `None` in deterministic mode too.
    expansion: Option<Expansion>,
}

impl Matmul {
    pub fn new(gpu: &Gpu, stream: &Stream, deterministic: bool) -> Result<Self> {
        let cublas = (!deterministic).then(|| Cublas::new(&gpu.context)).transpose()?;
        let mma = Mma::new(gpu)?;
        let wgmma = (gpu.context.generation == HOPPER).then(|| Wgmma::new(gpu, stream, &mma)).transpose();
        let wgmma = wgmma.inspect_err(|error| tracing::warn!("matrix products fall back from wgmma: {error}"));
        Ok(Self { mma, wgmma: wgmma.unwrap_or(None), cublas, quantized: Quantized::default(), expansion: None })
    }

    /// Gets ready for those of the program's `matrices` that are packed.
    pub fn prepare(&mut self, gpu: &Gpu, program: &Program, matrices: &[Matrix], max_rows: usize) -> Result<()> {
        self.quantized = Quantized::new(gpu, matrices)?;
        if self.cublas.is_some() {
            // The output matrix is left out, since logits are made for few rows at a time.
            let ids = program.ops.iter().filter(|op| !matches!(op, Op::Sample { .. })).filter_map(Op::matrix);
            self.expansion = Expansion::new(gpu, ids.map(|id| &matrices[id.0]), max_rows)?;
        }
        Ok(())
    }

    /// If this holds for some number of rows, it does for fewer.
    pub fn can_gate(&self, matrix: &Matrix, rows: usize, activation: Activation) -> bool {
        if matrix.segments.is_empty() {
            self.wgmma.is_some() && !matches!(activation, Activation::Clamped { .. })
        } else {
            self.expansion_for(matrix, rows).is_none()
        }
    }

    fn expansion_for(&self, matrix: &Matrix, rows: usize) -> Option<(&Expansion, &Cublas)> {
        self.expansion.as_ref().zip(self.cublas.as_ref()).filter(|_| Expansion::suits(matrix, rows))
    }

    pub fn describe(&self) -> &'static str {
        match (&self.wgmma, &self.cublas) {
            (Some(_), Some(_)) => "wgmma and cuBLAS",
            (Some(_), None) => "deterministic wgmma",
            (None, Some(_)) => "cuBLAS",
            (None, None) => "deterministic mma.sync",
        }
    }

    pub fn multiply(&self, stream: &Stream, product: &Gemm<'_>) -> Result<()> {
        if let Some((expansion, cublas)) = self.expansion_for(product.matrix, product.rows) {
            return expansion.multiply(stream, &self.quantized, cublas, product);
        }
        if !product.matrix.segments.is_empty() {
            return self.quantized.multiply(stream, product);
        }
        let is_ahead = product.rows <= MOST_ROWS_AHEAD_OF_CUBLAS || matches!(product.epilogue, Epilogue::Gated(_));
        match (&self.wgmma, &self.cublas) {
            (Some(wgmma), cublas) if is_ahead || cublas.is_none() => wgmma.multiply(stream, product),
            (_, Some(cublas)) => cublas.multiply(stream, product),
            (_, None) => self.mma.multiply(stream, product),
        }
    }
}
