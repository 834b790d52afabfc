//! How Hopper's tensor copy engine (TMA) finds boxes of bf16 values in device memory.

use std::ptr::from_mut;

use cudarc::driver::sys;

use super::{Address, Result, check};

/// Values in the first dimension of every box: one line of 128 bytes, which arrives swizzled.
pub(in crate::cuda) const LINE_VALUES: usize = 64;
pub(in crate::cuda) const LINE_BYTES: usize = 2 * LINE_VALUES;

/// One dimension of a tensor, after the first.
pub(in crate::cuda) struct Dimension {
    pub size: usize,
    pub stride_bytes: usize,
    pub in_box: usize,
}

#[repr(C, align(64))]
pub(in crate::cuda) struct TensorMap([u64; 16]);

impl TensorMap {
    /// The first dimension has `width` contiguous values. If it `reads_ahead`, L2 fetches lines two at a time.
    pub fn new(at: Address, width: usize, others: &[Dimension], reads_ahead: bool) -> Result<Self> {
        use sys::CUtensorMapL2promotion::*;
        let (mut sizes, mut strides, mut in_box) = ([width as u64; 5], [0; 4], [LINE_VALUES as u32; 5]);
        for (index, dimension) in others.iter().enumerate() {
            sizes[index + 1] = dimension.size as u64;
            strides[index] = dimension.stride_bytes as u64;
            in_box[index + 1] = dimension.in_box as u32;
        }
        let (mut map, steps) = (Self([0; 16]), [1; 5]);
        call!(cuTensorMapEncodeTiled(
            from_mut(&mut map.0).cast(),
            sys::CUtensorMapDataType::CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
            1 + others.len() as u32,
            at.0 as *mut _,
            sizes.as_ptr(),
            strides.as_ptr(),
            in_box.as_ptr(),
            steps.as_ptr(),
            sys::CUtensorMapInterleave::CU_TENSOR_MAP_INTERLEAVE_NONE,
            sys::CUtensorMapSwizzle::CU_TENSOR_MAP_SWIZZLE_128B,
            if reads_ahead { CU_TENSOR_MAP_L2_PROMOTION_L2_256B } else { CU_TENSOR_MAP_L2_PROMOTION_L2_128B },
            sys::CUtensorMapFloatOOBfill::CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE
        ))?;
        Ok(map)
    }
}
