//! Runs a grid: one block after another, and within a block each warp up to the next barrier.

use super::builder::Kernel;
use super::shared::Shared;
use super::spaces::Spaces;
use super::warp::{ALL, Action, LANES, Mask, Warp, rows};
use crate::fault::{Fault, Result};
use crate::memory::Memory;

#[derive(Clone, Copy)]
pub struct Shape {
    pub grid: [u32; 3],
    pub block: [u32; 3],
    pub dynamic_shared_bytes: u32,
}

fn coordinates(index: u64, [x, y, _]: [u32; 3]) -> [u32; 3] {
    let (x, y) = (u64::from(x), u64::from(y));
    [index % x, index / x % y, index / x / y].map(|coordinate| coordinate as u32)
}

impl Shape {
    /// A thread's values of `rows::SPECIALS`, but for its block's index, which comes first.
    fn specials(&self, warp: usize, lane: usize) -> impl Iterator<Item = u32> {
        let thread = coordinates((warp * LANES + lane) as u64, self.block);
        let (own, below) = (1 << lane, (1 << lane) - 1);
        let rest =
            [lane as u32, warp as u32, self.dynamic_shared_bytes, own, below, below | own, !(below | own), !below];
        [thread, self.block, self.grid].into_iter().flatten().chain(rest)
    }
}

impl Kernel {
    pub fn run(&self, shape: Shape, params: &[u8], memory: &mut Memory) -> Result {
        let threads = shape.block.iter().product::<u32>() as usize;
        let mut pool = self.warps.lock().expect("a panic ends the process");
        while pool.len() * LANES < threads {
            let warp = Warp::new(self, pool.len());
            pool.push(warp);
        }
        let warps = &mut pool[..threads.div_ceil(LANES)];

        let dynamic_base = self.next_shared_offset(128);
        let mut variables = self.shared_variables.clone();
        variables.push(dynamic_base..dynamic_base + shape.dynamic_shared_bytes as usize);
        let mut spaces = Spaces::new(memory, params, Shared::new(&variables, self.shared_granule));
        for warp in warps.iter_mut() {
            warp.row_mut(rows::DYNAMIC_SHARED_BASE).fill(dynamic_base as u32);
            for lane in 0..LANES {
                for (row, value) in (rows::FIRST_SPECIAL + 3..).zip(shape.specials(warp.index, lane)) {
                    warp.row_mut(row)[lane] = value;
                }
            }
        }

        // Blocks run in no promised order, so take the one that a kernel is least likely to assume.
        for index in (0..shape.grid.iter().map(|&len| u64::from(len)).product()).rev() {
            let block = coordinates(index, shape.grid);
            for warp in warps.iter_mut() {
                (rows::FIRST_SPECIAL..).zip(block).for_each(|(row, value)| warp.row_mut(row).fill(value));
                warp.start(ALL >> ((warp.index + 1) * LANES).saturating_sub(threads));
            }
            self.run_block(warps, &mut spaces).map_err(|fault| self.explain(fault, block, spaces.step))?;
        }
        Ok(())
    }

    fn run_block(&self, warps: &mut [Warp], spaces: &mut Spaces) -> Result {
        spaces.shared.start_block();
        let mut waiting = Vec::new();
        loop {
            waiting.clear();
            for warp in warps.iter_mut() {
                waiting.extend(warp.advance(self, spaces)?.map(|(step, lanes)| (warp.index, step, lanes)));
            }
            if waiting.is_empty() {
                return Ok(());
            }
            self.tally(warps, &waiting);
            warps.iter_mut().for_each(Warp::pass_barrier);
            spaces.shared.sync_block();
        }
    }

    /// Gives each `bar.red` its result.
    fn tally(&self, warps: &mut [Warp], waiting: &[(usize, usize, Mask)]) {
        let voters = waiting.iter().filter_map(|&(warp, step, lanes)| match self.steps[step].action {
            Action::Barrier(Some(reduction)) => Some((warp, lanes, reduction)),
            _ => None,
        });
        let yes = voters.clone().map(|(warp, lanes, (_, vote, _))| (warps[warp].test(vote) & lanes).count_ones()).sum();
        let arrived = voters.clone().map(|(_, lanes, _)| lanes.count_ones()).sum();
        for (warp, _, (result, _, tally)) in voters {
            warps[warp].row_mut(result.low).fill(tally(yes, arrived));
        }
    }

    fn explain(&self, mut fault: Fault, block: [u32; 3], step: u32) -> Fault {
        if let Some(earlier) = fault.earlier_step.take() {
            fault.cause += &format!(" at {}", self.origins[earlier as usize]);
        }
        fault.within(format_args!("{}, block {block:?}, {}", self.name, self.origins[step as usize]))
    }
}
