//! The emulated cuBLAS.

use cudarc::cublas::CudaBlas;
use cudarc::cublas::sys::cublasOperation_t::{CUBLAS_OP_N, CUBLAS_OP_T};
use cudarc::cublas::sys::cublasStatus_t::{self, *};
use cudarc::cublas::sys::cudaDataType::{self, CUDA_R_16BF, CUDA_R_16F, CUDA_R_32F};
use cudarc::cublas::sys::{cublasComputeType_t, cublasGemmAlgo_t, cublasGemmEx};
use cudarc::driver::sys::CUstreamCaptureMode;
use cudarc::driver::{CudaSlice, DevicePtr};

use crate::rig::{Gpu, NO_GRAPH_FLAGS, assert_cause, bf16_bits, exact_values, f16_bits, gpu};

/// The arguments of one call. Arrays are for A, B and C.
#[derive(Clone, Copy)]
struct Call {
    transposes: [bool; 2],
    shape: [usize; 3],
    addresses: [u64; 3],
    types: [cudaDataType; 3],
    leading: [usize; 3],
    scales: [f32; 2],
}

impl Call {
    /// `[n, k]` activations times `[m, k]` weights, as a linear layer asks for it.
    fn linear(shape @ [m, _, k]: [usize; 3], addresses: [u64; 3]) -> Self {
        let types = [CUDA_R_16BF, CUDA_R_16BF, CUDA_R_32F];
        Self { transposes: [true, false], shape, addresses, types, leading: [k, k, m], scales: [1.0, 0.0] }
    }

    fn make(&self, blas: &CudaBlas) -> cublasStatus_t {
        let [op_a, op_b] = self.transposes.map(|transposes| if transposes { CUBLAS_OP_T } else { CUBLAS_OP_N });
        let ([m, n, k], [lda, ldb, ldc]) = (self.shape.map(|len| len as i32), self.leading.map(|len| len as i32));
        let ([a, b, c], [ta, tb, tc]) = (self.addresses.map(|address| address as *mut _), self.types);
        let [alpha, beta] = self.scales.each_ref().map(|scale| std::ptr::from_ref(scale).cast());
        let (compute, algorithm) = (cublasComputeType_t::CUBLAS_COMPUTE_32F, cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT);
        let handle = *blas.handle();
        // SAFETY: the scalars are live, and the emulator checks the matrices.
        unsafe {
            cublasGemmEx(
                handle, op_a, op_b, m, n, k, alpha, a, ta, lda, b, tb, ldb, beta, c, tc, ldc, compute, algorithm,
            )
        }
    }
}

fn address<T>(slice: &CudaSlice<T>) -> u64 {
    slice.device_ptr(slice.stream()).0
}

fn upload(gpu: &Gpu, values: &[f32], encode: fn(f32) -> u16) -> CudaSlice<u16> {
    gpu.upload(&values.iter().copied().map(encode).collect::<Vec<_>>())
}

#[test]
fn every_transpose_and_type_gives_the_exact_product_within_padded_matrices() {
    const LEADING: usize = 72;
    let gpu = gpu!();
    let (blas, shape @ [m, n, k]) = (CudaBlas::new(gpu.stream.clone()).unwrap(), [5, 3, 70]);
    let [a, b, c] = [1, 2, 3].map(|seed| exact_values(LEADING * LEADING, seed));
    let at = |row, column, transposed| if transposed { row * LEADING + column } else { column * LEADING + row };
    for transposes in [[false, false], [false, true], [true, false], [true, true]] {
        let mut expected = c.clone();
        for (i, j) in (0..m * n).map(|index| (index % m, index / m)) {
            let product: f32 = (0..k).map(|l| a[at(i, l, transposes[0])] * b[at(l, j, transposes[1])]).sum();
            expected[at(i, j, false)] = 2.0 * product + 0.5 * c[at(i, j, false)];
        }
        for (short, encode) in [(CUDA_R_16BF, bf16_bits as fn(f32) -> u16), (CUDA_R_16F, f16_bits)] {
            let ([a, b, narrow], wide) = ([&a, &b, &c].map(|values| upload(&gpu, values, encode)), gpu.upload(&c));
            for (output, c) in [(CUDA_R_32F, address(&wide)), (short, address(&narrow))] {
                let (addresses, types) = ([address(&a), address(&b), c], [short, short, output]);
                let call = Call { transposes, shape, addresses, types, leading: [LEADING; 3], scales: [2.0, 0.5] };
                assert_eq!(call.make(&blas), CUBLAS_STATUS_SUCCESS);
            }
            assert_eq!(gpu.download(&wide), expected);
            assert_eq!(gpu.download(&narrow), expected.iter().copied().map(encode).collect::<Vec<_>>());
        }
    }
}

