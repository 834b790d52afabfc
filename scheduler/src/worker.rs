//! What every part of the scheduler works with: the pages, the ranks and the way out.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use baton_hicache::{Block, Change, Lease, PageId, PageKey, PageStates, Pages, PrefixCache, Tier};

use crate::backup::Backups;
use crate::checks::Checks;
use crate::partial::Children;
use crate::ranks::{Purpose, Ranks};
use crate::{Action, Command, CommandId, Config, Counters, Order, PageCopy, Tick};

pub(crate) struct Worker {
    pub config: Config,
    /// When the event that is being handled happened.
    pub now: Tick,
    /// L1.
    pub cache: PrefixCache,
    /// L2. It is a cache of its own, so a page is in it only if the pages before it are.
    pub host: PrefixCache,
    pub backups: Backups,
    pub checks: Checks,
    /// None unless parts of pages are reused.
    pub children: Option<Children>,
    pub ranks: Ranks,
    pub counters: Counters,
    pub actions: VecDeque<Action>,
    /// Whether pages of L1 have been condemned, and those who hold them have yet to be told.
    pub is_tainted: bool,
    pub is_halted: bool,
}

/// The pages that a new table needs.
#[derive(Clone)]
pub(crate) struct Need<'a> {
    /// It starts with the first `have` of these, which are in L1. More of them may be about to be restored.
    pub keys: &'a [PageKey],
    pub have: usize,
    pub len: usize,
    /// The boundary at which its sequence will resume.
    pub boundary: usize,
    /// The pages that are cached or will be copied in. It holds those of them that are needed at `boundary`.
    pub supplied: Range<usize>,
    /// Pages that an export names in its offer before it computes them, and the boundary at which its peer will resume.
    pub offered: Option<(usize, Range<usize>)>,
    /// Whether the rest is computed here, chunk by chunk.
    pub is_computed: bool,
    /// Pages of each group that must be left.
    pub spare: usize,
}

impl Worker {
    pub fn new(config: Config) -> Self {
        Self {
            now: Tick::ZERO,
            cache: PrefixCache::new(&config.groups, &config.pages, config.policies.eviction),
            host: PrefixCache::new(&config.groups, &config.host_pages, config.policies.eviction),
            backups: Backups::default(),
            checks: Checks::new(),
            children: (config.policies.partial_pages && !config.groups.has_independent()).then(Children::default),
            ranks: Ranks::new(&config.ranks, &config.groups),
            counters: Counters::default(),
            actions: VecDeque::new(),
            is_tainted: false,
            is_halted: false,
            config,
        }
    }

    #[inline(always)]
    pub fn act(&mut self, action: Action) {
        if !self.is_halted {
            self.actions.push_back(action);
        }
    }

    /// Ends the worker, ahead of whatever it was about to do.
    pub fn halt(&mut self, reason: String) {
        if !std::mem::replace(&mut self.is_halted, true) {
            self.actions = [Action::Halt(reason)].into();
        }
    }

    pub fn issue(&mut self, command: Command, purpose: Purpose) -> CommandId {
        self.issue_holding(command, purpose, Vec::new())
    }

    /// `leases` are released when the command ends.
    pub fn issue_holding(&mut self, command: Command, purpose: Purpose, leases: Vec<(Tier, Lease)>) -> CommandId {
        let (id, transitions) = (self.ranks.next_id(), [self.cache.take_transitions(), self.host.take_transitions()]);
        let digest = PageStates::digest_of([self.cache.digest(), self.host.digest()]);
        let order = Arc::new(Order { id, transitions, digest, command });
        self.ranks.expect(Arc::clone(&order), purpose, leases);
        self.act(Action::ToRanks(order));
        id
    }

    pub fn tier(&mut self, tier: Tier) -> &mut PrefixCache {
        match tier {
            Tier::Device => &mut self.cache,
            Tier::Host => &mut self.host,
        }
    }

