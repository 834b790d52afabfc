//! Holds a step back for a moment, while pages move that let one more sequence into it.
//!
//! A CPU's step of a few tokens costs the same for one more, and pages are moved by the cores that it runs on.

use std::time::Duration;

use crate::pending::{PendingCommands, Purpose};
use crate::queue::Queue;
use crate::{CommandId, Tick};

/// Bounds a pause: its length times the number of answers that it delays is at most this many steps.
const STEPS_LOST: u32 = 2;

#[derive(Default)]
pub(super) struct Pause {
    /// The last step. Only a command that was issued after it can cause a pause.
    step: Option<CommandId>,
    /// When the last step was issued, if it computes no prompt.
    issued: Option<Tick>,
    /// How long the last such step took.
    pub step_time: Duration,
    /// When the pause in progress ends.
    pub deadline: Option<Tick>,
}

impl Pause {
    pub fn issued(&mut self, step: CommandId, has_prompt: bool, now: Tick) {
        (self.step, self.issued) = (Some(step), (!has_prompt).then_some(now));
    }

    pub fn finished(&mut self, now: Tick) {
        self.step_time = self.issued.map_or(self.step_time, |issued| now.saturating_sub(issued));
    }

    /// Whether the next step should wait. No step may be in flight.
    pub fn holds(&mut self, queue: &Queue, pending: &PendingCommands, now: Tick) -> bool {
        let Some(step) = self.step else { return false };
        let moves_pages = |purpose| matches!(purpose, Purpose::Restore(_) | Purpose::BackUp | Purpose::Save);
        let ready = || queue.running.values().filter(|running| !running.is_loading());
        let gains = !queue.waiting().is_empty()
            && pending.any_since(step, moves_pages)
            && ready().all(|running| running.backlog() <= 1);
        let timeout = || self.step_time * STEPS_LOST / (ready().count() as u32).max(STEPS_LOST);
        let deadline = gains.then(|| self.deadline.unwrap_or_else(|| now + timeout()));
        self.deadline = deadline.filter(|&deadline| now < deadline);
        if gains && self.deadline.is_none() {
            self.step = None;
        }
        self.deadline.is_some()
    }
}