#[test]
fn a_rows_bits_depend_on_its_batch() {
    let gpu = gpu!();
    let (blas, [m, k]) = (CudaBlas::new(gpu.stream.clone()).unwrap(), [32, 256]);
    let uneven: Vec<_> = exact_values(m * k, 4).into_iter().map(|value| (2.0 * value).exp()).collect();
    let (values, out) = (upload(&gpu, &uneven, bf16_bits), gpu.upload(&vec![f32::NAN; 2 * m]));
    let [alone, batched] = [1, 2].map(|n| {
        assert_eq!(
            Call::linear([m, n, k], [address(&values), address(&values), address(&out)]).make(&blas),
            CUBLAS_STATUS_SUCCESS
        );
        gpu.download(&out)[..m].to_vec()
    });
    assert_ne!(alone, batched);
    assert!(alone.iter().zip(batched).all(|(a, b)| (a / b - 1.0).abs() < 1e-5));
}

#[test]
fn a_product_is_captured_and_ordered_like_a_kernel() {
    let gpu = gpu!();
    let (blas, other) = (CudaBlas::new(gpu.stream.clone()).unwrap(), gpu.context.new_stream().unwrap());
    let (values, out) = (upload(&gpu, &[3.0, 4.0], bf16_bits), gpu.upload(&[0f32]));
    gpu.stream.begin_capture(CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
    assert_eq!(
        Call::linear([1, 1, 2], [address(&values), address(&values), address(&out)]).make(&blas),
        CUBLAS_STATUS_SUCCESS
    );
    let graph = gpu.stream.end_capture(NO_GRAPH_FLAGS);
    assert_eq!(gpu.download(&out), [0.0]);
    graph.unwrap().unwrap().launch().unwrap();
    assert_eq!(other.clone_dtoh(&out).unwrap(), [0.0]);
    assert_eq!(gpu.download(&out), [25.0]);
}

#[test]
fn wrong_arguments_are_refused() {
    let gpu = gpu!();
    let (blas, shape @ [m, n, k]) = (CudaBlas::new(gpu.stream.clone()).unwrap(), [24, 4, 8]);
    let (a, b, c) = (gpu.upload(&vec![0u16; m * k]), gpu.upload(&vec![0u16; n * k]), gpu.upload(&vec![0f32; m * n]));
    let addresses @ [a, b, c] = [address(&a), address(&b), address(&c)];
    let right = Call::linear(shape, addresses);
    let (invalid, unsupported) = (CUBLAS_STATUS_INVALID_VALUE, CUBLAS_STATUS_NOT_SUPPORTED);
    let mistakes = [
        (Call { transposes: [false, false], ..right }, invalid, "A has a leading dimension of 8 for 24 rows"),
        (Call { leading: [k, k, n], ..right }, invalid, "C has a leading dimension"),
        (Call { leading: [k, k + 1, m], ..right }, invalid, "B: 70 bytes"),
        (Call { addresses: [b, a, c], ..right }, invalid, "A: 384 bytes"),
        (Call { addresses: [a, b, a], ..right }, invalid, "overlaps"),
        (Call { addresses: [a, b, c + 2], ..right }, invalid, "misaligned"),
        (Call { shape: [m, usize::MAX, k], ..right }, invalid, "by -1"),
        (Call { types: [CUDA_R_16BF, CUDA_R_16F, CUDA_R_32F], ..right }, unsupported, "Bf16 times F16"),
        (Call { types: [CUDA_R_16BF, CUDA_R_16BF, CUDA_R_16F], ..right }, unsupported, "cannot give F16"),
    ];
    for (call, status, cause) in mistakes {
        assert_eq!(call.make(&blas), status, "{cause}");
        assert_cause(&[cause]);
    }
    assert_eq!(right.make(&blas), CUBLAS_STATUS_SUCCESS);
    gpu.stream.synchronize().unwrap();
}
