//! Mbarriers: the barriers in shared memory, whose phases count arrivals and bytes.

use std::fmt;

use super::order::{Clock, HappensBefore, Thread};
use super::shared::{SharedAddress, SharedMemory};
use crate::fault::{Result, ensure};

/// The most arrivals, or bytes either way, that a phase can count.
const MAX_COUNT: i64 = (1 << 20) - 1;

pub struct Mbarrier {
    place: SharedAddress,
    /// The agent that the copies which this mbarrier counts are attributed to.
    pub agent: usize,
    expected: i64,
    pending: i64,
    pending_bytes: i64,
    phase: u32,
    gathered: Clock,
    /// The vector clock that was gathered when the last phase ended.
    released: Clock,
}

impl Mbarrier {
    /// Counts arrivals, and bytes that are expected or, if negative, delivered.
    pub fn count(&mut self, warp: usize, arrivals: i64, bytes: i64, order: &mut HappensBefore) -> Result {
        ensure!(arrivals <= self.pending, LaunchFailed, "{arrivals} more arrive, and {self}");
        self.pending -= arrivals;
        self.pending_bytes += bytes;
        ensure!(self.pending_bytes.abs() <= MAX_COUNT, LaunchFailed, "too many bytes: {self}");
        order.release(warp, &mut self.gathered);
        if self.pending == 0 && self.pending_bytes == 0 {
            self.gathered.set(self.agent, order.now);
            self.released.clone_from(&self.gathered);
            (self.phase, self.pending) = (self.phase + 1, self.expected);
        }
        Ok(())
    }

    /// Whether the last completed phase has this parity. Before the first phase ends, the parity is 1. If it matches,
    /// the warp synchronises with that phase.
    pub fn try_wait(&self, warp: usize, parity: u32, order: &mut HappensBefore) -> bool {
        let has_ended = self.phase % 2 != parity;
        if has_ended {
            order.acquire(warp, &self.released);
        }
        has_ended
    }
}

impl fmt::Display for Mbarrier {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { place, phase, pending, expected, pending_bytes, .. } = self;
        write!(out, "phase {phase} of the mbarrier at offset {} ", place.offset)?;
        write!(out, "lacks {pending} of {expected} arrivals and {pending_bytes} bytes")
    }
}

#[derive(Default)]
pub struct Mbarriers(Vec<Mbarrier>);

impl Mbarriers {
    pub fn start_cluster(&mut self) {
        self.0.clear();
    }

    pub fn init(&mut self, place: SharedAddress, expected: i64, order: &HappensBefore) -> Result {
        ensure!((1..=MAX_COUNT).contains(&expected), LaunchFailed, "an mbarrier of {expected} arrivals");
        let (agent, gathered, released) = (order.mbarrier(self.0.len()), Clock::default(), Clock::default());
        ensure!(agent <= u16::MAX.into(), NotSupported, "too many mbarriers are initialised");
        self.0.push(Mbarrier {
            place,
            agent,
            expected,
            pending: expected,
            pending_bytes: 0,
            phase: 0,
            gathered,
            released,
        });
        Ok(())
    }

    /// The mbarrier at a place, if `thread` may use it.
    pub fn get(&mut self, place: SharedAddress, thread: Thread, shared: &SharedMemory) -> Result<&mut Mbarrier> {
        shared.check_mbarrier(place, thread)?;
        Ok(self.0.iter_mut().rfind(|barrier| barrier.place == place).expect("shared memory holds it"))
    }

    pub fn describe(&self, place: SharedAddress) -> Option<String> {
        self.0.iter().rfind(|barrier| barrier.place == place).map(Mbarrier::to_string)
    }
}
