//! Admission: which waiting sequence gets pages next, how many, and whether its prompt goes to a prefill worker.

use std::sync::Arc;

use baton_hicache::{EvictionPolicy, PrefixCache};

use crate::cache::{CacheManager, TableRequest, Tiers};
use crate::exports::Exports;
use crate::ids::SeqId;
use crate::imports::Imports;
use crate::outbox::Outbox;
use crate::queue::Queue;
use crate::restore::RestorePlan;
use crate::running::RunningSequence;
use crate::sequence::{Goal, Sequence};
use crate::{Config, SchedulePolicy};

/// Forward passes between two refreshes. Counting passes, not calls or seconds, ties it to how fast pages age.
const REFRESH_STEPS: u64 = 32;
/// How far into the queue the refresh and `lpm` look, which bounds their cost. It is also how often in a row `lpm` may
/// pass over the oldest sequence.
const LOOKAHEAD: usize = 128;

pub(crate) struct Admission {
    config: Arc<Config>,
    /// How many sequences in a row have been admitted ahead of the oldest.
    passed_over: usize,
}

impl Admission {
    pub fn new(config: &Arc<Config>) -> Self {
        Self { config: Arc::clone(config), passed_over: 0 }
    }

    /// Gives pages to waiting sequences, in the policy's order, until one has to wait.
    pub fn admit(
        &mut self,
        queue: &mut Queue,
        imports: &mut Imports,
        exports: &mut Exports,
        cache: &mut CacheManager,
        out: &mut Outbox,
    ) {
        while !queue.is_short_of_pages
            && queue.running.len() < self.config.max_running
            && let Some(id) = self.next(queue, &cache.tiers.device)
        {
            let (sequence, device) = (&queue.waiting()[&id], &cache.tiers.device);
            let (plan, is_remote) = self.plan(sequence, &cache.tiers);
            if !is_remote && plan.end() == plan.have && self.is_too_early_to_compute(id, plan.have, queue, cache) {
                return;
            }
            let mut request = self.table_request(sequence, &plan, is_remote, exports);
            request.spare = self.spare_pages(sequence, request.len, queue, device);
            let can_finish = sequence.answer().is_some() || self.fits_beside_exports(request.len, queue, device);
            let Some(lease) = can_finish.then(|| cache.open(request, out)).flatten() else { return };
            self.passed_over = if queue.waiting().keys().next() == Some(&id) { 0 } else { self.passed_over + 1 };
            let sequence = queue.take_waiting(id).expect("it waits");
            let mut running = RunningSequence::new(id, sequence, lease, &cache.tiers);
            running.start_loading((plan, is_remote), imports, exports, &mut cache.tiers, &self.config, out);
            let is_complete = running.is_planned_export();
            queue.running.insert(id, running);
            if is_complete {
                queue.remove(id, imports, cache, out);
            }
        }
    }

    /// The waiting-prefix refresh, for when `steps` steps have been issued. Now and then it touches the cached prefixes of
    /// waiting sequences, the last first, so that the prefix of the next to run is the newest and outlives the wait.
    pub fn refresh(&self, steps: u64, queue: &Queue, tiers: &mut Tiers) {
        let policies = self.config.policies;
        let applies =
            !policies.no_refresh && policies.order == SchedulePolicy::Fcfs && policies.eviction != EvictionPolicy::Lfu;
        if applies && steps.is_multiple_of(REFRESH_STEPS) {
            for sequence in queue.waiting().values().take(LOOKAHEAD).collect::<Vec<_>>().into_iter().rev() {
                tiers.device.touch(sequence.cacheable());
                tiers.host.touch(sequence.cacheable());
            }
        }
    }

    fn next(&self, queue: &Queue, device: &PrefixCache) -> Option<SeqId> {
        if self.config.policies.order == SchedulePolicy::Fcfs || self.passed_over >= LOOKAHEAD {
            return queue.waiting().keys().next().copied();
        }
        let miss = |sequence: &Sequence| std::cmp::Reverse(device.hit(sequence.skippable()));
        queue.waiting().iter().take(LOOKAHEAD).min_by_key(|(_, sequence)| miss(sequence)).map(|(&id, _)| id)
    }

