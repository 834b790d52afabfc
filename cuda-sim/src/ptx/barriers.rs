//! The barriers that count warps: sixteen in each block, and the cluster's.

use std::ops::Range;
use std::rc::Rc;

use super::order::{Clock, HappensBefore};
use crate::fault::{Result, ensure};

const PER_BLOCK: usize = 16;

/// What a barrier has accumulated from the warps that have arrived.
#[derive(Default)]
pub struct Arrivals {
    clock: Clock,
    warps: usize,
    pub threads: u32,
    /// The threads that voted yes in a `bar.red`.
    pub yes: u32,
}

#[derive(Default)]
struct Barrier {
    arrivals: Arrivals,
    waiters: Vec<usize>,
    /// The warps that it counts, or `None` for all that have not exited.
    expected: Option<usize>,
}

#[derive(Clone, Default)]
enum Waiter {
    #[default]
    Away,
    At(usize),
    Released(Rc<Arrivals>),
}

/// A warp may wait at one barrier of each scope.
#[derive(Clone, Copy)]
pub enum Scope {
    Block,
    Cluster,
}

pub struct Arrival {
    pub scope: Scope,
    pub id: usize,
    pub expected: Option<usize>,
    pub will_wait: bool,
    pub threads: u32,
    pub yes: u32,
}

pub struct Barriers {
    /// Each block's barriers, then the cluster's.
    barriers: Vec<Barrier>,
    /// Where each warp waits, by warp and scope.
    standings: Vec<[Waiter; 2]>,
    exited: Vec<bool>,
}

impl Barriers {
    pub fn new(blocks: usize, warps: usize) -> Self {
        let barriers = (0..=blocks * PER_BLOCK).map(|_| Barrier::default()).collect();
        Self { barriers, standings: vec![Default::default(); warps], exited: vec![false; warps] }
    }

    pub fn start_cluster(&mut self) {
        self.barriers.fill_with(Barrier::default);
        self.standings.fill(Default::default());
        self.exited.fill(false);
    }

    pub fn exit(&mut self, warp: usize, order: &mut HappensBefore) {
        self.exited[warp] = true;
        order.tick();
    }

    pub fn has_arrived(&self, warp: usize, scope: Scope) -> bool {
        !matches!(self.standings[warp][scope as usize], Waiter::Away)
    }

    pub fn arrive(&mut self, warp: usize, arrival: Arrival, order: &mut HappensBefore) -> Result {
        let Arrival { scope, id, expected, .. } = arrival;
        ensure!(id < PER_BLOCK, LaunchFailed, "there is no barrier {id}");
        let index = match scope {
            Scope::Block => warp / order.warps_per_block * PER_BLOCK + id,
            Scope::Cluster => self.barriers.len() - 1,
        };
        let barrier = &mut self.barriers[index];
        let agrees = barrier.arrivals.warps == 0 || barrier.expected == expected;
        ensure!(agrees, LaunchFailed, "warps disagree on the number of threads at barrier {id}");
        barrier.expected = expected;
        order.release(warp, &mut barrier.arrivals.clock);
        barrier.arrivals.warps += 1;
        barrier.arrivals.threads += arrival.threads;
        barrier.arrivals.yes += arrival.yes;
        if arrival.will_wait {
            barrier.waiters.push(warp);
            self.standings[warp][scope as usize] = Waiter::At(index);
        }
        if expected == Some(barrier.arrivals.warps) {
            self.open(index, scope);
        }
        Ok(())
    }

    fn open(&mut self, index: usize, scope: Scope) {
        let barrier = &mut self.barriers[index];
        let arrivals = Rc::new(std::mem::take(&mut barrier.arrivals));
        for warp in barrier.waiters.drain(..) {
            self.standings[warp][scope as usize] = Waiter::Released(arrivals.clone());
        }
    }

    /// Releases a warp, if every warp that its barrier waits for has arrived or exited.
    pub fn pass(&mut self, warp: usize, scope: Scope, order: &mut HappensBefore) -> Option<Rc<Arrivals>> {
        if let Waiter::At(index) = self.standings[warp][scope as usize] {
            let mut members: Range<usize> = match scope {
                Scope::Block => order.warps_of(warp / order.warps_per_block),
                Scope::Cluster => 0..self.exited.len(),
            };
            let exited = members.clone().filter(|&member| self.exited[member]);
            let is_here =
                |member: usize| matches!(self.standings[member][scope as usize], Waiter::At(at) if at == index);
            if self.barriers[index].expected.is_some() || !members.all(|member| self.exited[member] || is_here(member))
            {
                return None;
            }
            exited.for_each(|member| order.release(member, &mut self.barriers[index].arrivals.clock));
            self.open(index, scope);
        }
        let Waiter::Released(arrivals) = std::mem::take(&mut self.standings[warp][scope as usize]) else {
            return None;
        };
        order.acquire(warp, &arrivals.clock);
        Some(arrivals)
    }
}
