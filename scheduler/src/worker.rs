//! What every part of the scheduler works with: the pages, the ranks and the way out.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use baton_hicache::{Block, Cache, Change, Lease, PageKey, Pages, Tier};

use crate::backup::Backups;
use crate::ranks::{Purpose, Ranks};
use crate::{Action, Command, CommandId, Config, Counters, PageCopy, Tick};

pub(crate) struct Worker {
    pub config: Config,
    /// When the event that is being handled happened.
    pub now: Tick,
    /// L1.
    pub cache: Cache,
    /// L2. It is a cache of its own, so a page is in it only if the pages before it are.
    pub host: Cache,
    pub backups: Backups,
    pub ranks: Ranks,
    pub counters: Counters,
    pub actions: VecDeque<Action>,
}

impl Worker {
    pub fn new(config: Config) -> Self {
        Self {
            now: Tick::ZERO,
            cache: Cache::new(&config.pages, config.policies.eviction),
            host: Cache::new(&vec![config.host_pages; config.pages.len()], config.policies.eviction),
            backups: Backups::default(),
            ranks: Ranks::new(config.ranks.len()),
            counters: Counters::default(),
            actions: VecDeque::new(),
            config,
        }
    }

    pub fn act(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    pub fn issue(&mut self, command: Command, purpose: Purpose) -> CommandId {
        self.issue_holding(command, purpose, Vec::new())
    }

    /// `leases` are released when the command ends.
    pub fn issue_holding(&mut self, command: Command, purpose: Purpose, leases: Vec<(Tier, Lease)>) -> CommandId {
        let id = self.ranks.expect(purpose, leases);
        self.act(Action::ToRanks(id, Arc::new(command)));
        id
    }

    pub fn tier(&mut self, tier: Tier) -> &mut Cache {
        match tier {
            Tier::Device => &mut self.cache,
            Tier::Host => &mut self.host,
        }
    }

    /// Opens an L1 table of `len` pages on the cached prefix of `keys`, if that leaves room for `spare` more.
    pub fn open(&mut self, keys: &[PageKey], len: usize, spare: usize) -> Option<Lease> {
        if len + spare > self.cache.room_for(keys) {
            return None;
        }
        // Making way must not push out of L2 what this table is about to restore.
        self.host.touch(keys);
        let hit = self.cache.hold(keys);
        let lease = if self.clear_way(len - self.cache.len(&hit)) { self.cache.open(keys, len) } else { None };
        self.cache.release(hit);
        lease
    }

    pub fn grow(&mut self, lease: &Lease, len: usize) -> bool {
        self.clear_way(len.saturating_sub(self.cache.len(lease))) && self.cache.grow(lease, len)
    }

    /// Seals an L1 table's next pages.
    pub fn seal(&mut self, lease: &Lease, pages: Pages) {
        if !pages.keys.is_empty() {
            self.cache.seal(lease, &pages.keys);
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
        let copies = self.copies(keys, pages, table, &host);
        let leases = vec![(Tier::Device, self.cache.share(table)), (Tier::Host, host)];
        self.issue_holding(Command::Copy(Tier::Device, copies), purpose, leases)
    }

    /// A page came back from L2 damaged. Memory that has damaged one page is not trusted with the rest.
    pub fn distrust_host(&mut self) {
        self.host.flush();
    }

    pub fn copies(&self, keys: &[PageKey], pages: Range<usize>, device: &Lease, host: &Lease) -> Vec<PageCopy> {
        let copy = |at| PageCopy {
            device: self.cache.block(device, at),
            host: self.host.block(host, at),
            tag: keys[at].tag(),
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
        for tier in [Tier::Device, Tier::Host] {
            self.tier(tier).flush();
            self.tier(tier).take_evicted();
        }
    }
}
