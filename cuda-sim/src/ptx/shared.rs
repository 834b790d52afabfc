//! A cluster's shared memory. It records who touched each part of it, and reports data races.

use std::ops::Range;

use super::order::{AccessRecord, Clock, HappensBefore, Thread};
use crate::fault::{Fault, Result, ensure, fault};
use crate::memory::POISON;

/// Above this bit, an address that `mapa` made holds one more than its block's rank.
const RANK_SHIFT: u32 = 24;
pub const MBARRIER_BYTES: usize = 8;

/// An offset in the shared memory of one of the cluster's blocks.
#[derive(Clone, Copy, PartialEq)]
pub struct SharedAddress {
    pub rank: usize,
    pub offset: usize,
}

/// The address of the same variable in another block, in the same kind of window.
pub fn map_to_rank(address: u64, rank: u32) -> u64 {
    (address & !(0xff << RANK_SHIFT)) | (u64::from(rank.min(0xfe) + 1) << RANK_SHIFT)
}

#[derive(Clone, Copy)]
pub enum Access<'a> {
    Read,
    /// A `wgmma`'s read, through the async proxy.
    Multiply,
    Write(&'a [u8]),
    Atomic,
    /// The start of a `cp.async`.
    Reserve,
    /// TMA's write. Only threads that wait on the mbarrier with this agent number may see it.
    Deliver(usize),
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    /// Last written by `st`, which the async proxy sees only after a fence.
    Stored,
    /// Last written by `cp.async` or TMA.
    Copied,
    /// Last written by atomics, which do not race with each other.
    Atomic,
    /// A `cp.async` may land at any moment.
    Reserved,
    Mbarrier,
    /// Padding between variables.
    Unowned,
}

#[derive(Clone, Copy)]
struct Cell {
    state: State,
    write: AccessRecord,
    read: AccessRecord,
}

#[derive(Clone)]
struct Block {
    bytes: Vec<u8>,
    cells: Vec<Cell>,
    /// The accesses that precede a `fence.proxy.async`.
    fenced: Clock,
    /// The last access of each agent that may outlast the block: another block's warps, and TMA.
    visits: Vec<AccessRecord>,
}

pub struct SharedMemory {
    pub order: HappensBefore,
    /// The rank, in its cluster, of the block whose warp is running.
    pub rank: usize,
    blocks: Vec<Block>,
    granule_shift: u32,
}

impl SharedMemory {
    /// No access is narrower than `granule`, a power of two. The variables ascend.
    pub fn new(variables: &[Range<usize>], granule: usize, blocks: usize, warps_per_block: usize) -> Self {
        let len = variables.last().map_or(0, |last| last.end);
        let unowned = Cell { state: State::Unowned, write: AccessRecord::default(), read: AccessRecord::default() };
        let mut cells = vec![unowned; len.div_ceil(granule)];
        for index in variables.iter().flat_map(|variable| variable.start.div_ceil(granule)..variable.end / granule) {
            cells[index].state = State::Copied;
        }
        let block = Block { bytes: vec![POISON; len], cells, fenced: Clock::default(), visits: Vec::new() };
        let order = HappensBefore::new(blocks, warps_per_block);
        Self { order, rank: 0, blocks: vec![block; blocks], granule_shift: granule.ilog2() }
    }

    pub fn start_cluster(&mut self) {
        for block in &mut self.blocks {
            block.bytes.fill(POISON);
            block.visits.clear();
        }
        self.order.start_cluster();
    }

    /// A block's shared memory is freed when it exits, so the block must have waited for every other that accesses it.
    pub fn end_cluster(&self) -> Result {
        for (rank, block) in self.blocks.iter().enumerate() {
            let is_known = |visit: &&AccessRecord| {
                self.order.warps_of(rank).any(|warp| self.order.orders(visit, Thread::whole(warp)))
            };
            if let Some(visit) = block.visits.iter().find(|visit| !is_known(visit)) {
                let visitor = self.order.name(visit.thread);
                let fault = fault!(LaunchFailed, "the block of rank {rank} may exit before it is reached by {visitor}");
                return Err(Fault { earlier_step: Some(visit.step), ..fault });
            }
        }
        Ok(())
    }

