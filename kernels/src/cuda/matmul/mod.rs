//! Matrix products (GEMM). Our own kernels are batch invariant: they give a row the same bits in any batch. cuBLAS is
//! not.

mod cublas;
mod expansion;
mod mma;
mod quantized;
mod sets;
mod tiling;
mod wgmma;

use baton_program::Activation;

pub(super) use self::cublas::Cublas;
use self::mma::Mma;
pub(super) use self::quantized::{Job, Quantized, source as quantized_source};
pub(super) use self::sets::{MatrixKernels, SetKernels};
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
    /// both are first rounded to bf16. It is only for where [`SetKernels::can_gate`] holds.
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
}

impl Matmul {
    pub fn new(gpu: &Gpu, stream: &Stream, deterministic: bool) -> Result<Self> {
        let cublas = (!deterministic).then(|| Cublas::new(&gpu.context)).transpose()?;
        let mma = Mma::new(gpu)?;
        let wgmma = (gpu.context.generation == HOPPER).then(|| Wgmma::new(gpu, stream, &mma)).transpose();
        let wgmma = wgmma.inspect_err(|error| tracing::warn!("matrix products fall back from wgmma: {error}"));
        Ok(Self { mma, wgmma: wgmma.unwrap_or(None), cublas })
    }

    /// What gets each set of weights ready for these products.
    pub fn matrix_kernels(&self, gpu: &Gpu) -> MatrixKernels {
        MatrixKernels::new(gpu, self.wgmma.is_some(), self.cublas.is_some())
    }

    pub fn describe(&self) -> &'static str {
        match (&self.wgmma, &self.cublas) {
            (Some(_), Some(_)) => "wgmma and cuBLAS",
            (Some(_), None) => "deterministic wgmma",
            (None, Some(_)) => "cuBLAS",
            (None, None) => "deterministic mma.sync",
        }
    }

    /// `set` is that of the product's matrix.
    pub fn multiply(&self, stream: &Stream, set: &SetKernels, product: &Gemm<'_>) -> Result<()> {
        let &Gemm { matrix, rows, epilogue, .. } = product;
        match (self.cublas_for(set, matrix, rows, epilogue), set.expansion_for(matrix, rows)) {
            (Some(cublas), Some(expansion)) => expansion.multiply(stream, &set.quantized, cublas, product),
            (Some(cublas), None) => cublas.multiply(stream, product),
            (None, _) => self.multiply_invariantly(stream, set, product),
        }
    }

    /// cuBLAS, if it is to make such a product.
    pub fn cublas_for(&self, set: &SetKernels, matrix: &Matrix, rows: usize, epilogue: Epilogue) -> Option<&Cublas> {
        let is_ahead = rows <= MOST_ROWS_AHEAD_OF_CUBLAS || matches!(epilogue, Epilogue::Gated(_));
        let suits_floats = matrix.segments.is_empty() && !(is_ahead && self.wgmma.is_some());
        self.cublas.as_ref().filter(|_| suits_floats || set.expansion_for(matrix, rows).is_some())
    }

    /// With our own kernels, in either mode. Of a packed matrix that interleaves its gates, they stay interleaved.
    pub fn multiply_invariantly(&self, stream: &Stream, set: &SetKernels, product: &Gemm<'_>) -> Result<()> {
        match &self.wgmma {
            _ if !product.matrix.segments.is_empty() => set.quantized.multiply(stream, product),
            Some(wgmma) => wgmma.multiply(stream, product),
            None => self.mma.multiply(stream, product),
        }
    }
}
