//! Runs a grid: one cluster after another, and within a cluster each warp in turn, for as long as it can go on.

use std::array::from_fn;

use super::kernel::{Action, Kernel};
use super::order::Thread;
use super::overlap::Overlap;
use super::registers::{ALL, LANES, WARPGROUP, rows};
use super::shared::SharedMemory;
use super::spaces::Spaces;
use super::warp::Warp;
use crate::fault::{Fault, Result, fault};
use crate::memory::Memory;

#[derive(Clone, Copy)]
pub struct Shape {
    pub grid: [u32; 3],
    /// The cluster's size in blocks. A launch without clusters has one block in each.
    pub cluster: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared_bytes: u32,
}

fn coordinates(index: u64, [x, y, _]: [u32; 3]) -> [u32; 3] {
    let (x, y) = (u64::from(x), u64::from(y));
    [index % x, index / x % y, index / x / y].map(|coordinate| coordinate as u32)
}

impl Shape {
    pub fn threads(&self) -> usize {
        self.block.iter().product::<u32>() as usize
    }

    pub fn cluster_blocks(&self) -> usize {
        self.cluster.iter().map(|&len| len as usize).fold(1, usize::saturating_mul)
    }

    fn clusters(&self) -> [u32; 3] {
        from_fn(|axis| self.grid[axis] / self.cluster[axis])
    }

    fn block_at(&self, cluster: [u32; 3], rank: usize) -> [u32; 3] {
        let within = coordinates(rank as u64, self.cluster);
        from_fn(|axis| cluster[axis] * self.cluster[axis] + within[axis])
    }

    /// A thread's values of `rows::SPECIALS`, except its block's and its cluster's indices, which come first.
    fn specials(&self, rank: usize, warp: usize, lane: usize) -> impl Iterator<Item = u32> {
        let (thread, within) =
            (coordinates((warp * LANES + lane) as u64, self.block), coordinates(rank as u64, self.cluster));
        let (own, below) = (1 << lane, (1 << lane) - 1);
        let places = [rank as u32, self.cluster_blocks() as u32, lane as u32, warp as u32, self.dynamic_shared_bytes];
        let masks = [own, below, below | own, !(below | own), !below];
        let vectors = [thread, self.block, self.grid, within, self.cluster, self.clusters()];
        vectors.into_iter().flatten().chain(places).chain(masks)
    }
}

impl Kernel {
    pub fn run(&self, shape: Shape, params: &[u8], memory: &mut Memory, overlap: &mut Overlap) -> Result {
        let (threads, blocks) = (shape.threads(), shape.cluster_blocks());
        let per_block = threads.div_ceil(LANES);
        let mut pool = self.warps.lock().expect("a panic ends the process");
        while pool.len() < blocks * per_block {
            let warp = self.new_warp(pool.len());
            pool.push(warp);
        }
        let warps = &mut pool[..blocks * per_block];

        let dynamic_base = self.next_shared_offset(self.dynamic_shared_alignment);
        let mut variables = self.shared_variables.clone();
        variables.push(dynamic_base..dynamic_base + shape.dynamic_shared_bytes as usize);
        let shared = SharedMemory::new(&variables, self.shared_granule, blocks, per_block);
        let mut spaces = Spaces::new(memory, params, shared, overlap);
        for warp in warps.iter_mut() {
            warp.row_mut(rows::DYNAMIC_SHARED_BASE).fill(dynamic_base as u32);
            for lane in 0..LANES {
                let values = shape.specials(warp.index / per_block, warp.index % per_block, lane);
                (rows::FIRST_SPECIAL + 6..).zip(values).for_each(|(row, value)| warp.row_mut(row)[lane] = value);
            }
        }

        // Clusters run in no promised order, so take the one that a kernel is least likely to assume.
        for index in (0..shape.clusters().iter().map(|&len| u64::from(len)).product()).rev() {
            let cluster = coordinates(index, shape.clusters());
            for warp in warps.iter_mut() {
                let indices = [shape.block_at(cluster, warp.index / per_block), cluster];
                (rows::FIRST_SPECIAL..).zip(indices.as_flattened()).for_each(|(row, at)| warp.row_mut(row).fill(*at));
                warp.start(ALL >> ((warp.index % per_block + 1) * LANES).saturating_sub(threads));
            }
            self.run_cluster(warps, &mut spaces)
                .map_err(|fault| self.explain(fault, shape.block_at(cluster, spaces.shared.rank), spaces.step))?;
        }
        Ok(())
    }

    fn run_cluster(&self, warps: &mut [Warp], spaces: &mut Spaces) -> Result {
        spaces.start_cluster();
        while !warps.iter().all(Warp::has_exited) {
            // Anything that may release a warp advances the logical time.
            let before = spaces.shared.order.now;
            for warp in warps.iter_mut().filter(|warp| !warp.has_exited()) {
                spaces.enter(warp.index);
                warp.advance(self, spaces)?;
                if warp.has_exited() {
                    spaces.barriers.exit(warp.index, &mut spaces.shared.order);
                }
            }
            // The tensor cores go last, so that the others get as far ahead of them as they may.
            if spaces.shared.order.now == before && !self.run_warpgroups(warps, spaces)? {
                return Err(self.deadlock(warps, spaces));
            }
        }
        spaces.shared.end_cluster()
    }

    /// Runs each instruction at which a whole warpgroup waits, and returns whether there was any.
    fn run_warpgroups(&self, warps: &mut [Warp], spaces: &mut Spaces) -> Result<bool> {
        let mut ran = false;
        let blocks = warps.chunks_mut(spaces.shared.order.warps_per_block);
        for group in blocks.flat_map(|block| block.as_chunks_mut::<WARPGROUP>().0) {
            if let Some((step, _)) = { group[0].waiting_lanes().next() }
                && let Action::Warpgroup(run) = &self.steps[step].action
                && group.iter().all(|warp| warp.waiting_lanes().eq([(step, ALL)]))
            {
                spaces.enter(group[0].index);
                spaces.step = step as u32;
                run(group, spaces)?;
                group.iter_mut().for_each(Warp::pass_step);
                ran = true;
            }
        }
        Ok(ran)
    }

    /// Names the first warp that waits at each instruction of each block.
    fn deadlock(&self, warps: &[Warp], spaces: &mut Spaces) -> Fault {
        let (order, mut seen, mut waits) = (&spaces.shared.order, Vec::new(), Vec::new());
        for (warp, (step, lanes)) in warps.iter().flat_map(|warp| warp.waiting_lanes().map(move |stand| (warp, stand)))
        {
            let place = (warp.index / order.warps_per_block, step);
            if !seen.contains(&place) {
                seen.push(place);
                let mbarrier = warp.awaited.and_then(|place| spaces.mbarriers.describe(place));
                let why = mbarrier.map_or(String::new(), |state| format!(" ({state})"));
                let who = order.name(Thread::whole(warp.index));
                waits.push(format!("lanes {lanes:#x} of {who} wait at {}{why}", self.origins[step]));
            }
        }
        (spaces.shared.rank, spaces.step) = (seen[0].0, seen[0].1 as u32);
        fault!(LaunchFailed, "deadlock: {}", waits.join("; "))
    }

    fn explain(&self, mut fault: Fault, block: [u32; 3], step: u32) -> Fault {
        if let Some(earlier) = fault.earlier_step.take() {
            fault.cause += &format!(" at {}", self.origins[earlier as usize]);
        }
        fault.within(format_args!("{}, block {block:?}, {}", self.name, self.origins[step as usize]))
    }
}
