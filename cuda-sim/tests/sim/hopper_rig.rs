//! What tests of sm_90 need and cudarc does not wrap: tensor maps, and launches with attributes.

use std::ffi::c_void;
use std::sync::LazyLock;

use cudarc::driver::sys::{self, CUlaunchAttributeID::*, CUtensorMapSwizzle};
use cudarc::driver::{CudaSlice, DevicePtr, DeviceRepr, DriverError, LaunchConfig};

use crate::rig::{Gpu, ptx_for};

pub static PTX: LazyLock<String> = LazyLock::new(|| ptx_for("compute_90a", include_str!("../fixtures/hopper.cu")));

#[derive(Clone, Copy, Debug)]
#[repr(C, align(64))]
pub struct Map([u64; 16]);

// SAFETY: it is plain data.
unsafe impl DeviceRepr for Map {}

pub fn address<T>(gpu: &Gpu, slice: &CudaSlice<T>) -> u64 {
    slice.device_ptr(&gpu.stream).0
}

/// A map of bf16 values.
pub fn encode(
    address: u64,
    dims: &[u64],
    strides: &[u64],
    box_dims: &[u32],
    swizzles: bool,
) -> Result<Map, DriverError> {
    let mut map = sys::CUtensorMap { opaque: [0; 16] };
    // SAFETY: every array has an entry for each dimension that needs one.
    unsafe {
        sys::cuTensorMapEncodeTiled(
            &mut map,
            sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
            dims.len() as u32,
            address as *mut c_void,
            dims.as_ptr(),
            strides.as_ptr(),
            box_dims.as_ptr(),
            vec![1; dims.len()].as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            match swizzles {
                true => CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
                false => CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_NONE,
            },
            sys::CUtensorMapL2promotion::CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    }
    .result()
    .map(|()| Map(map.opaque))
}

/// A map of a matrix whose rows have `width` values, in swizzled boxes of 64 values by `box_rows`.
pub fn matrix_map(gpu: &Gpu, matrix: &CudaSlice<u16>, width: usize, box_rows: u32) -> Map {
    let dims = [width, matrix.len() / width].map(|len| len as u64);
    encode(address(gpu, matrix), &dims, &[2 * dims[0]], &[64, box_rows], true).unwrap()
}

pub fn cluster_of([x, y, z]: [u32; 3]) -> sys::CUlaunchAttribute {
    let mut value = sys::CUlaunchAttributeValue { pad: [0; 64] };
    (value.clusterDim.x, value.clusterDim.y, value.clusterDim.z) = (x, y, z);
    sys::CUlaunchAttribute { id: CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, pad: [0; 4], value }
}

pub fn early_start(is_allowed: bool) -> sys::CUlaunchAttribute {
    let mut value = sys::CUlaunchAttributeValue { pad: [0; 64] };
    value.programmaticStreamSerializationAllowed = is_allowed.into();
    sys::CUlaunchAttribute { id: CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, pad: [0; 4], value }
}

pub fn with_attribute(gpu: &Gpu, config: LaunchConfig, attribute: &mut sys::CUlaunchAttribute) -> sys::CUlaunchConfig {
    let LaunchConfig { grid_dim: grid, block_dim: block, shared_mem_bytes } = config;
    sys::CUlaunchConfig {
        gridDimX: grid.0,
        gridDimY: grid.1,
        gridDimZ: grid.2,
        blockDimX: block.0,
        blockDimY: block.1,
        blockDimZ: block.2,
        sharedMemBytes: shared_mem_bytes,
        hStream: gpu.stream.cu_stream(),
        attrs: attribute,
        numAttrs: 1,
    }
}

/// Launches a kernel with one attribute. Each argument is a pointer or a smaller integer.
pub fn launch_with(
    gpu: &Gpu,
    kernel: &cudarc::driver::CudaFunction,
    config: LaunchConfig,
    mut attribute: sys::CUlaunchAttribute,
    arguments: &[u64],
) -> Result<(), DriverError> {
    let config = with_attribute(gpu, config, &mut attribute);
    let mut pointers: Vec<*mut c_void> =
        arguments.iter().map(|value| std::ptr::from_ref(value).cast_mut().cast()).collect();
    // SAFETY: the arguments match the kernel's, and the emulator checks every access that it makes.
    unsafe { sys::cuLaunchKernelEx(&config, kernel.cu_function(), pointers.as_mut_ptr(), std::ptr::null_mut()) }
        .result()
}
