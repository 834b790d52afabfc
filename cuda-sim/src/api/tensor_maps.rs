//! Tensor maps, for TMA.

use std::ffi::c_uint;
use std::slice::from_raw_parts;

use super::with_context;
use crate::fault::{Code, ensure, fault};
use crate::generation::Generation;
use crate::tensor_map::{CHUNK, MAX_RANK, TensorMap};

/// The data types by `CUtensorMapDataType`, up to the last that TMA copies unchanged.
const ELEMENT_BYTES: [u64; 10] = [1, 2, 4, 4, 8, 8, 2, 4, 8, 2];
const _: () = assert!(size_of::<TensorMap>() <= TensorMap::BYTES);

#[unsafe(no_mangle)]
unsafe extern "C" fn cuTensorMapEncodeTiled(
    map: *mut TensorMap,
    data_type: c_uint,
    rank: u32,
    address: u64,
    dims: *const u64,
    strides: *const u64,
    box_dims: *const u32,
    element_strides: *const u32,
    interleave: c_uint,
    swizzle: c_uint,
    l2_promotion: c_uint,
    fill: c_uint,
) -> Code {
    with_context(|_| {
        Generation::require_hopper("a tensor map")?;
        let is_aligned = !map.is_null() && map.addr().is_multiple_of(TensorMap::ALIGNMENT);
        ensure!(is_aligned, InvalidValue, "a tensor map must be aligned to {} bytes", TensorMap::ALIGNMENT);
        let rank = rank as usize;
        ensure!((1..=MAX_RANK).contains(&rank), InvalidValue, "a tensor of {rank} dimensions");
        let has_null = dims.is_null() || strides.is_null() || box_dims.is_null() || element_strides.is_null();
        ensure!(!has_null, InvalidValue, "an array of a tensor map's sizes is null");
        // SAFETY: the caller vouches for an entry for each dimension, but for the innermost's stride.
        let (dims, strides, box_dims, element_strides) = unsafe {
            (
                from_raw_parts(dims, rank),
                from_raw_parts(strides, rank - 1),
                from_raw_parts(box_dims, rank),
                from_raw_parts(element_strides, rank),
            )
        };
        let element = ELEMENT_BYTES.get(data_type as usize);
        let element = element.ok_or_else(|| fault!(NotSupported, "data type {data_type} is not modelled"))?;
        ensure!(swizzle <= 3, InvalidValue, "{swizzle} is not a swizzle of sm_90");
        ensure!(l2_promotion <= 3, InvalidValue, "{l2_promotion} is not an L2 promotion");
        let in_range = element_strides.iter().all(|stride| (1..=8).contains(stride));
        ensure!(in_range, InvalidValue, "element strides of {element_strides:?}");
        let is_plain = interleave == 0 && fill == 0 && element_strides[1..].iter().all(|stride| *stride == 1);
        ensure!(is_plain, NotSupported, "interleaving, element strides and filling with NaN are not modelled");
        let strides = [&[*element], strides].concat();
        let encoded = TensorMap::new(address, dims, &strides, box_dims, (CHUNK as u64) << swizzle)?;
        // SAFETY: the caller vouches for a `CUtensorMap`, which is large enough, and its alignment was checked.
        unsafe { map.write(encoded) };
        Ok(())
    })
}
