//! What every part of the scheduler works with: the pages, the ranks and the way out.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use baton_hicache::{Block, Cache, Change, Entries, Lease, PageId, PageKey, Pages, PerGroup, Tier, WINDOW};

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
    pub cache: Cache,
    /// L2. It is a cache of its own, so a page is in it only if the pages before it are.
    pub host: Cache,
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
    /// The window pages that it holds from the start: cached ones, and then new ones.
    pub windows: [Range<usize>; 2],
    /// How many window pages it may come to hold, those included.
    pub window_peak: usize,
    /// Pages of each group that must be left.
    pub spare: usize,
}

impl Worker {
    pub fn new(config: Config) -> Self {
        let [window, host_window] = config.window_sizes();
        Self {
            now: Tick::ZERO,
            cache: Cache::new(config.pages, window, config.policies.eviction),
            host: Cache::new(config.host_pages, host_window, config.policies.eviction),
            backups: Backups::default(),
            checks: Checks::new(),
            children: (config.policies.partial_pages && config.window.is_none()).then(Children::default),
            ranks: Ranks::new(&config.ranks),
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
        let (id, moves) = (self.ranks.next_id(), [self.cache.take_moves(), self.host.take_moves()]);
        let digest = Entries::digest_of([self.cache.digest(), self.host.digest()]);
        let order = Arc::new(Order { id, moves, digest, command });
        self.ranks.expect(Arc::clone(&order), purpose, leases);
        self.act(Action::ToRanks(order));
        id
    }

    pub fn tier(&mut self, tier: Tier) -> &mut Cache {
        match tier {
            Tier::Device => &mut self.cache,
            Tier::Host => &mut self.host,
        }
    }

    /// Opens an L1 table, if there is room.
    pub fn open(&mut self, need: Need<'_>) -> Option<Lease> {
        let (keys, Need { len, windows, window_peak, spare, .. }) = (&need.keys[..need.have], need.clone());
        if len + spare > self.cache.room_for(keys) || window_peak + spare > self.cache.window_room() {
            return None;
        }
        // Making way must not push out of L2 what this table is about to restore.
        self.host.touch(need.keys);
        let hit = self.cache.hold(keys);
        let lease = if self.clear_way(len - self.cache.len(&hit)) { self.cache.open(keys, len) } else { None };
        self.cache.release(hit);
        let lease = lease?;
        assert!(windows.into_iter().all(|pages| self.cache.cover(&lease, pages)), "the room was counted");
        Some(lease)
    }

    pub fn grow(&mut self, lease: &Lease, len: usize) -> bool {
        let missing = len.saturating_sub(self.cache.len(lease));
        self.clear_way(missing) && (missing == 0 || self.cache.grow(lease, len))
    }

    /// Seals an L1 table's next pages.
    pub fn seal(&mut self, lease: &Lease, pages: Pages) {
        if !pages.keys.is_empty() && self.cache.seal(lease, &pages.keys) {
            self.children.iter_mut().for_each(|children| children.note(&pages, self.config.page_tokens));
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
        let window = pages.clone().find(|&page| self.cache.covers(table, page)).unwrap_or(pages.end)..pages.end;
        assert!(self.host.cover(&host, window), "sealed pages take no room");
        let copies = self.copies(keys, pages, table, &host);
        let leases = vec![(Tier::Device, self.cache.share(table)), (Tier::Host, host)];
        self.issue_holding(Command::Copy(Tier::Device, copies), purpose, leases)
    }

    /// A window page is copied only if both tables hold it.
    pub fn copies(&self, keys: &[PageKey], pages: Range<usize>, device: &Lease, host: &Lease) -> Vec<PageCopy> {
        let copy = |at| {
            let mut blocks = [self.cache.block(device, at), self.host.block(host, at)];
            if !(self.cache.covers(device, at) && self.host.covers(host, at)) {
                blocks.iter_mut().flat_map(|block| block.get_mut(WINDOW)).for_each(|page| *page = PageId::SCRATCH);
            }
            let [device, host] = blocks;
            PageCopy { device, host, tag: keys[at].tag() }
        };
        pages.map(copy).collect()
    }

    /// Some of a table's pages, without the window pages before `window_from`.
    pub fn pages(&self, table: &Lease, pages: Range<usize>, window_from: usize) -> PerGroup<Vec<PageId>> {
        let hidden = window_from.saturating_sub(pages.start).min(pages.len());
        let mut pages = self.cache.pages(table, pages);
        pages.get_mut(WINDOW).into_iter().for_each(|pages| pages[..hidden].fill(PageId::SCRATCH));
        pages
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
