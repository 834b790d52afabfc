//! cuBLAS: a handle and `cublasGemmEx`, with the argument checks that its manual lists and bounds checks besides.

use std::ffi::{c_int, c_uint};

use super::{Out, put, with_context};
use crate::device::{Blas, Device, Gemm, Handle, Matrix, Work};
use crate::fault::{Code, Result, ensure, fault};
use crate::ptx::Format;

const WORKSPACE_ALIGNMENT: u64 = 256;
const COMPUTE_32F: c_uint = 68;
const COMPUTE_32F_PEDANTIC: c_uint = 69;
const DISALLOW_REDUCED_PRECISION_REDUCTION: c_uint = 16;

/// A `cublasStatus_t`.
#[repr(u32)]
enum Status {
    Success = 0,
    NotInitialized = 1,
    InvalidValue = 7,
    ExecutionFailed = 13,
    NotSupported = 15,
}

fn call(body: impl FnOnce(&mut Device) -> Result) -> Status {
    match with_context(body) {
        Code::Success => Status::Success,
        Code::InvalidHandle | Code::InvalidContext => Status::NotInitialized,
        Code::InvalidValue => Status::InvalidValue,
        Code::NotSupported => Status::NotSupported,
        _ => Status::ExecutionFailed,
    }
}

#[unsafe(no_mangle)]
extern "C" fn cublasCreate_v2(handle: Out<Handle>) -> Status {
    call(|device| {
        device.refuse_beside_capture("creating a cuBLAS handle")?;
        put(handle, device.blas.add(Blas::default()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cublasDestroy_v2(handle: Handle) -> Status {
    call(|device| {
        device.refuse_beside_capture("destroying a cuBLAS handle")?;
        device.blas.remove(handle).and_then(|_| device.drain())
    })
}

/// As documented, this also forgets the workspace.
#[unsafe(no_mangle)]
extern "C" fn cublasSetStream_v2(handle: Handle, stream: Handle) -> Status {
    call(|device| device.blas.get(handle).map(|blas| *blas = Blas { stream, workspace: None }))
}

#[unsafe(no_mangle)]
extern "C" fn cublasSetWorkspace_v2(handle: Handle, address: u64, len: usize) -> Status {
    call(|device| {
        ensure!(address.is_multiple_of(WORKSPACE_ALIGNMENT), InvalidValue, "a workspace is aligned to 256 bytes");
        let workspace = (len > 0).then(|| device.memory.check(address, len).map(|()| (address, len))).transpose()?;
        device.blas.get(handle).map(|blas| blas.workspace = workspace)
    })
}

/// Sums are in `f32` in every mode.
#[unsafe(no_mangle)]
extern "C" fn cublasSetMathMode(handle: Handle, mode: c_uint) -> Status {
    call(|device| {
        ensure!(mode & !DISALLOW_REDUCED_PRECISION_REDUCTION <= 4, InvalidValue, "{mode} is not a math mode");
        device.blas.get(handle).map(drop)
    })
}

fn transposes(operation: c_uint) -> Result<bool> {
    ensure!(operation <= 2, InvalidValue, "{operation} is not CUBLAS_OP_N, _T or _C");
    Ok(operation != 0)
}

/// A matrix whose shape is `[rows, columns]` once `transposed` has been applied.
fn matrix(
    name: &str,
    (address, data_type, leading): (u64, c_uint, c_int),
    shape: [c_int; 2],
    transposed: bool,
) -> Result<Matrix> {
    let [rows, columns] = if transposed { [shape[1], shape[0]] } else { shape };
    ensure!(rows >= 0 && columns >= 0, InvalidValue, "{name} is {rows} by {columns}");
    ensure!(leading >= rows.max(1), InvalidValue, "{name} has a leading dimension of {leading} for {rows} rows");
    let format = match data_type {
        0 => Format::F32,
        2 => Format::F16,
        14 => Format::Bf16,
        _ => return Err(fault!(NotSupported, "{name} has data type {data_type}")),
    };
    Ok(Matrix { address, format, rows: rows as usize, columns: columns as usize, leading: leading as usize })
}

fn check_memory(device: &Device, [a, b, c]: [Matrix; 3]) -> Result {
    for (name, matrix) in [("A", a), ("B", b), ("C", c)] {
        ensure!(matrix.address.is_multiple_of(matrix.element_bytes() as u64), InvalidValue, "{name} is misaligned");
        device.memory.check(matrix.address, matrix.bytes()).map_err(|fault| fault.within(name))?;
    }
    let end = |matrix: Matrix| matrix.address + matrix.bytes() as u64;
    ensure!(
        [a, b].iter().all(|input| end(*input) <= c.address || end(c) <= input.address),
        InvalidValue,
        "C overlaps an input"
    );
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cublasGemmEx(
    handle: Handle,
    operation_a: c_uint,
    operation_b: c_uint,
    m: c_int,
    n: c_int,
    k: c_int,
    alpha: Option<&f32>,
    a: u64,
    type_a: c_uint,
    leading_a: c_int,
    b: u64,
    type_b: c_uint,
    leading_b: c_int,
    beta: Option<&f32>,
    c: u64,
    type_c: c_uint,
    leading_c: c_int,
    compute_type: c_uint,
    algorithm: c_int,
) -> Status {
    call(|device| {
        let Blas { stream, workspace } = *device.blas.get(handle)?;
        let (transposes_a, transposes_b) = (transposes(operation_a)?, transposes(operation_b)?);
        let a = matrix("A", (a, type_a, leading_a), [m, k], transposes_a)?;
        let b = matrix("B", (b, type_b, leading_b), [k, n], transposes_b)?;
        let c = matrix("C", (c, type_c, leading_c), [m, n], false)?;
        ensure!(
            matches!(compute_type, COMPUTE_32F | COMPUTE_32F_PEDANTIC),
            NotSupported,
            "compute type {compute_type}"
        );
        let types_agree = a.format == b.format && (c.format == a.format || c.format == Format::F32);
        ensure!(types_agree, NotSupported, "{:?} times {:?} cannot give {:?}", a.format, b.format, c.format);
        ensure!(matches!(algorithm, -1..=23 | 99..=115), InvalidValue, "{algorithm} is not an algorithm");
        let (&alpha, &beta) = alpha.zip(beta).ok_or_else(|| fault!(InvalidValue, "alpha or beta is null"))?;
        if m == 0 || n == 0 {
            return Ok(());
        }
        ensure!(k > 0, NotSupported, "an empty sum is not modelled");
        check_memory(device, [a, b, c])?;
        device.submit(stream, Work::Gemm(Gemm { a, b, c, transposes_a, transposes_b, alpha, beta, workspace }))
    })
}
