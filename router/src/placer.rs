//! Gives a request its workers and its hint.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Instant;

use baton_hicache::{EventChain, EventForm, EventId};
use baton_request::{AdmissionClass, PeerHint, Request};

use crate::cluster::Cluster;
use crate::coming::{Coming, Marks};
use crate::index::Index;
use crate::policy::{Cached, Candidate, Policy};
use crate::roster::Roster;
use crate::worker::Load;

/// A fetch costs a round trip, so a holder must be this many pages ahead to be worth a hint.
const LEAST_HINT_PAGES: usize = 2;

/// What choices are made from. One lock covers a whole choice, so each request of a burst sees those before it.
#[derive(Default)]
pub(crate) struct Placer {
    pub index: Index,
    coming: Coming,
    /// When each worker was last chosen.
    turns: Vec<u64>,
    clock: u64,
}

impl Placer {
    /// Makes room for a new worker.
    pub fn admit(&mut self, seat: usize) {
        self.turns.resize(self.turns.len().max(seat + 1), 0);
        self.index.grow(self.turns.len());
    }

    /// For each seat.
    fn cached(&mut self, prompt: &Prompt) -> Vec<Cached> {
        self.coming.expire(Instant::now());
        let mut all = vec![Cached::default(); self.turns.len()];
        for (page_tokens, ids) in &prompt.ids {
            self.index.runs(ids, |worker, run| all[worker].held = run * page_tokens);
            self.coming.runs(ids, |worker, run| all[worker].coming = run * page_tokens);
        }
        all
    }
}

/// A prompt, as workers' events would name it.
pub(crate) struct Prompt {
    tokens: usize,
    /// For each page size in the cluster, the ids of the pages that a cache could supply.
    ids: Vec<(usize, Vec<u64>)>,
}

impl Prompt {
    /// Hashes under no lock.
    pub fn of(request: &Request, cluster: &Cluster) -> Self {
        let page_sizes = match cluster.policy {
            Policy::CacheAware => cluster.roster().page_sizes(),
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

    fn pages_at(&self, worker: usize, roster: &Roster) -> Option<(usize, &[u64])> {
        let page_tokens = roster.page_tokens(worker)?;
        self.ids.iter().find(|(size, _)| *size == page_tokens).map(|(_, ids)| (page_tokens, &ids[..]))
    }
}

/// What a request asks of its workers.
pub(crate) struct Wanted<'a> {
    pub request: &'a Request,
    /// Decode workers to leave out.
    pub tried: &'a [usize],
    /// Whether a prefill worker may compute its prompt.
    pub prefill: bool,
}

impl Wanted<'_> {
    /// Those of its lineage whose pool can hold it. If none can, any will say why, or hold as much as it can of an answer
    /// with no limit of its own. A request that still has a worker does not settle for that, or for a queue.
    pub fn decoders(&self, roster: &Roster) -> Vec<usize> {
        let Request { prompt, stop, lineage: pinned, resume, admission, .. } = self.request;
        let (heard, is_spare) = (|worker| &roster.member(worker).heard, *admission == AdmissionClass::Migration);
        let limit = resume.as_ref().map(|resume| resume.token_limit).or(stop.max_tokens).unwrap_or(0);
        // The last token needs no KV.
        let tokens = prompt.len() + (limit as usize).saturating_sub(1);
        let fits = |&worker: &usize| heard(worker).pages.total * roster.page_tokens(worker).unwrap_or(0) >= tokens;
        let (large, small): (Vec<_>, Vec<_>) = roster.decoders_of(*pinned).partition(fits);
        let mut decoders = if large.is_empty() && !is_spare { small } else { large };
        decoders.retain(|&worker| !(self.tried.contains(&worker) || is_spare && heard(worker).waiting > 0));
        decoders
    }
}

pub(crate) struct Route {
    pub decode: usize,
    pub decode_load: Load,
    pub prefill: Option<(SocketAddr, Load)>,
    pub hint: Option<PeerHint>,
    expectation: Option<Expectation>,
}

/// Draws like prompts to a route's workers while they compute this one.
struct Expectation {
    cluster: Arc<Cluster>,
    marks: Vec<Marks>,
}

impl Drop for Expectation {
    fn drop(&mut self) {
        let mut placer = self.cluster.placer();
        self.marks.drain(..).for_each(|marks| placer.coming.end(marks, Instant::now()));
    }
}

impl Route {
    /// To a worker that has the prompt already, if it `will_do`.
    pub fn beside(cluster: &Cluster, decode: usize, will_do: impl FnOnce(&Roster, usize) -> bool) -> Option<Self> {
        let roster = cluster.roster();
        let decode_load = will_do(&roster, decode).then(|| Load::new(&roster.member(decode).worker))?;
        Some(Self { decode, decode_load, prefill: None, hint: None, expectation: None })
    }

    /// The prompt has been computed, or will not be by this prefill worker.
    pub fn end_prefill(&mut self) {
        (self.prefill, self.expectation) = (None, None);
    }

    /// To the best of the workers that are `wanted`.
    pub fn choose(cluster: &Arc<Cluster>, prompt: &Prompt, wanted: &Wanted) -> Option<Self> {
        let (roster, mut placer) = (cluster.roster(), cluster.placer());
        let cached = placer.cached(prompt);
        let candidate = |worker: usize, computes| {
            let (load, turn) = (roster.member(worker).worker.load(), placer.turns[worker]);
            Candidate { worker, load, cached: cached[worker], computes, turn }
        };
        let best = |candidates: Vec<Candidate>| cluster.policy.choose(prompt.tokens, &candidates);
        let decoders = wanted.decoders(&roster).into_iter();
        let decode =
            best(decoders.map(|worker| candidate(worker, roster.partners(worker).next().is_none())).collect())?;
        let prefill =
            best(roster.partners(decode).filter(|_| wanted.prefill).map(|worker| candidate(worker, true)).collect());

        let (pages, mut marks) = (prompt.pages_at(decode, &roster), Vec::new());
        placer.clock += 1;
        for worker in std::iter::once(decode).chain(prefill) {
            placer.turns[worker] = placer.clock;
            marks.extend(pages.map(|(size, ids)| placer.coming.add(worker, ids, cached[worker].held / size)));
        }
        let hint = pages.and_then(|(page_tokens, ids)| {
            // Prefill computes whatever it lacks, even if decode has it. Among equals, decode fetches nothing from itself.
            let holder = roster.alike(decode).max_by_key(|&worker| {
                (cached[worker].held, worker == decode, Reverse(roster.member(worker).worker.load()))
            })?;
            let [theirs, ours] = [holder, prefill.unwrap_or(decode)].map(|worker| cached[worker].held / page_tokens);
            let peer = roster.member(holder).heard.control.filter(|_| theirs >= ours + LEAST_HINT_PAGES)?;
            Some(PeerHint { peer, ids: ids[..theirs].to_vec() })
        });
        let load = |worker: usize| Load::new(&roster.member(worker).worker);
        let prefill = prefill.and_then(|worker| Some((roster.member(worker).heard.control?, load(worker))));
        let expectation = Expectation { cluster: Arc::clone(cluster), marks };
        Some(Self { decode, decode_load: load(decode), prefill, hint, expectation: Some(expectation) })
    }
}
