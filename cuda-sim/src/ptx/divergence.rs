//! Runs a warp through a kernel. When its lanes diverge, the path at the lowest step runs first, so that paths reconverge.

use super::kernel::{Action, Kernel, Step};
use super::registers::{Mask, Register, lanes};
use super::spaces::Spaces;
use super::warp::{Path, Warp};
use crate::fault::{Result, ensure};

impl Warp {
    /// Runs until every lane has exited or has to wait.
    pub fn advance(&mut self, kernel: &Kernel, spaces: &mut Spaces) -> Result {
        self.paths.iter_mut().for_each(|path| path.blocked = false);
        while let Some(next) =
            (0..self.paths.len()).filter(|&i| !self.paths[i].blocked).min_by_key(|&i| self.paths[i].step)
        {
            let path = self.paths.swap_remove(next);
            self.follow(path, kernel, spaces)?;
        }
        Ok(())
    }

    /// Runs one path until it splits, blocks, exits or may have met another.
    fn follow(&mut self, Path { mut step, lanes: here, .. }: Path, kernel: &Kernel, spaces: &mut Spaces) -> Result {
        let meeting = self.paths.iter().map(|path| path.step).filter(|other| *other > step).min().unwrap_or(usize::MAX);
        let elsewhere = self.paths.iter().fold(0, |lanes, path| lanes | path.lanes);
        while step < meeting {
            let Step { guard, action } = &kernel.steps[step];
            let active = guard.map_or(here, |guard| here & self.test(guard));
            spaces.step = step as u32;
            match action {
                _ if active == 0 => {}
                Action::Run(run) => run(self, spaces, active)?,
                Action::Together(members, run) if elsewhere == 0 || !self.names_any(*members, active, elsewhere) => {
                    run(self, spaces, active)?
                }
                Action::Wait(poll) if poll(self, spaces, active)? => {}
                Action::Meet(poll) if active == here && elsewhere == 0 && poll(self, spaces, active)? => {}
                Action::Branch(label) if active == here && elsewhere == 0 => {
                    step = kernel.labels[*label];
                    continue;
                }
                _ => return self.diverge(action, step, active, here, kernel),
            }
            step += 1;
        }
        self.join(step, here, false);
        Ok(())
    }

    fn names_any(&self, members: Register, active: Mask, others: Mask) -> bool {
        lanes(active).any(|lane| self.row(members.low)[lane] & others != 0)
    }

    /// Sends the active lanes where a step that ends their path takes them. The others go on to the next step.
    fn diverge(&mut self, action: &Action, step: usize, active: Mask, here: Mask, kernel: &Kernel) -> Result {
        self.join(step + 1, here & !active, false);
        match action {
            Action::Branch(label) => self.join(kernel.labels[*label], active, false),
            Action::Switch(index, labels) => {
                for lane in lanes(active) {
                    let index = self.row(index.low)[lane] as usize;
                    ensure!(index < labels.len(), LaunchFailed, "branch {index} of {}", labels.len());
                    self.join(kernel.labels[labels[index]], 1 << lane, false);
                }
            }
            // Others may have been waiting for these lanes.
            Action::Exit => self.paths.iter_mut().for_each(|path| path.blocked = false),
            _ => self.join(step, active, true),
        }
        Ok(())
    }
}