    pub fn blocks(&self) -> usize {
        self.blocks.len()
    }

    /// Resolves a `.shared::cta` address.
    #[inline(always)]
    pub fn own(&self, address: u64) -> SharedAddress {
        SharedAddress { rank: self.rank, offset: address as usize }
    }

    /// Resolves a `.shared::cluster` address.
    pub fn anywhere(&self, address: u64) -> Result<SharedAddress> {
        let rank = ((address >> RANK_SHIFT) as usize).checked_sub(1).unwrap_or(self.rank);
        ensure!(rank < self.blocks(), IllegalAddress, "rank {rank} is out of bounds of a cluster of {}", self.blocks());
        Ok(SharedAddress { rank, offset: address as usize % (1 << RANK_SHIFT) })
    }

    #[inline(always)]
    fn cells(&self, at: SharedAddress, len: usize) -> Result<Range<usize>> {
        let size = self.blocks[at.rank].bytes.len();
        if at.offset >= size || len > size - at.offset {
            return Err(out_of_bounds(at.offset, "of shared memory"));
        }
        Ok(at.offset >> self.granule_shift..(at.offset + len) >> self.granule_shift)
    }

    /// Checks and records an access. The caller moves the bytes.
    #[inline(always)]
    pub fn touch(
        &mut self,
        at: SharedAddress,
        len: usize,
        access: Access,
        thread: Thread,
        step: u32,
    ) -> Result<&mut [u8]> {
        let (range, offset) = (self.cells(at, len)?, at.offset);
        let (Block { bytes, cells, fenced, .. }, order) = (&mut self.blocks[at.rank], &mut self.order);
        let (bytes, record) = (&mut bytes[offset..offset + len], order.record(thread, step));
        for cell in &mut cells[range] {
            if cell.state == State::Unowned {
                return Err(out_of_bounds(offset, "of its variable"));
            }
            if matches!(cell.state, State::Reserved | State::Mbarrier) && cell.write.time >= order.start {
                let is_copy = cell.state == State::Reserved;
                let gap = if is_copy { "no wait has covered the cp.async" } else { "it holds an mbarrier made" };
                return Err(race(order, offset, thread, &cell.write, gap));
            }
            let commutes = || match access {
                Access::Write(new) => new == bytes,
                Access::Atomic => cell.state == State::Atomic,
                _ => false,
            };
            if !(matches!(access, Access::Atomic) && commutes())
                && let Some(write) = order.racing(&cell.write, thread)
                && !commutes()
            {
                return Err(race(order, offset, thread, write, "no barrier follows the write"));
            }
            if !matches!(access, Access::Read | Access::Multiply) {
                if let Some(read) = order.racing(&cell.read, thread) {
                    return Err(race(order, offset, thread, read, "no barrier follows the read"));
                }
                cell.read.forget_others();
            }
            match access {
                Access::Multiply if cell.lacks_fence(order, fenced) => {
                    return Err(race(order, offset, thread, &cell.write, "no fence.proxy.async follows the write"));
                }
                Access::Read | Access::Multiply => order.merge(&mut cell.read, record),
                Access::Write(_) => (cell.state, cell.write) = (State::Stored, record),
                Access::Atomic => {
                    cell.state = State::Atomic;
                    order.merge(&mut cell.write, record);
                }
                Access::Reserve => (cell.state, cell.write) = (State::Reserved, record),
                Access::Deliver(agent) => {
                    (cell.state, cell.write) = (State::Copied, order.record(Thread::whole(agent), step))
                }
            }
        }
        Ok(bytes)
    }

