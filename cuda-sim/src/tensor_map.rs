//! A tiled tensor map: what the driver checks and encodes, and the boxes that TMA reads through it.

use crate::fault::{Result, ensure};

pub const MAX_RANK: usize = 5;
/// TMA moves and swizzles this many bytes as one.
pub const CHUNK: usize = 16;
const MAGIC: u64 = u64::from_le_bytes(*b"TiledMap");

/// What the emulator keeps in a `CUtensorMap`. Dimensions go innermost first, and those past the rank are 1.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct TensorMap {
    magic: u64,
    address: u64,
    dims: [u64; MAX_RANK],
    /// Strides in bytes. The first is the size of an element.
    strides: [u64; MAX_RANK],
    box_dims: [u32; MAX_RANK],
    pub rank: u32,
    /// The bytes across which chunks are swizzled. One chunk means no swizzle.
    pub swizzle_span: u64,
}

/// Where a chunk lies in shared memory: its place within the span is XORed with the number of its 128-byte line.
#[inline(always)]
pub fn swizzle(offset: usize, span: usize) -> usize {
    offset ^ ((offset >> 3) & (span - CHUNK))
}

impl TensorMap {
    pub const BYTES: usize = 128;
    pub const ALIGNMENT: usize = 64;

    /// The slices have one entry for each dimension.
    pub fn new(address: u64, dims: &[u64], strides: &[u64], box_dims: &[u32], swizzle_span: u64) -> Result<Self> {
        let (rank, line) = (dims.len(), strides[0] * u64::from(box_dims[0]));
        ensure!(address != 0 && address.is_multiple_of(16), InvalidValue, "{address:#x} is not aligned to 16 bytes");
        ensure!(dims.iter().all(|dim| (1..=1 << 32).contains(dim)), InvalidValue, "a tensor of {dims:?}");
        for stride in &strides[1..] {
            let is_valid = stride.is_multiple_of(16) && *stride < 1 << 40;
            ensure!(is_valid, InvalidValue, "a stride of {stride} bytes is not a multiple of 16 below 2^40");
        }
        ensure!(box_dims.iter().all(|dim| (1..=256).contains(dim)), InvalidValue, "a box of {box_dims:?}");
        ensure!(line.is_multiple_of(16), InvalidValue, "a box's line of {line} bytes is not a multiple of 16");
        if swizzle_span > CHUNK as u64 {
            ensure!(line <= swizzle_span, InvalidValue, "a box's line of {line} bytes exceeds its swizzle's span");
            ensure!(line == swizzle_span, NotSupported, "a line shorter than its swizzle's span is not modelled");
        }
        let mut map = Self {
            magic: MAGIC,
            address,
            dims: [1; MAX_RANK],
            strides: [0; MAX_RANK],
            box_dims: [1; MAX_RANK],
            rank: rank as u32,
            swizzle_span,
        };
        map.dims[..rank].copy_from_slice(dims);
        map.strides[..rank].copy_from_slice(strides);
        map.box_dims[..rank].copy_from_slice(box_dims);
        Ok(map)
    }

    pub fn check(&self) -> Result {
        ensure!(self.magic == MAGIC, LaunchFailed, "the tensor map was not made by cuTensorMapEncodeTiled");
        Ok(())
    }

    pub fn box_bytes(&self) -> usize {
        self.box_dims.iter().map(|&dim| dim as usize).product::<usize>() * self.strides[0] as usize
    }

    /// The box at `corner`, line after line, with zeros outside the tensor. `read` fills a slice from an address.
    pub fn load(&self, corner: [i64; MAX_RANK], mut read: impl FnMut(u64, &mut [u8]) -> Result) -> Result<Vec<u8>> {
        let (element, width) = (self.strides[0] as i64, i64::from(self.box_dims[0]));
        let start = corner[0] * element;
        ensure!(start % 16 == 0, MisalignedAddress, "the box starts {start} bytes into a line, not a multiple of 16");
        let mut bytes = vec![0; self.box_bytes()];
        let (first, end) = (corner[0].max(0), (corner[0] + width).min(self.dims[0] as i64));
        if first >= end {
            return Ok(bytes);
        }
        let inside = ((first - corner[0]) * element) as usize..((end - corner[0]) * element) as usize;
        for (mut index, line) in (0..).zip(bytes.chunks_exact_mut((width * element) as usize)) {
            let address = (1..MAX_RANK).try_fold(self.address + (first * element) as u64, |address, dim| {
                let coordinate = (corner[dim] + i64::from(index % self.box_dims[dim])) as u64;
                index /= self.box_dims[dim];
                (coordinate < self.dims[dim]).then(|| address.wrapping_add(coordinate.wrapping_mul(self.strides[dim])))
            });
            if let Some(address) = address {
                read(address, &mut line[inside.clone()])?;
            }
        }
        Ok(bytes)
    }
}
