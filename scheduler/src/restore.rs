//! Brings a sequence's cached prefix into L1: from L2, then from a hinted peer, then from L3.
//!
//! Each source is asked for the pages that follow those of the one before. One that falls short is a miss, and is not
//! asked again. The others are, if what they gave is evicted before the sequence runs.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::ops::Range;

use baton_hicache::{Binding, Block, EventForm, Lease, PageKey, Tier};
use baton_request::{CachedTokens, PeerHint};
use baton_transfer::protocol::RoomId;

use crate::imports::Imports;
use crate::partial::Loan;
use crate::ranks::Purpose;
use crate::sequence::{SeqId, Sequence};
use crate::worker::Worker;
use crate::{Command, CommandId, PrefetchPolicy, Tick};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Source {
    Host,
    Peer(SocketAddr),
    Storage,
}

/// What a sequence knows of the places beyond L1.
#[derive(Default)]
pub(crate) struct Sources {
    pub hint: Option<PeerHint>,
    /// Where the pages that L3 was found to have end.
    pub stored_pages: usize,
    /// Those that have fallen short.
    pub tried: Vec<Source>,
    pub restored: CachedTokens,
}

impl Sources {
    /// Says where `tokens` tokens that are in L1 came from.
    pub fn account(&self, tokens: usize) -> CachedTokens {
        let mut left = tokens as u32;
        let CachedTokens { host, storage, peer, .. } = self.restored;
        let [host, storage, peer] = [host, storage, peer].map(|restored| {
            let kept = restored.min(left);
            left -= kept;
            kept
        });
        CachedTokens { device: left, host, storage, peer }
    }
}

/// Where a sequence's cached prefix will come from.
pub(crate) struct Plan {
    /// The pages that L1 has.
    pub have: usize,
    /// The boundary at which the sequence will resume.
    pub boundary: usize,
    /// Which pages to ask of which source, in order.
    parts: VecDeque<(Source, Range<usize>)>,
}

impl Plan {
    /// The longest prefix of `keys` that the sequence can go on from, once it is restored.
    pub fn whole(sequence: &Sequence, keys: &[PageKey], worker: &Worker) -> Self {
        let mut end = keys.len();
        loop {
            let plan = Self::toward(sequence, &keys[..end], worker);
            if plan.end() == end || !worker.config.groups.has_independent() {
                return plan;
            }
            // A shorter prefix needs other pages. Once a peer has had its chance, skip to one that is known to be held.
            let held = || worker.cache.hit(keys).max(worker.host.hit(keys)).max(sequence.sources.stored_pages);
            end = if end == keys.len() { plan.end() } else { plan.end().min(held()) };
        }
    }

    /// As much as can be had of all that is needed to go on from the end of `keys`.
    pub fn toward(sequence: &Sequence, keys: &[PageKey], worker: &Worker) -> Self {
        let Sources { hint, stored_pages, tried, .. } = &*sequence.sources;
        let boundary = keys.len();
        let mut plan = Self { have: worker.cache.reach(keys, boundary, 0), boundary, parts: VecDeque::new() };
        let sources = [Some(Source::Host), hint.as_ref().map(|hint| Source::Peer(hint.peer)), Some(Source::Storage)];
        for source in sources.into_iter().flatten().filter(|source| !tried.contains(source)) {
            let start = plan.end();
            let end = match (source, hint) {
                (Source::Host, _) => worker.host.reach(keys, boundary, start),
                (Source::Peer(_), Some(hint)) => start + hinted_pages(sequence, keys, start, hint, worker),
                _ => keys.len().min(*stored_pages),
            };
            plan.parts.extend((end > start).then_some((source, start..end)));
        }
        plan
    }

    /// The pages that there will be.
    pub fn end(&self) -> usize {
        self.parts.back().map_or(self.have, |(_, pages)| pages.end)
    }
}

/// Hint translation: how many pages after the `have` that were matched the hint covers, in either form of event id.
fn hinted_pages(sequence: &Sequence, keys: &[PageKey], have: usize, hint: &PeerHint, worker: &Worker) -> usize {
    let (root, page_tokens) = (&worker.config.key_root, worker.config.page_tokens());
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

/// What is being waited for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Job {
    Copy(CommandId),
    Store(CommandId),
    Room(RoomId),
}

/// A job, and when to stop waiting for it.
pub(crate) struct Wait {
    pub job: Job,
    pub deadline: Option<Tick>,
}