    /// Decode-side prefix probing. Says what to restore, and whether enough is left to compute that a hand-off is worth it.
    fn plan(&self, sequence: &Sequence, tiers: &Tiers) -> (RestorePlan, bool) {
        let config = &*self.config;
        let plan = RestorePlan::longest_hit(sequence, sequence.skippable(), tiers, config);
        let lacks = sequence.all_but_last().len() - plan.end() * config.page_tokens();
        if sequence.prefill.is_none() || lacks < config.min_handoff_tokens.max(1) {
            (plan, false)
        } else if sequence.scoring.is_some() || config.groups.has_independent() {
            // Restore every cached page, even past the last point of resumption, so that the hand-off need not send it.
            (RestorePlan::toward(sequence, sequence.cacheable(), tiers, config), true)
        } else {
            (plan, true)
        }
    }

    /// The table that a sequence is admitted with. It takes an independent group's pages chunk by chunk as it computes,
    /// except for those that an export must name in its offer.
    fn table_request<'a>(
        &self,
        sequence: &'a Sequence,
        plan: &RestorePlan,
        is_remote: bool,
        exports: &Exports,
    ) -> TableRequest<'a> {
        let (keys, len) = (sequence.cacheable(), self.config.pages_for(sequence.wanted().len()));
        let end = if is_remote { self.config.pages_for(sequence.all_but_last().len()) } else { plan.end() };
        let offered = match sequence.goal {
            Goal::Export(room) if plan.end() == plan.have => {
                Some((keys.len(), exports.have_pages(room).max(end).min(len)..len))
            }
            _ => None,
        };
        let (have, boundary) = (plan.have, plan.boundary);
        TableRequest { keys, have, len, boundary, supplied: 0..end, offered, is_computed: !is_remote, spare: 0 }
    }

    /// The pages to leave, so that `newcomer` is not preempted as soon as it has its `len`. That is one for each running
    /// answer, or fewer if fewer may grow. An independent group takes new pages however short an answer is.
    fn spare_pages(&self, newcomer: &Sequence, len: usize, queue: &Queue, device: &PrefixCache) -> usize {
        let (mut answers, mut growing) = (0, usize::from(newcomer.may_outgrow(len)));
        for RunningSequence { sequence, lease, .. } in
            queue.running.values().filter(|it| it.sequence.answer().is_some())
        {
            answers += 1;
            growing += usize::from(self.config.groups.has_independent() || sequence.may_outgrow(device.len(lease)));
        }
        growing.min(answers)
    }

    /// Whether one more export, of `len` pages, may run. Exports cannot be preempted, so each independent group's pool must
    /// hold them all at their largest.
    fn fits_beside_exports(&self, len: usize, queue: &Queue, device: &PrefixCache) -> bool {
        let Config { groups, pages, chunk_tokens, .. } = &*self.config;
        groups.independent().all(|group| {
            let exports = queue.running.values().filter(|running| running.sequence.answer().is_none());
            let lens = exports.map(|running| device.len(&running.lease)).chain([len]);
            lens.map(|len| groups.peak_pages(group, len, *chunk_tokens)).sum::<usize>() <= pages[group]
        })
    }

    /// Whether a waiting sequence gains by waiting longer: the next step is full anyway, or another sequence is about to
    /// seal the page that it would start with, or a snapshot after its `hit`.
    fn is_too_early_to_compute(&self, id: SeqId, hit: usize, queue: &Queue, cache: &CacheManager) -> bool {
        let (keys, device) = (queue.waiting()[&id].skippable(), &cache.tiers.device);
        let in_prompt = || queue.running.values().filter(|running| running.computes() && !running.is_prompt_checked());
        let page = device.probe(keys);
        queue.has_backlog(id, self.config.chunk_tokens)
            || keys.get(page).is_some_and(|key| {
                cache.will_seal(key) || in_prompt().any(|it| it.sequence.cacheable().get(page) == Some(key))
            })
            || device.groups().has_snapshots() && in_prompt().any(|it| it.will_snapshot(keys, hit, device))
    }
}
