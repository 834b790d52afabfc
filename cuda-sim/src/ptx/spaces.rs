//! The state spaces that a running cluster can reach. It resolves a lane's address in any of them, checking bounds and
//! alignment.

use super::barriers::Barriers;
use super::mbarrier::Mbarriers;
use super::order::Thread;
use super::overlap::Overlap;
use super::registers::LANES;
use super::shared::{Access, SharedAddress, SharedMemory};
use super::types::Space;
use super::warp::Warp;
use crate::fault::{Result, ensure};
use crate::memory::{Memory, Span};
use crate::tensor_map::TensorMap;

pub struct Spaces<'a> {
    pub shared: SharedMemory,
    pub barriers: Barriers,
    pub mbarriers: Mbarriers,
    /// The step being run.
    pub step: u32,
    /// The warp that runs it.
    warp: usize,
    overlap: &'a mut Overlap,
    may_overlap: bool,
    /// For each block, whether it has let the next kernel start.
    has_signalled: Vec<bool>,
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

#[inline(always)]
fn specific(at: (Space, u64)) -> (Space, u64) {
    match at {
        (Space::Generic, address) => (Space::of_generic(address), address - Space::of_generic(address).window()),
        _ => at,
    }
}

#[inline(always)]
fn fits(offset: usize, len: usize, size: usize) -> bool {
    offset < size && len <= size - offset
}

impl<'a> Spaces<'a> {
    pub fn new(memory: &'a mut Memory, params: &'a [u8], shared: SharedMemory, overlap: &'a mut Overlap) -> Self {
        Self {
            barriers: Barriers::new(shared.blocks(), shared.blocks() * shared.order.warps_per_block),
            mbarriers: Mbarriers::default(),
            step: 0,
            warp: 0,
            may_overlap: overlap.is_possible(),
            overlap,
            has_signalled: vec![false; shared.blocks()],
            shared,
            memory,
            params,
            recent: Span::default(),
        }
    }

    pub fn start_cluster(&mut self) {
        self.shared.start_cluster();
        self.barriers.start_cluster();
        self.mbarriers.start_cluster();
        self.has_signalled.fill(false);
    }

    pub fn enter(&mut self, warp: usize) {
        (self.warp, self.shared.rank) = (warp, warp / self.shared.order.warps_per_block);
    }

    pub fn wait_for_earlier_grid(&mut self) {
        let order = &mut self.shared.order;
        let (grid, now) = (order.earlier_grid(), order.tick());
        order.learn(self.warp, grid, now);
        self.overlap.holds_dependents |= !self.has_signalled[self.shared.rank];
    }

    pub fn launch_dependents(&mut self) {
        self.has_signalled[self.shared.rank] = true;
    }

    #[inline(always)]
    pub fn global(&mut self, address: u64, len: usize, writes: bool) -> Result<*mut u8> {
        if self.may_overlap {
            let has_waited = self.shared.order.follows_earlier_grid(self.warp);
            self.overlap.touch(address..address.saturating_add(len as u64), writes, has_waited)?;
        }
        loop {
            match self.recent.locate(address, len as u64) {
                Some(start) => return Ok(start),
                None => self.recent = self.memory.span(address, len as u64)?,
            }
        }
    }

    /// Resolves an address in shared memory. An address in another block is recorded as an access to that block.
    pub fn place(&mut self, at: (Space, u64), alignment: usize) -> Result<SharedAddress> {
        let (space, address) = specific(at);
        check_alignment(address, alignment)?;
        ensure!(matches!(space, Space::Shared | Space::Cluster), IllegalAddress, "{:#x} is not in shared memory", at.1);
        let place = if space == Space::Shared { self.shared.own(address) } else { self.shared.anywhere(address)? };
        if place.rank != self.shared.rank {
            self.shared.visit(place.rank, Thread::whole(self.warp), self.step);
        }
        Ok(place)
    }

    pub fn tensor_map(&mut self, at: (Space, u64)) -> Result<TensorMap> {
        let (space, address) = specific(at);
        let is_reachable = matches!(space, Space::Param | Space::Global);
        ensure!(is_reachable, IllegalAddress, "a tensor map must be a __grid_constant__ or in global memory");
        check_alignment(address, TensorMap::ALIGNMENT)?;
        let start = match space {
            Space::Param => self.param(address as usize, TensorMap::BYTES)?,
            _ => self.global(address, TensorMap::BYTES, false)?,
        };
        // SAFETY: that many bytes are there, and any bits are a `TensorMap`.
        let map = unsafe { start.cast::<TensorMap>().read_unaligned() };
        map.check().map(|()| map)
    }

    #[inline(always)]
    fn param(&self, offset: usize, len: usize) -> Result<*mut u8> {
        ensure!(fits(offset, len, self.params.len()), IllegalAddress, "parameter offset {offset} is out of bounds");
        Ok(self.params[offset..].as_ptr().cast_mut())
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
        let (space, address) = specific(at);
        check_alignment(address, len)?;
        let offset = address as usize;
        match space {
            Space::Global | Space::Generic => self.global(address, len, !matches!(access, Access::Read)),
            Space::Shared | Space::Cluster => {
                let place = if space == Space::Shared { self.shared.own(address) } else { self.place(at, len)? };
                Ok(self.shared.touch(place, len, access, Thread::new(warp.index, lane), self.step)?.as_mut_ptr())
            }
            Space::Local => {
                let size = warp.local.len() / LANES;
                ensure!(fits(offset, len, size), IllegalAddress, "local offset {offset} is out of bounds of {size}");
                Ok(warp.local[lane * size + offset..].as_mut_ptr())
            }
            Space::Param => {
                ensure!(matches!(access, Access::Read), IllegalAddress, "a kernel's parameters are read-only");
                self.param(offset, len)
            }
        }
    }
}
