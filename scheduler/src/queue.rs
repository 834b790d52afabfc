//! A worker's sequences: those that wait for an L3 lookup, those that wait for pages, and those that run.

use std::collections::BTreeMap;
use std::ops::{Add, Sub};

use baton_hicache::{PrefixCache, TenantId};
use baton_request::{AdmissionClass, Phase};

use crate::cache::{CacheManager, Tiers};
use crate::ids::SeqId;
use crate::imports::Imports;
use crate::outbox::Outbox;
use crate::pending::Purpose;
use crate::restore::{Job, Wait};
use crate::running::RunningSequence;
use crate::sequence::Sequence;
use crate::tenants::Tenants;
use crate::{Command, Config, Tick};

/// New requests are numbered from here. One that is resumed after its worker died is numbered below, and skips the queue.
const FIRST_FRESH: u64 = 1 << 63;

/// A sequence that joins the waiting ones, in its place, once L3 has said what it has.
struct Lookup {
    sequence: Sequence,
    /// The leading pages that L3 was not asked about, because L1 or L2 has them.
    skipped: usize,
    wait: Wait,
}

pub(crate) struct Queue {
    lookups: BTreeMap<SeqId, Lookup>,
    waiting: BTreeMap<SeqId, Sequence>,
    pub running: BTreeMap<SeqId, RunningSequence>,
    pub tenants: Tenants,
    /// True from a preemption until the running sequences have the pages that they lacked. Admission stops meanwhile,
    /// because a newcomer would take those pages.
    pub is_short_of_pages: bool,
    /// The tokens of all sequences that hold no pages.
    waiting_tokens: usize,
    /// The sum of their [`Sequence::expected`]. Neither number changes while a sequence waits.
    waiting_expected: usize,
    arrivals: u64,
}

impl Queue {
    pub fn new(config: &Config) -> Self {
        let (lookups, waiting, running, is_short_of_pages, waiting_tokens, waiting_expected, arrivals) =
            Default::default();
        let tenants = Tenants::new(config.chunk_tokens);
        Self { lookups, waiting, running, tenants, is_short_of_pages, waiting_tokens, waiting_expected, arrivals }
    }

    pub fn len(&self) -> usize {
        self.lookups.len() + self.waiting.len() + self.running.len()
    }

    /// The sequences that can be admitted, in the order of their ids.
    pub fn waiting(&self) -> &BTreeMap<SeqId, Sequence> {
        &self.waiting
    }

    /// Every sequence, in any state.
    pub fn sequences(&self) -> impl Iterator<Item = (SeqId, &Sequence)> {
        let running = self.running.iter().map(|(&id, running)| (id, &running.sequence));
        let lookups = self.lookups.iter().map(|(&id, lookup)| (id, &lookup.sequence));
        running.chain(self.waiting.iter().map(|(&id, sequence)| (id, sequence))).chain(lookups)
    }

    pub fn get(&self, id: SeqId) -> Option<&Sequence> {
        let sequence = self.waiting.get(&id).or_else(|| self.running.get(&id).map(|running| &running.sequence));
        sequence.or_else(|| self.lookups.get(&id).map(|lookup| &lookup.sequence))
    }

    /// A sequence that holds no pages. Its number of tokens must stay as it is.
    pub fn stopped_mut(&mut self, id: SeqId) -> Option<&mut Sequence> {
        self.waiting.get_mut(&id).or_else(|| self.lookups.get_mut(&id).map(|lookup| &mut lookup.sequence))
    }

    /// How many more sequences have been promised a place.
    pub fn expected(&self) -> usize {
        self.waiting_expected + self.running.values().map(|running| running.sequence.expected()).sum::<usize>()
    }

    pub fn waiting_tokens(&self) -> usize {
        self.waiting_tokens
    }

    fn count_waiting(&mut self, sequence: &Sequence, change: fn(usize, usize) -> usize) {
        self.waiting_tokens = change(self.waiting_tokens, sequence.tokens.len());
        self.waiting_expected = change(self.waiting_expected, sequence.expected());
    }

    /// Adds a new sequence. L3 is asked first for the pages that L1 and L2 lack.
    pub fn push(&mut self, mut sequence: Sequence, tiers: &mut Tiers, config: &Config, out: &mut Outbox) -> SeqId {
        let number = self.arrivals + if sequence.admission == AdmissionClass::Failover { 0 } else { FIRST_FRESH };
        let sign = config.policies.priority.map_or(0, |policy| if policy.low_values_first { 1 } else { -1 });
        let id = SeqId { rank: sign * i64::from(sequence.priority), number };
        self.arrivals += 1;
        if let Some(shares) = self.tenants.arrive(sequence.owner, out.now) {
            tiers.set_shares(shares);
        }
        self.count_waiting(&sequence, usize::add);
        if config.has_storage {
            let have = tiers.hit(sequence.cacheable());
            let lacking = sequence.cacheable()[have..].to_vec();
            if !lacking.is_empty() {
                let tokens = lacking.len() * config.page_tokens();
                let command = tiers.issue(Command::Lookup(lacking), Purpose::Lookup(id), out);
                let wait = Wait::new(Job::Store(command), config.policies.prefetch, tokens, out.now);
                sequence.enter(Phase::Lookup, out.now);
                self.lookups.insert(id, Lookup { sequence, skipped: have, wait });
                return id;
            }
            // If the pages are evicted while it waits, L3 is likely to have them.
            sequence.sources.stored_pages = have;
        }
        self.wait(id, sequence, out.now);
        id
    }

