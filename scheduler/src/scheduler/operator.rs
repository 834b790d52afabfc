//! What the operator does to a worker: new weights and adapters, pauses, and the release of its memory.

use std::sync::Arc;

use baton_hicache::Change;
use baton_request::Finish;

use super::Scheduler;
use crate::ids::SeqId;
use crate::pending::Purpose;
use crate::sequence::Goal;
use crate::{Catalog, Command, Epoch, MemoryCommand, Tick};

impl Scheduler {
    /// Answers that a pause or a release has stopped go on under the new weights. All others keep theirs.
    pub(super) fn serve(&mut self, catalog: Catalog) {
        let old = self.variants.replace(catalog);
        let catalog = self.variants.catalog.clone();
        if catalog.roots() != old.roots() {
            self.cache.tiers.announce(Change::Roots(catalog.roots()), &mut self.out);
        }
        let is_stopped = self.is_paused || !old.has_pool;
        if catalog.epoch == old.epoch && is_stopped && old.has_weights && !catalog.has_weights {
            // The weights are being released, and older ones must go too.
            self.move_answers(&catalog.epoch, |epoch| epoch.id != catalog.epoch.id);
        }
        if catalog.epoch == old.epoch || !is_stopped && old.has_weights {
            return;
        }
        // A new name for the same weights moves no answer off older ones, unless those must make room.
        let moves_all = is_stopped && (catalog.epoch.lineage != old.epoch.lineage || !catalog.has_weights);
        self.move_answers(&catalog.epoch, |epoch| moves_all || epoch.id == old.epoch.id);
        // A paused export would keep the old weights in the place that the new ones need.
        if !catalog.has_weights {
            self.refuse_all("its weights are being replaced");
        }
    }

    fn move_answers(&mut self, to: &Arc<Epoch>, is_left: impl Fn(&Epoch) -> bool) {
        for id in self.open_answers() {
            if self.queue.get(id).is_some_and(|sequence| is_left(&sequence.variant.epoch)) {
                self.requeue(id);
                self.queue.stopped_mut(id).expect("it waits").switch_to(to);
            }
        }
    }

    pub(super) fn set_paused(&mut self, is_paused: bool) {
        self.is_paused = is_paused;
        self.steps.stop_waiting();
    }

    /// Takes every sequence's pages away. Answers wait, and are computed again from whatever is still cached.
    pub(super) fn retract(&mut self) {
        for id in self.open_answers() {
            self.requeue(id).into_iter().for_each(|sequence| sequence.sources.tried.clear());
        }
        self.refuse_all("it has retracted its requests");
    }

    /// Ends every answer with the tokens that it has sent.
    pub(super) fn abort_all(&mut self) {
        for id in self.open_answers() {
            self.out.counters.aborts += 1;
            self.finish(id, Finish::Abort);
        }
    }

    /// The answers that have tokens to come, in the order of their ids.
    fn open_answers(&self) -> Vec<SeqId> {
        let is_over = |id: &SeqId| self.queue.running.get(id).is_some_and(|running| running.is_over());
        let answers = self.queue.sequences().filter(|(_, it)| matches!(it.goal, Goal::Generate(_)));
        answers.map(|(id, _)| id).filter(|id| !is_over(id)).collect()
    }

    /// Has the ranks unload what is retired and no longer used. They do so after the steps that are in flight.
    pub(super) fn unload_unused(&mut self) {
        // A request that reached a stopped worker would keep its weights there for as long as the worker is stopped.
        let is_stopped = self.is_paused || !self.variants.catalog.has_pool;
        self.variants.stop_expecting(if is_stopped { Tick::MAX } else { self.out.now });
        let is_unused = |&loadable: &_| {
            self.variants.expected_until(loadable).is_none()
                && self.queue.sequences().all(|(_, sequence)| !sequence.variant.uses(loadable))
        };
        for loadable in Vec::from_iter(self.variants.retired().filter(is_unused)) {
            self.variants.forget(loadable);
            self.cache.tiers.issue(Command::Memory(MemoryCommand::Unload(loadable)), Purpose::Unload, &mut self.out);
        }
    }
}
