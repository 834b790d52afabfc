//! Chooses a request's decode worker, its prefill worker if a hand-off pays, and its KV hint.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Instant;

use baton_hicache::{EventChain, EventForm, EventId};
use baton_request::{AdmissionClass, PeerHint, Request};
use baton_server::{Handoff, HandoffDecision};

use crate::cluster::Cluster;
use crate::handoff::{HandoffPolicy, Pairing, Side};
use crate::pending::PendingPrefix;
use crate::policy::{Cached, Candidate, Policy};
use crate::registry::WorkerRegistry;
use crate::worker::LoadGuard;

/// A fetch costs a round trip, so a holder must be this many pages ahead to be worth a hint.
const MIN_HINT_PAGES: usize = 2;

/// A prompt's pages, under the ids that workers' KV events give them.
pub(crate) struct PromptIds {
    tokens: usize,
    /// For each page size in the cluster, the ids of the pages that a cache could supply.
    ids: Vec<(usize, Vec<u64>)>,
}

impl PromptIds {
    /// Hashes the prompt. It holds no lock while it does.
    pub fn of(request: &Request, cluster: &Cluster) -> Self {
        let page_sizes = match cluster.policy {
            Policy::CacheAware => cluster.registry().page_sizes(),
            Policy::RoundRobin => BTreeSet::new(),
        };
        // Tokens that are to be scored are computed wherever they go.
        let reusable = request.prompt_scoring.map_or(usize::MAX, |scoring| scoring.from as usize);
        let all = request.tokens();
        let tokens = &all[..all.len().min(reusable)];
        let ids =
            |size| EventChain::new(&request.namespace).ids(EventForm::Dynamo, size, tokens).map(EventId::unsigned);
        Self { tokens: all.len(), ids: page_sizes.iter().map(|&size| (size, ids(size).collect())).collect() }
    }

    fn pages_at(&self, worker: usize, registry: &WorkerRegistry) -> Option<(usize, &[u64])> {
        let page_tokens = registry.page_tokens(worker)?;
        self.ids.iter().find(|(size, _)| *size == page_tokens).map(|(_, ids)| (page_tokens, &ids[..]))
    }
}

/// What a request asks of its workers.
pub(crate) struct Requirements<'a> {
    pub request: &'a Request,
    /// Decode workers to leave out.
    pub tried: &'a [usize],
    /// Whether a prefill worker may compute its prompt.
    pub prefill: bool,
}

impl Requirements<'_> {
    /// The decode workers with the request's lineage and adapter whose pool can hold it. If there are none, the smaller ones are
    /// returned: each will refuse with the reason, or shorten an answer that has no limit of its own. A migrating
    /// request takes neither a smaller worker nor one with a queue.
    pub fn decoders(&self, registry: &WorkerRegistry) -> Vec<usize> {
        let Request { prompt, stop, resume, admission, .. } = self.request;
        let (reported, is_migration) =
            (|worker| &registry.entry(worker).reported, *admission == AdmissionClass::Migration);
        let limit = resume.as_ref().map(|resume| resume.token_limit).or(stop.max_tokens).unwrap_or(0);
        // The last token needs no KV.
        let tokens = prompt.len() + (limit as usize).saturating_sub(1);
        let fits = |&worker: &usize| reported(worker).pages.total * registry.page_tokens(worker).unwrap_or(0) >= tokens;
        let (large, small): (Vec<_>, Vec<_>) =
            registry.decoders().filter(|&it| registry.can_run(it, self.request)).partition(fits);
        let mut decoders = if large.is_empty() && !is_migration { small } else { large };
        decoders.retain(|&worker| !(self.tried.contains(&worker) || is_migration && reported(worker).waiting > 0));
        decoders
    }
}

pub(crate) struct Route {
    pub decode: usize,
    pub decode_load: LoadGuard,
    /// The load on the prefill worker, if the prompt is handed off.
    pub prefill_load: Option<LoadGuard>,
    /// What the decode worker is told of its prefill worker, if it has one.
    pub handoff: Option<Handoff>,
    pub decision: Option<HandoffDecision>,
    pub hint: Option<PeerHint>,
    pending_guard: Option<PendingGuard>,
}

/// Keeps a prompt in the queue of the worker that computes it, and among the pending prefixes, which draws similar
/// prompts to that worker.
struct PendingGuard {
    cluster: Arc<Cluster>,
    prefixes: Vec<PendingPrefix>,
    computer: usize,
    tokens: usize,
}

impl Drop for PendingGuard {
    fn drop(&mut self) {
        let mut routing = self.cluster.routing();
        routing.queued_tokens[self.computer] -= self.tokens;
        self.prefixes.drain(..).for_each(|prefix| routing.pending.end(prefix, Instant::now()));
    }
}

/// What the router knows when it places one prompt.
struct Survey<'a> {
    registry: &'a WorkerRegistry,
    prompt: &'a PromptIds,
    /// What each worker has of the prompt.
    cached: Vec<Cached>,
}

