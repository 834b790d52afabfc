//! Sends deferred sampling parameters: those that depend on a token or a mask which was unknown when their step was issued.
//!
//! A rank needs them only at the end of its forward pass, so penalties and grammars cost a batch no overlap. A mask that
//! is not there in time holds up nobody: the step samples without it, and that token is thrown away and sampled again.

use std::time::Duration;

use baton_batch::SamplingParams;

use super::Steps;
use super::batch::StepEntry;
use crate::Command;
use crate::answer::Answer;
use crate::cache::Tiers;
use crate::outbox::Outbox;
use crate::pending::Purpose;
use crate::queue::Queue;
use crate::sequence::Goal;

/// A step waits for a mask for as long as a step takes, or for this long if that is more.
const MIN_MASK_TIMEOUT: Duration = Duration::from_millis(10);

impl Steps {
    /// Sends the deferred parameters of the steps in flight, in order, as far as they are known.
    pub fn send_deferred(&mut self, queue: &mut Queue, tiers: &mut Tiers, out: &mut Outbox) {
        for at in 0..self.in_flight.len() {
            if !self.in_flight[at].has_deferred {
                continue;
            }
            if self.in_flight[at].entries.iter().any(|entry| lacks_params(entry, queue)) {
                // The oldest step knows all the tokens before its own, so it can lack only masks.
                let timeout = self.pause.step_time.max(MIN_MASK_TIMEOUT);
                if at > 0 || out.now < *self.mask_deadline.get_or_insert(out.now + timeout) {
                    return;
                }
                self.give_up_on_masks(queue, out);
            }
            let step = &mut self.in_flight[at];
            let params = |entry: &StepEntry| {
                let index = entry.deferred?;
                Some(live_answer(entry, queue).map_or(SamplingParams::GREEDY, |answer| answer.sampling_params(index)))
            };
            let params = step.entries.iter().filter_map(params).collect();
            tiers.issue(Command::SamplingParams(step.command, params), Purpose::None, out);
            (step.has_deferred, self.mask_deadline) = (false, None);
        }
    }

    fn give_up_on_masks(&mut self, queue: &mut Queue, out: &mut Outbox) {
        let overdue = self.in_flight[0].entries.iter().filter(|entry| lacks_params(entry, queue));
        for id in overdue.map(|entry| entry.sequence).collect::<Vec<_>>() {
            let entries = self.in_flight.iter_mut().flat_map(|step| &mut step.entries);
            entries.filter(|entry| entry.sequence == id).for_each(|entry| entry.is_void = true);
            let running = queue.running.get_mut(&id).expect("its token is wanted");
            running.replan_last_token();
            out.counters.late_masks += 1;
            if let Goal::Generate(answer) = &mut running.sequence.goal {
                answer.missed_a_step();
            }
        }
    }
}

/// The answer that still wants the entry's token, if any does.
fn live_answer<'a>(entry: &StepEntry, queue: &'a Queue) -> Option<&'a Answer> {
    let running = queue.running.get(&entry.sequence).filter(|running| entry.is_of(running))?;
    running.sequence.answer().filter(|answer| !answer.has_ended())
}

/// Whether the entry's token is wanted, and its deferred parameters are not known yet.
fn lacks_params(entry: &StepEntry, queue: &Queue) -> bool {
    entry.deferred.is_some_and(|index| live_answer(entry, queue).is_some_and(|answer| !answer.knows_params(index)))
}
