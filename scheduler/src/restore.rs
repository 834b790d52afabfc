//! Brings a sequence's cached prefix into L1: from L2, then from a hinted peer, then from L3.
//!
//! Each source is asked for the pages that follow those of the one before. One that falls short is a miss, and is not
//! asked again. The others are, if what they gave is evicted before the sequence runs.

use std::collections::VecDeque;
use std::ops::Range;

use baton_hicache::{Binding, EventForm, Lease, PageKey, Tier};
use baton_request::{LowerTier, PeerHint};
use baton_transfer::protocol::RoomId;

use crate::cache::{CacheManager, Tiers};
use crate::ids::SeqId;
use crate::imports::Imports;
use crate::outbox::Outbox;
use crate::pending::Purpose;
use crate::sequence::{Sequence, Source, Sources};
use crate::{Command, CommandId, Config, PrefetchPolicy, Tick};

/// Where a sequence's cached prefix will come from.
pub(crate) struct RestorePlan {
    /// The pages that L1 has.
    pub have: usize,
    /// The boundary at which the sequence will resume.
    pub boundary: usize,
    /// Which pages to ask of which source, in order.
    parts: VecDeque<(Source, Range<usize>)>,
}

impl RestorePlan {
    /// The longest prefix of `keys` at which the sequence can resume, once it is restored. A peer and L3 are left out if
    /// they add too little to it.
    pub fn longest_hit(sequence: &Sequence, keys: &[PageKey], tiers: &Tiers, config: &Config) -> Self {
        let mut end = keys.len();
        loop {
            let plan = Self::toward(sequence, &keys[..end], tiers, config);
            if !config.groups.has_independent() {
                return plan;
            }
            if plan.end() == end {
                let is_remote = plan.parts.iter().any(|(source, _)| *source != Source::Host);
                let own_hit = is_remote.then(|| tiers.hit(&keys[..end]));
                return match own_hit.filter(|hit| end - hit < config.groups.min_fetch_pages()) {
                    Some(hit) => Self::toward(sequence, &keys[..hit], tiers, config),
                    None => plan,
                };
            }
            // A shorter prefix needs other pages. Once a peer has had its chance, skip to one that is known to be a hit.
            let Sources { stored_pages, tried, .. } = &*sequence.sources;
            let known_hit = || tiers.hit(keys).max(if tried.contains(&Source::Storage) { 0 } else { *stored_pages });
            end = if end == keys.len() { plan.end() } else { plan.end().min(known_hit()) };
        }
    }

    /// As much as can be had of what is needed to resume at the end of `keys`.
    pub fn toward(sequence: &Sequence, keys: &[PageKey], tiers: &Tiers, config: &Config) -> Self {
        let (Sources { hint, stored_pages, tried, .. }, boundary) = (&*sequence.sources, keys.len());
        let mut plan = Self { have: tiers.device.reach(keys, boundary, 0), boundary, parts: VecDeque::new() };
        let sources = [Some(Source::Host), hint.as_ref().map(|hint| Source::Peer(hint.peer)), Some(Source::Storage)];
        for source in sources.into_iter().flatten().filter(|source| !tried.contains(source)) {
            let start = plan.end();
            let end = match (source, hint) {
                (Source::Host, _) => tiers.host.reach(keys, boundary, start),
                (Source::Peer(_), Some(hint)) => start + hinted_pages(sequence, keys, start, hint, config),
                _ => keys.len().min(*stored_pages),
            };
            plan.parts.extend((end > start).then_some((source, start..end)));
        }
        plan
    }

    /// How many pages the table will have if every source delivers.
    pub fn end(&self) -> usize {
        self.parts.back().map_or(self.have, |(_, pages)| pages.end)
    }

    /// Asks the next source for its pages, if one is left.
    pub fn ask_next(
        &self,
        (id, sequence, table): (SeqId, &Sequence, &Lease),
        policy: PrefetchPolicy,
        imports: &mut Imports,
        tiers: &mut Tiers,
        out: &mut Outbox,
    ) -> Option<Wait> {
        let (source, pages) = self.parts.front()?.clone();
        let (keys, tokens) = (&sequence.chain.keys()[..pages.end], tiers.device.groups().tokens_moved(pages.len()));
        Some(match source {
            Source::Host => Wait::for_copy(tiers.load_from_host(keys, pages, table, Purpose::Restore(id), out)),
            Source::Peer(peer) => {
                let room = imports.fetch(id, peer, (keys, self.boundary), table, tiers, out);
                // A peer may have to be dialled first, which takes longer than `BestEffort` waits.
                let policy = if policy == PrefetchPolicy::BestEffort { PrefetchPolicy::Timeout } else { policy };
                Wait::new(Job::Room(room), policy, tokens, out.now)
            }
            Source::Storage => {
                let load = Command::Load(keys[pages.clone()].to_vec(), tiers.blocks(table, pages));
                Wait::new(Job::Store(tiers.issue_on(table, load, Purpose::Restore(id), out)), policy, tokens, out.now)
            }
        })
    }

