//! The prefix caches of L1 and L2. Every order carries their journals, so commands are issued from here.

use std::ops::Range;
use std::sync::Arc;

use baton_hicache::{
    Block, Change, Lease, PageId, PageKey, PageStates, PrefixCache, SealedPages, Shares, TenantId, Tier,
};

use super::ChildIndex;
use crate::outbox::Outbox;
use crate::pending::Purpose;
use crate::{Action, Command, CommandId, Config, Order, PageCopy};

pub(crate) struct Tiers {
    /// L1.
    pub device: PrefixCache,
    /// L2. It is a cache of its own, so a page is in it only if the pages before it are.
    pub host: PrefixCache,
    /// None unless parts of pages are reused.
    children: Option<ChildIndex>,
}

impl Tiers {
    pub fn new(Config { groups, pages, host_pages, policies, .. }: &Config) -> Self {
        Self {
            device: PrefixCache::new(groups, pages, policies.eviction),
            host: PrefixCache::new(groups, host_pages, policies.eviction),
            children: (policies.partial_pages && !groups.has_independent()).then(ChildIndex::default),
        }
    }

    pub fn get_mut(&mut self, tier: Tier) -> &mut PrefixCache {
        match tier {
            Tier::Device => &mut self.device,
            Tier::Host => &mut self.host,
        }
    }

    pub fn set_shares(&mut self, shares: Shares) {
        let shares = Arc::new(shares);
        self.device.set_shares(&shares);
        self.host.set_shares(&shares);
    }

    pub fn children(&self) -> Option<&ChildIndex> {
        self.children.as_ref()
    }

    /// The longer of the two tiers' hits.
    pub fn hit(&self, keys: &[PageKey]) -> usize {
        self.device.hit(keys).max(self.host.hit(keys))
    }

    /// Sends the ranks `command`, after the page transitions that came before it.
    pub fn issue(&mut self, command: Command, purpose: Purpose, out: &mut Outbox) -> CommandId {
        self.issue_holding(command, purpose, Vec::new(), out)
    }

    /// As [`issue`](Self::issue). `leases` are released when the command ends.
    pub fn issue_holding(
        &mut self,
        command: Command,
        purpose: Purpose,
        leases: Vec<(Tier, Lease)>,
        out: &mut Outbox,
    ) -> CommandId {
        let (id, transitions) = (out.pending.next_id(), [self.device.take_transitions(), self.host.take_transitions()]);
        let digest = PageStates::digest_of([self.device.digest(), self.host.digest()]);
        out.send_order(Order { id, transitions, digest, command }, purpose, leases);
        id
    }

    /// As [`issue`](Self::issue), for a command that uses the pages of an L1 table.
    pub fn issue_on(&mut self, table: &Lease, command: Command, purpose: Purpose, out: &mut Outbox) -> CommandId {
        let leases = vec![(Tier::Device, self.device.share(table))];
        self.issue_holding(command, purpose, leases, out)
    }

    /// Seals an L1 table's next pages.
    pub fn seal(&mut self, table: &Lease, pages: SealedPages, out: &mut Outbox) {
        if !pages.keys.is_empty() && self.device.seal(table, &pages.keys, TenantId::of(&pages.namespace)) {
            self.children.iter_mut().for_each(|children| children.note(&pages, self.device.groups().page_tokens()));
            self.announce(Change::Sealed(pages), out);
        }
    }

    /// Copies `pages` of the L2 prefix of `keys` into the same pages of an L1 table.
    pub fn load_from_host(
        &mut self,
        keys: &[PageKey],
        pages: Range<usize>,
        table: &Lease,
        purpose: Purpose,
        out: &mut Outbox,
    ) -> CommandId {
        let host = self.host.open(&keys[..pages.end], pages.end).expect("L2 has these pages");
        for group in self.device.groups().independent() {
            let first = pages.clone().find(|&page| self.device.covers(table, group, page)).unwrap_or(pages.end);
            assert!(self.host.cover_group(&host, group, first..pages.end), "sealed pages take no room");
        }
        let copies = self.copies(keys, pages, table, &host);
        let leases = vec![(Tier::Device, self.device.share(table)), (Tier::Host, host)];
        self.issue_holding(Command::Copy(Tier::Device, copies), purpose, leases, out)
    }

    /// Pairs `pages` of an L1 table and an L2 table. A group's page is copied only if both tables hold it.
    pub fn copies(&self, keys: &[PageKey], pages: Range<usize>, device: &Lease, host: &Lease) -> Vec<PageCopy> {
        let copy = |at| {
            let (mut device, mut host) = (self.device.block(device, at), self.host.block(host, at));
            for (device, host) in device.iter_mut().zip(&mut host).filter(|(a, b)| !(a.is_real() && b.is_real())) {
                (*device, *host) = (PageId::SCRATCH, PageId::SCRATCH);
            }
            PageCopy { device, host, tag: keys[at].tag() }
        };
        pages.map(copy).collect()
    }

    /// The blocks of some pages of an L1 table.
    pub fn blocks(&self, table: &Lease, pages: Range<usize>) -> Vec<Block> {
        pages.map(|page| self.device.block(table, page)).collect()
    }

    /// Reports `change` for KV events, after the evictions that came before it.
    pub fn announce(&mut self, change: Change, out: &mut Outbox) {
        self.announce_evictions(out);
        out.push(Action::Changed(change));
    }

    /// Reports the evictions and the changes to snapshots that are still unreported. Every sealed page has been announced.
    pub fn announce_rest(&mut self, out: &mut Outbox) {
        self.announce_evictions(out);
        for tier in [Tier::Device, Tier::Host] {
            let snapshots = self.get_mut(tier).take_snapshot_changes();
            if !snapshots.is_empty() {
                out.push(Action::Changed(Change::Snapshots(tier, snapshots)));
            }
        }
    }

    fn announce_evictions(&mut self, out: &mut Outbox) {
        for tier in [Tier::Device, Tier::Host] {
            let keys = self.get_mut(tier).take_evicted();
            out.counters.evicted_pages += if tier == Tier::Device { keys.len() as u64 } else { 0 };
            if !keys.is_empty() {
                out.push(Action::Changed(Change::Evicted(tier, keys)));
            }
        }
    }

    /// Empties both tiers, which must be under no lease.
    pub fn flush(&mut self, out: &mut Outbox) {
        self.announce(Change::Flushed, out);
        self.children.iter_mut().for_each(|children| *children = ChildIndex::default());
        for tier in [&mut self.device, &mut self.host] {
            tier.flush();
            tier.take_evicted();
            tier.take_snapshot_changes();
        }
    }
}
