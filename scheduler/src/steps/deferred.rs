//! Sends deferred sampling parameters: those that depend on a token or a mask which was unknown when their step was issued.
//!
//! A rank needs them only at the end of its forward pass, so penalties and grammars cost a batch no overlap. A mask that
//! is not there in time holds up nobody: the step samples without it, and that token is thrown away and sampled again.
//! A recurrent state cannot take its input twice, so there the sequence goes back to its last snapshot.

use std::time::Duration;

use baton_batch::SamplingParams;

use super::Steps;
use super::batch::StepEntry;
use crate::Command;
use crate::answer::Answer;
use crate::cache::CacheManager;
use crate::imports::Imports;
use crate::outbox::Outbox;
use crate::pending::Purpose;
use crate::queue::Queue;
use crate::sequence::Goal;

/// A step waits for a mask for as long as a step takes, or for this long if that is more.
const MIN_MASK_TIMEOUT: Duration = Duration::from_millis(10);
/// After a mask has missed its step, this many tokens wait for theirs outside the steps. So a costly grammar delays other
/// answers by at most one step in so many.
const UNOVERLAPPED_TOKENS: usize = 16;
/// The same for a model with a recurrent state, where a miss costs a check, a snapshot and a page of tokens.
const UNOVERLAPPED_RECURRENT_TOKENS: usize = 256;

impl Steps {
    /// Sends the deferred parameters of the steps in flight, in order, as far as they are known.
    pub fn send_deferred(
        &mut self,
        queue: &mut Queue,
        imports: &mut Imports,
        cache: &mut CacheManager,
        out: &mut Outbox,
    ) {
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
                self.give_up_on_masks(queue, imports, cache, out);
            }
            let step = &mut self.in_flight[at];
            let params = |entry: &StepEntry| {
                let index = entry.deferred?;
                Some(live_answer(entry, queue).map_or(SamplingParams::GREEDY, |answer| answer.sampling_params(index)))
            };
            let params = step.entries.iter().filter_map(params).collect();
            cache.tiers.issue(Command::SamplingParams(step.command, params), Purpose::None, out);
            (step.has_deferred, self.mask_deadline) = (false, None);
        }
    }

    fn give_up_on_masks(
        &mut self,
        queue: &mut Queue,
        imports: &mut Imports,
        cache: &mut CacheManager,
        out: &mut Outbox,
    ) {
        let overdue = self.in_flight[0].entries.iter().filter(|entry| lacks_params(entry, queue));
        for id in overdue.map(|entry| entry.sequence).collect::<Vec<_>>() {
            let entries = self.in_flight.iter_mut().flat_map(|step| &mut step.entries);
            entries.filter(|entry| entry.sequence == id).for_each(|entry| entry.is_void = true);
            let (sequence, unoverlapped) = if self.config.groups.has_snapshots() {
                (queue.requeue(id, imports, cache, out).expect("its token is wanted"), UNOVERLAPPED_RECURRENT_TOKENS)
            } else {
                let running = queue.running.get_mut(&id).expect("its token is wanted");
                running.replan_last_token();
                (&mut running.sequence, UNOVERLAPPED_TOKENS)
            };
            out.counters.late_masks += 1;
            if let Goal::Generate(answer) = &mut sequence.goal {
                answer.wait_for_masks(unoverlapped);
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
