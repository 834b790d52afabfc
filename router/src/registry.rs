//! The worker registry: each worker's last known state, and which workers can pair. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Instant;

use baton_request::{Failure, Lineage, ModelCard, Request};
use baton_server::{ClusterRecord, Role, WorkerClient, WorkerStatus};

use crate::entry::WorkerEntry;
use crate::worker::{Availability, WorkerHandle, WorkerOrigin};

/// Workers are numbered by their slots. A new worker takes the first free slot.
#[derive(Default)]
pub(crate) struct WorkerRegistry {
    slots: Vec<Option<WorkerEntry>>,
    groups: Vec<FormatGroup>,
    served: Option<ServedModel>,
    /// The latest record of the changes that routers have made, and when this router took it.
    pub record: ClusterRecord,
    adopted: Option<Instant>,
    /// The current format mismatches, kept so that each is logged once.
    mismatches: BTreeSet<String>,
    /// Set when the workers are being ended on purpose, so that their exits are not logged.
    pub is_shutting_down: bool,
}

/// The workers of one format that take work, which can exchange pages.
struct FormatGroup {
    page_tokens: Option<usize>,
    lineage: Lineage,
    prefill: Vec<usize>,
    decode: Vec<usize>,
}

/// The model that the router serves.
struct ServedModel {
    card: Arc<ModelCard>,
    tokenizer: Option<String>,
    /// The worker that it came from, until that worker goes down or is replaced.
    source: Option<usize>,
}

impl WorkerRegistry {
    pub fn entries(&self) -> impl Iterator<Item = &WorkerEntry> {
        self.slots.iter().flatten()
    }

    /// The workers that were given as prefill workers, and then the others.
    pub fn listing(&self) -> impl Iterator<Item = &WorkerEntry> {
        let given_as = |role| self.entries().filter(move |entry| entry.worker.origin.role == role);
        given_as(Role::Prefill).chain(given_as(Role::Decode))
    }

    /// The workers that take work.
    pub fn serving(&self) -> impl Iterator<Item = &WorkerEntry> {
        self.entries().filter(|entry| entry.group.is_some())
    }

    /// Whether every worker that takes work can exchange pages with every other.
    pub fn has_one_format(&self) -> bool {
        self.groups.len() == 1
    }

    pub fn at_url(&self, url: &str) -> Option<&WorkerEntry> {
        self.entries().find(|entry| entry.url() == url)
    }

    /// The entry in `slot`, which must be taken.
    pub fn entry(&self, slot: usize) -> &WorkerEntry {
        self.slots[slot].as_ref().expect("the slot is taken")
    }

    /// Whether the worker's model has a recurrent state. The index may still have the pages of a slot that is empty.
    pub fn is_recurrent(&self, slot: usize) -> bool {
        matches!(self.slots.get(slot), Some(Some(entry)) if entry.reported.snapshot_pages.total > 0)
    }

    pub fn is_up(&self, slot: usize) -> bool {
        matches!(self.slots.get(slot), Some(Some(entry)) if entry.effective.healthy)
    }

    /// The worker's entry, or `None` if it has left, even if its slot is taken again.
    pub fn find(&self, worker: &WorkerHandle) -> Option<&WorkerEntry> {
        self.slots[worker.slot].as_ref().filter(|entry| std::ptr::eq(&*entry.worker, worker))
    }

    fn find_mut(&mut self, worker: &WorkerHandle) -> Option<&mut WorkerEntry> {
        self.slots[worker.slot].as_mut().filter(|entry| std::ptr::eq(&*entry.worker, worker))
    }

    pub fn role(&self, worker: &WorkerHandle) -> Role {
        self.find(worker).map_or(worker.origin.role, |entry| entry.effective.role)
    }

    pub fn card(&self) -> Option<Arc<ModelCard>> {
        self.served.as_ref().map(|served| Arc::clone(&served.card))
    }

    /// The fingerprint of the card's tokenizer.
    pub fn tokenizer(&self) -> Option<String> {
        self.served.as_ref()?.tokenizer.clone()
    }

    pub fn health(&self) -> Result<(), Failure> {
        if self.served.is_some() && self.decoders().next().is_some() { Ok(()) } else { Err(self.outage()) }
    }

    /// Why nothing can be served.
    pub fn outage(&self) -> Failure {
        let reasons = self.entries().filter(|entry| entry.effective.role == Role::Decode).map(|entry| {
            let otherwise = match (entry.effective.draining, &self.served) {
                (true, _) => "it is draining",
                (false, None) => "its model is being fetched",
                (false, Some(_)) => {
                    "it lacks the request's adapter, or its weights or numerics are not those that began the answer"
                }
            };
            format!("{}: {}", entry.url(), entry.effective.error.as_deref().unwrap_or(otherwise))
        });
        let reasons = reasons.collect::<Vec<_>>().join("; ");
        let reasons = if reasons.is_empty() { "none has been discovered" } else { &reasons };
        Failure::Unavailable(format!("no decode worker is ready ({reasons})"))
    }

