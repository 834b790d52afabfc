//! What follows when the ranks finish a command, or take too long over one.

use baton_transfer::protocol::ToDecode;

use super::Scheduler;
use crate::ids::SeqId;
use crate::pending::{PendingCommand, Purpose};
use crate::restore::Job;
use crate::sequence::Goal;
use crate::{Action, CommandId, Outcome, PrefetchPolicy, Report, Tick};

const BAD_PAGE: &str = "a cached page was bad";

impl Scheduler {
    pub(super) fn on_report(&mut self, rank: usize, report: Report) {
        match self.out.pending.gather(rank, report) {
            Ok(Some(command)) => self.command_ended(command),
            Ok(None) => {}
            Err(divergence) => return self.out.halt(divergence),
        }
        self.steps.announce(&mut self.exports, &mut self.out);
    }

    fn command_ended(&mut self, PendingCommand { order, purpose, leases, outcome, .. }: PendingCommand) {
        let (Self { queue, steps, cache, imports, exports, canary, out, .. }, command) = (&mut *self, order.id);
        leases.into_iter().for_each(|(tier, lease)| cache.tiers.get_mut(tier).release(lease));
        match purpose {
            Purpose::Step => {
                let Outcome::Sampled(tokens) = outcome else { panic!("a step ended with {outcome:?}") };
                steps.finish(command, tokens, queue, exports, cache, out).into_iter().for_each(|id| self.complete(id));
            }
            Purpose::Draft => {
                let Outcome::Drafted(drafts) = outcome else { panic!("a draft ended with {outcome:?}") };
                steps.drafted(&drafts, queue, out.now);
            }
            Purpose::Grant(room) => exports.granted(room, out),
            Purpose::Stage(room) => exports.staged(room, outcome.pages(), cache, out),
            Purpose::Read(room) => {
                let end = imports.read_finished(room, outcome, &mut cache.tiers, out);
                self.import_ended(end);
            }
            Purpose::Lookup(id) => queue.looked_up(id, outcome.pages(), out.now),
            Purpose::Restore(id) if queue.awaits(id, &[Job::Copy(command), Job::Store(command)]) => {
                self.restored(id, outcome.pages());
            }
            Purpose::BackUp => cache.backed_up(outcome.pages(), out),
            Purpose::Save => cache.saved(command, &outcome, out),
            Purpose::Sweep => canary.checked(outcome.bad_pages(), cache, out),
            Purpose::Check => self.checked(command, &outcome.bad_pages()),
            Purpose::Experts(request, finish) => {
                let Outcome::Experts(by_layer) = outcome else { panic!("a read of experts ended with {outcome:?}") };
                self.send_experts(request, by_layer, finish);
            }
            Purpose::Memory => {
                if let Outcome::Holders(holders) = &outcome {
                    exports.holders = holders.values().cloned().collect();
                }
                out.push(Action::Done(Box::new(outcome)));
            }
            Purpose::Restore(_) | Purpose::Unload | Purpose::None => {}
        }
    }

    /// The source that a sequence was waiting for gave `good` pages.
    pub(super) fn restored(&mut self, id: SeqId, good: usize) {
        let running = self.queue.running.get_mut(&id).expect("it is restoring");
        if !running.restored(good, &mut self.imports, &mut self.exports, &mut self.cache, &self.config, &mut self.out) {
            self.requeue(id);
        }
    }

    fn checked(&mut self, command: CommandId, bad: &[(usize, String)]) {
        let owner = self.cache.check_owner(command);
        let running = owner.and_then(|(id, table)| self.queue.running.get_mut(&id).filter(|it| it.lease == *table));
        let is_sound = self.cache.end_check(command, bad, running.is_some(), &mut self.out);
        let Some(running) = running else { return };
        let id = running.id;
        if !is_sound {
            return self.abandon(id);
        }
        running.check_passed();
        if running.send_and_check(&mut self.cache, &mut self.out) {
            self.complete(id);
        }
    }

    /// Ends a running sequence that has nothing left to do.
    fn complete(&mut self, id: SeqId) {
        match &self.queue.running[&id].sequence.goal {
            Goal::Generate(answer) => return self.finish(id, answer.finish().expect("the answer has ended")),
            &Goal::Export(room) if self.exports.is_released(room) => self.close_export(room, ToDecode::Intact),
            Goal::Export(_) => {}
        }
        self.remove(id);
    }

    /// Has whatever holds a condemned page start again without it.
    pub(super) fn abandon_tainted(&mut self) {
        for room in self.exports.tainted(&self.cache.tiers.device) {
            self.refuse(room, BAD_PAGE.into());
        }
        let tainted = self.queue.running.values().filter(|running| self.cache.tiers.device.is_tainted(&running.lease));
        tainted.map(|running| running.id).collect::<Vec<_>>().into_iter().for_each(|id| self.abandon(id));
    }

    /// Takes from a running sequence a table that has a bad page.
    fn abandon(&mut self, id: SeqId) {
        let running = self.queue.running.get_mut(&id).expect("it runs");
        let (is_over, is_granted) = (running.is_over(), !running.is_loading());
        match &mut running.sequence.goal {
            &mut Goal::Export(room) if is_granted => return self.refuse(room, BAD_PAGE.into()),
            Goal::Generate(_) if is_over => return self.complete(id),
            Goal::Generate(answer) => answer.uncount_cached(),
            Goal::Export(_) => {}
        }
        self.requeue(id);
    }

    /// Gives up on the lookups and restores whose deadline has passed.
    pub(super) fn expire_waits(&mut self, now: Tick) {
        let overdue = self.queue.waits().filter(|(_, wait)| wait.deadline.is_some_and(|deadline| deadline <= now));
        for id in overdue.map(|(id, _)| id).collect::<Vec<_>>() {
            let policy = self.config.policies.prefetch;
            let costs_nothing =
                policy == PrefetchPolicy::BestEffort && self.queue.has_backlog(id, self.config.chunk_tokens);
            let Some(wait) = self.queue.wait_mut(id) else { continue };
            if costs_nothing {
                wait.deadline = policy.timeout(0).map(|timeout| now + timeout);
                continue;
            }
            wait.cancel(&mut self.imports, &mut self.cache.tiers, &mut self.out);
            if let Job::Room(_) = wait.job {
                self.restored(id, 0);
            }
        }
    }
}
