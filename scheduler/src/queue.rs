//! Which sequences hold pages: admission, and preemption of the latest.

use std::collections::BTreeMap;
use std::ops::{Add, Sub};

use baton_hicache::EvictionPolicy;
use baton_request::{AdmissionClass, CachedTokens, Phase};

use crate::checks::Stage;
use crate::exports::Exports;
use crate::imports::Imports;
use crate::partial::Loan;
use crate::ranks::Purpose;
use crate::restore::{Job, Plan, Wait};
use crate::sequence::{Goal, Handoff, Resident, SeqId, Sequence};
use crate::worker::{Need, Worker};
use crate::{Config, SchedulePolicy};

/// Forward passes between two refreshes. Counting passes, not calls or seconds, ties it to how fast pages age.
const REFRESH_STEPS: u64 = 32;
/// How far into the queue the refresh and `lpm` look, which bounds their cost. It is also how often in a row `lpm` may
/// pass over the oldest sequence.
const LOOKAHEAD: usize = 128;
/// A request that has lost another worker has had its wait, so it is numbered below this.
const FIRST_FRESH: u64 = 1 << 63;

#[derive(Default)]
pub(crate) struct Queue {
    /// Sequences that join the queue, in their place, once L3 has said what it has. With each, the pages that it skipped.
    pub looking: BTreeMap<SeqId, (Sequence, usize, Wait)>,
    pub waiting: BTreeMap<SeqId, Sequence>,
    pub running: BTreeMap<SeqId, Resident>,
    /// From a preemption until those left have their pages. An admission meanwhile would take what was freed for them.
    pub is_short: bool,
    /// The tokens of all that hold no pages, and the [`Sequence::expected`] of those too. Neither changes while they wait.
    idle: (usize, usize),
    arrivals: u64,
    passed_over: usize,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.looking.len() + self.waiting.len() + self.running.len()
    }

    /// How many more have been promised a place.
    pub fn expected(&self) -> usize {
        self.idle.1 + self.running.values().map(|resident| resident.sequence.expected()).sum::<usize>()
    }

    pub fn waiting_tokens(&self) -> usize {
        self.idle.0
    }

    fn count_idle(&mut self, sequence: &Sequence, change: fn(usize, usize) -> usize) {
        self.idle = (change(self.idle.0, sequence.tokens.len()), change(self.idle.1, sequence.expected()));
    }

    pub fn push(&mut self, mut sequence: Sequence, worker: &mut Worker) -> SeqId {
        let id = SeqId(self.arrivals + if sequence.admission == AdmissionClass::Failover { 0 } else { FIRST_FRESH });
        self.arrivals += 1;
        self.count_idle(&sequence, usize::add);
        if worker.config.has_storage {
            let keys = sequence.cacheable();
            let have = worker.cache.hit(keys).max(worker.host.hit(keys));
            if have < keys.len() {
                let wait = Wait::look_up(id, keys, have, worker);
                sequence.enter(Phase::Lookup, worker.now);
                self.looking.insert(id, (sequence, have, wait));
                return id;
            }
            // If they are evicted while it waits, L3 is likely to have them.
            sequence.sources.stored_pages = have;
        }
        sequence.enter(Phase::Queue, worker.now);
        self.waiting.insert(id, sequence);
        id
    }

    pub fn looked_up(&mut self, id: SeqId, found: usize, worker: &Worker) {
        if let Some((mut sequence, skipped, _)) = self.looking.remove(&id) {
            sequence.sources.stored_pages = skipped + found;
            sequence.enter(Phase::Queue, worker.now);
            self.waiting.insert(id, sequence);
        }
    }

    /// A sequence that has been admitted, even if it has lost its pages since.
    pub fn admitted_mut(&mut self, id: SeqId) -> Option<&mut Sequence> {
        self.running.get_mut(&id).map(|resident| &mut resident.sequence).or_else(|| self.waiting.get_mut(&id))
    }

    /// Forgets a sequence, wherever it is.
    pub fn remove(&mut self, id: SeqId, imports: &mut Imports, worker: &mut Worker) -> Option<Sequence> {
        self.requeue(id, imports, worker);
        let looking = self.looking.remove(&id).map(|(sequence, _, mut wait)| {
            wait.cancel(imports, worker);
            sequence
        });
        looking.or_else(|| self.waiting.remove(&id)).inspect(|sequence| self.count_idle(sequence, usize::sub))
    }

    /// Takes a sequence's lease away, if it has one, and puts it back in its place in the queue. Its pages are sealed
    /// once they are checked, and stay cached for as long as they can.
    pub fn requeue(&mut self, id: SeqId, imports: &mut Imports, worker: &mut Worker) -> Option<&mut Sequence> {
        let mut resident = self.running.remove(&id)?;
        if let Some(Handoff::Open(room)) = resident.handoff {
            imports.cancel(room, worker);
        }
        if let Some(restore) = &mut resident.restore {
            restore.wait.cancel(imports, worker);
        }
        if !resident.check_unsealed(id, worker) {
            worker.write_through(&resident.lease);
        }
        worker.cache.release(resident.lease);
        resident.sequence.rewind();
        resident.sequence.enter(Phase::Queue, worker.now);
        self.count_idle(&resident.sequence, usize::add);
        Some(self.waiting.entry(id).or_insert(resident.sequence))
    }

    /// Preempts the latest answer, and says whether there was one. An export is never preempted: it has all its pages, or
    /// is sure to get them from other exports that end, and needs no help.
    pub fn preempt(&mut self, imports: &mut Imports, worker: &mut Worker) -> bool {
        let latest = self.running.iter().rfind(|(_, resident)| resident.sequence.answer().is_some());
        let Some((&id, _)) = latest else { return false };
        self.requeue(id, imports, worker).expect("it was running").sources.tried.clear();
        worker.counters.preemptions += 1;
        self.is_short = true;
        true
    }

    /// Starts the checks that release pages of independent groups, ahead of their time. Says whether there are any.
    pub fn check_to_release(&mut self, worker: &mut Worker) -> bool {
        worker.config.groups.has_independent()
            && self.running.iter_mut().fold(false, |any, (&id, resident)| resident.check_unsealed(id, worker) | any)
    }

    /// Whether pages will come back without anything more being preempted.
    pub fn is_draining(&self, imports: &Imports, worker: &Worker) -> bool {
        worker.ranks.is_draining(|purpose, command| match purpose {
            Purpose::Read(room) => imports.contains(room),
            Purpose::Restore(id) => self.awaits(id, &[Job::Copy(command), Job::Store(command)]),
            _ => false,
        })
    }

    /// Whether the sequence's restore is waiting for one of `jobs`.
    pub fn awaits(&self, id: SeqId, jobs: &[Job]) -> bool {
        let restore = self.running.get(&id).and_then(|resident| resident.restore.as_ref());
        restore.is_some_and(|restore| jobs.contains(&restore.wait.job))
    }

    /// The lookups and restores that are being waited for.
    pub fn waits(&self) -> impl Iterator<Item = (SeqId, &Wait)> {
        let restores = self.running.iter().filter_map(|(&id, resident)| Some((id, &resident.restore.as_ref()?.wait)));
        self.looking.iter().map(|(&id, (.., wait))| (id, wait)).chain(restores)
    }

    pub fn wait_mut(&mut self, id: SeqId) -> Option<&mut Wait> {
        let lookup = self.looking.get_mut(&id).map(|(.., wait)| wait);
        lookup.or_else(|| Some(&mut self.running.get_mut(&id)?.restore.as_mut()?.wait))
    }

    /// Called after each forward pass is planned. Now and then it touches the cached prefixes of waiting sequences, the
    /// last first, so that the prefix of the next to run is the newest and outlives the wait.
    pub fn refresh(&self, worker: &mut Worker) {
        let policies = worker.config.policies;
        let applies =
            !policies.no_refresh && policies.order == SchedulePolicy::Fcfs && policies.eviction != EvictionPolicy::Lfu;
        if applies && worker.counters.steps.is_multiple_of(REFRESH_STEPS) {
            for sequence in self.waiting.values().take(LOOKAHEAD).collect::<Vec<_>>().into_iter().rev() {
                worker.cache.touch(sequence.cacheable());
                worker.host.touch(sequence.cacheable());
            }
        }
    }

    /// Gives pages to waiting sequences, in the policy's order, until one has to wait.
    pub fn admit(&mut self, imports: &mut Imports, exports: &mut Exports, worker: &mut Worker) {
        while !self.is_short
            && self.running.len() < worker.config.max_running
            && let Some(id) = self.next(worker)
        {
            let sequence = &self.waiting[&id];
            let (remote, plan) = route(sequence, worker);
            let computes_first = !remote && plan.end() == plan.have;
            if computes_first && self.is_too_early_to_compute(id, sequence, worker) {
                return;
            }
            let need = need(sequence, &plan, remote, exports, worker);
            let need = Need { spare: self.spare_pages(sequence, need.len, worker), ..need };
            let can_finish = self.leaves_exports_their_pages(sequence, need.len, worker);
            let Some(lease) = can_finish.then(|| worker.open(need)).flatten() else { return };
            self.passed_over = if self.waiting.keys().next() == Some(&id) { 0 } else { self.passed_over + 1 };
            let sequence = self.waiting.remove(&id).expect("it waits");
            self.count_idle(&sequence, usize::sub);
            let (mut resident, have) = (Resident::new(sequence, lease, worker), plan.end());
            resident.restore = match computes_first {
                true => Loan::start(id, &resident, worker),
                false => plan.start(id, &resident.sequence, &resident.lease, imports, worker),
            };
            resident.handoff = remote.then(|| Handoff::Open(imports.claim(id, &resident, have, worker)));
            let locally = if resident.restore.is_some() { Phase::Restore } else { Phase::Compute };
            resident.sequence.enter(if remote { Phase::PrefillQueue } else { locally }, worker.now);
            // A sequence that only restores begins when that is done.
            if resident.restore.is_none() || remote {
                begin(&mut resident, CachedTokens::default(), exports, worker);
            }
            let complete = resident.is_planned_export();
            self.running.insert(id, resident);
            if complete {
                self.remove(id, imports, worker);
            }
        }
    }

    /// The pages to leave, so that `newcomer` is not preempted as soon as it has its `len`. That is one for each running
    /// answer, or fewer if fewer may grow. An independent group takes new pages however short its answer is.
    fn spare_pages(&self, newcomer: &Sequence, len: usize, worker: &Worker) -> usize {
        let (mut answers, mut growing) = (0, usize::from(newcomer.may_outgrow(len)));
        for Resident { sequence, lease, .. } in self.running.values().filter(|it| it.sequence.answer().is_some()) {
            answers += 1;
            growing +=
                usize::from(worker.config.groups.has_independent() || sequence.may_outgrow(worker.cache.len(lease)));
        }
        growing.min(answers)
    }

    /// Exports cannot be preempted, so only as many run as each independent pool can hold at their largest.
    fn leaves_exports_their_pages(&self, sequence: &Sequence, len: usize, worker: &Worker) -> bool {
        let Config { groups, pages, chunk_tokens, .. } = &worker.config;
        let fits = |group: usize| {
            let exports = self.running.values().filter(|resident| resident.sequence.answer().is_none());
            let lens = exports.map(|resident| worker.cache.len(&resident.lease)).chain([len]);
            lens.map(|len| groups.peak_pages(group, len, *chunk_tokens)).sum::<usize>() <= pages[group]
        };
        sequence.answer().is_some() || groups.independent().all(fits)
    }

    fn next(&self, worker: &Worker) -> Option<SeqId> {
        if worker.config.policies.order == SchedulePolicy::Fcfs || self.passed_over >= LOOKAHEAD {
            return self.waiting.keys().next().copied();
        }
        let miss = |sequence: &Sequence| std::cmp::Reverse(worker.cache.hit(sequence.skippable()));
        self.waiting.iter().take(LOOKAHEAD).min_by_key(|(_, sequence)| miss(sequence)).map(|(&id, _)| id)
    }

    /// Whether the prompts that go before `id` fill the next step.
    pub fn has_backlog(&self, id: SeqId, worker: &Worker) -> bool {
        let older = self.running.range(..id).map(|(_, resident)| resident.backlog());
        let prompt_tokens: usize = older.filter(|&tokens| tokens > 1).sum();
        prompt_tokens >= worker.config.chunk_tokens
    }

    /// Whether `sequence` gains by waiting: the next step is full anyway, or another sequence is about to give the
    /// page that it would start with.
    fn is_too_early_to_compute(&self, id: SeqId, sequence: &Sequence, worker: &Worker) -> bool {
        let in_prompt = |resident: &&Resident| resident.computes() && resident.computed.stage != Stage::Checked;
        let (mut computing, page) = (self.running.values().filter(in_prompt), worker.cache.probe(sequence.skippable()));
        self.has_backlog(id, worker)
            || sequence.skippable().get(page).is_some_and(|key| {
                worker.is_about_to_seal(key) || computing.any(|it| it.sequence.cacheable().get(page) == Some(key))
            })
    }
}