    /// Completes a `cp.async`. Other threads still need a barrier before they may read it.
    #[inline(always)]
    pub fn land(&mut self, offset: usize, data: &[u8], thread: Thread, step: u32) {
        let (block, record) = (&mut self.blocks[self.rank], self.order.record(thread, step));
        block.bytes[offset..offset + data.len()].copy_from_slice(data);
        for cell in &mut block.cells[offset >> self.granule_shift..(offset + data.len()) >> self.granule_shift] {
            (cell.state, cell.write) = (State::Copied, record);
        }
    }

    /// What a `wgmma` would read, unless that is undefined. It records no access.
    pub fn peek(&self, at: SharedAddress, len: usize, thread: Thread) -> Result<Option<&[u8]>> {
        let (block, order) = (&self.blocks[at.rank], &self.order);
        let is_settled = block.cells[self.cells(at, len)?].iter().all(|cell| {
            cell.state != State::Reserved
                && !cell.lacks_fence(order, &block.fenced)
                && order.racing(&cell.write, thread).is_none()
        });
        Ok(is_settled.then(|| &block.bytes[at.offset..at.offset + len]))
    }

    pub fn is_written_since(&self, at: SharedAddress, len: usize, time: u32) -> Result<bool> {
        Ok(self.blocks[at.rank].cells[self.cells(at, len)?].iter().any(|cell| cell.write.time >= time))
    }

    pub fn fence_async_proxy(&mut self, warp: usize) {
        self.order.release(warp, &mut self.blocks[self.rank].fenced);
    }

    /// Notes an access that the block of that rank has to wait for.
    pub fn visit(&mut self, rank: usize, thread: Thread, step: u32) {
        let visits = &mut self.blocks[rank].visits;
        visits.retain(|visit| visit.thread.agent() != thread.agent());
        visits.push(self.order.record(thread, step));
    }

    /// Reserves bytes for an mbarrier, or releases them.
    pub fn set_mbarrier(&mut self, at: SharedAddress, is_live: bool, thread: Thread, step: u32) -> Result {
        let range = self.cells(at, MBARRIER_BYTES)?;
        for cell in self.blocks[at.rank].cells[range.clone()].iter_mut().filter(|cell| cell.state == State::Mbarrier) {
            cell.state = State::Stored;
        }
        // No bytes are equal to these, so the write commutes with no other.
        self.touch(at, MBARRIER_BYTES, Access::Write(&[]), thread, step)?.fill(POISON);
        if is_live {
            self.blocks[at.rank].cells[range].iter_mut().for_each(|cell| cell.state = State::Mbarrier);
        }
        Ok(())
    }

    /// Checks that an mbarrier's initialisation happens before its use.
    pub fn check_mbarrier(&self, at: SharedAddress, thread: Thread) -> Result {
        let (cell, offset) = (&self.blocks[at.rank].cells[self.cells(at, MBARRIER_BYTES)?.start], at.offset);
        let is_live = cell.state == State::Mbarrier && cell.write.time >= self.order.start;
        ensure!(is_live, LaunchFailed, "no mbarrier is initialised at shared offset {offset} of rank {}", at.rank);
        match self.order.racing(&cell.write, thread) {
            Some(init) => Err(race(&self.order, offset, thread, init, "no barrier follows the mbarrier.init")),
            None => Ok(()),
        }
    }
}

impl Cell {
    #[inline(always)]
    fn lacks_fence(&self, order: &HappensBefore, fenced: &Clock) -> bool {
        matches!(self.state, State::Stored | State::Atomic)
            && self.write.time >= order.start
            && !fenced.covers(&self.write)
    }
}

#[cold]
fn out_of_bounds(offset: usize, of_what: &str) -> Fault {
    fault!(IllegalAddress, "shared offset {offset} is out of bounds {of_what}")
}

#[cold]
fn race(order: &HappensBefore, offset: usize, thread: Thread, earlier: &AccessRecord, gap: &str) -> Fault {
    let (second, first) = (order.name(thread), order.name(earlier.thread));
    let fault = fault!(LaunchFailed, "race on shared offset {offset}, reached by {second}: {gap} by {first}");
    Fault { earlier_step: Some(earlier.step), ..fault }
}
