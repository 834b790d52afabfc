//! Completes draws that depend on a token or a mask which was not known when their step was issued.
//!
//! A rank needs a draw only at the end of its forward pass, so penalties and grammars cost a batch no overlap. A mask that
//! is not there in time holds up nobody: the step draws without it, and that token is thrown away and drawn again.

use std::time::Duration;

use baton_batch::SamplingParams;

use crate::Command;
use crate::queue::Queue;
use crate::ranks::Purpose;
use crate::sequence::{Goal, Resident};
use crate::steps::{Part, Steps};
use crate::worker::Worker;

/// A step waits for a mask for as long as a step takes, or for this long if that is more.
const LEAST_PATIENCE: Duration = Duration::from_millis(10);

impl Steps {
    /// Sends the late draws of the steps in flight, in order, as far as they are known.
    pub fn send_late_draws(&mut self, queue: &mut Queue, worker: &mut Worker) {
        for at in 0..self.in_flight.len() {
            if !self.in_flight[at].has_late_draws {
                continue;
            }
            let late = self.in_flight[at].parts.iter().filter(|part| part.late_draw.is_some());
            if !late.clone().all(|part| part.is_known(queue)) {
                // The oldest step knows all the tokens before its own, so it can lack only masks.
                let patience = self.pause.step_time.max(LEAST_PATIENCE);
                if at > 0 || worker.now < *self.mask_deadline.get_or_insert(worker.now + patience) {
                    return;
                }
                self.give_up_on_masks(queue, worker);
            }
            let step = &mut self.in_flight[at];
            let draw = |part: &Part| {
                let (index, answer) = (part.late_draw?, part.owner(queue).and_then(|it| it.sequence.answer()));
                Some(
                    answer
                        .filter(|answer| !answer.has_ended())
                        .map_or(SamplingParams::GREEDY, |answer| answer.draw(index)),
                )
            };
            worker.issue(
                Command::SamplingParams(step.command, step.parts.iter().filter_map(draw).collect()),
                Purpose::None,
            );
            (step.has_late_draws, self.mask_deadline) = (false, None);
        }
    }

    fn give_up_on_masks(&mut self, queue: &mut Queue, worker: &mut Worker) {
        let overdue = self.in_flight[0].parts.iter().filter(|part| !part.is_known(queue));
        for id in overdue.map(|part| part.sequence).collect::<Vec<_>>() {
            let parts = self.in_flight.iter_mut().flat_map(|step| &mut step.parts);
            parts.filter(|part| part.sequence == id).for_each(|part| part.is_void = true);
            let resident = queue.running.get_mut(&id).expect("its draw is wanted");
            resident.replan_last_token();
            worker.counters.late_masks += 1;
            if let Goal::Generate(answer) = &mut resident.sequence.goal {
                answer.missed_a_step();
            }
        }
    }
}

impl Part {
    fn owner<'a>(&self, queue: &'a Queue) -> Option<&'a Resident> {
        queue.running.get(&self.sequence).filter(|resident| self.is_of(resident))
    }

    /// Whether its draw, if that is late, can be made up now. One that nobody wants any more can.
    fn is_known(&self, queue: &Queue) -> bool {
        let answer = self.owner(queue).and_then(|resident| resident.sequence.answer());
        self.late_draw.zip(answer).is_none_or(|(index, answer)| answer.has_ended() || answer.knows_draw(index))
    }
}
