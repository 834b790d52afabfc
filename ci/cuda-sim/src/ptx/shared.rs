//! A block's shared memory, which remembers who touched each part of it and reports accesses that nothing orders.

use std::ops::Range;

use crate::fault::{Fault, Result, fault};
use crate::memory::POISON;

/// In place of a warp or a lane: several, so equal to none.
const SEVERAL: u16 = 0xff;
/// In place of a lane: the warp as one, which is in order with whatever its lanes do next.
const WHOLE_WARP: u16 = 0xfe;

#[derive(Clone, Copy)]
pub struct Thread {
    warp: u16,
    lane: u16,
}

impl Thread {
    #[inline(always)]
    pub fn new(warp: usize, lane: usize) -> Self {
        Self { warp: warp as u16, lane: lane as u16 }
    }

    pub fn whole_warp(warp: usize) -> Self {
        Self { warp: warp as u16, lane: WHOLE_WARP }
    }
}

impl std::fmt::Display for Thread {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match (self.warp, self.lane) {
            (SEVERAL, _) => write!(out, "several warps"),
            (warp, SEVERAL | WHOLE_WARP) => write!(out, "warp {warp}"),
            (warp, lane) => write!(out, "warp {warp} lane {lane}"),
        }
    }
}

#[derive(Clone, Copy)]
pub enum Access<'a> {
    Read,
    Write(&'a [u8]),
    Atomic,
    /// The start of a `cp.async`.
    Reserve,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Plain,
    /// Last written by atomics, which do not race with each other.
    Atomic,
    /// A `cp.async` may land at any moment.
    Reserved,
    /// Between variables.
    Unowned,
}

#[derive(Clone, Copy)]
struct Stamp {
    time: u32,
    step: u32,
    thread: Thread,
}

#[derive(Clone, Copy)]
struct Cell {
    state: State,
    write: Stamp,
    read: Stamp,
}

/// Time moves on at each synchronisation.
#[derive(Default)]
struct Clock {
    now: u32,
    block_start: u32,
    block_sync: u32,
    warp_syncs: [u32; 32],
}

impl Clock {
    #[inline(always)]
    fn orders(&self, earlier: Stamp, thread: Thread) -> bool {
        earlier.time < self.block_sync
            || (earlier.thread.warp == thread.warp
                && (earlier.thread.lane == thread.lane
                    || earlier.thread.lane == WHOLE_WARP
                    || earlier.time < self.warp_syncs[thread.warp as usize]))
    }

    /// Makes one stamp stand for two accesses that do not conflict with each other.
    #[inline(always)]
    fn merge(&self, stamp: &mut Stamp, later: Stamp) {
        let thread = if self.orders(*stamp, later.thread) {
            later.thread
        } else {
            Thread {
                warp: if stamp.thread.warp == later.thread.warp { later.thread.warp } else { SEVERAL },
                lane: SEVERAL,
            }
        };
        *stamp = Stamp { thread, ..later };
    }
}

pub struct Shared {
    bytes: Vec<u8>,
    cells: Vec<Cell>,
    granule_shift: u32,
    clock: Clock,
}

impl Shared {
    /// No access is narrower than `granule`, a power of two. The variables ascend.
    pub fn new(variables: &[Range<usize>], granule: usize) -> Self {
        let len = variables.last().map_or(0, |last| last.end);
        let never = Stamp { time: 0, step: 0, thread: Thread::new(0, 0) };
        let mut cells = vec![Cell { state: State::Unowned, write: never, read: never }; len.div_ceil(granule)];
        for index in variables.iter().flat_map(|variable| variable.start.div_ceil(granule)..variable.end / granule) {
            cells[index].state = State::Plain;
        }
        Self { bytes: vec![POISON; len], cells, granule_shift: granule.ilog2(), clock: Clock::default() }
    }

    pub fn start_block(&mut self) {
        self.bytes.fill(POISON);
        self.sync_block();
        self.clock.block_start = self.clock.now;
    }

    pub fn sync_block(&mut self) {
        self.clock.now += 1;
        self.clock.block_sync = self.clock.now;
    }

    pub fn sync_warp(&mut self, warp: usize) {
        self.clock.now += 1;
        self.clock.warp_syncs[warp] = self.clock.now;
    }

    /// Checks and records an access. The caller moves the bytes.
    #[inline(always)]
    pub fn touch(&mut self, offset: usize, len: usize, access: Access, thread: Thread, step: u32) -> Result<&mut [u8]> {
        let size = self.bytes.len();
        if offset >= size || len > size - offset {
            return Err(out_of_bounds(offset, "of shared memory"));
        }
        let (bytes, clock) = (&mut self.bytes[offset..offset + len], &self.clock);
        let stamp = Stamp { time: clock.now, step, thread };
        for cell in &mut self.cells[offset >> self.granule_shift..(offset + len) >> self.granule_shift] {
            if cell.state == State::Unowned {
                return Err(out_of_bounds(offset, "of its variable"));
            }
            if cell.state == State::Reserved && cell.write.time >= clock.block_start {
                return Err(race(offset, thread, cell.write, "no wait has covered the cp.async"));
            }
            let commutes = || match access {
                Access::Write(new) => new == bytes,
                Access::Atomic => cell.state == State::Atomic,
                Access::Read | Access::Reserve => false,
            };
            if !clock.orders(cell.write, thread) && !commutes() {
                return Err(race(offset, thread, cell.write, "no barrier follows the write"));
            }
            if !matches!(access, Access::Read) && !clock.orders(cell.read, thread) {
                return Err(race(offset, thread, cell.read, "no barrier follows the read"));
            }
            match access {
                Access::Read => clock.merge(&mut cell.read, stamp),
                Access::Write(_) => (cell.state, cell.write) = (State::Plain, stamp),
                Access::Atomic => {
                    cell.state = State::Atomic;
                    clock.merge(&mut cell.write, stamp);
                }
                Access::Reserve => (cell.state, cell.write) = (State::Reserved, stamp),
            }
        }
        Ok(bytes)
    }

    /// Completes a `cp.async`. Other threads still need a barrier before they may read it.
    #[inline(always)]
    pub fn land(&mut self, offset: usize, data: &[u8], thread: Thread, step: u32) {
        self.bytes[offset..offset + data.len()].copy_from_slice(data);
        for cell in &mut self.cells[offset >> self.granule_shift..(offset + data.len()) >> self.granule_shift] {
            (cell.state, cell.write) = (State::Plain, Stamp { time: self.clock.now, step, thread });
        }
    }
}

#[cold]
fn out_of_bounds(offset: usize, of_what: &str) -> Fault {
    fault!(IllegalAddress, "shared offset {offset} is out of bounds {of_what}")
}

#[cold]
fn race(offset: usize, thread: Thread, earlier: Stamp, gap: &str) -> Fault {
    let fault =
        fault!(LaunchFailed, "race on shared offset {offset}, reached by {thread}: {gap} by {}", earlier.thread);
    Fault { earlier_step: Some(earlier.step), ..fault }
}