    /// The kind of source that was asked last.
    pub fn tier_asked(&self) -> LowerTier {
        match self.parts.front().expect("a plan in progress has a part").0 {
            Source::Host => LowerTier::Host,
            Source::Peer(_) => LowerTier::Peer,
            Source::Storage => LowerTier::Storage,
        }
    }

    /// Seals the `good` pages that the source which was asked has given, and says whether that was all of them.
    pub fn receive(
        &mut self,
        good: usize,
        sequence: &mut Sequence,
        table: &Lease,
        cache: &mut CacheManager,
        out: &mut Outbox,
    ) -> bool {
        let (source, pages) = self.parts.pop_front().expect("a plan in progress has a part");
        cache.tiers.seal(table, sequence.pages(pages.start..pages.start + good), out);
        let Sources { tried, restored, .. } = &mut *sequence.sources;
        let (own, total) = match source {
            Source::Host => (&mut restored.host, &mut out.counters.host_tokens),
            Source::Peer(_) => (&mut restored.peer, &mut out.counters.peer_tokens),
            Source::Storage => (&mut restored.storage, &mut out.counters.storage_tokens),
        };
        *own += (good * sequence.page_tokens) as u32;
        *total += (good * sequence.page_tokens) as u64;
        if good == pages.len() {
            return true;
        }
        tried.push(source);
        let (device, end) = (&cache.tiers.device, pages.start + good);
        if good > 0 && device.groups().snapshots().any(|group| device.covers(table, group, end - 1)) {
            // Nothing has failed: a peer has given the pages up to its last snapshot.
            sequence.sources.pages_on_peer = pages.end;
            return false;
        }
        out.counters.short_restores += 1;
        sequence.started().into_iter().for_each(|started| started.restore_fell_short = true);
        if source == Source::Host {
            let key = &sequence.chain.keys()[end];
            cache.damaged(Tier::Host, key, "it failed its check on the way to L1", out);
        }
        false
    }
}

/// Hint translation: how many pages after the `have` that were matched the hint covers, in either form of event id.
fn hinted_pages(sequence: &Sequence, keys: &[PageKey], have: usize, hint: &PeerHint, config: &Config) -> usize {
    let (root, page_tokens) = (&sequence.root, config.page_tokens());
    let (prefix, suffix) = sequence.tokens[..keys.len() * page_tokens].split_at(have * page_tokens);
    let covered = |form| {
        let parent = keys[..have].last().copied();
        Binding::new(root, &sequence.namespace, page_tokens, form, prefix, parent, suffix).covered(&hint.ids).len()
    };
    match covered(EventForm::Dynamo) {
        0 => covered(EventForm::Default),
        pages => pages,
    }
}

/// A lookup or a transfer that a sequence waits for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Job {
    /// A copy from L1 or L2.
    Copy(CommandId),
    /// A lookup in L3, or a load from it.
    Store(CommandId),
    /// A fetch from a peer.
    Room(RoomId),
}

/// A job, and when to stop waiting for it.
pub(crate) struct Wait {
    pub job: Job,
    pub deadline: Option<Tick>,
}

impl Wait {
    /// Waits as long as `policy` allows for `tokens` tokens.
    pub fn new(job: Job, policy: PrefetchPolicy, tokens: usize, now: Tick) -> Self {
        Self { job, deadline: policy.timeout(tokens).map(|timeout| now + timeout) }
    }

    /// A copy in memory has no deadline.
    pub fn for_copy(command: CommandId) -> Self {
        Self { job: Job::Copy(command), deadline: None }
    }

    /// Has the job end soon. What it writes to stays leased until it has.
    pub fn cancel(&mut self, imports: &mut Imports, tiers: &mut Tiers, out: &mut Outbox) {
        self.deadline = None;
        match self.job {
            Job::Copy(_) => {}
            Job::Store(command) => _ = tiers.issue(Command::Cancel(command), Purpose::None, out),
            Job::Room(room) => _ = imports.cancel(room, tiers, out),
        }
    }
}
