//! GEMM by cuBLAS, whose order of summation depends on the shape.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::ptr::{from_ref, null_mut};
use std::sync::{Arc, LazyLock};

use cudarc::cublas::sys::{self, cublasHandle_t, cublasOperation_t, cublasStatus_t, cudaDataType};

use super::{Epilogue, Gemm};
use crate::BackendError;
use crate::cuda::driver::{Address, Context, DeviceMemory, Result, Stream};
use crate::cuda::library::{Toolkit, functions};

functions! {
    Library;
    cublasCreate_v2(*mut cublasHandle_t) -> cublasStatus_t;
    cublasDestroy_v2(cublasHandle_t) -> cublasStatus_t;
    cublasSetMathMode(cublasHandle_t, sys::cublasMath_t) -> cublasStatus_t;
    cublasSetStream_v2(cublasHandle_t, sys::cudaStream_t) -> cublasStatus_t;
    cublasSetWorkspace_v2(cublasHandle_t, Address, usize) -> cublasStatus_t;
    cublasGemmEx(
        cublasHandle_t, cublasOperation_t, cublasOperation_t, c_int, c_int, c_int,
        *const c_void, Address, cudaDataType, c_int, Address, cudaDataType, c_int,
        *const c_void, Address, cudaDataType, c_int, sys::cublasComputeType_t, sys::cublasGemmAlgo_t
    ) -> cublasStatus_t;
}

pub(in crate::cuda) struct Cublas {
    library: &'static Library,
    context: Arc<Context>,
    handle: cublasHandle_t,
    /// Without a workspace of ours, cuBLAS allocates inside a graph.
    workspace: DeviceMemory,
    stream: Cell<sys::cudaStream_t>,
}

// SAFETY: a handle may move between threads, and `Cell` keeps two from using it at once.
unsafe impl Send for Cublas {}

/// What NVIDIA recommends for Hopper, and more than it does for earlier GPUs.
const WORKSPACE_BYTES: usize = 32 << 20;

fn check(status: cublasStatus_t) -> Result<()> {
    match status {
        cublasStatus_t::CUBLAS_STATUS_SUCCESS => Ok(()),
        _ => Err(BackendError::Device(format!("cuBLAS failed: {status:?}"))),
    }
}

impl Cublas {
    pub fn new(context: &Arc<Context>) -> Result<Self> {
        const TOOLKIT: Toolkit = Toolkit { name: "cuBLAS", stem: "libcublas", wheel: "nvidia-cublas" };
        static LIBRARY: LazyLock<Result<Library>> = LazyLock::new(|| TOOLKIT.find(Library::find));
        let library = LIBRARY.as_ref().map_err(Clone::clone)?;
        let workspace = DeviceMemory::new(context, WORKSPACE_BYTES, "cuBLAS")?;
        let mut handle = null_mut();
        // SAFETY: the thread has a context.
        check(unsafe { (library.cublasCreate_v2)(&mut handle) })?;
        let cublas = Self { library, context: context.clone(), handle, workspace, stream: Cell::new(null_mut()) };
        // By default, cuBLAS may add up the parts of a split reduction in bf16.
        let mode = sys::cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
        // SAFETY: the handle is live.
        check(unsafe { (library.cublasSetMathMode)(handle, mode) })?;
        Ok(cublas)
    }

    pub fn multiply(&self, stream: &Stream, product: &Gemm<'_>) -> Result<()> {
        self.multiply_part(stream, product, product.matrix.memory.address(), 0..product.matrix.outputs)
    }

    /// Makes only these `columns` of the product. Their rows of bf16 are at `weights`.
    pub fn multiply_part(
        &self,
        stream: &Stream,
        product: &Gemm<'_>,
        weights: Address,
        columns: Range<usize>,
    ) -> Result<()> {
        use cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
        use cudaDataType::{CUDA_R_16BF, CUDA_R_32F};
        let stream = stream.raw().cast();
        if self.stream.replace(stream) != stream {
            // SAFETY: the handle and the stream are live. Setting the stream forgets the workspace.
            unsafe {
                check((self.library.cublasSetStream_v2)(self.handle, stream))?;
                check((self.library.cublasSetWorkspace_v2)(self.handle, self.workspace.address(), WORKSPACE_BYTES))?;
            }
        }
        let (outputs, inputs) = (product.matrix.outputs as c_int, product.matrix.inputs as c_int);
        let (one, zero) = (1f32, 0f32);
        // cuBLAS is column-major, so it sees each of our matrices transposed: output^T = matrix * input^T.
        // SAFETY: the handle is live, and the only host memory, the two scalars, is read before the call returns.
        check(unsafe {
            (self.library.cublasGemmEx)(
                self.handle,
                CUBLAS_OP_T,
                CUBLAS_OP_N,
                columns.len() as c_int,
                product.rows as c_int,
                inputs,
                from_ref(&one).cast(),
                weights,
                CUDA_R_16BF,
                inputs,
                product.input,
                CUDA_R_16BF,
                inputs,
                from_ref(&zero).cast(),
                product.output.plus(columns.start * product.epilogue.value_bytes()),
                if product.epilogue == Epilogue::F32 { CUDA_R_32F } else { CUDA_R_16BF },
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
            unsafe { (self.library.cublasDestroy_v2)(self.handle) };
        }
    }
}