impl Survey<'_> {
    /// The worker that has most of the prompt in `decode`'s format. Among equals, decode fetches nothing from itself.
    fn best_holder(&self, decode: usize) -> Option<usize> {
        self.registry.compatible(decode).max_by_key(|&worker| {
            (self.cached[worker].hit, worker == decode, Reverse(self.registry.entry(worker).worker.load()))
        })
    }

    /// The hint for the worker that computes the prompt. Prefill computes whatever it lacks, even if decode has it.
    fn hint(&self, decode: usize, computer: usize) -> Option<PeerHint> {
        let ((page_tokens, ids), holder) = (self.prompt.pages_at(decode, self.registry)?, self.best_holder(decode)?);
        let [theirs, ours] = [holder, computer].map(|worker| self.cached[worker].hit / page_tokens);
        let peer = self.registry.entry(holder).reported.control.filter(|_| theirs >= ours + MIN_HINT_PAGES)?;
        // Pages past the holder's last snapshot do not move. They show where the prompt parts, for a snapshot there.
        Some(PeerHint { peer, ids: ids[..self.cached[holder].held / page_tokens].to_vec() })
    }

    /// What the choice between two workers rests on. Only prefill is credited with what a hint or an earlier prompt may
    /// bring, because a miss there holds up no answer.
    fn pairing(&self, decode: usize, prefill: usize, queued_tokens: &[usize]) -> Pairing {
        let side = |worker: usize, cached: usize, queued_tokens| Side {
            costs: *self.registry.entry(worker).worker.costs(),
            uncached_tokens: self.prompt.tokens - cached,
            queued_tokens,
        };
        let anywhere = self.best_holder(decode).map_or(0, |holder| self.cached[holder].hit);
        // The worker's own count is up to a poll old, but has other routers' prompts.
        let prefill_queue = queued_tokens[prefill].max(self.registry.entry(prefill).reported.waiting_tokens);
        Pairing {
            decode: side(decode, self.cached[decode].hit, queued_tokens[decode]),
            prefill: side(prefill, anywhere.max(self.cached[prefill].pending), prefill_queue),
            streams: self.registry.entry(decode).worker.load(),
            page_tokens: self.registry.page_tokens(decode).unwrap_or(0),
        }
    }
}

impl Route {
    /// A route to the worker that has an earlier sample of the prompt, if it `will_do`.
    pub fn beside(
        cluster: &Cluster,
        decode: usize,
        will_do: impl FnOnce(&WorkerRegistry, usize) -> bool,
    ) -> Option<Self> {
        let registry = cluster.registry();
        let decode_load = will_do(&registry, decode).then(|| LoadGuard::new(&registry.entry(decode).worker))?;
        Some(Self {
            decode,
            decode_load,
            prefill_load: None,
            handoff: None,
            decision: None,
            hint: None,
            pending_guard: None,
        })
    }

    /// Releases the prefill worker: it has computed the prompt, or never will.
    pub fn end_prefill(&mut self) {
        (self.prefill_load, self.pending_guard) = (None, None);
    }

    /// A route to the best workers that meet `requirements`.
    pub fn choose(cluster: &Arc<Cluster>, prompt: &PromptIds, requirements: &Requirements) -> Option<Self> {
        let (registry, mut routing) = (cluster.registry(), cluster.routing());
        let cached = routing.cached(prompt.tokens, &prompt.ids, |worker| registry.is_recurrent(worker));
        let candidate = |worker: usize, computes| {
            let (load, last_chosen) = (registry.entry(worker).worker.load(), routing.last_chosen[worker]);
            Candidate { worker, load, cached: cached[worker], computes, last_chosen }
        };
        let best = |candidates: Vec<Candidate>| cluster.policy.choose(prompt.tokens, &candidates);
        let decoders = requirements.decoders(&registry).into_iter();
        let has_no_partner = |worker| registry.prefill_partners(worker, requirements.request).next().is_none();
        let decode = best(decoders.map(|worker| candidate(worker, has_no_partner(worker))).collect())?;
        let partners = registry.prefill_partners(decode, requirements.request).filter(|_| requirements.prefill);
        let partner = best(partners.map(|worker| candidate(worker, true)).collect());

        let survey = Survey { registry: &registry, prompt, cached };
        let pairing = partner.map(|prefill| survey.pairing(decode, prefill, &routing.queued_tokens));
        let has_own_threshold = registry.entry(decode).reported.min_handoff_tokens.is_some();
        let decision =
            pairing.map(|it| it.decide(if has_own_threshold { HandoffPolicy::Always } else { cluster.handoff }));
        let prefill = partner.filter(|_| decision.is_some_and(|decision| decision.reason.hands_off()));
        let local_limit = pairing.filter(|_| prefill.is_none()).map(|pairing| pairing.local_limit());
        let address = partner.and_then(|worker| registry.entry(worker).reported.control);

        let (pages, mut prefixes) = (prompt.pages_at(decode, &registry), Vec::new());
        routing.clock += 1;
        for worker in std::iter::once(decode).chain(prefill) {
            routing.last_chosen[worker] = routing.clock;
            prefixes
                .extend(pages.map(|(size, ids)| routing.pending.add(worker, ids, survey.cached[worker].hit / size)));
        }
        let computer = prefill.unwrap_or(decode);
        let tokens = prompt.tokens - survey.cached[computer].hit;
        routing.queued_tokens[computer] += tokens;
        let load = |worker: usize| LoadGuard::new(&registry.entry(worker).worker);
        Some(Self {
            decode,
            decode_load: load(decode),
            prefill_load: prefill.map(load),
            handoff: address.map(|prefill| Handoff { prefill, local_limit }),
            decision,
            hint: survey.hint(decode, computer),
            pending_guard: Some(PendingGuard { cluster: Arc::clone(cluster), prefixes, computer, tokens }),
        })
    }
}