    /// The decode workers that can take a request.
    pub fn decoders(&self) -> impl Iterator<Item = usize> {
        self.groups.iter().flat_map(|group| &group.decode).copied()
    }

    /// Whether a worker that takes work has the weights and the adapter that `request` needs.
    pub fn can_run(&self, worker: usize, request: &Request) -> bool {
        let (adapter, pinned) = (&request.namespace.adapter, request.lineage);
        self.group(worker).is_some_and(|group| self.entry(worker).can_run(adapter, pinned, group.lineage))
    }

    /// The prefill workers that can hand `request` off to `decode`.
    pub fn prefill_partners(&self, decode: usize, request: &Request) -> impl Iterator<Item = usize> {
        let partners = self.group(decode).into_iter().flat_map(|group| &group.prefill).copied();
        partners.filter(|&prefill| self.can_run(prefill, request))
    }

    /// The names of the adapters that any decode worker has.
    pub fn adapters(&self) -> impl Iterator<Item = &String> {
        self.decoders().flat_map(|worker| self.entry(worker).reported.adapters.keys())
    }

    /// The workers of either role whose pages `worker` can use, itself included.
    pub fn compatible(&self, worker: usize) -> impl Iterator<Item = usize> {
        self.group(worker).into_iter().flat_map(|group| group.prefill.iter().chain(&group.decode)).copied()
    }

    pub fn page_tokens(&self, worker: usize) -> Option<usize> {
        self.group(worker)?.page_tokens
    }

    /// The page sizes of the workers that take work.
    pub fn page_sizes(&self) -> BTreeSet<usize> {
        self.groups.iter().filter_map(|group| group.page_tokens).collect()
    }

    fn group(&self, worker: usize) -> Option<&FormatGroup> {
        self.entry(worker).group.map(|group| &self.groups[group])
    }

