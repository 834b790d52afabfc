//! Resolves a lane's address in any state space, checking bounds and alignment.

use super::shared::{Access, Shared, Thread};
use super::types::Space;
use super::warp::{LANES, Warp};
use crate::fault::{Result, ensure};
use crate::memory::{Memory, Span};

pub struct Spaces<'a> {
    pub shared: Shared,
    /// The step being run.
    pub step: u32,
    memory: &'a Memory,
    params: &'a [u8],
    /// The allocation last touched, which the next lane nearly always touches too.
    recent: Span,
}

pub fn check_alignment(address: u64, alignment: usize) -> Result {
    ensure!(
        address & (alignment as u64 - 1) == 0,
        MisalignedAddress,
        "{address:#x} is not aligned to {alignment} bytes"
    );
    Ok(())
}

impl<'a> Spaces<'a> {
    pub fn new(memory: &'a mut Memory, params: &'a [u8], shared: Shared) -> Self {
        Self { shared, step: 0, memory, params, recent: Span::default() }
    }

    #[inline(always)]
    pub fn global(&mut self, address: u64, len: usize) -> Result<*mut u8> {
        loop {
            match self.recent.locate(address, len as u64) {
                Some(start) => return Ok(start),
                None => self.recent = self.memory.span(address, len as u64)?,
            }
        }
    }

    /// The `len` bytes that a lane addresses, where `len` is a power of two. Only a read may point into parameters.
    #[inline(always)]
    pub fn locate(
        &mut self,
        warp: &mut Warp,
        lane: usize,
        at: (Space, u64),
        len: usize,
        access: Access,
    ) -> Result<*mut u8> {
        let (space, address) = match at {
            (Space::Generic, address) => (Space::of_generic(address), address - Space::of_generic(address).window()),
            _ => at,
        };
        check_alignment(address, len)?;
        let offset = address as usize;
        let fits = |size: usize| offset < size && len <= size - offset;
        match space {
            Space::Global | Space::Generic => self.global(address, len),
            Space::Shared => {
                Ok(self.shared.touch(offset, len, access, Thread::new(warp.index, lane), self.step)?.as_mut_ptr())
            }
            Space::Local => {
                let size = warp.local.len() / LANES;
                ensure!(fits(size), IllegalAddress, "local offset {offset} is out of bounds of {size}");
                Ok(warp.local[lane * size + offset..].as_mut_ptr())
            }
            Space::Param => {
                ensure!(fits(self.params.len()), IllegalAddress, "parameter offset {offset} is out of bounds");
                ensure!(matches!(access, Access::Read), IllegalAddress, "a kernel's parameters are read-only");
                Ok(self.params[offset..].as_ptr().cast_mut())
            }
        }
    }
}
