//! Chooses a request's decode worker, its prefill worker and its KV hint.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use baton_hicache::{EventChain, EventForm, EventId};
use baton_request::{AdmissionClass, PeerHint, Request};

use crate::cluster::Cluster;
use crate::pending::PendingPrefix;
use crate::policy::{Candidate, Policy};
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
    /// The decode workers of the request's lineage whose pool can hold it. If there are none, the smaller ones are
    /// returned: each will refuse with the reason, or shorten an answer that has no limit of its own. A migrating
    /// request takes neither a smaller worker nor one with a queue.
    pub fn decoders(&self, registry: &WorkerRegistry) -> Vec<usize> {
        let Request { prompt, stop, lineage: pinned, resume, admission, .. } = self.request;
        let (reported, is_migration) =
            (|worker| &registry.entry(worker).reported, *admission == AdmissionClass::Migration);
        let limit = resume.as_ref().map(|resume| resume.token_limit).or(stop.max_tokens).unwrap_or(0);
        // The last token needs no KV.
        let tokens = prompt.len() + (limit as usize).saturating_sub(1);
        let fits = |&worker: &usize| reported(worker).pages.total * registry.page_tokens(worker).unwrap_or(0) >= tokens;
        let (large, small): (Vec<_>, Vec<_>) = registry.decoders_of(*pinned).partition(fits);
        let mut decoders = if large.is_empty() && !is_migration { small } else { large };
        decoders.retain(|&worker| !(self.tried.contains(&worker) || is_migration && reported(worker).waiting > 0));
        decoders
    }
}

pub(crate) struct Route {
    pub decode: usize,
    pub decode_load: LoadGuard,
    pub prefill: Option<(SocketAddr, LoadGuard)>,
    pub hint: Option<PeerHint>,
    pending_guard: Option<PendingGuard>,
}

/// Keeps a prompt among the pending prefixes, which draws similar prompts to the workers that are computing it.
struct PendingGuard {
    cluster: Arc<Cluster>,
    prefixes: Vec<PendingPrefix>,
}

impl Drop for PendingGuard {
    fn drop(&mut self) {
        let mut routing = self.cluster.routing();
        self.prefixes.drain(..).for_each(|prefix| routing.pending.end(prefix, Instant::now()));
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
        Some(Self { decode, decode_load, prefill: None, hint: None, pending_guard: None })
    }

    /// Releases the prefill worker: it has computed the prompt, or never will.
    pub fn end_prefill(&mut self) {
        (self.prefill, self.pending_guard) = (None, None);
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
        let has_no_partner = |worker| registry.prefill_partners(worker).next().is_none();
        let decode = best(decoders.map(|worker| candidate(worker, has_no_partner(worker))).collect())?;
        let partners = registry.prefill_partners(decode).filter(|_| requirements.prefill);
        let prefill = best(partners.map(|worker| candidate(worker, true)).collect());

        let (pages, mut prefixes) = (prompt.pages_at(decode, &registry), Vec::new());
        routing.clock += 1;
        for worker in std::iter::once(decode).chain(prefill) {
            routing.last_chosen[worker] = routing.clock;
            prefixes.extend(pages.map(|(size, ids)| routing.pending.add(worker, ids, cached[worker].hit / size)));
        }
        let hint = pages.and_then(|(page_tokens, ids)| {
            // Prefill computes whatever it lacks, even if decode has it. Among equals, decode fetches nothing from itself.
            let holder = registry.compatible(decode).max_by_key(|&worker| {
                (cached[worker].hit, worker == decode, Reverse(registry.entry(worker).worker.load()))
            })?;
            let [theirs, ours] = [holder, prefill.unwrap_or(decode)].map(|worker| cached[worker].hit / page_tokens);
            let peer = registry.entry(holder).reported.control.filter(|_| theirs >= ours + MIN_HINT_PAGES)?;
            // Pages past the holder's last snapshot do not move. They show where the prompt parts, for a snapshot there.
            Some(PeerHint { peer, ids: ids[..cached[holder].held / page_tokens].to_vec() })
        });
        let load = |worker: usize| LoadGuard::new(&registry.entry(worker).worker);
        let prefill = prefill.and_then(|worker| Some((registry.entry(worker).reported.control?, load(worker))));
        let pending_guard = PendingGuard { cluster: Arc::clone(cluster), prefixes };
        Some(Self { decode, decode_load: load(decode), prefill, hint, pending_guard: Some(pending_guard) })
    }
}
