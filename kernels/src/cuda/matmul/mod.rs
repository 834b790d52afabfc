//! Matrix products (GEMM). Our own kernels are batch invariant: they give a row the same bits in any batch. cuBLAS is
//! not.

mod cublas;
mod mma;
mod wgmma;

use baton_program::Activation;

pub(super) use self::cublas::Cublas;
use self::mma::Mma;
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
    /// The matrix is gates and then ups. Both are rounded to bf16, and each gate's activation times its up is stored.
    /// Only a [`Matmul`] that [`can_gate`](Matmul::can_gate) takes it.
    Gated(Activation),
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

    pub fn can_gate(&self, activation: Activation) -> bool {
        self.wgmma.is_some() && !matches!(activation, Activation::Clamped { .. })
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
        let is_ahead = product.rows <= MOST_ROWS_AHEAD_OF_CUBLAS || matches!(product.epilogue, Epilogue::Gated(_));
        match (&self.wgmma, &self.cublas) {
            (Some(wgmma), cublas) if is_ahead || cublas.is_none() => wgmma.multiply(stream, product),
            (_, Some(cublas)) => cublas.multiply(stream, product),
            (_, None) => self.mma.multiply(stream, product),
        }
    }
}
