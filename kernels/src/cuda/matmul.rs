//! Matrix products: by cuBLAS, or by our own kernels where a row's bits must not depend on its batch.

use std::cell::Cell;
use std::ffi::{CStr, c_int, c_void};
use std::ptr::{from_ref, null_mut};
use std::sync::Arc;

use cudarc::cublas::sys;

use super::compiler::{self, Source};
use super::driver::{Address, Context, Kernel, Memory, Result, Stream};
use super::gpu::Gpu;
use super::weights::Matrix;
use crate::BackendError;

/// `output[rows, matrix.outputs] = input[rows, matrix.inputs] * matrix^T`. The input is bf16.
pub(super) struct Product<'a> {
    pub matrix: &'a Matrix,
    pub rows: usize,
    pub input: Address,
    pub output: Address,
    /// Otherwise bf16.
    pub f32_output: bool,
}

pub(super) enum Matmul {
    Cublas(Cublas),
    Invariant(Vec<(Tiling, Kernel)>),
}

/// One kernel of matmul.cu. They all give the same bits.
#[derive(Clone, Copy)]
pub(super) struct Tiling {
    name: &'static CStr,
    rows: usize,
    outputs: usize,
    /// Inputs that a block holds for each row and output, over all its stages.
    depth: usize,
    threads: usize,
}

const TILINGS: [Tiling; 3] = [
    Tiling { name: c"matmul_16", rows: 16, outputs: 32, depth: 6 * 128, threads: 64 },
    Tiling { name: c"matmul_64", rows: 64, outputs: 64, depth: 6 * 64, threads: 128 },
    Tiling { name: c"matmul_128", rows: 128, outputs: 128, depth: 3 * 64, threads: 128 },
];

impl Tiling {
    fn blocks(&self, product: &Product<'_>) -> usize {
        product.rows.div_ceil(self.rows) * product.matrix.outputs.div_ceil(self.outputs)
    }
}

pub(super) fn source() -> Source {
    Source { name: "matmul", text: include_str!("../../cuda/matmul.cu"), defines: Vec::new() }
}

impl Matmul {
    pub fn new(gpu: &Gpu, deterministic: bool) -> Result<Self> {
        if !deterministic {
            return Cublas::new(&gpu.context).map(Self::Cublas);
        }
        let module = gpu.load(&source())?;
        let kernel = |t: Tiling| Ok((t, module.kernel(t.name, t.threads, 2 * (t.rows + t.outputs) * t.depth)?));
        TILINGS.into_iter().map(kernel).collect::<Result<_>>().map(Self::Invariant)
    }

    pub fn multiply(&self, stream: &Stream, product: &Product<'_>) -> Result<()> {
        let kernels = match self {
            Self::Cublas(cublas) => return cublas.multiply(stream, product),
            Self::Invariant(kernels) => kernels,
        };
        // The largest tile that the rows more than half fill, and that has a block for a third of the SMs or more.
        let suits = |tiling: &Tiling| {
            2 * product.rows > tiling.rows && 3 * tiling.blocks(product) >= stream.context.multiprocessors
        };
        let (tiling, kernel) = kernels.iter().rfind(|(tiling, _)| suits(tiling)).unwrap_or(&kernels[0]);
        let Product { matrix, rows, input, output, f32_output } = product;
        let (rows, outputs, inputs) = (*rows as u32, matrix.outputs as u32, matrix.inputs as u32);
        let (weights, f32_output) = (matrix.memory.address(), u32::from(*f32_output));
        let grid = (tiling.blocks(product), 1);
        kernel.launch(stream, grid, [input, &weights, output, &rows, &outputs, &inputs, &f32_output])
    }
}

pub(super) struct Cublas {
    context: Arc<Context>,
    handle: sys::cublasHandle_t,
    /// Without one of ours, cuBLAS allocates inside a graph.
    workspace: Memory,
    stream: Cell<sys::cudaStream_t>,
}

// SAFETY: a handle may move between threads, and `Cell` keeps two from using it at once.
unsafe impl Send for Cublas {}

/// What NVIDIA recommends for Hopper, and more than it does for earlier GPUs.
const WORKSPACE_BYTES: usize = 32 << 20;

fn check(status: sys::cublasStatus_t) -> Result<()> {
    match status {
        sys::cublasStatus_t::CUBLAS_STATUS_SUCCESS => Ok(()),
        _ => Err(BackendError::Device(format!("cuBLAS failed: {status:?}"))),
    }
}

impl Cublas {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        // SAFETY: loading NVIDIA's library has no precondition.
        let is_present = unsafe { sys::is_culib_present() };
        // cudarc settles for a cuBLAS as old as CUDA 9's, and then panics at the first function that it lacks.
        // SAFETY: the library is there, and the symbol is not used.
        if !is_present || unsafe { sys::culib().get::<*const c_void>(b"cublasSetWorkspace_v2") }.is_err() {
            return Err(BackendError::Unsupported(compiler::missing("cuBLAS", "libcublas", "nvidia-cublas")));
        }
        let workspace = Memory::new(context, WORKSPACE_BYTES, "cuBLAS")?;
        let mut handle = null_mut();
        // SAFETY: the library is there, and the thread has a context.
        check(unsafe { sys::cublasCreate_v2(&mut handle) }).map_err(|error| {
            BackendError::Unsupported(format!("{error}: install a cuBLAS whose major version the driver supports"))
        })?;
        let cublas = Self { context: context.clone(), handle, workspace, stream: Cell::new(null_mut()) };
        // By default, cuBLAS may add up the parts of a split reduction in bf16.
        let mode = sys::cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
        // SAFETY: the handle is live.
        check(unsafe { sys::cublasSetMathMode(handle, mode) })?;
        Ok(cublas)
    }

    fn multiply(&self, stream: &Stream, product: &Product<'_>) -> Result<()> {
        use sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
        use sys::cudaDataType::{CUDA_R_16BF, CUDA_R_32F};
        let pointer = |address: Address| address.0 as *mut c_void;
        let stream = stream.raw().cast();
        if self.stream.replace(stream) != stream {
            // SAFETY: the handle and the stream are live. Setting the stream forgets the workspace.
            unsafe {
                check(sys::cublasSetStream_v2(self.handle, stream))?;
                check(sys::cublasSetWorkspace_v2(self.handle, pointer(self.workspace.address()), WORKSPACE_BYTES))?;
            }
        }
        let (outputs, inputs) = (product.matrix.outputs as c_int, product.matrix.inputs as c_int);
        let (one, zero) = (1f32, 0f32);
        // cuBLAS is column-major, so it sees each of our matrices transposed: output^T = matrix * input^T.
        // SAFETY: the handle is live, and the only host memory, the two scalars, is read before the call returns.
        check(unsafe {
            sys::cublasGemmEx(
                self.handle,
                CUBLAS_OP_T,
                CUBLAS_OP_N,
                outputs,
                product.rows as c_int,
                inputs,
                from_ref(&one).cast(),
                pointer(product.matrix.memory.address()),
                CUDA_R_16BF,
                inputs,
                pointer(product.input),
                CUDA_R_16BF,
                inputs,
                from_ref(&zero).cast(),
                pointer(product.output),
                if product.f32_output { CUDA_R_32F } else { CUDA_R_16BF },
                outputs,
                sys::cublasComputeType_t::CUBLAS_COMPUTE_32F,
                sys::cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
        })
    }
}

impl Drop for Cublas {
    fn drop(&mut self) {
        if self.context.bind().is_ok() {
            // SAFETY: the handle is live, and nothing uses it again.
            unsafe { sys::cublasDestroy_v2(self.handle) };
        }
    }
}