    fn wait(&mut self, id: SeqId, mut sequence: Sequence, now: Tick) -> &mut Sequence {
        sequence.enter(Phase::Queue, now);
        self.tenants.start_waiting(sequence.owner.tenant, id);
        self.waiting.entry(id).or_insert(sequence)
    }

    /// L3 has `found` of the pages that it was asked about.
    pub fn looked_up(&mut self, id: SeqId, found: usize, now: Tick) {
        if let Some(Lookup { mut sequence, skipped, .. }) = self.lookups.remove(&id) {
            sequence.sources.stored_pages = skipped + found;
            self.wait(id, sequence, now);
        }
    }

    /// Takes out a waiting sequence, to run it or to forget it.
    pub fn take_waiting(&mut self, id: SeqId) -> Option<Sequence> {
        let sequence = self.waiting.remove(&id)?;
        self.count_waiting(&sequence, usize::sub);
        self.tenants.stop_waiting(sequence.owner.tenant, id);
        Some(sequence)
    }

    /// Adds a sequence that has been admitted.
    pub fn start(&mut self, running: RunningSequence) {
        self.tenants.start_running(running.sequence.owner.tenant);
        self.running.insert(running.id, running);
    }

    /// A sequence that has been admitted, even if it has lost its pages since.
    pub fn admitted_mut(&mut self, id: SeqId) -> Option<&mut Sequence> {
        self.running.get_mut(&id).map(|running| &mut running.sequence).or_else(|| self.waiting.get_mut(&id))
    }

    /// Forgets a sequence, wherever it is.
    pub fn remove(
        &mut self,
        id: SeqId,
        imports: &mut Imports,
        cache: &mut CacheManager,
        out: &mut Outbox,
    ) -> Option<Sequence> {
        self.requeue(id, imports, cache, out);
        let sequence = match self.lookups.remove(&id) {
            Some(Lookup { sequence, mut wait, .. }) => {
                wait.cancel(imports, &mut cache.tiers, out);
                self.count_waiting(&sequence, usize::sub);
                sequence
            }
            None => self.take_waiting(id)?,
        };
        self.tenants.leave(sequence.owner.tenant);
        Some(sequence)
    }

    /// Takes a sequence's lease away, if it has one, and puts it back in its place in the queue. Its pages are sealed
    /// once they are checked, and stay cached for as long as they can.
    pub fn requeue(
        &mut self,
        id: SeqId,
        imports: &mut Imports,
        cache: &mut CacheManager,
        out: &mut Outbox,
    ) -> Option<&mut Sequence> {
        let mut running = self.running.remove(&id)?;
        running.cancel_loading(imports, &mut cache.tiers, out);
        if !running.check_unsealed(cache, out) {
            cache.write_through(&running.lease, out);
        }
        cache.tiers.device.release(running.lease);
        running.sequence.rewind();
        self.tenants.stop_running(running.sequence.owner.tenant);
        self.count_waiting(&running.sequence, usize::add);
        Some(self.wait(id, running.sequence, out.now))
    }

    /// Tells L1 what each tenant is filling, and the pages that a `newcomer` will take, before anything is evicted.
    pub fn count_unsealed(&self, newcomer: Option<(TenantId, usize)>, device: &mut PrefixCache) {
        if self.tenants.are_several() {
            device.count_unsealed(self.running.values().map(|it| (it.sequence.owner.tenant, &it.lease)), newcomer);
        }
    }

    /// Has a running answer give way.
    pub fn preempt(&mut self, id: SeqId, imports: &mut Imports, cache: &mut CacheManager, out: &mut Outbox) {
        self.requeue(id, imports, cache, out).expect("it was running").sources.tried.clear();
        out.counters.preemptions += 1;
    }

    /// Whether the sequence's restore is waiting for one of `jobs`.
    pub fn awaits(&self, id: SeqId, jobs: &[Job]) -> bool {
        self.running.get(&id).and_then(RunningSequence::wait).is_some_and(|wait| jobs.contains(&wait.job))
    }

    /// The lookups and restores that are being waited for.
    pub fn waits(&self) -> impl Iterator<Item = (SeqId, &Wait)> {
        let restores = self.running.iter().filter_map(|(&id, running)| Some((id, running.wait()?)));
        self.lookups.iter().map(|(&id, lookup)| (id, &lookup.wait)).chain(restores)
    }

    pub fn wait_mut(&mut self, id: SeqId) -> Option<&mut Wait> {
        let lookup = self.lookups.get_mut(&id).map(|lookup| &mut lookup.wait);
        lookup.or_else(|| self.running.get_mut(&id)?.wait_mut())
    }

    /// Whether the prompts that its tenant has before `id` fill a step of `chunk_tokens`.
    pub fn has_backlog(&self, id: SeqId, chunk_tokens: usize) -> bool {
        let tenant = self.get(id).map(|sequence| sequence.owner.tenant);
        let older = self.running.range(..id).map(|(_, running)| running);
        let own = older.filter(|running| Some(running.sequence.owner.tenant) == tenant);
        own.map(RunningSequence::backlog).filter(|&tokens| tokens > 1).sum::<usize>() >= chunk_tokens
    }
}