/// Decode-side prefix probing. Says whether enough is left to compute that a hand-off is worth it, and what to restore.
fn route(sequence: &Sequence, worker: &Worker) -> (bool, Plan) {
    let plan = Plan::whole(sequence, sequence.skippable(), worker);
    let lacks = sequence.all_but_last().len() - plan.end() * worker.config.page_tokens();
    if sequence.prefill.is_none() || lacks < worker.config.min_handoff_tokens.max(1) {
        (false, plan)
    } else if sequence.scoring.is_some() || worker.config.groups.has_independent() {
        // Pages that this worker could not go on from by itself still need not be sent.
        (true, Plan::toward(sequence, sequence.cacheable(), worker))
    } else {
        (true, plan)
    }
}

/// The table that a sequence is admitted with. Independent groups' pages for what it computes come chunk by chunk, but for those
/// that an export must name in its offer.
fn need<'a>(sequence: &'a Sequence, plan: &Plan, remote: bool, exports: &Exports, worker: &Worker) -> Need<'a> {
    let len = worker.config.pages_for(sequence.wanted().len());
    let end = if remote { worker.config.pages_for(sequence.all_but_last().len()) } else { plan.end() };
    let offered = match sequence.goal {
        Goal::Export(room) if plan.end() == plan.have => {
            Some((sequence.cacheable().len(), exports.have_pages(room).max(end).min(len)..len))
        }
        _ => None,
    };
    let (keys, have, boundary) = (sequence.cacheable(), plan.have, plan.boundary);
    Need { keys, have, len, boundary, supplied: 0..end, offered, is_computed: !remote, spare: 0 }
}

/// Counts what the sequence found in L1 and the `part` of a page after that, and tells whoever has to know if its prompt is
/// computed here.
pub(crate) fn begin(resident: &mut Resident, part: CachedTokens, exports: &mut Exports, worker: &mut Worker) {
    resident.skip(part.total() as usize);
    let (sequence, cached_pages) = (&mut resident.sequence, worker.cache.sealed(&resident.lease));
    let whole = sequence.sources.account(cached_pages * worker.config.page_tokens());
    let (device, host, storage) = (whole.device + part.device, whole.host + part.host, whole.storage + part.storage);
    let cached = CachedTokens { device, host, storage, ..whole };
    worker.counters.cached_tokens += u64::from(cached.device);
    match &mut sequence.goal {
        &mut Goal::Export(room) => {
            let to_compute = cached_pages..worker.cache.len(&resident.lease);
            exports.grant(room, worker.cache.share(&resident.lease), to_compute, cached, worker);
        }
        Goal::Generate(answer) if resident.handoff.is_none() => {
            answer.count_cached(cached);
            sequence.prefill = None;
        }
        Goal::Generate(_) => {}
    }
}
