//! Admission: which waiting sequence gets pages next, how many, and whether its prompt goes to a prefill worker.

use std::sync::Arc;

use baton_hicache::{EvictionPolicy, PrefixCache, TenantId};
use smallvec::SmallVec;

use crate::cache::{CacheManager, TableRequest, Tiers};
use crate::catalog::Variants;
use crate::exports::Exports;
use crate::ids::SeqId;
use crate::imports::Imports;
use crate::outbox::Outbox;
use crate::preemption::Holdings;
use crate::queue::Queue;
use crate::restore::RestorePlan;
use crate::running::RunningSequence;
use crate::sequence::{Goal, Sequence};
use crate::{CommandId, Config, SchedulePolicy};

/// Forward passes between two refreshes. Counting passes, not calls or seconds, ties it to how fast pages age.
const REFRESH_STEPS: u64 = 32;
/// How far into the queue the refresh and `lpm` look, which bounds their cost. It is also how often in a row `lpm` may
/// pass over the oldest sequence.
const LOOKAHEAD: usize = 128;

pub(crate) struct Admission {
    config: Arc<Config>,
    /// How many sequences in a row have been admitted ahead of the oldest.
    passed_over: usize,
    /// The commands before this one may hold pages of the answers that were last preempted.
    preempted_at: CommandId,
}

/// What came of one sequence's turn.
enum Turn {
    /// It was admitted, or others gave way to it.
    Progress,
    /// It gains by waiting, so another tenant may go.
    TooEarly,
    /// It has no room, and nobody may pass it.
    Blocked,
}

impl Admission {
    pub fn new(config: &Arc<Config>) -> Self {
        Self { config: Arc::clone(config), passed_over: 0, preempted_at: CommandId(0) }
    }

    /// Gives pages to waiting sequences until one has to wait: to the tenant that holds least, in the policy's order.
    pub fn admit(
        &mut self,
        variants: &Variants,
        queue: &mut Queue,
        imports: &mut Imports,
        exports: &mut Exports,
        cache: &mut CacheManager,
        out: &mut Outbox,
    ) {
        'rounds: while !queue.is_short_of_pages
            && (self.may_preempt(queue) || queue.running.len() < self.config.max_running)
        {
            for tenant in self.tenants_in_order(queue, &cache.tiers.device) {
                let Some(id) = self.next(tenant, variants, queue, &cache.tiers.device) else { continue };
                match self.take_turn((tenant, id), queue, imports, exports, cache, out) {
                    Turn::Progress => continue 'rounds,
                    Turn::TooEarly => {}
                    Turn::Blocked => return,
                }
            }
            return;
        }
    }

    /// Whether a waiting sequence can ever take a running one's place.
    fn may_preempt(&self, queue: &Queue) -> bool {
        queue.tenants.are_several() || self.config.policies.priority.is_some()
    }

    /// The tenants that wait, by their share of the worker and then by the tokens that they have been served.
    fn tenants_in_order(&self, queue: &Queue, device: &PrefixCache) -> SmallVec<[TenantId; 4]> {
        let mut tenants: SmallVec<_> = queue.tenants.waiting().keys().copied().collect();
        if tenants.len() > 1 {
            let holdings = Holdings::new(queue, device, &self.config);
            tenants.sort_by_cached_key(|&tenant| (holdings.share_with(tenant, 0, 0), queue.tenants.served(tenant)));
        }
        tenants
    }

    fn take_turn(
        &mut self,
        (tenant, id): (TenantId, SeqId),
        queue: &mut Queue,
        imports: &mut Imports,
        exports: &mut Exports,
        cache: &mut CacheManager,
        out: &mut Outbox,
    ) -> Turn {
        let protected = queue.tenants.protected_pages(tenant, false, &mut cache.tiers.device);
        let (sequence, device) = (&queue.waiting()[&id], &cache.tiers.device);
        let (plan, is_remote) = self.plan(sequence, &cache.tiers);
        if !is_remote && plan.end() == plan.have && self.is_too_early_to_compute(id, plan.have, queue, cache) {
            return Turn::TooEarly;
        }
        let mut request = TableRequest { protected, ..self.table_request(sequence, &plan, is_remote, exports) };
        request.spare = self.spare_pages(sequence, request.len, queue, device);
        if sequence.answer().is_none() && !self.fits_beside_exports(request.len, queue, device) {
            return Turn::Blocked;
        }
        let shortfall = cache.shortfall(&request);
        if shortfall.is_some() || queue.running.len() >= self.config.max_running {
            let is_settling = shortfall.is_some() && out.pending.computes_before(self.preempted_at);
            if is_settling || !self.may_preempt(queue) {
                return Turn::Blocked;
            }
            let holdings = Holdings::new(queue, device, &self.config);
            let victims = holdings.victims_for(id, tenant, request.len, shortfall.unwrap_or(0));
            if victims.is_empty() {
                return Turn::Blocked;
            }
            victims.into_iter().for_each(|victim| queue.preempt(victim, imports, cache, out));
            self.preempted_at = out.pending.next_id();
            return Turn::Progress;
        }
        queue.count_unsealed(Some((tenant, request.len - request.have)), &mut cache.tiers.device);
        let Some(lease) = cache.open(request, out) else { return Turn::Blocked };
        let is_oldest = queue.tenants.waiting()[&tenant].first() == Some(&id);
        self.passed_over = if is_oldest { 0 } else { self.passed_over + 1 };
        let mut sequence = queue.take_waiting(id).expect("it waits");
        sequence.sources.tenant_tokens = if is_remote { queue.tenants.report(tenant) } else { 0 };
        let mut running = RunningSequence::new(id, sequence, lease, &cache.tiers);
        running.start_loading((plan, is_remote), imports, exports, &mut cache.tiers, &self.config, out);
        let is_complete = running.is_planned_export();
        queue.start(running);
        if is_complete {
            queue.remove(id, imports, cache, out);
        }
        Turn::Progress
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

    /// The next of a tenant's waiting sequences, among those that the ranks can run.
    fn next(&self, tenant: TenantId, variants: &Variants, queue: &Queue, device: &PrefixCache) -> Option<SeqId> {
        let is_fcfs = self.config.policies.order == SchedulePolicy::Fcfs || self.passed_over >= LOOKAHEAD;
        let ids = queue.tenants.waiting()[&tenant].iter().copied();
        let ids = ids.filter(|id| variants.can_run(&queue.waiting()[id].variant));
        let first = ids.clone().next()?;
        let rivals = ids.take(if is_fcfs { 0 } else { LOOKAHEAD }).take_while(|id| id.rank == first.rank);
        rivals.min_by_key(|id| std::cmp::Reverse(device.hit(queue.waiting()[id].skippable()))).or(Some(first))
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
        let (have, boundary, is_computed) = (plan.have, plan.boundary, !is_remote);
        TableRequest { keys, have, len, boundary, supplied: 0..end, offered, is_computed, spare: 0, protected: 0 }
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
