//! The happens-before order of a cluster's memory accesses, tracked with vector clocks.
//!
//! An agent is whatever makes accesses: a warp, the tensor cores of a warpgroup, or the copies that an mbarrier counts.
//! Time moves on at each synchronisation. A warp releases and acquires as one, whichever of its lanes does it.

use std::ops::Range;

/// A lane number that means several lanes, and so equals none of them.
const SEVERAL: u16 = 0xff;
/// A lane number that means the whole agent, whose access is ordered before whatever its lanes do next.
const WHOLE: u16 = 0xfe;

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Thread {
    agent: u16,
    lane: u16,
}

impl Thread {
    #[inline(always)]
    pub fn new(warp: usize, lane: usize) -> Self {
        Self { agent: warp as u16, lane: lane as u16 }
    }

    pub fn whole(agent: usize) -> Self {
        Self { agent: agent as u16, lane: WHOLE }
    }

    pub fn agent(self) -> usize {
        self.agent.into()
    }
}

/// The record of an access. `others` links to accesses of other agents that it is not ordered with.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct AccessRecord {
    pub time: u32,
    pub step: u32,
    pub thread: Thread,
    /// One more than an index in `HappensBefore::others`, or zero.
    others: u32,
}

impl AccessRecord {
    /// Used when a later access replaces the recorded ones.
    #[inline(always)]
    pub fn forget_others(&mut self) {
        self.others = 0;
    }
}

/// For each agent, the time before which its accesses are known.
#[derive(Clone, Default)]
pub struct Clock(Vec<u32>);

impl Clock {
    #[inline(always)]
    fn of(&self, agent: usize) -> u32 {
        self.0.get(agent).copied().unwrap_or(0)
    }

    #[inline(always)]
    pub fn covers(&self, record: &AccessRecord) -> bool {
        record.time < self.of(record.thread.agent())
    }

    pub fn set(&mut self, agent: usize, time: u32) {
        self.0.resize(self.0.len().max(agent + 1), 0);
        self.0[agent] = time;
    }

    fn join(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(own, other)| *own = (*own).max(*other));
    }
}

/// Agents are numbered in this order: the cluster's warps, as many again for tensor cores, the previous grid, then
/// mbarriers.
pub struct HappensBefore {
    pub now: u32,
    /// The time at which this cluster began. Older records belong to another cluster.
    pub start: u32,
    pub warps_per_block: usize,
    warps: usize,
    /// The vector clock of each warp, then of each warpgroup's tensor cores.
    known: Vec<Clock>,
    others: Vec<AccessRecord>,
}

impl HappensBefore {
    pub fn new(blocks: usize, warps_per_block: usize) -> Self {
        let warps = blocks * warps_per_block;
        Self { now: 0, start: 0, warps_per_block, warps, known: vec![Clock::default(); 2 * warps], others: Vec::new() }
    }

    pub fn start_cluster(&mut self) {
        self.start = self.tick();
        self.others.clear();
    }

    pub fn tick(&mut self) -> u32 {
        self.now += 1;
        self.now
    }

    pub fn warps_of(&self, rank: usize) -> Range<usize> {
        rank * self.warps_per_block..(rank + 1) * self.warps_per_block
    }

    pub fn tensor_cores(&self, first_warp: usize) -> usize {
        self.warps + first_warp
    }

    pub fn earlier_grid(&self) -> usize {
        2 * self.warps
    }

    pub fn mbarrier(&self, index: usize) -> usize {
        self.earlier_grid() + 1 + index
    }

    #[inline(always)]
    pub fn record(&self, thread: Thread, step: u32) -> AccessRecord {
        AccessRecord { time: self.now, step, thread, others: 0 }
    }

    /// Orders what `agent` did before `time` before what every lane of `warp` does next.
    pub fn learn(&mut self, warp: usize, agent: usize, time: u32) {
        self.known[warp].set(agent, time);
    }

    pub fn sync_warp(&mut self, warp: usize) {
        let now = self.tick();
        self.learn(warp, warp, now);
    }

    /// Adds all that a warp has done and knows of to a clock.
    pub fn release(&mut self, warp: usize, into: &mut Clock) {
        into.join(&self.known[warp]);
        into.set(warp, self.tick());
    }

    pub fn acquire(&mut self, warp: usize, from: &Clock) {
        self.known[warp].join(from);
    }

    /// Starts an operation of a warpgroup's tensor cores, which follows only what all of its warps follow.
    pub fn issue(&mut self, group: Range<usize>) -> Thread {
        let (cores, agents) = (self.tensor_cores(group.start), self.known[group.start].0.len());
        let least = |agent| self.known[group.clone()].iter().map(|clock| clock.of(agent)).min().unwrap_or(0);
        self.known[cores] = Clock((0..agents).map(least).collect());
        self.tick();
        Thread::whole(cores)
    }

    pub fn follows_earlier_grid(&self, warp: usize) -> bool {
        self.known[warp].of(self.earlier_grid()) > self.start
    }

    /// Whether one access, leaving out its `others`, happens before what `thread` does now.
    #[inline(always)]
    pub fn orders(&self, earlier: &AccessRecord, thread: Thread) -> bool {
        earlier.time < self.start
            || self.known[thread.agent()].covers(earlier)
            || (earlier.thread.agent == thread.agent
                && (earlier.thread.lane == thread.lane || earlier.thread.lane == WHOLE))
    }

    /// Finds an access in a record that does not happen before what `thread` does now.
    #[inline(always)]
    pub fn racing<'a>(&'a self, mut earlier: &'a AccessRecord, thread: Thread) -> Option<&'a AccessRecord> {
        while self.orders(earlier, thread) {
            if earlier.others == 0 || earlier.time < self.start {
                return None;
            }
            earlier = &self.others[earlier.others as usize - 1];
        }
        Some(earlier)
    }

    /// Adds a later access, which does not conflict with the recorded ones, to a record.
    #[inline(always)]
    pub fn merge(&mut self, record: &mut AccessRecord, later: AccessRecord) {
        let any_lane = Thread { lane: SEVERAL, ..record.thread };
        *record = if record.time < self.start {
            later
        } else if self.orders(record, later.thread) {
            AccessRecord { others: record.others, ..later }
        } else if record.thread.agent == later.thread.agent {
            AccessRecord { thread: any_lane, others: record.others, ..later }
        } else {
            // Without their lanes, neighbouring cells nearly always have the same past, and share it.
            let other =
                if record.thread.lane == WHOLE { *record } else { AccessRecord { thread: any_lane, ..*record } };
            if self.others.last() != Some(&other) {
                self.others.push(other);
            }
            AccessRecord { others: self.others.len() as u32, ..later }
        };
    }

    pub fn name(&self, thread: Thread) -> String {
        let warp = thread.agent() % self.warps;
        let (rank, warp) = (warp / self.warps_per_block, warp % self.warps_per_block);
        let block = if self.warps > self.warps_per_block { format!(" of rank {rank}") } else { String::new() };
        match (thread.agent() / self.warps, thread.lane) {
            (0, SEVERAL | WHOLE) => format!("warp {warp}{block}"),
            (0, lane) => format!("warp {warp} lane {lane}{block}"),
            (1, _) => format!("the wgmma of warpgroup {}{block}", warp / 4),
            _ => "TMA".to_owned(),
        }
    }
}