    /// Opens an L1 table, if there is room.
    pub fn open(&mut self, need: Need<'_>) -> Option<Lease> {
        let (keys, Need { len, boundary, supplied, offered, spare, .. }) = (&need.keys[..need.have], need.clone());
        let Config { groups, chunk_tokens, .. } = &self.config;
        let peak = |group| match need.is_computed {
            true => groups.peak_pages(group, groups.needed_among(group, boundary, 0..len).len(), *chunk_tokens),
            false => groups.needed_among(group, boundary, supplied.clone()).len(),
        };
        if len + spare > self.cache.room_for(keys) || !self.cache.groups_have_room(|group| peak(group) + spare) {
            return None;
        }
        // Making way must not push out of L2 what this table is about to restore.
        self.host.touch(need.keys);
        let hit = self.cache.hold(keys);
        let lease = if self.clear_way(len - self.cache.len(&hit)) { self.cache.open(keys, len) } else { None };
        self.cache.release(hit);
        let lease = lease?;
        for (boundary, pages) in [(boundary, supplied)].into_iter().chain(offered) {
            assert!(self.cache.cover_needed(&lease, boundary, pages), "the room was counted");
        }
        Some(lease)
    }

    pub fn grow(&mut self, lease: &Lease, len: usize) -> bool {
        let missing = len.saturating_sub(self.cache.len(lease));
        self.clear_way(missing) && (missing == 0 || self.cache.grow(lease, len))
    }

    /// Seals an L1 table's next pages.
    pub fn seal(&mut self, lease: &Lease, pages: Pages) {
        if !pages.keys.is_empty() && self.cache.seal(lease, &pages.keys) {
            self.children.iter_mut().for_each(|children| children.note(&pages, self.config.page_tokens()));
            self.announce(Change::Sealed(pages));
        }
    }

    /// Copies `pages` of the L2 prefix of `keys` into the same pages of an L1 table.
    pub fn load_from_host(
        &mut self,
        keys: &[PageKey],
        pages: Range<usize>,
        table: &Lease,
        purpose: Purpose,
    ) -> CommandId {
        let host = self.host.open(&keys[..pages.end], pages.end).expect("L2 has these pages");
        for group in self.config.groups.independent() {
            let first = pages.clone().find(|&page| self.cache.covers(table, group, page)).unwrap_or(pages.end);
            assert!(self.host.cover_group(&host, group, first..pages.end), "sealed pages take no room");
        }
        let copies = self.copies(keys, pages, table, &host);
        let leases = vec![(Tier::Device, self.cache.share(table)), (Tier::Host, host)];
        self.issue_holding(Command::Copy(Tier::Device, copies), purpose, leases)
    }

    /// A group's page is copied only if both tables hold it.
    pub fn copies(&self, keys: &[PageKey], pages: Range<usize>, device: &Lease, host: &Lease) -> Vec<PageCopy> {
        let copy = |at| {
            let (mut device, mut host) = (self.cache.block(device, at), self.host.block(host, at));
            for (device, host) in device.iter_mut().zip(&mut host).filter(|(a, b)| !(a.is_real() && b.is_real())) {
                (*device, *host) = (PageId::SCRATCH, PageId::SCRATCH);
            }
            PageCopy { device, host, tag: keys[at].tag() }
        };
        pages.map(copy).collect()
    }

    pub fn blocks(&self, table: &Lease, pages: Range<usize>) -> Vec<Block> {
        pages.map(|page| self.cache.block(table, page)).collect()
    }

    /// Tells of `change`, after the evictions that came before it.
    pub fn announce(&mut self, change: Change) {
        self.announce_evictions();
        self.act(Action::Changed(change));
    }

    pub fn announce_evictions(&mut self) {
        for tier in [Tier::Device, Tier::Host] {
            let keys = self.tier(tier).take_evicted();
            self.counters.evicted_pages += if tier == Tier::Device { keys.len() as u64 } else { 0 };
            if !keys.is_empty() {
                self.act(Action::Changed(Change::Evicted(tier, keys)));
            }
        }
    }

    /// Empties both tiers, which must be under no lease.
    pub fn flush(&mut self) {
        self.announce(Change::Flushed);
        self.children.iter_mut().for_each(|children| *children = Children::default());
        for tier in [Tier::Device, Tier::Host] {
            self.tier(tier).flush();
            self.tier(tier).take_evicted();
        }
    }
}
