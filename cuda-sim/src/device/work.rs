//! The kinds of work that a stream runs. Each resolves its memory when it runs, not when it is submitted.

use std::sync::Arc;

use super::{Gemm, nccl};
use crate::fault::{Result, ensure};
use crate::memory::Memory;
use crate::ptx::{Footprint, Kernel, Overlap, Shape};

pub enum Work {
    Kernel {
        kernel: Arc<Kernel>,
        shape: Shape,
        params: Vec<u8>,
        /// Whether it may start before the kernel ahead of it in its stream has ended.
        starts_early: bool,
    },
    Gemm(Gemm),
    Nccl(nccl::Call),
    Copy {
        to: u64,
        from: u64,
        len: usize,
    },
    /// Pageable memory is staged at submission.
    Upload {
        to: u64,
        bytes: Vec<u8>,
    },
    Fill {
        to: u64,
        pattern: Vec<u8>,
        count: usize,
    },
    Allocate(u64),
    Free(u64),
}

impl Work {
    pub fn starts_early(&self) -> bool {
        matches!(self, Self::Kernel { starts_early: true, .. })
    }

    /// Takes the footprints of the kernels that it may overlap, and returns those that the next one may, if it
    /// `has_dependent`.
    pub fn run(&self, memory: &mut Memory, earlier: Vec<Footprint>, has_dependent: bool) -> Result<Vec<Footprint>> {
        match self {
            Self::Kernel { kernel, shape, params, .. } => {
                let mut overlap = Overlap::new(&kernel.name, earlier, has_dependent);
                return kernel.run(*shape, params, memory, &mut overlap).map(|()| overlap.finish());
            }
            Self::Gemm(gemm) => gemm.run(memory).map_err(|fault| fault.within("cublasGemmEx"))?,
            Self::Nccl(call) => call.run(memory).map_err(|fault| fault.within("NCCL"))?,
            &Self::Copy { to, from, len } => {
                ensure!(to.abs_diff(from) >= len as u64, LaunchFailed, "a copy overlaps its own source");
                let (to, from) = (memory.locate(to, len)?, memory.locate(from, len)?);
                // SAFETY: both ranges are live for `len` bytes.
                unsafe { to.copy_from(from, len) };
            }
            Self::Upload { to, bytes } => memory.bytes_mut(*to, bytes.len())?.copy_from_slice(bytes),
            Self::Fill { to, pattern, count } => {
                let bytes = memory.bytes_mut(*to, pattern.len() * count)?;
                match pattern[..] {
                    [byte] => bytes.fill(byte),
                    _ => bytes.chunks_exact_mut(pattern.len()).for_each(|element| element.copy_from_slice(pattern)),
                }
            }
            Self::Allocate(base) => memory.make_usable(*base),
            Self::Free(base) => memory.free(*base),
        }
        Ok(Vec::new())
    }
}