impl Wait {
    /// Asks L3 how far it goes past the `have` pages that L1 or L2 has.
    pub fn look_up(id: SeqId, keys: &[PageKey], have: usize, worker: &mut Worker) -> Self {
        let command = worker.issue(Command::Lookup(keys[have..].to_vec()), Purpose::Lookup(id));
        Self::new(Job::Store(command), worker.config.policies.prefetch, keys.len() - have, worker)
    }

    /// Fills `blocks` of `table` from L3.
    pub fn load(
        id: SeqId,
        (keys, blocks): (Vec<PageKey>, Vec<Block>),
        policy: PrefetchPolicy,
        table: &Lease,
        worker: &mut Worker,
    ) -> Self {
        let (pages, leases) = (keys.len(), vec![(Tier::Device, worker.cache.share(table))]);
        let command = worker.issue_holding(Command::Load(keys, blocks), Purpose::Restore(id), leases);
        Self::new(Job::Store(command), policy, pages, worker)
    }

    fn new(job: Job, policy: PrefetchPolicy, pages: usize, worker: &Worker) -> Self {
        Self {
            job,
            deadline: policy.patience(pages * worker.config.page_tokens()).map(|patience| worker.now + patience),
        }
    }

    /// Has the job end soon. What it writes to stays leased until it has.
    pub fn cancel(&mut self, imports: &mut Imports, worker: &mut Worker) {
        self.deadline = None;
        match self.job {
            Job::Copy(_) => {}
            Job::Store(command) => _ = worker.issue(Command::Cancel(command), Purpose::None),
            Job::Room(room) => _ = imports.cancel(room, worker),
        }
    }
}

/// Cached KV on its way to a sequence's table.
pub(crate) struct Restore {
    pub what: Coming,
    pub wait: Wait,
}

pub(crate) enum Coming {
    /// Its first entry is being waited for. Afterwards the sequence is admitted again.
    Pages(Plan),
    /// Afterwards the sequence goes on, whether it came or not.
    Part(Loan),
}

/// What became of a plan when one source had answered.
pub(crate) enum Progress {
    Continues(Box<Restore>),
    Complete,
    Short,
}

impl Plan {
    pub fn start(
        self,
        id: SeqId,
        sequence: &Sequence,
        table: &Lease,
        imports: &mut Imports,
        worker: &mut Worker,
    ) -> Option<Box<Restore>> {
        let (source, pages) = self.parts.front()?.clone();
        let (keys, count, policy) = (&sequence.chain.keys()[..pages.end], pages.len(), worker.config.policies.prefetch);
        let wait = match source {
            Source::Host => {
                Wait { job: Job::Copy(worker.load_from_host(keys, pages, table, Purpose::Restore(id))), deadline: None }
            }
            Source::Peer(peer) => {
                let room = imports.fetch(id, peer, (keys, self.boundary), table, worker);
                // A peer may have to be dialled first, which takes more than a moment.
                let policy = if policy == PrefetchPolicy::BestEffort { PrefetchPolicy::Timeout } else { policy };
                Wait::new(Job::Room(room), policy, count, worker)
            }
            Source::Storage => {
                Wait::load(id, (keys[pages.clone()].to_vec(), worker.blocks(table, pages)), policy, table, worker)
            }
        };
        Some(Box::new(Restore { what: Coming::Pages(self), wait }))
    }

    /// Seals the `good` pages that the source gave, and goes on to the next source if that was all of them.
    pub fn advance(
        mut self,
        good: usize,
        (id, sequence, table): (SeqId, &mut Sequence, &Lease),
        imports: &mut Imports,
        worker: &mut Worker,
    ) -> Progress {
        let (source, pages) = self.parts.pop_front().expect("a plan in progress has an entry");
        worker.seal(table, sequence.pages(pages.start..pages.start + good));
        let Sources { tried, restored, .. } = &mut *sequence.sources;
        let (own, total) = match source {
            Source::Host => (&mut restored.host, &mut worker.counters.host_tokens),
            Source::Peer(_) => (&mut restored.peer, &mut worker.counters.peer_tokens),
            Source::Storage => (&mut restored.storage, &mut worker.counters.storage_tokens),
        };
        *own += (good * worker.config.page_tokens()) as u32;
        *total += (good * worker.config.page_tokens()) as u64;
        if good == pages.len() {
            return self.start(id, sequence, table, imports, worker).map_or(Progress::Complete, Progress::Continues);
        }
        worker.counters.short_restores += 1;
        tried.push(source);
        sequence.started().into_iter().for_each(|started| started.restore_fell_short = true);
        if source == Source::Host {
            let key = &sequence.chain.keys()[pages.start + good];
            worker.damaged(Tier::Host, key, "it failed its check on the way to L1");
        }
        Progress::Short
    }
}