    /// Registers a worker, or returns `None` if its URL is registered already.
    pub fn admit(&mut self, link: WorkerClient, origin: WorkerOrigin) -> Option<Arc<WorkerHandle>> {
        if self.at_url(link.url()).is_some() {
            return None;
        }
        let slot = self.slots.iter().position(Option::is_none).unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() - 1
        });
        let worker = Arc::new(WorkerHandle::new(slot, link, origin));
        self.slots[slot] = Some(WorkerEntry::new(Arc::clone(&worker)));
        Some(worker)
    }

    /// Notes whether a worker is still listed, by DNS or in the roster.
    pub fn set_listed(&mut self, worker: &WorkerHandle, listed: bool) {
        if let Some(entry) = self.find_mut(worker).filter(|entry| entry.listed != listed) {
            entry.listed = listed;
            self.invalidate_card_from(worker.slot);
            self.reassess();
        }
    }

    /// Frees the slot of a worker that is not listed and has no load, and says whether it did.
    pub fn remove_if_unused(&mut self, worker: &WorkerHandle) -> bool {
        let is_unused = self.slots[worker.slot].take_if(|entry| entry.is_unused()).is_some();
        if is_unused {
            tracing::info!("{} worker {} is forgotten", worker.origin.role, worker.link.url());
            worker.set_availability(Availability::Down);
            self.invalidate_card_from(worker.slot);
            self.reassess();
        }
        is_unused
    }

    /// Takes `record` if it is later than its own, and says whether it was.
    pub fn adopt(&mut self, record: ClusterRecord) -> bool {
        let is_later = record.revision > self.record.revision;
        if is_later {
            (self.record, self.adopted) = (record, Some(Instant::now()));
            self.slots.iter_mut().flatten().for_each(|entry| _ = entry.compare(&self.record, self.adopted));
            self.reassess();
        }
        is_later
    }

    /// Notes why a worker cannot catch up, or that nothing keeps it from that.
    pub fn set_obstacle(&mut self, worker: &WorkerHandle, obstacle: Option<String>) {
        if let Some(entry) = self.find_mut(worker).filter(|entry| entry.obstacle != obstacle) {
            entry.obstacle = obstacle;
            self.reassess();
        }
    }

    /// Records the result of a poll that began at `asked`, unless a later poll has been recorded.
    pub fn record_poll(&mut self, worker: &WorkerHandle, asked: Instant, answer: Result<WorkerStatus, String>) {
        let Some(entry) = self.find_mut(worker).filter(|entry| asked >= entry.asked) else { return };
        let new = entry.interpret(answer);
        let (old, new) = (std::mem::replace(&mut entry.reported, new), &entry.reported);
        let elapsed = asked - std::mem::replace(&mut entry.asked, asked);
        if new.healthy {
            worker.costs().observe(new, elapsed);
        }
        let replaced =
            (new.pid, &new.model, new.format.get("tokenizer")) != (old.pid, &old.model, old.format.get("tokenizer"));
        // Most polls change only counts, and reassessing takes time for every worker.
        let is_alike = (new.healthy, new.draining, new.role) == (old.healthy, old.draining, old.role)
            && (&new.error, &new.format, new.revision) == (&old.error, &old.format, old.revision);
        if replaced || !new.healthy || new.draining {
            self.invalidate_card_from(worker.slot);
        }
        let entry = self.slots[worker.slot].as_mut().expect("it was found");
        if entry.compare(&self.record, self.adopted) || !is_alike {
            self.reassess();
        }
    }

    fn invalidate_card_from(&mut self, slot: usize) {
        self.served.iter_mut().for_each(|served| _ = served.source.take_if(|source| *source == slot));
    }

    /// The worker whose card should be fetched, if any. The tokenizer changes only when no worker has the old one.
    pub fn card_wanted(&self) -> Option<usize> {
        if self.served.as_ref().is_some_and(|served| served.source.is_some()) {
            return None;
        }
        // Streams on a draining worker still need its tokenizer.
        let is_busy = |it: &WorkerEntry| it.effective.healthy && it.effective.draining && it.reported.requests > 0;
        if self.served.is_some() && self.entries().any(is_busy) {
            return None;
        }
        let is_up =
            |it: &&WorkerEntry| it.reported.healthy && !it.effective.draining && it.effective.role == Role::Decode;
        self.decoders().next().or_else(|| Some(self.entries().find(is_up)?.worker.slot))
    }

    pub fn set_served_model(&mut self, source: &WorkerHandle, card: ModelCard) {
        // An equal card keeps its `Arc`, and so the frontend keeps its loaded tokenizer.
        let card = self.card().filter(|old| **old == card).unwrap_or_else(|| Arc::new(card));
        if let Some(entry) = self.find(source).filter(|entry| entry.reported.healthy) {
            self.served = Some(ServedModel { card, tokenizer: entry.tokenizer().cloned(), source: Some(source.slot) });
            self.reassess();
        }
    }

    fn reassess(&mut self) {
        let tokenizer = self.served.as_ref().map(|served| &served.tokenizer);
        self.slots.iter_mut().flatten().for_each(|entry| entry.reassess(tokenizer, self.is_shutting_down));
        self.sort_into_groups();
        self.find_mismatches();
    }

    fn sort_into_groups(&mut self) {
        let mut places = BTreeMap::new();
        self.groups.clear();
        for WorkerEntry { worker, reported, effective, group, .. } in self.slots.iter_mut().flatten() {
            *group = (effective.healthy && !effective.draining).then(|| {
                let place = *places.entry(&reported.format).or_insert_with(|| {
                    let (page_tokens, lineage) =
                        (Some(reported.page_tokens()).filter(|&it| it > 0), Lineage::of(&reported.format));
                    self.groups.push(FormatGroup { page_tokens, lineage, prefill: Vec::new(), decode: Vec::new() });
                    self.groups.len() - 1
                });
                match effective.role {
                    Role::Prefill => self.groups[place].prefill.push(worker.slot),
                    Role::Decode => self.groups[place].decode.push(worker.slot),
                }
                place
            });
        }
    }

    /// A worker has a mismatch if workers of the other role take work, but none of them has its format.
    fn find_mismatches(&mut self) {
        let a_prefill = self.groups.iter().find_map(|group| group.prefill.first());
        let a_decode = self.groups.iter().find_map(|group| group.decode.first());
        let mismatch = |entry: &WorkerEntry| {
            let group = &self.groups[entry.group?];
            let (prefill_partners, stranger) = match entry.effective.role {
                Role::Prefill => (&group.decode, a_decode?),
                Role::Decode => (&group.prefill, a_prefill?),
            };
            prefill_partners.is_empty().then(|| entry.describe_mismatch(self.entry(*stranger)))
        };
        // Formats differ for a moment while an update passes from worker to worker.
        let is_settled = self.serving().all(|it| {
            it.reported.revision == self.record.revision || it.reported.architecture != self.record.architecture
        });
        let found: Vec<_> = self.entries().map(|entry| mismatch(entry).filter(|_| is_settled)).collect();
        let logged = std::mem::replace(&mut self.mismatches, found.iter().flatten().cloned().collect());
        for mismatch in self.mismatches.difference(&logged) {
            tracing::warn!("no hand-off is possible, and decode will compute its own prompts: {mismatch}");
        }
        self.slots.iter_mut().flatten().zip(found).for_each(|(entry, mismatch)| entry.mismatch = mismatch);
    }
}
