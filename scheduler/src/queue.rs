//! Which sequences hold pages: admission, first come first served, and preemption, last come first out.

use std::collections::BTreeMap;

use baton_request::CachedTokens;

use crate::exports::Exports;
use crate::imports::Imports;
use crate::ranks::Worker;
use crate::sequence::{Goal, Resident, SeqId, Sequence};

#[derive(Default)]
pub(crate) struct Queue {
    pub waiting: BTreeMap<SeqId, Sequence>,
    pub running: BTreeMap<SeqId, Resident>,
    arrivals: u64,
}

impl Queue {
    pub fn push(&mut self, sequence: Sequence) -> SeqId {
        let id = SeqId(self.arrivals);
        self.arrivals += 1;
        self.waiting.insert(id, sequence);
        id
    }

    /// Forgets a sequence, wherever it is.
    pub fn remove(&mut self, id: SeqId, imports: &mut Imports, worker: &mut Worker) -> Option<Sequence> {
        self.requeue(id, imports, worker);
        self.waiting.remove(&id)
    }

    /// Takes a sequence's lease away, if it has one, and puts it back in its place in the queue. Its sealed pages stay
    /// cached for as long as they can.
    pub fn requeue(&mut self, id: SeqId, imports: &mut Imports, worker: &mut Worker) -> Option<&mut Sequence> {
        let resident = self.running.remove(&id)?;
        if let Some(room) = resident.import {
            imports.cancel(room, worker);
        }
        worker.cache.release(resident.lease);
        Some(self.waiting.entry(id).or_insert(resident.sequence))
    }

    /// Preempts the latest answer. An export is never preempted: it has all its pages and ends without help.
    pub fn preempt(&mut self, imports: &mut Imports, worker: &mut Worker) {
        let latest = self.running.iter().rfind(|(_, resident)| resident.sequence.answer().is_some());
        let (&id, _) = latest.expect("only answers grow");
        self.requeue(id, imports, worker);
        worker.counters.preemptions += 1;
    }

    /// Gives pages to waiting sequences, in order, until one has to wait.
    pub fn admit(&mut self, imports: &mut Imports, exports: &mut Exports, worker: &mut Worker) {
        while self.running.len() < worker.config.max_running
            && let Some((&id, sequence)) = self.waiting.first_key_value()
        {
            let remote = is_worth_a_handoff(sequence, worker);
            if !remote && self.is_too_early_to_compute(sequence, worker) {
                return;
            }
            let keys = if remote { sequence.cacheable() } else { sequence.skippable() };
            // Leaving each running answer a page to grow into keeps a newcomer from being preempted at once.
            let spare = self.running.values().filter(|resident| resident.sequence.answer().is_some()).count();
            let Some(lease) = worker.cache.open(keys, worker.config.pages_for(sequence.wanted().len()), spare) else {
                return;
            };
            let cached_pages = worker.cache.sealed(&lease);
            let cached_tokens = cached_pages * worker.config.page_tokens;
            worker.counters.cached_tokens += cached_tokens as u64;
            let cached = CachedTokens { device: cached_tokens as u32, ..CachedTokens::default() };
            let sequence = self.waiting.remove(&id).expect("it is the first");
            let mut resident = Resident::new(sequence, lease, cached_pages);
            match &mut resident.sequence.goal {
                &mut Goal::Export(room) => exports.start(room, &resident, cached, worker),
                Goal::Generate(_) if remote => resident.import = Some(imports.claim(id, &resident, worker)),
                Goal::Generate(answer) => {
                    answer.count_cached(cached);
                    resident.sequence.prefill = None;
                }
            }
            if resident.is_planned_export() {
                worker.cache.release(resident.lease);
            } else {
                self.running.insert(id, resident);
            }
        }
    }

    /// Whether `sequence` gains by waiting: the next step is full anyway, or another sequence is about to compute the
    /// page that it would start with.
    fn is_too_early_to_compute(&self, sequence: &Sequence, worker: &Worker) -> bool {
        let prompt_tokens: usize = self.running.values().map(Resident::backlog).filter(|&tokens| tokens > 1).sum();
        if prompt_tokens >= worker.config.chunk_tokens {
            return true;
        }
        let page = worker.cache.probe(sequence.skippable());
        let mut computing = self.running.values().filter(|resident| resident.import.is_none());
        (sequence.skippable().get(page))
            .is_some_and(|key| computing.any(|resident| resident.sequence.cacheable().get(page) == Some(key)))
    }
}

/// Decode-side prefix probing: a hand-off is worth it only if this worker would have enough to compute.
fn is_worth_a_handoff(sequence: &Sequence, worker: &Worker) -> bool {
    sequence.prefill.is_some() && {
        let have = worker.cache.probe(sequence.skippable()) * worker.config.page_tokens;
        sequence.all_but_last().len() - have >= worker.config.min_handoff_tokens.max(1)
    }
}
